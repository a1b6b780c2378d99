"""The mixture's kernels as float32 matrix products, in NumPy and, if it is installed, PyTorch.

A log-density is linear in (x, x^2), and so are the moments. Blocks of rows stay in the cache. Every
core takes whole blocks with one BLAS thread, which is faster than multithreaded products.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec

import numpy as np
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

BLOCK_VALUES = 1 << 20  # posteriors, powers of x and results in one block


@cache
def _get_thread_pool():
    return ThreadPoolExecutor(cpu_count()), ThreadpoolController()


def _map_parallel(function, blocks):
    pool, libraries = _get_thread_pool()
    with libraries.limit(limits=1, user_api="blas"):
        return list(pool.map(function, blocks))


def _exponentiate(log_densities):
    """Return unnormalized posteriors, and the factor that normalizes every column.

    The input is shaped (K, rows), since NumPy reduces fastest along the first axis.
    """
    log_densities -= log_densities.max(0)
    densities = np.exp(log_densities, out=log_densities)
    return densities, 1 / (np.ones(len(densities), np.float32) @ densities)


def _group_columns(columns, groups):
    return columns.reshape(-1, *groups.shape[:2]).swapaxes(0, 1)


def _compute_posteriors(log_densities, groups):
    densities, normalizers = _exponentiate(log_densities)
    densities *= normalizers
    return _group_columns(densities, groups)


class NumPyMixture:
    """Rows come in groups, shaped (groups, rows, D): a group is a bag, or a hop of frames."""

    def __init__(self, weights, means, variances):
        self.weights, self.means, self.variances = weights, means, variances
        bias = np.log(weights) - (np.log(variances) + means**2 / variances).sum(1) / 2
        self.coefficients = np.c_[means / variances, -0.5 / variances, bias].astype(np.float32)
        self.block_rows = max(1, BLOCK_VALUES // sum(self.coefficients.shape))

    def _compute_powers(self, groups):
        rows = groups.reshape(-1, d := groups.shape[2])
        powers = np.empty((len(rows), 2 * d + 1), np.float32)
        powers[:, :d], powers[:, -1] = rows, 1
        np.square(rows, out=powers[:, d:-1])
        return powers

    def sum_posteriors(self, groups):
        densities, normalizers = _exponentiate(self.coefficients @ self._compute_powers(groups).T)
        return (_group_columns(densities, groups) @ normalizers.reshape(len(groups), -1, 1))[..., 0]

    def compute_moments(self, groups):
        """Return posterior-weighted sums of x, x^2 and 1, shaped (groups, K, 2D + 1)."""
        d, coefficients = groups.shape[2], self.coefficients
        if len(coefficients) >= d:
            powers = self._compute_powers(groups)
            return _compute_posteriors(coefficients @ powers.T, groups) @ powers.reshape(
                *groups.shape[:2], -1
            )
        # With few components, a copy of the rows costs more than a second product.
        rows = groups.reshape(-1, d)
        squares = np.square(rows)
        log_densities = (
            coefficients[:, :d] @ rows.T + coefficients[:, d:-1] @ squares.T + coefficients[:, -1:]
        )
        posteriors = _compute_posteriors(log_densities, groups)
        sums = [posteriors @ values.reshape(groups.shape) for values in (rows, squares)]
        return np.concatenate([*sums, posteriors.sum(2, keepdims=True)], 2)

    def _apply(self, function, blocks):
        return _map_parallel(function, blocks) if len(blocks) > 1 else [function(blocks[0])]

    def _map_blocks(self, function, groups, n_outputs=0):
        n = max(1, BLOCK_VALUES // (groups.shape[1] * sum(self.coefficients.shape) + n_outputs))
        blocks = [groups[i : i + n] for i in range(0, len(groups), n)]
        return np.concatenate(self._apply(function, blocks))

    def _sum_moments(self, rows):
        n = self.block_rows
        blocks = [rows[np.newaxis, i : i + n] for i in range(0, len(rows), n)]
        return sum(self._apply(self.compute_moments, blocks))

    def compute_soft_counts(self, frames, hop=50):
        """Segments are two hops long."""
        frames = np.asarray(frames[: len(frames) // hop * hop], np.float32)
        sums = self._map_blocks(self.sum_posteriors, frames.reshape(-1, hop, frames.shape[1]))
        return (sums[:-1] + sums[1:]) / (2 * hop)

    def run_em_step(self, rows, variance_floor):
        sums = self._sum_moments(rows)[0].astype(np.float64)
        means, squares = np.hsplit(sums[:, :-1] / sums[:, -1:], 2)
        return type(self)(
            sums[:, -1] / len(rows), means, np.maximum(squares - means**2, variance_floor)
        )

    def compute_fisher_vectors(self, bags):
        means, inverse_deviations = np.float32(self.means), np.float32(self.variances**-0.5)
        weight_scales, d = np.float32(self.weights**-0.5)[:, np.newaxis], bags.shape[2]

        def normalize_moments(sums):
            counts = sums[..., -1:]
            first = sums[..., :d] - counts * means
            second = sums[..., d:-1] - (first + sums[..., :d]) * means
            parts = (
                first * (inverse_deviations * weight_scales),
                (second * inverse_deviations**2 - counts) * (weight_scales / 2**0.5),
            )
            vectors = np.stack(parts, 1).reshape(len(sums), -1)
            magnitudes = np.abs(vectors)
            return np.copysign(np.sqrt(magnitudes / magnitudes.sum(1, keepdims=True)), vectors)

        if bags.shape[1] > 4 * self.block_rows:
            return np.concatenate([normalize_moments(self._sum_moments(bag)) for bag in bags])
        return self._map_blocks(
            lambda block: normalize_moments(self.compute_moments(block)),
            bags,
            self.coefficients.size,
        )


class TorchMixture(NumPyMixture):
    """PyTorch has a fused softmax."""

    _apply = staticmethod(_map_parallel)  # keeps PyTorch's thread limit off the calling thread

    def _apply_softmax(self, groups):
        import torch

        torch.set_num_threads(1)
        powers = torch.from_numpy(self._compute_powers(groups))
        posteriors = (powers @ torch.from_numpy(self.coefficients).T).softmax(1)
        return (values.view(*groups.shape[:2], -1) for values in (posteriors, powers))

    def sum_posteriors(self, groups):
        posteriors, _ = self._apply_softmax(groups)
        return posteriors.sum(1).numpy()

    def compute_moments(self, groups):
        posteriors, powers = self._apply_softmax(groups)
        return (posteriors.mT @ powers).numpy()


def make_mixtures(gmm):
    """Return a copy of a fitted ``DiagonalGMM`` for every installed library, by name."""
    mixture_types = {"NumPy": NumPyMixture} | (
        {"PyTorch": TorchMixture} if find_spec("torch") else {}
    )
    return {
        name: mixture_type(gmm.weights_, gmm.means_, gmm.variances_)
        for name, mixture_type in mixture_types.items()
    }
