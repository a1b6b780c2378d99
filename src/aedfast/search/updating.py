"""Updating an index to match the files on disk."""

# ruff: noqa: PTH114, PTH118 - pathlib is too slow for a call per file

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aedfast._parallel.cache import Cache
from aedfast._parallel.mapping import OnError, Progress, map_recordings, track_progress
from aedfast._serialization.signature import FileSignature, read_signature
from aedfast.audio.discovery import AudioFile, iter_absolute_paths, make_path_absolute
from aedfast.exceptions import AudioError, InputError
from aedfast.features.projection import ProjectedFeatures
from aedfast.features.reading import SegmentProcessor
from aedfast.features.segments import SegmentBlocks, Segments
from aedfast.search.archive import Archive
from aedfast.search.store import Codes, IndexEntry, IndexWriter, pack_vectors

COMMIT_SECONDS = 1.0  # a killed run loses this much work, plus its unfinished files


class IndexChanges(NamedTuple):
    """Counts of recordings, and warnings about individual files."""

    added: int = 0
    replaced: int = 0
    moved: int = 0
    dropped: int = 0
    unchanged: int = 0
    failed: int = 0
    notes: tuple[str, ...] = ()


class _EncodedRecording(NamedTuple):
    codes: Codes
    seconds: float
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Indexer(SegmentProcessor[_EncodedRecording]):
    projected: ProjectedFeatures
    cache: Cache | None = None

    @property
    def features(self) -> ProjectedFeatures:
        return self.projected

    def process_blocks(self, blocks: SegmentBlocks, skip: Any) -> _EncodedRecording:
        parts = []
        for rows, is_non_silent, _, end_of_stream in blocks:  # noqa: B007 - the last one is used
            parts.append(pack_vectors(rows, is_non_silent))
        assert end_of_stream
        return _EncodedRecording(np.concatenate(parts), *end_of_stream)

    def process_clips(self, clips: list[Segments]) -> list[_EncodedRecording]:
        return [
            _EncodedRecording(
                pack_vectors(clip.rows, clip.is_non_silent), clip.seconds, clip.warnings
            )
            for clip in clips
        ]


def get_input_root(files: Sequence[AudioFile]) -> Path:
    """Return the directory to which ``find_audio`` made the files' names relative."""
    for file in files:
        if not Path(file.name).is_absolute():
            return make_path_absolute(file.path).parents[file.name.count("/")]
    raise InputError(f"an index's recordings must be on one drive, unlike {files[0].path}")


def update_index(
    index_directory: Path,
    archive: Archive,
    files: Sequence[AudioFile],
    directories: Sequence[Path] | None,
    frame_cache: Cache | None,
    progress: Progress | None,
    on_error: OnError,
) -> tuple[IndexChanges, list[Path]]:
    """Analyse the ``files`` that are new or changed. Return the changes, and the analysed paths.

    Recordings that were moved are followed, and those that were deleted from below
    ``directories`` are dropped. With ``directories=None``, neither is done.
    """
    entries = {archive.get_path(entry): entry for entry in archive.snapshot}
    get_signature, notes = cache(read_signature), list[str]()
    resolver = _PathResolver(archive.root, set(entries))
    positions: dict[str, int] = {}  # in ``files``, by the path under which a file is indexed
    for position, path in enumerate(iter_absolute_paths(file.path for file in files)):
        first = positions.setdefault(resolver.resolve_path(path), position)
        if first != position:
            notes.append(f"{files[position].path}: it is the same file as {files[first].path}")

    moves, deleted = dict[str, str](), list[str]()
    if directories is not None:
        missing = {path: entries[path] for path in entries.keys() - positions if _is_missing(path)}
        moves = _match_moved_files(missing, [*positions.keys() - entries], get_signature)
        prefixes = tuple(
            _get_prefix(Path(resolver.resolve_path(path)))
            for path in iter_absolute_paths(directories)
        )
        is_mounted = cache(_is_mounted)
        for path in sorted(missing.keys() - moves):
            if not path.startswith(prefixes):
                continue
            if is_mounted(Path(path).parent):
                deleted.append(path)
                del entries[path]
            else:
                notes.append(f"{path}: kept, since its directory is empty or cannot be reached")
        entries = {moves.get(path, path): entry for path, entry in entries.items()}

    root = archive.root
    root_prefix = _get_prefix(root)
    if not all(path.startswith(root_prefix) for path in positions):
        root = _choose_root(root, get_input_root(files), [*entries, *positions])
        root_prefix = _get_prefix(root)
    names = {
        path: path.removeprefix(root_prefix).replace(os.sep, "/") for path in (*entries, *positions)
    }
    renamed = {
        path: entry._replace(name=names[path], former_names=(*entry.former_names, entry.name))
        for path, entry in entries.items()
        if names[path] != entry.name
    }
    kept_names = {entries[path].name for path in entries.keys() - renamed}
    writer = IndexWriter(index_directory, archive.snapshot)
    writer.move_entries(archive.snapshot.positions.keys() - kept_names, renamed.values(), root)
    entries |= renamed

    pending = [
        path
        for path in positions
        if path not in entries or entries[path].signature != get_signature(path)
    ]

    def iter_jobs() -> Iterator[tuple[Any, None]]:
        for path in pending:
            get_signature(path)  # before decoding, so that a change meanwhile is seen next time
            yield archive.select_channel(files[positions[path]].path), None

    analysed, commit_time = list[str](), time.monotonic() + COMMIT_SECONDS
    try:
        results = map_recordings(Indexer(archive.features, frame_cache), iter_jobs())
        results = track_progress(results, len(pending), "Indexing", progress)
        for path, result in zip(pending, results, strict=True):
            if isinstance(result, AudioError):  # any earlier vectors stay
                on_error(positions[path], result)
                continue
            signature = get_signature(path) or FileSignature(0, 0, 0)
            former_names = entries[path].former_names if path in entries else ()
            writer.append(
                names[path], result.seconds, signature, result.notes, result.codes, former_names
            )
            analysed.append(path)
            notes += [f"{files[positions[path]].path}: {note}" for note in result.notes]
            if time.monotonic() > commit_time:
                writer.commit()
                commit_time = time.monotonic() + COMMIT_SECONDS
    finally:
        writer.commit()
    writer.compact_vectors()

    replaced_count = len(entries.keys() & analysed)
    moved_count = len(set(moves.values()) - set(pending))
    changes = IndexChanges(
        added=len(analysed) - replaced_count,
        replaced=replaced_count,
        moved=moved_count,
        dropped=len(deleted),
        unchanged=len(positions) - len(pending) - moved_count,
        failed=len(pending) - len(analysed),
        notes=tuple(notes),
    )
    return changes, [files[positions[path]].path for path in analysed]


