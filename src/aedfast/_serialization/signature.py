"""Recognizing files without reading all of them: file signatures and index directories."""

import os
import stat
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

INDEX_DATABASE = "recordings.sqlite"
_INDEX_FILE_PATTERNS = (INDEX_DATABASE, "features.aed", "vectors-*.bin")
_SAMPLE_BYTES = 2**12


class FileSignature(NamedTuple):
    """A file's size, modification time and sample checksum. Indexes store these fields.

    The checksum is needed because recorders on one schedule write files with equal names, sizes
    and modification times.
    """

    size: int
    mtime_ns: int
    checksum: int


def compute_sample_checksum(path: str | os.PathLike[str], size: int) -> int:
    """Return the CRC-32 of 4 KiB from each of the start, middle and end of a file of ``size``."""
    checksum = 0
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 - hot path
        for start in (0, size // 2, max(size - _SAMPLE_BYTES, 0)):
            file.seek(start)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return checksum


def read_signature(
    path: str | os.PathLike[str], known: FileSignature | None = None, *, sample: bool = True
) -> FileSignature | None:
    """Return the signature of ``path``, or None if it is not an accessible regular file.

    If ``known`` has the file's size and modification time, it is returned and the file is not read.
    With ``sample=False`` the file is never read, and the checksum is 0.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 - hot path
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    if known and known[:2] == (status.st_size, status.st_mtime_ns):
        return known
    checksum = compute_sample_checksum(path, status.st_size) if sample else 0
    return FileSignature(status.st_size, status.st_mtime_ns, checksum)


def has_changed(path: str | os.PathLike[str], signature: FileSignature) -> bool:
    """Return whether the file's content differs from ``signature``. A missing file gives False.

    A new modification time alone, as after a copy, is not a change.
    """
    current = read_signature(path, signature)
    return current is not None and current._replace(mtime_ns=signature.mtime_ns) != signature


def is_index(path: Path) -> bool:
    """Return whether ``path`` is the directory of a search index."""
    return os.path.isfile(os.path.join(path, INDEX_DATABASE))  # noqa: PTH113, PTH118 - hot path


def list_index_files(directory: Path) -> list[Path]:
    """Return the files that make up the index in ``directory``."""
    return [path for pattern in _INDEX_FILE_PATTERNS for path in directory.glob(pattern)]
