"""Unsupervised learning of time-frequency filters, by spherical k-means on whitened patches."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from aedfast._core._filterbank import BLOCK_FRAMES, MAX_WINDOW, N_FILTERS
from aedfast._utils.numerics import fit_spherical_kmeans
from aedfast._utils.threads import limit_blas_threads, map_jobs
from aedfast._utils.validation import check_integer, check_positive
from aedfast.exceptions import InputError
from aedfast.features.base import FeatureConfig, FrameExtractor
from aedfast.features.filterbank.dual_resolution import (
    NARROWBAND_HOP_FRAMES,
    DualResolutionFrames,
    get_mel_extractor,
)
from aedfast.features.filterbank.extractor import (
    FilterBankExtractor,
    NarrowbandBranch,
    count_blocks,
    create_segment_layout,
)
from aedfast.features.filterbank.layers import (
    EnergyPooling,
    FilterBankShape,
    GainNormalizer,
    PackedFilters,
    TextureStatistics,
    fit_norm_compressor,
)
from aedfast.features.segments import SegmentStream
from aedfast.features.spectrum import (
    MAX_MELS,
    PASSBAND_FRACTION,
    MelFrames,
    compute_mel_edges,
    create_mel_extractor,
    find_fast_fft_length,
)
from aedfast.types import Float32, Int64

WINDOW_SECONDS, HOP_SECONDS = 0.025, 0.01
N_MELS_BY_FMAX = {7200: 40, 24_000: 64}  # interpolated, so that the bandwidths stay about equal
MEL_BANKS = (
    FilterBankShape(cell_frames=1, stride=4, cell_bands=1, n_times=5, n_bands=7, n_zones=4),
    FilterBankShape(cell_frames=3, stride=6, cell_bands=1, n_times=5, n_bands=7, n_zones=4),
    FilterBankShape(cell_frames=8, stride=8, cell_bands=1, n_times=5, n_bands=7, n_zones=4),
    FilterBankShape(cell_frames=1, stride=3, cell_bands=2, n_times=5, n_bands=9, n_zones=3),
    FilterBankShape(cell_frames=12, stride=12, cell_bands=2, n_times=5, n_bands=5, n_zones=4),
)
NARROWBAND_N_MELS = 240
MAX_NARROWBAND_WINDOW = 2**14  # samples; the mel bands are already much wider than its bins
NARROWBAND_BANKS = (
    FilterBankShape(cell_frames=12, stride=12, cell_bands=1, n_times=3, n_bands=6, n_zones=4),
    FilterBankShape(cell_frames=12, stride=12, cell_bands=2, n_times=3, n_bands=9, n_zones=3),
)

# The parameters of GainNormalizer.
GAIN_PAST_BLOCKS, GAIN_FUTURE_BLOCKS = 40, 3
GAIN_CAP_RATIO = 4.0
LEVEL_FLOOR, NARROWBAND_LEVEL_FLOOR = 3e-3, 1e-2
COMPRESSION_EXPONENT = 0.15
PRE_EMPHASIS_EXPONENT = (
    1.0  # flattens pink noise, so that low frequencies do not dominate the level
)

LATERAL_INHIBITION = (
    1.5  # responses are soft-thresholded at this multiple of the bank's mean magnitude
)
ZONE_MEAN_WEIGHT = (
    0.2  # a pooled energy is divided by this fraction of its zone's mean energy, plus a floor
)
ENERGY_FLOOR_FRACTION = 0.03  # that floor, relative to the bank's mean energy in training

N_EXCERPTS, EXCERPT_BLOCKS = 300, 20
PATCHES_PER_BLOCK, MAX_PATCHES = 50, 20_000
KMEANS_ITERATIONS = 10
COMPRESSOR_STRIDE = 3  # between the segments that NormCompressor is fitted to, which overlap
MIN_PATCH_VARIANCE = 1e-6
PATCH_VARIANCE_FLOOR = 0.1  # of the mean patch variance; limits the amplification of faint patches
WHITENING_FLOOR = 0.5  # of the mean eigenvalue; limits the amplification of noise


@dataclass(frozen=True)
class FilterBankConfig(FeatureConfig):
    n_mels: int | None = None
    segment_seconds: float = 1.0
    surround_seconds: float = 0.0
    fine_seconds: float = 0.2

    def create_frame_extractor(
        self, sample_rate: int, fmin: float | None, fmax: float | None
    ) -> FrameExtractor:
        self._create_windows()
        if fmax is None:
            fmax = PASSBAND_FRACTION * sample_rate / 2
        n_mels = self._resolve_n_mels(check_positive(fmax, "fmax"))
        mel = create_mel_extractor(sample_rate, WINDOW_SECONDS, HOP_SECONDS, n_mels, 0, fmin, fmax)
        if not check_positive(self.fine_seconds, "fine_seconds", allow_zero=True):
            return mel
        rate = mel.sample_rate
        seconds = min(max(self.fine_seconds, WINDOW_SECONDS), MAX_NARROWBAND_WINDOW / rate)
        hop_seconds = NARROWBAND_HOP_FRAMES * mel.hop / rate
        n_fft = 8 * find_fast_fft_length(
            -(-round(seconds * rate) // 8)
        )  # factors of 2 are the fastest
        narrowband = create_mel_extractor(
            rate, seconds, hop_seconds, NARROWBAND_N_MELS, 0, fmin, fmax, n_fft
        )
        return DualResolutionFrames(mel, narrowband)

    def _resolve_n_mels(self, fmax: float) -> int:
        if self.n_mels is None:
            frequencies, counts = zip(*N_MELS_BY_FMAX.items(), strict=True)
            return 2 * round(float(np.interp(np.log(fmax), np.log(frequencies), counts)) / 2)
        if (
            check_integer(self.n_mels, "n_mels", max(bank.min_mels for bank in MEL_BANKS), MAX_MELS)
            % 2
        ):
            raise InputError(f"n_mels must be even, not {self.n_mels}")
        return self.n_mels

    def _create_windows(self) -> list[Float32]:
        """Return the segment's pooling window, followed by the surround's if it is enabled."""
        windows = [_create_window(self.segment_seconds, "segment_seconds")]
        if check_positive(self.surround_seconds, "surround_seconds", allow_zero=True):
            windows.append(_create_window(self.surround_seconds, "surround_seconds"))
        return windows

    def get_sample_size(self) -> tuple[int, int]:
        return N_EXCERPTS, EXCERPT_BLOCKS * BLOCK_FRAMES

    def fit(
        self, frame_extractor: FrameExtractor, excerpts: list[Float32], rng: np.random.Generator
    ) -> FilterBankExtractor:
        mel = get_mel_extractor(frame_extractor)
        assert mel
        segment_window, *surround_windows = self._create_windows()
        block_counts = [count_blocks(len(frames)) for frames in excerpts]
        spectra = [frames[:, : mel.width] for frames in excerpts]
        normalizer, weights, floors = _fit_branch(
            mel, spectra, block_counts, MEL_BANKS, LEVEL_FLOOR, 1, rng
        )
        poolings = (
            _create_zone_pooling(segment_window, MEL_BANKS, floors),
            *(
                EnergyPooling(window, _count_zones(MEL_BANKS), floors, ZONE_MEAN_WEIGHT)
                for window in surround_windows
            ),
        )
        narrowband = None
        if isinstance(frame_extractor, DualResolutionFrames):
            narrowband = _fit_narrowband_branch(frame_extractor, excerpts, segment_window, rng)
        uncompressed = FilterBankExtractor(
            frame_extractor,
            create_segment_layout(poolings[0]),
            normalizer,
            MEL_BANKS,
            weights,
            LATERAL_INHIBITION,
            poolings,
            narrowband,
            TextureStatistics.from_band_count(mel.n_mels),
            is_quantized=True,
        )

        def sample_rows(frames: Float32) -> Float32:
            rows, is_non_silent = SegmentStream(uncompressed).push(frames, True)
            return rows[is_non_silent][::COMPRESSOR_STRIDE].copy()

        with limit_blas_threads():
            rows = np.concatenate(list(map_jobs(sample_rows, excerpts)))
            return replace(uncompressed, norm_compressor=fit_norm_compressor(rows, rng))


def _create_window(seconds: float, name: str) -> Float32:
    """Return a weight per block. To centre an even length, the two end blocks get half weight."""
    block_seconds = BLOCK_FRAMES * HOP_SECONDS
    max_seconds = int((MAX_WINDOW - 1) * block_seconds)
    if check_positive(seconds, name) > max_seconds:
        raise InputError(f"{name} must be at most {max_seconds}, not {seconds}")
    length = max(1, round(seconds / block_seconds))
    window = np.ones(length | 1, np.float32)
    window[[0, -1]] = 1 if length % 2 else 0.5
    return window


def _count_zones(banks: tuple[FilterBankShape, ...]) -> Int64:
    return np.array([bank.n_zones for bank in banks], np.int64)


def _create_zone_pooling(
    window: Float32, banks: tuple[FilterBankShape, ...], floors: Float32
) -> EnergyPooling:
    """Return a pooling in which each zone is a group of its own."""
    zone_counts = _count_zones(banks)
    return EnergyPooling(
        window, np.ones(zone_counts.sum(), np.int64), floors.repeat(zone_counts), ZONE_MEAN_WEIGHT
    )


def _fit_narrowband_branch(
    extractor: DualResolutionFrames,
    excerpts: list[Float32],
    window: Float32,
    rng: np.random.Generator,
) -> NarrowbandBranch:
    normalizer, weights, floors = _fit_branch(
        extractor.narrowband,
        [extractor.unpack_narrowband(frames) for frames in excerpts],
        [count_blocks(len(frames)) for frames in excerpts],
        NARROWBAND_BANKS,
        NARROWBAND_LEVEL_FLOOR,
        NARROWBAND_HOP_FRAMES,
        rng,
    )
    pooling = _create_zone_pooling(window, NARROWBAND_BANKS, floors)
    return NarrowbandBranch(normalizer, NARROWBAND_BANKS, weights, pooling)


def _fit_branch(
    mel: MelFrames,
    excerpts: list[Float32],
    block_counts: list[int],
    banks: tuple[FilterBankShape, ...],
    level_floor: float,
    hop_frames: int,
    rng: np.random.Generator,
) -> tuple[GainNormalizer, Float32, Float32]:
    """Return the gain normaliser, the filter weights, and the energy floor of each bank.

    ``excerpts`` have one spectrum for every ``hop_frames`` mel frames.
    """
    centers = compute_mel_edges(mel.n_mels, mel.fmin, mel.fmax)[1:-1]
    normalizer = GainNormalizer(
        pre_emphasis=((centers / centers[-1]) ** PRE_EMPHASIS_EXPONENT).astype(np.float32),
        past_blocks=GAIN_PAST_BLOCKS,
        future_blocks=GAIN_FUTURE_BLOCKS,
        floor=level_floor,
        exponent=COMPRESSION_EXPONENT,
        cap_radius=GAIN_FUTURE_BLOCKS,  # the widest radius that adds no latency
        cap_ratio=GAIN_CAP_RATIO,
    )
    blocks = np.empty((sum(block_counts), BLOCK_FRAMES // hop_frames * mel.n_mels), np.float32)
    for out, spectra in zip(np.split(blocks, np.cumsum(block_counts)), excerpts, strict=False):
        normalizer.normalize_blocks(out, spectra, 0)
    if blocks.any():
        blocks = blocks[blocks.any(1)]
    with limit_blas_threads():
        fit_bank = partial(_fit_bank, blocks.reshape(-1, mel.n_mels), hop_frames)
        jobs = zip(banks, rng.spawn(len(banks)), strict=True)
        weights = np.concatenate(list(map_jobs(fit_bank, jobs)))
    widths = _count_zones(banks) * 2 * N_FILTERS
    energies = np.empty((len(blocks), widths.sum()), np.float32)
    filters = PackedFilters.from_weights(banks, weights, LATERAL_INHIBITION, True, hop_frames)
    filters.compute_energies(energies, blocks, 0)
    means = [columns.mean() for columns in np.split(energies.mean(0), np.cumsum(widths)[:-1])]
    floors = ENERGY_FLOOR_FRACTION * np.maximum(means, MIN_PATCH_VARIANCE)
    return normalizer, weights, floors.astype(np.float32)


def _fit_bank(
    spectra: Float32, hop_frames: int, job: tuple[FilterBankShape, np.random.Generator]
) -> Float32:
    """Return weights shaped (taps, filters). Each filter sums to zero, so it ignores the level."""
    bank, rng = job
    patches = _sample_patches(spectra, hop_frames, bank, rng)
    patches -= patches.mean(1, keepdims=True)
    variances = (patches**2).mean(1)
    is_varying = variances > MIN_PATCH_VARIANCE
    patches, variances = patches[is_varying], variances[is_varying]
    filters = rng.standard_normal((N_FILTERS, bank.n_taps), np.float32)
    if len(patches):
        patches /= np.sqrt(variances + PATCH_VARIANCE_FLOOR * variances.mean())[:, np.newaxis]
        values, vectors = np.linalg.eigh(patches.T @ patches / len(patches))
        whitening = vectors / np.sqrt(values + WHITENING_FLOOR * values.mean()) @ vectors.T
        whitened = patches @ whitening
        filters = (
            fit_spherical_kmeans(whitened, N_FILTERS, KMEANS_ITERATIONS, rng, antipodal=True)
            @ whitening
        )
    filters -= filters.mean(1, keepdims=True)
    return np.ascontiguousarray(filters.T / np.linalg.norm(filters, axis=1).mean(), np.float32)


def _sample_patches(
    spectra: Float32, hop_frames: int, bank: FilterBankShape, rng: np.random.Generator
) -> Float32:
    """Return random patches of the spectrogram at the bank's resolution, shaped (patches, taps)."""
    width, span = spectra.shape[1] // bank.cell_bands, bank.cell_frames // hop_frames
    frames = spectra[: len(spectra) // span * span].reshape(-1, span, width, bank.cell_bands)
    terms = [frames[:, time, :, band] for time in range(span) for band in range(bank.cell_bands)]
    cells = sum(terms[1:], terms[0]) / np.float32(len(terms))
    n_patches = min(MAX_PATCHES, PATCHES_PER_BLOCK * len(spectra) * hop_frames // BLOCK_FRAMES)
    size = (n_patches, 1, 1)
    times = rng.integers(len(cells), size=size) + np.arange(bank.n_times)[:, np.newaxis]
    bands = rng.integers(width - bank.n_bands + 1, size=size) + np.arange(bank.n_bands)
    return np.asarray(cells[times % len(cells), bands].reshape(n_patches, -1))
