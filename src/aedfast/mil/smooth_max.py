"""Logistic regression on the smooth maximum of a bag's instance scores.

A bag's score is ``log(mean(exp(r * (w . x + b)))) / r``. Every class of every subset is one column
of ``w``, so all of them are trained by the same two matrix products per batch.
"""

from collections import deque
from dataclasses import replace
from functools import partial
from itertools import batched, pairwise
from typing import Any, NamedTuple

import numpy as np

from aedfast._serialization.arrays import evict_mapped_pages
from aedfast._utils.bags import make_non_finite_bag_error
from aedfast._utils.linear import Linear, compute_smooth_max
from aedfast._utils.numerics import expit
from aedfast._utils.threads import limit_blas_threads, map_jobs
from aedfast._utils.validation import check_integer, check_positive, make_rng
from aedfast.mil.problem import MILProblem, is_balanced
from aedfast.mil.scorers import Scorer
from aedfast.mil.smooth_scorer import MAX_NEIGHBOURS, SmoothScorer
from aedfast.mil.solvers.adam import Adam
from aedfast.mil.solvers.whitening import Whitener, fit_whitener
from aedfast.types import Float32, Float64, Int64

NOISE_STD = 0.9  # On each whitened feature, when C is 1. It regularises the weights.
WEIGHT_STEP_SIZE, BIAS_STEP_SIZE = 0.19, 0.06
UNIT_SHARPNESS_ROWS = 20  # By default, a bag of this many rows is pooled with a sharpness of 1.
MIN_BATCH_SIZE, MAX_BATCHES_PER_EPOCH = 32, 24
MAX_RUNS = 4  # That are averaged. Fewer are used as the classes grow, to bound the cost.
# One thread's share of the work: the values of a batch's rows, or the columns.
SHARD_VALUES, SHARD_COLUMNS = 2**19, 256


