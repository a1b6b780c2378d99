"""Sampling recordings, and unsupervised fitting of segment features to the sample."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aedfast._parallel.cache import Cache
from aedfast._parallel.mapping import (
    OnError,
    Progress,
    cluster,
    get_active_client,
    map_recordings,
    skip_failures,
)
from aedfast._serialization.arrays import RowSpool
from aedfast._utils.threads import limit_threads
from aedfast.audio.reader import probe_recording
from aedfast.audio.samples import check_sample_rate
from aedfast.exceptions import AudioError, InputError
from aedfast.features.base import FeatureConfig, FrameExtractor, SegmentFeatureExtractor
from aedfast.features.reading import Audio, read_frames, read_segment_blocks
from aedfast.features.segments import Segments
from aedfast.types import Float32, Int64

SAMPLE_RATE_QUANTILE = 0.1
MIN_CLASS_RECORDINGS = 3  # a smaller class does not affect the default sample rate
# Unsupervised stages read recordings in a seeded order up to this total duration.
MAX_SAMPLE_SECONDS = 24 * 3600
MIN_SAMPLE_RECORDINGS, MAX_SAMPLE_RECORDINGS = 64, 20_000


def read_segments(features: SegmentFeatureExtractor, cache: Cache | None, audio: Audio) -> Segments:
    """Return all of a recording's segments, and its mel frames for the event localizer.

    The arrays of a long recording are spilled to disk.
    """
    blocks = read_segment_blocks(audio, features, cache)
    mel, masks = features.mel_extractor, []
    with (
        limit_threads(1),
        RowSpool(features.width) as rows,
        RowSpool(mel.width if mel else 1) as frames,
    ):
        for block_rows, mask, block_frames, end in blocks:  # noqa: B007 - used after the loop
            masks.append(mask)
            rows.append(block_rows)
            if mel:
                frames.append(block_frames[:, : mel.width])
        assert end
        mel_energies = frames.concatenate_rows() if mel else None
        return Segments(rows.concatenate_rows(), np.concatenate(masks), *end, mel_energies)


class _BernoulliSampler:
    """Keeps each window with probability ``fraction``, or one at random if that keeps none."""

    def __init__(self, fraction: float, seed: int) -> None:
        self._fraction, self._rng = fraction, np.random.default_rng(seed)
        self._selected: list[Float32] = []
        self._fallback: list[Float32] = []
        self._min_draw = np.inf

    def add_windows(self, rows: Float32, starts: Int64, length: int) -> None:
        draws = self._rng.random(len(starts))
        for start in starts[draws < self._fraction].tolist():
            self._selected.append(rows[start : start + length].copy())
        if not self._selected and len(draws) and draws.min() < self._min_draw:
            self._min_draw = draws.min()
            self._fallback = [rows[starts[draws.argmin()] :][:length].copy()]

    def get_sample(self) -> list[Float32]:
        return self._selected or self._fallback


def read_excerpts(
    frame_extractor: FrameExtractor, length: int, cache: Cache | None, job: tuple[Audio, float, int]
) -> list[Float32]:
    """Return a random sample of a recording's non-silent excerpts of ``length`` frames.

    ``job`` is the audio, the fraction to sample and a seed.
    """
    audio, fraction, seed = job
    sampler = _BernoulliSampler(fraction, seed)
    remainder = np.empty((0, frame_extractor.width), np.float32)
    with limit_threads(1):
        for block, end in read_frames(audio, frame_extractor, cache):
            frames = np.concatenate([remainder, block]) if len(remainder) else block
            stop = len(frames) if end else len(frames) // length * length
            frames, remainder = frames[:stop], frames[stop:]
            starts = np.arange(0, stop, length)
            frame_mask = frame_extractor.get_non_silent_mask(frames)
            is_non_silent = np.logical_or.reduceat(frame_mask, starts)
            sampler.add_windows(frames, starts[is_non_silent], length)
    return sampler.get_sample()


def read_segment_sample(
    features: SegmentFeatureExtractor, cache: Cache | None, job: tuple[Audio, float, int]
) -> Float32:
    """Return a random sample of a recording's non-silent segments. ``job`` is as for excerpts."""
    audio, fraction, seed = job
    sampler = _BernoulliSampler(fraction, seed)
    with limit_threads(1):
        for rows, is_non_silent, *_ in read_segment_blocks(audio, features, cache):
            sampler.add_windows(rows, np.flatnonzero(is_non_silent), 1)
    return np.concatenate([rows[:0], *sampler.get_sample()])


