"""Each metric against sed_eval, scikit-learn, or a plain loop over its definition."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from sklearn import metrics

import aedfast
from aedfast import Event
from tests.evaluation.oracle import compute_sed_eval_metrics

CLASSES = ["a", "b", "c"]


def make_dense_events(rng, n_recordings, n_events, seconds):
    """Times lie on a coarse grid, so that many fall exactly on a collar's or a segment's edge."""

    def make_events():
        n = rng.integers(n_events + 1)
        onsets, lengths = rng.integers(10 * seconds, size=n) / 10, rng.integers(1, 9, n) / 10
        ends, scores = (onsets + lengths).round(1), rng.random(n)
        return list(map(Event, onsets, ends, rng.choice(CLASSES, n).tolist(), scores, strict=True))

    return [make_events() for _ in range(n_recordings)]


def assert_equals_sed_eval(result, predicted, reference, **tolerances):
    for key, expected_metrics in zip(
        ("segments", "events"),
        compute_sed_eval_metrics(predicted, reference, **tolerances),
        strict=True,
    ):
        actual, overall = result[key], expected_metrics.results_overall_metrics()
        assert actual["micro"]["f"] == pytest.approx(overall["f_measure"]["f_measure"])
        assert actual["micro"]["error_rate"] == pytest.approx(overall["error_rate"]["error_rate"])
        rate = actual["micro"]["substitutions"] / actual["micro"]["reference"]
        assert rate == pytest.approx(overall["error_rate"]["substitution_rate"])
        parts = [
            (actual["classes"][name], class_result)
            for name, class_result in expected_metrics.results_class_wise_metrics().items()
        ]
        for class_result, oracle_result in [
            *parts,
            (actual["macro"], expected_metrics.results_class_wise_average_metrics()),
        ]:
            expected = oracle_result["f_measure"] | {
                "error_rate": oracle_result["error_rate"]["error_rate"]
            }
            expected["f"] = expected.pop("f_measure")
            assert {name: class_result[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("seed", "seconds"), [(0, 1), (1, 1), (2, 2), (3, 8)])
def test_dense_events_match_sed_eval(seed, seconds):
    rng = np.random.default_rng(seed)
    predicted, reference = (make_dense_events(rng, 12, 14, seconds) for _ in range(2))
    assert_equals_sed_eval(aedfast.evaluate(predicted, reference), predicted, reference)


def test_custom_tolerances_match_sed_eval():
    rng = np.random.default_rng(4)
    predicted, reference = (make_dense_events(rng, 8, 14, 3) for _ in range(2))
    tolerances = {"segment_seconds": 0.1, "collar_seconds": 0.3, "collar_share": 0.5}
    assert_equals_sed_eval(
        aedfast.evaluate(predicted, reference, **tolerances), predicted, reference, **tolerances
    )


def test_published_event_lists_match_sed_eval(shared):
    paths = [shared / f"data/labels/street_fold1_{kind}.txt" for kind in ("detected", "reference")]
    sides = [[line.split("\t") for line in path.read_text().splitlines()] for path in paths]
    names = sorted({row[0] for rows in sides for row in rows})
    predicted, reference = (
        [[(float(r[-3]), float(r[-2]), r[-1]) for r in rows if r[0] == name] for name in names]
        for rows in sides
    )
    assert_equals_sed_eval(aedfast.evaluate(*paths), predicted, reference)


def test_macro_mean_includes_missed_but_not_absent_classes():
    result = aedfast.evaluate([(0, 1, "a"), (5, 6, "c")], [(0, 1, "a"), (2, 3, "b")])
    for key in ("recordings", "segments", "events", "frames"):
        assert [item["f"] for item in result[key]["classes"].values()] == [1, 0, None]
        assert result[key]["macro"]["f"] == result[key]["micro"]["f"] == 0.5


def test_recording_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    is_reference = rng.random((60, 3)) < 0.3
    scores = (0.3 * is_reference + 0.7 * rng.random(is_reference.shape)).round(1)
    actual = aedfast.evaluate(scores, is_reference, classes=CLASSES)["recordings"]
    assert actual["macro"]["average_precision"] == pytest.approx(
        metrics.average_precision_score(is_reference, scores)
    )
    assert actual["macro"]["roc_auc"] == pytest.approx(metrics.roc_auc_score(is_reference, scores))
    for mean in ("micro", "macro"):
        expected = metrics.precision_recall_fscore_support(
            is_reference, scores >= 0.5, average=mean
        )[:3]
        assert [actual[mean][name] for name in ("precision", "recall", "f")] == pytest.approx(
            expected
        )
    n_matches = is_reference[np.arange(60), scores.argmax(1)]
    assert actual["micro"]["accuracy"] == pytest.approx(n_matches[is_reference.any(1)].mean())


@given(st.integers(0, 10_000))
def test_frames_and_false_alarms_match_grid_counts(seed):
    rng = np.random.default_rng(seed)
    predicted, reference = (make_dense_events(rng, 3, 8, 4) for _ in range(2))
    result = aedfast.evaluate(predicted, reference, seconds=6, classes=CLASSES)
    for name in CLASSES:
        is_predicted, is_reference, n_false = *np.zeros((2, 3, 60), bool), 0
        for cells, side in ((is_reference, reference), (is_predicted, predicted)):
            for row, events in enumerate(side):
                for event in (item for item in events if item.label == name):
                    frames = row, slice(round(10 * event.onset), round(10 * event.offset))
                    cells[frames] = True
                    n_false += not is_reference[frames].any()
        class_result = result["frames"]["classes"][name]
        assert class_result["true_negative_ratio"] == pytest.approx(
            1 - is_predicted[~is_reference].mean()
        )
        if is_reference.any():
            assert class_result["true_positive_ratio"] == pytest.approx(
                is_predicted[is_reference].mean()
            )
            assert class_result["f"] == pytest.approx(
                2 * (is_predicted & is_reference).sum() / (is_predicted.sum() + is_reference.sum())
            )
        alarms = result["false_alarms"]["classes"][name]
        assert alarms == {"count": n_false, "per_hour": pytest.approx(n_false * 200)}


def compute_retrieval_ap(predicted, reference):
    return aedfast.evaluate(predicted, reference)["retrieval"]["macro"]["average_precision"]


def test_retrieval_ap_matches_worked_example():
    reference = [(0, 2, "a"), (10, 11, "a"), (20, 32, "a")]  # five pieces
    predicted = [
        (0.5, 1.0, "a", 0.9),  # inside a true event
        (1.2, 1.8, "a", 0.8),  # the same one again
        (8, 12, "a", 0.7),  # around one
        (19, 21, "a", 0.6),  # exactly half is not enough
        (25, 32, "a", 0.5),  # two pieces
    ]
    assert compute_retrieval_ap(predicted, reference) == pytest.approx(
        (1 + 2 / 3 + 3 / 5 + 4 / 6) / 5
    )


@given(st.integers(0, 10_000))
def test_retrieval_ap_matches_reference_loop(seed):
    rng = np.random.default_rng(seed)
    predicted, reference = (
        [
            [(on, on + 13 * rng.random() ** 2, "a", rng.random()) for on in 40 * rng.random(5)]
            for _ in range(2)
        ]
        for _ in range(2)
    )

    def split_pieces(side):
        return sorted(
            (-score, row, on + 5 * i, min(off, on + 5 * i + 5))
            for row, events in enumerate(side)
            for on, off, _, score in events
            for i in range(math.ceil((off - on) / 5))
        )

    unmatched = sorted(piece[1:] for piece in split_pieces(reference))
    n_true, total = len(unmatched), 0.0
    for k, (_, row, on, off) in enumerate(split_pieces(predicted), 1):
        shared = {p: min(off, p[2]) - max(on, p[1]) for p in unmatched if p[0] == row}
        if candidates := [p for p in shared if shared[p] > min(off - on, p[2] - p[1]) / 2]:
            unmatched.remove(max(candidates, key=shared.get))
            total += (n_true - len(unmatched)) / k
    assert compute_retrieval_ap(predicted, reference) == pytest.approx(total / n_true)


def test_zero_duration_event_matches_enclosing_detection():
    result = aedfast.evaluate([(1, 2, "a")], [(1.5, 1.5, "a")])
    assert result["false_alarms"]["micro"]["count"] == 0
    assert result["retrieval"]["macro"]["average_precision"] == 1


def test_billion_segments_are_counted_without_grid():
    reference = [(0, 1e6, "a")]
    result = aedfast.evaluate([(0, 5e5, "a")], reference, segment_seconds=0.001)
    assert result["segments"]["micro"]["recall"] == 0.5


def test_too_many_pairs_raise_input_error():
    with pytest.raises(aedfast.InputError, match="pairs to compare"):
        aedfast.evaluate([(0, 1, "a")] * 8000, [(0, 1, "a")] * 8000)


@given(st.integers(0, 2**32))
def test_overlaps_match_optimal_assignment(seed):
    rng = np.random.default_rng(seed)
    predicted, reference = (make_dense_events(rng, 3, 12, 3) for _ in range(2))
    result = aedfast.evaluate(predicted, reference, classes=CLASSES)["overlaps"]
    if result is None:
        assert not (any(predicted) and any(reference))
        return
    for name in CLASSES:
        n_matches = 0
        for sides in zip(predicted, reference, strict=True):
            actual, expected_metrics = ([e for e in side if e.label == name] for side in sides)
            close = np.zeros((len(actual), len(expected_metrics)))
            for i, j in np.ndindex(close.shape):
                (first, second), (third, last) = (
                    sorted([actual[i][k], expected_metrics[j][k]]) for k in (0, 1)
                )
                close[i, j] = third - second >= 0.3 * (last - first)
            n_matches += close[linear_sum_assignment(close, maximize=True)].sum()
        assert result["classes"][name]["right"] == n_matches


def test_edge_errors_are_medians_over_matched_events():
    reference = [(1, 2, "a"), (4, 5, "a"), (7, 8, "a"), (1, 3, "b"), (5, 6, "c")]
    predicted = [(1.1, 2.2, "a"), (4.3, 5, "a"), (7.9, 9, "a"), (10, 11, "a"), (0.5, 3.5, "b")]
    result = aedfast.evaluate(predicted, reference)["overlaps"]
    errors = [result["classes"][name]["edge_error"] for name in CLASSES]
    assert errors == [pytest.approx(0.15), 0.5, None]
    expected = {"right": 3, "reference": 5, "predicted": 5, "f": 0.6, "edge_error": 0.25}
    assert {key: result["micro"][key] for key in expected} == pytest.approx(expected)
