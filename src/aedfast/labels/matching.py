"""Finding the recordings that labels refer to: by name, by class directory, and duplicates."""

import hashlib
import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import permutations
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from aedfast.audio.discovery import (
    AudioFile,
    find_audio,
    has_audio_suffix,
    iter_absolute_paths,
    make_path_absolute,
)
from aedfast.exceptions import AedfastWarning, InputError, LabelError
from aedfast.labels.annotations import (
    ANY_CLASS,
    BACKGROUND,
    IMPLICIT_NAME,
    NEGATIVE_LABELS,
    Annotation,
    Entry,
    Labels,
    get_unchecked_intervals,
)
from aedfast.labels.class_names import split_cells
from aedfast.labels.columns import TableOptions
from aedfast.labels.tables import format_list

_MAX_PATH_DEPTH = 32  # each depth that is looked up builds one index
_SAMPLE_BYTES = 4096
_IS_METADATA = attrgetter("is_metadata")
_WINDOWS_BYTES = {0xDC00 + b: bytes([b]).decode("cp1252", "replace") for b in range(128, 256)}

# As in dawn_labels.txt and dawn.Table.1.selections.txt.
LABEL_FILE_SUFFIX = re.compile(
    r"([ ._-](table(\.\d+)?|labels?|annotations?|selections?|birdnet|results))+$", re.IGNORECASE
)


type EntriesByFile = dict[int, list[Entry]]
"""Each recording's entries, keyed by its index in ``AudioIndex.files``."""


class LabelTable(NamedTuple):
    """A parsed label file. ``default_name`` is the recording that the file is named after."""

    path: Path
    default_name: str
    entries: dict[str, Entry]


def normalize_path(name: str) -> str:
    """Normalize a path to forward slashes and composed accents, without a leading ``./``."""
    if not name.isascii():  # bytes that are not UTF-8 are decoded as Windows-1252
        name = name.translate(_WINDOWS_BYTES)
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def iter_path_tails(name: str) -> Iterator[str]:
    """Yield ``a/b/c``, ``b/c`` and ``c``."""
    while name:
        yield name
        name = name.partition("/")[2]


def _remove_suffix(name: str) -> str:
    return name.rpartition(".")[0]


def _remove_audio_suffix(name: str) -> str:
    return _remove_suffix(name) if has_audio_suffix(name) else name


