"""Learns from timed labels where a class's events start and end, and which boxes are real.

Both are logistic regressions on out-of-fold frame features, so they learn how far to trust the
classifier, the frame network and plain loudness. All classes share them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from aedfast._core import _segmenter
from aedfast._core._filterbank import BLOCK_FRAMES
from aedfast._utils.threads import limit_blas_threads, map_jobs
from aedfast.detection.localizer.parameters import (
    LOGIT_ROW,
    MAX_SHIFT_FRAMES,
    PAIRS_PER_STEP,
    EventLocalizer,
    FrameNetwork,
    LocalizerParameters,
    StepInterval,
)
from aedfast.detection.localizer.streaming import find_regions
from aedfast.mil.solvers.logistic import fit_logistic_regression
from aedfast.training.config import TrainingConfig
from aedfast.training.localizer.annotations import AnnotatedFrames, DurationStatistics, is_inside
from aedfast.training.localizer.network import (
    MEMBER_COUNT,
    average_networks,
    sample_training_frames,
    train_ensemble,
)
from aedfast.training.thresholds import select_threshold
from aedfast.types import Float32, Float64, Int64, Mask

PART_STEPS = 250  # Recordings are held out and sampled in parts of this length.
MAX_REGRESSION_STEPS = 30_000  # Over all classes.
PENALTY_PER_FRAME, MAX_PENALTY = 0.15, 100.0  # An event's penalty, by the frames of a short event.
TRIGGER_RANGE = (-4.0, 1.0)
# The trigger lies 1 below this quantile of the peak logits of correct boxes, and the skip level
# 0.5 below this one of their minimum logits.
TRIGGER_QUANTILE, SKIP_QUANTILE = 0.02, 0.1
MIN_OVERLAP = 0.3  # The intersection over union at which a box matches an annotation.
# Each regression's prior mean and standard deviation.
FRAME_PRIOR = np.array([0, 0.3, 0, 0.7, 0]), 1.0
BOX_PRIOR = np.array([0.3, 0.1, 0.3, 0, 0, 0, 0.5, 0]), 0.3
MIN_CONTEXT_FRAMES = 100  # Around the annotations, within which frame evidence is fitted.


class _HeldOutRegion(NamedTuple):
    part: AnnotatedFrames
    interval: StepInterval
    noise_floor: Float32
    frame_features: Float32


class _Boxes(NamedTuple):
    """A class's out-of-fold boxes. ``errors`` and ``min_logits`` cover the matched ones only."""

    table: Float64
    errors: Int64
    min_logits: list[np.float32]


