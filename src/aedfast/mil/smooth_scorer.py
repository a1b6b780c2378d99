"""A linear score per instance, pooled by a smooth maximum."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from aedfast._utils.linear import Linear, compute_smooth_max
from aedfast._utils.validation import check_integer, check_positive
from aedfast.exceptions import InputError
from aedfast.mil.scorers import InstanceScorer
from aedfast.types import Float32, Int64

MAX_NEIGHBOURS = 1000
SMOOTHING_WEIGHT = 0.6  # of the difference between a neighbourhood's score and its centre's
MAX_RISE = 3.0  # of that difference, so that a clear event does not spread into the steps around it
COMPETITOR_ODDS = 7.0  # another class starts to lower a score at odds of one in this many
MAX_PENALTY = 2.0  # from competition, so that two simultaneous sounds are both found
MAX_COMPETITOR_SCORE = 8  # above it, float32 cannot subtract one class's odds from the total
MAX_SCORE = 600  # its exponential fits in float64


@dataclass(frozen=True, eq=False)
class SmoothScorer(InstanceScorer):
    """A timeline step moves towards the smooth maximum of its ``neighbours`` on each side.

    Training rewards only an event's clearest step, and this spreads its score over the others. No
    step exceeds its ``ceiling``, which is computed without context.

    One step seldom holds two classes, so a score falls by ``competition`` times the log of one
    plus the odds of all the others.
    """

    validates_bags = True

    linear: Linear
    sharpness: float
    neighbours: int
    ceiling: Linear | None = None
    competition: float = 0.0

    def __post_init__(self) -> None:
        check_positive(self.sharpness, "sharpness")
        check_positive(self.competition, "competition", allow_zero=True)
        check_integer(self.neighbours, "neighbours", 0, MAX_NEIGHBOURS)
        if self.ceiling and self.ceiling.weights.shape != self.linear.weights.shape:
            raise InputError(
                f"ceiling.weights.shape must be {self.linear.weights.shape}, "
                f"got {self.ceiling.weights.shape}"
            )

    @property
    def context_radius(self) -> int:
        return self.neighbours

    def project_instances(self, instances: Float32) -> Float32:
        scores = self._apply_competition(self.linear(instances))
        return np.hstack([scores, self.ceiling(instances)]) if self.ceiling else scores

    def _apply_competition(self, scores: Float32) -> Float32:
        if not self.competition or scores.shape[1] == 1:
            return scores
        odds = COMPETITOR_ODDS * np.exp(scores.clip(-30, MAX_COMPETITOR_SCORE))
        others = np.maximum(odds.sum(1, keepdims=True) - odds, 0)
        return np.asarray(scores - np.minimum(self.competition * np.log1p(others), MAX_PENALTY))

    def _select_scores(self, rows: Float32) -> Float32:
        return rows[:, : len(self.linear.biases)]

    def score_rows(self, rows: Float32) -> Float32:
        scores = self._select_scores(rows)
        return np.minimum(scores, rows[:, scores.shape[1] :]) if self.ceiling else scores

    def score_instances(self, bags: Sequence[Float32]) -> Float32:
        return self._apply_competition(self.linear.transform_bags(bags))

    def score_bags(self, bags: Sequence[Float32]) -> Float32:
        if self.competition:
            return super().score_bags(bags)
        return self.linear.transform_bags(bags, self.sharpness)

    def pool_concatenated(self, rows: Float32, sizes: Int64) -> Float32:
        return compute_smooth_max(self._select_scores(rows), sizes, self.sharpness)

    def score_steps(self, rows: Float32, start: int, n_steps: int) -> Float32:
        """Pad with the edge rows. Shifted copies keep each sum independent of ``n_steps``."""
        radius = self.neighbours
        padded = self._select_scores(
            rows.take(np.arange(start, start + n_steps + 2 * radius), 0, mode="clip")
        )
        odds = np.exp(padded.clip(-MAX_SCORE, MAX_SCORE), dtype=np.float64)
        for length in (n_steps + radius, n_steps):  # two boxes make a triangle
            odds = sum((odds[i + 1 : i + 1 + length] for i in range(radius)), odds[:length])
        centres, smoothed = padded[radius : radius + n_steps], np.log(odds / (radius + 1) ** 2)
        steps = centres + SMOOTHING_WEIGHT * np.minimum(smoothed - centres, MAX_RISE)
        if self.ceiling:
            steps = np.minimum(
                steps, rows[start + radius : start + radius + n_steps, steps.shape[1] :]
            )
        return np.asarray(steps, np.float32)
