import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import aedfast
from aedfast.features.spectrum import (
    compute_mel_edges,
    create_mel_extractor,
    create_triangular_filters,
    find_fast_fft_length,
)
from tests.peers import run_librosa_mfcc
from tests.streams import push_blocks


def generate_noisy_chirp(n):
    t = np.arange(n)
    return (np.sin(t**2 / 9e4) / 2 + np.random.default_rng(n).normal(0, 0.02, n)).astype(np.float32)


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(
    ("rate", "n_fft", "options"),
    [
        (16_000, 320, {}),
        (16_000, 512, {"n_fft": 512}),
        (8_000, 160, {}),
        (22_050, 448, {}),
        (44_100, 882, {"fmin": 300, "fmax": 12_000}),
        (192_000, 3840, {}),
    ],
)
def test_mfcc_matches_librosa(rate, n_fft, options, center):
    samples = generate_noisy_chirp(rate + 17)
    samples[rate // 3 : rate // 2] = 0
    librosa_options = {"n_fft": n_fft, "center": center, **options}
    expected = run_librosa_mfcc(samples.astype(np.float64), rate, **librosa_options)
    assert_allclose(aedfast.mfcc(samples, rate, center=center, **options), expected, atol=2e-3)


@pytest.mark.kernel
@given(st.integers(1, 4000), st.integers(4, 900), st.integers(1, 500), st.integers(1, 45))
def test_mel_energies_and_mfcc_match_reference(n_samples, length, hop, n_mels):
    samples, n_fft, n_mfcc = (
        generate_noisy_chirp(n_samples),
        find_fast_fft_length(length),
        (n_mels + 1) // 2,
    )
    padded = np.pad(samples.astype(np.float64), (n_fft // 2 - (n_fft - length) // 2, n_fft))
    frames = np.lib.stride_tricks.sliding_window_view(padded, length)[: n_samples + 1 : hop]
    power = np.abs(np.fft.rfft(frames * np.hanning(length + 1)[:-1], n_fft)) ** 2
    energies = power @ create_triangular_filters(compute_mel_edges(n_mels, 0, 500), 1000, n_fft).T
    stream = create_mel_extractor(
        1000, length / 1000, hop / 1000, n_mels, 0, None, None
    ).create_stream()
    assert_allclose(stream.push(samples, True), energies, rtol=1e-4, atol=1e-8 * energies.max())
    cosines = np.cos(np.pi / n_mels * np.outer(np.arange(n_mels) + 0.5, np.arange(n_mfcc)))
    cepstra = (
        10 * np.log10(np.maximum(energies, 1e-10)) @ (cosines / np.linalg.norm(cosines, axis=0))
    )
    actual = aedfast.mfcc(
        samples, 1000, n_mfcc, n_mels, window_seconds=length / 1000, hop_seconds=hop / 1000
    )
    assert_allclose(actual, cepstra, atol=0.02)


@pytest.mark.kernel
@given(st.lists(st.integers(0, 9000), max_size=8), st.sampled_from([0.01, 0.03]))
def test_frames_are_independent_of_block_size(split_indices, hop_seconds):
    samples = generate_noisy_chirp(9000)
    stream = create_mel_extractor(16_000, 0.02, hop_seconds, 40, 21, None, None).create_stream()
    actual = np.concatenate(list(push_blocks(stream, np.split(samples, sorted(split_indices)))))
    assert_array_equal(actual, aedfast.mfcc(samples, 16_000, hop_seconds=hop_seconds))


@pytest.mark.kernel
def test_batched_frames_equal_unbatched():
    frames = create_mel_extractor(16_000, 0.02, 0.01, 40, 21, None, None)
    clips = [generate_noisy_chirp(n) for n in (1, 4000, 159, 160, 2561)]
    for clip, batched in zip(clips, frames.transform_batch(clips), strict=True):
        assert_array_equal(batched, aedfast.mfcc(clip, 16_000))


@pytest.mark.kernel
def test_mfcc_is_independent_of_thread_count():
    samples = generate_noisy_chirp(200_001)
    serial = aedfast.mfcc(samples, 16_000, n_threads=1)
    assert_array_equal(aedfast.mfcc(samples, 16_000, n_threads=3), serial)


def test_integer_stereo_is_scaled_and_downmixed():
    stereo = np.random.default_rng(0).integers(-9000, 9000, (4000, 2), np.int16)
    expected = aedfast.mfcc(stereo.mean(1) / 32768, 16_000)
    assert_allclose(aedfast.mfcc(stereo, 16_000), expected, atol=1e-3)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (np.r_[np.zeros(999), np.nan, 0], {}, r"NaN at index \[999\]"),
        (np.full(999, 1e30), {}, "too large"),
        (np.zeros(0), {}, "empty"),
        (np.zeros((2, 9000)), {}, "channels"),
        (np.zeros(999), {"n_mfcc": 41}, "n_mfcc must be at most 40"),
        (np.zeros(999), {"fmax": 9000}, "half the sample rate"),
        (np.zeros(999), {"n_fft": 352}, "like 360"),
    ],
)
def test_invalid_input_raises_input_error(samples, options, message):
    with pytest.raises(aedfast.InputError, match=message):
        aedfast.mfcc(samples, 16_000, **options)
