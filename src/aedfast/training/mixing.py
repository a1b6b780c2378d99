"""Mixes the labelled sounds into the user's backgrounds, which is how they will be encountered."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from aedfast._parallel.mapping import map_recordings, skip_failures
from aedfast.audio.discovery import make_job_path_absolute
from aedfast.audio.reader import read_interval, read_intervals
from aedfast.exceptions import InputError
from aedfast.features.reading import SyntheticRecording
from aedfast.labels.annotations import WHOLE_RECORDING
from aedfast.training.dataset import BackgroundInterval, Example
from aedfast.types import Event, Float32, Float64, Recording

COPY_COUNT, MAX_MIXTURES_PER_CLASS = 3, 256
SNR_RANGE_DB = (-2.0, 18.0)
GAIN_RANGE_DB = (-15.0, 5.0)  # Of a mixture, relative to its background's level.
MAX_SPEED_CHANGE = 0.1
PADDING_RANGE_SECONDS = (0.8, 2.0)  # Of background alone, on each side.
EXCERPT_SECONDS = 8.0  # Of a background.
MAX_CLIP_SECONDS = 30.0  # In a longer recording, not every sound is the tagged one.
MAX_MIXTURE_SECONDS = 300.0
MAX_HELD_SAMPLES = 2**25  # In memory: of background excerpts, and twice as many of clips.
# A clip's power is measured in frames of this length. It is active within the first range below
# its peak, and its level is the mean within the second.
POWER_FRAME_SECONDS, ACTIVE_RANGE_DB, LEVEL_RANGE_DB = 0.02, 35.0, 20.0
MASKING_DB = 6.0  # A sound this far below the background is inaudible.
MAX_PAUSE_SECONDS = 0.4  # Within one event.


class ForegroundClip(NamedTuple):
    """An interval of an example. A clean clip has frame ``powers``, which give its event times."""

    example: Example
    onset: float
    offset: float
    powers: Float64 | None = None


class BackgroundClip(NamedTuple):
    samples: Float32
    interval: BackgroundInterval


@dataclass(frozen=True, eq=False)
class MixedRecording(SyntheticRecording):
    """``source`` from ``onset`` to ``offset``, after ``padding_seconds`` of ``background``."""

    source: Recording
    onset: float
    offset: float
    speed: float
    background: Float32
    background_start: int
    padding_seconds: float
    seconds: float
    snr_db: float
    gain_db: float
    sample_rate: int

    def render(self) -> Recording:
        rate = self.sample_rate
        foreground, _ = read_interval(
            self.source, self.onset, self.offset, round(rate / self.speed)
        )
        sample_count, start = max(1, round(self.seconds * rate)), round(self.padding_seconds * rate)
        # A short background plays forwards and backwards in turn, which leaves no click.
        stop = self.background_start + sample_count
        samples = np.pad(
            self.background[:stop], (0, max(0, stop - len(self.background))), "reflect"
        )
        samples, foreground = samples[self.background_start :], foreground[: sample_count - start]
        level = _compute_rms(self.background)
        if foreground.any():
            foreground_level = np.sqrt(_compute_active_power(_compute_powers(foreground, rate)))
            gain = level * 10 ** (self.snr_db / 20) / foreground_level
            samples[start : start + len(foreground)] += foreground * gain
        if samples.any():
            gain = level * 10 ** (self.gain_db / 20) / _compute_rms(samples)
            samples *= min(gain, 1 / np.abs(samples).max())
        return samples, rate


def make_mixtures(
    examples: Sequence[Example], backgrounds: Sequence[Example], sample_rate: int, seed: int
) -> list[Example]:
    """Take opened examples. A mixture keeps its source's group, so that no split separates them."""
    rng = np.random.default_rng([seed, len(examples), len(backgrounds)])
    excerpts = _sample_backgrounds(backgrounds, sample_rate, rng)
    sources = _sample_sources(examples, rng)
    jobs = [(example.audio, example, event) for (example, event), _ in sources]
    keeps_samples = sum(job[1].seconds for job in jobs) * sample_rate <= 2 * MAX_HELD_SAMPLES
    clips = map_recordings(partial(_read_foreground, sample_rate, keeps_samples), jobs)
    # An unreadable source is reported when it is analysed itself.
    return [
        _make_mixture(clip, excerpts[rng.integers(len(excerpts))], sample_rate, rng)
        for clip, (_, copy_count) in zip(clips, sources, strict=True)
        if isinstance(clip, ForegroundClip)
        for _ in range(copy_count)
    ]


