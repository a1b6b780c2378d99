"""Finds each class's frequency band, so that its classifier ignores sounds outside it."""

from collections.abc import Sequence

import numpy as np

from aedfast._serialization.arrays import evict_mapped_pages
from aedfast._utils.threads import map_jobs
from aedfast.features.spectrum import MelFrames, compute_mel_edges
from aedfast.training.dataset import ExampleFeatures
from aedfast.training.localizer.annotations import is_inside
from aedfast.types import Float32, Float64, Int64

MAX_SAMPLED_SPECTRA = 4096  # Per recording.
MIN_CONTRAST_DB = 6.0  # A class that exceeds the negatives by less in every band is broadband.
MAX_REFERENCE_DB = 10.0  # A loud sound in the negatives must not cut into a broadband class.
MIN_HARMONIC_RATIO = 0.8  # Of the highest contrast in dB. Weaker peaks are outside the band.
BAND_MARGIN = 1.3  # The band is widened by this factor, so that it can tell broadband noise apart.
HALF_MASK_NEGATIVES = 20  # With this many of other classes, outside features count half.


def estimate_bands(
    items: Sequence[ExampleFeatures], classes: Sequence[str], mel: MelFrames
) -> Float64:
    """Return each class's lowest and highest frequency in Hz, shaped (classes, 2).

    They come from the events' frequency bounds where there are any. Otherwise they enclose the
    mel bands in which the positives fluctuate most, relative to the negatives.
    """
    items = [item for item in items if item.frames is not None]
    labels = np.array([item.example.get_recording_labels(classes) for item in items])
    centres = compute_mel_edges(mel.n_mels, mel.fmin, mel.fmax)[1:-1]
    contrasts = np.array([*map_jobs(lambda item: _measure_contrast(item, mel), items)])
    bands = np.tile([0.0, np.inf], (len(classes), 1))
    for band, name, column in zip(bands, classes, labels.T, strict=True):
        positives = np.flatnonzero(column > 0).tolist()
        events = [e for index in positives for e in items[index].example.events or ()]
        bounds = [(e.low_hz, e.high_hz) for e in events if e.label == name and e.high_hz]
        if bounds:
            lows, highs = np.array(bounds, float).T
            band[:] = np.quantile(np.nan_to_num(lows), 0.1), np.quantile(highs, 0.9)
        elif (column < 0).any() or not events:
            rows = [
                _measure_contrast(items[i], mel, name) if items[i].example.events else contrasts[i]
                for i in positives
            ]
            excess = np.median(rows, 0)
            has_negatives = (column < 0).any()
            reference = np.median(contrasts[column < 0], 0) if has_negatives else excess.min()
            excess -= np.minimum(reference, MAX_REFERENCE_DB)
            excess = np.convolve(np.pad(excess, 1, "edge"), [0.25, 0.5, 0.25], "valid")
            if excess.max() >= MIN_CONTRAST_DB:
                # Every run of bands over a third of the peak that nearly reaches it, as a
                # harmonic does.
                runs = np.cumsum(excess < excess.max() / 3)
                strong_runs = runs[excess >= MIN_HARMONIC_RATIO * excess.max()]
                inside = centres[np.isin(runs, strong_runs) & (excess >= excess.max() / 3)]
                band[:] = inside[0], inside[-1]
    return np.asarray((bands * [1 / BAND_MARGIN, BAND_MARGIN]).clip(mel.fmin, mel.fmax).round())


def _measure_contrast(item: ExampleFeatures, mel: MelFrames, name: str | None = None) -> Float64:
    """Return each band's 95th percentile over its 25th, in dB, on means of four frames.

    With ``name``, the upper percentile is taken within that class's events.
    """
    assert item.frames is not None
    frame_count = len(item.frames)
    starts = np.arange(0, frame_count, 4 * -(-frame_count // (4 * MAX_SAMPLED_SPECTRA)))
    spectra = item.frames.take(starts[:, np.newaxis] + np.arange(4), 0, mode="clip").mean(1)
    evict_mapped_pages([item.frames], 0)
    is_non_silent = spectra.any(1) | ~spectra.any()
    spans = np.reshape([e[:2] for e in item.example.events or () if e.label == name], (-1, 2))
    is_event = is_non_silent & is_inside(spans, (starts + 2) * mel.hop / mel.sample_rate, 0.02)
    peaks = np.quantile(spectra[is_event if is_event.any() else is_non_silent], 0.95, 0)
    floors = np.quantile(spectra[is_non_silent], 0.25, 0)
    return np.asarray(10 * np.log10((peaks + 1e-12) / (floors + 1e-12)))


def compute_band_masks(
    bands: Float64, negative_counts: Int64, column_ranges: Float64, mel: MelFrames
) -> Float32 | None:
    """Return weights shaped (features, classes), or None if they would all be nearly 1.

    ``column_ranges`` has the part of the mel axis, from 0 to 1, that each feature depends on.
    ``negative_counts`` counts the recordings of other classes. Where there are many, the other
    bands are what tells them apart.
    """
    edges = compute_mel_edges(mel.n_mels, mel.fmin, mel.fmax)
    lows, highs = np.interp(bands, edges, np.linspace(0, 1, len(edges))).T
    starts, stops = column_ranges.T[..., np.newaxis]
    overlaps = (np.minimum(stops, highs) - np.maximum(starts, lows)).clip(0) / (stops - starts)
    masks = np.square((overlaps + 1e-9) / (overlaps.max(0) + 1e-9))
    masks += (1 - masks) * negative_counts**2 / (negative_counts**2 + HALF_MASK_NEGATIVES**2)
    return None if masks.min() > 0.9 else masks.astype(np.float32)
