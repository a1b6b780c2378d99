from collections.abc import Sequence
from typing import Any

from aedfast.types import Float32, Int64

PAD: int

class FilterBank:
    def __init__(self, *tables: Any) -> None: ...
    def compute_frames(
        self, clips: Sequence[Float32], start: int, n_frames: Int64, out: Float32, n_threads: int
    ) -> None: ...
