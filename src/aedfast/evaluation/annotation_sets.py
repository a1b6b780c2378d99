"""Converting predictions and references to one form, and pairing their recordings."""

import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from aedfast.audio.discovery import AudioFile, InputPaths, make_path_absolute
from aedfast.exceptions import AedfastWarning, AudioError, InputError, LabelError
from aedfast.labels.annotations import Labels
from aedfast.labels.columns import TableOptions
from aedfast.labels.matching import AudioIndex
from aedfast.labels.reader import load_labels, load_labels_by_name
from aedfast.labels.tables import format_list
from aedfast.output.reader import read_results
from aedfast.types import Analysis, Float64, Int64, Mask

UNNAMED = ""


@dataclass
class AnnotationSet:
    """The predictions or the reference of an evaluation. Lists have one entry per recording.

    ``names`` is None if recordings are identified by order. ``columns`` names the classes of
    ``scores`` and ``tagged``. ``complete`` predictions name every analysed recording, whereas a
    plain event list omits those without events. ``unlabelled`` is audio that was found without
    labels. With ``assume_empty``, a recording that a reference omits has no events.
    """

    tags: Sequence[Iterable[str]]
    events: Sequence[Sequence[Any] | None]
    unchecked: Sequence[Iterable[str]] = ()
    names: Sequence[str] | None = None
    columns: Sequence[str] | None = None
    scores: Float64 | None = None
    tagged: Mask | None = None
    seconds: Mapping[int, float] = field(default_factory=dict)
    failed: Sequence[int] = ()
    complete: bool = False
    has_audio: bool = False
    unlabelled: Sequence[str] = ()
    assume_empty: bool = False

    def __len__(self) -> int:
        return len(self.events)

    @property
    def is_timed(self) -> bool:
        return not self.events or any(entry is not None for entry in self.events)


def read_predictions(source: Any) -> AnnotationSet:
    if hasattr(source, "to_csv"):
        return _read_data_frame(source, read_predictions)
    if not isinstance(source, str | PathLike):
        return _convert_values(source, "predictions")
    results = read_results(source)
    n, n_failed = len(results.names), len(results.failed)
    scores = results.scores
    events: list[Any] = [None] * n if results.events is None else results.events
    return AnnotationSet(
        tags=[()] * (n + n_failed),
        events=[*events, *[None] * n_failed],
        names=[*results.names, *results.failed],
        columns=None if scores is None else results.classes,
        scores=None if scores is None else np.pad(scores, ((0, n_failed), (0, 0))),
        seconds={
            i: results.seconds[x] for i, x in enumerate(results.names) if x in results.seconds
        },
        failed=range(n, n + n_failed),
        complete=scores is not None or bool(results.seconds),
    )


def read_reference(source: Any, assume_empty: bool = False) -> AnnotationSet:
    if hasattr(source, "to_csv"):
        reference = _read_data_frame(source, read_reference)
    elif isinstance(source, str | PathLike):
        reference = read_reference_files(source, None, TableOptions())
    else:
        reference = (
            source if isinstance(source, AnnotationSet) else _convert_values(source, "reference")
        )
    if not assume_empty:
        return reference
    n_added = len(reference.unlabelled)
    return replace(
        reference,
        tags=[*reference.tags, *[()] * n_added],
        events=[*reference.events, *[() if reference.is_timed else None] * n_added],
        names=reference.names and [*reference.names, *reference.unlabelled],
        unlabelled=(),
        assume_empty=True,
    )


def read_reference_files(
    source: InputPaths, audio: InputPaths | None, options: TableOptions
) -> AnnotationSet:
    """Read label sources as a reference. ``audio`` is optional."""
    if audio is not None:
        return _convert_labels(load_labels(source, audio, options))
    labels, has_audio = load_labels_by_name(source, options)
    return replace(_convert_labels(labels), has_audio=has_audio)


def _read_data_frame(frame: Any, read: Any) -> AnnotationSet:
    """Read a data frame through a temporary file, so that the table parser infers its columns."""
    with tempfile.TemporaryDirectory(prefix="aedfast-") as directory:
        path = Path(directory, "the data frame.tsv")
        has_named_index = frame.index.dtype.kind not in "iu"
        frame.to_csv(path, sep="\t", index=has_named_index, index_label="filename")
        listing: AnnotationSet = read(path)
        return listing


