"""Running a detector on an index's stored vectors, with audio decoded only around candidates."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np

from aedfast._core._filterbank import BLOCK_FRAMES
from aedfast._serialization.signature import FileSignature, has_changed
from aedfast._utils.threads import limit_threads, raise_if_cancelled
from aedfast.audio.reader import iter_intervals
from aedfast.detection.events import EventExtractor
from aedfast.detection.inference import InferenceConfig, InferenceState, Regions
from aedfast.exceptions import AudioError, InputError
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.features.projection import ProjectedFeatures
from aedfast.search.store import Codes, mask_non_silent, unpack_codes
from aedfast.types import Analysis, Event, Float32, Int64

type _Job = tuple[StoredRecording, Regions | None]

ROW_BATCH_SIZE = 4096
# With this context around a trigger, the localizer gives what it gives on the whole recording.
CONTEXT_BLOCKS_BEFORE, CONTEXT_BLOCKS_AFTER = 72, 30
DECODE_BATCH_BLOCKS = 250


def compute_features_key(features: SegmentFeatureExtractor) -> bytes:
    """Return bytes that are unique to one index's features."""
    if not isinstance(features, ProjectedFeatures):
        return b""
    return features.projection.biases[:16].tobytes() + features.embedding.biases[:16].tobytes()


def check_features_key(key: bytes, features: SegmentFeatureExtractor) -> None:
    if key != compute_features_key(features):
        raise InputError(
            "the model was not trained with this index; train it with --index, or give the audio "
            "instead of the index"
        )


@dataclass(frozen=True, eq=False)
class StoredRecording:
    """A path with its stored vectors, so that a cluster worker needs no access to the index."""

    audio: str | PathLike[str]
    codes: Codes = field(repr=False)
    seconds: float
    signature: FileSignature
    warnings: tuple[str, ...]
    features_key: bytes = field(repr=False)

    def __fspath__(self) -> str:
        return os.fspath(self.audio)

    __str__ = __fspath__

    @staticmethod
    def scan_batch(config: InferenceConfig, jobs: list[Any]) -> Iterator[list[Any]]:
        """A ``Scanner`` calls this instead of decoding the audio."""
        return analyze_indexed_recordings(config, jobs)


def analyze_indexed_recordings(
    config: InferenceConfig, jobs: Sequence[_Job]
) -> Iterator[list[Analysis | AudioError]]:
    """Yield the results in order. Short recordings with nothing to skip are scored together."""
    batch, row_count = list[_Job](), 0
    for job in jobs:
        size = len(job[0].codes) if job[1] is None else ROW_BATCH_SIZE + 1
        if batch and row_count + size > ROW_BATCH_SIZE:
            yield _analyze_batch(config, batch)
            batch, row_count = [], 0
        batch.append(job)
        row_count += size
    yield _analyze_batch(config, batch)


def _analyze_batch(config: InferenceConfig, jobs: Sequence[_Job]) -> list[Analysis | AudioError]:
    """If any recording of the batch fails, analyse each one separately."""
    recordings, skip = [recording for recording, _ in jobs], jobs[0][1]
    for key in {recording.features_key for recording in recordings}:
        check_features_key(key, config.model.features)
    if any(has_changed(recording, recording.signature) for recording in recordings):
        if len(jobs) == 1:
            return [AudioError(recordings[0], "it has changed; run `aedfast index` again")]
    else:
        try:
            return [*_run_inference(config, recordings, skip)]
        except AudioError as error:
            if len(jobs) == 1:
                (analysis,) = _run_inference(_remove_localizer(config), recordings, skip)
                note = f"its results are approximate, since its audio was not read ({error.cause})"
                return [replace(analysis, notes=(*analysis.notes, note))]
    return [_analyze_batch(config, [job])[0] for job in jobs]


def _remove_localizer(config: InferenceConfig) -> InferenceConfig:
    """The model's event thresholds apply to the localizer's scores, so use the tag thresholds."""
    calibration = config.model.calibration
    defaults = np.maximum(calibration.tag_thresholds, 0.5)
    is_default = config.thresholds == calibration.event_thresholds
    calibration = replace(calibration, event_thresholds=defaults)
    model = replace(config.model, localizer=None, calibration=calibration)
    return replace(
        config, model=model, thresholds=np.where(is_default, defaults, config.thresholds)
    )


