"""Logistic regression with a Gaussian prior. Importing scikit-learn takes longer than a fit."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aedfast._utils.numerics import expit
from aedfast.types import Float64

MAX_NEWTON_STEPS = 50
TOLERANCE = 1e-5  # The fit stops when a step would lower the objective by less than this.


def fit_logistic_regression(
    design: NDArray[Any],
    targets: NDArray[Any],
    weights: ArrayLike,
    prior_mean: Float64,
    prior_std: ArrayLike,
    logit_bounds: tuple[ArrayLike, ArrayLike] = (-np.inf, np.inf),
) -> Float64:
    """Return the maximum a posteriori coefficients, by Newton's method with step halving.

    The objective is ``weights @ cross_entropy(targets, clip(design @ w, *logit_bounds))`` plus
    ``|(w - prior_mean) / prior_std|**2 / 2``. ``targets`` lie from 0 to 1. A column of ones in
    ``design`` gives an intercept. The matrix products run in the precision of ``design``.
    """
    prior_precision = np.broadcast_to(np.power(prior_std, -2.0), prior_mean.shape)

    def evaluate_objective(coefficients: Float64) -> tuple[float, Float64]:
        logits = design @ coefficients.astype(design.dtype)
        clipped = np.clip(logits.astype(np.float64), *logit_bounds)
        loss = np.sum(weights * (np.logaddexp(0, clipped) - targets * clipped))
        return loss + prior_precision @ (coefficients - prior_mean) ** 2 / 2, logits

    coefficients = prior_mean.astype(np.float64)
    objective, logits = evaluate_objective(coefficients)
    for _ in range(MAX_NEWTON_STEPS):
        active_weights = weights * (logits == np.clip(logits, *logit_bounds))
        probabilities = expit(logits)
        gradient = (active_weights * (probabilities - targets)).astype(design.dtype) @ design
        gradient = gradient + prior_precision * (coefficients - prior_mean)
        curvatures = (active_weights * probabilities * (1 - probabilities)).astype(design.dtype)
        scaled = design * np.sqrt(curvatures)[:, np.newaxis]
        step = np.linalg.solve(scaled.T @ scaled + np.diag(prior_precision), gradient)
        while step @ gradient > TOLERANCE:
            new_objective, new_logits = evaluate_objective(coefficients - step)
            if new_objective < objective:
                coefficients, objective, logits = coefficients - step, new_objective, new_logits
                break
            step /= 2
        else:
            break
    return coefficients
