"""LIBLINEAR's objective, and Newton's method for it (Keerthi and DeCoste, JMLR 2005).

    |w|^2 / 2 + sum of cost_i * max(0, 1 - sign_i * w . x_i)^2      (or without the square)

As in LIBLINEAR, the bias is the last entry of ``w`` and is regularised too. A row's *slack* is
``1 - sign * score``, and the row is *active* while that is above zero. Rows are never copied.

While the active set is fixed, the squared objective is a quadratic. Each Newton step is an exact
line search towards that quadratic's minimum, so a few steps reach the exact optimum.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, lapack
from scipy.sparse.linalg import LinearOperator, cg

from aedfast._core._row_table import RowTable
from aedfast._utils.threads import get_kernel_threads
from aedfast.types import Float32, Float64, Int64, Mask

type Signs = NDArray[np.int8]

CLASS_SIGNS = (-1, 1)

NEWTON_MAX_ITER = 500
MIN_RELATIVE_DECREASE = 1e-10  # of the objective; iteration stops at a smaller one
DAMPING_FACTORS = (1e-14, 1e-11, 1e-8, 1e-4)
CG_TOLERANCE = 1e-6  # larger values misclassify rows at the margin, where most wide rows lie

type WorkingSetSolver = Callable[
    [SVMProblem, Int64, Signs, SecondMoments | None, Float64], tuple[Float64, bool]
]
"""Takes the problem, the working set, the active rows' signs (which it may overwrite), the moments
and the last solution. Returns the optimum if no other row crosses, and whether it converged."""

MAX_MOMENT_FEATURES = 2048  # a (D, D) matrix is then 34 MB
MAX_LIBLINEAR_FEATURES = 128  # with more, it can take minutes to reproduce Newton's solution
MIN_WORKING_SET = 1024
WORKING_ROWS_PER_FEATURE = 6
WORKING_ROWS_PER_CROSSING = 4
SAMPLE_ROWS_PER_FEATURE = 48
GROWTH_FACTOR = 1.5  # of the minimum working set per attempt, so that the loop terminates
SLACK_TOLERANCE = 1e-5  # a row this near the margin counts as on either side


@dataclass(frozen=True, eq=False)
class SVMProblem:
    """Rows with a sign each, which is 0 for an excluded row.

    A row's cost is its weight times its class's entry in ``class_costs`` (negative, positive).
    """

    rows: RowTable
    signs: Signs
    weights: Float32
    class_costs: Float64

    def select_rows(self, indices: Int64) -> SVMProblem:
        rows = self.rows.take(indices)
        return SVMProblem(rows, self.signs[indices], self.weights[indices], self.class_costs)

    def compute_row_costs(self) -> Float64:
        return np.asarray(np.where(self.signs > 0, *self.class_costs[::-1]) * self.weights)


def sum_class_weights(weights: Float32, signs: Signs) -> Float64:
    """Return the total weight of the negative rows, and of the positive ones."""
    return np.array([weights.sum(dtype=np.float64, where=signs == sign) for sign in CLASS_SIGNS])


def compute_row_scores(rows: RowTable, w: Float64) -> Float64:
    out = np.empty(len(rows))
    rows.score_rows(w, out, get_kernel_threads())
    return out


def sum_weighted_rows(rows: RowTable, factors: Float64) -> Float64:
    out = np.zeros(rows.n_features + 1)
    rows.add_rows(factors, out, get_kernel_threads())
    return out


class SecondMoments:
    """Weighted sums of ``x x^T`` over a set of rows, which give their loss while they are active.

    Each class has its own sum, so new costs need no recomputation. Changing the set processes only
    the added and removed rows. ``member_signs`` is each member's sign, and 0 for other rows.
    """

    def __init__(self, rows: RowTable, weights: Float32) -> None:
        self._rows, self._weights = rows, weights
        self._sums = np.zeros((2, rows.n_features + 1, rows.n_features + 1))
        self.member_signs: Signs = np.zeros(len(rows), np.int8)

    def set_members(self, signs: Signs) -> None:
        for sums, sign in zip(self._sums, CLASS_SIGNS, strict=True):
            in_class = signs == sign
            changed = in_class != (self.member_signs == sign)
            if np.count_nonzero(changed) > np.count_nonzero(in_class):
                sums[:], changed = 0, in_class
            indices = np.flatnonzero(changed)
            self._update_sums(sums, indices, in_class[indices])
        self.member_signs = signs

    def toggle_members(self, indices: Int64, signs: Signs) -> None:
        """Remove those of these rows that are members, and add the others with their ``signs``."""
        is_added = self.member_signs[indices] == 0
        for sums, sign in zip(self._sums, CLASS_SIGNS, strict=True):
            self._update_sums(sums, indices[signs == sign], is_added[signs == sign])
        self.member_signs[indices] = signs * is_added

    def _update_sums(self, sums: Float64, indices: Int64, is_added: NDArray[np.bool_]) -> None:
        if len(indices):
            factors = self._weights[indices]
            np.negative(factors, out=factors, where=~is_added)
            self._rows.take(indices).add_outer_products(factors, sums, get_kernel_threads())

    def compute_quadratic(self, class_costs: Float64) -> tuple[Float64, Float64]:
        """Return G's lower triangle and b. The loss is ``w.G.w - 2 b.w`` plus a constant."""
        gram = (class_costs @ self._sums.reshape(2, -1)).reshape(self._sums.shape[1:])
        return gram, (class_costs * CLASS_SIGNS) @ self._sums[:, -1]


