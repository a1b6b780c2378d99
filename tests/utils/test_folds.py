import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from aedfast._utils.numerics import assign_stratified_folds


@given(st.integers(0, 2**32), st.integers(2, 5))
def test_groups_are_not_split_and_classes_are_balanced(seed, n_folds):
    rng = np.random.default_rng(seed)
    positive = rng.random((200, 4)) < [0.5, 0.2, 0.1, 0.05]
    groups = np.arange(200) // 2
    folds = assign_stratified_folds(positive, groups, n_folds, rng)
    assert (folds[::2] == folds[1::2]).all()
    counts = np.array([positive[folds == fold].sum(0) for fold in range(n_folds)])
    assert (np.ptp(counts, axis=0) <= 3 + 0.15 * positive.sum(0)).all()
