"""A mixture of diagonal Gaussians, its passes over data, and its fitting by EM.

Equation numbers are those of Kumar and Raj, "Weakly Supervised Scalable Audio Content Analysis".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from aedfast._core import _gmm
from aedfast._serialization.base import SerializableModel
from aedfast._utils.bags import make_non_finite_bag_error, sample_rows
from aedfast._utils.threads import get_kernel_threads
from aedfast._utils.validation import check_choice, check_positive, make_non_finite_error
from aedfast.exceptions import InputError
from aedfast.types import Float32, Float64, Int64

Normalization = Literal["none", "whitened", "improved"]

# Smaller posteriors are skipped. The improved form's square root magnifies small terms, so this is
# far below the precision of the sums.
MIN_POSTERIOR = 1e-10

INIT_ROWS_PER_COMPONENT = 128
MIN_INIT_ROWS = 4096
KMEANS_STEPS = 8
MIN_EM_POSTERIOR = 1e-6  # smaller posteriors do not affect an estimate
MIN_COMPONENT_COUNT = 1e-2  # a component with a smaller total posterior is reinitialised

MAX_SAMPLE_VALUES = 2**22
SAMPLE_ROWS_PER_COMPONENT = 500
MIN_ROWS_PER_COMPONENT = 8  # a component that fits one bag exactly gives it a zero gradient
INSTANCE_VARIANCE_FLOOR = 1e-2


@dataclass(frozen=True, eq=False)
class Encoding(SerializableModel):
    """How a bag's statistics become its vector; gmm.h describes the fields."""

    adapt: bool
    weights: bool
    variances: bool
    whiten: bool
    improved: bool
    relevance: float

    @classmethod
    def create_fisher(cls, improved: bool = True, weights: bool = False) -> Self:
        return cls(False, bool(weights), True, False, bool(improved), 0.0)

    @classmethod
    def create_supervector(
        cls, relevance: float, variances: bool, normalization: Normalization
    ) -> Self:
        check_choice(normalization, "normalization", ("none", "whitened", "improved"))
        relevance = check_positive(relevance, "relevance", allow_zero=True)
        whiten, improved = normalization != "none", normalization == "improved"
        return cls(True, False, bool(variances), whiten, improved, relevance)


@dataclass(frozen=True, eq=False)
class Mixture(SerializableModel):
    """Weights (K,), means (K, D) and variances (K, D). Rows must be C-contiguous float32."""

    weights: Float64
    means: Float64
    variances: Float64

    def __post_init__(self) -> None:
        weights, means, variances = self.weights, self.means, self.variances
        shapes_match = weights.shape == means.shape[:1] and variances.shape == means.shape
        if not (means.ndim == 2 and means.size and shapes_match):
            raise InputError(
                "weights, means and variances must be shaped (K,), (K, D) and (K, D), not "
                f"{weights.shape}, {means.shape} and {variances.shape}"
            )
        if not np.isfinite(means).all():
            raise InputError("means must not contain NaN or infinity")
        for name, values in (("weights", weights), ("variances", variances)):
            if not 0 < values.min() <= values.max() < np.inf:
                raise InputError(f"{name} must be above zero and finite, not {values}")

    @property
    def n_components(self) -> int:
        return len(self.weights)

    @property
    def n_features(self) -> int:
        return int(self.means.shape[1])

    @cached_property
    def center(self) -> Float32:
        """The offset that kernels subtract from rows. It favours narrow components' precision."""
        weights = 1 / np.sqrt(self.variances)
        return np.asarray((self.means * weights).sum(0) / weights.sum(0), np.float32)

    @property
    def rounded_means(self) -> Float64:
        """The means that the kernels use, which are float32 offsets from ``center``."""
        return np.add(self.center, (self.means - self.center).astype(np.float32), dtype=np.float64)

    @cached_property
    def kernels(self) -> _gmm.Kernels:
        return _gmm.Kernels(self.weights, self.means, self.variances, self.center)

    def compute_log_likelihood(self, rows: Float32, n_threads: int | None = None) -> Float32:
        out = np.empty(len(rows), np.float32)
        self._score_rows(rows, n_threads, (out, None, None))
        return out

    def compute_posteriors(self, rows: Float32, n_threads: int | None = None) -> Float32:
        """Eq. 1 and 5."""
        out = np.empty((len(rows), self.n_components), np.float32)
        self._score_rows(rows, n_threads, (None, out, None))
        return out

    def predict_components(self, rows: Float32, n_threads: int | None = None) -> Int64:
        out = np.empty(len(rows), np.int64)
        self._score_rows(rows, n_threads, (None, None, out))
        return out

    def _score_rows(self, rows: Float32, n_threads: int | None, out: tuple[Any, Any, Any]) -> None:
        """``out`` has an array or None for the log-likelihoods, posteriors and components."""
        try:
            self.kernels.score_rows(rows, *out, get_kernel_threads(n_threads))
        except FloatingPointError:
            raise make_non_finite_error(rows, "X") from None

    def compute_soft_counts(
        self,
        clips: Sequence[Float32],
        length: int,
        hop: int,
        counts: Sequence[int],
        n_threads: int | None = None,
    ) -> Float32:
        """Eq. 2 for ``counts[i]`` segments of each clip, concatenated. A segment may be short."""
        out = np.empty((sum(counts), self.n_components), np.float32)
        sizes, n_threads = np.asarray(counts, np.int64), get_kernel_threads(n_threads)
        try:
            self.kernels.compute_soft_counts(clips, length, hop, sizes, out, n_threads)
        except FloatingPointError:
            raise make_non_finite_error(np.concatenate(clips), "frames") from None
        return out

    def compute_statistics(
        self, rows: Float32, n_threads: int | None = None, min_posterior: float = MIN_POSTERIOR
    ) -> Statistics:
        sums, n_threads = np.zeros(self.kernels.statistics_size), get_kernel_threads(n_threads)
        try:
            self.kernels.accumulate_statistics(rows, min_posterior, sums, n_threads)
        except FloatingPointError:
            raise make_non_finite_error(rows, "X") from None
        if not np.isfinite(sums).all():  # a sum of squares can overflow although each row is valid
            raise make_non_finite_error(rows, "X")
        return Statistics(self, len(rows), sums)

    def encode_bags(
        self, bags: Sequence[Float32], encoding: Encoding, n_threads: int | None = None
    ) -> Float32:
        out = np.empty((len(bags), self.kernels.get_vector_size(encoding)), np.float32)
        n_threads = get_kernel_threads(n_threads)
        try:
            self.kernels.encode_bags(encoding, bags, MIN_POSTERIOR, out, n_threads)
        except FloatingPointError:
            raise make_non_finite_bag_error(bags) from None
        return out


