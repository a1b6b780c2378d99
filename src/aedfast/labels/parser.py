"""Parsing one label file into an entry for each recording that it names. No audio is read."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import itemgetter
from pathlib import Path

from aedfast.audio.discovery import has_audio_suffix
from aedfast.exceptions import AedfastWarning, LabelError
from aedfast.labels.annotations import (
    IMPLICIT_NAME,
    MISSING_VALUES,
    Annotation,
    DefaultPresence,
    Entry,
)
from aedfast.labels.boxes import (
    DurationLookup,
    parse_bands,
    parse_intervals,
    split_at_file_boundaries,
)
from aedfast.labels.cells import (
    UNLABELLED_ROW,
    has_manual_id_column,
    infer_roles,
    parse_class_columns,
    parse_label_columns,
    report_unused_columns,
)
from aedfast.labels.columns import (
    Layout,
    TableOptions,
    check_named_columns,
    find_layout,
    parse_column,
    parse_seconds,
)
from aedfast.labels.tables import (
    NotLabelsError,
    NumberedRows,
    Row,
    check_size,
    format_list,
    read_rows,
)
from aedfast.types import Interval

_TOTAL_ROW_NAMES = frozenset({"total", "totals", "total:", "sum", "grand total"})
_ROW_NUMBERS = re.compile(r"\(row \d[^)]*\)")
_SCORE = re.compile(r"[01]\.\d{6}")
_FRACTIONAL_SCORE = re.compile(r"0\.(?!0{6})\d{6}")


def read_entries(
    path: Path,
    options: TableOptions,
    get_duration: DurationLookup | None = None,
    headings: set[str] | None = None,
    all_messages: list[tuple[Path, str]] | None = None,
) -> dict[str, Entry]:
    """Read the label file at ``path``, and parse it with ``parse_entries``."""
    with add_path_to_label_errors(path):
        rows = read_rows(path, encoding=options.encoding, sheet=options.sheet)
    return parse_entries(path, rows, options, get_duration, headings, all_messages)


@contextmanager
def add_path_to_label_errors(path: Path) -> Iterator[None]:
    """Prefix ``path`` to a ``LabelError``, and convert an ``OSError`` into one."""
    try:
        yield
    except LabelError as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        raise LabelError(f"{path}: {error.strerror}") from None


def parse_entries(
    path: Path,
    rows: list[Row],
    options: TableOptions,
    get_duration: DurationLookup | None = None,
    headings: set[str] | None = None,
    all_messages: list[tuple[Path, str]] | None = None,
) -> dict[str, Entry]:
    """Return the entries in the ``rows`` of the table at ``path``, by recording name.

    The columns that ``options`` names must exist, unless ``headings`` is given to collect the
    headings of several tables for one check. Likewise, ``all_messages`` collects the warnings.
    """
    if not any(map(any, rows)):  # Audacity's export of a track with no labels
        return {IMPLICIT_NAME: Entry(is_timed=not options.ignore_times)}
    messages: list[str] = []
    with add_path_to_label_errors(path):
        _reject_score_timeline(rows)
        layout = find_layout(rows, options)
        if headings is not None:
            headings.update(layout.header)
        elif any(map(any, islice(rows, layout.first_row, None))):
            # Raven omits the user's columns from a table that has no rows.
            check_named_columns(options, layout.header)
        entries = _parse_body(rows, layout, options, get_duration, messages)
    if all_messages is None:
        emit_table_warnings((path, message) for message in messages)
    else:
        all_messages += ((path, message) for message in messages)
    return entries


def emit_table_warnings(messages: Iterable[tuple[Path, str]]) -> None:
    """Emit one warning for the tables whose messages differ only in their row numbers."""
    by_kind = defaultdict(list)
    for path, message in messages:
        by_kind[_ROW_NUMBERS.sub("", message)].append((path, message))
    for (path, message), *others in by_kind.values():
        more = f". Likewise in {format_list([other for other, _ in others], 2)}" if others else ""
        warnings.warn(f"{path}: {message}{more}", AedfastWarning, stacklevel=4)


def _reject_score_timeline(rows: list[Row]) -> None:
    """Raise for exported scores. A table of classes has the same header, but only 0 and 1."""
    if [*rows[0][:2]] != ["onset", "offset"] or len(rows) < 2 or rows[0][2:] == ("score",):
        return
    scores = (cell for row in rows[1:] for cell in row[2:])
    if all(map(_SCORE.fullmatch, rows[1][2:])) and any(map(_FRACTIONAL_SCORE.fullmatch, scores)):
        raise LabelError(
            "it is a timeline of scores, as --format scores writes for sed_scores_eval, and lists "
            "no events; run detect again with a format of events, as in -o events.tsv"
        )


def _parse_body(
    rows: list[Row],
    layout: Layout,
    options: TableOptions,
    get_duration: DurationLookup | None,
    messages: list[str],
) -> dict[str, Entry]:
    body = _extract_body(rows, layout)
    if not options.only_times:
        infer_roles(body, layout, options, messages)
    roles = layout.roles
    has_times = "onset" in roles
    is_timed = has_times and not options.ignore_times
    if "file" not in roles and not has_times:
        raise NotLabelsError("no column of file names was found; name it with --file-column")
    if options.only_times and not is_timed:
        raise LabelError("it has no columns of start and end times")
    if not body:  # the table of a recording without events
        return {IMPLICIT_NAME: Entry(is_timed=is_timed)} if has_times else {}

    is_wide = not (options.only_times or roles["label"] or options.class_name)
    default: DefaultPresence = "presumed absent" if is_wide else "absent"
    if "present" in roles or (is_wide and is_timed):
        default = "unknown"
    entries = defaultdict[str, Entry](lambda: Entry([], default, is_timed))
    names = _get_recording_names(body, layout)
    row_entries = [*map(entries.__getitem__, names)]
    for role in ("fold", "group"):
        if (column := layout.get_column(role)) is not None:
            for (row_number, row), entry in zip(body, row_entries, strict=True):
                entry.set_partition(role, row[column], f"row {row_number}")
    if is_timed and layout.is_raven and "file_offset" not in roles and len(entries) > 1:
        raise LabelError(
            "a Raven table of several files counts its times from the first one; "
            "add the measurement 'File Offset (s)' in Raven and save it again"
        )
    selected = _select_rows(body, layout, options.channel, messages)
    if len(selected) < len(body):
        body, names = [body[i] for i in selected], [names[i] for i in selected]

    intervals: list[Interval | None] = []
    if is_timed:
        intervals = parse_intervals(body, layout)
    elif has_times:  # ignored times need not be valid
        intervals = [
            None if row[roles["onset"][0]] in MISSING_VALUES else (0, 0) for _, row in body
        ]
    row_annotations: list[Sequence[Annotation]] = [[Annotation("")]] * len(body)
    if not options.only_times:
        if is_wide:
            row_annotations = parse_class_columns(body, layout, messages)
        else:
            row_keys = zip(names, intervals, strict=True) if is_timed else names
            row_annotations = parse_label_columns(body, layout, row_keys, options, messages)
        report_unused_columns(body, layout, options, messages)
    if has_times:
        _resolve_incomplete_rows(body, layout, names, row_annotations, intervals, messages)
    if not is_timed:
        _add_tags(entries, names, row_annotations, layout)
        return dict(entries)

    scores: list[float | None] = [None] * len(body)
    if (column := layout.get_column("score")) is not None:
        scores = parse_column([row[column] for _, row in body])
    bands = parse_bands(rows, body, layout)
    boxes = zip(names, intervals, row_annotations, scores, bands, strict=True)
    if "file_offset" in roles:
        parts = split_at_file_boundaries(body, layout, names, intervals, get_duration)
        boxes = ((name, part, row_annotations[i], scores[i], bands[i]) for i, name, part in parts)  # type: ignore[assignment]
    for name, interval, annotations, score, band in boxes:
        onset, offset = interval or (None, None)
        score = 1.0 if score is None else score
        for annotation in annotations:
            entries[name].annotations.append(
                (annotation[0], annotation[1], onset, offset, score, band)
            )
    return dict(entries)


def _extract_body(rows: list[Row], layout: Layout) -> NumberedRows:
    """Return the data rows with their row numbers, each padded to the table's width."""
    n_named = max((c + 1 for c, heading in enumerate(layout.header) if heading), default=0)
    width = max([n_named, *(max(columns) + 1 for columns in layout.roles.values())])
    check_size(len(rows), len(rows) * width)
    # An unquoted "a.wav,dog,cat" overflows, which is unambiguous only if the tags are last.
    may_overflow = layout.roles.get("label") == [width - 1] and "onset" not in layout.roles
    rows = rows[layout.first_row :]
    body = [*enumerate(rows, layout.first_row + 1)]
    first_cells = {*map(itemgetter(0), rows)} if {*map(len, rows)} == {width} else {""}
    if not first_cells.isdisjoint(layout.header[:1]) or any(c[:1] in "\\#`" for c in first_cells):
        body = [
            (
                number,
                row if len(row) == width else _resize_row(number, row, width, layout, may_overflow),
            )
            for number, row in body
            if _is_data_row(row, layout)
        ]
    last_row = body[-1][1] if body else [""]
    if last_row[0].casefold() in _TOTAL_ROW_NAMES and not any(map(has_audio_suffix, last_row)):
        body.pop()
    return body


