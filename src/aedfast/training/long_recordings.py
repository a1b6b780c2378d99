"""Locates the tagged sounds in long recordings, so that they train as short ones would.

In a bag of an hour, any of thousands of segments can explain a tag, and the classifier soon settles
on wrong ones. So the bag is split into windows. They are all negatives for the classes that it
lacks. A preliminary fit selects the likely positives for the classes that it has.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from aedfast._serialization.arrays import evict_mapped_pages
from aedfast._utils.numerics import expit
from aedfast._utils.threads import map_jobs
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.mil.problem import BagLearner, MILProblem
from aedfast.training.dataset import ExampleFeatures
from aedfast.types import Float32, Float64, Int64

# A tagged recording is long above this duration, or above this multiple of the median duration.
MAX_BAG_SECONDS, MAX_BAG_RATIO = 120.0, 6
MIN_SHORT_BAGS = 2  # With this many short positives, a class's preliminary fit uses no long ones.
MAX_LONG_BAG_RATIO = 4  # With more long bags per short one, each long bag must yield a positive.
MAX_WINDOWS = 8  # Per recording and class.
UNCALIBRATED_WINDOWS = 3  # Taken as positive where the preliminary fit had no short positives.
MIN_PROBABILITY = 0.2


def get_max_bag_length(items: Sequence[ExampleFeatures], features: SegmentFeatureExtractor) -> int:
    """Return the row count above which a tag says too little about where its sound is."""
    limit = MAX_BAG_SECONDS / features.step_seconds
    lengths = [
        len(item.rows) for item in items if item.example.tags and item.example.events is None
    ]
    return int(np.clip(MAX_BAG_RATIO * np.median(lengths), limit / 4, limit) if lengths else limit)


def select_positive_windows(
    problem: MILProblem, max_length: float, window: int, classifier: BagLearner
) -> MILProblem:
    """Return the problem with each positive bag of over ``max_length`` rows split into windows.

    Each subset gets the windows that its own preliminary fit selected, so no fold leaks.
    """
    lengths = np.array([len(bag) for bag in problem.bags])
    is_long = problem.positive.any(1) & (lengths > max_length)
    if not is_long.any():
        return problem
    counts = np.where(is_long, np.maximum(np.rint(lengths / window), 1), 1).astype(np.int64)
    sources, starts = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts) - counts
    bags = [
        part
        for bag, count in zip(problem.bags, counts, strict=True)
        for part in np.array_split(bag, count)
    ]
    split = replace(problem.select_bags(sources), bags=bags)
    if split.augmented_bags:  # An augmented copy's windows need not hold what the original's do.
        for index in np.flatnonzero(is_long[sources]):
            split.augmented_bags[index] = ()
    is_uncertain = split.positive & is_long[sources, np.newaxis]
    short_counts, long_counts = problem.positive[~is_long].sum(0), problem.positive[is_long].sum(0)
    is_uncalibrated = short_counts < MIN_SHORT_BAGS
    is_forced = long_counts > MAX_LONG_BAG_RATIO * short_counts
    weights = split.weights * np.where(is_uncertain, is_uncalibrated, 1)
    scorers = classifier.fit_scorers(replace(split, weights=weights, is_preliminary=True))

    def select_in_bag(index: int) -> list[tuple[int, int, int, float]]:
        windows, selected = bags[starts[index] : starts[index] + counts[index]], []
        for fit in np.flatnonzero(problem.subsets[:, index]).tolist():
            scores = scorers[fit].score_bags(windows)
            for column in np.flatnonzero(problem.positive[index]).tolist():
                best = rank_windows(scores[:, column], is_uncalibrated[column], is_forced[column])
                selected += [
                    (starts[index] + i, fit, column, p) for i, p in zip(*best, strict=True)
                ]
        evict_mapped_pages(windows[:1])
        return selected

    selections = map_jobs(select_in_bag, np.flatnonzero(is_long).tolist())
    selected = [row for rows in selections for row in rows]
    indices, fits, columns, probabilities = map(np.array, zip(*selected, strict=True))
    # Each selection is a further copy of its window, for one class and one subset.
    result = replace(split, positive=split.positive & ~is_uncertain)
    result, count = (
        result.select_bags(np.concatenate([indices, np.arange(len(bags))])),
        len(selected),
    )
    result.weights[count:][is_uncertain] = 0
    result.positive[:count] = columns[:, np.newaxis] == np.arange(split.positive.shape[1])
    result.weights[:count] = result.positive[:count] * probabilities[:, np.newaxis]
    result.subsets[:, :count] = fits == np.arange(len(scorers))[:, np.newaxis]
    return result


def rank_windows(scores: Float32, is_uncalibrated: bool, is_forced: bool) -> tuple[Int64, Float64]:
    """Return the best windows' indices, and the probability that each holds the sound.

    With ``is_forced``, the probabilities are conditioned on at least one window holding it. That
    also promotes wrong windows, so it is done only for a class that lacks other examples.
    """
    best = np.argsort(-scores, kind="stable")[:MAX_WINDOWS]
    if is_uncalibrated:
        best = best[:UNCALIBRATED_WINDOWS]
        return best, np.ones(len(best))
    probabilities = expit(np.maximum(scores[best], -30, dtype=np.float64))
    if is_forced:
        with np.errstate(divide="ignore"):
            probabilities /= -np.expm1(np.log1p(-probabilities).sum())
    is_kept = probabilities >= min(MIN_PROBABILITY, probabilities[0])
    return best[is_kept], probabilities[is_kept]
