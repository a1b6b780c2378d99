from collections.abc import Callable

from aedfast.types import Float32

MAX_BUFFERED_CELLS: int

class OffsetRemover:
    def __init__(self, cell_size: int, join: Callable[[list[Float32]], Float32]) -> None: ...
    @property
    def clipped_fraction(self) -> float: ...
    def push(self, block: Float32, is_last: bool) -> Float32: ...
