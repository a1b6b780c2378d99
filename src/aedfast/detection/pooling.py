"""Pools projected segments into raw scores: per window, per recording and per step.

Each stream takes one recording in blocks, or several whole recordings in a single push.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from aedfast._utils.streams import SlidingWindowStream
from aedfast.mil.scorers import Scorer
from aedfast.types import Float32, Float64, Mask


class WindowStream:
    """Pools windows of ``length`` rows at half overlap. The last window ends with the recording.

    An average over a whole hour would hide one call, so a window is as long as a training bag.
    """

    def __init__(
        self, pool: Callable[[list[Float32]], Float32], length: int, class_count: int
    ) -> None:
        self._pool, self._length, self._class_count = pool, length, class_count
        self._stream: SlidingWindowStream | None = None

    def push(self, bags: Sequence[Float32], last: bool = True) -> Float32:
        """Return scores shaped (windows, bags, classes), padded with minus infinity."""
        if self._stream or not last:
            self._stream = self._stream or self._create_stream()
            return self._stream.push(bags[0], last)[:, np.newaxis]
        long_bags = {
            index: self._create_stream().push(bag, True)
            for index, bag in enumerate(bags)
            if len(bag) > self._length
        }
        shape = max(map(len, long_bags.values()), default=1), len(bags), self._class_count
        scores = np.full(shape, -np.inf, np.float32)
        for index, bag_scores in long_bags.items():
            scores[: len(bag_scores), index] = bag_scores
        if short := [index for index, bag in enumerate(bags) if 0 < len(bag) <= self._length]:
            scores[0, short] = self._pool([bags[index] for index in short])
        return scores

    def _create_stream(self) -> SlidingWindowStream:
        pool, length, hop = self._pool, self._length, -(-self._length // 2)

        def pool_windows(rows: Float32, first: int, count: int) -> Float32:
            stops = (min(first + (i + 1) * hop + length, len(rows)) for i in range(count))
            return pool([rows[max(0, stop - length) : stop] for stop in stops])

        def count_windows(row_count: int) -> int:
            return 1 + max(0, -((length - row_count) // hop))

        width = self._class_count
        return SlidingWindowStream(
            pool_windows, count_windows, length=length + hop, hop=hop, width=width, start=-hop
        )


class LogMeanExpPooler:
    """Pools a recording's window scores, so that its duration does not decide its score.

    By chance, the maximum of N negative windows exceeds a single one by ``scale * log(N)``. The
    log of the mean of ``exp(score / scale)`` subtracts exactly that. Only windows near the tail
    count towards N, so an hour of quiet audio does not hide an event.
    """

    def __init__(self, tail_starts: Float64, tail_scales: Float64) -> None:
        self._starts, self._scales = tail_starts, tail_scales
        self._max_scores = np.full(len(tail_starts), -np.inf)
        self._log_sums = np.full((2, 1, len(tail_starts)), -np.inf)  # of the terms, and of N

    def add(self, scores: Float32) -> None:
        """Take scores shaped (windows, recordings, classes). Minus infinity adds nothing."""
        self._max_scores = np.maximum(self._max_scores, scores.max(0, initial=-np.inf))
        excess = (scores - self._starts) / self._scales
        terms = np.stack([excess, np.minimum(excess, 0)], 1)
        previous = np.broadcast_to(self._log_sums, (1, *terms.shape[1:]))
        self._log_sums = np.logaddexp.reduce(np.concatenate([previous, terms]), 0)

    def compute_scores(self) -> Float64:
        """Return scores shaped (recordings, classes): minus infinity for digital silence."""
        log_total, log_count = self._log_sums
        pooled = self._starts + self._scales * (log_total - np.maximum(log_count, 0))
        return np.asarray(np.minimum(pooled, self._max_scores))


class StepStream:
    """Scores each step, with a triangular average over ``radius`` steps on each side.

    A silent step scores minus infinity, and separates the steps on its two sides.
    """

    def __init__(self, scorer: Scorer, radius: int, class_count: int) -> None:
        self._scorer, self._radius, self._class_count = scorer, radius, class_count
        self._stages: list[
            SlidingWindowStream
        ] = []  # those of the non-silent run that is in progress

    def push(
        self, rows: Float32, is_non_silent: Mask, last: bool, split_indices: Sequence[int] = ()
    ) -> Float32:
        """Return the finished scores. A new recording starts at each of ``split_indices``."""
        if not last and is_non_silent.all():
            return self._continue_run(rows, False)
        changes = (np.flatnonzero(np.diff(is_non_silent)) + 1).tolist()
        edges = sorted({0, *changes, *split_indices, len(rows)})
        # The first run may have started earlier, and the last may continue. The rest are whole.
        head = edges[1] if self._stages and is_non_silent[:1].any() else 0
        tail = edges[-2] if not last and is_non_silent[-1] else len(rows)
        parts = [self._continue_run(rows[:head], True)] if self._stages else []
        parts.append(np.full((tail - head, self._class_count), -np.inf, np.float32))
        if runs := [rows[a:b] for a, b in pairwise(edges) if head <= a < tail and is_non_silent[a]]:
            parts[-1][is_non_silent[head:tail]] = self.score_runs(runs)
        if tail < len(rows):
            parts.append(self._continue_run(rows[tail:], False))
        return np.concatenate(parts)

    def score_runs(self, runs: Sequence[Float32]) -> Float32:
        """Return the concatenated scores of whole non-silent runs."""
        scores, radius = self._scorer.score_clip_steps(runs), self._radius
        if not radius:
            return scores
        # Each run is padded with its own first and last step, so that runs do not mix.
        sizes = np.array([len(run) for run in runs])
        stops, run_indices = np.cumsum(sizes), np.repeat(np.arange(len(sizes)), sizes + 2 * radius)
        steps = np.arange(len(run_indices)) - radius * (2 * run_indices + 1)
        sources = np.clip(steps, (stops - sizes)[run_indices], stops[run_indices] - 1)
        smoothed = _smooth_scores(radius, scores[sources], -radius, len(sources))
        return smoothed.compress(sources == steps, 0)

    def _continue_run(self, rows: Float32, ends_run: bool) -> Float32:
        if not self._stages:
            stages = [(self._scorer.score_steps, self._scorer.context_radius)]
            if self._radius:
                stages.append((partial(_smooth_scores, self._radius), self._radius))
            width = self._class_count
            self._stages = [
                SlidingWindowStream(
                    compute, int, length=2 * radius + 1, hop=1, width=width, start=-radius
                )
                for compute, radius in stages
            ]
        for stage in self._stages:
            rows = stage.push(rows, ends_run)
        if ends_run:
            self._stages = []
        return rows


def _smooth_scores(radius: int, scores: Float32, first: int, count: int) -> Float32:
    """Return ``count`` triangular averages, with edge padding.

    Adding shifted copies keeps the order of each sum independent of ``count``.
    """
    padded = scores.take(np.arange(first, first + count + 2 * radius), 0, mode="clip")
    total = np.zeros((count, scores.shape[1]), np.float32)
    for shift in range(2 * radius + 1):
        total += padded[shift : shift + count] * np.float32(radius + 1 - abs(shift - radius))
    return total / np.float32((radius + 1) ** 2)
