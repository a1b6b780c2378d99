"""An index's directory: a SQLite database of recordings, and one file of their vectors.

Vectors are only appended, and are synced before the database refers to them. So a reader needs no
lock, and a killed writer leaves at most unreferenced rows, which the next writer truncates.

This module has the vectors' 4-bit packing, the database's schema with its checksums and its
migration, the read-only ``Snapshot``, and the ``IndexWriter`` that appends, renames and compacts.
"""

import errno
import json
import math
import os
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aedfast._core import _quantized
from aedfast._core._quantized import ROW_BYTES
from aedfast._serialization.atomic import atomic_write, open_output
from aedfast._serialization.signature import INDEX_DATABASE, FileSignature, is_index
from aedfast.exceptions import InputError, ModelFileError
from aedfast.features.projection import MAX_CODE, QUANTIZATION_STEP, VECTOR_WIDTH
from aedfast.types import Float32, Int64, Mask

type Codes = NDArray[np.uint8]

VERSION = 2
APPLICATION_ID = int.from_bytes(b"aedx")
FEATURES_FILE, LOCK_FILE = "features.aed", "lock"
BUSY_TIMEOUT_SECONDS = 60
CHUNK_ROWS = 512  # rows of vectors per checksum
SAMPLED_CHUNK_COUNT = 64  # chunks that a reader verifies; a writer verifies all of them
MAX_UNUSED_FRACTION = 0.1  # of the rows; above it, the vectors file is compacted

_SYSTEM_ERRORS = tuple(
    f"SQLITE_{name}" for name in ("FULL", "IOERR", "BUSY", "CANTOPEN", "READONLY", "PERM")
)
_SETTING_TYPES = {
    "identity": str,  # random, and fixed when the index is created
    "revision": str,  # random, and new after every change
    "root": str,
    "relative_root": str,
    "options": dict,
    "learned_seconds": float,
    "generation": int,
    "n_rows": int,
    "features_checksum": int,
}
_FORMAT_1_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE recordings (
    first_row INTEGER PRIMARY KEY,
    n_rows INTEGER NOT NULL,
    name BLOB NOT NULL UNIQUE,
    seconds REAL NOT NULL,
    size INTEGER NOT NULL,
    mtime_ns INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    notes TEXT NOT NULL
);
"""


def pack_vectors(vectors: Float32, is_non_silent: Mask) -> Codes:
    levels = (vectors / np.float32(QUANTIZATION_STEP) + np.float32(MAX_CODE + 1.5)).astype(np.uint8)
    codes = levels[:, :ROW_BYTES] | levels[:, ROW_BYTES:] << 4
    codes[~is_non_silent] = 0
    return np.asarray(codes, np.uint8)


def unpack_codes(codes: Codes) -> Float32:
    vectors = np.empty((len(codes), VECTOR_WIDTH), np.float32)
    _quantized.dequantize_rows(codes, QUANTIZATION_STEP, vectors)
    return vectors


def mask_non_silent(codes: Codes) -> Mask:
    return np.asarray(codes[:, 0] > 0)


class IndexEntry(NamedTuple):
    """One recording's database row. ``name`` is its path relative to the archive's root."""

    first_row: int
    row_count: int
    name: str
    seconds: float
    signature: FileSignature
    warnings: tuple[str, ...]
    former_names: tuple[str, ...] = ()

    @property
    def content_key(self) -> tuple[int, int]:
        """The file's size and checksum, which identify it under any name."""
        return self.signature.size, self.signature.checksum


def can_create_index(directory: Path) -> bool:
    """Return whether an existing ``directory`` is empty, or holds only a killed run's files."""
    names = {path.name for path in directory.iterdir()}
    partial_prefixes = f".{INDEX_DATABASE}.", f".{FEATURES_FILE}."
    complete = {name for name in names if not name.startswith(partial_prefixes)}
    return complete in (set(), {LOCK_FILE}, {LOCK_FILE, FEATURES_FILE})


def _get_vectors_path(directory: Path, generation: int) -> Path:
    return directory / f"vectors-{generation:d}.bin"


