"""From recordings to frames, segment features and results, through the cache."""

import hashlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from operator import call
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from aedfast._parallel.cache import Cache, EntryWriter, read_entry
from aedfast._parallel.mapping import capture_audio_error
from aedfast._serialization.model_file import get_function_name
from aedfast._utils.streams import run_stream
from aedfast._utils.threads import limit_threads, raise_if_cancelled
from aedfast.audio.reader import read_blocks
from aedfast.audio.samples import convert_to_mono
from aedfast.audio.source import MIN_BANDWIDTH_CHECK_SECONDS
from aedfast.audio.wav import read_wav_clips
from aedfast.exceptions import AudioError
from aedfast.features.base import FrameExtractor, SegmentFeatureExtractor
from aedfast.features.custom import SampleFrames, get_custom_features
from aedfast.features.projection import ProjectedFeatures
from aedfast.features.segments import SegmentBlocks, Segments, SegmentStream, extract_segment_batch
from aedfast.types import EndOfStream, Float32, Recording

READ_BLOCK_SAMPLES = 2**21  # large enough to amortise the interpreter's cost per block

BATCH_SAMPLES = 2**19  # the total length of the clips in one call of the feature kernels
MAX_BATCH_FILES = 32


class SyntheticRecording(ABC):
    """A recording that is generated for training. Its samples are rendered on demand."""

    @abstractmethod
    def render(self) -> Recording: ...


type Audio = Recording | SyntheticRecording
type RowBlocks = Iterator[tuple[Float32, EndOfStream | None]]
"""Blocks of samples or frames. Only the last has an end-of-stream record."""


def read_samples(
    audio: Audio, frame_extractor: FrameExtractor, allow_int16: bool = True
) -> RowBlocks:
    """Yield a recording's samples at the rate and in the format that the extractor accepts."""
    for block in read_blocks(
        audio.render() if isinstance(audio, SyntheticRecording) else audio,
        frame_extractor.sample_rate,
        fmax=frame_extractor.fmax,
        block_samples=READ_BLOCK_SAMPLES,
        allow_int16=allow_int16 and frame_extractor.accepts_int16,
    ):
        raise_if_cancelled()
        yield block


def read_frames(
    audio: Audio, frame_extractor: FrameExtractor, cache: Cache | None = None
) -> RowBlocks:
    """Yield a recording's frames, from the cache if it has them."""

    def compute_frames() -> RowBlocks:
        return run_stream(frame_extractor.create_stream(), read_samples(audio, frame_extractor))

    entry = cache.get_entry_path(audio, frame_extractor) if cache else None
    return read_through_cache(cache, entry, frame_extractor.width, compute_frames)


def read_through_cache(
    cache: Cache | None, entry: Path | None, width: int, compute_rows: Callable[[], RowBlocks]
) -> RowBlocks:
    """Yield the rows of ``entry``. If it is missing or damaged, recompute it and yield the rest."""
    n_yielded = 0
    for rows, end in read_entry(entry, width) if entry else ():
        raise_if_cancelled()
        yield rows, end
        if end:
            return
        n_yielded += len(rows)
    with ExitStack() as stack:
        writer = None
        if cache and entry and cache.writable:
            writer = stack.enter_context(EntryWriter(entry, cache.temporary))
        for rows, end in compute_rows():
            if writer:
                writer.write_block(rows, end)
            if end or n_yielded < len(rows):
                yield rows[n_yielded:], end
            n_yielded = max(0, n_yielded - len(rows))


def populate_cache(frame_extractors: Sequence[FrameExtractor], cache: Cache, audio: Audio) -> None:
    """Write every missing entry. Extractors with equal rates and bandwidths share one decoding."""
    missing: dict[tuple[int, float], dict[Path | None, FrameExtractor]] = {}
    for extractor in frame_extractors:
        if isinstance(extractor, SampleFrames):  # the rows of a custom function are cached instead
            continue
        entry = cache.get_entry_path(audio, extractor)
        if not (entry and entry.exists()):
            missing.setdefault((extractor.sample_rate, extractor.fmax), {})[entry] = extractor
    for group in missing.values():
        with ExitStack() as stack:
            outputs = []
            for entry, extractor in group.items():
                if entry:
                    writer = stack.enter_context(EntryWriter(entry, cache.temporary))
                    outputs.append((extractor.create_stream(), writer))
            for block, end in read_samples(audio, next(iter(group.values())), allow_int16=False):
                for stream, writer in outputs:
                    writer.write_block(stream.push(block, bool(end)), end)


def open_inference_cache(
    directory: str | PathLike[str] | None, features: SegmentFeatureExtractor
) -> Cache | None:
    """Open a cache for inference. Only custom rows are written: frames would fill the disk."""
    if directory is None:
        return None
    is_custom = get_custom_features(features) is not None
    if is_custom:
        Path(directory).mkdir(parents=True, exist_ok=True)
    return Cache(Path(directory), writable=is_custom)


def _get_rows_key(features: SegmentFeatureExtractor) -> object | None:
    """Return the cache key of a custom function's rows: its name and its exact probe output."""
    custom = get_custom_features(features)
    if not (custom and custom.fingerprint):
        return None
    digest = hashlib.sha256(custom.fingerprint.rows.tobytes())
    if isinstance(features, ProjectedFeatures):
        digest.update(features.projection.biases.tobytes())
    name = get_function_name(custom.function)
    return features.frame_extractor, features.layout, name, digest.hexdigest()


