"""Updates a model from verdicts, without its training audio.

The model before any adaptation is the *prior*. A class's new log-odds are

    gain * prior_logit + offset + weights @ features,

from a logistic regression whose Gaussian prior is centred on a gain of 1 and on zeros. The model
stores the prior and one row of features per verdict, and a class is always fitted to all its
verdicts at once. So a repeated verdict counts once, and a corrected one leaves no trace.

Verdicts are selected by their scores, and not by their labels. That leaves the regression's
probabilities unbiased. It does bias any count over the verdicts, so the threshold is chosen with
weights that undo the selection.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from os import PathLike
from typing import NamedTuple

import numpy as np

from aedfast._parallel.cache import Cache
from aedfast._parallel.mapping import OnError, Progress, map_recordings, skip_failures
from aedfast._utils.linear import Linear
from aedfast._utils.numerics import expit, logit
from aedfast.detection.model import (
    MAX_LOGIT,
    Adaptation,
    Calibration,
    ClassUpdate,
    LearnedVerdicts,
    Model,
)
from aedfast.exceptions import AedfastWarning, InputError
from aedfast.labels.annotations import ANY_CLASS
from aedfast.labels.tables import format_list
from aedfast.mil.scorers import CorrectedScorer
from aedfast.mil.solvers.logistic import fit_logistic_regression
from aedfast.search.archive import Archive
from aedfast.training.dataset import Example
from aedfast.training.thresholds import select_threshold
from aedfast.training.verdicts import (
    UNIFORM_WEIGHT,
    Verdict,
    compute_label_fingerprint,
    read_verdicts,
)
from aedfast.types import Float64, Mask

MAX_VERDICTS = 1000  # Per class. It bounds the time of a fit and the size of the model's file.
MAX_PRESUMED_NEGATIVES, MAX_AXES = 200, 256
PRESUMED_LOGIT_OFFSET = 1.0  # A presumed negative's weight is 1 - expit(prior logit + this).
# Candidates for the prior standard deviations of the gain, the offset and the features' term, in
# log-odds. Small ones suit a model that is already good. The verdicts' evidence weights them.
PRIOR_STDS = ((0.25, 1.0, 1.75), (0.25, 3.0, 3.5), (0.25, 5.0, 7.0), (0.25, 8.0, 14.0))
# With this many verdicts, those deviations and a rise of the thresholds have half their size.
SHRINKAGE_VERDICTS = 12
SHRINKAGE_POSITIVES = 4  # The same, for a fall of the thresholds.
MIN_GAIN = 0.2
SCALE_FLOOR = 0.3  # Of the features' mean deviation. It is added to each one's own.
VARIANCE_CAP = 0.04  # The fraction of the total variance that a principal axis is shrunk towards.
STEP_VARIANCE_WEIGHT = 0.25
# A sample is drawn with probabilities near 1 / rank. So its lowest score stands for about this many
# times as many windows as its highest.
SAMPLING_RATIO = 16.0
# For calibrated probabilities, the best F1 is reached at a threshold of half that F1. The lower
# bound keeps the threshold of a class that is absent from falling to its highest scores.
MIN_THRESHOLD, MAX_THRESHOLD = 0.2, 0.5


class Regression(NamedTuple):
    """``held_out_logits`` has each row's log-odds under a fit without that row."""

    coefficients: Float64
    held_out_logits: Float64
    log_evidence: float


