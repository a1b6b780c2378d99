import numpy as np
import pytest
from numpy.testing import assert_allclose

from aedfast import InputError
from aedfast.features.filterbank.layers import TextureStatistics

pytestmark = pytest.mark.kernel

WINDOW = np.array([0.5, 1, 2, 1, 0.25], np.float32)


def compute_reference_texture(texture, levels, window):
    """Return a row per block of 24 frames."""
    groups, n = levels @ texture.grouping.astype(float), len(levels) // 24
    padded, times = np.pad(groups, ((24, 24), (0, 0)), "symmetric"), 24 + np.arange(len(groups))
    differences = np.hstack(
        [padded[times - k // -2] - padded[times - k // 2] for k in texture.lags]
    )
    pairs, rows = groups.reshape(-1, 2, 16).mean(1), []
    for step in range(n):
        offsets = np.arange(n) - step + len(window) // 2
        weights = np.interp(offsets, range(len(window)), window, 0, 0)
        covariance = np.cov(pairs.T, aweights=weights.repeat(12), bias=True)
        deviations = np.sqrt(np.diag(covariance) + 0.05)
        correlations = (covariance / np.outer(deviations, deviations))[np.tril_indices(16, -1)]
        squares = np.average(differences**2, 0, weights.repeat(24))
        rows.append(np.concatenate([3 * correlations, np.log2(squares + 0.02)]))
    return np.array(rows)


def compute_texture(levels):
    texture, blocks = (
        TextureStatistics.from_band_count(levels.shape[1]),
        levels.reshape(len(levels) // 24, -1),
    )
    moments = np.empty((len(blocks), texture.moments_width), np.float32)
    texture.compute_moments(moments, blocks, 0)
    rows = np.empty((len(blocks), texture.width), np.float32)
    texture.pool_moments(rows, moments, 0, WINDOW)
    return rows


@pytest.mark.parametrize(("n_blocks", "n_mels"), [(1, 22), (2, 40), (9, 58)])
def test_texture_matches_reference(n_blocks, n_mels):
    levels = np.random.default_rng(0).normal(0, 0.3, (24 * n_blocks, n_mels)).cumsum(1) + 4
    expected = compute_reference_texture(TextureStatistics.from_band_count(n_mels), levels, WINDOW)
    assert_allclose(compute_texture(levels.astype(np.float32)), expected, atol=1e-3)


def test_periodic_input_has_zero_difference_at_its_period():
    pulses = np.tile(np.eye(11, 1, dtype=np.float32) * 5, (24, 40))
    squares = compute_texture(pulses)[5, 120:].reshape(-1, 16).mean(1)
    assert set(TextureStatistics.from_band_count(40).lags[squares < -5]) == {11, 33}


def test_grouping_weights_bands_equally():
    grouping = TextureStatistics.from_band_count(42).grouping
    assert_allclose(grouping.sum(0), 1, rtol=1e-6)
    assert_allclose(grouping.sum(1), 16 / 42, rtol=1e-6)


@pytest.mark.parametrize("lags", [[], [0], [49]])
def test_out_of_range_lags_raise_input_error(lags):
    with pytest.raises(InputError, match="lags"):
        TextureStatistics(TextureStatistics.from_band_count(40).grouping, np.array(lags, np.int64))
