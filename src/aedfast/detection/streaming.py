"""Feeds an ``InferenceState``: from recordings, or from live audio."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from aedfast._parallel.cache import Cache
from aedfast.detection.inference import InferenceConfig, InferenceState, Regions
from aedfast.detection.localizer.streaming import get_delay_frames
from aedfast.exceptions import AudioError
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.features.reading import SegmentProcessor
from aedfast.features.segments import LiveSegmentStream, SegmentBlocks, Segments
from aedfast.types import Analysis, Event, Float32, Mask


@dataclass(frozen=True, eq=False)
class Scanner(InferenceConfig, SegmentProcessor[Analysis]):
    """A job is a recording and its regions to skip, or None."""

    cache: Cache | None = None

    @property
    def features(self) -> SegmentFeatureExtractor:
        return self.model.features

    def batch(self, jobs: list[tuple[Any, Any]]) -> Iterator[list[Analysis | AudioError]]:
        """A recording of an index brings its own features, and a ``scan_batch`` that uses them."""
        for scan_batch, group in groupby(jobs, lambda job: getattr(job[0], "scan_batch", None)):
            batch = list(group)
            yield from scan_batch(self, batch) if scan_batch else super().batch(batch)

    def process_blocks(self, blocks: SegmentBlocks, skip: Regions | None) -> Analysis:
        state, events = InferenceState(self, skip), []
        for rows, is_non_silent, frames, end in blocks:
            events += state.push([rows], is_non_silent, [frames], [end.seconds] if end else ())[0]
        assert end
        return state.finish([events], [end.notes])[0]

    def process_clips(self, clips: list[Segments]) -> list[Analysis]:
        rows, is_non_silent, durations, notes, frames = zip(*clips, strict=True)
        state = InferenceState(self)
        events = state.push(rows, np.concatenate(is_non_silent), frames, durations)
        return state.finish(events, notes)


class EventStream:
    """Live detection. Blocks of any size give the events that ``detect`` finds in the whole.

    Attributes
    ----------
    delay : float
        The most seconds of audio between an event's offset and its delivery, unless more of the
        same sound follows that may extend it.
    """

    def __init__(self, config: InferenceConfig, sample_rate: int) -> None:
        self._segments = LiveSegmentStream(config.model.features, sample_rate)
        self._state = InferenceState(config)
        # No event ends before the first sound, so the initial wait overlaps the decoder's delay.
        decoder_delay = _compute_decoder_delay(config) - self._segments.startup_delay
        self.delay = self._segments.delay + max(decoder_delay, 0)

    def push(self, block: ArrayLike) -> list[Event]:
        """Analyse the next block of audio.

        Parameters
        ----------
        block : array of shape (n,) or (n, channels)

        Returns
        -------
        list of Event
            The events that have ended, with times from the start of the stream.
        """
        return self._extract_events(*self._segments.push(block))

    def push_decoded(self, samples: Float32) -> list[Event]:
        """Do what ``push`` does, for mono samples whose DC offset is already removed."""
        return self._extract_events(*self._segments.push_decoded(samples, len(samples)))

    def close(self) -> list[Event]:
        """End the recording.

        Returns
        -------
        list of Event
            The events that were still open.
        """
        rows, is_non_silent, frames = self._segments.close()
        durations = [self._segments.seconds] if len(rows) else []
        return self._extract_events(rows, is_non_silent, frames, durations)

    def _extract_events(
        self, rows: Float32, is_non_silent: Mask, frames: Float32, durations: Sequence[float] = ()
    ) -> list[Event]:
        return sorted(self._state.push([rows], is_non_silent, [frames], durations)[0])


def _compute_decoder_delay(config: InferenceConfig) -> float:
    """Return the seconds of steps after an event that must be scored to show that it has ended."""
    model, features = config.model, config.model.features
    step_seconds, hop = features.step_seconds, features.layout.hop
    if not (localizer := model.localizer):
        context = (
            model.postprocessing.get_smoothing_radius(step_seconds) + model.scorer.context_radius
        )
        return (model.postprocessing.get_max_gap(step_seconds) + 1 + context) * step_seconds
    membership = config.event_config.membership
    has_parents = bool(membership.sum(0).max() > 1)
    frame_count = get_delay_frames(localizer, membership.any(1), has_parents)
    frame_count += localizer.get_added_latency(features.latency_frames, hop)
    return frame_count * step_seconds / hop
