"""Selecting the detections and mistakes that a report shows, in one pass with bounded memory."""

import heapq
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from aedfast.evaluation.annotation_sets import AnnotationSet, emit_warning, read_predictions
from aedfast.evaluation.comparison import Comparison, align_annotations
from aedfast.evaluation.intervals import EventArray, find_overlapping
from aedfast.exceptions import AudioError
from aedfast.labels.class_names import get_name_key
from aedfast.labels.tables import format_list
from aedfast.report.cards import Excerpt, Lane, center_interval, get_clip_seconds
from aedfast.report.plot import downsample_timeline, format_svg_points
from aedfast.types import Analysis, Event, Timeline

OVERVIEW_SECONDS = 60.0
N_OVERVIEWS, N_MISTAKES, MAX_LANES = 6, 12, 6
MAX_CLIPS = 600  # of detections; more would never fit in a page
MANY_CLASSES = 250  # past this, clips are halved so that each class still gets one
MAX_STEPS = 240
MIN_MISS_FRACTION = 0.1  # of the class's median duration; shorter labels are fragments


@dataclass
class TopExcerpts:
    """The ``size`` highest-ranking excerpts of a stream. Ties keep the earliest."""

    size: int
    _heap: list[tuple[Any, int, Excerpt]] = field(default_factory=list)
    _n_pushed: int = 0

    def push(self, rank: Any, make_excerpt: Callable[..., Excerpt], *arguments: Any) -> None:
        self._n_pushed += 1
        if len(self._heap) < self.size:
            heapq.heappush(self._heap, (rank, -self._n_pushed, make_excerpt(*arguments)))
        elif rank > self._heap[0][0]:
            heapq.heapreplace(self._heap, (rank, -self._n_pushed, make_excerpt(*arguments)))

    def get_ranked(self) -> list[Excerpt]:
        return [excerpt for *_, excerpt in sorted(self._heap, reverse=True)]


