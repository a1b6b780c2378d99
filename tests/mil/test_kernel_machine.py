import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.svm import SVC

from aedfast import InputError
from aedfast._serialization.model_file import read_model, write_model
from aedfast._utils.threads import limit_threads
from aedfast.mil.kernel_machine import Kernel, KernelMachine
from tests.peers import create_kernel_machine

pytestmark = pytest.mark.kernel

KERNELS = [Kernel("linear"), Kernel("poly", 0.03, 3, 1.0), Kernel("rbf", 0.03)]
each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compute_reference_gram(kernel, rows, columns):
    settings = {"gamma": kernel.gamma, "degree": kernel.degree, "coef0": kernel.coef0}
    pair = rows.astype(float), columns.astype(float)
    return pairwise_kernels(*pair, kernel.name, filter_params=True, **settings)


def make_machine(kernel, n_vectors=300, n_features=37, n_classes=5):
    coefficients = sample_normal(1, n_classes, n_vectors) * (
        sample_normal(2, n_classes, n_vectors) > 0.5
    )
    return KernelMachine(
        kernel, sample_normal(0, n_vectors, n_features), coefficients, sample_normal(3, n_classes)
    )


@each_kernel
def test_scores_match_libsvm(kernel):
    rows, unseen = sample_normal(0, 301, 37), sample_normal(1, 107, 37)
    settings = {"gamma": kernel.gamma, "degree": kernel.degree, "coef0": kernel.coef0}
    svcs = [
        SVC(kernel=kernel.name, C=3, **settings).fit(rows, rows[:, c] + rows[:, c + 1] ** 2 > 1.5)
        for c in range(3)
    ]
    shared = create_kernel_machine(svcs)
    expected = np.column_stack([svc.decision_function(unseen) for svc in svcs])
    np.testing.assert_allclose(shared.project_instances(unseen), expected, atol=1e-4, rtol=0)
    used = len(set().union(*(svc.support_ for svc in svcs)))
    assert len(shared.vectors) == (3 if kernel.name == "linear" else used)


@given(
    st.sampled_from(KERNELS), st.integers(1, 420), st.integers(1, 140), st.integers(1, 40),
    st.integers(1, 4),
)  # fmt: skip
def test_any_shape_matches_the_definition(kernel, n_rows, n_vectors, n_features, n_classes):
    fitted, rows = (
        make_machine(kernel, n_vectors, n_features, n_classes),
        sample_normal(4, n_rows, n_features),
    )
    gram = compute_reference_gram(kernel, fitted.vectors, rows)
    np.testing.assert_allclose(
        kernel.compute_gram(fitted.vectors, rows), gram, atol=2e-5, rtol=1e-5
    )
    expected = (fitted.coefficients @ gram).T + fitted.biases
    np.testing.assert_allclose(fitted.project_instances(rows), expected, atol=1e-4, rtol=1e-5)


def test_rbf_keeps_its_precision_far_from_the_origin():
    rows = sample_normal(0, 90, 20) + 5000
    kernel = Kernel("rbf", 0.05)
    expected = compute_reference_gram(kernel, rows - 5000, rows - 5000)
    np.testing.assert_allclose(kernel.compute_gram(rows, rows), expected, atol=2e-6)


@each_kernel
def test_scores_are_independent_of_batching_and_threads(kernel):
    fitted, rows = make_machine(kernel), sample_normal(4, 6000, 37)
    with limit_threads(3):
        whole = fitted.project_instances(rows)
    with limit_threads(1):
        parts = [fitted.project_instances(part) for part in np.split(rows, [0, 1, 8, 25, 58, 500])]
    np.testing.assert_array_equal(np.concatenate(parts), whole)


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (np.inf, "inf"), (1e30, "large")])
@each_kernel
def test_invalid_rows_raise_input_error(kernel, value, cause):
    rows = sample_normal(4, 70, 37)
    rows[66, 36] = value
    with pytest.raises(InputError, match=cause):
        make_machine(kernel).project_instances(rows)


def test_kernel_overflow_raises_input_error():
    rows = sample_normal(0, 9, 5) * 1e4
    with pytest.raises(InputError, match="too large"):
        Kernel("poly", 1, 9).compute_gram(rows, rows)


def test_serialization_preserves_scores(tmp_path):
    fitted, rows = make_machine(KERNELS[2]), sample_normal(4, 9, 37)
    expected = fitted.project_instances(rows)
    write_model(tmp_path / "machine", fitted)
    for copy in read_model(tmp_path / "machine", KernelMachine), pickle.loads(pickle.dumps(fitted)):
        np.testing.assert_array_equal(copy.project_instances(rows), expected)


def test_incompatible_shapes_raise_input_error():
    with pytest.raises(InputError, match="incompatible shapes"):
        KernelMachine(
            KERNELS[2], sample_normal(0, 4, 3), sample_normal(0, 2, 5), sample_normal(0, 2)
        )
