"""A search's examples, and the linear queries that are fitted to them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from aedfast._utils.numerics import expit, normalize_rows
from aedfast._utils.threads import limit_blas_threads
from aedfast.exceptions import InputError
from aedfast.labels.annotations import (
    Labels,
    get_unchecked_intervals,
    invert_intervals,
    normalize_unchecked,
)
from aedfast.mil.solvers.logistic import fit_logistic_regression
from aedfast.types import Float32, Float64

type SearchExample = str | PathLike[str] | tuple[Any, ...]
"""A path, a ``(path, onset, offset)`` or a ``Match``."""

LOSS_WEIGHT = 5.0  # the logistic regression's C
BACKGROUND_WEIGHT = 50.0  # total weight of the background rows; one positive example weighs 1
HARD_NEGATIVE_FRACTION = 0.03  # the top-scoring negative rows, which may be unlabelled positives
MAX_ROWS_PER_NEGATIVE = 64
INTERCEPT_PRIOR_STD = 1000.0  # practically unpenalised; the weights have a standard normal prior


class QueryInterval(NamedTuple):
    """A validated example, timed in seconds. For a whole file, ``offset`` is infinite."""

    path: str | PathLike[str]
    onset: float = 0.0
    offset: float = math.inf

    def __str__(self) -> str:
        times = f" from {self.onset:g} to {self.offset:g} s" if self.offset < math.inf else ""
        return f"{self.path}{times}"


def check_example(example: Any) -> QueryInterval:
    if isinstance(example, str | PathLike):
        return QueryInterval(example)
    if not _is_interval(example):
        raise InputError(
            f"an example must be a path, a (path, onset, offset) or a Match, got {example!r:.80}"
        )
    path, onset, offset = example[:3]
    if not 0 <= onset <= offset or math.isinf(onset):
        raise InputError(f"an example needs 0 <= onset <= offset, got {(path, onset, offset)}")
    return QueryInterval(path, float(onset), float(offset))


def check_examples(examples: Any) -> list[QueryInterval]:
    """Validate a list of examples, or a single example."""
    is_single = isinstance(examples, str | PathLike) or _is_interval(examples)
    if is_single or not isinstance(examples, Iterable):
        examples = [examples]
    return [check_example(example) for example in examples]


def _is_interval(value: Any) -> bool:
    return (
        isinstance(value, tuple | list)
        and len(value) in (3, 4)
        and isinstance(value[0], str | PathLike)
        and all(isinstance(number, Real) for number in value[1:])
    )


def extract_examples(labels: Labels, label: str) -> tuple[list[QueryInterval], list[QueryInterval]]:
    """Return the intervals in which the class ``label`` is present, and those where it is absent.

    The time between timed labels is in neither list, since users annotate only a few sounds.
    """
    positives, negatives = list[QueryInterval](), list[QueryInterval]()
    columns = labels.paths, labels.tags, labels.events, labels.unchecked
    for path, tags, events, unchecked in zip(*columns, strict=True):
        if timed := [event for event in events or () if event.label == label]:
            positives += [QueryInterval(path, event.onset, event.offset) for event in timed]
        elif label in tags:
            positives.append(QueryInterval(path))
        if intervals := get_unchecked_intervals(normalize_unchecked(unchecked), label):
            negatives += [
                QueryInterval(path, *interval) for interval in invert_intervals(intervals)
            ]
        elif events is None and label not in tags:
            negatives.append(QueryInterval(path))
    return positives, negatives


@dataclass(frozen=True, eq=False)
class LinearQuery:
    """The score is ``scale * (vector @ weights)``, or with an ``intercept`` a sigmoid of their sum.

    The weights are int8, so that the dot product with a stored vector is exact.
    """

    weights: NDArray[np.int8]
    scale: float
    intercept: float | None

    @classmethod
    def from_weights(cls, weights: NDArray[Any], intercept: float | None = None) -> Self:
        scale = float(np.abs(weights).max()) / 127 or 1.0
        return cls(np.rint(weights / scale).astype(np.int8), scale, intercept)

    def convert_to_scores(self, products: NDArray[Any]) -> Float64:
        scaled = self.scale * products.astype(np.float64)
        return scaled.clip(0, 1) if self.intercept is None else expit(scaled + self.intercept)

    def convert_to_product(self, score: float) -> float:
        if self.intercept is None:
            return score / self.scale
        score = float(np.clip(score, 1e-12, 1 - 1e-12))
        return float(np.log(score / (1 - score)) - self.intercept) / self.scale


def make_cosine_query(vectors: Float32) -> LinearQuery:
    """Return the query that scores by cosine similarity with the mean of ``vectors``."""
    return LinearQuery.from_weights(normalize_rows(vectors.mean(0)))


def fit_logistic_query(
    positives: Sequence[Float32], negatives: Sequence[Float32], background: Float32
) -> LinearQuery:
    """Fit a logistic regression, with the ``background`` rows as negatives of low weight.

    Those rows leave the probabilities uncalibrated. So the intercept puts a score of 0.5 midway
    between the positives and the hard negatives.
    """
    positive_rows = normalize_rows(np.array([vectors.mean(0) for vectors in positives]))
    negative_rows, sample_weights = [], [np.ones(len(positives))]
    for vectors in negatives:
        # Every step of a negative counts. With only their mean, its onset would still score high.
        parts = np.array_split(vectors, min(len(vectors), MAX_ROWS_PER_NEGATIVE))
        negative_rows += [normalize_rows(part.mean(0)) for part in parts]
        sample_weights.append(np.full(len(parts), len(parts) ** -0.5))
    sample_weights.append(np.full(len(background), BACKGROUND_WEIGHT / max(len(background), 1)))
    rows = np.vstack([positive_rows, *negative_rows, background])
    is_positive = np.arange(len(rows)) < len(positives)
    design = np.column_stack([rows, np.ones(len(rows), np.float32)])
    row_weights = LOSS_WEIGHT * np.concatenate(sample_weights)
    prior_std = np.append(np.ones(rows.shape[1]), INTERCEPT_PRIOR_STD)
    prior_mean = np.zeros_like(prior_std)
    # Newton's method starts at the prior mean, and needs fewer steps from the classes' log-odds.
    prior_mean[-1] = np.log(row_weights[is_positive].sum() / (row_weights[~is_positive].sum() or 1))
    with limit_blas_threads():
        weights = fit_logistic_regression(design, is_positive, row_weights, prior_mean, prior_std)[
            :-1
        ]
        scores = rows @ weights
    hard_negative_score = 0.0
    if not is_positive.all():
        hard_negative_score = np.quantile(scores[~is_positive], 1 - HARD_NEGATIVE_FRACTION)
    midpoint = float(scores[is_positive].mean() + hard_negative_score) / 2
    return LinearQuery.from_weights(weights, -midpoint)