def _convert_labels(labels: Labels) -> AnnotationSet:
    return AnnotationSet(
        labels.tags,
        labels.events,
        labels.unchecked,
        [*map(str, labels.paths)],
        has_audio=True,
        unlabelled=[*map(str, labels.unlabelled)],
    )


def _convert_values(source: Any, role: str) -> AnnotationSet:
    if isinstance(source, Labels):
        return _convert_labels(source)
    if isinstance(source, Analysis):
        source = [source]
    if not isinstance(source, Iterable):
        raise InputError(f"{role} must be a file, a list, a dict or a matrix, got {source!r:.60}")
    if isinstance(source, np.ndarray) and source.dtype.kind in "biuf":
        return _convert_matrix(source, role)
    entries = list(source.values() if isinstance(source, Mapping) else source)
    names = [str(name) for name in source] if isinstance(source, Mapping) else None
    if names is None and (not entries or _is_event(entries[0])):
        entries, names = [entries], [UNNAMED]
    if any(isinstance(entry, Analysis | AudioError) for entry in entries):
        listing = _convert_analyses(entries)
    elif any(isinstance(entry, Mapping) for entry in entries):
        listing = _convert_score_dicts(entries, role)
    elif entries and _is_numeric_row(entries[0]):
        listing = _convert_matrix(entries, role)
    else:
        listing = _convert_lists(entries, role)
    listing.names = names
    return listing


def _is_event(value: Any) -> bool:
    is_row = isinstance(value, tuple | list) and len(value) in (3, 4)
    return is_row and isinstance(value[0], Real) and isinstance(value[2], str)


def _is_numeric_row(value: Any) -> bool:
    is_row = isinstance(value, tuple | list | np.ndarray) and len(value) > 0
    return is_row and all(isinstance(entry, Real | np.bool_) for entry in value)


