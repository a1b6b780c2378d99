"""A disk cache of frames, keyed by file and settings, so that a recording is decoded only once.

An entry has one record for each block of frames: a header, JSON metadata and the float32 data. Only
the last record has metadata, which is the ``EndOfStream``. Each CRC-32 continues the previous one,
starting from the entry's name, so a truncated, altered, missing or foreign record is detected.
"""

import errno
import hashlib
import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from aedfast import __version__
from aedfast._serialization.atomic import atomic_write
from aedfast._serialization.signature import compute_sample_checksum, read_signature
from aedfast.types import EndOfStream, Float32, Recording

CACHE_VERSION = 4  # part of every key: increment it when any extractor's output changes
_RECORD_HEADER = struct.Struct("<IQI")  # metadata size, data size and CRC-32


def compute_fingerprint(recording: Recording) -> int:
    """Return a fingerprint of a recording's content, or 0 if its file is missing or empty."""
    if isinstance(recording, str | os.PathLike):
        with suppress(OSError):
            if size := os.path.getsize(recording):  # noqa: PTH202 - hot path
                return size % 2**31 << 32 | compute_sample_checksum(recording, size)
        return 0
    samples = np.asarray(recording[0])
    return samples.size % 2**31 << 32 | zlib.crc32(samples[:: 1 + len(samples) // 4096].tobytes())


@dataclass(frozen=True)
class Cache:
    """A directory of cache entries, which is read-only unless ``writable``.

    The user did not request a ``temporary`` cache, so a failure to write to it is ignored.
    """

    directory: Path
    writable: bool = True
    temporary: bool = False

    def __post_init__(self) -> None:
        # A Dask worker has another working directory.
        object.__setattr__(self, "directory", self.directory.absolute())

    def get_entry_path(self, audio: object, extractor: object) -> Path | None:
        """Return the path of the entry for ``audio``, or None if that is not a regular file."""
        if not isinstance(audio, str | os.PathLike) or not (signature := read_signature(audio)):
            return None
        # An edit can keep the size and the mtime, but not the ctime. Windows and FAT report the
        # creation time as the ctime, so there only the signature's checksum detects such an edit.
        file_state = *signature, os.stat(audio).st_ctime_ns  # noqa: PTH116 - hot path
        channel_and_track = getattr(audio, "channel", None), getattr(audio, "track", None)
        source = os.path.realpath(audio), channel_and_track, file_state
        key = ascii((CACHE_VERSION, __version__, *source, extractor))
        return self.directory / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.frames"


def read_entry(entry: Path, width: int) -> Iterator[tuple[Float32, EndOfStream | None]]:
    """Yield the blocks up to any damaged record, the last with its ``EndOfStream``."""
    with suppress(OSError), entry.open("rb") as file:
        remaining_bytes, crc = os.fstat(file.fileno()).st_size, zlib.crc32(entry.name.encode())
        while len(header := file.read(_RECORD_HEADER.size)) == _RECORD_HEADER.size:
            metadata_size, data_size, expected_crc = _RECORD_HEADER.unpack(header)
            remaining_bytes -= len(header) + metadata_size + data_size
            if remaining_bytes < 0:
                return
            metadata, data = file.read(metadata_size), np.empty(data_size, np.uint8)
            file.readinto(data.data)
            crc = _update_crc(crc, metadata, data.data)
            if crc != expected_crc:
                return
            end = None
            if metadata:
                seconds, notes = json.loads(metadata)
                end = EndOfStream(seconds, tuple(notes))
            yield data.view(np.float32).reshape(-1, width), end


def _update_crc(crc: int, metadata: bytes, data: bytes | memoryview) -> int:
    sizes = _RECORD_HEADER.pack(len(metadata), len(data), 0)
    return zlib.crc32(data, zlib.crc32(sizes + metadata, crc))


class EntryWriter:
    """A context manager that writes an entry, which appears once its ``EndOfStream`` is written."""

    def __init__(self, entry: Path, temporary: bool) -> None:
        self._entry, self._temporary, self._stack = entry, temporary, ExitStack()
        self._file: BinaryIO | None = None
        self._crc = zlib.crc32(entry.name.encode())

    def __enter__(self) -> Self:
        with self._handle_write_errors():
            # The CRCs detect damage from a power failure, so no fsync is needed.
            self._file = self._stack.enter_context(atomic_write(self._entry, durable=False))
        return self

    def write_block(self, frames: Float32, end: EndOfStream | None) -> None:
        with self._handle_write_errors():
            if self._file:
                metadata, data = json.dumps(end).encode() if end else b"", frames.tobytes()
                self._crc = _update_crc(self._crc, metadata, data)
                header = _RECORD_HEADER.pack(len(metadata), len(data), self._crc)
                self._file.write(header + metadata + data)
            if end:
                self._stack.close()

    @contextmanager
    def _handle_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.__exit__()
            # The user may delete entries, or their directory, at any time.
            if not (self._temporary or error.errno in (errno.ENOENT, errno.ESTALE)):
                raise OSError(error.errno, error.strerror, str(self._entry.parent)) from None

    def __exit__(self, *_: object) -> None:
        """Discard the entry if it is incomplete."""
        self._file = None
        with suppress(OSError):
            self._stack.__exit__(OSError, OSError(), None)
