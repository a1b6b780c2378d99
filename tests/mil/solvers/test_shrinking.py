"""Every solver must reach the optimum of the full problem from a working set."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.svm import LinearSVC

from aedfast._core._row_table import RowTable
from aedfast.mil.solvers import newton
from aedfast.mil.solvers.liblinear import solve_with_liblinear
from aedfast.mil.solvers.newton import ShrinkingSVM, solve_with_newton


@pytest.fixture(autouse=True, scope="module")
def use_small_working_sets():
    """Make a few thousand rows take the code path of a hundred thousand."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(newton, "MIN_WORKING_SET", 64)
        patch.setattr(newton, "SAMPLE_ROWS_PER_FEATURE", 8)
        yield


def make_dataset(kind, n_rows=2000, n_features=11, seed=0):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((n_rows, n_features))
    scores = rows @ rng.standard_normal(n_features) + (kind != "separable") * rng.normal(
        size=n_rows
    )
    signs = np.where(scores > np.quantile(scores, 0.8), 1, -1) * (np.arange(n_rows) % 17 != 3)
    if kind == "counts":  # they sum to one, so the bias repeats them
        rows = np.exp(2 * rows) / np.exp(2 * rows).sum(1, keepdims=True)
    if kind == "unscaled":
        rows = rows * np.geomspace(0.1, 30, n_features) + 5
        rows[:, 0], rows[:, 1] = 0, rows[:, 2]
    weights = rng.uniform(0.2, 1, n_rows)
    return rows.astype(np.float32), signs.astype(np.int8), weights.astype(np.float32)


def compute_suboptimality(svm, rows, signs, weights, cost, power=2):
    """Solve, and return the objective relative to that of LIBLINEAR on everything."""
    svm.solve_round(signs, np.array([cost, 3 * cost]))
    assert svm.converged
    used = signs != 0
    rows, signs = rows[used].astype(float), signs[used]
    costs = np.where(signs > 0, 3 * cost, cost) * weights[used]
    options = {"loss": "hinge", "tol": 1e-4} if power == 1 else {"dual": False, "tol": 1e-9}
    reference = LinearSVC(max_iter=3000, random_state=0, **options).fit(rows, signs, costs)
    actual, expected = (
        w @ w / 2 + costs @ np.maximum(0, 1 - signs * (rows @ w[:-1] + w[-1])) ** power
        for w in (svm.solution, np.append(reference.coef_, reference.intercept_))
    )
    return actual / expected - 1


def make_svm(rows, weights, solver, squared=True):
    return ShrinkingSVM(RowTable([rows], rows.shape[1]), weights, solver, squared)


@pytest.mark.parametrize("solver", [solve_with_newton, solve_with_liblinear])
@pytest.mark.parametrize("cost", [0.01, 100, 1000])
@pytest.mark.parametrize("kind", ["noisy", "separable", "counts", "unscaled"])
def test_optimum_is_reached_after_each_relabeling(solver, cost, kind):
    rows, signs, weights = make_dataset(kind)
    svm = make_svm(rows, weights, solver)
    for changed in (slice(0), slice(20), slice(None, None, 2)):
        signs = signs.copy()
        signs[changed] *= -1
        assert compute_suboptimality(svm, rows, signs, weights, cost) < (
            1e-7 if solver is solve_with_newton else 1e-4
        )


@pytest.mark.parametrize("cost", [0.01, 1, 1000])
@pytest.mark.parametrize("shape", [(60, 300), (1500, 11)])
def test_conjugate_gradients_reach_the_optimum(cost, shape, monkeypatch):
    monkeypatch.setattr(newton, "MAX_MOMENT_FEATURES", 10)
    monkeypatch.delattr(newton, "SecondMoments")
    rows, signs, weights = make_dataset("noisy", *shape)
    assert (
        compute_suboptimality(
            make_svm(rows, weights, solve_with_newton), rows, signs, weights, cost
        )
        < 1e-6
    )


def test_hinge_loss_reaches_the_optimum():
    rows, signs, weights = make_dataset("separable")
    svm = make_svm(rows, weights, partial(solve_with_liblinear, seed=0), squared=False)
    assert compute_suboptimality(svm, rows, signs, weights, 0.1, power=1) < 1e-3


@given(st.integers(12, 1500), st.integers(1, 20), st.floats(-2, 3), st.integers(0, 99))
def test_newton_on_any_shape(n_rows, n_features, exponent, seed):
    rows, signs, weights = make_dataset("noisy", n_rows, n_features, seed)
    assert (
        compute_suboptimality(
            make_svm(rows, weights, solve_with_newton), rows, signs, weights, 10**exponent
        )
        < 1e-7
    )


def test_repeated_columns_of_huge_values():
    rows, signs, weights = make_dataset("noisy")
    rows = np.tile(rows, 2) * np.float32(1e7)
    svm = make_svm(rows, weights, solve_with_newton)
    scores = svm.solve_round(signs, np.full(2, 1000.0))
    small = make_svm(rows[:, :11] / np.float32(1e7), weights, solve_with_newton)
    assert svm.converged
    np.testing.assert_allclose(scores, small.solve_round(signs, np.full(2, 1000.0)), atol=1e-2)
