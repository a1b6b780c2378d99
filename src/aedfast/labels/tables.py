"""Tables as rows of text: reading CSV, TSV and workbooks, and writing CSV and TSV."""

import csv
import html
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import islice, repeat
from pathlib import Path
from typing import Any

lazy import ftfy
lazy from clevercsv.consistency import ConsistencyDetector
lazy from clevercsv.dialect import SimpleDialect
lazy from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from aedfast.audio.discovery import AUDIO_SUFFIXES, has_audio_suffix
from aedfast.exceptions import LabelError

type Row = Sequence[str]
type NumberedRows = list[tuple[int, Row]]

WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xls", ".ods"})
TABLE_SUFFIXES = WORKBOOK_SUFFIXES | {".csv", ".tsv", ".txt"}

MAX_BYTES, MAX_ROWS, MAX_CELLS = 500_000_000, 10_000_000, 100_000_000
MAX_SHEET_CELLS = 30_000_000

NO_STORED_VALUE = "#NO STORED VALUE!"

_UNSUPPORTED_FORMATS = {
    "a Praat TextGrid": re.compile(r'File type = "ooText'),
    "XML, such as ELAN's or Sonic Visualiser's own file": re.compile(r"\s*<\?xml"),
    "JSON, such as Label Studio's export": re.compile(r'[\s\[]*\{\s*"[^"]*"\s*:'),
}
# Raven's header or Audacity's first label. Neither format has quoting.
_UNQUOTED_FORMAT = re.compile(r"\s*(Selection\t|[\d.,]+\t[\d.,]+\t)")
_SPACE_DELIMITED_ROW = re.compile(
    r"^ *(\S+\.[A-Za-z]\w* +)?([\d.]+) +([\d.]+)(?: +|(?=\r?$))", re.MULTILINE
)
_QUOTED_CELL = re.compile(r'"([^"]*,[^"]*)"')
_WEBVTT_CUE = re.compile(r"^(\S+) --> (\S+).*\n(.*)", re.MULTILINE)
_EXPORT_HEADERS = (b"filename", b"Selection")
_AUDIO_NAME = re.compile(rf"({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b", re.IGNORECASE)
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_FORMULA_WITHOUT_VALUE = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*>'
    rb"<f(?:[^>]*/>|[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>"
)
_LAST_CELL = re.compile(rb'<dimension ref="\w+:([A-Z]+)(\d+)"')
_SAMPLE_CHARACTERS = 4096
# A spreadsheet evaluates a cell that starts like this, unless an apostrophe precedes it. Text that
# already has such apostrophes gets one more, so that removing one restores any text.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NEEDS_QUOTES = {",": re.compile(r'[,;"\t\r\n]'), "\t": re.compile(r'^"|[\t\r\n]')}


class NotLabelsError(LabelError):
    """A file is not a label table. In a directory of label files, it is skipped."""


def read_rows(
    path: Path, *, encoding: str | None = None, sheet: str | None = None, verbatim: bool = False
) -> list[Row]:
    """Return a table's rows, including blank ones, with whitespace stripped from each cell.

    With ``verbatim``, a text table's cells keep the apostrophes that escape formulas.
    """
    with path.open("rb") as file:
        _check_limit(size := os.fstat(file.fileno()).st_size, MAX_BYTES, "bytes")
        data = file.read(size or MAX_BYTES + 1)  # a pipe has size 0
    _check_limit(len(data), MAX_BYTES, "bytes")
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_workbook(data, sheet)
    encoding = encoding or ("ascii" if data.isascii() else None)  # skips slow detection
    try:
        text = data.decode(encoding) if encoding else ftfy.guess_bytes(data)[0]
    except (UnicodeError, LookupError) as error:
        raise LabelError(f"its text cannot be decoded: {error}") from None
    if "\0" in text:
        raise NotLabelsError("it is not a text table or a workbook; save it as CSV, in UTF-8")
    if path.suffix.lower() == ".jsonl":
        return _parse_json_lines(text.removeprefix("\ufeff"))
    if not encoding and data.startswith(_EXPORT_HEADERS):
        # Exports are UTF-8, except that file names keep their original bytes.
        exported = data.decode(errors="surrogateescape")
        if exported != text:
            rows = _parse_text(exported, verbatim)
            cells = (cell for row in rows for cell in row if _UNDECODED_BYTE.search(cell))
            if all(map(_AUDIO_NAME.search, cells)):
                return rows
    return _parse_text(text.replace("\ufeff", ""), verbatim)