def solve_with_newton(
    problem: SVMProblem,
    working_set: Int64,
    active: Signs,
    moments: SecondMoments | None,
    w: Float64,
) -> tuple[Float64, bool]:
    """A ``WorkingSetSolver``. Without ``moments``, no (D, D) matrix is built."""
    subproblem = problem.select_rows(working_set)
    costs = subproblem.compute_row_costs()
    slack = 1 - subproblem.signs * compute_row_scores(subproblem.rows, w)
    if moments:
        active[working_set] = subproblem.signs * (slack > 0)
        moments.set_members(active)
    for _ in range(NEWTON_MAX_ITER):
        is_active = slack > 0
        if moments:
            quadratic = moments.compute_quadratic(subproblem.class_costs)
            step, decrease = _compute_cholesky_step(*quadratic, w)
        else:
            rows = subproblem.rows.take(np.flatnonzero(is_active))
            residuals = (subproblem.signs * slack)[is_active]
            step, decrease = _compute_cg_step(rows, costs[is_active], residuals, w)
        if decrease <= MIN_RELATIVE_DECREASE * (w @ w / 2 + costs @ np.square(slack * is_active)):
            return w, True
        rates = subproblem.signs * compute_row_scores(subproblem.rows, step)
        crossing = (slack > rates) != is_active
        if moments and not crossing.any():
            return w + step, True
        length = _find_step_length(decrease, slack[crossing], rates[crossing], costs[crossing])
        w, slack = w + length * step, slack - length * rates
        if moments:
            crossed = (slack > 0) != is_active
            moments.toggle_members(working_set[crossed], subproblem.signs[crossed])
    return w, False


def _compute_cholesky_step(gram: Float64, target: Float64, w: Float64) -> tuple[Float64, float]:
    """Return the step to the quadratic's minimum, and the resulting decrease of the quadratic."""
    diagonal = gram.diagonal() + 0.5
    # Along columns that repeat others, rounding can exceed the regulariser. Damping fixes w there.
    for damping in np.multiply.outer(DAMPING_FACTORS, np.abs(diagonal)):
        np.fill_diagonal(gram, diagonal + damping)
        factor, failed = lapack.dpotrf(gram.T, clean=False)
        if not failed:
            break
    else:
        raise FloatingPointError
    step = lapack.dpotrs(factor, target + damping * w)[0] - w
    return step, float(np.square(blas.dtrmv(factor, step)).sum())


def _compute_cg_step(
    rows: RowTable, costs: Float64, residuals: Float64, w: Float64
) -> tuple[Float64, float]:
    """Approximate ``_compute_cholesky_step`` by conjugate gradients."""
    descent = sum_weighted_rows(rows, costs * residuals) - w / 2
    hessian = LinearOperator(
        (len(w), len(w)),
        lambda v: sum_weighted_rows(rows, costs * compute_row_scores(rows, v)) + v / 2,
        dtype=float,
    )
    step, _ = cg(hessian, descent, rtol=CG_TOLERANCE, maxiter=NEWTON_MAX_ITER)
    return step, float(step @ descent)


def _find_step_length(decrease: float, slack: Float64, rates: Float64, costs: Float64) -> float:
    """Return the best length up to 1, given the rows that cross their margin in a whole step.

    Half the slope starts at ``-decrease``. It is piecewise linear, with a knot at each crossing.
    """
    breakpoints = slack / rates
    order = breakpoints.argsort()
    breakpoints, curvature_changes = breakpoints[order], (-costs * rates * np.abs(rates))[order]
    curvatures = np.cumsum(np.append(decrease, curvature_changes))
    intercepts = np.cumsum(np.append(decrease, curvature_changes * breakpoints))
    piece = np.count_nonzero(curvatures[:-1] * breakpoints < intercepts[:-1])
    return float(intercepts[piece] / max(curvatures[piece], intercepts[piece]))


