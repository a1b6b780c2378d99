"""Whole commands, on release 0.2.0 and on the checkout's last commit.

Both are built on first use, and each trains its own models. To compare packages that are already
built, set AEDFAST_COMPARE to two directories that contain ``aedfast``, as OLD:NEW.
"""

import os
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

from benchmarks import corpora, data
from benchmarks.corpora import SAMPLE_RATE
from benchmarks.harness import format_duration, format_number, format_table, measure_interleaved
from tools.compare_commits import build_commit

RELEASE_COMMIT = "5348ecf"
HEADER = ["Command", "Release 0.2.0", "Now", "Speed-up", "Times real time"]
N_TRAINING_RECORDINGS = 150
LONG_FILE_SECONDS = 7200


class Installation:
    """A built package, with a temporary working directory for its models."""

    def __init__(self, package_directory):
        self._environment = os.environ | {"PYTHONPATH": str(package_directory)}
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.directory = Path(self._temporary_directory.name)

    def run_command(self, *arguments, stdin=None):
        subprocess.run(
            [sys.executable, "-m", "aedfast", *map(str, arguments)],
            cwd=self.directory,
            env=self._environment,
            stdin=stdin,
            check=True,
            capture_output=True,
        )

    def train_model(self, sample_rate=SAMPLE_RATE):
        """Return the path of a soundscape model at ``sample_rate``, trained on first use."""
        path = self.directory / f"{sample_rate}.aed"
        if not path.exists():
            audio, labels = make_training_set(sample_rate)
            self.run_command("train", audio, "--labels", labels, "-o", path)
        return path

    def detect_events(self, model, *inputs, stdin=None):
        with tempfile.TemporaryDirectory() as directory:
            output_path = Path(directory, "events.tsv")
            self.run_command("detect", model, *inputs, "-o", output_path, stdin=stdin)


def get_directory():
    directory = data.get_generated_directory() / "release"
    directory.mkdir(exist_ok=True)
    return directory


@cache
def get_installations():
    if directories := os.environ.get("AEDFAST_COMPARE"):
        old, new = (Path(directory).resolve() for directory in directories.split(os.pathsep))
    else:
        old, new = (
            build_commit(revision, get_directory()) / "installed"
            for revision in (RELEASE_COMMIT, "HEAD")
        )
    return Installation(old), Installation(new)


def make_training_set(sample_rate):
    """Return the audio directory and the label table."""
    mix, audio = data.make_soundscapes(), get_directory() / str(sample_rate)
    corpora.convert_recordings(mix, audio, "wav", sample_rate, N_TRAINING_RECORDINGS)
    lines = (mix / "weak.tsv").read_text("utf-8").splitlines(True)[: 1 + N_TRAINING_RECORDINGS]
    labels = audio.with_suffix(".tsv")
    labels.write_text("".join(lines).replace(".wav", f"-{sample_rate}.wav"), "utf-8")
    return audio, labels


def make_long_file(suffix, sample_rate=SAMPLE_RATE, n_channels=1):
    """Return a two-hour file. A second channel is the first, attenuated and with an echo."""
    source = corpora.make_long_file(data.make_soundscapes(), get_directory(), LONG_FILE_SECONDS)
    path = get_directory() / f"long-{sample_rate}-{n_channels}.{suffix}"
    if path.exists():
        return path
    resampler = soxr.ResampleStream(SAMPLE_RATE, sample_rate, 1)
    temporary_path = path.with_stem("incomplete")
    with soundfile.SoundFile(temporary_path, "w", sample_rate, n_channels, "PCM_16") as file:
        for block in soundfile.blocks(source, 2**18, dtype="float32"):
            mono = resampler.resample_chunk(block).clip(-1, 1)
            file.write(np.column_stack([mono, 0.7 * mono + 0.2 * np.roll(mono, 999)][:n_channels]))
    return temporary_path.rename(path)


