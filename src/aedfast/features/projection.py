"""The vectors that an index stores: segment features projected and quantised to four bits."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from aedfast._utils.linear import Linear
from aedfast._utils.numerics import normalize_rows
from aedfast._utils.streams import SlidingWindowStream, StreamChain
from aedfast.exceptions import InputError
from aedfast.features.base import SegmentFeatureExtractor, SegmentLayout
from aedfast.features.spectrum import MelFrames
from aedfast.types import Float32

VECTOR_WIDTH = 256
MAX_CODE = 7  # a value is an integer multiple of the step size, from -7 to 7
QUANTIZATION_STEP = 3 / 128  # 3/8 of a value's deviation, which minimises the error for a Gaussian


def average_steps(rows: Float32, stride: int) -> Float32:
    """Return the mean of each ``stride`` rows. The last row is repeated to fill a group."""
    if stride == 1:
        return rows
    if n_missing := -len(rows) % stride:
        rows = np.concatenate([rows, rows[-1:].repeat(n_missing, 0)])
    total = sum((rows[i::stride] for i in range(1, stride)), rows[::stride])
    return total / np.float32(stride)


def compute_centroid_similarity(centroids: Linear, directions: Float32) -> Float32:
    """Return the rectified cosines with the centroids, less a threshold, scaled to unit norm."""
    return normalize_rows(np.maximum(centroids(directions), 0))


@dataclass(frozen=True, eq=False)
class ProjectedFeatures(SegmentFeatureExtractor):
    """Averages consecutive steps of ``source``, and converts each mean to a two-part vector.

    The first part is the normalised ``projection``. The second is the ``embedding`` of its
    similarities to ``centroids``, which are cluster centres of the archive. Sounds that resemble
    the same centroids are close in that part, even if they are far apart in the first.
    """

    source: SegmentFeatureExtractor
    projection: Linear
    centroids: Linear
    embedding: Linear

    def __post_init__(self) -> None:
        layers = (self.projection, self.centroids, self.embedding)
        outputs, inputs = zip(*(part.weights.shape for part in layers), strict=True)
        if inputs != (self.source.width, *outputs[:2]) or outputs[0] + outputs[2] != VECTOR_WIDTH:
            raise InputError(
                f"layers with {inputs=} and {outputs=} do not map "
                f"{self.source.width} features to {VECTOR_WIDTH}"
            )
        expected_layout = _downsample_layout(self.source.layout, self._stride)
        if self.layout.get_fields() != expected_layout.get_fields():
            raise InputError(f"layout must be {expected_layout}, not {self.layout}")

    @classmethod
    def from_source(cls, source: SegmentFeatureExtractor, stride: int, *layers: Linear) -> Self:
        layout = _downsample_layout(source.layout, stride)
        return cls(source.frame_extractor, layout, source, *layers)

    @property
    def _stride(self) -> int:
        return self.layout.hop // self.source.layout.hop

    @property
    def width(self) -> int:
        return VECTOR_WIDTH

    @property
    def lookahead(self) -> int:
        return self.source.lookahead

    @property
    def mel_extractor(self) -> MelFrames | None:
        return self.source.mel_extractor

    def validate_output(self) -> None:
        self.compute_probe_rows()

    def compute_probe_rows(self) -> Float32:
        return self.project_rows(self.source.compute_probe_rows())

    def project_rows(self, rows: Float32) -> Float32:
        """Project and quantise rows of ``source`` whose steps are already averaged."""
        directions = normalize_rows(self.projection(rows))
        similarities = compute_centroid_similarity(self.centroids, directions)
        embedded = normalize_rows(self.embedding(similarities))
        for part in (directions, embedded):  # gives every component the same deviation
            part *= np.float32(np.sqrt(part.shape[1] / VECTOR_WIDTH) / QUANTIZATION_STEP)
        codes = np.rint(np.hstack([directions, embedded])).clip(-MAX_CODE, MAX_CODE)
        return np.asarray(codes * np.float32(QUANTIZATION_STEP))

    def create_stream(self) -> StreamChain:
        stride = self._stride

        def compute_vectors(rows: Float32, first: int, n_steps: int) -> Float32:
            return self.project_rows(average_steps(rows[first : first + n_steps * stride], stride))

        averaging = SlidingWindowStream(
            compute_vectors, lambda n: -(-n // stride), length=stride, hop=stride, width=self.width
        )
        return StreamChain(self.source.create_stream(), averaging)


def _downsample_layout(layout: SegmentLayout, stride: int) -> SegmentLayout:
    length = layout.length + (stride - 1) * layout.hop
    return SegmentLayout(length, stride * layout.hop, layout.margin)
