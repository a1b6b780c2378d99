"""Training, from start to finish.

``prepare_dataset`` turns recordings into features, and ``train_model`` runs the ``STAGES`` on them.
They are separate so that cross-validation can train several models on one dataset.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from aedfast._parallel.cache import compute_fingerprint
from aedfast._parallel.mapping import Progress
from aedfast._utils.threads import map_jobs
from aedfast.detection.localizer.parameters import EventLocalizer
from aedfast.detection.model import Calibration, Model
from aedfast.exceptions import AedfastWarning
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.features.filterbank.extractor import FilterBankExtractor
from aedfast.labels.annotations import ANY_CLASS
from aedfast.training.addition import merge_models
from aedfast.training.backgrounds import filter_noisy_negatives, measure_background_rates
from aedfast.training.bags import get_tagged_classes
from aedfast.training.bands import compute_band_masks, estimate_bands
from aedfast.training.calibration import (
    OutOfFoldScores,
    allow_for_distance,
    find_imprecise_classes,
    fit_calibration,
    fit_step_thresholds,
    has_holdout,
    raise_above_noise,
)
from aedfast.training.classifier import CrossFittedClassifier, fit_classifier
from aedfast.training.config import TrainingConfig
from aedfast.training.dataset import ExampleFeatures
from aedfast.training.localizer.annotations import AnnotatedFrames, annotate_frames
from aedfast.training.localizer.fitting import fit_localizer
from aedfast.training.partial_labels import mask_unannotated_events
from aedfast.training.synthetic import SyntheticNoise
from aedfast.types import Float32, Float64, Mask


@dataclass
class TrainingState:
    """What the stages have produced so far. ``base`` is the model that classes are added to."""

    config: TrainingConfig
    features: SegmentFeatureExtractor
    items: Sequence[ExampleFeatures]
    classes: list[str]
    base: Model | None
    notes: list[str] = field(default_factory=list)
    bands: Float64 | None = None
    feature_masks: Float32 | None = None
    mel_masks: Float32 | None = None
    classifier: CrossFittedClassifier = field(init=False)
    scores: list[list[OutOfFoldScores]] = field(init=False)  # per item
    step_scores: list[Float32] = field(init=False)  # per item, for the localizer
    calibration: Calibration = field(init=False)
    localizer: EventLocalizer | None = None

    @property
    def uses_localizer(self) -> bool:
        """Classes that are added to a model without a localizer get none either."""
        is_possible = self.features.mel_extractor and not (self.base and not self.base.localizer)
        return bool(is_possible and self.config.heuristics.localizer)

    def add_warning(self, message: str, is_affected: Mask | None = None) -> None:
        """Warn, and store the message in the model. It ends with the affected classes, if any."""
        if is_affected is not None:
            if not is_affected.any():
                return
            message += ": " + ", ".join(np.compress(is_affected, self.classes))
        self.notes.append(message)
        warnings.warn(message, AedfastWarning, stacklevel=2)


def mask_partial_labels(state: TrainingState) -> None:
    config = state.config
    if not config.heuristics.partial_labels:
        return
    is_forced = config.unmarked == "unknown"
    rng = config.create_rng(2)
    state.items, counts = mask_unannotated_events(state.items, state.features, is_forced, rng)
    if counts:
        summary = ", ".join(f"{count:,} like {name}" for name, count in counts.items())
        remedy = "" if is_forced else ". If every call is marked, say so with unmarked=absent"
        state.add_warning(
            f"unmarked intervals that resemble marked ones were left out: {summary}{remedy}"
        )


def find_frequency_bands(state: TrainingState) -> None:
    """Bands that the user has set apply to all classes, and replace these."""
    features, analysis = state.features, state.config.analysis
    if not (mel := features.mel_extractor):
        return
    state.bands = np.tile([float(mel.fmin), mel.fmax], (len(state.classes), 1))
    is_free = analysis.fmin is None and analysis.fmax is None
    if (
        state.config.heuristics.frequency_bands
        and is_free
        and isinstance(features, FilterBankExtractor)
    ):
        state.bands = estimate_bands(state.items, state.classes, mel)
        examples = (item.example for item in state.items if item.example.tags)
        examples = (example for example in examples if example.is_user_provided)
        labels = np.array([example.get_recording_labels(state.classes) for example in examples])
        compute_masks = partial(compute_band_masks, state.bands, (labels < 0).sum(0), mel=mel)
        state.feature_masks = compute_masks(features.column_ranges)
        edges = np.linspace(0, 1, mel.n_mels + 1)
        state.mel_masks = compute_masks(np.c_[edges[:-1], edges[1:]])


def filter_backgrounds(state: TrainingState) -> None:
    has_backgrounds = any(item.example.kind == "background" for item in state.items)
    if not (has_backgrounds and state.config.heuristics.background_filtering):
        return
    state.items, fractions = filter_noisy_negatives(
        state.items, state.classes, state.features, state.feature_masks, state.config.classifier
    )
    if fractions:
        summary = ", ".join(f"{name} ({fraction:.1%})" for name, fraction in fractions.items())
        state.notes.append(
            "parts of the backgrounds may hold a class, and were not learned as its negatives: "
            + summary
        )


def train_classifier(state: TrainingState) -> None:
    state.classifier = fit_classifier(
        state.config, state.items, state.classes, state.features, state.feature_masks, state.base
    )


def score_out_of_fold(state: TrainingState) -> None:
    def score_item(index: int) -> tuple[list[OutOfFoldScores], Float32]:
        scorer, rows = state.classifier.project_item(index)
        is_needed = (
            state.items[index].example.kind in ("user", "synthetic") and state.uses_localizer
        )
        step_scores = scorer.score_rows(rows) if is_needed else rows[:0].copy()
        return state.classifier.score_recording(index, scorer, rows), step_scores

    scores, step_scores = zip(*map_jobs(score_item, range(len(state.items))), strict=True)
    state.scores, state.step_scores = list(scores), list(step_scores)


def calibrate_tags(state: TrainingState) -> None:
    classifier = state.classifier
    state.calibration = fit_calibration(
        [entry for entries in state.scores for entry in entries],
        state.config.precision,
        classifier.score_unknown_classes(),
        classifier.open_set_weight,
    )
    if state.config.heuristics.distance_allowance and state.config.precision is None:
        state.calibration = allow_for_distance(state.calibration)


def calibrate_events(state: TrainingState) -> None:
    """Fit the localizer, or else the thresholds for events in whole steps."""
    config, classifier, mel = state.config, state.classifier, state.features.mel_extractor
    if not (mel and state.uses_localizer):
        radius = config.postprocessing.get_smoothing_radius(state.features.step_seconds)
        steps, labels = classifier.sample_step_scores(radius)
        state.calibration = fit_step_thresholds(state.calibration, steps, labels, config.precision)
        return
    recordings: list[AnnotatedFrames] = []
    noise_scores = np.full(len(state.classes), -np.inf, np.float32)
    for item, scores, fold in zip(state.items, state.step_scores, classifier.folds, strict=True):
        if item.frames is not None:
            recordings.append(
                annotate_frames(item, state.features, state.classes, scores, int(fold))
            )
        elif item.example.kind == "synthetic":
            noise_scores = np.maximum(noise_scores, scores.max(0))
    state.localizer, state.calibration = fit_localizer(
        mel, recordings, noise_scores, state.calibration, state.mel_masks, config
    )


def raise_thresholds_above_noise(state: TrainingState) -> None:
    windows = [
        entries[0].windows
        for item, entries in zip(state.items, state.scores, strict=True)
        if isinstance(item.example.audio, SyntheticNoise) and item.example.audio.is_plain
    ]
    if windows and state.config.heuristics.noise_floor:
        state.calibration = raise_above_noise(state.calibration, windows)


def report_limitations(state: TrainingState) -> None:
    """Say which thresholds and figures rest on no held-out data, and why."""
    scores, precision = (
        [entry for entries in state.scores for entry in entries],
        state.config.precision,
    )
    state.add_warning(
        "one group has all the examples for or against these classes, so single recordings were "
        "held out, and the figures and thresholds hold for those sites only",
        state.classifier.is_confined,
    )
    labels = np.array([entry.labels * entry.is_held_out for entry in scores])
    lacks_positives = ~(labels > 0).any(0) | (not has_holdout(scores))
    state.add_warning(
        "no recording of these classes could be held out, so they have no AP, and their thresholds "
        "are not tested. Give each at least two recordings",
        lacks_positives,
    )
    state.add_warning(
        "no labelled recording without these classes could be held out, so they have no AP, and "
        "their thresholds rest on backgrounds or synthetic noise. Add "
        "recordings that are labelled as empty",
        np.isnan(state.calibration.average_precision) & ~lacks_positives,
    )
    if not any(item.example.has_real_negatives for item in state.items):
        state.notes.append(
            "every recording has a tag, so the figures rest on no real negatives, and say only "
            "how well the classes are told apart. Add backgrounds, or recordings with no tag"
        )
    if precision is not None and has_holdout(scores):
        is_imprecise = find_imprecise_classes(state.calibration, scores, precision)
        state.add_warning(
            f"held-out recordings do not reach precision {precision:g} for", is_imprecise
        )


STAGES: tuple[Callable[[TrainingState], None], ...] = (
    mask_partial_labels,
    find_frequency_bands,
    filter_backgrounds,
    train_classifier,
    score_out_of_fold,
    calibrate_tags,
    calibrate_events,
    raise_thresholds_above_noise,
    report_limitations,
)


def train_model(
    config: TrainingConfig,
    features: SegmentFeatureExtractor,
    items: Sequence[ExampleFeatures],
    base: Model | None = None,
    progress: Progress | None = None,
) -> Model:
    """Learn from the labels. With ``base``, learn only the new classes and add them to it."""
    known = base.classes if base else ()
    items = sorted(items, key=lambda item: item.example.kind == "synthetic")
    state = TrainingState(config, features, items, get_tagged_classes(items, known), base)
    mentioned = {name for item in items for name in item.example.unchecked}
    if untagged := sorted(mentioned - {*state.classes, *known, ANY_CLASS}):
        message = f"left out, since no recording is tagged with them: {', '.join(untagged)}"
        warnings.warn(message, AedfastWarning, stacklevel=2)
    for index, stage in enumerate(STAGES):
        if progress:
            progress("Learning", index, len(STAGES))
        stage(state)
    if progress:
        progress("Learning", len(STAGES), len(STAGES))
    examples = [item.example for item in items if item.example.is_user_provided]
    # A fingerprint is zero for a file that only a cluster's workers can read.
    fingerprints = np.array([compute_fingerprint(example.audio) for example in examples], np.int64)  # type: ignore[arg-type]
    model = Model(
        config.method_name,
        config.settings,
        tuple(state.classes),
        features,
        state.classifier.scorer,
        state.classifier.window,
        state.calibration,
        config.postprocessing,
        len(examples),
        float(sum(example.seconds for example in examples)),
        tuple(state.notes),
        np.unique(fingerprints) if fingerprints.all() else None,
        state.localizer,
        state.bands,
    )
    model = replace(model, background_rates=measure_background_rates(model, items))
    return merge_models(base, model) if base else model
