"""The events of all recordings as flat arrays, and the interval operations on them.

Nothing loops over recordings or builds a time grid, so the cost depends on the number of events and
not on the audio's duration. NumPy orders complex numbers by real part and then imaginary part,
which makes ``key + 1j * time`` an exact sort key for many recordings at once.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from aedfast.exceptions import InputError
from aedfast.types import Float64, Int64, Mask

MAX_PAIRS = 50_000_000


@dataclass(frozen=True, eq=False)
class EventArray:
    """One entry per event. ``row`` is its recording's index, and ``column`` its class index."""

    row: Int64
    column: Int64
    onset: Float64
    offset: Float64
    score: Float64

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, selector: Mask | Int64) -> Self:
        return type(self)(*(values[selector] for values in vars(self).values()))

    def __add__(self, interval_indices: Self) -> Self:
        pairs = zip(vars(self).values(), vars(interval_indices).values(), strict=True)
        return type(self)(*map(np.concatenate, pairs))

    @property
    def cells(self) -> tuple[Int64, Int64]:
        """An index into a matrix shaped (recordings, classes)."""
        return self.row, self.column

    @property
    def durations(self) -> Float64:
        return self.offset - self.onset

    def get_keys(self, n_classes: int) -> Int64:
        """Return an integer key for each event's (recording, class) pair."""
        return self.row * n_classes + self.column


class CoveragePieces(NamedTuple):
    """Intervals in which the counts of active events, ``first`` and ``second``, are constant."""

    key: Int64
    onset: Float64
    offset: Float64
    first: Int64
    second: Int64


def compute_coverage(
    key: Int64, onset: Float64, offset: Float64, is_second: Mask
) -> CoveragePieces:
    """Split each key's time at every onset and offset, and count the events on each piece."""
    points = np.concatenate([key + 1j * onset, key + 1j * offset])
    order = np.argsort(points, kind="stable")
    points, increments = points[order], np.where(order < len(key), 1, -1)
    second = np.cumsum(increments * np.tile(is_second, 2)[order])
    first = np.cumsum(increments) - second
    boundaries = np.flatnonzero((points[1:] != points[:-1]) & (first + second > 0)[:-1])
    keys = points.real[boundaries].astype(np.int64)
    return CoveragePieces(
        keys,
        points.imag[boundaries],
        points.imag[boundaries + 1],
        first[boundaries],
        second[boundaries],
    )


def find_onset_pairs(
    key: Int64, low: Float64, high: Float64, other_key: Int64, other_onset: Float64
) -> tuple[Int64, Int64]:
    """Return all pairs (i, j) of one key in which ``low[i] <= other_onset[j] <= high[i]``."""
    points = other_key + 1j * other_onset
    order = np.argsort(points, kind="stable")
    points = points[order]
    starts = points.searchsorted(key + 1j * low)
    indices, ranks = expand_counts(points.searchsorted(key + 1j * high, "right") - starts)
    return indices, order[starts[indices] + ranks]


def expand_counts(counts: NDArray[Any]) -> tuple[Int64, Int64]:
    """Return each index ``i`` repeated ``counts[i]`` times, and each copy's rank from 0."""
    if counts.sum() > MAX_PAIRS:
        raise InputError(
            f"the events make over {MAX_PAIRS:,} pairs to compare, which is the limit; "
            "look for repeated rows, and for times that are not in seconds"
        )
    counts = counts.astype(np.int64)
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]


def match_pairs_greedily(left: Int64, right: Int64) -> Mask:
    """Select, in order, the pairs whose ``left`` and ``right`` are both still unmatched."""
    is_selected = (np.bincount(left)[left] == 1) & (np.bincount(right)[right] == 1)

    def iter_selected(conflicting: Int64) -> Iterator[int]:
        used_left, used_right = set(), set()
        pairs = zip(
            conflicting.tolist(),
            left[conflicting].tolist(),
            right[conflicting].tolist(),
            strict=True,
        )
        for index, a, b in pairs:
            if a not in used_left and b not in used_right:
                used_left.add(a)
                used_right.add(b)
                yield index

    is_selected[list(iter_selected(np.flatnonzero(~is_selected)))] = True
    return np.asarray(is_selected)


def find_overlapping(events: EventArray, other_events: EventArray, n_classes: int) -> Mask:
    """Return which ``events`` overlap one of ``other_events`` with the same class and recording.

    Adjacent events do not overlap, but an event of zero duration overlaps one that contains it.
    """
    if not len(other_events):
        return np.zeros(len(events), bool)
    key, other_key = events.get_keys(n_classes), other_events.get_keys(n_classes)
    order = np.argsort(other_key + 1j * other_events.onset, kind="stable")
    latest_end = np.maximum.accumulate(
        (other_key + 1j * _get_effective_offsets(other_events))[order]
    )
    n_before = (other_key + 1j * other_events.onset)[order].searchsorted(
        key + 1j * _get_effective_offsets(events)
    )
    return np.asarray((n_before > 0) & (latest_end[n_before - 1] > key + 1j * events.onset))


def merge_events(events: EventArray, n_classes: int) -> EventArray:
    """Return the union of ``events`` for each recording and class, sorted and disjoint."""
    key, onset, offset, *_ = compute_coverage(
        events.get_keys(n_classes), events.onset, events.offset, np.zeros(len(events), bool)
    )
    return EventArray(*np.divmod(key, max(n_classes, 1)), onset, offset, np.ones(len(key)))


def clip_events(
    events: EventArray, intervals: EventArray, n_classes: int
) -> tuple[EventArray, Int64, Int64]:
    """Return the intersections with merged ``intervals``, and each one's index in both inputs."""
    key, other_key = events.get_keys(n_classes), intervals.get_keys(n_classes)
    first = (other_key + 1j * intervals.offset).searchsorted(key + 1j * events.onset, "right")
    stop = (other_key + 1j * intervals.onset).searchsorted(
        key + 1j * _get_effective_offsets(events)
    )
    event_indices, ranks = expand_counts(stop - first)
    parts, interval_indices = events[event_indices], first[event_indices] + ranks
    onset = np.maximum(parts.onset, intervals.onset[interval_indices])
    offset = np.minimum(parts.offset, intervals.offset[interval_indices])
    return replace(parts, onset=onset, offset=offset), event_indices, interval_indices


def _get_effective_offsets(events: EventArray) -> Float64:
    """Return offsets that give every event a positive duration."""
    return np.maximum(events.offset, np.nextafter(events.onset, np.inf))