def _parse_text(text: str, verbatim: bool) -> list[Row]:
    for name, signature in _UNSUPPORTED_FORMATS.items():
        if signature.match(text):
            raise NotLabelsError(
                f"it is {name}, which is not supported; export the labels as a table with the "
                "columns filename, onset, offset and label"
            )
    if text.startswith("WEBVTT"):
        cues = _WEBVTT_CUE.findall(text)
        return [
            ["onset", "offset", "label", "score"],  # with a score, labels are not split
            *([a, b, html.unescape(c).strip(), ""] for a, b, c in cues),
        ]
    if "\t" not in text and _SPACE_DELIMITED_ROW.match(
        text
    ):  # a label track that was typed with spaces
        text = _SPACE_DELIMITED_ROW.sub(lambda m: "\t".join([*filter(None, m.groups()), ""]), text)
    is_unquoted = _UNQUOTED_FORMAT.match(text)
    delimiter = "\t" if is_unquoted else _detect_delimiter(text[:_SAMPLE_CHARACTERS])
    n_rows = max(text.count("\n"), text.count("\r"))
    check_size(n_rows, n_rows + text.count(delimiter))
    # Without `strict`, one stray quote would put all later rows into one cell.
    lines = io.StringIO(text, newline="")
    quoting: Any = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    clean = _unescape_formula if delimiter != "\t" and "'" in text and not verbatim else str.strip
    clean = _remove_added_quotes if is_unquoted and '"' in text else clean
    is_clean = clean is str.strip and _has_stripped_cells(text, delimiter)
    rows: list[Row] = []
    try:
        # The garbage collector untracks tuples of strings, but would traverse lists repeatedly.
        rows.extend(map(tuple, reader if is_clean else map(map, repeat(clean), reader)))
    except csv.Error as error:
        raise LabelError(
            f"row {len(rows) + 1} has a stray quotation mark or an overlong cell ({error})"
        ) from None
    # Two stray quotes make one cell of all the rows between them.
    for number, row in enumerate(rows, 1) if reader.line_num > len(rows) else ():
        cell_lines = (line for cell in row for line in cell.splitlines() if delimiter in line)
        if any(_AUDIO_NAME.search(n) and n.count(delimiter) >= len(row) - 1 for n in cell_lines):
            raise LabelError(f"row {number} has a stray quotation mark, which hides the next rows")
    return rows


def _has_stripped_cells(text: str, delimiter: str) -> bool:
    """Return whether ``csv`` yields every cell of ``text`` without surrounding whitespace."""
    spaces = {*"\t\v\f\x1c\x1d\x1e\x1f"} - {delimiter}
    patterns = ['"', *spaces, " " + delimiter, " \r", " \n"]
    return (
        text.isascii()
        and not text.endswith(" ")
        and not any(pattern in text for pattern in patterns)
    )


def _remove_added_quotes(cell: str) -> str:
    """Remove the quotes that a spreadsheet adds to cells with commas in an unquoted format."""
    quoted = _QUOTED_CELL.fullmatch(cell := cell.strip())
    return quoted[1] if quoted else cell


