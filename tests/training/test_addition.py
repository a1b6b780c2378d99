"""With ``add=True``, a changed setting is rejected or applies only to the new classes."""

import copy
from functools import cache

import numpy as np
import pytest

import aedfast
from tests.sounds import RATE, make_class_clips, make_scene
from tests.test_stored_models import compute_bands

NEW_CLIPS = make_class_clips(3, seconds=1, classes=("hum", "tick"))
PROBE = make_scene(12, [(1, 2, "chirp"), (3, 4, "chirp"), (6, 8, "hum"), (9, 11, "tick")], 5)


@cache
def fit_base_detector(method):
    options = {"features": compute_bands} if method == "smooth-max" else {"n_words": 8}
    clips, names = make_class_clips(3, seconds=1, classes=("chirp", "tick"))
    return aedfast.Detector(method, n_synthetic=4, **options).fit(clips, names)


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("mifv", {"fmax": 3000}, "fmax=None, so it cannot be 3000"),
        ("mifv", {"fmin": 100}, "fmin=None"),
        ("mifv", {"n_words": 16}, "n_words=8, so it cannot be 16"),
        ("mifv", {"sample_rate": 4000}, "sample_rate=8000"),
        ("mifv", {"gap_seconds": 5}, "gap_seconds=None, so it cannot be 5"),
        ("mifv", {"smoothing_seconds": 3}, "smoothing_seconds=0.5"),
        ("mifv", {"min_event_seconds": 2}, "min_event_seconds=None, so it cannot be 2"),
        ("mifv", {"method": "misup"}, "its method, mifv"),
        ("smooth-max", {"hop_seconds": 0.5}, "hop_seconds=0.25"),
        ("smooth-max", {"features": lambda *arguments: -compute_bands(*arguments)}, "its features"),
        ("smooth-max", {"features": None}, "its features"),
    ],
)
def test_changing_a_shared_setting_raises_input_error(method, change, message):
    detector = copy.deepcopy(fit_base_detector(method)).set_params(**change)
    with pytest.raises(aedfast.InputError, match=message):
        detector.fit(*NEW_CLIPS, add=True)
    assert list(detector.classes_) == ["chirp", "tick"]


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [("mifv", "C", 30), ("smooth-max", "neighbours", 2), ("smooth-max", "neighbours", 25)],
)
def test_classifier_setting_applies_only_to_new_classes(method, name, value, tmp_path):
    base = fit_base_detector(method)
    default = copy.deepcopy(base).fit(*NEW_CLIPS, add=True)
    changed = (
        copy.deepcopy(base).set_params(**{name: value}, sample_rate=RATE).fit(*NEW_CLIPS, add=True)
    )
    changed.save(tmp_path / "m.aed")
    loaded = aedfast.load(tmp_path / "m.aed", features=base.options.get("features"))
    scores = loaded.timeline(PROBE).scores
    assert (scores[:, [0, 2]] == base.timeline(PROBE).scores).all()
    assert loaded.detect(PROBE, classes=["chirp", "tick"]) == base.detect(PROBE)
    assert (scores[:, 1] != default.timeline(PROBE).scores[:, 1]).any()
    assert loaded.describe()["settings"] == base.describe()["settings"]
    assert loaded.describe()["notes"] == [*base.model_.notes, f"added with {name}={value}: hum"]
    assert default.describe()["notes"] == base.describe()["notes"]

    rows = np.random.default_rng(0).random((70, base.model_.features.width), np.float32)
    combined, new_class_only = (
        scorer.score_clip_steps([scorer.project_instances(rows)])
        for scorer in (loaded.model_.scorer, loaded.model_.scorer.parts[1])
    )
    assert (combined[:, [1]] == new_class_only).all()
    stream = loaded.stream(RATE)
    streamed = [event for block in np.array_split(PROBE[0], 37) for event in stream.push(block)]
    assert sorted(streamed + stream.close()) == loaded.detect(PROBE)
