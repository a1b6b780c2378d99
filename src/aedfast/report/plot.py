"""Spectrograms and score curves for display, and ``Timeline.plot``."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from aedfast.audio.reader import probe_recording, read_intervals
from aedfast.detection.hierarchy import ClassHierarchy
from aedfast.exceptions import InputError, require_extra
from aedfast.features.reading import read_frames
from aedfast.features.spectrum import MelFrames, compute_mel_edges
from aedfast.labels.class_names import get_name_key
from aedfast.types import Event, Float32, Float64, Interval, Recording, Timeline

MAX_LANES = 10
N_COLUMNS = 2000
LANE_HEIGHT = 0.86  # of its row, for a score of 1
REFERENCE_HEIGHT = 0.08  # of a row; the bar lies below the lane
SPECTROGRAM_ROWS = 4


def plot_timeline(
    timeline: Timeline,
    recording: Recording | None,
    events: Sequence[Event],
    reference: Sequence[Event],
    classes: Sequence[str] | None,
    time_range: Interval | None,
    frequency_range: tuple[float, float] | None,
    ax: Any,
) -> Any:
    """Draw on one Axes, whose x is in seconds, and return it."""
    with require_extra("plot"):
        from matplotlib import pyplot
        from matplotlib.patches import Rectangle

    seconds = float(timeline.offsets[-1])
    start, stop = _clip_range(time_range, seconds, "time_range")
    columns = _select_columns(timeline, classes, start, stop)
    top = height = len(columns)
    if recording is not None:
        rate, height = probe_recording(recording).sample_rate, top + SPECTROGRAM_ROWS
        fmin, fmax = None, None
        if frequency_range is not None:
            fmin, fmax = _clip_range(frequency_range, rate / 2, "frequency_range")
        if stop - start < seconds:
            recording = read_intervals(recording, [(start, stop)], rate)[0][0], rate
        axis = FrequencyAxis.from_sample_rate(rate, fmax, fmin)
        intensities, _ = compute_spectrogram(recording, stop - start, rate, N_COLUMNS, fmax, fmin)
    elif frequency_range is not None:
        raise InputError("frequency_range applies to the spectrogram, which needs the recording")
    if ax is None:
        _, ax = pyplot.subplots(figsize=(10, 0.8 + 0.42 * height), layout="constrained")

    edges, scores = downsample_timeline(timeline, columns, start, stop, N_COLUMNS)
    ticks, boxes = [], list[tuple[Event, dict[str, Any]]]()
    for lane, column in enumerate(columns):
        base, name, colour = top - 1 - lane, timeline.classes[column], f"C{lane % 10}"
        predicted, expected = (
            _select_events(side, name, start, stop) for side in (events, reference)
        )
        boxes += [(event, {"edgecolor": colour}) for event in predicted]
        boxes += [(event, {"edgecolor": "white", "linestyle": "--"}) for event in expected]
        ax.broken_barh(_get_spans(predicted), (base, LANE_HEIGHT), facecolor=colour, alpha=0.2)
        ax.broken_barh(_get_spans(expected), (base, -REFERENCE_HEIGHT), color="black")
        ax.stairs(
            base + LANE_HEIGHT * scores[:, lane], edges, baseline=base, fill=True, color=colour
        )
        ax.axhline(base, color="0.8", linewidth=0.6, zorder=0)
        if timeline.thresholds is not None:
            level = base + LANE_HEIGHT * timeline.thresholds[column]
            ax.axhline(level, color="0.3", linewidth=0.7, linestyle="--")
        ticks.append((base + LANE_HEIGHT / 2, name))
    if recording is not None:
        image_options = {"origin": "lower", "aspect": "auto", "cmap": "magma", "vmin": 0, "vmax": 1}
        ax.imshow(intensities, extent=(start, stop, top, height), **image_options)
        for event, style in boxes:
            if getattr(event, "high_hz", None):
                low, high = (top + SPECTROGRAM_ROWS * position for position in axis.get_band(event))
                box = (event.onset, low), event.offset - event.onset, high - low
                ax.add_patch(Rectangle(*box, fill=False, linewidth=1.4, **style))
        ticks += [
            (top + SPECTROGRAM_ROWS * position, f"{text} kHz") for position, text in axis.ticks
        ]
    # A label such as "$5 bill" must not be parsed as mathtext.
    ax.set_yticks(*zip(*ticks, strict=True), parse_math=False)
    ax.tick_params(axis="y", length=0)
    ax.spines[["left", "top", "right"]].set_visible(False)
    ax.set(xlim=(start, stop), ylim=(-2 * REFERENCE_HEIGHT, height), xlabel="seconds")
    return ax


def _clip_range(bounds: tuple[float, float] | None, limit: float, name: str) -> tuple[float, float]:
    """Return the part of ``bounds`` up to ``limit``. None means the whole range from 0."""
    if bounds is None:
        return 0, limit
    if np.shape(bounds) != (2,) or not 0 <= bounds[0] < min(bounds[1], limit):
        raise InputError(
            f"{name} must be (low, high) with 0 <= low < high and low < {limit:g}, got {bounds!r}"
        )
    return bounds[0], min(bounds[1], limit)


def _select_events(events: Sequence[Event], name: str, start: float, stop: float) -> list[Event]:
    key = get_name_key(name)
    return [e for e in events if e[0] <= stop and e[1] >= start and get_name_key(e[2]) == key]


def _get_spans(events: Sequence[Event]) -> list[tuple[float, float]]:
    return [(event[0], event[1] - event[0]) for event in events]


def _select_columns(
    timeline: Timeline, classes: Sequence[str] | None, start: float, stop: float
) -> list[int]:
    if classes is None:
        _, (peaks,) = downsample_timeline(timeline, range(len(timeline.classes)), start, stop, 1)
        return sorted(np.argsort(-peaks, kind="stable")[:MAX_LANES].tolist())
    return [
        timeline.classes.index(name)
        for name in ClassHierarchy(timeline.classes, None, classes).names
    ]


def downsample_timeline(
    timeline: Timeline, columns: Sequence[int], start: float, stop: float, max_steps: int
) -> tuple[Float64, Float32]:
    """Return the edges and maximum scores of up to ``max_steps`` bins from start to stop."""
    first = min(int(timeline.offsets.searchsorted(start, "right")), len(timeline.onsets) - 1)
    last = max(int(timeline.onsets.searchsorted(stop)), first + 1)
    starts = np.arange(0, last - first, -((first - last) // max_steps))
    edges = np.append(timeline.onsets[first + starts], timeline.offsets[last - 1])
    return edges, np.maximum.reduceat(timeline.scores[first:last, columns], starts)


def format_svg_points(x: ArrayLike, y: ArrayLike) -> str:
    """Return fractions as points in a box 1000 wide and 100 high, whose y runs downwards."""
    pairs = zip(np.multiply(x, 1000).tolist(), (100 - np.multiply(y, 100)).tolist(), strict=True)
    return " ".join(f"{svg_x:.0f},{svg_y:.1f}" for svg_x, svg_y in pairs)


N_BANDS = 128
WINDOW_SECONDS, MAX_WINDOW_SAMPLES = 0.032, 1024
MAX_ZOOM_WINDOW_FACTOR = 4
MIN_OCTAVE_TICKS = 3
MAX_AUDIBLE_HZ = 24_000
MAX_RANGE_DB, MIN_RANGE_DB = 70, 30


class Spectrogram(NamedTuple):
    """``intensities`` run from 0 to 1, lowest band first. ``ticks`` are (height, kHz) pairs."""

    intensities: Float32
    ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class FrequencyAxis:
    """A spectrogram's mel bands, and its ``window`` length in samples."""

    window: int
    n_bands: int
    fmin: float
    fmax: float

    @classmethod
    def from_sample_rate(
        cls, rate: int, fmax: float | None = None, fmin: float | None = None
    ) -> Self:
        """Given ``fmin``, the axis is zoomed, and a narrow range gets a longer window."""
        window = min(2 ** round(np.log2(max(WINDOW_SECONDS * rate, 64))), MAX_WINDOW_SAMPLES)
        fmax = fmax or rate / 2
        n_bins = (fmax - (fmin or 0)) * window / rate
        if fmin is None:  # in ultrasound, the lowest bands would be narrower than the bins
            fmin = fmax / 24 if fmax > MAX_AUDIBLE_HZ else 0.0
        else:
            factor = min(2 ** max(int(np.log2(N_BANDS / n_bins)), 0), MAX_ZOOM_WINDOW_FACTOR)
            window, n_bins = factor * window, factor * n_bins
        return cls(window, int(np.clip(n_bins / 2, 1, N_BANDS)), fmin, fmax)

    @cached_property
    def _edges(self) -> Float64:
        return compute_mel_edges(self.n_bands, self.fmin, self.fmax)

    def get_height(self, hz: float) -> float:
        """Return the vertical position of ``hz``, from 0 to 1."""
        heights = (np.arange(self.n_bands + 2) - 0.5) / self.n_bands
        return float(np.interp(hz, self._edges, heights).clip(0, 1))

    def get_band(self, event: Event) -> tuple[float, float]:
        """Return the bottom and the top of an event's box."""
        low, high = event.low_hz, event.high_hz
        return (
            (0, 1) if low is None or high is None else (self.get_height(low), self.get_height(high))
        )

    @cached_property
    def ticks(self) -> list[tuple[float, str]]:
        lowest = max(self.fmax / 20, self._edges[1])
        frequency_ticks = [hz for hz in 125 * 2.0 ** np.arange(13) if lowest < hz < 0.8 * self.fmax]
        if len(frequency_ticks) < MIN_OCTAVE_TICKS:  # a narrow range has equal steps instead
            steps = np.outer(10.0 ** np.arange(6), [1, 2, 5]).ravel()
            step = steps[steps.searchsorted((self.fmax - self.fmin) / 5)]
            multiples = step * np.arange(self.fmin // step, self.fmax / step)
            frequency_ticks = [hz for hz in multiples if 0.05 < self.get_height(hz) < 0.95]
        return [(self.get_height(hz), f"{hz / 1000:g}") for hz in frequency_ticks]


def compute_spectrogram(
    recording: Recording,
    seconds: float,
    rate: int,
    n_columns: int,
    fmax: float | None = None,
    fmin: float | None = None,
) -> Spectrogram:
    """Each column is the maximum over its frames, so that short sounds stay visible."""
    axis = FrequencyAxis.from_sample_rate(rate, fmax, fmin)
    window, n_bands = axis.window, axis.n_bands
    hop = int(np.clip(seconds * rate / n_columns, 1, window // 2))
    front = MelFrames(rate, window, hop, window, n_bands, 0, axis.fmin, axis.fmax)
    n_frames = 1 + int(seconds * rate) // hop
    energies, n_done = np.zeros((min(n_columns, n_frames), n_bands), np.float32), 0
    for frames, _ in read_frames(recording, front):
        frame_indices = np.arange(n_done, n_done + len(frames)).clip(max=n_frames - 1)
        columns, starts = np.unique(frame_indices * len(energies) // n_frames, return_index=True)
        energies[columns] = np.maximum(energies[columns], np.maximum.reduceat(frames, starts))
        n_done += len(frames)
    decibels = 10 * np.log10(np.maximum(energies.T, 1e-12))
    top = max(decibels.max(), -90)
    range_db = np.clip(top - np.quantile(decibels, 0.15), MIN_RANGE_DB, MAX_RANGE_DB)
    return Spectrogram(((decibels - top) / range_db + 1).clip(0, 1).astype(np.float32), axis.ticks)
