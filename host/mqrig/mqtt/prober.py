"""Sends numbered probes without waiting for replies, and matches the replies that come."""

import base64
import random
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mqrig.mqtt.client import TIMEOUT_S, Client, Message
from mqrig.mqtt.pacing import Pacer
from mqrig.util.deadline import Deadline
from mqrig.util.stats import Summary

_LEAST_PATIENCE_S = 2
_LONGEST_DRAIN_S = 30
_LOOK_EVERY_S = 0.005


class ProbeRoute(NamedTuple):
    request_topic: str
    reply_topic: str
    messages: int = 2
    """What one probe costs the broker."""
    qos: int | None = None
    """If it is not the prober's."""
    frame: bytes = b"%s"


@dataclass(eq=False)
class Trip:
    kind: str
    sent_s: float
    """On the clock of `time.perf_counter`."""
    received_s: float | None = None
    header: bytes = b""
    """What the reply has before the probe's own bytes."""
    again_s: float | None = None
    """When a second reply came."""
    packet_id: int = 0
    ack_ms: float | None = None
    """Until the broker's acknowledgement, where that was awaited."""
    host_delay_ms: float = 0
    """How late the host woke to send it, which is no part of the round trip."""

    @property
    def answered(self) -> bool:
        return self.received_s is not None

    @property
    def rtt_ms(self) -> float | None:
        return None if self.received_s is None else (self.received_s - self.sent_s) * 1000


def round_trips(trips: Sequence[Trip]) -> Summary:
    return Summary.of([each.rtt_ms for each in trips])


def is_in_time(asked_s: float) -> bool:
    return not Deadline(TIMEOUT_S, asked_s).passed


class Prober:
    """Give it a client of its own, so that probes queue behind nothing else.

    The replies come to that client, or else to `listener`.
    """

    def __init__(
        self,
        client: Client,
        routes: Mapping[str, ProbeRoute],
        pacer: Pacer,
        qos: int = 0,
        payload_bytes: int = 32,
        listener: Client | None = None,
    ) -> None:
        self.client = client
        self.pacer = pacer
        self.check: Callable[[], None] = lambda: None
        """Raises if there is no point in going on."""
        self.patient = is_in_time
        """Whether an answer may still come to what was asked at that time."""
        self._routes, self._qos, self._payload_bytes = routes, qos, payload_bytes
        self._token = secrets.token_urlsafe(3).encode()
        self._tag = re.compile(self._token + rb"([\w-]{4})")
        self._trips: list[Trip] = []
        self._last_reply_s = 0.0
        self._replied = threading.Event()
        self.arrivals: list[Trip] = []
        """In the order of their replies, with repeats."""
        topics = list(dict.fromkeys(route.reply_topic for route in routes.values()))
        self.granted_qos = (listener or client).listen(topics, self._receive, qos)

    def send(self, kind: str = "echo") -> Trip:
        """At once: the caller asks the pacer."""
        trip, payload = self._number(kind)
        route = self._routes[kind]
        qos = self._qos if route.qos is None else route.qos
        trip.packet_id = self.client.send(route.request_topic, payload, qos).mid
        return trip

    def exchange(self, timeout_s: float) -> Trip:
        """An echo at QoS 1, whose acknowledgement and reply are both awaited."""
        trip, payload = self._number("echo")
        self.client.publish(self._routes["echo"].request_topic, payload)
        trip.ack_ms = (time.perf_counter() - trip.sent_s) * 1000
        self.wait_until(lambda: trip.answered, timeout_s)
        return trip

    def send_pair(self) -> tuple[Trip, Trip]:
        """Two echoes in one segment. Sent apart, the second would acknowledge the first's reply."""
        (first, one), (second, other) = self._number("echo"), self._number("echo")
        self.client.send_together(self._routes["echo"].request_topic, [one, other])
        return first, second

    def wait_until(self, done: Callable[[], object], timeout_s: float) -> bool:
        """Looks again as soon as a reply comes."""
        deadline = Deadline(timeout_s)
        while not done():
            self.check()
            if deadline.passed:
                return False
            self._replied.wait(_LOOK_EVERY_S)
            self._replied.clear()
        return True

    def greet(self) -> Trip | None:
        """The first answer to an echo, or None if there is none in time."""
        tries: list[Trip] = []
        asked_s = time.monotonic()
        while self.patient(asked_s):
            self.pacer.admit(2)
            tries.append(self.send())
            if self.wait_until(lambda: any(each.answered for each in tries), TIMEOUT_S / 4):
                return next(each for each in tries if each.answered)
        return None

    def run(self, kinds: Iterable[str], rate_per_s: float) -> list[Trip]:
        """At Poisson times, so that probes cannot lock to a loop, nor a stall thin them out."""
        self.pacer.probes_per_s = rate_per_s
        self.pacer.next_probe(0)  # Or the first probe would always come just after a reply.
        trips = []
        for kind in kinds:
            self.check()
            late_s = self.pacer.next_probe(self._routes[kind].messages)
            trips.append(self.send(kind))
            trips[-1].host_delay_ms = late_s * 1000
        return trips

    def run_singly(self, kinds: Iterable[str], rate_per_s: float, pass_ms: float) -> list[Trip]:
        """For a loop that takes one message a pass, behind which probes would queue.

        Each is sent after the last one's reply, at an even chance of any moment of a pass.
        """
        trips, pass_s = [], pass_ms / 1000
        for kind in kinds:
            time.sleep(max(1 / rate_per_s - pass_s, 0) + random.uniform(0, pass_s))
            self.pacer.admit(2)
            trips.append(self.send(kind))
            self.drain(trips[-1:], pass_ms)
        return trips

    def drain(self, trips: Sequence[Trip], slowest_ms: float = 0) -> None:
        """Wait while replies keep coming. What has none afterwards is lost."""
        waiting = [each for each in trips if not each.answered]
        slowest_ms = max([slowest_ms, *(each.rtt_ms or 0 for each in trips)])
        patience_s = max(_LEAST_PATIENCE_S, 3 * slowest_ms / 1000)
        started_s = time.monotonic()

        def over() -> bool:
            quiet = Deadline(patience_s, max(started_s, self._last_reply_s))
            return quiet.passed or all(each.answered for each in waiting)

        self.wait_until(over, _LONGEST_DRAIN_S)

    def _number(self, kind: str) -> tuple[Trip, bytes]:
        tag = self._token + base64.urlsafe_b64encode(len(self._trips).to_bytes(3))
        frame = self._routes[kind].frame
        payload = frame % tag.ljust(self._payload_bytes - len(frame % b""), b".")
        self._trips.append(Trip(kind, time.perf_counter()))
        return self._trips[-1], payload

    def _receive(self, message: Message) -> None:
        now_s, tag = time.perf_counter(), self._tag.search(message.payload)
        number = int.from_bytes(base64.urlsafe_b64decode(tag[1])) if tag else len(self._trips)
        if not tag or number >= len(self._trips):
            return
        trip = self._trips[number]
        if trip.answered:
            trip.again_s = now_s
        else:
            trip.header, trip.received_s = message.payload[: tag.start()], now_s
            self._last_reply_s = time.monotonic()
        self.arrivals.append(trip)
        self._replied.set()
