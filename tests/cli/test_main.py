import json
import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest

import aedfast


def test_demo_detects_all_synthetic_events(demo_run):
    directory, (status, out, _) = demo_run
    detected_count, total = map(
        int, re.search(r"Found (\d+) of (\d+) synthetic events", out).groups()
    )
    assert status == 0
    truth = aedfast.read_labels(directory / "truth.tsv", directory / "unseen")
    assert (len(truth.paths), sum(map(len, truth.events))) == (6, total)
    assert detected_count == total
    spans = re.findall(r"([\d.]+)-([\d.]+) +([\d.]+)-([\d.]+)$", out, re.M)
    assert len(spans) == total
    assert max(abs(float(span[i]) - float(span[i + 2])) for span in spans for i in (0, 1)) < 0.05


def test_demo_search_matches_query_class(demo_run):
    heading, table = (
        demo_run[1].out.split("Searching the 80 for one clip of a ")[1].split("\n\n")[:2]
    )
    assert table.count(heading.split(",")[0]) == 5


def test_demo_refuses_non_empty_directory(run, working_directory):
    status, _, err = run("demo", "unseen")
    assert (status, "is in use" in err) == (2, True)


def test_info_prints_classes_and_sample_rate(run, demo):
    description = json.loads(run("info", demo / "model.aed", "--json").out)
    assert [item["name"] for item in description["classes"]] == ["horn", "rattle", "whistle"]
    assert "16000 Hz" in run("info", demo / "model.aed").out


def test_version_flag_prints_version(run):
    assert run("--version") == (0, f"aedfast {aedfast.__version__}\n", "")


def test_help_does_not_import_library():
    code = (
        "import atexit, sys; from aedfast.cli import main\n"
        "atexit.register(lambda: print({'numpy', 'rich', 'av', 'sklearn'} & set(sys.modules)))\n"
        "main(['--help'])"
    )
    out = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "detect" in out
    assert out.endswith("set()\n")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("info gone.aed", "gone.aed"),
        ("info unseen/unseen01.wav", "unseen01.wav"),
        ("tag model.aed typo", "no such file or directory: typo"),
        ("tag unseen model.aed", "unseen"),
        ("tag model.aed unseen -o tags.xlsx", "ends in one of .csv"),
        ("tag model.aed unseen -o unseen", "--format"),
        ("tag model.aed unseen -o model.aed/tags.csv", "model.aed"),
        ("tag model.aed unseen --resume", "needs an output"),
        ("tag model.aed -", "aedfast detect MODEL -"),
        ("detect model.aed unseen --format praat", "one of tsv, csv"),
        ("detect model.aed unseen --classes cow", "no class 'cow'"),
        ("detect model.aed unseen --threshold 2", "--threshold"),
        ("detect model.aed unseen --threshold nan", "threshold"),
        ("detect model.aed unseen -o a.vtt", "holds one recording"),
        ("detect model.aed unseen --clock", "no start time"),
        ("detect model.aed unseen --clock -o a.vtt", "--clock needs a format"),
        ("detect model.aed unseen --clips .", "a separate directory"),
        ("detect model.aed unseen --channel 2", "no channel 2, only 1"),
        ("detect model.aed unseen --track 2", "no audio track 2, only 1"),
        ("detect model.aed - --clips clips", "does not apply to standard input"),
        ("detect model.aed unseen -o model.aed --format tsv", "also an input"),
        ("detect model.aed unseen/unseen02.wav -o unseen/unseen01.wav --format tsv", "a recording"),
        ("detect model.aed unseen --channel 1 --channel 2", "--channel takes one value"),
        ("tag model.aed unseen -o a.csv --output=b.csv", "--output/-o takes one value"),
        ("train unseen -o m.aed --seed 1 --seed 1", "--seed takes one value"),
        ("detect model.aed unseen --threshold 0.5 --threshold 0.6", "repeats an earlier"),
        ("detect model.aed unseen --threshold horn=0.5 --threshold Horn=1", "repeats an earlier"),
        ("train unseen", "-o model.aed"),
        ("train unseen -o m.aed --labels gone.csv", "gone.csv"),
        ("train unseen -o m.aed --set C", "NAME=VALUE"),
        ("train unseen -o labels.csv", "named like a table"),
    ],
)
def test_usage_error_prints_message_and_changes_no_file(run, working_directory, command, cause):
    before = {path: path.read_bytes() for path in working_directory.rglob("*") if path.is_file()}
    status, _, err = run(*command.split())
    assert (status, cause in err) == (2, True), err
    assert {
        path: path.read_bytes() for path in working_directory.rglob("*") if path.is_file()
    } == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_progress_bars_require_terminal(run, working_directory):
    import pty

    command = ["tag", "model.aed", "unseen", "-o", "tags.csv"]
    controller_fd, terminal_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [sys.executable, "-m", "aedfast", *command], stderr=terminal_fd, env=environment
    ):
        os.close(terminal_fd)
        screen_output = b""
        with suppress(OSError), os.fdopen(controller_fd, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                screen_output += chunk
    assert re.search(r"Analysing .*━.*6/6", screen_output.decode())
    assert "━" not in run(*command).err
