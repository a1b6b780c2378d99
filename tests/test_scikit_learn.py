"""``Detector`` and ``Encoder`` inside scikit-learn's tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, average_precision_score, f1_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted

import aedfast
from tests.sounds import CLASSES, make_class_clips, make_tagged_set

CLIPS, NAMES = make_class_clips(6, seconds=1)
CLASS_INDICES = np.unique(NAMES, return_inverse=True)[1]
RECORDINGS, TAGS, _ = make_tagged_set(24, seconds=3)
MATRIX = np.array([[name in tags for name in CLASSES] for tags in TAGS], int)
SPLITS = [(np.arange(0, 18, 2), np.arange(1, 18, 2)), (np.arange(1, 18, 2), np.arange(0, 18, 2))]


def make_detector():
    return aedfast.Detector("mifv", n_words=4, n_components=1, n_synthetic=2)


def iter_reference_outputs(recordings, tags, splits, method):
    """Yield each split's test rows, and the output of a detector that is fitted to class names."""
    for train, test in splits:
        detector = make_detector().fit([recordings[i] for i in train], [tags[i] for i in train])
        yield test, getattr(detector, method)([recordings[i] for i in test])


@pytest.fixture(scope="module")
def reference_detector():
    return make_detector().fit(RECORDINGS, TAGS)


@pytest.mark.parametrize("y", [CLASS_INDICES, pd.Series(CLASS_INDICES)])
def test_scorers_accept_multiclass_targets(y):
    scoring = ["accuracy", "f1_macro", "average_precision"]
    actual = cross_validate(
        make_detector(), CLIPS, y, cv=SPLITS, scoring=scoring, error_score="raise"
    )
    for i, (test, margins) in enumerate(
        iter_reference_outputs(CLIPS, NAMES, SPLITS, "decision_function")
    ):
        truth, best = CLASS_INDICES[test], margins.argmax(1)
        assert actual["test_accuracy"][i] == accuracy_score(truth, best) > 0.6
        assert actual["test_f1_macro"][i] == f1_score(truth, best, average="macro")
        assert actual["test_average_precision"][i] == average_precision_score(truth, margins)


@pytest.mark.parametrize("n_columns", [2, 3])
def test_scorers_accept_indicator_matrix(n_columns):
    y, splits = MATRIX[:, :n_columns], list(KFold(2).split(MATRIX))
    tags = [[name for name in row if name in CLASSES[:n_columns]] for row in TAGS]
    scoring = ["accuracy", "f1_macro", "average_precision"]
    actual = cross_validate(
        make_detector(), RECORDINGS, y, cv=2, scoring=scoring, error_score="raise"
    )
    for i, (test, tagged) in enumerate(iter_reference_outputs(RECORDINGS, tags, splits, "predict")):
        assert actual["test_accuracy"][i] == accuracy_score(y[test], tagged)
        assert actual["test_f1_macro"][i] == f1_score(y[test], tagged, average="macro")
    for i, (test, margins) in enumerate(
        iter_reference_outputs(RECORDINGS, tags, splits, "decision_function")
    ):
        assert actual["test_average_precision"][i] == average_precision_score(y[test], margins)


def test_binary_target_trains_one_class():
    y, tags = MATRIX[:, 0], [["chirp"] * int(flag) for flag in MATRIX[:, 0]]
    reference, detector = (
        make_detector().fit(RECORDINGS, tags),
        make_detector().fit(RECORDINGS, y.astype(bool)),
    )
    assert detector.classes_.tolist() == [False, True]
    (column,) = reference.predict_proba(RECORDINGS).T
    assert_array_equal(detector.predict_proba(RECORDINGS), np.c_[1 - column, column])
    assert_array_equal(detector.predict(RECORDINGS), reference.predict(RECORDINGS)[:, 0])
    assert detector.score(RECORDINGS, y) == reference.score(RECORDINGS, tags)
    scoring = ["roc_auc", "average_precision", "f1"]
    actual = cross_validate(
        make_detector(), RECORDINGS, y, cv=2, scoring=scoring, error_score="raise"
    )
    assert actual["test_roc_auc"].min() > 0.9