@dataclass(frozen=True, eq=False)
class Statistics:
    """The sufficient statistics of some rows under a mixture. Statistics can be added."""

    mixture: Mixture
    n_rows: int
    sums: Float64

    def __add__(self, other: Statistics) -> Statistics:
        if not isinstance(other, Statistics):
            return NotImplemented
        pairs = zip(
            self.mixture.get_fields().values(), other.mixture.get_fields().values(), strict=True
        )
        if self.mixture is not other.mixture and not all(np.array_equal(*pair) for pair in pairs):
            raise InputError("statistics of different mixtures cannot be added")
        return Statistics(self.mixture, self.n_rows + other.n_rows, self.sums + other.sums)

    def __radd__(self, zero: Literal[0]) -> Statistics:
        """Support the built-in ``sum``, which starts from 0."""
        return self if zero == 0 else NotImplemented

    @property
    def log_likelihood(self) -> float:
        """The mean over the rows."""
        return float(self.sums[-1]) / self.n_rows

    def get_moments(self) -> tuple[Float64, Float64, Float64]:
        """Return posterior-weighted sums of 1, x - mean and (x - mean)**2."""
        n_components, n_features = self.mixture.means.shape
        split = 2 * n_components * (n_features + -n_features % _gmm.PAD)
        sums = self.sums[:split].reshape(n_components, 2, -1)[..., :n_features]
        return self.sums[split : split + n_components], sums[:, 0], sums[:, 1]

    def fisher_vector(self, *, improved: bool = True, weights: bool = False) -> Float32:
        """Return one row of ``aedfast.fisher_vectors``."""
        return self.compute_vector(Encoding.create_fisher(improved, weights))

    def supervector(
        self,
        relevance: float = 16,
        variances: bool = True,
        *,
        normalization: Normalization = "none",
    ) -> Float32:
        """Return one row of ``aedfast.supervectors``."""
        return self.compute_vector(Encoding.create_supervector(relevance, variances, normalization))

    def compute_vector(self, encoding: Encoding) -> Float32:
        out = np.empty(self.mixture.kernels.get_vector_size(encoding), np.float32)
        try:
            with np.errstate(over="ignore"):  # the kernel detects a relevant overflow
                sums = self.sums.astype(np.float32)
            self.mixture.kernels.encode_statistics(encoding, sums, self.n_rows, out)
        except FloatingPointError:
            raise InputError("X is too large for float32 arithmetic; rescale it") from None
        return out


class EMResult(NamedTuple):
    mixture: Mixture
    log_likelihood: float
    n_iter: int
    converged: bool


