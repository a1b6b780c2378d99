"""Segment features from a user's function, such as a pretrained embedding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from aedfast._serialization.base import SerializableModel
from aedfast._serialization.model_file import get_function_name
from aedfast._utils.streams import SlidingWindowStream, Stream
from aedfast._utils.validation import check_finite, check_integer, check_matrix
from aedfast.audio.samples import check_sample_rate
from aedfast.exceptions import InputError
from aedfast.features.base import (
    FeatureConfig,
    FrameExtractor,
    SegmentFeatureExtractor,
    SegmentLayout,
    generate_probe_noise,
)
from aedfast.features.projection import ProjectedFeatures
from aedfast.types import Float32, Mask

type FeatureFunction = Callable[[Float32, int], Any]
"""From segments shaped (n, samples) and their rate, to an array shaped (n, features)."""

MAX_BATCH_SEGMENTS = 64
# Relative to a feature's range over the probe. It allows for other hardware and half precision.
FINGERPRINT_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class SampleFrames(SerializableModel):
    """Reshapes the raw samples into rows of ``hop``."""

    accepts_int16: ClassVar[bool] = False

    sample_rate: int
    hop: int

    def __post_init__(self) -> None:
        check_integer(self.hop, "hop", maximum=check_sample_rate(self.sample_rate))

    @property
    def width(self) -> int:
        return self.hop

    window_length = width

    @property
    def fmax(self) -> float:
        return self.sample_rate / 2

    def create_stream(self) -> Stream:
        hop = self.hop

        def compute_frames(samples: Float32, first: int, n_frames: int) -> Float32:
            samples = samples[first : first + n_frames * hop]
            return np.pad(samples, (0, n_frames * hop - len(samples))).reshape(n_frames, hop)

        return SlidingWindowStream(
            compute_frames, lambda n: 1 + n // hop, length=hop, hop=hop, width=hop
        )

    def transform_batch(self, clips: Sequence[Float32]) -> list[Float32]:
        return [self.create_stream().push(clip, True) for clip in clips]

    def get_non_silent_mask(self, frames: Float32) -> Mask:
        return np.asarray(frames.any(1))


@dataclass(frozen=True, eq=False)
class Fingerprint(SerializableModel):
    """A function's ``rows`` for the probe signals, and the absolute tolerance of each feature."""

    rows: Float32
    tolerances: Float32

    def __post_init__(self) -> None:
        if self.rows.ndim != 2 or self.tolerances.shape != self.rows.shape[1:]:
            raise InputError(
                f"tolerances {self.tolerances.shape} must match rows {self.rows.shape} in width"
            )

    @classmethod
    def from_repeated_calls(cls, rows: Float32, repeated_rows: Float32) -> Self:
        """Widen the tolerances by the difference of two calls, for a nondeterministic function."""
        ranges = np.ptp(rows, axis=0)
        median_range = np.median(ranges[ranges > 0]) if ranges.any() else 0  # for constant features
        rounding = 1e-3 * np.abs(rows).max(0)
        noise = 10 * np.abs(rows - repeated_rows).max()
        tolerances = FINGERPRINT_TOLERANCE * (ranges + median_range) + rounding + noise
        return cls(rows, tolerances.astype(np.float32))


def _probe_function(
    function: FeatureFunction, frame_extractor: FrameExtractor, layout: SegmentLayout
) -> Float32:
    """Return the features of loud noise, faint noise, a sweep and a modulated tone.

    Stored fingerprints come from exactly these signals, so they are part of the model format.
    """
    n_samples = layout.length * frame_extractor.hop
    noise, time = generate_probe_noise(n_samples), np.arange(n_samples)
    sweep = np.sin(np.pi / 2 * time**2 / n_samples)
    pulses = np.sin(0.3 * time) * np.sin(3 * np.pi * time / n_samples) ** 4
    segments = [3 * noise, noise / 30, noise / 10 + sweep / 4, noise / 10 + pulses / 2]
    batch = np.array(segments, np.float32)
    return _call_function(function, batch, frame_extractor.sample_rate, None)


