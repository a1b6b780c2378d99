from aedfast.types import Float32, Int64, Mask

NOISE_BEFORE: int
NOISE_AFTER: int
PEAK_BEFORE: int
PEAK_AFTER: int
SPECTRUM_BEFORE: int
SCORE_AFTER: int

def estimate_noise_floor(frames: Float32, block_mask: Mask) -> Float32: ...
def compute_block_snr(frames: Float32, noise_floor: Float32, floor: float) -> Float32: ...
def compute_frame_features(
    frames: Float32,
    noise_floor: Float32,
    scores: Float32,
    first: int,
    profile: Float32,
    max_gap: int,
    min_score: float,
    rule: Float32,
    out: Float32,
) -> None: ...
def compute_pair_snr(frames: Float32, noise_floor: Float32, block_mask: Mask) -> Float32: ...
def pool_cells(pair_snr: Float32, centers: Int64, bounds: Int64) -> Float32: ...
