"""The CSV file of a review's verdicts, which is rewritten atomically for each one."""

import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile, starmap
from pathlib import Path

from aedfast._serialization.atomic import atomic_write
from aedfast._serialization.signature import FileSignature, read_signature
from aedfast.exceptions import InputError
from aedfast.labels.annotations import Annotation
from aedfast.labels.class_names import get_name_key
from aedfast.labels.columns import TableOptions, parse_seconds
from aedfast.labels.parser import add_path_to_label_errors, parse_entries
from aedfast.labels.tables import encode_rows, quote_cell, read_rows
from aedfast.review.history import ClipKey, VerdictEdit
from aedfast.types import Interval

type RowKey = tuple[str, str, str, str]
"""A row's filename, onset and offset cells, and its label's ``get_name_key``."""

COLUMNS = ["filename", "onset", "offset", "label", "present"]


class VerdictTable:
    """Rows and columns that the user adds are kept, also if the file is edited during a review.

    A row with a blank ``present`` cell has no verdict. A row that was drawn for a sample is never
    removed, since the estimate needs it.
    """

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() != ".csv":
            raise InputError(f"the verdicts {path} must be a .csv file")
        self.path = path
        self.signature: FileSignature | None = None
        self._rows: list[list[str]] = [COLUMNS]
        self._annotations: dict[str, list[Annotation]] | None = None
        self.reload_file()

    def get_annotations(self) -> dict[str, list[Annotation]]:
        """Return the rows as annotations, by recording name."""
        if self._annotations is None:
            rows = [tuple(row[: len(COLUMNS)]) for row in self._rows if row[4].strip()]
            with warnings.catch_warnings(action="ignore"):  # `train` reports them
                entries = parse_entries(self.path, [*rows], TableOptions(separator=""))
            self._annotations = {
                name: [*starmap(Annotation, entries[name].annotations)] for name in entries if name
            }
        return self._annotations

    def set_cells(
        self, name: str, interval: Interval, values: Mapping[str, str | None]
    ) -> list[VerdictEdit]:
        """Set each label's ``present`` cell for an interval. None withdraws its verdict."""
        cells = self.get_present_cells()
        edits = [
            VerdictEdit(name, *interval, label, None, present) for label, present in values.items()
        ]
        edits = [edit._replace(previous=cells.get(_get_edit_key(edit))) for edit in edits]
        self._apply_edits(edits)
        return edits

    def restore_edits(self, edits: Sequence[VerdictEdit]) -> int:
        """Apply the edits that saving an older copy has undone. Return the number of rows changed.

        An older copy lacks every edit after some point in ``edits``, which is in order of time. A
        missing row that is followed by an edit that the table has was deleted on purpose.
        """
        cells = self.get_present_cells()
        edited_keys = {_get_edit_key(edit) for edit in edits}
        relabelled = {key[:3] for key in cells.keys() - edited_keys}
        earlier_values: dict[RowKey, set[str | None]] = defaultdict(set)
        undone: dict[RowKey, VerdictEdit] = {}
        for edit in edits:
            key = _get_edit_key(edit)
            earlier_values[key].add(edit.previous)
            undone[key] = edit
            if cells.get(key) not in earlier_values[key] or key[:3] in relabelled:
                undone.clear()
        lost = [edit for key, edit in undone.items() if cells.get(key) != edit.present]
        if lost:
            self._apply_edits(lost)
        return len(lost)

    def rename_recordings(self, new_names: Mapping[str, str]) -> None:
        header, *rows = self._rows
        if any(row[0] in new_names for row in rows):
            self._write_rows([header, *([new_names.get(row[0], row[0]), *row[1:]] for row in rows)])

    def create_file(self) -> None:
        self._write_rows([COLUMNS])

    def get_present_cells(self) -> dict[RowKey, str]:
        """Return the ``present`` cells that are not blank."""
        return {_get_row_key(row): row[4] for row in self._rows[1:] if row[4].strip()}

    def _apply_edits(self, edits: Sequence[VerdictEdit]) -> None:
        """Change existing rows in place, since the user's formulas may refer to their positions."""
        header, *rows = self._rows
        values = {_get_edit_key(edit): edit.present for edit in edits}
        existing = set(map(_get_row_key, rows))
        padding = [""] * (len(header) - len(COLUMNS))
        for key, edit in {_get_edit_key(edit): edit for edit in edits}.items():
            if key not in existing:
                rows.append([*key[:3], edit.label, "", *padding])
        edited_rows = [header]
        for row in rows:
            present = values.get(_get_row_key(row), row[4])
            if present is not None or _is_sampled(header, row):
                edited_rows.append([*row[:4], present or "", *row[5:]])
        self._write_rows(edited_rows)

    def reload_file(self) -> None:
        """Read the file again if it has changed. A missing file is later written from memory."""
        signature = read_signature(self.path)
        if signature in (None, self.signature):
            return
        count = len(COLUMNS)
        with add_path_to_label_errors(self.path):
            pairs = zip(read_rows(self.path), read_rows(self.path, verbatim=True), strict=True)
            rows = [[*row[:count], *verbatim[count:]] for row, verbatim in pairs]
        rows = [*dropwhile(lambda row: not any(row), rows)] or [COLUMNS]
        if [cell.casefold() for cell in rows[0][:count]] != COLUMNS:
            raise InputError(
                f"{self.path} must begin with the columns {', '.join(COLUMNS)}; "
                "give other labels as an EXAMPLE"
            )
        for row in rows[1:]:
            row += [""] * (len(rows[0]) - len(row))
            for column in (1, 2):  # a spreadsheet may have reformatted the times
                if (seconds := parse_seconds(row[column])) is not None:
                    row[column] = _format_time(seconds)
        self.signature, self._rows, self._annotations = signature, rows, None

    def _write_rows(self, rows: list[list[str]]) -> None:
        """Escape formulas in the standard columns. The user's own columns stay verbatim."""
        cells = (
            [
                quote_cell(cell, ",", verbatim=column >= len(COLUMNS))
                for column, cell in enumerate(row)
            ]
            for row in rows
        )
        with atomic_write(self.path, sole_writer=True) as file:
            file.write(encode_rows(cells, ","))
        with suppress(OSError):  # Windows cannot open a directory
            descriptor = os.open(self.path.resolve().parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)  # or a power failure could bring back the earlier file
            finally:
                os.close(descriptor)
        self.signature, self._rows, self._annotations = read_signature(self.path), rows, None


def _get_row_key(row: Sequence[str]) -> RowKey:
    return row[0], row[1], row[2], get_name_key(row[3])


def _is_sampled(header: Sequence[str], row: Sequence[str]) -> bool:
    pairs = zip(header, row, strict=False)
    return any(heading.casefold() == "design" and cell for heading, cell in pairs)


def make_row_key(key: ClipKey, label: str) -> RowKey:
    name, onset, offset = key
    return name, _format_time(onset), _format_time(offset), get_name_key(label)


def _get_edit_key(edit: VerdictEdit) -> RowKey:
    return make_row_key(edit[:3], edit.label)


def _format_time(seconds: float) -> str:
    return f"{seconds:.3f}"
