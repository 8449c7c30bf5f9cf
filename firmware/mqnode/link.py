"""Brings the connection up phase by phase, and again, with back-off, when it is lost."""

import select
from time import ticks_add, ticks_diff, ticks_ms, ticks_us

from micropython import const

from mqnode import log
from mqnode.framer import LinkError
from mqnode.lookup import Lookup
from mqnode.session import Session
from mqnode.transport import Transport
from mqnode.uptime import uptime_ms

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from typing import Any

    from mqnode.backoff import Backoff
    from mqnode.clock import Clock
    from mqnode.gaps import Gaps
    from mqnode.router import Router
    from mqnode.secure import Secure
    from mqnode.settings import Settings
    from mqnode.wifi import Wifi

_PHASE_MS = const(10_000)
_WIFI_MS = const(15_000)
_SLOW_PHASE_MS = const(30_000)  # A silent name server takes 7 s, and TLS cryptography seconds.


class Link:
    """`phase` is "waiting", the step of an attempt, "online" or "closed"."""

    def __init__(
        self,
        settings: "Settings",
        router: "Router",
        clock: "Clock",
        gaps: "Gaps",
        changed: "Callable[[Session | None], None]",
    ) -> None:
        self.phase = "waiting"
        self.poller: Any = select.poll()
        self.session: Session | None = None
        self.wifi: Wifi | None = None
        self.connect_ms: dict[str, float] = {}
        self.connects = self.failures = self.online_ms = self.cautious = self._oversize = 0
        self._settings = settings
        self._broker = broker = settings["broker"]
        self._router = router
        self._clock = clock
        self._gaps = gaps
        self._changed = changed
        self._lookup = Lookup(broker["host"], broker["port"])
        self._secure: Secure | None = None
        self._backoff: Backoff | None = None
        self._attempt: Generator[None] | None = None
        self.retry_in(0)
        if settings["wifi"]:
            from mqnode import wifi

            self.wifi = wifi.Wifi(settings["wifi"], settings["id"])

    @property
    def oversize(self) -> int:
        return self._oversize + (self.session.oversize if self.session else 0)

    def has_network(self) -> bool:
        return not self.wifi or bool(self.wifi.station and self.wifi.station.isconnected())

    def retry_in(self, wait_ms: int) -> None:
        self._deadline = ticks_add(ticks_ms(), wait_ms)

    def __enter__(self) -> None:
        """`with link:` ends the connection on any error.

        `except ... as` would make the caller's frame too large for the C stack. MicroPython then
        puts it on the heap, and searches much of the heap for free blocks on every pass.
        """

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        if error is None or not isinstance(error, Exception):
            return False
        self.fail(error)
        return True

    def poll(self, budget_us: int) -> None:
        with self:
            if self.session and self.phase == "online":
                self.session.receive(budget_us)
            else:
                self._come_online(budget_us)

    def keep_alive(self) -> None:
        if self.session and self.phase == "online":
            with self:
                if not self.has_network():
                    raise LinkError("Wi-Fi was lost")
                self.session.keep_alive()

    def fail(self, error: Exception) -> None:
        if self.phase != "closed":
            from mqnode import backoff

            self.failures += 1
            self._backoff = self._backoff or backoff.Backoff(self, self._broker)
            self._backoff.fail(error)

    def close(self, phase: str = "closed", suspect_message: bool = False) -> None:
        """`suspect_message`: the last thing that we sent may be the cause."""
        session, self.session, self._attempt = self.session, None, None
        self.phase = phase
        if session:
            session.closed = True
            session.transport.close()
            self._oversize += session.oversize
            self._changed(session if suspect_message and session.inflight else None)

    def _come_online(self, budget_us: int) -> None:
        self._gaps.read(True)
        phase, overdue = self.phase, ticks_diff(ticks_ms(), self._deadline) >= 0
        if phase == "waiting" and overdue:
            self._attempt = self._connect()
        if self._attempt:
            self._advance(self._attempt)
        if self.session and self.phase in ("mqtt", "subscribe"):
            self._converse(self.session, budget_us)
        if overdue and self._attempt and phase == self.phase:
            raise LinkError(self._timeout_cause())

    def _advance(self, attempt: "Generator[None]") -> None:
        """Take the attempt as far as it goes without waiting."""
        for _ in attempt:
            return
        if "subscribe" not in self.connect_ms:  # Ctrl-C inside the generator ended it.
            raise LinkError("interrupted")
        self._go_online()

    def _converse(self, session: Session, budget_us: int) -> None:
        # Outside the generator, since a handler that stops the node comes back into `poll`.
        session.flush()
        session.receive(budget_us)
        if self._attempt:
            self._advance(self._attempt)

    def _connect(self) -> "Generator[None]":
        self.connect_ms = {}
        if self.wifi:
            yield from self._timed("wifi", _WIFI_MS, self.wifi.join())
        yield from self._timed("dns", _SLOW_PHASE_MS, self._lookup.resolve())
        if self._broker["tls"]:
            from mqnode import secure

            self._secure = self._secure or secure.Secure(self._settings, self._clock, self._gaps)
            yield from self._timed("clock", _SLOW_PHASE_MS, self._secure.await_clock())
        transport = Transport(self.poller)
        self.session = session = Session(transport, self._broker, self._gaps, self._router.deliver)
        session.cautious = self.cautious
        yield from self._timed("tcp", _PHASE_MS, transport.connect(self._lookup.address))
        if self._secure:
            self._request_login(session)
            yield from self._timed("tls", _SLOW_PHASE_MS, self._secure.handshake(session))
        yield from self._timed("mqtt", _PHASE_MS, self._log_in(session))
        yield from self._timed("subscribe", _PHASE_MS, self._subscribe(session))

    def _timed(self, phase: str, timeout_ms: int, steps: "Generator[None]") -> "Generator[None]":
        self.phase = phase
        self.retry_in(timeout_ms)
        started = ticks_us()
        yield from steps
        self.connect_ms[phase] = ticks_diff(ticks_us(), started) / 1000

    def _log_in(self, session: Session) -> "Generator[None]":
        if not self._secure:
            self._request_login(session)
        while not session.accepted:
            yield

    def _request_login(self, session: Session) -> None:
        status_topic = (self._router.base + "status").encode()
        session.connect(self._settings["id"], (status_topic, b"offline"))

    def _subscribe(self, session: Session) -> "Generator[None]":
        for topic_filter, qos in self._router.filters.items():
            session.subscribe(topic_filter, qos)
        session.flush()
        while session.subscribing:
            yield

    def _go_online(self) -> None:
        self.phase, self._attempt = "online", None
        self.connect_ms["total"] = total_ms = sum(self.connect_ms.values())
        self.connects += 1
        self.cautious = 0
        self.online_ms = uptime_ms()
        if self._backoff:
            self._backoff.recovered()
            self._clock.ask_again()
        host, port = self._broker["host"], self._broker["port"]
        log.info("online as %s at %s:%d in %d ms" % (self._settings["id"], host, port, total_ms))
        self._changed(None)

    def _timeout_cause(self) -> str:
        if self.wifi and self.phase == "wifi":
            from mqnode.explain import wifi_failure

            return wifi_failure(self.wifi.station.status())
        return "no answer in time"
