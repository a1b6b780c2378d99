import numpy as np
import pytest

from aedfast._core import _quantized
from aedfast.features.projection import QUANTIZATION_STEP
from aedfast.search.store import mask_non_silent, pack_vectors, unpack_codes

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("n_rows", [1, 7, 64, 203, 64 * 600 + 5])
def test_scores_and_maxima_are_exact(n_rows):
    rng = np.random.default_rng(n_rows)
    values, query = rng.integers(-7, 8, (n_rows, 256)), rng.integers(-127, 128, 256).astype(np.int8)
    is_non_silent = rng.random(n_rows) < 0.9
    is_non_silent[64:128] = False
    codes = pack_vectors((values * QUANTIZATION_STEP).astype(np.float32), is_non_silent)
    np.testing.assert_array_equal(mask_non_silent(codes), is_non_silent)
    np.testing.assert_array_equal(
        unpack_codes(codes), values * QUANTIZATION_STEP * is_non_silent[:, None]
    )

    expected = np.full((-(-n_rows // 64), 64), -np.inf)
    expected.ravel()[:n_rows] = np.where(is_non_silent, values @ query.astype(int), -np.inf)
    maxima, blocks = np.empty(len(expected), np.float32), rng.permutation(len(expected))
    scores = np.empty(expected.shape, np.float32)
    _quantized.compute_block_maxima(codes, query, maxima, 2)
    _quantized.score_blocks(codes, query, blocks, scores, 2)
    np.testing.assert_array_equal(maxima, expected.max(1))
    np.testing.assert_array_equal(scores, expected[blocks])


@pytest.mark.parametrize("weight", [-127, 0, 127])
def test_extreme_products_do_not_overflow_and_zero_is_not_silence(weight):
    codes, maxima = (
        pack_vectors(np.full((3, 256), 7 * QUANTIZATION_STEP, np.float32), np.ones(3, bool)),
        np.empty(1, "f"),
    )
    _quantized.compute_block_maxima(codes, np.full(256, weight, np.int8), maxima, 1)
    assert maxima[0] == 256 * 7 * weight


def test_out_of_range_block_raises_value_error():
    codes, query = np.zeros((64, 128), np.uint8), np.zeros(256, np.int8)
    with pytest.raises(ValueError, match="must be at"):
        _quantized.score_blocks(codes, query, np.array([1]), np.empty((1, 64), np.float32), 1)
