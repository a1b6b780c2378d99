"""Turns the training recordings into features, and adds mixtures, noise and augmented copies."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from aedfast._serialization.arrays import RowSpool
from aedfast.exceptions import AedfastWarning, InputError
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.features.fitting import FeatureTrainer, read_segments
from aedfast.features.segments import Segments
from aedfast.methods import METHODS
from aedfast.training.augmentation import add_augmented_copies
from aedfast.training.config import TrainingConfig
from aedfast.training.dataset import Example, ExampleFeatures
from aedfast.training.mixing import make_mixtures
from aedfast.training.synthetic import make_synthetic_examples
from aedfast.types import Recording

MAX_WARNINGS = 8
MIN_REAL_NEGATIVES = 5  # With fewer, every method gets synthetic ones.


def open_examples(
    config: TrainingConfig,
    examples: Sequence[Example],
    backgrounds: Sequence[Recording],
    fitter: FeatureTrainer,
) -> tuple[list[Example], list[Example]]:
    """Return the readable examples, and the backgrounds as examples. Those must all be readable."""
    opened = fitter.probe_recordings(examples)
    durations = [
        example.seconds for example in opened if example.tags and not example.has_durations
    ]
    max_seconds = config.method.max_clip_seconds
    if max_seconds and durations and np.median(durations) > max_seconds:
        suitable = ", ".join(
            name for name, method in METHODS.items() if not method.max_clip_seconds
        )
        _emit_warning(
            f"{config.method_name} takes every non-silent frame as an example of its recording's "
            f"tags, so it needs clean clips or timed labels. These recordings typically last "
            f"{np.median(durations):.0f} s and have only tags, which suits: {suitable}"
        )
    negatives = [
        Example(audio, group=("background", index), kind="background", index=index)
        for index, audio in enumerate(backgrounds)
    ]
    return opened, fitter.probe_recordings(negatives) if negatives else []


def prepare_dataset(
    config: TrainingConfig,
    examples: Sequence[Example],
    backgrounds: Sequence[Example],
    fitter: FeatureTrainer,
    features: SegmentFeatureExtractor | None = None,
) -> tuple[SegmentFeatureExtractor, list[ExampleFeatures]]:
    """Take opened examples. Fit ``features`` unless they are given, and extract them."""
    heuristics, recipe = config.heuristics, config.feature_config
    front = (
        features.frame_extractor
        if features
        else config.analysis.create_frame_extractor(recipe, [*examples, *backgrounds])
    )
    mixtures = []
    # Labelled negatives mean that the examples are field recordings already.
    is_clean = not any(example.has_real_negatives for example in examples)
    if backgrounds and heuristics.mixing and (is_clean or not heuristics.background_filtering):
        mixtures = make_mixtures(examples, backgrounds, front.sample_rate, config.seed)
    # Backgrounds that may be set aside must not influence the features.
    unfiltered = [] if heuristics.background_filtering else [*backgrounds, *mixtures]
    features = features or fitter.fit_features(
        recipe, front, [*examples, *unfiltered], config.create_rng(0)
    )
    seconds = float(np.median([example.seconds for example in (*examples, *unfiltered)]))
    examples = [*examples, *backgrounds, *mixtures]

    noise_count = config.n_synthetic
    if noise_count is None:
        lacks_negatives = (
            sum(example.has_real_negatives for example in examples) < MIN_REAL_NEGATIVES
        )
        noise_count = config.method.n_synthetic * (heuristics.synthetic_noise or lacks_negatives)
    melody_count = noise_count // 4 * heuristics.synthetic_melodies
    examples += make_synthetic_examples(
        noise_count, melody_count, seconds, front.sample_rate, config.seed
    )

    items = extract_features(examples, features, fitter)
    if heuristics.augmentation and features.mel_extractor:
        items = add_augmented_copies(items, features, fitter, config.create_rng(3))
    return features, items


def extract_features(
    examples: Sequence[Example], features: SegmentFeatureExtractor, fitter: FeatureTrainer
) -> list[ExampleFeatures]:
    """Return the features of the examples that are not digital silence. They are held on disk."""
    read, kept = partial(read_segments, features, fitter.cache), []
    notes: list[str] = []
    mel = features.mel_extractor
    with RowSpool(features.width, 0) as rows, RowSpool(mel.width if mel else 1, 0) as frames:
        for example, segments in fitter.map_readable("Analysing", read, examples):
            if example.is_user_provided:
                _check_segments(example, segments)
                notes.extend(f"{example.name}: {note}" for note in segments.warnings)
            if segments.is_non_silent.any():
                kept.append((replace(example, seconds=segments.seconds), segments.is_non_silent))
                rows.append(segments.rows[segments.is_non_silent])
                if segments.frames is not None and example.is_user_provided:
                    frames.append(segments.frames)
        row_parts, frame_parts = rows.split_rows(), iter(frames.split_rows())
    for note in notes[:MAX_WARNINGS]:
        _emit_warning(note)
    if count := len(notes[MAX_WARNINGS:]):
        _emit_warning(
            f"there are {count:,} more such notes; the status file of `aedfast tag` has all"
        )
    return [
        ExampleFeatures(
            example, part, mask, next(frame_parts, None) if example.is_user_provided else None
        )
        for (example, mask), part in zip(kept, row_parts, strict=True)
    ]


def _check_segments(example: Example, segments: Segments) -> None:
    if example.tags and not segments.is_non_silent.any():
        tags = ", ".join(sorted(example.tags))
        _emit_warning(
            f"{example.name} is tagged {tags} but holds only digital silence, so it is left out"
        )
    if late := [event for event in example.events or () if event.onset > segments.seconds]:
        raise InputError(
            f"{example.name} lasts {segments.seconds:.2f} s, but {late[0].label!r} is labelled at "
            f"{late[0].onset:g} s. If the times are not this recording's own, give only its tags"
        )


def _emit_warning(message: str) -> None:
    warnings.warn(message, AedfastWarning, stacklevel=3)
