"""The training problem that every bag classifier solves, and class-balanced samples of it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from aedfast._utils.bags import make_non_finite_bag_error
from aedfast.exceptions import InputError
from aedfast.mil.scorers import Scorer
from aedfast.types import Float32, Float64, Int64, Mask

MAX_NEGATIVE_FRACTION = 0.2  # for frames of no class, unless an equal split gives more


@dataclass(frozen=True, eq=False)
class MILProblem:
    """One binary problem per column, to be solved once for each subset of the bags.

    Passing the subsets together lets a classifier share work between the folds of a
    cross-validation. Each subset has a positive and a negative bag for every column.

    Attributes
    ----------
    bags
        C-contiguous float32, perhaps read-only views of a memory map.
    positive, weights : (bags, columns)
        A weight of zero excludes the bag from that column, where its label is unknown.
    subsets : (fits, bags)
    groups : (bags,)
        Bags of one group are related, so no split may separate them.
    allow_smaller_model
        Whether to reduce a model size that is too large for the data, instead of raising an error.
    n_synthetic
        The number of trailing bags that are synthetic negatives. They are outliers, so a stage
        that models the data distribution reads ``real_bags``.
    feature_masks : (features, columns)
        Factors from 0 to 1 that confine a column's weights to some of the features.
    augmented_bags
        Augmented copies of each bag, which have the same labels.
    is_preliminary
        Whether this is a preliminary fit, which only guides the next and may stop early.
    is_first_subset_final
        Whether the first subset's fit is the final model, which may then be trained for longer.
    """

    bags: list[Float32]
    positive: Mask
    weights: Float64
    subsets: Mask
    groups: Int64
    allow_smaller_model: bool = False
    n_synthetic: int = 0
    feature_masks: Float32 | None = None
    augmented_bags: list[tuple[Float32, ...]] | None = None
    is_preliminary: bool = False
    is_first_subset_final: bool = False

    @property
    def real_bags(self) -> list[Float32]:
        return self.bags[: len(self.bags) - self.n_synthetic]

    def select_bags(self, indices: Int64) -> Self:
        """Return a copy with these bags. The synthetic ones must stay at the end, once each."""
        return replace(
            self,
            bags=[self.bags[i] for i in indices],
            positive=self.positive[indices],
            weights=self.weights[indices],
            subsets=self.subsets[:, indices],
            groups=self.groups[indices],
            augmented_bags=self.augmented_bags and [self.augmented_bags[i] for i in indices],
        )


def balance_weights(weights: Float64, positive: Mask) -> Float64:
    """Rescale ``weights`` so that positives and negatives each hold half of a column's total."""
    total, positive_total = weights.sum(0), (weights * positive).sum(0)
    return np.asarray(
        weights * total / (2 * np.where(positive, positive_total, total - positive_total))
    )


class BagLearner(Protocol):
    """The interface that training requires of a bag classifier."""

    def fit_scorers(self, problem: MILProblem) -> list[Scorer]: ...


def is_balanced(class_weight: Any) -> bool:
    balanced = isinstance(class_weight, str) and class_weight == "balanced"
    if not (balanced or class_weight is None or isinstance(class_weight, dict)):
        raise InputError(f"class_weight must be None, 'balanced' or a dict, got {class_weight!r}")
    return balanced


class FrameSample(NamedTuple):
    """Sampled instances, each with the labels, weights and index of its bag."""

    rows: Float32
    positive: Mask
    weights: Float64
    bag_indices: Int64

    def select_rows(self, selection: Any) -> Self:
        return type(self)(*(part[selection] for part in self))

    def select_columns(self, column_mask: Mask) -> Self:
        return self._replace(
            positive=self.positive[:, column_mask], weights=self.weights[:, column_mask]
        )

    @property
    def has_both_labels(self) -> Mask:
        """A mask of the columns that have both positive and negative frames."""
        known = self.weights > 0
        return np.asarray((known & self.positive).any(0) & (known & ~self.positive).any(0))


def sample_frames(problem: MILProblem, max_frames: int, rng: np.random.Generator) -> FrameSample:
    """Return about ``max_frames`` instances, evenly spaced within each bag."""
    sizes = np.array([len(bag) for bag in problem.bags]) * problem.weights.any(1)
    counts = (
        sizes
        if sizes.sum() <= max_frames
        else _allocate_counts(_compute_bag_fractions(problem, sizes), sizes, max_frames, rng)
    )
    for subset in problem.subsets:  # each fit needs positives and negatives in every column
        for has_label in (problem.positive, ~problem.positive):
            eligible = has_label & (problem.weights > 0) & subset[:, np.newaxis]
            counts[eligible.argmax(0)[~eligible[counts > 0].any(0)]] = 1
    sampled = np.flatnonzero(counts)
    parts = [
        problem.bags[i][((np.arange(counts[i]) + phase) * sizes[i] / counts[i]).astype(int)]
        for i, phase in zip(sampled, rng.uniform(0, 0.999, len(sampled)), strict=True)
    ]
    rows, bags = np.concatenate(parts), np.repeat(sampled, counts[sampled])
    if not np.isfinite(rows).all():
        raise make_non_finite_bag_error(problem.bags)
    return FrameSample(rows, problem.positive[bags], problem.weights[bags], bags)


def _compute_bag_fractions(problem: MILProblem, sizes: Int64) -> Float64:
    """Give each class an equal fraction. Frames of a long bag are redundant, hence the root."""
    root_sizes, positive = np.sqrt(sizes), problem.positive & (problem.weights > 0)
    fractions = (positive / (root_sizes @ positive)).mean(1) * root_sizes
    negative = root_sizes * ~positive.any(1)
    if negative.any():
        equal_fraction = 1 / (positive.shape[1] + 1)
        fraction = np.clip(
            negative.sum() / root_sizes.sum(),
            equal_fraction,
            max(equal_fraction, MAX_NEGATIVE_FRACTION),
        )
        fractions = fractions * (1 - fraction) + negative * fraction / negative.sum()
    return np.asarray(fractions)


def _allocate_counts(
    fractions: Float64, sizes: Int64, max_frames: int, rng: np.random.Generator
) -> Int64:
    """Divide ``max_frames`` by ``fractions``, and redistribute what exceeds a bag's size."""
    exhausted = sizes == 0
    while True:
        targets = np.where(
            exhausted,
            sizes,
            fractions * (max_frames - sizes[exhausted].sum()) / fractions[~exhausted].sum(),
        )
        if not (too_small := targets > sizes).any():
            break
        exhausted |= too_small
    rounded = np.diff(np.floor(np.cumsum(targets) + rng.random()), prepend=0)
    return np.asarray(np.minimum(rounded, sizes), np.int64)