class AudioIndex:
    """Looks up recordings by name.

    A name may omit leading directories or the suffix, have leading directories from another
    computer, have another audio suffix, or differ in case. The closest kind of match is used, and
    two equally close matches are an error.
    """

    def __init__(self, files: list[AudioFile]) -> None:
        self.files = files
        self.exact = {
            normalize_path(file.name): file_index for file_index, file in enumerate(files)
        }
        self.exact |= {file.name: file_index for file_index, file in enumerate(files)}
        self._tail_indexes: dict[tuple[Callable[[str], str], int], dict[str, list[int]]] = {}

    @cached_property
    def _by_path(self) -> dict[str, int]:
        return {
            path: file_index
            for file_index, path in enumerate(iter_absolute_paths(f.path for f in self.files))
        }

    def find_paths(self, paths: Iterable[Path]) -> list[int | None]:
        """Return the index in ``files`` of each path, or None."""
        return [*map(self._by_path.get, iter_absolute_paths(paths))]

    def add_file(self, file: AudioFile) -> int:
        """Return the index of ``file`` in ``files``, and append it if its path is new."""
        file_index = self._by_path.setdefault(str(make_path_absolute(file.path)), len(self.files))
        if file_index == len(self.files):
            self.files.append(file)
        return file_index

    def find_path(self, name: str) -> Path | None:
        """Return the path of the recording called ``name``, or None."""
        file_index = self.find_index(name)
        return None if file_index is None else self.files[file_index].path

    def find_index(self, name: str) -> int | None:
        """Return the index in ``files`` of the recording called ``name``, or None."""
        spelling = name if name in self.exact else normalize_path(name)
        if spelling in self.exact:
            return self.exact[spelling]
        queries: list[tuple[str, Callable[[str], str]]] = [(name, str), (name, _remove_suffix)]
        if has_audio_suffix(name):  # the recording may have been converted to another format
            queries.append((_remove_suffix(name), _remove_audio_suffix))
        for query, transform in queries:
            indices = self._match_tail(query, transform)
            if len(indices) > 1:
                raise LabelError(
                    f"{name!r} could be any of "
                    f"{format_list([self.files[n].name for n in indices])}; "
                    "give its directory and suffix in the labels"
                )
            if indices:
                return indices[0]
        return None

    def _match_tail(self, name: str, transform: Callable[[str], str]) -> list[int]:
        """Return the recordings whose transformed paths share the longest tail with ``name``."""
        key = "/".join(normalize_path(name).casefold().lstrip("/").split("/")[-_MAX_PATH_DEPTH:])
        for tail in iter_path_tails(key):
            depth = tail.count("/") + 1
            indices = self._get_tail_index(transform, depth).get(tail, [])
            if len(indices) > 1 or tail != key:
                # Directories may be dropped from the name only above the directory that was
                # searched: "north/a.wav" never matches "south/a.wav".
                names = {
                    n: transform(normalize_path(self.files[n].name).casefold()) for n in indices
                }
                complete = [n for n in indices if f"/{tail}".endswith(f"/{names[n]}")]
                indices = complete or (indices if tail == key else [])
            if len(indices) > 1:  # Case.wav may be beside case.wav
                ending = "/".join(name.replace("\\", "/").split("/")[-depth:])
                paths = {
                    n: transform(make_path_absolute(self.files[n].path).as_posix()) for n in indices
                }
                indices = [n for n in indices if paths[n].endswith(ending)] or indices
            if indices:
                return indices
        return []

    def _get_tail_index(self, transform: Callable[[str], str], depth: int) -> dict[str, list[int]]:
        """Return the recordings by the last ``depth`` parts of their transformed absolute paths."""
        if (transform, depth) not in self._tail_indexes:
            index = self._tail_indexes[transform, depth] = defaultdict(list)
            for path, file_index in self._by_path.items():
                parts = transform(normalize_path(path).casefold()).rsplit("/", depth)
                if len(parts) > depth:
                    index["/".join(parts[1:])].append(file_index)
        return self._tail_indexes[transform, depth]


def warn_of_conflicting_copies(labels: Labels) -> None:
    """Warn of identical files of which one has a class where another is labelled without it."""
    groups = [list(range(len(labels)))]
    # Recorders write many files of one size, so a sample is compared before the whole contents.
    for get_key in (_get_file_size, _read_middle_bytes, _hash_file):
        by_key: dict[Hashable, list[int]] = defaultdict(list)
        for group_index, group in enumerate(groups):
            for index in group:
                with suppress(OSError):  # reported when the recording is read
                    if key := get_key(labels.paths[index]):
                        by_key[group_index, key].append(index)
        groups = [group for group in by_key.values() if len(group) > 1]
    conflicts = []
    for group in groups:
        # One copy for each distinct set of labels bounds the number of pairs.
        distinct = {repr((labels.tags[i], labels.events[i], labels.unchecked[i])): i for i in group}
        for first, second in permutations(distinct.values(), 2):
            if name := _find_contradicted_class(labels, first, second):
                paths = ", ".join(str(labels.paths[index]) for index in group)
                conflicts.append(f"{paths} (class {name!r})")
                break
    if conflicts:
        message = f"identical files have opposite labels: {'; '.join(conflicts)}"
        warnings.warn(message, AedfastWarning, stacklevel=3)


def _find_contradicted_class(labels: Labels, first: int, second: int) -> str | None:
    """Return a class that is present in recording ``first`` and absent there in ``second``."""
    for name in sorted({*labels.tags[first]} - {*labels.tags[second]}):
        intervals = get_unchecked_intervals(labels.unchecked[second], name)
        if not intervals or any(
            all(offset <= event.onset or event.offset <= onset for onset, offset in intervals)
            for event in labels.events[first] or ()
            if event.label == name
        ):
            return name
    return None


def _get_file_size(path: Path) -> int:
    return path.stat().st_size


