"""Fitting, prediction and metrics. No metric uses aedfast's own evaluation code."""

import runpy
from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np
from sklearn.metrics import average_precision_score, f1_score

import aedfast
from benchmarks import data
from benchmarks.accuracy.datasets import Example, get_classes, get_recordings


class Prediction(NamedTuple):
    """A test example and its analysis, whose columns follow ``classes``."""

    example: Example
    classes: list[str]
    analysis: aedfast.Analysis


def get_seed(make_detector):
    return make_detector().random_state


def fit_detector(detector, examples, *, use_events=False, backgrounds=None):
    return detector.fit(
        get_recordings(examples),
        [example.tags for example in examples],
        events=[example.events for example in examples] if use_events else None,
        backgrounds=backgrounds,
    )


def predict_examples(detector, examples, **scan_options):
    classes, predictions = list(detector.classes_), []
    analyses = detector.scan(get_recordings(examples), **scan_options)
    for example, analysis in zip(examples, analyses, strict=True):
        if isinstance(analysis, aedfast.AudioError):
            raise analysis
        predictions.append(Prediction(example, classes, analysis))
    return predictions


def cross_validate(make_detector, splits, *, use_events=False, **scan_options):
    """Return the pooled predictions for the test examples of the (train, test) ``splits``."""
    predictions = []
    for train, test in splits:
        detector = fit_detector(make_detector(), train, use_events=use_events)
        predictions += predict_examples(detector, test, **scan_options)
    return predictions


def _align_columns(values, columns, classes):
    """Reorder the last axis from ``columns`` to ``classes``. A missing class gets zeros."""
    aligned = np.zeros((*values.shape[:-1], len(classes)), values.dtype)
    for index, name in enumerate(classes):
        if name in columns:
            aligned[..., index] = values[..., columns.index(name)]
    return aligned


def _get_test_classes(predictions):
    return get_classes(prediction.example for prediction in predictions)


def _build_tag_matrices(predictions, field):
    """Return the true tags and ``Analysis.<field>``, each shaped (recordings, test classes)."""
    classes = _get_test_classes(predictions)
    expected = [[name in example.tags for name in classes] for example, _, _ in predictions]
    actual = [
        _align_columns(getattr(analysis, field), columns, classes)
        for _, columns, analysis in predictions
    ]
    return np.array(expected), np.array(actual)


def compute_mean_ap(predictions):
    """Return the recording-level mean AP over the classes that occur in the test examples."""
    return average_precision_score(*_build_tag_matrices(predictions, "probabilities"))


def compute_tag_f1(predictions):
    return f1_score(*_build_tag_matrices(predictions, "tagged"), average="macro")


def compute_accuracy(predictions):
    return np.mean(
        [
            classes[analysis.probabilities.argmax()] in example.tags
            for example, classes, analysis in predictions
        ]
    )


def _rasterize_events(events, classes, n_seconds):
    grid = np.zeros((n_seconds, len(classes)), bool)
    for event in events:
        if event.label in classes:
            grid[int(event.onset) : int(np.ceil(event.offset)), classes.index(event.label)] = True
    return grid


def _rasterize_timeline(timeline, classes, n_seconds):
    starts = timeline.offsets.searchsorted(np.arange(n_seconds), "right")
    stops = timeline.onsets.searchsorted(np.arange(n_seconds) + 1)
    scores = _align_columns(timeline.scores, timeline.classes, classes)
    return np.array([scores[start:stop].max(0) for start, stop in zip(starts, stops, strict=True)])


def compute_segment_metrics(predictions):
    """Return mean AP and macro F1 on a grid of whole seconds. The analyses need timelines."""
    classes, expected, detected, scores = _get_test_classes(predictions), [], [], []
    for example, _, analysis in predictions:
        n_seconds = int(np.ceil(analysis.seconds))
        expected.append(_rasterize_events(example.events, classes, n_seconds))
        detected.append(_rasterize_events(analysis.events, classes, n_seconds))
        scores.append(_rasterize_timeline(analysis.timeline, classes, n_seconds))
    expected, detected, scores = map(np.vstack, (expected, detected, scores))
    return {
        "segment_mean_ap": average_precision_score(expected, scores),
        "segment_f1": f1_score(expected, detected, average="macro"),
    }


@cache
def _load_event_scorer():
    return runpy.run_path(str(data.get_shared_directory() / "tools/score_events.py"))


def _list_event_rows(predictions):
    """Return the reference and detected (recording, onset, offset, label) rows of timed files.

    A reference box of zero length is an annotation error, and is excluded.
    """
    reference, detected = [], []
    for index, (example, _, analysis) in enumerate(predictions):
        if example.events is not None:
            events = [event for event in example.events if event.offset > event.onset]
            reference += [(index, event.onset, event.offset, event.label) for event in events]
            detected += [
                (index, event.onset, event.offset, event.label) for event in analysis.events
            ]
    return reference, detected


def compute_overlap_f1(predictions):
    scorer = _load_event_scorer()
    return scorer["f1"](*_list_event_rows(predictions), scorer["overlapping"])


def compute_event_metrics(predictions):
    scorer = _load_event_scorer()
    return {
        "collar_f1": scorer["f1"](*_list_event_rows(predictions), scorer["within_collar"]),
        "overlap_f1": compute_overlap_f1(predictions),
    }


def compute_count_error(predictions):
    """Return the mean over classes of ``|detected / true - 1|`` in the timed recordings."""
    reference, detected = (
        Counter(label for *_, label in rows) for rows in _list_event_rows(predictions)
    )
    return np.mean([abs(detected[label] / count - 1) for label, count in reference.items()])
