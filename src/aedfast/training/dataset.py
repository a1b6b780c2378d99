"""The training examples, and the one place that decides what their labels mean.

A *ternary label* is 1 where a class is present, -1 where it is absent and 0 where that is unknown.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from os import PathLike
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from aedfast.audio.discovery import check_recordings
from aedfast.exceptions import InputError
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.features.fitting import InputRecording
from aedfast.labels.annotations import (
    ANY_CLASS,
    WHOLE_RECORDING,
    Labels,
    UncheckedIntervals,
    covers_recording,
    get_unchecked_intervals,
    invert_intervals,
    merge_intervals,
    normalize_unchecked,
)
from aedfast.labels.class_names import get_name_key, map_to_canonical_names
from aedfast.types import Event, Float32, Float64, Mask

type TernaryLabels = NDArray[np.int8]

POINT_RADIUS_SECONDS = 10.0  # The sound of a point label may extend this far on each side.


class BackgroundInterval(NamedTuple):
    background_index: int
    onset: float
    offset: float


@dataclass(frozen=True, eq=False)
class Example(InputRecording):
    """One recording and its labels.

    Attributes
    ----------
    tags
        The classes that are present, including those of ``events``.
    events
        None if no label of the recording has times.
    group
        Examples of one group stay on the same side of every split.
    kind
        Only "user" examples count in reported figures. "synthetic" ones train only the classifier.
    partially_annotated
        Classes whose unchecked intervals were estimated, and not given by the user.
    background
        The interval that a "mixture" was mixed into.
    """

    events: tuple[Event, ...] | None = None
    unchecked: UncheckedIntervals = field(default_factory=dict)
    group: Any = None
    kind: Literal["user", "background", "mixture", "synthetic"] = "user"
    partially_annotated: frozenset[str] = frozenset()
    background: BackgroundInterval | None = None

    @property
    def is_user_provided(self) -> bool:
        return self.kind == "user"

    @property
    def name(self) -> str:
        is_path = isinstance(self.audio, str | PathLike)
        return str(self.audio) if is_path else f"recording {self.index}"

    @property
    def has_durations(self) -> bool:
        """Whether any event is an interval, and not a point."""
        return any(event.onset < event.offset for event in self.events or ())

    @property
    def has_real_negatives(self) -> bool:
        """Whether some of it is recorded audio that is known to be without the classes."""
        if self.kind == "synthetic":
            return False
        if self.unchecked:
            return any(map(invert_intervals, self.unchecked.values()))
        return self.has_durations or not self.tags

    def get_recording_labels(self, classes: Sequence[str]) -> TernaryLabels:
        """Return one ternary label per class, for the recording as a whole."""
        labels = np.array([1 if name in self.tags else -1 for name in classes], np.int8)
        for column in np.flatnonzero(labels < 0).tolist() if self.unchecked else ():
            intervals = get_unchecked_intervals(self.unchecked, classes[column])
            if intervals and not covers_recording(invert_intervals(intervals), self.seconds):
                labels[column] = 0
        return labels

    def compute_ternary_labels(
        self, classes: Sequence[str], onsets: Float64, offsets: Float64, guard_seconds: float = 0
    ) -> TernaryLabels:
        """Return labels shaped (intervals, classes), for sorted and disjoint time intervals.

        An interval is positive if it overlaps an event. It is unknown if it is mostly unchecked,
        within ``guard_seconds`` of an event, near a point label, or in a recording whose tag has no
        times. Otherwise it is negative.
        """
        columns = {name: column for column, name in enumerate(classes)}
        events = [event for event in self.events or () if event.label in columns]
        untimed = self.tags - {event.label for event in events}
        labels = np.full((len(onsets), len(classes)), -1, np.int8)

        def assign_label(name: str, onset: float, offset: float, label: int) -> None:
            start, stop = offsets.searchsorted(onset, "right"), onsets.searchsorted(offset)
            labels[start:stop, columns[name]] = label

        step_seconds = float(np.min(offsets - onsets, initial=math.inf))
        for name in classes if self.unchecked else untimed & columns.keys():
            intervals = get_unchecked_intervals(self.unchecked, name)
            if intervals or name in untimed:
                labels[:, columns[name]] = 0
                for onset, offset in invert_intervals(intervals or [WHOLE_RECORDING]):
                    inset = min(step_seconds, offset - onset, self.seconds) / 2 - 1e-9
                    assign_label(name, onset + inset, offset - inset, -1)
        for onset, offset, name, _ in events:
            radius = guard_seconds if onset < offset else POINT_RADIUS_SECONDS
            assign_label(name, onset - radius, offset + radius, 0)
        for onset, offset, name, _ in events:
            if onset < offset:
                assign_label(name, onset, offset, 1)
        return labels


@dataclass(frozen=True, eq=False)
class ExampleFeatures:
    """An example with the features of its non-silent steps.

    ``frames`` are its mel energies, if it may train the localizer. ``augmented_rows`` are the rows
    of randomly transformed copies of the whole recording.
    """

    example: Example
    rows: Float32
    is_non_silent: Mask
    frames: Float32 | None = None
    augmented_rows: tuple[Float32, ...] = ()

    def get_step_times(self, features: SegmentFeatureExtractor) -> tuple[Float64, Float64]:
        """Return the onset and offset of each row's step. The recording's last offset is inf."""
        steps = np.flatnonzero(self.is_non_silent)
        offsets = np.where(
            steps + 1 < len(self.is_non_silent), features.get_step_onsets(steps + 1), np.inf
        )
        return features.get_step_onsets(steps), offsets

    def compute_step_labels(
        self, classes: Sequence[str], features: SegmentFeatureExtractor
    ) -> TernaryLabels:
        """Label each row. A segment that includes an event outside its own step is unknown."""
        guard_seconds = (
            (features.layout.length / features.layout.hop - 1) / 2 * features.step_seconds
        )
        onsets, offsets = self.get_step_times(features)
        return self.example.compute_ternary_labels(classes, onsets, offsets, guard_seconds)

    def mark_unchecked(
        self, name: str, is_unknown: Mask, features: SegmentFeatureExtractor
    ) -> Self:
        """Return a copy in which the class is also unchecked during the flagged rows."""
        example, (onsets, offsets) = self.example, self.get_step_times(features)
        edges = np.flatnonzero(np.diff(is_unknown, prepend=False, append=False))
        added = zip(onsets[edges[::2]].tolist(), offsets[edges[1::2] - 1].tolist(), strict=True)
        intervals = merge_intervals([*get_unchecked_intervals(example.unchecked, name), *added])
        events = example.events if is_unknown.all() else example.events or ()
        example = replace(example, events=events, unchecked={**example.unchecked, name: intervals})
        return replace(self, example=example)


def find_constant_runs(labels: NDArray[Any]) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each run of equal rows."""
    changes = np.flatnonzero((labels[1:] != labels[:-1]).any(1)) + 1
    return pairwise([0, *changes.tolist(), len(labels)])


