import os
import re
import shutil
import signal
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

import aedfast

pytestmark = pytest.mark.usefixtures("working_directory")

COMMANDS = [
    "tag model.aed unseen -o out/t.csv",
    "detect model.aed unseen -o out/e.selections.txt --clips out/clips",
    "detect model.aed unseen -o out/scores --format scores",
    "encode unseen -o out/x.npy --n-words 8",
]


def read_outputs():
    files = (path for path in Path("out").rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not path.suffix.startswith(".journal")}


def run_uninterrupted(run, command):
    assert run(*command.split()).status == 0
    expected = read_outputs()
    shutil.rmtree("out")
    return expected


@pytest.fixture
def analyzed_names(monkeypatch):
    """The scanned recordings. Set ``interrupt_at`` to raise KeyboardInterrupt at that count."""

    class Names(list):
        interrupt_at = None

    def record_scan(self, recordings, **options):
        for recording, result in zip(
            recordings, scans[type(self)](self, recordings, **options), strict=True
        ):
            if len(names) == names.interrupt_at:
                names.interrupt_at = None
                raise KeyboardInterrupt
            names.append(Path(recording).stem[-2:])
            yield result

    names = Names()
    scans = {
        estimator_class: estimator_class.scan
        for estimator_class in (aedfast.Detector, aedfast.Encoder)
    }
    for estimator_class in scans:
        monkeypatch.setattr(estimator_class, "scan", record_scan)
    return names


@pytest.mark.parametrize("command", COMMANDS)
def test_resume_after_interrupt_analyzes_each_file_once(run, analyzed_names, command):
    expected = run_uninterrupted(run, command)
    analyzed_names[:], analyzed_names.interrupt_at = [], 4
    status, _, err = run(*command.split())
    assert (status, "add --resume" in err) == (130, True)
    assert not any("status" in path.name for path in read_outputs())
    shutil.rmtree("out/clips", ignore_errors=True)
    assert run(*command.split(), "--resume").status == 0
    assert analyzed_names == ["01", "02", "03", "04", "05", "06"]
    assert read_outputs() == expected


def test_resume_analyzes_only_new_changed_and_failed_files(run, analyzed_names):
    command = COMMANDS[0]
    Path("unseen/unseen00.wav").touch()
    assert run(*command.split()).status == 1
    for name in ("00", "03", "07"):
        shutil.copy("unseen/unseen01.wav", f"unseen/unseen{name}.wav")
    Path("unseen/unseen05.wav").unlink()
    analyzed_names.clear()
    assert run(*command.split(), "--resume").status == 0
    assert analyzed_names == ["00", "03", "07"]
    assert read_outputs() == run_uninterrupted(run, command)


def test_resume_with_other_settings_or_model_is_refused(run):
    command = ["detect", "model.aed", "unseen", "-o", "out/e.tsv", "--resume"]
    run(*command)
    expected = read_outputs()
    for flag in (["--threshold", 0.9], ["--classes", "horn"], ["--channel", 1]):
        assert "begun with other settings" in run(*command, *flag).err
    assert "6 of 6" in run(*command, "--jobs", 1).err
    aedfast.load("model.aed").set_params(parents={"tonal": ["horn"]}).save("model.aed")
    assert "begun with another model" in run(*command).err
    assert read_outputs() == expected


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize(
    ("command", "max_file_bytes"),
    [*product(COMMANDS, [0, 400, 20_000]), *product(COMMANDS[1:3], [50_000])],
)
def test_resume_after_full_disk_matches_uninterrupted_run(run, command, max_file_bytes):
    import resource

    expected = run_uninterrupted(run, command)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        status, _, err = run(*command.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert re.search(r"error: \S*out\S+: (File too large|.*free disk space)", err), err
    outputs = {path: data for path, data in read_outputs().items() if path.suffix != ".encoder"}
    assert outputs.items() <= expected.items()
    assert run(*command.split(), "--resume").status == 0
    assert read_outputs() == expected


KILL_SCRIPT = """
import os, sys
from pathlib import Path
from aedfast.cli import main

def replace_or_kill(old, new, allowed=iter(range(int(sys.argv[1]))), replace=os.replace):
    if "out" in new.parts and next(allowed, None) is None:
        os.kill(os.getpid(), 9)
    replace(old, new)

os.replace = lambda old, new: replace_or_kill(Path(old), Path(new))
main(sys.argv[2:])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("command", "renames"), [*zip(COMMANDS[1:], (3, 2, 2), strict=True)])
def test_resume_after_sigkill_matches_uninterrupted_run(run, command, renames):
    expected = run_uninterrupted(run, command)
    killed = subprocess.run([sys.executable, "-c", KILL_SCRIPT, str(renames), *command.split()])
    assert killed.returncode == -signal.SIGKILL
    assert any(path.suffix == ".partial" for path in read_outputs())
    status, _, err = run(*command.split(), "--resume")
    assert (status, "Resuming: 0" in err) == (0, False)
    assert read_outputs() == expected
