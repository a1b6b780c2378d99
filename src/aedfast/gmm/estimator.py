"""The mixture as a scikit-learn estimator, and the encodings of frames and bags under it."""

import warnings
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from aedfast._utils.bags import BagsLike, validate_bags
from aedfast._utils.threads import limit_threads
from aedfast._utils.validation import (
    check_choice,
    check_integer,
    check_matrix,
    check_positive,
    make_non_finite_error,
    make_rng,
)
from aedfast.exceptions import InputError
from aedfast.gmm.mixture import Encoding, Mixture, Normalization, Statistics, fit_mixture
from aedfast.types import Float32, Float64, Int64


@dataclass(eq=False, repr=False)
class DiagonalGMM(DensityMixin, BaseEstimator):  # type: ignore[misc]
    """A mixture of Gaussians with diagonal covariances.

    Parameters
    ----------
    n_components
        The number of Gaussians, K.
    max_iter, tol
        EM stops when the mean log-likelihood changes by less than ``tol``, or after ``max_iter``
        steps. ``tol=0`` runs every step.
    variance_floor
        No variance falls below this fraction of its column's variance.
    warm_start
        Continue from the current parameters instead of a k-means++ initialisation.
    n_threads
        None uses every core. Results do not depend on it.
    random_state
        The seed or generator for the initialisation and for ``sample``.

    Attributes
    ----------
    weights_ : (K,)
    means_, variances_ : (K, D)
        ``covariances_`` is scikit-learn's name for the variances.
    lower_bound_, n_iter_, converged_
        The last step's mean log-likelihood, the steps taken, and whether ``tol`` was met.

    Examples
    --------
    >>> DiagonalGMM(1).fit([[1.0], [3.0]]).means_
    array([[2.]])
    """

    n_components: int = 1
    _: KW_ONLY
    max_iter: int = 100
    tol: float = 1e-3
    variance_floor: float = 1e-4
    warm_start: bool = False
    n_threads: int | None = None
    random_state: Any = None
    mixture_: Mixture = field(init=False)

    @classmethod
    def from_parameters(cls, weights: ArrayLike, means: ArrayLike, variances: ArrayLike) -> Self:
        """Return a fitted mixture from weights (K,), means (K, D) and variances (K, D)."""
        mixture = Mixture(*(np.array(part, np.float64) for part in (weights, means, variances)))
        if abs(mixture.weights.sum() - 1) > 1e-3:
            raise InputError(f"weights must sum to 1, not {mixture.weights.sum():g}")
        gmm = cls(mixture.n_components)
        gmm.mixture_, gmm.n_features_in_ = mixture, mixture.n_features
        return gmm

    @classmethod
    def from_sklearn(cls, mixture: Any) -> Self:
        """Return the same mixture as a fitted "diag" or "spherical" ``GaussianMixture``."""
        if not isinstance(mixture, BaseEstimator) or not hasattr(mixture, "covariances_"):
            raise InputError(f"mixture must be a fitted GaussianMixture, not {mixture!r}")
        kind = getattr(mixture, "covariance_type", "diag")
        check_choice(kind, "the mixture's covariance_type", ("diag", "spherical"))
        variances = mixture.covariances_.reshape(len(mixture.means_), -1)
        return cls.from_parameters(
            mixture.weights_, mixture.means_, np.broadcast_to(variances, mixture.means_.shape)
        )

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Fit to the rows of ``X``, shaped (N, D)."""
        n_components = check_integer(self.n_components, "n_components")
        initial = self.mixture_ if self.warm_start and hasattr(self, "mixture_") else None
        if initial and initial.n_components != n_components:
            raise InputError(
                f"warm_start needs n_components={initial.n_components}, not {n_components}"
            )
        with limit_threads(self.n_threads):
            self.mixture_, self.lower_bound_, self.n_iter_, self.converged_ = fit_mixture(
                self._validate_rows(X, reset=initial is None),
                n_components,
                make_rng(self.random_state),
                variance_floor=check_positive(self.variance_floor, "variance_floor"),
                max_iter=check_integer(self.max_iter, "max_iter"),
                tol=check_positive(self.tol, "tol", allow_zero=True),
                initial=initial,
            )
        if self.tol and not self.converged_:
            message = f"EM did not converge in {self.max_iter} steps; raise max_iter or tol"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _validate_rows(self, X: ArrayLike, reset: bool = False) -> Float32:
        if not reset:
            check_is_fitted(self, "mixture_")
        # scikit-learn's checks take far longer than the work on a small array.
        is_float_matrix = type(X) is np.ndarray and X.dtype.kind == "f" and X.size and X.ndim == 2
        if is_float_matrix and not hasattr(self, "feature_names_in_"):
            if reset:
                self.n_features_in_ = np.shape(X)[1]
            if np.shape(X)[1] == self.n_features_in_:
                return check_matrix(X, "X")
        # The kernels detect NaN, so a separate pass is unnecessary.
        try:
            X = validate_data(self, X, reset=reset, dtype=np.float32, ensure_all_finite=False)
        except ValueError as error:
            raise InputError(str(error)) from error
        return check_matrix(X, "X")

    @property
    def weights_(self) -> Float64:
        return _make_read_only(self.mixture_.weights)

    @property
    def means_(self) -> Float64:
        return _make_read_only(self.mixture_.means)

    @property
    def variances_(self) -> Float64:
        return _make_read_only(self.mixture_.variances)

    covariances_ = variances_

    def score_samples(self, X: ArrayLike) -> Float32:
        """Return each row's log-likelihood, shaped (N,)."""
        rows = self._validate_rows(X)
        return self.mixture_.compute_log_likelihood(rows, self.n_threads)

    def score(self, X: ArrayLike, y: None = None) -> float:
        """Return the mean log-likelihood."""
        return float(self.score_samples(X).mean(dtype=np.float64))

    def predict_proba(self, X: ArrayLike) -> Float32:
        """Return the components' posteriors, shaped (N, K)."""
        rows = self._validate_rows(X)
        return self.mixture_.compute_posteriors(rows, self.n_threads)

    def predict(self, X: ArrayLike) -> Int64:
        """Return each row's most probable component, shaped (N,)."""
        rows = self._validate_rows(X)
        return self.mixture_.predict_components(rows, self.n_threads)

    def fit_predict(self, X: ArrayLike, y: None = None) -> Int64:
        """Fit, and return each row's most probable component."""
        return self.fit(X).predict(X)

    def sample(self, n_samples: int = 1) -> tuple[Float64, Int64]:
        """Return random rows, shaped (n_samples, D), and the component that each came from."""
        check_is_fitted(self, "mixture_")
        rng, weights = make_rng(self.random_state), self.weights_ / self.weights_.sum()
        labels = rng.choice(len(weights), check_integer(n_samples, "n_samples"), p=weights)
        return rng.normal(self.means_[labels], np.sqrt(self.variances_)[labels]), labels

    def aic(self, X: ArrayLike) -> float:
        """Return Akaike's information criterion. Lower is better."""
        return self._compute_criterion(self.score_samples(X), 2)

    def bic(self, X: ArrayLike) -> float:
        """Return the Bayesian information criterion. Lower is better."""
        scores = self.score_samples(X)
        return self._compute_criterion(scores, np.log(len(scores)))

    def _compute_criterion(self, scores: Float32, penalty: float) -> float:
        n_parameters = 2 * self.means_.size + len(self.weights_) - 1
        return float(penalty * n_parameters - 2 * scores.sum(dtype=np.float64))

    def statistics(self, X: ArrayLike) -> Statistics:
        """Return the sufficient statistics of ``X``, which can be added and encoded as a vector.

        >>> gmm = DiagonalGMM.from_parameters([1.0], [[0.0]], [[1.0]])
        >>> (gmm.statistics([[2.0]]) + gmm.statistics([[4.0]])).supervector(relevance=0)
        array([3., 1.], dtype=float32)
        """
        rows = self._validate_rows(X)
        return self.mixture_.compute_statistics(rows, self.n_threads)