class ExcerptSelector:
    def __init__(
        self, classes: list[str], n_clips: int, slowdown: float, reference: AlignedReference | None
    ) -> None:
        self._classes, self._reference = classes, reference
        self._columns = {name: column for column, name in enumerate(classes)}
        self._clip_seconds = get_clip_seconds(slowdown) / (2 if len(classes) > MANY_CLASSES else 1)
        self._overview_seconds = OVERVIEW_SECONDS / slowdown
        self.top = [TopExcerpts(min(n_clips, max(1, MAX_CLIPS // len(classes)))) for _ in classes]
        self.overviews = TopExcerpts(N_OVERVIEWS)
        self.false_alarms, self.misses = TopExcerpts(N_MISTAKES), TopExcerpts(N_MISTAKES)
        self.confusions: Counter[tuple[int, int]] = Counter()
        self.n_events: Counter[int] = Counter()
        self.n_tagged = np.zeros(len(classes), np.int64)
        self.n_recordings, self.seconds = 0, 0.0

    def add_recording(self, index: int, analysis: Analysis) -> None:
        expected = self._reference.get_events(index) if self._reference else []
        factory = _ExcerptFactory(index, analysis, expected, self._columns, self._clip_seconds)
        self.n_recordings += 1
        self.seconds += analysis.seconds
        self.n_tagged += analysis.tagged
        for column, events in factory.predicted.items():
            self.n_events[column] += len(events)
            for detection in events[: self.top[column].size]:
                self.top[column].push(detection.score, factory.make_clip, detection)
        rank = (sum(e[0].score for e in factory.predicted.values()), analysis.probabilities.max())
        tags = self._reference.get_tags(index) if self._reference else []
        self.overviews.push(rank, factory.make_overview, self._overview_seconds, tags)
        mistakes = self._reference.find_mistakes(index, analysis) if self._reference else ()
        for column, event, actual_columns in mistakes:
            if event is None:
                event = factory.find_representative_event(column, self._classes[column])
            elif actual_columns is None:
                _, score = factory.find_peak(column, event.onset, event.offset)
                event = event._replace(score=score)
            if actual_columns is None:
                self.misses.push(-event.score, factory.make_clip, event, [column])
            else:
                self.false_alarms.push(event.score, factory.make_clip, event, actual_columns)
                self.confusions.update((other, column) for other in actual_columns)


class _ExcerptFactory:
    """Makes excerpts from one analysis, so that its timeline need not be kept."""

    def __init__(
        self,
        index: int,
        analysis: Analysis,
        reference_events: list[Event],
        columns: dict[str, int],
        clip_seconds: float,
    ) -> None:
        assert analysis.timeline is not None
        self._timeline: Timeline = analysis.timeline
        self._index, self._analysis, self._reference_events = index, analysis, reference_events
        self._columns, self._clip_seconds = columns, clip_seconds
        self.predicted: dict[int, list[Event]] = {}  # each class's events, strongest first
        for event in sorted(analysis.events, key=lambda event: -event.score):
            self.predicted.setdefault(columns[event.label], []).append(event)

    def find_peak(self, column: int, start: float, stop: float) -> tuple[float, float]:
        """Return the time and the value of the maximum score."""
        n_steps = len(self._timeline.onsets)
        edges, scores = downsample_timeline(self._timeline, [column], start, stop, n_steps)
        peak_index = int(scores.argmax())
        return float(edges[peak_index : peak_index + 2].mean()), float(scores[peak_index, 0])

    def find_representative_event(self, column: int, label: str) -> Event:
        """Return the class's best event, or else an instant at its maximum score."""
        if column in self.predicted:
            return self.predicted[column][0]
        time, score = self.find_peak(column, 0, self._analysis.seconds)
        return Event(time, time, label, score)

    def _find_window(self, event: Event, length: float) -> tuple[float, float]:
        middle = (event.onset + event.offset) / 2
        if event.offset - event.onset > length:
            time, _ = self.find_peak(self._columns[event.label], event.onset, event.offset)
            middle = min(max(time, event.onset + length / 2), event.offset - length / 2)
        return center_interval(middle, length, self._analysis.seconds)

    def make_clip(self, event: Event, labelled: Sequence[int] = ()) -> Excerpt:
        start, stop = self._find_window(event, self._clip_seconds)
        lanes = self._make_lanes([self._columns[event.label]], start, stop)
        return Excerpt(start, stop, event, self._index, lanes=lanes, labelled=labelled)

    def make_overview(self, length: float, labelled: Sequence[int]) -> Excerpt:
        best_column = int(self._analysis.probabilities.argmax())
        best_event = self.find_representative_event(best_column, [*self._columns][best_column])
        start, stop = self._find_window(best_event, length)
        (peaks,) = downsample_timeline(self._timeline, range(len(self._columns)), start, stop, 1)[1]
        events = (*self._analysis.events, *self._reference_events)
        visible = {self._columns[e.label] for e in events if e.onset < stop and e.offset > start}
        peaks[[*visible]] += 1
        n_lanes = int(np.clip(len(visible), 3, MAX_LANES))
        columns = sorted(np.argsort(-peaks, kind="stable")[:n_lanes].tolist())
        predicted = chain.from_iterable(self.predicted.get(column, ()) for column in columns)
        return Excerpt(
            start,
            stop,
            recording=self._index,
            seconds=self._analysis.seconds,
            lanes=self._make_lanes(columns, start, stop),
            labelled=labelled,
            omitted=sorted(visible - {*columns}),
            other_events=[e for e in predicted if e.onset < stop and e.offset > start][:MAX_STEPS],
        )

    def _make_lanes(self, columns: list[int], start: float, stop: float) -> list[Lane]:
        def to_fractions(times: Any) -> Any:
            return ((np.asarray(times) - start) / (stop - start)).clip(0, 1)

        def to_bars(events: Sequence[Event]) -> list[tuple[float, float]]:
            ends = [to_fractions(e[:2]) for e in events if e.onset <= stop and e.offset >= start]
            return [(left, right - left) for left, right in ends[:MAX_STEPS]]

        edges, scores = downsample_timeline(self._timeline, columns, start, stop, MAX_STEPS)
        x = np.repeat(to_fractions(edges), 2)[1:-1]
        return [
            Lane(
                column,
                format_svg_points(x, np.repeat(curve, 2)),
                to_bars(self.predicted.get(column, [])),
                to_bars([e for e in self._reference_events if self._columns[e.label] == column]),
            )
            for column, curve in zip(columns, scores.T, strict=True)
        ]


class Mistake(NamedTuple):
    """A false alarm, with the labelled classes in ``actual_columns``, or a miss, with None.

    Without ``event``, the mistake is in the recording's tag.
    """

    column: int
    event: Event | None
    actual_columns: list[int] | None


class AlignedReference:
    """The reference, aligned with the recordings and the detector's classes before the scan."""

    def __init__(
        self,
        reference: AnnotationSet,
        names: list[str] | None,
        n_recordings: int,
        classes: list[str],
    ) -> None:
        self._listing, self._names, self._classes = reference, names, classes
        scores = np.zeros((n_recordings, len(classes)))
        blank = AnnotationSet(
            [()] * n_recordings, [None] * n_recordings, (), names, classes, scores
        )
        with warnings.catch_warnings(action="ignore"):  # `compare_analyses` emits them
            self._comparison = align_annotations(replace(blank, complete=True), reference, classes)
        labelled = {*chain(*reference.tags, reference.columns or ())}
        labelled.update(event[2] for events in reference.events for event in events or ())
        model_keys = {*map(get_name_key, classes)}
        self.unknown_classes = sorted(
            name for name in labelled if get_name_key(name) not in model_keys
        )
        if unknown := format_list(self.unknown_classes):
            emit_warning(f"the model lacks these classes, which are not evaluated: {unknown}")
        self._events = events = self._comparison.reference_events
        if events is not None:
            self._events = events[np.argsort(events.row, kind="stable")]
            self._min_miss_seconds = {
                column: MIN_MISS_FRACTION * np.median(events.durations[events.column == column])
                for column in {*events.column.tolist()}
            }

    def compare_analyses(self, analyses: Sequence[Analysis | AudioError]) -> Comparison:
        predicted = replace(read_predictions(analyses), names=self._names, columns=self._classes)
        return align_annotations(predicted, self._listing, self._classes)

    def _get_event_array(self, index: int) -> EventArray | None:
        if self._events is None or (row := self._comparison.rows[index]) < 0:
            return None
        return self._events[np.arange(*self._events.row.searchsorted([row, row + 1]))]

    def get_tags(self, index: int) -> list[int]:
        row = self._comparison.rows[index]
        return [] if row < 0 else np.flatnonzero(self._comparison.present[row]).tolist()

    def get_events(self, index: int) -> list[Event]:
        if (events := self._get_event_array(index)) is None:
            return []
        labels = [self._classes[column] for column in events.column]
        return list(map(Event, events.onset.tolist(), events.offset.tolist(), labels, strict=True))

    def find_mistakes(self, index: int, analysis: Analysis) -> Iterator[Mistake]:
        """Compare events where the reference has times, and tags elsewhere."""
        comparison, n_classes = self._comparison, len(self._classes)
        if (row := comparison.rows[index]) < 0:
            return
        expected, present = self._get_event_array(index), comparison.present[row]
        is_tag_error = comparison.checked[row] & (present != analysis.tagged)
        if expected is not None:
            is_tag_error &= ~comparison.is_localized[row]
            is_tag_error[expected.column] = False
        for column in np.flatnonzero(is_tag_error).tolist():
            yield Mistake(column, None, None if present[column] else self.get_tags(index))
        if expected is None:
            return
        events = analysis.events
        columns = np.array([self._classes.index(event.label) for event in events], np.int64)
        onsets, offsets = np.reshape([event[:2] for event in events], (-1, 2)).T
        predicted = EventArray(np.full(len(events), row), columns, onsets, offsets, onsets)
        is_correct = find_overlapping(predicted, expected, n_classes)
        for i in np.flatnonzero(comparison.find_evaluable(predicted) & ~is_correct).tolist():
            is_concurrent = (expected.onset < offsets[i]) & (expected.offset > onsets[i])
            actual_columns = np.unique(expected.column[is_concurrent]).tolist()
            yield Mistake(int(columns[i]), events[i], actual_columns)
        is_missed = ~find_overlapping(expected, predicted, n_classes)
        labelled = zip(self.get_events(index), expected.column.tolist(), strict=True)
        for event, column in compress(labelled, is_missed):
            if event.offset - event.onset >= self._min_miss_seconds[column]:
                yield Mistake(column, event, None)
