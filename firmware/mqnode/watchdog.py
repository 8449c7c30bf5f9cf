"""The hardware watchdog. It cannot be stopped, and survives Ctrl-C and a soft reset."""

import machine
from micropython import const

_RELAXED_MS = const(7 * 24 * 3_600_000)


class Watchdog:
    def __init__(self, timeout_s: int) -> None:
        self._timeout_ms = 1000 * timeout_s
        self._timer: machine.WDT | None = None

    def arm(self) -> None:
        if self._timeout_ms and not self._timer:
            self._timer = machine.WDT(timeout=self._timeout_ms)

    def feed(self) -> None:
        if self._timer:
            self._timer.feed()

    def relax(self) -> None:
        """Make the timeout so long that the REPL and a deploy never meet it."""
        if self._timer:
            machine.WDT(timeout=_RELAXED_MS).feed()
            self._timer = None
