"""The events of one recording at the requested thresholds, from the candidates of any decoder.

An event's boundaries never depend on the threshold. The recording is decoded at fixed levels: at
the model's own thresholds, and then at as many lower ones as the request needs. A lower level adds
only candidates that overlap none from a higher level. A threshold just filters the result, so
raising it removes events and moves none.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from aedfast._utils.numerics import expit, logit
from aedfast.detection.hierarchy import ClassHierarchy
from aedfast.detection.model import MAX_LOGIT, Model
from aedfast.types import Event, Float32, Float64, Mask

# Log-odds from the model's thresholds down to the second level. Each further level is twice as low.
FIRST_LEVEL_DEPTH = 1.5
MIN_THRESHOLD = 1e-6  # A lower threshold adds no further level.


class Candidate(NamedTuple):
    """A possible event of the class ``column``. Times are in the decoder's own integer unit.

    ``trigger_time`` is the time by which the decoder was already working on it. ``low_band`` and
    ``high_band`` are inclusive mel band indices.
    """

    column: int
    onset: int
    offset: int
    trigger_time: int
    score: float
    low_band: int = 0
    high_band: int = 0
    is_accepted: bool = False


class EventDecoder(ABC):
    """Streams one recording's candidates. The result is the same for any block size.

    It returns the candidates of the ``enabled`` classes whose log-odds are at most ``depth`` below
    the model's event thresholds.
    """

    max_gaps: Sequence[int]  # per class: sounds this close together are one event

    @abstractmethod
    def __init__(self, model: Model, enabled: Mask, depth: float) -> None: ...

    @abstractmethod
    def push(self, frames: Float32, scores: Float32, last: bool) -> list[Candidate]:
        """Take the next frames and scores (steps, classes), and return the finished candidates."""

    @abstractmethod
    def get_open_onset(self, column: int) -> float:
        """Return the earliest onset of a candidate in progress, or infinity if there is none."""

    @abstractmethod
    def get_min_future_onset(self, column: int) -> int:
        """Return the earliest onset of a candidate that has not been triggered yet."""

    @abstractmethod
    def create_event(self, candidate: Candidate, label: str, seconds: float | None) -> Event:
        """Convert to seconds and Hz. ``seconds`` is the recording's duration, once it is known."""


@dataclass(frozen=True, eq=False)
class EventConfig:
    """The part of event extraction that all recordings share. ``thresholds`` is per class."""

    model: Model
    hierarchy: ClassHierarchy
    thresholds: Float64
    decoder_type: type[EventDecoder]

    @cached_property
    def membership(self) -> Mask:
        """Which classes each reported name stands for, shaped (classes, names)."""
        return self.hierarchy.max_over_children(np.eye(len(self.thresholds), dtype=bool))

    @cached_property
    def outputs_by_class(self) -> list[list[int]]:
        return [np.flatnonzero(row).tolist() for row in self.membership]

    @cached_property
    def classes_by_output(self) -> list[list[int]]:
        return [np.flatnonzero(column).tolist() for column in self.membership.T]

    @cached_property
    def levels(self) -> list[tuple[float, Mask]]:
        """Each level's depth, and the classes that are decoded there."""
        logits = self.model.calibration.event_logits
        required_depths = logits - logit(self.thresholds.clip(MIN_THRESHOLD)).clip(None, MAX_LOGIT)
        levels = [(0.0, np.asarray(self.membership.any(1)))]
        while (is_lower := required_depths > levels[-1][0]) @ levels[0][1]:
            # A parent's events depend on all of its children.
            enabled = self.membership @ (is_lower @ self.membership)
            levels.append((2 * levels[-1][0] or FIRST_LEVEL_DEPTH, enabled))
        return levels

    @cached_property
    def max_scores(self) -> list[Float64]:
        """Per level and class. A level's scores stay below the thresholds of the level above it."""
        logits = self.model.calibration.event_logits
        ceilings = [np.nextafter(expit(logits - depth), 0) for depth, _ in self.levels[:-1]]
        if ceilings:
            ceilings[0] = np.nextafter(self.model.calibration.event_thresholds, 0)
        return [np.ones(len(logits)), *ceilings]


@dataclass
class _Level:
    """``pending`` and ``finished`` hold candidates by output index."""

    decoder: EventDecoder
    pending: dict[int, list[Candidate]] = field(default_factory=dict)
    finished: dict[int, list[Candidate]] = field(default_factory=dict)

    def get_open_onset(self, output: int, columns: Sequence[int]) -> float:
        pending = (candidate.onset for candidate in self.pending.get(output, ()))
        return min(math.inf, *map(self.decoder.get_open_onset, columns), *pending)


