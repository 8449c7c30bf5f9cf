"""The MQTT conversation on one connection: packet ids, acknowledgements and keep-alive."""

import sys
from time import ticks_add, ticks_diff, ticks_ms, ticks_us

from micropython import const

from mqnode import log
from mqnode.codec import Codec
from mqnode.framer import CONNACK, PINGRESP, PUBACK, PUBLISH, SKIPPED, SUBACK, Framer, LinkError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from mqnode.gaps import Gaps
    from mqnode.settings import Settings
    from mqnode.transport import Transport

    Deliver = Callable[[str, bytes, bool, int], None]
    Receipt = tuple[Callable[[Any], None], Any]

_READ_BYTES = const(512)
_SEGMENT_BYTES = const(1400)
_REPLY_BYTES = const(8192)
_MAX_PENDING_BYTES = const(49152)
# Ping after 0.6 keep-alives and wait as long again: silence is noticed within 1.5 of them.
_PING_MS_PER_KEEPALIVE_S = const(600)
_MAX_PINGS_WITHOUT_PUBACK = const(3)
# lwIP keeps 1.6 kB for each unacknowledged write, also after a close. TLS leaves room for few.
_WRITES_PER_PUBACK = const(3)
# A batch needs two blocks of its size, and what TLS leaves of the heap is in small pieces.
_FRUGAL_BATCH_BYTES = const(460)


