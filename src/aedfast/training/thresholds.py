"""Chooses thresholds, as log-odds, from out-of-fold outputs."""

import math

import numpy as np
from numpy.typing import ArrayLike

from aedfast._utils.numerics import expit
from aedfast.detection.hysteresis import SUSTAIN_ODDS_RATIO
from aedfast.training.dataset import TernaryLabels
from aedfast.types import Float64, Mask

# With this many examples, a class's threshold is halfway between its own and the shared one.
SHRINKAGE_EXAMPLES = 4
MAX_STEP_FALSE_POSITIVE_RATE = 0.02
# Unknown sounds weigh this many times as much as the positives, but may cost only so much recall.
UNKNOWN_CLASS_WEIGHT, MIN_RECALL = 4.0, 0.8


def select_threshold(
    logits: Float64,
    targets: ArrayLike,
    precision: float | None = None,
    weights: ArrayLike = 1.0,
    missed_weight: float = 0.0,
) -> float:
    """Return the threshold with the best F1, or else the lowest that reaches ``precision``.

    An output that passes counts as ``targets`` true positives, normally 1 or 0.
    ``missed_weight`` is the total weight of the positives that have no output.
    """
    if not len(logits):
        return 0.0
    order = np.argsort(-logits, kind="stable")
    logits, weights = logits[order], np.broadcast_to(weights, logits.shape)[order]
    ends = np.flatnonzero(np.diff(logits, append=-np.inf))  # Equal scores pass together.
    true_positives = np.cumsum(weights * np.asarray(targets)[order])[ends]
    predicted = np.cumsum(weights)[ends]
    if precision is None:
        objective = true_positives / (predicted + max(true_positives.max(), 0) + missed_weight)
    else:
        objective = true_positives * (true_positives >= precision * predicted)
    if objective.max() <= 0:
        return float(logits[0]) + 1e-3
    end = ends[objective.argmax()]
    accepted, rejected = logits[end], logits[min(end + 1, len(logits) - 1)]
    # The examples support no odds beyond their counts, so the rest of a wide gap is ignored.
    positive_count = np.count_nonzero(np.greater(targets, 0.5))
    limits = np.log1p([len(logits) - positive_count, positive_count]) * [-1, 1]
    margin = min((accepted - rejected) / 2, 1)
    return float(np.clip(limits, rejected + margin, accepted - margin).mean())


def select_class_thresholds(
    logits: Float64, labels: TernaryLabels, precision: float | None, *, is_per_step: bool = False
) -> Float64:
    """Return one threshold per column, shrunk towards the one that is best for all columns."""
    select = _select_step_threshold if is_per_step else _select_recording_threshold
    shared = select(logits.ravel(), labels.ravel(), precision)
    thresholds = np.array(
        [select(*column, precision) for column in zip(logits.T, labels.T, strict=True)]
    )
    counts = np.minimum((labels > 0).sum(0), (labels < 0).sum(0))
    shrunk = shared + (thresholds - shared) * counts / (counts + SHRINKAGE_EXAMPLES)
    return np.asarray(shrunk if precision is None else np.maximum(shrunk, thresholds))


def select_expected_thresholds(logits: Float64, labels: TernaryLabels) -> Float64:
    """Return each column's threshold with the best expected F1, for calibrated ``logits``.

    Where the classes separate well, the best observed F1 depends on one or two recordings.
    """
    known = (column[mask] for column, mask in zip(logits.T, labels.T != 0, strict=True))
    return np.array([select_threshold(values, expit(values)) for values in known])


def _select_recording_threshold(
    logits: Float64, labels: TernaryLabels, precision: float | None
) -> float:
    if labels.min() >= 0 or labels.max() <= 0:
        return 0.0
    return select_threshold(logits[labels != 0], labels[labels != 0] > 0, precision)


def _select_step_threshold(
    logits: Float64, labels: TernaryLabels, precision: float | None
) -> float:
    """Estimate the true positives, since a tag does not say which steps hold its sound.

    Other sounds pass a threshold at the same rate in tagged and in untagged recordings. So each
    passing step of an untagged recording predicts false positives in the tagged ones.
    """
    positive_count, negative_count = (labels > 0).sum(), (labels < 0).sum()
    if not (positive_count and negative_count):
        return 0.0
    min_logit = np.quantile(logits[labels < 0], 1 - MAX_STEP_FALSE_POSITIVE_RATE)
    is_used = (labels != 0) & (logits >= min_logit)
    targets = np.where(labels[is_used] > 0, 1, -positive_count / negative_count)
    # Hysteresis extends an event below its threshold, so the best level lies between the two.
    return select_threshold(logits[is_used], targets, precision) - math.log(SUSTAIN_ODDS_RATIO) / 2


def select_open_set_floor(
    thresholds: Float64, logits: Float64, is_positive: Mask, unknown_logits: Float64
) -> float:
    """Return the lower bound on ``thresholds`` that best separates positives from unknown sounds.

    All arrays but ``thresholds`` are shaped (recordings, classes).
    """
    positives = np.where(logits >= thresholds, logits, -np.inf)[is_positive]
    unknown = np.where(unknown_logits >= thresholds, unknown_logits, -np.inf).max(1)
    scores, targets = np.r_[positives, unknown], np.repeat([1, 0], [len(positives), len(unknown)])
    weights = np.where(targets, 1 / len(positives), UNKNOWN_CLASS_WEIGHT / len(unknown))
    passes = np.isfinite(scores)
    if not np.isfinite(unknown).any():
        return -np.inf
    missed_weight = float(np.isinf(positives).mean())
    floor = select_threshold(scores[passes], targets[passes], None, weights[passes], missed_weight)
    return min(floor, float(np.quantile(positives, 1 - MIN_RECALL, method="lower")))