@contextmanager
def _open_transaction(
    directory: Path, *, for_writing: bool = False
) -> Iterator[sqlite3.Connection]:
    """Yield a connection within one transaction, and translate SQLite's errors."""
    path = directory / INDEX_DATABASE
    if not is_index(directory):
        raise InputError(f"{directory} is not an index; make one with `aedfast index`")
    try:
        with closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS)) as connection, connection:
            connection.execute("PRAGMA trusted_schema = OFF")
            connection.execute("BEGIN IMMEDIATE" if for_writing else "BEGIN")
            if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise _make_damage_error(path, "its application_id is not aedfast's")
            if (version := _read_version(connection)) > VERSION:
                raise ModelFileError(
                    f"{directory} has format {version}, and this release reads up to {VERSION}; "
                    "upgrade aedfast"
                )
            yield connection
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorname", "").startswith(_SYSTEM_ERRORS):
            raise OSError(errno.EIO, str(error), str(path)) from None
        raise _make_damage_error(path, error) from None


def _make_damage_error(path: Path, cause: object) -> ModelFileError:
    return ModelFileError(f"{path} is damaged ({cause}); delete the index, and build it again")


def _read_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _read_settings(connection: sqlite3.Connection) -> dict[str, Any]:
    settings = {
        name: json.loads(text) for name, text in connection.execute("SELECT * FROM settings")
    }
    if _read_version(connection) == 1:
        settings["features_checksum"] = 0
    if {name: type(value) for name, value in settings.items()} != _SETTING_TYPES:
        raise ValueError("its settings are not those of an index")
    return settings


def _compute_features_checksum(directory: Path) -> int:
    return zlib.crc32((directory / FEATURES_FILE).read_bytes())


def _compute_chunk_checksum(codes: Codes, chunk: int) -> int:
    return zlib.crc32(codes[chunk * CHUNK_ROWS : (chunk + 1) * CHUNK_ROWS].data)


