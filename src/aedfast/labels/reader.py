"""Reading label sources and class hierarchies."""

from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from aedfast.audio.discovery import (
    AudioFile,
    AudioPath,
    InputPaths,
    convert_to_paths,
    find_audio,
    has_audio_suffix,
    make_path_absolute,
    walk_directory,
)
from aedfast.audio.metadata import TimeExpandedSource, TriggeredSource, extract_groups
from aedfast.audio.reader import RecordingReader, probe_recording, warn_editor_time_mismatch
from aedfast.exceptions import AudioError, InputError, LabelError
from aedfast.labels.annotations import Labels, merge_entries
from aedfast.labels.boxes import DurationLookup
from aedfast.labels.class_names import split_cells
from aedfast.labels.columns import TableOptions, check_named_columns, normalize_heading
from aedfast.labels.matching import (
    LABEL_FILE_SUFFIX,
    AudioIndex,
    EntriesByFile,
    LabelTable,
    has_labels,
    match_class_directories,
    match_tables,
    normalize_path,
    warn_of_conflicting_copies,
    warn_of_skipped,
)
from aedfast.labels.parser import (
    add_path_to_label_errors,
    emit_table_warnings,
    read_entries,
)
from aedfast.labels.tables import TABLE_SUFFIXES, NotLabelsError, format_list, read_rows


def read_labels(
    source: InputPaths,
    audio: InputPaths | None = None,
    *,
    file_column: str | None = None,
    label_column: str | None = None,
    onset_column: str | None = None,
    offset_column: str | None = None,
    fold_column: str | None = None,
    group_column: str | None = None,
    group_pattern: str | None = None,
    separator: str | None = None,
    ignore_times: bool = False,
    encoding: str | None = None,
    sheet: str | None = None,
    class_name: str | None = None,
    channel: int | None = None,
) -> Labels:
    """Read labels and find the recordings that they describe.

    Parameters
    ----------
    source
        One or more label sources, which are merged: tables (CSV, TSV or workbooks), Audacity label
        tracks, Raven selection tables and directories. A directory holds class directories or,
        if ``audio`` is given, label files.
    audio
        The files or directories to search for recordings. Default: each label file's directory.
    file_column, label_column, onset_column, offset_column, fold_column, group_column
        Headings of columns that are not recognised automatically. Each applies to the tables
        that have it, and at least one table must.
    group_pattern
        A regular expression that finds each recording's group, such as its site, in its path
        relative to ``audio``. The group is the first capture group, or else the whole match.
    separator
        What separates the tags in a cell. ``""`` keeps each cell whole.
    ignore_times
        Read a timed table as tags on whole recordings.
    encoding
        The text encoding, if it is not UTF-8, UTF-16 or Windows-1252.
    sheet
        The sheet to read, in a workbook that has several.
    class_name
        The class of the rows that have no label, such as Raven's bare boxes.
    channel
        Keep only this channel's labels, counting from 1. The paths then read that channel too.

    Returns
    -------
    Labels
        One entry per labelled recording, with times in seconds.

    Raises
    ------
    LabelError
        If the labels are unreadable or ambiguous, or name missing recordings.
    """
    options = TableOptions(
        file_column,
        label_column,
        onset_column,
        offset_column,
        fold_column,
        group_column,
        separator,
        ignore_times,
        encoding,
        sheet,
        class_name,
        channel,
    )
    labels = load_labels(source, audio, options, group_pattern=group_pattern)
    if channel is not None:
        paths: list[Any] = [AudioPath(path, channel=channel) for path in labels.paths]
        labels = replace(labels, paths=paths)
    return labels


def load_training_labels(
    source: InputPaths,
    audio: InputPaths | None,
    options: TableOptions,
    missing: list[str] | None = None,
    group_pattern: str | None = None,
) -> Labels:
    """Call ``load_labels``, and warn of identical files whose labels conflict."""
    labels = load_labels(source, audio, options, missing, group_pattern)
    warn_of_conflicting_copies(labels)
    return labels