def adapt_model(
    model: Model,
    examples: Sequence[Example],
    precision: float | None = None,
    archive: Archive | None = None,
    cache: Cache | None = None,
    progress: Progress | None = None,
    on_error: OnError | None = None,
) -> Model:
    """Return the model after the examples' verdicts. Only classes with new ones are fitted."""
    prior, updates = model.prior, {update.name: update for update in model.updates}
    if archive:
        archive.check_features(model.features)
    named = {name for example in examples for name in (*example.tags, *example.unchecked)}
    if unknown := sorted(named - {*model.classes, ANY_CLASS}):
        _warn(f"left out, since the model has not learned these classes: {', '.join(unknown)}")
    if prior.label_fingerprints is not None:
        is_learned = np.isin([*map(compute_label_fingerprint, examples)], prior.label_fingerprints)
        if names := [example.name for example in compress(examples, is_learned)]:
            _warn(f"left out, since training learned the same labels: {format_list(names, 3)}")
        if not (examples := [*compress(examples, ~is_learned)]):
            return model
    jobs = [(_get_stored_audio(example, archive), example) for example in examples]
    results = map_recordings(partial(read_verdicts, prior, cache), jobs, "Analysing", progress)
    new_verdicts: dict[int, list[Verdict]] = defaultdict(list)
    report_error = on_error and (lambda index, error: on_error(examples[index].index, error))
    for _, pairs in skip_failures(results, report_error):
        for column, verdict in pairs:
            new_verdicts[column].append(verdict)
    if not new_verdicts:
        raise InputError(
            "the labels mark no audio as present or absent for any of the model's classes: "
            + ", ".join(model.classes)
        )
    learned = {name: _unstack_verdicts(update.verdicts) for name, update in updates.items()}
    changed, has_new_precision = [], precision != prior.settings.get("precision")
    if has_new_precision:
        prior = replace(prior, settings=prior.settings | {"precision": precision})
    for column, verdicts in new_verdicts.items():
        previous = learned.get(name := model.classes[column], [])
        merged = _merge_verdicts(previous, verdicts)
        is_new = {verdict[:3] for verdict in merged} != {verdict[:3] for verdict in previous}
        if is_new or has_new_precision:
            learned[name] = merged
            changed.append(name)
    positives = [item for name in sorted(learned) for item in learned[name] if item.is_present]
    for name in changed:
        updates[name] = _fit_update(prior, name, learned[name], positives, precision)
    return apply_updates(prior, updates.values())


def _warn(message: str) -> None:
    warnings.warn(message, AedfastWarning, stacklevel=4)


def _get_stored_audio(example: Example, archive: Archive | None) -> object:
    """Return the recording with its vectors if the index has it, and otherwise as it is."""
    if archive and isinstance(path := example.audio, str | PathLike):
        if entry := archive.find_entry(path):
            return archive.get_stored_recording(entry)
        return archive.select_channel(path)
    return example.audio


def _stack_verdicts(verdicts: Sequence[Verdict]) -> LearnedVerdicts:
    return LearnedVerdicts(*map(np.array, zip(*verdicts, strict=True)))


def _unstack_verdicts(verdicts: LearnedVerdicts) -> list[Verdict]:
    rows = zip(*verdicts.get_fields().values(), strict=True)
    return [Verdict(key, tuple(interval), *rest) for key, interval, *rest in rows]


def _group_by_recording(verdicts: Iterable[Verdict]) -> defaultdict[int, list[Verdict]]:
    groups = defaultdict(list)
    for verdict in verdicts:
        groups[verdict.fingerprint].append(verdict)
    return groups


def _get_overlap(first: Verdict, second: Verdict) -> float:
    onsets, offsets = zip(first.interval, second.interval, strict=True)
    return min(offsets) - max(onsets)


def _merge_verdicts(learned: Sequence[Verdict], new: Sequence[Verdict]) -> list[Verdict]:
    """Return one class's verdicts in a fixed order. Over the limit, the highest scores are kept."""
    by_recording = _group_by_recording(new)
    kept = [
        old
        for old in learned
        if not any(_replaces_verdict(verdict, old) for verdict in by_recording[old.fingerprint])
    ]
    unique = {verdict[:2]: verdict for verdict in [*kept, *new]}.values()
    return sorted(unique, key=lambda verdict: (-verdict.prior_logit, verdict[:2]))[:MAX_VERDICTS]


def _replaces_verdict(new: Verdict, old: Verdict) -> bool:
    """Tell whether ``new`` covers most of ``old``, or finds the class where ``old`` denies it."""
    overlap = _get_overlap(new, old)
    contradicts = new.is_present and not old.is_present and 2 * overlap > _get_overlap(new, new)
    return contradicts or 2 * overlap > _get_overlap(old, old)


