import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

import aedfast
from aedfast.audio.samples import Resampler, design_polyphase_filter
from aedfast.features.spectrum import create_mel_extractor
from tests.audio.media import iter_blocks, make_tone
from tests.streams import push_blocks

pytestmark = pytest.mark.kernel

RATES = [
    (44100, 16000),
    (48000, 16000),
    (44100, 32000),
    (22050, 16000),
    (48000, 8000),
    (200, 100),
    (192_000, 16_000),
    (88_200, 8000),
]


def resample_blocks(blocks, rates):
    return np.concatenate(list(Resampler(*rates).resample_blocks(blocks)))


@pytest.mark.parametrize("rates", RATES)
def test_passband_is_preserved_and_stopband_is_attenuated(rates):
    assert design_polyphase_filter(*rates) is not None
    seconds = 4000 / rates[1]
    for fraction in (
        0.01,
        0.4,
        0.89,
        1.04,
        1.1,
        1.3,
        *np.linspace(1.2, rates[0] / rates[1], 30)[:-1],
    ):
        frequency_hz = fraction * rates[1] / 2
        actual = resample_blocks([np.float32(make_tone(seconds, rates[0], frequency_hz, 1))], rates)
        expected = make_tone(seconds, rates[1], frequency_hz, fraction < 1)
        np.testing.assert_allclose(actual[60:-60], expected[60:-60], atol=6e-5)


@given(st.sampled_from(RATES), st.integers(1, 30_000), st.lists(st.integers(0), max_size=5))
def test_output_is_independent_of_blocks_and_matches_soxr_length(rates, n, split_indices):
    samples = np.random.default_rng(n).standard_normal(n, np.float32)
    whole = resample_blocks([samples], rates)
    blocks = np.split(samples, sorted(index % n for index in split_indices))
    np.testing.assert_array_equal(resample_blocks(blocks, rates), whole)
    assert len(whole) == len(soxr.resample(samples, *rates))


def test_mfccs_are_close_to_soxr_reference():
    noise, rates = np.random.default_rng(0).standard_normal(500_000, np.float32), (44100, 16000)
    actual = aedfast.mfcc(resample_blocks([noise[:1000], noise[1000:]], rates), 16000)
    errors = np.abs(actual - aedfast.mfcc(soxr.resample(noise, *rates), 16000))
    assert errors.mean() < 0.05
    assert errors.max() < 0.3


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 44_100])
@pytest.mark.parametrize("analysis_rate", [16_000, 11_025])
def test_16_bit_samples_give_the_same_frames_as_floats(rate, analysis_rate, tmp_path):
    extractor = create_mel_extractor(analysis_rate, 0.025, 0.01, 20, 7, None, None)
    for n in (1, 37, 30_001):
        samples = np.random.default_rng(n).integers(-(2**15), 2**15, n, np.int16)
        samples[-2:] = (2**15 - 1, -(2**15))[-n:]
        soundfile.write(path := tmp_path / "x.wav", samples, rate)
        blocks = list(iter_blocks(path, analysis_rate, block_samples=9001, allow_int16=True))
        assert (blocks[0].dtype == np.int16) == (rate == analysis_rate)
        (floats,) = iter_blocks((samples / 2**15, rate), analysis_rate)
        actual = np.concatenate(list(push_blocks(extractor.create_stream(), blocks)))
        np.testing.assert_array_equal(actual, extractor.transform_batch([floats])[0])
