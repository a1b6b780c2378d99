"""Segments to tags and events: of one recording block by block, or of many clips at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from aedfast._utils.numerics import expit, logit
from aedfast._utils.validation import check_fraction
from aedfast.detection.events import EventConfig, EventExtractor
from aedfast.detection.hierarchy import ClassHierarchy
from aedfast.detection.hysteresis import HysteresisDecoder
from aedfast.detection.localizer.streaming import StreamingLocalizer
from aedfast.detection.model import MAX_LOGIT, Model
from aedfast.detection.pooling import LogMeanExpPooler, StepStream, WindowStream
from aedfast.exceptions import InputError
from aedfast.types import Analysis, Event, Float32, Float64, Mask, Timeline

type Regions = Sequence[Sequence[float] | Event]
"""Intervals of one recording. Each starts with its onset and offset in seconds."""
type Threshold = float | Mapping[str, float] | None
"""The score that an event must reach: one for all classes, or one for each named class."""

SILENCE_LOGIT = -1e4  # For a recording of digital silence: finite, and below any other.
# An event raises its recording's log-odds to the tag threshold, plus this fraction of the amount
# by which the event exceeds its own threshold.
EVENT_EXCESS_WEIGHT = 0.25


@dataclass(frozen=True, eq=False)
class InferenceConfig:
    """A model and the requested outputs. ``thresholds`` has one value per learned class."""

    model: Model
    hierarchy: ClassHierarchy
    thresholds: Float64
    events: bool = True
    timeline: bool = False

    @cached_property
    def event_config(self) -> EventConfig:
        """A localizer's events at the model's thresholds raise tags, even if not requested."""
        model = self.model
        thresholds = self.thresholds if self.events else model.calibration.event_thresholds
        decoder_type = StreamingLocalizer if model.localizer else HysteresisDecoder
        return EventConfig(model, self.hierarchy, thresholds, decoder_type)

    @cached_property
    def _trigger_levels(self) -> Float64:
        model = self.model
        depths: Float64 = np.full(len(self.thresholds), -np.inf)
        for depth, enabled in self.event_config.levels:
            depths[enabled] = depth
        if model.localizer:
            return model.localizer.trigger_logits - depths
        thresholds = expit(model.calibration.event_logits - depths)
        return np.asarray(thresholds * (1 - 1e-6))  # The scores are rounded to float32.

    def find_triggers(self, scores: Float32) -> Mask:
        """Tell which of the decoder's input scores, shaped (rows, classes), may start an event."""
        localizer = self.model.localizer
        values = localizer.compute_relative_logits(scores) if localizer else scores
        return values >= self._trigger_levels


