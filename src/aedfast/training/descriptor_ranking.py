"""Which descriptors separate each class from the rest: Table 3 of Bugalho et al. (2009)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aedfast._utils.linear import Linear
from aedfast._utils.threads import map_jobs
from aedfast.features.base import SegmentLayout
from aedfast.features.context import ContextFeatures
from aedfast.features.descriptors import DescriptorFrames
from aedfast.features.fitting import FeatureTrainer
from aedfast.features.selection import SortedFeatures
from aedfast.mil.problem import sample_frames
from aedfast.training.bags import get_tagged_classes, make_bags, make_problem
from aedfast.training.config import TrainingConfig
from aedfast.training.dataset import Example
from aedfast.training.preparation import extract_features, open_examples


class DescriptorRanking(NamedTuple):
    """One class's information gains in bits, and the descriptors that CFS selects, best first."""

    class_name: str
    gains: dict[str, float]
    selected: list[str]


def rank_descriptors(
    config: TrainingConfig, examples: Sequence[Example], fitter: FeatureTrainer, max_frames: int
) -> list[DescriptorRanking]:
    """Rank on a sample of the non-silent 20 ms frames, labelled as training labels them."""
    examples, _ = open_examples(config, examples, (), fitter)
    front = config.analysis.create_frame_extractor(config.feature_config, examples)
    assert isinstance(front, DescriptorFrames)
    identity = Linear.from_arrays(np.eye(front.width), np.zeros(front.width))
    features = ContextFeatures(front, SegmentLayout(1, 1, 0), identity)
    items = extract_features(examples, features, fitter)
    classes = get_tagged_classes(items)
    problem = make_problem(make_bags(items, classes, features)[0], items, classes)
    frames = sample_frames(problem, max_frames, config.create_rng(1))
    table, names = SortedFeatures(frames.rows), front.names

    def rank_class(column: int) -> DescriptorRanking:
        labels = np.where(frames.weights[:, column] > 0, frames.positive[:, column], -1)
        discretised = table.discretize_features(labels)
        gains, (selected, _) = (
            discretised.compute_information_gain(),
            discretised.find_best_subset(),
        )
        order = np.argsort(-gains, kind="stable").tolist()
        by_name = {names[i]: float(gains[i]) for i in order}
        return DescriptorRanking(
            classes[column], by_name, [names[i] for i in order if i in selected]
        )

    return list(map_jobs(rank_class, range(len(classes))))