def load_labels(
    source: InputPaths,
    audio: InputPaths | None,
    options: TableOptions,
    missing: list[str] | None = None,
    group_pattern: str | None = None,
) -> Labels:
    """Read and merge label sources. Names without audio raise, or are appended to ``missing``."""
    if group_pattern is not None and options.group_column:
        raise LabelError("--group-pattern and --group-column both set the groups; give only one")
    sources = convert_to_paths(source)
    class_paths: list[Path] = []
    files: list[AudioFile] = []
    if audio is not None:
        files = find_audio(audio)
    else:
        class_paths = [path for path in sources if path.is_dir() or has_audio_suffix(path.name)]
        if class_paths:  # a shell's "data/*" also matches files that are not tables
            sources = [path for path in sources if _is_table_file(path)]
        with suppress(InputError):  # the rows may hold paths that lead to other directories
            files = find_audio([*class_paths, *dict.fromkeys(path.parent for path in sources)])
    index = AudioIndex(files)

    def get_duration(name: str) -> float | None:
        with suppress(AudioError):
            if (path := index.find_path(name)) is not None:
                return probe_recording(path).seconds
        return None

    tables, class_paths = _read_sources(sources, class_paths, options, get_duration)
    entries = match_class_directories(class_paths, index, options, is_only_source=not tables)
    match_tables(tables, index, entries, missing, follow_paths=audio is None)
    if not entries and not missing:
        raise LabelError(f"no labels were found in {format_list(sources)}")
    unlabelled = [file.path for file_index, file in enumerate(files) if file_index not in entries]
    labels = _merge_by_file(entries, index, unlabelled)
    _check_event_times(labels)
    if group_pattern is not None:
        names = [normalize_path(index.files[file_index].name) for file_index in entries]
        labels = replace(labels, groups=extract_groups(names, group_pattern))
    return labels


def load_labels_by_name(source: InputPaths, options: TableOptions) -> tuple[Labels, bool]:
    """Read labels whose audio may be unavailable, and say whether all ``paths`` are real files.

    A recording that is in no class directory gets its name in the table as its path.
    """
    sources = convert_to_paths(source)
    tables, class_paths = _read_sources(sources, [], options)
    index = AudioIndex(find_audio(class_paths) if class_paths else [])
    by_file = match_class_directories(class_paths, index, options, is_only_source=not tables)
    entries = {
        str(index.files[file_index].path): file_entries
        for file_index, file_entries in by_file.items()
    }
    for path, default_name, table in tables:
        # An empty table that is given directly describes no recording, unless it is a .txt file.
        describes_recording = path not in sources or path.suffix.lower() == ".txt"
        for name, entry in table.items():
            if name or entry.annotations or describes_recording:
                key = normalize_path(name or default_name)
                entries.setdefault(str(index.find_path(key) or key) if by_file else key, []).append(
                    entry
                )
    entries = {
        name: file_entries for name, file_entries in entries.items() if has_labels(file_entries)
    }
    return merge_entries([*map(Path, entries)], [*entries.values()]), not tables


def load_labels_for_files(
    tables: list[Path], files: list[AudioFile], options: TableOptions
) -> Labels:
    """Read labels for the recordings in ``files``, which are not opened."""
    index = AudioIndex(files)
    entries: EntriesByFile = {}
    match_tables(read_label_tables(tables, options), index, entries, None, follow_paths=True)
    if not entries:
        raise LabelError(f"no labels were found in {format_list(tables)}")
    return _merge_by_file(entries, index)


def read_regions(tables: list[Path], files: list[AudioFile]) -> list[list[tuple[float, float]]]:
    """Return each file's intervals, whatever their labels. Rows for other files are ignored."""
    missing: list[str] = []
    entries: EntriesByFile = {}
    parsed = read_label_tables(tables, TableOptions(only_times=True))
    match_tables(parsed, AudioIndex(files), entries, missing, follow_paths=False)
    if not entries:
        raise LabelError(
            f"{format_list(tables, 3)} names none of these recordings, only "
            f"{format_list(missing, 3)}"
        )
    return [
        [event[:2] for entry in entries.get(file_index, ()) for event in entry.events or ()]
        for file_index in range(len(files))
    ]


def read_label_tables(
    sources: list[Path], options: TableOptions, suffixes: Set[str] = TABLE_SUFFIXES
) -> list[LabelTable]:
    """Parse the label files in ``sources``. Every directory must contain at least one."""
    tables, directories = _read_sources(sources, [], options, suffixes=suffixes)
    if directories:
        raise NotLabelsError(f"there are no label files in {format_list(directories)}")
    return tables


def find_label_files(source: InputPaths) -> list[Path]:
    """Return the label files in the given files and directories."""
    return [
        table for path in convert_to_paths(source) for table in _list_tables(path, TABLE_SUFFIXES)
    ]


