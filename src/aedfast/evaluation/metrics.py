"""The metrics at each level of evaluation.

An undefined metric, such as the recall of a class that never occurs, is NaN in arrays and None in
results. In pairs of events, ``i`` indexes the reference and ``j`` the predictions.

Segments and events follow Mesaros, Heittola and Virtanen (2016), as sed_eval does. Frames and
retrieval follow section 2.1 of Bugalho et al., "Detecting Audio Events for Semantic Video Search".
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from aedfast._utils.numerics import compute_average_precision, count_positives_by_threshold
from aedfast.evaluation.comparison import Comparison
from aedfast.evaluation.intervals import (
    CoveragePieces,
    EventArray,
    compute_coverage,
    expand_counts,
    find_onset_pairs,
    find_overlapping,
    match_pairs_greedily,
)
from aedfast.types import Float64, Int64

PIECE_SECONDS = 5.0
MIN_IOU = 0.3
_SEARCH_MARGIN_SECONDS = 1e-5  # covers rounding in a search; the exact rule is applied afterwards

type MetricArrays = dict[str, NDArray[Any]]
type MetricTable = dict[str, dict[str, Any]]


def evaluate_recordings(comparison: Comparison) -> MetricTable:
    classes, present = comparison.classes, comparison.present
    tagged = comparison.tagged & comparison.checked
    counts = _name_counts((tagged & present).sum(0), present.sum(0), tagged.sum(0))
    precisions, roc_aucs = np.full((2, len(classes)), np.nan)
    for column in np.flatnonzero(counts["reference"]).tolist():
        true_positives, false_positives = count_above_thresholds(comparison, column)
        precisions[column] = compute_average_precision(true_positives, false_positives)
        if false_positives[-1]:
            area = np.trapezoid(np.append(0, true_positives), np.append(0, false_positives))
            roc_aucs[column] = area / (true_positives[-1] * false_positives[-1])
    per_class, micro = _compute_class_and_micro_f(counts)
    accuracy, is_labelled = np.nan, present.any(1)
    if is_labelled.any():
        scores = np.where(comparison.checked, comparison.scores, -np.inf)[is_labelled]
        best = np.arange(len(scores)), scores.argmax(1)
        accuracy = np.mean(present[is_labelled][best] & (scores[best] > -np.inf))
    per_class = {"average_precision": precisions, "roc_auc": roc_aucs} | per_class
    return make_metric_table(classes, counts, per_class, {"accuracy": np.array(accuracy)} | micro)


def count_above_thresholds(comparison: Comparison, column: int) -> tuple[Int64, Int64]:
    """Return the true and false positive counts at each distinct score, highest first."""
    cells = comparison.checked[:, column], column
    return count_positives_by_threshold(comparison.present[cells], comparison.scores[cells])


def evaluate_segments(
    classes: list[str], reference: EventArray, predicted: EventArray, seconds: float
) -> MetricTable:
    reference, predicted = (
        replace(side, onset=np.floor(side.onset / seconds), offset=np.ceil(side.offset / seconds))
        for side in (reference, predicted)
    )
    counts, parts = _count_covered_time(len(classes), reference, predicted)
    # A miss and a false alarm in one segment count as one substitution error.
    is_error = (parts.first > 0) != (parts.second > 0)
    key, onset, offset, _, n_predicted = (values[is_error] for values in parts)
    errors = compute_coverage(key // len(classes), onset, offset, n_predicted > 0)
    substitutions = (np.minimum(errors.first, errors.second) * (errors.offset - errors.onset)).sum()
    counts = {name: values.astype(np.int64) for name, values in counts.items()}
    return _make_error_rate_table(classes, counts, int(substitutions))


def evaluate_events(
    classes: list[str], reference: EventArray, predicted: EventArray, collar: float, fraction: float
) -> MetricTable:
    """Match onsets within ``collar``, and offsets within that or ``fraction`` of the duration."""
    radius = collar + _SEARCH_MARGIN_SECONDS
    earliest, latest = reference.onset - radius, reference.onset + radius
    i, j = find_onset_pairs(reference.row, earliest, latest, predicted.row, predicted.onset)
    offset_tolerance = np.maximum(collar, fraction * reference.durations)
    is_match = abs(reference.onset[i] - predicted.onset[j]) <= collar
    is_match &= abs(reference.offset[i] - predicted.offset[j]) <= offset_tolerance[i]
    order = np.lexsort([j[is_match], i[is_match]])
    i, j = i[is_match][order], j[is_match][order]
    is_same_class = reference.column[i] == predicted.column[j]
    hit_i, hit_j = _find_maximum_matching(i[is_same_class], j[is_same_class], len(predicted))
    is_unmatched = ~np.isin(i, hit_i) & ~np.isin(j, hit_j)
    substitutions = match_pairs_greedily(i[is_unmatched], j[is_unmatched]).sum()
    counts = _count_events(len(classes), reference.column[hit_i], reference, predicted)
    return _make_error_rate_table(classes, counts, int(substitutions))


def evaluate_overlaps(
    classes: list[str], reference: EventArray, predicted: EventArray
) -> MetricTable:
    """Match events by intersection over union, as DCASE's few-shot task does.

    ``edge_error`` is the median, in seconds, over the onsets and offsets of the matched events.
    """
    keys, predicted_keys = reference.get_keys(len(classes)), predicted.get_keys(len(classes))
    earliest = reference.onset - reference.durations * (1 / MIN_IOU - 1) - _SEARCH_MARGIN_SECONDS
    i, j = find_onset_pairs(keys, earliest, reference.offset, predicted_keys, predicted.onset)
    onsets = np.array([reference.onset[i], predicted.onset[j]])
    offsets = np.array([reference.offset[i], predicted.offset[j]])
    is_match = offsets.min(0) - onsets.max(0) >= MIN_IOU * (offsets.max(0) - onsets.min(0))
    i, j = _find_maximum_matching(i[is_match], j[is_match], len(predicted))
    counts = _count_events(len(classes), reference.column[i], reference, predicted)
    onset_errors = reference.onset[i] - predicted.onset[j]
    errors = np.abs([onset_errors, reference.offset[i] - predicted.offset[j]])
    errors = errors[:, np.argsort(reference.column[i])]
    by_class = np.split(errors, np.cumsum(counts["right"]), axis=1)[: len(classes)]
    *medians, overall = (np.median(part) if part.size else np.nan for part in (*by_class, errors))
    per_class, micro = _compute_class_and_micro_f(counts)
    per_class["edge_error"], micro["edge_error"] = np.array(medians), np.array(overall)
    return make_metric_table(classes, counts, per_class, micro)


def _find_maximum_matching(i: Int64, j: Int64, n_predicted: int) -> tuple[Int64, Int64]:
    """Return the pairs that form a maximum one-to-one matching.

    The choice among maximum matchings affects the substitution count. As in sed_eval, detections
    are matched in the order of their first pair.
    """
    if not len(i):
        return i, j
    predicted_order = j[np.sort(np.unique(j, return_index=True)[1])]
    rank = np.empty(n_predicted, np.int32)
    rank[predicted_order] = np.arange(len(predicted_order))
    graph = csr_array((np.ones(len(i), bool), (rank[j], i.astype(np.int32))))
    matches = maximum_bipartite_matching(graph, "column")
    return matches[matches >= 0], predicted_order[matches >= 0]


def evaluate_frames(
    comparison: Comparison, reference: EventArray, predicted: EventArray
) -> MetricTable:
    """Counts are in seconds, which is the limit for arbitrarily short frames."""
    counts, _ = _count_covered_time(len(comparison.classes), reference, predicted)
    per_class, micro = _compute_class_and_micro_f(counts)
    total = np.full(len(comparison.classes), np.nan)
    if comparison.seconds is not None:
        seconds = comparison.seconds.copy()
        for events in (reference, predicted):
            np.maximum.at(seconds, events.row, events.offset)
        total = comparison.compute_checked_seconds(seconds)
    negatives = (total - counts["reference"]).round(9)
    true_negatives = (negatives - counts["predicted"] + counts["right"]).clip(0)
    for metrics in (per_class, micro):
        metrics["true_positive_ratio"] = metrics.pop("recall")
    per_class["true_negative_ratio"] = divide_or_nan(true_negatives, negatives)
    micro["true_negative_ratio"] = divide_or_nan(true_negatives.sum(), negatives.sum())
    return make_metric_table(comparison.classes, counts, per_class, micro)


def evaluate_retrieval(
    classes: list[str], reference: EventArray, predicted: EventArray
) -> MetricTable:
    """Average precision over ranked events. Each piece of the reference is found at most once."""
    reference, predicted = _split_into_pieces(reference), _split_into_pieces(predicted)
    keys, reference_keys = predicted.get_keys(len(classes)), reference.get_keys(len(classes))
    earliest = predicted.onset - PIECE_SECONDS - _SEARCH_MARGIN_SECONDS
    j, i = find_onset_pairs(keys, earliest, predicted.offset, reference_keys, reference.onset)
    intersection = np.minimum(reference.offset[i], predicted.offset[j])
    intersection -= np.maximum(reference.onset[i], predicted.onset[j])
    shorter = np.minimum(reference.durations[i], predicted.durations[j])
    is_match = (2 * intersection > shorter + 1e-9) | (intersection == shorter)
    j, i, intersection = j[is_match], i[is_match], intersection[is_match]

    ranking = np.lexsort([predicted.onset, predicted.row, -predicted.score, predicted.column])
    rank = np.empty_like(ranking)
    rank[ranking] = np.arange(len(ranking))
    order = np.lexsort([-intersection, rank[j]])
    hits = np.sort(rank[j[order][match_pairs_greedily(j[order], i[order])]])
    column = predicted.column[ranking[hits]]
    counts = _count_events(len(classes), column, reference, predicted)
    # Hits and ranks are counted from the start of each class's part of the ranking.
    class_starts = {name: (np.cumsum(values) - values)[column] for name, values in counts.items()}
    n_hits = np.arange(len(hits)) + 1 - class_starts["right"]
    precisions = n_hits / (hits + 1 - class_starts["predicted"])
    average = divide_or_nan(np.bincount(column, precisions, len(classes)), counts["reference"])
    return make_metric_table(classes, counts, {"average_precision": average}, {})


def _split_into_pieces(events: EventArray) -> EventArray:
    counts = np.ceil(events.durations / PIECE_SECONDS - 1e-9).clip(1)
    event_indices, piece_numbers = expand_counts(counts)
    pieces = events[event_indices]
    onset = pieces.onset + PIECE_SECONDS * piece_numbers
    return replace(pieces, onset=onset, offset=np.minimum(pieces.offset, onset + PIECE_SECONDS))


def evaluate_false_alarms(comparison: Comparison, predicted: EventArray) -> MetricTable:
    """Count the detections that overlap no event of their class, in checked time."""
    classes = comparison.classes
    if comparison.reference_events is not None:
        predicted = predicted[
            ~find_overlapping(predicted, comparison.reference_events, len(classes))
        ]
    counts = np.bincount(predicted.column, minlength=len(classes))
    if comparison.seconds is None:  # only a count of 0 has a known rate
        rates = np.where(counts, np.nan, 0.0)
        total = rates.sum()
    else:
        rates = divide_or_nan(counts, comparison.compute_checked_seconds(comparison.seconds) / 3600)
        total = np.nansum(rates)
    micro = {"per_hour": np.array(total)}
    result = make_metric_table(classes, {"count": counts}, {"per_hour": rates}, micro)
    if np.isnan(total):
        result["macro"]["per_hour"] = None
    return result


def _count_covered_time(
    n_classes: int, reference: EventArray, predicted: EventArray
) -> tuple[MetricArrays, CoveragePieces]:
    """Return each class's time in the reference, in the predictions and in both."""
    parts = compute_coverage(
        np.concatenate([reference.get_keys(n_classes), predicted.get_keys(n_classes)]),
        np.concatenate([reference.onset, predicted.onset]),
        np.concatenate([reference.offset, predicted.offset]),
        np.arange(len(reference) + len(predicted)) >= len(reference),
    )
    column, durations = parts.key % max(n_classes, 1), parts.offset - parts.onset
    n_active = np.minimum(parts.first, parts.second), parts.first, parts.second
    seconds = (np.bincount(column, durations * (count > 0), n_classes) for count in n_active)
    return _name_counts(*seconds), parts


