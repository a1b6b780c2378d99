"""The layers of ``FilterBankExtractor``, in the order in which it applies them.

The headers of the ``_filters`` kernels have the equations. A *block* is the frames of one step.
"""

from dataclasses import astuple, dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from aedfast._core import _filterbank
from aedfast._core._filterbank import (
    BLOCK_FRAMES,
    MAX_WEIGHT_SUM,
    MAX_WINDOW,
    N_GROUP_PAIRS,
    N_GROUPS,
    N_MOMENTS,
)
from aedfast._serialization.base import SerializableModel
from aedfast._utils.linear import Linear
from aedfast._utils.validation import check_fraction, check_integer, check_positive
from aedfast.exceptions import InputError
from aedfast.mil.solvers.whitening import fit_whitener
from aedfast.types import Float32, Float64, Int64

QUANTIZATION_BACKOFF = 1.01  # multiplies the step size while the rounded weights overflow
TEXTURE_LAGS = (1, 2, 3, 4, 6, 8, 11, 15, 20, 26, 33, 42)  # frames
N_COMPRESSOR_COMPONENTS = 16
MIN_COMPRESSOR_ROWS = 8 * N_COMPRESSOR_COMPONENTS


@dataclass(frozen=True, eq=False)
class GainNormalizer(SerializableModel):
    """Divides mel energies by a moving average of the level, and applies a power law.

    The average spans ``past_blocks`` and ``future_blocks``. Each block's contribution is clipped
    at ``cap_ratio`` times the mean within ``cap_radius`` blocks, so that a loud neighbour cannot
    dominate it. A ratio of 0 disables the clipping. ``pre_emphasis`` has one gain per band.
    """

    pre_emphasis: Float32
    past_blocks: int
    future_blocks: int
    floor: float
    exponent: float
    cap_radius: int
    cap_ratio: float

    def __post_init__(self) -> None:
        check_integer(self.past_blocks, "past_blocks", maximum=MAX_WINDOW)
        check_integer(self.future_blocks, "future_blocks", maximum=MAX_WINDOW)
        check_fraction(self.floor, "floor")
        check_fraction(self.exponent, "exponent")
        check_integer(self.cap_radius, "cap_radius", 0, min(self.past_blocks, self.future_blocks))
        check_positive(self.cap_ratio, "cap_ratio", allow_zero=True)

    def normalize_blocks(self, out: Float32, frames: Float32, start: int) -> None:
        """Write one flattened block to each row of ``out``, from frame ``start`` on."""
        parameters = (
            self.pre_emphasis,
            self.past_blocks,
            self.future_blocks,
            self.floor,
            self.exponent,
        )
        _filterbank.normalize_gain(frames, start, *parameters, out, self.cap_radius, self.cap_ratio)


@dataclass(frozen=True, eq=False)
class FilterBankShape(SerializableModel):
    """The geometry of one bank of filters, with the fields in the kernel's order.

    A filter has ``n_times`` by ``n_bands`` taps, each the mean of ``cell_frames`` frames by
    ``cell_bands`` mel bands. It is applied every ``stride`` frames, and its responses are averaged
    in ``n_zones`` frequency ranges.
    """

    cell_frames: int
    stride: int
    cell_bands: int
    n_times: int
    n_bands: int
    n_zones: int

    def __post_init__(self) -> None:
        for name, value in self.get_fields().items():
            check_integer(value, name, maximum=64)
        check_integer(self.cell_bands, "cell_bands", maximum=2)
        past_frames = self.n_times // 2 * self.cell_frames
        future_frames = self.n_times * self.cell_frames - past_frames - self.stride
        if (
            BLOCK_FRAMES % self.stride
            or max(self.cell_frames, self.stride) % min(self.cell_frames, self.stride)
            or max(past_frames, future_frames, 2 * self.stride) > BLOCK_FRAMES
        ):
            raise InputError(f"{self} is incompatible with blocks of {BLOCK_FRAMES} frames")

    @property
    def n_taps(self) -> int:
        return self.n_times * self.n_bands

    @property
    def min_mels(self) -> int:
        return self.cell_bands * (self.n_bands + self.n_zones - 1)


