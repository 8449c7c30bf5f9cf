"""Attempts to connect, phase by phase."""

import errno
import select
from time import ticks_diff, ticks_us

from mqnode.base import Any, Callable, Settings, Steps, chip, const, log, store, uptime_ms
from mqnode.base.lookup import resolve
from mqnode.mqtt.codec import NO_SERVER, Codec, MQTTClient, Wire
from mqnode.mqtt.framer import LinkError
from mqnode.mqtt.session import Session
from mqnode.net.transport import Transport
from mqnode.net.wifi import network_for

_PHASE_MS = const(10_000)
_WIFI_MS = const(75_000)  # A backstop: joining has deadlines of its own.
_SLOW_PHASE_MS = const(30_000)  # A silent name server takes 7 s, and TLS cryptography seconds.
_MAX_UNANSWERED = const(5)


class Dialer:
    """Lasts for one outage. `learnt` keeps what outlasts that, so that this code can be let go."""

    def __init__(self, link: Any) -> None:
        self._link, self.learnt = link, link.learnt
        self._settings = settings = link.context.settings
        self.wifi, self.broker = link.wifi, settings["broker"]
        # For a while this is the wake that an orderly sleep announced, but only once.
        self._ids: Any
        left, due_ms, self._ids = store.recall("slept_well") or (None, 0, None)
        if left:
            store.remember("slept_well", None)
        is_due = chip.reset_cause() == "deep-sleep" and link.context.clock.steady_ms() < due_ms
        self._left = left if is_due else None
        self._late_ms = uptime_ms() + 1000 * settings["loop"]["awake_budget_s"]
        self.timeout_ms = self._unanswered = self._away_us = 0
        self._joiner: Any = None
        self._fallback: Any = None
        if settings.get("fallback"):
            from mqnode.net.fallback import Fallback

            self._fallback = Fallback(settings)

    def begin(self, sender: Any) -> None:
        self.phase = "waiting"
        self.session: Session | None = None
        self.connect_ms: dict[str, float] = {}
        self._steps: Any = self._connect(sender)

    def advance(self, away_us: int) -> None:
        """A phase that is found over may have ended just as the app took the loop for `away_us`."""
        self._away_us = away_us
        for _ in self._steps:
            return
        if self.phase != "online":  # Ctrl-C ended the generator.
            raise LinkError("interrupted")

    def failed(self, by_broker: bool) -> None:
        self._steps = self.session = None  # They hold buffers.
        if self._fallback:
            self._fallback.failed(self.phase != "wifi")
        # A station can stay joined and yet pass no traffic.
        is_silent = self.phase in ("dns", "tcp") and not by_broker
        self._unanswered = self._unanswered + 1 if is_silent else 0
        if self._unanswered >= _MAX_UNANSWERED and self.wifi:
            self._unanswered = 0
            self.wifi.leave()

    def _connect(self, sender: Any) -> Steps:
        link = self._link
        if self._fallback:
            self._switch(self._fallback.network, self._fallback.broker)
        if self.wifi:
            from mqnode.net.join import Joiner

            self._joiner = self._joiner or Joiner(self.wifi, self._settings)
            yield from self._timed("wifi", _WIFI_MS, self._joiner.join())
        broker, tls = self.broker, None
        found = resolve(broker["host"], broker["port"], self.learnt)
        yield from self._timed("dns", _SLOW_PHASE_MS, found)
        if broker["tls"]:
            from mqnode.net.tls import Tls

            tls, clock = Tls(link.context, broker, self.learnt), link.context.clock
            has_time = _until(lambda: clock.known or clock.settled)
            yield from self._timed("clock", _SLOW_PHASE_MS, has_time)
        resume, raw = self._resume(sender.reporter), chip.socket.socket()
        transport, router = Transport(link.poller, raw), resume or link.router
        self.session = session = Session(transport, broker, link.context.gaps, router, sender.acked)
        yield from self._timed("tcp", _PHASE_MS, self._reach(link.poller, raw, transport))
        encode_connect(session.codec, self._settings, broker, link.will_topic, not resume)
        if tls:
            yield from self._timed("tls", _SLOW_PHASE_MS, tls.handshake(transport, session.flush))
        yield from self._timed("mqtt", _PHASE_MS, _until(lambda: session.accepted))
        yield from self._timed("subscribe", _PHASE_MS, self._subscribe(session, resume))
        self.connect_ms["total"] = total_ms = sum(self.connect_ms.values())
        if self._fallback:
            self._fallback.succeeded()
        facts = self._settings["id"], self.broker["host"], self.broker["port"], total_ms
        (resume.say_when_live if resume else log.info)("online as %s at %s:%d in %d ms" % facts)
        self.phase = "online"

    def _resume(self, reporter: Any) -> Any:
        """None for a clean session. A share of a subscription must not wait for an absent node."""
        link, broker = self._link, self.broker
        has_run = any(each.runs for each in link.router.commands.values())  # And may come again.
        left = uptime_ms() < self._late_ms and not has_run and self._left
        wanted = left or (link.router.commands and broker["session"] == "always")
        is_shared = any(each.startswith("$share/") for each in link.router.subscriptions)
        is_deaf = (
            broker["write_only"] or not link.will_topic or self.learnt.get("session") == "deaf"
        )
        if is_shared or is_deaf or not wanted or broker["session"] == "never":
            return None
        from mqnode.mqtt.resume import Resume

        ids = self._ids if left == self._session_name() else None
        return Resume(link, self.learnt, reporter, ids)

    def _session_name(self) -> str:
        return "at %d" % self.learnt.get("broker", 0)

    def _subscribe(self, session: Session, resume: Any) -> Steps:
        router = self._link.router
        self.learnt["session"] = self._session_name() if resume else "clean"
        if router.notice:  # First, so that it comes before any reading goes. One look is enough.
            session.subscribe({router.notice: 0})
            session.subscribe({router.notice: None})
        session.subscribe(asked := router.connected())
        yield from _until(lambda: session.flush() and not session.subscribing)
        if resume:
            yield from resume.drain(session, asked)

    def _switch(self, network: int, broker: int) -> None:
        choices = self._settings["fallback"]
        if network != self.learnt.get("network", 0):
            self._fallback.shut_down(self.wifi)
            self.wifi, self._joiner = network_for(choices["networks"][network]), None
        if broker != self.learnt.get("broker", 0):
            self.learnt = {}  # A look-up that is still under way writes to the old one.
        self.learnt.update(network=network, broker=broker)
        self.broker = self._settings["broker"] | (choices["brokers"][broker] if broker else {})

    def _timed(self, phase: str, timeout_ms: int, steps: Steps) -> Steps:
        self.phase, self.timeout_ms, self._away_us, started = phase, timeout_ms, 0, ticks_us()
        yield from steps
        self.connect_ms[phase] = max(0, ticks_diff(ticks_us(), started) - self._away_us) / 1000

    def _reach(self, poller: Any, raw: Any, transport: Transport) -> Steps:
        poller.register(raw, select.POLLOUT)
        raw.setblocking(False)
        transport.set_nodelay(True)
        try:
            raw.connect(self.learnt["address"])
        except OSError as error:
            if error.errno != errno.EINPROGRESS:
                raise
        while not poller.poll(0):
            yield
        transport.read()  # On the ESP32 a refusal polls just like success; only I/O tells.
        poller.modify(raw, select.POLLIN)


class _Connector(MQTTClient):
    """`connect` makes a socket of its own; this closes it and keeps the wire."""

    wire: Wire

    @property
    def sock(self) -> Any:
        return self.wire

    @sock.setter
    def sock(self, made: Any) -> None:
        if isinstance(made, Wire):
            self.wire = made
        elif made:
            made.close()


def encode_connect(
    codec: Codec, settings: Settings, broker: Settings, will_topic: bytes, clean: bool = True
) -> None:
    node_id, will = settings["id"], settings.get("payload", {}).get("offline", "offline")
    client_id = (broker.get("client_id") or "{id}").replace("{id}", node_id)
    user, password = broker.get("username"), broker.get("password") or ""
    login = (user.replace("{id}", node_id).encode(), password.encode()) if user else (None, None)
    client = _Connector(client_id.encode(), NO_SERVER, 0, login[0], login[1], broker["keepalive_s"])
    client.sock = codec.wire
    if will_topic:
        client.set_last_will(will_topic, will.encode(), broker.get("retain", True), 1)
    codec.encode(client.connect, (clean,))


def _until(done: Callable[[], object]) -> Steps:
    while not done():
        yield