def _write_checksums(connection: sqlite3.Connection, codes: Codes, first_row: int = 0) -> None:
    """Store the checksum of every chunk of ``codes`` from ``first_row`` on."""
    chunks = range(first_row // CHUNK_ROWS, math.ceil(len(codes) / CHUNK_ROWS))
    connection.execute("DELETE FROM checksums WHERE chunk >= ?", (chunks.start,))
    rows = ((chunk, _compute_chunk_checksum(codes, chunk)) for chunk in chunks)
    connection.executemany("INSERT INTO checksums VALUES (?, ?)", rows)


def _verify_checksums(
    connection: sqlite3.Connection, directory: Path, snapshot: Snapshot, *, verify_all: bool
) -> None:
    """Verify the features file, and either all chunks of vectors or an evenly spaced sample."""
    if snapshot.settings["features_checksum"] != _compute_features_checksum(directory):
        raise _make_damage_error(
            directory / FEATURES_FILE, "it is not the file that the vectors were made with"
        )
    chunk_count = math.ceil(len(snapshot.codes) / CHUNK_ROWS)
    sample_size = chunk_count if verify_all else min(chunk_count, SAMPLED_CHUNK_COUNT)
    for chunk in np.linspace(0, chunk_count - 1, sample_size).round().astype(int).tolist():
        stored = connection.execute("SELECT checksum FROM checksums WHERE chunk = ?", (chunk,))
        if stored.fetchone() != (_compute_chunk_checksum(snapshot.codes, chunk),):
            path = _get_vectors_path(directory, snapshot.settings["generation"])
            raise _make_damage_error(path, f"wrong checksum at row {chunk * CHUNK_ROWS:,}")


def _migrate_to_format_2(connection: sqlite3.Connection, directory: Path) -> None:
    """Add former names and checksums. The caller writes the checksums of any existing vectors."""
    connection.execute("ALTER TABLE recordings ADD COLUMN former_names TEXT NOT NULL DEFAULT '[]'")
    connection.execute(
        "CREATE TABLE checksums (chunk INTEGER PRIMARY KEY, checksum INTEGER NOT NULL)"
    )
    connection.execute("PRAGMA user_version = 2")
    _write_settings(connection, {"features_checksum": _compute_features_checksum(directory)})


def _map_vectors(path: Path, row_count: int) -> Codes:
    if not row_count:
        return np.empty((0, ROW_BYTES), np.uint8)
    if not path.exists() or path.stat().st_size < row_count * ROW_BYTES:
        raise _make_damage_error(path, "it is missing or truncated")
    return np.asarray(np.memmap(path, np.uint8, "r", shape=(row_count, ROW_BYTES)))


def _write_settings(connection: sqlite3.Connection, settings: Mapping[str, Any]) -> None:
    rows = (
        (name, json.dumps(value, default=lambda scalar: scalar.item()))
        for name, value in settings.items()
    )
    connection.executemany("REPLACE INTO settings VALUES (?, ?)", rows)


def _make_root_settings(directory: Path, root: Path) -> dict[str, str]:
    """Return both forms of ``root``. The relative one stays valid if both directories move."""
    relative = str(root)
    with suppress(ValueError):  # on different Windows drives
        relative = Path(os.path.relpath(root, directory)).as_posix()
    return {"root": str(root), "relative_root": relative}


def create_database(
    directory: Path, root: Path, options: dict[str, Any], training_seconds: float
) -> None:
    """Create an empty index in ``directory``, which must already hold the features file."""
    settings = {"options": options, "learned_seconds": float(training_seconds), "revision": ""}
    settings |= {"identity": os.urandom(8).hex(), "generation": 0, "n_rows": 0}
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(_FORMAT_1_SCHEMA)
        with connection:
            _write_settings(connection, settings | _make_root_settings(directory, root))
            _migrate_to_format_2(connection, directory)
        with atomic_write(directory / INDEX_DATABASE, sole_writer=True) as file:
            file.write(connection.serialize())


class Snapshot:
    """The index at one revision. Recordings are in row order, and span ``starts`` to ``stops``."""

    def __init__(self, directory: Path, settings: dict[str, Any], records: list[Any]) -> None:
        self.settings, self._records = settings, records
        self.starts: Int64 = np.array([record[0] for record in records], np.int64)
        self.stops: Int64 = self.starts + np.array([record[1] for record in records], np.int64)
        gaps = np.append(self.starts, settings["n_rows"]) - np.append(0, self.stops)
        if (gaps < 0).any() or (self.stops <= self.starts).any():
            raise ValueError("the recordings' rows overlap")
        path = _get_vectors_path(directory, settings["generation"])
        self.codes = _map_vectors(path, settings["n_rows"])

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, position: int) -> IndexEntry:
        record = self._records[position]
        first_row, row_count, name, seconds, *signature, notes, former_names = record
        return IndexEntry(
            first_row,
            row_count,
            _decode_name(name),
            seconds,
            FileSignature(*signature),
            _parse_strings(notes),
            _parse_strings(former_names),
        )

    def __iter__(self) -> Iterator[IndexEntry]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def positions(self) -> dict[str, int]:
        return {_decode_name(record[2]): position for position, record in enumerate(self._records)}

    @cached_property
    def current_names(self) -> dict[str, str]:
        """The current name for each former name that exactly one recording has had."""
        candidates = defaultdict(set)
        for record in self._records:
            for former_name in _parse_strings(record[-1]):
                candidates[former_name].add(_decode_name(record[2]))
        return {former: names.pop() for former, names in candidates.items() if len(names) == 1}

    def get_entry(self, name: str) -> IndexEntry | None:
        return self[self.positions[name]] if name in self.positions else None

    def get_codes(self, entry: IndexEntry) -> Codes:
        return self.codes[entry.first_row : entry.first_row + entry.row_count]

    def find_recordings(self, rows: Int64) -> Int64:
        """Return each row's recording, or -1 for a row that is no longer used."""
        positions = self.starts.searchsorted(rows, "right") - 1
        return np.where(rows < np.append(self.stops, 0)[positions], positions, -1)


def _parse_strings(text: str) -> tuple[str, ...]:
    return () if text == "[]" else tuple(json.loads(text))