class InferenceState:
    """The state of one pass. Steps whose middle lies in ``skip`` are treated as silence.

    It takes one recording in any number of pushes, or several whole ones in a single push. Their
    steps are then concatenated, so that each stage is called once for all of them.
    """

    def __init__(self, config: InferenceConfig, skip: Regions | None = None) -> None:
        self._config, self._model = config, config.model
        model, calibration = config.model, config.model.calibration
        radius = model.postprocessing.get_smoothing_radius(model.features.step_seconds)
        self._windows = WindowStream(
            model.scorer.pool_bags, model.window_length, len(model.classes)
        )
        self._pooler = LogMeanExpPooler(calibration.tail_starts, calibration.tail_scales)
        self._steps = StepStream(model.scorer, radius, len(model.classes))
        self._extractor: EventExtractor | None = None  # for a recording that comes in blocks
        self._top_event_scores: dict[int, Float64] = {}  # by recording
        self._skip = None if skip is None or not len(skip) else _sort_boundaries(skip)
        self._timeline_scores: list[Float32] = []
        self._step_bounds = [0, 0]  # of the recordings, so far
        self._durations: Sequence[float] = ()

    def push(
        self,
        segments: Sequence[Float32],
        is_non_silent: Mask,
        frames: Sequence[Float32],
        durations: Sequence[float] = (),
    ) -> list[list[Event]]:
        """Take each recording's next segments and frames, and return its finished events.

        ``is_non_silent`` has a flag per segment. ``durations``, in seconds, marks the last push.
        """
        last, config, model = bool(durations), self._config, self._model
        if not (len(is_non_silent) or last):
            if not (model.localizer and len(frames[0])):
                return [[]]
            return self._extract_events(frames, np.empty((0, len(model.classes)), np.float32), [0])
        if self._skip is not None:
            is_non_silent = is_non_silent & ~self._find_skipped(len(is_non_silent), *self._skip)
        *split_indices, step_count = accumulate(map(len, segments))
        self._step_bounds = [0, *split_indices, self._step_bounds[-1] + step_count]
        self._durations = durations
        rows = model.scorer.project_bags(segments)
        parts = [slice(*bounds) for bounds in pairwise([0, *split_indices, step_count])]
        bags = [rows[part] for part in parts]
        if not is_non_silent.all():
            bags = [rows[part][is_non_silent[part]] for part in parts]
        self._pooler.add(self._windows.push(bags, last))
        if config.timeline or (config.events and not model.localizer):
            step_scores = self._steps.push(rows, is_non_silent, last, split_indices)
            scores = model.calibration.compute_probabilities(step_scores).astype(np.float32)
            if config.timeline:
                self._timeline_scores.append(config.hierarchy.max_over_children(scores))
        if model.localizer:
            scores = np.where(is_non_silent[:, np.newaxis], model.scorer.score_rows(rows), -np.inf)
        elif not config.events:
            return [[] for _ in segments]
        events = self._extract_events(frames, scores, [0, *split_indices])
        return events if config.events else [[] for _ in events]

    def _extract_events(
        self, frames: Sequence[Float32], scores: Float32, starts: list[int]
    ) -> list[list[Event]]:
        config, all_classes = self._config, np.ones(scores.shape[1], bool)
        if self._extractor or not self._durations:
            self._extractor = self._extractor or EventExtractor(config.event_config, all_classes)
            self._top_event_scores[0] = self._extractor.top_scores
            seconds = self._durations[0] if self._durations else None
            return [self._extractor.push(frames[0], scores, seconds)]
        enabled = config.find_triggers(np.maximum.reduceat(scores, starts))
        if not config.events:  # Only the classes that still lack a tag need their events.
            enabled &= ~self._pooled[2]
        events: list[list[Event]] = [[] for _ in starts]
        bounds = [*starts, len(scores)]
        for index in np.flatnonzero(enabled.any(1)).tolist():
            extractor = EventExtractor(config.event_config, enabled[index])
            recording_scores = scores[bounds[index] : bounds[index + 1]]
            events[index] = self._extract_whole(index, extractor, frames[index], recording_scores)
            self._top_event_scores[index] = extractor.top_scores
        return events

    def _extract_whole(
        self, index: int, extractor: EventExtractor, frames: Float32, scores: Float32
    ) -> list[Event]:
        return extractor.push(frames, scores, self._durations[index])

    def _find_skipped(self, step_count: int, onsets: Float64, offsets: Float64) -> Mask:
        features = self._model.features
        steps = self._step_bounds[-1] + np.arange(step_count)
        middles = features.get_step_onsets(steps) + features.step_seconds / 2
        started, ended = (times.searchsorted(middles, "right") for times in (onsets, offsets))
        return np.asarray(started > ended)

    def finish(
        self, events: Sequence[list[Event]], notes: Sequence[tuple[str, ...]]
    ) -> list[Analysis]:
        """Return each recording's analysis, after the last push."""
        hierarchy, has_localizer = self._config.hierarchy, bool(self._model.localizer)
        if has_localizer:
            self._apply_event_tags()
        logits, probabilities, tagged = map(hierarchy.max_over_children, self._pooled)
        # A lowered threshold's events are tags too.
        if has_localizer and len(self._config.event_config.levels) > 1:
            for row, recording_events in zip(tagged, events, strict=True):
                row |= np.isin(hierarchy.names, [event.label for event in recording_events])
        timelines = self._build_timelines() if self._config.timeline else [None] * len(events)
        columns = self._durations, logits, probabilities, tagged, map(sorted, events)
        return list(map(Analysis, *columns, timelines, notes, strict=True))

    @cached_property
    def _pooled(self) -> tuple[Float64, Float64, Mask]:
        """The log-odds, probabilities and decisions, shaped (recordings, classes), at the end."""
        calibration, scores = self._model.calibration, self._pooler.compute_scores()
        logits = calibration.compute_logits(scores)
        probabilities = expit(logits)
        tagged = (probabilities >= calibration.tag_thresholds) & (probabilities > 0)
        logits[np.isneginf(scores)] = SILENCE_LOGIT
        return logits, probabilities, tagged

    def _apply_event_tags(self) -> None:
        """Tag each class for which the localizer found an event, and raise its probability."""
        logits, probabilities, tagged = self._pooled
        calibration = self._model.calibration
        for index, scores in self._top_event_scores.items():
            raised = (scores > 0) & ~tagged[index]
            tagged[index] |= raised
            if raised.any():
                thresholds = calibration.tag_thresholds[raised]
                excess = (logit(scores).clip(None, MAX_LOGIT) - calibration.event_logits)[raised]
                values = logit(thresholds).clip(None, -SILENCE_LOGIT) + EVENT_EXCESS_WEIGHT * excess
                logits[index, raised] = values
                probabilities[index, raised] = np.maximum(expit(values), thresholds)

    def _build_timelines(self) -> Sequence[Timeline | None]:
        scores, names = np.concatenate(self._timeline_scores), self._config.hierarchy.names
        # A parent has the lowest threshold of its children.
        thresholds = -self._config.hierarchy.max_over_children(-self._config.thresholds)
        timelines = []
        for (start, stop), seconds in zip(
            pairwise(self._step_bounds), self._durations, strict=True
        ):
            edges = np.append(
                self._model.features.get_step_onsets(np.arange(stop - start)), seconds
            )
            timelines.append(
                Timeline(edges[:-1].copy(), edges[1:], scores[start:stop], names, thresholds)
            )
        return timelines


def resolve_thresholds(
    model: Model, parents: Mapping[str, Sequence[str]] | None, threshold: Threshold
) -> Float64:
    """Return each learned class's event threshold. A child without one inherits its parent's."""
    thresholds = model.calibration.event_thresholds.copy()
    if isinstance(threshold, Mapping):
        identity = np.eye(len(thresholds), dtype=bool)
        members = {
            name: ClassHierarchy(model.classes, parents, [name]).max_over_children(identity)[:, 0]
            for name in threshold
        }
        for name in sorted(members, key=lambda name: -members[name].sum()):
            thresholds[members[name]] = check_fraction(
                threshold[name], "threshold", allow_zero=True
            )
    elif threshold is not None:
        thresholds[:] = check_fraction(threshold, "threshold", allow_zero=True)
    return thresholds


def _sort_boundaries(regions: Regions) -> tuple[Float64, Float64]:
    bounds = np.array([region[:2] for region in regions], np.float64)
    if bounds.shape[1:] != (2,) or not (bounds[:, 0] <= bounds[:, 1]).all():
        raise InputError(f"skip must hold (onset, offset) pairs in seconds, got {regions!r:.80}")
    return np.sort(bounds[:, 0]), np.sort(bounds[:, 1])
