"""The localizer as a stream: mel frames and step scores in, boxes out.

It works only on regions: the steps around those whose relative logit reaches a trigger.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import mul

import numpy as np

from aedfast._core import _segmenter, _snr
from aedfast._core._filterbank import BLOCK_FRAMES
from aedfast._utils.streams import concatenate_blocks
from aedfast.detection.events import Candidate, EventDecoder
from aedfast.detection.localizer.parameters import (
    END_TIMEOUT_FRAMES,
    MAX_SHIFT_FRAMES,
    EventLocalizer,
    LocalizerParameters,
    StepInterval,
)
from aedfast.detection.model import Model
from aedfast.features.filterbank.extractor import count_blocks
from aedfast.types import Event, Float32, Float64, Mask

REGION_RADIUS = 20  # Steps before a region's first trigger and after its last.
MIN_HYSTERESIS = 2.0  # Log-odds from a lowered trigger down to its sustain level.
SKIP_MARGIN = 1.5  # Without a network, no step this far below the sustain level is in an event.
# The steps that are buffered: a region starts in the past, and needs a noise floor before that.
HISTORY_STEPS = REGION_RADIUS + _snr.SPECTRUM_BEFORE + _snr.NOISE_BEFORE


@dataclass
class Region:
    """The steps from ``start`` to ``stop`` are still to be decoded."""

    start: int
    stop: int
    first_trigger: int


def find_regions(
    triggers: Sequence[int], parameters: LocalizerParameters, previous: Region | None = None
) -> list[Region]:
    """Return the regions around ascending trigger steps. ``previous`` is extended if it is near."""
    regions = [previous] if previous else []
    length_after = 1 + max(REGION_RADIUS, math.ceil(parameters.max_gap_frames / BLOCK_FRAMES))
    for trigger in triggers:
        previous_stop = regions[-1].stop if regions else 0
        if trigger < previous_stop:
            regions[-1].stop = trigger + length_after
        else:
            start = max(trigger - REGION_RADIUS, previous_stop)
            regions.append(Region(start, trigger + length_after, trigger))
    return regions


def get_triggers(localizer: EventLocalizer, enabled: Mask, depth: float) -> Float64:
    """Return the relative logit at which each class starts a region."""
    return np.where(enabled, localizer.trigger_logits - depth, np.inf)


def get_delay_frames(localizer: EventLocalizer, enabled: Mask, has_parents: bool) -> int:
    """Return how many frames past an event's end must be decoded before it is final."""
    frame_count = 2 + max(
        max(END_TIMEOUT_FRAMES, parameters.max_gap_frames) - min(0, parameters.offset_shift)
        for parameters in compress(localizer.parameters, enabled)
    )
    # A parent waits for any region of a child that could reach back to the end of its event.
    return frame_count + (REGION_RADIUS + 1) * BLOCK_FRAMES * has_parents


