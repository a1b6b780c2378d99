import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils.estimator_checks import parametrize_with_checks

import aedfast
from aedfast import DiagonalGMM, InputError
from tests.gmm.test_kernels import generate_problem

GMM, PARAMETERS, ROWS = generate_problem(300, 5, 3)


@parametrize_with_checks([DiagonalGMM(), DiagonalGMM(2)])
def test_gmm_passes_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "convert",
    [
        np.float64,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda rows: rows.astype(">f4"),
        lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
        lambda rows: np.frombuffer(b"\0" + rows.tobytes(), "f4", offset=1).reshape(rows.shape),
    ],
)
def test_results_are_independent_of_array_layout(convert):
    rows = convert(ROWS)
    assert_array_equal(GMM.predict_proba(rows), GMM.predict_proba(ROWS))
    assert_array_equal(aedfast.soft_counts(GMM, rows), aedfast.soft_counts(GMM, ROWS))
    assert_array_equal(aedfast.fisher_vectors(GMM, [rows]), aedfast.fisher_vectors(GMM, [ROWS]))


def test_peak_memory_excludes_input_copy_and_posteriors():
    gmm, _, rows = generate_problem(100_000, 21, 32)
    tracemalloc.start()
    aedfast.soft_counts(gmm, rows)
    aedfast.supervectors(gmm, [rows])
    gmm.score_samples(rows)
    DiagonalGMM(32, max_iter=1, tol=0).fit(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 3


def test_statistics_can_be_pickled():
    first = pickle.loads(pickle.dumps(GMM.statistics(ROWS[:99])))
    merged = first + GMM.statistics(ROWS[99:])
    assert_allclose(merged.supervector(), aedfast.supervectors(GMM, [ROWS])[0], rtol=1e-5)


def test_encodings_reject_reordered_data_frame_columns():
    import pandas as pd

    table = pd.DataFrame(ROWS, columns=list("abcde"))
    gmm = DiagonalGMM(3, random_state=0).fit(table)
    for encode in (
        lambda frames: aedfast.soft_counts(gmm, frames),
        lambda frames: aedfast.fisher_vectors(gmm, [frames]),
        lambda frames: aedfast.supervectors(gmm, [frames]),
    ):
        assert np.isfinite(encode(table)).all()
        with pytest.raises(InputError, match="feature names"):
            encode(table[list("edcba")])


def test_sample_moments_match_parameters():
    rows, labels = generate_problem(1, 5, 3)[0].set_params(random_state=0).sample(60_000)
    weights, means, variances = PARAMETERS
    assert_allclose(np.bincount(labels) / len(rows), weights, atol=0.01)
    assert_allclose([rows[labels == k].mean(0) for k in range(3)], means, atol=0.1)
    assert_allclose([rows[labels == k].var(0) for k in range(3)], variances, rtol=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aedfast.fisher_vectors(GMM, [ROWS, ROWS[:0]]), "bag 1 is empty"),
        (lambda: aedfast.fisher_vectors(GMM, []), "no bags"),
        (lambda: aedfast.fisher_vectors(GMM, ROWS), r"bag 0 must be shaped .* \(5,\)"),
        (lambda: aedfast.supervectors(GMM, [ROWS[:, :4]]), "bag 0 has 4 features, but 5"),
        (lambda: aedfast.supervectors(GMM, [ROWS], -1), "relevance must be"),
        (lambda: aedfast.supervectors(GMM, [ROWS], normalization="l2"), "got 'l2'"),
        (lambda: aedfast.soft_counts(GMM, ROWS.T), "frames has 300 features"),
        (lambda: aedfast.soft_counts(GMM, ROWS, 0), "segment_frames must be"),
        (lambda: aedfast.soft_counts(GMM, ROWS, n_threads=0), "n_threads must be"),
        (lambda: aedfast.soft_counts(DiagonalGMM(), ROWS), "not a fitted DiagonalGMM"),
        (lambda: GMM.predict_proba(ROWS[:, :4]), "X has 4 features"),
        (lambda: GMM.statistics(ROWS[:0]), "0 sample"),
        (lambda: DiagonalGMM().fit(ROWS[0]), "Expected 2D array"),
        (lambda: DiagonalGMM(0).fit(ROWS), "n_components must be"),
        (lambda: DiagonalGMM(2).fit(ROWS * 1e-25), "too small"),
        (lambda: DiagonalGMM(variance_floor=0).fit(ROWS), "variance_floor must be"),
        (lambda: DiagonalGMM.from_parameters([0.5], [[0]], [[1]]), "sum to 1"),
        (lambda: DiagonalGMM.from_parameters([1], [[0]], [[0]]), "variances must be above zero"),
        (lambda: DiagonalGMM.from_parameters([1], [[np.nan]], [[1]]), "means must not contain NaN"),
        (lambda: DiagonalGMM.from_parameters([1], [[0, 1]], [[1]]), r"\(1, 2\) and \(1, 1\)"),
        (
            lambda: GMM.statistics(ROWS) + generate_problem(1, 5, 3, 1)[0].statistics(ROWS),
            "different mixtures",
        ),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
