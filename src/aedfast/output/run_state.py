"""The state of the runs that write one output, in a hidden SQLite database beside it.

The table ``files`` is the manifest: the digest of each file that a command wrote. Users edit label
files and trim clips in place, so a file may be replaced or removed only while it has that digest.

The table ``results`` is the journal: the result of each finished recording, for ``--resume``.
Outputs are always written from the first recording on, from new and stored results alike, so they
do not depend on where a run was interrupted.
"""

import errno
import hashlib
import io
import json
import math
import os
import sqlite3
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from aedfast import __version__
from aedfast._serialization.atomic import atomic_write, hold_lock, open_output
from aedfast._serialization.signature import compute_sample_checksum, read_signature
from aedfast.audio.discovery import iter_absolute_paths, make_path_absolute
from aedfast.exceptions import AudioError, InputError
from aedfast.types import Analysis, Event, Timeline
lazy from aedfast.features.encoding import EncodingResult

_TABLES = [
    b"CREATE TABLE files (path PRIMARY KEY, command, source, digest, old_digest) WITHOUT ROWID",
    b"CREATE TABLE results (model, settings, key, sample_checksum, crc, data)",
]
_SCHEMA = f"""
    PRAGMA synchronous = OFF;
    PRAGMA journal_mode = WAL;
    BEGIN; {b";".join(_TABLES).decode()}; COMMIT;
"""
_COMMIT_SECONDS = 0.05  # the results of this interval share a transaction, and a kill loses them
_MAX_RESULT_BYTES = 999_000_000  # SQLite's row limit; a larger result is computed again on resume
_MIN_SAMPLED_BYTES = 2**20  # sampling a smaller recording costs too much next to analyzing it
_encode_json = json.JSONEncoder(default=float, separators=(",", ":")).encode


class Codec[Result](NamedTuple):
    """Converts a result to bytes and back without loss: a line of JSON, then the arrays."""

    dump: Callable[[Result], bytes]
    load: Callable[[bytes], Result]


def _dump_analysis(analysis: Analysis) -> bytes:
    arrays: list[NDArray[Any]] = [analysis.margins, analysis.probabilities, analysis.tagged]
    timeline = analysis.timeline
    if timeline:
        arrays += [timeline.onsets, timeline.offsets, timeline.scores.ravel().astype(float)]
    sizes, classes = [*map(len, arrays)], timeline and timeline.classes
    events = [(*event, event.low_hz, event.high_hz) for event in analysis.events]
    header = _encode_json([analysis.seconds, events, analysis.notes, sizes, classes])
    return b"%s\n%s" % (header.encode(), np.concatenate(arrays, dtype="<f8").tobytes())


def _load_analysis(data: bytes) -> Analysis:
    header, _, body = data.partition(b"\n")
    seconds, events, notes, sizes, classes = json.loads(header)
    margins, probabilities, tagged, *timeline_arrays = np.split(
        np.frombuffer(body, "<f8"), np.cumsum(sizes[:-1])
    )
    timeline = None
    if timeline_arrays:
        onsets, offsets, scores = timeline_arrays
        scores = scores.astype(np.float32).reshape(-1, len(classes))
        timeline = Timeline(onsets, offsets, scores, tuple(classes))
    events = [Event(*event) for event in events]
    return Analysis(seconds, margins, probabilities, tagged > 0, events, timeline, tuple(notes))


def _dump_encoding(encoded: EncodingResult) -> bytes:
    header = _encode_json([encoded.seconds, encoded.notes, encoded.values.shape])
    return b"%s\n%s" % (header.encode(), encoded.values.astype("<f4", copy=False).tobytes())


def _load_encoding(data: bytes) -> EncodingResult:
    header, _, body = data.partition(b"\n")
    seconds, notes, shape = json.loads(header)
    return EncodingResult(
        np.frombuffer(body, "<f4").astype(np.float32).reshape(shape), seconds, (*notes,)
    )


ANALYSIS_CODEC = Codec(_dump_analysis, _load_analysis)
ENCODING_CODEC = Codec(_dump_encoding, _load_encoding)


def get_state_path(output: Path) -> Path:
    """Return the database's path: ``.events.tsv.journal`` for ``events.tsv``."""
    output = make_path_absolute(output)
    return output.with_name(f".{output.name}.journal")


