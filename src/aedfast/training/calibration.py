"""Fits probabilities and tag thresholds to the scores of held-out recordings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from aedfast._utils.numerics import (
    compute_average_precision,
    count_positives_by_threshold,
    expit,
    logit,
)
from aedfast.detection.model import Calibration
from aedfast.detection.pooling import LogMeanExpPooler
from aedfast.mil.solvers.logistic import fit_logistic_regression
from aedfast.training.dataset import TernaryLabels
from aedfast.training.thresholds import (
    select_class_thresholds,
    select_expected_thresholds,
    select_open_set_floor,
)
from aedfast.types import Float32, Float64, Mask

TAIL_FRACTION = 0.1  # Of the negative windows.
# Prior standard deviations of a sigmoid's relative slope and its intercept.
SHARED_PRIOR_STD, CLASS_PRIOR_STD = (10.0, 10.0), (0.25, 1.0)
MIN_RELATIVE_SLOPE = 0.01
DISTANCE_ALLOWANCE = 0.5  # In log-odds.


class OutOfFoldScores(NamedTuple):
    """One recording's raw window scores, shaped (windows, classes), and its labels.

    ``is_held_out`` is false if the classifier could not be fitted without this recording.
    ``is_remainder`` marks the time between a user recording's events, which counts as a negative.
    """

    windows: Float32
    labels: TernaryLabels
    is_user_provided: bool = True
    is_held_out: bool = True
    is_remainder: bool = False


def has_holdout(scores: Sequence[OutOfFoldScores]) -> bool:
    """Tell whether both a positive and a negative example were held out."""
    labels = [item.labels for item in scores if item.is_held_out]
    return bool(labels and np.min(labels) < 0 < np.max(labels))


def fit_calibration(
    scores: Sequence[OutOfFoldScores],
    precision: float | None,
    unknown_windows: Sequence[Float32] = (),
    open_set_weight: float = 1.0,
) -> Calibration:
    """Return the calibration, with the tag thresholds standing in for the event thresholds.

    ``unknown_windows`` has the window scores of recordings under classifiers that lacked their
    class. ``open_set_weight``, from 0 to 1, is how far they may raise the thresholds.
    """
    positives = np.sum([(item.labels > 0) * item.is_user_provided for item in scores], 0)
    is_held_out = has_holdout(scores)
    used = [item for item in scores if item.is_held_out or not is_held_out]
    labels = np.array([item.labels for item in used])
    tails = fit_exponential_tails([item.windows for item in used], labels)
    pooled = _pool_windows([item.windows for item in used], *tails)
    slopes, intercepts = fit_platt_scaling(pooled, labels)
    user_labels = labels * np.array([item.is_user_provided for item in used])[:, np.newaxis]

    unknown = _pool_windows(unknown_windows, *tails)
    all_scores = np.vstack([pooled, unknown])
    all_labels = np.vstack([labels, np.full(unknown.shape, -1, np.int8)])
    if len(unknown):  # One correction for all classes, which keeps their order.
        logits = all_scores * slopes + intercepts
        gain, offset = _fit_sigmoid(logits.ravel(), all_labels.ravel(), 0, SHARED_PRIOR_STD)
        slopes, intercepts = slopes * gain, intercepts * gain + offset
    logits, unknown_logits = np.split(all_scores * slopes + intercepts, [len(pooled)])
    if len(unknown) and (user_labels > 0).any() and precision is None:
        thresholds = select_class_thresholds(logits, labels, None)
        floor = select_open_set_floor(thresholds, logits, user_labels > 0, unknown_logits)
        thresholds += open_set_weight * np.maximum(floor - thresholds, 0)
    elif precision is None:
        thresholds = select_expected_thresholds(logits, labels)
    else:
        thresholds = select_class_thresholds(np.r_[logits, unknown_logits], all_labels, precision)

    # A class that occurs in every recording is measured against the time between its events.
    is_remainder = np.array([item.is_remainder for item in used])[:, np.newaxis]
    user_labels += labels * (is_remainder & ~(user_labels < 0).any(0))
    precisions = np.full(len(slopes), np.nan)
    for column in np.flatnonzero((user_labels > 0).any(0) & (user_labels < 0).any(0) & is_held_out):
        is_known = user_labels[:, column] != 0
        counts = count_positives_by_threshold(
            user_labels[is_known, column] > 0, pooled[is_known, column]
        )
        precisions[column] = compute_average_precision(*counts)
    thresholds = expit(thresholds)
    return Calibration(*tails, slopes, intercepts, thresholds, thresholds, precisions, positives)


def allow_for_distance(calibration: Calibration) -> Calibration:
    """Lower the tag thresholds, since the examples are usually clearer than sounds in the field."""
    thresholds = expit(logit(calibration.tag_thresholds) - DISTANCE_ALLOWANCE)
    return replace(calibration, tag_thresholds=thresholds)


def fit_step_thresholds(
    calibration: Calibration, steps: Float32, labels: TernaryLabels, precision: float | None
) -> Calibration:
    """Set the event thresholds of a model without a localizer, from out-of-fold step scores."""
    logits = calibration.compute_logits(steps)
    thresholds = select_class_thresholds(logits, labels, precision, is_per_step=True)
    # Around a clean sound, the fading scores would otherwise count as true positives.
    floors = np.minimum(logit(calibration.tag_thresholds), 0)
    return replace(calibration, event_thresholds=expit(np.maximum(thresholds, floors)))


def raise_above_noise(calibration: Calibration, noise_windows: Sequence[Float32]) -> Calibration:
    """Raise the thresholds to the probabilities of plain noise, up to 0.5.

    A class that is barely learned has its best F1 where it tags nearly everything.
    """
    floors = np.minimum(_predict_probabilities(calibration, noise_windows).max(0), 0.5)
    return replace(
        calibration,
        tag_thresholds=np.maximum(calibration.tag_thresholds, floors),
        event_thresholds=np.maximum(calibration.event_thresholds, floors),
    )


def find_imprecise_classes(
    calibration: Calibration, scores: Sequence[OutOfFoldScores], precision: float
) -> Mask:
    """Tell which classes fail to reach ``precision`` on the held-out recordings."""
    used = [item for item in scores if item.is_held_out]
    labels = np.array([item.labels for item in used])
    probabilities = _predict_probabilities(calibration, [item.windows for item in used])
    tagged = probabilities >= calibration.tag_thresholds
    predicted = (tagged & (labels != 0)).sum(0)
    return np.asarray((tagged & (labels > 0)).sum(0) < precision * predicted.clip(1))


def _predict_probabilities(calibration: Calibration, windows: Sequence[Float32]) -> Float64:
    pooled = _pool_windows(windows, calibration.tail_starts, calibration.tail_scales)
    return calibration.compute_probabilities(pooled)


def fit_exponential_tails(
    windows: Sequence[Float32], labels: TernaryLabels
) -> tuple[Float64, Float64]:
    """Return the start and scale of the upper tail of each class's negative window scores."""
    is_negative = np.repeat(labels < 0, [len(scores) for scores in windows], axis=0)
    is_negative[:, ~is_negative.any(0)] = True
    tails = []
    for scores, mask in zip(np.concatenate(windows, dtype=float).T, is_negative.T, strict=True):
        scores, mask = scores[np.isfinite(scores)], mask[np.isfinite(scores)]
        start = np.quantile(scores[mask], 1 - TAIL_FRACTION)
        excess = scores[mask & (scores >= start)] - start
        tails.append((start, max(excess.mean(), 1e-3 * scores.std(), 1e-9)))
    starts, scales = np.array(tails).T.copy()
    return starts, scales


