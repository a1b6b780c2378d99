import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from aedfast import Bags, InputError
from aedfast._utils.bags import convert_bags, sample_rows

ROWS = np.arange(30, dtype=np.float32).reshape(15, 2)
BAGS = Bags.from_sizes(ROWS, [1, 4, 2, 5, 3])
LISTS = [part.tolist() for part in np.split(ROWS, [1, 5, 7, 12])]


def convert_to_lists(bags):
    return [bag.tolist() for bag in bags]


def test_all_constructors_give_equal_bags():
    for bags in (
        BAGS,
        Bags(LISTS),
        Bags(iter(LISTS)),
        Bags(BAGS),
        pickle.loads(pickle.dumps(BAGS)),
    ):
        assert convert_to_lists(bags) == LISTS
    assert BAGS[-1].tolist() == LISTS[-1]
    assert repr(BAGS) == "Bags(5 bags, 15 x 2 instances)"


@given(st.lists(st.integers(-5, 4), min_size=1), st.slices(5))
def test_indexing_matches_a_list(indices, part):
    assert convert_to_lists(BAGS[indices]) == [LISTS[i] for i in indices]
    assert convert_to_lists(BAGS[np.isin(range(5), np.mod(indices, 5))]) == [
        LISTS[i] for i in np.unique(np.mod(indices, 5))
    ]
    if LISTS[part]:
        assert convert_to_lists(BAGS[part]) == LISTS[part]


def test_memory_maps_are_not_copied(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    bags = Bags(mapped, BAGS.offsets)
    for rows in (
        bags.instances,
        bags[1:3].instances,
        *convert_bags(bags)[0],
        *convert_bags(list(bags))[0],
    ):
        assert np.shares_memory(rows, mapped)


def test_subsets_keep_the_column_names_of_a_data_frame():
    bags = Bags.from_sizes(pd.DataFrame(ROWS, columns=["a", "b"]), BAGS.sizes)
    assert bags[1:].feature_names == bags[[3, 0]].feature_names == ("a", "b")


def test_train_test_split_returns_bags():
    train, test, train_indices, test_indices = train_test_split(BAGS, range(5), random_state=0)
    assert isinstance(train, Bags)
    assert convert_to_lists(train) + convert_to_lists(test) == [
        LISTS[i] for i in train_indices + test_indices
    ]


def test_vector_estimator_error_suggests_per_instance():
    with pytest.raises(InputError, match="PerInstance"):
        StandardScaler().fit(BAGS)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Bags([]), "no bags"),
        (lambda: Bags(3), "list of arrays"),
        (lambda: Bags(pd.DataFrame(ROWS)), "list of arrays or Bags, got DataFrame"),
        (lambda: Bags(csr_array(ROWS), [0, 15]), "instances is a sparse csr_array"),
        (lambda: Bags([csr_array(ROWS)]), "bag 0 is a sparse csr_array"),
        (lambda: Bags(ROWS), "bag 0 must be shaped"),
        (lambda: Bags(ROWS, [0, 14]), "span rows 0 to 15"),
        (lambda: Bags(ROWS, [0, 7.5, 15]), "2 or more integers"),
        (lambda: Bags(ROWS, np.uint8([0, 9, 4, 15])), "bag 1 is empty"),
        (lambda: Bags.from_sizes(ROWS, [15, 0]), "bag 1 is empty"),
    ],
)
def test_invalid_input_raises_input_error(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_sampled_rows_are_distinct():
    sample = sample_rows(list(BAGS), 9, np.random.default_rng(0))
    assert len(np.unique(sample, axis=0)) == 9
    assert_array_equal(sample, ROWS[sample[:, 0].astype(int) // 2])
