"""Atomic writes, which never leave a partial file under the final name, and output locks."""

# ruff: noqa: PTH101, PTH105, PTH108, PTH109, PTH117, PTH118

import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO

from aedfast.exceptions import InputError


@contextmanager
def add_path_to_errors(path: object) -> Iterator[None]:
    """Set ``path`` as the filename of any ``OSError``. A failed write has none otherwise."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


class _FileWithPathInErrors(io.FileIO):
    def write(self, data: Any, /) -> int:
        with add_path_to_errors(self.name):
            return super().write(data)


def open_output(path: Path | str, mode: str = "wb", *, name: Path | None = None) -> BinaryIO:
    """Open a binary file whose errors, such as a full disk, include ``name`` or else ``path``."""
    with add_path_to_errors(name or path):
        raw_file = _FileWithPathInErrors(path, mode)
    raw_file.name = str(name or path)
    return io.BufferedRandom(raw_file) if "+" in mode else io.BufferedWriter(raw_file, 2**16)


@contextmanager
def atomic_write(
    path: str | os.PathLike[str],
    *,
    sole_writer: bool = False,
    durable: bool = True,
    approve: Callable[[Path, Path], bool] | None = None,
) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that replaces ``path`` if the block succeeds.

    A symbolic link's target is replaced, and a replaced file keeps its permissions. A device or a
    pipe, such as ``/dev/stdout``, is written directly.

    For a ``sole_writer`` the temporary name is fixed, so a killed process's file is removed.
    ``durable`` calls ``fsync``. ``path`` is kept if ``approve(path, finished_file)`` is false.
    """
    # This runs for every clip, and pathlib would cost more than the system calls do.
    path = path if isinstance(path, Path) else Path(path)
    target, mode = str(path), _read_mode(path)
    if stat.S_ISLNK(mode):
        target, mode = os.path.realpath(path), path.stat().st_mode if path.exists() else 0
    if mode and not stat.S_ISREG(mode):
        with open_output(path) as file:
            yield file
        return
    if not os.path.isabs(target):  # guards against chdir; abspath resolves link/.. incorrectly
        target = os.path.join(os.getcwd(), target)
    directory, name = os.path.split(target)
    token = sha256(os.fsencode(name)).digest() if sole_writer else os.urandom(6)
    temporary_path = os.path.join(directory, f".{name[:40]}.{token[:6].hex()}.partial")
    is_renamed = False
    try:
        with _create_temporary_file(temporary_path, path) as file:
            if mode:
                os.chmod(temporary_path, stat.S_IMODE(mode))
            yield file
            with add_path_to_errors(path):  # a network drive may report a failed write only now
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
                file.close()
        if approve is None or approve(path, Path(temporary_path)):
            with add_path_to_errors(path):
                os.replace(temporary_path, target)
            is_renamed = True
    finally:
        if not is_renamed and os.path.lexists(temporary_path):
            os.unlink(temporary_path)


def _read_mode(path: Path) -> int:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.lstat(path).st_mode
    return 0


def _create_temporary_file(temporary_path: str, name: Path) -> BinaryIO:
    with suppress(FileExistsError):
        return open_output(temporary_path, "xb", name=name)
    with add_path_to_errors(name):
        os.unlink(temporary_path)
    return open_output(temporary_path, "xb", name=name)


def hold_lock(file: BinaryIO, output: Path) -> None:
    """Lock ``file`` until it is closed, or raise ``InputError`` naming ``output`` if it is held."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(2**30)  # SQLite never reads or writes this byte, which may be past the end
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:
        raise InputError(f"another run is writing {output}") from None
    except OSError:  # some network drives have no locks
        return
