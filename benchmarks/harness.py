"""Timing functions and result formatting."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


def measure_best_time(function, *, min_seconds=0, rounds=3):
    """Return the shortest time of ``function()`` over at least ``rounds`` and ``min_seconds``.

    Other processes can only add time, so the minimum is the most repeatable statistic. It also
    excludes the first call's imports and compilation.
    """
    times, deadline = [], time.perf_counter() + min_seconds
    while len(times) < rounds or time.perf_counter() < deadline:
        times.append(time_call(function)[1])
    return min(times)


def time_call(function, *arguments, **options):
    """Return the result of one call, and its wall time in seconds."""
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def measure_interleaved(*functions, rounds=4, min_seconds=0):
    """Return each function's best time. Interleaving exposes them all to the same system load."""
    times = [
        [measure_best_time(function, min_seconds=min_seconds, rounds=1) for function in functions]
        for _ in range(rounds)
    ]
    return [min(column) for column in zip(*times, strict=True)]


def format_number(value):
    """Format three significant digits, without an exponent."""
    return f"{float(f'{value:.3g}'):,g}"


def format_duration(seconds):
    if seconds >= 1:
        return f"{format_number(seconds)} s"
    if seconds >= 1e-3:
        return f"{format_number(seconds * 1e3)} ms"
    return f"{format_number(seconds * 1e6)} µs"


def format_table(header, rows):
    """Return a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


class CommandUsage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    output_megabytes: float


def measure_command(command, *arguments):
    """Run ``aedfast COMMAND ARGUMENTS -o TEMPORARY_FILE``, and return its resource usage."""
    # A child's ru_maxrss starts from its parent's, so the child copies its own status at exit.
    script = (
        "import atexit, runpy, shutil, sys\n"
        "atexit.register(shutil.copy, '/proc/self/status', sys.argv.pop(1))\n"
        "runpy.run_module('aedfast', run_name='__main__')"
    )
    suffix = {"encode": "npy", "index": "idx", "train": "aed"}.get(command, "tsv")
    with tempfile.TemporaryDirectory() as directory:
        status_path, output_path = Path(directory, "status"), Path(directory, f"output.{suffix}")
        argv = [sys.executable, "-c", script, status_path, command, *arguments, "-o", output_path]
        before = os.times()
        _, seconds = time_call(subprocess.run, argv, check=True, capture_output=True)
        after = os.times()
        peak_kibibytes = int(status_path.read_text().split("VmHWM:")[1].split()[0])
        return CommandUsage(
            seconds,
            sum(after[2:4]) - sum(before[2:4]),  # the children's user and system times
            peak_kibibytes * 1024 / 1e6,
            sum(path.stat().st_size for path in Path(directory).glob("output*")) / 1e6,
        )