def fit_mixture(
    rows: Float32,
    n_components: int,
    rng: np.random.Generator,
    *,
    variance_floor: float,
    max_iter: int = 100,
    tol: float = 1e-3,
    initial: Mixture | None = None,
) -> EMResult:
    """Start from k-means++, and run EM until the mean log-likelihood changes by under ``tol``."""
    if len(rows) < n_components:
        raise InputError(
            f"n_components={n_components} needs at least that many rows, not n_samples={len(rows)}"
        )
    mean, column_variances = _compute_column_moments(rows)
    floor = variance_floor * column_variances
    mixture = initial or _initialize_with_kmeans(
        rows, n_components, mean, column_variances, floor, rng
    )
    previous = -np.inf
    for n_iter in range(1, max_iter + 1):
        statistics = mixture.compute_statistics(rows, min_posterior=MIN_EM_POSTERIOR)
        mixture = _update_parameters(statistics, floor)
        if abs(statistics.log_likelihood - previous) < tol:
            return EMResult(mixture, statistics.log_likelihood, n_iter, True)
        previous = statistics.log_likelihood
    return EMResult(mixture, previous, max_iter, False)


def _compute_column_moments(rows: Float32) -> tuple[Float64, Float64]:
    """Return the columns' means and variances. Constant columns get the mean variance."""
    subsample = rows[:: max(1, len(rows) // 255)].astype(np.float64)
    if not np.abs(subsample).max() < 1e17:  # squares of differences must fit in float32
        raise make_non_finite_error(rows, "X")
    if 0 < np.ptp(subsample, axis=0).max() < 1e-14:
        raise InputError("X has a range below 1e-14, too small for float32 arithmetic; rescale it")
    wide_variances = np.full((1, rows.shape[1]), 1 + subsample.var(0).max())
    gaussian = Mixture(np.ones(1), subsample.mean(0, keepdims=True), wide_variances)
    _, (mean,), (variance,) = _estimate_parameters(gaussian.compute_statistics(rows))
    varying = variance > 1e-24 * variance.max()
    return mean, np.where(varying, variance, variance[varying].mean() if varying.any() else 1.0)


def _initialize_with_kmeans(
    rows: Float32,
    n_components: int,
    mean: Float64,
    column_variances: Float64,
    floor: Float64,
    rng: np.random.Generator,
) -> Mixture:
    sample = sample_rows([rows], max(MIN_INIT_ROWS, INIT_ROWS_PER_COMPONENT * n_components), rng)
    scaled = (sample - mean.astype(np.float32)) * np.float32(column_variances.sum() ** -0.5)
    seeds = np.empty(n_components, np.int64)
    _gmm.select_seeds(scaled, rng.random((n_components, _gmm.GROUP_SIZE)), seeds)
    # Equal, narrow components assign each row to its nearest mean, which turns EM into k-means.
    means = sample[seeds].astype(np.float64)
    equal_weights = np.full(n_components, 1 / n_components)
    narrow_variances = np.full_like(means, column_variances.mean() / 1e6)
    previous_weights = np.zeros(n_components)
    for _ in range(KMEANS_STEPS):
        statistics = Mixture(equal_weights, means, narrow_variances).compute_statistics(sample)
        mixture = _update_parameters(statistics, floor)
        if (mixture.weights == previous_weights).all():
            break
        means, previous_weights = mixture.means, mixture.weights
    return mixture


def _estimate_parameters(statistics: Statistics) -> tuple[Float64, Float64, Float64]:
    counts, first, second = statistics.get_moments()
    divisor = np.maximum(counts, 1e-30)[:, np.newaxis]
    shifts = first / divisor
    return counts.copy(), statistics.mixture.rounded_means + shifts, second / divisor - shifts**2


def _update_parameters(statistics: Statistics, floor: Float64) -> Mixture:
    """Run the M step. An empty component splits the one with the most residual variance."""
    counts, means, variances = _estimate_parameters(statistics)
    variances = np.maximum(variances, 0)
    for empty in np.flatnonzero(counts < MIN_COMPONENT_COUNT):
        residuals = counts * (variances / floor + 1e-6).sum(1)
        donor = np.argmax(residuals * (counts >= MIN_COMPONENT_COUNT))
        widest = np.argmax(variances[donor] / floor)
        counts[[empty, donor]] = counts[donor] / 2
        means[empty], variances[empty] = means[donor], variances[donor]
        step = np.sqrt(variances[donor, widest] / 2)
        means[[empty, donor], widest] += (step, -step)
        variances[[empty, donor], widest] /= 2
    return Mixture(counts / counts.sum(), means, np.maximum(variances, floor))


def get_max_sample_rows(n_features: int, n_components: int) -> int:
    """Return the maximum number of instances that the mixture is fitted to."""
    return max(MAX_SAMPLE_VALUES // n_features, SAMPLE_ROWS_PER_COMPONENT * n_components)


def fit_instance_mixture(
    rows: Float32,
    n_components: int,
    rng: np.random.Generator,
    variance_floor: float = INSTANCE_VARIANCE_FLOOR,
    *,
    shrink_to_fit: bool,
) -> Mixture:
    """Fit the mixture. ``shrink_to_fit`` reduces ``n_components`` if there are too few rows."""
    if shrink_to_fit:
        n_components = min(n_components, max(1, len(rows) // MIN_ROWS_PER_COMPONENT))
    return fit_mixture(rows, n_components, rng, variance_floor=variance_floor, tol=1e-2).mixture
