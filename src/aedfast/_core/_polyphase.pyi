import numpy as np
from numpy.typing import NDArray

from aedfast.types import Float32

GROUP_OUTPUTS: int
MAX_HALF_BANDS: int

class PolyphaseFilter:
    hop: int
    length: int
    width: int
    def __init__(
        self,
        hop: int,
        half_bands: tuple[Float32, ...],
        input_offsets: NDArray[np.int32],
        taps: Float32,
    ) -> None: ...
    def resample_signal(self, samples: Float32, start: int, out: Float32) -> None: ...