class PackedFilters(NamedTuple):
    """Filter banks as the arguments of the response kernel. Float weights have no step sizes."""

    spectra_per_block: int
    shapes: NDArray[np.intc]
    weights: NDArray[np.intc]
    step_sizes: Float32 | None
    lateral_inhibition: float

    @classmethod
    def from_weights(
        cls,
        banks: tuple[FilterBankShape, ...],
        weights: Float32,
        lateral_inhibition: float,
        quantize: bool,
        frames_per_spectrum: int,
    ) -> Self:
        shapes = np.array([astuple(bank) for bank in banks], np.intc)
        shapes[:, :2] //= frames_per_spectrum
        spectra_per_block = BLOCK_FRAMES // frames_per_spectrum
        if not quantize:
            return cls(spectra_per_block, shapes, weights.view(np.intc), None, lateral_inhibition)
        packed_banks, step_sizes, start = [], np.empty(len(banks), np.float32), 0
        for index, bank in enumerate(banks):
            integers, step_sizes[index] = quantize_weights(weights[start : start + bank.n_taps])
            packed_banks.append(_pack_tap_pairs(integers, bank.n_bands))
            start += bank.n_taps
        packed = np.concatenate(packed_banks)
        return cls(spectra_per_block, shapes, packed, step_sizes, lateral_inhibition)

    def compute_energies(self, out: Float32, blocks: Float32, start: int) -> None:
        """Write the filter energies of the blocks from index ``start`` on to ``out``."""
        _filterbank.compute_responses(blocks, start, *self, out)


def quantize_weights(weights: Float32) -> tuple[NDArray[np.int8], float]:
    """Return int8 weights (taps, filters) in which each filter sums to zero, and the step size."""
    centered = weights.astype(np.float64) - weights.mean(0, np.float64)
    step_size = float(np.maximum(centered, 0).sum(0).max()) / MAX_WEIGHT_SUM or 1.0
    while True:
        integers = _round_to_zero_sum(centered / step_size)
        if (
            np.maximum(integers, 0).sum(0).max() <= MAX_WEIGHT_SUM
            and integers.max() < MAX_WEIGHT_SUM
        ):
            return integers.astype(np.int8), step_size
        step_size *= QUANTIZATION_BACKOFF


def _round_to_zero_sum(columns: Float64) -> Float64:
    """Round each column by the largest remainder method."""
    integers = np.floor(columns)
    ranks = (integers - columns).argsort(0, kind="stable").argsort(0)
    return np.asarray(integers + (ranks < -integers.sum(0)))


def _pack_tap_pairs(weights: NDArray[np.int8], n_bands: int) -> NDArray[np.intc]:
    """Return one row per pair of adjacent taps. Each 32-bit word holds the pair twice."""
    n_filters = weights.shape[1]
    padded = np.pad(weights.reshape(-1, n_bands, n_filters), ((0, 0), (0, n_bands % 2), (0, 0)))
    pairs = padded.reshape(-1, 2, n_filters).swapaxes(1, 2)
    return np.ascontiguousarray(np.tile(pairs, 2)).view(np.intc)[..., 0]


@dataclass(frozen=True, eq=False)
class EnergyPooling(SerializableModel):
    """Averages energies over time, with ``window`` weighting the blocks, and over groups of zones.

    A group's energies ``e`` become ``log2(1 + e / (mean_weight * mean(e) + floor))``.
    """

    window: Float32
    group_sizes: Int64
    floors: Float32
    mean_weight: float

    def __post_init__(self) -> None:
        check_positive(self.mean_weight, "mean_weight", allow_zero=True)
        arrays: dict[str, Float32 | Int64] = {
            "window": self.window,
            "group_sizes": self.group_sizes,
            "floors": self.floors,
        }
        for name, values in arrays.items():
            if not (values.ndim == 1 and len(values) and values.min() > 0):
                raise InputError(f"{name} must be a vector of positive values, not {values}")
        check_integer(int(self.group_sizes.max()), "max(group_sizes)", maximum=MAX_WINDOW)
        if check_integer(len(self.window), "len(window)", maximum=MAX_WINDOW) % 2 == 0:
            raise InputError(f"len(window) must be odd, not {len(self.window)}")
        if len(self.floors) != len(self.group_sizes):
            raise InputError(f"len(floors) must be {len(self.group_sizes)}, not {len(self.floors)}")

    def pool_energies(self, out: Float32, energies: Float32, center: int) -> None:
        """Write the averages for the windows centred on row ``center`` and after to ``out``."""
        start = center - len(self.window) // 2
        _filterbank.pool_responses(
            energies, start, self.window, self.group_sizes, self.floors, self.mean_weight, out
        )


