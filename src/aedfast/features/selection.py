"""Information gain and correlation-based feature selection (Hall, 1999), with Weka's defaults."""

import heapq
import math
from functools import cache
from itertools import count
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from aedfast._utils.validation import check_integer
from aedfast.types import Float64, Int64, Mask

MAX_STALE_EXPANSIONS = 5  # consecutive expansions without an improvement that end the search
MIN_IMPROVEMENT = 1e-5


def _compute_x_log_x(counts: Any) -> Any:
    return counts * np.log2(np.maximum(counts, 1))


def _compute_total_entropy(counts: NDArray[Any]) -> Any:
    """Return the entropy of counts along the first axis, times their total."""
    return _compute_x_log_x(counts.sum(0)) - _compute_x_log_x(counts).sum(0)


def find_mdl_splits(values: NDArray[Any], labels: Int64) -> list[int]:
    """Discretise sorted values as Fayyad and Irani (1993) do. Return where each later bin begins.

    An interval is split where the entropy of the labels falls most, if that saves more bits than
    describing the split costs. As in Weka, the candidates are the boundaries of unequal values.
    """
    boundaries = np.flatnonzero(values[1:] != values[:-1]) + 1
    cumulative = np.zeros((labels.max() + 1, len(labels) + 1), np.int64)
    np.cumsum(labels == np.arange(len(cumulative))[:, np.newaxis], 1, out=cumulative[:, 1:])
    splits, intervals = [], [(0, len(values))]
    while intervals:
        start, stop = intervals.pop()
        first, last = boundaries.searchsorted([start + 1, stop])
        candidates = boundaries[first:last]
        total = cumulative[:, stop] - cumulative[:, start]
        if not len(candidates) or np.count_nonzero(total) < 2:
            continue
        left = cumulative.take(candidates, 1) - cumulative[:, start, np.newaxis]
        right = total[:, np.newaxis] - left
        best = np.argmin(_compute_total_entropy(left) + _compute_total_entropy(right))
        parts = np.column_stack([total, left[:, best], right[:, best]])
        bits, n_classes = _compute_total_entropy(parts), np.count_nonzero(parts, axis=0)
        weighted_entropies = n_classes * bits / parts.sum(0)
        cost = math.log2(len(candidates) * (3 ** int(n_classes[0]) - 2))
        cost = cost - weighted_entropies[0] + weighted_entropies[1:].sum()
        if bits[0] - bits[1:].sum() > max(0, cost):
            splits.append(int(candidates[best]))
            intervals += [(start, splits[-1]), (splits[-1], stop)]
    return sorted(splits)


class SortedFeatures:
    """Sorts each column once, so that it can be discretised for any number of label vectors."""

    def __init__(self, rows: NDArray[Any]) -> None:
        columns = np.ascontiguousarray(rows.T)
        self._order = columns.argsort(1)
        self._values = np.take_along_axis(columns, self._order, 1)

    def discretize_features(self, labels: Int64) -> DiscretizedFeatures:
        """``labels`` are class indices. Rows labelled -1 are excluded."""
        known = labels >= 0
        bins = np.empty((len(self._order), len(labels)), np.int64)
        for feature_bins, order, values in zip(bins, self._order, self._values, strict=True):
            if not known.all():
                order, values = order[known[order]], values[known[order]]
            sizes = np.diff([0, *find_mdl_splits(values, labels[order]), len(order)])
            feature_bins[order] = np.repeat(np.arange(len(sizes)), sizes)
        return DiscretizedFeatures(np.vstack([bins, labels]).compress(known, 1))