@contextmanager
def open_run_state(
    output: Path | None, command: str, paths: Iterable[Path] = (), *, overwrite: bool = False
) -> Iterator[RunState]:
    """Lock ``output`` against other runs and yield its state. Write all its files in the block.

    Raises ``InputError`` if ``command`` may not replace one of ``paths``. If ``output`` is None,
    the state is kept in memory.
    """
    if output is None:
        with closing(sqlite3.connect(":memory:", autocommit=True)) as database:
            database.executescript(_SCHEMA)
            yield RunState(database, None, command, overwrite)
        return
    path = get_state_path(output)
    with ExitStack() as stack:
        lock_file = stack.enter_context(open_output(path, "a+b"))
        hold_lock(lock_file, output)
        stack.enter_context(_convert_database_errors(path))
        if not _is_valid_database(path):
            # It may belong to another command, so it is kept if the run is refused.
            with open_run_state(None, command, overwrite=overwrite) as empty_state:
                empty_state.check_replaceable(paths)
            lock_file.truncate(0)
        is_empty = not path.stat().st_size
        try:
            with closing(_connect_database(path)) as database:
                if is_empty:
                    database.executescript(_SCHEMA)
                # A commit then survives a kill without an fsync, and a power failure only loses
                # the most recent commits.
                database.execute("PRAGMA synchronous = NORMAL")
                database.execute("PRAGMA wal_autocheckpoint = 8192")
                database.execute("PRAGMA secure_delete = OFF")
                state = RunState(database, output, command, overwrite)
                try:
                    state.check_replaceable(paths)
                    yield state
                finally:
                    with suppress(sqlite3.Error):  # the disk may be full
                        state.journal.commit_results()
                    is_empty = not (_has_rows(database, "files") or _has_rows(database, "results"))
        finally:
            if is_empty:
                if sys.platform == "win32":  # elsewhere, the lock is held until the file is gone
                    lock_file.close()
                path.unlink(missing_ok=True)
                Path(f"{path}-wal").unlink(missing_ok=True)


def _connect_database(path: Path) -> sqlite3.Connection:
    # hold_lock already excludes other runs, and SQLite's own locks fail on some network drives.
    vfs = "win32-none" if sys.platform == "win32" else "unix-none"
    uri = f"file:{quote(os.fsencode(path), safe='')}?vfs={vfs}"
    database = sqlite3.connect(uri, uri=True, autocommit=True)
    database.text_factory = bytes  # a damaged value need not be UTF-8
    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # lets WAL work without shared memory
    return database


def _is_valid_database(path: Path) -> bool:
    """Return whether ``path`` is empty, or an undamaged database with this module's schema."""
    if not path.stat().st_size:
        return True
    with closing(_connect_database(path)) as database:
        try:
            database.execute("BEGIN IMMEDIATE")  # a damaged header can make the file read-only
            tables = [sql for (sql,) in database.execute("SELECT sql FROM sqlite_master")]
            integrity = database.execute("PRAGMA quick_check").fetchone()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL):
                raise
            return False
    return tables == _TABLES and integrity == (b"ok",)


def _has_rows(database: sqlite3.Connection, table: str) -> bool:
    return database.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone() is not None


@contextmanager
def _convert_database_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        message = f"{error}; check the free disk space and quota"
        raise OSError(errno.EIO, message, str(path)) from None


def _hash_file(path: Path) -> bytes | None:
    """Return the digest of the file's content, or None if it does not exist."""
    with suppress(FileNotFoundError), io.FileIO(path) as file:
        digest = hashlib.sha256()  # hashlib.file_digest's large buffer is slow for small files
        while block := file.read(2**16):
            digest.update(block)
        return digest.digest()[:8]
    return None


def _hash_value(value: object) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).digest()


class _ManifestEntry(NamedTuple):
    """``old_digest`` is still on disk if a run is killed between the commit and the rename."""

    source: bytes
    digest: bytes | None
    old_digest: bytes | None


