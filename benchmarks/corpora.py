"""Audio files and signals for timing. Files are derived from a soundscape mix on first use."""

import io
from itertools import cycle, islice

import numpy as np
import soundfile
import soxr

import aedfast
lazy from tests.audio.media import encode_media

SAMPLE_RATE = 16_000


def generate_noise(seconds, sample_rate=SAMPLE_RATE):
    return np.random.default_rng(0).standard_normal(round(seconds * sample_rate), np.float32) / 10


def list_recordings(mix):
    return sorted(mix.glob("audio/*.wav"))


def read_tags(mix):
    return aedfast.read_labels(mix / "weak.tsv", mix / "audio")


def convert_recordings(mix, directory, suffix, sample_rate, count):
    """Return the paths of the mix's first ``count`` recordings in another format."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for source in list_recordings(mix)[:count]:
        path = directory / f"{source.stem}-{sample_rate}.{suffix}"
        paths.append(path)
        if not path.exists():
            samples = soxr.resample(*soundfile.read(source, dtype="float32"), sample_rate)
            if suffix == "mp4":
                encode_media(path, "aac", [(0, samples)], sample_rate, bit_rate=128_000)
            else:
                soundfile.write(path, samples.clip(-1, 1), sample_rate)
    return paths


def _iter_seconds(mix):
    """Yield the mix as one-second int16 blocks, repeating it indefinitely."""
    for path in cycle(list_recordings(mix)):
        samples, _ = soundfile.read(path, dtype="int16")
        yield from samples[: len(samples) // SAMPLE_RATE * SAMPLE_RATE].reshape(-1, SAMPLE_RATE)


def make_clips(mix, directory, count):
    """Return the paths of ``count`` one-second clips of the mix."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index:06}.wav" for index in range(count)]
    if not paths[-1].exists():
        with io.BytesIO() as file:
            soundfile.write(file, np.zeros(SAMPLE_RATE, np.int16), SAMPLE_RATE, format="WAV")
            header = file.getvalue()[: -2 * SAMPLE_RATE]
        for path, samples in zip(paths, _iter_seconds(mix), strict=False):
            path.write_bytes(header + samples.tobytes())
    return paths


def make_long_file(mix, directory, seconds):
    """Return the path of the mix's recordings, concatenated and repeated to ``seconds``."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{seconds}s.wav"
    if not path.exists():
        with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1, "PCM_16") as file:
            for samples in islice(_iter_seconds(mix), seconds):
                file.write(samples)
    return path
