from collections.abc import Sequence

from aedfast.types import Float32, Int64

class Affine:
    def __init__(self, weights: Float32, biases: Float32) -> None: ...
    def score_bags(
        self, bags: Sequence[Float32], sharpness: float | None, n_threads: int
    ) -> Float32: ...

def pool_scores(
    scores: Float32, sizes: Int64, sharpness: float, gradients: Float32 | None
) -> Float32: ...
