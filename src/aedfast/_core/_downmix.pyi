from collections.abc import Iterator
from typing import Final, Literal

from av import AudioFrame

from aedfast.types import Float32

MAX_CHANNELS: int
U8: int
S16: int
S24: int
S32: int
F32: int
F64: int

def downmix_channels(
    buffers: tuple[object, ...], sample_type: int, n_channels: int, out: Float32
) -> None: ...

class Downmixer:
    n_buffered: Final[int]
    is_valid_audio: Final[bool]
    def __init__(self, cell_size: int, channel: int) -> None: ...
    def push(
        self, buffers: tuple[object, ...], sample_type: int, n_channels: int, n: int, out: Float32
    ) -> int: ...
    def flush(self, out: Float32) -> int: ...
    def push_frames(
        self,
        frame: AudioFrame,
        next_frames: Iterator[AudioFrame | None],
        sample_type: int,
        out: Float32,
        start_time: float,
        tolerance: float,
    ) -> tuple[AudioFrame | Literal[False] | None, int, int]: ...
    def read_samples(
        self, descriptor: int, sample_type: int, n_channels: int, n_requested: int, out: Float32
    ) -> tuple[int, int]: ...

def is_valid_audio(samples: Float32) -> bool: ...
