"""Training and evaluation on point labels and checked intervals."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aedfast
from aedfast.labels.annotations import Annotation, convert_verdicts_to_labels
from aedfast.training.dataset import ExampleFeatures, make_examples
from tests.sounds import CLASSES, make_scene, make_tagged_set


def fit_detector(*arguments, **options):
    return aedfast.Detector("mifv", n_words=8, n_components=2).fit(*arguments, **options)


def test_point_labels_in_short_recordings_equal_tags():
    recordings, tags, events = make_tagged_set(12)
    points = [[(onset + 1, onset + 1, name) for onset, _, name in row] for row in events]
    from_tags = fit_detector(recordings, tags)
    from_points = fit_detector(recordings, tags, events=points)
    assert from_points.describe() == from_tags.describe()
    assert from_points.detect(recordings[0]) == from_tags.detect(recordings[0]) != []


@pytest.fixture(scope="module")
def verdicts():
    """Each recording has a sound twice, of which one is checked, and a checked empty interval."""
    names = CLASSES[:2] * 5
    recordings = [make_scene(12, [(1, 3, c), (8, 10, c)], i) for i, c in enumerate(names)]
    judged = {
        i: [*(Annotation(c, c == name, 1, 3) for c in CLASSES[:2]), Annotation("?", False, 4, 7)]
        for i, name in enumerate(names)
    }
    labels = replace(convert_verdicts_to_labels(judged), paths=recordings)
    return labels, fit_detector(labels)


def test_unchecked_time_is_not_treated_as_negative(verdicts):
    labels, detector = verdicts
    features = detector.model_.features
    example = ExampleFeatures(
        replace(make_examples(labels)[0], seconds=12),
        None,
        np.ones(int(12 / features.step_seconds), bool),
    )
    step_labels = example.compute_step_labels(["chirp", "hum"], features)
    step_indices = [int(seconds / features.step_seconds) for seconds in (2, 5.5, 9)]
    assert step_labels[step_indices].tolist() == [[1, -1], [-1, -1], [0, 0]]
    detections = detector.detect(make_scene(12, [(5, 7, "hum")], 99))
    assert [event.label for event in detections if event.onset < 6 < event.offset] == ["hum"]


def test_label_lists_preserve_negative_intervals(verdicts):
    labels, detector = verdicts
    refitted = fit_detector(
        labels.paths, labels.tags, events=labels.events, unchecked=labels.unchecked[:]
    )
    assert refitted.describe() == detector.describe()


def test_only_checked_intervals_are_evaluated():
    rows = [Annotation("owl", True, 0, 2), Annotation("owl", False, 10, 19)]
    detections = [
        (0, 3, "owl"),
        (11, 12, "owl"),
        (18.9, 30, "owl"),
        (40, 41, "owl"),
        (11, 12, "cat"),
    ]
    with pytest.warns(aedfast.AedfastWarning, match="not in the reference.*b.wav"):
        metrics = aedfast.evaluate(
            {"a.wav": detections, "b.wav": detections},
            convert_verdicts_to_labels({Path("a.wav"): rows}),
            seconds=60,
        )
    assert metrics["false_alarms"]["micro"] == {"count": 1, "per_hour": pytest.approx(3600 / 11)}
    assert metrics["events"]["micro"]["predicted"] == 2


def test_frame_metrics_match_per_second_counts():
    @given(st.lists(st.tuples(st.sampled_from([True, False, None]), st.booleans()), min_size=1))
    def check_counts(seconds):
        rows = [
            Annotation("owl", is_present, t, t + 1) for t, (is_present, _) in enumerate(seconds)
        ]
        detections = [
            (t, t + 1, "owl") for t, (_, is_detected) in enumerate(seconds) if is_detected
        ]
        reference = convert_verdicts_to_labels({Path("a.wav"): rows})
        metrics = aedfast.evaluate({"a.wav": detections}, reference, seconds=len(seconds))
        frames, true_positives = metrics["frames"]["micro"], seconds.count((True, True))
        true_negatives = seconds.count((False, False))
        false_positives = seconds.count((False, True))
        assert frames["right"] == true_positives
        assert frames["predicted"] == true_positives + false_positives
        negatives = true_negatives + false_positives
        expected = pytest.approx(true_negatives / negatives) if negatives else None
        assert frames["true_negative_ratio"] == expected

    check_counts()
