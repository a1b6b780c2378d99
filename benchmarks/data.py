"""Locations of the benchmark recordings, and the files that are generated from them."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import soundfile

# The arguments of tools/make_soundscapes.py for each mix.
MIXES = {
    "scapes": [],  # 500 recordings, 4 h: for reported accuracy
    "scapes-dev": ["--seed", "1"],  # for tuning
    "scapes-swapped": ["--seed", "3"],  # targets and distractors exchange roles
    "scapes-22h": ["--recordings", "457", "--hours", "22"],  # the paper's size
    "scapes-tiny": ["--recordings", "40", "--hours", "0.1"],  # for smoke tests
}


class MissingDataError(Exception):
    """AEDFAST_SHARED is not set. Benchmarks that need real recordings are then skipped."""


def get_shared_directory():
    """Return the directory that contains data/ and tools/."""
    if not os.environ.get("AEDFAST_SHARED"):
        raise MissingDataError("set AEDFAST_SHARED to the directory of real recordings")
    return Path(os.environ["AEDFAST_SHARED"]).resolve()


def get_dataset_directory(name):
    return get_shared_directory() / "data" / name


def get_generated_directory():
    """Return the directory of generated files: $AEDFAST_SCAPES, or .benchmarks/ in the checkout."""
    directory = Path(os.environ.get("AEDFAST_SCAPES") or Path(__file__).parents[1] / ".benchmarks")
    directory.mkdir(parents=True, exist_ok=True)
    return directory.resolve()


def decode_to_wav(path):
    """Return the path of a float32 WAV copy of a shared recording, which is written on first use.

    The samples are unchanged. Decoding Vorbis takes about as long as scanning it.
    """
    relative_path = path.relative_to(get_shared_directory() / "data").with_suffix(".wav")
    wav_path = get_generated_directory() / "decoded" / relative_path
    if not wav_path.exists():
        wav_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = wav_path.with_suffix(f".{os.getpid()}.tmp")
        samples, sample_rate = soundfile.read(path, dtype="float32")
        soundfile.write(temporary_path, samples, sample_rate, "FLOAT", format="WAV")
        temporary_path.replace(wav_path)
    return wav_path


def make_soundscapes(name="scapes"):
    """Return a directory with audio/, weak.tsv and strong.tsv, which is mixed on first use."""
    directory = get_generated_directory() / name
    if not directory.exists():
        tool = get_shared_directory() / "tools/make_soundscapes.py"
        clips = get_dataset_directory("esc25")
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            mix = Path(temporary_directory, name)
            if name == "scapes-swapped":
                clips = _copy_with_swapped_roles(clips, Path(temporary_directory, "clips"))
            subprocess.run([sys.executable, tool, clips, mix, *MIXES[name]], check=True, stdout=2)
            mix.rename(directory)
    return directory


def _copy_with_swapped_roles(source, destination):
    shutil.copytree(source, destination, copy_function=shutil.copyfile)
    swapped = {"target": "distractor", "distractor": "target"}
    rows = (line.split("\t") for line in (source / "roles.tsv").read_text().splitlines())
    lines = (f"{name}\t{swapped.get(role, role)}\n" for name, role in rows)
    (destination / "roles.tsv").write_text("".join(lines))
    return destination
