"""Sliding windows over rows that arrive in blocks: samples, frames or segments."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from aedfast._utils.threads import run_on_idle_threads
from aedfast.types import Float32

_MIN_UNCOPIED_WINDOWS = 256  # copying a block of this many windows costs more than a second call

# Freeing one large array raises glibc's dynamic mmap and trim thresholds (see mallopt(3)). Blocks
# then reuse heap memory instead of faulting in new pages, which slows long recordings.
np.empty(31 * 2**20, np.uint8)


class Stream(Protocol):
    def push(self, block: Float32, last: bool) -> Float32:
        """Return the output rows that ``block`` completes. Both may be empty."""


def concatenate_blocks(parts: list[Float32]) -> Float32:
    """Concatenate blocks. If the dtypes differ, int16 samples are scaled to floats in [-1, 1]."""
    if len(parts) == 1:
        return parts[0]
    if any(part.dtype != parts[0].dtype for part in parts):
        parts = [part * np.float32(2**-15) if part.dtype == np.int16 else part for part in parts]
    rows = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    if parts[-1].flags.c_contiguous or any(part.strides[1:] != (part.itemsize,) for part in parts):
        return np.concatenate(parts, out=rows)
    np.concatenate([*map(view_rows_as_items, parts)], out=view_rows_as_items(rows))
    return rows


def view_rows_as_items(rows: Float32) -> NDArray[np.void]:
    """View each row as one item. NumPy copies a few columns of a matrix twice as fast that way."""
    return rows.view((np.void, rows.shape[1] * rows.itemsize))


class SlidingWindowStream:
    """A stream whose output ``i`` depends on ``length`` rows from row ``start + i * hop``.

    ``compute(rows, first, n)`` returns ``n`` outputs, the first of which starts at ``rows[first]``.
    A window extends beyond ``rows`` only at the ends of the whole input, where ``compute`` pads it.
    ``compute`` must be stateless, since blocks may be computed concurrently and in any order. Each
    call starts at a multiple of ``group`` outputs. ``count(n_rows)`` is the number of outputs for a
    whole input.
    """

    def __init__(
        self,
        compute: Callable[[Float32, int, int], Float32],
        count: Callable[[int], int],
        *,
        length: int,
        hop: int,
        width: int,
        start: int = 0,
        group: int = 1,
    ) -> None:
        self._compute, self._count, self._group = compute, count, group
        self._length, self._hop, self._width, self._start = length, hop, width, start
        self._buffered: list[NDArray[Any]] = []
        self._n_dropped = self._n_received = self._n_outputs = 0

    def push(self, block: Float32, last: bool) -> Float32:
        return self.make_task(block, last)()

    def make_task(self, block: Float32, last: bool) -> Callable[[], Float32]:
        """Consume ``block``, and return a task that computes its output on any thread."""
        buffered, n_buffered = self._buffered, self._n_received - self._n_dropped
        self._n_received += len(block)
        first = self._start + self._n_outputs * self._hop
        if last:
            n_ready = self._count(self._n_received) - self._n_outputs if self._n_received else 0
        else:
            n_ready = (self._n_received - first - self._length) // self._hop + 1
            n_ready -= n_ready % self._group
        if n_ready <= 0:
            if len(block):
                buffered.append(block.copy())  # the caller may reuse its buffer
            return lambda: np.empty((0, self._width), np.float32)
        # One row is always kept, for a last window that contains only padding.
        first_kept = min(max(first + n_ready * self._hop, 0), self._n_received - 1)
        first, tail_start = first - self._n_dropped, first_kept - self._n_dropped
        self._n_outputs, self._n_dropped = self._n_outputs + n_ready, first_kept
        if buffered and len(block) > _MIN_UNCOPIED_WINDOWS * (self._length + self._hop):
            self._buffered = [block[tail_start - n_buffered :].copy()]
            return partial(
                self._compute_across_boundary, buffered, block, first, n_buffered, n_ready
            )
        rows = concatenate_blocks([*buffered, block])
        self._buffered = [] if last else [rows[tail_start:].copy()]
        return partial(self._compute, rows, first, n_ready)

    def _compute_across_boundary(
        self, buffered: list[Float32], block: Float32, first: int, n_buffered: int, n_outputs: int
    ) -> Float32:
        """Copy only the rows of ``block`` that the windows starting in ``buffered`` need."""
        n_early = max(1, -((first - n_buffered) // self._hop))
        n_early += -n_early % self._group
        boundary = concatenate_blocks([*buffered, block[: self._length + self._group * self._hop]])
        late = self._compute(block, first + n_early * self._hop - n_buffered, n_outputs - n_early)
        return concatenate_blocks([self._compute(boundary, first, n_early), late])


class StreamChain:
    """Streams in series, each consuming the output of the previous one."""

    def __init__(self, *stages: Stream) -> None:
        self.stages = stages

    def push(self, block: Float32, last: bool) -> Float32:
        for stage in self.stages:
            block = stage.push(block, last)
        return block


def run_stream[End](
    stream: Stream, blocks: Iterable[tuple[Float32, End]]
) -> Iterator[tuple[Float32, End]]:
    """Yield the output for each ``(block, end)``, with idle threads working on later blocks.

    ``end`` is true for the last block only, and is passed through.
    """
    if isinstance(stream, StreamChain):
        for stage in stream.stages:
            blocks = run_stream(stage, blocks)
        return iter(blocks)
    if isinstance(stream, SlidingWindowStream):
        return run_on_idle_threads(
            partial(_run_task, stream.make_task(block, bool(end)), end) for block, end in blocks
        )
    return ((stream.push(block, bool(end)), end) for block, end in blocks)


def coalesce_blocks[End](
    blocks: Iterable[tuple[Float32, End]], size: int
) -> Iterator[tuple[Float32, End]]:
    """Concatenate blocks until they reach ``size`` bytes, or one is the last or is empty."""
    parts: list[Float32] = []
    for block, end in blocks:
        parts.append(block)
        if end or not len(block) or sum(part.nbytes for part in parts) >= size:
            merged, parts = concatenate_blocks(parts), []
            yield merged, end


def _run_task[End](task: Callable[[], Float32], end: End) -> tuple[Float32, End]:
    return task(), end


def flag_last_block(blocks: Iterable[Float32]) -> Iterator[tuple[Float32, bool]]:
    """Pair each block with whether it is the last, so that a short input takes one push."""
    blocks = iter(blocks)
    block = next(blocks, None)
    while block is not None:
        next_block = next(blocks, None)
        yield block, next_block is None
        block = next_block


def slice_windows(rows: Float32, first: int, n: int, length: int, hop: int) -> list[Float32]:
    """Return views of ``n`` windows, truncated at the ends of ``rows``."""
    return [rows[max(start, 0) : start + length] for start in range(first, first + n * hop, hop)]