class EventExtractor:
    """One recording's events, for the ``enabled`` classes.

    ``top_scores`` has each class's highest score at the model's own thresholds, or zero.
    """

    def __init__(self, config: EventConfig, enabled: Mask) -> None:
        self._config = config
        self._levels = [
            _Level(config.decoder_type(config.model, enabled & classes, depth))
            for depth, classes in config.levels
        ]
        self.top_scores = np.zeros(len(enabled))

    def push(self, frames: Float32, scores: Float32, seconds: float | None) -> list[Event]:
        """Return the events that have ended. The recording's ``seconds`` marks the last block."""
        config, last, events = self._config, seconds is not None, []
        for index, level in enumerate(self._levels):
            for candidate in level.decoder.push(frames, scores, last):
                self._add_candidate(index, candidate)
            for output in list(level.pending):
                label = config.hierarchy.names[output]
                events += [
                    level.decoder.create_event(candidate, label, seconds)
                    for candidate in self._finish_candidates(index, output, last)
                    if candidate.is_accepted
                ]
        return events

    def _add_candidate(self, index: int, candidate: Candidate) -> None:
        config, column = self._config, candidate.column
        score = min(candidate.score, float(config.max_scores[index][column]))
        if index == 0:
            self.top_scores[column] = max(self.top_scores[column], score)
        candidate = candidate._replace(score=score, is_accepted=score >= config.thresholds[column])
        for output in config.outputs_by_class[column]:
            self._levels[index].pending.setdefault(output, []).append(candidate)

    def _finish_candidates(self, index: int, output: int, last: bool) -> list[Candidate]:
        """Return the pending candidates that no later block can change or suppress."""
        level, higher_levels = self._levels[index], self._levels[:index]
        decoder, columns = level.decoder, self._config.classes_by_output[output]
        candidates = level.pending.pop(output)
        if len(self._levels) == len(columns) == 1:
            return candidates
        deadlines = [higher.get_open_onset(output, columns) for higher in higher_levels]
        if len(columns) > 1:
            max_gap = min(decoder.max_gaps[column] for column in columns)
            candidates = _merge_candidates(candidates, max_gap)
            deadlines.append(self._get_min_onset(level, output) - max_gap)
        deadline = math.inf if last else min(deadlines, default=math.inf)
        if waiting := [candidate for candidate in candidates if candidate.offset >= deadline]:
            level.pending[output] = waiting
        others = [other for higher in higher_levels for other in higher.finished.get(output, ())]
        finished = [
            candidate
            for candidate in candidates
            if candidate.offset < deadline and not _is_suppressed(candidate, others)
        ]
        if lower_levels := self._levels[index + 1 :]:
            min_onset = min(self._get_min_onset(lower, output) for lower in lower_levels)
            earlier = level.finished.get(output, ())
            level.finished[output] = [c for c in earlier if c.offset > min_onset] + finished
        return finished

    def _get_min_onset(self, level: _Level, output: int) -> float:
        """Return the earliest onset of any candidate that the level may still finish."""
        columns = self._config.classes_by_output[output]
        future = map(level.decoder.get_min_future_onset, columns)
        return min(level.get_open_onset(output, columns), *future)


def _is_suppressed(candidate: Candidate, others: Sequence[Candidate]) -> bool:
    """Ignore those that were triggered after its end: a live stream would have to wait for them."""
    return any(
        max(other.onset, other.trigger_time) < candidate.offset and candidate.onset < other.offset
        for other in others
    )


def _merge_candidates(candidates: Sequence[Candidate], max_gap: int) -> list[Candidate]:
    """Join the candidates of a parent's children that are at most ``max_gap`` apart."""
    merged: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda candidate: candidate.onset):
        if not merged or candidate.onset - merged[-1].offset > max_gap:
            merged.append(candidate)
            continue
        first = merged[-1]
        merged[-1] = first._replace(
            offset=max(first.offset, candidate.offset),
            trigger_time=min(first.trigger_time, candidate.trigger_time),
            score=max(first.score, candidate.score),
            low_band=min(first.low_band, candidate.low_band),
            high_band=max(first.high_band, candidate.high_band),
            is_accepted=first.is_accepted or candidate.is_accepted,
        )
    return merged