def _is_data_row(row: Row, layout: Layout) -> bool:
    # A backslash starts Audacity's row of frequencies. A header recurs in concatenated files.
    if not any(row) or row[0] == "\\" or row == layout.header:
        return False
    return not row[0].startswith(("#", "```")) or any(map(has_audio_suffix, row))


def _resize_row(row_number: int, row: Row, width: int, layout: Layout, may_overflow: bool) -> Row:
    if not any(row[width:]):
        return (*row, *[""] * (width - len(row)))
    if may_overflow and len(layout.header) <= width:
        return (*row[: width - 1], ",".join(filter(None, row[width - 1 :])))
    if layout.header or parse_seconds(row[width]) is None:
        raise LabelError(
            f"row {row_number} has cells beyond the last column: "
            f"{format_list([*filter(None, row[width:])])}; give their column a heading, or "
            "put quotes around a cell that contains a comma"
        )
    return row


def _get_recording_names(body: NumberedRows, layout: Layout) -> list[str]:
    if (file_column := layout.get_column("file")) is None:
        return [IMPLICIT_NAME] * len(body)
    names = [row[file_column] for _, row in body]
    if "" in names:
        raise LabelError(f"row {body[names.index('')][0]} has no file name")
    if (directory_column := layout.get_column("directory")) is None:
        return names
    directories = (row[directory_column].rstrip("/\\") for _, row in body)
    return [
        f"{directory}/{name}" if directory.strip(".") and not {"/", "\\"} & {*name} else name
        for directory, name in zip(directories, names, strict=True)
    ]


