"""Coordinates in which instances are standardised and no direction dominates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aedfast._serialization.arrays import evict_mapped_pages
from aedfast._utils.bags import get_bag_offsets, make_non_finite_bag_error
from aedfast._utils.numerics import fit_randomized_pca
from aedfast.types import Float32

SAMPLE_ROWS = 6000
# A direction's variance is shrunk towards a cap: this fraction of the total variance, but not less
# than the minimum, so that a few features that are already independent stay as they are.
VARIANCE_CAP_FRACTION, MIN_VARIANCE_CAP = 0.004, 4.0


class Whitener(NamedTuple):
    """``z = (x - mean) * scales``, and then ``z - (z @ directions * shrinkage) @ directions.T``.

    The map can be applied to the weights instead, so that the instances need not be rewritten.
    """

    mean: Float32
    scales: Float32
    directions: Float32
    shrinkage: Float32

    def _shrink_columns(self, columns: Float32) -> Float32:
        return columns - self.directions @ (self.shrinkage * (self.directions.T @ columns))

    def transform_weights(self, whitened: Float32) -> Float32:
        """Return the weights (features, columns) that give the same scores on ``x - mean``."""
        return self.scales * self._shrink_columns(whitened)

    def transform_rows(self, centred: Float32) -> Float32:
        """Return ``z`` for rows of ``x - mean``, which are overwritten."""
        centred *= self.scales.T
        centred -= (centred @ self.directions * self.shrinkage.T) @ self.directions.T
        return centred

    def transform_gradient(self, gradient: Float32) -> Float32:
        """Return the gradient by the whitened weights, from that by the weights on ``x - mean``."""
        return self._shrink_columns(self.scales * gradient)


def fit_whitener(
    bags: Sequence[Float32],
    scale_floor: float,
    rng: np.random.Generator,
    n_directions: int = 96,
) -> Whitener:
    """Fit to evenly spaced rows."""
    offsets = get_bag_offsets(bags)
    stride, parts = -(-offsets[-1] // SAMPLE_ROWS), []
    for bag, offset in zip(bags, offsets.tolist(), strict=False):
        if len(part := bag[-offset % stride :: stride]):
            parts.append(part.copy())
            evict_mapped_pages([bag])
    rows = np.concatenate(parts)
    with np.errstate(all="ignore"):
        mean = rows.mean(0, np.float64).astype(np.float32)
        rows -= mean
        stds = np.sqrt(np.einsum("ij,ij->j", rows, rows) / len(rows))
    if not np.isfinite(stds).all():
        raise make_non_finite_bag_error(bags)
    stds = np.hypot(stds, scale_floor * np.linalg.norm(stds) / len(mean) ** 0.5)
    is_variable = stds > 1e-6 * np.abs(mean)  # Beyond rounding error.
    scales = np.divide(1, stds, out=np.zeros_like(mean), where=is_variable)
    rows *= scales
    # Restore a mean variance of 1, on which the step size and the regularising noise depend.
    if total := float(np.einsum("ij,ij->j", rows, rows).sum()):
        gain = (len(rows) * int(is_variable.sum()) / total) ** 0.5
        rows *= gain
        scales *= gain
    variances, directions = fit_randomized_pca(rows, n_directions, rng)
    variance_cap = max(VARIANCE_CAP_FRACTION * len(mean), MIN_VARIANCE_CAP)
    shrinkage = np.asarray(1 - (1 + variances / variance_cap) ** -0.5, np.float32)
    return Whitener(mean, scales[:, np.newaxis], directions, shrinkage[:, np.newaxis])
