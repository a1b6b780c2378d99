import os
import pickle
import re
import struct
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import av
import numpy as np
import pytest
import soundfile
import soxr

from aedfast.audio.discovery import AudioPath, find_audio
from aedfast.audio.reader import probe_recording, read_blocks, read_interval
from aedfast.audio.wav import read_wav_clips
from aedfast.exceptions import AudioError, InputError
from tests.audio.media import encode_media, find_loud_spans, iter_blocks, make_tone, read_all

RATE = 16000
NOISE = np.random.default_rng(0).integers(-20000, 20000, (3 * RATE, 8), dtype=np.int16)
MONO = NOISE[:, 0] / 2**15


def write_audio(path, samples=NOISE[:, 0], rate=RATE, **options):
    soundfile.write(path, samples, rate, **options)
    return path


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("a.wav", {"subtype": "PCM_U8"}, 2**-7),
        ("a.wav", {"subtype": "PCM_16"}, 2**-15),
        ("a.WAV", {"subtype": "PCM_24", "format": "WAVEX"}, 1e-6),
        ("a.wav", {"subtype": "PCM_32", "format": "RF64"}, 1e-6),
        ("a.wav", {"subtype": "FLOAT"}, 1e-6),
        ("a.wav", {"subtype": "DOUBLE"}, 1e-6),
        ("a.w64", {}, 2**-15),
        ("a.aiff", {"subtype": "PCM_24"}, 1e-6),
        ("a.flac", {"subtype": "PCM_24"}, 1e-6),
        ("a.caf", {"subtype": "PCM_24"}, 1e-6),
    ],
)
def test_lossless_files_give_the_channel_mean(tmp_path, name, options, tolerance):
    stereo = NOISE[:, :2] / 2**15
    path = write_audio(tmp_path / name, stereo, **options)
    samples, end = read_all(path, RATE)
    np.testing.assert_allclose(samples, stereo.mean(axis=1), atol=tolerance)
    assert (end.seconds, end.notes, probe_recording(path)) == (3.0, (), (RATE, 3.0))


@pytest.mark.parametrize(("layout", "channels"), [("stereo", 2), ("5.1", 6), ("7.1", 8)])
def test_all_decoders_give_channel_mean(tmp_path, layout, channels):
    integers = NOISE[:, :channels]
    parts = [(0, integers / 2**15)]
    for recording in [
        (integers, RATE),
        write_audio(tmp_path / "a.wav", integers),
        encode_media(tmp_path / "packed.mka", "pcm_s16le", parts, RATE, layout=layout),
        encode_media(tmp_path / "planar.wv", "wavpack", parts, RATE, layout=layout, format="s16p"),
    ]:
        samples, _ = read_all(recording, RATE)
        np.testing.assert_allclose(samples, integers.mean(axis=1) / 2**15, atol=1e-6)


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 192000])
def test_any_rate_gives_the_same_samples_in_one_block(tmp_path, rate):
    (block,) = iter_blocks(write_audio(tmp_path / "a.wav", make_tone(2, rate), rate), RATE)
    assert block.dtype == np.float32
    assert block.flags.c_contiguous
    np.testing.assert_allclose(block[500:-500], make_tone(2, RATE)[500:-500], atol=2e-4)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3"])
@pytest.mark.parametrize("rate", [RATE, 11025])
def test_output_is_independent_of_block_size(tmp_path, name, rate):
    path = write_audio(tmp_path / name)
    blocks = list(iter_blocks(path, rate, block_samples=3001))
    assert 0 < min(map(len, blocks)) <= max(map(len, blocks)) < 2 * 3001
    np.testing.assert_array_equal(np.concatenate(blocks), read_all(path, rate)[0])


