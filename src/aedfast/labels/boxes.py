"""Parsing the time and frequency bounds of a label table's rows."""

import re
from bisect import bisect
from collections.abc import Callable
from operator import le
from typing import Any

from aedfast.exceptions import LabelError
from aedfast.labels.annotations import MISSING_VALUES, Band
from aedfast.labels.columns import Layout, parse_column
from aedfast.labels.tables import NumberedRows, Row
from aedfast.types import Interval

type DurationLookup = Callable[[str], float | None]
"""Returns the duration in seconds of the recording with a name, or None if it is unavailable."""

_AMBIGUOUS_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.])\d{3}")  # 1,204 may be 1204 or 1.204
_RAVEN_TOLERANCE_SECONDS = 0.005  # between two columns' values for the same instant


def parse_bands(rows: list[Row], body: NumberedRows, layout: Layout) -> list[Band]:
    """Return the band of each row of ``body``. ``rows`` are all the rows of its table."""
    if len(columns := layout.get_columns("low_hz")[:1] + layout.get_columns("high_hz")[:1]) == 2:
        cells = [(row[columns[0]], row[columns[1]]) for _, row in body]
    elif len(body) < len(rows) and not layout.header:
        # In an Audacity track, a row that starts with a backslash has the previous row's band.
        by_number = {
            index: (row[1], row[2])
            for index, row in enumerate(rows)
            if len(row) > 2 and row[0] == "\\"
        }
        cells = [by_number.get(row_number, ("", "")) for row_number, _ in body]
    else:
        return [()] * len(body)
    lows, highs = (parse_column([pair[side] for pair in cells]) for side in (0, 1))
    return [
        (low, high) if low is not None and high is not None and 0 <= low < high else ()
        for low, high in zip(lows, highs, strict=True)
    ]


def parse_intervals(body: NumberedRows, layout: Layout) -> list[Interval | None]:
    """Return each row's onset and offset as written, or None for a row without times."""
    onset_column, end_column = layout.get_column("onset"), layout.get_column("offset")
    is_duration = end_column is None
    if is_duration:
        end_column = layout.get_column("duration")
    if onset_column is None or end_column is None:
        raise LabelError("it has start times but no end times; add them, or pass --ignore-times")
    onsets: list[Any] = _parse_times(body, layout, onset_column)
    ends: list[Any] = _parse_times(body, layout, end_column)
    if not (is_duration or None in onsets or None in ends) and all(
        map(le, onsets, ends, strict=True)
    ):
        return [*zip(onsets, ends, strict=True)]
    intervals: list[Interval | None] = []
    for row, onset, end in zip(body, onsets, ends, strict=True):
        if onset is None and end is None:
            intervals.append(None)
        elif onset is None or end is None:
            raise _make_time_error(row, onset_column if onset is None else end_column)
        elif is_duration or onset <= end:
            intervals.append((onset, onset + end if is_duration else end))
        else:
            raise LabelError(f"row {row[0]} ends at {end:g} s, before it starts at {onset:g} s")
    return intervals


def split_at_file_boundaries(
    body: NumberedRows,
    layout: Layout,
    names: list[str],
    intervals: list[Interval | None],
    get_duration: DurationLookup | None,
) -> list[tuple[int, str, Interval | None]]:
    """Return (row index, recording name, interval in that recording) for each part of each row.

    Raven concatenates files and measures times from the start of the first one. Its file offset
    column gives the onset within the row's own file.
    """
    (offset_column,) = layout.roles["file_offset"]
    file_starts: dict[str, float] = {}
    parts: list[tuple[int, str, Interval | None]] = []
    rows = zip(names, intervals, _parse_times(body, layout, offset_column), strict=True)
    for index, (name, interval, local_onset) in enumerate(rows):
        if interval is None:
            parts.append((index, name, None))
            continue
        if local_onset is None:
            raise _make_time_error(body[index], offset_column)
        if not name and interval[0] - local_onset > _RAVEN_TOLERANCE_SECONDS:
            raise LabelError(
                f"row {body[index][0]} lies in a later file, and the table does not say which; "
                "add the measurement 'Begin File' in Raven and save it again"
            )
        file_starts.setdefault(name, interval[0] - local_onset)
        parts.append(
            (index, name, (local_onset, round(local_onset + interval[1] - interval[0], 9)))
        )
    if "score" in layout.roles:  # a detector's last window may extend past its file's end
        return parts

    if (end_file_column := layout.get_column("end_file")) is not None:
        base_names = {*map(_get_base_name, file_starts)}
        for (row_number, row), name in zip(body, names, strict=True):
            end_file = row[end_file_column]
            if name in file_starts and end_file and _get_base_name(end_file) not in base_names:
                if (seconds := get_duration and get_duration(name)) is None:
                    raise LabelError(f"row {row_number} ends in {end_file!r}; give the audio too")
                file_starts[end_file] = file_starts[name] + seconds
                base_names.add(_get_base_name(end_file))
    files = sorted(file_starts, key=file_starts.__getitem__)
    starts = [file_starts[name] for name in files]
    for index, name, local in parts[:]:
        if local is None or (interval := intervals[index]) is None:
            continue
        first = bisect(starts, interval[0] + _RAVEN_TOLERANCE_SECONDS)
        stop = bisect(starts, interval[1] - _RAVEN_TOLERANCE_SECONDS)
        for later in range(first, stop):
            end = starts[later + 1] if later + 1 < stop else interval[1]
            parts.append((index, files[later], (0.0, round(end - starts[later], 9))))
        if first < stop:
            parts[index] = index, name, (local[0], round(local[0] + starts[first] - interval[0], 9))
    return parts


def _get_base_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _parse_times(body: NumberedRows, layout: Layout, column: int) -> list[float | None]:
    """Return a column of times in seconds, with None for empty cells."""
    cells = [row[column] for _, row in body]
    times, text = parse_column(cells), "".join(cells)
    if "," in text and "." in text:
        matches = [*map(_AMBIGUOUS_THOUSANDS.fullmatch, cells)]
        unambiguous = (cell for cell, match in zip(cells, matches, strict=True) if not match)
        decimal_marks = {cell.rstrip("0123456789 s")[-1:] for cell in unambiguous}
        for (row_number, _), match in zip(body, matches, strict=True):
            if match and match[1] not in decimal_marks:
                raise LabelError(
                    f"row {row_number} has {match[0]!r}, which could be thousands or a decimal; "
                    "write the column's times with one decimal mark and no thousands separator"
                )
    if None in times or "-" in text:
        for row, cell, time in zip(body, cells, times, strict=True):
            if cell not in MISSING_VALUES and (time is None or time < 0):
                raise _make_time_error(row, column)
    if layout.header and layout.get_key(column).endswith("ms"):
        return [time and time / 1000 for time in times]
    return times


def _make_time_error(numbered_row: tuple[int, Row], column: int) -> LabelError:
    row_number, row = numbered_row
    return LabelError(f"row {row_number} has {row[column]!r} where a time in seconds is expected")
