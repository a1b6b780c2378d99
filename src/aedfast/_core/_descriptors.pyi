from typing import Any

import numpy as np
from numpy.typing import NDArray

from aedfast.types import Float32

MAX_CEPSTRA: int
SILENCE_DB: float

class Bank:
    def __init__(self, *tables: Any) -> None: ...

class Descriptors:
    def __init__(
        self,
        cepstral: Bank,
        envelope: Bank,
        low_fft: Bank,
        n_cepstra: int,
        plp: bool,
        mpeg7: bool,
        first_bin: int,
        axes: Float32,
        crossings_per_hertz: float,
        n_low_bands: int,
        spans: NDArray[np.int32],
        rectangular_window: Float32,
    ) -> None: ...
    def compute_descriptors(
        self, samples: Float32, start: int, out: Float32, n_threads: int
    ) -> None: ...

def compute_context_statistics(
    frames: Float32, first: int, length: int, hop: int, out: Float32
) -> None: ...
