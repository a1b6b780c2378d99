"""Aligning predictions with a reference: recordings become rows, and classes columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np

from aedfast._parallel.mapping import map_recordings
from aedfast._utils.validation import check_positive
from aedfast.audio.reader import probe_recording
from aedfast.evaluation.annotation_sets import AnnotationSet, RowMapping, emit_warning, match_names
from aedfast.evaluation.intervals import EventArray, clip_events, find_overlapping, merge_events
from aedfast.exceptions import AudioError, InputError
from aedfast.labels.annotations import (
    ANY_CLASS,
    DURATION_TOLERANCE_SECONDS,
    UncheckedIntervals,
    invert_intervals,
    normalize_unchecked,
)
from aedfast.labels.class_names import get_name_key, map_to_canonical_names
from aedfast.labels.tables import MAX_CELLS, format_list
from aedfast.types import Float64, Int64, Mask

type Threshold = float | Mapping[str, float] | None
type Seconds = float | Mapping[Any, float] | None

MAX_SECONDS = 1e10


@dataclass(frozen=True, eq=False)
class Comparison:
    """Aligned predictions and reference. Matrices are shaped (recordings, classes).

    ``checked`` is where the reference knows whether a class occurs. ``is_localized`` is where it
    knows the presence at every instant; elsewhere it knows only ``checked_intervals``. The events
    of a side without times are None. ``seconds`` is None unless every duration is known.
    ``rows`` gives the row of each predicted recording, or -1 if it is left out.
    """

    classes: list[str]
    present: Mask
    checked: Mask
    is_localized: Mask
    scores: Float64
    tagged: Mask
    checked_intervals: EventArray
    reference_events: EventArray | None
    predicted_events: EventArray | None
    seconds: Float64 | None
    rows: Int64
    left_out: dict[str, list[str]]

    def select_rows(self, is_selected: Mask) -> Comparison:
        """Return the comparison of the selected recordings alone."""
        new_rows = np.append(np.where(is_selected, is_selected.cumsum() - 1, -1), -1)
        changes: dict[str, Any] = {"rows": new_rows[self.rows]}
        for name, value in vars(self).items():
            if isinstance(value, EventArray):
                changes[name] = replace(value, row=new_rows[value.row])[is_selected[value.row]]
            elif isinstance(value, np.ndarray) and name != "rows":
                changes[name] = value[is_selected]
        return replace(self, **changes)

    def clip_to_checked(self, events: EventArray) -> EventArray:
        """Return the parts of ``events`` that lie in checked time."""
        is_whole = self.is_localized[events.cells]
        parts, *_ = clip_events(events[~is_whole], self.checked_intervals, len(self.classes))
        return events[is_whole] + parts

    def find_evaluable(self, events: EventArray) -> Mask:
        """Return which events overlap the reference, are mostly checked, or cover checked time."""
        is_evaluable, n_classes = self.is_localized[events.cells], len(self.classes)
        partial, intervals = events[~is_evaluable], self.checked_intervals
        parts, event_indices, interval_indices = clip_events(partial, intervals, n_classes)
        checked_seconds = np.bincount(event_indices, parts.durations, len(partial))
        is_mostly_checked = (2 * checked_seconds >= partial.durations)[event_indices]
        covers_interval = parts.durations >= intervals.durations[interval_indices]
        is_accepted = np.zeros(len(partial), bool)
        if self.reference_events is not None:
            is_accepted = find_overlapping(partial, self.reference_events, n_classes)
        is_accepted[event_indices[is_mostly_checked | covers_interval]] = True
        is_evaluable[~is_evaluable] = is_accepted
        return is_evaluable

    def compute_checked_seconds(self, seconds: Float64) -> Float64:
        """Return each class's checked time, given the recordings' durations in ``seconds``."""
        intervals = self.checked_intervals
        partial = np.bincount(
            intervals.column, _clip_durations(intervals, seconds), len(self.classes)
        )
        return seconds @ self.is_localized + partial


def align_annotations(
    predictions: AnnotationSet,
    reference: AnnotationSet,
    classes: Sequence[str] | None = None,
    threshold: Threshold = None,
    seconds: Seconds = None,
) -> Comparison:
    """Align ``predictions`` with ``reference``. The other parameters are those of ``evaluate``."""
    rows = RowMapping(predictions, reference)
    predicted, predicted_labels = _flatten_events(predictions)
    expected, expected_labels = _flatten_events(reference)
    unchecked = [normalize_unchecked(entry) if entry else {} for entry in reference.unchecked]
    mentioned = (name for entry in unchecked for name in entry if entry[name] and name != ANY_CLASS)
    expected_names = _collect_names(expected_labels, *reference.tags, mentioned, reference.columns)
    predictions = _name_score_columns(predictions, classes, expected_names)
    predicted_names = _collect_names(predicted_labels, *predictions.tags, predictions.columns)
    reference = _name_score_columns(reference, classes, predicted_names)
    columns = _ClassIndex(
        _collect_names(expected_names, reference.columns), predicted_names, classes
    )
    if rows.count * len(columns.classes) > MAX_CELLS:
        raise InputError(
            f"{rows.count:,} recordings by {len(columns.classes):,} classes is over the limit of "
            f"{MAX_CELLS:,} cells; evaluate fewer classes at once"
        )
    expected = columns.select_events(expected, expected_labels, rows.reference_rows)
    predicted = columns.select_events(predicted, predicted_labels, rows.prediction_rows)
    if threshold is not None:
        min_scores = _resolve_thresholds(threshold, columns.classes, -np.inf)
        predicted = predicted[predicted.score >= min_scores[predicted.column]]

    # Index -1 sends excluded recordings and classes to an extra last row and column.
    shape = (rows.count + 1, len(columns.classes) + 1)
    present = columns.make_mask(reference.tags, rows.reference_rows, shape)
    is_unchecked, absent = _find_checked_intervals(unchecked, rows.reference_rows, columns, shape)
    if reference.scores is not None:
        if not (np.isin(reference.scores, (-1, 0, 1)) | np.isnan(reference.scores)).all():
            raise InputError("a reference must contain 1 (present), 0 (absent) or NaN (unchecked)")
        cells = np.ix_(rows.reference_rows, columns.find_columns(reference.columns or ()))
        present[cells], is_unchecked[cells] = reference.scores > 0, np.isnan(reference.scores)
    has_times = np.zeros(shape, bool)
    has_times[expected.cells] = True
    present |= has_times
    checked = present | ~is_unchecked
    is_localized = ~is_unchecked & (has_times | ~present)
    intervals = merge_events(expected[~is_localized[expected.cells]] + absent, len(columns.classes))
    durations = _resolve_durations(predictions, reference, rows, seconds)
    if durations is not None and len(intervals):  # the intervals may cover the whole recording
        covered = np.zeros(shape)
        np.add.at(covered, intervals.cells, _clip_durations(intervals, durations))
        checked[:-1] |= (
            covered[:-1] > np.maximum(durations - DURATION_TOLERANCE_SECONDS, 0)[:, np.newaxis]
        )
    scores, tagged = _compute_tags(predictions, predicted, rows, columns, shape, threshold)
    return Comparison(
        columns.classes,
        present[:-1, :-1],
        checked[:-1, :-1],
        is_localized[:-1, :-1],
        scores[:-1, :-1],
        tagged[:-1, :-1],
        intervals,
        reference_events=expected if reference.is_timed else None,
        predicted_events=predicted if predictions.is_timed else None,
        seconds=durations,
        rows=rows.prediction_rows,
        left_out=rows.left_out,
    )


def _find_checked_intervals(
    entries: list[UncheckedIntervals], rows: Int64, columns: _ClassIndex, shape: tuple[int, int]
) -> tuple[Mask, EventArray]:
    """Return which cells have unchecked intervals, and the checked intervals of those cells."""
    is_unchecked = np.zeros(shape, bool)
    checked: list[tuple[int, int, float, float]] = []
    for row, unchecked in zip(rows.tolist(), entries, strict=False):
        by_column = {columns.find_column(name): value for name, value in unchecked.items()}
        if ANY_CLASS in unchecked:
            by_column = dict.fromkeys(range(len(columns.classes)), unchecked[ANY_CLASS]) | by_column
        for column, intervals in by_column.items():
            if intervals and row >= 0 and column >= 0:
                is_unchecked[row, column] = True
                checked += [(row, column, *interval) for interval in invert_intervals(intervals)]
    table = np.reshape(checked, (-1, 4)).T.astype(np.float64)
    indices, onset, offset = table[:2].astype(int), table[2], table[3].clip(max=MAX_SECONDS)
    return is_unchecked, EventArray(indices[0], indices[1], onset, offset, onset)


def _clip_durations(events: EventArray, seconds: Float64) -> Float64:
    """Return the duration of each event within its recording."""
    return (np.minimum(events.offset, seconds[events.row]) - events.onset).clip(0)


class _ClassIndex:
    """Maps all spellings of a class to one column, named as in the reference.

    The columns are sorted by name, or are in the order of ``requested``.
    """

    def __init__(
        self, expected: list[str], predicted: list[str], requested: Sequence[str] | None
    ) -> None:
        spellings = (
            *map_to_canonical_names(predicted).values(),
            *map_to_canonical_names(expected).values(),
        )
        names = {get_name_key(name): name for name in spellings}
        self.classes = sorted(names.values())
        if requested is not None:
            requested = _collect_names([requested] if isinstance(requested, str) else requested)
            if names and names.keys().isdisjoint(map(get_name_key, requested)):
                raise InputError(f"neither side has any of classes={format_list(requested)}")
            names = {get_name_key(name): names.get(get_name_key(name), name) for name in requested}
            self.classes = [*names.values()]
        indices = {get_name_key(name): column for column, name in enumerate(self.classes)}
        self.find_column = cache(lambda name: indices.get(get_name_key(name), -1))

    def find_columns(self, names: Iterable[str]) -> Int64:
        return np.fromiter(map(self.find_column, names), np.int64)

    def select_events(self, events: EventArray, labels: list[str], rows: Int64) -> EventArray:
        """Assign rows and columns to ``events``, and drop those that have none."""
        events = replace(events, row=rows[events.row], column=self.find_columns(labels))
        return events[(events.row >= 0) & (events.column >= 0)]

    def make_mask(self, names: Sequence[Any], rows: Int64, shape: tuple[int, int]) -> Mask:
        mask = np.zeros(shape, bool)
        counts = np.fromiter(map(len, names), np.int64)
        mask[np.repeat(rows, counts), self.find_columns(chain.from_iterable(names))] = True
        return mask


def _collect_names(*parts: Iterable[Any] | None) -> list[str]:
    try:
        names = list(dict.fromkeys(chain.from_iterable(part for part in parts if part is not None)))
    except TypeError as error:
        raise InputError(f"a class name must be a string ({error})") from None
    if invalid := [name for name in names if not isinstance(name, str)]:
        raise InputError(f"a class name must be a string, got {invalid[0]!r:.60}")
    return [str(name) for name in names]


def _flatten_events(listing: AnnotationSet) -> tuple[EventArray, list[str]]:
    """Return the events of ``listing``, with placeholder columns, and their labels."""
    lists = [events or () for events in listing.events]
    events = list(chain.from_iterable(lists))
    try:
        onset, offset = (np.fromiter(map(itemgetter(i), events), np.float64) for i in (0, 1))
        labels = list(map(itemgetter(2), events))
        score = np.array([event[3] if len(event) > 3 else 1.0 for event in events], np.float64)
    except TypeError, ValueError, LookupError:
        raise InputError("an event must be (onset, offset, label[, score])") from None
    is_valid = (onset >= 0) & (onset <= offset) & (offset < MAX_SECONDS) & np.isfinite(score)
    if not is_valid.all():
        raise InputError(
            f"an event needs a finite score and 0 <= onset <= offset < {MAX_SECONDS:g} seconds, "
            f"got {events[is_valid.argmin()]}"
        )
    row = np.repeat(np.arange(len(lists)), np.fromiter(map(len, lists), np.int64))
    return EventArray(row, row, onset, offset, score), labels


def _name_score_columns(
    listing: AnnotationSet, classes: Sequence[str] | None, other_names: Iterable[str]
) -> AnnotationSet:
    """Name unnamed score columns by ``classes``, or else by ``other_names`` in sorted order."""
    if listing.scores is None or listing.columns is not None:
        return listing
    names = (
        sorted(set(map_to_canonical_names(other_names).values()))
        if classes is None
        else list(classes)
    )
    width = listing.scores.shape[1]
    names = names or [f"{column:0{len(str(width - 1))}}" for column in range(width)]
    if len(names) != width:
        raise InputError(
            f"there are {width} columns for {len(names)} classes; "
            "name the columns in order, as in classes=detector.classes_"
        )
    return replace(listing, columns=names)


def _compute_tags(
    predictions: AnnotationSet,
    events: EventArray,
    rows: RowMapping,
    columns: _ClassIndex,
    shape: tuple[int, int],
    threshold: Threshold,
) -> tuple[Float64, Mask]:
    """Return each recording's scores and tags. Without scores, its best events are used."""
    scores, tagged = np.full(shape, -np.inf), np.zeros(shape, bool)
    if predictions.scores is None:
        np.maximum.at(scores, events.cells, events.score)
        scores[columns.make_mask(predictions.tags, rows.prediction_rows, shape)] = 1
        return scores, scores > -np.inf
    if np.isnan(predictions.scores).any():
        raise InputError("the predictions contain a NaN score")
    score_columns = columns.find_columns(predictions.columns or ())
    if len({*score_columns[score_columns >= 0].tolist()}) < (score_columns >= 0).sum():
        raise InputError(
            f"a class has two columns of scores: {format_list(predictions.columns or ())}"
        )
    if unscored := np.delete(columns.classes, score_columns[score_columns >= 0]).tolist():
        emit_warning(f"these classes have no scores, and count as missed: {format_list(unscored)}")
    cells = np.ix_(rows.prediction_rows, score_columns)
    scores[cells] = predictions.scores
    if threshold is None and predictions.tagged is not None:
        tagged[cells] = predictions.tagged
    else:
        is_probability = ((predictions.scores >= 0) & (predictions.scores <= 1)).all()
        names, default = predictions.columns or (), 0.5 if is_probability else 0.0
        tagged[cells] = predictions.scores >= _resolve_thresholds(threshold, names, default)
    return scores, tagged


