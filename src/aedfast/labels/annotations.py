"""The label types, and merging the annotations of several sources into ``Labels``."""

import math
import warnings
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress, repeat, starmap
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from aedfast.exceptions import AedfastWarning, InputError, LabelError
from aedfast.labels.class_names import map_to_canonical_names
from aedfast.labels.tables import format_list
from aedfast.types import Event, Interval

ANY_CLASS = "?"
WHOLE_RECORDING = (0.0, math.inf)
DURATION_TOLERANCE_SECONDS = (
    0.02  # seconds by which intervals may fall short and still cover a recording
)

type UncheckedIntervals = Mapping[str, Sequence[Interval]]
"""The sorted, disjoint intervals of one recording in which each class was not checked.

The key ``ANY_CLASS`` is the default for classes that have no key. Without it, such classes were
checked throughout. A class is present during its events, unknown in the rest of its unchecked
intervals, and absent elsewhere. A tag without events is present at an unknown time: within its
unchecked intervals if it has any, and otherwise anywhere in the recording.
"""

BACKGROUND = "_background"
NEGATIVE_LABELS = frozenset({BACKGROUND, "nocall"})
IMPLICIT_NAME = ""
"""The recording name in a label file that has no file column, and is named after its recording."""

# How R, pandas, databases and people write an empty cell.
MISSING_VALUES = frozenset({"", "-", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null"})

type Band = tuple[float, float] | tuple[()]
"""An annotation's lower and upper frequency in Hz, or an empty tuple."""

type AnnotationTuple = tuple[str, bool | None, float | None, float | None, float, Band]
"""The fields of an ``Annotation``. The garbage collector tracks named tuples, but not these."""

type DefaultPresence = Literal["absent", "presumed absent", "unknown"]


class Annotation(NamedTuple):
    """The presence of one class in one recording. Every label format is parsed into these.

    ``present`` is None if unknown. Without times, the annotation covers the whole recording.
    ``ANY_CLASS`` as the label of an absent or unknown annotation means every class.
    """

    label: str
    present: bool | None = True
    onset: float | None = None
    offset: float | None = None
    score: float = 1.0
    band: Band = ()


def normalize_unchecked(value: Any) -> UncheckedIntervals:
    """Validate one recording's entry of ``unchecked``, and return it as a mapping.

    ``value`` is a mapping, or the class names that are unchecked in the whole recording.
    None, NaN and blank names are ignored, since pandas produces them for empty cells.
    """
    message = (
        "each entry of unchecked must be a class name, a list of names, or a dict from names to "
        f"lists of (onset, offset) with 0 <= onset <= offset, got {value!r:.60}"
    )
    if not isinstance(value, Mapping):
        names = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        names = [name for name in names if name is not None and name == name]
        if not all(isinstance(name, str) for name in names):
            raise InputError(message)
        return {str(name): [WHOLE_RECORDING] for name in names if name.strip()}
    try:
        is_valid = all(isinstance(name, str) for name in value) and all(
            0 <= onset <= offset for onset, offset in chain.from_iterable(value.values())
        )
    except TypeError, ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(message)
    return {name: merge_intervals(intervals) for name, intervals in value.items()}


def get_unchecked_intervals(unchecked: UncheckedIntervals, name: str) -> Sequence[Interval]:
    """Return the intervals in which the class ``name`` was not checked."""
    return unchecked.get(name, unchecked.get(ANY_CLASS, ()))


def merge_intervals(intervals: Iterable[Interval]) -> list[Interval]:
    """Return the union of ``intervals``, sorted and disjoint."""
    merged: list[Interval] = []
    for onset, offset in sorted(map(tuple, intervals)):
        if merged and onset <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(offset, merged[-1][1])
        else:
            merged.append((onset, offset))
    return merged


def invert_intervals(intervals: Iterable[Interval]) -> list[Interval]:
    """Return the complement of ``intervals`` between 0 and infinity."""
    edges = [0.0, *chain.from_iterable(merge_intervals(intervals)), math.inf]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return [(onset, offset) for onset, offset in gaps if onset < offset]


def covers_recording(intervals: Sequence[Interval], seconds: float) -> bool:
    """Return whether disjoint ``intervals`` cover a recording that lasts ``seconds``."""
    covered = sum(min(offset, seconds) - min(onset, seconds) for onset, offset in intervals)
    return covered > max(seconds - DURATION_TOLERANCE_SECONDS, 0)


@dataclass(frozen=True, repr=False)
class Labels:
    """The merged labels of a set of recordings, as ``read_labels`` returns them.

    Index it with a slice, an index array or a boolean mask to select recordings.

    Attributes
    ----------
    paths
        The labelled recordings. The next five lists have one entry for each.
    tags
        The classes that are present.
    events
        The timed events in seconds, or None for a recording without timed labels.
    unchecked
        A dict from each class to the (onset, offset) intervals, in seconds, in which it was not
        checked. The key ``"?"`` applies to all classes that have no key. At any other time, a class
        is absent outside its events, unless it is a tag that has no events.
    groups, folds
        Each recording's group and fold, or None if the labels have none.
    unlabelled
        The recordings that were found but that the labels do not mention.
    """

    paths: list[Path]
    tags: list[list[str]]
    events: list[list[Event] | None]
    unchecked: list[UncheckedIntervals]
    groups: list[str] | None
    folds: list[str] | None
    unlabelled: list[Path]

    __iter__ = None  # otherwise __getitem__ would make Labels pass for a list of recordings

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, key: slice | ArrayLike) -> Self:
        """Select recordings by a slice, an index array or a boolean mask. Drops ``unlabelled``."""
        selector: Any = key
        indices = np.atleast_1d(np.arange(len(self))[selector]).tolist()

        def select_rows(column: list[Any]) -> list[Any]:
            return [column[index] for index in indices]

        return type(self)(
            select_rows(self.paths),
            select_rows(self.tags),
            select_rows(self.events),
            select_rows(self.unchecked),
            self.groups and select_rows(self.groups),
            self.folds and select_rows(self.folds),
            unlabelled=[],
        )

    def __repr__(self) -> str:
        n_classes = len(set(chain.from_iterable(self.tags)))
        n_events = sum(len(events or ()) for events in self.events)
        return (
            f"<Labels: n_recordings={len(self)}, n_classes={n_classes}, n_events={n_events}, "
            f"n_unlabelled={len(self.unlabelled)}>"
        )


@dataclass(slots=True)
class Entry:
    """One source's annotations of one recording, with class names as written.

    ``default`` applies to whatever is not annotated: "absent" for tags and events, and "unknown"
    for verdicts. A table with a column per class uses "presumed absent", which another source's
    "not checked" overrides. ``is_timed`` says that the source gives times for its events.
    ``is_metadata`` marks a row of a table that has no label, time or presence column.
    """

    annotations: list[AnnotationTuple] = field(default_factory=list)
    default: DefaultPresence = "absent"
    is_timed: bool = False
    fold: str | None = None
    group: str | None = None
    is_metadata: bool = False

    @property
    def events(self) -> list[Event] | None:
        return extract_events(self.annotations) if self.is_timed else None

    def set_partition(self, role: str, value: str | None, location: str) -> None:
        """Set ``fold`` or ``group``, which must be equal in all rows of one recording."""
        previous = getattr(self, role)
        if previous and value and previous != value:
            raise LabelError(
                f"{location} is in {role} {value!r}, but its recording is in {previous!r}"
            )
        if not previous and value is not None:
            setattr(self, role, value)


def extract_events(
    annotations: Iterable[AnnotationTuple], sort: Callable[[list[Any]], Iterable[Any]] = iter
) -> list[Event]:
    """Return the timed, present annotations. ``sort`` gets plain tuples, which compare faster."""
    rows = [
        (onset, offset, label, score) + band  # noqa: RUF005 - unpacking is slower
        for label, present, onset, offset, score, band in annotations
        if present and onset is not None
    ]
    if max(map(len, rows), default=0) > len(Event._fields):
        return [*starmap(Event, sort(rows))]
    return [*map(tuple.__new__, repeat(Event), sort(rows))]


def is_class(label: str) -> bool:
    """Return whether ``label`` is neither a missing value nor a name for negatives."""
    return label not in MISSING_VALUES and label.casefold() not in NEGATIVE_LABELS


def convert_verdicts_to_labels(verdicts: Mapping[Any, Iterable[Annotation]]) -> Labels:
    """Convert each recording's annotations to labels in which everything else is unchecked."""
    entries = [[Entry([*rows], "unknown", is_timed=True)] for rows in verdicts.values()]
    return merge_entries([*verdicts], entries)


def merge_entries(
    paths: list[Path], entry_lists: Sequence[Sequence[Entry]], unlabelled: Iterable[Path] = ()
) -> Labels:
    """Merge each recording's entries, of which there is one from each source that names it."""
    name_sets = [{*map(itemgetter(0), _join_annotations(entries))} for entries in entry_lists]
    spellings = map_to_canonical_names(chain.from_iterable(name_sets))
    variants = {name for name, canonical in spellings.items() if name != canonical}
    classes = {*spellings.values()} - {ANY_CLASS}
    labels = Labels(paths, [], [], [], None, None, [*unlabelled])
    conflicts: list[str] = []
    get_label, get_presence, is_timed = itemgetter(0), itemgetter(1), attrgetter("is_timed")
    for path, entries, names in zip(paths, entry_lists, name_sets, strict=True):
        if not variants.isdisjoint(names):
            entries = [_rename_classes(entry, spellings) for entry in entries]
            names = {spellings[name] for name in names}
        annotations = _join_annotations(entries)
        presences = [*map(get_presence, annotations)]
        is_all_present = all(presences)
        tags = names if is_all_present else {*compress(map(get_label, annotations), presences)}
        events = None
        if any(map(is_timed, entries)):
            events = extract_events(annotations, _sort_unique if len(entries) > 1 else sorted)
        unchecked: UncheckedIntervals = {}
        # One exhaustive source checks everything if it has only presences, or each class once.
        is_consistent = is_all_present or (
            None not in presences and len(presences) == len(names - {ANY_CLASS})
        )
        if len(entries) > 1 or entries[0].default == "unknown" or not is_consistent:
            unchecked = _find_unchecked_intervals(entries, tags, events or [], classes)
            disputed = _find_conflicts(annotations, tags, events or [])
            conflicts += [f"{name} in {path}" for name in disputed]
        labels.tags.append(sorted(tags))
        labels.events.append(events)
        labels.unchecked.append(unchecked)
    if conflicts:
        message = (
            f"marked both present and absent, and taken as present: {format_list(conflicts, 5)}"
        )
        warnings.warn(message, AedfastWarning, stacklevel=4)
    groups, folds = (_merge_partitions(role, paths, entry_lists) for role in ("group", "fold"))
    # A recording without a group is its own group.
    groups = groups and [group or str(path) for group, path in zip(groups, paths, strict=True)]
    return replace(labels, groups=groups, folds=folds)


def _join_annotations(entries: Sequence[Entry]) -> Sequence[AnnotationTuple]:
    if len(entries) == 1:
        return entries[0].annotations
    return [annotation for entry in entries for annotation in entry.annotations]


def _sort_unique(rows: list[Any]) -> list[Any]:
    """Sort the rows. Of those that differ only in their band, one that has a band is kept."""
    return [*{row[:4]: row for row in sorted(rows)}.values()]


def _rename_classes(entry: Entry, spellings: dict[str, str]) -> Entry:
    return replace(entry, annotations=[(spellings[row[0]], *row[1:]) for row in entry.annotations])


def _merge_partitions(
    role: str, paths: list[Path], entry_lists: Sequence[Sequence[Entry]]
) -> list[str] | None:
    """Return each recording's ``group`` or ``fold``, or None if no source gives any."""
    if not any(map(attrgetter(role), chain.from_iterable(entry_lists))):
        return None
    for path, (first, *others) in zip(paths, entry_lists, strict=True):
        for entry in others:
            first.set_partition(role, getattr(entry, role), f"a row for {path}")
    values = [getattr(entries[0], role) or "" for entries in entry_lists]
    # "North" and "north" are one site, which must not be on both sides of a split.
    return [*map(map_to_canonical_names(values).__getitem__, values)]


def _collect_intervals(
    annotations: Iterable[AnnotationTuple], presence: bool | None
) -> dict[str, list[Interval]]:
    """Return, by class, the intervals of the annotations whose ``present`` is ``presence``."""
    intervals = defaultdict(list)
    for label, present, onset, offset, _, _ in annotations:
        if present == presence:
            intervals[label].append(
                WHOLE_RECORDING if onset is None or offset is None else (onset, offset)
            )
    return intervals


def _get_class_intervals(intervals: dict[str, list[Interval]], name: str) -> list[Interval]:
    return [*intervals.get(name, ()), *intervals.get(ANY_CLASS, ())]


def _find_unchecked_intervals(
    entries: Sequence[Entry], tags: set[str], events: list[Event], classes: set[str]
) -> UncheckedIntervals:
    """Return the intervals in which neither an annotation nor a source's default gives absence."""
    absent = _collect_intervals(_join_annotations(entries), False)
    unknown_by_entry = [_collect_intervals(entry.annotations, None) for entry in entries]
    timed_tags = {event.label for event in events}

    def find_intervals(name: str) -> list[Interval]:
        checked = _get_class_intervals(absent, name)
        if name in tags:  # a tag overrides an absence from the whole recording
            checked = [interval for interval in checked if interval != WHOLE_RECORDING]
        unknown = [_get_class_intervals(intervals, name) for intervals in unknown_by_entry]
        for entry, unknown_intervals in zip(entries, unknown, strict=True):
            # A default does not apply to a tag for which its source has no times.
            applies = name not in tags or (entry.is_timed and name in timed_tags)
            is_presumed = entry.default == "presumed absent" and not any(unknown)
            if applies and (entry.default == "absent" or is_presumed):
                checked += invert_intervals(unknown_intervals)
        return invert_intervals(checked)

    default = find_intervals(ANY_CLASS)
    names = {*tags, *absent, *chain(*unknown_by_entry), ANY_CLASS}
    unchecked = {name: [*default] for name in sorted(classes) if default}
    unchecked |= {name: find_intervals(name) for name in sorted(names)}
    for name in tags - timed_tags:  # without a key, such a tag is present anywhere
        if unchecked[name] == [WHOLE_RECORDING] and default in ([], [WHOLE_RECORDING]):
            del unchecked[name]
    return {name: intervals for name, intervals in unchecked.items() if intervals or default}


def _find_conflicts(
    annotations: Sequence[AnnotationTuple], tags: set[str], events: list[Event]
) -> list[str]:
    """Return the tags that are annotated as absent throughout, or around one of their events."""
    absent = _collect_intervals(annotations, False)
    by_class = {name: merge_intervals(_get_class_intervals(absent, name)) for name in tags}
    conflicts = {name for name in tags if WHOLE_RECORDING in by_class[name]}
    for onset, offset, label, _ in events if absent else ():
        n_before = bisect(by_class[label], (onset, math.inf))
        if n_before and offset <= by_class[label][n_before - 1][1] > onset:
            conflicts.add(label)
    return sorted(conflicts)
