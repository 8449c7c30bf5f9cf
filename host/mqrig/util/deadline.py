"""A time by which something must happen. A step of the wall clock does not move it."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
Pause = Callable[[float], object]
"""Lets about so many seconds pass in place of a sleep, and may work meanwhile."""


class Deadline:
    def __init__(self, timeout_s: float, since_s: float | None = None) -> None:
        """`since_s` is a moment of `time.monotonic`, if it does not count from now."""
        self._at_s = (time.monotonic() if since_s is None else since_s) + timeout_s

    @property
    def left_s(self) -> float:
        """Never negative, so it can be passed on as a timeout."""
        return max(0.0, self._at_s - time.monotonic())

    @property
    def passed(self) -> bool:
        return not self.left_s

    def poll(self, look: Callable[[], T], every_s: float = 0.02, pause: Pause | None = None) -> T:
        """The first true answer, or else the one that `look` gives when time is up."""
        while not (found := look()) and not self.passed:
            (pause or time.sleep)(min(every_s, self.left_s))
        return found