def _decode_name(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _encode_name(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def read_snapshot(
    directory: Path, previous: Snapshot | None = None, *, verify_all: bool = False
) -> Snapshot:
    """Return the current revision of the index, which is ``previous`` if nothing has changed."""
    with _open_transaction(directory) as connection:
        try:
            settings = _read_settings(connection)
            if previous is not None and settings == previous.settings:
                return previous
            is_format_1 = _read_version(connection) == 1  # without former names and checksums
            columns = "*, '[]'" if is_format_1 else "*"
            query = f"SELECT {columns} FROM recordings ORDER BY first_row"
            # The vectors are mapped within the transaction, before a writer can replace their file.
            snapshot = Snapshot(directory, settings, connection.execute(query).fetchall())
            if not is_format_1:
                _verify_checksums(connection, directory, snapshot, verify_all=verify_all)
            return snapshot
        except ModelFileError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise _make_damage_error(directory / INDEX_DATABASE, error) from None


class IndexWriter:
    """Changes an index. The caller holds its lock."""

    def __init__(self, directory: Path, snapshot: Snapshot) -> None:
        self._directory, self._pending_entries = directory, list[IndexEntry]()
        self._generation, self._row_count = snapshot.settings["generation"], len(snapshot.codes)
        self._remove_other_generations()
        path, size = self._vectors_path, self._row_count * ROW_BYTES
        if path.exists() and path.stat().st_size > size:
            os.truncate(path, size)
        self._pending_codes: list[Codes] = []
        with _open_transaction(directory, for_writing=True) as connection:
            if _read_version(connection) == 1:
                _migrate_to_format_2(connection, directory)
                _write_checksums(connection, snapshot.codes)

    @property
    def _vectors_path(self) -> Path:
        return _get_vectors_path(self._directory, self._generation)

    def _remove_other_generations(self) -> None:
        for path in set(self._directory.glob("vectors-*.bin")) - {self._vectors_path}:
            if path.stem.removeprefix("vectors-").isdecimal():
                with suppress(PermissionError):  # Windows keeps a file that is being searched
                    path.unlink()

    def _write_entries(
        self,
        removed: Iterable[str],
        entries: Iterable[IndexEntry],
        first_new_row: int = 0,
        **settings: Any,
    ) -> None:
        rows = (
            (
                entry.first_row,
                entry.row_count,
                _encode_name(entry.name),
                entry.seconds,
                *entry.signature,
                json.dumps(entry.warnings),
                json.dumps(entry.former_names),
            )
            for entry in entries
        )
        with _open_transaction(self._directory, for_writing=True) as connection:
            names = ((_encode_name(name),) for name in removed)
            connection.executemany("DELETE FROM recordings WHERE name = ?", names)
            connection.executemany(
                "REPLACE INTO recordings VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows
            )
            _write_settings(connection, {**settings, "revision": os.urandom(8).hex()})
            if "n_rows" in settings:
                generation = settings.get("generation", self._generation)
                path = _get_vectors_path(self._directory, generation)
                _write_checksums(connection, _map_vectors(path, settings["n_rows"]), first_new_row)

    def move_entries(self, removed: set[str], renamed: Iterable[IndexEntry], root: Path) -> None:
        """Atomically delete the names ``removed``, insert ``renamed``, and store ``root``."""
        self._write_entries(removed, renamed, 0, **_make_root_settings(self._directory, root))

    def append(
        self,
        name: str,
        seconds: float,
        signature: FileSignature,
        notes: tuple[str, ...],
        codes: Codes,
        former_names: tuple[str, ...] = (),
    ) -> None:
        """Add or replace a recording at the next ``commit``."""
        self._pending_entries.append(
            IndexEntry(self._row_count, len(codes), name, seconds, signature, notes, former_names)
        )
        self._pending_codes.append(codes)
        self._row_count += len(codes)

    def commit(self) -> None:
        entries, parts = self._pending_entries, self._pending_codes
        self._pending_entries, self._pending_codes = [], []
        if entries:
            _append_durably(self._vectors_path, parts)
            self._write_entries((), entries, entries[0].first_row, n_rows=self._row_count)

    def compact_vectors(self) -> None:
        """Rewrite the vectors without unused rows, if those exceed ``MAX_UNUSED_FRACTION``."""
        snapshot = read_snapshot(self._directory)
        row_counts = snapshot.stops - snapshot.starts
        if row_counts.sum() >= (1 - MAX_UNUSED_FRACTION) * len(snapshot.codes):
            return
        generation, starts = self._generation + 1, (np.cumsum(row_counts) - row_counts).tolist()
        path = _get_vectors_path(self._directory, generation)
        try:
            _append_durably(path, map(snapshot.get_codes, snapshot))
        except OSError:  # compaction is optional, and the next update retries it
            path.unlink(missing_ok=True)
            return
        pairs = zip(snapshot, starts, strict=True)
        moved = (entry._replace(first_row=start) for entry, start in pairs)
        self._write_entries(
            snapshot.positions, moved, generation=generation, n_rows=int(row_counts.sum())
        )
        self._generation, self._row_count = generation, int(row_counts.sum())
        self._remove_other_generations()


def _append_durably(path: Path, parts: Iterable[Codes]) -> None:
    with open_output(path, "ab") as file:
        for codes in parts:
            file.write(codes.data)
        file.flush()
        os.fsync(file.fileno())
