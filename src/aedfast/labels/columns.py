"""Finding the header of a label table, and the role of each column."""

import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from aedfast.audio.discovery import has_audio_suffix
from aedfast.exceptions import LabelError
from aedfast.labels.tables import NotLabelsError, Row, format_list

_TIME_UNIT = "(time)?(in)?(s|secs?|seconds|ms|ssmsec)?"
# Patterns for the output of `normalize_heading`, in order of priority.
_HEADINGS_BY_ROLE = {
    "file": [
        "beginpath",
        "(audio|wav|sound|rel|relative|full)?(file)?path",
        "(audio|wav|sound|slice|begin|in)?files?(name)?|fname",
        "(audio|recording|clip|wav|video)(name|file)?",
        "(file|audio|recording|clip|item|yt)id",
    ],
    "directory": ["(sub)?(folder|dir|directory)"],
    "end_file": ["endpath", "endfile"],
    "label": [
        "event(label|class)s?",
        r"(primary|positive)?(label|tag|class|species)(es|s|names?|\d+)?|categor(y|ies)"
        "|annotations?|manualid",
        "commonname",
        "speciescode",
        "events?|sounds?|targets?|scientificname",
        "(species|class|label|category)(id|code)",
    ],
    "secondary_labels": ["(secondary|additional|other|extra)(labels?|tags?|class(es)?|species)"],
    "onset": [f"(event)?(onset|start|begin){_TIME_UNIT}|tmin"],
    "offset": [f"(event)?(offset|end|stop){_TIME_UNIT}|tmax"],
    "duration": [f"(duration|length|delta){_TIME_UNIT}"],
    "low_hz": ["low(freq(uency)?)?hz|lowfreq(uency)?"],
    "high_hz": ["high(freq(uency)?)?hz|highfreq(uency)?"],
    "file_offset": ["fileoffsets?"],
    "selection": ["selection"],
    "score": ["score|confidence|probability"],
    "channel": ["channels?"],
    "fold": ["fold"],
    "group": ["group(id)?"],
    "other": [r"notes?|comments?|remarks?|id|index|row|no|view|date|time|unnamed\d+|"],
}
_PATTERNS_BY_ROLE = {
    role: [*map(re.compile, patterns)] for role, patterns in _HEADINGS_BY_ROLE.items()
}
_CLOCK_TIME = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):(\d\d?(?:\.\d*)?)")
# Thousands separators that cannot be decimal marks: 1,204.5 and 1.204,5 and 1 204.
_GROUPED_THOUSANDS = re.compile(r"\d{1,3}([,.](?=\d+[,.])|[\s'])\d{3}(?:(?!\1)[,.]\d+)?")
_MAX_HEADER_ROWS = 50


@dataclass(frozen=True)
class TableOptions:
    """The options of ``read_labels``. With ``only_times``, labels are not parsed."""

    file_column: str | None = None
    label_column: str | None = None
    onset_column: str | None = None
    offset_column: str | None = None
    fold_column: str | None = None
    group_column: str | None = None
    separator: str | None = None
    ignore_times: bool = False
    encoding: str | None = None
    sheet: str | None = None
    class_name: str | None = None
    channel: int | None = None
    only_times: bool = False


@dataclass
class Layout:
    """The index of a table's first data row, and the candidate columns for each role."""

    first_row: int
    header: Row
    roles: dict[str, list[int]] = field(default_factory=dict)
    unassigned: list[int] = field(default_factory=list)

    @property
    def is_raven(self) -> bool:
        return "selection" in self.roles

    def get_key(self, column: int) -> str:
        """Return the normalized heading of ``column``."""
        return normalize_heading(self.header[column])

    def get_columns(self, *roles: str) -> list[int]:
        """Return the columns of all ``roles``, in that order."""
        return [column for role in roles for column in self.roles.get(role, ())]

    def get_column(self, role: str) -> int | None:
        """Return the only column that has ``role``, or None. Raise if there are several."""
        columns = self.roles.get(role, [])
        if len(columns) > 1:
            raise self.make_ambiguity_error(role, columns)
        return columns[0] if columns else None

    def make_ambiguity_error(self, role: str, columns: list[int]) -> LabelError:
        """Return the error for several columns that could have one role."""
        has_option = role in ("file", "label", "onset", "offset", "fold", "group")
        return LabelError(
            f"any of {format_list([self.header[c] for c in columns])} could be the {role} column; "
            + (f"choose one with --{role}-column" if has_option else "rename the others")
        )


