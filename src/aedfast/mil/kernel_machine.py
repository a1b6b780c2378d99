"""Fitted support-vector machines that share their vectors, scored without scikit-learn."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aedfast._core import _kernel_machine
from aedfast._serialization.base import SerializableModel
from aedfast._utils.threads import get_kernel_threads
from aedfast._utils.validation import (
    check_choice,
    check_integer,
    check_positive,
    make_non_finite_error,
)
from aedfast.exceptions import InputError
from aedfast.mil.scorers import InstanceScorer
from aedfast.types import Float32, Float64, Int64

KERNELS = ("linear", "poly", "rbf")
MAX_DEGREE = 10
TOP_FRAME_FRACTION = 2 / 3
EXAMPLES_PER_BAG = 10


@dataclass(frozen=True, eq=False)
class Kernel(SerializableModel):
    """LIBSVM's ``x.y``, ``(gamma x.y + coef0)^degree`` or ``exp(-gamma |x - y|^2)``."""

    name: Literal["linear", "poly", "rbf"]
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0

    def __post_init__(self) -> None:
        check_choice(self.name, "kernel", KERNELS)
        check_positive(self.gamma, "gamma")
        check_integer(self.degree, "degree", 1, MAX_DEGREE)
        check_positive(abs(self.coef0), "abs(coef0)", allow_zero=True)

    def pack_vectors(self, vectors: Float32) -> _kernel_machine.SupportVectors:
        """Pack the vectors in the layout that kernel_machine.h describes."""
        n_features, padding = vectors.shape[1], -len(vectors) % _kernel_machine.BLOCK_SIZE
        padded = np.pad(vectors.astype(np.float64), ((0, padding), (0, 0)))
        centre, width = np.zeros(n_features, np.float32), 0.0
        if self.name == "rbf":
            centre = vectors.mean(0, np.float64).astype(np.float32)
            width = self.gamma / np.log(2)
            padded[: len(vectors)] -= centre
            degree, scale, offsets = 0, 2 * width, -width * np.square(padded).sum(1)
        elif self.name == "poly":
            degree, scale, offsets = self.degree, self.gamma, np.full(len(padded), self.coef0)
        else:
            degree, scale, offsets = 1, 1.0, np.zeros(len(padded))
        panels = (padded * scale).reshape(-1, _kernel_machine.PANEL_SIZE, n_features).swapaxes(1, 2)
        tables = (np.ascontiguousarray(table, np.float32) for table in (panels, offsets))
        return _kernel_machine.SupportVectors(centre, next(tables), next(tables), degree, width)

    def compute_gram(self, rows: Float32, columns: Float32) -> Float64:
        """Return the kernel of every pair, as ``SVC(kernel="precomputed")`` takes it."""
        out = np.empty((len(rows), len(columns)))
        try:
            self.pack_vectors(rows).compute_gram(columns, out, get_kernel_threads())
        except FloatingPointError:
            raise make_non_finite_error(columns, "instances") from None
        return out


@dataclass(frozen=True, eq=False)
class KernelMachine(InstanceScorer):
    """``kernel(rows, vectors) @ coefficients.T + biases``, with one column per class.

    Each kernel value is computed once for all the classes, and zero coefficients cost nothing.
    """

    kernel: Kernel
    vectors: Float32
    coefficients: Float32
    biases: Float32

    def __post_init__(self) -> None:
        shapes = self.vectors.shape, self.coefficients.shape, self.biases.shape
        if tuple(map(len, shapes)) != (2, 2, 1) or shapes[1] != (shapes[2][0], shapes[0][0]):
            raise InputError(f"vectors, coefficients and biases have incompatible shapes {shapes}")
        if not all(part.size and np.isfinite(part).all() for part in (self.vectors, self.biases)):
            raise InputError("vectors and biases must be finite and not empty")

    @classmethod
    def from_duals(
        cls, kernel: Kernel, vectors: ArrayLike, coefficients: ArrayLike, biases: ArrayLike
    ) -> Self:
        """Build from signed dual coefficients, shaped (classes, vectors).

        Unused vectors are dropped and equal ones are merged. A linear machine keeps one vector for
        each class, its weights.
        """
        rows, duals = np.ascontiguousarray(vectors, np.float32), np.asarray(coefficients, float)
        if kernel.name == "linear":
            rows, merged = np.einsum("cs,sd->cd", duals, rows), np.eye(len(duals))
        else:
            used = np.asarray(duals.any(0))
            used[0] |= not used.any()
            rows, duals = rows[used], duals[:, used]
            # Sorting by bytes also mixes the signs, which keeps float32 partial sums small.
            as_bytes = rows.view(f"V{rows[0].nbytes}").ravel()
            _, first, inverse = np.unique(as_bytes, return_index=True, return_inverse=True)
            rows, merged = rows[first], np.array([np.bincount(inverse, row) for row in duals])
        return cls(kernel, *(np.ascontiguousarray(a, np.float32) for a in (rows, merged, biases)))

    @cached_property
    def _packed_vectors(self) -> _kernel_machine.SupportVectors:
        return self.kernel.pack_vectors(self.vectors)

    @cached_property
    def _sparse_coefficients(self) -> tuple[Int64, NDArray[np.uint8], Float32, Float32]:
        padding = -len(self.vectors) % _kernel_machine.BLOCK_SIZE
        padded = np.pad(self.coefficients, ((0, 0), (0, padding)))
        blocks = padded.reshape(len(padded), -1, _kernel_machine.BLOCK_SIZE).swapaxes(0, 1)
        starts = np.append(0, np.count_nonzero(blocks, axis=2).cumsum()).astype(np.int64)
        return starts, blocks.nonzero()[2].astype(np.uint8), blocks[blocks != 0], self.biases

    def project_instances(self, instances: Float32) -> Float32:
        out = np.empty((len(instances), len(self.biases)), np.float32)
        if len(out):
            try:
                self._packed_vectors.compute_scores(
                    *self._sparse_coefficients, instances, out, get_kernel_threads()
                )
            except FloatingPointError:
                raise make_non_finite_error(instances, "instances") from None
        return out


@dataclass(frozen=True, eq=False)
class FrameScorer(InstanceScorer):
    """Scores a bag by the mean of its top frames, since a single frame may be an outlier.

    A class that is added later uses the support vectors as negatives. A linear machine has none,
    so ``stored_frames`` stores some training frames for that purpose.
    """

    machine: KernelMachine
    stored_frames: Float32 | None

    def project_instances(self, instances: Float32) -> Float32:
        return self.machine.project_instances(instances)

    def pool_concatenated(self, rows: Float32, sizes: Int64) -> Float32:
        bags = np.split(rows, np.cumsum(sizes[:-1]))
        return np.array(
            [np.sort(bag, 0)[-1 - int(TOP_FRAME_FRACTION * len(bag)) :].mean(0) for bag in bags]
        )

    def get_stored_bags(self) -> list[Float32]:
        rows = self.machine.vectors if self.stored_frames is None else self.stored_frames
        return np.array_split(rows, -(-len(rows) // EXAMPLES_PER_BAG))
