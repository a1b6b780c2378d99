import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.preprocessing import KBinsDiscretizer, StandardScaler

from aedfast import Bags, PerInstance
from tests.mil.datasets import make_toy_bags

BAGS, LABELS, _ = make_toy_bags()
ROWS, SIZES = np.concatenate(BAGS), [len(bag) for bag in BAGS]


def test_matches_transformer_on_concatenated_instances():
    wrapper = PerInstance(PCA()).set_params(transformer__n_components=2)
    result = wrapper.fit_transform(BAGS)
    assert_allclose(result.instances, PCA(2).fit_transform(ROWS), atol=1e-5)
    assert_array_equal(result.sizes, SIZES)
    assert not hasattr(wrapper.transformer, "components_")


def test_instances_inherit_bag_label_and_weight():
    selected = PerInstance(SelectKBest(k=1)).fit_transform(BAGS, LABELS[:, 0])
    assert_array_equal(selected.instances, ROWS[:, :1])
    scaler = PerInstance(StandardScaler()).fit(BAGS, sample_weight=np.arange(60) == 4)
    assert_allclose(scaler.transformer_.mean_, BAGS[4].mean(0), atol=1e-6)


def test_sparse_results_become_dense():
    bins = KBinsDiscretizer(3, strategy="uniform")
    assert_array_equal(PerInstance(bins).fit_transform(BAGS).instances.sum(1), 7)


def test_input_bags_are_not_modified():
    bags = Bags(BAGS)
    PerInstance(StandardScaler(copy=False)).fit_transform(bags)
    assert_array_equal(bags.instances, ROWS)
