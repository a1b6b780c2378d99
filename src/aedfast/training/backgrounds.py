"""Treats the backgrounds as unlabelled, and keeps only their reliable negatives.

This is the two-step approach to positive-unlabelled learning. A preliminary fit scores every
window of the backgrounds out of fold. The high-scoring ones are marked as unchecked, and the rest
are negatives. Where the target sounds are common, the preliminary fit also misses many of them, so
a low score is no longer reliable, and a growing fraction is marked as unchecked.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from aedfast._parallel.mapping import map_recordings, skip_failures
from aedfast._serialization.arrays import evict_mapped_pages
from aedfast._utils.threads import map_jobs
from aedfast.detection.hierarchy import ClassHierarchy
from aedfast.detection.model import Model
from aedfast.detection.streaming import Scanner
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.mil.problem import BagLearner, MILProblem
from aedfast.training.bags import make_bags, make_problem
from aedfast.training.dataset import Example, ExampleFeatures
from aedfast.types import Float32, Float64, Int64

# The folds take runs of windows in turn, since there may be only one long file.
FOLD_COUNT, RUN_COUNT = 3, 24
SUSPECT_SCORE = -1.0
# Between these fractions of suspected windows, for the most common class, the fraction of windows
# that count as negatives falls from 1 to 0.
OCCUPANCY_RANGE = (0.08, 0.2)
# A class with this many labelled negatives depends on the backgrounds by half.
HALF_DEPENDENCE_COUNT = 4
MAX_RATE_SECONDS = 4 * 3600  # Of backgrounds, in which detections are counted.


def filter_noisy_negatives(
    items: Sequence[ExampleFeatures],
    classes: Sequence[str],
    features: SegmentFeatureExtractor,
    feature_masks: Float32 | None,
    classifier: BagLearner,
) -> tuple[list[ExampleFeatures], dict[str, float]]:
    """Return the revised items, and the fraction of the backgrounds that each class leaves out.

    Mixtures take no part in the preliminary fit, and stay only if their background is negative.
    """
    mixtures = [item for item in items if item.example.kind == "mixture"]
    items = [item for item in items if item.example.kind != "mixture"]
    bags, _ = make_bags(items, classes, features)
    bag_examples = np.array([bag.example_index for bag in bags])
    kinds = np.array([item.example.kind for item in items])[bag_examples]
    (indices,) = np.nonzero(kinds == "background")
    problem = make_problem(bags, items, classes)
    negative_counts = (problem.weights * ~problem.positive)[kinds == "user"].sum(0)
    dependence = HALF_DEPENDENCE_COUNT**2 / (HALF_DEPENDENCE_COUNT**2 + negative_counts**2)
    problem.weights[indices] *= dependence
    problem = replace(
        problem,
        feature_masks=feature_masks,
        n_synthetic=int((kinds != "user").sum()),  # The backgrounds must not set the whitening.
    )
    scores = _score_out_of_fold(problem, indices, classifier)

    suspected_fractions = (scores > SUSPECT_SCORE).mean(0)
    reliability = np.interp(suspected_fractions.max(), OCCUPANCY_RANGE, (1, 0))
    negative_fractions = np.minimum(1 - suspected_fractions, np.maximum(reliability, dependence))
    # A class with no labelled negatives keeps at least its lowest-scoring window.
    kept_counts = np.maximum(np.rint(negative_fractions * len(indices)), negative_counts == 0)
    is_unknown = np.zeros_like(problem.positive)
    is_unknown[indices] = scores.argsort(0, kind="stable").argsort(0) >= kept_counts

    result = list(items)
    for index in np.unique(bag_examples[is_unknown.any(1)]).tolist():
        bag_indices = np.flatnonzero(bag_examples == index)
        padded = np.pad(is_unknown[bag_indices], ((1, 1), (0, 0)))  # A sound may span two windows.
        windows = padded[:-2] | padded[1:-1] | padded[2:]
        windows = np.where(windows.all(0), padded[1:-1], windows)
        rows = windows.repeat([len(bags[i].rows) for i in bag_indices], 0)
        for column in np.flatnonzero(rows.any(0)).tolist():
            result[index] = result[index].mark_unchecked(classes[column], rows[:, column], features)
    is_unused = np.bincount(bag_examples, ~is_unknown.all(1), len(items)) == 0
    kept = [item for item, unused in zip(result, is_unused, strict=True) if not unused]
    sources = {
        item.example.index: item.example for item in result if item.example.kind == "background"
    }
    kept += [item for item in mixtures if _has_negative_background(item.example, sources)]
    kept.sort(key=lambda item: item.example.kind == "synthetic")
    fractions = is_unknown[indices].mean(0).tolist()
    return kept, {name: value for name, value in zip(classes, fractions, strict=True) if value}


def _has_negative_background(mixture: Example, sources: dict[int, Example]) -> bool:
    assert mixture.background
    index, onset, offset = mixture.background
    unchecked = chain.from_iterable(sources[index].unchecked.values())
    return not any(start < offset and onset < stop for start, stop in unchecked)


def _score_out_of_fold(problem: MILProblem, indices: Int64, classifier: BagLearner) -> Float32:
    """Score each of these bags with a preliminary fit that left it out."""
    folds = np.arange(len(indices)) * min(len(indices), RUN_COUNT) // len(indices) % FOLD_COUNT
    subsets = np.ones((FOLD_COUNT, len(problem.bags)), bool)
    subsets[folds, indices] = False
    if not (subsets @ (problem.weights * ~problem.positive)).all():  # There is no other negative.
        return np.full(problem.positive[indices].shape, -np.inf, np.float32)
    scorers = classifier.fit_scorers(replace(problem, subsets=subsets, is_preliminary=True))

    def score_bag(position: int) -> Float32:
        bags = [problem.bags[indices[position]]]
        scores = scorers[folds[position]].score_bags(bags)
        evict_mapped_pages(bags)
        return np.asarray(scores)

    return np.vstack([*map_jobs(score_bag, range(len(indices)))])


def measure_background_rates(model: Model, items: Sequence[ExampleFeatures]) -> Float64 | None:
    """Return each class's detections per hour in an even sample of the background recordings."""
    # The intervals of an index have negative indices, and are not whole recordings.
    examples = [item.example for item in items if item.example.kind == "background"]
    if not (examples := [example for example in examples if example.index >= 0]):
        return None
    stride = 1 + int(sum(example.seconds for example in examples) / MAX_RATE_SECONDS)
    scanner = Scanner(model, ClassHierarchy(model.classes), model.calibration.event_thresholds)
    jobs = [(example.audio, None) for example in examples[::stride]]
    analyses = [analysis for _, analysis in skip_failures(map_recordings(scanner, jobs))]
    counts = Counter(event.label for analysis in analyses for event in analysis.events)
    hours = sum(analysis.seconds for analysis in analyses) / 3600
    return np.array([counts[name] / hours for name in model.classes])
