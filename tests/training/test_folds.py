"""The recordings that calibration holds out, and its warnings when there are too few."""

import warnings

import pytest

import aedfast
from tests.sounds import make_class_clips
from tests.test_stored_models import compute_bands

CLIPS, NAMES = make_class_clips(6, seconds=1)


def fit_and_describe(clips=CLIPS, names=NAMES, groups=None, **options):
    detector = aedfast.Detector(features=compute_bands, n_synthetic=4, **options)
    return detector.fit(clips, names, groups=groups).describe()


@pytest.mark.parametrize("groups", [NAMES, ["one site"] * len(NAMES)])
@pytest.mark.parametrize("precision", [None, 0.5])
def test_class_in_one_group_is_split_by_recording(groups, precision):
    with pytest.warns(aedfast.AedfastWarning, match="those sites only: chirp, hum, tick"):
        grouped = fit_and_describe(groups=groups, precision=precision)
    assert grouped["classes"] == fit_and_describe(precision=precision)["classes"]
    assert all(row["average_precision"] for row in grouped["classes"])
    assert "those sites only" in grouped["notes"][0]


def test_warning_lists_only_single_group_classes():
    groups = ["marsh" if name == "hum" else i % 3 for i, name in enumerate(NAMES)]
    with pytest.warns(aedfast.AedfastWarning, match="sites only: hum$"):
        assert all(
            row["average_precision"] > 0.9 for row in fit_and_describe(groups=groups)["classes"]
        )
    with warnings.catch_warnings(action="error"):
        (message,) = fit_and_describe(groups=[i % 3 for i in range(len(NAMES))])["notes"]
    assert "no real negatives" in message


def test_negatives_of_one_group_are_held_out_too():
    names = [name if name == "hum" else [] for name in NAMES]
    groups = [i % 3 if name == "hum" else "quiet site" for i, name in enumerate(NAMES)]
    with pytest.warns(aedfast.AedfastWarning, match="sites only: hum$"):
        (row,) = fit_and_describe(names=names, groups=groups)["classes"]
    assert row["average_precision"] > 0.9


def test_missing_holdout_warns():
    with pytest.warns(aedfast.AedfastWarning, match="could be held out.*chirp, hum, tick"):
        message, _ = fit_and_describe(CLIPS[::6], NAMES[::6], precision=0.9)["notes"]
    assert "thresholds are not tested" in message


def test_class_without_labelled_negatives_warns_and_has_no_ap():
    with pytest.warns(aedfast.AedfastWarning, match="no labelled recording without.*: chirp$"):
        (row,) = fit_and_describe(CLIPS[:6], NAMES[:6])["classes"]
    assert row["average_precision"] is None
