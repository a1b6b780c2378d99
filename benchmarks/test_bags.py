"""The bag estimators on an eighth of the paper's data. speed/bags.py uses all of it."""

import numpy as np
import pytest
from sklearn.svm import SVC, LinearSVC

from aedfast import FisherVector, InstanceSVM, MiFV, WitnessSVM
from tests.mil import reference
from tests.mil.datasets import make_toy_bags

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
parametrize_svms = pytest.mark.parametrize(
    ("estimator", "reference_fit"),
    [(InstanceSVM, reference.fit_instance_svm), (WitnessSVM, reference.fit_witness_svm)],
    ids=["instance", "witness"],
)


@parametrize_svms
@pytest.mark.parametrize("solver", ["liblinear", "newton"])
def test_linear_svm(compare_speed, select_size, estimator, reference_fit, solver):
    bags, labels, _ = make_toy_bags(
        select_size(160, 20), select_size(128, 8), sizes=select_size((50, 150), (3, 9))
    )
    y, svm = labels[:, 0], LinearSVC(dual=False, class_weight="balanced")
    model = estimator(solver=solver, max_iter=8)
    compare_speed(
        lambda: model.fit(bags, y),
        {"LinearSVC loop": lambda: reference_fit(svm, bags, y, 8)},
        rounds=2,
    )


@parametrize_svms
def test_rbf_svm(compare_speed, select_size, estimator, reference_fit):
    bags, labels, _ = make_toy_bags(select_size(200, 20), 128)
    y, svm = labels[:, 0], SVC(gamma=0.01, class_weight="balanced")
    model = estimator(kernel="rbf", gamma=0.01, max_iter=8)
    compare_speed(
        lambda: model.fit(bags, y), {"SVC loop": lambda: reference_fit(svm, bags, y, 8)}, rounds=2
    )


def test_scoring_many_small_bags(compare_speed, select_size):
    bags, labels, _ = make_toy_bags(select_size(10_000, 200), 128)
    model = WitnessSVM(solver="newton").fit(bags[:200], labels[:200, 0])
    weights, bias = model.coef_[0].astype(np.float32), model.intercept_[0]
    peers = {"NumPy": lambda: [(bag @ weights).max() + bias for bag in bags]}
    compare_speed(lambda: model.decision_function(bags), peers)


def test_wide_vectors_for_several_classes_and_costs(compare_speed, select_size):
    bags, labels, _ = make_toy_bags(select_size(200, 20), 128, 4, sizes=(20, 40))
    n_components, c_values = select_size(32, 1), [0.1, 1, 10]

    def fit_separately():
        vectors = FisherVector(n_components, random_state=0).fit_transform(bags)
        svms = [LinearSVC(C=c_value, dual=False, class_weight="balanced") for c_value in c_values]
        return [svm.fit(vectors, y).coef_ for svm in svms for y in labels.T]

    model = MiFV(n_components, random_state=0)
    compare_speed(
        lambda: model.fit_path(bags, labels, c_values), {"LinearSVC": fit_separately}, rounds=2
    )