def _parse_json_lines(text: str) -> list[Row]:
    try:
        lines = [json.loads(line) for line in text.split("\n") if line.strip()]
        scores = [line.pop("scores", {}) for line in lines]
        header = [*lines[0], *scores[0]] if lines else []
        merged = (line | line_scores for line, line_scores in zip(lines, scores, strict=True))
        return [header, *([str(line[key]) for key in header] for line in merged)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise NotLabelsError(f"it is not JSON Lines of scores or events ({error})") from None


def check_size(n_rows: int, n_cells: int) -> None:
    """Raise ``LabelError`` if a table exceeds ``MAX_ROWS`` or ``MAX_CELLS``."""
    _check_limit(n_rows, MAX_ROWS, "rows")
    _check_limit(n_cells, MAX_CELLS, "cells")


def _check_limit(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise LabelError(f"it has over {limit:,} {unit}, the limit for one table; split it")


def _detect_delimiter(sample: str) -> str:
    # The quote character is fixed, since the detector mistakes apostrophes for it.
    dialects = [SimpleDialect(delimiter, '"', "") for delimiter in "\t;,"]
    scores = ConsistencyDetector(skip=False).compute_consistency_scores(sample, dialects)
    return str(max(dialects, key=lambda dialect: scores[dialect].Q or 0).delimiter)


def _check_archive(archive: zipfile.ZipFile) -> None:
    """Check a workbook's size before unpacking it. Empty cells also take memory."""
    _check_limit(
        sum(part.file_size for part in archive.infolist()), 4 * MAX_BYTES, "unpacked bytes"
    )
    for name in archive.namelist():
        end = name.startswith("xl/worksheets/") and _LAST_CELL.search(archive.open(name).read(4096))
        if end and _parse_column_letters(end[1]) * int(end[2]) > MAX_SHEET_CELLS:
            raise LabelError(
                f"a sheet reaches cell {(end[1] + end[2]).decode()}, past the limit of "
                f"{MAX_SHEET_CELLS:,} cells; delete unused rows and columns, or save it as CSV"
            )


def _parse_column_letters(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - 64, letters, 0)


def _flag_formulas_without_values(rows: list[list[str]], sheet_xml: bytes) -> None:
    """Put ``NO_STORED_VALUE`` in formulas that were never evaluated, which would read as empty."""
    for letters, digits in _FORMULA_WITHOUT_VALUE.findall(sheet_xml) if b"<f" in sheet_xml else ():
        if (row_index := int(digits) - 1) < len(rows):
            column = _parse_column_letters(letters)
            rows[row_index] += [""] * (column - len(rows[row_index]))
            rows[row_index][column - 1] = NO_STORED_VALUE


def _read_workbook(data: bytes, sheet: str | None) -> list[Row]:
    has_merged_cells, archive = True, None
    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            archive = zipfile.ZipFile(io.BytesIO(data))
            _check_archive(archive)
            has_merged_cells = (
                "content.xml" not in archive.namelist()
            )  # calamine has no merges for ODS
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        visible = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        sheets = [
            book.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
            for name in ([sheet] if sheet else visible)
        ]
    except (
        CalamineError,
        zipfile.BadZipFile,
        zlib.error,
        RuntimeError,
        EOFError,
        UnicodeError,
    ) as error:
        raise LabelError(f"the workbook or its sheet cannot be read: {error}") from None
    sheets = [candidate for candidate in sheets if candidate.height]
    if len(sheets) > 1:  # notes and summaries name no recordings
        sheets = [*filter(_has_audio_names, sheets)] or sheets
    if len(sheets) > 1:
        names = format_list([candidate.name for candidate in sheets])
        raise LabelError(f"it has the sheets {names}; choose one with --sheet")
    if not sheets:
        return []
    last_row, last_column = sheets[0].end or (0, 0)
    check_size(last_row + 1, (last_row + 1) * (last_column + 1))
    rows = [
        [*map(_format_cell, row)]
        for row in sheets[0].to_python(skip_empty_area=False, preserve_errors=True)
    ]
    # Programs that write workbooks number the sheets' files in order.
    part = f"xl/worksheets/sheet{book.sheet_names.index(sheets[0].name) + 1}.xml"
    if archive and part in archive.namelist():
        _flag_formulas_without_values(rows, archive.read(part))
    # A file's name is often merged down over the rows of its tags.
    for (top, left), (bottom, _) in sheets[0].merged_cell_ranges if has_merged_cells else ():
        for row in rows[top + 1 : bottom + 1] if left <= last_column else ():
            row[left] = rows[top][left]
    return [*map(tuple, rows)]


def _has_audio_names(sheet: CalamineSheet) -> bool:
    return any(
        has_audio_suffix(str(cell)) for row in islice(sheet.iter_rows(), 100) for cell in row
    )


def _format_cell(cell: object) -> str:
    # A workbook stores 7 as 7.0, and 7 may be a fold, a class or the name of a file.
    return _unescape_formula(
        str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    )


def _unescape_formula(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def quote_cell(text: str, delimiter: str, *, verbatim: bool = False) -> str:
    """Quote ``text`` as a cell. In CSV, formulas are also escaped unless ``verbatim``."""
    if delimiter == "," and not verbatim and _FORMULA.match(text):
        text = "'" + text
    if _NEEDS_QUOTES[delimiter].search(text):
        text = '"' + text.replace('"', '""') + '"'
    return text


def encode_rows(rows: Iterable[Iterable[str]], delimiter: str) -> bytes:
    """Join already quoted cells into UTF-8 lines. File names keep their original bytes."""
    return "\n".join([*map(delimiter.join, rows), ""]).encode(errors="surrogateescape")


def format_list(items: Sequence[object], limit: int = 10) -> str:
    """Format up to ``limit`` items for a message, with a count of the rest."""
    visible = ", ".join(repr(str(item)) for item in items[:limit])
    return visible if len(items) <= limit else f"{visible} and {len(items) - limit:,} more"
