import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from aedfast import DiagonalGMM, InputError
from tests.gmm.test_kernels import generate_problem

pytestmark = pytest.mark.filterwarnings("error")


def test_large_offset_preserves_variances():
    rows = np.float32([[9999], [0]])
    assert_allclose(DiagonalGMM(1).fit(rows).variances_, [[4999.5**2]], rtol=1e-6)
    two_components = DiagonalGMM(2, random_state=0).fit(rows)
    assert_allclose(np.sort(two_components.means_, 0), [[0], [9999]], atol=1e-3)
    assert_allclose(two_components.variances_, 1e-4 * 4999.5**2, rtol=1e-6)
    rows = np.random.default_rng(0).normal(9999, 0.05, (5000, 1)).astype(np.float32)
    assert_allclose(DiagonalGMM(1).fit(rows).variances_, rows.var(dtype=np.float64), rtol=1e-5)


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_fit_is_scale_equivariant(scale):
    rows = generate_problem(600, 5, 3)[2]
    baseline, scaled = (DiagonalGMM(3, random_state=0).fit(x) for x in (rows, rows * scale))
    assert_allclose(scaled.variances_, baseline.variances_ * scale**2, rtol=1e-3)


def test_constant_column_does_not_affect_other_columns():
    rows = generate_problem(600, 5, 3)[2]
    baseline = DiagonalGMM(3, random_state=0).fit(rows)
    padded = DiagonalGMM(3, random_state=0).fit(np.c_[rows, np.full(600, 0.1)])
    assert_allclose(padded.variances_[:, :5], baseline.variances_, rtol=1e-3)
    assert_allclose(padded.means_[:, 5], 0.1, rtol=1e-6)


@pytest.mark.parametrize("n_distinct", [1, 2, 5])
def test_fit_accepts_fewer_distinct_rows_than_components(n_distinct):
    distinct = generate_problem(n_distinct, 3, 2)[2]
    gmm = DiagonalGMM(8, random_state=0).fit(np.repeat(distinct, 20, axis=0))
    assert_allclose(gmm.predict_proba(distinct) @ gmm.means_, distinct, rtol=1e-5)
    assert gmm.weights_.sum() == pytest.approx(1)


def test_variance_floor_is_relative_to_column_variance():
    rows = np.r_[generate_problem(900, 4, 2)[2] * [1e-3, 1, 1, 1e3], np.zeros((100, 4))]
    gmm = DiagonalGMM(3, variance_floor=1e-3, random_state=0).fit(rows)
    silence = gmm.predict(np.zeros((1, 4)))[0]
    assert_allclose(gmm.variances_[silence], 1e-3 * rows.var(0), rtol=1e-4)
    assert gmm.weights_[silence] == pytest.approx(0.1)


def test_empty_component_is_reinitialized():
    rows = np.random.default_rng(0).normal(np.repeat([[-9.0], [0], [9]], 300, axis=0))
    gmm = DiagonalGMM.from_parameters([0.4, 0.4, 0.2], [[-9], [4], [1e4]], np.ones((3, 1)))
    gmm.set_params(warm_start=True).fit(rows)
    assert_allclose(np.sort(gmm.means_.ravel()), [-9, 0, 9], atol=0.2)


def test_likelihood_increases_monotonically():
    rows = generate_problem(2000, 8, 6)[2]
    gmm = DiagonalGMM(6, max_iter=1, tol=0, warm_start=True, random_state=0)
    scores = [gmm.fit(rows).score(rows) for _ in range(15)]
    assert (np.diff(scores) > 0).all()


def test_fit_stops_at_max_iter():
    rows = generate_problem(500, 4, 3)[2]
    assert DiagonalGMM(1, max_iter=7, tol=0).fit(rows).n_iter_ == 7
    with pytest.warns(ConvergenceWarning, match="raise max_iter"):
        assert not DiagonalGMM(3, max_iter=2, tol=1e-12).fit(rows).converged_


def test_random_state_determines_fit():
    rows = generate_problem(500, 4, 6)[2]
    a, b, c = (DiagonalGMM(6, random_state=seed).fit(rows).means_ for seed in (1, 1, 2))
    assert_array_equal(a, b)
    assert not np.allclose(a, c)


def test_fewer_rows_than_components_raises_input_error():
    with pytest.raises(InputError, match=r"n_components=4 .* n_samples=3"):
        DiagonalGMM(4).fit(np.eye(3))


FORK_SCRIPT = """
import multiprocessing, numpy as np, aedfast
samples = np.random.default_rng(0).normal(size=2_000_000)
def fit(_=None):
    frames = aedfast.mfcc(samples, 16_000, n_threads=2)
    return aedfast.DiagonalGMM(16, max_iter=3, tol=0, n_threads=2, random_state=0).fit(frames)
parent = fit()
with multiprocessing.get_context("fork").Pool(2) as pool:
    children = pool.map_async(fit, range(2)).get(240)
print([np.array_equal(child.means_, parent.means_) for child in children])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not fork")
def test_fit_in_forked_child_matches_parent():
    result = subprocess.run([sys.executable, "-c", FORK_SCRIPT], capture_output=True, text=True)
    assert result.stdout == "[True, True]\n", result.stderr
