"""Parallel MP3 decoding is bitwise identical to serial decoding."""

from functools import partial

import numpy as np
import pytest
import soundfile

from aedfast._utils.threads import map_jobs
from aedfast.audio import bulk
from tests.audio.media import encode_media, make_tone, read_all


@pytest.fixture(autouse=True)
def segment_sizes(monkeypatch):
    """The sample count of each decoded segment."""
    sizes, decode_segment = [], bulk._decode_segment

    def record_size(*arguments):
        frames = decode_segment(*arguments)
        sizes.append(sum(frame.samples for frame in frames))
        return frames

    monkeypatch.setattr(bulk, "_SEGMENT_FRAMES", 7)
    monkeypatch.setattr(bulk, "_decode_segment", record_size)
    return sizes


def make_bursts(rate, channels):
    """Bursts after quiet make the encoder use its whole bit reservoir."""
    noise = np.random.default_rng(0).normal(0, 0.2, (5 * rate, channels))
    loud, pitch = (make_tone(5, rate, frequency_hz)[:, np.newaxis] for frequency_hz in (3, 700))
    return noise * (loud > 0.4) + pitch * (loud < -0.3)


def assert_parallel_matches_serial(path, rate):
    ((samples, end),) = map_jobs(partial(read_all, rate=rate), [path], 3)
    expected, serial_ending = read_all(path, rate)
    np.testing.assert_array_equal(samples, expected)
    assert end == serial_ending
    return end.notes


@pytest.mark.parametrize("xing", ["1", "0"])
@pytest.mark.parametrize(
    ("rate", "layout", "kilobits"),
    [(32000, "stereo", 320), (48000, "stereo", 32), (24000, "stereo", 8), (8000, "mono", 16)],
)
def test_parallel_decoding_matches_serial_at_constant_bit_rate(
    tmp_path, monkeypatch, segment_sizes, rate, layout, kilobits, xing
):
    monkeypatch.delattr(bulk, "_skip_samples")
    parts, options = (
        [(0, make_bursts(rate, 1 + (layout == "stereo")))],
        {"write_xing": xing},
    )
    path = tmp_path / "a, b.mp3"
    encode_media(path, "mp3", parts, rate, layout=layout, options=options, bit_rate=1000 * kilobits)
    assert assert_parallel_matches_serial(path, rate) == ()
    assert sum(segment_sizes) > 3 * rate


@pytest.mark.parametrize("mode", ["VARIABLE", "CONSTANT"])
@pytest.mark.parametrize(("rate", "channels"), [(22050, 1), (44100, 2)])
def test_parallel_decoding_matches_serial_for_varying_frame_sizes(
    tmp_path, segment_sizes, rate, channels, mode
):
    options = {"bitrate_mode": mode, "compression_level": 0.5}
    soundfile.write(tmp_path / "a.mp3", make_bursts(rate, channels), rate, **options)
    assert_parallel_matches_serial(tmp_path / "a.mp3", rate)
    assert sum(segment_sizes) > 4 * rate


def test_parallel_decoding_matches_serial_for_damaged_files(tmp_path):
    soundfile.write(path := tmp_path / "a.mp3", make_bursts(32000, 1), 32000)
    other, rng = path.read_bytes(), np.random.default_rng(0)
    soundfile.write(path, make_bursts(16000, 2), 16000)
    intact = path.read_bytes()
    damaged = [intact * 2, intact + other, intact[: len(intact) * 2 // 3]]
    for length in (1, 1, 1, 5, 5, 30, 30, 100, 1000, 3000):
        index = rng.integers(500, len(intact))
        damaged.append(intact[:index] + rng.bytes(length) + intact[index + length :])
    for data in damaged:
        path.write_bytes(data)
        assert_parallel_matches_serial(path, 16000)