class RunState:
    """The manifest and the journal of one output.

    Each file has a ``source``, which identifies the recording that it was made from.
    ``edited_paths`` are the files that were kept because the user had edited the same result.
    """

    def __init__(
        self, database: sqlite3.Connection, output: Path | None, command: str, overwrite: bool
    ) -> None:
        self.output, self.overwrite = output, overwrite
        self.journal = Journal(database, output)
        self.edited_paths: set[Path] = set()
        self._database, self._command = database, command
        self._prefix = os.path.join(make_path_absolute(output).parent, "") if output else ""  # noqa: PTH118
        self._expected_sources: set[bytes] = set()
        self._expected_keys: set[bytes] = set()
        rows = database.execute(
            "SELECT path, source, digest, old_digest FROM files WHERE command = ?", [command]
        )
        self.entries = {key: _ManifestEntry(*fields) for key, *fields in rows}

    def make_key(self, path: Path) -> bytes:
        """Return a key for ``path`` that does not change if the output's directory is moved."""
        return os.fsencode(os.path.abspath(path).removeprefix(self._prefix))  # noqa: PTH100

    def check_replaceable(self, paths: Iterable[Path]) -> None:
        """Raise ``InputError`` if a path exists and is not this command's unedited output."""
        for path in paths:
            if not (self.overwrite or self._is_replaceable(path, _hash_file(path))):
                raise InputError(self._describe_conflict(path))

    def _is_replaceable(self, path: Path, digest: bytes | None) -> bool:
        if digest is None:
            return True
        if entry := self.entries.get(self.make_key(path)):
            return digest in (entry.digest, entry.old_digest)
        return path == self.output and not path.stat().st_size  # as mktemp creates it

    def _describe_conflict(self, path: Path) -> str:
        if self.make_key(path) in self.entries:
            reason = "has changed since it was written"
        else:
            reason = f"is there already, with no record that `aedfast {self._command}` wrote it"
        return f"{path} {reason}; choose another output, or pass --overwrite to replace it"

    def write_file(self, path: Path) -> AbstractContextManager[BinaryIO]:
        """Open ``path`` for an atomic write. Closing raises ``InputError`` if it was edited."""

        def approve_or_raise(path: Path, temporary_path: Path) -> bool:
            with suppress(FileExistsError):
                if self.approve_write(b"", path, temporary_path):
                    return True
            raise InputError(self._describe_conflict(path))

        return atomic_write(path, sole_writer=True, approve=approve_or_raise)

    def approve_write(self, source: bytes, path: Path, temporary_path: Path) -> bool:
        """Return whether ``temporary_path`` should replace ``path``, and record it if so.

        If the user has edited an identical result, ``path`` is kept and added to ``edited_paths``.
        Any other file that may not be replaced raises ``FileExistsError``.
        """
        key = self.make_key(path)
        entry = self.entries.get(key)
        new_digest, current_digest = _hash_file(temporary_path), _hash_file(path)
        is_replaceable = self._is_replaceable(path, current_digest)
        if not (self.overwrite or is_replaceable or current_digest == new_digest):
            # A power failure leaves empty files, so those are reported as conflicts.
            if entry and entry.digest == new_digest and path.stat().st_size:
                self.edited_paths.add(path)
                return False
            raise FileExistsError(self._describe_conflict(path))
        if not entry or (entry.source, entry.digest) != (source, new_digest):
            entry = _ManifestEntry(source, new_digest, current_digest if is_replaceable else None)
            self.entries[key] = entry
            self._database.execute(
                "REPLACE INTO files VALUES (?, ?, ?, ?, ?)", (key, self._command, *entry)
            )
        return True

    def expect_files(self, recording: Path, kind: bytes, paths: Iterable[Path]) -> bytes:
        """Register all current files of one ``kind`` for ``recording``, and return their source."""
        source = kind + b" " + self.make_key(recording)
        self._expected_sources.add(source)
        self._expected_keys.update(map(self.make_key, paths))
        return source

    def find_outdated_files(self, *, remove: bool) -> list[Path]:
        """Return the earlier files of this run's recordings that ``expect_files`` did not list.

        With ``remove``, the unedited ones are deleted and only the others are returned.
        """
        paths = [
            Path(self._prefix, os.fsdecode(key))
            for key, entry in self.entries.items()
            if entry.source in self._expected_sources and key not in self._expected_keys
        ]
        for path in paths if remove else ():
            with suppress(OSError):
                if self._is_replaceable(path, _hash_file(path)):
                    path.unlink()
        return [path for path in paths if path.exists()]


def _sample_recording(path: Path, size: int) -> int:
    return compute_sample_checksum(path, size) if size >= _MIN_SAMPLED_BYTES else 0


