import numpy as np
import pytest

from aedfast._utils.numerics import fit_randomized_pca, fit_spherical_kmeans, normalize_rows


def test_normalize_rows_leaves_zero_rows_unchanged():
    actual = normalize_rows(np.float32([[3, -4], [0, 0]]))
    np.testing.assert_allclose(actual, [[0.6, -0.8], [0, 0]])


@pytest.mark.parametrize("antipodal", [False, True])
def test_spherical_kmeans_recovers_cluster_directions(antipodal):
    rng = np.random.default_rng(0)
    expected = np.float32([[1, 0, 0], [0, 1, 0] if antipodal else [-1, 0, 0]])
    signs = rng.choice([-1, 1], (200, 1)) if antipodal else 1
    points = np.float32(expected.repeat(100, 0) * signs + rng.normal(0, 0.05, (200, 3)))
    cosines = expected @ fit_spherical_kmeans(points, 2, 10, rng, antipodal=antipodal).T
    assert (np.abs(cosines) if antipodal else cosines).max(1).min() > 0.999


def test_randomized_pca_matches_svd():
    rng = np.random.default_rng(0)
    rows = np.float32(rng.normal(size=(500, 21)) * [30, 20, 10, *[0.5] * 18])
    rows -= rows.mean(0)
    _, singular_values, expected_axes = np.linalg.svd(rows, full_matrices=False)
    variances, axes = fit_randomized_pca(rows, 5, rng)
    np.testing.assert_allclose(variances[:-4:-1], singular_values[:3] ** 2 / 500, rtol=1e-3)
    np.testing.assert_allclose(np.abs(expected_axes[:3] @ axes[:, :-4:-1]), np.eye(3), atol=1e-2)