@dataclass(frozen=True, eq=False)
class CustomFeatures(SegmentFeatureExtractor):
    """A model file holds no code, so ``function`` is passed again on loading.

    Files of format 1 have no ``fingerprint`` to verify it against.
    """

    n_features: int
    function: FeatureFunction
    fingerprint: Fingerprint | None

    @property
    def width(self) -> int:
        return self.n_features

    def create_stream(self) -> Stream:
        return self.layout.create_stream(self._compute_rows, self.width)

    def compute_probe_rows(self) -> Float32:
        rows = _probe_function(self.function, self.frame_extractor, self.layout)
        if rows.shape[1] != self.width:
            raise InputError(
                f"the features function gives {rows.shape[1]} features, in place of {self.width}"
            )
        expected = self.fingerprint
        if expected and not (
            rows.shape == expected.rows.shape
            and (np.abs(rows - expected.rows) <= expected.tolerances).all()
        ):
            raise InputError(
                "the features function gives other values for the probe signals; "
                "pass the original function, or retrain"
            )
        return rows

    def _compute_rows(self, frames: Float32, first: int, n_segments: int) -> Float32:
        length, hop, rate = self.layout.length, self.layout.hop, self.frame_extractor.sample_rate
        stop = first + (n_segments - 1) * hop + length
        padding = max(0, -first), max(0, stop - len(frames))
        samples = np.pad(frames[max(0, first) : stop], (padding, (0, 0))).ravel()
        frame_hop = self.frame_extractor.hop
        segments = sliding_window_view(samples, length * frame_hop)[:: hop * frame_hop]
        starts = range(0, n_segments, MAX_BATCH_SEGMENTS)
        batches = (segments[start : start + MAX_BATCH_SEGMENTS].copy() for start in starts)
        return np.concatenate(
            [_call_function(self.function, batch, rate, self.width) for batch in batches]
        )


def _call_function(
    function: FeatureFunction, segments: Float32, rate: int, width: int | None
) -> Float32:
    name = "the result of the features function"
    rows = check_matrix(function(segments, rate), name, width)
    if len(rows) != len(segments):
        raise InputError(f"{name} has {len(rows)} rows for {len(segments)} segments")
    # Digital silence is never scored, so the function may return log(0) for it.
    rows = np.where(segments.any(1, keepdims=True), rows, np.float32(0))
    check_finite(rows, name)
    return rows


@dataclass(frozen=True)
class CustomFeatureConfig(FeatureConfig):
    features: FeatureFunction
    segment_seconds: float = 1.0
    hop_seconds: float = 0.25

    def create_frame_extractor(
        self, sample_rate: int, fmin: float | None, fmax: float | None
    ) -> FrameExtractor:
        if not callable(self.features):
            raise InputError(f"features must be a function, not {self.features!r}")
        if fmin is not None or fmax is not None:
            raise InputError(
                f"{fmin=} and {fmax=} do not apply to a features function; filter inside it"
            )
        return SampleFrames(sample_rate, round(sample_rate / 100))

    def get_sample_size(self) -> tuple[int, int]:
        return 0, 1

    def fit(
        self, frame_extractor: FrameExtractor, excerpts: list[Float32], rng: np.random.Generator
    ) -> SegmentFeatureExtractor:
        layout = SegmentLayout.from_seconds(
            frame_extractor, self.segment_seconds, self.hop_seconds, centered=True
        )
        rows, repeated_rows = (
            _probe_function(self.features, frame_extractor, layout) for _ in range(2)
        )
        fingerprint = Fingerprint.from_repeated_calls(rows, repeated_rows)
        return CustomFeatures(frame_extractor, layout, rows.shape[1], self.features, fingerprint)


def get_custom_features(features: SegmentFeatureExtractor) -> CustomFeatures | None:
    """Return the custom extractor that ``features`` is or projects, if there is one."""
    source = features.source if isinstance(features, ProjectedFeatures) else features
    return source if isinstance(source, CustomFeatures) else None


def describe_custom_function(features: SegmentFeatureExtractor) -> dict[str, str]:
    custom = get_custom_features(features)
    return {"features": get_function_name(custom.function)} if custom else {}
