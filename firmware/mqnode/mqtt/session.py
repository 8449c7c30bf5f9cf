"""The MQTT conversation on one connection: packet ids, acknowledgements and keep-alive."""

from time import ticks_add, ticks_diff, ticks_ms, ticks_us

from mqnode.base import Any, Message, Settings, chip, const, log
from mqnode.base.message import QOS
from mqnode.mqtt.codec import Codec
from mqnode.mqtt.framer import CONNACK, PINGRESP, PUBACK, PUBLISH, SUBACK, Framer, LinkError
from mqnode.net.transport import Transport
from mqnode.timing import Gaps

NO_ROOM = const(-1000)
_SEGMENT_BYTES = const(1400)
_MAX_PENDING_BYTES = const(49152)
# Ping after 0.6 keep-alives and wait as long again: silence is noticed within 1.5 of them.
_PING_MS_PER_KEEPALIVE_S = const(600)
# lwIP keeps 1.6 kB for each unacknowledged write, also after a close. TLS leaves room for few.
_WRITES_PER_PUBACK = const(3)
# A batch needs two blocks of its size, and what TLS leaves of the heap is in small pieces.
_FRUGAL_BATCH_BYTES = const(460)
# After the app has held the loop, messages get as long to catch up, within these bounds.
_MIN_BUDGET_US = const(1500)
_MAX_BUDGET_US = const(50_000)


