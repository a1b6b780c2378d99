"""Randomly transformed copies of the training recordings, which alternate with the originals."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from aedfast._parallel.mapping import map_recordings, skip_failures
from aedfast._serialization.arrays import RowSpool
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.features.filterbank.augmentation import read_augmented_segments
from aedfast.features.fitting import FeatureTrainer
from aedfast.training.dataset import ExampleFeatures
from aedfast.training.long_recordings import MAX_BAG_SECONDS

COPY_COUNT = 3
MAX_TOTAL_SECONDS = 4 * 3600  # Of all copies. A larger set has enough variety.


def add_augmented_copies(
    items: Sequence[ExampleFeatures],
    features: SegmentFeatureExtractor,
    fitter: FeatureTrainer,
    rng: np.random.Generator,
) -> list[ExampleFeatures]:
    """Augment the user's short recordings without timed labels."""
    examples, result = [item.example for item in items], list(items)
    eligible = [
        index
        for index, example in enumerate(examples)
        if example.is_user_provided
        and example.events is None
        and example.seconds <= MAX_BAG_SECONDS
    ]
    draws = np.tile(rng.permutation(eligible), COPY_COUNT).astype(np.int64)
    draws = draws[np.cumsum([examples[index].seconds for index in draws]) <= MAX_TOTAL_SECONDS]
    if not len(draws):
        return result
    indices, counts = np.unique(draws, return_counts=True)
    seeds = rng.integers(2**63, size=len(indices))
    jobs = list(zip([examples[index].audio for index in indices], counts, seeds, strict=True))
    read_copies, source_indices = partial(read_augmented_segments, features, fitter.cache), []
    with RowSpool(features.width) as spool:
        results = map_recordings(read_copies, jobs, "Augmenting", fitter.progress)
        for job_index, copies in skip_failures(results, None):
            for rows in copies:
                spool.append(rows)
                source_indices.append(indices[job_index])
        for rows, index in zip(spool.split_rows(), source_indices, strict=True):
            item = result[index]
            result[index] = replace(item, augmented_rows=(*item.augmented_rows, rows))
    return result
