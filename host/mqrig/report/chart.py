"""A value over time, laid out for `templates/chart.svg`.

A page has up to 144, and Matplotlib takes 0.13 s to draw one. So it only chooses the ticks.
"""

import math
from datetime import UTC, datetime, timedelta
from itertools import groupby

from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.ticker import MaxNLocator

_DAY_MS = 86_400_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Chart:
    """`points` are in time order, with a NaN where the line breaks."""

    width, height = 960, 190

    def __init__(self, points: list[tuple[int, float]], first_ms: int, last_ms: int) -> None:
        margin_ms = min(max((last_ms - first_ms) / 100, 3000), _DAY_MS)
        self._start_ms, self._end_ms = first_ms - margin_ms, last_ms + margin_ms
        runs = groupby(points, lambda point: math.isnan(point[1]))
        self._lines = [list(line) for is_break, line in runs if not is_break]
        values = [value for line in self._lines for _, value in line]
        low, high = min(values), max(values)
        least_room = 1e-9 * abs(high) + 1e-200  # Or rounding would put all ticks in one place.
        room = max((high - low) / 20, least_room) if high > low else abs(high) / 20 or 1
        self._low, self._high = low - room, high + room

    def x(self, time_ms: float) -> float:
        share = (time_ms - self._start_ms) / (self._end_ms - self._start_ms)
        return round(self.width * min(max(share, 0), 1), 1)

    def y(self, value: float) -> float:
        return round(self.height * ((self._high - value) / (self._high - self._low)), 1)

    def lines(self) -> list[list[str]]:
        return [[f"{self.x(ms)} {self.y(value)}" for ms, value in line] for line in self._lines]

    def value_ticks(self) -> list[tuple[float, str]]:
        ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(self._low, self._high)
        return [(self.y(at), f"{at + 0:,.14g}") for at in ticks if self._low <= at <= self._high]

    def time_ticks(self) -> tuple[list[tuple[float, str]], str]:
        """And what their labels leave out, such as the year."""
        ends = [_EPOCH + timedelta(milliseconds=ms) for ms in (self._start_ms, self._end_ms)]
        locator, (start, end) = AutoDateLocator(UTC), date2num(ends)
        days = [day for day in locator.tick_values(*ends) if start <= day <= end]
        formatter = ConciseDateFormatter(locator, UTC)
        labels = zip(days, formatter.format_ticks(days), strict=True)
        return [(self.x(day * _DAY_MS), label) for day, label in labels], formatter.get_offset()