def test_two_classes_give_one_score_for_the_second():
    detector = make_detector().fit(CLIPS[:12], CLASS_INDICES[:12])
    assert roc_auc_score(CLASS_INDICES[:12], detector.decision_function(CLIPS[:12])) == 1


def test_cross_val_predict_matches_reference():
    probabilities = cross_val_predict(
        make_detector(), CLIPS, NAMES, cv=SPLITS, method="predict_proba"
    )
    for test, expected in iter_reference_outputs(CLIPS, NAMES, SPLITS, "predict_proba"):
        assert_array_equal(probabilities[test], expected)
    class_indices = cross_val_predict(make_detector(), CLIPS, CLASS_INDICES, cv=SPLITS)
    assert_array_equal(class_indices, probabilities.argmax(1))
    tagged = cross_val_predict(make_detector(), RECORDINGS, MATRIX, cv=2)
    for test, expected in iter_reference_outputs(RECORDINGS, TAGS, KFold(2).split(TAGS), "predict"):
        assert_array_equal(tagged[test], expected)


@pytest.mark.parametrize(("y", "cv"), [(MATRIX, 2), (TAGS, KFold(2))])
def test_grid_search_selects_informative_band(y, cv):
    search = GridSearchCV(make_detector(), {"fmax": [150, None]}, cv=cv, error_score="raise")
    assert search.fit(RECORDINGS, y).best_params_ == {"fmax": None}
    assert search.predict(RECORDINGS).shape == MATRIX.shape


def test_clone_predicts_like_original():
    names = [row[0] if row else "" for row in TAGS]
    detector = aedfast.Detector(n_synthetic=2)
    tagged = detector.fit(RECORDINGS, names).predict(RECORDINGS)
    assert tagged.shape == MATRIX.shape
    assert_array_equal(clone(detector).fit(RECORDINGS, names).predict(RECORDINGS), tagged)


def test_indicator_matrices_match_class_name_targets(reference_detector):
    expected = reference_detector.predict_proba(RECORDINGS)
    for y in (MATRIX.tolist(), MATRIX > 0, 2.0 * MATRIX - 1, csr_array(MATRIX)):
        detector = make_detector().fit(RECORDINGS, y)
        assert detector.classes_.tolist() == [0, 1, 2]
        assert_array_equal(detector.predict_proba(RECORDINGS), expected)
    partial = np.where(np.arange(24)[:, None] < [5, 0, 0], np.nan, MATRIX)
    tags = [[n for n in row if n != "chirp" or i >= 5] for i, row in enumerate(TAGS)]
    with_unchecked = make_detector().fit(RECORDINGS, tags, unchecked=["chirp"] * 5 + [[]] * 19)
    detector = make_detector().fit(RECORDINGS, partial)
    assert_array_equal(detector.predict_proba(RECORDINGS), with_unchecked.predict_proba(RECORDINGS))


def test_data_frame_sets_class_names_and_order(reference_detector):
    frame = pd.DataFrame(MATRIX, columns=CLASSES)[["tick", "chirp", "hum"]].astype({"hum": bool})
    detector = make_detector().fit(RECORDINGS, frame)
    assert detector.classes_.tolist() == ["tick", "chirp", "hum"]
    expected = reference_detector.predict_proba(RECORDINGS)[:, [2, 0, 1]]
    assert_array_equal(detector.predict_proba(RECORDINGS), expected)
    assert_array_equal([result.probabilities for result in detector.scan(RECORDINGS)], expected)
    assert detector.detect(RECORDINGS[0]) == reference_detector.detect(RECORDINGS[0])
    assert detector.score(RECORDINGS, frame) == pytest.approx(
        reference_detector.score(RECORDINGS, frame)
    )