def _select_rows(
    body: NumberedRows, layout: Layout, channel: int | None, messages: list[str]
) -> Sequence[int]:
    """Return the indices of the rows for ``channel``, without Raven's duplicates per view."""
    indices: Sequence[int] = range(len(body))
    if channel is not None and (column := layout.get_column("channel")) is not None:
        channels = parse_column([row[column] for _, row in body])
        if layout.is_raven or all(channels):
            indices = [index for index in indices if channels[index] in (channel, None)]
        elif len({*channels}) > 1:
            messages.append("its channels are not counted from 1, so the labels of all are read")
    if not layout.is_raven:
        return indices
    # If a spreadsheet saved a cell with a line break, the cell's second line looks like a row.
    for number, row in body if layout.roles["selection"] == [0] else ():
        if '"' in row[0]:
            raise LabelError(f"row {number} starts with {row[0]!r}; remove the line break above it")
    get_key = itemgetter(
        *layout.get_columns("selection", "file", "onset", "offset", "label", "present")
    )
    first_indices = {get_key(body[index][1]): index for index in reversed(indices)}
    return sorted(first_indices.values())


def _add_tags(
    entries: dict[str, Entry],
    names: list[str],
    row_annotations: list[Sequence[Annotation]],
    layout: Layout,
) -> None:
    """Add the annotations of a table whose times are absent or ignored."""
    for name, annotations in zip(names, row_annotations, strict=True):
        entries[name].annotations += annotations
    if "onset" in layout.roles:  # absence from one interval does not contradict a tag
        for entry in entries.values():
            tags = {label for label, present, *_ in entry.annotations if present}
            entry.annotations = [row for row in entry.annotations if row[1] or row[0] not in tags]
    elif not layout.get_columns("label", "secondary_labels", "present", "class"):
        n_other_columns = sum(map(bool, layout.header)) - 1 - ("directory" in layout.roles)
        for entry in entries.values():
            entry.is_metadata = n_other_columns > 0


def _resolve_incomplete_rows(
    body: NumberedRows,
    layout: Layout,
    names: list[str],
    row_annotations: list[Sequence[Annotation]],
    intervals: list[Interval | None],
    messages: list[str],
) -> None:
    """Update, and add messages for, the rows of a timed table that lack a label or times."""

    def format_rows(indices: list[int]) -> str:
        suffix = f" and {len(indices) - 1:,} more" if len(indices) > 1 else ""
        return f"row {body[indices[0]][0]}{suffix}"

    unlabelled = [
        i for i, annotations in enumerate(row_annotations) if annotations is UNLABELLED_ROW
    ]
    untimed = [i for i, interval in enumerate(intervals) if interval is None]
    if has_manual_id_column(layout):
        for index in unlabelled:  # the whole recording is unchecked
            intervals[index] = None
        return
    if unknown := [index for index in unlabelled if intervals[index]]:
        messages.append(
            f"intervals without a label are taken as unknown ({format_rows(unknown)}); "
            "if they are all of one class, name it with --class-name"
        )
    for index in {*untimed} & {*unlabelled}:
        row_annotations[index] = ()
    tagged = [index for index in untimed if row_annotations[index]]
    if not tagged or "present" in layout.roles:
        return
    if "file" not in layout.roles:  # the DAS annotator lists its unused classes in this way
        messages.append(f"labels without times are taken as not checked ({format_rows(tagged)})")
        for index in tagged:
            row_annotations[index] = [Annotation(row.label, None) for row in row_annotations[index]]
        return
    timed_names = {name for name, interval in zip(names, intervals, strict=True) if interval}
    if mixed := [index for index in tagged if names[index] in timed_names]:
        messages.append(
            f"labels without times are taken as present somewhere ({format_rows(mixed)})"
        )
