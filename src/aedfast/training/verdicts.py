"""Reads labels as verdicts, each with one row of features, for ``Detector.partial_fit``.

A *verdict* says that one class is present or absent in one interval of a recording.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from hashlib import shake_128
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from aedfast._parallel.cache import Cache, compute_fingerprint
from aedfast._serialization.signature import has_changed
from aedfast.audio.reader import iter_intervals, probe_recording
from aedfast.detection.model import Model
from aedfast.detection.pooling import LogMeanExpPooler, WindowStream
from aedfast.detection.windows import WINDOW_SECONDS, count_windows
from aedfast.exceptions import AudioError, InputError
from aedfast.features.fitting import read_segments
from aedfast.labels.annotations import WHOLE_RECORDING, get_unchecked_intervals, merge_intervals
from aedfast.mil.scorers import compute_attention
from aedfast.search.inference import StoredRecording
from aedfast.search.store import mask_non_silent, unpack_codes
from aedfast.training.dataset import Example
from aedfast.types import Float32, Float64, Int64, Interval

MIN_SPLIT_SECONDS = 1.0  # A window's edge this close to a label's edge divides nothing.
MIN_INTERVAL_SECONDS = 0.01  # Tables round their times, which leaves shorter gaps between rows.
# Audio around an interval, so that gain normalisation gives the features of a whole scan.
CONTEXT_BEFORE_SECONDS, CONTEXT_AFTER_SECONDS = 11.0, 3.0
MAX_EXCERPT_SECONDS = 600  # An excerpt is decoded in memory. A whole recording is streamed.
# A verdict's row is the mean of its steps' rows, weighted by their odds. The prior may score the
# wrong steps highest, so this fraction of the weight is spread evenly.
UNIFORM_WEIGHT = 0.5


class Verdict(NamedTuple):
    """One row of ``LearnedVerdicts``, which documents the fields."""

    fingerprint: int
    interval: Interval
    is_present: bool
    prior_logit: float
    row: Float32
    step_variance: float


class LabelledInterval(NamedTuple):
    column: int
    interval: Interval
    is_present: bool


def compute_label_fingerprint(example: Example) -> int:
    """Return a hash of a fully labelled recording and its labels, or 0 for any other."""
    if any(example.unchecked.values()) or not (fingerprint := compute_fingerprint(example.audio)):  # type: ignore[arg-type]
        return 0
    events = sorted(event[:3] for event in example.events or ())
    key = ascii((fingerprint, _get_source_code(example), sorted(example.tags), events))
    return int.from_bytes(shake_128(key.encode()).digest(7))


def _get_source_code(example: Example) -> int:
    """Each channel and track of a file is a recording of its own."""
    channel, track = (getattr(example.audio, name, None) or 0 for name in ("channel", "track"))
    return channel + (track << 16)


def find_labelled_intervals(example: Example, classes: Sequence[str]) -> list[LabelledInterval]:
    """Return the events, the tags that have no times, and the absent time in a sample's windows."""
    seconds, result = example.seconds, []
    grid = np.linspace(0, seconds, count_windows(seconds) + 1)
    for column, name in enumerate(classes):
        unchecked = get_unchecked_intervals(example.unchecked, name)
        if name not in example.tags and WHOLE_RECORDING in unchecked:
            continue
        present = [(e.onset, e.offset) for e in example.events or () if e.label == name]
        if present and max(present)[0] > seconds:
            raise InputError(
                f"{example.name} lasts {seconds:.2f} s, but {name!r} is labelled at "
                f"{max(present)[0]:g} s"
            )
        edges = np.unique(np.clip([0, seconds, *chain(*present, *unchecked)], 0, seconds))
        if name in example.tags and not present:
            present = [(unchecked[0][0], unchecked[-1][1]) if unchecked else (0, seconds)]
        for onset, offset in present:
            radius = 0 if onset < offset else WINDOW_SECONDS / 2  # around a point label
            interval = max(onset - radius, 0), min(offset + radius, seconds)
            result.append(LabelledInterval(column, interval, True))
        is_split = edges.searchsorted(grid - MIN_SPLIT_SECONDS) == edges.searchsorted(
            grid + MIN_SPLIT_SECONDS
        )
        edges = np.union1d(edges, grid[is_split])
        labels = example.compute_ternary_labels([name], edges[:-1], edges[1:])[:, 0]
        result += [
            LabelledInterval(column, (onset, offset), False)
            for (onset, offset), label in zip(pairwise(edges.tolist()), labels, strict=True)
            if label < 0 and offset - onset >= MIN_INTERVAL_SECONDS
        ]
    return result


