"""Matrices on disk: rows in temporary files, and .npy files written in constant memory."""

import mmap
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import pairwise
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from aedfast._serialization.atomic import add_path_to_errors
from aedfast.types import Float32

MAX_BUFFER_BYTES = 2**23  # per recording; several recordings may be in progress
MIN_EVICTED_BYTES = 2**28  # a smaller memory map stays resident, which is faster


class RowSpool(ExitStack):
    """Collects float32 matrices, in a temporary file once they exceed ``max_buffer_bytes``.

    The returned arrays are then read-only memory maps. The file is deleted with the last of them.
    """

    def __init__(self, width: int, max_buffer_bytes: int | None = None) -> None:
        super().__init__()
        self._width, self._row_offsets = width, [0]
        self._max_buffer_bytes = MAX_BUFFER_BYTES if max_buffer_bytes is None else max_buffer_bytes
        self._buffer: list[Float32] = [np.empty((0, width), np.float32)]
        self._file: IO[bytes] | None = None

    def append(self, rows: Float32) -> None:
        self._buffer.append(rows)
        self._row_offsets.append(self._row_offsets[-1] + len(rows))
        if 4 * self._width * self._row_offsets[-1] <= self._max_buffer_bytes:
            return
        # Unbuffered, so that closing does not repeat a failed write without the directory's name.
        self._file = self._file or self.enter_context(
            tempfile.TemporaryFile(prefix="aedfast-", buffering=0)  # noqa: SIM115
        )
        location = f"{tempfile.gettempdir()} (the temporary directory, set by TMPDIR)"
        while self._buffer:
            data = np.ascontiguousarray(self._buffer.pop(0)).reshape(-1).view(np.uint8).data
            with add_path_to_errors(location):
                while data:
                    data = data[self._file.write(data) :]

    def concatenate_rows(self) -> Float32:
        """Return all rows as one matrix."""
        if self._file is None:
            return np.concatenate(self._buffer)
        shape = self._row_offsets[-1], self._width
        return np.asarray(np.memmap(self._file, np.float32, "r", shape=shape))

    def split_rows(self) -> list[Float32]:
        """Return a view of each appended matrix."""
        rows = self.concatenate_rows()
        return [rows[start:stop] for start, stop in pairwise(self._row_offsets)]


def evict_mapped_pages(views: Iterable[NDArray[Any]], min_bytes: int | None = None) -> None:
    """Evict the pages of read-only memory maps over ``min_bytes``. The views stay valid."""
    mappings, min_bytes = {}, MIN_EVICTED_BYTES if min_bytes is None else min_bytes
    for view in views:
        array: Any = view
        while isinstance(array.base, np.ndarray):
            array = array.base
        if isinstance(array, np.memmap) and array.mode == "r" and array.nbytes > min_bytes:
            mappings[id(array)] = array.base
    for mapping in mappings.values():
        if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)


def write_npy(file: BinaryIO, blocks: Iterable[Float32], width: int) -> None:
    """Write C-contiguous float32 rows, or blocks of rows, in constant memory."""
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (0, width)}
    # The format pads the header, so that the row count can grow in place.
    np.lib.format.write_array_header_1_0(file, header)
    row_count = sum(file.write(block.data) for block in blocks) // (4 * width)
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header | {"shape": (row_count, width)})
