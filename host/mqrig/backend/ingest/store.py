"""What ingest needs from a store, and the part of it that every SQL database does alike."""

import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self

from mqrig.backend.ingest import schema
from mqrig.backend.ingest.readings import MAX_PAYLOAD_BYTES, Batch, Delivery, Reading, Stretch
from mqrig.errors import RigError, UsageError

log = logging.getLogger(__name__)

POSTGRES_SCHEMES = ("postgresql://", "postgres://")


class StoreBusy(RigError):
    """Nothing was confirmed, and the same write may succeed later."""


class Home(NamedTuple):
    """Where a store lies. Only a file has a host and a path."""

    serial: str
    """The same after a move, and another in a copy."""
    host: str = ""
    path: str = ""

    def __str__(self) -> str:
        return f"{self.path} on {self.host}" if self.path else "another database"


class Store(Protocol):
    """Opened on one thread and written on another, never on two at once.

    `str()` names it without any password. Any method may raise `StoreBusy`.
    """

    home: Home

    def notes(self) -> dict[str, Any]:
        """Ingest's own, with at least `id` and `first_version`."""

    def note(self, name: str, value: object) -> None: ...

    def write(self, batch: Batch) -> int:
        """Commit all of it durably, or none. Returns how many of the readings were new.

        A store that passes readings on may keep a part of a batch that it could not confirm.
        """

    def stored_seqs(self, stretches: list[Stretch]) -> list[set[int]]:
        """Which of each stretch are safe. Nodes send the rest again, so leave out any in doubt.

        A store that cannot be read back may answer from what it has itself had confirmed.
        """

    def read_malformed_again(self, sort: Callable[[list[Delivery]], Batch]) -> int:
        """Those that are readings now move to `telemetry`. Returns how many."""
        return 0

    def last_words(self) -> tuple[dict[str, str], list[Reading]]:
        """Each node's last status, and its last reading."""
        return {}, []

    def tally(self) -> dict[str, int]:
        """By device, the readings that never arrived though a later one did. Called each second."""

    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class SqlStore(Store, Protocol):
    def _run(self, statement: str, **values: object) -> list[Any]:
        """One in the form of `schema`. Returns its rows."""

    def _run_each(self, statement: str, rows: list[dict[str, Any]]) -> None: ...

    def _transaction(self) -> AbstractContextManager[object]: ...

    def _insert(self, readings: list[Reading]) -> int:
        """All or none. Returns how many were new."""

    def _count_and_date(self) -> None:
        """Run `schema.COUNT` and `DATE_FROM_UP` on the rows that are `fresh` since last time."""

    def write(self, batch: Batch) -> int:
        if not (batch.malformed or batch.sleeps or batch.events or batch.retained):
            return self._insert(batch.readings)
        with self._transaction():
            for malformed in batch.malformed:
                self._run(schema.SET_ASIDE, **malformed._asdict())
            self._run_each(schema.SLEPT, [each._asdict() for each in batch.sleeps])
            events = [each._asdict() for each in batch.events]
            self._run_each(schema.HAPPENED, events)
            kinds = {(each["device"], each["kind"]): each for each in events}
            self._run_each(schema.FORGET_EVENTS, list(kinds.values()))
            stored = self._insert([each for each in batch.readings if each not in batch.retained])
            for each in batch.retained:
                if not self._run(schema.HOLDS, **each._asdict()):
                    stored += self._insert([each])
            return stored

    def read_malformed_again(self, sort: Callable[[list[Delivery]], Batch]) -> int:
        mended = 0
        with self._transaction():
            for (row,) in self._run(schema.WHOLE_MALFORMED, cut_bytes=MAX_PAYLOAD_BYTES):
                found = [Delivery(*each) for each in self._run(schema.ONE_MALFORMED, row=row)]
                if (readings := sort(found).readings) and self._run(schema.MENDED, row=row):
                    self._insert(readings)
                    mended += 1
        return mended

    def tally(self) -> dict[str, int]:
        """Not with each batch: most of a batch's readings are of different devices."""
        self._count_and_date()
        missing: Counter[str] = Counter()  # SQLite's own sum fails past 63 bits.
        for device, count in self._run(schema.GAPS):
            missing[device] += count
        return dict(+missing)

    def last_words(self) -> tuple[dict[str, str], list[Reading]]:
        readings = [Reading(*row) for row in self._run(schema.LAST_READINGS, now_ms=now_ms())]
        return {device: text for device, text, _ in self._run(schema.LAST_STATUSES)}, readings

    def notes(self) -> dict[str, Any]:
        return {name: json.loads(value) for name, value in self._run(schema.NOTES)}

    def note(self, name: str, value: object) -> None:
        self._run(schema.NOTE, name=name, value=json.dumps(value))

    def _upgrade(self, version: int, made: list[str], before: list[str], after: list[str]) -> None:
        """From 0 if it is empty. This kind's own statements: once `made`, and around step 3."""
        if version:
            log.info("Upgrading %s; an older mqrig will no longer open it", self)
        steps = [schema.FROM_NOTHING + made, schema.FROM_1, before + schema.FROM_2 + after]
        for step in steps[version:]:
            for statement in step:
                self._run(statement, now_ms=now_ms())
        self.note("id", secrets.token_hex(8))
        self.note("first_version", version or schema.VERSION)


def check_version(version: int, name: object) -> int:
    if version > schema.VERSION:
        raise UsageError(f"{name} has schema version {version}, which needs a newer mqrig")
    return version


def now_ms() -> int:
    return time.time_ns() // 1_000_000
