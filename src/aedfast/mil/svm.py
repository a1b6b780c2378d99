"""miSVM and MISVM as scikit-learn estimators: section 3.1 of Kumar and Raj (2016).

Both fit an SVM, relabel the instances of the positive bags by its scores, and repeat (Andrews,
Tsochantaridis and Hofmann, NIPS 2002). They differ only in how they label: eq. 3 and eq. 4.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from hashlib import blake2b
from itertools import product
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from joblib import Parallel, delayed
from scipy.linalg import block_diag
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC
from sklearn.utils.validation import check_is_fitted

from aedfast._core._row_table import RowTable
from aedfast._utils.bags import get_bag_offsets, make_non_finite_bag_error
from aedfast._utils.linear import Linear
from aedfast._utils.threads import get_thread_count, limit_blas_threads, limit_threads, map_jobs
from aedfast._utils.validation import check_choice, check_integer, check_positive, resolve_seed
from aedfast.exceptions import InputError
from aedfast.mil.estimators import BagClassifier
from aedfast.mil.kernel_machine import KERNELS, Kernel, KernelMachine
from aedfast.mil.problem import MILProblem, is_balanced
from aedfast.mil.scorers import LinearScorer, Scorer
from aedfast.mil.solvers.liblinear import solve_with_liblinear
from aedfast.mil.solvers.newton import (
    ShrinkingSVM,
    Signs,
    WorkingSetSolver,
    solve_with_newton,
    sum_class_weights,
    sum_weighted_rows,
)
from aedfast.types import Float32, Float64, Int64

StopReason = Literal["converged", "cycle", "max_iter", "solver"]

MIN_RELATIVE_WEIGHT = 1e-30  # float32 would round a much smaller fraction of the largest to zero

MAX_KERNEL_INSTANCES = 50_000  # LIBSVM's time is at least quadratic in this
MAX_PRECOMPUTED_ROWS = 5000  # the kernel matrix is then 200 MB, like LIBSVM's cache
LIBSVM_MAX_ITER = 10_000_000

MIN_VALUES_FOR_PROCESSES = 2**21  # smaller inputs are solved before a process would start
CONVERGENCE_MESSAGES = {
    "cycle": "the instance labels entered a cycle, so the last labels were kept",
    "max_iter": "the labels were still changing in the last round; raise max_iter",
    "solver": "the SVM solver reached its iteration limit; standardise the features or lower C",
}


class _FitResult(NamedTuple):
    solution: Any  # linear weights with the bias last, or a KernelMachine
    n_rounds: int
    stop_reason: StopReason


@dataclass(frozen=True, eq=False)
class BinaryProblem:
    """Weighted bags for one class. The first ``n_positive`` bags are the positive ones."""

    bags: list[Float32]
    n_positive: int
    weights: Float64


@dataclass(frozen=True)
class RelabelingLoop:
    """With ``witnesses_only``, MISVM; without, miSVM."""

    witnesses_only: bool
    cost: float
    balanced: bool
    max_iter: int

    def fit_svm(
        self,
        problem: BinaryProblem,
        make_svm: Callable[[RowTable, Float32], ShrinkingSVM | KernelSVM],
    ) -> _FitResult:
        bags, bag_weights = problem.bags, problem.weights
        offsets = get_bag_offsets(bags[: problem.n_positive])
        n_instances = sum(map(len, bags))
        if self.witnesses_only:  # the initial witnesses are the bag means, appended as rows
            means = [_compute_mean_row(bag) for bag in bags[: problem.n_positive]]
            bags, bag_weights = bags + means, np.append(bag_weights, bag_weights[: len(means)])
        scale = bag_weights.max()
        weights = np.maximum(bag_weights / scale, MIN_RELATIVE_WEIGHT).astype(np.float32)
        weights = weights.repeat(list(map(len, bags)))
        svm = make_svm(RowTable(bags, bags[0].shape[1]), weights)

        signs = np.ones(len(weights), np.int8)
        signs[: offsets[-1]] = not self.witnesses_only
        signs[offsets[-1] : n_instances] = -1
        first_rounds = {_hash_signs(signs): 1}
        for n_rounds in range(1, self.max_iter + 1):
            class_costs = np.full(2, self.cost * scale)
            if self.balanced:
                totals = sum_class_weights(weights, signs)
                class_costs *= totals.mean() / totals
            scores = svm.solve_round(signs, class_costs)[: offsets[-1]]
            signs = signs.copy()
            signs[n_instances:] = 0
            signs[: offsets[-1]] = 0 if self.witnesses_only else 2 * (scores > 0).view(np.int8) - 1
            signs[_find_top_rows(scores, offsets)] = 1
            first_round = first_rounds.setdefault(_hash_signs(signs), n_rounds + 1)
            if first_round < n_rounds:
                return _FitResult(svm.solution, n_rounds, "cycle")
            if first_round == n_rounds:
                reason: StopReason = "converged" if svm.converged else "solver"
                return _FitResult(svm.solution, n_rounds, reason)
        return _FitResult(svm.solution, self.max_iter, "max_iter")


def _compute_mean_row(bag: Float32) -> Float32:
    total = sum_weighted_rows(RowTable([bag], bag.shape[1]), np.ones(len(bag)))
    return (total[np.newaxis, :-1] / len(bag)).astype(np.float32)


def _hash_signs(signs: Signs) -> bytes:
    return blake2b(np.packbits(signs > 0).data).digest()


def _find_top_rows(scores: Float32, offsets: Int64) -> Int64:
    """Return each bag's first row with its highest score."""
    best = np.maximum.reduceat(scores, offsets[:-1]).repeat(np.diff(offsets))
    rows = np.flatnonzero(scores == best)
    return rows[rows.searchsorted(offsets[:-1])]