def read_cached_segments(
    audio: Audio, features: SegmentFeatureExtractor, cache: Cache | None
) -> SegmentBlocks | None:
    """Return blocks of segments, or None if the cache would be neither read nor written."""
    key = cache and _get_rows_key(features)
    entry = cache and cache.get_entry_path(audio, key or features.frame_extractor)
    if not (cache and entry and (cache.writable or entry.exists())):
        return None
    if not key:
        frames = read_frames(audio, features.frame_extractor, cache)
        return SegmentStream(features).process_blocks(frames)

    def compute_masked_rows() -> RowBlocks:
        for rows, is_non_silent, _, end in read_segment_blocks(audio, features, None):
            yield np.column_stack([rows, is_non_silent]), end

    blocks = read_through_cache(cache, entry, features.width + 1, compute_masked_rows)
    no_frames = np.empty((0, features.frame_extractor.width), np.float32)
    return ((rows[:, :-1].copy(), rows[:, -1] > 0, no_frames, end) for rows, end in blocks)


def read_segment_blocks(
    audio: Audio, features: SegmentFeatureExtractor, cache: Cache | None
) -> SegmentBlocks:
    """Yield blocks of a recording's segments. The cached rows of a custom function lack frames."""
    if cached := read_cached_segments(audio, features, cache):
        return cached
    return SegmentStream(features).process_blocks(read_frames(audio, features.frame_extractor))


class SegmentProcessor[Result](ABC):
    """Computes one result per job. A job is a recording, and the intervals to skip or None.

    Short clips go through each kernel in batches, because the overhead of a call exceeds the cost
    of a second of audio. A longer recording is processed block by block, in constant memory. The
    two paths give bitwise identical results.
    """

    cache: Cache | None

    @property
    @abstractmethod
    def features(self) -> SegmentFeatureExtractor: ...

    @abstractmethod
    def process_blocks(self, blocks: SegmentBlocks, skip: Any, /) -> Result:
        """Return the result for one recording, from blocks of its segments."""

    @abstractmethod
    def process_clips(self, clips: list[Segments], /) -> list[Result]:
        """Return the result for each of a batch of complete clips."""

    def __call__(self, job: tuple[Audio, Any]) -> Result:
        audio, skip = job
        return self._process_on_one_thread(
            read_segment_blocks(audio, self.features, self.cache), skip
        )

    def _process_on_one_thread(self, blocks: SegmentBlocks, skip: Any) -> Result:
        with limit_threads(1):
            return self.process_blocks(blocks, skip)

    def batch(self, jobs: list[tuple[Audio, Any]]) -> Iterator[list[Result | AudioError]]:
        """Yield lists of results in the order of ``jobs``. A failure is yielded as a value."""
        clips: list[Segments] = []
        queue, n_samples, expect_short = deque(jobs), 0, True
        has_cached_rows = bool(self.cache and get_custom_features(self.features))
        while queue:
            decoded, unbatched = self._read_clips(queue, expect_short and not has_cached_rows)
            expect_short = bool(decoded) and decoded[-1][1].seconds < MIN_BANDWIDTH_CHECK_SECONDS
            if decoded:
                samples, ends = zip(*decoded, strict=True)
                seconds, warnings = zip(*ends, strict=True)
                frames = self.features.frame_extractor.transform_batch(samples)
                bags, masks = extract_segment_batch(self.features, frames)
                clips += map(Segments, bags, masks, seconds, warnings, frames, strict=True)
                n_samples += sum(map(len, samples))
            if clips and (unbatched or not queue or n_samples >= READ_BLOCK_SAMPLES):
                yield [*self.process_clips(clips)]
                clips, n_samples = [], 0
            if isinstance(unbatched, AudioError):
                yield [unbatched]
            elif unbatched:
                yield [capture_audio_error(call, unbatched)]

    def _read_clips(
        self, jobs: deque[tuple[Audio, Any]], expect_short: bool
    ) -> tuple[list[tuple[Float32, EndOfStream]], Callable[[], Result] | AudioError | None]:
        """Pop and decode a batch of jobs.

        Return the clips, and the error or the deferred work of a job that ended the batch early.
        With ``expect_short``, the bulk reader for short WAV files is tried first.
        """
        extractor, clips, n_samples = self.features.frame_extractor, [], 0
        if expect_short:
            next_jobs = islice(jobs, MAX_BATCH_FILES)
            candidates = [audio if skip is None else None for audio, skip in next_jobs]
            for clip in read_wav_clips(candidates, extractor.sample_rate, BATCH_SAMPLES):
                jobs.popleft()
                clip = clip if extractor.accepts_int16 else convert_to_mono(clip)
                clips.append((clip, EndOfStream(len(clip) / extractor.sample_rate, ())))
        if clips:
            return clips, None
        while jobs and n_samples < BATCH_SAMPLES:
            audio, skip = jobs.popleft()
            if skip is not None:
                return clips, partial(self, (audio, skip))
            if cached := read_cached_segments(audio, self.features, self.cache):
                return clips, partial(self._process_on_one_thread, cached, None)
            blocks = read_samples(audio, extractor)
            try:
                samples, end = next(blocks)
            except AudioError as error:
                return clips, error.with_traceback(None)
            if not end:
                frames = run_stream(extractor.create_stream(), chain([(samples, None)], blocks))
                segments = SegmentStream(self.features).process_blocks(frames)
                return clips, partial(self._process_on_one_thread, segments, None)
            clips.append((samples, end))
            n_samples += len(samples)
        return clips, None
