"""Events in whole steps, for models without a localizer: hysteresis on the timeline."""

import math

import numpy as np

from aedfast._utils.numerics import expit
from aedfast.detection.events import Candidate, EventDecoder
from aedfast.detection.model import Model
from aedfast.types import Event, Float32, Mask

# An event that has reached its threshold lasts while its odds stay above this fraction of it.
SUSTAIN_ODDS_RATIO = 0.5


class HysteresisDecoder(EventDecoder):
    """Takes the timeline's probabilities. Its unit of time is the step."""

    def __init__(self, model: Model, enabled: Mask, depth: float) -> None:
        self._features = model.features
        self._max_gap = model.postprocessing.get_max_gap(model.features.step_seconds)
        self._min_length = model.postprocessing.get_min_length(model.features.step_seconds)
        self.max_gaps = [self._max_gap] * len(enabled)
        calibration = model.calibration
        trigger = expit(calibration.event_logits - depth) if depth else calibration.event_thresholds
        # Digital silence scores zero, and must stay below any threshold.
        self._trigger = np.maximum(trigger, np.finfo(np.float32).tiny).astype(np.float32)
        sustain = self._trigger * SUSTAIN_ODDS_RATIO
        self._sustain = np.where(enabled, sustain / (1 - self._trigger + sustain), np.inf)
        self._open_runs: dict[int, Candidate] = {}  # runs that include the newest step
        self._open_events: dict[int, Candidate] = {}  # events that a later run may extend
        self._step_count = 0

    def push(self, frames: Float32, scores: Float32, last: bool) -> list[Candidate]:
        first_step, self._step_count = self._step_count, self._step_count + len(scores)
        is_active, finished = scores >= self._sustain, []
        active_columns = np.flatnonzero(is_active.any(0)).tolist()
        for column in sorted({*active_columns, *self._open_runs, *self._open_events}):
            runs = self._find_runs(column, scores[:, column], is_active[:, column], first_step)
            if runs and runs[-1].offset == self._step_count and not last:
                self._open_runs[column] = runs.pop()
            finished += self._merge_runs(column, runs, last)
        # A recording may be shorter than the minimum length.
        whole = (0, self._step_count) if last else None
        return [
            event
            for event in finished
            if event.offset - event.onset >= self._min_length or event[1:3] == whole
        ]

    def _find_runs(
        self, column: int, scores: Float32, is_active: Mask, first_step: int
    ) -> list[Candidate]:
        """Return the runs of active steps, including one that an earlier block left open."""
        padded = np.concatenate([[False], is_active, [False]])
        edges = np.flatnonzero(padded[1:] != padded[:-1])
        peaks = np.maximum.reduceat(scores, edges[::2]).tolist()
        steps = (edges + first_step).tolist()
        runs = [
            Candidate(column, onset, offset, onset, peak)
            for onset, offset, peak in zip(steps[::2], steps[1::2], peaks, strict=True)
        ]
        if earlier := self._open_runs.pop(column, None):
            is_continued = runs and runs[0].onset == first_step
            runs.insert(0, _join_candidates(earlier, runs.pop(0)) if is_continued else earlier)
        return runs

    def _merge_runs(self, column: int, runs: list[Candidate], last: bool) -> list[Candidate]:
        """Join the runs that reach the threshold across short gaps. Return the finished events."""
        events = [self._open_events.pop(column)] if column in self._open_events else []
        for run in runs:
            if run.score < self._trigger[column]:
                continue
            is_near = events and run.onset - events[-1].offset <= self._max_gap
            events.append(_join_candidates(events.pop(), run) if is_near else run)
        next_onset = min(self.get_open_onset(column), self._step_count)
        if events and not last and next_onset - events[-1].offset <= self._max_gap:
            self._open_events[column] = events.pop()
        return events

    def get_open_onset(self, column: int) -> float:
        candidate = self._open_events.get(column) or self._open_runs.get(column)
        return candidate.onset if candidate else math.inf

    def get_min_future_onset(self, column: int) -> int:
        return self._step_count

    def create_event(self, candidate: Candidate, label: str, seconds: float | None) -> Event:
        onset, offset = map(self._features.get_step_onsets, (candidate.onset, candidate.offset))
        if seconds is not None and candidate.offset == self._step_count:
            offset = seconds
        return Event(onset, offset, label, candidate.score)


def _join_candidates(first: Candidate, second: Candidate) -> Candidate:
    return first._replace(offset=second.offset, score=max(first.score, second.score))