def _read_middle_bytes(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        file.seek(_get_file_size(path) // 2)
        return file.read(_SAMPLE_BYTES)


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


# "train" is also a sound, so these names are rejected only if there is no other class.
_GENERIC_NAMES = {"audio", "wav", "wavs", "recordings", "train", "test", "val", "valid", "eval"}
_NEGATIVE_NAMES = {"noise", "other", "background", "silence", "negative", "negatives"}
# These are negatives only as a source beside tables. Among class directories they may be a class.
_NEGATIVE_SOURCE_NAMES = {"negative", "negatives"}


def _read_class_directories(
    inputs: list[Path], separator: str | None, *, is_only_source: bool
) -> list[dict[Path, Entry]]:
    """Return the entries of the recordings in class directories, grouped by input directory.

    ``inputs`` are either parents of class directories, or class directories or their files.
    """
    names_by_root = _find_class_names(inputs, is_only_source=is_only_source)
    names = {name for by_path in names_by_root for name in by_path.values()}
    split = split_cells(names, separator=separator, is_plural=False, has_row_per_tag=False)
    tags = {name: [t for t in split[name] if t.casefold() not in NEGATIVE_LABELS] for name in names}
    for path in () if is_only_source else map(make_path_absolute, inputs):
        if path.name in tags and path.name.casefold() in _NEGATIVE_SOURCE_NAMES:
            tags[path.name] = []
    classes = {tag.casefold() for name in names for tag in tags[name]}
    has_negatives = not all(tags.values())
    if (is_only_source and not classes) or (classes <= _GENERIC_NAMES and not has_negatives):
        raise LabelError(
            f"there are no class directories or label files in {format_list(inputs)}; put each "
            "class's recordings in a directory named after it, or give a table with --labels"
        )
    if suspicious := sorted(c for c in classes if c in _NEGATIVE_NAMES or c.startswith("-")):
        message = (
            f"the directories {format_list(suspicious)} are learned as classes, although such "
            f"names often mean negatives; if they do, move their recordings into {BACKGROUND}"
        )
        warnings.warn(message, AedfastWarning, stacklevel=5)
    annotations = {
        name: [Annotation(tag, None if tag == ANY_CLASS else True) for tag in tags[name]]
        for name in names
    }
    return [
        {path: Entry([*annotations[name]]) for path, name in by_path.items()}
        for by_path in names_by_root
    ]


def _find_class_names(inputs: list[Path], *, is_only_source: bool) -> list[dict[Path, str]]:
    """Return the name of each recording's class directory, grouped by input directory."""
    for path in inputs:
        if not path.exists():
            raise LabelError(f"no such file or directory: {path}")
    try:
        files = find_audio(inputs)
    except InputError:
        raise LabelError(
            f"there are no label files or recordings in {format_list(inputs)}"
        ) from None
    given = {*map(make_path_absolute, inputs)}
    # For each root, the subdirectory that contains each recording, or "" for the root itself.
    subdirectories: dict[Path, dict[Path, str]] = defaultdict(dict)
    for _, path in files:
        full_path = make_path_absolute(path)
        root = next((parent for parent in full_path.parents if parent in given), full_path.parent)
        parts = full_path.relative_to(root).parts
        subdirectories[root][path] = parts[0] if len(parts) > 1 else ""

    flat, nested = list[Path](), list[Path]()
    for root, names in subdirectories.items():
        if root.name.casefold() not in NEGATIVE_LABELS:
            is_flat = 2 * [*names.values()].count("") >= len(names)
            (flat if is_flat else nested).append(root)
    if flat and nested:
        raise LabelError(
            f"{format_list(flat)} contain recordings, but {format_list(nested)} contain "
            "directories, so the classes are unclear; give the one directory that contains a "
            "directory per class"
        )
    has_several_sources = len(subdirectories) > 1 or not is_only_source
    return [
        dict.fromkeys(names, root.name)
        if has_several_sources and root not in nested
        else {path: name for path, name in names.items() if name}
        for root, names in subdirectories.items()
    ]


def has_labels(entries: list[Entry]) -> bool:
    return not all(map(_IS_METADATA, entries))


def warn_of_skipped(tables: list[Path], cause: str) -> None:
    if tables:
        message = f"skipped files that {cause}: {format_list(tables, 5)}"
        warnings.warn(message, AedfastWarning, stacklevel=5)


def match_class_directories(
    paths: list[Path], index: AudioIndex, options: TableOptions, *, is_only_source: bool
) -> EntriesByFile:
    """Return the entries of the indexed recordings that are in class directories.

    If the index holds no recording from one of ``paths``, all of its recordings are added.
    """
    if not paths:
        return {}
    without_table_options = TableOptions(separator=options.separator, channel=options.channel)
    if is_only_source and options != without_table_options:
        raise LabelError("options for a label table were given, but no table; add --labels")
    entries: EntriesByFile = {}
    for by_path in _read_class_directories(paths, options.separator, is_only_source=is_only_source):
        file_indices = index.find_paths(by_path)
        if all(file_index is None for file_index in file_indices):
            file_indices = [index.add_file(AudioFile(path.as_posix(), path)) for path in by_path]
        for file_index, entry in zip(file_indices, by_path.values(), strict=True):
            if file_index is not None:
                entries[file_index] = [entry]
    return entries


def match_tables(
    tables: list[LabelTable],
    index: AudioIndex,
    entries: EntriesByFile,
    all_missing: list[str] | None,
    *,
    follow_paths: bool,
) -> None:
    """Add the tables' entries to ``entries``.

    With ``follow_paths``, a name is first tried as a path from its table, and may extend ``index``.
    """
    # Then the names in the index are paths from the tables' directory, and need no system call.
    has_common_root = not entries and len({table.path.parent for table in tables}) == 1

    def find_recording(table: Path, name: str) -> int | None:
        if name == IMPLICIT_NAME:
            return _find_by_table_name(table, index)
        if follow_paths and not (has_common_root and name in index.exact):
            path = table.parent / normalize_path(name)
            # os.path returns False for a cell that is too long for a file name; pathlib raises.
            if os.path.isfile(path):  # noqa: PTH113
                return index.add_file(AudioFile(name, path))
        return index.find_index(name)

    empty_tables: list[Path] = []
    for table, _, table_entries in tables:
        missing: list[str] = []
        first_names: dict[int, str] = {}
        for name, entry in table_entries.items():
            file_index = find_recording(table, name)
            if file_index is not None:
                first_name = first_names.setdefault(file_index, name)
                if first_name != name and _are_in_different_directories(name, first_name):
                    raise LabelError(
                        f"{table}: {first_name!r} and {name!r} both lead to "
                        f"{index.files[file_index].path}; pass the directory that contains all the "
                        "recordings as the audio"
                    )
                entries.setdefault(file_index, []).append(entry)
            elif name == IMPLICIT_NAME and not entry.annotations:
                empty_tables.append(table)
            elif name == IMPLICIT_NAME and all_missing is None:
                raise _make_unnamed_table_error(table)
            elif not entry.is_metadata:
                missing.append(name or table.stem)
        if all_missing is not None:
            all_missing += missing
        elif missing:
            raise LabelError(
                f"{table}: no audio was found for {len(missing):,} of its recordings: "
                f"{format_list(missing, 20)}"
            )
    for file_index in [
        file_index for file_index, file_entries in entries.items() if not has_labels(file_entries)
    ]:
        del entries[file_index]
    if empty_tables and not entries and not all_missing:
        raise _make_unnamed_table_error(empty_tables[0])
    warn_of_skipped(empty_tables, "have no rows, and are named after no recording")


def _make_unnamed_table_error(table: Path) -> LabelError:
    return LabelError(
        f"{table}: it names no recordings, and no recording is named like it; add rows with "
        "a 'filename' column, or name it after its recording (a.txt for a.wav)"
    )


def _are_in_different_directories(first: str, second: str) -> bool:
    """Compare the directories that both names give, from the innermost outwards."""
    directories = (normalize_path(name).casefold().split("/")[-2::-1] for name in (first, second))
    return any(a != b for a, b in zip(*directories, strict=False))


def _find_by_table_name(table: Path, index: AudioIndex) -> int | None:
    """Return the index of the recording that an Audacity or Raven file is named after."""
    for name in (table.stem, LABEL_FILE_SUFFIX.sub("", table.stem)):
        for candidate in (
            str(make_path_absolute(table.parent) / name),
            f"{table.parent.name}/{name}",
            name,
        ):
            if (file_index := index.find_index(candidate)) is not None:
                return file_index
    return None
