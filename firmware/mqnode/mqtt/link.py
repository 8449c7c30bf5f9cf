"""The state of the connection, and when to try again."""

import os
import select
from time import ticks_add, ticks_diff, ticks_ms

from mqnode.base import Any, const, hold, log, release, uptime_ms
from mqnode.mqtt.framer import LinkError
from mqnode.mqtt.session import Session
from mqnode.net.wifi import network_for
from mqnode.timing import Context

_RETRY_WHEN_SHORT_MS = const(10_000)
_MAX_SHORTAGES = const(40)  # About ten minutes of attempts.
_SETTLED_MS = const(5_000)
_EVICTION_MS = const(60_000)
_HEALTHY_MS = const(600_000)


class Link:
    """`phase` is "waiting", the step of an attempt, "online" or "closed"."""

    def __init__(self, context: Context, will_topic: bytes) -> None:
        self.phase, settings = "waiting", context.settings
        self.poller: Any = select.poll()
        self.session: Session | None = None
        self.wifi = network_for(settings.get("ethernet") or settings["wifi"])
        self.connect_ms: dict[str, float] = {}
        self.connects = self.failures = self.shortages = self.online_ms = self.oversize = 0
        self.context, self.will_topic = context, will_topic
        self._backoff_ms = self.evictions = 0
        # Of the broker, by attempts: its address, its TLS, and how it holds our session.
        self.learnt: dict[str, Any] = {}
        self._dialer: Any = None  # Only until the node is online.
        self.retry_in(0)

    def attach(self, router: Any, sender: Any) -> None:
        """Whom each session serves. Also, `sender.lost(suspect)` is told when one ends."""
        self.router, self._sender = router, sender

    def has_network(self) -> bool:
        return not self.wifi or bool(self.wifi.station and self.wifi.station.isconnected())

    def retry_in(self, wait_ms: int) -> None:
        self._deadline = ticks_add(ticks_ms(), wait_ms)

    def subscribe(self, changes: dict[str, Any]) -> None:
        """At once, unless the next connect will do it."""
        if self.session and self.phase in ("subscribe", "online"):
            self.session.subscribe(changes)

    def keep_alive(self) -> None:
        if self.session and self.phase == "online":
            if not self.has_network():
                raise LinkError("Wi-Fi was lost")
            self.session.keep_alive()

    def come_online(self, away_us: int) -> bool:
        """As far as it goes without waiting. Raises what ends the attempt, for `fail`."""
        self.context.gaps.read(True)
        overdue = ticks_diff(ticks_ms(), self._deadline) >= 0
        is_idle = self.phase == "closed" or (self.phase == "waiting" and not overdue)
        return not is_idle and self._dial(away_us, overdue)

    def fail(self, error: Exception) -> None:
        """Close the link, say why, and set the time of the next attempt."""
        if self.phase == "closed":
            return
        self.failures += 1
        try:
            self._back_off(error)
        except MemoryError:
            self.shortages += 1
            self.retry_in(_RETRY_WHEN_SHORT_MS)
            self.close("waiting")
        if self.shortages >= _MAX_SHORTAGES:
            # The library has long since moved what it can to flash, so the app holds the memory.
            # Only the restart after a crash gets it back.
            self.shortages = 0
            raise RuntimeError("too little memory is left for the network")

    def close(self, phase: str = "closed", suspect_message: bool = False) -> None:
        session, self.session, self.phase = self.session, None, phase
        if not session:
            return
        try:
            session.close()
        finally:  # Even in a shortage, or the sender would keep this session for good.
            self.oversize += session.oversize
            if self._sender.lost(suspect_message):  # Progress, so a stop or sleep tries once more.
                self.failures -= 1

    def _dial(self, away_us: int, overdue: bool) -> bool:
        phase = self.phase
        if phase == "waiting":
            hold("connect", self)
            if self.context.settings["broker"]["tls"]:
                release()  # Dialing is when the heap is fullest, and TLS leaves it no room to grow.
            from mqnode.mqtt.connect import Dialer

            self._dialer = self._dialer or Dialer(self)
            self._dialer.begin(self._sender)
        if self._advance(away_us):
            return True
        # Outside the dialer's generator, since a handler that stops the node comes back in here.
        if self.session and self.phase in ("mqtt", "subscribe"):
            self.session.flush()
            self.session.receive(away_us)
            if self.session and self._dialer and self._advance(away_us * (phase == self.phase)):
                return True
        if overdue and phase == self.phase:
            raise LinkError("no answer in time")
        return False

    def _advance(self, away_us: int) -> bool:
        dialer = self._dialer
        try:
            dialer.advance(away_us)
        finally:
            if dialer.phase != self.phase:
                self.retry_in(dialer.timeout_ms)
            self.phase, self.session = dialer.phase, dialer.session
            self.wifi, self.learnt = dialer.wifi, dialer.learnt
        if self.phase != "online":
            return False
        self.connect_ms, self.online_ms, self._dialer = dialer.connect_ms, uptime_ms(), None
        self.connects += 1
        return True

    def _back_off(self, error: Exception) -> None:
        hold("connect", self)
        from mqnode.mqtt.explain import Failure

        phase, dialer, options = self.phase, self._dialer, self.context.settings["broker"]
        tls = (dialer.broker if dialer else options)["tls"]
        failure = Failure(error, phase, self.session, tls, self.will_topic)
        self.close("waiting", failure.by_broker or failure.too_large)
        wait_ms, hint = options["retry_min_ms"], ""
        if failure.topic_filter:
            self.router.refused(failure.topic_filter)
        elif phase == "online" and self._is_evicted(failure.by_broker):
            hint = " again; is this client id in use elsewhere?"
        if phase != "wifi":  # There the driver goes on trying by itself, and no server is bothered.
            self._backoff_ms = min(max(2 * self._backoff_ms, wait_ms), options["retry_max_ms"])
            wait_ms = self._backoff_ms * (256 + os.urandom(1)[0]) // 512  # Spreads a fleet.
        self.retry_in(wait_ms)
        what = "offline" if phase == "online" else phase + " failed"
        log.warn("%s: %s; retry in %d ms" % (what, failure.cause + hint, wait_ms))
        self.shortages = self.shortages + 1 if failure.starved and not failure.too_large else 0
        if dialer:
            dialer.failed(failure.by_broker)

    def _is_evicted(self, by_broker: bool) -> bool:
        """MQTT 3.1.1 gives no reason, but this is how two clients with one id look."""
        lived_ms = uptime_ms() - self.online_ms
        if lived_ms > _SETTLED_MS:
            self._backoff_ms = 0
        if lived_ms > _HEALTHY_MS:
            self.shortages = 0
        self.evictions = self.evictions + 1 if by_broker and lived_ms < _EVICTION_MS else 0
        return self.evictions > 1