def fit_boundary_model(
    localizer: EventLocalizer,
    recordings: Sequence[AnnotatedFrames],
    durations: dict[int, DurationStatistics],
    config: TrainingConfig,
    rng: np.random.Generator,
) -> tuple[EventLocalizer, float]:
    """Return the localizer with a network for these classes, and their threshold as log-odds."""
    parts = _split_recordings(localizer, recordings)
    members = train_ensemble(sample_training_frames(parts, durations, rng), rng)
    # The network skips frame pairs, as long as it still runs twice within a short event.
    max_stride = max(1, min(item.lower_quartile for item in durations.values()) / 4)
    stride = max(n for n in range(1, PAIRS_PER_STEP) if PAIRS_PER_STEP % n == 0 and n <= max_stride)
    members = [replace(member, stride=stride) for member in members]
    parameters = list(localizer.parameters)
    for output, (column, statistics) in enumerate(durations.items()):
        penalty = min(PENALTY_PER_FRAME * statistics.lower_quartile, MAX_PENALTY)
        parameters[column] = replace(
            parameters[column],
            trigger_logit=TRIGGER_RANGE[0],
            event_penalty=penalty,
            edge_weight=penalty,
            network_output=output,
        )
    localizer = EventLocalizer(
        localizer.band_edges, tuple(parameters), (average_networks(members),)
    )
    regions = _compute_held_out_regions(localizer, members, parts, [*durations], rng)
    with limit_blas_threads():
        tables = (_tabulate_frames(regions[c], parameters[c], durations[c]) for c in durations)
        evidence_weights = _fit_table(tables, *FRAME_PRIOR).astype(np.float32)
        for column in durations:
            parameters[column] = replace(parameters[column], evidence_weights=evidence_weights)
        boxes = {c: _match_boxes(regions[c], parameters[c], durations[c]) for c in durations}
        table = np.vstack([item.table for item in boxes.values()])
        score_weights = _fit_table([table], *BOX_PRIOR)
    logits = table[:, :-2] @ score_weights
    used_parts = {region.part for class_regions in regions.values() for region in class_regions}
    annotation_count = sum(np.isin(part.annotations[:, 0], [*boxes]).sum() for part in used_parts)
    threshold, trigger, skip_logit = 0.0, TRIGGER_RANGE[0], TRIGGER_RANGE[0]
    if (is_matched := table[:, -2] > 0).any():
        missed_count = max(int(annotation_count - is_matched.sum()), 0)
        threshold = select_threshold(logits, is_matched, config.precision, 1.0, missed_count)
        # The localizer need not run where the classifier scores lower than in correct boxes.
        is_found = is_matched & (logits >= min(threshold, logits[is_matched].max()))
        recent_peaks = table[is_found, 4]
        trigger = float(np.clip(np.quantile(recent_peaks, TRIGGER_QUANTILE) - 1, *TRIGGER_RANGE))
        min_logits = [
            max(float(value), -30) for item in boxes.values() for value in item.min_logits
        ]
        skip_logit = float(np.quantile(min_logits, SKIP_QUANTILE)) - 0.5
    for column, statistics in durations.items():
        weights = score_weights.copy()
        weights[-1] -= weights[-2] * math.log(statistics.median)
        errors = np.vstack([boxes[column].errors, np.zeros((4, 2))])  # Zeros shrink the median.
        shifts = np.median(errors, 0).clip(-MAX_SHIFT_FRAMES, MAX_SHIFT_FRAMES).astype(int)
        onset_shift, offset_shift = (shifts * config.heuristics.boundary_shifts).tolist()
        parameters[column] = replace(
            parameters[column],
            score_weights=weights,
            trigger_logit=trigger,
            skip_logit=min(skip_logit, trigger - 2),
            onset_shift=onset_shift,
            offset_shift=offset_shift,
        )
    return replace(localizer, parameters=tuple(parameters)), threshold


