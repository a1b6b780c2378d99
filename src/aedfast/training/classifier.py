"""Fits the classifier, with one more fit per fold, and scores every example out of fold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from aedfast._serialization.arrays import evict_mapped_pages
from aedfast._utils.numerics import assign_stratified_folds
from aedfast._utils.threads import map_jobs
from aedfast.detection.model import Model
from aedfast.detection.pooling import StepStream, WindowStream
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.mil.scorers import Scorer
from aedfast.training.bags import Bag, make_bags, make_problem
from aedfast.training.calibration import OutOfFoldScores
from aedfast.training.config import TrainingConfig
from aedfast.training.dataset import ExampleFeatures, TernaryLabels, find_constant_runs
from aedfast.training.folds import (
    assign_groups,
    compute_open_set_weight,
    get_training_masks,
    leave_out_classes,
)
from aedfast.training.long_recordings import get_max_bag_length, select_positive_windows
from aedfast.types import Float32, Int64, Mask

MAX_STEP_SCORES = 2**22  # Over all classes: the sample that step thresholds are chosen from.
MIXTURE_WEIGHT = 0.25  # Faint mixtures would otherwise teach a class to accept any busy sound.


@dataclass(frozen=True, eq=False)
class CrossFittedClassifier:
    """The final ``scorer``, and the fits that give out-of-fold scores for ``items``.

    Attributes
    ----------
    fold_scorers, folds, is_held_out
        Item ``i`` is scored by ``fold_scorers[folds[i]]``, which was fitted without it if
        ``is_held_out[i]``.
    open_set_fits
        Scorers that were fitted without some classes, each with those classes' item indices.
    is_confined
        Per class: all its positives or all its negatives are in one group.
    """

    items: Sequence[ExampleFeatures]
    classes: Sequence[str]
    features: SegmentFeatureExtractor
    window: int
    scorer: Scorer
    fold_scorers: list[Scorer]
    folds: Int64
    is_held_out: Mask
    open_set_fits: list[tuple[Scorer, Int64]]
    open_set_weight: float
    is_confined: Mask

    def project_item(self, index: int, scorer: Scorer | None = None) -> tuple[Scorer, Float32]:
        """Return the item's out-of-fold scorer, or else ``scorer``, and its projected rows."""
        scorer = scorer or self.fold_scorers[self.folds[index]]
        rows = scorer.project_instances(self.items[index].rows)
        evict_mapped_pages([self.items[index].rows])
        return scorer, rows

    def score_recording(self, index: int, scorer: Scorer, rows: Float32) -> list[OutOfFoldScores]:
        """Return the item's window scores, and those of any absent time as one more negative."""
        item, is_held_out = self.items[index], bool(self.is_held_out[index])
        labels = item.example.get_recording_labels(self.classes)
        pooling = WindowStream(scorer.pool_bags, self.window, len(self.classes))
        windows = pooling.push([rows])[:, 0]
        results = [OutOfFoldScores(windows, labels, item.example.is_user_provided, is_held_out)]
        if item.example.events is None:
            return results
        is_absent = (item.compute_step_labels(self.classes, self.features) < 0) & (labels >= 0)
        runs = [run for run in find_constant_runs(is_absent) if is_absent[run[0]].any()]
        if runs:
            windows = pooling.push([rows[start:stop] for start, stop in runs])
            windows = np.where(is_absent[[start for start, _ in runs]], windows, -np.inf)
            windows = windows[np.isfinite(windows).any(2)]
            labels = -np.asarray(is_absent.any(0), np.int8)
            results.append(
                OutOfFoldScores(windows, labels, False, is_held_out, item.example.is_user_provided)
            )
        return results

    def score_unknown_classes(self) -> list[Float32]:
        """Return the window scores of recordings under the fits that lacked their class."""

        def score_windows(job: tuple[int, Scorer]) -> Float32:
            scorer, rows = self.project_item(*job)
            return WindowStream(scorer.pool_bags, self.window, len(self.classes)).push([rows])[:, 0]

        jobs = [(index, scorer) for scorer, indices in self.open_set_fits for index in indices]
        return list(map_jobs(score_windows, jobs))

    def sample_step_scores(self, radius: int) -> tuple[Float32, TernaryLabels]:
        """Return the smoothed scores and the labels of an even sample of held-out steps."""
        score_count = sum(len(item.rows) for item in self.items) * len(self.classes)
        stride = 1 + score_count // MAX_STEP_SCORES

        def score_steps(index: int) -> tuple[Float32, TernaryLabels]:
            item, (scorer, rows) = self.items[index], self.project_item(index)
            scores = StepStream(scorer, radius, len(self.classes)).score_runs([rows])
            tags = item.example.get_recording_labels(self.classes)
            labels = item.compute_step_labels(self.classes, self.features)
            # Where a tag has no times, every step that may hold it counts as positive.
            labels = np.where((tags > 0) & (labels.max(0) <= 0) & (labels == 0), tags, labels)
            sample = slice(index % stride, None, stride)
            return scores[sample].copy(), labels[sample].copy()

        is_tagged = np.array([bool(item.example.tags) for item in self.items])
        is_used = self.is_held_out | ~(self.is_held_out & is_tagged).any()
        scores, labels = zip(*map_jobs(score_steps, np.flatnonzero(is_used).tolist()), strict=True)
        return np.concatenate(scores), np.concatenate(labels)