class KernelSVM:
    """A series of LIBSVM problems on the same rows. ``solution`` is the latest."""

    solution: KernelMachine

    def __init__(self, rows: RowTable, weights: Float32, kernel: Kernel) -> None:
        self._rows = np.empty((len(rows), rows.n_features), np.float32)
        rows.copy_to(self._rows)
        self._weights, self._kernel, self.converged = weights, kernel, True

    def solve_round(self, signs: Signs, class_costs: Float64) -> Float32:
        """Return every row's score at the optimum."""
        used, kernel = signs != 0, self._kernel
        rows, positive = self._rows[used], signs[used] > 0
        costs = class_costs[positive.astype(int)] * self._weights[used]
        small = len(rows) <= MAX_PRECOMPUTED_ROWS
        svc = SVC(
            kernel="precomputed" if small else kernel.name,
            gamma=kernel.gamma,
            degree=kernel.degree,
            coef0=kernel.coef0,
            max_iter=LIBSVM_MAX_ITER,
            random_state=0,
        ).fit(kernel.compute_gram(rows, rows) if small else rows, positive, costs)
        self.solution = KernelMachine.from_duals(
            kernel, rows[svc.support_], svc.dual_coef_, svc.intercept_
        )
        self.converged = not svc.fit_status_
        return self.solution.project_instances(self._rows)[:, 0]


def _fit_linear_svm(
    loop: RelabelingLoop, solver: WorkingSetSolver, squared: bool, problem: BinaryProblem
) -> _FitResult:
    return loop.fit_svm(problem, partial(ShrinkingSVM, solver=solver, squared=squared))


def _fit_on_one_thread(
    fit: Callable[[BinaryProblem], _FitResult], problem: BinaryProblem
) -> _FitResult:
    with limit_threads(1):
        return fit(problem)


def _make_binary_problem(problem: MILProblem, subset: int, column: int) -> BinaryProblem:
    weights, positive = problem.weights[:, column], problem.positive[:, column]
    used = problem.subsets[subset] & (weights > 0)
    positives, negatives = np.flatnonzero(used & positive), np.flatnonzero(used & ~positive)
    order = np.append(positives, negatives)
    return BinaryProblem([problem.bags[i] for i in order.tolist()], len(positives), weights[order])


