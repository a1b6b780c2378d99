import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC, LinearSVC

from aedfast import Bags, InputError, InstanceSVM, WitnessSVM
from aedfast.mil import svm as svm_module
from aedfast.mil.problem import MILProblem
from aedfast.mil.solvers import newton
from aedfast.mil.svm import BinaryProblem, RelabelingLoop
from tests.mil import reference as reference_module
from tests.mil.datasets import make_toy_bags

BAGS, LABELS, _ = make_toy_bags(shift=3)
Y = LABELS[:, 0]
each_estimator = pytest.mark.parametrize(
    ("estimator_class", "fit_reference"),
    [
        (InstanceSVM, reference_module.fit_instance_svm),
        (WitnessSVM, reference_module.fit_witness_svm),
    ],
)


def assert_matches_reference(model, reference, bags, tolerance):
    svm, n_rounds = reference
    assert (model.n_iter_, model.converged_) == (n_rounds, True)
    expected = svm.decision_function(np.concatenate(bags))
    assert_allclose(np.concatenate(model.instance_scores(bags)), expected, atol=tolerance)


@each_estimator
@pytest.mark.parametrize("solver", ["liblinear", "newton"])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("sizes", [(3, 9), (50, 150)])
def test_squared_hinge_matches_reference(
    estimator_class, fit_reference, solver, class_weight, sizes
):
    bags = make_toy_bags(sizes=sizes)[0]
    for bag in bags[::2]:
        bag[::3, 1] += 3
    svm = LinearSVC(C=0.5, class_weight=class_weight, dual=False, tol=1e-8)
    model = estimator_class(0.5, solver=solver, class_weight=class_weight).fit(bags, Y)
    assert_matches_reference(model, fit_reference(svm, bags, Y), bags, 1e-3)
    assert_allclose(model.coef_, svm.coef_, atol=1e-3)
    assert_allclose(model.intercept_, svm.intercept_, atol=1e-3)


@each_estimator
def test_weighted_hinge_matches_reference(estimator_class, fit_reference):
    # With lighter positives the first optimum is w = 0, and rounding picks the witnesses.
    weights = np.linspace(0.5, 3, len(Y)) * np.where(Y, 4, 1)
    svm = LinearSVC(C=0.1, loss="hinge", tol=1e-6, max_iter=10**5, random_state=0)
    model = estimator_class(0.1, loss="hinge", class_weight=None).fit(BAGS, Y, weights)
    assert_matches_reference(model, fit_reference(svm, BAGS, Y, weights=weights), BAGS, 1e-2)


@each_estimator
@pytest.mark.parametrize("precomputed", [0, 5000])
@pytest.mark.parametrize("kernel", [{"kernel": "rbf"}, {"kernel": "poly", "degree": 2, "coef0": 1}])
def test_kernels_match_libsvm(estimator_class, fit_reference, kernel, precomputed, monkeypatch):
    monkeypatch.setattr(svm_module, "MAX_PRECOMPUTED_ROWS", precomputed)
    svm = SVC(gamma=1 / (7 * np.concatenate(BAGS).var()), class_weight="balanced", **kernel)
    model = estimator_class(**kernel).fit(BAGS, Y)
    assert_matches_reference(model, fit_reference(svm, BAGS, Y), BAGS, 1e-2)
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize("options", [{"solver": "newton"}, {"kernel": "rbf", "gamma": 0.1}])
def test_joint_fit_matches_separate_fits(options):
    bags, labels, _ = make_toy_bags(n_classes=2)
    subsets = np.array([np.arange(60) >= 0, np.arange(60) >= 20])
    task = MILProblem(bags, labels > 0, np.ones(labels.shape), subsets, np.arange(60))
    for scorer, start in zip(WitnessSVM(**options).fit_scorers(task), (0, 20), strict=True):
        for column in range(2):
            alone = WitnessSVM(**options).fit(bags[start:], labels[start:, column])
            expected = alone.decision_function(bags)
            assert_allclose(scorer.score_bags(bags)[:, column], expected, atol=1e-4)


class StubSVM:
    """An SVM solver that returns preset scores, in order."""

    converged = True
    solution = None

    def __init__(self, *scores):
        self.scores, self.received_signs = iter(np.float32(scores)), []

    def solve_round(self, signs, class_costs):
        self.received_signs.append(signs.tolist())
        return next(self.scores)


