"""Each command as a user runs it, start-up included, on the demo's recordings."""

import subprocess
import sys

import pytest

COMMANDS = {
    "train": "train train --labels labels.csv -o m.aed",
    "dry run": "train train --labels labels.csv --dry-run",
    "tag": "tag model.aed unseen -o t.csv",
    "detect": "detect model.aed unseen -o e.tsv",
    "encode": "encode train -o x.npy",
    "evaluate": "evaluate events.tsv --reference truth.tsv",
    "crossval": "crossval train --labels labels.csv --method mifv --folds 2",
    "report": "report model.aed unseen -o r.html",
    "rank-features": "rank-features unseen --labels truth.tsv",
    "info": "info model.aed",
}


def run_command(directory, arguments):
    command = [sys.executable, "-m", "aedfast", *arguments.split()]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    run_command(directory, "demo .")
    return directory


@pytest.mark.parametrize("name", COMMANDS)
def test_command(compare_speed, directory, name):
    compare_speed(lambda: run_command(directory, COMMANDS[name]), rounds=3)
