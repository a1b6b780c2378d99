"""The time of ``sample``, beside that of ``tag``."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import aedfast
from benchmarks import corpora, data
from benchmarks.harness import format_duration, format_table, measure_interleaved


def _run_command(command, model, audio):
    with tempfile.TemporaryDirectory() as directory:
        arguments = ["-m", "aedfast", command, model, audio, "-o", Path(directory, "output.csv")]
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def measure_sampling():
    """Run both commands on 22 hours, with a model of 12 classes."""
    audio, commands = data.make_soundscapes("scapes-22h") / "audio", ("tag", "sample")
    with tempfile.TemporaryDirectory() as directory:
        model = Path(directory, "model.aed")
        aedfast.Detector().fit(corpora.read_tags(data.make_soundscapes())).save(model)
        runs = (partial(_run_command, command, model, audio) for command in commands)
        times = measure_interleaved(*runs, rounds=3)
    rows = [
        [command, format_duration(seconds), f"{seconds / times[0]:.2f}x"]
        for command, seconds in zip(commands, times, strict=True)
    ]
    return format_table(["Command", "Time", "Against tag"], rows)


TABLES = {"sampling": measure_sampling}
