"""Ranking every step of an archive by score, and grouping the steps into matches.

One pass stores the maximum score of each block of rows. Only the blocks that can hold a requested
match are then scored row by row, so the results are exact and cost little more than that pass.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from aedfast._core import _quantized
from aedfast._core._quantized import BLOCK_ROWS
from aedfast._utils.threads import get_kernel_threads
from aedfast._utils.validation import check_integer
from aedfast.features.projection import QUANTIZATION_STEP
from aedfast.search.archive import Archive
from aedfast.search.queries import LinearQuery, SearchExample
from aedfast.types import Float32, Float64, Int64, Mask

MIN_PROMINENCE = 0.3  # the fraction of a peak by which the score must fall before any higher peak
EDGE_DROP = 0.2  # a match ends where the score has fallen by this fraction of its peak
PADDING_STEPS = 0.5  # on each side of a match, since a step's window overlaps its neighbours
PEAK_RADIUS = BLOCK_ROWS  # the steps on each side that are searched for a higher peak
INITIAL_BLOCK_COUNT, BLOCK_COUNT_GROWTH, BLOCK_BATCH_SIZE = 64, 8, 2048

type CostFunction = Callable[[Float32], Float32]
"""Maps dot products to sort keys. The lowest cost comes first."""

# ``onset`` and ``offset`` are in rows from the start of the index.
_PEAK = np.dtype([("product", "f8"), ("recording", "i8"), ("onset", "f8"), ("offset", "f8")])


class Match(NamedTuple):
    """A sound that a search found, timed in seconds. ``score`` is between 0 and 1."""

    path: str
    onset: float
    offset: float
    score: float


class Ranking:
    """The scores of one query over one snapshot of an index."""

    def __init__(self, archive: Archive, query: LinearQuery) -> None:
        self._archive, self._query, self._snapshot = archive, query, archive.snapshot
        codes = self._snapshot.codes
        self._block_maxima = np.empty(math.ceil(len(codes) / BLOCK_ROWS), np.float32)
        _quantized.compute_block_maxima(
            codes, query.weights, self._block_maxima, get_kernel_threads()
        )

    def find_best(
        self, n: int, per_recording: int | None = None, skip: Iterable[SearchExample] = ()
    ) -> list[Match]:
        """Return the ``n`` best matches that do not overlap ``skip``, best first."""
        return self._find_matches(np.negative, n, per_recording, skip)

    def find_nearest(
        self,
        score: float,
        n: int,
        per_recording: int | None = None,
        skip: Iterable[SearchExample] = (),
    ) -> list[Match]:
        """Return matches close to ``score``, closest first. A large index may hold closer ones."""
        target = self._query.convert_to_product(score) / QUANTIZATION_STEP
        return self._find_matches(lambda values: np.abs(values - target), n, per_recording, skip)

    def score_examples(self, examples: Iterable[SearchExample]) -> Float64:
        """Return the score of each example's best step."""
        weights = self._query.weights.astype(np.float32)
        products = (self._archive.read_vectors(example) @ weights for example in examples)
        maxima = [values.max(initial=-np.inf) for values in products]
        return self._query.convert_to_scores(np.array(maxima))

    def _find_matches(
        self, cost: CostFunction, n: int, per_recording: int | None, skip: Iterable[SearchExample]
    ) -> list[Match]:
        """Return the matches of lowest cost. The search widens until it has ``n`` of them."""
        block_count = INITIAL_BLOCK_COUNT + 2 * check_integer(n, "n")
        per_recording = (
            n if per_recording is None else check_integer(per_recording, "per_recording")
        )
        skipped_rows, block_costs = self._archive.compute_row_ranges(skip), cost(self._block_maxima)
        while True:
            max_cost = np.inf
            if block_count < len(block_costs):
                max_cost = np.partition(block_costs, block_count)[block_count]
            blocks = np.flatnonzero(block_costs <= max_cost)
            batches = np.split(blocks, range(BLOCK_BATCH_SIZE, len(blocks), BLOCK_BATCH_SIZE))
            peaks = np.concatenate([self._find_peaks(batch, cost, max_cost) for batch in batches])
            peaks = peaks[~_find_overlaps(peaks["onset"], peaks["offset"], skipped_rows)]
            peaks = peaks[np.argsort(cost(peaks["product"]), kind="stable")]
            peaks = peaks[_rank_within_groups(peaks["recording"]) < per_recording][:n]
            if len(peaks) == n or max_cost == np.inf:
                break
            block_count *= BLOCK_COUNT_GROWTH
        scores = self._query.convert_to_scores(peaks["product"] * QUANTIZATION_STEP).tolist()
        ranges = peaks[["recording", "onset", "offset"]].tolist()
        return [*map(self._make_match, ranges, scores, strict=True)]

    def _find_peaks(
        self, blocks: Int64, cost: CostFunction, max_cost: float
    ) -> np.ndarray[tuple[int], np.dtype[np.void]]:
        """Return the prominent peaks in ``blocks`` whose cost is at most ``max_cost``."""
        snapshot = self._snapshot
        neighbours = (blocks[:, np.newaxis] + (-1, 0, 1)).clip(0, len(self._block_maxima) - 1)
        scored_blocks = np.unique(neighbours)
        products = np.empty((len(scored_blocks), BLOCK_ROWS), np.float32)
        _quantized.score_blocks(
            snapshot.codes, self._query.weights, scored_blocks, products, get_kernel_threads()
        )

        block_indices = scored_blocks.searchsorted(blocks)
        candidates = products[block_indices]
        block, column = np.nonzero((cost(candidates) <= max_cost) & (candidates > -np.inf))
        indices = block_indices[block] * BLOCK_ROWS + column  # into the flattened products
        rows = blocks[block] * BLOCK_ROWS + column
        recordings = snapshot.find_recordings(rows)
        is_used = recordings >= 0
        indices, rows, recordings = indices[is_used], rows[is_used], recordings[is_used]

        starts, stops = snapshot.starts[recordings], snapshot.stops[recordings]
        kept, before, after = select_peaks(
            products.ravel(), indices, rows - starts, stops - 1 - rows
        )
        peaks = np.empty(len(kept), _PEAK)
        peaks["product"], peaks["recording"] = products.ravel()[indices[kept]], recordings[kept]
        peaks["onset"] = np.maximum(rows[kept] - before - PADDING_STEPS, starts[kept])
        peaks["offset"] = np.minimum(rows[kept] + 1 + after + PADDING_STEPS, stops[kept])
        return peaks

    def _make_match(self, peak: tuple[int, float, float], score: float) -> Match:
        recording, start_row, stop_row = peak
        entry, step_seconds = self._snapshot[recording], self._archive.features.step_seconds
        onset = round((start_row - entry.first_row) * step_seconds, 6)
        offset = round((stop_row - entry.first_row) * step_seconds, 6)
        if stop_row == entry.first_row + entry.row_count:
            offset = entry.seconds
        return Match(self._archive.get_path(entry), onset, min(offset, entry.seconds), score)


