"""Adam with one scale per column, so that a step does not depend on the features' axes."""

import numpy as np

from aedfast.types import Float32

WARMUP_STEPS = 10
BETA_1, BETA_2 = 0.9, 0.99


class Adam:
    """``squared_norms`` has one value for each column of ``parameters``."""

    def __init__(self, initial: Float32, step_size: float) -> None:
        self.parameters, self._step_size, self._step_count = initial, step_size, 0
        self.squared_norms: Float32 = np.square(initial).sum(0)
        self._first_moment, self._second_moment = np.zeros_like(initial), np.zeros(initial.shape[1])

    def apply_gradient(self, gradient: Float32, decay: Float32 | None = None) -> None:
        """Step against ``gradient + decay * parameters``, with one ``decay`` per column."""
        self._step_count = count = self._step_count + 1
        if decay is not None:
            gradient = gradient + decay * self.parameters
        squares = np.einsum("ij,ij->j", gradient, gradient)
        self._first_moment += (1 - BETA_1) * (gradient - self._first_moment)
        self._second_moment += (1 - BETA_2) * (squares - self._second_moment)
        step_size = self._step_size * min(1, count / WARMUP_STEPS) / (1 - BETA_1**count)
        scales = step_size / (np.sqrt(self._second_moment / (1 - BETA_2**count)) + 1e-20)
        self.parameters -= scales.astype(np.float32) * self._first_moment
        self.squared_norms = np.einsum("ij,ij->j", self.parameters, self.parameters)
