"""Fitted bag classifiers, in the form that streams and is stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from aedfast._serialization.base import SerializableModel
from aedfast._utils.bags import get_bag_sizes
from aedfast._utils.linear import Linear, compute_smooth_max
from aedfast._utils.streams import slice_windows
from aedfast._utils.validation import check_fraction, check_integer
from aedfast.gmm.mixture import Encoding, Mixture
from aedfast.types import Float32, Int64

VECTOR_BATCH_VALUES = 2**21  # float32 values per batch of bag vectors
INSTANCE_BATCH_VALUES = 2**17  # float32 values per batch of instances


def _iter_batches(bags: Sequence[Float32]) -> Iterator[Float32]:
    """Yield the bags' rows in order. Small bags are joined, since a call has a fixed cost."""
    values = get_bag_sizes(bags) * bags[0].shape[1]
    batches, large = np.cumsum(values) // INSTANCE_BATCH_VALUES, values > INSTANCE_BATCH_VALUES // 4
    starts = np.flatnonzero((np.diff(batches, prepend=-1) > 0) | large | np.roll(large, 1))
    for first, last in pairwise([*starts.tolist(), len(bags)]):
        yield bags[first] if last == first + 1 else np.concatenate(bags[first:last])


@dataclass(frozen=True, eq=False)
class Scorer(SerializableModel, ABC):
    """Computes one score per class, in two stages so that overlapping bags share the first.

    No result may depend on which other rows or bags are in the same call.
    """

    validates_bags = False  # whether scoring raises ValueError for unconverted bags

    @abstractmethod
    def project_instances(self, instances: Float32) -> Float32:
        """Apply the first stage, which processes each instance independently."""

    def score_rows(self, rows: Float32) -> Float32:
        """Return the score of each projected row alone. ``rows`` must not be empty."""
        return self.pool_bags(list(rows[:, np.newaxis]))

    def project_bags(self, bags: Sequence[Float32]) -> Float32:
        """Return the projected rows of all bags, concatenated."""
        if len(bags) == 1:
            return self.project_instances(bags[0])
        return np.concatenate([self.project_instances(rows) for rows in _iter_batches(bags)])

    @abstractmethod
    def pool_bags(self, bags: Sequence[Float32]) -> Float32:
        """Return scores shaped (bags, classes) for bags of projected rows."""

    @property
    def scores_instances(self) -> bool:
        """Whether a bag's score is pooled from a score for each instance."""
        return False

    @property
    def context_radius(self) -> int:
        """The number of steps on each side that a timeline step's score depends on."""
        return 0

    def score_steps(self, rows: Float32, start: int, n_steps: int) -> Float32:
        """Return the scores of ``n_steps`` timeline steps, from projected rows.

        The first step's context starts at ``rows[start]``. It may extend past either end of
        ``rows``, as in ``SlidingWindowStream``.
        """
        return self.pool_bags(slice_windows(rows, start, n_steps, 2 * self.context_radius + 1, 1))

    def score_clip_steps(self, clips: Sequence[Float32]) -> Float32:
        """Return ``score_steps`` for every step of each clip, concatenated."""
        if not self.context_radius:
            return self.score_steps(np.concatenate(clips), 0, sum(map(len, clips)))
        return np.concatenate(
            [self.score_steps(rows, -self.context_radius, len(rows)) for rows in clips]
        )

    def score_instances(self, bags: Sequence[Float32]) -> Float32:
        """Return each instance's scores as a single-instance bag, concatenated."""
        batches = (self.project_instances(rows)[:, np.newaxis] for rows in _iter_batches(bags))
        return np.concatenate([self.pool_bags(list(rows)) for rows in batches])

    def score_bags(self, bags: Sequence[Float32]) -> Float32:
        return self.pool_bags([self.project_instances(bag) for bag in bags])

    def get_stored_bags(self) -> list[Float32]:
        """Return stored training instances as bags, to be negatives of a class added later."""
        return []


@dataclass(frozen=True, eq=False)
class InstanceScorer(Scorer):
    """``project_instances`` returns instance scores, and a bag's score is their maximum."""

    def pool_bags(self, bags: Sequence[Float32]) -> Float32:
        return self.pool_concatenated(np.concatenate(bags), get_bag_sizes(bags))

    def pool_concatenated(self, rows: Float32, sizes: Int64) -> Float32:
        """Like ``pool_bags``, for bags whose rows are concatenated."""
        return compute_smooth_max(rows, sizes, np.inf)

    def score_bags(self, bags: Sequence[Float32]) -> Float32:
        return self.pool_concatenated(self.score_instances(bags), get_bag_sizes(bags))

    @property
    def scores_instances(self) -> bool:
        return True

    def score_rows(self, rows: Float32) -> Float32:
        return rows

    def score_steps(self, rows: Float32, start: int, n_steps: int) -> Float32:
        return rows[start : start + n_steps]

    def score_instances(self, bags: Sequence[Float32]) -> Float32:
        return self.project_bags(bags)


@dataclass(frozen=True, eq=False)
class LinearScorer(InstanceScorer):
    validates_bags = True

    linear: Linear

    def project_instances(self, instances: Float32) -> Float32:
        return self.linear(instances)

    def score_instances(self, bags: Sequence[Float32]) -> Float32:
        return self.linear.transform_bags(bags)

    def score_bags(self, bags: Sequence[Float32]) -> Float32:
        return self.linear.transform_bags(bags, np.inf)


