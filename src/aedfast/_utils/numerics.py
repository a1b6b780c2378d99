"""Numerical routines on NumPy alone, since SciPy and scikit-learn are slow to import."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aedfast.types import Float32, Int64, Mask


def expit(logits: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-logits)))


def logit(probabilities: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(probabilities) - np.log1p(-probabilities))


def count_positives_by_threshold(is_positive: Mask, scores: NDArray[Any]) -> tuple[Int64, Int64]:
    """Return the true and false positives at each distinct score, in descending order."""
    negated, negated_positives = np.sort(-scores), np.sort(-scores[is_positive])
    last_indices = np.flatnonzero(np.append(negated[1:] != negated[:-1], True))
    true_positives = negated_positives.searchsorted(negated[last_indices], "right")
    return true_positives, last_indices + 1 - true_positives


def compute_average_precision(true_positives: Int64, false_positives: Int64) -> float:
    """Return the average precision from ``count_positives_by_threshold``, given a positive."""
    precisions = true_positives / (true_positives + false_positives)
    return float(np.diff(true_positives, prepend=0) @ precisions / true_positives[-1])


def encode_groups(groups: Iterable[Hashable]) -> Int64:
    """Return an integer for each group label, numbered in order of first occurrence."""
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(group, len(indices)) for group in groups], np.int64)


def assign_stratified_folds(
    positive: Mask, groups: Int64, n_folds: int, rng: np.random.Generator
) -> Int64:
    """Return each row's fold. Groups are not split, and each column's positives are balanced.

    scikit-learn's splitters stratify on one label only. Here the groups with the largest fraction
    of some class are assigned first, each to the fold that has the least of its classes.
    """
    columns = np.column_stack([positive, ~positive.any(1)])
    counts = np.zeros((groups.max() + 1, columns.shape[1]))
    np.add.at(counts, groups, columns)
    fractions, sizes = counts / np.maximum(counts.sum(0), 1), np.bincount(groups)
    order = rng.permutation(len(counts))
    fold_fractions, fold_sizes = np.zeros((n_folds, columns.shape[1])), np.zeros(n_folds)
    folds = np.zeros(len(counts), np.int64)
    for group in order[np.argsort(-fractions[order].max(1), kind="stable")]:
        folds[group] = np.lexsort([fold_sizes, (fold_fractions @ fractions[group]).round(12)])[0]
        fold_fractions[folds[group]] += fractions[group]
        fold_sizes[folds[group]] += sizes[group]
    return folds[groups]


def normalize_rows(rows: Float32) -> Float32:
    """Scale each row to unit L2 norm. A row of zeros is unchanged."""
    norms = np.linalg.norm(rows, axis=-1, keepdims=True)
    return np.asarray(rows / np.maximum(norms, np.float32(1e-20)))


def fit_spherical_kmeans(
    points: Float32, n_clusters: int, n_iter: int, rng: np.random.Generator, *, antipodal: bool
) -> Float32:
    """Return unit-norm centroids, shaped (n_clusters, features).

    With ``antipodal``, a point and its negative belong to the same cluster, and each point is
    weighted by its signed projection on the centroid. An empty cluster's centroid does not move.
    """
    centroids = points[rng.choice(len(points), n_clusters, replace=len(points) < n_clusters)]
    point_indices = np.arange(len(points))
    for _ in range(n_iter):
        centroids = normalize_rows(centroids)
        projections = points @ centroids.T
        nearest = (np.abs(projections) if antipodal else projections).argmax(1)
        weights = np.zeros_like(projections)
        weights[point_indices, nearest] = projections[point_indices, nearest] if antipodal else 1
        centroids += weights.T @ points
    return normalize_rows(centroids)


def fit_randomized_pca(
    rows: Float32, n_components: int, rng: np.random.Generator
) -> tuple[Float32, Float32]:
    """Return the ascending variances and the principal axes (features, components) of centred rows.

    It runs two steps of the subspace iteration of Halko, Martinsson and Tropp (2011). There are
    at most as many components as features.
    """
    n_features = rows.shape[1]
    basis = rng.standard_normal((n_features, min(n_components, n_features)), np.float32)
    for _ in range(2):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    projected = rows @ basis
    variances, rotation = np.linalg.eigh(projected.T @ projected / len(rows))
    return variances, basis @ rotation  # type: ignore[return-value]  # the stubs widen to float64
