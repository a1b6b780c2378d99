"""Results do not depend on a DC offset, a channel's polarity or microphone spacing."""

import io

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import aedfast
from aedfast._utils.streams import concatenate_blocks
from aedfast.audio.samples import DownmixStream, make_offset_remover
from aedfast.audio.stdin import PipedRecording
from tests.audio.media import encode_media, make_tone, read_all
from tests.sounds import RATE, make_scene, make_tagged_set

SCENE = np.round(make_scene(7, [(1, 3, "chirp"), (4, 6, "hum")])[0] * 2**15).astype(np.int16)
SPLIT_INDICES = st.lists(st.integers(0, 24_000), max_size=12).map(sorted)


def make_noise(shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.005, shape).astype(np.float32)


def remove_offset(*blocks):
    remover = make_offset_remover(RATE)
    return concatenate_blocks(
        [*(remover.push(b, False) for b in blocks), remover.push(blocks[0][:0], True)]
    )


@pytest.fixture(scope="module", params=["smooth-max", "mifv", "frame-svm"])
def detector(request):
    recordings, tags, events = make_tagged_set(16)
    return aedfast.Detector(request.param).fit(recordings, tags, events=events)


def test_samples_without_dc_offset_are_not_copied():
    for samples in (
        SCENE,
        make_noise(600 * RATE),
        np.float32(make_tone(9, RATE, 50)),
        make_noise(300),
    ):
        assert make_offset_remover(RATE).push(samples, True) is samples


@pytest.mark.parametrize("offset", [0.002, -0.04, 0.6])
@pytest.mark.parametrize("length", [300, 3 * RATE])
def test_an_offset_is_removed_from_the_first_sample(offset, length):
    samples = make_noise(length)
    if length > RATE or abs(offset) > 0.01:
        np.testing.assert_allclose(remove_offset(samples + np.float32(offset)), samples, atol=6e-4)


def test_changing_dc_offset_is_tracked():
    samples = make_noise(12 * RATE)
    errors = remove_offset(samples + np.repeat(np.float32([0, 0.05, -0.02]), 4 * RATE)) - samples
    assert abs(errors.reshape(3, -1)[:, 2 * RATE :]).max() < 6e-4


@pytest.mark.parametrize("silence_is_offset", [False, True])
def test_digital_silence_stays_silent(silence_is_offset):
    is_open = np.repeat([0, 1, 0, 1, 0], [3001, 5000, 777, 6000, 4000]) > 0
    samples = make_noise(len(is_open)) * is_open
    actual = remove_offset(samples + np.float32(0.1) * (is_open | silence_is_offset))
    assert not actual[~is_open].any()
    np.testing.assert_allclose(actual, samples, atol=6e-4)


