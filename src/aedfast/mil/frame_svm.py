"""One-against-all LIBSVM classifiers on single frames: section 3 of Bugalho et al. (2009)."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.metrics import average_precision_score
from sklearn.svm import SVC

from aedfast._utils.numerics import assign_stratified_folds, encode_groups
from aedfast._utils.threads import map_jobs
from aedfast._utils.validation import check_choice, check_integer, check_positive, make_rng
from aedfast.exceptions import InputError
from aedfast.mil.estimators import BagClassifier
from aedfast.mil.kernel_machine import KERNELS, FrameScorer, Kernel, KernelMachine
from aedfast.mil.problem import FrameSample, MILProblem, balance_weights, is_balanced, sample_frames
from aedfast.mil.scorers import Scorer
from aedfast.types import Float32, Float64, Mask

type Candidate = tuple[Kernel, float]
"""A kernel and a cost."""

FRAMES_PER_BAG = 8
DEFAULT_FRAME_RANGE = (4000, 12_000)
MAX_FRAMES = 30_000  # the kernel matrix then takes 7.2 GB
SEARCH_FRAMES = 2000  # training frames per candidate
VALIDATION_FOLDS = 4  # one of them is held out
# A small sample is noisy, and favours smoother kernels than the full set does. So the default
# candidate is kept unless another exceeds its score by this factor.
MIN_IMPROVEMENT_FACTOR = 1.05
MAX_STORED_FRAMES = 2000
TOLERANCE = 0.01  # in score units. LIBSVM's default of 0.001 is slower and calibrates the same.
# LIBSVM renumbers its support vectors if a weight is zero. This weight excludes a frame instead.
MIN_WEIGHT = 1e-12

# The candidates, with the default first. A gamma, and a linear machine's cost, is divided by the
# frames' total variance, or for a polynomial by their mean squared length.
GAMMAS = {"rbf": (1.0, 2.0, 0.5), "poly": (1.0,)}
DEGREES = (3, 2)
COSTS = {"rbf": (1.5, 5.0), "poly": (0.15, 0.5), "linear": (1.0, 3.0)}


@dataclass(eq=False, repr=False)
class FrameSVM(BagClassifier):
    """An SVM per class, which takes every instance of a bag as an example of the bag's labels.

    Those of ``kernel``, ``C``, ``gamma`` and ``degree`` that are not set are selected by mean
    average precision on held-out bags. All classes share one kernel, so it is computed once.

    Parameters
    ----------
    kernel
        "rbf", "poly" (with ``coef0=1``), "linear", or "auto" to try all three.
    max_frames
        The number of instances sampled for training. None takes 8 per bag, clipped to 4,000 to
        12,000. The kernel matrix takes 8 bytes per pair.
    class_weight
        "balanced", a dict or None. None is unweighted, except that the linear kernel is balanced.
    """

    kernel: str = "auto"
    _: KW_ONLY
    C: float | None = None
    gamma: float | None = None
    degree: int | None = None
    max_frames: int | None = None
    class_weight: Any = None
    random_state: Any = 0
    n_threads: int | None = None

    def fit_scorers(self, problem: MILProblem) -> list[Scorer]:
        rng = make_rng(self.random_state)
        default = int(np.clip(FRAMES_PER_BAG * len(problem.bags), *DEFAULT_FRAME_RANGE))
        max_frames = default if self.max_frames is None else self.max_frames
        frames = sample_frames(problem, check_integer(max_frames, "max_frames", 2, MAX_FRAMES), rng)
        held_out = make_validation_mask(frames, problem, rng)
        kernel, cost = self._select_candidate(frames, held_out, rng)
        scorers: list[Scorer] = []
        for subset in problem.subsets:
            training = frames.select_rows(subset[frames.bag_indices])
            machine = self._fit_machine(training, kernel, cost)
            stored = training.rows[:: -(-len(training.rows) // MAX_STORED_FRAMES)].copy()
            scorers.append(FrameScorer(machine, stored if kernel.name == "linear" else None))
        return scorers

    def _get_kernel_names(self) -> Sequence[str]:
        """Return the kernels to try. A cost that suits the others can stall a linear machine."""
        check_choice(self.kernel, "kernel", ("auto", *KERNELS))
        if self.degree is not None and self.kernel not in ("auto", "poly"):
            raise InputError(f"degree={self.degree!r} does not apply to kernel={self.kernel!r}")
        if self.gamma is not None and self.kernel == "linear":
            raise InputError(f"gamma={self.gamma!r} does not apply to kernel='linear'")
        if self.kernel != "auto":
            return [self.kernel]
        return list(COSTS) if self.C is None and self.gamma is None else ["rbf", "poly"]

    def _make_candidates(self, name: str, rows: Float32) -> list[Candidate]:
        squares = np.square(rows, dtype=float).mean(0) if name == "poly" else rows.var(0, float)
        scale = 1 / (float(squares.sum()) or 1)
        costs = [cost * scale if name == "linear" else cost for cost in COSTS[name]]
        costs = costs if self.C is None else [check_positive(self.C, "C")]
        if name == "linear":
            return [(Kernel("linear"), cost) for cost in costs]
        gammas = [gamma * scale for gamma in GAMMAS[name]]
        gammas = gammas if self.gamma is None else [check_positive(self.gamma, "gamma")]
        degrees = DEGREES if self.degree is None else [check_integer(self.degree, "degree")]
        if name == "rbf":
            return list(product([Kernel("rbf", gamma) for gamma in gammas], costs))
        kernels = [Kernel("poly", gamma, degree, 1.0) for gamma, degree in product(gammas, degrees)]
        return list(product(kernels, costs))

    def _select_candidate(
        self, frames: FrameSample, held_out: Mask, rng: np.random.Generator
    ) -> Candidate:
        """Compare the kernels' default candidates, and then all candidates of the best kernel.

        With too few bags for validation, return the first candidate.
        """
        families = [self._make_candidates(name, frames.rows) for name in self._get_kernel_names()]
        training = frames.select_rows(rng.permutation(np.flatnonzero(~held_out))[:SEARCH_FRAMES])
        validation = frames.select_rows(held_out)
        usable = training.has_both_labels & validation.has_both_labels
        if sum(map(len, families)) == 1 or not usable.any():
            return families[0][0]
        rows, positive, weights, _ = validation.select_columns(usable)

        @cache
        def score_candidate(candidate: Candidate) -> float:
            kernel, cost = candidate
            cost *= len(frames.rows) / len(training.rows)  # compensate for subsampling
            machine = self._fit_machine(training.select_columns(usable), kernel, cost)
            scores = machine.project_instances(rows)
            columns = zip(positive.T, scores.T, weights.T, strict=True)
            return float(sum(average_precision_score(y, s, sample_weight=w) for y, s, w in columns))

        def select_best(candidates: list[Candidate]) -> Candidate:
            best = max(candidates, key=score_candidate)
            min_score = MIN_IMPROVEMENT_FACTOR * score_candidate(candidates[0])
            return best if score_candidate(best) > min_score else candidates[0]

        defaults = [family[0] for family in families]
        return select_best(families[defaults.index(select_best(defaults))])

    def _fit_machine(self, frames: FrameSample, kernel: Kernel, cost: float) -> KernelMachine:
        """Fit one SVM per class, on a shared kernel matrix."""
        gram = kernel.compute_gram(frames.rows, frames.rows)
        # With one class among many, a linear machine's optimum is often to ignore the features.
        class_weight = self.class_weight
        balanced = is_balanced(class_weight) or (class_weight is None and kernel.name == "linear")
        weights = balance_weights(frames.weights, frames.positive) if balanced else frames.weights

        def fit_column(column: int) -> tuple[Float64, float]:
            frame_weights = weights[:, column]
            svc = SVC(kernel="precomputed", C=cost, tol=TOLERANCE, shrinking=False, random_state=0)
            with config_context(assume_finite=True):  # avoid scanning the matrix per class
                svc.fit(gram, frames.positive[:, column], np.maximum(frame_weights, MIN_WEIGHT))
            duals = np.zeros(len(frame_weights))
            duals[svc.support_] = svc.dual_coef_[0]
            return duals * (frame_weights > 0), svc.intercept_[0]

        duals, biases = zip(*map_jobs(fit_column, range(weights.shape[1])), strict=True)
        return KernelMachine.from_duals(kernel, frames.rows, duals, biases)


def make_validation_mask(
    frames: FrameSample, problem: MILProblem, rng: np.random.Generator
) -> Mask:
    """Return a mask of the held-out frames. No group, and so no file, is split."""
    groups = encode_groups(problem.groups[frames.bag_indices].tolist())
    return np.asarray(assign_stratified_folds(frames.positive, groups, VALIDATION_FOLDS, rng) == 0)
