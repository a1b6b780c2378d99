"""Exit statuses, messages and cleanup of runs that cannot continue."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import aedfast
from aedfast._serialization.arrays import RowSpool

pytestmark = pytest.mark.usefixtures("working_directory")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and /dev/full")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "error: out of memory"),
        (RuntimeError("can't start new thread"), "error: out of memory"),
        (KeyError("a bug"), "Traceback"),
    ],
)
def test_unexpected_error_exits_with_status_2(run, monkeypatch, error, message):
    def scan(*_, **__):
        raise error

    monkeypatch.setattr(aedfast.Detector, "scan", scan)
    status, _, err = run("tag", "model.aed", "unseen", "-o", "t.csv")
    assert (status, err.startswith(message), Path("t.csv").exists()) == (2, True, False)


@on_linux
def test_full_or_closed_stdout_sets_exit_status():
    command = [sys.executable, "-m", "aedfast", "tag", "model.aed", "unseen"]
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with Path("/dev/full").open("wb") as full, os.fdopen(write_fd, "wb") as closed:
        result = [
            subprocess.run(command, stdout=out, stderr=subprocess.PIPE) for out in (full, closed)
        ]
    assert [(item.returncode, item.stderr) for item in result] == [
        (2, b"error: standard output: No space left on device\n"),
        (141, b""),
    ]


@on_linux
def test_full_temporary_directory_error_includes_path():
    import resource

    limits, directory = resource.getrlimit(resource.RLIMIT_FSIZE), tempfile.gettempdir()
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{directory}.*TMPDIR"), RowSpool(9, 0) as spool:
            spool.append(np.ones((9, 9), np.float32))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@on_linux
def test_sigterm_removes_temporary_files(demo, working_directory):
    (temporary := working_directory / "tmp").mkdir()
    command = ["-m", "aedfast", "crossval", demo / "train", "--labels", demo / "labels.csv"]
    with subprocess.Popen(
        [sys.executable, *command], env=os.environ | {"TMPDIR": "tmp"}
    ) as process:
        while not any(temporary.rglob("*.frames")):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.02)
        process.terminate()
    assert (process.returncode, list(temporary.iterdir())) == (128 + signal.SIGTERM, [])