@dataclass(frozen=True, eq=False)
class VectorScorer(Scorer):
    """A linear function of the bag's Fisher vector or supervector."""

    mixture: Mixture
    encoding: Encoding
    linear: Linear
    neighbours: int

    def __post_init__(self) -> None:
        check_integer(self.neighbours, "neighbours", 0, 1000)

    @property
    def context_radius(self) -> int:
        return self.neighbours

    def project_instances(self, instances: Float32) -> Float32:
        return instances

    def score_clip_steps(self, clips: Sequence[Float32]) -> Float32:
        radius = self.context_radius
        clip_windows = (
            slice_windows(rows, -radius, len(rows), 2 * radius + 1, 1) for rows in clips
        )
        return self.pool_bags([window for part in clip_windows for window in part])

    def pool_bags(self, bags: Sequence[Float32]) -> Float32:
        batch_size = 8 + VECTOR_BATCH_VALUES // self.linear.weights.shape[1]
        parts = (bags[start : start + batch_size] for start in range(0, len(bags), batch_size))
        return np.concatenate(
            [self.linear(self.mixture.encode_bags(p, self.encoding)) for p in parts]
        )


@dataclass(frozen=True, eq=False)
class MergedScorer(Scorer):
    """Scorers of one type that were trained separately.

    Part ``i`` projects to columns ``column_offsets[i]:column_offsets[i + 1]``. ``class_order``
    sorts their scores.
    """

    parts: tuple[Scorer, ...]
    column_offsets: Int64
    class_order: Int64

    @property
    def context_radius(self) -> int:
        return max(part.context_radius for part in self.parts)

    @property
    def scores_instances(self) -> bool:
        return all(part.scores_instances for part in self.parts)

    def _split_columns(self, rows: Float32) -> list[Float32]:
        return [np.ascontiguousarray(rows[:, a:b]) for a, b in pairwise(self.column_offsets)]

    def project_instances(self, instances: Float32) -> Float32:
        return np.hstack([part.project_instances(instances) for part in self.parts])

    def pool_bags(self, bags: Sequence[Float32]) -> Float32:
        pairs = zip(self.parts, zip(*map(self._split_columns, bags), strict=True), strict=True)
        return np.hstack([part.pool_bags(columns) for part, columns in pairs]).take(
            self.class_order, 1
        )

    def score_rows(self, rows: Float32) -> Float32:
        pairs = zip(self.parts, self._split_columns(rows), strict=True)
        return np.hstack([part.score_rows(columns) for part, columns in pairs]).take(
            self.class_order, 1
        )

    def score_steps(self, rows: Float32, start: int, n_steps: int) -> Float32:
        pairs = zip(self.parts, self._split_columns(rows), strict=True)
        centre = start + self.context_radius
        scores = [
            part.score_steps(columns, centre - part.context_radius, n_steps)
            for part, columns in pairs
        ]
        return np.hstack(scores).take(self.class_order, 1)

    def get_stored_bags(self) -> list[Float32]:
        return [bag for part in self.parts for bag in part.get_stored_bags()]


def compute_attention(logits: Float32, sizes: Int64, uniform_weight: float) -> Float32:
    """Return weights shaped like ``logits`` that sum to 1 in each bag of ``sizes`` rows.

    They follow the rows' odds, apart from a fraction ``uniform_weight`` that is spread evenly.
    """
    weights = np.empty(logits.shape, np.float32)
    compute_smooth_max(logits, sizes, 1.0, weights)
    uniform = (uniform_weight / sizes).astype(np.float32).repeat(sizes)
    return np.asarray(weights * np.float32(1 - uniform_weight) + uniform[:, np.newaxis])


@dataclass(frozen=True, eq=False)
class CorrectedScorer(Scorer):
    """Adds a linear ``correction`` of each instance to the scores of ``base``.

    A bag gains the mean of its instances' corrections, weighted by ``compute_attention`` of their
    base scores times ``slopes``. So a bag's score is linear in the correction's weights. The
    correction comes after any competition between classes, and a row of zeros changes nothing.
    """

    base: Scorer
    correction: Linear
    slopes: Float32
    uniform_weight: float

    def __post_init__(self) -> None:
        check_fraction(self.uniform_weight, "uniform_weight", allow_zero=True)

    @property
    def context_radius(self) -> int:
        return self.base.context_radius

    def _split_columns(self, rows: Float32) -> tuple[Float32, Float32]:
        return rows[:, : -len(self.slopes)], rows[:, -len(self.slopes) :]

    def project_instances(self, instances: Float32) -> Float32:
        return np.hstack([self.base.project_instances(instances), self.correction(instances)])

    def pool_bags(self, bags: Sequence[Float32]) -> Float32:
        (rows, corrections), sizes = self._split_columns(np.concatenate(bags)), get_bag_sizes(bags)
        logits = self.base.score_rows(rows) * self.slopes
        weighted = corrections * compute_attention(logits, sizes, self.uniform_weight)
        scores = self.base.pool_bags([bag[:, : rows.shape[1]] for bag in bags])
        return np.asarray(scores + np.add.reduceat(weighted, np.cumsum(sizes) - sizes))

    def score_rows(self, rows: Float32) -> Float32:
        rows, corrections = self._split_columns(rows)
        return self.base.score_rows(rows) + corrections

    def score_steps(self, rows: Float32, start: int, n_steps: int) -> Float32:
        rows, corrections = self._split_columns(rows)
        centre = start + self.context_radius
        return self.base.score_steps(rows, start, n_steps) + corrections[centre : centre + n_steps]
