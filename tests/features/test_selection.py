from functools import partial
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import entropy
from sklearn.datasets import load_iris
from sklearn.metrics import mutual_info_score, normalized_mutual_info_score
from sklearn.utils.estimator_checks import check_estimator

from aedfast.features.selection import (
    CorrelationSelector,
    DiscretizedFeatures,
    InformationGain,
    SortedFeatures,
    find_mdl_splits,
)


def find_reference_splits(values, labels):
    """Fayyad and Irani (1993): split at the minimum entropy if the gain exceeds the MDL cost."""

    def compute_entropy(part):
        return entropy(np.bincount(part), base=2)

    def compute_split_entropy(threshold):
        return sum(
            len(p) * compute_entropy(p)
            for p in (labels[values < threshold], labels[values >= threshold])
        )

    candidates = np.unique(values)[1:]
    if not len(candidates):
        return []
    threshold = min(candidates, key=compute_split_entropy)
    sides = values < threshold, values >= threshold
    total, *parts = (
        len(set(p)) * compute_entropy(p) for p in (labels, *(labels[s] for s in sides))
    )
    cost = np.log2(len(candidates)) + np.log2(3 ** len(set(labels)) - 2) - total + sum(parts)
    if len(labels) * compute_entropy(labels) - compute_split_entropy(threshold) <= cost:
        return []
    return sorted(
        [
            threshold,
            *(c for side in sides for c in find_reference_splits(values[side], labels[side])),
        ]
    )


def compute_reference_merit(bins, labels, subset):
    """Equation 3, with symmetrical uncertainty as the correlation."""
    r_cf = np.mean([normalized_mutual_info_score(labels, bins[i]) for i in subset])
    pairs = [normalized_mutual_info_score(bins[a], bins[b]) for a, b in combinations(subset, 2)]
    k = len(subset)
    return k * r_cf / np.sqrt(k + k * (k - 1) * np.mean(pairs or 0))


def test_selectors_match_reference_on_iris():
    X, y = load_iris(return_X_y=True)
    bins = [np.digitize(column, find_reference_splits(column, y)) for column in X.T]
    gains = [mutual_info_score(y, feature_bins) / np.log(2) for feature_bins in bins]
    gain, cfs = InformationGain(k=3).fit(X, y), CorrelationSelector().fit(X, y)
    np.testing.assert_allclose(gain.scores_, gains, atol=1e-9)
    assert gain.get_support(indices=True).tolist() == sorted(np.argsort(gains)[1:])
    subsets = [subset for k in (1, 2, 3, 4) for subset in combinations(range(4), k)]
    best = max(subsets, key=partial(compute_reference_merit, bins, y))
    np.testing.assert_array_equal(cfs.transform(X), X[:, best])
    assert cfs.merit_ == pytest.approx(compute_reference_merit(bins, y, best))


def test_mdl_splits_only_at_class_boundaries():
    values = np.arange(300.0)
    assert find_mdl_splits(values, np.repeat([0, 1, 0], [70, 130, 100])) == [70, 200]
    assert find_mdl_splits(values, np.random.default_rng(0).integers(2, size=300)) == []
    assert find_mdl_splits(values * 0, np.repeat([0, 1], 150)) == []


@pytest.mark.parametrize("seed", range(8))
def test_search_finds_subset_with_maximum_merit(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=200)
    bins = np.where(
        rng.random((3, 200)) < rng.random((3, 1)), labels, rng.integers(4, size=(3, 200))
    )
    table = DiscretizedFeatures(np.vstack([bins, labels]))
    gains = [mutual_info_score(labels, feature_bins) / np.log(2) for feature_bins in bins]
    np.testing.assert_allclose(table.compute_information_gain(), gains, atol=1e-12)
    merit = partial(compute_reference_merit, bins, labels)
    chosen, actual_merit = table.find_best_subset(locally_predictive=False)
    assert actual_merit == pytest.approx(merit(chosen))
    best = max(merit(subset) for k in (1, 2, 3) for subset in combinations(range(3), k))
    assert actual_merit == pytest.approx(best, abs=2e-5)


def test_cfs_drops_redundant_feature_that_information_gain_keeps():
    a, b, noise = np.random.default_rng(0).standard_normal((3, 2000))
    X, y = np.column_stack([a, np.exp(a), b, noise, a * 0]), np.where(a + b > 0, "yes", "no")
    assert InformationGain(k=None).fit(X, y).get_support(indices=True).tolist() == [0, 1, 2]
    assert CorrelationSelector().fit(X, y).get_support(indices=True).tolist() == [0, 2]


def test_locally_predictive_adds_feature_after_search():
    y = np.arange(2000) % 2
    rare = (np.arange(2000) < 120) & (y == 1)  # the positives that the main feature misses
    X = np.column_stack([y & ~rare, rare])
    assert CorrelationSelector(locally_predictive=False).fit(X, y).support_.tolist() == [1, 0]
    assert CorrelationSelector().fit(X, y).support_.tolist() == [1, 1]


def test_unlabeled_rows_are_excluded():
    X, y = load_iris(return_X_y=True)
    known = np.arange(150) % 3 > 0
    gains = SortedFeatures(X).discretize_features(np.where(known, y, -1)).compute_information_gain()
    np.testing.assert_allclose(gains, InformationGain().fit(X[known], y[known]).scores_)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("selector", [InformationGain(), CorrelationSelector()], ids=repr)
def test_selector_passes_sklearn_estimator_checks(selector):
    check_estimator(selector)
