"""A fitted affine map. A row's output is bitwise independent of the other rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from aedfast._core import _linear
from aedfast._serialization.base import SerializableModel
from aedfast._utils.threads import get_kernel_threads
from aedfast._utils.validation import make_non_finite_error
from aedfast.exceptions import InputError
from aedfast.types import Float32, Int64


@dataclass(frozen=True, eq=False)
class Linear(SerializableModel):
    """``rows @ weights.T + biases``, with weights (outputs, features) and biases (outputs,)."""

    weights: Float32
    biases: Float32

    def __post_init__(self) -> None:
        if self.weights.ndim != 2 or self.biases.shape != self.weights.shape[:1]:
            raise InputError(
                "weights and biases must be shaped (outputs, features) and (outputs,), "
                f"got {self.weights.shape} and {self.biases.shape}"
            )

    @classmethod
    def from_arrays(cls, weights: ArrayLike, biases: ArrayLike) -> Self:
        return cls(*(np.ascontiguousarray(part, np.float32) for part in (weights, biases)))

    @cached_property
    def _kernel(self) -> _linear.Affine:
        return _linear.Affine(self.weights, self.biases)

    def __call__(self, rows: Float32) -> Float32:
        return self.transform_bags([rows] if len(rows) else [])

    def transform_bags(self, bags: Sequence[Float32], sharpness: float | None = None) -> Float32:
        """Return the concatenated outputs for the rows of all the bags. No bag may be empty.

        With a ``sharpness``, return each bag's ``compute_smooth_max`` of them.
        """
        try:
            return self._kernel.score_bags(bags, sharpness, get_kernel_threads())
        except FloatingPointError:
            raise make_non_finite_error(np.concatenate(bags), "instances") from None


def compute_smooth_max(
    scores: Float32, sizes: Int64, sharpness: float, slopes: Float32 | None = None
) -> Float32:
    """Return ``log(mean(exp(sharpness * scores))) / sharpness`` per bag of ``sizes`` rows.

    An infinite ``sharpness`` gives the maximum. Otherwise ``slopes`` receives the derivatives.
    """
    return _linear.pool_scores(np.ascontiguousarray(scores), sizes, sharpness, slopes)