@given(
    SPLIT_INDICES,
    st.lists(st.tuples(st.integers(1, 20_000), st.integers(0, 3)), min_size=1, max_size=8),
)
def test_dc_removal_is_bitwise_identical_for_any_blocks_and_dtype(split_indices, intervals):
    parts = [(SCENE[:n] * (kind % 2) + 900 * (kind // 2)) for n, kind in intervals]
    stored = np.concatenate(parts).astype(np.int16)
    floats = stored * np.float32(2**-15)
    for samples in (stored, floats):
        actual = concatenate_blocks([floats[:0], remove_offset(*np.split(samples, split_indices))])
        np.testing.assert_array_equal(actual, remove_offset(floats))


@pytest.mark.kernel
@given(SPLIT_INDICES)
def test_downmix_is_bitwise_identical_for_any_blocks(split_indices):
    common = (
        np.repeat([[0, 0, 0], [1, -1, 1], [1, 1, -1]], 8001, 0) * 4 * make_noise((24_003, 1), 1)
    )
    samples, downmix = np.float32(make_noise((24_003, 3)) + common), DownmixStream(RATE)
    blocks = [downmix.mix_block(block, False) for block in np.split(samples, split_indices)]
    whole = DownmixStream(RATE).mix_block(samples, True)
    np.testing.assert_array_equal(
        np.concatenate([*blocks, downmix.mix_block(samples[:0], True)]), whole
    )
    for end, signs in [(8000, [1, 1, 1]), (16_000, [1, -1, 1]), (24_003, [1, 1, -1])]:
        expected = (samples[end - 1500 : end] * signs).mean(1)
        np.testing.assert_allclose(whole[end - 1500 : end], expected, atol=1e-7)


def delay_samples(samples, lag):
    return np.r_[np.zeros(lag, samples.dtype), samples[:-lag]]


@pytest.mark.kernel
@pytest.mark.parametrize("rate", [8000, 44100, 192000])
@pytest.mark.parametrize("lag_seconds", [0.0005, 0.0015, 0.004])
@pytest.mark.parametrize("gains", [[0.6], [-1.4], [1, 0.8, 1.2]])
def test_spaced_microphones_give_the_first_channel(rate, lag_seconds, gains):
    source = make_noise(rate)
    others = [
        gain * delay_samples(source, round(lag_seconds * rate) + i) for i, gain in enumerate(gains)
    ]
    for samples in (np.column_stack([source, *others]), np.column_stack([others[0], source])):
        np.testing.assert_allclose(
            DownmixStream(rate).mix_block(samples, True), samples[:, 0], atol=1e-8
        )


@pytest.mark.kernel
@given(SPLIT_INDICES)
def test_spaced_downmix_is_bitwise_identical_for_any_blocks(split_indices):
    source = 8 * make_noise(24_003, 1) * (np.arange(24_003) > 5000)
    samples = np.float32(
        make_noise((24_003, 2)) + np.column_stack([source, delay_samples(source, 12)])
    )
    samples[16_000:20_000, 1] *= 10  # a sound in one channel must not be lost
    downmix, whole = DownmixStream(RATE), DownmixStream(RATE).mix_block(samples, True)
    blocks = [downmix.mix_block(block, False) for block in np.split(samples, split_indices)]
    np.testing.assert_array_equal(
        np.concatenate([*blocks, downmix.mix_block(samples[:0], True)]), whole
    )
    for interval in (np.s_[:5000], np.s_[16_100:20_000]):
        np.testing.assert_array_equal(whole[interval], samples[interval].mean(1))
    for interval in (np.s_[9000:16_000], np.s_[20_100:]):
        np.testing.assert_array_equal(whole[interval], samples[interval, 0])


def test_ordinary_stereo_gives_the_channel_mean():
    first, second = (make_scene(9, [(1, 8, name)], i)[0] for i, name in enumerate(["chirp", "hum"]))
    for leakage in (0, 0.3, 1):
        samples = np.column_stack([first + leakage * second, second + leakage * first])
        np.testing.assert_array_equal(DownmixStream(RATE).mix_block(samples, True), samples.mean(1))


def test_independent_wind_noise_inverts_no_channel():
    wind = np.cumsum(make_noise((120 * RATE, 2)), 0)
    np.testing.assert_allclose(DownmixStream(RATE).mix_block(wind, True), wind.mean(1), atol=1e-6)


@pytest.mark.parametrize(("layout", "signs"), [("stereo", [1, -1]), ("4.0", [1, 1, -1, 1])])
def test_all_decoders_correct_dc_offset_and_polarity(tmp_path, layout, signs):
    faulty = np.int16(SCENE[:, np.newaxis] * signs + 2000 * (np.arange(len(signs)) == 0))
    paths = [tmp_path / name for name in ("a.wav", "a.flac", "a.aiff")]
    for path in paths:
        soundfile.write(path, faulty, RATE)
    paths.append(
        encode_media(tmp_path / "a.mka", "pcm_s16le", [(0, faulty / 2**15)], RATE, layout=layout)
    )
    pipe = PipedRecording(io.BytesIO(faulty.tobytes()), raw_format=(RATE, len(signs)))
    expected, _ = read_all((faulty, RATE), RATE)
    np.testing.assert_allclose(expected, SCENE / 2**15, atol=3e-4)
    for recording in (*paths, pipe):
        np.testing.assert_array_equal(read_all(recording, RATE, block_samples=1234)[0], expected)


@pytest.mark.parametrize("rate", [RATE, 22050])
def test_events_are_equal_for_files_arrays_and_streams(detector, tmp_path, rate):
    clean = read_all((SCENE, RATE), rate)[0]
    expected = detector.detect((clean, rate))
    assert {event.label for event in expected} == {"chirp", "hum"}
    for samples in (clean + 0.04, np.column_stack([clean - 0.3, -clean])):
        events, stream = detector.detect((samples, rate)), detector.stream(rate)
        assert [e[:3] for e in events] == [e[:3] for e in expected]
        assert [e.score for e in events] == pytest.approx([e.score for e in expected], abs=0.01)
        live = [e for block in np.array_split(samples, 97) for e in stream.push(block)]
        assert sorted(live + stream.close()) == events
        soundfile.write(path := tmp_path / "a.wav", samples, rate, "FLOAT")
        assert detector.detect(path) == events


@pytest.mark.parametrize("detector", ["smooth-max", "mifv"], indirect=True)
@pytest.mark.parametrize("seconds", [0.05, 0.1, 0.3, 1])
def test_gated_background_gives_no_event_and_gated_call_does(detector, seconds):
    def make_gated_recording(samples):
        return np.tile(np.r_[np.zeros(3 * RATE + 99), samples, np.zeros(RATE)], 3), RATE

    assert detector.detect(make_gated_recording(make_scene(seconds, [])[0])) == []
    if seconds >= 0.3:
        events = detector.detect(
            make_gated_recording(make_scene(seconds, [(0, seconds, "chirp")])[0])
        )
        assert [event.label for event in events] == ["chirp"] * 3
