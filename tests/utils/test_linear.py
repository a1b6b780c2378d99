import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

from aedfast import InputError
from aedfast._utils.linear import Linear, compute_smooth_max
from aedfast._utils.threads import limit_threads

pytestmark = pytest.mark.kernel


@given(st.integers(1, 110), st.integers(1, 70), st.integers(1, 11) | st.sampled_from([64, 65, 80]))
def test_output_matches_matrix_product_with_independent_rows(n_rows, n_features, n_outputs):
    rng = np.random.default_rng(n_rows)
    rows = rng.standard_normal((n_rows, n_features), np.float32)
    linear = Linear.from_arrays(
        rng.standard_normal((n_outputs, n_features)), rng.standard_normal(n_outputs)
    )
    expected = rows.astype(np.float64) @ linear.weights.T + linear.biases
    np.testing.assert_allclose(linear(rows), expected, atol=2e-5)
    assert (linear(rows[1:]) == linear(rows)[1:]).all()
    rows[-1, -1] = np.nan
    with pytest.raises(InputError, match="NaN at index"):
        linear(rows)


@given(
    st.lists(st.sampled_from([1, 2, 5, 16, 17, 300, 5000]), min_size=1, max_size=4),
    st.sampled_from([1, 2, 5, 16, 19]),
    st.sampled_from([0.1, 2, 50]),
)
def test_pooling_matches_log_mean_exp_and_softmax_gradient(sizes, n_columns, sharpness):
    scores = 3 * np.random.default_rng(0).standard_normal((sum(sizes), n_columns), np.float32) - 9
    bags = np.split(scores.astype(float), np.cumsum(sizes[:-1], dtype=int))
    sizes, slopes = np.array(sizes), np.empty_like(scores)
    expected = [(logsumexp(sharpness * bag, 0) - np.log(len(bag))) / sharpness for bag in bags]
    np.testing.assert_allclose(
        compute_smooth_max(scores, sizes, sharpness, slopes), expected, atol=2e-5
    )
    np.testing.assert_allclose(
        slopes, np.vstack([softmax(sharpness * bag, 0) for bag in bags]), atol=1e-5
    )
    np.testing.assert_array_equal(
        compute_smooth_max(scores, sizes, np.inf), [bag.max(0) for bag in bags]
    )


@pytest.mark.parametrize("n_features", [33, 300])
def test_outputs_are_independent_of_batching_and_thread_count(n_features):
    rng, sizes = np.random.default_rng(0), np.array([1, 7001, 3, 1000])
    bags = [rng.standard_normal((size, n_features), np.float32) for size in sizes]
    linear = Linear.from_arrays(rng.standard_normal((3, n_features)), [1, 2, 3])
    with limit_threads(1):
        rows = linear(np.concatenate(bags))
    with limit_threads(3):
        np.testing.assert_array_equal(
            linear.transform_bags(bags, 2), compute_smooth_max(rows, sizes, 2)
        )
        first = Linear.from_arrays(linear.weights[:1], [1]).transform_bags(bags)
    np.testing.assert_array_equal(first, rows[:, :1])
