"""Telemetry in a SQLite file, which several processes on one machine may share."""

import sqlite3
from pathlib import Path

from mqrig.fanin.readings import Malformed, Reading
from mqrig.fanin.store import SCHEMA_VERSION, Store

_APPLICATION_ID = int.from_bytes(b"mqrg")
_LOCK_WAIT_S = 2
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS telemetry (
    device TEXT NOT NULL, boot TEXT NOT NULL, seq INTEGER NOT NULL,
    ts INTEGER, up INTEGER, received INTEGER NOT NULL, data TEXT NOT NULL
);
CREATE UNIQUE INDEX IF NOT EXISTS telemetry_identity ON telemetry (seq, device, boot);
CREATE TABLE IF NOT EXISTS malformed (
    received INTEGER NOT NULL, topic TEXT NOT NULL, reason TEXT NOT NULL, payload BLOB NOT NULL
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


class SqliteStore(Store):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._db = sqlite3.connect(path, timeout=_LOCK_WAIT_S, check_same_thread=False)
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.executescript(_SCHEMA)

    def __str__(self) -> str:
        return str(self._path)

    def write(self, readings: list[Reading], malformed: list[Malformed]) -> int:
        with self._db:
            new = self._db.executemany(
                "INSERT OR IGNORE INTO telemetry VALUES (?, ?, ?, ?, ?, ?, ?)", readings
            ).rowcount
            self._db.executemany("INSERT INTO malformed VALUES (?, ?, ?, ?)", malformed)
        return new

    def close(self) -> None:
        self._db.close()
