"""The sample table: checked intervals, with the design under which they were drawn.

A row's ``design`` cell holds ``name=value`` fields as text, which a spreadsheet does not reformat.
The design of a round is repeated in each of its rows, so the rows may be in any order. Its census,
the number of windows by recording and stratum, is too long for that. It is compressed, and divided
among the rows' ``census`` cells.
"""

import base64
import json
import os
import re
import unicodedata
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import parse_qsl, urlencode

import numpy as np

from aedfast._serialization.atomic import atomic_write
from aedfast._serialization.signature import read_signature
from aedfast.audio.discovery import AudioPath, make_path_absolute
from aedfast.exceptions import InputError, LabelError
from aedfast.labels.columns import normalize_heading, parse_seconds
from aedfast.labels.parser import add_path_to_label_errors
from aedfast.labels.tables import encode_rows, format_list, quote_cell, read_rows
from aedfast.types import Int64

VERDICT_COLUMNS = ("filename", "onset", "offset", "label", "present")
DESIGN_COLUMNS = ("score", "sampling_probability", "model", "archive", "design", "census")
MAX_CENSUS_CELL_CHARACTERS = 2000  # A spreadsheet's limit is 32,767.

_get_column_key = cache(normalize_heading)


@dataclass(frozen=True)
class Design:
    """How one round drew the windows of one class.

    Attributes
    ----------
    round_number
        From 1.
    row_count
        The number of windows drawn.
    archive_key, scores_key
        Checksums of the recordings' names and window counts, and of the windows' scores.
    seconds
        The duration of the archive.
    sizes
        The number of windows in each stratum, in ascending order of score.
    thresholds
        The score at which each stratum starts, or zero if no threshold selects its windows.
    first_detected
        The index of the stratum that starts at the model's threshold.
    """

    round_number: int
    row_count: int
    archive_key: str
    scores_key: str
    seconds: float
    sizes: tuple[int, ...]
    thresholds: tuple[float, ...]
    first_detected: int

    def to_fields(self) -> dict[str, str]:
        return {
            "round": str(self.round_number),
            "rows": str(self.row_count),
            "archive": self.archive_key,
            "scores": self.scores_key,
            "seconds": f"{self.seconds:.3f}",
            "sizes": "/".join(map(str, self.sizes)),
            "thresholds": "/".join(f"{value:.8g}" for value in self.thresholds),
            "detected": str(self.first_detected),
        }

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        return cls(
            int(fields["round"]),
            int(fields["rows"]),
            fields["archive"],
            fields["scores"],
            float(fields["seconds"]),
            tuple(map(int, fields["sizes"].split("/"))),
            tuple(map(float, fields["thresholds"].split("/"))),
            int(fields["detected"]),
        )


