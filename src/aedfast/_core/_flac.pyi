import numpy as np
from numpy.typing import NDArray

PADDING_BYTES: int

class FrameDecoder:
    def __init__(self, block_size: int, n_channels: int, bits: int, n_samples: int) -> None: ...
    def find_frames(
        self, data: NDArray[np.uint8], first: int, starts: NDArray[np.int64]
    ) -> int: ...
    def decode_frames(
        self,
        data: NDArray[np.uint8],
        first: int,
        starts: NDArray[np.int64],
        crc_table: NDArray[np.uint16],
        out: NDArray[np.uint8],
    ) -> int: ...