def select_peaks(
    scores: Float32, indices: Int64, steps_before: Int64, steps_after: Int64
) -> tuple[Int64, Int64, Int64]:
    """Return which of ``indices`` are prominent peaks, and their widths in steps on each side.

    ``steps_before`` and ``steps_after`` count the other steps of each index's recording. A score
    of 0 is the archive's mean. Of equal peaks in one sound, the first is selected.
    """
    kept = np.arange(len(indices))
    sides = (-1, steps_before, np.greater_equal), (1, steps_after, np.greater)
    for radius in (1, PEAK_RADIUS):  # the cheap first pass rejects most steps
        distances, peaks = np.arange(1, radius + 1), scores[indices[kept], np.newaxis]
        is_dominated, widths = np.zeros(len(kept), bool), []
        for direction, step_counts, is_higher in sides:
            neighbours = scores.take(indices[kept, np.newaxis] + direction * distances, mode="clip")
            neighbours[distances > step_counts[kept, np.newaxis]] = -np.inf
            is_same_sound = _mask_until_drop(neighbours, peaks, MIN_PROMINENCE)
            is_dominated |= (is_same_sound & is_higher(neighbours, peaks)).any(1)
            is_inside = _mask_until_drop(neighbours[:, : PEAK_RADIUS // 2 - 1], peaks, EDGE_DROP)
            widths.append(is_inside.sum(1))
        kept = kept[~is_dominated]
    return kept, widths[0][~is_dominated], widths[1][~is_dominated]


def _mask_until_drop(neighbours: Float32, peaks: Float32, fraction: float) -> Mask:
    """Mark each row's neighbours up to the first that is ``fraction`` below the row's peak."""
    return np.logical_and.accumulate(neighbours >= peaks - fraction * np.abs(peaks), 1)


def _find_overlaps(onsets: Float64, offsets: Float64, intervals: Float64) -> Mask:
    started_counts = np.sort(intervals[:, 0]).searchsorted(offsets, "left")
    ended_counts = np.sort(intervals[:, 1]).searchsorted(onsets, "right")
    return np.asarray(started_counts > ended_counts)


def _rank_within_groups(groups: Int64) -> Int64:
    """Return the number of earlier items in each item's group."""
    order, ranks = np.argsort(groups, kind="stable"), np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - groups[order].searchsorted(groups[order])
    return ranks