def _convert_matrix(rows: Any, role: str) -> AnnotationSet:
    try:
        scores = np.array(rows, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{role} is not a matrix of numbers: {error}") from None
    if scores.ndim != 2:
        raise InputError(f"{role} must be shaped (recordings, classes), got {scores.shape}")
    return AnnotationSet([()] * len(scores), [None] * len(scores), scores=scores, complete=True)


def _convert_score_dicts(entries: list[Any], role: str) -> AnnotationSet:
    if not all(
        isinstance(entry, Mapping) and entry.keys() == entries[0].keys() for entry in entries
    ):
        raise InputError(f"each recording of {role} needs a value for the same classes")
    listing = _convert_matrix([[entry[name] for name in entries[0]] for entry in entries], role)
    listing.columns = list(entries[0])
    return listing


def _convert_analyses(entries: list[Any]) -> AnnotationSet:
    analyses = {i: entry for i, entry in enumerate(entries) if not isinstance(entry, AudioError)}
    if not analyses:
        raise entries[0]
    if not all(isinstance(entry, Analysis) for entry in analyses.values()):
        raise InputError("the results of Detector.scan cannot be mixed with other predictions")
    first = next(iter(analyses.values()))
    padded = [analyses.get(i, first) for i in range(len(entries))]
    return AnnotationSet(
        tags=[()] * len(entries),
        events=[analyses[i].events if i in analyses else None for i in range(len(entries))],
        columns=first.timeline and first.timeline.classes,
        scores=np.array([entry.probabilities for entry in padded]),
        tagged=np.array([entry.tagged for entry in padded]),
        seconds={i: entry.seconds for i, entry in analyses.items()},
        failed=[i for i in range(len(entries)) if i not in analyses],
        complete=True,
    )


def _convert_lists(entries: list[Any], role: str) -> AnnotationSet:
    tags: list[Any] = []
    events: list[Any] = []
    for entry in entries:
        items = [entry] if isinstance(entry, str) else entry
        if not isinstance(items, Iterable):
            raise InputError(
                f"each entry of {role} must be a list of tags or of events, got {entry!r:.60}"
            )
        items = items if isinstance(items, list) else list(items)
        is_tags = bool(items) and isinstance(items[0], str)
        tags.append(items if is_tags else ())
        events.append(None if is_tags else items)
    if any(tags) and not any(events):
        events = [None] * len(entries)
    return AnnotationSet(tags, events)


_LEFT_OUT_MESSAGES = {
    "failed": ("could not be read", ""),
    "not_analysed": ("have no predictions", ""),
    "not_labelled": ("are not in the reference", "; if they have no events, pass --assume-empty"),
}


class RowMapping:
    """Each side's row indices in a comparison, with -1 for a recording that is left out."""

    def __init__(self, predictions: AnnotationSet, reference: AnnotationSet) -> None:
        matches = _match_recordings(predictions, reference)
        is_readable, is_matched = np.ones(len(predictions), bool), matches >= 0
        is_readable[list(predictions.failed)] = False
        is_in_reference = np.zeros(len(predictions), bool)
        is_in_reference[matches[is_matched]] = True
        is_included = is_readable & (is_in_reference | reference.assume_empty)
        is_unpredicted = ~is_matched
        is_missed = is_unpredicted & (not predictions.complete)
        self.prediction_rows: Int64 = np.where(is_included, np.cumsum(is_included) - 1, -1)
        self.reference_rows: Int64 = np.where(
            is_missed, is_included.sum() + np.cumsum(is_missed) - 1, -1
        )
        self.reference_rows[is_matched] = self.prediction_rows[matches[is_matched]]
        self.count = int(is_included.sum() + is_missed.sum())
        if not self.count:
            raise InputError("there are no recordings to evaluate")
        self.left_out = {
            "failed": _get_names(predictions, ~is_readable),
            "not_analysed": _get_names(reference, is_unpredicted & ~is_missed),
            "not_labelled": _get_names(predictions, is_readable & ~is_included),
        }
        for key, names in self.left_out.items():
            warn_of_left_out(key, names)


def warn_of_left_out(key: str, names: Sequence[str]) -> None:
    """Warn of the recordings under ``key`` in an evaluation's ``left_out``."""
    cause, remedy = _LEFT_OUT_MESSAGES[key]
    if names:
        emit_warning(
            f"recordings that {cause} are left out ({len(names):,}): "
            f"{format_list(names, 3)}{remedy}"
        )


def _get_names(listing: AnnotationSet, mask: Mask) -> list[str]:
    return [
        listing.names[i] if listing.names else f"recording {i}"
        for i in np.flatnonzero(mask).tolist()
    ]


def _match_recordings(predictions: AnnotationSet, reference: AnnotationSet) -> Int64:
    """Return the index in ``predictions`` of each recording in ``reference``, or -1."""
    predicted_names, reference_names = predictions.names, reference.names
    if predicted_names == [UNNAMED] and not predictions.complete and predictions.events == [[]]:
        return -np.arange(len(reference)).clip(max=1)  # an empty list fits any number of recordings
    if (
        predicted_names is None
        or reference_names is None
        or [UNNAMED] in (predicted_names, reference_names)
    ):
        if len(predictions) != len(reference):
            raise InputError(
                f"the predictions have {len(predictions):,} recordings and the reference "
                f"{len(reference):,}. Without names on both sides, they are paired in order"
            )
        return np.arange(len(predictions))
    matches = match_names(reference_names, predicted_names)
    if (matches < 0).all() and predicted_names and reference_names:
        raise LabelError(
            "no recording is named on both sides: the predictions have "
            f"{format_list(predicted_names, 3)}, and the reference has "
            f"{format_list(reference_names, 3)}"
        )
    return matches


def match_names(queries: Sequence[str], candidates: Sequence[str]) -> Int64:
    """Return the index in ``candidates`` of each query, or -1. Leading directories may differ."""
    exact_indices = {name: i for i, name in enumerate(candidates)}
    matches = np.array([exact_indices.get(name, -1) for name in queries], np.int64)
    if -1 in matches:
        unmatched = sorted(set(range(len(candidates))).difference(matches.tolist()))
        index = AudioIndex([AudioFile(candidates[i], Path("/", candidates[i])) for i in unmatched])
        claimed_by: dict[int, str] = {}
        for query_index in np.flatnonzero(matches < 0).tolist():
            name = queries[query_index]
            match = index.find_index(name)
            if match is None:
                match = index.find_index(str(make_path_absolute(Path(name))))
            if match is None:
                continue
            matches[query_index] = unmatched[match]
            if claimed_by.setdefault(match, name) != name:
                raise LabelError(
                    f"{candidates[unmatched[match]]!r} could be {claimed_by[match]!r} or {name!r}; "
                    "give its directory too"
                )
    return matches


def emit_warning(message: str) -> None:
    warnings.warn(message, AedfastWarning, stacklevel=5)
