"""What ``Detector``'s methods do with labels: read them, train on them, and score against them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from aedfast._utils.numerics import compute_average_precision, count_positives_by_threshold
from aedfast.detection.model import Model
from aedfast.exceptions import InputError
from aedfast.features.fitting import FeatureTrainer
from aedfast.labels.annotations import ANY_CLASS, WHOLE_RECORDING
from aedfast.labels.targets import Tags, Targets
from aedfast.search.archive import Archive
from aedfast.training.adaptation import apply_updates
from aedfast.training.addition import check_addition
from aedfast.training.config import create_config
from aedfast.training.dataset import Example, make_examples
from aedfast.training.index_data import sample_index_backgrounds, use_index_features
from aedfast.training.pipeline import train_model
from aedfast.training.preparation import open_examples, prepare_dataset
from aedfast.training.verdicts import compute_label_fingerprint
from aedfast.types import Float64, Recording


def read_examples(
    targets: Targets,
    classes: Sequence[str],
    recordings: Any,
    tags: Tags | None,
    events: Any = None,
    unchecked: Any = None,
    groups: Any = None,
) -> list[Example]:
    """Read labels in any of ``fit``'s forms. ``classes`` are the names that are already known."""
    tags, blank_cells = targets.convert_to_tags(
        list(tags) if isinstance(tags, Iterator) else tags, classes
    )
    if blank_cells and unchecked is not None:
        raise InputError("give unchecked classes either as NaN in the matrix, or as unchecked")
    return make_examples(recordings, tags, events, blank_cells or unchecked, groups, classes)


def mask_parent_tags(examples: Sequence[Example], parents: Collection[str]) -> list[Example]:
    """A parent's tag does not say which child is present, so it implies no absence."""
    return [
        example
        if example.unchecked or example.tags.isdisjoint(parents)
        else replace(example, unchecked={ANY_CLASS: [WHOLE_RECORDING]})
        for example in examples
    ]


def fit_model(
    method: str,
    options: Mapping[str, Any],
    seed: int,
    examples: Sequence[Example],
    backgrounds: Sequence[Recording],
    archive: Archive | None,
    previous: Model | None,
    fitter: FeatureTrainer,
) -> Model:
    """Train a model, or add classes to ``previous``, whose adapted classes stay adapted."""
    config = create_config(method, options, seed, bool(backgrounds))
    base, updates = (previous.prior, previous.updates) if previous else (None, ())
    features = base.features if base else None
    if archive:
        config = use_index_features(archive, config, options)
        features = features or archive.features
        archive.check_features(features)
    if base:
        check_addition(base, config)
    examples, background_examples = open_examples(config, examples, backgrounds, fitter)
    features, items = prepare_dataset(config, examples, background_examples, fitter, features)
    if archive:
        items += sample_index_backgrounds(archive, examples, config.create_rng(9))
    model = train_model(config, features, items, base, fitter.progress)
    if not base:  # Added classes leave the others without these labels.
        fingerprints = np.array([*map(compute_label_fingerprint, examples)], np.int64)
        model = replace(model, label_fingerprints=np.setdiff1d(fingerprints, 0))
    return apply_updates(model, updates)


def compute_mean_average_precision(
    examples: Sequence[Example], logits: Mapping[str, Float64]
) -> float:
    """Average over the tagged classes. ``logits`` has one value per example for each known one."""
    if not (classes := sorted({name for example in examples for name in example.tags})):
        raise InputError("no recording has a tag, so there is nothing to score")
    labels = np.array([example.get_recording_labels(classes) for example in examples])
    precisions = []
    for name, column in zip(classes, labels.T, strict=True):
        scores = logits.get(name, np.zeros(len(examples)))[column != 0]
        counts = count_positives_by_threshold(column[column != 0] > 0, scores)
        precisions.append(compute_average_precision(*counts))
    return float(np.mean(precisions))