class Session:
    def __init__(self, transport: Transport, broker: Settings, gaps: Gaps, router: Any, acked: Any):
        """`router` gets messages and refused filters, and `acked` each acknowledged receipt."""
        self.transport, self.codec = transport, Codec()
        self.accepted = self.closed = self.unread = self.pinged = False
        self.resumed = False
        self.oversize = self.refusal = self.received_id = self._last_id = self._writes = 0
        self.inflight: dict[int, Any] = {}
        self.subscribing: dict[int, str] = {}
        self._gaps, self._router, self._acked = gaps, router, acked
        self._framer = Framer(broker["max_message_bytes"])
        self._window: int = broker["max_inflight"]
        self._ping_ms = broker["keepalive_s"] * _PING_MS_PER_KEEPALIVE_S
        self._frugal = broker["tls"] and chip.ESP32
        self._batch_bytes = _FRUGAL_BATCH_BYTES if self._frugal else _SEGMENT_BYTES
        self._ping_at = ticks_add(ticks_ms(), self._ping_ms)

    def hand_to(self, router: Any) -> None:
        self._router = router

    def subscribe(self, filters: dict[str, Any]) -> None:
        """Each with its QoS. Those with None are given up, after the others stand."""
        for text, qos in sorted(filters.items(), key=lambda item: item[1] is None):
            packet_id = self._next_id()
            self.codec.subscribe(text.encode(), qos, packet_id)
            if qos is not None:
                self.subscribing[packet_id] = text

    def publish(self, message: Message, receipt: object) -> None:
        """The receipt is noted first: a message too large to encode is missed too."""
        packet_id = message[QOS] and self._next_id()
        if receipt is not None:
            self.inflight[packet_id] = receipt
        self.codec.publish(message, packet_id)

    def forget_inflight(self) -> None:
        self.inflight.clear()

    def close(self) -> None:
        self.closed = True
        self.transport.close()

    def room(self) -> int:
        """How many more messages the window takes; NO_ROOM if nothing at all should be added."""
        if self.codec.pending >= self._batch_bytes:
            return NO_ROOM
        if self._writes >= _WRITES_PER_PUBACK and self.inflight:
            return 0
        return self._window - len(self.inflight)

    def flush(self) -> bool:
        """Write whole packets, as many as there are in one go. True if nothing is left."""
        transport = self.transport
        if transport.unsent:
            transport.write(transport.unsent, self.inflight)
        if self.codec.pending and not transport.unsent:
            transport.write(self.codec.take(transport.buffer), self.inflight)
            if self._frugal and self.inflight:
                self._writes += 1
        return not transport.unsent

    def receive(self, away_us: int) -> None:
        """Handle what has arrived. Sets `unread` if the budget ran out first."""
        transport = self.transport
        if self.unread:
            self._drain(away_us, False)
        else:
            data: Any = transport.read()
            self._gaps.read(transport.emptied)
            if data:  # Most reads are one packet, and need no loop.
                data = self._framer.next(data)
                self.unread = self._framer.data != b"" or not transport.emptied
                if data:
                    self._handle(data)
                if self.unread:
                    self._drain(away_us, transport.emptied)
        if (self.codec.pending or transport.unsent) and not self.closed:
            self.flush()

    def keep_alive(self) -> None:
        if ticks_diff(ticks_ms(), self._ping_at) >= 0:
            if self.pinged and not self.unread:
                raise LinkError("the broker does not answer pings")
            self.ping()

    def ping(self) -> None:
        if not self.pinged:
            self.codec.shrink()
            self.codec.ping()
            self.pinged, self._ping_at = True, ticks_add(ticks_ms(), self._ping_ms)

    def _next_id(self) -> int:
        while True:
            self._last_id = packet_id = self._last_id % 65535 + 1
            if packet_id not in self.inflight and packet_id not in self.subscribing:
                return packet_id

    def _drain(self, away_us: int, emptied: bool) -> None:
        """`emptied` says that this pass has found the socket's end."""
        end = ticks_add(ticks_us(), min(max(away_us, _MIN_BUDGET_US), _MAX_BUDGET_US))
        # A handler may stop the node, which comes back in here and then closes the session.
        while not self.closed:
            self.unread, packet = True, self._framer.next()
            if not packet:
                if emptied:
                    self.unread = False
                    return
                packet = self._framer.next(self.transport.read())
                self._gaps.read(emptied := self.transport.emptied)
                if self.pinged and not emptied:  # The answer may lie behind a long message.
                    self._ping_at = ticks_add(ticks_ms(), self._ping_ms)
            if packet:
                self._handle(packet)
            if self.codec.pending > _SEGMENT_BYTES and not self.closed:
                self.flush()
                if self.codec.pending > _MAX_PENDING_BYTES:
                    raise LinkError("the broker has stopped reading")
            # PUBACKs that came together are refilled in one write.
            if (packet[0] != PUBACK if packet else not emptied) and ticks_diff(ticks_us(), end) > 0:
                return

    def _handle(self, packet: bytes) -> None:
        kind = packet[0]
        if self.accepted == (kind == CONNACK):
            raise LinkError("the broker sent a packet out of turn")
        if kind & 0xF0 == PUBLISH:
            topic, payload = self.codec.decode(packet)
            if kind & 2:  # The packet id stands before the payload.
                self.received_id = packet[-len(payload) - 2] << 8 | packet[-len(payload) - 1]
            self._router.deliver(topic, payload, kind)
        elif kind == PUBACK:
            self._writes = 0
            self._acked(self.inflight.pop(packet[2] << 8 | packet[3], None))
        else:
            self._handle_rare(kind, packet)

    def _handle_rare(self, kind: int, packet: bytes) -> None:
        if kind == PINGRESP:
            self.pinged = False
        elif kind == SUBACK:
            text = self.subscribing.pop(packet[2] << 8 | packet[3], None)
            if text and packet[4] > 2:
                log.warn("the broker refused the subscription to %s; check its rules" % text)
                self.subscribe(self._router.refused(text))
        elif kind == CONNACK:
            self.refusal, self.accepted, self.resumed = packet[3], not packet[3], packet[2] == 1
            if self.refusal:
                raise LinkError("refused")
        elif not kind:  # Skipped.
            self.oversize += 1
            if any(packet[2:]):
                self.codec.append(b"\x40" + packet[1:])
            if log.due("oversize"):
                log.warn("skipped a message that is larger than max_message_bytes")