def make_examples(
    recordings: Labels | Iterable[Any],
    tags: Iterable[Any] | None = None,
    events: Iterable[Any] | None = None,
    unchecked: Iterable[Any] | None = None,
    groups: Iterable[Any] | None = None,
    known_classes: Sequence[str] = (),
) -> list[Example]:
    """Validate the arguments of ``Detector.fit``, and give each class one spelling."""
    if isinstance(recordings, Labels):
        if any(column is not None for column in (tags, events, unchecked)):
            raise InputError("Labels hold the tags, events and unchecked classes; give them once")
        tags, events, unchecked = recordings.tags, recordings.events, recordings.unchecked
        groups = recordings.groups if groups is None else groups
        recordings = recordings.paths
    if not (count := len(recordings := list(check_recordings(recordings)))):
        raise InputError("there are no recordings to learn from")
    if tags is None:
        raise InputError("give Labels, or recordings and their tags")
    rows = zip(
        recordings,
        map(_parse_tags, _check_column(tags, "tags", count)),
        map(_parse_events, _check_column(events, "events", count)),
        map(normalize_unchecked, _check_column(unchecked, "unchecked", count)),
        _check_column(groups, "groups", count),
        strict=True,
    )
    examples, names = [], list(known_classes)
    for index, (audio, row_tags, row_events, row_unchecked, group) in enumerate(rows):
        row_tags += [event.label for event in row_events or ()]
        names += [*row_tags, *(name for name in row_unchecked if name != ANY_CLASS)]
        is_partly_checked = any(map(invert_intervals, row_unchecked.values()))
        row_events = row_events or () if is_partly_checked else row_events
        group = ("recording", index) if _is_missing(group) else ("group", group)
        examples.append(
            Example(audio, frozenset(row_tags), row_events, row_unchecked, group, index=index)
        )
    known_by_key = {get_name_key(name): name for name in known_classes}
    spellings = {ANY_CLASS: ANY_CLASS} | {
        name: known_by_key.get(get_name_key(name), canonical)
        for name, canonical in map_to_canonical_names(names).items()
    }
    return [_rename_classes(example, spellings) for example in examples]


def _rename_classes(example: Example, spellings: dict[str, str]) -> Example:
    if all(spellings[name] == name for name in chain(example.tags, example.unchecked)):
        return example
    events = example.events and tuple(e._replace(label=spellings[e.label]) for e in example.events)
    unchecked = {spellings[name]: intervals for name, intervals in example.unchecked.items()}
    tags = frozenset(spellings[name] for name in example.tags)
    return replace(example, tags=tags, events=events, unchecked=unchecked)


def _check_column(values: Iterable[Any] | None, name: str, count: int) -> list[Any]:
    if values is None:
        return [None] * count
    if isinstance(values, str | dict) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list with one entry per recording, got {values!r:.60}")
    column = list(values)
    if len(column) != count:
        raise InputError(f"{name} has {len(column)} entries for {count} recordings")
    return column


def _is_missing(value: Any) -> bool:
    """pandas reads an empty cell as NaN."""
    return value is None or value != value or value == ""


def _parse_tags(value: Any) -> list[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    names = [name for name in names if not _is_missing(name)]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"each entry of tags must be a name or a list of names, got {value!r:.60}")
    return [str(name) for name in names if name.strip()]


def _parse_events(values: Iterable[Any] | None) -> tuple[Event, ...] | None:
    if values is None:
        return None
    try:
        events = [
            event if isinstance(event, Event) else Event(float(event[0]), float(event[1]), event[2])
            for event in values
        ]
    except IndexError, TypeError, ValueError:
        raise InputError(
            f"each entry of events must be None or a list of Event, got {values!r:.60}"
        ) from None
    for event in events:
        has_label = isinstance(event.label, str) and event.label.strip()
        if not (has_label and 0 <= event.onset <= event.offset < math.inf):
            raise InputError(f"an event needs a label and 0 <= onset <= offset, got {event}")
    return tuple(events)
