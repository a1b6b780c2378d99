"""Reading audio against the decoders alone, and reading large label tables."""

import csv

import av
import numpy as np
import pytest
import soundfile

import aedfast
from aedfast.audio.reader import read_blocks
from aedfast.audio.source import BLOCK_SAMPLES
from tests.audio.media import encode_media

WITHIN_20_PERCENT = 1 / 1.2
# Each file's sampling frequency, channel count, and its libsndfile subtype or FFmpeg codec.
FILES = {
    "pcm16.wav": (16000, 1, "PCM_16"),
    "pcm16-stereo.wav": (44100, 2, "PCM_16"),
    "pcm24.wav": (48000, 1, "PCM_24"),
    "float.wav": (48000, 1, "FLOAT"),
    "pcm16.aiff": (44100, 2, "PCM_16"),
    "pcm16.flac": (44100, 2, "PCM_16"),
    "mono.mp3": (44100, 1, "MPEG_LAYER_III"),
    "stereo.mp3": (44100, 2, "MPEG_LAYER_III"),
    "vorbis.ogg": (44100, 2, "VORBIS"),
    "opus.webm": (48000, 2, "libopus"),
    "aac.m4a": (44100, 2, "aac"),
    "aac-video.mp4": (48000, 2, "aac"),
    "pcm-video.mov": (48000, 2, "pcm_s16le"),
    "flac-video.mkv": (48000, 2, "flac"),
    "ac3-video.avi": (48000, 2, "ac3"),
    "mp2-video.ts": (48000, 2, "mp2"),
    "wmav2.wma": (44100, 2, "wmav2"),
}


def generate_samples(seconds, sample_rate, n_channels):
    noise = np.random.default_rng(0).normal(0, 0.05, (seconds * sample_rate + 1, n_channels))
    return noise[1:] + noise[:-1]


def read_with_aedfast(path, sample_rate):
    return sum(len(block) for block, _ in read_blocks(path, sample_rate, fmax=sample_rate / 2))


def read_with_libsndfile(path):
    """Read float samples, without a downmix."""
    n_samples = 0
    with soundfile.SoundFile(path) as file:
        while count := len(file.read(BLOCK_SAMPLES, "float32")):
            n_samples += count
    return n_samples


def read_with_ffmpeg(path):
    """Decode frames and discard them, without conversion to arrays."""
    with av.open(path) as container:
        return sum(frame.samples for frame in container.decode(audio=0))


@pytest.mark.parametrize("name", FILES)
def test_reading(compare_speed, select_size, tmp_path, name):
    (sample_rate, n_channels, codec), seconds, path = (
        FILES[name],
        select_size(30, 1),
        tmp_path / name,
    )
    samples = generate_samples(seconds, sample_rate, n_channels)
    if codec.isupper():
        with soundfile.SoundFile(path, "w", sample_rate, n_channels, codec) as file:
            for second in np.split(samples, seconds):
                file.write(second)
    else:
        video = (0, seconds) if "video" in name else None
        encode_media(
            path, codec, [(0, samples)], sample_rate, layout="stereo", video=video, bit_rate=128000
        )
    if codec.startswith(("PCM", "FLOAT")):
        peers = {"libsndfile": lambda: read_with_libsndfile(path)}
    else:
        peers = {"FFmpeg": lambda: read_with_ffmpeg(path)}
    n_samples = compare_speed(
        lambda: read_with_aedfast(path, sample_rate), peers, min_speedup=WITHIN_20_PERCENT
    )
    assert n_samples == pytest.approx(seconds * sample_rate, abs=sample_rate / 10)


def test_reading_one_second_clips(compare_speed, select_size, tmp_path):
    paths = [tmp_path / f"{index}.wav" for index in range(select_size(1000, 3))]
    for path in paths:
        soundfile.write(path, generate_samples(1, 16000, 1), 16000)
    n_samples = compare_speed(
        lambda: sum(read_with_aedfast(path, 16000) for path in paths),
        {"libsndfile": lambda: sum(map(read_with_libsndfile, paths))},
        min_speedup=WITHIN_20_PERCENT,
    )
    assert n_samples == 16000 * len(paths)


@pytest.mark.parametrize("n_rows", [100_000, 1_000_000])
@pytest.mark.parametrize("label_format", ["tags", "timed"])
def test_label_table(compare_speed, select_size, tmp_path, label_format, n_rows):
    n_rows, n_files = select_size(n_rows, 100), select_size(10_000, 10)
    soundfile.write(tmp_path / "0.wav", np.zeros(10_000), 100)
    for index in range(1, n_files):
        (tmp_path / f"{index}.wav").hardlink_to(tmp_path / "0.wav")
    table = tmp_path / "labels.csv"
    with table.open("w") as file:
        file.write(
            "filename,onset,offset,label\n" if label_format == "timed" else "filename,label\n"
        )
        for row in range(n_rows):
            times = f"{row % 89 + 0.125},{row % 89 + 1.5}," if label_format == "timed" else ""
            file.write(f"{row * n_files // n_rows}.wav,{times}class {row % 527}\n")

    def parse_csv():
        with table.open(newline="") as file:
            return list(csv.reader(file))

    labels = compare_speed(
        lambda: aedfast.read_labels(table, tmp_path), {"csv alone": parse_csv}, rounds=2
    )
    assert len(labels.paths) == n_files
