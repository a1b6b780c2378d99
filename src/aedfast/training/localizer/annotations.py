"""Timed labels in the localizer's units of frames and steps, and what they say about durations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aedfast._core._filterbank import BLOCK_FRAMES
from aedfast.detection.localizer.parameters import LEVEL_ROW, EventLocalizer, StepInterval
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.features.filterbank.extractor import count_blocks
from aedfast.labels.annotations import get_unchecked_intervals
from aedfast.training.dataset import ExampleFeatures
from aedfast.types import Float32, Int64, Mask

# Adjacent events are trained as this fraction of a short event apart, up to a number of frames.
SEPARATION_FRACTION, MAX_SEPARATION_FRAMES = 0.7, 40
# The sample that is searched for pauses: annotations per class, and steps per annotation.
MAX_SEARCHED_ANNOTATIONS, MAX_SEARCHED_STEPS = 30, 100


@dataclass(frozen=True, eq=False)
class AnnotatedFrames:
    """One recording's mel frames, its out-of-fold step ``scores`` (steps, classes), and its labels.

    Attributes
    ----------
    annotations
        Sorted rows of class, onset frame and offset frame.
    is_known : (steps, classes)
        Where a class is absent, or lies in one of the ``annotations``.
    is_partial : (classes,)
        The absences of these classes are estimates.
    """

    frames: Float32
    scores: Float32
    is_tagged: Mask
    annotations: Int64
    is_known: Mask
    is_partial: Mask
    fold: int

    def get_spans(self, column: int) -> Int64:
        return np.asarray(self.annotations[self.annotations[:, 0] == column, 1:])

    def find_annotated_steps(self, column: int, radius: int = BLOCK_FRAMES // 2) -> Mask:
        """Tell which steps have their middle within ``radius`` frames of an annotation."""
        middles = np.arange(len(self.scores)) * BLOCK_FRAMES + BLOCK_FRAMES // 2
        return is_inside(self.get_spans(column), middles, radius)

    def split_into_parts(self, length: int) -> Iterator[AnnotatedFrames]:
        """Yield consecutive parts of about ``length`` steps."""
        step_count = len(self.scores)
        bounds = np.linspace(0, step_count, max(1, round(step_count / length)) + 1).astype(int)
        for start, stop in pairwise(bounds.tolist()):
            frames = self.frames[start * BLOCK_FRAMES : stop * BLOCK_FRAMES + (stop == step_count)]
            annotations = self.annotations.copy()
            annotations[:, 1:] = (annotations[:, 1:] - start * BLOCK_FRAMES).clip(0, len(frames))
            yield replace(
                self,
                frames=frames,
                scores=self.scores[start:stop],
                annotations=annotations[annotations[:, 2] > annotations[:, 1]],
                is_known=self.is_known[start:stop],
            )


def is_inside(spans: NDArray[Any], times: NDArray[Any], radius: float = 0) -> Mask:
    """Tell which times lie in a span, or within ``radius`` of one."""
    started = np.sort(spans[:, 0] - radius).searchsorted(times, "right")
    return np.asarray(started > np.sort(spans[:, 1] + radius).searchsorted(times, "right"))


def annotate_frames(
    item: ExampleFeatures,
    features: SegmentFeatureExtractor,
    classes: Sequence[str],
    scores: Float32,
    fold: int,
) -> AnnotatedFrames:
    """``scores`` are those of the item's non-silent steps."""
    example, frames = item.example, item.frames
    assert frames is not None
    step_scores = np.full((len(item.is_non_silent), len(classes)), -np.inf, np.float32)
    step_scores[item.is_non_silent] = scores
    step_scores = step_scores.repeat(features.layout.hop // BLOCK_FRAMES, 0)[
        : count_blocks(len(frames))
    ]
    frame_rate = features.frame_extractor.sample_rate / features.frame_extractor.hop
    rows = {
        (classes.index(name), int(onset * frame_rate + 1), int(offset * frame_rate + 1))
        for onset, offset, name, _ in example.events or ()
        if onset < offset and name in classes
    }
    annotations = np.array(sorted(rows), np.int64).reshape(-1, 3)
    annotations[:, 1] = annotations[:, 1].clip(None, len(frames) - 1)
    annotations[:, 2] = annotations[:, 2].clip(annotations[:, 1] + 1, len(frames))

    times = np.arange(len(step_scores) + 1) * BLOCK_FRAMES / frame_rate
    is_known = example.compute_ternary_labels(classes, times[:-1], times[1:]) < 0
    is_partial = np.array([name in example.partially_annotated for name in classes])
    is_complete = np.array([not get_unchecked_intervals(example.unchecked, c) for c in classes])
    # An annotation between unchecked intervals, such as a verdict, has no reliable boundaries.
    neighbours = (annotations[:, 1:] // BLOCK_FRAMES + [-1, 1]).clip(0, len(step_scores) - 1)
    has_known_neighbour = is_known[neighbours, annotations[:, :1]].any(1)
    annotations = annotations[(is_complete | is_partial)[annotations[:, 0]] | has_known_neighbour]
    for column, onset, offset in annotations.tolist():
        is_known[(onset - 1) // BLOCK_FRAMES : offset // BLOCK_FRAMES + 1, column] = True
    is_known &= step_scores > -np.inf
    is_tagged = example.get_recording_labels(classes) > 0
    return AnnotatedFrames(frames, step_scores, is_tagged, annotations, is_known, is_partial, fold)


class DurationStatistics(NamedTuple):
    """One class's annotations, in frames. ``max_gap`` is the longest pause within an event."""

    lower_quartile: float
    median: float
    total: float
    max_gap: int
    separation: float

    def compute_targets(self, spans: Int64, frames: Int64) -> Mask:
        """Tell which frames to train as positive. Close events are trimmed to ``separation``."""
        spans = spans.copy()
        trims = np.ceil((self.separation - (spans[1:, 0] - spans[:-1, 1])) / 2).clip(0)
        max_trims = (spans[:, 1] - spans[:, 0]) // 3
        spans[1:, 0] += np.minimum(trims, max_trims[1:]).astype(np.int64)
        spans[:-1, 1] -= np.minimum(trims, max_trims[:-1]).astype(np.int64)
        return is_inside(spans, frames)


def measure_durations(
    localizer: EventLocalizer, recordings: Sequence[AnnotatedFrames], separates: bool, column: int
) -> DurationStatistics:
    """Choose the gap that splits and merges the fewest annotations. ``localizer`` has no gaps."""
    annotated = [(item, spans) for item in recordings if len(spans := item.get_spans(column))]
    lengths = np.concatenate([spans[:, 1] - spans[:, 0] for _, spans in annotated])
    distances = np.concatenate([spans[1:, 0] - spans[:-1, 1] for _, spans in annotated])
    lower_quartile, median = np.quantile(lengths, [0.25, 0.5]).tolist()
    stride, pauses, span_count = 1 + len(lengths) // MAX_SEARCHED_ANNOTATIONS, [], 0
    for item, spans in annotated:
        if len(sample := spans[-span_count % stride :: stride]):
            pauses += _find_longest_pauses(localizer, item, column, sample)
        span_count += len(spans)
    gaps = np.unique(np.geomspace(1, 2000, 80).astype(int)) - 1
    split_counts = (np.array(pauses)[:, np.newaxis] > gaps).mean(0) * len(lengths)
    error_counts = split_counts + np.sort(distances).searchsorted(gaps + 2, "right")
    shortest, longest = gaps[error_counts <= error_counts.min()][[0, -1]]
    # Among equally good gaps, take one that leaves room for longer pauses.
    max_gap = min(1.5 * shortest + 2, (shortest + longest) / 2)
    separation = max(
        2, min(SEPARATION_FRACTION * lower_quartile, MAX_SEPARATION_FRAMES) * separates
    )
    return DurationStatistics(lower_quartile, median, lengths.sum(), int(max_gap), separation)


def _find_longest_pauses(
    localizer: EventLocalizer, item: AnnotatedFrames, column: int, spans: Int64
) -> list[int]:
    """Return the longest run of quiet frames within each span."""
    starts = np.minimum(spans[:, 0] // BLOCK_FRAMES, len(item.scores) - 1)
    stops = np.minimum(spans[:, 1] // BLOCK_FRAMES + 1, starts + MAX_SEARCHED_STEPS)
    intervals = [
        StepInterval(column, start, min(stop, len(item.scores)))
        for start, stop in zip(starts, stops, strict=True)
    ]
    logits = localizer.compute_relative_logits(item.scores)
    _, features = localizer.compute_frame_features(item.frames, logits, intervals)
    return [
        int(np.diff(np.flatnonzero(rows[LEVEL_ROW, onset:offset] > 0)).max(initial=1)) - 1
        for rows, (onset, offset) in zip(
            features, spans - starts[:, None] * BLOCK_FRAMES, strict=True
        )
    ]
