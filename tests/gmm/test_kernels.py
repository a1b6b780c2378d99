"""Every GMM kernel against its equation. tests/test_tiers.py runs these on each tier."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import aedfast
from tests import reference

pytestmark = pytest.mark.kernel


def generate_problem(n_rows, n_features, n_components, seed=0):
    """Overlapping components with unequal weights and variances, and rows drawn from them."""
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.full(n_components, 3.0))
    means = 5 + rng.normal(size=(n_components, n_features)) * 2 / np.sqrt(n_features)
    variances = np.exp(rng.uniform(-1, 1, means.shape) / np.sqrt(n_features)) * 1.7
    components = rng.choice(n_components, n_rows, p=weights)
    rows = rng.normal(means[components], np.sqrt(variances[components])).astype(np.float32)
    parameters = weights, means, variances
    return aedfast.DiagonalGMM.from_parameters(*parameters), parameters, rows


problems = st.builds(
    generate_problem,
    st.integers(1, 300),
    st.sampled_from([1, 2, 3, 5, 8, 15, 16, 17, 21, 33, 49, 64, 70, 128, 300]),
    st.sampled_from([1, 2, 3, 4, 5, 7, 16, 17, 35]),
    st.integers(0, 99),
)


def square_signed(vectors):
    """Undo the signed root, whose slope at zero would turn any rounding into a large error."""
    return vectors * np.abs(vectors)


@given(problems)
def test_likelihood_and_posteriors_match_reference(problem):
    gmm, parameters, rows = problem
    assert_allclose(
        gmm.score_samples(rows), reference.compute_log_likelihood(*parameters, rows), 3e-6, 1e-5
    )
    assert_allclose(
        gmm.predict_proba(rows), reference.compute_posteriors(*parameters, rows), atol=1e-4
    )


@given(problems, st.integers(1, 130), st.integers(1, 70))
def test_soft_counts_match_reference(problem, length, hop):
    gmm, parameters, rows = problem
    expected = reference.compute_soft_counts(*parameters, rows, length, hop)
    assert_allclose(aedfast.soft_counts(gmm, rows, length, hop), expected, atol=5e-5)


@given(problems)
def test_fisher_vectors_match_reference(problem):
    gmm, parameters, rows = problem
    bags = [rows, rows[:1], rows[len(rows) // 2 :]]
    gradients = (
        reference.compute_weight_gradient,
        reference.compute_mean_gradient,
        reference.compute_variance_gradient,
    )
    full = np.array([np.concatenate([g(*parameters, b).ravel() for g in gradients]) for b in bags])
    baseline = aedfast.fisher_vectors(gmm, bags, improved=False, weights=True)
    assert_allclose(baseline, full, rtol=2e-4, atol=1e-4)
    for weights, expected in ((True, full), (False, full[:, gmm.n_components :])):
        actual = aedfast.fisher_vectors(gmm, bags, weights=weights)
        expected = np.array([reference.normalize_improved(vector) for vector in expected])
        assert_allclose(square_signed(actual), square_signed(expected), rtol=1e-3, atol=2e-6)


@given(problems, st.sampled_from([0.5, 16]))
def test_supervectors_match_reference(problem, r):
    gmm, parameters, rows = problem
    weights, means, variances = parameters
    adapted = reference.adapt_means(*parameters, rows, r)
    adapted_variances = reference.adapt_variances(*parameters, rows, r)
    assert_allclose(
        aedfast.supervectors(gmm, [rows], r)[0], np.ravel([adapted, adapted_variances]), 1e-4, 1e-4
    )
    assert_allclose(aedfast.supervectors(gmm, [rows], r, False)[0], adapted.ravel(), 1e-4, 1e-4)
    root = np.sqrt(weights)[:, None]
    offsets = (
        (adapted - means) / np.sqrt(variances),
        (adapted_variances / variances - 1) / np.sqrt(2),
    )
    whitened = np.ravel([root * part for part in offsets])
    actual = aedfast.supervectors(gmm, [rows], r, normalization="whitened")[0]
    assert_allclose(actual, whitened, 1e-4, 1e-4)
    actual = aedfast.supervectors(gmm, [rows], r, normalization="improved")[0]
    assert_allclose(
        square_signed(actual), square_signed(reference.normalize_improved(whitened)), 1e-3, 1e-5
    )


def test_unused_component_keeps_prior():
    gmm = aedfast.DiagonalGMM.from_parameters([0.3, 0.7], [[0.0], [1e3]], [[2.0], [3.0]])
    bags = [[[1e3]], [[1.0], [3.0]]]
    assert_allclose(aedfast.supervectors(gmm, bags, 0), [[0, 1e3, 2, 0], [2, 1e3, 1, 3]])
    assert_array_equal(aedfast.fisher_vectors(gmm, bags)[1, [1, 3]], 0)


@given(problems, st.floats(0, 1))
def test_summed_statistics_equal_statistics_of_all_rows(problem, fraction):
    gmm, _, rows = problem
    parts = [part for part in np.split(rows, [int(fraction * len(rows))]) if len(part)]
    merged = sum(gmm.statistics(part) for part in parts)
    whole = aedfast.fisher_vectors(gmm, [rows], improved=False)[0]
    assert_allclose(merged.fisher_vector(improved=False), whole, 1e-5, 1e-5)
    assert_allclose(merged.supervector(), aedfast.supervectors(gmm, [rows])[0], 1e-5)


@pytest.mark.parametrize(("n_features", "n_components"), [(1, 2), (21, 17), (70, 5)])
def test_em_step_matches_reference(n_features, n_components):
    gmm, parameters, rows = generate_problem(3001, n_features, n_components)
    gmm.set_params(warm_start=True, max_iter=1, tol=0).fit(rows)
    expected = reference.run_em_step(*parameters, rows)
    for actual, values in zip((gmm.weights_, gmm.means_, gmm.variances_), expected, strict=True):
        assert_allclose(actual, values, rtol=1e-4)


def test_small_posteriors_keep_relative_precision():
    gmm = aedfast.DiagonalGMM.from_parameters([0.5, 0.5], [[-1.0], [1.0]], [[1.0], [1.0]])
    rows = np.linspace(0, 3, 5001, dtype=np.float32)[:, np.newaxis]
    far, near = gmm.predict_proba(rows).astype(np.float64).T
    assert_allclose(far / near, np.exp(-2.0 * rows[:, 0]), rtol=6e-6)
    assert_array_equal(gmm.predict_proba([[50.0], [1e3], [-1e5]]), [[0, 1], [0, 1], [1, 0]])


def test_outlier_row_does_not_affect_other_rows():
    gmm, _, rows = generate_problem(40, 21, 6)
    expected = gmm.predict_proba(rows)
    rows[0] = 1e16
    posteriors = gmm.predict_proba(rows)
    assert_array_equal(posteriors[1:], expected[1:])
    assert_allclose(posteriors[0].sum(), 1)


@pytest.mark.parametrize(("length", "hop"), [(1500, 700), (600, 900), (1200, 7)])
def test_soft_counts_do_not_overflow_in_long_segments(length, hop):
    gmm = aedfast.DiagonalGMM.from_parameters([0.3, 0.7], [[0.0], [1e3]], [[2.0], [3.0]])
    second = np.arange(3000) >= 1100
    expected = np.lib.stride_tricks.sliding_window_view(second, length)[::hop].mean(1)
    counts = aedfast.soft_counts(gmm, 1e3 * second[:, np.newaxis], length, hop)
    assert_allclose(counts, np.c_[1 - expected, expected], atol=2e-7)


def test_large_offset_preserves_precision():
    _, (weights, means, variances), rows = generate_problem(200, 21, 7)
    parameters, rows = (weights, means + 1e5, variances), rows + np.float32(1e5)
    gmm = aedfast.DiagonalGMM.from_parameters(*parameters)
    assert_allclose(
        gmm.predict_proba(rows), reference.compute_posteriors(*parameters, rows), atol=2e-5
    )


def test_long_inputs_are_independent_of_thread_count():
    gmm, parameters, rows = generate_problem(40_003, 21, 9)
    bags = [rows, *np.array_split(rows, 37)]

    def compute_results(n_threads):
        gmm.set_params(n_threads=n_threads)
        fitted = aedfast.DiagonalGMM(9, max_iter=3, tol=0, n_threads=n_threads, random_state=0)
        return (
            aedfast.soft_counts(gmm, rows),
            aedfast.fisher_vectors(gmm, bags, improved=False),
            gmm.predict_proba(rows),
            fitted.fit(rows).variances_,
        )

    counts, vectors, *_ = serial = compute_results(1)
    assert_allclose(counts, reference.compute_soft_counts(*parameters, rows, 100, 50), atol=1e-5)
    assert_allclose(
        vectors[0, :189], reference.compute_mean_gradient(*parameters, rows).ravel(), atol=1e-6
    )
    for n_threads in (2, 5):
        for actual, expected in zip(compute_results(n_threads), serial, strict=True):
            assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (np.inf, "infinity"), (1e30, "large")]
)
@pytest.mark.parametrize("row", [0, 77, 199])
def test_non_finite_values_raise_input_error(value, message, row):
    gmm, _, rows = generate_problem(200, 21, 6)
    clean = rows.copy()
    rows[row, 20] = value
    for call in (gmm.score_samples, gmm.predict_proba, gmm.statistics, aedfast.DiagonalGMM(2).fit):
        with pytest.raises(aedfast.InputError, match=message):
            call(rows)
    with pytest.raises(aedfast.InputError, match=f"frames holds .*{message}"):
        aedfast.soft_counts(gmm, rows)
    with pytest.raises(aedfast.InputError, match=f"bag 1 holds .*{message}"):
        aedfast.fisher_vectors(gmm, [clean, rows, clean])


def test_seeding_finds_small_distant_clusters():
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(13, 19)) * 30
    sizes = np.r_[2000, np.full(12, 15)]
    rows = np.repeat(centers, sizes, axis=0) + rng.normal(size=(sizes.sum(), 19))
    gmm = aedfast.DiagonalGMM(13, random_state=0).fit(rows)
    assert_allclose(np.sort(gmm.weights_), np.sort(sizes) / sizes.sum(), rtol=1e-6)


@given(problems, st.integers(1, 70), st.integers(1, 30))
def test_soft_counts_are_independent_of_segment_position(problem, length, hop):
    gmm, _, rows = problem
    whole = aedfast.soft_counts(gmm, rows, length, hop)
    segments = [rows[i * hop :][:length] for i in range(len(whole))]
    assert_array_equal(
        gmm.mixture_.compute_soft_counts(segments, length, hop, [1] * len(segments)), whole
    )


def test_kernel_restores_subnormal_mode():
    gmm, _, rows = generate_problem(100, 21, 4)
    aedfast.fisher_vectors(gmm, [rows])
    assert (np.float32(1e-30) * np.float32(1e-10)).view(np.int32) > 0


@pytest.mark.parametrize("n_rows", [500, 9000])
def test_large_values_return_correct_vectors_or_raise(n_rows):
    parameters = np.ones(1), np.zeros((1, 3)), np.array([[1.0, 2.0, 4.0]])
    gmm = aedfast.DiagonalGMM.from_parameters(*parameters)
    unit = np.random.default_rng(0).uniform(0.5, 1, (n_rows, 3))

    def compute_reference_fisher(rows):
        standard = rows / np.sqrt(parameters[2])
        vector = np.r_[standard.mean(0), (standard**2 - 1).mean(0) / np.sqrt(2)]
        return np.sqrt(vector / vector.sum())

    def compute_reference_moments(rows):
        return np.r_[rows.mean(0), rows.var(0)]

    for call, expected in [
        (lambda rows: aedfast.fisher_vectors(gmm, [rows])[0], compute_reference_fisher),
        (lambda rows: gmm.statistics(rows).fisher_vector(), compute_reference_fisher),
        (lambda rows: aedfast.supervectors(gmm, [rows], relevance=0)[0], compute_reference_moments),
        (lambda rows: gmm.statistics(rows).supervector(relevance=0), compute_reference_moments),
    ]:
        errors = {}
        for size in 10 ** np.arange(16, 20, 0.25):
            try:
                assert_allclose(call(unit * size), expected(unit * size), rtol=2e-3)
            except aedfast.InputError as error:
                errors[size] = str(error)
        assert 1e17 < min(errors) < 1e19
        assert all("too large for float32" in message for message in errors.values())
