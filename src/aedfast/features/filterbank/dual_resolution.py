"""Mel frames combined with a narrowband spectrum, whose longer window resolves harmonics."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar

import numpy as np

from aedfast._serialization.base import SerializableModel
from aedfast._utils.streams import SlidingWindowStream, view_rows_as_items
from aedfast.exceptions import InputError
from aedfast.features.base import FrameExtractor
from aedfast.features.spectrum import MelFrames, MelGeometryMixin
from aedfast.types import Float32, Mask

NARROWBAND_HOP_FRAMES = 12  # the mel frames in one group, which has one narrowband spectrum


@dataclass(frozen=True, eq=False)
class DualResolutionFrames(MelGeometryMixin, SerializableModel):
    """Each row is a frame of ``mel``, followed by a slice of the bands of ``narrowband``.

    A narrowband spectrum is centred on a group of frames, and is split among the group's rows.
    The result is a single stream of rows that can be cached and sliced like any other frames.
    """

    accepts_int16: ClassVar[bool] = True

    mel: MelFrames
    narrowband: MelFrames

    def __post_init__(self) -> None:
        mel, narrowband = self.mel, self.narrowband
        if (
            narrowband.sample_rate != mel.sample_rate
            or narrowband.hop != NARROWBAND_HOP_FRAMES * mel.hop
            or narrowband.n_mels % NARROWBAND_HOP_FRAMES
            or mel.n_mfcc
            or narrowband.n_mfcc
        ):
            raise InputError(f"{narrowband=} is incompatible with {mel=}")

    @property
    def width(self) -> int:
        return self.mel.width + self.narrowband.width // NARROWBAND_HOP_FRAMES

    @property
    def window_length(self) -> int:
        return self._length + self._group_span

    @property
    def _group_span(self) -> int:
        """The number of samples from the first frame of a group to its last."""
        return (NARROWBAND_HOP_FRAMES - 1) * self.hop

    @property
    def _narrowband_start(self) -> int:
        return self._group_span // 2 + self.narrowband.start

    @property
    def _start(self) -> int:
        return min(self.mel.start, self._narrowband_start)

    @property
    def _length(self) -> int:
        """The window length per frame at which a group's windows cover both spectra."""
        narrowband_stop = self._narrowband_start + self.narrowband.window_length - self._group_span
        return max(self.mel.start + self.mel.window_length, narrowband_stop) - self._start

    def _compute_batch(
        self, clips: Sequence[Float32], start: int, frame_counts: list[int]
    ) -> list[Float32]:
        origin, n_mels = start - self._start, self.mel.width
        group_counts = [-(-count // NARROWBAND_HOP_FRAMES) for count in frame_counts]
        out = np.empty((sum(frame_counts), self.width), np.float32)
        self.mel.compute_batch(clips, origin + self.mel.start, frame_counts, out=out[:, :n_mels])
        spectra = self.narrowband.compute_batch(
            clips, origin + self._narrowband_start, group_counts
        )
        slices = view_rows_as_items(spectra.reshape(NARROWBAND_HOP_FRAMES * len(spectra), -1))
        results = [out[first:stop] for first, stop in pairwise(accumulate(frame_counts, initial=0))]
        for frames, group in zip(results, accumulate(group_counts, initial=0), strict=False):
            view_rows_as_items(frames[:, n_mels:])[:] = slices[NARROWBAND_HOP_FRAMES * group :][
                : len(frames)
            ]
        return results

    def transform_batch(self, clips: Sequence[Float32]) -> list[Float32]:
        frame_counts = [1 + len(clip) // self.hop for clip in clips]
        return self._compute_batch(clips, self._start, frame_counts)

    def create_stream(self) -> SlidingWindowStream:
        return SlidingWindowStream(
            lambda samples, start, n_frames: self._compute_batch([samples], start, [n_frames])[0],
            lambda n_samples: 1 + n_samples // self.hop,
            length=self._length,
            hop=self.hop,
            width=self.width,
            start=self._start,
            group=NARROWBAND_HOP_FRAMES,
        )

    def get_non_silent_mask(self, frames: Float32) -> Mask:
        return self.mel.get_non_silent_mask(frames[:, : self.mel.width])

    def unpack_narrowband(self, frames: Float32) -> Float32:
        """Return the spectrum of each complete group, or one of zeros. Row 0 must begin a group."""
        n_groups = len(frames) // NARROWBAND_HOP_FRAMES
        if not n_groups:
            return np.zeros((1, self.narrowband.width), np.float32)
        slices = view_rows_as_items(frames[: n_groups * NARROWBAND_HOP_FRAMES, self.mel.width :])
        return slices.copy().view(np.float32).reshape(n_groups, -1)


def get_mel_extractor(frame_extractor: FrameExtractor) -> MelFrames | None:
    """Return the extractor of the mel frames in the first columns, if there are any."""
    mel = (
        frame_extractor.mel
        if isinstance(frame_extractor, DualResolutionFrames)
        else frame_extractor
    )
    return mel if isinstance(mel, MelFrames) else None
