"""The interfaces of segment features.

A ``FeatureConfig`` holds the user's options. It creates a ``FrameExtractor``, which converts
samples to frames and has no learned parameters, so its output can be cached. From a sample of those
frames the config fits a ``SegmentFeatureExtractor``, which converts frames to one row per segment.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import shake_128
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np

from aedfast._serialization.base import SerializableModel
from aedfast._utils.streams import SlidingWindowStream, Stream
from aedfast._utils.validation import check_integer, check_positive
from aedfast.exceptions import InputError
from aedfast.types import Float32, Mask
lazy from aedfast.features.spectrum import MelFrames

MAX_SEGMENT_FRAMES = 100_000
PROBE_FRAMES = 16


@runtime_checkable
class FrameExtractor(Protocol):
    """A stored model that converts ``n`` samples to ``1 + n // hop`` frames of ``width`` values."""

    accepts_int16: ClassVar[bool]  # unscaled 16-bit samples, which saves their conversion

    @property
    def sample_rate(self) -> int: ...
    @property
    def hop(self) -> int: ...
    @property
    def window_length(self) -> int:
        """The maximum number of samples that are buffered before a frame is emitted."""

    @property
    def fmax(self) -> float: ...
    @property
    def width(self) -> int: ...
    def create_stream(self) -> Stream: ...
    def transform_batch(self, clips: Sequence[Float32]) -> list[Float32]:
        """Return the frames of each complete clip, bitwise identical to the stream's."""

    def get_non_silent_mask(self, frames: Float32) -> Mask:
        """Return a mask of the frames that are not digital silence."""


@dataclass(frozen=True, eq=False)
class SegmentLayout(SerializableModel):
    """Segment ``i`` is ``length`` frames from frame ``i * hop - margin``, clipped to the recording.

    Its score is assigned to one *step* of the timeline: the ``hop`` frames at its centre. The first
    and last steps are extended to the ends of the recording.
    """

    length: int
    hop: int
    margin: int

    def __post_init__(self) -> None:
        check_integer(
            self.length, "segment_seconds, converted to frames,", maximum=MAX_SEGMENT_FRAMES
        )
        if not 1 <= self.hop <= self.length:
            raise InputError(
                f"hop_seconds must span from 1 frame to segment_seconds ({self.length} frames), "
                f"not {self.hop} frames"
            )
        check_integer(self.margin, "margin", 0, (self.length - self.hop) // 2)

    @classmethod
    def from_seconds(
        cls,
        frame_extractor: FrameExtractor,
        segment_seconds: float,
        hop_seconds: float,
        *,
        centered: bool,
    ) -> Self:
        frame_rate = frame_extractor.sample_rate / frame_extractor.hop
        length = round(check_positive(segment_seconds, "segment_seconds") * frame_rate)
        hop = round(check_positive(hop_seconds, "hop_seconds") * frame_rate)
        return cls(length, hop, (length - hop) // 2 if centered else 0)

    def count_segments(self, n_frames: int) -> int:
        """Return the number of segments that cover a recording. The last one may be truncated."""
        uncovered_frames = n_frames - 1 - self.length + 2 * self.margin
        return 1 + max(0, -(-uncovered_frames // self.hop))

    def get_start_frames(self, steps: Any) -> Any:
        """Return the first frame of each step index in ``steps``."""
        return ((self.length - self.hop) // 2 - self.margin + steps * self.hop) * (steps > 0)

    def create_stream(
        self, compute: Callable[[Float32, int, int], Float32], width: int, radius: int = 0
    ) -> SlidingWindowStream:
        """Return a sliding window over the segments, extended by ``radius`` frames on each side."""
        # The extra frame keeps the stream from emitting more segments than count_segments returns.
        length, start = self.length + 2 * radius + 1, -self.margin - radius
        return SlidingWindowStream(
            compute, self.count_segments, length=length, hop=self.hop, width=width, start=start
        )


@dataclass(frozen=True, eq=False)
class SegmentFeatureExtractor(SerializableModel, ABC):
    """Converts frames to one row per segment. The rows do not depend on the input's block size."""

    frame_extractor: FrameExtractor
    layout: SegmentLayout

    @property
    @abstractmethod
    def width(self) -> int: ...

    @abstractmethod
    def create_stream(self) -> Stream: ...

    def transform_batch(self, clips: Sequence[Float32]) -> list[Float32]:
        """Return the rows for the frames of each complete clip."""
        return [self.create_stream().push(frames, True) for frames in clips]

    @property
    def lookahead(self) -> int:
        """The number of frames after the end of a segment that its row depends on."""
        return 0

    @property
    def latency_frames(self) -> int:
        """The number of frames after the end of a step that its row depends on."""
        return (self.layout.length - self.layout.hop + 1) // 2 + self.lookahead

    @property
    def mel_extractor(self) -> MelFrames | None:
        """The extractor of the mel energies in each frame's first columns, if there are any."""
        return None

    @property
    def step_seconds(self) -> float:
        return self.layout.hop * self.frame_extractor.hop / self.frame_extractor.sample_rate

    def get_step_onsets(self, steps: Any) -> Any:
        """Return the onset of each step in seconds. Integer sample indices prevent drift."""
        extractor = self.frame_extractor
        return self.layout.get_start_frames(steps) * extractor.hop / extractor.sample_rate

    def compute_probe_rows(self) -> Float32:
        """Return the rows of a short probe signal. Raise ``InputError`` if they are invalid."""
        with np.errstate(all="ignore"):
            samples = generate_probe_noise(PROBE_FRAMES * self.frame_extractor.hop)
            (rows,) = self.transform_batch(self.frame_extractor.transform_batch([samples]))
        if not np.isfinite(rows).all():
            raise InputError("the features of the probe signal contain NaN or infinity")
        return rows


def generate_probe_noise(n_samples: int) -> Float32:
    """Return white noise in [-0.1, 0.1]. It comes from a hash, so no NumPy release changes it."""
    integers = np.frombuffer(shake_128(b"aedfast").digest(2 * n_samples), "<i2")
    return np.asarray(integers * np.float32(0.1 / 2**15))


@dataclass(frozen=True)
class FeatureConfig(ABC):
    """The fields of a subclass become options of ``Detector``, so they are plain values."""

    @abstractmethod
    def create_frame_extractor(
        self, sample_rate: int, fmin: float | None, fmax: float | None
    ) -> FrameExtractor:
        """Validate the options, before any audio is decoded, and return the frame extractor."""

    def apply_mixing_defaults(self) -> Self:
        """Return the config for a training set whose clips are mixed into backgrounds."""
        return self

    @abstractmethod
    def get_sample_size(self) -> tuple[int, int]:
        """Return the number of excerpts that ``fit`` needs, and the number of frames in each."""

    @abstractmethod
    def fit(
        self, frame_extractor: FrameExtractor, excerpts: list[Float32], rng: np.random.Generator
    ) -> SegmentFeatureExtractor:
        """Fit without labels. No excerpt is entirely silent, but an excerpt may be truncated."""
