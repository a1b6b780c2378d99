"""The equations of Kumar and Raj (2016), one plain float64 function each."""

import numpy as np


def compute_log_densities(weights, means, variances, x):
    """log(w_k N(x_j; mean_k, variance_k)), shaped (rows, components)."""
    offsets = np.asarray(x, np.float64)[:, None] - means
    return np.log(weights) - 0.5 * (np.log(2 * np.pi * variances) + offsets**2 / variances).sum(2)


def compute_log_likelihood(weights, means, variances, x):
    return np.logaddexp.reduce(compute_log_densities(weights, means, variances, x), axis=1)


def compute_posteriors(weights, means, variances, x):
    """Eq. 1 and 5."""
    logs = compute_log_densities(weights, means, variances, x)
    return np.exp(logs - np.logaddexp.reduce(logs, axis=1, keepdims=True))


def compute_soft_counts(weights, means, variances, frames, length, hop):
    """Eq. 2."""
    gamma = compute_posteriors(weights, means, variances, frames)
    starts = range(0, max(len(frames) - length, 0) + 1, hop)
    return np.array([gamma[start : start + length].mean(0) for start in starts])


def compute_weight_gradient(weights, means, variances, bag):
    """Eq. 6."""
    return (compute_posteriors(weights, means, variances, bag) - weights).mean(0) / np.sqrt(weights)


def compute_mean_gradient(weights, means, variances, bag):
    """Eq. 7."""
    gamma = compute_posteriors(weights, means, variances, bag)[..., None]
    z = (bag[:, None] - means) / np.sqrt(variances)
    return (gamma * z).mean(0) / np.sqrt(weights)[:, None]


def compute_variance_gradient(weights, means, variances, bag):
    """Eq. 8."""
    gamma = compute_posteriors(weights, means, variances, bag)[..., None]
    z = (bag[:, None] - means) / np.sqrt(variances)
    return (gamma * (z**2 - 1)).mean(0) / np.sqrt(2 * weights)[:, None]


def normalize_improved(vector):
    rooted = np.sign(vector) * np.sqrt(np.abs(vector))
    return rooted / np.linalg.norm(rooted)


def adapt_means(weights, means, variances, bag, r):
    """Eq. 9."""
    gamma = compute_posteriors(weights, means, variances, bag)
    return (gamma.T @ bag + r * means) / (gamma.sum(0) + r)[:, None]


def adapt_variances(weights, means, variances, bag, r):
    """Eq. 10."""
    gamma = compute_posteriors(weights, means, variances, bag)
    squares = gamma.T @ bag.astype(np.float64) ** 2 + r * (means**2 + variances)
    adapted = adapt_means(weights, means, variances, bag, r)
    return squares / (gamma.sum(0) + r)[:, None] - adapted**2


def run_em_step(weights, means, variances, x):
    gamma = compute_posteriors(weights, means, variances, x)
    counts = gamma.sum(0)[:, None]
    new_means = gamma.T @ x / counts
    new_variances = (gamma[..., None] * (x[:, None] - new_means) ** 2).sum(0) / counts
    return counts[:, 0] / len(x), new_means, new_variances
