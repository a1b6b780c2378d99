import numpy as np
from numpy.typing import NDArray

from aedfast.types import Float32, Int64

ROW_BYTES: int
BLOCK_ROWS: int

def compute_block_maxima(
    rows: NDArray[np.uint8], query: NDArray[np.int8], out: Float32, n_threads: int
) -> None: ...
def score_blocks(
    rows: NDArray[np.uint8],
    query: NDArray[np.int8],
    block_indices: Int64,
    out: Float32,
    n_threads: int,
) -> None: ...
def dequantize_rows(rows: NDArray[np.uint8], scale: float, out: Float32) -> None: ...