def _merge_solutions(solutions: Sequence[Any]) -> Scorer:
    """Return one scorer with a column for each class's solution."""
    if not isinstance(solutions[0], KernelMachine):
        w = np.array(solutions)
        return LinearScorer(Linear.from_arrays(w[:, :-1], w[:, -1]))
    return KernelMachine.from_duals(
        solutions[0].kernel,
        np.concatenate([machine.vectors for machine in solutions]),
        block_diag(*(machine.coefficients for machine in solutions)),
        np.concatenate([machine.biases for machine in solutions]),
    )


@dataclass(eq=False, repr=False)
class _RelabelingSVM(BagClassifier):
    _witnesses_only: ClassVar[bool]

    C: float = 1.0
    _: KW_ONLY
    max_iter: int = 50
    class_weight: Any = "balanced"
    solver: Literal["liblinear", "newton"] = "liblinear"
    loss: Literal["auto", "squared_hinge", "hinge"] = "auto"
    kernel: Literal["linear", "poly", "rbf"] = "linear"
    gamma: float | Literal["scale", "auto"] = "scale"
    degree: int = 3
    coef0: float = 0.0
    n_threads: int | None = None
    random_state: Any = None

    def fit_scorers(self, problem: MILProblem) -> list[Scorer]:
        return self._fit_subsets(problem)[0]

    def _fit_scorer(self, problem: MILProblem) -> Scorer:
        (scorer,), fits = self._fit_subsets(problem)
        self.n_iter_ = max(fit.n_rounds for fit in fits)
        self.converged_ = all(fit.stop_reason == "converged" for fit in fits)
        return scorer

    def _fit_subsets(self, problem: MILProblem) -> tuple[list[Scorer], list[_FitResult]]:
        """Return each subset's scorer, and the first subset's result for each class."""
        cost, max_iter = check_positive(self.C, "C"), check_integer(self.max_iter, "max_iter")
        loop = RelabelingLoop(self._witnesses_only, cost, is_balanced(self.class_weight), max_iter)
        n_columns = problem.positive.shape[1]
        jobs = list(product(range(len(problem.subsets)), range(n_columns)))
        fit_first, fit_other = self._make_fit_functions(loop, problem.bags)

        def fit_job(job: tuple[int, int]) -> _FitResult:
            return (fit_other if job[0] else fit_first)(_make_binary_problem(problem, *job))

        n_workers = min(get_thread_count(), len(jobs))
        large = len(jobs) * sum(bag.size for bag in problem.bags) > MIN_VALUES_FOR_PROCESSES
        try:
            if self.loss == "hinge" and self.kernel == "linear" and n_workers > 1 and large:
                calls = (
                    delayed(_fit_on_one_thread)(fit_first, _make_binary_problem(problem, *job))
                    for job in jobs
                )
                fits = Parallel(n_workers, backend="loky")(calls)
            else:
                with limit_blas_threads():
                    fits = list(map_jobs(fit_job, jobs))
        except FloatingPointError:
            raise make_non_finite_bag_error(problem.bags) from None
        for stop_reason, message in CONVERGENCE_MESSAGES.items():
            if count := sum(result.stop_reason == stop_reason for result in fits[:n_columns]):
                suffix = f" for {count} of {n_columns} classes" if n_columns > 1 else ""
                name = type(self).__name__
                warnings.warn(f"{name} did not converge{suffix}: {message}", ConvergenceWarning, 4)
        solutions = [result.solution for result in fits]
        starts = range(0, len(fits), n_columns)
        scorers = [_merge_solutions(solutions[start : start + n_columns]) for start in starts]
        return scorers, fits[:n_columns]

    def _make_fit_functions(
        self, loop: RelabelingLoop, bags: list[Float32]
    ) -> list[Callable[[BinaryProblem], _FitResult]]:
        """Return the function that fits the first subset, and the one that fits the others."""
        check_choice(self.solver, "solver", ("liblinear", "newton"))
        check_choice(self.loss, "loss", ("auto", "squared_hinge", "hinge"))
        check_choice(self.kernel, "kernel", KERNELS)
        seed = resolve_seed(0 if self.random_state is None else self.random_state)
        if self.solver == "newton" and (self.loss == "hinge" or self.kernel != "linear"):
            raise InputError(
                "solver='newton' is for the squared hinge and the linear kernel, not "
                f"loss={self.loss!r} and kernel={self.kernel!r}; use the default solver"
            )
        if self.kernel != "linear":
            make_svm = partial(KernelSVM, kernel=self._make_kernel(bags))
            return [partial(loop.fit_svm, make_svm=make_svm)] * 2
        if self.loss == "hinge":
            return [
                partial(_fit_linear_svm, loop, partial(solve_with_liblinear, seed=seed), False)
            ] * 2
        # The other subsets only serve calibration, and Newton reaches the same optimum sooner.
        first: WorkingSetSolver = (
            solve_with_newton if self.solver == "newton" else solve_with_liblinear
        )
        return [
            partial(_fit_linear_svm, loop, solver, True) for solver in (first, solve_with_newton)
        ]

    def _make_kernel(self, bags: list[Float32]) -> Kernel:
        if self.loss == "squared_hinge":
            raise InputError(
                f"kernel={self.kernel!r} uses LIBSVM, so loss must be 'hinge', got {self.loss!r}"
            )
        if (n_instances := sum(map(len, bags))) > MAX_KERNEL_INSTANCES:
            raise InputError(
                f"kernel={self.kernel!r} takes at most {MAX_KERNEL_INSTANCES:,} instances, not "
                f"{n_instances:,}; use the linear kernel, after PerInstance(Nystroem()) if need be"
            )
        rows = np.concatenate(bags)
        if not np.isfinite(rows).all():
            raise make_non_finite_bag_error(bags)
        gamma = self.gamma
        if isinstance(gamma, str):
            check_choice(gamma, "gamma", ("scale", "auto"))
            variance = float(rows.var(dtype=np.float64)) if gamma == "scale" else 1
            gamma = 1 / (rows.shape[1] * (variance or 1))
        degree = check_integer(self.degree, "degree")
        return Kernel(self.kernel, check_positive(gamma, "gamma"), degree, float(self.coef0))

    @property
    def _linear_model(self) -> Linear:
        check_is_fitted(self, "scorer_")
        if not isinstance(self.scorer_, LinearScorer):
            raise AttributeError("coef_ and intercept_ exist only for the linear kernel")
        return self.scorer_.linear

    @property
    def coef_(self) -> Float64:
        """Shaped (classes, features), with one row for two labels."""
        return self._linear_model.weights.astype(np.float64)

    @property
    def intercept_(self) -> Float64:
        return self._linear_model.biases.astype(np.float64)


