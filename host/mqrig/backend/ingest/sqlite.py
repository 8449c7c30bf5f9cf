"""Telemetry in a SQLite file, which several processes on one machine may share."""

import os
import socket
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from mqrig.backend.ingest import schema
from mqrig.backend.ingest.kafka.address import is_kafka
from mqrig.backend.ingest.readings import Reading, Stretch
from mqrig.backend.ingest.store import Home, SqlStore, StoreBusy, check_version
from mqrig.errors import MqrigError, RigError, UsageError, on_failure
from mqrig.util.deadline import Deadline

_APPLICATION_ID = int.from_bytes(b"mqrg")
OPEN_WAIT_S = 30
LOCK_WAIT_S = 2.0
_DISK_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE")
_DIALECT = {field: own for field, (own, _) in schema.DIALECTS.items()}
_NEWEST = "(SELECT coalesce(max(rowid), 0) FROM telemetry)"
_MADE = [
    "CREATE INDEX malformed_starts ON malformed (topic, substr(payload, 1, 200))",
    f"PRAGMA application_id = {_APPLICATION_ID}",
]
_DROP_VERSION_2 = [
    *(f"DROP TRIGGER IF EXISTS follow_{edit}" for edit in ("updates", "deletes")),
    *(f"DROP TABLE IF EXISTS {table}" for table in ("pieces", "edited", "tallied")),
    "DROP VIEW IF EXISTS measurements",
]
_VERSION_3 = [
    f"CREATE TABLE tallied AS SELECT {_NEWEST} AS last_rowid",
    # The rowids of the newest rows are used again once those are deleted.
    f"""CREATE TRIGGER follow_deletes AFTER DELETE ON telemetry BEGIN
        UPDATE tallied SET last_rowid = min(last_rowid, {_NEWEST});
    END""",
    f"""CREATE VIEW measurements AS
    SELECT ({schema.TIME_MS}) / 1000.0 AS time, device,
        CASE fullkey WHEN '$' THEN 'value' ELSE ltrim(replace(substr(fullkey, 2), '"', ''), '.')
        END AS name, atom AS value
    FROM telemetry, json_tree(data) WHERE type IN ('integer', 'real', 'true', 'false')""",
    "PRAGMA user_version = 3",
]
_FRESH = """WITH fresh AS (
    SELECT * FROM telemetry NOT INDEXED WHERE rowid > (SELECT last_rowid FROM tallied))"""
_SEQS = """
SELECT json_group_array(seq) FROM telemetry WHERE device = ? AND boot = ? AND seq BETWEEN ? AND ?
"""
_INSERT = f"INSERT OR IGNORE INTO telemetry ({', '.join(Reading._fields)}) VALUES "
_ROW = f"({','.join('?' * len(Reading._fields))})"
_ROWS_AT_ONCE = 64  # Each statement costs a switch to the reading thread and back.


class SqliteStore(SqlStore):
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()  # Also keeps ":memory:" from meaning a store that forgets.
        self._files: list[int] = []
        with self._checked():
            self._db = sqlite3.connect(
                self._path, timeout=LOCK_WAIT_S, isolation_level=None, check_same_thread=False
            )
        with on_failure(self.close):
            self._prepare_once_unlocked()

    def __str__(self) -> str:
        return str(self._path)

    def stored_seqs(self, stretches: list[Stretch]) -> list[set[int]]:
        with self._checked():
            return [set(from_json(*self._db.execute(_SEQS, each).fetchone())) for each in stretches]

    def close(self) -> None:
        self._db.close()

    def _run(self, statement: str, **values: object) -> list[Any]:
        with self._checked():
            return self._db.execute(statement.format_map(_DIALECT), values).fetchall()

    def _run_each(self, statement: str, rows: list[dict[str, Any]]) -> None:
        self._db.executemany(statement, rows)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        if self._db.in_transaction:
            yield
            return
        with self._checked(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def _insert(self, readings: list[Reading]) -> int:
        stored = 0
        with self._transaction():
            for start in range(0, len(readings), _ROWS_AT_ONCE):
                rows = readings[start : start + _ROWS_AT_ONCE]
                statement = _INSERT + ",".join([_ROW] * len(rows))
                stored += self._db.execute(statement, list(chain.from_iterable(rows))).rowcount
        return stored

    def _count_and_date(self) -> None:
        if self._run(f"SELECT 1 FROM tallied WHERE last_rowid != {_NEWEST}"):
            with self._transaction():
                self._run(_FRESH + schema.COUNT)
                self._run(_FRESH + schema.DATE_FROM_UP)
                self._run(f"UPDATE tallied SET last_rowid = {_NEWEST}")

    @contextmanager
    def _checked(self) -> Iterator[None]:
        """SQLite goes on committing to files that have been deleted."""
        try:
            yield
        except sqlite3.Error as error:
            raise self._explain(error) from None
        if self._files and not self._db.in_transaction and self._identify_files() != self._files:
            raise RigError(
                f"{self} was deleted, moved or replaced; the broker keeps the rest for it, or for"
                " a new one that is given its --client-id"
            )

    def _identify_files(self) -> list[int]:
        inodes = []
        with suppress(OSError):
            for ending in ("", "-wal"):
                inodes.append(os.stat(f"{self._path}{ending}").st_ino)
        return inodes

    def _explain(self, error: sqlite3.Error) -> MqrigError:
        name = error.sqlite_errorname
        if name.startswith("SQLITE_BUSY"):
            return StoreBusy(f"{self} is locked by another program")
        if name.startswith(("SQLITE_NOTADB", "SQLITE_READONLY", "SQLITE_CANTOPEN")):
            return UsageError(f"{self}: {error}; give --db another file, in a writable folder")
        remedy = "make room on its disk" if name.startswith(_DISK_ERRORS) else "mend that"
        return RigError(f"{self}: {error}; {remedy} and start again: the broker keeps the rest")

    def _prepare_once_unlocked(self) -> None:
        """Going to WAL does not wait for a lock by itself."""
        deadline = Deadline(OPEN_WAIT_S)
        while True:
            try:
                return self._prepare()
            except StoreBusy as error:
                if deadline.passed:
                    remedy = "end its transaction, or give --db another file"
                    raise RigError(f"{error}; {remedy}") from None
            time.sleep(0.05)

    def _prepare(self) -> None:
        with self._transaction():
            is_empty = not self._run("SELECT 1 FROM sqlite_schema")
            if (found := 0 if is_empty else version(self._db, self._path)) < schema.VERSION:
                self._upgrade(found, _MADE, _DROP_VERSION_2, _VERSION_3)
        self._run("PRAGMA journal_mode = WAL")
        self._run("PRAGMA synchronous = FULL")  # A commit survives a power cut.
        # Each device dirties a page of each index. With 5,000, these save a third of a write.
        self._run("PRAGMA cache_size = -65536")
        self._run("PRAGMA wal_autocheckpoint = 32768")
        self._count_and_date()  # Also makes the -wal file.
        self._files = self._identify_files()
        self.home = Home(str(self._files[0]), socket.gethostname(), str(self))


def file_named(db: str) -> Path:
    if is_kafka(db):
        raise UsageError("--db: Kafka only passes readings on; give the database behind it")
    if "://" in db:
        raise UsageError("--db: give a SQLite file's name or a postgresql:// URL")
    return Path(db)


def version(db: sqlite3.Connection, path: Path) -> int:
    if db.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
        raise UsageError(
            f"{path} is another program's database, or was made from a .dump;"
            " give --db another file, or a copy made with .backup"
        )
    return check_version(db.execute("PRAGMA user_version").fetchone()[0], path)
