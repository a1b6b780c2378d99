import numpy as np
import pytest
from sklearn.svm import SVC

from aedfast import AedfastWarning, Detector, FrameSVM, InputError, load
from aedfast.mil.frame_svm import make_validation_mask
from aedfast.mil.problem import MILProblem, sample_frames
from tests.sounds import RATE, make_class_clips, make_scene


def make_clusters(n=24, size=7):
    rng = np.random.default_rng(0)
    labels = np.arange(n) % 3
    return [rng.normal(np.eye(5)[label] * 2, 1, (size, 5)).astype("f4") for label in labels], labels


def make_problem(sizes, labels, groups=None):
    bags = [np.arange(size, dtype="f4")[:, None] for size in sizes]
    positive = np.array(labels)[:, None] == np.arange(max(labels) + 1)
    groups = np.arange(len(bags)) if groups is None else groups
    return MILProblem(
        bags, positive, np.ones(positive.shape), np.ones((1, len(bags)), bool), groups
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": "linear"},
        {"kernel": "poly", "gamma": 0.1, "degree": 2},
        {"kernel": "rbf", "gamma": 0.2},
    ],
    ids=lambda settings: settings["kernel"],
)
def test_each_class_matches_libsvm_on_its_labelled_frames(settings, monkeypatch):
    bags, labels = make_clusters()
    y = (labels[:, None] == np.arange(3)).astype(float)
    y[:6, 1] = np.nan
    rows, frame_y = np.concatenate(bags), np.repeat(y, 7, 0)
    actual = np.concatenate(FrameSVM(C=2, **settings).fit(bags, y).instance_scores(bags))
    monkeypatch.setattr("aedfast.mil.frame_svm.TOLERANCE", 1e-5)
    exact = np.concatenate(FrameSVM(C=2, **settings).fit(bags, y).instance_scores(bags))
    for loose, tight, column in zip(actual.T, exact.T, frame_y.T, strict=True):
        known = ~np.isnan(column)
        weights = "balanced" if settings["kernel"] == "linear" else None
        svc = SVC(C=2, coef0=1, class_weight=weights, tol=1e-5, **settings)
        optimum = svc.fit(rows[known], column[known]).decision_function(rows)
        np.testing.assert_allclose(tight, optimum, atol=2e-3)
        # The usual fit stops within 0.01 at the margin, and the error grows with distance from it.
        np.testing.assert_allclose(loose, optimum, atol=0.03, rtol=0.01)


def test_search_selects_the_best_kernel():
    """No line, parabola or wide RBF can follow these stripes."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (400, 1, 1))
    y = np.sin(3.5 * np.pi * points[:, 0, 0]) > 0
    model = FrameSVM(gamma=30.0, degree=2, C=1.0).fit(list(points), y)
    assert model.scorer_.machine.kernel.name == "rbf"
    assert model.score(list(points), y) > 0.9
    wide = rng.normal(0, 1, (200, 1, 60))  # and here this gamma makes an RBF overfit
    assert (
        FrameSVM(gamma=30.0).fit(list(wide), wide[:, 0, 0] > 0).scorer_.machine.kernel.name != "rbf"
    )


def test_validation_split_separates_groups():
    groups = np.arange(60) // 3
    task, rng = make_problem([9] * 60, groups % 2, groups), np.random.default_rng(0)
    frames = sample_frames(task, 300, rng)
    held_out, frame_groups = make_validation_mask(frames, task, rng), groups[frames.bag_indices]
    assert not set(frame_groups[held_out]) & set(frame_groups[~held_out])
    assert 0.15 < held_out.mean() < 0.35
    assert frames.select_rows(held_out).has_both_labels.all()


def test_sample_is_bounded_and_class_balanced():
    task = make_problem([100_000, 3000, 3000, 20], [0, 1, 1, 2])
    frames = sample_frames(task, 1000, np.random.default_rng(0))
    np.testing.assert_allclose(frames.positive.sum(0), [490, 490, 20], atol=1)
    assert len(np.unique(np.column_stack([frames.bag_indices, frames.rows]), axis=0)) == len(
        frames.rows
    )
    assert sample_frames(task, 2, np.random.default_rng(0)).has_both_labels.all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernel": "sigmoid"}, "kernel"),
        ({"kernel": "rbf", "degree": 2}, "degree"),
        ({"kernel": "linear", "gamma": 2}, "gamma"),
        ({"gamma": "scale"}, "gamma"),
        ({"C": 0}, "C must"),
        ({"max_frames": 10**6}, "max_frames"),
    ],
)
def test_invalid_settings_raise_input_error(settings, message):
    with pytest.raises(InputError, match=message):
        FrameSVM(**settings).fit(*make_clusters())


def make_small_detector(**options):
    return Detector(
        "frame-svm", **{"kernel": "rbf", "max_frames": 400, "n_synthetic": 8, **options}
    )


def test_digital_silence_is_not_learned_as_a_class():
    clips, names = make_class_clips(8)  # five hums leave out some pitches
    padded = [
        (np.pad(s, (0, 3 * RATE * (n == "tick"))), RATE)
        for (s, _), n in zip(clips, names, strict=True)
    ]
    hum = np.pad(make_scene(2, [(0, 2, "hum")], 99)[0], 2 * RATE)
    (event,) = make_small_detector().fit(padded, names).detect((hum, RATE))
    assert event[:3] == (pytest.approx(2, abs=0.11), pytest.approx(4, abs=0.11), "hum")


@pytest.mark.parametrize(
    "options", [{"front_end": "baseline", "cepstrum": "plp"}, {"kernel": "linear", "n_pca": 0.9}]
)
def test_class_can_be_added_to_a_saved_model(options, tmp_path):
    make_small_detector(**options).fit(*make_class_clips(5, classes=("chirp", "tick"))).save(
        tmp_path / "model.aed"
    )
    clips, names = make_class_clips(2, seed=1)
    detector = load(tmp_path / "model.aed")
    before = detector.decision_function(clips)
    after = detector.fit(*make_class_clips(5, classes=("hum",)), add=True).decision_function(clips)
    np.testing.assert_array_equal(after[:, [0, 2]], before)
    assert detector.predict(clips)[:, 1].tolist() == [name == "hum" for name in names]


def test_long_tagged_recordings_warn():
    with pytest.warns(AedfastWarning, match="clean clips or timed labels.*mifv"):
        make_small_detector().fit(*make_class_clips(1, seconds=25))
