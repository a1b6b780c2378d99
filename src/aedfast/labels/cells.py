"""Interpreting the cells of a label table: which classes each row names, and their presence."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from operator import itemgetter

from aedfast.exceptions import LabelError
from aedfast.labels.annotations import ANY_CLASS, MISSING_VALUES, Annotation, is_class
from aedfast.labels.class_names import split_cells
from aedfast.labels.columns import Layout, TableOptions, parse_seconds
from aedfast.labels.tables import NO_STORED_VALUE, NumberedRows, format_list

UNLABELLED_ROW = (Annotation(ANY_CLASS, None),)
"""The annotations of a timed row without a label."""

_FLAG_ALIASES = {"pos": "1", "neg": "0", "unk": "?"}  # as in DCASE's few-shot tables
# A "flag" is a cell that gives a presence.
PRESENCE_BY_FLAG: dict[str, bool | None] = {
    **dict.fromkeys(["1", "true", "yes", "y", "x", "✓", "✔", "present"], True),
    **dict.fromkeys(["0", "false", "no", "n", "", "-", "absent"], False),
    **dict.fromkeys(["?", "na", "n/a", "#n/a", "nan", "null", "unknown", "unsure"], None),
}
_REJECTION_WORDS = frozenset(
    {"rejected", "wrong", "incorrect", "absent", "negative", "false positive", "fp"}
)
_MIN_CLASSES_FOR_ATTRIBUTE = 20
_SAMPLE_ROWS = 100
_FORMULA_ERROR = re.compile(r"#(N/A|NV|NAME\?|[A-Z/0]+!)")
_STRUCTURED_DATA = re.compile(r"""\[\s*[\[{]|\{\s*["']|\[[^"'\]]*,.*\]$""")  # not lists of names
_DATE = re.compile(r"\d{4}[-/]")
# These match the output of `normalize_heading`.
_PRESENCE_HEADING = re.compile("(is)?(present|presence(absence)?|detected|heard|occurs|occurrence)")
_NON_LABEL_HEADING = re.compile(".*(date|time|path|file|site|location|annotator|observer).*")
_IGNORED_HEADING = re.compile(
    r"view|id|index|row|no|unnamed\d+||autoid|.*(freq|hz).*|fmin|fmax|(common|scientific)name"
    "|(class|label|species|category)(id|code|index)"
    "|samplingprobability|model|archive|design|census|clip"  # the columns of `aedfast sample`
)
_CLASS_HINT = re.compile(".*(label|species|tags|classes).*")
_PRESENCE_HINT = re.compile(
    ".*(presen|absen|verdict|correct|valid|verif|confirm|accept|approv|reject|negative|exclude).*"
)
_COUNT_HINT = re.compile(".*(count|number|abundance|individuals)s?|n")
_TIME_HINT = re.compile(".*(start|begin|onset|offset|stop).*|(end|time|sec).*|from|to|t[012]?")


@lru_cache(1024)
def normalize_flag(cell: str) -> str:
    """Return ``cell`` as it would be spelled in ``PRESENCE_BY_FLAG``: ``1.00`` becomes ``1``."""
    number = parse_seconds(cell)
    if number in (0, 1):
        return str(int(number))
    return _FLAG_ALIASES.get(cell.casefold(), cell.casefold())


def _iter_column(body: NumberedRows, column: int) -> Iterable[str]:
    return map(itemgetter(column), map(itemgetter(1), body))


def _get_values(body: NumberedRows, column: int) -> set[str]:
    return {*_iter_column(body, column)}


def _get_flags(body: NumberedRows, column: int) -> set[str]:
    """Return the distinct flags of a column, or an empty set if it has any other value."""
    for rows in (body[:_SAMPLE_ROWS], body):  # the sample rejects most columns quickly
        flags = {*map(normalize_flag, _get_values(rows, column))}
        if not flags <= PRESENCE_BY_FLAG.keys():
            return set()
    return flags


def _has_both_presences(flags: set[str]) -> bool:
    return {True, False} <= {*map(PRESENCE_BY_FLAG.get, flags)}


def _is_presence_column(body: NumberedRows, column: int) -> bool:
    """Return whether a column has only flags, including an explicit presence and absence."""
    return _has_both_presences(_get_flags(body, column) - {"", "-"})


def _has_words(cells: Collection[str]) -> bool:
    return any(parse_seconds(cell) is None and any(map(str.isalpha, cell)) for cell in cells)


def _locate_cell(body: NumberedRows, column: int, cell: str) -> str:
    return next(f"row {number}" for number, row in body if row[column] == cell)


def infer_roles(
    body: NumberedRows, layout: Layout, options: TableOptions, messages: list[str]
) -> None:
    """Assign the label, presence and class columns in ``layout`` by their contents."""
    presence = [c for c in layout.unassigned if _PRESENCE_HEADING.fullmatch(layout.get_key(c))]
    _unassign_class_columns(body, layout)
    labels = layout.get_columns("label")
    if not (labels or options.class_name or options.label_column):
        labels = _guess_label_columns(body, layout, presence)
    labels = _disambiguate_label_columns(body, layout, labels)
    if len(labels) == 1 and not presence and _is_presence_column(body, labels[0]):
        if options.class_name:
            labels, presence = [], labels
        else:
            messages.append(
                f"{format_list(sorted(_get_values(body, labels[0])))} are read as classes; if they "
                "say whether one class is present, name it with --class-name"
            )
    layout.roles["label"] = labels
    if presence and (labels or options.class_name):
        layout.roles["present"] = presence
    elif presence and body:
        if not any(_is_presence_column(body, c) for c in {*layout.unassigned} - {*presence}):
            raise LabelError("it does not say what is present; name the class with --class-name")
        messages.append(
            f"there is no label column, so {layout.header[presence[0]]!r} is read as a class; "
            "if it says whether one class is present, name that class with --class-name"
        )


def _unassign_class_columns(body: NumberedRows, layout: Layout) -> None:
    """Treat columns of flags as classes, even if they are headed "stop", "note" or "class1"."""
    named_columns = [column for column, heading in enumerate(layout.header) if heading]
    flags = {column: found for column in named_columns if (found := _get_flags(body, column))}
    binary = {column for column in flags if flags[column] <= {"0", "1", "?"}}
    class_columns: set[int] = set()
    if any(flags[column] != {"?"} for column in binary):
        numbered = {c for c in layout.get_columns("label") if layout.header[c][-1].isdigit()}
        class_columns = {c for c in binary if "?" in flags[c] or c in numbered}
        if "onset" in layout.roles and binary.isdisjoint([*layout.unassigned, *numbered]):
            class_columns -= {*layout.get_columns("label")}  # the columns of 0 and 1 are times
    has_classes = any(any(flags.get(column, ())) for column in layout.unassigned)
    # In up to two rows, 0 and 1 may be row numbers.
    if has_classes and len(body) > 2 and "label" not in layout.roles:
        two_valued = {column for column in flags if _has_both_presences(flags[column])}
        times = layout.get_columns("onset", "offset", "duration")
        if "onset" not in layout.roles or two_valued.issuperset(times):
            class_columns |= two_valued - {*layout.get_columns("file", "fold", "group", "channel")}
    roles = {role: sorted({*columns} - class_columns) for role, columns in layout.roles.items()}
    layout.roles = {role: columns for role, columns in roles.items() if columns}
    layout.unassigned = sorted(class_columns.union(layout.unassigned))


def _guess_label_columns(body: NumberedRows, layout: Layout, presence: list[int]) -> list[int]:
    """Return the columns of words under unknown headings, unless there is a column per class."""
    values = {
        column: {*map(normalize_flag, _get_values(body, column))}
        for column in layout.unassigned
        if column not in presence
    }
    has_positives = any(PRESENCE_BY_FLAG.get(cell) for cells in values.values() for cell in cells)
    if has_positives and not layout.is_raven:  # Raven's measurements may be 0 or 1
        return []
    return [
        column
        for column, cells in values.items()
        if _has_words(cells - PRESENCE_BY_FLAG.keys())
        and not _NON_LABEL_HEADING.fullmatch(layout.get_key(column))
    ]


def _disambiguate_label_columns(
    body: NumberedRows, layout: Layout, columns: list[int]
) -> list[int]:
    """Keep numbered columns such as "label1" and "label2", or else the only column of words."""
    if len(columns) < 2 or all(re.search(r"\d$", layout.header[c]) for c in columns):
        return columns
    with_words = [column for column in columns if _has_words(_get_values(body, column))]
    if len(with_words) == 1 or not body:
        return with_words
    raise layout.make_ambiguity_error("label", with_words or columns)


def has_manual_id_column(layout: Layout) -> bool:
    """Return whether the labels are Kaleidoscope's, in which a blank means "not checked"."""
    columns = layout.get_columns("label")
    return bool(layout.header) and [*map(layout.get_key, columns)] == ["manualid"]


def parse_label_columns(
    body: NumberedRows,
    layout: Layout,
    row_keys: Iterable[object],
    options: TableOptions,
    messages: list[str],
) -> list[Sequence[Annotation]]:
    """Return each row's annotations, without times, in a table with label columns.

    ``row_keys`` are equal for rows that describe the same recording or interval.
    """
    columns, presence_column = layout.roles["label"], layout.get_column("present")
    is_timed = "onset" in layout.roles
    is_track = is_timed and not layout.header and "file" not in layout.roles
    # Exported detections and verdicts have one class per row, whose name may contain anything.
    # Exported label tracks have three decimals, and those that Audacity saves have six.
    is_export = (is_timed and bool({"score", "Score", "present"} & {*layout.header})) or (
        is_track and all(cell[-4:-3] == "." for cell in _iter_column(body, 0))
    )
    has_one_tag_per_cell = len(columns) > 1 or is_export
    separator = "" if options.separator is None and has_one_tag_per_cell else options.separator
    keys = None if has_one_tag_per_cell else row_keys
    tag_maps = [_split_column(body, layout, column, keys, separator) for column in columns]
    secondary = layout.get_columns("secondary_labels")
    tag_maps += [_split_column(body, layout, c, None, options.separator) for c in secondary]
    if options.separator is None:
        cell_tags = [item for tag_map in tag_maps for item in tag_map.items()]
        unsplit = [cell for cell, tags in cell_tags if tags == [cell] and ";" in cell]
        if unsplit and (presence_column is not None or is_track):
            messages.append(
                f"{format_list(unsplit, 3)} is read as one class; --separator ';' would split it"
            )
        split = [cell for cell, tags in cell_tags if len(tags) > 1]
        if split and is_track:
            messages.append(
                f"{format_list(split, 3)} is read as several classes; --separator '' would keep it"
            )
    is_blank_unknown = is_timed or has_manual_id_column(layout)
    presences = {}
    if presence_column is not None:
        presences = _parse_flags(body, layout, presence_column) | {"": None}

    def parse_cells(cells: Sequence[str]) -> Sequence[Annotation]:
        tags = [
            tag for cell, tag_map in zip(cells, tag_maps, strict=False) for tag in tag_map[cell]
        ]
        if not tags and options.class_name:
            tags = [options.class_name]
        if not (tags or any(cells[: len(tag_maps)])) and is_blank_unknown:
            return UNLABELLED_ROW
        present = True if presence_column is None else presences[cells[-1]]
        if presence_column is not None and present and tags and not any(map(is_class, tags)):
            return [Annotation(ANY_CLASS, False)]
        return [
            Annotation(tag, None if tag == ANY_CLASS and present else present)
            for tag in filter(is_class, tags)
        ]

    used_columns = layout.get_columns("label", "secondary_labels", "present")
    if not used_columns:
        return [parse_cells(())] * len(body)
    # Each distinct combination of cells is parsed once.
    row_cells = [*map(itemgetter(*used_columns), map(itemgetter(1), body))]
    parsed = {key: parse_cells(key if len(used_columns) > 1 else [key]) for key in {*row_cells}}
    return [*map(parsed.__getitem__, row_cells)]


def _split_column(
    body: NumberedRows,
    layout: Layout,
    column: int,
    row_keys: Iterable[object] | None,
    separator: str | None,
) -> dict[str, list[str]]:
    """Map each distinct cell of a label column to its tags."""
    cells = dict.fromkeys(_iter_column(body, column))
    for cell in cells:
        _check_formula_result(body, column, cell)
        if separator != "" and _STRUCTURED_DATA.match(cell):
            raise LabelError(
                f"{_locate_cell(body, column, cell)} has JSON or similar as its label, as Label "
                "Studio writes; make a table with a row per label: filename, onset, offset, label"
            )
    has_row_per_tag = False
    if row_keys is not None and any("," in cell or "\n" in cell for cell in cells):
        first_cells: dict[object, str] = {}
        rows = zip(row_keys, _iter_column(body, column), strict=True)
        has_row_per_tag = any(first_cells.setdefault(key, cell) != cell for key, cell in rows)
    is_plural = "onset" not in layout.roles
    if layout.header:
        heading = layout.get_key(column)
        is_plural = heading.endswith("s") and not heading.endswith(("class", "species"))
    return split_cells(
        cells, separator=separator, is_plural=is_plural, has_row_per_tag=has_row_per_tag
    )


def _check_formula_result(body: NumberedRows, column: int, cell: str) -> None:
    if cell == NO_STORED_VALUE:
        raise LabelError(
            f"{_locate_cell(body, column, cell)} has a formula with no stored value; "
            "open the workbook in a spreadsheet and save it again"
        )
    if _FORMULA_ERROR.fullmatch(cell):
        location = _locate_cell(body, column, cell)
        raise LabelError(f"{location} has the spreadsheet error {cell!r} as its label")


def _parse_flags(body: NumberedRows, layout: Layout, column: int) -> dict[str, bool | None]:
    """Map each distinct cell of a presence or class column to its presence."""
    cells = dict.fromkeys(_iter_column(body, column))
    for cell in cells:
        if normalize_flag(cell) not in PRESENCE_BY_FLAG:
            _check_formula_result(body, column, cell)
            raise LabelError(
                f"{_locate_cell(body, column, cell)} has {cell!r} under {layout.header[column]!r}; "
                "expected 1 (present), 0 (absent) or ? (not checked)"
            )
    return {cell: PRESENCE_BY_FLAG[normalize_flag(cell)] for cell in cells}


def parse_class_columns(
    body: NumberedRows, layout: Layout, messages: list[str]
) -> list[Sequence[Annotation]]:
    """Return each row's annotations, without times, in a table with a column per class."""
    is_timed = "onset" in layout.roles
    ignored, empty, columns = [], [], []
    for column in [] if layout.is_raven else layout.unassigned:
        name, cells = layout.header[column], [*_iter_column(body, column)]
        invalid = {cell for cell in {*cells} if normalize_flag(cell) not in PRESENCE_BY_FLAG}
        invalid.discard(NO_STORED_VALUE)
        if invalid and 2 * sum(map(invalid.__contains__, cells)) > sum(map(bool, cells)):
            ignored.append(name)
            continue
        presences = _parse_flags(body, layout, column)
        if is_class(name):
            annotations = {cell: Annotation(name, present) for cell, present in presences.items()}
            columns.append(map(annotations.__getitem__, cells))
            if {*presences.values()} == {False}:
                empty.append(name)
    has_class_columns = len(ignored) < len(layout.unassigned)
    if not (has_class_columns or is_timed) and layout.get_columns("group", "fold"):
        return [()] * len(body)  # a metadata table
    if not columns and (is_timed or not has_class_columns):
        raise LabelError(
            f"no labels were found among the columns {format_list(layout.header)}; name the column "
            "with --label-column, name the one class of all its rows with --class-name, "
            "or give each class a column of 0 and 1"
        )
    for names, cause in ((ignored, "do not contain 0 and 1"), (empty, "mark no recording")):
        if names:
            messages.append(f"these columns {cause}, and so are not classes: {format_list(names)}")
    layout.roles["class"] = layout.unassigned
    return [*zip(*columns, strict=True)] or [()] * len(body)


def report_unused_columns(
    body: NumberedRows, layout: Layout, options: TableOptions, messages: list[str]
) -> None:
    """Add a message for the unused columns that may change the meaning of the labels."""
    unused_roles = set() if "onset" in layout.roles else {"offset", "score"}
    used = layout.get_columns(*layout.roles.keys() - unused_roles)
    suspicious = [
        layout.header[column]
        for column in sorted({*range(len(layout.header))} - {*used})
        if _may_affect_labels(body, layout, column, options)
    ]
    if suspicious:
        messages.append(
            "these columns are not read, but may change what the labels mean: "
            f"{format_list(suspicious)}. To use one, rename it to 'present', 'secondary_labels', "
            "'onset' or 'offset'"
        )


def _may_affect_labels(
    body: NumberedRows, layout: Layout, column: int, options: TableOptions
) -> bool:
    """Return whether a column appears to contain presences, more classes, times or JSON."""
    key = layout.get_key(column)
    if _PRESENCE_HINT.fullmatch(key):
        return True
    if _IGNORED_HEADING.fullmatch(key):
        return False
    all_cells = _get_values(body, column)
    cells = all_cells - MISSING_VALUES
    if not cells:
        return False
    if _REJECTION_WORDS & {*map(str.casefold, cells)} or any(map(_STRUCTURED_DATA.match, cells)):
        return True
    if _CLASS_HINT.fullmatch(key) and _has_words(cells) and not options.label_column:
        return True
    if _TIME_HINT.fullmatch(key) and "onset" not in layout.roles and not options.ignore_times:
        return all(cell[0].isdigit() and not _DATE.match(cell) for cell in cells)
    presences = {PRESENCE_BY_FLAG.get(normalize_flag(cell), "other") for cell in cells}
    has_gaps = None in presences or cells != all_cells
    if False in presences or (True in presences and has_gaps):
        # Among other numbers, 0 and 1 are measurements.
        is_measurement = any(parse_seconds(cell) not in (None, 0, 1) for cell in cells)
        if not is_measurement or _COUNT_HINT.fullmatch(key):
            # With many classes, a column that the label determines is an attribute of the class.
            return not any(
                len(_get_values(body, label)) >= _MIN_CLASSES_FOR_ATTRIBUTE
                and _is_determined_by(body, column, label)
                for label in layout.roles["label"]
            )
    return any(
        _has_words(cells & _get_values(body, label)) and not _is_determined_by(body, column, label)
        for label in layout.roles["label"]
    )


def _is_determined_by(body: NumberedRows, column: int, label_column: int) -> bool:
    """Return whether each label has one value in ``column``, and labels repeat enough to tell."""
    n_pairs = len({(row[label_column], row[column]) for _, row in body})
    return n_pairs == len(_get_values(body, label_column)) < len(body) / 2
