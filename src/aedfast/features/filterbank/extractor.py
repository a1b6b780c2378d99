"""Frames to segment features in three streaming stages: normalise, filter and pool."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from aedfast._core._filterbank import BLOCK_FRAMES, N_FILTERS
from aedfast._serialization.base import SerializableModel
from aedfast._utils.streams import SlidingWindowStream, StreamChain
from aedfast._utils.validation import check_positive
from aedfast.exceptions import InputError
from aedfast.features.base import SegmentFeatureExtractor, SegmentLayout
from aedfast.features.filterbank.dual_resolution import (
    NARROWBAND_HOP_FRAMES,
    DualResolutionFrames,
    get_mel_extractor,
)
from aedfast.features.filterbank.layers import (
    EnergyPooling,
    FilterBankShape,
    GainNormalizer,
    NormCompressor,
    PackedFilters,
    TextureStatistics,
)
from aedfast.features.spectrum import MelFrames
from aedfast.types import Float32, Float64


def count_blocks(n_frames: int) -> int:
    """Return the number of blocks. A last frame at the very end of the recording starts none."""
    return max(1, -((1 - n_frames) // BLOCK_FRAMES))


def create_segment_layout(pooling: EnergyPooling) -> SegmentLayout:
    return SegmentLayout(
        len(pooling.window) * BLOCK_FRAMES, BLOCK_FRAMES, len(pooling.window) // 2 * BLOCK_FRAMES
    )


def _check_equal(name: str, actual: Any, expected: Any) -> None:
    if actual != expected:
        raise InputError(f"{name} must be {expected}, not {actual}")


def _split_columns(rows: Float32, widths: list[int]) -> list[Float32]:
    return [rows[:, start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]


def _allocate_columns(n_rows: int, widths: list[int]) -> tuple[Float32, list[Float32]]:
    out = np.empty((n_rows, sum(widths)), np.float32)
    return out, _split_columns(out, widths)


@dataclass(frozen=True, eq=False)
class NarrowbandBranch(SerializableModel):
    """The layers that ``FilterBankExtractor`` applies to the narrowband spectrum."""

    normalizer: GainNormalizer
    banks: tuple[FilterBankShape, ...]
    weights: Float32
    pooling: EnergyPooling


class _Branch:
    """The validated layers for one spectrum, and the widths of their outputs.

    Only the mel branch appends band statistics to the filter energies.
    """

    def __init__(
        self,
        extractor: FilterBankExtractor,
        layers: FilterBankExtractor | NarrowbandBranch,
        poolings: tuple[EnergyPooling, ...],
        n_mels: int,
        hop_frames: int,
    ) -> None:
        banks, weights = layers.banks, layers.weights
        n_zones = sum(bank.n_zones for bank in banks)
        zone_counts = {int(pooling.group_sizes.sum()) for pooling in poolings}
        _check_equal("sum(group_sizes)", zone_counts, {n_zones})
        _check_equal("pre_emphasis.shape", layers.normalizer.pre_emphasis.shape, (n_mels,))
        _check_equal(
            "weights.shape", weights.shape, (sum(bank.n_taps for bank in banks), N_FILTERS)
        )
        for bank in banks:
            if n_mels < bank.min_mels or bank.cell_frames % hop_frames or bank.stride % hop_frames:
                raise InputError(f"{bank} is incompatible with {n_mels=} and {hop_frames=}")
        self.normalizer, self.poolings = layers.normalizer, poolings
        self.filters = PackedFilters.from_weights(
            banks, weights, extractor.lateral_inhibition, extractor.is_quantized, hop_frames
        )
        n_statistics = 3 * n_mels // 2 if layers is extractor else 0
        self.block_width = self.filters.spectra_per_block * n_mels
        self.energy_width = n_zones * 2 * N_FILTERS + n_statistics
        self.widths = [
            len(pool.group_sizes) * (2 * N_FILTERS + 1) + n_statistics for pool in poolings
        ]


@dataclass(frozen=True, eq=False)
class FilterBankExtractor(SegmentFeatureExtractor):
    """Filter energies and band statistics, averaged by each of ``poolings``.

    A row holds the texture statistics, the narrowband features, and then the mel features of each
    pooling. The first pooling is the segment's, and a second one is the surround's. ``weights`` is
    shaped (taps of all banks, filters). With ``is_quantized``, the filter kernel uses 8-bit
    arithmetic.
    """

    normalizer: GainNormalizer
    banks: tuple[FilterBankShape, ...]
    weights: Float32
    lateral_inhibition: float
    poolings: tuple[EnergyPooling, ...]
    narrowband: NarrowbandBranch | None = None
    texture: TextureStatistics | None = None
    norm_compressor: NormCompressor | None = None
    is_quantized: bool = False

    def __post_init__(self) -> None:
        check_positive(self.lateral_inhibition, "lateral_inhibition", allow_zero=True)
        if bool(self.narrowband) != isinstance(self.frame_extractor, DualResolutionFrames):
            raise InputError(f"narrowband is incompatible with {self.frame_extractor}")
        windows = {
            (branch.normalizer.past_blocks, branch.normalizer.future_blocks)
            for branch in self._branches
        }
        if len(windows) > 1:
            raise InputError(f"past_blocks and future_blocks differ between branches: {windows}")
        _check_equal(
            "layout", self.layout.get_fields(), create_segment_layout(self.poolings[0]).get_fields()
        )

    @cached_property
    def _branches(self) -> list[_Branch]:
        """The narrowband branch, if there is one, and then the mel branch."""
        frames, narrowband = self.frame_extractor, self.narrowband
        if not (narrowband and isinstance(frames, DualResolutionFrames)):
            return [_Branch(self, self, self.poolings, frames.width, 1)]
        poolings = (narrowband.pooling,)
        return [
            _Branch(self, narrowband, poolings, frames.narrowband.width, NARROWBAND_HOP_FRAMES),
            _Branch(self, self, self.poolings, frames.mel.width, 1),
        ]

    @cached_property
    def _pooling_radius(self) -> int:
        """The number of blocks on each side of a step that its row is pooled from."""
        return max(len(pool.window) for branch in self._branches for pool in branch.poolings) // 2

    @cached_property
    def _block_widths(self) -> list[int]:
        return [branch.block_width for branch in self._branches]

    @cached_property
    def _energy_widths(self) -> list[int]:
        texture_width = self.texture.moments_width if self.texture else 0
        return [texture_width, *(branch.energy_width for branch in self._branches)]

    @cached_property
    def _output_widths(self) -> list[int]:
        texture_width = self.texture.width if self.texture else 0
        return [texture_width, *(width for branch in self._branches for width in branch.widths)]

    @cached_property
    def width(self) -> int:
        return sum(self._output_widths)

    @property
    def mel_extractor(self) -> MelFrames | None:
        return get_mel_extractor(self.frame_extractor)

    @property
    def column_ranges(self) -> Float64:
        """The part of the mel axis, from 0 to 1, that each feature depends on: (features, 2)."""
        ranges: list[tuple[float, float]] = []
        if self.texture:
            ranges += self.texture.get_column_ranges()
        if self.narrowband:
            ranges += _get_pooled_ranges(self.narrowband, has_band_statistics=False)
        ranges += _get_pooled_ranges(self, has_band_statistics=True) * len(self.poolings)
        return np.array(ranges)

    @property
    def lookahead(self) -> int:
        return (
            self.normalizer.future_blocks + 1 + self._pooling_radius
        ) * BLOCK_FRAMES - self.layout.margin

    def _normalize_frames(self, frames: Float32, first: int, n_rows: int) -> Float32:
        out, outputs = _allocate_columns(n_rows, self._block_widths)
        start = first + self.normalizer.past_blocks * BLOCK_FRAMES
        if self.narrowband and isinstance(self.frame_extractor, DualResolutionFrames):
            spectra = self.frame_extractor.unpack_narrowband(
                frames[first % NARROWBAND_HOP_FRAMES :]
            )
            self.narrowband.normalizer.normalize_blocks(
                outputs[0], spectra, start // NARROWBAND_HOP_FRAMES
            )
        self.normalizer.normalize_blocks(
            outputs[-1], frames[:, : len(self.normalizer.pre_emphasis)], start
        )
        return out

    def _filter_blocks(self, blocks: Float32, first: int, n_rows: int) -> Float32:
        out, (moments, *outputs) = _allocate_columns(n_rows, self._energy_widths)
        inputs = _split_columns(blocks, self._block_widths)
        for branch, energies, branch_blocks in zip(self._branches, outputs, inputs, strict=True):
            branch.filters.compute_energies(energies, branch_blocks, first + 1)
        if self.texture:
            self.texture.compute_moments(moments, inputs[-1], first + 1)
        return out

    def _pool_energies(self, energies: Float32, first: int, n_rows: int) -> Float32:
        out, (statistics, *outputs) = _allocate_columns(n_rows, self._output_widths)
        moments, *inputs = _split_columns(energies, self._energy_widths)
        center = first + self._pooling_radius
        for branch, branch_energies in zip(self._branches, inputs, strict=True):
            for pooling in branch.poolings:
                pooling.pool_energies(outputs.pop(0), branch_energies, center)
        if self.texture:
            self.texture.pool_moments(statistics, moments, center, self.poolings[0].window)
        if self.norm_compressor:
            self.norm_compressor.compress_rows(out)
        return out

    def create_stream(self) -> StreamChain:
        normalizer, radius = self.normalizer, self._pooling_radius
        normalization = SlidingWindowStream(
            self._normalize_frames,
            count_blocks,
            length=(normalizer.past_blocks + 1 + normalizer.future_blocks) * BLOCK_FRAMES,
            hop=BLOCK_FRAMES,
            width=sum(self._block_widths),
            start=-normalizer.past_blocks * BLOCK_FRAMES,
        )
        filtering = SlidingWindowStream(
            self._filter_blocks, int, length=3, hop=1, width=sum(self._energy_widths), start=-1
        )
        pooling = SlidingWindowStream(
            self._pool_energies, int, length=2 * radius + 1, hop=1, width=self.width, start=-radius
        )
        return StreamChain(normalization, filtering, pooling)


def _get_pooled_ranges(
    layers: FilterBankExtractor | NarrowbandBranch, *, has_band_statistics: bool
) -> list[tuple[float, float]]:
    """Follow the layout of the pooling kernel's output, with one group for each zone."""
    n_mels, zones = len(layers.normalizer.pre_emphasis), []
    for bank in layers.banks:
        position_count = n_mels // bank.cell_bands - bank.n_bands + 1
        bounds = np.arange(bank.n_zones + 1) * position_count // bank.n_zones
        cells = np.c_[bounds[:-1], bounds[1:] - 1 + bank.n_bands]
        zones += [(start, stop) for start, stop in cells * bank.cell_bands / n_mels]
    pairs = [(band / n_mels, (band + 2) / n_mels) for band in range(0, n_mels, 2)]
    energies = [zone for zone in zones for _ in range(2 * N_FILTERS)]
    return energies + 3 * pairs * has_band_statistics + zones
