"""Linear SVMs through scikit-learn's LIBLINEAR."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product

import numpy as np
from scipy.linalg import lapack, solve_triangular
from sklearn import config_context
from sklearn.svm import LinearSVC

from aedfast._utils.linear import Linear
from aedfast._utils.threads import limit_blas_threads, map_jobs
from aedfast.mil.problem import MILProblem, balance_weights
from aedfast.mil.solvers.newton import SecondMoments, Signs, SVMProblem
from aedfast.types import Float32, Float64, Int64, Mask

PRIMAL_TOLERANCE = 1e-6  # relative to the first gradient; more noise keeps labels changing
DUAL_TOLERANCE = 1e-4  # in score units
LIBLINEAR_MAX_ITER = 20_000
MAX_SCORE_GROWTH = 4  # of the typical score, before a surrogate row becomes inactive

COLUMN_BATCH_SIZE = 2048
WIDE_TOLERANCE = 1e-4


class _RandomStateLock:
    """Guards LIBLINEAR's global generator, which every call seeds and dual solvers draw from."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self._condition, self._n_shared_holders = threading.Condition(), 0

    @contextmanager
    def acquire_exclusive(self) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(lambda: not self._n_shared_holders)
            yield

    @contextmanager
    def acquire_shared(self) -> Iterator[None]:
        with self._condition:
            self._n_shared_holders += 1
        try:
            yield
        finally:
            with self._condition:
                self._n_shared_holders -= 1
                self._condition.notify_all()


_random_state_lock = _RandomStateLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random_state_lock.reset_state)


def fit_liblinear(
    rows: Float64, positive: Mask, costs: Float64, tolerance: float, seed: int | None = None
) -> tuple[Float64, bool]:
    """Return weights without a bias, and whether they converged. ``seed`` selects the hinge."""
    dual = seed is not None
    svm = LinearSVC(
        loss="hinge" if dual else "squared_hinge",
        dual=dual,
        tol=tolerance,
        fit_intercept=False,
        max_iter=LIBLINEAR_MAX_ITER,
        random_state=seed or 0,
    )
    lock = _random_state_lock.acquire_exclusive() if dual else _random_state_lock.acquire_shared()
    with lock, config_context(assume_finite=True, skip_parameter_validation=True):
        svm.fit(rows, positive, costs)
    return svm.coef_[0], bool(svm.n_iter_ < LIBLINEAR_MAX_ITER)


def solve_with_liblinear(
    problem: SVMProblem,
    working_set: Int64,
    active: Signs,
    moments: SecondMoments | None,
    w: Float64,
    seed: int | None = None,
) -> tuple[Float64, bool]:
    """A ``WorkingSetSolver``. With a ``seed``, the loss is the hinge without the square."""
    subproblem = problem.select_rows(working_set)
    extra, extra_costs = np.empty((0, len(w))), np.empty(0)
    active[working_set] = 0
    if moments and active.any():
        moments.set_members(active)
        quadratic = moments.compute_quadratic(subproblem.class_costs)
        extra, extra_costs = _make_surrogate_rows(*quadratic, w)
    rows = np.ones((len(working_set) + len(extra), len(w)))
    subproblem.rows.copy_to(rows[: len(working_set), :-1])
    rows[len(working_set) :] = extra
    positive = np.append(subproblem.signs > 0, np.ones(len(extra), bool))
    tolerance = PRIMAL_TOLERANCE if seed is None else DUAL_TOLERANCE
    costs = np.append(subproblem.compute_row_costs(), extra_costs)
    w, converged = fit_liblinear(rows, positive, costs, tolerance, seed)
    return w, converged and bool((extra @ w < 1).all())


def _make_surrogate_rows(gram: Float64, target: Float64, w: Float64) -> tuple[Float64, Float64]:
    """Return at most 2D + 3 positive rows, and costs, whose loss is ``w.G.w - 2 b.w`` + constant.

    The row b / u at cost u gives the linear term, and a part of G. The rest of G is a sum of
    squares (v.w)^2, each from a pair of rows +-v / sqrt(u) at cost u / 2. A large u makes the rows
    short, which keeps them active.
    """
    gram = gram + np.tril(gram, -1).T
    cost = MAX_SCORE_GROWTH**2 * max(gram[-1, -1], w @ gram @ w)
    gram -= np.outer(target, target / cost)
    norms = np.sqrt(np.maximum(gram.diagonal(), 1e-12))
    factor, pivots, rank, _ = lapack.dpstrf(gram / np.outer(norms, norms), tol=1e-13)
    roots = np.triu(factor[:rank])[:, pivots.argsort()] * (norms / np.sqrt(cost))
    return np.vstack([roots, -roots, target / cost]), np.append(np.full(2 * rank, cost / 2), cost)


def fit_wide_svms(
    vectors: Float32, problem: MILProblem, costs: Sequence[float], balanced: bool
) -> list[Linear]:
    """Return one SVM per cost and subset, as a function of ``vectors``, which are overwritten.

    A solution lies in the span of the training vectors. With fewer vectors than dimensions,
    LIBLINEAR solves the same problem on their coordinates in that span, which are computed once.
    """
    mean = vectors.mean(0, dtype=np.float64).astype(np.float32)
    vectors -= mean
    scale = np.sqrt(np.einsum("ij,ij->", vectors, vectors, dtype=np.float64) / len(vectors)) or 1.0
    vectors /= np.float32(scale)

    def fit_job(job: tuple[float, int, int]) -> Float64:
        cost, subset, column = job
        weights, positive = problem.weights[:, column], problem.positive[:, column]
        used = problem.subsets[subset] & (weights > 0)
        weights = balance_weights(weights[used], positive[used]) if balanced else weights[used]
        return fit_liblinear(coordinates[used], positive[used], cost * weights, WIDE_TOLERANCE)[0]

    with limit_blas_threads():
        coordinates, expand = _project_onto_span(vectors)
        coordinates = np.column_stack([coordinates, np.ones(len(vectors))])
        jobs = product(costs, range(len(problem.subsets)), range(problem.positive.shape[1]))
        solutions = np.array(list(map_jobs(fit_job, jobs)))
        weights = expand(solutions[:, :-1]) / scale
        biases = solutions[:, -1] - weights @ mean
    parts = (np.split(part, len(costs) * len(problem.subsets)) for part in (weights, biases))
    return [Linear.from_arrays(*pair) for pair in zip(*parts, strict=True)]


def _project_onto_span(vectors: Float32) -> tuple[Float64, Callable[[Float64], Float64]]:
    """Return the vectors in an orthonormal basis of their span, and the inverse mapping."""
    n_vectors, width = vectors.shape
    if n_vectors >= width or not vectors.any():
        return vectors.astype(np.float64), lambda rows: rows
    gram = np.zeros((n_vectors, n_vectors))
    for start in range(0, width, COLUMN_BATCH_SIZE):
        block = vectors[:, start : start + COLUMN_BATCH_SIZE].astype(np.float64)
        gram += block @ block.T
    factor, pivots, rank, _ = lapack.dpstrf(gram, lower=True, tol=1e-7 * gram.max())
    factor, pivots = np.tril(factor[:, :rank]), pivots - 1

    def expand_weights(rows: Float64) -> Float64:
        coefficients = np.zeros((len(rows), n_vectors), np.float32)
        solutions = solve_triangular(factor[:rank], rows.T, lower=True, trans="T")
        coefficients[:, pivots[:rank]] = solutions.T
        return (coefficients @ vectors).astype(np.float64)

    return factor[np.argsort(pivots)], expand_weights
