"""One device's values over time, thinned to what a plot can show without hiding a spike or gap."""

import math
from collections import defaultdict
from itertools import chain, filterfalse, groupby

from mqrig.backend.history.losses import RUNS_IN_MIND
from mqrig.backend.history.pages import Happening, History, Row
from mqrig.backend.history.rhythm import Rhythm
from mqrig.backend.history.summary import DeviceHistory
from mqrig.backend.ingest.values import Name, spelt

SLOTS = 500
MAX_VALUES = 12
_MAX_SIZE = 1e300  # An axis needs room above it.

Point = tuple[float, int]
"""A value and its time."""


def _is_notable(event: Happening) -> bool:
    """Health and a sleeper's wakes come all the time, and would hide the rest."""
    return event.text == "offline" if event.kind == "status" else event.kind != "health"


class Trace:
    def __init__(self, history: History, device: DeviceHistory) -> None:
        self.device = device
        self.series: dict[Name, dict[int, tuple[Point, Point]]] = {}
        """For each value, the lowest and highest point of each slot of time."""
        self.holes: dict[int, tuple[int, int]] = {}
        """From and to, by the slot in which they start."""
        self.silences = [(s.start_ms, s.start_ms + s.length_ms) for s in device.silences or ()]
        self.events = [each for each in history.only(device.device).events() if _is_notable(each)]
        ends_ms = [device.first_ms or 0, device.last_ms or 0, *chain(*self.silences)]
        ends_ms += [each.time_ms for each in self.events if each.time_ms > ends_ms[0]]
        period = history.selection
        self.span_ms = max(min(ends_ms), period.since_ms), min(max(ends_ms), period.until_ms)
        self.marks: dict[str, list[int]] = {}
        """By kind, the times of the events in that span."""
        for each in self.events:
            if each.time_ms >= self.span_ms[0]:
                self.marks.setdefault(each.kind, []).append(each.time_ms)
        self.has_more_values = False
        self._nulls: dict[Name, dict[int, int]] = defaultdict(dict)
        self._rhythms: dict[Name, Rhythm] = defaultdict(Rhythm)
        self._latest: dict[str, tuple[int, int]] = {}
        for rows in history.rows(device.device):
            for row in rows:
                self._add_hole(row)
                self._add_names(row)
            for slot, same in groupby(rows, lambda row: self._slot(row.time_ms)):
                self._add_values(slot, list(same))
            for name in self.series:
                self._rhythms[name].add([row.time_ms for row in rows if name in row.values])
        for rhythm in self._rhythms.values():
            rhythm.add([], leave=0)

    def names(self) -> list[Name]:
        return sorted(self.series, key=spelt)

    def points(self, name: Name) -> list[tuple[int, float]]:
        """In time order, with a NaN where a line should break: there the value is not known."""
        found = {(ms, value) for pair in self.series[name].values() for value, ms in pair}
        gaps = chain(self.holes.values(), self.silences, self._rhythms[name].pauses)
        breaks = chain(((gap[0] + gap[1]) // 2 for gap in gaps), self._nulls[name].values())
        return sorted([*found, *((ms, math.nan) for ms in breaks)], key=lambda point: point[0])

    def _slot(self, time_ms: int) -> int:
        start_ms, end_ms = self.span_ms
        return (time_ms - start_ms) * SLOTS // max(end_ms - start_ms, 1)

    def _add_hole(self, row: Row) -> None:
        if len(self._latest) > RUNS_IN_MIND:
            self._latest.clear()
        last, last_ms = self._latest.get(row.run, (row.number, row.time_ms))
        if row.number > last + 1 and self.device.missing:
            slot = self._slot(last_ms)
            self.holes[slot] = (self.holes.get(slot, (last_ms,))[0], row.time_ms)
        self._latest[row.run] = max(last, row.number), row.time_ms

    def _add_names(self, row: Row) -> None:
        for name in filterfalse(self.series.__contains__, row.values):
            if _points([row], name):
                self.has_more_values = len(self.series) == MAX_VALUES
                if self.has_more_values:
                    return
                self.series[name] = {}

    def _add_values(self, slot: int, rows: list[Row]) -> None:
        """By name, which takes half the time that it does by reading."""
        for name, slots in self.series.items():
            if len(points := _points(rows, name)) < len(rows):
                nulls = {row.time_ms for row in rows if name in row.values}
                if nulls := nulls - {ms for _, ms in points}:
                    self._nulls[name][slot] = max(nulls)
            if points := [*points, *slots.get(slot, ())]:
                slots[slot] = min(points), max(points)


def _points(rows: list[Row], name: Name) -> list[Point]:
    return [
        (value, row.time_ms)
        for row in rows
        if isinstance(value := row.values.get(name), (float, int)) and abs(value) <= _MAX_SIZE
    ]
