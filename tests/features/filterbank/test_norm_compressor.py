import numpy as np
import pytest
from numpy.testing import assert_allclose

from aedfast.features.filterbank.layers import fit_norm_compressor

pytestmark = pytest.mark.kernel


def compute_reference_compression(compressor, rows):
    centered = rows.astype(float) - compressor.mean
    projected = (
        rows @ compressor.principal_projection.weights.T.astype(float)
        + compressor.principal_projection.biases
    )
    distances = ((centered * compressor.scales) ** 2).sum(1) - (projected**2).sum(1)
    return centered / np.sqrt((1 + distances[:, None]) / 2)


def compress_copy(compressor, rows):
    rows = rows.astype(np.float32)
    compressor.compress_rows(rows)
    return rows


@pytest.fixture(scope="module")
def rows():
    """Rows that vary mostly along the direction of all ones."""
    rng = np.random.default_rng(0)
    noise = rng.normal(0, rng.uniform(0.5, 2, 203), (600, 203))
    return (5 + noise + rng.normal(0, 2, (600, 1))).astype(np.float32)


@pytest.fixture(scope="module")
def compressor(rows):
    return fit_norm_compressor(rows, np.random.default_rng(0))


def test_compression_matches_reference(compressor, rows):
    assert_allclose(
        compress_copy(compressor, 3 * rows),
        compute_reference_compression(compressor, 3 * rows),
        atol=1e-4,
    )


def test_compression_preserves_median_norm(compressor, rows):
    norms = [
        np.linalg.norm(values, axis=1)
        for values in (compress_copy(compressor, rows), rows - rows.mean(0))
    ]
    assert np.median(norms[0] / norms[1]) == pytest.approx(1, abs=0.01)


def test_outlier_norm_is_bounded_and_principal_direction_is_compressed_less(compressor):
    outlier, inlier = np.resize([1, -1], 203), np.ones(203)
    compressed = compress_copy(
        compressor, compressor.mean + np.array([100 * outlier, 1e4 * outlier, 100 * inlier])
    )
    norms = np.linalg.norm(compressed, axis=1)
    assert norms[1] < 1.01 * norms[0] < 0.5 * norms[2]


def test_fit_returns_none_for_few_or_identical_rows(rows):
    for degenerate_rows in (rows[:20], np.ones_like(rows)):
        assert fit_norm_compressor(degenerate_rows, np.random.default_rng(0)) is None