def _run_inference(
    config: InferenceConfig, recordings: Sequence[StoredRecording], skip: Regions | None
) -> list[Analysis]:
    """Take several short recordings, or one of any length."""
    state = _IndexedInferenceState(config, recordings, skip)
    codes = [recording.codes for recording in recordings]
    no_frames, earlier_events = [np.empty((0, 0), np.float32)] * len(codes), []
    with limit_threads(1):
        while len(codes[0]) > ROW_BATCH_SIZE:
            raise_if_cancelled()
            head, codes[0] = np.split(codes[0], [ROW_BATCH_SIZE])
            earlier_events += state.push([unpack_codes(head)], mask_non_silent(head), no_frames)[0]
        is_non_silent = np.concatenate([*map(mask_non_silent, codes)])
        durations = [recording.seconds for recording in recordings]
        events = state.push([*map(unpack_codes, codes)], is_non_silent, no_frames, durations)
    events[0] += earlier_events
    return state.finish(events, [recording.warnings for recording in recordings])


class _IndexedInferenceState(InferenceState):
    """Delays localization until all scores are known, since they decide which audio to decode."""

    def __init__(
        self, config: InferenceConfig, recordings: Sequence[StoredRecording], skip: Regions | None
    ) -> None:
        super().__init__(config, skip)
        self._recordings, self._scores = recordings, list[Float32]()

    def _extract_events(
        self, frames: Sequence[Float32], scores: Float32, starts: list[int]
    ) -> list[list[Event]]:
        if self._model.localizer:
            self._scores.append(scores)
            if not self._durations:
                return [[]]
            scores = np.concatenate(self._scores)
        return super()._extract_events(frames, scores, starts)

    def _extract_whole(
        self, index: int, extractor: EventExtractor, frames: Float32, scores: Float32
    ) -> list[Event]:
        """Decode the excerpts around the triggers as one recording, and shift the events back.

        No region of the localizer reaches a join between two excerpts.
        """
        if not self._model.localizer:
            return super()._extract_whole(index, extractor, frames, scores)
        features, recording = self._model.features, self._recordings[index]
        triggers = np.flatnonzero(self._config.find_triggers(scores).any(1))
        steps = _add_context(triggers, features.layout.hop // BLOCK_FRAMES, len(scores))
        batch_size = max(1, DECODE_BATCH_BLOCKS * BLOCK_FRAMES // features.layout.hop)
        runs = np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)
        batches = [run[i : i + batch_size] for run in runs for i in range(0, len(run), batch_size)]
        shifts = (steps - np.arange(len(steps))) * features.step_seconds
        end = (
            recording.seconds
            if steps[-1] + 1 == len(scores)
            else features.get_step_onsets(steps[-1] + 1)
        )
        events = []
        batch_frames = self._read_frames(recording, batches, len(scores))
        for batch, frames in zip(batches, batch_frames, strict=True):
            seconds = float(end - shifts[-1]) if batch is batches[-1] else None
            events += extractor.push(frames, scores[batch], seconds)

        def shift_event(event: Event) -> Event:
            middle = int((event.onset + event.offset) / 2 / features.step_seconds)
            shift = float(shifts[min(middle, len(steps) - 1)])
            onset, offset = round(event.onset + shift, 9), round(event.offset + shift, 9)
            return event._replace(onset=onset, offset=min(offset, recording.seconds))

        return [*map(shift_event, events)]

    def _read_frames(
        self, recording: StoredRecording, batches: Sequence[Int64], step_count: int
    ) -> Iterator[Float32]:
        """Yield each batch's mel frames. One more step on each side fills their windows."""
        features = self._model.features
        mel, hop = features.mel_extractor, features.layout.hop
        assert mel
        bounds = [(max(0, int(batch[0]) - 1), int(batch[-1]) + 2) for batch in batches]
        spans = [
            (features.get_step_onsets(start), features.get_step_onsets(stop))
            for start, stop in bounds
        ]
        excerpts = iter_intervals(recording.audio, spans, mel.sample_rate, mel.accepts_int16)
        for batch, (start, _), (_, samples) in zip(batches, bounds, excerpts, strict=True):
            frames = (
                mel.transform_batch([samples])[0] if len(samples) else np.empty((0, 0), np.float32)
            )
            frames = frames[(batch[0] - start) * hop :]
            if len(frames) < (len(batch) - 1) * hop + 1:
                raise AudioError(recording, "it is shorter than when it was indexed")
            yield frames if batch[-1] + 1 == step_count else frames[: len(batch) * hop]


def _add_context(steps: Int64, blocks_per_step: int, step_count: int) -> Int64:
    """Return all the steps that the localizer needs for these triggers."""
    before = -(-CONTEXT_BLOCKS_BEFORE // blocks_per_step)
    after = -(-CONTEXT_BLOCKS_AFTER // blocks_per_step)
    starts = np.bincount(np.maximum(steps - before, 0), minlength=step_count)
    stops = np.bincount(steps + after + 1, minlength=step_count)[:step_count]
    return np.flatnonzero(np.cumsum(starts - stops))
