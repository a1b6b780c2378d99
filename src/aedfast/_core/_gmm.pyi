from collections.abc import Sequence

from aedfast.gmm.mixture import Encoding
from aedfast.types import Float32, Float64, Int64

GROUP_SIZE: int
PAD: int

class Kernels:
    statistics_size: int
    def __init__(
        self, weights: Float64, means: Float64, variances: Float64, center: Float32
    ) -> None: ...
    def get_vector_size(self, options: Encoding) -> int: ...
    def score_rows(
        self,
        rows: Float32,
        log_likelihood: Float32 | None,
        posteriors: Float32 | None,
        labels: Int64 | None,
        n_threads: int,
    ) -> None: ...
    def compute_soft_counts(
        self,
        clips: Sequence[Float32],
        length: int,
        hop: int,
        n_segments: Int64,
        out: Float32,
        n_threads: int,
    ) -> None: ...
    def accumulate_statistics(
        self, rows: Float32, min_posterior: float, statistics: Float64, n_threads: int
    ) -> None: ...
    def encode_statistics(
        self, options: Encoding, statistics: Float32, n_rows: int, out: Float32
    ) -> None: ...
    def encode_bags(
        self,
        options: Encoding,
        bags: Sequence[Float32],
        min_posterior: float,
        out: Float32,
        n_threads: int,
    ) -> None: ...

def select_seeds(rows: Float32, uniforms: Float64, seed_indices: Int64) -> None: ...
