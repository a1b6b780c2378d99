"""The two front ends of Bugalho et al. (2009): frames with their context, and the baseline."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
lazy from sklearn.decomposition import PCA

from aedfast._core import _descriptors
from aedfast._utils.linear import Linear
from aedfast._utils.streams import Stream
from aedfast._utils.threads import limit_blas_threads
from aedfast._utils.validation import check_choice, check_integer, check_positive
from aedfast.exceptions import InputError
from aedfast.features.base import (
    MAX_SEGMENT_FRAMES,
    FeatureConfig,
    FrameExtractor,
    SegmentFeatureExtractor,
    SegmentLayout,
)
from aedfast.features.descriptors import DescriptorFrames, create_descriptor_extractor
from aedfast.features.spectrum import PASSBAND_FRACTION
from aedfast.types import Float32, Float64

FRAME_SECONDS = 0.02
CONTEXT_FRAMES = 25  # a frame and 12 on each side
HOP_SECONDS = 0.1
N_PCA = 150
BASELINE_SECONDS, BASELINE_HOP_SECONDS = 0.5, 0.25
SURROUND_SECONDS, MAX_SURROUND_SECONDS = 3.0, 60
N_EXCERPTS, EXCERPT_SECONDS = 2000, 2.0
# In any descriptor's unit. A smaller deviation is rounding error, or a band above Nyquist.
MIN_DEVIATION = 1e-5
CONTRAST_FLOOR = 1e-3  # added to the surround's deviation, so that rounding error is not amplified
SAMPLE_STRIDE = 5  # frames between the segments that the projection is fitted to


def compute_context_statistics(
    frames: Float32, first: int, n_segments: int, layout: SegmentLayout, radius: int = 0
) -> Float32:
    """Return each segment's centre frame, mean and deviation, or its frame if it has only one.

    A single frame of a mix is mostly background. With a ``radius``, that frame is replaced by the
    segment's mean, standardised over the segment and ``radius`` frames on each side.
    """
    if layout.length == 1:
        return frames[first : first + n_segments]

    def compute_statistics(padding: int) -> Float32:
        out = np.empty((n_segments, 3 * frames.shape[1]), np.float32)
        _descriptors.compute_context_statistics(
            frames, first - padding, layout.length + 2 * padding, layout.hop, out
        )
        return out.reshape(n_segments, 3, -1)

    segment = compute_statistics(0)
    if radius:
        surround = compute_statistics(radius)
        deviations = surround[:, 2] + np.float32(CONTRAST_FLOOR)
        segment[:, 0] = (segment[:, 1] - surround[:, 1]) / deviations
    return segment.reshape(n_segments, -1)


@dataclass(frozen=True, eq=False)
class ContextFeatures(SegmentFeatureExtractor):
    """``projection`` standardises the context statistics, and applies any PCA."""

    projection: Linear
    surround_radius: int = 0

    def __post_init__(self) -> None:
        check_integer(self.surround_radius, "surround_radius", 0, MAX_SEGMENT_FRAMES)
        width = self.frame_extractor.width * (1 if self.layout.length == 1 else 3)
        if not isinstance(self.frame_extractor, DescriptorFrames):
            raise InputError(
                f"frame_extractor must compute descriptors, not {self.frame_extractor}"
            )
        if (n_inputs := self.projection.weights.shape[1]) != width:
            raise InputError(f"projection must have {width} inputs, not {n_inputs}")

    @property
    def width(self) -> int:
        return len(self.projection.biases)

    @property
    def lookahead(self) -> int:
        return self.surround_radius

    def create_stream(self) -> Stream:
        layout, radius = self.layout, self.surround_radius

        def compute_rows(frames: Float32, first: int, n_segments: int) -> Float32:
            return self.projection(
                compute_context_statistics(frames, first + radius, n_segments, layout, radius)
            )

        return layout.create_stream(compute_rows, self.width, radius)


@dataclass(frozen=True)
class ContextConfig(FeatureConfig):
    """Section 5's front end, or section 3's with ``front_end="baseline"``.

    docs/sound-effects.md describes the options. None selects the front end's default.
    """

    front_end: Literal["context", "baseline"] = "context"
    cepstrum: Literal["mfcc", "plp"] = "mfcc"
    n_pca: float | None = None
    hop_seconds: float | None = None
    surround_seconds: float | None = None

    def apply_mixing_defaults(self) -> Self:
        if self.surround_seconds is None and not self._is_baseline:
            return replace(self, surround_seconds=SURROUND_SECONDS)
        return self

    @property
    def _is_baseline(self) -> bool:
        check_choice(self.front_end, "front_end", ("context", "baseline"))
        return self.front_end == "baseline"

    @property
    def _step_seconds(self) -> float:
        if self.hop_seconds is None:
            return BASELINE_HOP_SECONDS if self._is_baseline else HOP_SECONDS
        if check_positive(self.hop_seconds, "hop_seconds") > BASELINE_SECONDS:
            raise InputError(f"hop_seconds must be at most 0.5, not {self.hop_seconds}")
        return self.hop_seconds

    @property
    def _n_pca(self) -> float:
        if self.n_pca is None:
            return 0 if self._is_baseline else N_PCA
        if 0 < check_positive(self.n_pca, "n_pca", allow_zero=True) < 1:
            return self.n_pca
        return check_integer(self.n_pca, "n_pca, unless it is a fraction,", 0)

    @property
    def _surround_radius(self) -> int:
        if not self.surround_seconds:
            return 0
        if self._is_baseline:
            raise InputError(
                f"surround_seconds={self.surround_seconds!r} does not apply to front_end='baseline'"
            )
        seconds = check_positive(self.surround_seconds, "surround_seconds")
        if not 1 <= seconds <= MAX_SURROUND_SECONDS:
            raise InputError(
                f"surround_seconds must be 0, or from 1 to {MAX_SURROUND_SECONDS}, not {seconds:g}"
            )
        return round((seconds / FRAME_SECONDS - CONTEXT_FRAMES) / 2)

    @property
    def _frame_hop_seconds(self) -> float:
        return self._step_seconds if self._is_baseline else FRAME_SECONDS

    def create_frame_extractor(
        self, sample_rate: int, fmin: float | None, fmax: float | None
    ) -> FrameExtractor:
        window = BASELINE_SECONDS if self._is_baseline else FRAME_SECONDS
        fmax = PASSBAND_FRACTION * sample_rate / 2 if fmax is None else fmax
        _ = self._create_layout(), self._n_pca, self._surround_radius  # each validates its options
        hop, mpeg7 = self._frame_hop_seconds, not self._is_baseline
        return create_descriptor_extractor(
            sample_rate, window, hop, self.cepstrum, fmin, fmax, mpeg7
        )

    def _create_layout(self) -> SegmentLayout:
        length = 1 if self._is_baseline else CONTEXT_FRAMES
        hop = round(self._step_seconds / self._frame_hop_seconds)
        return SegmentLayout(length, hop, (length - hop) // 2)

    def get_sample_size(self) -> tuple[int, int]:
        base_length = round(EXCERPT_SECONDS / self._frame_hop_seconds)
        length = base_length + 2 * self._surround_radius
        return N_EXCERPTS * base_length // length, length

    def fit(
        self, frame_extractor: FrameExtractor, excerpts: list[Float32], rng: np.random.Generator
    ) -> SegmentFeatureExtractor:
        layout, radius, parts = self._create_layout(), self._surround_radius, []
        sample_layout = SegmentLayout(layout.length, min(layout.length, SAMPLE_STRIDE), 0)
        for frames in excerpts:
            frames = frames[frame_extractor.get_non_silent_mask(frames)]
            first, count = -(layout.length // 2), -(-len(frames) // sample_layout.hop)
            parts.append(compute_context_statistics(frames, first, count, sample_layout, radius))
        rows = np.concatenate(parts).astype(np.float64)
        mean, deviation = rows.mean(0), rows.std(0)
        scale = (deviation > MIN_DEVIATION) / np.maximum(deviation, MIN_DEVIATION)
        with limit_blas_threads():
            weights = _fit_principal_axes((rows - mean) * scale, self._n_pca) * scale
            projection = Linear.from_arrays(weights, -weights @ mean)
        return ContextFeatures(frame_extractor, layout, projection, radius)


def _fit_principal_axes(rows: Float64, n_pca: float) -> Float64:
    """Return the principal axes of standardised rows: at most ``n_pca``, limited by their rank."""
    if not (n_pca and rows.any()):
        return np.eye(rows.shape[1])
    n_components = n_pca if n_pca < 1 else min(n_pca, len(rows) - 1, rows.any(0).sum())
    return np.asarray(PCA(n_components, svd_solver="covariance_eigh").fit(rows).components_)