class Census(NamedTuple):
    """The number of windows by unit and stratum. A unit is a run of recordings in order of name.

    ``names`` has each unit's first and last name. A unit is one recording, unless there are too
    many for the table.
    """

    names: list[tuple[str, str]]
    counts: Int64

    def encode_cells(self, cell_count: int) -> list[str]:
        """Return ``cell_count`` cells, merging units with similar names until they fit."""
        census = self
        while len(text := census._compress_to_text()) > cell_count * MAX_CENSUS_CELL_CHARACTERS:
            if len(census.names) == 1:
                break
            census = census._merge_similar_units()
        bounds = [len(text) * index // cell_count for index in range(cell_count + 1)]
        # The prefix stops a spreadsheet from reading a cell as a number or a formula.
        return [f"z_{text[start:stop]}" for start, stop in pairwise(bounds)]

    @classmethod
    def decode_cells(cls, cells: Iterable[str]) -> Self:
        """Invert ``encode_cells``. Raise ``ValueError`` or ``zlib.error`` if a cell was changed."""
        data = base64.urlsafe_b64decode("".join(cell.removeprefix("z_") for cell in cells))
        names, counts = json.loads(zlib.decompress(data))
        return cls([(unit[0], unit[-1]) for unit in names], np.array(counts, np.int64))

    def _compress_to_text(self) -> str:
        names = [[*dict.fromkeys(unit)] for unit in self.names]
        data = json.dumps([names, self.counts.tolist()], separators=(",", ":")).encode()
        return base64.urlsafe_b64encode(zlib.compress(data)).decode()

    def _merge_similar_units(self) -> Self:
        """Halve the number of units. The boundaries between directories are the last to go."""
        similarities = [
            (last.rpartition("/")[0] == first.rpartition("/")[0], _count_prefix(last, first))
            for (_, last), (first, _) in pairwise(self.names)
        ]
        order = sorted(range(1, len(self.names)), key=lambda index: similarities[index - 1])
        starts = [0, *sorted(order[: len(order) // 2])]
        names = [
            (self.names[start][0], self.names[stop - 1][1])
            for start, stop in pairwise([*starts, len(self.names)])
        ]
        return type(self)(names, np.add.reduceat(self.counts, starts))


def _count_prefix(first: str, second: str) -> int:
    """Return the number of leading characters that two names have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


@dataclass
class SampleRow:
    """One row. ``number`` counts from 1, as a spreadsheet does. ``cells`` are by column index.

    ``design`` is empty for a row that was not drawn. Besides the fields of a ``Design``, it has
    the row's position in its round as ``draw``, and its stratum in round N as ``stratumN``.
    """

    number: int
    filename: str
    onset: float
    offset: float
    label: str
    present: str
    score: float
    design: dict[str, str]
    cells: list[str]


class SampleTable:
    """Rows, columns and titles that the user adds are kept when the table is written again."""

    def __init__(self, path: str | os.PathLike[str], *, missing_ok: bool = False) -> None:
        self.path = Path(path)
        self.rows: list[SampleRow] = []
        self._lines = [list[str](VERDICT_COLUMNS)]
        self._signature = read_signature(self.path)
        if not missing_ok or (self._signature and self._signature.size):
            with add_path_to_label_errors(self.path):
                self._lines = [*map(list, read_rows(self.path))]
        header_index = _find_header(self._lines)
        if header_index is None:
            raise LabelError(
                f"{self.path} is not a sample table: it needs the columns "
                f"{format_list(VERDICT_COLUMNS)}, which `aedfast sample` writes"
            )
        self._header = self._lines[header_index]
        self._columns: dict[str, int] = {}
        for index, heading in enumerate(self._header):
            self._columns.setdefault(normalize_heading(heading), index)
        with add_path_to_label_errors(self.path):
            for number, cells in enumerate(self._lines[header_index + 1 :], header_index + 2):
                is_window = self.get_cell(cells, "onset") or self.get_cell(cells, "design")
                if is_window and cells != self._header:
                    self.rows.append(self._parse_row(number, cells))

    def has_column(self, name: str) -> bool:
        return _get_column_key(name) in self._columns

    def get_cell(self, cells: Sequence[str], name: str) -> str:
        """Return a row's cell in the column ``name``, or "" if there is none."""
        index = self._columns.get(_get_column_key(name), len(cells))
        return cells[index] if index < len(cells) else ""

    def set_cell(self, cells: list[str], name: str, value: str) -> None:
        """Set a row's cell in the column ``name``, which is added if necessary."""
        if not self.has_column(name):
            width = max(map(len, self._lines))
            self._header += [*[""] * (width - len(self._header)), name]
            self._columns[_get_column_key(name)] = width
        cells += [""] * (len(self._header) - len(cells))
        cells[self._columns[_get_column_key(name)]] = value

    def _parse_row(self, number: int, cells: list[str]) -> SampleRow:
        filename, *times, label, present = (self.get_cell(cells, name) for name in VERDICT_COLUMNS)
        onset, offset = map(parse_seconds, times)
        if onset is None or offset is None:
            raise LabelError(f"row {number} has {format_list(times)} where two times are expected")
        score = parse_seconds(self.get_cell(cells, "score")) or 0.0
        design = dict(parse_qsl(self.get_cell(cells, "design"), errors="surrogateescape"))
        row = SampleRow(number, filename, onset, offset, label, present, score, design, cells)
        if self.get_cell(cells, "design") and design.pop("check", "") != _compute_check(row):
            raise LabelError(
                f"row {number} ({filename!r}, {label!r}) does not match its `design` cell; its "
                "file name, label or design was edited, or only some columns were sorted"
            )
        return row

    def append_row(self, values: Mapping[str, str], design: dict[str, str]) -> SampleRow:
        """Add a row with these cells, by column name."""
        cells: list[str] = []
        for name in (*VERDICT_COLUMNS, *DESIGN_COLUMNS, *values):
            self.set_cell(cells, name, values.get(name, ""))
        self._lines.append(cells)
        self.rows.append(row := self._parse_row(len(self._lines), cells))
        row.design = design
        return row

    def write(self) -> None:
        """Replace the file atomically, unless another program has changed it since it was read."""
        for row in self.rows:
            if row.design:
                fields = row.design | {"check": _compute_check(row)}
                self.set_cell(
                    row.cells, "design", urlencode(fields, safe="/", errors="surrogateescape")
                )
        width = max(map(len, self._lines))
        originals = read_rows(self.path, verbatim=True) if self.path.exists() else []
        if read_signature(self.path) != self._signature:
            raise InputError(f"{self.path} was changed by another program; close it, and try again")
        lines = []
        for index, cells in enumerate(self._lines):
            quoted = [quote_cell(cell, ",") for cell in cells] + [""] * (width - len(cells))
            # A cell that was not escaped is the user's own formula or number, and stays as it is.
            for column, original in enumerate(originals[index] if index < len(originals) else ()):
                if original == cells[column]:
                    quoted[column] = quote_cell(original, ",", verbatim=True)
            lines.append(quoted)
        with atomic_write(self.path) as file:
            file.write(encode_rows(lines, ","))
        self._signature = read_signature(self.path)

    def get_latest_row(self) -> SampleRow | None:
        """Return a row of the latest round, or None if no row was drawn."""
        drawn = (row for row in self.rows if "round" in row.design)
        return max(drawn, key=lambda row: int(row.design["round"]), default=None)

    def find_archive(self) -> Path | None:
        """Return the directory that file names are relative to, or None if it is not found."""
        row = self.get_latest_row()
        return self._find_recorded_path(row, "archive", row.filename) if row else None

    def find_model(self) -> Path | None:
        """Return the latest round's model file, or None if it is missing or was never saved."""
        row = self.get_latest_row()
        return self._find_recorded_path(row, "model") if row else None

    def _find_recorded_path(self, row: SampleRow, column: str, member: str = "") -> Path | None:
        """The path may have moved together with the table, or the table may have moved alone."""
        if (relative := row.design.get(f"{column}_path")) is None:
            return None
        candidates = self.path.parent / relative, Path(self.get_cell(row.cells, column))
        paths = map(make_path_absolute, candidates)
        return next((path for path in paths if (path / member).exists()), None)

    def locate_recordings(self, audio: Path | None = None) -> dict[str, Path | AudioPath]:
        """Return each file name's recording in ``audio``, or else in the recorded archive."""
        root, row = audio or self.find_archive(), self.get_latest_row()
        if root is None:
            raise InputError(
                f"the recordings of {self.path} were not found; give their directory with --audio"
            )
        design = row.design if row else {}
        source = {name: int(design[name]) for name in ("channel", "track") if name in design}
        paths = {row.filename: root / row.filename for row in self.rows}
        return {name: AudioPath(path, **source) if source else path for name, path in paths.items()}


def is_sample_table(path: Path) -> bool:
    """Return whether ``path`` is a table that has a ``design`` column."""
    try:
        lines = read_rows(path)
    except LabelError, OSError:
        return False
    index = _find_header(lines)
    return index is not None and "design" in map(normalize_heading, lines[index])


def _find_header(lines: Sequence[Sequence[str]]) -> int | None:
    headings = ({*map(normalize_heading, cells)} for cells in lines)
    return next((i for i, names in enumerate(headings) if names.issuperset(VERDICT_COLUMNS)), None)


def _compute_check(row: SampleRow) -> str:
    """Return a checksum that ties a design to its row.

    It ignores what spreadsheets and moves change: directories, suffixes, case, accents and zeros.
    """
    stem = re.split(r"[/\\]", row.filename)[-1].rsplit(".", 1)[0]
    identity = re.sub("[^a-z1-9]", "", unicodedata.normalize("NFC", stem + row.label).lower())
    return f"{zlib.crc32(json.dumps([identity, row.design], sort_keys=True).encode()):08x}"