def _make_read_only(values: Float64) -> Float64:
    """The kernels cache their tables, so they would ignore an in-place change."""
    view = values.view()
    view.flags.writeable = False
    return view


def soft_counts(
    gmm: DiagonalGMM,
    frames: ArrayLike,
    segment_frames: int = 100,
    hop_frames: int = 50,
    *,
    n_threads: int | None = None,
) -> Float32:
    """Return each segment's mean posterior over the components (eq. 1 and 2).

    Parameters
    ----------
    gmm
        A fitted mixture of M components.
    frames : (N, D)
    segment_frames, hop_frames
        The length of a segment, and the distance between segments.
    n_threads
        None uses the mixture's setting.

    Returns
    -------
    float32 array of shape (1 + (N - segment_frames) // hop_frames, M)
        Only complete segments are included, but fewer than ``segment_frames`` give one segment.
    """
    mixture = _get_mixture(gmm)
    rows = check_matrix(frames, "frames", mixture.n_features)
    if hasattr(frames, "columns"):
        validate_bags(gmm, [frames])  # checks the column names
    length = check_integer(segment_frames, "segment_frames")
    hop = check_integer(hop_frames, "hop_frames")
    n_segments = 1 + max(0, len(rows) - length) // hop
    unchecked = rows[(n_segments - 1) * hop + length :] if hop <= length else rows
    if not np.isfinite(unchecked).all():
        raise make_non_finite_error(rows, "frames")
    threads = gmm.n_threads if n_threads is None else n_threads
    return mixture.compute_soft_counts([rows], length, hop, [n_segments], threads)