def _count_events(
    n_classes: int, hit_columns: Int64, reference: EventArray, predicted: EventArray
) -> MetricArrays:
    all_columns = hit_columns, reference.column, predicted.column
    return _name_counts(*(np.bincount(columns, minlength=n_classes) for columns in all_columns))


def _name_counts(*counts: Float64 | Int64) -> MetricArrays:
    return dict(zip(("right", "reference", "predicted"), counts, strict=True))


def _compute_class_and_micro_f(counts: MetricArrays) -> tuple[MetricArrays, MetricArrays]:
    totals = [values.sum() for values in counts.values()]
    return compute_f_metrics(*counts.values()), compute_f_metrics(*totals)


def _make_error_rate_table(
    classes: list[str], counts: MetricArrays, substitutions: int
) -> MetricTable:
    per_class, micro = _compute_class_and_micro_f(counts)
    missed = counts["reference"] - counts["right"]
    false_alarms = counts["predicted"] - counts["right"]
    per_class["error_rate"] = divide_or_nan(missed + false_alarms, counts["reference"])
    errors = {
        "substitutions": np.array(substitutions),
        "deletions": missed.sum() - substitutions,
        "insertions": false_alarms.sum() - substitutions,
    }
    micro["error_rate"] = divide_or_nan(sum(errors.values()), counts["reference"].sum())
    return make_metric_table(classes, counts, per_class, micro | errors)


