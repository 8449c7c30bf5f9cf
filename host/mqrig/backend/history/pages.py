"""Stored readings, some thousands at once, through the index by device and time.

The database packs each column of a page into one text: fetching row by row takes twice as long.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mqrig.backend.history.database import Snapshot
from mqrig.backend.ingest.schema import ALL_DEVICES, NUMBERED, TIME_MS
from mqrig.backend.ingest.store import now_ms
from mqrig.backend.ingest.values import Values, flattened

END_OF_TIME_MS = 2**62
SEPARATOR = "\x1f"  # Between the cells of a column. Ingest stores only names that are printable.
_BYTES_AT_ONCE = 2_000_000
_ROW_BYTES = 100
_KEYS_AT_ONCE = 10_000
_FEW_KEYS = 100

_SPAN = f"{TIME_MS} >= :start AND {TIME_MS} < :end"
_OF_CHOSEN = f"FROM {{telemetry}} WHERE device IN (SELECT name FROM chosen) AND {_SPAN}"
_OF_DEVICE = f"FROM {{telemetry}} WHERE device = :device AND {_SPAN}"
_RUN = f"coalesce(run, CASE WHEN {NUMBERED} THEN boot || '-' ELSE '' END)"
_NUMBER = "coalesce(n, seq)"
_KEYS = (TIME_MS, _RUN, _NUMBER)
_NEXT_TIME = f"""SELECT min((
    SELECT {TIME_MS} FROM {{telemetry}} WHERE device = name AND {_SPAN} ORDER BY 1 LIMIT 1
)) FROM chosen"""
_BYTES = f"""SELECT sum(bytes + {_ROW_BYTES}) FROM (
    SELECT length(CAST(data AS text)) AS bytes {_OF_CHOSEN} LIMIT {_BYTES_AT_ONCE // _ROW_BYTES}
) AS sample"""
_END_OF_KEYS = f"""SELECT {TIME_MS} + 1 FROM {{telemetry}}
WHERE device = :device AND {TIME_MS} >= :start ORDER BY {TIME_MS} LIMIT 1 OFFSET {_KEYS_AT_ONCE}"""
_RUNS = f"SELECT {_RUN}, {_NUMBER} {_OF_DEVICE} ORDER BY {TIME_MS}, 1, 2"
_STRAYS = f"SELECT count(*) {_OF_DEVICE} AND {_NUMBER} BETWEEN :least AND :last AND {_RUN} = :run"
_SLEEP = """SELECT start_ms, sleep_ms FROM sleeps
WHERE device = :device AND start_ms BETWEEN :start AND :end ORDER BY start_ms LIMIT 1"""
_TALLY = """SELECT runs.first_n, least_n, runs.last_n, runs.stored
FROM runs JOIN tallies USING (device, run) WHERE device = :device AND run = :run"""
_EVENTS = """SELECT device, kind, time_ms, text FROM node_events
WHERE time_ms >= :start AND time_ms < :end %s ORDER BY time_ms, id"""

Column = NDArray[np.int64]


@dataclass(frozen=True)
class Selection:
    devices: tuple[str, ...] = ()
    """Empty for all."""
    since_ms: int = 0
    until_ms: int = END_OF_TIME_MS
    now_ms: int = field(default_factory=now_ms)
    """From before the database is opened, or a long export would make every node look silent."""


class Row(NamedTuple):
    values: Values
    time_ms: int
    run: str
    """`<boot>-` for a node that sends no `run`, and empty for a reading without a number."""
    number: int


class Happening(NamedTuple):
    device: str
    kind: str
    time_ms: int
    text: str


class Streak(NamedTuple):
    """Readings of one run, with none of another between them."""

    run: str
    least: int
    last: int
    stored: int


class History:
    def __init__(self, snapshot: Snapshot, selection: Selection) -> None:
        self._snapshot, self.selection = snapshot, selection
        self._named = {f"d{at}": name for at, name in enumerate({*selection.devices})}
        listed = ", ".join(f"(:{key})" for key in self._named)
        self._chosen = f"VALUES {listed}" if listed else ALL_DEVICES

    def only(self, device: str) -> "History":
        return History(self._snapshot, replace(self.selection, devices=(device,)))

    def events(self) -> list[Happening]:
        """In time order. They are all in memory at once: ingest keeps only so many."""
        period = self.selection
        found = self._ask_new(
            _EVENTS % ("AND device IN (SELECT name FROM chosen)" * bool(period.devices)),
            start=period.since_ms,
            end=period.until_ms,
        )
        return [Happening(*each) for each in found]

    def devices(self) -> list[str]:
        """Those that were named, or else all that were ever stored."""
        return sorted(name for (name,) in self._ask("SELECT name FROM chosen") if name is not None)

    def pages(self, *columns: str) -> Iterator[tuple[list[Values], list[str]]]:
        """Stretches of time, each by device: the readings' values, and these SQL columns packed."""
        packed = self._packed_stretches(columns)
        coming = self._snapshot.ahead.submit(next, packed, None)
        while texts := coming.result():
            # The database works meanwhile: on two cores, an export takes a third less time.
            coming = self._snapshot.ahead.submit(next, packed, None)
            yield flattened(texts[0]), texts[1:]

    def rows(self, device: str) -> Iterator[list[Row]]:
        """In time order, a page at once."""
        return (_rows(*page) for page in self.only(device).pages(*_KEYS))

    def sample(self, device: str, count: int, start_ms: int, end_ms: int) -> list[Row]:
        """Its first readings in any span, or its last for a negative `count`, in time order."""
        order = ", ".join(key + " DESC" * (count < 0) for key in _KEYS)
        query = _packing(_KEYS, f"{_OF_DEVICE} ORDER BY {order} LIMIT {abs(count)}")
        ((data, *keys),) = self._ask(query, device=device, start=start_ms, end=end_ms)
        rows = _rows(flattened(data), keys) if data else []
        return rows if count > 0 else rows[::-1]

    def outline(self, device: str, has_numbers: bool) -> Iterator[tuple[Column, Iterable[Streak]]]:
        """Its readings in order, from the index. Only a row tells that a reading has no number."""
        keys = (TIME_MS, _NUMBER) if has_numbers else (TIME_MS,)
        query = f"SELECT {_joined(keys)} {_OF_DEVICE}"
        start, until = self.selection.since_ms, self.selection.until_ms
        while start < until:
            (end,) = min([(until,), *self._ask(_END_OF_KEYS, device=device, start=start)])
            (texts,) = self._ask(query, device=device, start=start, end=end)
            if texts[0]:
                columns = [np.fromstring(text, np.int64, sep=SEPARATOR) for text in texts]
                order = columns[0].argsort(kind="stable")
                times_ms, *numbers = (column[order] for column in columns)
                bare = [Streak("", 0, 0, len(times_ms))]
                yield times_ms, self._streaks(device, times_ms, *numbers) if numbers else bare
            start = end

    def strays(self, device: str, run: str, least: int, last: int) -> int:
        """How many of these numbers are dated outside the period, by a wrong clock."""
        ask = partial(self._ask, _STRAYS, device=device, run=run, least=least, last=last)
        sides = (0, self.selection.since_ms), (self.selection.until_ms, END_OF_TIME_MS)
        return sum(ask(start=start, end=end)[0][0] for start, end in sides)

    def first_sleep(self, device: str, start_ms: int, end_ms: int) -> list[tuple[int, int]]:
        """The start and length of the first that it announced between those times, or none."""
        return self._ask_new(_SLEEP, device=device, start=start_ms, end=end_ms)

    def tally(self, device: str, run: str) -> list[tuple[int, int, int, int]]:
        """From which number ingest counts a loss, its least, its last and how many; or nothing."""
        return self._ask_new(_TALLY, device=device, run=run.removesuffix("-"))

    def _streaks(self, device: str, times_ms: Column, numbers: Column) -> Iterator[Streak]:
        """Numbers that rise from one row of a run to another are all of that run."""
        first_ms, last_ms = int(times_ms[0]), int(times_ms[-1])
        ask = partial(self._ask, device=device)
        runs = {run for ms in (first_ms, last_ms) for run, _ in ask(_RUNS, start=ms, end=ms + 1)}
        if len(runs) == 1 and (np.diff(numbers) > 0).all():
            yield Streak(runs.pop(), int(numbers[0]), int(numbers[-1]), len(numbers))
        elif (half := times_ms.searchsorted(times_ms[len(times_ms) // 2])) > _FEW_KEYS:
            yield from self._streaks(device, times_ms[:half], numbers[:half])
            yield from self._streaks(device, times_ms[half:], numbers[half:])
        else:
            for run, same in groupby(ask(_RUNS, start=first_ms, end=last_ms + 1), itemgetter(0)):
                found = [number for _, number in same]
                yield Streak(run, min(found), max(found), len(found))

    def _packed_stretches(self, columns: tuple[str, ...]) -> Iterator[list[str]]:
        """Each is as wide as makes it three quarters of the limit, going by the last one tried."""
        query = _packing(columns, f"{_OF_CHOSEN} {{by_device}}")
        start, until, width_ms = self.selection.since_ms, self.selection.until_ms, 1000
        while (start := self._ask(_NEXT_TIME, start=start, end=until)[0][0]) is not None:
            end = min(start + width_ms, until)
            size = self._ask(_BYTES, start=start, end=end)[0][0]
            if size < _BYTES_AT_ONCE or width_ms == 1:
                yield self._ask(query, start=start, end=end)[0]
                start = end
            width_ms = max(1, int(width_ms * min(0.75 * _BYTES_AT_ONCE / size, 16)))

    def _ask_new(self, query: str, **values: object) -> list[Any]:
        """Of tables that came with version 3."""
        return self._ask(query, **values) if self._snapshot.version >= 3 else []

    def _ask(self, query: str, **values: object) -> list[Any]:
        query = f"WITH RECURSIVE chosen (name) AS ({self._chosen}) {query}"
        return self._snapshot.rows(query.format_map(self._snapshot.words), self._named | values)


def _packing(columns: tuple[str, ...], source: str) -> str:
    """Both databases aggregate in the order of a sorted subquery that is joined with nothing."""
    named = ", ".join(f"{column} AS c{at}" for at, column in enumerate(columns))
    packed = _joined(f"c{at}" for at in range(len(columns)))
    return f"""SELECT '[' || {{join}}(CAST(data AS text), ',') || ']', {packed}
    FROM (SELECT data, {named} {source}) AS page"""


def _joined(columns: Iterable[str]) -> str:
    return ", ".join(f"{{join}}(CAST({column} AS text), '{SEPARATOR}')" for column in columns)


def _rows(readings: list[Values], keys: list[str]) -> list[Row]:
    times_ms, runs, numbers = (each.split(SEPARATOR) for each in keys)
    return list(map(Row, readings, map(int, times_ms), runs, map(int, numbers)))