def _fit_update(
    prior: Model,
    name: str,
    verdicts: Sequence[Verdict],
    positives: Sequence[Verdict],
    precision: float | None,
) -> ClassUpdate:
    """``positives`` are the present verdicts of all the classes."""
    column, count = prior.classes.index(name), len(verdicts)
    shrinkage = count**2 / (count**2 + SHRINKAGE_VERDICTS**2)
    presumed = _presume_negatives(prior, column, verdicts, positives)
    stacked = _stack_verdicts([*verdicts, *presumed])
    prior_logits, targets = stacked.prior_logits.clip(-MAX_LOGIT, MAX_LOGIT), stacked.is_present
    weights = np.r_[np.ones(count), expit(-prior_logits[count:] - PRESUMED_LOGIT_OFFSET)]
    mean = stacked.rows[:count].mean(0, np.float64)
    axes = np.empty((len(mean), 0))
    if prior.scorer.scores_instances:
        axes = _fit_axes(stacked)
    design = np.c_[prior_logits, np.ones(len(targets)), (stacked.rows - mean) @ axes]
    prior_stds = shrinkage * np.repeat(PRIOR_STDS, [1, 1, axes.shape[1]], 1)
    fits = [_fit_regression(design, targets, weights, prior_std) for prior_std in prior_stds]
    all_coefficients, all_logits, log_evidence = map(np.array, zip(*fits, strict=True))
    posterior = np.exp(log_evidence - np.logaddexp.reduce(log_evidence))
    coefficients, logits = posterior @ all_coefficients, (posterior @ all_logits)[:count]
    if presumed:  # They help to find the direction, but only verdicts may set the probabilities.
        ones = np.ones(count)
        offset = fit_logistic_regression(
            np.c_[logits, ones], targets[:count], ones, np.r_[1.0, 0], (1e-3, shrinkage)
        )[1]
        coefficients[1] += offset
        logits += offset
    gain, offset = coefficients[:2].tolist()
    direction = axes @ coefficients[2:]
    correction = Linear.from_arrays([direction], [-direction @ mean])
    stored = _stack_verdicts(verdicts)
    old_logit = logit(prior.calibration.tag_thresholds[column]).clip(-MAX_LOGIT, MAX_LOGIT)
    shift = _select_threshold_shift(stored, logits, float(old_logit), precision)
    return ClassUpdate(name, stored, gain, offset, correction, shift)