def _pool_windows(windows: Sequence[Float32], starts: Float64, scales: Float64) -> Float64:
    pooled = np.empty((len(windows), len(starts)))
    for row, scores in zip(pooled, windows, strict=True):
        pooler = LogMeanExpPooler(starts, scales)
        pooler.add(scores[:, np.newaxis])
        row[:] = pooler.compute_scores()
    return pooled


def fit_platt_scaling(scores: Float64, labels: TernaryLabels) -> tuple[Float64, Float64]:
    """Return each class's slope and intercept. One sigmoid for all classes is their prior."""
    mean, std = scores[labels != 0].mean(), scores[labels != 0].std() or 1.0
    standardized = (scores - mean) / std
    slope, intercept = _fit_sigmoid(standardized.ravel(), labels.ravel(), 0, SHARED_PRIOR_STD)
    gains, intercepts = np.transpose(
        [
            _fit_sigmoid(slope * column, column_labels, intercept, CLASS_PRIOR_STD)
            for column, column_labels in zip(standardized.T, labels.T, strict=True)
        ]
    )
    slopes = gains * slope / std
    return slopes, intercepts - slopes * mean


def _fit_sigmoid(
    scores: Float64, labels: TernaryLabels, prior_intercept: float, prior_std: tuple[float, float]
) -> tuple[float, float]:
    """Return a positive slope and an intercept, for the smoothed targets of Platt (1999).

    The prior's slope is 1. A score beyond its target costs nothing, or else a few very clear
    examples would flatten the whole curve.
    """
    scores, is_positive = scores[labels != 0], labels[labels != 0] > 0
    positive_count, negative_count = is_positive.sum(), (~is_positive).sum()
    targets = np.where(is_positive, 1 - 1 / (positive_count + 2), 1 / (negative_count + 2))
    limits = logit(targets)
    bounds = np.where(is_positive, -np.inf, limits), np.where(is_positive, limits, np.inf)
    design, prior = np.c_[scores, np.ones(len(scores))], np.array([1.0, prior_intercept])
    slope, intercept = fit_logistic_regression(design, targets, 1.0, prior, prior_std, bounds)
    return max(slope, MIN_RELATIVE_SLOPE), intercept
