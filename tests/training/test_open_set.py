import numpy as np
import pytest

import aedfast
from aedfast.training.folds import compute_open_set_weight, leave_out_classes
from aedfast.training.thresholds import select_open_set_floor
from tests.sounds import RATE, make_class_clips, make_scene


def make_open_set_masks(tagged, n_untagged=1):
    tagged = np.pad(tagged, ((0, n_untagged), (0, 0)))
    labels = np.where(tagged, 1, -1)
    return leave_out_classes(tagged, np.arange(len(tagged)), labels, np.random.default_rng(0))


@pytest.mark.parametrize(("n_classes", "n_fits"), [(3, 3), (10, 4), (25, 3), (200, 1)])
def test_whole_classes_are_left_out_at_most_once(n_classes, n_fits):
    fits = make_open_set_masks(np.eye(n_classes, dtype=bool).repeat(3, 0))
    assert len(fits) == n_fits
    assert not fits[:, -2:].any()
    by_class = fits[:, :-2].reshape(n_fits, n_classes, 3)
    assert (by_class.all(2) == by_class.any(2)).all()
    assert fits.sum(0).max() == 1
    assert by_class.any((0, 2)).sum() >= min(n_classes, 16)


def test_no_class_is_left_out_of_scenes_or_where_no_negative_would_remain():
    assert compute_open_set_weight(np.tri(6, dtype=bool)) == 0
    assert not len(make_open_set_masks(np.eye(2, dtype=bool), n_untagged=0))


@pytest.mark.parametrize(
    ("unknown_logits", "expected"),
    [
        ([-80, -60], -50),
        ([-3, -1], -0.5),
        ([4.5, 10], 10.5),
        ([4.5, 60], 19),
        (np.arange(99) + 0.5, 0),
        ([150], 0),
    ],
)
def test_thresholds_reject_unknown_classes_and_keep_most_positives(unknown_logits, expected):
    logits, positive = np.arange(100.0)[:, None], np.ones((100, 1), bool)
    floor = select_open_set_floor(np.array([-50.0]), logits, positive, np.c_[unknown_logits])
    assert max(floor, -50) == expected


def test_single_label_training_rejects_an_unknown_sound():
    detector = aedfast.Detector().fit(*make_class_clips(10))
    description = detector.describe()
    assert "no real negatives" in description["notes"][0]
    assert description["mean_average_precision"] == pytest.approx(1)
    assert description["weak_classes"] == []

    time, (piano, _) = np.arange(RATE // 2) / RATE, make_scene(20, [])
    for i, pitch in enumerate(262 * 2 ** (np.random.default_rng(0).integers(0, 24, 40) / 12)):
        note = sum(np.sin(2 * np.pi * k * pitch * time) / k for k in (1, 2, 3))
        piano[i * len(time) :][: len(time)] += 0.1 * note * np.exp(-5 * time)
    assert detector.predict_proba([(piano, RATE)]).max() < 0.5
    assert not detector.detect((piano, RATE))
    clips, names = make_class_clips(4, seed=1)
    assert (detector.predict(clips) == (detector.classes_ == np.c_[names])).mean() > 0.95


def test_description_lists_unlearnable_class(capsys):
    from aedfast.cli.info import print_description

    clips, names = make_class_clips(12, seconds=1, classes=("chirp", "hum"))
    tags = [[name, "luck"] if i % 4 == 0 else [name] for i, name in enumerate(names)]
    description = aedfast.Detector(n_synthetic=4).fit(clips, tags).describe()
    scores = [row["average_precision"] for row in description["classes"]]
    print_description(description)
    output = capsys.readouterr().out
    assert f"Mean held-out AP: {np.mean(scores):.3f}" in output
    assert "Too weak to use, without more or better examples: luck\n" in output