def _presume_negatives(
    prior: Model, column: int, verdicts: Sequence[Verdict], positives: Sequence[Verdict]
) -> list[Verdict]:
    """Return other classes' positives as negatives, where this class has no verdict.

    An interval that holds one sound seldom holds another. The prior is evaluated on their rows.
    """
    by_recording = _group_by_recording(verdicts)
    others = [
        other
        for other in positives
        if all(_get_overlap(other, verdict) <= 0 for verdict in by_recording[other.fingerprint])
    ]
    if not (others and prior.scorer.scores_instances):
        return []
    others = others[:: -(-len(others) // MAX_PRESUMED_NEGATIVES)]
    rows = np.array([verdict.row for verdict in [*verdicts, *others]])
    scores = prior.scorer.score_rows(prior.scorer.project_instances(rows))
    known, logits = np.split(prior.calibration.compute_logits(scores)[:, column], [len(verdicts)])
    logits += np.mean([verdict.prior_logit for verdict in verdicts]) - known.mean()
    return [
        other._replace(is_present=False, prior_logit=value)
        for other, value in zip(others, logits.tolist(), strict=True)
    ]


def _fit_axes(verdicts: LearnedVerdicts) -> Float64:
    """Return the principal axes (features, axes) of the rows, scaled to a total variance of 1.

    The strongest axes are shrunk. The variance between steps counts towards the total, so that the
    differences between a few similar verdicts are not magnified.
    """
    centered = verdicts.rows - verdicts.rows.mean(0, np.float64)
    variances, step_variance = np.mean(centered**2, 0), verdicts.step_variances.mean()
    if not variances.any():
        return np.empty((len(variances), 0))
    floor = SCALE_FLOOR**2 * (variances.mean() + step_variance)
    scales = 1 / np.sqrt(variances + floor)
    scaled = centered * scales / np.sqrt(len(centered))
    axis_variances, vectors = np.linalg.eigh(scaled @ scaled.T)
    used = np.flatnonzero(axis_variances > 1e-6 * axis_variances[-1])[-MAX_AXES:]
    axis_variances, vectors = axis_variances[used], vectors[:, used]
    squared_gains = 1 / (1 + axis_variances / (VARIANCE_CAP * axis_variances.sum()))
    total = axis_variances @ squared_gains
    total *= 1 + STEP_VARIANCE_WEIGHT * step_variance / variances.mean()
    axes = scaled.T @ vectors * np.sqrt(squared_gains / axis_variances / total)
    return np.asarray(scales[:, np.newaxis] * axes)


def _fit_regression(
    design: Float64, targets: Mask, weights: Float64, prior_std: Float64
) -> Regression:
    """The evidence is the Laplace approximation. A held-out fit is one Newton step from the fit."""
    prior_mean = np.r_[1.0, np.zeros(design.shape[1] - 1)]
    coefficients = fit_logistic_regression(design, targets, weights, prior_mean, prior_std)
    if coefficients[0] < MIN_GAIN:  # The other coefficients are fitted again, to suit the bound.
        bounded = np.r_[MIN_GAIN, prior_mean[1:]], np.r_[1e-4, prior_std[1:]]
        coefficients = fit_logistic_regression(design, targets, weights, *bounded)
    logits, scaled = design @ coefficients, design * prior_std
    probabilities = expit(logits)
    curvatures = weights * probabilities * (1 - probabilities)
    hessian = (scaled.T * curvatures) @ scaled + np.eye(len(prior_std))
    variances = np.einsum("ij,ji->i", scaled, np.linalg.solve(hessian, scaled.T))
    influences = variances * weights * (targets - probabilities) / (1 - variances * curvatures)
    loss = weights @ (np.logaddexp(0, logits) - targets * logits)
    penalty = np.sum(((coefficients - prior_mean) / prior_std) ** 2) + np.linalg.slogdet(hessian)[1]
    return Regression(coefficients, logits - influences, -loss - penalty / 2)


def _select_threshold_shift(
    verdicts: LearnedVerdicts, logits: Float64, old_logit: float, precision: float | None
) -> float:
    """Return the change to the threshold's log-odds. ``logits`` are held out.

    Only positives can show that a threshold is too high.
    """
    ranks = np.argsort(np.argsort(-verdicts.prior_logits, kind="stable"))
    weights = SAMPLING_RATIO ** (ranks / len(ranks))
    threshold = select_threshold(logits, expit(logits), precision, weights)
    if precision is None:
        lower, upper = logit(np.array([MIN_THRESHOLD, MAX_THRESHOLD]))
        threshold = np.clip(threshold, min(lower, old_logit), upper)
    if threshold > old_logit:
        fraction = len(ranks) / (len(ranks) + SHRINKAGE_VERDICTS)
    else:
        fraction = verdicts.is_present.sum() / (verdicts.is_present.sum() + SHRINKAGE_POSITIVES)
    return float(fraction * (threshold - old_logit))


def apply_updates(prior: Model, updates: Iterable[ClassUpdate]) -> Model:
    """Return ``prior`` with the updates in its scorer, calibration and localizer.

    A class's tag threshold, event threshold and event scores all move by one shift. The
    localizer's triggers are relative to the tag threshold, so they follow.
    """
    updates = sorted(updates, key=lambda update: update.name)
    if not updates:
        return prior
    calibration = Calibration(*map(np.copy, prior.calibration.get_fields().values()))
    parameters = list(prior.localizer.parameters) if prior.localizer else []
    rates = None if prior.background_rates is None else prior.background_rates.copy()
    weights = np.zeros((len(prior.classes), prior.features.width))
    biases = np.zeros(len(prior.classes))
    for update in updates:
        column, shift = prior.classes.index(update.name), update.threshold_shift
        calibration.slopes[column] *= update.gain
        calibration.intercepts[column] = (
            update.gain * calibration.intercepts[column] + update.offset
        )
        calibration.average_precision[column] = np.nan
        for thresholds in (calibration.tag_thresholds, calibration.event_thresholds):
            thresholds[column] = expit(
                logit(thresholds[column]).clip(-MAX_LOGIT, MAX_LOGIT) + shift
            )
        weights[column] = update.correction.weights[0] / calibration.slopes[column]
        biases[column] = update.correction.biases[0] / calibration.slopes[column]
        if rates is not None:
            rates[column] = np.nan
        if parameters:
            old = parameters[column]
            change = calibration.intercepts[column] - prior.calibration.intercepts[column]
            parameters[column] = replace(
                old,
                slope=old.slope * update.gain,
                intercept=float(old.intercept + change - shift),
                score_weights=np.r_[old.score_weights[:-1], old.score_weights[-1] + shift],
            )
    scorer, action = prior.scorer, "recalibrated on"
    if scorer.scores_instances:
        correction, slopes = Linear.from_arrays(weights, biases), prior.calibration.slopes
        scorer = CorrectedScorer(scorer, correction, slopes.astype(np.float32), UNIFORM_WEIGHT)
        action = "adapted to"
    counts = ", ".join(f"{item.name} ({len(item.verdicts.is_present):,})" for item in updates)
    note = (
        f"{action} verdicts: {counts}. The "
        "positives, bands and other notes describe the first training, whose AP and background "
        "rate no longer hold for these classes. Measure them on a new sample"
    )
    return replace(
        prior,
        scorer=scorer,
        calibration=calibration,
        localizer=prior.localizer and replace(prior.localizer, parameters=tuple(parameters)),
        background_rates=rates,
        notes=(*prior.notes, note),
        adaptation=Adaptation(prior, tuple(updates)),
    )
