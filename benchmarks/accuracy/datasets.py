"""The data sets as lists of examples, and their splits."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import soundfile

import aedfast
from benchmarks import data

N_FOLDS = 5


@dataclass(frozen=True, eq=False)
class Example:
    """One labelled recording. ``events`` is None if it has no timed labels."""

    audio: Path | tuple[np.ndarray, int]
    tags: list[str]
    fold: int | None = None  # from 1
    events: list[aedfast.Event] | None = None


def _read_tables(directory):
    weak = aedfast.read_labels(directory / "weak.tsv", directory / "audio")
    examples = [
        Example(path, tags, int(fold))
        for path, tags, fold in zip(weak.paths, weak.tags, weak.folds, strict=True)
    ]
    if not (directory / "strong.tsv").exists():
        return examples
    strong = aedfast.read_labels(directory / "strong.tsv", directory / "audio")
    events = dict(zip(strong.paths, strong.events, strict=True))
    untimed_list = directory / "untimed.txt"
    untimed = untimed_list.read_text().split() if untimed_list.exists() else []
    return [
        example
        if example.audio.name in untimed
        else replace(example, events=events.get(example.audio) or [])
        for example in examples
    ]


def _decode_examples(examples):
    return [replace(example, audio=data.decode_to_wav(example.audio)) for example in examples]


@cache
def load_soundscapes(name="scapes"):
    return _read_tables(data.make_soundscapes(name))


@cache
def load_tables(name):
    """Load a shared set that has audio/ and weak.tsv, and optionally strong.tsv."""
    return _decode_examples(_read_tables(data.get_dataset_directory(name)))


@cache
def load_class_directories(name):
    labels = aedfast.read_labels(data.get_dataset_directory(name))
    return _decode_examples(map(Example, labels.paths, labels.tags, strict=True))


def select_mix(quick):
    """Quick protocols tune settings, so they never see the mix whose figures are reported."""
    return "scapes-dev" if quick else "scapes"


def load_nips4b(quick=False, seed=0):
    """Load NIPS4B or, with ``quick``, a quarter of its classes that rotates with ``seed``."""
    examples = load_tables("nips4b")
    return subsample_classes(examples, 4, seed) if quick else examples


def load_esc(name):
    """Load esc10 or esc25, where a file name starts with its fold."""
    examples = load_class_directories(name)
    return [replace(example, fold=int(example.audio.name[0])) for example in examples]


def list_recordings(name):
    """Return the sorted, decoded recordings of a shared directory."""
    paths = sorted(data.get_dataset_directory(name).glob("*.ogg"))
    return [data.decode_to_wav(path) for path in paths]


def get_recordings(examples):
    return [example.audio for example in examples]


def get_classes(examples):
    return sorted({tag for example in examples for tag in example.tags})


def select_folds(examples, folds):
    return [example for example in examples if example.fold in folds]


def rotate_folds(offset):
    """Return the fold numbers in cyclic order, starting at fold ``1 + offset``."""
    return [1 + (offset + index) % N_FOLDS for index in range(N_FOLDS)]


def split_folds(examples, quick, seed, n_quick_folds=2):
    """Return the (train, test) pairs of five-fold cross-validation.

    With ``quick`` there is one pair. It trains on ``n_quick_folds`` folds, which rotate with
    ``seed``, and tests on all the others.
    """
    if quick:
        rotations, n_train_folds = [rotate_folds(seed)], n_quick_folds
    else:
        rotations, n_train_folds = map(rotate_folds, range(N_FOLDS)), N_FOLDS - 1
    return [
        (
            select_folds(examples, folds[:n_train_folds]),
            select_folds(examples, folds[n_train_folds:]),
        )
        for folds in rotations
    ]


def take_every(items, stride, seed):
    """Return every ``stride``-th item, from an offset that rotates with ``seed``."""
    return items[seed % stride :: stride]


def subsample_classes(examples, stride, seed):
    """Keep one class in ``stride``, with all its positives and one in ``stride`` of the rest."""
    classes = set(take_every(get_classes(examples), stride, seed))
    negatives = [example for example in examples if classes.isdisjoint(example.tags)]
    sampled_negatives = set(take_every(negatives, stride, seed))
    return [
        replace(
            example,
            tags=[tag for tag in example.tags if tag in classes],
            events=example.events and [event for event in example.events if event.label in classes],
        )
        for example in examples
        if example in sampled_negatives or classes.intersection(example.tags)
    ]


def concatenate_examples(examples):
    """Join recordings of one sample rate into one in-memory example with all their tags."""
    signals = [soundfile.read(example.audio, dtype="float32") for example in examples]
    (sample_rate,) = {sample_rate for _, sample_rate in signals}
    samples = np.concatenate([samples for samples, _ in signals])
    return Example((samples, sample_rate), get_classes(examples))
