"""Brings the connection up phase by phase, and again, with back-off, when it is lost."""

import gc
import os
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

    from mqnode.clock import Clock
    from mqnode.gaps import Gaps
    from mqnode.router import Router
    from mqnode.settings import Settings
    from mqnode.wifi import Wifi

_PHASE_MS = const(10_000)
_WIFI_MS = const(15_000)
_SLOW_PHASE_MS = const(30_000)  # A silent name server takes 7 s, and TLS cryptography seconds.
_SETTLED_MS = const(5_000)
_EVICTION_MS = const(60_000)


class Link:
    """`phase` is "waiting", the step of an attempt, "online" or "closed"."""

    def __init__(
        self,
        settings: "Settings",
        router: "Router",
        clock: "Clock",
        gaps: "Gaps",
        changed: "Callable[[bool], None]",
    ) -> None:
        self.phase = "waiting"
        self.poller: Any = select.poll()
        self.session: Session | None = None
        self.wifi: Wifi | None = None
        self.connect_ms: dict[str, float] = {}
        self.connects = self.failures = self._oversize = self._evictions = 0
        self._settings = settings
        self._broker = broker = settings["broker"]
        self._router = router
        self._clock = clock
        self._gaps = gaps
        self._changed = changed
        self._lookup = Lookup(broker["host"], broker["port"])
        self._tls_context = None
        self._attempt: Generator[None] | None = None
        self._backoff_ms = self.online_ms = 0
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

    def poll(self, budget_us: int) -> None:
        try:
            if self.session and self.phase == "online":
                self.session.receive(budget_us)
                return
            self._gaps.read(True)
            if self.phase == "waiting" and ticks_diff(ticks_ms(), self._deadline) >= 0:
                self._attempt = self._connect()
            if self._attempt:
                self._advance(self._attempt)
            if self.session and self.phase in ("mqtt", "subscribe"):
                self._converse(self.session, budget_us)
        except Exception as error:
            self.fail(error)

    def keep_alive(self) -> None:
        if self.session and self.phase == "online":
            try:
                if not self.has_network():
                    raise LinkError("Wi-Fi was lost")
                self.session.keep_alive()
            except Exception as error:
                self.fail(error)

    def fail(self, error: Exception) -> None:
        phase = self.phase
        if phase == "closed":
            return
        from mqnode import explain

        closed_by_broker = explain.closed_by_peer(error)
        self.close("waiting", closed_by_broker or isinstance(error, MemoryError))
        cause = explain.link_failure(phase, error, self._broker["tls"])
        if phase == "online":
            cause += self._judge_lost_connection(closed_by_broker)
        self.failures += 1
        # The driver goes on trying by itself, and no server is bothered.
        wait_ms = self._broker["retry_min_ms"] if phase == "wifi" else self._next_backoff_ms()
        self.retry_in(wait_ms)
        what = "offline" if phase == "online" else phase + " failed"
        log.warn("%s: %s; retry in %d ms" % (what, cause, wait_ms))

    def close(self, phase: str = "closed", suspect_message: bool = False) -> None:
        """`suspect_message`: the last thing that we sent may be the cause."""
        session, self.session, self._attempt = self.session, None, None
        self.phase = phase
        if session:
            session.closed = True
            session.transport.close()
            self._oversize += session.oversize
            self._changed(suspect_message)

    def _advance(self, attempt: "Generator[None]") -> None:
        """Take the attempt as far as it goes without waiting."""
        overdue = self.phase != "waiting" and ticks_diff(ticks_ms(), self._deadline) >= 0
        phase = self.phase
        for _ in attempt:
            if overdue and phase == self.phase:
                raise LinkError(self._timeout_cause())
            return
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
            yield from self._timed("clock", _SLOW_PHASE_MS, self._await_clock())
        transport = Transport(self.poller)
        self.session = session = Session(transport, self._broker, self._gaps, self._router.deliver)
        yield from self._timed("tcp", _PHASE_MS, transport.connect(self._lookup.address))
        if self._broker["tls"]:
            yield from self._timed("tls", _SLOW_PHASE_MS, self._handshake(session))
        yield from self._timed("mqtt", _PHASE_MS, self._log_in(session))
        yield from self._timed("subscribe", _PHASE_MS, self._subscribe(session))

    def _timed(self, phase: str, timeout_ms: int, steps: "Generator[None]") -> "Generator[None]":
        self.phase = phase
        self.retry_in(timeout_ms)
        started = ticks_us()
        yield from steps
        self.connect_ms[phase] = ticks_diff(ticks_us(), started) / 1000

    def _await_clock(self) -> "Generator[None]":
        while not (self._clock.known or self._clock.settled):
            yield

    def _handshake(self, session: Session) -> "Generator[None]":
        from mqnode.secure import make_context

        started = ticks_us()
        gc.collect()  # TLS takes its buffers from the memory that the heap grows into.
        if not self._tls_context:
            self._tls_context = make_context(self._broker, self._settings["folder"])
        session.transport.start_tls(self._tls_context, self._broker["host"])
        self._request_login(session)
        while True:
            try:
                if session.flush():
                    return
            finally:
                self._gaps.held("(tls)", started)
            yield
            started = ticks_us()

    def _log_in(self, session: Session) -> "Generator[None]":
        if not self._broker["tls"]:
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
        self.online_ms = uptime_ms()
        if self.failures:
            self._clock.ask_again()
        host, port = self._broker["host"], self._broker["port"]
        log.info("online as %s at %s:%d in %d ms" % (self._settings["id"], host, port, total_ms))
        self._changed(False)

    def _timeout_cause(self) -> str:
        if self.wifi and self.phase == "wifi":
            from mqnode.explain import wifi_failure

            return wifi_failure(self.wifi.station.status())
        return "no answer in time"

    def _judge_lost_connection(self, closed_by_broker: bool) -> str:
        lived_ms = uptime_ms() - self.online_ms
        if lived_ms > _SETTLED_MS:
            self._backoff_ms = 0
        self._evictions = self._evictions + 1 if closed_by_broker and lived_ms < _EVICTION_MS else 0
        # MQTT 3.1.1 gives no reason, but this is how two clients with one id look.
        return " again; is this client id in use elsewhere?" if self._evictions > 1 else ""

    def _next_backoff_ms(self) -> int:
        """Doubles up to the cap; jitter spreads a fleet over the upper half."""
        lowest, highest = self._broker["retry_min_ms"], self._broker["retry_max_ms"]
        self._backoff_ms = min(max(2 * self._backoff_ms, lowest), highest)
        return self._backoff_ms * (256 + os.urandom(1)[0]) // 512
