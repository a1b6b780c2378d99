"""Streams of segment features, with a mask of the steps that are not digital silence."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from aedfast._utils.streams import coalesce_blocks, concatenate_blocks, run_stream
from aedfast.audio.samples import (
    DownmixStream,
    Resampler,
    check_finite_samples,
    check_samples,
    convert_to_mono,
    get_latency_seconds,
    make_offset_remover,
)
from aedfast.exceptions import InputError
from aedfast.features.base import SegmentFeatureExtractor, SegmentLayout
from aedfast.types import EndOfStream, Float32, Mask

MIN_FRAME_BLOCK_BYTES = 1_500_000  # about a minute, to amortise the interpreter's cost per block

type SegmentBlocks = Iterator[tuple[Float32, Mask, Float32, EndOfStream | None]]
"""Segment rows, their non-silent mask, the input frames, and the end-of-stream record or None."""


class Segments(NamedTuple):
    """All the segments of one recording, and its frames if they were retained."""

    rows: Float32
    is_non_silent: Mask
    seconds: float
    warnings: tuple[str, ...]
    frames: Float32 | None = None


class SegmentStream:
    """Emits a segment once it is known whether it is the last one, whose step is longer."""

    def __init__(self, features: SegmentFeatureExtractor) -> None:
        self._features, self._stream = features, features.create_stream()
        self._pending_rows: Float32 = np.empty((0, features.width), np.float32)
        self._pending_mask: Mask = np.empty(0, bool)
        self.n_frames = self._n_emitted = 0

    def push(self, frames: Float32, is_last: bool) -> tuple[Float32, Mask]:
        return self._emit_rows(self._stream.push(frames, is_last), frames, is_last)

    def process_blocks(self, blocks: Iterable[tuple[Float32, EndOfStream | None]]) -> SegmentBlocks:
        """Push every block of frames. Idle threads process later blocks concurrently."""
        queued_frames: deque[Float32] = deque()

        def enqueue_blocks() -> Iterator[tuple[Float32, EndOfStream | None]]:
            for frames, end in coalesce_blocks(blocks, MIN_FRAME_BLOCK_BYTES):
                queued_frames.append(frames)
                yield frames, end

        for rows, end in run_stream(self._stream, enqueue_blocks()):
            frames = queued_frames.popleft()
            yield *self._emit_rows(rows, frames, bool(end)), frames, end

    def _emit_rows(self, rows: Float32, frames: Float32, is_last: bool) -> tuple[Float32, Mask]:
        layout, first = self._features.layout, self._n_emitted
        frame_mask = self._features.frame_extractor.get_non_silent_mask(frames)
        self.n_frames += len(frames)
        if len(self._pending_rows):
            rows = concatenate_blocks([self._pending_rows, rows])
        if len(self._pending_mask):
            frame_mask = np.concatenate([self._pending_mask, frame_mask])
        n_rows, n_frames = len(rows), len(frame_mask)
        if not is_last:
            n_rows = min(n_rows, layout.count_segments(self.n_frames) - 1 - first)
            n_frames = layout.get_start_frames(first + n_rows) - layout.get_start_frames(first)
        self._pending_rows, self._pending_mask = rows[n_rows:], frame_mask[n_frames:]
        self._n_emitted += n_rows
        return rows[:n_rows], _reduce_mask(layout, frame_mask[:n_frames], first, n_rows)


def _reduce_mask(layout: SegmentLayout, frame_mask: Mask, first_step: int, n_steps: int) -> Mask:
    """Return, for each step, whether any of its frames is set in ``frame_mask``."""
    if frame_mask.all():
        return np.ones(n_steps, bool)
    starts = layout.get_start_frames(np.arange(first_step, first_step + n_steps))
    return np.logical_or.reduceat(frame_mask, starts - starts[0])


def extract_segment_batch(
    features: SegmentFeatureExtractor, clips: Sequence[Float32]
) -> tuple[list[Float32], list[Mask]]:
    """Return the segment rows and the non-silent mask for the frames of each complete clip."""
    bags = features.transform_batch(clips)
    frame_mask = features.frame_extractor.get_non_silent_mask(np.concatenate(clips))
    if frame_mask.all():
        step_mask = np.ones(max(map(len, bags)), bool)
        return bags, [step_mask[: len(rows)] for rows in bags]
    bounds = pairwise(accumulate(map(len, clips), initial=0))
    return bags, [
        _reduce_mask(features.layout, frame_mask[start:stop], 0, len(rows))
        for (start, stop), rows in zip(bounds, bags, strict=True)
    ]


class LiveSegmentStream:
    """Emits a segment at most ``delay`` seconds of audio after the end of its step.

    ``delay`` includes ``startup_delay``, which applies only once, when the first sound begins.
    Each call returns segment rows, their non-silent mask, and the new frames.
    """

    def __init__(self, features: SegmentFeatureExtractor, sample_rate: int) -> None:
        extractor = features.frame_extractor
        self._resampler = Resampler(sample_rate, extractor.sample_rate)
        rate = self._resampler.rate_in
        self._downmix, self._dc_blocker = DownmixStream(rate), make_offset_remover(rate)
        self._frames, self._segments = extractor.create_stream(), SegmentStream(features)
        self._no_rows = np.empty((0, features.width), np.float32), np.empty(0, bool)
        self._no_frames = np.empty((0, extractor.width), np.float32)
        self._n_samples, self.closed = 0, False
        latency_samples = (features.latency_frames + 3) * extractor.hop + extractor.window_length
        self.delay = latency_samples / extractor.sample_rate
        constant_delay, self.startup_delay = get_latency_seconds(rate)
        self.delay += self._resampler.delay + constant_delay + self.startup_delay

    @property
    def seconds(self) -> float:
        return self._n_samples / self._resampler.rate_in

    def push(self, block: ArrayLike) -> tuple[Float32, Mask, Float32]:
        """Process samples shaped (n,) or (n, channels). An invalid block changes no state."""
        if self.closed:
            raise InputError("the stream is closed")
        try:
            samples = check_samples(block)
            check_finite_samples(convert_to_mono(samples))
        except InputError as error:
            raise InputError(f"block: {error}") from None
        mono = self._dc_blocker.push(self._downmix.mix_block(samples, False), False)
        return self.push_decoded(mono, len(samples))

    def push_decoded(self, samples: Float32, n_recorded: int) -> tuple[Float32, Mask, Float32]:
        """Process mono samples without DC offset, which stand for ``n_recorded`` input samples."""
        self._n_samples += n_recorded
        frames = self._frames.push(self._resampler.push(samples), False)
        rows, is_non_silent = self._segments.push(frames, False) if len(frames) else self._no_rows
        return rows, is_non_silent, frames

    def close(self) -> tuple[Float32, Mask, Float32]:
        """Return the remaining segments. The first call returns at least one if there was audio."""
        was_closed, self.closed = self.closed, True
        if was_closed or not self._n_samples:
            return *self._no_rows, self._no_frames
        remainder = self._downmix.mix_block(np.empty(0, np.float32), True)
        remainder = self._dc_blocker.push(remainder, True)
        frames = self._frames.push(self._resampler.push(remainder, True), True)
        if not (len(frames) or self._segments.n_frames):  # a sample or two can vanish in resampling
            frames = self._frames.push(np.zeros(1, np.float32), True)
        return *self._segments.push(frames, True), frames
