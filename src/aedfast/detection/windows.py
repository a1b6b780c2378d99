"""Scoring every window of an archive, in one pass for all classes.

A window's *margin* is its log-odds minus those of the model's threshold, so it is detected if its
margin is at least zero. If each recording is one window, the margin is that of its tag. Otherwise
it is that of the best event that overlaps the window. The margins go to a temporary file as 16-bit
codes, so memory depends on the number of recordings, and not on their duration.
"""

import math
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aedfast._parallel.mapping import OnError, Progress, map_recordings, skip_failures
from aedfast._utils.numerics import logit
from aedfast.audio.reader import probe_recording
from aedfast.detection.events import MIN_THRESHOLD
from aedfast.detection.hierarchy import ClassHierarchy
from aedfast.detection.model import MAX_LOGIT, Model
from aedfast.detection.streaming import Scanner
from aedfast.exceptions import AedfastWarning, AudioError, InputError
from aedfast.features.reading import open_inference_cache
from aedfast.types import Analysis, Float64, Int64, Recording

WINDOW_SECONDS = 5
TOLERANCE_SECONDS = 0.51  # A spreadsheet may have rounded a window's times.
CODES_PER_LOGIT = 256
MAX_CODE = 32_767

type Codes = NDArray[np.int16]


class FittedDetector(Protocol):
    """The attributes of a ``Detector`` that scoring needs."""

    model_: Model
    parents: Mapping[str, Sequence[str]] | None
    cache: Any
    scheduler: Any
    n_threads: int | None


def count_windows(seconds: float) -> int:
    """Return the number of equal windows into which a recording is divided."""
    return max(1, round(seconds / WINDOW_SECONDS))


def encode_margins(margins: ArrayLike) -> Codes:
    """Round down, so that a code is at least zero exactly if its margin is."""
    codes = np.floor(np.asarray(margins, np.float64) * CODES_PER_LOGIT)
    return np.asarray(codes.clip(-MAX_CODE, MAX_CODE), np.int16)


@dataclass(frozen=True, eq=False)
class ScoredArchive:
    """The readable recordings in order of name, and their codes, shaped (windows, classes).

    From a class's ``min_exact_codes`` up, a code is that of a score that ``tag`` or ``detect``
    reports. Lower codes only rank the windows.
    """

    names: list[str]
    durations: list[float]
    classes: Sequence[str]
    threshold_logits: Float64
    codes: Codes
    min_exact_codes: Codes

    @cached_property
    def starts(self) -> Int64:
        """Each recording's first window."""
        return np.cumsum([0, *map(count_windows, self.durations[:-1])])

    @cached_property
    def key(self) -> str:
        names = "\n".join(self.names).encode(errors="surrogateescape")
        return f"{zlib.crc32(names, zlib.crc32(self.starts)):08x}"

    @cached_property
    def _indices_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def get_window(self, index: int) -> tuple[str, float, float]:
        """Return a window's recording name, onset and offset."""
        recording = int(self.starts.searchsorted(index, "right")) - 1
        seconds, position = self.durations[recording], int(index - self.starts[recording])
        length = seconds / count_windows(seconds)
        return self.names[recording], position * length, (position + 1) * length

    def find_window(self, name: str, onset: float, offset: float) -> int | None:
        """Return the index of the window with these times, or None if the archive has none."""
        recording = self._indices_by_name.get(name.replace("\\", "/"))
        if recording is None:
            return None
        seconds = self.durations[recording]
        fraction = (onset + offset) / 2 / max(seconds, 1e-9)
        count = count_windows(seconds)
        index = int(self.starts[recording]) + int(min(max(fraction * count, 0), count - 1))
        _, start, stop = self.get_window(index)
        return index if max(abs(start - onset), abs(stop - offset)) <= TOLERANCE_SECONDS else None


