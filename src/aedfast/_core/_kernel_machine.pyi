import numpy as np
from numpy.typing import NDArray

from aedfast.types import Float32, Float64, Int64

PANEL_SIZE: int
BLOCK_SIZE: int

class SupportVectors:
    def __init__(
        self, center: Float32, vectors: Float32, offsets: Float32, degree: int, gamma: float
    ) -> None: ...
    def compute_scores(
        self,
        starts: Int64,
        indices: NDArray[np.uint8],
        values: Float32,
        biases: Float32,
        rows: Float32,
        out: Float32,
        n_threads: int,
    ) -> None: ...
    def compute_gram(self, rows: Float32, out: Float64, n_threads: int) -> None: ...
