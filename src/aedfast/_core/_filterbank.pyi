import numpy as np
from numpy.typing import NDArray

from aedfast.types import Float32, Int64

BLOCK_FRAMES: int
N_FILTERS: int
MAX_WEIGHT_SUM: int
MAX_WINDOW: int
N_GROUPS: int
N_MOMENTS: int
N_GROUP_PAIRS: int

def normalize_gain(
    frames: Float32,
    first: int,
    tilt: Float32,
    n_before: int,
    n_after: int,
    floor: float,
    power: float,
    out: Float32,
    cap_radius: int = 0,
    cap_ratio: float = 0,
) -> None: ...
def compute_responses(
    blocks: Float32,
    first: int,
    block_frames: int,
    banks: NDArray[np.intc],
    weights: NDArray[np.intc],
    weight_scales: Float32 | None,
    inhibition: float,
    out: Float32,
) -> None: ...
def pool_responses(
    rows: Float32,
    first: int,
    window: Float32,
    sizes: Int64,
    floors: Float32,
    mean_weight: float,
    out: Float32,
) -> None: ...
def compute_texture_moments(
    blocks: Float32, first: int, grouping: Float32, lags: Int64, out: Float32
) -> None: ...
def pool_texture(rows: Float32, first: int, window: Float32, out: Float32) -> None: ...
def compress_norms(rows: Float32, mean: Float32, scales: Float32, projections: Float32) -> None: ...
