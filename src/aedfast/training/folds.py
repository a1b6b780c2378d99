"""Chooses what each calibration fit leaves out: a fold of recordings, or a set of whole classes."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from aedfast._utils.numerics import encode_groups
from aedfast.training.dataset import Example, TernaryLabels
from aedfast.types import Int64, Mask

CLASS_FOLD_COUNT = 4  # An open-set fit leaves out one class in this many.
MAX_LEFT_OUT_CLASSES = 16  # Over all open-set fits.
# The open-set weight rises from 0 at this fraction of single-tag recordings to 1 at all of them.
MIN_SINGLE_TAG_FRACTION = 0.8


def assign_groups(
    examples: Sequence[Example], bag_examples: Int64, bag_labels: TernaryLabels
) -> tuple[Int64, Mask]:
    """Return each example's group number, and which classes are confined to one group.

    No fold can leave out a group that has all of a class's positives or all of its real negatives.
    Such a group is divided into its recordings, each with its mixtures.
    """
    sources = [(example.group, example.index) for example in examples]
    is_real = np.array([*(example.kind != "synthetic" for example in examples), False])
    groups = encode_groups(example.group for example in examples)
    separate, is_confined = set(), np.zeros(bag_labels.shape[1], bool)
    for column, label in product(range(len(is_confined)), (1, -1)):
        members = np.unique(bag_examples[is_real[bag_examples] & (bag_labels[:, column] == label)])
        if len(np.unique(groups[members])) == 1:
            member_sources = {sources[index] for index in members}
            if len(member_sources) > 1:
                separate |= member_sources
                is_confined[column] = True
    return encode_groups(s if s in separate else s[:1] for s in sources), is_confined


def get_training_masks(folds: Int64, bag_examples: Int64, bag_labels: TernaryLabels) -> Mask:
    """Return the examples that each fold's classifier is fitted to, shaped (folds, examples + 1).

    Examples that hold all of a class's positives or negatives cannot be held out. The last column
    stands for the bags that belong to no example.
    """
    masks = np.append(folds, -1) != np.arange(folds.max() + 1)[:, np.newaxis]
    for mask, side in product(masks, (bag_labels > 0, bag_labels < 0)):
        is_missing = ~side[mask[bag_examples]].any(0)
        mask[bag_examples[side[:, is_missing].any(1)]] = True
    return np.asarray(masks)


def compute_open_set_weight(is_tagged: Mask) -> float:
    """Return how much a set, shaped (recordings, classes), needs open-set calibration.

    A classifier of single-tag clips has learned to reject the other classes, so their held-out
    clips say nothing about new sounds. Recordings with several tags hold other sounds already.
    """
    tag_counts = is_tagged.sum(1)
    fraction = (tag_counts == 1).sum() / max((tag_counts > 0).sum(), 1)
    return max(0.0, float(fraction - MIN_SINGLE_TAG_FRACTION) / (1 - MIN_SINGLE_TAG_FRACTION))


def leave_out_classes(
    is_tagged: Mask, bag_examples: Int64, bag_labels: TernaryLabels, rng: np.random.Generator
) -> Mask:
    """Return the examples that each open-set fit leaves out, shaped (fits, examples + 1)."""
    class_count = is_tagged.shape[1]
    fold_count = min(CLASS_FOLD_COUNT, class_count)
    fit_count = min(fold_count, -(-MAX_LEFT_OUT_CLASSES * fold_count // class_count))
    classes = rng.permutation(class_count) % fold_count == np.arange(fit_count)[:, np.newaxis]
    masks = np.pad(classes @ is_tagged.T, ((0, 0), (0, 1)))
    keeps_negatives = (~masks[:, bag_examples] @ (bag_labels < 0)).all(1)
    # Of two classes, the remaining one would have no other class to be told from.
    return np.asarray(masks[keeps_negatives & (class_count > 2)])