def fisher_vectors(
    gmm: DiagonalGMM,
    bags: BagsLike,
    *,
    improved: bool = True,
    weights: bool = False,
    n_threads: int | None = None,
) -> Float32:
    """Return each bag's Fisher vector.

    Parameters
    ----------
    gmm
        A fitted mixture of K components.
    bags
        Arrays shaped (instances, D).
    improved
        Take signed square roots, and scale each vector to unit norm.
    weights
        Prepend the K gradients by the weights (eq. 6).
    n_threads
        None uses the mixture's setting.

    Returns
    -------
    float32 array of shape (bags, 2KD), or (bags, K + 2KD) with ``weights``
        As in VLFeat, the K mean blocks (eq. 7) precede the K variance blocks (eq. 8).
    """
    return _encode_bags(gmm, bags, Encoding.create_fisher(improved, weights), n_threads)


def supervectors(
    gmm: DiagonalGMM,
    bags: BagsLike,
    relevance: float = 16,
    variances: bool = True,
    *,
    normalization: Normalization = "none",
    n_threads: int | None = None,
) -> Float32:
    """Return each bag's MAP-adapted means (eq. 9), followed by its variances (eq. 10).

    Parameters
    ----------
    gmm, bags, n_threads
        As for ``fisher_vectors``.
    relevance
        The paper's r: the weight of the mixture's parameters, in instances.
    variances
        Include the adapted variances.
    normalization
        "whitened" gives offsets from the mixture in units of its deviations, times the square root
        of the weights. "improved" also takes signed square roots and scales to unit norm.

    Returns
    -------
    float32 array of shape (bags, 2KD), or (bags, KD) without ``variances``
    """
    encoding = Encoding.create_supervector(relevance, variances, normalization)
    return _encode_bags(gmm, bags, encoding, n_threads)


def _encode_bags(
    gmm: DiagonalGMM, bags: BagsLike, encoding: Encoding, n_threads: int | None
) -> Float32:
    mixture = _get_mixture(gmm)
    threads = gmm.n_threads if n_threads is None else n_threads
    return mixture.encode_bags(validate_bags(gmm, bags), encoding, threads)


def _get_mixture(gmm: DiagonalGMM) -> Mixture:
    if not hasattr(gmm, "mixture_"):
        raise InputError("gmm is not a fitted DiagonalGMM; call its fit, or from_parameters")
    return gmm.mixture_
