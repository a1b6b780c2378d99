"""Calibration, on scores drawn from distributions with known posteriors."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from aedfast.detection.pooling import LogMeanExpPooler
from aedfast.training.calibration import (
    OutOfFoldScores,
    find_imprecise_classes,
    fit_calibration,
    fit_step_thresholds,
)


def draw_scores(positive, distances, seed=0):
    """Return unit Gaussian scores whose mean is ``distances`` in positive recordings."""
    rng = np.random.default_rng(seed)
    raw_scores = (rng.standard_normal(positive.shape) + positive * distances).astype(np.float32)
    labels = np.where(positive, 1, -1).astype(np.int8)
    return raw_scores, list(map(OutOfFoldScores, raw_scores[:, None], labels, strict=True))


def test_probabilities_match_bayes_rule():
    priors, distances = np.array([0.3, 0.1]), np.array([2.0, 3.0])
    positive = np.random.default_rng(1).random((3000, 2)) < priors
    raw_scores, held_out = draw_scores(positive, distances)
    calibration = fit_calibration(held_out, None)
    odds = priors / (1 - priors) * np.exp(distances * (raw_scores - distances / 2))
    np.testing.assert_allclose(
        calibration.compute_probabilities(raw_scores), odds / (1 + odds), atol=0.06
    )
    expected = average_precision_score(positive, raw_scores, average=None)
    np.testing.assert_allclose(calibration.average_precision, expected)
    # Positive steps have mean 4 and the rest 0, so F1 peaks near 2.7. No step is annotated.
    steps = np.random.default_rng(0).standard_normal((20, *positive.shape), np.float32)
    steps[:2] += 4 * positive
    labels = np.tile(np.where(positive, 1, -1), (20, 1))
    thresholds = fit_step_thresholds(
        calibration, steps.reshape(-1, 2), labels, None
    ).event_thresholds
    logits = np.log(thresholds / (1 - thresholds))
    np.testing.assert_allclose((logits - calibration.intercepts) / calibration.slopes, 3, atol=0.5)


def test_requested_precision_holds_on_new_data():
    positive = np.random.default_rng(2).random((3000, 1)) < 0.2
    calibration = fit_calibration(draw_scores(positive, 2)[1], 0.9)
    is_tagged = (
        calibration.compute_probabilities(draw_scores(positive, 2, seed=3)[0])
        >= calibration.tag_thresholds
    )
    assert positive[is_tagged].mean() == pytest.approx(0.9, abs=0.04)
    scores = draw_scores(positive[:300], -3)[1]
    assert find_imprecise_classes(fit_calibration(scores, 0.9), scores, 0.9).all()


def test_rare_classes_stay_near_the_shared_sigmoid():
    positive = np.random.default_rng(4).random((400, 3)) < [0.3, 0, 0]
    positive[:2, 1] = positive[2:5, 2] = True
    calibration = fit_calibration(draw_scores(positive, np.array([3, 3, -3]))[1], None)
    # The third class's positives score low, so without the prior its slope would be negative.
    assert 0 < calibration.slopes[2] < calibration.slopes[1] < calibration.slopes[0]


def test_pooling_corrects_for_the_number_of_negative_windows():
    rng, scores = np.random.default_rng(5), []
    for _ in range(50):
        pooler = LogMeanExpPooler(np.array([np.log(10)]), np.ones(1))
        pooler.add(rng.exponential(size=(1500, 1, 1)).astype(np.float32))
        scores.append(pooler.compute_scores()[0, 0])
    # 4.6 is the 99th percentile of one window. The median maximum of 1,500 windows is 7.7.
    assert np.median(scores) < 4.6