class SmoothMaxLearner:
    """``SmoothMax``, which documents the parameters, without the cost of importing scikit-learn."""

    def __init__(
        self,
        C: float = 1.0,
        *,
        sharpness: float | None = 2.0,
        competition: float = 0.0,
        n_steps: int = 200,
        stride: int = 1,
        scale_floor: float = 0.0,
        neighbours: int = 0,
        class_weight: Any = "balanced",
        n_threads: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.C = C
        self.sharpness = sharpness
        self.competition = competition
        self.n_steps = n_steps
        self.stride = stride
        self.scale_floor = scale_floor
        self.neighbours = neighbours
        self.class_weight: Any = class_weight
        self.n_threads: int | None = n_threads
        self.random_state = random_state

    def fit_scorers(self, problem: MILProblem) -> list[Scorer]:
        noise_std = NOISE_STD / check_positive(self.C, "C") ** 0.5
        sharpness = _choose_sharpness(problem) if self.sharpness is None else self.sharpness
        sharpness = check_positive(sharpness, "sharpness")
        competition = check_positive(self.competition, "competition", allow_zero=True)
        step_count = check_integer(self.n_steps, "n_steps")
        scale_floor = check_positive(self.scale_floor, "scale_floor", allow_zero=True)
        neighbours = check_integer(self.neighbours, "neighbours", 0, MAX_NEIGHBOURS)
        rng, balances_classes = make_rng(self.random_state), is_balanced(self.class_weight)
        loss = _Loss(problem, sharpness, noise_std, check_integer(self.stride, "stride"))
        if problem.is_preliminary:
            step_count = -(-step_count // 2)
        with limit_blas_threads():
            whitener = fit_whitener(problem.real_bags, scale_floor, rng)
            weights, biases = _average_runs(loss, whitener, step_count, rng)
        # The loss balances the classes halfway. The bias completes that, or undoes it.
        biases += loss.prior_logits * (-0.5 if balances_classes else 0.5)
        fit_count = len(problem.subsets)
        fits = zip(np.split(weights.T, fit_count), np.split(biases, fit_count), strict=True)
        return [
            SmoothScorer(Linear.from_arrays(*fit), sharpness, neighbours, None, competition)
            for fit in fits
        ]


def _choose_sharpness(problem: MILProblem) -> float:
    """A sound is a smaller part of a longer bag, so pooling must be closer to the maximum."""
    lengths = [len(problem.bags[index]) for index in np.flatnonzero(problem.positive.any(1))]
    return float(np.clip((np.median(lengths) / UNIT_SHARPNESS_ROWS) ** 0.25, 1, 3))


class _Shard(NamedTuple):
    """Some bags of a batch, the rows that are read of each, and one normal draw per row."""

    bag_indices: Int64
    rows: list[Float32]
    draws: Float32


class _Loss:
    """The logistic loss of every column, estimated from batches that oversample rare classes."""

    def __init__(
        self, problem: MILProblem, sharpness: float, noise_std: float, stride: int
    ) -> None:
        self.problem, self.sharpness = problem, sharpness
        self.noise_std, self.stride = noise_std, stride
        positives = problem.weights * problem.positive
        negatives = problem.weights - positives
        # An open-set fit has classes with no positives.
        odds = np.maximum((problem.subsets @ positives) / (problem.subsets @ negatives), 1e-6)
        self.prior_logits = np.log(odds).ravel()
        self._positive_weights = odds**-0.5  # (fits, classes)
        weights = positives * self._positive_weights[0] + negatives
        self._sampling_weights = (weights / weights.sum(0)).max(1)

    def draw_batches(self, step_count: int, rng: np.random.Generator) -> list[Int64]:
        """Spread each bag's draws evenly over the run, as shuffled epochs do."""
        weights, bag_count = self._sampling_weights, len(self._sampling_weights)
        batch_size = max(min(MIN_BATCH_SIZE, bag_count), bag_count // MAX_BATCHES_PER_EPOCH)
        ends = np.cumsum(weights) * (step_count * batch_size / weights.sum())
        counts = np.diff(np.floor(ends + rng.random()), prepend=0).astype(np.int64)
        indices = np.repeat(np.arange(bag_count), counts)
        repeats = np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]
        order = np.argsort((repeats + rng.random(len(indices))) / counts[indices])
        return np.array_split(indices[order], step_count)

    def draw_shards(self, batch: Int64, rng: np.random.Generator) -> list[_Shard]:
        bags = [self.problem.bags[index] for index in batch.tolist()]
        if augmented := self.problem.augmented_bags:
            versions = [(bag, *augmented[i]) for bag, i in zip(bags, batch.tolist(), strict=True)]
            choices = rng.integers([len(options) for options in versions]).tolist()
            bags = [options[choice] for options, choice in zip(versions, choices, strict=True)]
        phases = rng.integers(np.minimum([len(bag) for bag in bags], self.stride)).tolist()
        rows = [bag[phase :: self.stride] for bag, phase in zip(bags, phases, strict=True)]
        ends = np.cumsum([part.size for part in rows])
        shard_size = ends[-1] / np.ceil(ends[-1] / SHARD_VALUES)
        bounds = [0, *np.flatnonzero(np.diff((ends - 1) // shard_size)) + 1, len(rows)]
        return [
            _Shard(batch[a:b], rows[a:b], rng.standard_normal(sum(map(len, rows[a:b])), np.float32))
            for a, b in pairwise(bounds)
        ]

    def compute_gradients(
        self,
        columns: Int64,
        weights: Float32,
        biases: Float32,
        noise_stds: Float32,
        shard: _Shard,
        rows: Float32,
    ) -> tuple[Float32, Float32, Float32]:
        """Return the gradients by the weights, the biases and ``noise_stds``.

        Noise on every feature moves a score by one normal draw times ``noise_std * |w|``.
        """
        problem, indices = self.problem, shard.bag_indices
        sizes = np.array([len(part) for part in shard.rows])
        with np.errstate(all="ignore"):
            scores = rows @ weights
            scores += biases + shard.draws[:, np.newaxis] * noise_stds
        if not np.isfinite(scores).all():
            raise make_non_finite_bag_error(problem.bags)
        slopes = np.empty_like(scores)
        bag_scores = compute_smooth_max(scores, sizes, self.sharpness, slopes)
        fits, classes = np.divmod(columns, problem.positive.shape[1])
        is_positive = problem.positive[indices].take(classes, 1)
        errors = expit(bag_scores) - is_positive
        errors *= np.where(is_positive, self._positive_weights[fits, classes], 1)
        errors *= problem.subsets.T[indices][:, fits] * problem.weights[indices].take(classes, 1)
        errors /= self._sampling_weights[indices, np.newaxis]
        slopes *= errors.repeat(sizes, 0)
        return rows.T @ slopes, slopes.sum(0), shard.draws @ slopes


def _gather_rows(whitener: Whitener, whitens_rows: bool, shard: _Shard) -> Float32:
    with np.errstate(all="ignore"):
        rows = np.concatenate(shard.rows)
        evict_mapped_pages(shard.rows)
        rows -= whitener.mean
        return whitener.transform_rows(rows) if whitens_rows else rows


class _ColumnOptimizer:
    """Optimises some columns, which are independent of the others.

    Whitening is applied either to the rows or to the weights, whichever are fewer.
    """

    def __init__(
        self, loss: _Loss, whitener: Whitener, step_count: int, whitens_rows: bool, columns: Int64
    ) -> None:
        self._loss, self._whitener, self._whitens_rows = loss, whitener, whitens_rows
        self._columns, masks = columns, loss.problem.feature_masks
        self._masks = None if masks is None else masks.take(columns, 1, mode="wrap")
        self._weights = Adam(np.zeros((len(whitener.mean), len(columns)), "f4"), WEIGHT_STEP_SIZE)
        self._biases = Adam(
            (loss.prior_logits[np.newaxis, columns] / 2).astype("f4"), BIAS_STEP_SIZE
        )
        self._totals = (
            np.zeros_like(self._weights.parameters),
            np.zeros_like(self._biases.parameters),
        )
        self._summed_steps = -(step_count // 2)

    def _apply_masks(self, values: Float32) -> Float32:
        return values if self._masks is None else values * self._masks

    def take_step(self, shards: list[_Shard], rows: list[Float32] | None = None) -> None:
        """Follow one batch. Without its gathered ``rows``, the threads share its shards."""
        loss, whitener, weights = self._loss, self._whitener, self._weights.parameters
        norms = np.sqrt(self._weights.squared_norms) + np.float32(1e-6)
        if not self._whitens_rows:
            weights = self._apply_masks(whitener.transform_weights(weights))
        parameters = self._columns, weights, self._biases.parameters, loss.noise_std * norms

        def compute_gradients(index: int) -> tuple[Float32, Float32, Float32]:
            shard = shards[index]
            values = rows[index] if rows else _gather_rows(whitener, self._whitens_rows, shard)
            return loss.compute_gradients(*parameters, shard, values)

        results = (map if rows else map_jobs)(compute_gradients, range(len(shards)))
        weight_gradient, bias_gradient, noise_gradient = totals = next(results)
        for result in results:
            for total, gradient in zip(totals, result, strict=True):
                total += gradient
        if not self._whitens_rows:
            weight_gradient = whitener.transform_gradient(self._apply_masks(weight_gradient))
        self._weights.apply_gradient(weight_gradient, loss.noise_std * noise_gradient / norms)
        self._biases.apply_gradient(bias_gradient[np.newaxis])
        self._summed_steps += 1
        if self._summed_steps > 0:
            for total, optimizer in zip(self._totals, (self._weights, self._biases), strict=True):
                total += optimizer.parameters

    def take_steps(self, batches: list[tuple[list[_Shard], list[Float32]]]) -> None:
        for batch in batches:
            self.take_step(*batch)

    def compute_average(self) -> tuple[Float64, Float64]:
        weights, biases = (total / np.float32(self._summed_steps) for total in self._totals)
        unwhitened = self._apply_masks(self._whitener.transform_weights(weights)).astype(np.float64)
        return unwhitened, biases[0] - self._whitener.mean @ unwhitened


def _average_runs(
    loss: _Loss, whitener: Whitener, step_count: int, rng: np.random.Generator
) -> tuple[Float64, Float64]:
    """Minimise the loss. A final first subset gets the mean of several independent runs.

    A rare class's fit depends on which instances it settles on early, and more steps only overfit.
    """
    problem, class_count = loss.problem, loss.problem.positive.shape[1]
    run_count = min(MAX_RUNS, SHARD_COLUMNS // class_count) if problem.is_first_subset_final else 1
    if run_count < 2:
        return _minimize_loss(loss, whitener, step_count, rng)
    first_subset = replace(problem, subsets=problem.subsets[:1])
    first_loss = _Loss(first_subset, loss.sharpness, loss.noise_std, loss.stride)
    jobs = [(loss, rng), *((first_loss, child) for child in rng.spawn(run_count - 1))]
    result, *others = map_jobs(
        lambda job: _minimize_loss(job[0], whitener, step_count, job[1]), jobs
    )
    for values, *other_values in zip(result, *others, strict=True):
        values[..., :class_count] = sum(other_values, values[..., :class_count]) / run_count
    return result


def _minimize_loss(
    loss: _Loss, whitener: Whitener, step_count: int, rng: np.random.Generator
) -> tuple[Float64, Float64]:
    """Return the weights (features, columns) and the biases, averaged over the later steps.

    Threads share a batch's rows. If it has few rows for its columns, they share the columns
    instead, and each takes several steps while its weights are in the cache.
    """
    batches, columns = loss.draw_batches(step_count, rng), np.arange(len(loss.prior_logits))
    row_count = max(1, sum(len(loss.problem.bags[i]) for i in batches[0]) // loss.stride)
    # Whitening a column costs twice as much as a row, since its gradient is transformed too.
    has_few_rows = row_count < 2 * len(columns)
    whitens_rows = has_few_rows and loss.problem.feature_masks is None
    create_optimizer = partial(_ColumnOptimizer, loss, whitener, step_count, whitens_rows)
    if len(columns) <= SHARD_COLUMNS or not has_few_rows:
        optimizer = create_optimizer(columns)
        for batch in batches:
            optimizer.take_step(loss.draw_shards(batch, rng))
        return optimizer.compute_average()

    def gather_batch(shards: list[_Shard]) -> tuple[list[_Shard], list[Float32]]:
        return shards, [_gather_rows(whitener, whitens_rows, shard) for shard in shards]

    block_count = 2 * -(-len(columns) // (2 * SHARD_COLUMNS))
    optimizers = [*map(create_optimizer, np.array_split(columns, block_count))]
    batch_values = max(row_count, len(batches[0])) * len(whitener.mean)
    for group in batched(batches, max(1, 8 * SHARD_VALUES // batch_values), strict=False):
        gathered = [*map_jobs(gather_batch, [loss.draw_shards(batch, rng) for batch in group])]
        deque(map_jobs(partial(_ColumnOptimizer.take_steps, batches=gathered), optimizers), 0)
    weights, biases = zip(*map_jobs(_ColumnOptimizer.compute_average, optimizers), strict=True)
    return np.hstack(weights), np.concatenate(biases)