def fit_classifier(
    config: TrainingConfig,
    items: Sequence[ExampleFeatures],
    classes: Sequence[str],
    features: SegmentFeatureExtractor,
    feature_masks: Float32 | None,
    base: Model | None,
) -> CrossFittedClassifier:
    """All fits are columns of one problem, so that the classifier can share work among them."""
    heuristics, rng = config.heuristics, config.create_rng(1)
    examples = [item.example for item in items]
    max_length = get_max_bag_length(items, features) if heuristics.window_selection else np.inf
    bags, window = make_bags(
        items, classes, features, base.window_length if base else None, max_length
    )
    if base:
        absent = np.full(len(classes), -1, np.int8)
        bags[:0] = [Bag(rows, absent, -1) for rows in base.scorer.get_stored_bags()]
    bag_examples = np.array([bag.example_index for bag in bags])
    bag_labels = np.array([bag.labels for bag in bags])

    groups, is_confined = assign_groups(examples, bag_examples, bag_labels)
    is_tagged = np.array([example.get_recording_labels(classes) > 0 for example in examples])
    is_user = np.array([example.is_user_provided for example in examples])
    folds = assign_stratified_folds(is_tagged, groups, config.method.n_folds, rng)
    folds = np.unique(folds, return_inverse=True)[1]
    training_masks = get_training_masks(folds, bag_examples, bag_labels)
    open_set_weight = compute_open_set_weight(is_tagged[is_user]) * heuristics.open_set
    left_out = np.zeros((0, len(items) + 1), bool)
    if open_set_weight:
        left_out = leave_out_classes(is_tagged, bag_examples, bag_labels, rng)

    problem = make_problem(bags, items, classes)
    if heuristics.background_filtering:
        is_mixture = np.array([*(example.kind == "mixture" for example in examples), False])
        problem.weights[is_mixture[bag_examples]] *= MIXTURE_WEIGHT
    problem = replace(
        problem,
        subsets=np.vstack([problem.subsets, np.r_[training_masks, ~left_out][:, bag_examples]]),
        groups=np.append(groups, len(items))[bag_examples],
        feature_masks=feature_masks,
    )
    problem = select_positive_windows(problem, max_length, window, config.classifier)
    problem = replace(problem, is_first_subset_final=heuristics.run_averaging)
    scorer, *scorers = config.classifier.fit_scorers(problem)
    fold_scorers, open_set_scorers = scorers[: len(training_masks)], scorers[len(training_masks) :]
    left_out_indices = [np.flatnonzero(mask[:-1] & is_user) for mask in left_out]
    return CrossFittedClassifier(
        items,
        classes,
        features,
        window,
        scorer,
        fold_scorers,
        folds,
        ~training_masks[folds, np.arange(len(items))],
        list(zip(open_set_scorers, left_out_indices, strict=True)),
        open_set_weight,
        is_confined,
    )