def make_long_mp3():
    """Repeat the frames of two minutes, since encoding two hours is slow."""
    path, excerpt_path = get_directory() / "long.mp3", get_directory() / "excerpt.mp3"
    if not path.exists():
        samples, sample_rate = soundfile.read(make_long_file("flac", 44_100, 2), 120 * 44_100)
        options = {"bitrate_mode": "CONSTANT", "compression_level": 0.65}
        with soundfile.SoundFile(excerpt_path, "w", sample_rate, 2, **options) as file:
            for block in np.array_split(samples, 120):
                file.write(block)
        with av.open(excerpt_path) as container:
            frames = excerpt_path.read_bytes()[next(container.demux()).pos :]
        path.write_bytes(LONG_FILE_SECONDS // 120 * frames)
    return path


def make_class_directories(n_classes):
    """Write four one-second clips per class: a pair of tones in noise."""
    directory, rng = get_directory() / f"{n_classes}-classes", np.random.default_rng(0)
    if (directory / f"{n_classes - 1}/3.wav").exists():
        return directory
    times = np.arange(SAMPLE_RATE)[:, np.newaxis] / SAMPLE_RATE
    for class_index in range(n_classes):
        class_directory = directory / str(class_index)
        class_directory.mkdir(parents=True, exist_ok=True)
        tones = np.sin(2 * np.pi * rng.uniform(200, 7000, 2) * times).sum(1) / 10
        for clip_index in range(4):
            samples = tones + rng.normal(0, 0.05, SAMPLE_RATE)
            soundfile.write(class_directory / f"{clip_index}.wav", samples, SAMPLE_RATE)
    return directory


def compare_installations(title, run, rounds, audio_seconds=None):
    """Return a table row with the times of ``run(installation)``."""
    functions = [partial(run, installation) for installation in get_installations()]
    old, new = measure_interleaved(*functions, rounds=rounds)
    throughput = f"{format_number(audio_seconds / new)}x" if audio_seconds else ""
    return [title, format_duration(old), format_duration(new), f"{old / new:.2f}x", throughput]


def compare_detection(title, paths, sample_rate=SAMPLE_RATE, audio_seconds=None):
    models = {
        installation: installation.train_model(sample_rate) for installation in get_installations()
    }
    return compare_installations(
        title,
        lambda installation: installation.detect_events(models[installation], *paths),
        rounds=5,
        audio_seconds=audio_seconds or sum(soundfile.info(path).duration for path in paths),
    )


def compare_training(title, *inputs, rounds):
    return compare_installations(
        f"`train` on {title}",
        lambda installation: installation.run_command("train", *inputs, "-o", "timed.aed"),
        rounds,
    )


def measure_wav():
    paths = corpora.list_recordings(data.make_soundscapes("scapes-22h"))
    return format_table(HEADER, [compare_detection("22 hours of 16 kHz WAV", paths)])


def measure_high_rate_wav():
    mix, rows = data.make_soundscapes("scapes-22h"), []
    for sample_rate in (44_100, 48_000):
        directory = get_directory() / f"long-{sample_rate}"
        paths = corpora.convert_recordings(mix, directory, "wav", sample_rate, 125)
        title = f"6 hours of {sample_rate / 1000:g} kHz WAV"
        rows.append(compare_detection(title, paths, sample_rate))
    return format_table(HEADER, rows)


def measure_compressed_files():
    paths = {
        "One two-hour FLAC, 16 kHz mono": make_long_file("flac"),
        "One two-hour FLAC, 44.1 kHz stereo": make_long_file("flac", 44_100, 2),
        "One two-hour MP3, 44.1 kHz stereo": make_long_mp3(),
    }
    rows = [
        compare_detection(title, [path], audio_seconds=LONG_FILE_SECONDS)
        for title, path in paths.items()
    ]
    return format_table(HEADER, rows)


def measure_standard_input():
    path = make_long_file("raw")
    models = {installation: installation.train_model() for installation in get_installations()}

    def detect_from_pipe(installation):
        with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as writer:
            arguments = models[installation], "-", "--raw-rate", SAMPLE_RATE
            installation.detect_events(*arguments, stdin=writer.stdout)

    title = "Two hours of raw 16 kHz samples on standard input"
    row = compare_installations(title, detect_from_pipe, 3, LONG_FILE_SECONDS)
    return format_table(HEADER, [row])


def measure_training():
    release, _ = get_installations()
    demo = release.directory / "demo"
    release.run_command("demo", demo)
    rows = [
        compare_training("the demo", demo / "train", "--labels", demo / "labels.csv", rounds=2),
        compare_training("200 classes", make_class_directories(200), rounds=1),
    ]
    return format_table(HEADER, rows)


def measure_many_classes():
    row = compare_training("1,000 classes", make_class_directories(1000), rounds=1)
    return format_table(HEADER, [row])


TABLES = {
    "wav": measure_wav,
    "high_rate_wav": measure_high_rate_wav,
    "compressed": measure_compressed_files,
    "stdin": measure_standard_input,
    "train": measure_training,
    "many_classes": measure_many_classes,
}
