import subprocess
import sys

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aedfast._core import _downmix
from aedfast.audio.samples import PCM_24, DownmixStream, Resampler, convert_to_mono
from aedfast.exceptions import InputError
from tests.audio.media import make_tone


def downmix_samples(samples, channel):
    return DownmixStream(8000, channel).mix_block(samples, True)


@pytest.mark.kernel
@pytest.mark.parametrize("channels", [1, 2, 6])
@pytest.mark.parametrize(
    ("dtype", "zero", "scale"),
    [("i1", 0, 2**7), ("u1", 2**7, 2**7), ("<i2", 0, 2**15), (">i2", 0, 2**15), ("i4", 0, 2**31)],
)
def test_integers_become_the_scaled_channel_mean(dtype, zero, scale, channels):
    values = np.random.default_rng(0).integers(zero - scale, zero + scale, (101, channels))
    values[0], values[1] = zero - scale, zero + scale - 1
    mono = convert_to_mono(values.astype(dtype))
    assert mono.dtype == np.float32
    np.testing.assert_allclose(mono, (values.mean(axis=1) - zero) / scale, atol=3e-7)


@pytest.mark.kernel
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_floats_are_averaged_and_left_unchanged(dtype, order):
    samples = np.random.default_rng(0).normal(size=(50, 3)).astype(dtype, order=order)
    before = samples.copy()
    np.testing.assert_allclose(
        convert_to_mono(samples), before.mean(axis=1, dtype=float), atol=1e-6
    )
    np.testing.assert_array_equal(samples, before)


@pytest.mark.kernel
@pytest.mark.parametrize("length", [0, 1, 37, 2048, 70001])
@pytest.mark.parametrize("channels", [1, 2, 3])
def test_24_bit_downmix_and_channel_selection_are_correct(length, channels):
    values = np.random.default_rng(0).integers(-(2**23), 2**23, (length, channels), np.int32)
    packed = np.ndarray(
        values.shape, PCM_24, values.astype("<i4").view("u1").reshape(-1, 4)[:, :3].copy()
    )
    np.testing.assert_allclose(downmix_samples(packed, 0), values.mean(axis=1) / 2**23, atol=2e-7)
    for stored in (packed, values << 8, np.asfortranarray(values / 2**23)):
        np.testing.assert_array_equal(downmix_samples(stored, channels), values[:, -1] / 2**23)


@pytest.mark.kernel
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("channels", [1, 2])
def test_non_finite_sample_is_detected_at_any_index(value, dtype, channels):
    for position in (0, 2047, 2048, 5002):
        samples = np.ones((5003, channels), dtype)
        samples[position, -1] = value
        with pytest.raises(InputError, match="NaN, infinite"):
            downmix_samples(samples, 0)


def test_contiguous_float32_mono_is_not_copied():
    samples = np.ones(10, np.float32)
    assert np.shares_memory(convert_to_mono(samples), samples)
    assert convert_to_mono(samples[::2]).flags.c_contiguous


@pytest.mark.parametrize(
    ("samples", "cause"),
    [(np.zeros((2, 999)), "transpose"), (np.zeros((2, 2, 2)), "shaped"), ([1, 2], "int64")],
)
def test_invalid_array_raises_input_error(samples, cause):
    with pytest.raises(InputError, match=cause):
        convert_to_mono(samples)


@pytest.mark.parametrize("rate", [0, -8000, 8000.5, float("nan"), 10**9, "8000", None])
def test_invalid_sample_rate_raises_input_error(rate):
    with pytest.raises(InputError, match="sample rate"):
        Resampler(rate, 16000)


@given(st.lists(st.integers(0, 9000), max_size=6), st.sampled_from([8000, 16000, 44100]))
def test_resampling_is_time_aligned_for_any_blocks(split_indices, rate):
    samples = np.float32(make_tone(1, rate))

    def resample_blocks(blocks):
        resampler = Resampler(rate, 16000)
        return np.concatenate([*map(resampler.push, blocks), resampler.push(samples[:0], True)])

    whole = resample_blocks([samples])
    np.testing.assert_array_equal(resample_blocks(np.split(samples, sorted(split_indices))), whole)
    np.testing.assert_allclose(whole[500:-500], make_tone(1, 16000)[500:-500], atol=1e-4)


def test_no_decoder_is_imported():
    code = "import sys, aedfast.audio.samples; print({'av', 'soundfile', 'soxr'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.kernel
@pytest.mark.parametrize("planar", ["", "p"])
def test_push_frames_stops_at_channel_layout_change(planar):
    rng, frames, means = np.random.default_rng(0), [], []
    for count, layout in [(100, "stereo"), (100, "stereo"), (37, "stereo"), (37, "mono")]:
        samples = rng.integers(-(2**15), 2**15, (count, 1 + (layout == "stereo")), dtype=np.int16)
        stored = samples.T.copy() if planar else samples.reshape(1, -1)
        frames.append(av.AudioFrame.from_ndarray(stored, "s16" + planar, layout))
        frames[-1].sample_rate = 8000
        means.append(samples.mean(1) / 2**15)
    out = np.empty(1000, np.float32)
    downmix = DownmixStream(8000)
    next_frame, count, written = downmix.push_frames(
        frames[0], iter(frames[1:]), _downmix.S16, out, 0, 1
    )
    assert (next_frame, count) == (frames[3], 237)
    np.testing.assert_array_equal(
        downmix.finish_block(out, written, True), np.concatenate(means[:3])
    )