def normalize_heading(heading: str) -> str:
    """Remove case, spaces and punctuation: ``End Time (s)`` becomes ``endtimes``."""
    return re.sub(r"[\W_]", "", heading.casefold())


def parse_seconds(cell: str) -> float | None:
    """Return ``83.5``, ``83,5``, ``83.5 s`` or ``1:23.5`` as seconds, and anything else as None."""
    text = unicodedata.normalize("NFKC", cell).removesuffix("s")  # full-width digits and marks
    if grouped := _GROUPED_THOUSANDS.fullmatch(text):
        text = text.replace(grouped[1], "")
    text = text.replace(",", ".")
    try:
        seconds = float(text)
    except ValueError:
        clock = _CLOCK_TIME.fullmatch(text)
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3]) if clock else None
    return seconds if math.isfinite(seconds) and "_" not in text else None


def parse_column(cells: list[str]) -> list[float | None]:
    """Return ``parse_seconds`` of each cell."""
    with suppress(ValueError):
        if "_" not in "".join(cells) and math.isfinite(sum(values := [*map(float, cells)])):
            return [*values]
    return [*map(parse_seconds, cells)]


def find_layout(rows: list[Row], options: TableOptions) -> Layout:
    """Return the layout of a table that has at least one non-empty row."""
    leading_rows: list[int] = []
    first_data = None
    for index in islice((i for i, row in enumerate(rows) if any(row)), _MAX_HEADER_ROWS):
        if _is_data_like(rows[index]):
            first_data = index
            break
        leading_rows.append(index)
    # Titles may precede the header, which is the row with the most recognised headings.
    layouts = [_infer_layout_from_header(rows, index, options) for index in leading_rows]
    candidates = [layout for layout in layouts if layout.roles.keys() & {"file", "onset"}]
    if candidates:
        layout = max(
            candidates, key=lambda candidate: (len(candidate.roles), len(candidate.unassigned))
        )
    elif (
        first_data is not None
        and leading_rows
        and _is_malformed_track_row(rows[leading_rows[-1]], rows[first_data])
    ):
        cells = format_list(rows[leading_rows[-1]][:2])
        raise LabelError(
            f"row {leading_rows[-1] + 1} has {cells} where two times in seconds are expected"
        )
    elif (
        first_data is not None
        and leading_rows
        and _has_heading_per_cell(rows[leading_rows[-1]], rows[first_data])
    ):
        layout = layouts[-1]
    elif first_data is not None:
        layout = _infer_headerless_layout(rows, first_data)
    else:
        raise _make_layout_error(rows[leading_rows[0]])
    if first_data is not None and not (options.file_column and "file" in layout.roles):
        # The only column of audio file names is the file column, whatever its heading.
        names = [c for c, cell in enumerate(rows[first_data]) if has_audio_suffix(cell)]
        if len(names) == 1 and ("file" not in layout.roles or names[0] in layout.roles["file"]):
            layout.roles["file"] = names
            layout.unassigned = [c for c in layout.unassigned if c not in names]
    return layout


def check_named_columns(options: TableOptions, headings: Row) -> None:
    """Raise if a column that ``options`` names is not among ``headings``."""
    for role, heading in _get_named_columns(options).items():
        if normalize_heading(heading) not in map(normalize_heading, headings):
            raise LabelError(
                f"there is no {role} column {heading!r}; the headings are {format_list(headings)}"
            )


def _make_layout_error(row: Row) -> LabelError:
    if _find_time_pair(row) is not None:
        return LabelError(
            "it has times but no header, as ELAN's plain export does; add a first row that "
            "names the columns 'onset', 'offset' and 'label'"
        )
    return NotLabelsError(
        f"no column of file names was found among {format_list([cell[:60] for cell in row])}; "
        "rename it to 'filename', or select it with --file-column"
    )


def _get_named_columns(options: TableOptions) -> dict[str, str]:
    headings = {
        "file": options.file_column,
        "label": options.label_column,
        "onset": options.onset_column,
        "offset": options.offset_column,
        "fold": options.fold_column,
        "group": options.group_column,
    }
    return {role: heading for role, heading in headings.items() if heading is not None}


