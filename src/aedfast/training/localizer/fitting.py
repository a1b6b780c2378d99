"""Fits the localizer to out-of-fold step scores.

From tags, a class learns only its frequency bands. A few annotations add its gaps and its
threshold. Many annotations train a network; see boundaries.py.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from aedfast._core import _snr
from aedfast._core._filterbank import BLOCK_FRAMES
from aedfast._serialization.arrays import evict_mapped_pages
from aedfast._utils.numerics import expit, logit
from aedfast._utils.threads import map_jobs
from aedfast.detection.localizer.parameters import EventLocalizer, LocalizerParameters
from aedfast.detection.model import MAX_LOGIT, Calibration
from aedfast.features.spectrum import MelFrames, compute_mel_edges
from aedfast.training.classifier import MAX_STEP_SCORES
from aedfast.training.config import TrainingConfig
from aedfast.training.localizer.annotations import AnnotatedFrames, measure_durations
from aedfast.training.localizer.boundaries import fit_boundary_model
from aedfast.training.thresholds import select_class_thresholds
from aedfast.types import Float32, Float64

LEVEL_RULE = {  # The fields of the level rule in _core's snr.h.
    "base": 2,
    "peak_fraction": 0.35,
    "valley_fraction": 0.3,
    "min_drop": 4,
    "max_drop": 35,
    "excess_floor": 6,
    "closing": 0.6,
    "blur": 0.3,
}
TOP_STEP_COUNT = 5  # The highest-scoring steps of a tagged recording, which give its spectrum.
BACKGROUND_SPECTRUM_WEIGHT = 0.9  # Of the spectrum at low scores, which is subtracted.
MIN_BAND_WEIGHT = 0.02  # Relative to the strongest band.
# A tag pools a whole window, so a single step must score higher to be as certain. An event's
# relative logit must reach a value in this range, and its trigger is TRIGGER_MARGIN lower.
EVENT_LOGIT_RANGE, TRIGGER_MARGIN = (1.0, 2.0), 0.7
# An event continues down to this far below its threshold, and at least to these absolute log-odds.
SUSTAIN_MARGIN, MAX_SUSTAIN_LOGIT = 4.0, -2.0
# An event's penalty and the weight of its edges, in full from a gap of PHRASE_GAP_FRAMES.
EVENT_PENALTY, EDGE_WEIGHT, PHRASE_GAP_FRAMES = 75.0, 100.0, 49
# The weights of a box's mean logit, peak logit, recent peak logit and log length.
SCORE_WEIGHTS = (0.5, 0.2, 0.3, 0.3)
# The annotations that a class needs to learn from them, and that a network needs in all.
MIN_ANNOTATIONS, MIN_NETWORK_ANNOTATIONS = 3, 40
# With few annotations, the threshold falls this far below their scores, as long as no more than
# this fraction of the negative steps pass.
ANNOTATION_MARGIN, MAX_FALSE_POSITIVE_RATE = 1.5, 0.01


def fit_localizer(
    mel: MelFrames,
    recordings: Sequence[AnnotatedFrames],
    noise_scores: Float32,
    calibration: Calibration,
    mel_masks: Float32 | None,
    config: TrainingConfig,
) -> tuple[EventLocalizer, Calibration]:
    """Return the localizer, and the calibration with event thresholds for its boxes.

    ``noise_scores`` has each class's maximum on synthetic noise, which no threshold may fall to.
    ``mel_masks``, shaped (mel bands, classes), confine each class to its frequency band.
    """
    heuristics, postprocessing = config.heuristics, config.postprocessing
    tag_logits = logit(calibration.tag_thresholds).clip(-MAX_LOGIT, MAX_LOGIT)
    class_count, frame_seconds = len(tag_logits), mel.hop / mel.sample_rate
    spectra = np.full((class_count, mel.width), 1e-9)
    if heuristics.band_weights:
        spectra = sum(map_jobs(_estimate_spectra, recordings), spectra)
    if mel_masks is not None:
        spectra *= mel_masks.T
    band_weights = np.maximum(spectra / spectra.max(1, keepdims=True), MIN_BAND_WEIGHT) ** 2
    corners = compute_mel_edges(mel.n_mels, mel.fmin, mel.fmax)
    band_edges = np.r_[mel.fmin, (corners[1:-2] + corners[2:-1]) / 2, mel.fmax].round()
    event_logits = np.full(class_count, EVENT_LOGIT_RANGE[0])
    if heuristics.step_threshold:
        event_logits[:] = _estimate_event_logit(recordings, calibration, tag_logits)
    # A frame's window is longer than its hop, so a gap appears one frame shorter than it is.
    gaps = [max(0, postprocessing.get_max_gap(frame_seconds) - 1)] * class_count
    min_frames = [postprocessing.get_min_length(frame_seconds)] * class_count

    def build_localizer(gaps: Sequence[int]) -> EventLocalizer:
        values = np.c_[
            calibration.slopes, calibration.intercepts, tag_logits, event_logits
        ].tolist()
        rows = zip(values, band_weights, gaps, min_frames, strict=True)
        return EventLocalizer(band_edges, tuple(create_parameters(*v, *rest) for v, *rest in rows))

    gapless = build_localizer([0] * class_count)
    counts = sum(np.bincount(item.annotations[:, 0], minlength=class_count) for item in recordings)
    columns = np.flatnonzero(np.greater_equal(counts, MIN_ANNOTATIONS)).tolist()
    measure = partial(measure_durations, gapless, recordings, heuristics.event_separation)
    durations = dict(zip(columns, map_jobs(measure, columns), strict=True))
    is_partial = np.any([item.is_partial for item in recordings], 0)
    counts = np.asarray(counts)
    timed = {
        c: durations[c]
        for c in columns
        if not is_partial[c] or counts[c] >= MIN_NETWORK_ANNOTATIONS
    }
    if not heuristics.frame_network or counts[[*timed]].sum() < MIN_NETWORK_ANNOTATIONS:
        timed = {}
    noise_logits = gapless.compute_relative_logits(noise_scores)
    for column, statistics in durations.items():
        if postprocessing.gap_seconds is None and heuristics.learned_gap:
            # A network bridges the pauses that are shorter than the separation it is trained on.
            is_bridged = column in timed and statistics.max_gap < statistics.separation
            gaps[column] = 0 if is_bridged else statistics.max_gap
        if postprocessing.min_event_seconds is None:
            min_frames[column] = min(int(statistics.lower_quartile) // 4, min_frames[column])
        if column not in timed and config.precision is None and heuristics.annotation_threshold:
            lowered = max(_find_annotation_logit(gapless, recordings, column), noise_logits[column])
            event_logits[column] = min(event_logits[column], lowered)
    localizer, thresholds = build_localizer(gaps), tag_logits + event_logits
    if timed:
        rng = config.create_rng(4)
        localizer, thresholds[[*timed]] = fit_boundary_model(
            localizer, recordings, timed, config, rng
        )
    thresholds = expit(thresholds.clip(-MAX_LOGIT, MAX_LOGIT))
    return localizer, replace(calibration, event_thresholds=thresholds)


def create_parameters(
    slope: float,
    intercept: float,
    tag_logit: float,
    event_logit: float,
    band_weights: Float64,
    max_gap_frames: int,
    min_frames: int,
) -> LocalizerParameters:
    """Return the parameters for events that need a relative logit of ``event_logit``.

    Syllables are split at every dip. Phrases need a clear rise and fall to start and end.
    """
    phrase_gap = min(max_gap_frames, PHRASE_GAP_FRAMES)
    scale = (max(phrase_gap, 1) / PHRASE_GAP_FRAMES) ** 1.25
    mean_weight, peak_weight, recent_weight, length_weight = SCORE_WEIGHTS
    bias = tag_logit - length_weight * math.log(2 * phrase_gap + 4)
    return LocalizerParameters(
        slope=slope,
        intercept=intercept - tag_logit,
        trigger_logit=event_logit - TRIGGER_MARGIN,
        sustain_logit=min(event_logit - SUSTAIN_MARGIN, MAX_SUSTAIN_LOGIT - tag_logit),
        band_weights=band_weights.astype(np.float32),
        level_rule=np.array([*LEVEL_RULE.values()], np.float32),
        max_gap_frames=max_gap_frames,
        min_frames=min_frames,
        evidence_weights=np.array([1, 0, 0, 0, 0], np.float32),
        edge_weight=EDGE_WEIGHT * scale,
        event_penalty=EVENT_PENALTY * scale,
        score_weights=np.array(
            [mean_weight, 0, 0, peak_weight, recent_weight, 0, length_weight, bias]
        ),
    )


def _estimate_event_logit(
    recordings: Sequence[AnnotatedFrames], calibration: Calibration, tag_logits: Float64
) -> float:
    """Return the relative logit that is best for steps. One class alone gives a noisy estimate."""
    stride = 1 + sum(item.scores.size for item in recordings) // MAX_STEP_SCORES
    samples = [item.scores[index % stride :: stride] for index, item in enumerate(recordings)]
    tags = np.array([np.where(item.is_tagged, 1, -1) for item in recordings], np.int8)
    scores, labels = np.concatenate(samples), tags.repeat([len(part) for part in samples], 0)
    is_non_silent = np.isfinite(scores).all(1)
    logits = calibration.compute_logits(scores[is_non_silent])
    thresholds = select_class_thresholds(logits, labels[is_non_silent], None, is_per_step=True)
    return float(np.clip((thresholds - tag_logits).mean(), *EVENT_LOGIT_RANGE))


def _estimate_spectra(item: AnnotatedFrames) -> Float64:
    """Return each class's excess over the noise floor where it is annotated or scores highest.

    Each spectrum has unit norm, so that loud recordings do not dominate.
    """
    spectra = np.zeros((len(item.is_tagged), item.frames.shape[1]))
    if not item.is_tagged.any():
        return spectra
    noise_floor = _snr.estimate_noise_floor(item.frames, np.ones(len(item.scores), bool))
    excess = _snr.compute_block_snr(item.frames, noise_floor, LEVEL_RULE["excess_floor"])
    evict_mapped_pages([item.frames], 0)
    for column in np.flatnonzero(item.is_tagged).tolist():
        order = np.argsort(-item.scores[:, column], kind="stable")
        is_annotated = item.find_annotated_steps(column)
        foreground = excess[is_annotated if is_annotated.any() else order[:TOP_STEP_COUNT]].mean(0)
        background = excess[order[len(order) // 2 :]].mean(0)
        spectrum = np.maximum(foreground - BACKGROUND_SPECTRUM_WEIGHT * background, 0)
        spectra[column] = spectrum / (np.linalg.norm(spectrum) + 1e-3)
    return spectra


def _find_annotation_logit(
    localizer: EventLocalizer, recordings: Sequence[AnnotatedFrames], column: int
) -> float:
    """Return a relative logit that nearly all annotations reach, and few negative steps."""
    peaks, negatives = [], []
    for item in recordings:
        logits = localizer.compute_relative_logits(item.scores)[:, column]
        for onset, offset in item.get_spans(column) // BLOCK_FRAMES:
            peaks.append(logits[onset : offset + 1].max(initial=-MAX_LOGIT))
        # A step's segment extends two and a half steps to each side.
        is_near = item.find_annotated_steps(column, 5 * BLOCK_FRAMES // 2)
        negatives.append(logits[item.is_known[:, column] & ~is_near & ~item.is_partial[column]])
    logit = np.quantile(peaks, 0.1) - ANNOTATION_MARGIN
    if len(logits := np.concatenate(negatives)):
        logit = np.maximum(logit, np.quantile(logits, 1 - MAX_FALSE_POSITIVE_RATE))
    return float(logit)