def read_verdicts(
    model: Model, cache: Cache | None, job: tuple[Any, Example]
) -> list[tuple[int, Verdict]]:
    """Return one recording's verdicts with their class indices. Digital silence gives none."""
    audio, example = job
    if isinstance(audio, StoredRecording):
        if has_changed(audio, audio.signature):
            raise AudioError(audio, "it has changed; run `aedfast index` again")
        size, _, checksum = audio.signature
        seconds, fingerprint = audio.seconds, size % 2**31 << 32 | checksum
    else:
        seconds, fingerprint = probe_recording(audio).seconds, compute_fingerprint(audio)
    fingerprint ^= _get_source_code(example)
    example = replace(example, seconds=seconds)
    intervals = find_labelled_intervals(example, model.classes)
    if not intervals:
        return []
    steps, rows = _read_steps(model, cache, audio, seconds, [item.interval for item in intervals])
    if not len(steps):
        return []
    features, verdicts = model.features, []
    onsets, offsets = features.get_step_onsets(steps), features.get_step_onsets(steps + 1)
    segment_seconds = features.layout.length / features.layout.hop * features.step_seconds
    guard_seconds = (segment_seconds - features.step_seconds) / 2
    events_only = replace(example, tags=frozenset(), unchecked={})
    is_clear = events_only.compute_ternary_labels(model.classes, onsets, offsets, guard_seconds) < 0
    middles, projected = (onsets + offsets) / 2, model.scorer.project_instances(rows)
    # A row's weights must be those that CorrectedScorer gives to its steps.
    step_logits = model.scorer.score_rows(projected) * model.calibration.slopes.astype(np.float32)
    for column, (onset, offset), is_present in intervals:
        # A short sound shows in every segment that includes it.
        margin = max(0, segment_seconds - offset + onset) / 2 + 1e-9
        indices = np.arange(*middles.searchsorted([onset - margin, offset + margin]))
        if not is_present:
            indices = indices[is_clear[indices, column]]
        if len(indices):
            logit = _compute_prior_logits(model, projected[indices])[column]
            summary = _summarize_rows(rows[indices], step_logits[indices, column : column + 1])
            verdict = Verdict(fingerprint, (onset, offset), is_present, logit, *summary)
            verdicts.append((column, verdict))
    return verdicts


def _read_steps(
    model: Model, cache: Cache | None, audio: Any, seconds: float, intervals: Sequence[Interval]
) -> tuple[Int64, Float32]:
    """Return the ascending indices and the rows of the non-silent steps around the intervals."""
    features, step_seconds = model.features, model.features.step_seconds
    segment_seconds = features.layout.length / features.layout.hop * step_seconds
    padded = merge_intervals(
        (
            max(0, math.floor((onset - CONTEXT_BEFORE_SECONDS) / step_seconds)),
            math.ceil((offset + segment_seconds + CONTEXT_AFTER_SECONDS) / step_seconds),
        )
        for onset, offset in intervals
    )
    spans = np.array(padded, np.int64)
    if isinstance(audio, StoredRecording):
        steps = np.concatenate([np.arange(*span) for span in spans.clip(0, len(audio.codes))])
        steps = steps[mask_non_silent(audio.codes[steps])]
        return steps, unpack_codes(audio.codes[steps])
    excerpts, rate = spans * step_seconds, features.frame_extractor.sample_rate
    if np.ptp(excerpts, 1).max() >= min(seconds, MAX_EXCERPT_SECONDS):
        rows, is_non_silent, *_ = read_segments(features, cache, audio)
        # A long recording's rows are mapped from a file, and indexing would copy them.
        return np.flatnonzero(is_non_silent), rows if is_non_silent.all() else rows[is_non_silent]
    step_parts, row_parts = [], []
    for index, samples in iter_intervals(audio, excerpts.tolist(), rate):
        if not len(samples):
            raise AudioError(audio, f"it holds no samples at {excerpts[index, 0]:g} s")
        rows, is_non_silent, *_ = read_segments(features, None, (samples, rate))
        step_parts.append(spans[index, 0] + np.flatnonzero(is_non_silent))
        row_parts.append(rows[is_non_silent])
    return np.concatenate(step_parts), np.concatenate(row_parts)


def _compute_prior_logits(model: Model, projected: Float32) -> Float64:
    """Return the log-odds of a tag for a recording that has only these steps."""
    calibration = model.calibration
    windows = WindowStream(model.scorer.pool_bags, model.window_length, len(model.classes))
    pooler = LogMeanExpPooler(calibration.tail_starts, calibration.tail_scales)
    pooler.add(windows.push([projected]))
    return calibration.compute_logits(pooler.compute_scores()[0])


def _summarize_rows(rows: Float32, logits: Float32) -> tuple[Float32, float]:
    """Return the rows' weighted mean, and their variance averaged over the features."""
    weights = compute_attention(logits, np.array([len(rows)]), UNIFORM_WEIGHT)[:, 0]
    return np.einsum("i,ij->j", weights, rows), float(rows.var(0).mean())
