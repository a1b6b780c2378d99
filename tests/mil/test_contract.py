"""The contract of every bag estimator. To cover a new one, add it to a table below."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.exceptions import DataConversionWarning, NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from aedfast import (
    Bags,
    FisherVector,
    FrameSVM,
    InputError,
    InstanceSVM,
    MiFV,
    MiSup,
    PerInstance,
    SmoothMax,
    Supervector,
    WitnessSVM,
)
from tests.mil.datasets import make_toy_bags

CLASSIFIERS = {
    "mifv": MiFV(1, random_state=0),
    "misup": MiSup(1, random_state=0),
    "smooth-max": SmoothMax(n_steps=60, n_threads=1, random_state=0),
    "frame": FrameSVM("rbf", C=1, gamma=0.02, class_weight="balanced"),
    "instance": InstanceSVM(),
    "instance-newton": InstanceSVM(solver="newton"),
    "witness-hinge": WitnessSVM(0.1, loss="hinge"),
    "witness-newton": WitnessSVM(solver="newton"),
    "witness-rbf": WitnessSVM(kernel="rbf", gamma=0.02),
}
TRANSFORMERS = {
    "fisher": FisherVector(1, random_state=0),
    "supervector": Supervector(1, random_state=0),
    "per-instance": PerInstance(StandardScaler()),
}
ESTIMATORS = CLASSIFIERS | TRANSFORMERS

BAGS, LABELS, _ = make_toy_bags()
Y = LABELS[:, 0]
UNSEEN, UNSEEN_LABELS, WITNESS_INDICES = make_toy_bags(seed=1)


@pytest.fixture(params=ESTIMATORS)
def estimator(request):
    return clone(ESTIMATORS[request.param])


@pytest.fixture(params=CLASSIFIERS)
def classifier(request):
    return clone(CLASSIFIERS[request.param])


@pytest.fixture(params=[list, Bags])
def container(request):
    return request.param


def compute_output(model, bags=UNSEEN):
    result = model.decision_function(bags) if is_classifier(model) else model.transform(bags)
    return result.instances if isinstance(result, Bags) else result


def make_suitable_bags(classifier, **options):
    """Return training bags, unseen ones, and the labels of both.

    FrameSVM takes every instance as an example of its bag's label, so it gets clean bags.
    """
    clean = isinstance(classifier, FrameSVM)
    (bags, labels, _), (unseen, _, _) = (
        make_toy_bags(seed=s, clean=clean, **options) for s in (0, 1)
    )
    return bags, unseen, labels


def make_classifying_pipeline(estimator):
    """Return a pipeline that scales the instances, applies the estimator and classifies."""
    last = WitnessSVM(solver="newton") if isinstance(estimator, PerInstance) else None
    rest = [] if is_classifier(estimator) else [last or LogisticRegression(alpha=0.01)]
    return make_pipeline(PerInstance(PCA()), estimator, *rest)


def test_fit_is_repeatable_and_preserves_parameters(estimator):
    before = repr(estimator.get_params())
    assert estimator.fit(BAGS, Y) is estimator
    assert repr(estimator.get_params()) == before
    assert estimator.n_features_in_ == 7
    expected = compute_output(estimator)
    assert_array_equal(compute_output(pickle.loads(pickle.dumps(estimator))), expected)
    assert_array_equal(compute_output(clone(estimator).fit(BAGS, Y)), expected)
    estimator.fit([bag[:, :3] for bag in UNSEEN], Y)
    assert_array_equal(compute_output(estimator.fit(BAGS, Y)), expected)


def test_use_before_fit_raises_not_fitted_error(estimator):
    with pytest.raises(NotFittedError):
        compute_output(estimator)


def test_all_input_formats_give_identical_output(estimator, tmp_path):
    joined = Bags(BAGS)
    np.save(tmp_path / "rows.npy", joined.instances)
    mapped = Bags(np.load(tmp_path / "rows.npy", mmap_mode="r"), joined.offsets)
    expected = compute_output(estimator.fit(BAGS, Y), BAGS)
    doubles = [np.asfortranarray(bag, np.float64) for bag in BAGS]
    swapped = [*BAGS[:-2], BAGS[-2].astype(">f4"), np.repeat(BAGS[-1], 2, 1)[:, ::2]]
    for bags in (
        joined,
        mapped,
        doubles,
        swapped,
        np.asarray(joined),
        [bag.tolist() for bag in BAGS],
    ):
        assert_array_equal(compute_output(estimator.fit(bags, Y), bags), expected)
    assert_array_equal(np.concatenate(BAGS), Bags(make_toy_bags()[0]).instances)
    assert_array_equal(joined.instances, mapped.instances)


def test_output_is_independent_of_batching(estimator):
    together = compute_output(estimator.fit(BAGS, Y))
    assert_array_equal(
        np.concatenate([compute_output(estimator, [bag]) for bag in UNSEEN]), together
    )


def test_pipeline_and_grid_search(estimator, container):
    pipeline, bags = make_classifying_pipeline(estimator), container(BAGS)
    assert cross_val_score(pipeline, bags, Y, cv=2, scoring="roc_auc").min() > 0.8
    name, last = pipeline.steps[-1]
    grid = {f"{name}__alpha": [10, 1]} if hasattr(last, "alpha") else {f"{name}__C": [0.1, 1]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(bags, Y)
    assert roc_auc_score(Y, search.decision_function(container(UNSEEN))) > 0.9


@pytest.mark.parametrize("ensemble", [True, False])
def test_calibration(classifier, container, ensemble):
    bags, unseen, _ = make_suitable_bags(classifier)
    calibrated = CalibratedClassifierCV(classifier, cv=2, ensemble=ensemble).fit(container(bags), Y)
    assert roc_auc_score(Y, calibrated.predict_proba(container(unseen))[:, 1]) > 0.9


def test_equal_size_and_single_instance_bags(classifier):
    cube = np.array(make_toy_bags(sizes=(4, 5))[0])
    scores = [
        cross_val_predict(classifier, bags, Y, cv=2, method="decision_function")
        for bags in (cube, Bags(cube))
    ]
    assert_array_equal(*scores)
    singles = make_toy_bags(sizes=(1, 2))[0]
    assert classifier.fit(singles, Y).score(singles, Y) > 0.9


def test_binary_label_encodings_give_identical_scores(classifier):
    bags, unseen, _ = make_suitable_bags(classifier)
    expected = compute_output(classifier.fit(bags, Y), unseen)
    assert roc_auc_score(Y, expected) > 0.9
    for names in ([-1, 1], [False, True], ["cat", "dog"], [2.0, 5.0]):
        classifier.fit(bags, np.take(names, Y).tolist())
        assert classifier.classes_.tolist() == names
        assert_array_equal(compute_output(classifier, unseen), expected)
        assert_array_equal(classifier.predict(unseen), np.take(names, expected > 0))
    with pytest.warns(DataConversionWarning):
        classifier.fit(bags, np.take(["a", "b"], LABELS))
    assert_array_equal(compute_output(classifier, unseen), expected)
    assert roc_auc_score(Y, compute_output(classifier.fit(bags[::-1], Y[::-1]), unseen)) > 0.9


def test_multiclass_labels(classifier):
    bags, unseen, labels = make_suitable_bags(classifier, n_bags=80, n_classes=3)
    bags, unseen = (Bags(split)[labels.any(1)] for split in (bags, unseen))
    names = np.take(["owl", "cat", "dog"], labels[labels.any(1)].argmax(1))
    assert compute_output(classifier.fit(bags, names), unseen).shape == (60, 3)
    assert classifier.score(unseen, names) > 0.85


def test_multilabel_targets(classifier):
    (bags, labels, _), (unseen, _, _) = (make_toy_bags(90, n_classes=2, seed=s) for s in (0, 1))
    bags, labels = [*bags, np.vstack(bags[:2])], np.vstack([labels, [1, 1]])
    expected = compute_output(classifier.fit(bags, labels), unseen)
    assert roc_auc_score(labels[:-1], expected) > 0.9
    assert_array_equal(classifier.predict(unseen), expected > 0)
    for equivalent in (csr_array(labels), labels > 0, 2 * labels - 1):
        assert_array_equal(compute_output(classifier.fit(bags, equivalent), unseen), expected)


def test_nan_label_is_not_treated_as_negative(classifier):
    labels = np.column_stack([Y, Y]).astype(float)
    unchecked = np.flatnonzero(Y)[5:]
    labels[unchecked, 0], labels[unchecked, 1] = np.nan, 0
    scores = compute_output(classifier.set_params(class_weight=None).fit(BAGS, labels), BAGS)[
        unchecked
    ]
    assert scores[:, 0].mean() > scores[:, 1].mean() + 0.2


def test_sample_and_class_weights(classifier):
    classifier.set_params(class_weight=None)
    unweighted = compute_output(classifier.fit(BAGS, Y))
    assert_array_equal(compute_output(classifier.fit(BAGS, Y, np.ones(60))), unweighted)
    ignored = compute_output(
        classifier.fit(BAGS + UNSEEN[:9], [*Y, *(1 - Y[:9])], np.arange(69) < 60)
    )
    assert_array_equal(ignored, unweighted)
    downweighted = compute_output(classifier.fit(BAGS, Y, np.where(Y, 0.001, 1)))
    assert downweighted.mean() < unweighted.mean() - 0.05
    assert_array_equal(
        compute_output(classifier.set_params(class_weight={1: 0.001}).fit(BAGS, Y)), downweighted
    )


def test_rare_class_is_detected(classifier):
    bags, labels, _ = make_toy_bags(300, sizes=(2, 4), shift=8)
    selected = np.flatnonzero((labels[:, 0] == 0) | (np.arange(300) < 6))
    classifier.fit([bags[i] for i in selected], labels[selected, 0])
    assert labels[selected].sum() == 3
    assert classifier.predict([bags[i] for i in (0, 2, 4)]).all()
    assert roc_auc_score(labels, compute_output(classifier, bags)) > 0.8


def test_instance_scores_and_witnesses(classifier):
    scores = classifier.fit(BAGS, Y).instance_scores(UNSEEN)
    assert [bag_scores.shape for bag_scores in scores] == [(len(bag),) for bag in UNSEEN]
    assert_allclose(scores[0], compute_output(classifier, UNSEEN[0][:, np.newaxis]), atol=1e-5)
    assert np.mean((classifier.witnesses(UNSEEN) == WITNESS_INDICES[:, 0])[Y > 0]) > 0.8


def test_output_is_independent_of_thread_count(classifier):
    bags, labels, _ = make_toy_bags(n_classes=3)
    one, three = (
        compute_output(classifier.set_params(n_threads=n).fit(bags, labels)) for n in (1, 3)
    )
    assert_array_equal(one, three)


def test_constant_columns_and_repeated_rows(classifier):
    bags = [np.tile(np.column_stack([bag, np.ones(len(bag))]), (2, 1)) for bag in BAGS]
    assert roc_auc_score(Y, compute_output(classifier.fit(bags, Y), bags)) > 0.9


@pytest.mark.parametrize(
    ("bag", "message"),
    [
        (np.empty((0, 7)), "bag 5 is empty"),
        (np.ones((2, 6)), "bag 5 has 6 features"),
        (np.ones(7), r"bag 5 must be shaped"),
        (csr_array(np.ones((2, 7))), r"bag 5 is a sparse csr_array; .*toarray"),
        ([["a"] * 7], "bag 5 is not an array of real numbers"),
    ],
)
def test_invalid_bag_error_includes_its_index(estimator, bag, message):
    with pytest.raises(InputError, match=message):
        estimator.fit([*BAGS[:5], bag, *BAGS[6:]], Y)


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_non_finite_values_raise_input_error(classifier, value, word):
    bags = [bag.copy() for bag in BAGS]
    bags[4][1, 2] = value
    with pytest.raises(InputError, match=rf"bag 4 holds {word} at index \[1, 2\]"):
        classifier.fit(bags, Y)
    with pytest.raises(InputError, match=f"bag 4 holds {word}"):
        compute_output(classifier.fit(BAGS, Y), bags)


def test_integer_bags_are_converted_by_value(classifier):
    integers = [bag.astype(np.int32) for bag in UNSEEN]
    floats = [bag.astype(np.float32) for bag in integers]
    assert_array_equal(
        compute_output(classifier.fit(BAGS, Y), integers), compute_output(classifier, floats)
    )


def test_feature_count_mismatch_raises_input_error(estimator, container):
    with pytest.raises(InputError, match="3 features, but 7"):
        compute_output(estimator.fit(BAGS, Y), container([bag[:, :3] for bag in BAGS]))


def test_feature_names_are_checked(estimator, container):
    names = list("abcdefg")
    frames = [pd.DataFrame(bag, columns=names) for bag in BAGS]
    expected = compute_output(estimator.fit(BAGS, Y), BAGS)
    with pytest.warns(UserWarning, match="fitted without feature names"):
        compute_output(estimator, container(frames))

    assert estimator.fit(container(frames), Y).feature_names_in_.tolist() == names
    assert_array_equal(compute_output(estimator, container(frames)), expected)
    reordered = [frame[names[::-1]] for frame in frames]
    renamed = [frame.rename(columns={"c": "z"}) for frame in frames]
    for mismatched in (reordered, renamed):
        with pytest.raises(InputError, match="feature names should match"):
            compute_output(estimator, container(mismatched)[::2])
    with pytest.raises(InputError, match="bag 9 has the feature names"):
        estimator.fit(frames[:9] + reordered[9:], Y)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        compute_output(estimator, container(BAGS))
    assert not hasattr(estimator.fit(BAGS, Y), "feature_names_in_")


def test_invalid_labels_and_weights_raise_input_error(classifier):
    for y, weights, message in [
        (Y[1:], None, "each of 60 bags"),
        (None, None, "each of 60 bags"),
        (np.ones(60), None, "two classes"),
        (np.column_stack([Y, 0 * Y]), None, "class 1 has no positive"),
        (np.column_stack([Y, 2 * Y]), None, "a matrix y"),
        (Y, Y, "no negative"),
        (Y, -Y, "sample_weight"),
        (Y, Y[1:], "sample_weight"),
    ]:
        with pytest.raises(InputError, match=message):
            classifier.fit(BAGS, y, weights)
    for invalid in ({"C": 0}, {"class_weight": "equal"}, {"class_weight": {1: -1}}):
        with pytest.raises(InputError, match=next(iter(invalid))):
            clone(classifier).set_params(**invalid).fit(BAGS, Y)


def test_no_audio_library_is_imported():
    script = (
        "import pickle, sys; estimators, bags, y = pickle.load(sys.stdin.buffer)\n"
        "for estimator in estimators: estimator.fit(bags, y)\n"
        "assert not {'av', 'soundfile', 'soxr', 'librosa'} & set(sys.modules)"
    )
    job = pickle.dumps((list(ESTIMATORS.values()), BAGS, Y))
    subprocess.run([sys.executable, "-c", script], input=job, check=True)
