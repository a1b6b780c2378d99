from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import get_window

from aedfast import InputError
from aedfast.features.filterbank.learning import FilterBankConfig
from aedfast.features.spectrum import compute_mel_edges, create_triangular_filters

NOISE = np.random.default_rng(0).integers(-9000, 9000, 600_000, dtype=np.int16)


def create_extractor(rate=16_000, **options):
    return FilterBankConfig(**options).create_frame_extractor(rate, None, None)


def test_narrowband_spectrum_is_centered_on_its_group():
    extractor, samples = create_extractor(), (NOISE[:9000] / 2**15).astype(np.float32)
    (frames,) = extractor.transform_batch([samples])
    assert_array_equal(frames[:, :40], extractor.mel.transform_batch([samples])[0])
    padded, window = np.pad(samples, 1600), get_window("hann", 3200)
    centers = 160 * np.arange(48).reshape(4, 12).mean(1)
    power = [np.abs(np.fft.rfft(padded[int(center) :][:3200] * window)) ** 2 for center in centers]
    bank = create_triangular_filters(compute_mel_edges(240, 0, 7200), 16_000, 3200)
    assert_allclose(extractor.unpack_narrowband(frames), power @ bank.T, rtol=1e-3)


@pytest.mark.parametrize(
    ("rate", "seconds"), [(16_000, 0.2), (16_000, 0.01), (22_050, 0.5), (384_000, 0.2), (200, 0.2)]
)
@pytest.mark.parametrize(
    "split_indices", [range(0, 20_000, 777), [5003], []], ids=["small", "long", "none"]
)
def test_frames_are_independent_of_block_size_and_batch(rate, seconds, split_indices):
    extractor = create_extractor(rate, fine_seconds=seconds)
    stream, blocks = extractor.create_stream(), np.split(NOISE, list(split_indices))
    parts = [stream.push(block, block is blocks[-1]) for block in blocks]
    assert_array_equal(
        np.concatenate(parts), extractor.transform_batch([NOISE[:5], NOISE[:4000], NOISE])[2]
    )


def test_frame_latency_is_at_most_window_length():
    extractor = create_extractor()
    stream, n_frames = extractor.create_stream(), 0
    for n_samples in range(40, 8000, 40):
        n_frames += len(stream.push(NOISE[n_samples - 40 : n_samples], False))
        assert n_samples - n_frames * extractor.hop <= extractor.window_length


def test_mismatched_narrowband_hop_raises_input_error():
    extractor = create_extractor()
    with pytest.raises(InputError, match="incompatible"):
        replace(extractor, narrowband=replace(extractor.narrowband, hop=160))
