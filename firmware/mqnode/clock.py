"""Unix time in integer milliseconds, and whether it is known.

Until it is, the clock runs on from an arbitrary start, through resets and deep sleep. Each such
stretch is an era. Times saved in an era are put right once its error is learnt.
"""

import time
from time import ticks_add, ticks_diff, ticks_ms

import machine
from micropython import const

from mqnode import carry, log
from mqnode.uptime import uptime_ms

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator

    from mqnode.clockfile import ClockFile
    from mqnode.lookup import Lookup
    from mqnode.settings import Settings

_EPOCH_MS = 946_684_800_000 if time.gmtime(0)[0] == 2000 else 0
_PATIENCE_MS = const(4000)
_RETRY_MS = const(15_000)
_SAVE_MS = const(3_600_000)


class Clock:
    """`settled` means that waiting longer for the time server is not worth it."""

    def __init__(self, settings: "Settings", boot: str, became_known: "Callable[[], None]"):
        self.exchange: Generator[None] | None = None
        self._settings = settings
        self._became_known = became_known
        self._server: Lookup | None = None
        self._file: ClockFile | None = None
        self._retry_ms = _RETRY_MS
        self._sync_at = self._save_at = ticks_ms()
        now_ms = time.time_ns() // 1_000_000 + _EPOCH_MS
        self._boot_ms = now_ms - uptime_ms()
        state = carry.get("clock")
        if state and now_ms < state["at"]:
            state = None
        # Certificate dates need a time that is not far off.
        if settings["broker"]["tls"] and not (state and state["known"]):
            floor_ms = 1000 * max(settings["deployed_s"], self.file().saved_s())
            if now_ms < floor_ms:
                self._move(floor_ms)
                state = None
        if not state:
            state = {"era": boot[:8], "known": False, "used": False}
            state["at"] = self._boot_ms
            carry.put("clock", state)
        self._state = state
        self.known: bool = state["known"]
        # Where wakes reach the broker but never the time server, only every eighth waits for it.
        hopeless = (carry.get("timeless_wakes") or 0) % 8 > 1
        self.settled: bool = self.is_fresh() or hopeless or not settings["time"]["server"]

    def is_fresh(self) -> bool:
        age_ms = self._boot_ms + uptime_ms() - self._state["at"]
        return self.known and bool(age_ms < 1000 * self._settings["time"]["resync_s"])

    def now_ms(self) -> int | None:
        return self.at(uptime_ms())

    def at(self, up_ms: int) -> int | None:
        """The Unix time of a moment of this boot."""
        return self._boot_ms + up_ms if self.known else None

    def set(self, unix_ms: int) -> None:
        """For the time server, or for an app with a better source, such as GPS."""
        error_ms = unix_ms - self._boot_ms - uptime_ms()
        was_known, state = self.known, self._state
        self._move(unix_ms)
        self.known = self.settled = state["known"] = True
        state["at"] = unix_ms - 1000
        carry.put("clock", state)
        if not was_known:
            if state["used"]:
                self.file().note_error(state["era"], error_ms)
            self._save_at = ticks_ms()
            log.info("clock set")
            self._became_known()

    def stamp(self, up_ms: int) -> str:
        """A moment of this boot, in a form that `file` resolves in any later one."""
        if self.known:
            return str(self._boot_ms + up_ms)
        if not self._state["used"]:
            self._state["used"] = True
            carry.put("clock", self._state)
        return "%s:%d" % (self._state["era"], self._boot_ms + up_ms)

    def file(self) -> "ClockFile":
        if not self._file:
            from mqnode import clockfile

            self._file = clockfile.ClockFile(self._settings["data_dir"])
        return self._file

    def poll(self, has_network: bool) -> None:
        now = ticks_ms()
        if self.exchange:
            self._advance(self.exchange)
        elif ticks_diff(now, self._sync_at) >= 0:
            self._sync_at = now
            if has_network and self._settings["time"]["server"]:
                self._start()
        if ticks_diff(now, self._save_at) >= 0:
            self._save_at = ticks_add(now, _SAVE_MS)
            if self._settings["broker"]["tls"]:
                self.file().note_time((self._boot_ms + uptime_ms()) // 1000)

    def ask_again(self) -> None:
        """The network is back. Readings that waited for it can wait for the time as well."""
        if not self.known and self._settings["time"]["server"]:
            self.close()
            self.settled = False
            self._sync_at = ticks_ms()

    def close(self) -> None:
        if self.exchange:
            self.exchange.close()
            self.exchange = None

    def _start(self) -> None:
        from mqnode import sntp

        self._server = self._server or sntp.server(self._settings["time"]["server"])
        self.exchange = sntp.ask(self._server, self.set)
        self._advance(self.exchange)

    def _advance(self, exchange: "Generator[None]") -> None:
        wait_ms = 1000 * self._settings["time"]["resync_s"]
        try:
            for _ in exchange:
                if ticks_diff(ticks_ms(), self._sync_at) > _PATIENCE_MS:
                    self.settled = True
                return
            self._retry_ms = _RETRY_MS
        except OSError as error:
            if self._retry_ms == _RETRY_MS:
                log.warn("no time from %s: %s" % (self._settings["time"]["server"], error))
            wait_ms = min(wait_ms, self._retry_ms)
            self._retry_ms = min(2 * self._retry_ms, 40 * _RETRY_MS)
        self.exchange, self.settled = None, True
        self._sync_at = ticks_add(ticks_ms(), wait_ms)

    def _move(self, unix_ms: int) -> None:
        self._boot_ms = unix_ms - uptime_ms()
        seconds, ms = divmod(unix_ms - _EPOCH_MS, 1000)
        year, month, day, hour, minute, second, weekday = time.gmtime(seconds)[:7]
        machine.RTC().datetime((year, month, day, weekday, hour, minute, second, ms * 1000))