def _sample_backgrounds(
    backgrounds: Sequence[Example], rate: int, rng: np.random.Generator
) -> list[BackgroundClip]:
    """Return a bounded sample of non-silent excerpts. Each file is read once."""
    counts = [max(1, int(example.seconds / EXCERPT_SECONDS)) for example in backgrounds]
    sample_size = max(1, int(MAX_HELD_SAMPLES / (EXCERPT_SECONDS * rate)))
    starts, order = np.cumsum([0, *counts]), rng.permutation(sum(counts))

    def read_excerpts(job: tuple[Recording, int, Sequence[float]]) -> list[BackgroundClip]:
        audio, index, onsets = job
        spans = [(onset, onset + EXCERPT_SECONDS) for onset in onsets]
        pairs = zip(read_intervals(audio, spans, rate)[0], spans, strict=True)
        return [
            BackgroundClip(samples, BackgroundInterval(index, *span)) for samples, span in pairs
        ]

    for first in range(0, len(order), sample_size):  # It repeats only if a sample is all silence.
        draws = np.sort(order[first : first + sample_size])
        groups = np.split(draws, draws.searchsorted(starts[1:-1]))
        jobs = [
            (example.audio, example.index, (group - start) * EXCERPT_SECONDS)
            for example, start, group in zip(backgrounds, starts, groups, strict=False)
            if len(group)
        ]
        results = skip_failures(map_recordings(read_excerpts, jobs))
        if clips := [clip for _, clips in results for clip in clips if clip.samples.any()]:
            return clips
    raise InputError("the backgrounds hold nothing but digital silence")


def _sample_sources(
    examples: Sequence[Example], rng: np.random.Generator
) -> list[tuple[tuple[Example, Event | None], int]]:
    """Return each clip or timed event to mix, and its number of copies.

    Untagged clips are mixed too, or anything that stands out of a background would be detected.
    """
    by_class: dict[frozenset[str], list[tuple[Example, Event | None]]] = {}
    for example in examples:
        for event in example.events or ():
            by_class.setdefault(frozenset([event.label]), []).append((example, event))
        if not example.events and example.seconds <= MAX_MIXTURE_SECONDS:
            by_class.setdefault(example.tags, []).append((example, None))
    result = []
    for sources in by_class.values():
        draws = rng.permutation(len(sources)).tolist() * COPY_COUNT
        counts = np.bincount(draws[:MAX_MIXTURES_PER_CLASS]).tolist()
        result += [(source, count) for source, count in zip(sources, counts, strict=False) if count]
    return result


def _read_foreground(
    rate: int, keeps_samples: bool, job: tuple[Recording, Example, Event | None]
) -> ForegroundClip | None:
    audio, example, event = job
    if event is not None:  # At least five seconds around it.
        context = max(0, 5 - (event.offset - event.onset)) / 2
        onset = max(0, event.onset - context)
        offset = min(event.offset + context, onset + MAX_CLIP_SECONDS, example.seconds)
        return ForegroundClip(example, onset, offset) if onset < offset else None
    if len(example.tags) > 1 or example.seconds > MAX_CLIP_SECONDS:
        return ForegroundClip(example, 0, MAX_MIXTURE_SECONDS)
    samples, _ = read_interval(audio, 0, 2 * MAX_CLIP_SECONDS, rate)
    if not samples.any():
        return None
    if keeps_samples:
        example = replace(example, audio=(samples, rate))
    powers = _compute_powers(samples, rate)
    spans = _find_active_spans(powers, 0, rate)
    # The cuts lie well inside the quiet, so that they add no transient.
    onset, offset = spans[0][0] - MAX_PAUSE_SECONDS, spans[-1][1] + MAX_PAUSE_SECONDS
    return ForegroundClip(example, max(0, onset), min(offset, len(samples) / rate), powers)