_PARAMETERS_DOCSTRING = """
    Parameters
    ----------
    C
        The cost of an instance's loss. Features are not scaled, so standardize them first.
    max_iter
        The maximum number of rounds of fitting and relabelling.
    class_weight
        "balanced" gives each round's positive and negative instances the same total weight. None
        follows the paper. A dict weights whole bags by their label, as ``sample_weight`` would.
    solver
        "newton" reaches the same squared-hinge optimum as "liblinear", sooner and with no copy.
    loss
        "hinge" is the paper's. "auto" is the squared hinge, except that kernels use the hinge.
    kernel, gamma, degree, coef0
        As in ``sklearn.svm.SVC``. "rbf" and "poly" go through LIBSVM.
    random_state
        The order in which the linear hinge solver visits instances. None is the same as 0.

    Attributes
    ----------
    n_iter_
        The largest number of rounds that any class needed.
    converged_
        Whether every class's labels converged.
    """


class InstanceSVM(_RelabelingSVM):
    __doc__ = f"""miSVM (eq. 3): every instance of a positive bag gets a label of its own.

    They start positive and then follow the SVM, but a bag's top instance always stays positive.
    {_PARAMETERS_DOCSTRING}"""

    _witnesses_only = False


class WitnessSVM(_RelabelingSVM):
    __doc__ = f"""MISVM (eq. 4): a positive bag is represented by one instance, its witness.

    The witness is first the bag's mean, then its top instance. All negative instances are used.
    {_PARAMETERS_DOCSTRING}"""

    _witnesses_only = True
