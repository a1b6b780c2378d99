"""Build two commits, benchmark them on this machine, and fail if the second is slower.

    .venv/bin/python tools/compare_commits.py main HEAD [-k fisher]

Both builds run the second commit's benchmarks alternately, each time in a new process. The exit
status is 0 for no slowdown, 1 for a slowdown, and 2 if the comparison failed.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from collections import defaultdict
from importlib.metadata import distributions
from pathlib import Path
from statistics import median

CHECKOUT = Path(__file__).resolve().parents[1]


class ComparisonError(Exception):
    pass


def run_command(*command, cwd=CHECKOUT, check=True, **options):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    if check and result.returncode:
        raise ComparisonError(
            f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}"
        )
    return result.stdout.strip()


def find_missing_dependencies(source):
    """Return the requirements in ``source`` that this environment does not have installed."""
    project = tomllib.loads((source / "pyproject.toml").read_text("utf-8"))["project"]
    return [
        requirement
        for requirement in project.get("dependencies", [])
        if not list(distributions(name=re.match(r"[\w.-]+", requirement)[0]))
    ]


def build_commit(revision, builds_root):
    """Return a directory with the commit's files in source/ and its package in installed/."""
    commit = run_command(
        "git", "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"
    )
    build_directory = builds_root / commit
    if not build_directory.exists():
        print(f"Building {revision}", flush=True)
        with tempfile.TemporaryDirectory(dir=builds_root) as scratch:
            source, installed = Path(scratch, "done/source"), Path(scratch, "done/installed")
            run_command("git", "clone", "--no-checkout", CHECKOUT, source)
            run_command("git", "checkout", "--detach", commit, cwd=source)
            run_command(
                sys.executable, "-m", "pip", "install", "--no-deps", "--target", installed, source
            )
            if missing := find_missing_dependencies(source):
                run_command(sys.executable, "-m", "pip", "install", "--target", installed, *missing)
            source.parent.rename(build_directory)
    import_path = run_python(
        build_directory, build_directory, "-c", "import aedfast; print(aedfast.__file__)"
    )
    if not Path(import_path).is_relative_to(build_directory):
        raise ComparisonError(
            f"{import_path} shadows the build; use an environment with no editable install"
        )
    return build_directory


def run_python(build_directory, cwd, *arguments, check=True):
    environment = {"AEDFAST_SCAPES": str(CHECKOUT / ".benchmarks"), **os.environ}
    environment["PYTHONPATH"] = str(build_directory / "installed")
    return run_command(sys.executable, *arguments, cwd=cwd, env=environment, check=check)


def measure_benchmarks(build_directory, source, selection, check):
    """Return each benchmark's minimum time in seconds, measured in one process."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "times.json")
        options = "--no-peers", "--benchmark-max-time=0.5", f"--benchmark-json={report}"
        options += ("--continue-on-collection-errors",)
        run_python(build_directory, source, "-m", "pytest", *options, *selection, check=check)
        results = json.loads(report.read_text() or "{}") if report.exists() else {}
    return {entry["fullname"]: entry["stats"]["min"] for entry in results.get("benchmarks", [])}


def is_slower(before, after, tolerance):
    """Compare minima, since noise only adds time. The new one must also exceed the old median."""
    return min(after) > (1 + tolerance) * min(before) and min(after) > median(before)


def compare_builds(old, new, selection, rounds, tolerance):
    before, after = defaultdict(list), defaultdict(list)
    # An apparent slowdown is confirmed by a second series of rounds.
    for _ in range(2):
        for round_index in range(rounds):
            print(f"Round {round_index + 1} of {rounds}", flush=True)
            for build_directory, times in [(old, before), (new, after)][:: (-1) ** round_index]:
                # The old build may lack what a new benchmark calls.
                timings = measure_benchmarks(
                    build_directory, new / "source", selection, check=times is after
                )
                for name, seconds in timings.items():
                    times[name].append(seconds)
        common_names = sorted(before.keys() & after.keys())
        selection = [
            name for name in common_names if is_slower(before[name], after[name], tolerance)
        ]
        if not selection:
            break
    if not common_names:
        raise ComparisonError("no benchmark ran on both commits")
    print(f"\n{'old, ms':>10} {'new, ms':>10} {'change':>7} {'noise':>6}")
    for name in common_names:
        old_time, new_time = min(before[name]), min(after[name])
        change, noise = new_time / old_time - 1, median(before[name]) / old_time - 1
        columns = f"{old_time * 1e3:10.3f} {new_time * 1e3:10.3f} {change:+7.0%} {noise:6.0%}"
        print(f"{columns}  {name}{'  SLOWER' if name in selection else ''}")
    for name in sorted(after.keys() - before.keys()):
        print(f"Not compared, as it does not run on the old commit: {name}")
    return selection


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", default="HEAD")
    parser.add_argument("-k", default="", help="choose benchmarks, as in pytest")
    parser.add_argument("--path", default="benchmarks", help="a file or directory of benchmarks")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each commit")
    parser.add_argument("--tolerance", type=float, default=0.1, help="allowed relative slowdown")
    parser.add_argument("--builds", type=Path, help="a directory in which to cache builds")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        builds_root = (args.builds or Path(scratch)).resolve()
        builds_root.mkdir(parents=True, exist_ok=True)
        try:
            old, new = build_commit(args.old, builds_root), build_commit(args.new, builds_root)
            slower = compare_builds(
                old, new, [args.path, "-k", args.k], args.rounds, args.tolerance
            )
        except ComparisonError as error:
            print(error, file=sys.stderr)
            return 2
    print(f"Slower: {len(slower)}" if slower else "No slowdown beyond the noise")
    return 1 if slower else 0


if __name__ == "__main__":
    sys.exit(main())