def _is_data_like(row: Row) -> bool:
    if row[0].startswith("#") and not has_audio_suffix(row[0]):
        return False
    return any(map(has_audio_suffix, row)) or _find_time_pair(row[:2]) == 0


def _is_malformed_track_row(row: Row, data: Row) -> bool:
    """Return whether ``row``, above a label track's ``data``, is a damaged label, not a title."""
    is_time = (parse_seconds(cell) is not None for cell in row[:2])
    return _find_time_pair(data[:2]) == 0 and len(row) == len(data) and any(is_time)


def _has_heading_per_cell(header: Row, data: Row) -> bool:
    """Return whether ``header`` names each cell of ``data`` but the file name, unlike a title."""
    cells = [c for c, cell in enumerate(data) if cell and not has_audio_suffix(cell)]
    return any(header[1:]) and all(c == 0 or (c < len(header) and header[c]) for c in cells)


def _find_time_pair(row: Row) -> int | None:
    """Return the index of the first of two adjacent cells that contain times."""
    is_time = [parse_seconds(cell) is not None for cell in row]
    return next((c for c in range(len(row) - 1) if is_time[c] and is_time[c + 1]), None)


def _infer_layout_from_header(rows: list[Row], index: int, options: TableOptions) -> Layout:
    layout = Layout(index + 1, rows[index])
    keys = dict(enumerate(map(normalize_heading, layout.header)))
    named_columns = _get_named_columns(options)
    for role, heading in named_columns.items():
        if columns := [c for c, key in keys.items() if key == normalize_heading(heading)]:
            layout.roles[role] = columns
    named_roles = {*layout.roles}
    unassigned_keys = {
        c: key for c, key in keys.items() if c not in layout.get_columns(*named_roles)
    }
    for role, patterns in _PATTERNS_BY_ROLE.items():
        for pattern in patterns:
            columns = [c for c, key in unassigned_keys.items() if pattern.fullmatch(key)]
            if not columns or role in named_roles:
                continue
            # If there is a better file column, "video" or "clip" may be a class.
            if layout.roles.setdefault(role, columns) is columns or role != "file":
                unassigned_keys = {c: key for c, key in unassigned_keys.items() if c not in columns}
    layout.roles.pop("other", None)
    # With a duration and no onset, "offset" is the start time, as in Kaleidoscope.
    if {"offset", "duration"} <= layout.roles.keys() and "onset" not in layout.roles:
        column, *others = layout.roles["offset"]
        if not others and keys[column].startswith("offset") and "offset" not in named_roles:
            layout.roles["onset"] = layout.roles.pop("offset")
    layout.unassigned = list(unassigned_keys)
    return layout


def _infer_headerless_layout(rows: list[Row], first: int) -> Layout:
    """Return the layout of an Audacity track, a DCASE event list, or file names with tags."""
    row = max(rows[first : first + 1000], key=lambda row: sum(map(bool, row)))
    file = next((c for c, cell in enumerate(rows[first]) if has_audio_suffix(cell)), None)
    if _find_time_pair(rows[first][:2]) == 0 and file in (None, 2):
        roles, file = {"onset": [0], "offset": [1], "label": [2]}, None
    elif (onset_column := _find_time_pair(row)) is not None:
        roles = {"onset": [onset_column], "offset": [onset_column + 1], "label": [onset_column + 2]}
    else:
        roles = {"label": [1 if file == 0 else 0]}
        if any(parse_seconds(cell) is not None for cell in row[2:]) or (file or 0) > 1:
            raise LabelError("it has no header, and its columns could mean several things; add one")
    if "onset" in roles and (trailing_cells := row[roles["label"][0] + 1 :]) and trailing_cells[0]:
        if parse_seconds(row[roles["label"][0]]) is not None:
            raise LabelError(
                "it has no header, and more than two columns of numbers, as Sonic Visualiser's "
                "layers do; add a first row that names them: onset, offset or duration, label"
            )
        if parse_seconds(trailing_cells[0]) is not None:
            roles["score"] = [roles["label"][0] + 1]
    if file is not None:
        roles["file"] = [file]
    return Layout(first, [], roles)
