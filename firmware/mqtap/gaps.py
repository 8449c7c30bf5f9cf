"""Times the gaps between the app's looks at its socket, and what filled each."""

from _thread import get_ident
from time import ticks_diff, ticks_us

from micropython import schedule

import mqmarks
from mqgaps import Recording
from mqtap.base import Any, Callable, const

COMPUTING, WAIT, TAP = "computing", "(wait)", "(tap)"
OTHER_SOCKET, SLEEP, TIMER = "other socket", "time.sleep", "timer callback"
LISTENING = ""  # A wait that a packet would end, which is no gap.
_SCHEDULER_DEPTH = const(8)  # MicroPython too drops callbacks beyond these.


class Gaps:
    def __init__(self) -> None:
        self.recording: Recording | None = None
        self.last: dict[str, int] = {}  # The latest whole gap, in µs by cause.
        self.timer_line: int | None = None  # From which a timer's callback took the last look.
        self.own_us = 0  # The tap's, during the recording.
        self.looked_at = self._since = ticks_us()
        self._open: dict[str, int] = {}
        self._cause = COMPUTING
        self._reader = get_ident()
        self._put_off: list[Any] = []

    def switch(self, cause: str) -> str:
        """The loop is now held by `cause`. Returns what held it until now."""
        before = self._cause
        if get_ident() == self._reader:  # Other threads sleep without holding anything up.
            now = ticks_us()
            if before:
                self._open[before] = self._open.get(before, 0) + ticks_diff(now, self._since)
            self._since, self._cause = now, cause
            mqmarks.listen(cause is LISTENING or cause is TAP)
        return before

    def look(self) -> str:
        """The app looks for a new packet, so the tap takes over. Returns what to restore."""
        self._reader = get_ident()
        before = self.switch(TAP)
        self.timer_line = mqmarks.line if before is TIMER else None
        self.looked_at = self._since
        self.last, self._open = self._open, self.last
        self._open.clear()
        self.record()
        return before

    def leave(self, before: str) -> None:
        """The tap hands back to the app."""
        self.switch(before)
        if self._put_off:
            try:
                schedule(self._catch_up, None)
            except RuntimeError:  # Its queue is full. They wait for the next look.
                pass

    def call_back(self, cause: str, callback: Callable[[Any], object], source: object) -> None:
        """Not in the midst of the tap's work on a stream that the callback may use too."""
        if self._cause != TAP:
            self.timed(cause, callback)(source)
            if self._cause is LISTENING and get_ident() == self._reader:
                self.switch(self.look())  # Or all callbacks between two packets would be one gap.
        elif len(self._put_off) < _SCHEDULER_DEPTH:
            self._put_off.append((cause, callback, source))

    def _catch_up(self, _: object) -> None:
        calls, self._put_off = self._put_off, []
        for each in calls:
            self.call_back(*each)

    def record(self) -> None:
        last = self.last
        if self.recording:
            gap_us, own_us = sum(last.values()), last.get(TAP, 0)
            self.own_us += own_us
            # For what the marks leave over, which no line has.
            rest = TAP if 2 * own_us > gap_us - sum(mqmarks.spent.values()) else None
            self.recording.add_gap(gap_us, rest or (WAIT if WAIT in last else self.cause()))

    def cause(self) -> str:
        """What filled most of the latest gap."""
        return max(self.last, key=self.last.get) if self.last else WAIT  # type: ignore[arg-type]

    def timed(self, cause: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: object, **options: object) -> object:
            before = self.switch(cause)
            try:
                return function(*arguments, **options)
            finally:
                self.switch(before)

        return call


gaps = Gaps()