class ShrinkingSVM:
    """A series of linear SVMs on the same rows. ``solution`` is the latest ``w``.

    Only the *working set* of rows near the margin goes to the solver. Rows far outside the margin
    add nothing to the objective. Rows far inside it add a quadratic, which ``SecondMoments``
    maintains. If a pass over all rows finds that one has crossed the margin, a new working set is
    selected, so the result is the optimum of the full problem. LIBLINEAR has no warm start, so
    where possible Newton's method finds its working set.
    """

    def __init__(
        self, rows: RowTable, weights: Float32, solver: WorkingSetSolver, squared: bool
    ) -> None:
        self._rows, self._weights, self._solver, self._squared = rows, weights, solver, squared
        is_narrow = rows.n_features <= min(MAX_MOMENT_FEATURES, max(len(rows), 256))
        self._moments = SecondMoments(rows, weights) if squared and is_narrow else None
        self._min_size = max(MIN_WORKING_SET, WORKING_ROWS_PER_FEATURE * rows.n_features)
        self._scores = np.zeros(len(rows), np.float32)
        self._signs: Signs = np.zeros(len(rows), np.int8)
        self._n_crossed = len(rows)
        self.solution, self.converged = np.zeros(rows.n_features + 1), True

    def solve_round(self, signs: Signs, class_costs: Float64) -> Float32:
        """Return every row's score at the optimum. The next call overwrites them."""
        problem = SVMProblem(self._rows, signs, self._weights, class_costs)
        n_used, positive = np.count_nonzero(signs), signs > 0
        sample = max(4 * MIN_WORKING_SET, SAMPLE_ROWS_PER_FEATURE * self._rows.n_features)
        overlap = np.count_nonzero(positive & (self._signs > 0)) / np.count_nonzero(positive)
        if overlap < 0.5 and n_used > 4 * sample:
            self._set_solution(self._solve_subsample(problem, sample))
            self._n_crossed = len(signs)
        elif not self._signs.any():
            self._set_solution(self.solution)  # finds NaN before a solver does
        self._signs = signs
        solver = (
            solve_with_newton if self._moments and n_used > 2 * MIN_WORKING_SET else self._solver
        )
        self._n_crossed = self._iterate_working_sets(
            problem, solver, self._n_crossed, self._min_size
        )
        is_narrow = self._rows.n_features <= MAX_LIBLINEAR_FEATURES
        if solver is not self._solver and (is_narrow or not self.converged):
            # The optimum is known now, and a larger working set would only slow LIBLINEAR.
            self._iterate_working_sets(problem, self._solver, 0, MIN_WORKING_SET)
        return self._scores

    def _iterate_working_sets(
        self, problem: SVMProblem, solver: WorkingSetSolver, n_crossed: int, min_size: float
    ) -> int:
        """Solve, given an estimate of the rows that will cross the margin. Return their count."""
        signs, n_used = problem.signs, np.count_nonzero(problem.signs)
        first_active = None
        slack, violated = self._compute_slack(signs), np.zeros(len(signs), bool)
        while True:
            size = max(min_size, min(WORKING_ROWS_PER_CROSSING * n_crossed, n_used / 16))
            active = slack > 0
            selected = (
                self._select_near_margin(slack, signs, size) if n_used > 2 * size else signs != 0
            )
            if self._moments is None:
                selected |= active
            if np.count_nonzero(violated) < size:
                selected |= violated
            del slack
            working_set = np.flatnonzero(selected)
            first_active = active if first_active is None else first_active
            w, self.converged = solver(
                problem, working_set, signs * active, self._moments, self.solution
            )
            self._set_solution(w)
            slack = self._compute_slack(signs)
            violated = (slack > SLACK_TOLERANCE) & ~active | (slack < -SLACK_TOLERANCE) & active
            violated &= ~selected
            summarised = (active & ~selected).any()
            if not violated.any() and (self.converged or not summarised):
                return int(np.count_nonzero((slack > 0) != first_active))
            min_size, n_crossed = min_size * GROWTH_FACTOR, int(np.count_nonzero(violated))

    def _set_solution(self, w: Float64) -> None:
        self.solution = w
        self._rows.score_rows(w, self._scores, get_kernel_threads())

    def _compute_slack(self, signs: Signs) -> Float32:
        slack = self._scores * signs
        np.subtract(1, slack, out=slack)
        np.copyto(slack, -np.inf, where=signs == 0)
        return slack

    def _select_near_margin(self, slack: Float32, signs: Signs, size: float) -> Mask:
        """Return a mask of about ``size`` rows nearest the margin, with some of each class."""
        stride = 1 + int(size // 512)
        distances = np.abs(slack[::stride])
        rank = int(size // stride)
        radius = min(np.partition(distances, rank)[rank], np.finfo(np.float32).max)
        selected = (slack <= radius) & (slack >= -radius)
        for sign in CLASS_SIGNS:
            in_class = signs == sign
            if np.count_nonzero(in_class) < size:
                selected |= in_class
            elif not (selected & in_class).any():
                selected[in_class.argmax()] = True
        return selected

    def _solve_subsample(self, problem: SVMProblem, size: int) -> Float64:
        """Return a warm start. From a distant one, the full problem would take many passes."""
        classes = (np.flatnonzero(problem.signs == sign) for sign in CLASS_SIGNS)
        sample = problem.select_rows(
            np.concatenate([s[:: 1 + len(s) // size].copy() for s in classes])
        )
        full_weights, sample_weights = (
            sum_class_weights(p.weights, p.signs) for p in (problem, sample)
        )
        solver = solve_with_newton if self._moments else self._solver
        svm = ShrinkingSVM(sample.rows, sample.weights, solver, self._squared)
        svm.solve_round(sample.signs, problem.class_costs * full_weights / sample_weights)
        return svm.solution