@dataclass(frozen=True, eq=False)
class TextureStatistics(SerializableModel):
    """Correlations between groups of bands, and each group's mean squared difference at each lag.

    ``grouping`` is shaped (bands, groups), and ``lags`` are in frames.
    """

    grouping: Float32
    lags: Int64

    def __post_init__(self) -> None:
        lags = self.lags
        if not (lags.ndim == 1 and len(lags) and 0 < min(lags) <= max(lags) <= 2 * BLOCK_FRAMES):
            raise InputError(
                f"lags must be a vector of values from 1 to {2 * BLOCK_FRAMES}, not {lags}"
            )

    @classmethod
    def from_band_count(cls, n_mels: int) -> Self:
        """Group the bands evenly. A band on a boundary is split between its two groups."""
        slices = np.eye(n_mels, dtype=np.float32).repeat(N_GROUPS, 1)
        return cls(
            slices.reshape(n_mels, N_GROUPS, n_mels).mean(2), np.array(TEXTURE_LAGS, np.int64)
        )

    @property
    def moments_width(self) -> int:
        return N_MOMENTS + len(self.lags) * N_GROUPS

    @property
    def width(self) -> int:
        return N_GROUP_PAIRS + len(self.lags) * N_GROUPS

    def get_column_ranges(self) -> list[tuple[float, float]]:
        """Return the part of the mel axis, from 0 to 1, that each statistic depends on."""
        count = self.grouping.shape[1]
        pairs = [(low, high + 1) for high in range(count) for low in range(high)]
        groups = [(group, group + 1) for _ in self.lags for group in range(count)]
        return [(start / count, stop / count) for start, stop in pairs + groups]

    def compute_moments(self, out: Float32, blocks: Float32, start: int) -> None:
        """Write the moments of the normalised blocks from index ``start`` on to ``out``."""
        _filterbank.compute_texture_moments(blocks, start, self.grouping, self.lags, out)

    def pool_moments(self, out: Float32, moments: Float32, center: int, window: Float32) -> None:
        """Write the statistics for the windows centred on row ``center`` and after to ``out``."""
        _filterbank.pool_texture(moments, center - len(window) // 2, window, out)


@dataclass(frozen=True, eq=False)
class NormCompressor(SerializableModel):
    """Bounds the norm of outliers: a row becomes ``(row - mean) / sqrt((1 + distance) / 2)``.

    A linear score is unbounded, so a sound unlike any in training could score high by its norm.
    The squared ``distance`` is ``|(row - mean) * scales|^2 - |principal_projection(row)|^2``. It
    discounts the principal directions of the training rows, and is 1 for their median.
    """

    mean: Float32
    scales: Float32
    principal_projection: Linear

    def compress_rows(self, rows: Float32) -> None:
        """Transform ``rows`` in place."""
        _filterbank.compress_norms(rows, self.mean, self.scales, self.principal_projection(rows))


def fit_norm_compressor(rows: Float32, rng: np.random.Generator) -> NormCompressor | None:
    """Measure distance in the classifier's whitened space. Too few distinct rows give None."""
    if len(rows) < MIN_COMPRESSOR_ROWS:
        return None
    mean, scales, directions, shrinkage = fit_whitener([rows], 1.0, rng, N_COMPRESSOR_COMPONENTS)
    weights = scales * directions * np.sqrt(1 - (1 - shrinkage.T) ** 2)
    centered = rows - mean
    distances = np.square(centered * scales.T).sum(1) - np.square(centered @ weights).sum(1)
    median_distance = float(np.median(distances))
    if not median_distance > 0:
        return None
    weights /= median_distance**0.5
    return NormCompressor(
        mean, scales[:, 0] / median_distance**0.5, Linear.from_arrays(weights.T, -mean @ weights)
    )
