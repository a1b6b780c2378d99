"""Divides the training recordings into the bags of a multiple-instance problem."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from aedfast._utils.numerics import encode_groups
from aedfast.exceptions import InputError
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.mil.problem import MILProblem
from aedfast.training.dataset import (
    POINT_RADIUS_SECONDS,
    ExampleFeatures,
    TernaryLabels,
    find_constant_runs,
)
from aedfast.types import Float32

WINDOW_QUANTILE = 0.95  # Of the lengths of positive bags.
DEFAULT_WINDOW_SECONDS = 30.0  # For a set in which every positive bag is too long.


class Bag(NamedTuple):
    """``example_index`` is -1 for a bag that a base model kept from its own training."""

    rows: Float32
    labels: TernaryLabels
    example_index: int
    augmented_rows: tuple[Float32, ...] = ()


def get_tagged_classes(items: Sequence[ExampleFeatures], known: Sequence[str] = ()) -> list[str]:
    """Return the classes that have a positive example, apart from the ``known`` ones."""
    if classes := sorted({name for item in items for name in item.example.tags} - set(known)):
        return classes
    missing = "a class that the model lacks" if known else "a tag"
    raise InputError(f"no recording with sound in it has {missing}, so there is nothing to learn")


def make_bags(
    items: Sequence[ExampleFeatures],
    classes: Sequence[str],
    features: SegmentFeatureExtractor,
    window: int | None = None,
    max_length: float = np.inf,
) -> tuple[list[Bag], int]:
    """Return the bags, and the window: a length that nearly all positive bags stay within.

    A recording is split wherever its timed labels change. Negative bags are also split to the
    window's length, or else length would predict the label. Positive bags of more than
    ``max_length`` rows stay whole, and do not influence the window.
    """
    parts = [
        bag
        for index, item in enumerate(items)
        for bag in _split_example(item, index, classes, features)
    ]
    lengths = [len(bag.rows) for bag in parts if bag.labels.max() > 0]
    lengths = [length for length in lengths if length <= max_length]
    lengths = lengths or [round(DEFAULT_WINDOW_SECONDS / features.step_seconds)]
    window = window or int(np.quantile(lengths, WINDOW_QUANTILE, method="higher"))
    bags = []
    for bag in parts:
        count = 1 if bag.labels.max() > 0 else max(1, round(len(bag.rows) / window))
        versions = [rows for rows in (bag.rows, *bag.augmented_rows) if len(rows) >= count]
        for rows, *augmented in zip(*(np.array_split(v, count) for v in versions), strict=True):
            bags.append(bag._replace(rows=rows, augmented_rows=tuple(augmented)))
    return bags, window


def make_problem(
    bags: Sequence[Bag], items: Sequence[ExampleFeatures], classes: Sequence[str]
) -> MILProblem:
    """Return the problem of a single fit to all the bags."""
    labels = np.array([bag.labels for bag in bags])
    if len(columns := np.flatnonzero(~(labels < 0).any(0))):
        raise InputError(f"no recording is known to be without {classes[columns[0]]!r}; add some")
    indices = [bag.example_index for bag in bags]
    is_synthetic = np.array([*(item.example.kind == "synthetic" for item in items), False])
    return MILProblem(
        [bag.rows for bag in bags],
        labels > 0,
        np.abs(labels).astype(np.float64),
        np.ones((1, len(bags)), bool),
        encode_groups([*(item.example.group for item in items), None])[indices],
        allow_smaller_model=True,
        n_synthetic=int(is_synthetic[indices].sum()),
        augmented_bags=[bag.augmented_rows for bag in bags],
    )


def _split_example(
    item: ExampleFeatures, index: int, classes: Sequence[str], features: SegmentFeatureExtractor
) -> Iterator[Bag]:
    recording_labels = item.example.get_recording_labels(classes)
    if item.example.events is None:
        yield Bag(item.rows, recording_labels, index, item.augmented_rows)
        return
    labels = item.compute_step_labels(classes, features)
    parts = {(start, stop): labels[start].copy() for start, stop in find_constant_runs(labels)}

    def add_positive_bag(start: int, stop: int, column: int) -> None:
        parts.setdefault((start, stop), np.zeros_like(recording_labels))[column] = 1

    # A point label or an untimed tag says that the sound is somewhere in an interval: one more bag.
    onsets, offsets = item.get_step_times(features)
    covered_rows = np.where(labels.max(0) > 0, 0, -1)  # per class, the end of its last such bag
    for onset, offset, name, _ in sorted(item.example.events):
        if onset == offset and name in classes:
            start, row = offsets.searchsorted(
                [onset - POINT_RADIUS_SECONDS, onset], "right"
            ).tolist()
            stop, column = (
                int(onsets.searchsorted(onset + POINT_RADIUS_SECONDS)),
                classes.index(name),
            )
            if start < stop and row >= covered_rows[column]:
                add_positive_bag(start, stop, column)
                covered_rows[column] = stop
    for column in np.flatnonzero((recording_labels > 0) & (covered_rows < 0)).tolist():
        possible = np.flatnonzero(labels[:, column] >= 0).tolist() or [0, len(labels) - 1]
        add_positive_bag(possible[0], possible[-1] + 1, column)
    for (start, stop), bag_labels in parts.items():
        if bag_labels.any():
            yield Bag(item.rows[start:stop], bag_labels, index)