def _is_table_file(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()


def _list_tables(path: Path, suffixes: Set[str]) -> list[Path]:
    if not path.exists():
        raise LabelError(f"no such file or directory: {path}")
    if not path.is_dir():
        return [path]
    tables = (path / name for name in walk_directory(path, suffixes))
    # Excel keeps "~$labels.xlsx" beside a workbook while it is open.
    return [t for t in tables if not (t.name.startswith("~$") or t.stem.endswith(".status"))]


def _read_sources(
    sources: list[Path],
    class_paths: list[Path],
    options: TableOptions,
    get_duration: DurationLookup | None = None,
    suffixes: Set[str] = TABLE_SUFFIXES,
) -> tuple[list[LabelTable], list[Path]]:
    """Return the tables in ``sources``, and ``class_paths`` plus the sources that have none."""
    candidates = {source: _list_tables(source, suffixes) for source in sources}
    given_directly = {make_path_absolute(source) for source in sources}
    headings: set[str] | None = set() if sum(map(len, candidates.values())) > 1 else None
    tables: list[LabelTable] = []
    messages: list[tuple[Path, str]] = []
    skipped, other_paths = [], [*class_paths]
    for source, paths in candidates.items():
        n_tables_before = len(tables)
        for path in paths:
            if path != source and make_path_absolute(path) in given_directly:
                continue
            try:
                entries = read_entries(path, options, get_duration, headings, messages)
            except NotLabelsError:
                if path == source and not class_paths:
                    raise
                skipped.append(path)
                continue
            directory = Path() if path == source else path.parent.relative_to(source)
            stem = LABEL_FILE_SUFFIX.sub("", path.stem) or path.stem
            tables.append(LabelTable(path, (directory / stem).as_posix(), entries))
        if len(tables) == n_tables_before and source.is_dir():
            other_paths.append(source)
    emit_table_warnings(messages)
    if headings is not None and any(e.annotations for t in tables for e in t.entries.values()):
        check_named_columns(options, sorted(headings))
    warn_of_skipped(skipped, "have no column of file names or times")
    _resolve_metadata_tables(tables, has_other_labels=bool(other_paths))
    return tables, other_paths


def _resolve_metadata_tables(tables: list[LabelTable], *, has_other_labels: bool) -> None:
    """Keep ``class_name`` on the rows of metadata tables only if no other source has labels."""
    rows = [entry for table in tables for entry in table.entries.values()]
    if not has_other_labels and all(entry.is_metadata for entry in rows):
        for entry in rows:
            entry.is_metadata = not entry.annotations
        return
    unused = []
    for path, _, entries in tables:
        metadata = [entry for entry in entries.values() if entry.is_metadata]
        for entry in metadata:
            entry.annotations, entry.default = [], "unknown"
        if metadata and not any(entry.group or entry.fold for entry in metadata):
            unused.append(path)
    warn_of_skipped(unused, "have no column of labels, times, groups or folds")


def _merge_by_file(
    entries: EntriesByFile, index: AudioIndex, unlabelled: Iterable[Path] = ()
) -> Labels:
    return merge_entries(
        [index.files[file_index].path for file_index in entries], [*entries.values()], unlabelled
    )


def _check_event_times(labels: Labels) -> None:
    """Warn if an audio editor shows other times, and raise if an event starts after the end."""
    retimed_paths, late_events = [], []
    for path, events in zip(labels.paths, labels.events, strict=True):
        if events:
            # An unreadable recording is reported when it is analysed.
            with suppress(AudioError), RecordingReader(path) as reader:
                if isinstance(reader.source, TriggeredSource | TimeExpandedSource):
                    retimed_paths.append(path)
                if events[-1].onset >= (seconds := reader.source.read_info().seconds):
                    late_events.append((path, events[-1].onset, seconds))
    warn_editor_time_mismatch(retimed_paths)
    if late_events:
        path, onset, seconds = late_events[0]
        raise LabelError(
            f"an event starts at {onset:g} s in {path}, which is {seconds:g} s long; if the times "
            "are not seconds within the file, read just the tags with --ignore-times"
        )


def read_parents(path: Path) -> dict[str, list[str]]:
    """Return each parent's children, from the columns ``parent`` and ``child`` or ``children``."""
    with add_path_to_label_errors(path):
        rows = enumerate(read_rows(path), 1)
        for _, row in rows:
            keys = [normalize_heading(cell).removesuffix("ren").removesuffix("s") for cell in row]
            if "parent" in keys and "child" in keys:
                break
        else:
            raise LabelError("it needs the headings 'parent' and 'child'")
        columns = keys.index("parent"), keys.index("child")
        is_plural = normalize_heading(row[columns[1]]) != "child"
        pairs = []
        for row_number, row in rows:
            parent, child = (row[column] if column < len(row) else "" for column in columns)
            if any(row[len(keys) :]) or bool(parent) != bool(child):
                raise LabelError(f"row {row_number} needs a parent and a child, in one cell each")
            if parent:
                pairs.append((parent, child))
        cells = [child for _, child in pairs]
        tags = split_cells(
            cells, separator=None, is_plural=is_plural, has_row_per_tag=not is_plural
        )
    parents: dict[str, list[str]] = {}
    for parent, child in pairs:
        parents.setdefault(parent, []).extend(tags[child])
    return parents