class DiscretizedFeatures:
    """Each feature's bin numbers, shaped (features + 1, rows). The labels come last."""

    def __init__(self, bins: Int64) -> None:
        self._bins, self._n_bins = bins, bins.max(1) + 1
        totals = [_compute_total_entropy(np.bincount(row)) for row in bins]
        self._entropies = np.array(totals) / bins.shape[1]

    def _compute_mutual_information(self, index: int) -> Float64:
        """Return the mutual information of one variable with each feature, in bits."""
        variable, n_bins = self._bins[index], self._n_bins[index]
        joint_counts = (np.bincount(other * n_bins + variable) for other in self._bins[:-1])
        joint = np.divide([*map(_compute_total_entropy, joint_counts)], len(variable))
        information = self._entropies[:-1] + self._entropies[index] - joint
        return np.asarray(information.clip(0) * (self._n_bins[:-1] > 1))

    def compute_information_gain(self) -> Float64:
        """Eq. 2: H(class) - H(class | feature)."""
        return self._compute_mutual_information(-1)

    def compute_symmetrical_uncertainty(self, index: int = -1) -> Float64:
        """Return each feature's correlation with variable ``index`` (-1: the labels), in [0, 1]."""
        total = self._entropies[:-1] + self._entropies[index]
        information = self._compute_mutual_information(index)
        return np.asarray(2 * information / np.where(total > 0, total, 1))

    def find_best_subset(self, *, locally_predictive: bool = True) -> tuple[list[int], float]:
        """Return the features that a forward best-first search finds, and their merit by eq. 3.

        With ``locally_predictive``, a feature then joins them if it correlates more with the
        labels than with any of them. The merit is that of the search's subset.
        """
        relevance = self.compute_symmetrical_uncertainty()
        redundancy = cache(self.compute_symmetrical_uncertainty)
        best: frozenset[int] = frozenset()
        best_merit, stale, seen = 0.0, 0, {best}
        tiebreaker = count()
        queue = [(0.0, next(tiebreaker), best)]
        while queue and stale < MAX_STALE_EXPANSIONS:
            subset, stale = heapq.heappop(queue)[2], stale + 1
            members = sorted(subset)
            overlap = sum(map(redundancy, members), np.zeros(len(relevance)))
            # k r_cf is the sum of the relevances, and k (k - 1) r_ff the sum over ordered pairs.
            pairs = overlap[members].sum() - len(members) + 2 * overlap
            merits = (relevance[members].sum() + relevance) / np.sqrt(len(members) + 1 + pairs)
            for feature in np.flatnonzero(relevance).tolist():
                if (larger := subset | {feature}) not in seen:
                    seen.add(larger)
                    heapq.heappush(queue, (-merits[feature], next(tiebreaker), larger))
                    if merits[feature] > best_merit + MIN_IMPROVEMENT:
                        best, best_merit, stale = larger, float(merits[feature]), 0
        chosen = set(best)
        if locally_predictive:
            for feature in np.argsort(-relevance, kind="stable").tolist():
                if relevance[feature] > max((redundancy(i)[feature] for i in chosen), default=0):
                    chosen.add(feature)
        return sorted(chosen), best_merit


class _Selector(SelectorMixin, BaseEstimator):  # type: ignore[misc]
    support_: Mask

    def _discretize_features(self, X: ArrayLike, y: ArrayLike) -> DiscretizedFeatures:
        rows, labels = validate_data(self, X, y)
        check_classification_targets(labels)
        return SortedFeatures(rows).discretize_features(np.unique(labels, return_inverse=True)[1])

    def _get_support_mask(self) -> Mask:
        check_is_fitted(self)
        return self.support_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class InformationGain(_Selector):
    """Selects the features with the highest information gain about the class.

    Parameters
    ----------
    k
        The number of features to keep. None keeps every feature with a positive gain.

    Attributes
    ----------
    scores_ : (features,)
        Each feature's information gain in bits, after MDL discretisation.
    """

    def __init__(self, k: int | None = 10) -> None:
        self.k = k

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to ``X``, shaped (rows, features), and labels ``y``, shaped (rows,). Return self."""
        k = None if self.k is None else check_integer(self.k, "k")
        self.scores_ = self._discretize_features(X, y).compute_information_gain()
        ranks = np.argsort(-self.scores_, kind="stable").argsort()
        self.support_ = self.scores_ > 0 if k is None else ranks < k
        return self


class CorrelationSelector(_Selector):
    """Keeps features that correlate with the class and not with each other (CFS).

    Parameters
    ----------
    locally_predictive
        After the search, also keep each feature that correlates more with the class than with any
        that is kept, as Weka does.

    Attributes
    ----------
    scores_ : (features,)
        Each feature's symmetrical uncertainty with the class.
    merit_
        ``k r_cf / sqrt(k + k (k - 1) r_ff)`` for the subset that the search found.
    """

    def __init__(self, *, locally_predictive: bool = True) -> None:
        self.locally_predictive = locally_predictive

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to ``X``, shaped (rows, features), and labels ``y``, shaped (rows,). Return self."""
        table = self._discretize_features(X, y)
        chosen, self.merit_ = table.find_best_subset(locally_predictive=self.locally_predictive)
        self.scores_ = table.compute_symmetrical_uncertainty()
        self.support_ = np.isin(np.arange(len(self.scores_)), chosen)
        return self