@dataclass(frozen=True, eq=False)
class InputRecording:
    """``index`` is the position in the user's list. Probing sets the duration and the rate."""

    audio: Audio
    tags: frozenset[str] = frozenset()
    _: KW_ONLY
    index: int = -1
    seconds: float = 0.0
    sample_rate: int = 0

    @property
    def is_user_provided(self) -> bool:
        """Whether it is in the user's list, so that its failure can be passed to ``on_error``."""
        return True


class AnalysisSettings(NamedTuple):
    """The requested sample rate and frequency range, in Hz. None selects the default."""

    sample_rate: int | None = None
    fmin: float | None = None
    fmax: float | None = None

    def create_frame_extractor(
        self, config: FeatureConfig, recordings: Sequence[InputRecording]
    ) -> FrameExtractor:
        rate = _select_sample_rate(recordings) if self.sample_rate is None else self.sample_rate
        return config.create_frame_extractor(check_sample_rate(rate), self.fmin, self.fmax)


def _select_sample_rate(recordings: Sequence[InputRecording]) -> int:
    """Return a low quantile of the files' rates, or the median rate of a class if that is lower.

    At a higher rate, a classifier could learn the missing high frequencies of those recordings.
    """
    rates_by_class: dict[str, list[int]] = {}
    for recording in recordings:
        for name in recording.tags or [""]:
            rates_by_class.setdefault(name, []).append(recording.sample_rate)
    groups = [
        (rates, 0.5) for rates in rates_by_class.values() if len(rates) >= MIN_CLASS_RECORDINGS
    ]
    groups.append(([recording.sample_rate for recording in recordings], SAMPLE_RATE_QUANTILE))
    return min(int(np.quantile(rates, q, method="inverted_cdf")) for rates, q in groups)


def sample_recordings[Item: InputRecording](
    recordings: Sequence[Item], rng: np.random.Generator
) -> list[Item]:
    """Return the recordings that the unsupervised stages learn from."""
    order = rng.permutation(len(recordings)).tolist()
    total_seconds = np.cumsum([recordings[i].seconds for i in order])
    count = int(total_seconds.searchsorted(MAX_SAMPLE_SECONDS)) + 1
    count = min(max(MIN_SAMPLE_RECORDINGS, count), MAX_SAMPLE_RECORDINGS)
    return [recordings[i] for i in sorted(order[:count])]


