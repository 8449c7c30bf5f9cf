"""Telemetry in a SQLite file, which several processes on one machine may share."""

import sqlite3
from pathlib import Path

from filelock import FileLock

from mqrig.errors import MqrigError, RigError, UsageError
from mqrig.fanin.readings import Malformed, Reading
from mqrig.fanin.store import SCHEMA_VERSION, Store, StoreBusy
from mqrig.paths import cache_dir

_APPLICATION_ID = int.from_bytes(b"mqrg")
_OPEN_WAIT_S = 30
_WRITE_WAIT_MS = 2000
_SCHEMA = (
    """CREATE TABLE telemetry (
        device TEXT NOT NULL, boot TEXT NOT NULL, seq INTEGER NOT NULL,
        ts INTEGER, up INTEGER, received INTEGER NOT NULL, data TEXT NOT NULL,
        UNIQUE (device, boot, seq))""",
    """CREATE TABLE malformed (
        received INTEGER NOT NULL, topic TEXT NOT NULL, reason TEXT NOT NULL,
        payload BLOB NOT NULL)""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)


class SqliteStore(Store):
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()  # Also keeps ":memory:" from meaning a store that forgets.
        try:
            self._db = sqlite3.connect(self._path, _OPEN_WAIT_S, check_same_thread=False)
        except sqlite3.Error:
            raise UsageError(
                f"{path}: cannot be opened; name a file in a writable folder"
            ) from None
        try:
            with FileLock(cache_dir() / "sqlite-setup.lock"):  # Going to WAL waits for nobody.
                self._prepare()
        except (sqlite3.Error, MqrigError) as error:
            self._db.close()
            raise UsageError(f"{path}: {error}; give --db another file") from None

    def __str__(self) -> str:
        return str(self._path)

    def write(self, readings: list[Reading], malformed: list[Malformed]) -> int:
        try:
            with self._db:
                self._db.executemany("INSERT INTO malformed VALUES (?, ?, ?, ?)", malformed)
                return self._db.executemany(
                    "INSERT INTO telemetry VALUES (?, ?, ?, ?, ?, ?, ?)"
                    " ON CONFLICT (device, boot, seq) DO NOTHING",
                    readings,
                ).rowcount
        except sqlite3.Error as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise StoreBusy(f"{self} is locked by another program") from None
            raise RigError(
                f"{self}: {error}; start again once that is mended: the broker still has"
                " what was not stored"
            ) from None

    def close(self) -> None:
        self._db.close()

    def _prepare(self) -> None:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if not self._ask("SELECT count(*) FROM sqlite_schema"):
                for statement in _SCHEMA:
                    self._db.execute(statement)
            if self._ask("PRAGMA application_id") != _APPLICATION_ID:
                raise UsageError("is another program's database")
            if (version := self._ask("PRAGMA user_version")) > SCHEMA_VERSION:
                raise UsageError(f"has schema version {version}, which needs a newer mqrig")
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute(
            "PRAGMA synchronous = FULL"
        )  # An acknowledged reading survives power loss.
        self._db.execute("PRAGMA cache_size = -32768")
        self._db.execute("PRAGMA wal_autocheckpoint = 8192")  # Each device dirties its own page.
        self._db.execute(f"PRAGMA busy_timeout = {_WRITE_WAIT_MS}")

    def _ask(self, query: str) -> int:
        return int(self._db.execute(query).fetchone()[0])