def test_integer_class_order_survives_saving(tmp_path):
    detector = make_detector().fit(RECORDINGS, np.tile(MATRIX, 4))
    detector.save(tmp_path / "m.aed")
    loaded = aedfast.load(tmp_path / "m.aed")
    assert_array_equal(loaded.predict_proba(CLIPS), detector.predict_proba(CLIPS))


def test_score_is_mean_average_precision(reference_detector):
    unseen, tags, _ = make_tagged_set(12, seed=1, seconds=3)
    tags = [*tags[1:3], *tags[2:-1], ["HUM", "tick"]]  # with label errors, so that AP is below 1
    truth = np.array([[name in map(str.lower, row) for name in CLASSES] for row in tags])
    expected = average_precision_score(truth, reference_detector.decision_function(unseen))
    assert (
        reference_detector.score(unseen, tags)
        == reference_detector.score(unseen, truth)
        == pytest.approx(expected)
    )
    assert expected < 0.9
    with_owl = [[*row, "owl"] if i < 3 else row for i, row in enumerate(tags)]
    assert reference_detector.score(unseen, with_owl) == pytest.approx((3 * expected + 3 / 12) / 4)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (MATRIX * 2, "must contain 1"),
        (MATRIX * [1, 0, 1], "has the class 1"),
        (MATRIX[1:], "23 entries for 24"),
        (np.linspace(0, 1, 24), "must be integers"),
        (pd.DataFrame(MATRIX, columns=["a", "b", "A"]), "same name"),
    ],
)
def test_invalid_target_raises_input_error(y, message):
    with pytest.raises(aedfast.InputError, match=message):
        make_detector().fit(RECORDINGS, y)


def test_data_frame_of_recordings_raises_input_error(reference_detector):
    frame = pd.DataFrame({"filename": ["a.wav", "b.wav"]})
    encoder = aedfast.Encoder(n_words=4, n_components=1).fit(CLIPS)
    for call in (
        lambda frame: make_detector().fit(frame, ["chirp", "hum"]),
        reference_detector.predict_proba,
        aedfast.Encoder().fit,
        encoder.transform,
    ):
        with pytest.raises(aedfast.InputError, match=r'got a data frame.*frame\["filename"\]'):
            call(frame)


def test_use_before_fit_raises_not_fitted_error(reference_detector):
    for call in (make_detector().predict, aedfast.Encoder().transform):
        with pytest.raises(NotFittedError, match="not fitted") as caught:
            call(CLIPS)
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), aedfast.InputError)
    check_is_fitted(reference_detector)
    with pytest.raises(NotFittedError):
        check_is_fitted(clone(reference_detector))


def test_encoder_outputs_data_frames(tmp_path):
    paths = pd.Series([tmp_path / f"{i}.wav" for i in range(18)], range(100, 118))
    for path, clip in zip(paths, CLIPS, strict=True):
        soundfile.write(path, *clip)
    encoder = aedfast.Encoder(n_words=4, n_components=1)
    rows = encoder.fit_transform(paths)
    expected = pd.DataFrame(rows, paths.index, [f"fisher{i}" for i in range(8)])
    with config_context(transform_output="pandas"):
        pd.testing.assert_frame_equal(encoder.transform(paths), expected)
    pandas_encoder = clone(clone(encoder).set_output(transform="pandas"))
    pd.testing.assert_frame_equal(pandas_encoder.fit_transform(paths), expected)
    assert_array_equal(pandas_encoder.set_output(transform="default").transform(paths), rows)
    assert type(pandas_encoder.transform(paths)) is np.ndarray
    columns = ColumnTransformer([("audio", encoder, "path")], remainder="passthrough")
    pipeline = make_pipeline(columns, StandardScaler()).set_output(transform="pandas")
    table = pipeline.fit_transform(pd.DataFrame({"path": paths, "hour": np.arange(18.0) + 1}))
    assert table.index.equals(paths.index)
    assert_allclose(table["audio__fisher3"], StandardScaler().fit_transform(rows)[:, 3], atol=1e-5)
    with pytest.raises(aedfast.InputError, match="transform must be one of"):
        encoder.set_output(transform="arrow")
