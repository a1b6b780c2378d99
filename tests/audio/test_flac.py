"""The FLAC kernel compared with libFLAC, on files encoded by libFLAC and FFmpeg."""

import io

import av
import numpy as np
import pytest
import soundfile

from aedfast._utils.threads import map_jobs
from aedfast.audio import lossless
from aedfast.audio.lossless import decode_flac
from aedfast.audio.stdin import PipedRecording
from tests.audio.media import read_all

pytestmark = pytest.mark.kernel


def make_varied_samples(channels, n=4999):
    """Tones, noise, silence, clicks, a constant and coarse steps cover every subframe type."""
    rng, t = np.random.default_rng(channels), np.arange(n)[:, np.newaxis]
    tones = sum(0.16 * np.sin(t * rng.uniform(0.01, 2, channels)) for _ in range(6))
    noise = rng.uniform(-1, 0.999, (n, channels))
    shared, first = tones[:, :1] * 0.9, np.arange(channels) == 0
    parts = [tones + noise * 10.0**-k for k in (2, 5)]
    parts += [noise, 0 * noise, noise * (t % 700 == 0), 0 * noise - 0.25, np.round(tones * 32) / 64]
    parts += [shared + noise * 0.02 * mask for mask in (first, ~first, 1)]
    parts += [shared * np.where(first, 1.1, -1.1), (t / n) ** 3 * first]
    return np.concatenate(parts)


def decode_with_kernel(path, max_samples=20_000):
    return np.concatenate([*decode_flac(path, max_samples)])


def assert_matches_libflac(path, **options):
    samples = decode_with_kernel(path, **options)
    expected = soundfile.read(path, dtype=samples.dtype.name, always_2d=True)[0]
    np.testing.assert_array_equal(samples, expected)


@pytest.mark.parametrize("compression_level", [0.0, 0.6, 1.0])
@pytest.mark.parametrize("channels", [1, 2, 3, 8])
@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24"])
def test_decoder_matches_libflac_on_libflac_output(tmp_path, subtype, channels, compression_level):
    soundfile.write(
        tmp_path / "a.flac",
        make_varied_samples(channels),
        22051,
        subtype,
        compression_level=compression_level,
    )
    assert_matches_libflac(tmp_path / "a.flac")


@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize(
    "options",
    [
        {"compression_level": "12", "ch_mode": "mid_side"},
        {"frame_size": "16", "ch_mode": "left_side"},  # frame numbers of three bytes
        {"frame_size": "1001", "ch_mode": "right_side", "lpc_type": "fixed"},
        {"frame_size": "65535", "min_prediction_order": "32", "max_prediction_order": "32"},
    ],
)
def test_decoder_matches_libflac_on_ffmpeg_output(tmp_path, bits, options):
    samples = (make_varied_samples(2) * 2 ** (bits - 1)).astype(f"i{bits // 8}").reshape(1, -1)
    with av.open(tmp_path / "a.flac", "w") as file:
        stream = file.add_stream("flac", 96000, options, layout="stereo", format=f"s{bits}")
        frame = av.AudioFrame.from_ndarray(samples, f"s{bits}", "stereo")
        frame.sample_rate = 96000
        file.mux([*stream.encode(frame), *stream.encode(None)])
    assert_matches_libflac(tmp_path / "a.flac", max_samples=70_000)


@pytest.fixture(scope="module")
def intact_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("flac") / "a.flac"
    soundfile.write(path, make_varied_samples(2, 1500), 16000, compression_level=0.3)
    return path


@pytest.mark.parametrize("n_threads", [1, 3])
@pytest.mark.parametrize("max_samples", [4096, 9000, 10**6])
def test_output_is_independent_of_block_size_and_threads(intact_path, max_samples, n_threads):
    [
        *map_jobs(
            lambda path: assert_matches_libflac(path, max_samples=max_samples),
            [intact_path],
            n_threads,
        )
    ]


def test_damage_never_gives_a_wrong_sample(intact_path):
    data, path = intact_path.read_bytes(), intact_path.with_name("b.flac")
    expected, rng, decoded_count = (
        soundfile.read(intact_path, dtype="int16")[0],
        np.random.default_rng(0),
        0,
    )
    for _ in range(100):
        index, inserted = rng.integers(len(data) // 100, len(data)), rng.bytes(rng.integers(40))
        removed_count = rng.choice([len(inserted), rng.integers(3000)])
        path.write_bytes(data[:index] + inserted + data[index + removed_count :])
        samples = np.concatenate([expected[:0], *decode_flac(path, 9000)])
        np.testing.assert_array_equal(samples, expected[: len(samples)])
        decoded_count += len(samples) > 0
    assert decoded_count >= 60


@pytest.mark.parametrize(("channels", "rate"), [(1, 16000), (2, 44100)])
def test_a_flipped_bit_gives_a_warning_and_silence_at_the_same_time(tmp_path, channels, rate):
    path, rng = tmp_path / "a.flac", np.random.default_rng(0)
    soundfile.write(path, rng.normal(0, 0.01, (30_000, channels)), rate)
    data, (expected, _) = path.read_bytes(), read_all(path, rate)
    headers = [i for i in range(len(data)) if data.startswith(b"\xff\xf8", i)]
    for index in [*rng.integers(headers[0], len(data), 15), *np.add(headers[:6], range(6))]:
        damaged = bytearray(data)
        damaged[index] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        for recording in (path, PipedRecording(io.BytesIO(damaged))):
            samples, end = read_all(recording, rate)
            is_intact = samples == expected[: len(samples)]
            assert len(end.notes) == 1
            assert not samples[~is_intact].any()
            assert is_intact.sum() >= len(expected) - 2 * 4096


@pytest.mark.parametrize("damage", ["truncated", "overwritten", "tagged"])
def test_libsndfile_continues_where_kernel_stops(intact_path, tmp_path, monkeypatch, damage):
    data, path = intact_path.read_bytes(), tmp_path / "a.flac"
    head, tail = data[: len(data) // 2], data[len(data) // 2 :]
    damaged = {
        "truncated": head,
        "overwritten": head + bytes(9) + tail[9:],
        "tagged": data + b"TAG" * 43,
    }
    path.write_bytes(damaged[damage])
    samples, end = read_all(path, 16000)
    assert len(decode_with_kernel(path)) >= 2048
    monkeypatch.setattr(lossless, "decode_flac", lambda *_: [])
    expected, expected_ending = read_all(path, 16000)
    np.testing.assert_array_equal(samples, expected)
    assert end == expected_ending