def run_loop(svm, witnesses_only):
    bags = [np.zeros((3, 1), np.float32), np.zeros((1, 1), np.float32)]
    return RelabelingLoop(witnesses_only, 1, True, 50).fit_svm(
        BinaryProblem(bags, 1, np.ones(2)), lambda *_: svm
    )[1:]


def test_positive_bag_keeps_a_positive_instance():
    svm = StubSVM([-3, -1, -1, 0], [-3, -1, -2, 0])
    assert run_loop(svm, False) == (2, "converged")
    assert svm.received_signs == [[1, 1, 1, -1], [-1, 1, -1, -1]]


def test_label_cycle_is_detected():
    svm = StubSVM(*[[1, 0, 0, 0, 0], [0, 0, 1, 0, 0]] * 25)
    assert run_loop(svm, True) == (3, "cycle")
    assert svm.received_signs == [[0, 0, 0, -1, 1], [1, 0, 0, -1, 0], [0, 0, 1, -1, 0]]


def test_max_iter_warning_points_at_the_caller():
    with pytest.warns(ConvergenceWarning, match="raise max_iter") as caught:
        model = InstanceSVM(max_iter=1).fit(BAGS, Y)
    assert (model.n_iter_, model.converged_, caught[0].filename) == (1, False, __file__)


def test_hinge_fit_is_deterministic_across_threads():
    def fit(loss):
        return WitnessSVM(0.1, loss=loss, random_state=3).fit(BAGS, Y).coef_

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fit, ["hinge", "squared_hinge"] * 6))
    assert_array_equal(results[::2], [fit("hinge")] * 6)


def test_processes_work_from_an_unguarded_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import multiprocessing\n"
        "from aedfast.mil import svm\n"
        "from tests.mil.datasets import make_toy_bags\n"
        "svm.MIN_VALUES_FOR_PROCESSES = 0\n"
        "data = make_toy_bags(n_classes=3)[:2]\n"
        "one, two = (svm.WitnessSVM(0.1, loss='hinge', n_threads=n).fit(*data) for n in (1, 2))\n"
        "print((one.coef_ == two.coef_).all(), len(multiprocessing.active_children()))\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, script], env=environment).split() == [
        b"True",
        b"2",
    ]


@pytest.mark.parametrize("estimator_class", [InstanceSVM, WitnessSVM])
@pytest.mark.parametrize("shape", [(60_000, 64), (100, 30_000)])
def test_newton_copies_no_data_and_builds_no_large_matrix(estimator_class, shape):
    rows, y = np.random.default_rng(0).standard_normal(shape, np.float32), np.arange(20) % 5 == 0
    bags = Bags.from_sizes(rows, [len(rows) // 20] * 20)
    for i in np.flatnonzero(y):
        bags[i][::2] += 1
    tracemalloc.start()
    try:
        model = estimator_class(solver="newton", n_threads=1).fit(bags, y)
        assert tracemalloc.get_traced_memory()[1] < 0.35 * rows.nbytes
    finally:
        tracemalloc.stop()
    assert roc_auc_score(y, model.decision_function(bags)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "sgd"}, "solver must be"),
        ({"loss": "log"}, "loss must be"),
        ({"kernel": "sigmoid"}, "kernel must be"),
        ({"max_iter": 0}, "max_iter must be"),
        ({"solver": "newton", "loss": "hinge"}, "is for the squared hinge"),
        ({"solver": "newton", "kernel": "rbf"}, "is for the squared hinge"),
        ({"kernel": "rbf", "loss": "squared_hinge"}, "loss must be 'hinge'"),
        ({"kernel": "rbf", "gamma": "wide"}, "gamma must be"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        InstanceSVM(**options).fit(BAGS, Y)


def test_kernel_instance_limit_raises_input_error():
    with pytest.raises(InputError, match="at most 50,000 instances"):
        InstanceSVM(kernel="rbf").fit(np.zeros((2, 25_001, 1)), [0, 1])


def test_newton_solution_is_kept_for_wide_instances(monkeypatch):
    bags, labels, _ = make_toy_bags(60, 12, sizes=(20, 30))
    monkeypatch.setattr(newton, "MIN_WORKING_SET", 64)
    expected = WitnessSVM(C=0.1).fit(bags, labels[:, 0])
    monkeypatch.setattr(newton, "MAX_LIBLINEAR_FEATURES", 11)
    monkeypatch.delattr("aedfast.mil.solvers.liblinear.fit_liblinear")
    actual = WitnessSVM(C=0.1).fit(bags, labels[:, 0])
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-3)
