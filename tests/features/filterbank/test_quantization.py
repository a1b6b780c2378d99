import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_array_less

from aedfast.features.filterbank.layers import FilterBankShape, PackedFilters, quantize_weights
from aedfast.features.filterbank.learning import MEL_BANKS
from tests.features.filterbank.test_extractor import compute_reference_energies

pytestmark = pytest.mark.kernel

IRREGULAR_BANKS = (
    FilterBankShape(1, 1, 1, 1, 2, 1),
    FilterBankShape(2, 4, 2, 3, 4, 7),
    FilterBankShape(1, 2, 1, 4, 3, 19),
)


def generate_weights(bank, seed=0):
    weights = np.random.default_rng(seed).standard_normal((bank.n_taps, 32))
    return (weights - weights.mean(0)).astype(np.float32)


@pytest.mark.parametrize("bank", MEL_BANKS + IRREGULAR_BANKS)
def test_quantized_weights_are_accurate_and_cannot_overflow(bank):
    integers, step_size = quantize_weights(weights := generate_weights(bank))
    assert_array_equal(integers.sum(0), 0)
    assert 120 < np.maximum(integers, 0).sum(0).max() <= 128
    assert_array_less(abs(integers * step_size - weights), step_size)


def test_zero_weights_quantize_to_zero():
    assert not quantize_weights(np.zeros((35, 32), np.float32))[0].any()


def generate_levels(kind, n_mels):
    rng = np.random.default_rng(1)
    if kind == "extremes":  # some positions then produce the maximum filter response
        return 9 * rng.integers(2, size=(96, n_mels)).astype(np.float32)
    smooth = 3 * np.sin(np.arange(96)[:, None] / 7 + np.arange(n_mels) / 3)
    return (5 + smooth + rng.random((96, n_mels))).astype(np.float32)


@pytest.mark.parametrize("bank", MEL_BANKS + IRREGULAR_BANKS)
@pytest.mark.parametrize(("kind", "n_mels"), [("smooth", 22), ("smooth", 62), ("extremes", 150)])
def test_quantized_energies_match_reference(bank, kind, n_mels):
    """The error in a root energy is below the filter's response to one quantisation step."""
    levels, weights = generate_levels(kind, n_mels), generate_weights(bank)
    actual = np.empty((4, bank.n_zones * 64), np.float32)
    PackedFilters.from_weights((bank,), weights, 1.2, True, 1).compute_energies(
        actual, levels.reshape(4, -1), 0
    )
    integers, step_size = quantize_weights(weights)
    expected = np.sqrt(
        compute_reference_energies(bank, integers * step_size, 1.2, levels.astype(float))
    ).reshape(4, -1)
    error = np.ptp(levels) / 255 * np.linalg.norm(integers * step_size, axis=0).max()
    assert expected.max() > 5 * error
    assert_array_less(abs(np.sqrt(actual) - expected), error)
