"""Accuracy bounds on real recordings, which catch regressions.

Tighten a bound when its method improves. The splits are small for speed, and
``python -m benchmarks.accuracy`` runs the full protocols.
"""

from functools import partial
from statistics import fmean

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import aedfast
from benchmarks.accuracy import LOWER_IS_BETTER, PROTOCOLS

pytestmark = pytest.mark.filterwarnings("ignore::aedfast.AedfastWarning")

# Bounds on the mean over three seeds, about three standard errors from the measured mean.
FIELD_BOUNDS = {
    "forest": {"mean_ap": 0.46, "tag_f1": 0.40},
    "gunshots": {"shots_found": 1.5, "false_alarms": 28},
    "argus": {"false_alarms": 15, "recall": 0.77},
    "owl": {"overlap_f1": 0.53},
    "neotropical": {"mean_ap": 0.91, "overlap_f1": 0.54, "count_error": 0.54},
}


@pytest.mark.usefixtures("shared")
@pytest.mark.parametrize("protocol", FIELD_BOUNDS)
def test_field_metrics_are_within_bounds(protocol):
    results = [
        PROTOCOLS[protocol](partial(aedfast.Detector, random_state=seed), quick=True)
        for seed in range(3)
    ]
    for metric, bound in FIELD_BOUNDS[protocol].items():
        mean = fmean(result[metric] for result in results)
        if metric in LOWER_IS_BETTER:
            assert mean < bound, metric
        else:
            assert mean > bound, metric


@pytest.mark.parametrize(("method", "min_accuracy"), [("smooth-max", 0.89), ("mifv", 0.62)])
def test_esc10_accuracy_exceeds_minimum(shared, method, min_accuracy):
    """At 16 kHz, where chance is 0.1. Three seeds gave 0.91 to 0.93, and 0.67 to 0.72."""
    classes = sorted(path.name for path in (shared / "data/esc10").iterdir() if path.is_dir())
    train, test = (
        [path for name in classes for path in sorted((shared / "data/esc25" / name).glob(pattern))]
        for pattern in ("[12]-*", "[34]-*")
    )
    detector = aedfast.Detector(method).fit(train, [path.parent.name for path in train])
    predicted = detector.classes_[detector.predict_proba(test).argmax(1)]
    assert np.mean(predicted == [path.parent.name for path in test]) > min_accuracy


def test_nips4b_mean_ap_from_tags_exceeds_minimum(shared):
    """There are 44 classes, and chance is about 0.02. Three seeds gave 0.58 to 0.60."""
    labels = aedfast.read_labels(shared / "data/nips4b/weak.tsv", shared / "data/nips4b/audio")
    paths, tag_sets = np.array(labels.paths), np.array([set(tags) for tags in labels.tags])
    folds = np.array(labels.folds, int)
    detector = aedfast.Detector().fit(paths[folds <= 2], tag_sets[folds <= 2])
    expected = np.array(
        [[name in tags for name in detector.classes_] for tags in tag_sets[folds == 3]]
    )
    scores, is_present = detector.predict_proba(paths[folds == 3]), expected.any(0)
    assert average_precision_score(expected[:, is_present], scores[:, is_present]) > 0.555


def test_finch_overlap_f1_from_timed_labels_exceeds_minimum(shared):
    """Nine syllable classes in 16 songs. Three seeds gave 0.974 to 0.977.

    The songs are nearly identical, so this fails if complete labels are treated as partial.
    """
    labels = aedfast.read_labels(shared / "data/finch/strong.tsv", shared / "data/finch/audio")
    detector = aedfast.Detector(n_synthetic=8)
    detector.fit(labels.paths[:16], labels.tags[:16], events=labels.events[:16])
    detected = [analysis.events for analysis in detector.scan(labels.paths[16:26])]
    metrics = aedfast.evaluate(detected, labels.events[16:26])["overlaps"]["micro"]
    assert metrics["f"] > 0.96
    assert metrics["edge_error"] < 0.01
