"""Timed labels that annotate only some of the calls."""

import re
import warnings

import numpy as np
import pytest

import aedfast
from tests.sounds import make_scene


def make_chorus(seed):
    """Return a recording with ten chirps and two hums, and the chirps."""
    onsets = 1 + 3.3 * np.arange(12) + np.random.default_rng(seed).uniform(0, 0.7, 12)
    calls = [
        (onset, onset + 0.8, "hum" if i in (4, 9) else "chirp") for i, onset in enumerate(onsets)
    ]
    return make_scene(41, calls, seed), [call for call in calls if call[2] == "chirp"]


def fit_detector(annotation_count, **options):
    recordings, calls = zip(*map(make_chorus, range(3)), strict=True)
    annotations = [recording_calls[:annotation_count] for recording_calls in calls]
    return aedfast.Detector(n_synthetic=8, **options).fit(recordings, [[]] * 3, events=annotations)


def compute_overlap_f1(detector):
    recording, calls = make_chorus(9)
    return aedfast.evaluate([detector.detect(recording)], [calls])["overlaps"]["micro"]["f"]


def test_unannotated_calls_are_excluded_and_counted():
    with pytest.warns(aedfast.AedfastWarning, match="left out") as caught:
        detector = fit_detector(2)
    assert 21 <= int(re.search(r"(\d+) like chirp", str(caught[0].message))[1]) <= 27  # of 24
    assert "like chirp" in detector.describe()["notes"][0]
    assert compute_overlap_f1(detector) == 1


def test_complete_labels_exclude_nothing():
    with warnings.catch_warnings(action="error"):
        automatic, forced = fit_detector(10), fit_detector(10, unmarked="absent")
    assert compute_overlap_f1(automatic) == 1
    assert automatic.detect(make_chorus(9)[0]) == forced.detect(make_chorus(9)[0])


def test_unmarked_option_overrides_detection():
    assert not fit_detector(2, unmarked="absent").describe()["notes"]
    with pytest.warns(aedfast.AedfastWarning, match="like chirp"):
        fit_detector(9, unmarked="unknown")
    with pytest.raises(aedfast.InputError, match="unmarked"):
        fit_detector(2, unmarked="maybe")
