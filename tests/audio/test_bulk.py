from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

from aedfast.audio import bulk, ffmpeg
from tests.audio.media import encode_media, read_all

RATE = 16000
NOISE = np.random.default_rng(0).normal(0, 0.1, (6 * RATE, 2))


def assert_bulk_matches_serial(path):
    with ThreadPoolExecutor(1) as pool:
        samples, end = pool.submit(read_all, path, RATE, block_samples=10_000).result()
    expected, serial_ending = read_all(path, RATE, block_samples=10_000)
    np.testing.assert_array_equal(samples, expected)
    assert (end.seconds, end.notes) == (serial_ending.seconds, serial_ending.notes)
    return end.notes


def write_media(path, parts=((0, NOISE),)):
    if path.suffix == ".mp3":
        soundfile.write(path, NOISE, RATE)
        return path
    video, options = (0, 1) if path.suffix == ".mp4" else None, {"movflags": "faststart"}
    return encode_media(path, "aac", parts, RATE, layout="stereo", video=video, options=options)


@pytest.mark.parametrize("name", ["a.mp3", "a.m4a", "a.mp4", "it's [a],b;c=d.mp3"])
def test_intact_files_use_only_bulk_decoding(tmp_path, monkeypatch, name):
    sizes = []

    def record_frame_sizes(*arguments):
        for frame in bulk.decode_in_bulk(*arguments):
            sizes.append(frame.samples)
            yield frame

    monkeypatch.setattr(ffmpeg, "decode_in_bulk", record_frame_sizes)
    monkeypatch.delattr(bulk, "_skip_samples")
    assert assert_bulk_matches_serial(write_media(tmp_path / name)) == ()
    assert sizes[:-1] == [10_000] * 9


@pytest.mark.parametrize("starts", [[2], [0, 7]])
def test_bulk_decoding_preserves_late_start_and_gaps(tmp_path, starts):
    assert_bulk_matches_serial(
        write_media(tmp_path / "a.mp4", [(start, NOISE) for start in starts])
    )


@pytest.mark.parametrize(("rate", "channels"), [(RATE, 1), (32000, 2)])
def test_concatenated_mp3s_may_differ_in_layout_or_rate(tmp_path, rate, channels):
    first, second = write_media(tmp_path / "a.mp3"), tmp_path / "b.mp3"
    soundfile.write(second, NOISE[:, :channels], rate)
    first.write_bytes(first.read_bytes() + second.read_bytes())
    assert_bulk_matches_serial(first)


@pytest.mark.parametrize("name", ["a.mp3", "a.mp4"])
def test_damaged_file_gives_identical_samples_and_warnings(tmp_path, name):
    path, rng = write_media(tmp_path / name), np.random.default_rng(0)
    intact, warnings = path.read_bytes(), []
    for length in (0, 0, 1, 10, 100, 100, 1000, 1000, 3000, 3000):
        index = rng.integers(len(intact) // 4, len(intact) - 3000)
        path.write_bytes(
            intact[:index] + rng.bytes(length) + intact[index + length :] * (length > 0)
        )
        warnings += assert_bulk_matches_serial(path)
    assert warnings
