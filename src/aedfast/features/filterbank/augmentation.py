"""Data augmentation on mel frames: time stretch, frequency shift and random equalisation.

Augmenting frames is much cheaper than decoding and transforming augmented audio.
"""

import numpy as np

from aedfast._parallel.cache import Cache
from aedfast._utils.threads import limit_threads
from aedfast.features.base import FrameExtractor, SegmentFeatureExtractor
from aedfast.features.filterbank.dual_resolution import (
    NARROWBAND_HOP_FRAMES,
    DualResolutionFrames,
    get_mel_extractor,
)
from aedfast.features.reading import Audio, read_frames
from aedfast.features.segments import extract_segment_batch
from aedfast.features.spectrum import compute_mel_edges
from aedfast.types import Float32

MAX_LOG_TIME_STRETCH = 0.1
# The maximum shift in mel bands, interpolated between two frequencies. The pitch of voices and
# impacts varies with the size of the source, whereas pitch identifies a bird species.
MAX_SHIFT_BANDS, SHIFT_FREQUENCIES = (2.0, 0.4), (1000, 3000)
EQUALIZER_STD_DB, N_EQUALIZER_KNOTS = 2.0, 6


def augment_frames(
    frame_extractor: FrameExtractor, frames: Float32, rng: np.random.Generator
) -> Float32:
    """Return one random augmentation of a recording's mel energies."""
    speed, shift = (
        np.exp(rng.uniform(-MAX_LOG_TIME_STRETCH, MAX_LOG_TIME_STRETCH)),
        rng.uniform(-1, 1),
    )
    mel = get_mel_extractor(frame_extractor)
    assert mel
    knot_gains_db = rng.normal(0, EQUALIZER_STD_DB, N_EQUALIZER_KNOTS)

    def augment_spectra(spectra: Float32, n_spectra: int) -> Float32:
        n_bands = spectra.shape[1]
        bands, centers = np.arange(n_bands), compute_mel_edges(n_bands, mel.fmin, mel.fmax)[1:-1]
        max_shifts = np.interp(centers, SHIFT_FREQUENCIES, MAX_SHIFT_BANDS)
        sources = np.clip(bands - shift * max_shifts * n_bands / mel.n_mels, 0, n_bands - 1)
        knot_positions = bands * ((N_EQUALIZER_KNOTS - 1) / max(n_bands - 1, 1))
        gains = 10 ** (np.interp(knot_positions, range(N_EQUALIZER_KNOTS), knot_gains_db) / 10)
        lower_bands = sources.astype(np.int64)
        upper_bands = np.minimum(lower_bands + 1, n_bands - 1)
        upper_weights = (sources - lower_bands) * gains
        times = np.rint(np.arange(n_spectra) * speed).astype(np.int64)
        spectra = spectra.take(times, 0, mode="clip")
        # A matrix product would start BLAS threads inside this worker thread.
        result = spectra[:, lower_bands] * (gains - upper_weights).astype(np.float32)
        result += spectra[:, upper_bands] * upper_weights.astype(np.float32)
        return np.ascontiguousarray(result)

    n_groups = max(1, round(len(frames) / speed / NARROWBAND_HOP_FRAMES))
    mel_spectra = augment_spectra(frames[:, : mel.width], n_groups * NARROWBAND_HOP_FRAMES)
    if not isinstance(frame_extractor, DualResolutionFrames):
        return mel_spectra
    narrowband = augment_spectra(frame_extractor.unpack_narrowband(frames), n_groups)
    return np.hstack([mel_spectra, narrowband.reshape(len(mel_spectra), -1)])


def read_augmented_segments(
    features: SegmentFeatureExtractor, cache: Cache | None, job: tuple[Audio, int, int]
) -> list[Float32]:
    """Return the non-silent segments of each augmentation of a short recording.

    ``job`` is the audio, the number of augmentations and a seed.
    """
    audio, n_augmentations, seed = job
    with limit_threads(1):
        frames = np.concatenate(
            [block for block, _ in read_frames(audio, features.frame_extractor, cache)]
        )
        rng = np.random.default_rng(seed)
        augmented = [
            augment_frames(features.frame_extractor, frames, rng) for _ in range(n_augmentations)
        ]
        segments = zip(*extract_segment_batch(features, augmented), strict=True)
        return [rows[is_non_silent] for rows, is_non_silent in segments if is_non_silent.any()]
