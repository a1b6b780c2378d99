"""Reading results: aedfast's own with their status file, or another program's timed events."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from os import PathLike
from pathlib import Path

import numpy as np

from aedfast.audio.discovery import AudioFile
from aedfast.exceptions import LabelError
from aedfast.labels.annotations import Entry
from aedfast.labels.columns import TableOptions
from aedfast.labels.matching import iter_path_tails, normalize_path
from aedfast.labels.parser import add_path_to_label_errors, parse_entries
from aedfast.labels.reader import read_label_tables
from aedfast.labels.tables import TABLE_SUFFIXES, Row, read_rows
from aedfast.output.formats import CLOCK_HEADINGS, EVENT_FORMATS
from aedfast.output.writers import FAILED, get_status_path, make_output_stems, shorten_name
from aedfast.types import Event, Float64

_UNSPLIT_LABELS = TableOptions(separator="")  # a detection is of one class, which may have any name


@dataclass
class Results:
    """What ``tag`` or ``detect`` wrote.

    ``names`` are the recordings that were analysed, with or without events. ``tag`` gives
    ``scores``, shaped (names, classes), and ``detect`` gives ``events``, a list per name. The other
    is None. ``seconds`` and ``failed`` (name to cause) are empty without a status file.
    """

    names: list[str]
    classes: list[str]
    scores: Float64 | None = None
    events: list[list[Event]] | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def read_results(path: str | PathLike[str]) -> Results:
    """Read a table of scores or events, or a directory of event tables.

    A single table without file names gives the recording name ``""``.
    """
    path = Path(path)
    seconds, failed = _read_status(get_status_path(path))
    if path.is_dir():
        results, entries = None, [*_read_event_directory(path, [*seconds])]
    else:
        with add_path_to_label_errors(path):
            rows = read_rows(path)
            results = _parse_tag_scores([*filter(any, rows)])
        entries = [] if results else [*parse_entries(path, rows, _UNSPLIT_LABELS).items()]
    with add_path_to_label_errors(path):
        results = results or _collect_events(entries, [*seconds])
    results.seconds, results.failed = seconds, failed
    return results


def _parse_tag_scores(rows: list[Row]) -> Results | None:
    if len(rows) < 2 or rows[0][0].casefold() != "filename" or {"onset", "offset"} <= {*rows[0]}:
        return None
    if [*rows[0][-2:]] == CLOCK_HEADINGS:
        rows = [row[: len(rows[0]) - 2] for row in rows]
    try:
        scores = np.array([[float(cell.replace(",", ".")) for cell in row[1:]] for row in rows[1:]])
    except ValueError:
        return None
    if scores.shape[1] != len(rows[0]) - 1 or not np.isfinite(scores).all():
        raise LabelError("it needs a finite score under each class, in every row")
    return Results([row[0] for row in rows[1:]], [*rows[0][1:]], scores=scores)


def _read_event_directory(
    directory: Path, analyzed_names: list[str]
) -> Iterator[tuple[str, Entry]]:
    """Yield the entries of every table, each with the name of its recording."""
    stems = make_output_stems([AudioFile(name, Path(name)) for name in analyzed_names])
    suffixes = {form.suffix for form in EVENT_FORMATS.values()}
    recording_names = {
        shorten_name(stem, suffix): name
        for stem, name in zip(stems, analyzed_names, strict=True)
        for suffix in suffixes
    }
    for table, table_stem, sheet in read_label_tables(
        [directory], _UNSPLIT_LABELS, suffixes=TABLE_SUFFIXES | suffixes
    ):
        for name, entry in sheet.items():
            if len(sheet) == 1 and (
                recording_name := recording_names.get(table.relative_to(directory).as_posix())
            ):
                yield recording_name, entry
            elif len(sheet) == 1 and Path(normalize_path(name)).stem == Path(table_stem).name:
                yield table_stem + Path(name).suffix, entry  # its path may be another computer's
            else:
                yield name or table_stem, entry


def _collect_events(entries: Iterable[tuple[str, Entry]], analyzed_names: list[str]) -> Results:
    events: dict[str, list[Event]] = {name: [] for name in analyzed_names}
    canonical_names = {normalize_path(name): name for name in analyzed_names} | {
        name: name for name in analyzed_names
    }
    for name, entry in entries:
        if (entry_events := entry.events) is None:
            raise LabelError("it holds neither timed events nor a column of scores for each class")
        if not name and analyzed_names and not entry_events:
            continue
        # Raven has absolute paths, and Audacity has no names.
        fallback_name = analyzed_names[0] if not name and len(analyzed_names) == 1 else name
        matches = (
            canonical_names[tail]
            for tail in chain(iter_path_tails(name), iter_path_tails(normalize_path(name)))
            if tail in canonical_names
        )
        events.setdefault(next(matches, fallback_name), []).extend(entry_events)
    classes = sorted(
        {event.label for recording_events in events.values() for event in recording_events}
    )
    return Results(list(events), classes, events=list(events.values()))


def _read_status(path: Path) -> tuple[dict[str, float], dict[str, str]]:
    seconds, failed = {}, {}
    if path.exists():
        with add_path_to_label_errors(path):
            try:
                for name, status, duration, detail, *_ in filter(any, read_rows(path)[1:]):
                    if status == FAILED:
                        failed[name] = detail
                    else:
                        seconds[name] = float(duration)
            except ValueError:
                raise LabelError(
                    "a status file needs the columns filename, status, seconds and detail"
                ) from None
    return seconds, failed