def test_memory_does_not_grow_with_length(tmp_path):
    path = tmp_path / "long.wav"
    with soundfile.SoundFile(path, "w", 192000, 1) as file:
        for _ in range(200):
            file.write(np.zeros(192000, np.int16))
    tracemalloc.start()
    total = sum(map(len, iter_blocks(path, 48000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 200 * 48000
    assert peak < path.stat().st_size / 3


def test_fifteen_hour_file_has_bounded_memory(tmp_path):
    path, n = write_audio(tmp_path / "a.wav", np.zeros(1), 2000), 15 * 3600 * 2000
    os.truncate(set_declared_sizes(path, 36 + 2 * n, 2 * n), 44 + 2 * n)
    tracemalloc.start()
    sizes, endings = zip(*((len(b), end) for b, end in read_blocks(path, 2000)), strict=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (sum(sizes), endings[-1].seconds, peak < 16e6) == (n, 15 * 3600, True)


def test_single_sample_input_yields_one_block():
    samples, end = read_all((np.ones(1, np.float32), 192000), 8000)
    assert (len(samples), end.seconds) == (1, 1 / 192000)


BEEPS = np.concatenate(
    [np.zeros(44100), make_tone(1, 44100), np.zeros(88200), make_tone(1, 44100, 900)]
)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp3", None),
        ("a.ogg", None),
        ("a.m4a", "aac"),
        ("a.mp4", "aac"),
        ("a.aac", "aac"),
        ("a.mkv", "aac"),
        ("a.wma", "wmav2"),
        ("a.ts", "mp2"),
    ],
)
def test_compressed_audio_preserves_times(tmp_path, name, codec):
    path = tmp_path / name
    encode_media(path, codec, [(0, BEEPS)], 44100, bit_rate=128000) if codec else write_audio(
        path, BEEPS, 44100
    )
    samples, end = read_all(path, RATE, block_samples=5000)
    np.testing.assert_allclose(find_loud_spans(samples, RATE), [[1, 2], [4, 5]], atol=0.06)
    assert end.notes == ()


def test_variable_rate_mp3_without_a_xing_header_is_read_to_the_end(tmp_path):
    path = write_audio(
        tmp_path / "a.mp3", BEEPS[::-1], 44100, bitrate_mode="VARIABLE", compression_level=0.3
    )
    data = path.read_bytes()
    assert b"Xing" in data[:100]
    path.write_bytes(data[data.index(b"\xff\xfb", 100) :])
    samples, end = read_all(path, RATE, block_samples=5000)
    np.testing.assert_allclose(find_loud_spans(samples, RATE), [[0, 1], [3, 4]], atol=0.05)
    assert end.seconds == pytest.approx(5, abs=0.06)


@pytest.mark.parametrize("name", ["a.mp3", "joined.mp3", "a.aac"])
def test_duration_is_counted_when_no_header_states_it(tmp_path, name):
    samples, path = (
        np.r_[MONO, np.zeros(15 * RATE), make_tone(1, RATE), np.zeros(RATE)],
        tmp_path / name,
    )
    if name == "a.aac":
        encode_media(path, "aac", [(0, samples)], RATE)
    else:
        data = write_audio(
            path, samples, bitrate_mode="VARIABLE", compression_level=0.3
        ).read_bytes()
        path.write_bytes(data[data.index(b"\xff\xf3", 100) :] if name == "a.mp3" else data * 2)
    expected, end = read_all(path, RATE)
    assert probe_recording(path).seconds == pytest.approx(end.seconds, abs=0.15)
    np.testing.assert_allclose(
        read_interval(path, 18, 19)[0], expected[18 * RATE :][:RATE], atol=1e-4
    )


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3"])
@pytest.mark.parametrize("channels", [1, 2])
def test_heavy_clipping_gets_a_warning(tmp_path, name, channels):
    def write_amplified(gain):
        samples = np.clip(gain * make_tone(1, RATE, 437, 1), -1, 1)
        return write_audio(tmp_path / name, np.tile(samples[:, np.newaxis], channels))

    assert read_all(write_amplified(0.95), RATE)[1].notes == ()
    path = write_amplified(10)
    (warning,) = read_all(path, 11025)[1].notes
    assert "heavily clipped" in warning
    assert read_all(path, RATE, block_samples=777)[1].notes == (warning,)
    assert read_wav_clips([path], RATE, 10**6) == []


def test_floats_on_another_scale_are_not_clipped():
    for scale in (3, 2**15):
        assert read_all((scale * MONO, RATE), RATE)[1].notes == ()


@pytest.mark.parametrize("original_name", ["a.mp3", "a.ogg", "a.m4a"])
def test_compressed_file_with_wav_suffix_is_decoded(tmp_path, original_name):
    path = tmp_path / original_name
    encode_media(path, "aac", [(0, BEEPS)], 44100) if original_name == "a.m4a" else write_audio(
        path, BEEPS, 44100
    )
    expected, _ = read_all(path, RATE)
    np.testing.assert_array_equal(read_all(path.rename(tmp_path / "a.wav"), RATE)[0], expected)


def test_tags_need_not_be_utf8(tmp_path):
    path = encode_media(tmp_path / "a.webm", "libopus", [(0, make_tone(1, 48000))], 48000)
    data = path.read_bytes()
    assert b"TITLE-XX" in data
    path.write_bytes(data.replace(b"TITLE-XX", b"TITLE-\xe4\xff"))
    assert read_all(path, RATE)[1].seconds == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mkv", "aac"), ("a.mp4", "aac"), ("a.mov", "aac"), ("a.ts", "mp2")],
)
def test_late_audio_is_timed_from_video_start(tmp_path, name, codec):
    path = encode_media(tmp_path / name, codec, [(4, make_tone(1, 48000))], 48000, video=(0, 6))
    np.testing.assert_allclose(find_loud_spans(read_all(path, RATE)[0], RATE), [[4, 5]], atol=0.04)


def test_avi_audio_preserves_times(tmp_path):
    path = encode_media(tmp_path / "a.avi", "mp2", [(0, BEEPS)], 44100, video=(0, 5))
    np.testing.assert_allclose(
        find_loud_spans(read_all(path, RATE)[0], RATE), [[1, 2], [4, 5]], atol=0.04
    )


def test_transport_stream_may_add_a_stream_midway(tmp_path):
    first = encode_media(tmp_path / "a.ts", "mp2", [(1, make_tone(9, 48000))], 48000)
    more = {"mpegts_start_pid": "300"}
    second = encode_media(
        tmp_path / "b.ts", "mp2", [(10, make_tone(1, 48000))], 48000, options=more
    )
    first.write_bytes(first.read_bytes() + second.read_bytes())
    assert read_all(first, RATE)[1].seconds >= 9


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.caf"])
def test_audio_path_selects_channel(tmp_path, name):
    path = write_audio(tmp_path / name, NOISE[:, :2])
    audio_path = pickle.loads(pickle.dumps(AudioPath(path, channel=2)))
    np.testing.assert_array_equal(read_all(audio_path, RATE)[0], NOISE[:, 1] / 2**15)
    assert (os.fspath(audio_path), "channel=2" in repr(audio_path)) == (str(path), True)
    with pytest.raises(AudioError, match=f"{name}: it has no channel 3, only 2"):
        read_all(AudioPath(path, channel=3), RATE)
    with pytest.raises(InputError, match="channel must be an integer of at least 1"):
        AudioPath(path, channel=0)


def test_audio_path_selects_track(tmp_path):
    path = tmp_path / "a.mkv"
    with av.open(path, "w") as container:
        tracks = [container.add_stream("pcm_s16le", rate=RATE, layout="mono") for _ in range(2)]
        tracks[1].disposition = av.stream.Disposition.default
        for track, samples in zip(tracks, NOISE.T.copy(), strict=False):
            frame = av.AudioFrame.from_ndarray(samples[np.newaxis], "s16", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            container.mux(track.encode(frame))
    for track, column in [(None, 1), (1, 0), (2, 1)]:
        samples, _ = read_all(AudioPath(path, track=track), RATE)
        np.testing.assert_array_equal(samples, NOISE[:, column] / 2**15)
    with pytest.raises(AudioError, match="no audio track 3, only 2"):
        probe_recording(AudioPath(path, track=3))


def test_narrow_bandwidth_gives_warning(tmp_path):
    def read_warnings(name, samples, rate, bandwidth=8000):
        return read_all(write_audio(tmp_path / name, samples, rate), RATE, fmax=bandwidth)[1].notes

    noise = np.random.default_rng(0).normal(0, 0.05, 12 * RATE)
    phone = soxr.resample(noise[: 12 * 8000], 8000, RATE)
    assert "above about 4 kHz" in read_warnings("a.wav", noise[:800], 8000)[0]
    for name in ("a.wav", "a.mp3"):
        assert re.search(
            r"above about (3\.[5-9]|4(\.[0-5])?) kHz", read_warnings(name, phone, RATE)[0]
        )
    rumble = np.cumsum(noise) - np.convolve(np.cumsum(noise), np.ones(99) / 99, "same")
    assert (
        read_warnings("a.wav", phone, RATE, bandwidth=4500)
        == read_warnings("a.wav", noise, 12000)
        == ()
    )
    for samples in (noise, rumble / 20, make_tone(12, RATE), 0 * noise):
        assert read_warnings("a.wav", samples, RATE) == ()


def test_gaps_in_a_video_become_silence(tmp_path):
    parts = [(10, make_tone(1, RATE)), (13, make_tone(1, RATE)), (14.2, make_tone(1, RATE))]
    path = encode_media(tmp_path / "a.mkv", "pcm_s16le", parts, RATE, video=(10, 16))
    spans = find_loud_spans(read_all(path, RATE, block_samples=3000)[0], RATE)
    np.testing.assert_allclose(spans, [[0, 1], [3, 4], [4.2, 5.2]], atol=0.011)


@pytest.mark.parametrize("second_starts_at", [0, 2])
def test_layout_and_rate_may_change_midway(tmp_path, second_starts_at):
    def encode_part(name, start, rate, layout, channels):
        samples = np.concatenate([np.zeros(rate // 2), make_tone(1, rate), np.zeros(rate // 2)])
        parts = [(start + 1, np.tile(samples[:, None], channels))]
        video = (start + 1, start + 3)
        return encode_media(
            tmp_path / name, "aac", parts, rate, layout=layout, video=video
        ).read_bytes()

    path = tmp_path / "joined.ts"
    path.write_bytes(
        encode_part("a.ts", 0, 48000, "stereo", 2)
        + encode_part("b.ts", second_starts_at, 32000, "mono", 1)
    )
    samples, _ = read_all(path, RATE)
    np.testing.assert_allclose(find_loud_spans(samples, RATE), [[0.5, 1.5], [2.5, 3.5]], atol=0.1)
    assert [samples[t * RATE :][:999].max() for t in (1, 3)] == pytest.approx([0.5] * 2, abs=0.05)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.wav", {}), ("a.wav", {"format": "RF64"}), ("a.w64", {}), ("a.aiff", {}), ("a.flac", {})],
)
def test_truncated_file_is_read_with_warning(tmp_path, name, options):
    path = write_audio(tmp_path / name, **options)
    os.truncate(path, path.stat().st_size // 2 + 1)
    samples, end = read_all(path, RATE, block_samples=7000)
    assert 1.2 < end.seconds <= 1.5
    np.testing.assert_array_equal(samples, MONO[: len(samples)])
    assert "truncated" in end.notes[0]


def set_declared_sizes(path, riff_size, data_size):
    data = bytearray(path.read_bytes())
    data[4:8], data[40:44] = struct.pack("<I", riff_size), struct.pack("<I", data_size)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("sizes", [(36, 0), (0, 0), (8, 0), (36 + 8000, 8000)])
def test_samples_after_unfinalised_header_are_read_with_warning(tmp_path, sizes):
    path = set_declared_sizes(write_audio(tmp_path / "a.wav"), *sizes)
    samples, end = read_all(path, RATE)
    np.testing.assert_array_equal(samples, MONO)
    assert "header was never finalised" in end.notes[0]
    assert probe_recording(path).seconds == pytest.approx(3, abs=0.01)


def test_placeholder_size_and_id3_tag_give_no_warning(tmp_path):
    piped = set_declared_sizes(write_audio(tmp_path / "piped.wav"), 2**32 - 1, 2**32 - 1)
    tagged = write_audio(tmp_path / "tagged.wav")
    tagged.write_bytes(tagged.read_bytes() + b"ID3\x03" + bytes(4000))
    for path in (piped, tagged):
        samples, end = read_all(path, RATE)
        np.testing.assert_array_equal(samples, MONO)
        assert end.notes == ()


def test_flac_of_unknown_length_is_read_completely(tmp_path):
    path = write_audio(tmp_path / "a.flac")
    data = bytearray(path.read_bytes())
    data[22:26] = bytes(4)  # the low 32 bits of STREAMINFO's sample count
    path.write_bytes(data)
    samples, end = read_all(path, RATE, block_samples=7000)
    np.testing.assert_array_equal(samples, MONO)
    assert (end.notes, probe_recording(path).seconds) == ((), pytest.approx(3))


@pytest.mark.parametrize(
    ("name", "create_file", "cause"),
    [
        ("gone.wav", lambda path: None, "No such file"),
        ("zero.wav", lambda path: path.touch(), "empty"),
        ("directory.wav", lambda path: path.mkdir(), "directory"),
        ("text.wav", lambda path: path.write_text("hello " * 99), "not audio"),
        ("text.mp3", lambda path: path.write_text("hello " * 99), "not audio"),
        ("header.wav", lambda path: write_audio(path, np.zeros(0)), "no samples"),
        ("nan.wav", lambda path: write_audio(path, [0.0, np.nan], subtype="FLOAT"), "NaN"),
        ("inf.wav", lambda path: write_audio(path, [0.0, np.inf], subtype="FLOAT"), "infinite"),
        ("slow.wav", lambda path: write_audio(path, rate=1), "sample rate"),
        ("fast.wav", lambda path: write_audio(path, rate=3_000_000), "to 2,000,000 Hz"),
        ("wide.wav", lambda path: write_audio(path, np.zeros((9, 257))), "limit is 256"),
        ("wide.aiff", lambda path: write_audio(path, np.zeros((9, 257))), "limit is 256"),
        (
            "long.wav",
            lambda path: write_audio(path, [0.0] * 150_000 + [np.nan], subtype="FLOAT"),
            "NaN",
        ),
        ("nan.caf", lambda path: write_audio(path, [0.0, np.nan] * 99, subtype="FLOAT"), "NaN"),
        ("mute.mp4", lambda path: encode_media(path, None, [], 0, video=(0, 1)), "no audio track"),
    ],
)
def test_invalid_file_error_includes_path_and_cause(tmp_path, name, create_file, cause):
    create_file(tmp_path / name)
    with pytest.raises(AudioError, match=f"{name}: .*{cause}"):
        read_all(tmp_path / name, RATE)


@pytest.mark.parametrize(("samples", "cause"), [([], "no samples"), ([0.0, np.nan], "NaN")])
def test_invalid_array_error_includes_cause(samples, cause):
    with pytest.raises(AudioError, match=cause):
        read_all((np.array(samples), RATE), RATE)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid some of these names")
@pytest.mark.parametrize("stem", ["Möwe am Strand", "-x", "take:1", "100%d", os.fsdecode(b"\xe4")])
@pytest.mark.parametrize("suffix", [".wav", ".mp3"])
def test_special_characters_in_file_name_are_supported(tmp_path, monkeypatch, stem, suffix):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / f"a{suffix}").rename(stem + suffix)
    assert read_all(stem + suffix, RATE)[1].seconds == 3


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.mp3"])
def test_damaged_file_gives_finite_samples_or_audio_error(tmp_path, name):
    intact = write_audio(tmp_path / name, NOISE[:, :2]).read_bytes()
    rng, decoded_count = np.random.default_rng(0), 0
    for change_count in np.repeat([1, 1, 2, 5, 20], 25):
        data = np.frombuffer(intact, np.uint8).copy()
        indices = rng.integers(rng.choice([200, len(data)]), size=change_count)
        data[indices] = rng.integers(256, size=change_count)
        length = rng.choice([len(data), rng.integers(1, len(data))])
        (tmp_path / name).write_bytes(data[:length].tobytes())
        with suppress(AudioError):
            assert np.isfinite(read_all(tmp_path / name, RATE)[0]).all()
            decoded_count += 1
    assert decoded_count >= 15


def test_concurrent_reads_match_serial_reads(tmp_path):
    paths = [write_audio(tmp_path / name) for name in ("a.wav", "a.flac", "a.mp3", "a.ogg")] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda path: read_all(path, 11025)[0], paths))
    for path, samples in zip(paths, results, strict=True):
        np.testing.assert_array_equal(samples, read_all(path, 11025)[0])


def test_real_files_are_read_to_declared_length(shared):
    files = find_audio(shared / "data/formats")
    assert len(files) == len(list((shared / "data/formats").iterdir()))
    for name, path in files:
        samples, end = read_all(path, RATE)
        assert len(samples) / RATE == pytest.approx(probe_recording(path).seconds, abs=0.05), name
        assert end.notes == (), name


def test_file_truncated_during_reading_gives_exact_samples(tmp_path):
    samples = np.random.default_rng(0).uniform(-1, 1, 400_001).astype(np.float32)
    soundfile.write(path := tmp_path / "a.wav", samples, 8000, "FLOAT")
    np.testing.assert_array_equal(np.concatenate(list(iter_blocks(path, 8000))), samples)
    blocks = read_blocks(path, 8000, block_samples=100_000)
    first = next(blocks)
    os.truncate(path, path.stat().st_size - 4 * 30_001)
    parts, endings = zip(first, *blocks, strict=True)
    np.testing.assert_array_equal(np.concatenate(parts), samples[:370_000])
    assert "truncated" in endings[-1].notes[0]


@pytest.mark.kernel
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT", "DOUBLE"])
@pytest.mark.parametrize("channel", [None, 3])
def test_long_wav_is_downmixed_across_buffer_boundaries(tmp_path, subtype, channel):
    samples = np.tile(NOISE[:, :3], (2, 1)) / 2**15
    path = write_audio(tmp_path / "a.wav", samples, subtype=subtype)
    actual, _ = read_all(AudioPath(path, channel=channel), RATE)
    np.testing.assert_allclose(actual, samples[:, 2] if channel else samples.mean(1), atol=2**-14)


@pytest.mark.parametrize("index", [0, 70_000, -1])
def test_one_nan_is_found_in_a_long_float_file(tmp_path, index):
    samples = np.zeros(200_003)
    samples[index] = np.nan
    with pytest.raises(AudioError, match="NaN"):
        read_all(write_audio(tmp_path / "a.wav", samples, subtype="FLOAT"), RATE)