class StreamingLocalizer(EventDecoder):
    """Takes each step's raw score. Its unit of time is the frame."""

    def __init__(self, model: Model, enabled: Mask, depth: float) -> None:
        assert model.localizer
        self._localizer, self._features = model.localizer, model.features
        self.max_gaps = self._localizer.max_gaps
        self._triggers = get_triggers(self._localizer, enabled, depth)
        self._min_logits = model.calibration.event_logits - depth
        self._frames: list[Float32] = []
        self._logits: list[Float32] = []
        self._buffer_start = self._decoded_steps = self._step_count = self._frame_count = 0
        self._regions: dict[int, Region] = {}
        self._segmenters: dict[int, _segmenter.Segmenter] = {}
        self._last_offsets: dict[int, int] = {}

    def push(self, frames: Float32, scores: Float32, last: bool) -> list[Candidate]:
        localizer = self._localizer
        frames = frames[:, : localizer.band_count]
        scores = scores.repeat(self._features.layout.hop // BLOCK_FRAMES, 0)
        self._frames.append(frames)
        self._logits.append(localizer.compute_relative_logits(scores))
        self._frame_count += len(frames)
        self._step_count += len(scores)
        if last:
            stop = min(self._step_count, count_blocks(self._frame_count))
        else:
            complete_steps = self._frame_count // BLOCK_FRAMES - localizer.lookahead_steps
            stop = min(self._step_count - _snr.SCORE_AFTER, complete_steps)
        if stop <= self._decoded_steps:
            self._frames[-1] = frames.copy()  # The caller may reuse its buffer.
            return []
        frames, logits, start = (
            concatenate_blocks(self._frames),
            concatenate_blocks(self._logits),
            self._buffer_start,
        )
        regions = self._update_regions(logits[self._decoded_steps - start : stop - start], stop)
        candidates = (
            list(self._decode_regions(frames, logits, regions, stop, last)) if regions else []
        )
        dropped = max(0, stop - HISTORY_STEPS - start)
        self._frames, self._logits = [frames[dropped * BLOCK_FRAMES :].copy()], [logits[dropped:]]
        self._buffer_start, self._decoded_steps = start + dropped, stop
        return candidates

    def _update_regions(self, new_logits: Float32, stop: int) -> list[tuple[int, Region]]:
        """Return each class and region that has steps to decode before ``stop``."""
        triggers: dict[int, list[int]] = {
            column: [] for column, region in self._regions.items() if region.start < region.stop
        }
        for step, column in np.argwhere(new_logits >= self._triggers).tolist():
            triggers.setdefault(column, []).append(self._decoded_steps + step)
        result = []
        for column, steps in triggers.items():
            parameters = self._localizer.parameters[column]
            regions = find_regions(steps, parameters, self._regions.get(column))
            self._regions[column] = regions[-1]
            result += [(column, r) for r in regions if r.start < min(r.stop, stop)]
        return result

    def _decode_regions(
        self,
        frames: Float32,
        logits: Float32,
        regions: list[tuple[int, Region]],
        stop: int,
        last: bool,
    ) -> Iterator[Candidate]:
        origin, intervals = self._buffer_start, []
        for column, region in regions:
            parameters = self._localizer.parameters[column]
            sustain = min(parameters.sustain_logit, float(self._triggers[column]) - MIN_HYSTERESIS)
            if column not in self._segmenters:
                self._segmenters[column] = parameters.create_segmenter(sustain)
            skip_logit = sustain - SKIP_MARGIN if parameters.network_output < 0 else -math.inf
            steps = region.start - origin, min(region.stop, stop) - origin
            intervals.append(StepInterval(column, *steps, skip_logit))
        noise_floor, features = self._localizer.compute_frame_features(frames, logits, intervals)
        for (column, region), frame_features in zip(regions, features, strict=True):
            first_frame, region.start = region.start * BLOCK_FRAMES, min(region.stop, stop)
            ends_recording = last and region.start == stop
            boxes = self._segmenters[column].push(
                first_frame,
                frame_features[:, : self._frame_count - first_frame],
                frames,
                noise_floor,
                origin * BLOCK_FRAMES,
                region.start == region.stop,
                ends_recording,
            )
            yield from self._score_boxes(column, boxes, region, ends_recording)

    def _score_boxes(
        self,
        column: int,
        boxes: Sequence[tuple[int, int, int, int, list[float]]],
        region: Region,
        ends_recording: bool,
    ) -> Iterator[Candidate]:
        parameters, trigger = (
            self._localizer.parameters[column],
            region.first_trigger * BLOCK_FRAMES,
        )
        *weights, bias = parameters.score_weights.tolist()
        for onset, offset, low_band, high_band, features in boxes:
            # A box that ended well before the first trigger did not cause it, and would come late.
            if offset < trigger - END_TIMEOUT_FRAMES:
                continue
            onset, offset = self._shift_boundaries(column, onset, offset)
            is_whole = ends_recording and onset == 0 and offset >= self._frame_count - 1
            min_frames = 1 if is_whole else max(1, parameters.min_frames)
            logit = sum(map(mul, weights, features, strict=True), bias)
            if offset - onset >= min_frames and logit >= self._min_logits[column]:
                score, trigger_time = 0.5 + math.tanh(logit / 2) / 2, trigger + MAX_SHIFT_FRAMES
                yield Candidate(column, onset, offset, trigger_time, score, low_band, high_band)

    def _shift_boundaries(self, column: int, onset: int, offset: int) -> tuple[int, int]:
        """Keep at least the box's middle frame, and do not overlap the previous box."""
        parameters, middle = self._localizer.parameters[column], (onset + offset) // 2
        onset = max(min(onset + parameters.onset_shift, middle), self._last_offsets.get(column, 0))
        offset = max(offset + parameters.offset_shift, middle + 1, onset + 1)
        offset = self._last_offsets[column] = min(offset, self._frame_count)
        return onset, offset

    def get_open_onset(self, column: int) -> float:
        onset = self._segmenters[column].pending_onset if column in self._segmenters else None
        shift = min(0, self._localizer.parameters[column].onset_shift)
        return math.inf if onset is None else onset + shift

    def get_min_future_onset(self, column: int) -> int:
        shift = min(0, self._localizer.parameters[column].onset_shift)
        return (self._decoded_steps - REGION_RADIUS) * BLOCK_FRAMES + shift

    def create_event(self, candidate: Candidate, label: str, seconds: float | None) -> Event:
        """A frame stands for the hop around its centre."""
        front, edges = self._features.frame_extractor, self._localizer.band_edges
        onset, offset = (
            (2 * frame - 1) * front.hop / (2 * front.sample_rate)
            for frame in (candidate.onset, candidate.offset)
        )
        if seconds is not None and candidate.offset >= self._frame_count - 1:
            offset = seconds
        low_hz, high_hz = float(edges[candidate.low_band]), float(edges[candidate.high_band + 1])
        return Event(max(onset, 0.0), offset, label, candidate.score, low_hz, high_hz)