def divide_or_nan(numerator: ArrayLike, denominator: ArrayLike) -> Float64:
    return np.asarray(np.divide(numerator, np.where(denominator, denominator, np.nan)))


def compute_f_metrics(
    true_positives: ArrayLike, reference: ArrayLike, predicted: ArrayLike
) -> MetricArrays:
    """Return precision, recall and F. A class that is wholly missed gets 0 for all three."""
    recall = divide_or_nan(true_positives, reference)
    precision = np.where(predicted, divide_or_nan(true_positives, predicted), recall)
    f_score = 2 * divide_or_nan(true_positives, np.add(reference, predicted))
    return {"precision": precision, "recall": recall, "f": np.where(reference, f_score, np.nan)}


def make_metric_table(
    classes: Sequence[str], counts: MetricArrays, per_class: MetricArrays, micro: MetricArrays
) -> MetricTable:
    """Return the metrics of each class, their means ("macro") and pooled values ("micro").

    Means are over the classes that occur in the reference.
    """
    is_in_reference = counts.get("reference", np.ones(len(classes))) > 0
    defined = {
        name: values[is_in_reference & ~np.isnan(values)] for name, values in per_class.items()
    }
    columns = {name: values.tolist() for name, values in (counts | per_class).items()}
    return {
        "micro": _convert_to_builtin(
            {name: values.sum() for name, values in counts.items()} | micro
        ),
        "macro": _convert_to_builtin(
            {name: divide_or_nan(v.sum(), len(v)) for name, v in defined.items()}
        ),
        "classes": {
            label: _convert_to_builtin({name: values[c] for name, values in columns.items()})
            for c, label in enumerate(classes)
        },
    }


def _convert_to_builtin(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: None if v != v else np.asarray(v).item() for name, v in values.items()}
