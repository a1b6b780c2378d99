"""Detects timed labels that annotate only some of a class's events.

Unannotated time normally counts as negative. If only a few calls are annotated, that teaches the
model to reject the sound that it is to find. So each annotation is compared with the others, and
the unannotated time with them all. If many calls seem to be unannotated, the labels are partial,
and whatever resembles the annotations is marked as unchecked.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aedfast._serialization.arrays import evict_mapped_pages
from aedfast._utils.numerics import normalize_rows
from aedfast._utils.threads import limit_blas_threads, map_jobs
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.training.dataset import ExampleFeatures
from aedfast.types import Float32, Int64, Mask

SAMPLE_SIZE = 32  # Of a class's annotations, and of the recordings with and without the class.
MAX_COMPARED_STEPS = 5000  # Per recording, when deciding whether the labels are partial.
DEFAULT_SIMILARITY = 0.5  # For a class with only one annotation.
# Half of the unannotated calls are as similar to the annotations as the median annotation is.
# The labels are partial if there are this many such calls per annotation, and at least two.
MIN_SIMILAR_RATIO = 0.35
# Then a step is unchecked above half of this quantile of the annotations' similarities.
SIMILARITY_QUANTILE = 0.1
MIN_NEGATIVE_FRACTION = 0.4  # Of the unannotated steps, which always stay negative.


class _AnnotatedRows(NamedTuple):
    """One recording's rows, and the start and stop row of each of one class's annotations.

    ``is_negative`` flags the rows that count as negative. ``is_unexplained`` flags those of them
    that are not near an annotation of another class either.
    """

    rows: Float32
    annotations: Int64
    is_negative: Mask
    is_unexplained: Mask
    mean: Float32


class _AnnotationSimilarity:
    """The greatest cosine between a row and any annotation's mean row, on standardised features.

    Each recording's mean is subtracted first, or a shared background would make all rows similar.
    ``reference`` has each annotation's similarity to the others. Rows within ``radius`` overlap.
    """

    def __init__(
        self, recordings: Sequence[_AnnotatedRows], radius: int, rng: np.random.Generator
    ) -> None:
        stds = np.sqrt(np.mean([_take_even_sample(item.rows).var(0) for item in recordings], 0))
        self._scales = 1 / (stds + np.median(stds) + np.float32(1e-6))
        spans = _draw_sample(
            [(r, a, b) for r in recordings for a, b in r.annotations.tolist()], rng
        )
        means = np.array([item.rows[start:stop].mean(0) - item.mean for item, start, stop in spans])
        self._templates = normalize_rows(means * self._scales)
        self._event_spacing = radius + np.median([stop - start for _, start, stop in spans])
        self._radius, values = radius, list[Any]()
        for item, start, stop in spans:
            is_apart = [
                r is not item or a >= stop + radius or b + radius <= start for r, a, b in spans
            ]
            if any(is_apart):
                values.append(self.compute_cosines(item, slice(start, stop))[:, is_apart].max())
        self.reference = np.array(values or [DEFAULT_SIMILARITY], np.float64)

    def compute_cosines(self, recording: _AnnotatedRows, selection: slice) -> Float32:
        rows = recording.rows[selection]
        cosines = [
            normalize_rows((batch - recording.mean) * self._scales) @ self._templates.T
            for batch in np.array_split(rows, 1 + len(rows) // 1024)
        ]
        evict_mapped_pages([rows])
        return np.concatenate(cosines)

    def count_events(self, flags: Mask) -> int:
        """Estimate how many events the flagged rows hold. A long run holds several."""
        rows = np.flatnonzero(flags)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > self._radius) + 1)
        return sum(1 + int((run[-1] - run[0]) / self._event_spacing) for run in runs if len(run))


def _take_even_sample(values: NDArray[Any]) -> NDArray[Any]:
    return values[:: 1 + len(values) // (2 * SAMPLE_SIZE)]


def _draw_sample[Item](items: Sequence[Item], rng: np.random.Generator) -> list[Item]:
    return [items[index] for index in rng.permutation(len(items))[:SAMPLE_SIZE]]


def mask_unannotated_events(
    items: Sequence[ExampleFeatures],
    features: SegmentFeatureExtractor,
    is_forced: bool,
    rng: np.random.Generator,
) -> tuple[list[ExampleFeatures], dict[str, int]]:
    """Return the revised items, and each class's count of likely unannotated events.

    With ``is_forced``, the labels are taken to be partial without a test.
    """
    users = {index: item for index, item in enumerate(items) if item.example.is_user_provided}
    names = sorted({event.label for item in users.values() for event in item.example.events or ()})
    radius = -(-features.layout.length // features.layout.hop)

    def examine_class(job: tuple[str, np.random.Generator]) -> dict[int, tuple[Mask, int]]:
        name, rng = job
        annotated = {
            index: rows
            for index, item in users.items()
            if name in item.example.tags
            and item.example.events
            and not item.example.unchecked.get(name)
            if len((rows := _get_annotated_rows(item, name, features)).annotations)
            and rows.is_negative.any()
        }
        if not annotated:
            return {}
        positives = _draw_sample([*annotated.values()], rng)
        similarity = _AnnotationSimilarity(positives, radius, rng)
        untagged = [i for i in users.values() if i.example.get_recording_labels([name])[0] < 0]
        negatives = (_get_annotated_rows(i, name, features) for i in _draw_sample(untagged, rng))
        if is_forced or _is_partial(similarity, positives, negatives):
            return {
                index: _find_similar_rows(similarity, rows) for index, rows in annotated.items()
            }
        return {}

    result, counts = list(items), dict[str, int]()
    with limit_blas_threads():
        findings = list(map_jobs(examine_class, zip(names, rng.spawn(len(names)), strict=True)))
    for name, found in zip(names, findings, strict=True):
        for index, (is_unknown, count) in found.items():
            if count:
                item = result[index].mark_unchecked(name, is_unknown, features)
                partial = item.example.partially_annotated | {name}
                result[index] = replace(
                    item, example=replace(item.example, partially_annotated=partial)
                )
                counts[name] = counts.get(name, 0) + count
    return result, counts


def _get_annotated_rows(
    item: ExampleFeatures, name: str, features: SegmentFeatureExtractor
) -> _AnnotatedRows:
    onsets, offsets = item.get_step_times(features)
    events = item.example.events or ()
    times = np.reshape([e[:2] for e in events if e.label == name and e.onset < e.offset], (-1, 2))
    spans = np.c_[offsets.searchsorted(times[:, 0], "right"), onsets.searchsorted(times[:, 1])]
    is_negative = item.compute_step_labels([name], features)[:, 0] < 0
    mean = item.rows[_take_even_sample(np.flatnonzero(is_negative | ~is_negative.any()))].mean(0)
    timed = replace(item, example=replace(item.example, tags=frozenset(), unchecked={}))
    is_clear = (timed.compute_step_labels([*{e.label for e in events}], features) < 0).all(1)
    spans = spans[spans[:, 0] < spans[:, 1]]
    return _AnnotatedRows(item.rows, spans, is_negative, is_negative & is_clear, mean)


def _is_partial(
    similarity: _AnnotationSimilarity,
    positives: Sequence[_AnnotatedRows],
    negatives: Iterable[_AnnotatedRows],
) -> bool:
    """Other sounds are similar too, about as often as in the recordings without the class."""
    level = np.median(similarity.reference)
    step_count = sum(int(item.is_unexplained.sum()) for item in positives)
    annotation_count = sum(len(item.annotations) for item in positives)

    def estimate_similar_events(recordings: Iterable[_AnnotatedRows]) -> float:
        event_count = compared_count = 0
        for item in recordings:
            is_compared = item.is_unexplained[:MAX_COMPARED_STEPS]
            values = similarity.compute_cosines(item, slice(MAX_COMPARED_STEPS)).max(1)
            event_count += similarity.count_events((values > level) & is_compared)
            compared_count += int(is_compared.sum())
        return step_count * event_count / max(compared_count, 1)

    excess = estimate_similar_events(positives) - max(2, MIN_SIMILAR_RATIO * annotation_count)
    return excess >= 0 and excess >= 2 * estimate_similar_events(negatives)


def _find_similar_rows(
    similarity: _AnnotationSimilarity, recording: _AnnotatedRows
) -> tuple[Mask, int]:
    """Return the rows that may no longer count as negative, and the events that they hold."""
    values = similarity.compute_cosines(recording, slice(None)).max(1)
    level = np.maximum(
        np.quantile(similarity.reference, SIMILARITY_QUANTILE) / 2,
        np.quantile(values[recording.is_negative], MIN_NEGATIVE_FRACTION),
    )
    is_similar = recording.is_unexplained & (values > level)
    is_near = np.convolve(is_similar, np.ones(3))[1:-1] > 0
    is_unknown = is_near if (recording.is_negative & ~is_near).any() else is_similar
    return is_unknown | ~recording.is_negative, similarity.count_events(is_similar)
