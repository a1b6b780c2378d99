"""A review's state apart from its verdict table, in a hidden SQLite database."""

import errno
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from aedfast.exceptions import InputError
from aedfast.search.queries import QueryInterval
from aedfast.search.store import IndexEntry

# An example's role is the index of its field in ``ClassExamples``.
_SCHEMA = {
    "examples": "label, role, name, onset, offset",
    "batches": "label, name, onset, offset, batch",
    "models": "path",
    "edits": "name, onset, offset, label, previous, present",
    "signatures": "name PRIMARY KEY, size, checksum",
}

type ClipKey = tuple[str, float, float]
"""A recording's name, an onset and an offset."""


class ClassExamples(NamedTuple):
    """A class's initial examples. ``detections`` are a model's, best first, and unverified."""

    like: Sequence[QueryInterval] = ()
    unlike: Sequence[QueryInterval] = ()
    detections: Sequence[QueryInterval] = ()


class VerdictEdit(NamedTuple):
    """A change of one ``present`` cell on the review page. None stands for no row."""

    name: str
    onset: float
    offset: float
    label: str
    previous: str | None
    present: str | None


@contextmanager
def open_history(table_path: Path) -> Iterator[History]:
    """Open and lock the hidden database beside a verdict table."""
    real_path = table_path.resolve()
    path = real_path.with_name(f".{real_path.name}.sqlite")
    path.touch()  # for an OSError that gives the cause
    with closing(
        sqlite3.connect(path, timeout=0, autocommit=True, check_same_thread=False)
    ) as connection:
        history = History(connection, path)
        history.initialize_database(path.with_suffix(".journal"))
        yield history


class History:
    """Examples, batches, edits, signatures and the initial model. Use it in ``open_transaction``.

    Text is stored as bytes, because file names need not be valid UTF-8.
    """

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection, self._path = connection, path

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Commit the block's changes if it succeeds. A nested block joins the outer one."""
        if self._connection.in_transaction:
            yield
            return
        try:
            self._connection.execute("BEGIN EXCLUSIVE")
            yield
            self._connection.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise InputError(f"another run is reviewing with {self._path}") from None
            raise OSError(errno.EIO, str(error), str(self._path)) from None
        finally:
            if self._connection.in_transaction:
                self._connection.execute("ROLLBACK")

    def initialize_database(self, legacy_path: Path) -> None:
        """Take the lock. A new database imports release 0.2.0's journal from ``legacy_path``."""
        with self.open_transaction():
            self._connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # held until it is closed
            if self._select_rows("PRAGMA user_version") != [(0,)]:
                return
            for table, columns in _SCHEMA.items():
                self._connection.execute(f"CREATE TABLE {table} ({columns})")
            self._connection.execute("PRAGMA user_version = 1")
            for line in legacy_path.read_bytes().splitlines() if legacy_path.exists() else ():
                with suppress(ValueError):  # a line that a full disk truncated
                    kind, label, value = json.loads(line)
                    if kind == "start":
                        self.write_examples(label, value)
                    else:
                        self.write_batch(label, value[0], value[1][0])

    def _select_rows(self, query: str, *parameters: str) -> list[tuple[Any, ...]]:
        rows = self._connection.execute(query, [*map(os.fsencode, parameters)])
        return [
            tuple(os.fsdecode(cell) if isinstance(cell, bytes) else cell for cell in row)
            for row in rows
        ]

    def _insert_rows(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        for row in rows:
            cells = [os.fsencode(cell) if isinstance(cell, str) else cell for cell in row]
            self._connection.execute(
                f"REPLACE INTO {table} VALUES ({','.join('?' * len(row))})", cells
            )

    def clear_tables(self) -> None:
        for table in _SCHEMA:
            self._connection.execute(f"DELETE FROM {table}")

    def read_labels(self) -> list[str]:
        """Return the classes that have examples."""
        return [label for (label,) in self._select_rows("SELECT DISTINCT label FROM examples")]

    def read_last_reviewed_labels(self) -> list[str]:
        """Return the classes that have batches, most recently reviewed first."""
        query = "SELECT label FROM batches GROUP BY label ORDER BY max(rowid) DESC"
        return [label for (label,) in self._select_rows(query)]

    def read_examples(self, label: str) -> ClassExamples:
        groups: list[list[QueryInterval]] = [[], [], []]
        for _, role, *example in self._select_rows("SELECT * FROM examples WHERE label = ?", label):
            groups[role].append(QueryInterval(*example))
        return ClassExamples(*groups)

    def write_examples(self, label: str, groups: Iterable[Iterable[Sequence[Any]]]) -> None:
        """Replace a class's examples. ``groups`` has (name, onset, offset) rows for each role."""
        self._connection.execute("DELETE FROM examples WHERE label = ?", [os.fsencode(label)])
        for role, examples in enumerate(groups):
            self._insert_rows("examples", ((label, role, *example) for example in examples))

    def read_batches(self, label: str) -> dict[ClipKey, int]:
        """Return each judged clip's batch: the class's verdict count when it was selected."""
        rows = self._select_rows("SELECT * FROM batches WHERE label = ?", label)
        return {row[1:4]: row[4] for row in rows}

    def write_batch(self, label: str, key: ClipKey, batch: int) -> None:
        self._insert_rows("batches", [(label, *key, batch)])

    def read_model_path(self) -> Path | None:
        """Return the model that the review was last started from."""
        rows = self._select_rows("SELECT path FROM models ORDER BY rowid")
        return Path(rows[-1][0]) if rows else None

    def write_model_path(self, path: Path) -> None:
        self._insert_rows("models", [[str(path)]])

    def read_edits(self) -> list[VerdictEdit]:
        """Return the edits, oldest first."""
        return [
            VerdictEdit(*row) for row in self._select_rows("SELECT * FROM edits ORDER BY rowid")
        ]

    def write_edits(self, edits: Iterable[VerdictEdit]) -> None:
        self._insert_rows("edits", edits)

    def read_names(self) -> set[str]:
        """Return the names of the recordings that have examples or edits."""
        query = "SELECT name FROM examples UNION SELECT name FROM edits"
        return {name for (name,) in self._select_rows(query)}

    def read_signatures(self) -> dict[str, tuple[int, int]]:
        """Return the size and checksum of the recording that each name last referred to."""
        return {row[0]: row[1:] for row in self._select_rows("SELECT * FROM signatures")}

    def write_signatures(self, entries: Iterable[IndexEntry]) -> None:
        rows = ((entry.name, *entry.content_key) for entry in entries)
        self._insert_rows("signatures", rows)

    def rename_recordings(self, new_names: Mapping[str, str]) -> None:
        """Apply ``new_names``. Old names keep their signatures, for older copies of the table."""
        encoded = {os.fsencode(old): os.fsencode(new) for old, new in new_names.items()}
        self._connection.create_function("get_new_name", 1, lambda name: encoded.get(name, name))
        for table in ("examples", "batches", "edits"):
            self._connection.execute(f"UPDATE {table} SET name = get_new_name(name)")