@dataclass(frozen=True)
class FeatureTrainer:
    """Runs the passes of one fit. Without ``on_error``, an unreadable recording raises.

    Passes over the sample use ``sample_cache``, and passes over all recordings use ``cache``.
    """

    sample_cache: Cache | None = None
    cache: Cache | None = None
    progress: Progress | None = None
    on_error: OnError | None = None

    def map_readable[Item: InputRecording, Result](
        self, stage: str, function: Callable[[Any], Result], recordings: Sequence[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """Yield each readable recording with the result of ``function`` for its audio."""

        def handle_error(index: int, error: AudioError) -> None:
            if self.on_error is None or not recordings[index].is_user_provided:
                raise error
            self.on_error(recordings[index].index, error)

        sources = [recording.audio for recording in recordings]
        results = map_recordings(function, sources, stage, self.progress)
        return ((recordings[i], result) for i, result in skip_failures(results, handle_error))

    def probe_recordings[Item: InputRecording](self, recordings: Sequence[Item]) -> list[Item]:
        """Return the recordings whose headers are readable, with their durations and rates."""
        probed = [
            replace(recording, seconds=header.seconds, sample_rate=header.sample_rate)
            for recording, header in self.map_readable("Opening", probe_recording, recordings)
        ]
        if not probed:
            raise InputError(f"there are no readable recordings among the {len(recordings)} given")
        return probed

    def fit_features(
        self,
        config: FeatureConfig,
        frame_extractor: FrameExtractor,
        recordings: Sequence[InputRecording],
        rng: np.random.Generator,
    ) -> SegmentFeatureExtractor:
        """Fit the features of ``config`` to a seeded sample of the recordings."""
        n_excerpts, length = config.get_sample_size()
        if not n_excerpts:
            return config.fit(frame_extractor, [], rng)
        sample = sample_recordings(recordings, rng)
        seconds = sum(recording.seconds for recording in sample)
        n_frames = seconds * frame_extractor.sample_rate / frame_extractor.hop
        fraction = n_excerpts * length / max(n_frames, 1)
        read = partial(read_excerpts, frame_extractor, length, self.sample_cache)
        excerpts = list(chain(*self._draw_samples("Sampling", read, sample, fraction, rng)))
        if len(excerpts) > n_excerpts:
            excerpts = [excerpts[i] for i in np.sort(rng.permutation(len(excerpts))[:n_excerpts])]
        return config.fit(frame_extractor, excerpts, rng)

    def sample_segments(
        self,
        features: SegmentFeatureExtractor,
        recordings: Sequence[InputRecording],
        n_rows: int,
        rng: np.random.Generator,
    ) -> Float32:
        """Return about ``n_rows`` non-silent segments, and at least one of each recording."""
        seconds = sum(recording.seconds for recording in recordings)
        fraction = n_rows * features.step_seconds / max(seconds, 1)
        read = partial(read_segment_sample, features, self.sample_cache)
        return np.concatenate(self._draw_samples("Analysing", read, recordings, fraction, rng))

    def _draw_samples(
        self,
        stage: str,
        read_sample: Callable[[Any], Any],
        recordings: Sequence[InputRecording],
        fraction: float,
        rng: np.random.Generator,
    ) -> list[Any]:
        """Return each recording's sample. Failures are skipped: the full pass reports them."""
        jobs = [(recording.audio, fraction, int(rng.integers(2**63))) for recording in recordings]
        failures: dict[int, AudioError] = {}
        results = map_recordings(read_sample, jobs, stage, self.progress)
        samples = [part for _, part in skip_failures(results, failures.__setitem__) if len(part)]
        if samples:
            return samples
        silence = InputError(f"all {len(jobs)} sampled recordings are digital silence")
        raise next(iter(failures.values()), silence)


@contextmanager
def open_feature_trainer(
    cache: str | PathLike[str] | None = None,
    n_threads: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
    on_error: OnError | None = None,
) -> Iterator[FeatureTrainer]:
    """Yield a ``FeatureTrainer`` inside the given thread limit or cluster.

    Without ``cache``, a temporary cache holds the frames of the sample, so that they are decoded
    once. Cluster workers cannot reach that directory, so they use no cache.
    """
    with limit_threads(n_threads), cluster(scheduler):
        if cache is not None:
            directory = Path(cache).resolve()
            directory.mkdir(parents=True, exist_ok=True)
            yield FeatureTrainer(Cache(directory), Cache(directory), progress, on_error)
        elif get_active_client():
            yield FeatureTrainer(None, None, progress, on_error)
        else:
            with tempfile.TemporaryDirectory(prefix="aedfast-", ignore_cleanup_errors=True) as name:
                directory = Path(name, "frames")
                directory.mkdir()
                caches = Cache(directory, temporary=True), Cache(directory, writable=False)
                try:
                    yield FeatureTrainer(*caches, progress, on_error)
                finally:
                    with suppress(OSError):  # after Ctrl-C, threads may still be adding entries
                        directory.rename(Path(name, "closed"))
