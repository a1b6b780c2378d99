"""Training's numerical routines against SciPy and scikit-learn."""

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.metrics import average_precision_score, f1_score

from aedfast._utils.numerics import compute_average_precision, count_positives_by_threshold
from aedfast.mil.solvers.logistic import fit_logistic_regression
from aedfast.training.localizer.network import MEMBER_COUNT, compute_gradients
from aedfast.training.thresholds import select_threshold


def test_average_precision_with_ties():
    rng = np.random.default_rng(0)
    is_positive, scores = rng.random(99) < 0.3, rng.integers(9, size=99) / 3
    expected = average_precision_score(is_positive, scores)
    assert compute_average_precision(
        *count_positives_by_threshold(is_positive, scores)
    ) == pytest.approx(expected)


@pytest.mark.parametrize("prior_std", [(0.25, 1), (10, 10)])
@pytest.mark.parametrize("bound", [np.inf, 3])
@pytest.mark.parametrize(
    ("count", "fraction", "gap", "scale"),
    [(7, 0.5, 1, 1), (500, 0.02, 9, 1), (500, 0.5, -2, 1), (900, 0.3, 3, 1e-3), (300, 0.2, 2, 40)],
)
def test_logistic_regression_minimises_its_objective(prior_std, bound, count, fraction, gap, scale):
    rng = np.random.default_rng(count)
    is_positive, weights = np.arange(count) < fraction * count, rng.uniform(0.5, 2, count)
    design = np.c_[scale * (rng.normal(size=count) + gap * is_positive), np.ones(count)]
    targets, prior = 1 / (1 + np.exp(np.where(is_positive, -bound, bound))), np.array([1.0, 0])
    bounds = np.where(is_positive, -np.inf, -bound), np.where(is_positive, bound, np.inf)

    def compute_objective(coefficients):
        logits = np.clip(design @ coefficients, *bounds)
        penalty = np.sum(((coefficients - prior) / prior_std) ** 2) / 2
        return weights @ (np.logaddexp(0, logits) - targets * logits) + penalty

    actual = fit_logistic_regression(design, targets, weights, prior, prior_std, bounds)
    assert compute_objective(actual) <= minimize(compute_objective, [0, 0]).fun + 1e-4


@pytest.mark.parametrize("seed", range(5))
def test_selected_threshold_has_the_best_weighted_f1(seed):
    rng = np.random.default_rng(seed)
    is_positive, weights = rng.random(60) < 0.3, rng.uniform(0.2, 2, 60)
    logits = (rng.normal(size=60) + is_positive).round(1)
    scores = [f1_score(is_positive, logits >= t, sample_weight=weights) for t in logits]
    threshold = select_threshold(logits, is_positive, None, weights)
    actual = f1_score(is_positive, logits >= threshold, sample_weight=weights)
    assert actual == pytest.approx(max(scores))


def test_frame_network_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    hidden, output = rng.normal(size=(6, MEMBER_COUNT * 3)), rng.normal(size=(MEMBER_COUNT, 4, 2))
    inputs, targets = rng.normal(size=(9, 6)), rng.random((9, 2))
    weights = rng.random((MEMBER_COUNT, 9, 2))

    def compute_loss():
        total = 0
        for member, columns in enumerate(np.split(hidden, MEMBER_COUNT, axis=1)):
            logits = np.maximum(inputs @ columns, 0) @ output[member, :-1] + output[member, -1]
            total += np.sum(weights[member] * (np.logaddexp(0, logits) - targets * logits))
        return total

    gradients = compute_gradients(hidden, output, inputs, targets, weights)
    for parameters, gradient in zip((hidden, output), gradients, strict=True):
        for index in np.ndindex(parameters.shape):
            before = compute_loss()
            parameters[index] += 1e-7
            assert gradient[index] == pytest.approx((compute_loss() - before) / 1e-7, abs=1e-4)
            parameters[index] -= 1e-7
