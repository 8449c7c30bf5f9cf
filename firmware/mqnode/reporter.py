"""What the node says about itself: status, info, state, health and its warnings."""

from time import ticks_add, ticks_diff, ticks_ms

from micropython import const

from mqnode import log
from mqnode.checks import to_json
from mqnode.uptime import uptime_ms

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from mqnode.clock import Clock
    from mqnode.session import Session

    Report = Callable[[], dict[str, object]]

_RESERVED_SLOTS = const(8)  # Beyond the window, so that a backlog never holds these up.
_LOG_INTERVAL_MS = const(500)


class Reporter:
    def __init__(
        self, base: str, clock: "Clock", health_s: int, info: "Report", health: "Report"
    ) -> None:
        self.status = b"online"
        self.due: list[str] = []
        self.logs_sent = 0
        self.extra_info: dict[str, object] = {}
        self._base = base
        self._clock = clock
        self._health_ms = 1000 * health_s
        self._info = info
        self._health = health
        self.states: dict[str, tuple[int, str]] = {}
        self._health_at = self._log_at = ticks_ms()

    def set_state(self, name: str, value: str) -> None:
        self.states[name] = (uptime_ms(), value)
        self.request(name)

    def request(self, name: str) -> None:
        if name not in self.due:
            self.due.append(name)

    def connected(self) -> None:
        """The broker may have restarted and lost everything that was retained."""
        self.due = ["status", "info"] + list(self.states) + ["health"]
        self._health_at = ticks_add(ticks_ms(), self._health_ms)

    def clock_set(self) -> None:
        """Whatever went out with a null time can have the true one now."""
        for name in ["info"] + list(self.states):
            self.request(name)

    def tick(self) -> None:
        """Call often, while online."""
        now = ticks_ms()
        if ticks_diff(now, self._health_at) >= 0:
            self._health_at = ticks_add(now, self._health_ms)
            self.request("health")
        if not -_LOG_INTERVAL_MS <= ticks_diff(now, self._log_at) < 0:
            self._log_at = now
            if self.logs_sent < log.total:
                self._log_at = ticks_add(now, _LOG_INTERVAL_MS)
                self.request("log")

    def send_next(self, session: "Session") -> bool:
        if not session.has_room(1, _RESERVED_SLOTS):
            return False
        name = self.due.pop(0)
        payload = self.status if name == "status" else self.encode(name).encode()
        if payload:
            retain = name not in ("health", "log")
            session.publish((self._base + name).encode(), payload, 1, retain)
        return True

    def encode(self, name: str) -> str:
        if name in self.states:
            up_ms, value = self.states[name]
            return '{"ts": %s, "value": %s}' % (to_json(self._clock.at(up_ms)), value)
        up_ms = uptime_ms()
        if name == "log":
            unsent = min(log.total - self.logs_sent, len(log.recent))
            if not unsent:
                return ""
            self.logs_sent = log.total - unsent + 1
            up_ms, level, text = log.recent[-unsent]
            report: dict[str, object] = {"level": level, "text": text}
        elif name == "info":
            report = self._info()
            report.update(self.extra_info)
        else:
            report = self._health()
        report["ts"], report["up"] = self._clock.at(up_ms), up_ms
        return to_json(report)