class Session:
    def __init__(
        self, transport: "Transport", broker: "Settings", gaps: "Gaps", deliver: "Deliver"
    ) -> None:
        self.transport = transport
        self.accepted = self.closed = self.unread = False
        self.starved = False  # Ended for want of memory, with a large message in flight.
        self.oversize = self.last_bytes = 0
        self.last_topic = b""
        self.cautious = 0  # This many messages are still to go one at a time.
        self.passed: dict[bytes, int] = {}  # Of those: the largest payload taken on each topic.
        self.readings_first = False
        self.inflight: dict[int, Receipt | None] = {}
        self.subscribing: dict[int, str] = {}
        self._broker = broker
        self._gaps = gaps
        self._deliver = deliver
        self._codec = Codec()
        self._framer = Framer(broker["max_message_bytes"])
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._topic, self._topic_text = b"", ""
        self._last_id = self._pings_without_puback = 0
        self._pinged = False
        self._frugal = broker["tls"] and sys.platform == "esp32"
        self._writes = 0
        self._postpone_ping()

    def connect(self, client_id: str, will: tuple[bytes, bytes]) -> None:
        user, password = self._broker.get("username"), self._broker.get("password") or ""
        login = (user.encode(), password.encode()) if user else None
        self._codec.connect(client_id, login, self._broker["keepalive_s"], will)

    def subscribe(self, topic_filter: str, qos: int) -> None:
        packet_id = self._next_id()
        self._codec.subscribe(topic_filter.encode(), qos, packet_id)
        self.subscribing[packet_id] = topic_filter

    def publish(
        self, topic: bytes, payload: bytes, qos: int, retain: bool, receipt: "Receipt | None" = None
    ) -> None:
        """`receipt` is a function and its argument, called on PUBACK, or at once at QoS 0."""
        packet_id = qos and self._next_id()
        if qos:  # First, so that a message too large to encode is a suspect too.
            self.inflight[packet_id] = receipt
            self.last_topic, self.last_bytes = topic, len(payload)
        self._codec.publish(topic, payload, retain, packet_id)
        if receipt and not qos:
            receipt[0](receipt[1])

    def reply(self, topic: bytes, payload: bytes, qos: int) -> None:
        """Publish ahead of all queues and outside the window; never sent again."""
        if self._codec.pending < _REPLY_BYTES:
            self._codec.publish(topic, payload, False, self._next_id() if qos else 0)

    def disconnect(self) -> None:
        self._codec.disconnect()

    def has_room(self, qos: int, reserve: int = 0) -> bool:
        one_at_a_time = self.cautious or (self._writes >= _WRITES_PER_PUBACK and not reserve)
        window = 1 if one_at_a_time else self._broker["max_inflight"] + reserve
        batch_bytes = _FRUGAL_BATCH_BYTES if self._frugal else _SEGMENT_BYTES
        return self._codec.pending < batch_bytes and (not qos or len(self.inflight) < window)

    def flush(self) -> bool:
        """Write whole packets, as many as there are in one go. True if nothing is left."""
        transport = self.transport
        if transport.unsent:
            transport.write(transport.unsent)
        if self._codec.pending and not transport.unsent:
            transport.write(self._codec.take())
            if self._frugal and self.inflight:
                self._writes += 1
        return not transport.unsent

    def receive(self, budget_us: int) -> None:
        """Handle what has arrived. Sets `unread` if the budget ran out first."""
        started, emptied = ticks_us(), False
        # A handler may stop the node, which comes back in here and then closes the session.
        while not self.closed:
            packet = self._framer.data and self._framer.next()
            if packet:
                self._handle(packet)
                if packet[0] == PUBACK:  # Those that came together are refilled in one write.
                    continue
            elif emptied:
                self.unread = False
                return
            else:
                emptied = self._read()
                if emptied:
                    continue
            if ticks_diff(ticks_us(), started) > budget_us:
                self.unread = True
                return

    def keep_alive(self) -> None:
        if ticks_diff(ticks_ms(), self._ping_at) >= 0:
            if not self._pinged:
                self._ping()
            elif not self.unread:
                raise LinkError("the broker does not answer pings")

    def _ping(self) -> None:
        self._pings_without_puback = self._pings_without_puback + 1 if self.inflight else 0
        if self._pings_without_puback > _MAX_PINGS_WITHOUT_PUBACK:
            raise LinkError("the broker does not acknowledge messages")
        self._codec.ping()
        self._pinged = True
        self._postpone_ping()

    def _postpone_ping(self) -> None:
        wait_ms = self._broker["keepalive_s"] * _PING_MS_PER_KEEPALIVE_S
        self._ping_at = ticks_add(ticks_ms(), wait_ms)

    def _read(self) -> bool:
        count = self.transport.read_into(self._buffer)
        emptied = count < _READ_BYTES
        self._gaps.read(emptied)
        if count:
            self._framer.feed(bytes(self._buffer[:count]))
            if self._pinged and not emptied:  # The answer may lie behind a long message.
                self._postpone_ping()
        return emptied

    def _handle(self, packet: bytes) -> None:
        kind = packet[0]
        if self.accepted == (kind == CONNACK):
            raise LinkError("the broker sent a packet out of turn")
        if kind & 0xF0 == PUBLISH:
            self._published(packet)
        elif kind == PUBACK:
            self._pings_without_puback = self._writes = 0
            self.cautious = self.cautious and self._note_passed()
            receipt = self.inflight.pop(packet[2] << 8 | packet[3], None)
            if receipt:
                receipt[0](receipt[1])
        elif kind == PINGRESP:
            self._pinged = False
        elif kind == SUBACK:
            self._suback(packet)
        elif kind == CONNACK:
            self._connack(packet[3])
        elif kind == SKIPPED:
            self._skipped(packet[2:])
        if self._codec.pending > _SEGMENT_BYTES and not self.closed:
            self._relieve()

    def _published(self, packet: bytes) -> None:
        topic, payload = self._codec.decode(packet)
        if topic != self._topic:  # Making a str searches all of MicroPython's interned ones.
            self._topic, self._topic_text = topic, topic.decode()
        self._deliver(self._topic_text, payload, packet[0] & 1 == 1, packet[0] >> 1 & 1)

    def _note_passed(self) -> int:
        """Returns how many are still to go one at a time."""
        self.passed[self.last_topic] = max(self.last_bytes, self.passed.get(self.last_topic, 0))
        return self.cautious - 1

    def _suback(self, packet: bytes) -> None:
        topic_filter = self.subscribing.pop(packet[2] << 8 | packet[3], None)
        if packet[4] > 2:
            log.warn("the broker refused the subscription to %s" % topic_filter)

    def _relieve(self) -> None:
        if not self.flush() and self._codec.pending > _MAX_PENDING_BYTES:
            raise LinkError("the broker has stopped reading")

    def _connack(self, code: int) -> None:
        if code:
            from mqnode.explain import refusal

            raise LinkError(refusal(code))
        self.accepted = True

    def _skipped(self, packet_id: bytes) -> None:
        self.oversize += 1
        if any(packet_id):
            self._codec.append(b"\x40\x02" + packet_id)
        if log.due("oversize"):
            log.warn("skipped a message that is larger than max_message_bytes")

    def _next_id(self) -> int:
        while True:
            self._last_id = packet_id = self._last_id % 65535 + 1
            if packet_id not in self.inflight and packet_id not in self.subscribing:
                return packet_id
