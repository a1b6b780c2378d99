"""Comparisons with scikit-learn, scikit-image and VLFeat, and tests on real audio."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.mixture import GaussianMixture

import aedfast
from benchmarks import vlfeat
from tests import reference
from tests.gmm.test_kernels import generate_problem, square_signed
from tests.peers import convert_to_sklearn


@pytest.mark.parametrize("kind", ["diag", "spherical"])
def test_from_sklearn_preserves_scores(kind):
    rows = generate_problem(900, 13, 5)[2].astype(np.float64)
    expected = GaussianMixture(5, covariance_type=kind, random_state=0).fit(rows)
    actual = aedfast.DiagonalGMM.from_sklearn(expected)
    assert_allclose(actual.score_samples(rows), expected.score_samples(rows), rtol=1e-6)
    assert_allclose(actual.predict_proba(rows), expected.predict_proba(rows), atol=1e-5)
    assert (actual.predict(rows) == expected.predict(rows)).all()
    assert actual.bic(rows) == pytest.approx(convert_to_sklearn(actual).bic(rows))
    assert actual.aic(rows) == pytest.approx(convert_to_sklearn(actual).aic(rows))


def test_from_sklearn_rejects_unfitted_and_full_covariance():
    with pytest.raises(aedfast.InputError, match="fitted GaussianMixture"):
        aedfast.DiagonalGMM.from_sklearn(GaussianMixture())
    with pytest.raises(aedfast.InputError, match="got 'full'"):
        aedfast.DiagonalGMM.from_sklearn(GaussianMixture().fit(np.eye(3)))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_em_matches_sklearn():
    actual, (weights, means, variances), rows = generate_problem(5000, 21, 7)
    start = {"weights_init": weights, "means_init": means, "precisions_init": 1 / variances}
    expected = GaussianMixture(7, covariance_type="diag", max_iter=10, tol=0, reg_covar=0, **start)
    expected.fit(rows.astype(np.float64))
    actual.set_params(warm_start=True, max_iter=10, tol=0).fit(rows)
    for name in ("weights_", "means_", "covariances_", "lower_bound_", "n_iter_"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-4)


@pytest.mark.parametrize("improved", [False, True])
def test_fisher_vectors_match_skimage(improved):
    from skimage.feature import fisher_vector

    gmm, _, bag = generate_problem(350, 33, 5)
    expected = fisher_vector(bag.astype(np.float64), convert_to_sklearn(gmm), improved=improved)
    expected[-5 * 33 :] *= -1  # scikit-image negates eq. 8
    (actual,) = aedfast.fisher_vectors(gmm, [bag], improved=improved, weights=True)
    assert_allclose(square_signed(actual), square_signed(expected), rtol=1e-3, atol=1e-7)


def test_posteriors_and_fisher_vectors_match_vlfeat():
    gmm, _, bag = generate_problem(350, 128, 16)
    expected = vlfeat.Mixture(gmm)
    posteriors = expected.compute_posteriors(bag, np.empty((350, 16), np.float32))
    assert_allclose(gmm.predict_proba(bag), posteriors, atol=1e-4)
    (actual,) = aedfast.fisher_vectors(gmm, [bag])
    assert_allclose(
        square_signed(actual), square_signed(expected.compute_fisher_vector(bag)), atol=1e-7
    )


@pytest.mark.kernel
def test_encodings_match_reference_on_audio_with_silence(shared):
    import soundfile

    paths = sorted((shared / "data/esc10").glob("*/*.ogg"))[::23]
    clips = [aedfast.mfcc(*soundfile.read(path, dtype="float32")) for path in paths]
    frames = np.concatenate(clips)
    assert 0.03 < np.mean(frames[:, 0] < -632) < 0.5  # digital silence
    words = aedfast.DiagonalGMM(64, random_state=0).fit(frames)
    parameters = words.weights_, words.means_, words.variances_
    bags = [aedfast.soft_counts(words, clip) for clip in clips]
    for clip, bag in zip(clips, bags, strict=True):
        assert_allclose(
            bag, reference.compute_soft_counts(*parameters, clip, 100, 50), rtol=0, atol=1e-4
        )

    gmm = aedfast.DiagonalGMM(4, random_state=0).fit(np.concatenate(bags))
    parameters = gmm.weights_, gmm.means_, gmm.variances_
    for bag, actual in zip(bags, aedfast.fisher_vectors(gmm, bags), strict=True):
        blocks = [
            f(*parameters, bag)
            for f in (reference.compute_mean_gradient, reference.compute_variance_gradient)
        ]
        assert_allclose(
            square_signed(actual),
            square_signed(reference.normalize_improved(np.ravel(blocks))),
            atol=1e-5,
        )