@contextmanager
def score_archive(
    detector: FittedDetector,
    recordings: Mapping[str, Recording],
    classes: Sequence[str] | None = None,
    min_threshold: float = 1.0,
    progress: Progress | None = None,
    on_error: OnError | None = None,
) -> Iterator[ScoredArchive]:
    """Score ``recordings``, by name. Without ``on_error``, an unreadable one gives a warning.

    Events are found down to ``min_threshold``, where that is below the model's own threshold.
    """
    model, calibration = detector.model_, detector.model_.calibration
    # Each learned class has its own threshold, so parents are formed from margins, after the scan.
    hierarchy = ClassHierarchy(model.classes, detector.parents, classes)
    is_member = hierarchy.max_over_children(np.eye(len(model.classes), dtype=bool)).any(1)
    members = ClassHierarchy(model.classes, None, np.compress(is_member, model.classes).tolist())
    columns = [model.classes.index(name) for name in members.names]
    use_events = not _are_single_windows(recordings.values())
    tag_logits = logit(calibration.tag_thresholds).clip(-MAX_LOGIT, MAX_LOGIT)
    logits = calibration.event_logits if use_events else tag_logits
    min_threshold = max(min_threshold, MIN_THRESHOLD)
    thresholds = np.minimum(calibration.event_thresholds, min_threshold)
    min_margins = np.minimum(logit(np.array(min_threshold)) - logits, 0)
    cache = open_inference_cache(detector.cache, model.features)
    scanner = Scanner(model, members, thresholds, use_events, use_events, cache)
    results = map_recordings(
        scanner,
        [(recording, None) for recording in recordings.values()],
        "Scoring",
        progress,
        n_threads=detector.n_threads,
        scheduler=detector.scheduler,
    )
    all_names, names, durations = [*recordings], [], []
    with tempfile.TemporaryFile() as file:
        for index, analysis in skip_failures(results, on_error or _warn_of_failure):
            names.append(all_names[index])
            durations.append(analysis.seconds)
            for note in analysis.notes:
                warnings.warn(f"{names[-1]}: {note}", AedfastWarning, stacklevel=2)
            margins = np.zeros((count_windows(analysis.seconds), len(model.classes)))
            margins[:, columns] = (
                _compute_event_margins(analysis, logits[columns], min_margins[columns])
                if use_events
                else _compute_tag_margins(analysis, logits[columns])
            )
            file.write(encode_margins(hierarchy.max_over_children(margins)).tobytes())
        if not names:
            raise InputError(f"none of the {len(recordings):,} recordings could be read")
        file.flush()
        codes = np.memmap(file, np.int16, "r").reshape(-1, len(hierarchy.names))
        min_codes = encode_margins(np.where(use_events, min_margins, -np.inf))
        min_codes = hierarchy.max_over_children(min_codes)
        logits = hierarchy.max_over_children(logits)
        yield ScoredArchive(names, durations, hierarchy.names, logits, np.asarray(codes), min_codes)


def _warn_of_failure(_: int, error: AudioError) -> None:
    warnings.warn(f"left out of the sample: {error}", AedfastWarning, stacklevel=2)


def _are_single_windows(recordings: Iterable[Any]) -> bool:
    """Return False also if no header is readable, as when only a cluster can reach the files."""
    has_readable = False
    for recording in recordings:
        with suppress(AudioError):
            seconds = getattr(recording, "seconds", None) or probe_recording(recording).seconds
            if count_windows(seconds) > 1:
                return False
            has_readable = True
    return has_readable


def _compute_tag_margins(analysis: Analysis, threshold_logits: Float64) -> Float64:
    """An event tags its recording even if the recording's own score is below the threshold."""
    margins = analysis.margins - threshold_logits
    return np.where(analysis.tagged, margins.clip(0), margins.clip(None, -1e-9))


def _compute_event_margins(
    analysis: Analysis, threshold_logits: Float64, min_margins: Float64
) -> Float64:
    """A window without an event has the timeline's highest score, moved below every event's."""
    timeline, count = analysis.timeline, count_windows(analysis.seconds)
    assert timeline is not None
    length = max(analysis.seconds, 1e-9) / count
    first_steps = timeline.onsets.searchsorted(np.arange(count) * length, "right") - 1
    scores = np.maximum.reduceat(timeline.scores, first_steps.clip(0)).astype(np.float64)
    margins = min_margins - 1 / CODES_PER_LOGIT + np.log(scores.clip(1e-45))
    columns = {name: column for column, name in enumerate(timeline.classes)}
    event_logits = logit(np.array([event.score for event in analysis.events])).clip(None, MAX_LOGIT)
    for event, event_logit in zip(analysis.events, event_logits.tolist(), strict=True):
        column, first = columns[event.label], int(event.onset / length + 1e-9)
        windows = margins[first : math.ceil(event.offset / length - 1e-9), column]
        margin = max(event_logit - threshold_logits[column], min_margins[column])
        np.maximum(windows, margin, out=windows)
    return np.asarray(margins)