def _make_mixture(
    clip: ForegroundClip, background: BackgroundClip, rate: int, rng: np.random.Generator
) -> Example:
    example, onset, offset, powers = clip
    events, snr_db = example.events, rng.uniform(*SNR_RANGE_DB)
    if powers is not None:  # The same clip is audible for longer over a quieter background.
        masked_power = _compute_active_power(powers) / 10 ** ((snr_db + MASKING_DB) / 10)
        spans = _find_active_spans(powers, masked_power, rate)
        events = tuple(Event(*span, tag) for span in spans for tag in example.tags)
    speed = rate / round(rate / (1 + rng.uniform(-MAX_SPEED_CHANGE, MAX_SPEED_CHANGE)))
    # Without times, padding of background alone would be learned as the sound.
    before, after = (
        (0.0, 0.0) if events is None else rng.uniform(*PADDING_RANGE_SECONDS, 2).tolist()
    )
    seconds = before + (min(offset, example.seconds) - onset) / speed + after
    tags = example.tags
    unchecked = {name: [WHOLE_RECORDING] * bool(spans) for name, spans in example.unchecked.items()}
    if events is not None:
        untimed = tags - {event.label for event in events}
        untimed |= {event.label for event in events if event.onset == event.offset}
        unchecked |= {name: [WHOLE_RECORDING] for name in untimed}

        def shift_time(time: float) -> float:
            return float(before + (min(max(time, onset), offset) - onset) / speed)

        events = tuple(
            Event(shift_time(event.onset), shift_time(event.offset), event.label)
            for event in events
            if event.onset < offset and (event.offset > onset or event.onset == onset)
        )
        tags = frozenset(event.label for event in events)
    audio = MixedRecording(
        make_job_path_absolute(example.audio),
        onset,
        offset,
        speed,
        background.samples,
        int(rng.integers(len(background.samples))),
        before,
        seconds,
        snr_db,
        rng.uniform(*GAIN_RANGE_DB),
        rate,
    )
    mixture = Example(audio, tags, events, unchecked, example.group, "mixture", index=example.index)
    return replace(mixture, seconds=seconds, sample_rate=rate, background=background.interval)


def _get_frame_length(rate: int) -> int:
    return max(1, round(POWER_FRAME_SECONDS * rate))


def _compute_powers(samples: Float32, rate: int) -> Float64:
    length = _get_frame_length(rate)
    sums = np.add.reduceat(np.square(samples, dtype=float), range(0, len(samples), length))
    return np.asarray(sums / length)


def _compute_active_power(powers: Float64) -> float:
    return float(powers[powers >= powers.max() / 10 ** (LEVEL_RANGE_DB / 10)].mean())


def _find_active_spans(
    powers: Float64, masked_power: float, rate: int
) -> list[tuple[float, float]]:
    """Return the onsets and offsets of a clip's sounds that exceed ``masked_power``."""
    frame_seconds = _get_frame_length(rate) / rate
    min_power = max(masked_power, powers.max() / 10 ** (ACTIVE_RANGE_DB / 10))
    times = np.flatnonzero(powers >= min_power) * frame_seconds
    runs = np.split(times, np.flatnonzero(np.diff(times) > MAX_PAUSE_SECONDS) + 1)
    return [(run[0], run[-1] + frame_seconds) for run in runs]


def _compute_rms(samples: Float32) -> float:
    return float(np.sqrt(np.square(samples, dtype=float).mean()))