def _split_recordings(
    localizer: EventLocalizer, recordings: Sequence[AnnotatedFrames]
) -> list[AnnotatedFrames]:
    """Return parts whose scores are relative logits. A few annotated recordings share the folds."""
    parts = [
        replace(
            part,
            scores=localizer.compute_relative_logits(part.scores),
            fold=part.fold % MEMBER_COUNT,
        )
        for recording in recordings
        if recording.is_known.any()
        for part in recording.split_into_parts(PART_STEPS)
    ]
    annotated = [part for part in parts if len(part.annotations)]
    if len({part.fold for part in annotated}) > 2:
        return parts
    length = sum(len(part.scores) for part in annotated) // (2 * MEMBER_COUNT)
    length = min(max(length, PART_STEPS // 10), PART_STEPS)
    subparts = [subpart for part in annotated for subpart in part.split_into_parts(length)]
    subparts.sort(key=lambda part: not len(part.annotations))
    others = [part for part in parts if not len(part.annotations)]
    return [replace(part, fold=i % MEMBER_COUNT) for i, part in enumerate(subparts)] + others


def _compute_held_out_regions(
    localizer: EventLocalizer,
    members: list[FrameNetwork],
    parts: Sequence[AnnotatedFrames],
    columns: list[int],
    rng: np.random.Generator,
) -> dict[int, list[_HeldOutRegion]]:
    """Return a sample of each class's regions, each under the member that left out its fold."""
    jobs, step_count = [], 0
    for index in rng.permutation(len(parts)).tolist():
        part, intervals = parts[index], []
        for column in columns:
            parameters = localizer.parameters[column]
            triggers = np.flatnonzero(part.scores[:, column] >= parameters.trigger_logit).tolist()
            if triggers and part.is_known[:, column].any():
                intervals += [
                    StepInterval(column, region.start, min(region.stop, len(part.scores)))
                    for region in find_regions(triggers, parameters)
                ]
        jobs += [(part, intervals)] if intervals else []
        step_count += sum(interval.stop - interval.start for interval in intervals)
        if step_count > MAX_REGRESSION_STEPS:
            break
    localizers = [replace(localizer, networks=(member,)) for member in members]

    def compute_regions(job: tuple[AnnotatedFrames, list[StepInterval]]) -> list[_HeldOutRegion]:
        part, intervals = job
        floor, rows = localizers[part.fold].compute_frame_features(
            part.frames, part.scores, intervals
        )
        return [_HeldOutRegion(part, i, floor, r) for i, r in zip(intervals, rows, strict=True)]

    result: dict[int, list[_HeldOutRegion]] = {column: [] for column in columns}
    for regions in map_jobs(compute_regions, jobs):
        for region in regions:
            result[region.interval.column].append(region)
    return result


def _tabulate_frames(
    regions: Sequence[_HeldOutRegion],
    parameters: LocalizerParameters,
    durations: DurationStatistics,
) -> Float64:
    """Return the regression table of the frames near events: it learns where, not whether."""
    tables = [np.empty((0, len(FRAME_PRIOR[0]) + 2))]
    for part, (column, start, stop, _), _, features in regions:
        if len(spans := part.get_spans(column)):
            frames = np.arange(start * BLOCK_FRAMES, stop * BLOCK_FRAMES)
            is_used = is_inside(spans, frames, max(MIN_CONTEXT_FRAMES, int(durations.median)))
            is_used &= part.is_known[frames // BLOCK_FRAMES, column] & (
                features[LOGIT_ROW] > -np.inf
            )
            is_used[1::2] = False
            terms, ones = (
                _segmenter.compute_evidence_terms(features, parameters.sustain_logit)[is_used],
                np.ones(is_used.sum()),
            )
            # The frames of one event are strongly correlated, and together count as a few.
            weights = ones * min(1, 4 / durations.median)
            tables.append(
                np.c_[terms, ones, durations.compute_targets(spans, frames[is_used]), weights]
            )
    return np.vstack(tables)


def _match_boxes(
    regions: Sequence[_HeldOutRegion],
    parameters: LocalizerParameters,
    durations: DurationStatistics,
) -> _Boxes:
    """Segment the regions, and compare the boxes with the annotations."""
    rows, errors, min_logits = [], [np.empty((0, 2), np.int64)], []
    for part, (column, start, stop, _), noise_floor, features in regions:
        segmenter = parameters.create_segmenter(parameters.sustain_logit)
        ends_part = stop == len(part.scores)
        boxes = segmenter.push(
            start * BLOCK_FRAMES, features, part.frames, noise_floor, 0, True, ends_part
        )
        if not (boxes := [box for box in boxes if box[1] - box[0] >= parameters.min_frames]):
            continue
        is_matched, box_errors = match_spans(
            np.array([box[:2] for box in boxes]), part.get_spans(column)
        )
        errors.append(box_errors)
        for (onset, offset, _, _, (*values, log_length)), is_match in zip(
            boxes, is_matched, strict=True
        ):
            if is_match:
                min_logits.append(
                    part.scores[
                        onset // BLOCK_FRAMES : (offset - 1) // BLOCK_FRAMES + 1, column
                    ].min()
                )
            if is_match or part.is_known[(onset + offset) // (2 * BLOCK_FRAMES), column]:
                rows.append([*values, log_length - math.log(durations.median), 1, is_match, 1])
    return _Boxes(np.reshape(rows, (-1, len(BOX_PRIOR[0]) + 2)), np.vstack(errors), min_logits)


def match_spans(boxes: Int64, spans: Int64) -> tuple[Mask, Int64]:
    """Tell which boxes are a span's best match, and return the matches' boundary errors."""
    is_matched = np.zeros(len(boxes), bool)
    earlier, later = (
        np.minimum(spans[:, np.newaxis], boxes),
        np.maximum(spans[:, np.newaxis], boxes),
    )
    overlaps = (earlier[..., 1] - later[..., 0]) / (later[..., 1] - earlier[..., 0])
    best, is_close = overlaps.argmax(1), overlaps.max(1) >= MIN_OVERLAP
    is_matched[best[is_close]] = True
    return is_matched, (spans - boxes[best])[is_close]


def _fit_table(tables: Iterable[Float64], prior_mean: Float64, prior_std: float) -> Float64:
    """A table's rows hold the features, a constant 1, the target and the weight."""
    table = np.vstack([*tables])
    stds = prior_std * np.append(np.ones(len(prior_mean) - 1), 4)  # The intercept is freer.
    return fit_logistic_regression(table[:, :-2], table[:, -2], table[:, -1], prior_mean, stds)
