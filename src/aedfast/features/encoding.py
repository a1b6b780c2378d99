"""The stored model of an ``Encoder``, and its conversion of recordings to vectors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aedfast._parallel.cache import Cache
from aedfast._serialization.base import SerializableModel
from aedfast.exceptions import InputError
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.features.reading import SegmentProcessor
from aedfast.features.segments import SegmentBlocks, Segments
from aedfast.gmm.mixture import Encoding, Mixture
from aedfast.types import Float32


class EncodingResult(NamedTuple):
    """One recording's vector or segment rows, its duration, and its decoding warnings."""

    values: Float32
    seconds: float
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class EncoderModel(SerializableModel):
    """The root of an encoder file. Without a mixture, the output is the segment rows."""

    settings: dict[str, Any]
    features: SegmentFeatureExtractor
    mixture: Mixture | None
    encoding: Encoding | None

    def __post_init__(self) -> None:
        if (self.mixture is None) != (self.encoding is None):
            raise InputError("mixture and encoding must both be set, or both be None")
        if self.mixture and self.mixture.n_features != self.features.width:
            raise InputError(
                f"mixture.n_features must be {self.features.width}, not {self.mixture.n_features}"
            )

    def validate_output(self) -> None:
        rows = self.features.compute_probe_rows()
        if self.mixture and self.encoding:
            self.mixture.encode_bags([rows], self.encoding)  # raises if the vector is not finite

    @property
    def width(self) -> int:
        if self.mixture is None or self.encoding is None:
            return self.features.width
        return self.mixture.kernels.get_vector_size(self.encoding)


@dataclass(frozen=True, eq=False)
class Vectorizer(SegmentProcessor[EncodingResult]):
    model: EncoderModel
    cache: Cache | None = None

    @property
    def features(self) -> SegmentFeatureExtractor:
        return self.model.features

    def process_blocks(self, blocks: SegmentBlocks, skip: None) -> EncodingResult:
        mixture, encoding = self.model.mixture, self.model.encoding
        if mixture is None or encoding is None:
            parts, *_, ends = zip(*blocks, strict=True)
            return EncodingResult(np.concatenate(parts), *ends[-1])
        total = None
        for index, (rows, mask, _, end) in enumerate(blocks):
            if end and not index:
                return self.process_clips([Segments(rows, mask, *end)])[0]
            if mask.any():
                part = mixture.compute_statistics(rows if mask.all() else rows[mask])
                total = total + part if total else part
        assert end
        vector = total.compute_vector(encoding) if total else self._create_zero_vector()
        return EncodingResult(vector, *end)

    def process_clips(self, clips: list[Segments]) -> list[EncodingResult]:
        mixture, encoding = self.model.mixture, self.model.encoding
        if mixture is None or encoding is None:
            return [EncodingResult(clip.rows, clip.seconds, clip.warnings) for clip in clips]
        bags = [rows.compress(mask, 0) for rows, mask, *_ in clips]
        non_empty_bags = [bag for bag in bags if len(bag)]
        vectors = iter(mixture.encode_bags(non_empty_bags, encoding) if non_empty_bags else ())
        results = []
        for bag, clip in zip(bags, clips, strict=True):
            vector = next(vectors) if len(bag) else self._create_zero_vector()
            results.append(EncodingResult(vector, clip.seconds, clip.warnings))
        return results

    def _create_zero_vector(self) -> Float32:
        return np.zeros(self.model.width, np.float32)