def _resolve_thresholds(threshold: Any, names: Sequence[str], default: float) -> Float64:
    if isinstance(threshold, Mapping):
        given = {get_name_key(name): value for name, value in threshold.items()}
        values = [given.get(get_name_key(name), default) for name in names]
    else:
        values = [default if threshold is None else threshold] * len(names)
    if not all(isinstance(value, Real) and value == value for value in values):
        raise InputError(f"threshold must be a number, or a dict of numbers, got {threshold!r:.60}")
    return np.array(values, np.float64)


def _resolve_durations(
    predictions: AnnotationSet, reference: AnnotationSet, rows: RowMapping, given: Seconds
) -> Float64 | None:
    seconds = np.full(rows.count + 1, np.nan)
    prediction_rows, reference_rows = rows.prediction_rows, rows.reference_rows
    seconds[prediction_rows[list(predictions.seconds)]] = list(predictions.seconds.values())
    if isinstance(given, Mapping):
        durations = np.array([check_positive(value, "seconds") for value in given.values()])
        for side, side_rows in ((predictions, prediction_rows), (reference, reference_rows)):
            matches = match_names([str(name) for name in given], side.names or ())
            seconds[side_rows[matches[matches >= 0]]] = durations[matches >= 0]
    elif given is not None:
        seconds[:] = check_positive(given, "seconds")
    needs_durations = predictions.is_timed or any(reference.unchecked)
    if needs_durations and reference.has_audio and reference.names:
        unknown = np.flatnonzero(np.isnan(seconds[reference_rows]) & (reference_rows >= 0))
        headers = map_recordings(probe_recording, [reference.names[i] for i in unknown.tolist()])
        seconds[reference_rows[unknown]] = [
            np.nan if isinstance(header, AudioError) else header.seconds for header in headers
        ]
    return None if np.isnan(seconds[:-1]).any() else seconds[:-1]
