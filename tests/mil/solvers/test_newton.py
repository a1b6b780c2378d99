import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from aedfast._core._row_table import RowTable
from aedfast._utils.threads import limit_threads
from aedfast.mil.solvers.newton import SecondMoments, compute_row_scores, sum_weighted_rows

pytestmark = pytest.mark.kernel


def make_rows(n_rows, n_features, seed=0):
    """Return rows in a few bags, and the same as one float64 matrix with the bias column."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((n_rows, n_features), np.float32) + 2
    bags = [bag.copy() for bag in np.array_split(values, min(n_rows, 3))]
    return rng, RowTable(bags, n_features), np.column_stack([values, np.ones(n_rows)])


@given(st.integers(1, 110), st.integers(1, 70), st.integers(0, 99))
def test_kernels_match_numpy(n_rows, n_features, seed):
    rng, rows, matrix = make_rows(n_rows, n_features, seed)
    indices = rng.integers(n_rows, size=rng.integers(2 * n_rows))
    rows, matrix = rows.take(indices), matrix[indices]
    w, factors = rng.standard_normal(n_features + 1), rng.standard_normal(len(indices), np.float32)
    assert_allclose(compute_row_scores(rows, w), matrix @ w, atol=1e-11)
    assert_allclose(sum_weighted_rows(rows, factors.astype(float)), factors @ matrix, atol=1e-11)
    gram, copy = np.ones((len(w), len(w))), np.empty((len(indices), n_features))
    rows.add_outer_products(factors, gram, 1)
    assert_allclose(gram - 1, np.tril(matrix.T * factors @ matrix), atol=1e-10)
    rows.copy_to(copy)
    assert_array_equal(copy, matrix[:, :-1])


@pytest.mark.parametrize("shape", [(13_001, 37), (401, 2100)])
def test_results_are_bitwise_identical_across_threads(shape):
    rng, rows, matrix = make_rows(*shape)
    w, factors = rng.standard_normal(shape[1] + 1), rng.random(shape[0], np.float32)

    def compute_results(n_threads):
        gram = np.zeros((len(w), len(w)))
        if shape[1] < 100:
            rows.add_outer_products(factors, gram, n_threads)
            assert_allclose(gram, np.tril(matrix.T * factors @ matrix))
        with limit_threads(n_threads):
            return np.concatenate(
                [
                    compute_row_scores(rows, w),
                    sum_weighted_rows(rows, matrix @ w),
                    gram[:99].ravel(),
                ]
            )

    assert_array_equal(compute_results(1), compute_results(3))
    assert_allclose(sum_weighted_rows(rows, matrix @ w), matrix @ w @ matrix)


def test_moments_do_not_drift():
    rng, rows, matrix = make_rows(300, 9)
    weights, class_costs = rng.random(300, np.float32), np.array([2.0, 5.0])
    moments, signs = SecondMoments(rows, weights), rng.choice(np.int8([-1, 1]), 300)
    for fraction in rng.random(50):
        members = signs * (rng.random(300) < fraction)
        moments.set_members(members.copy())
        toggled = rng.choice(300, 40, replace=False)
        moments.toggle_members(toggled, signs[toggled])
        members[toggled] = signs[toggled] - members[toggled]
        signs[rng.integers(300, size=5)] *= -1
    costs = np.where(members > 0, 5.0, 2.0) * weights * (members != 0)
    gram, target = moments.compute_quadratic(class_costs)
    assert_allclose(gram, np.tril(matrix.T * costs @ matrix), rtol=1e-11)
    assert_allclose(target, costs * members @ matrix, rtol=1e-10)


def test_out_of_range_indices_raise_value_error():
    _, rows, _ = make_rows(5, 3)
    for index in (-1, 5):
        with pytest.raises(ValueError, match="must be at"):
            rows.take(np.array([index]))
