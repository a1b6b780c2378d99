import io
import shutil
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from aedfast.cli import main


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def _run_command(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", newline=""), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as exit_info:
        main([*map(str, arguments)])
    return CommandResult(exit_info.value.code, out.detach().getvalue().decode(), err.getvalue())


@pytest.fixture(scope="session")
def run():
    """``run(*arguments)`` runs the command in this process, and gives (status, out, err)."""
    return _run_command


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    return directory, _run_command("demo", directory)


@pytest.fixture(scope="session")
def demo(demo_run):
    """A directory in which ``aedfast demo`` has run. Do not write to it."""
    directory, result = demo_run
    assert result.status == 0, result.err
    return directory


@pytest.fixture
def working_directory(demo, tmp_path, monkeypatch):
    """Work in a new directory with a copy of the demo's ``model.aed`` and ``unseen``."""
    shutil.copy(demo / "model.aed", tmp_path)
    shutil.copytree(demo / "unseen", tmp_path / "unseen")
    monkeypatch.chdir(tmp_path)
    return tmp_path