class Journal:
    """The stored result of each finished recording. Call ``start_run`` before ``iter_results``.

    The database's ``user_version`` is 1 after a run without failures, and 0 otherwise.
    """

    def __init__(self, database: sqlite3.Connection, output: Path | None) -> None:
        self._database, self._output = database, output
        self._run_key = b"", b""  # the digests of the model and of the settings
        self._stored: dict[bytes, tuple[int, int]] = {}  # row ID and sample checksum, by key
        self._pending_rows: list[tuple[object, ...]] = []
        self._commit_time = -math.inf
        self.resumed_count = 0

    @property
    def has_results(self) -> bool:
        return bool(self._pending_rows) or _has_rows(self._database, "results")

    def start_run(self, model_path: Path, settings: object, *, resume: bool) -> None:
        """Find the stored results that this run may use.

        ``settings`` is everything that affects results, apart from the model and the recordings.
        Its ``repr`` must be stable.
        """
        database = self._database
        self._run_key = _hash_value((_hash_file(model_path), __version__)), _hash_value(settings)
        if resume:
            rows = database.execute(
                "SELECT rowid, key, sample_checksum, crc, data FROM results "
                "WHERE model = ? AND settings = ?",
                self._run_key,
            )
            for row_id, key, sample_checksum, crc, data in rows:
                if zlib.crc32(data) == crc:  # SQLite does not detect damage inside a value
                    self._stored[key] = row_id, sample_checksum
            run_keys = database.execute("SELECT DISTINCT model, settings FROM results").fetchall()
            if run_keys and self._run_key not in run_keys:
                is_same_model = self._run_key[0] in dict(run_keys)
                difference = "other settings" if is_same_model else "another model or release"
                raise InputError(
                    f"{self._output} cannot be resumed: it was begun with {difference}; "
                    "omit --resume to start again"
                )
        # An interrupted run's results are kept, in case the user only forgot --resume.
        elif database.execute("PRAGMA user_version").fetchone()[0]:
            database.execute("DELETE FROM results")
        database.execute("PRAGMA user_version = 0")

    def iter_results[Result](
        self,
        paths: Sequence[Path],
        compute: Callable[[list[int]], Iterable[Result | AudioError]],
        codec: Codec[Result],
        file_settings: Sequence[object] | None = None,
    ) -> Iterator[Result | AudioError]:
        """Return each file's result in order, from the journal if the file is unchanged.

        ``compute`` takes the indices of the other files and yields their results, which are stored.
        Failures are not stored, so they are retried. ``file_settings`` has one item for each path.
        """
        # Signatures are read first, so that a change during the analysis is detected next time.
        keys, sizes, missing_indices = [], [], []
        for index, (path, absolute_path) in enumerate(
            zip(paths, iter_absolute_paths(paths), strict=True)
        ):
            signature = read_signature(path, sample=False)
            size = signature.size if signature else 0
            key = _hash_value((absolute_path, signature, file_settings and file_settings[index]))
            keys.append(key)
            sizes.append(size)
            if key not in self._stored or self._stored[key][1] != _sample_recording(path, size):
                self._stored.pop(key, None)
                missing_indices.append(index)
        self.resumed_count = len(paths) - len(missing_indices)
        new_results = iter(compute(missing_indices) if missing_indices else ())

        def merge_results() -> Iterator[Result | AudioError]:
            for path, key, size in zip(paths, keys, sizes, strict=True):
                if key in self._stored:
                    query = "SELECT data FROM results WHERE rowid = ?"
                    (data,) = self._database.execute(query, self._stored[key][:1]).fetchone()
                    yield codec.load(data)
                    continue
                result = next(new_results)
                if not isinstance(result, AudioError):
                    self._append_result(key, _sample_recording(path, size), codec.dump(result))
                yield result

        return merge_results()

    def _append_result(self, key: bytes, sample_checksum: int, data: bytes) -> None:
        if len(data) < _MAX_RESULT_BYTES:
            row = *self._run_key, key, sample_checksum, zlib.crc32(data), data
            self._pending_rows.append(row)
        if time.monotonic() > self._commit_time + _COMMIT_SECONDS:
            self.commit_results()

    def commit_results(self) -> None:
        """Insert the pending results in one transaction."""
        rows, self._pending_rows = self._pending_rows, []
        if rows:
            self._database.execute("BEGIN")
            self._database.executemany("INSERT INTO results VALUES (?, ?, ?, ?, ?, ?)", rows)
            self._database.execute("COMMIT")
        self._commit_time = time.monotonic()

    def mark_complete(self, *, keep_results: bool) -> None:
        """Record that every recording has a result, and that the output is written."""
        self.commit_results()
        if not keep_results:
            self._database.executescript("DELETE FROM results; VACUUM")
        self._database.execute("PRAGMA user_version = 1")