class _PathResolver:
    """Gives all the paths that lead to one file through symbolic links a single spelling."""

    def __init__(self, root: Path, indexed_paths: Collection[str]) -> None:
        self._root, self._indexed_paths = root, indexed_paths
        self._resolve_directory = cache(os.path.realpath)

    def _get_real_path(self, path: str) -> str:
        """Return ``os.path.realpath(path)``, with one system call for most files."""
        if os.path.islink(path):
            return os.path.realpath(path)
        directory, name = os.path.split(path)
        return os.path.join(self._resolve_directory(directory), name)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {self._get_real_path(path): path for path in self._indexed_paths}

    def resolve_path(self, path: str) -> str:
        """Return the indexed spelling of an absolute path, else one below the root, else itself."""
        if path in self._indexed_paths:
            return path
        real_path, real_root = self._get_real_path(path), self._resolve_directory(str(self._root))
        is_outside_root = not f"{path}{os.sep}".startswith(_get_prefix(self._root))
        if is_outside_root and Path(real_path).is_relative_to(real_root):
            path = str(self._root / Path(real_path).relative_to(real_root))
        return self._spellings.setdefault(real_path, path)


def _is_mounted(directory: Path) -> bool:
    """Return whether the nearest existing one of ``directory`` and its parents has visible entries.

    An empty directory or a dangling link is what an unmounted disk leaves behind.
    """
    nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    try:
        return any(not path.name.startswith(".") for path in nearest.iterdir())
    except OSError:
        return False


def _get_prefix(directory: Path) -> str:
    return str(directory).rstrip(os.sep) + os.sep


def _is_missing(path: str) -> bool:
    """Return whether ``path`` does not exist. An inaccessible file or a dangling link exists."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _match_moved_files(
    missing: dict[str, IndexEntry],
    new_paths: Sequence[str],
    get_signature: Callable[[str], FileSignature | None],
) -> dict[str, str]:
    """Map each ``missing`` path to any new path with the same base name, size and checksum."""
    candidates = defaultdict(list)
    for path in sorted(missing, reverse=True):
        candidates[Path(path).name, *missing[path].content_key].append(path)
    moves = {}
    for path in sorted(new_paths) if candidates else ():
        signature = get_signature(path)
        if signature and (
            old_paths := candidates[Path(path).name, signature.size, signature.checksum]
        ):
            moves[old_paths.pop()] = path
    return moves


def _choose_root(old_root: Path, input_root: Path, paths: list[str]) -> Path:
    """Return ``input_root`` if it holds all ``paths``, or else the common parent of both roots."""
    prefix = _get_prefix(input_root)
    if all(path.startswith(prefix) for path in paths):
        return input_root
    if input_root.anchor != old_root.anchor:
        raise InputError(
            f"an index's recordings must be on one drive, got {old_root}, {input_root}"
        )
    return Path(os.path.commonpath([old_root, input_root]))
