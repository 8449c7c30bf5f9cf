"""Follows the packets that the app writes, and changes its login, id and topics as needed."""

from time import ticks_diff, ticks_ms, ticks_us

from mqtap import packets, rig
from mqtap.base import Any, const
from mqtap.packets import CONNECT, PUBLISH, SUBSCRIBE, UNSUBSCRIBE

_MAX_AWAITED = const(32)
_HAS_WILL = const(0x04)
_HAS_LOGIN = const(0xC0)

_clients: "list[tuple[bytes, str]]" = []  # Each id of the app's, with the broker that it is for.


class Outgoing:
    def __init__(self, mount: bytes, named: str) -> None:
        self.version, self.client = 4, (b"", named)
        # For the rig. `in_pieces`: a packet has taken the app more than one write.
        self.facts: dict[str, Any] = {"broker": named, "in_pieces": False, "will": None}
        # By packet id: when each was begun, and its filters.
        self.subscribing: dict[int, tuple[Any, list[bytes]]] = {}
        self.publishing: list[Any] = []  # When each unacknowledged one was begun.
        self._mount = mount
        self._held = b""
        self._to_pass = 0
        self._begun_at: Any = 0
        self._wrote_at, self._silence_ms = ticks_ms(), 0

    def is_overdue(self) -> bool:
        """Whether a broker that heard only the app would have dropped it by now."""
        allowed_ms: int = self.facts.get("keepalive_s", 0) * 1500
        return 0 < allowed_ms < max(self._silence_ms, ticks_diff(ticks_ms(), self._wrote_at))

    def between_packets(self) -> bool:
        return not self._to_pass

    def feed(self, data: bytes) -> "list[bytes]":
        """What to send for one write of the app's. Pieces stay pieces: Nagle's algorithm cares."""
        self._silence_ms = max(self._silence_ms, ticks_diff(ticks_ms(), self._wrote_at))
        self._wrote_at = ticks_ms()
        continued = bool(self._held)
        if continued or self._to_pass:
            self.facts["in_pieces"] = True
        else:
            self._begun_at = ticks_us()
        if len(data) <= self._to_pass:
            self._to_pass -= len(data)
            return [data]
        out, data = data[: self._to_pass], self._held + data[self._to_pass :]
        self._to_pass = 0
        while data:
            start, end = packets.span(data)
            cut = min(start + 2, end) if data[0] >> 4 == PUBLISH else end
            if not end or len(data) < cut:
                break
            out += self._change(data[:cut], start, end) + data[cut:end]
            self._to_pass, data = max(end - len(data), 0), data[end:]
        self._held = data
        if continued and out and not self._to_pass:
            return [out[:1], out[1:]]
        return [out] if out else []

    def _change(self, head: bytes, start: int, end: int) -> bytes:
        """`head` is a whole packet, or a PUBLISH as far as its topic's length."""
        first, kind = head[0], head[0] >> 4
        if kind == CONNECT:
            return self._log_in(packets.Fields(head[start:], 4))
        if kind == PUBLISH and len(head) == start + 2:
            if first & 6 == 2 and len(self.publishing) < _MAX_AWAITED:
                self.publishing.append(self._begun_at)
            length = packets.word_at(head, start)
            mount = self._mount if length else b""  # MQTT 5 may give an alias and no topic.
            total = end - start + len(mount)
            return packets.header(first, total) + packets.word(length + len(mount)) + mount
        if kind in (SUBSCRIBE, UNSUBSCRIBE):
            return self._mount_filters(first, packets.Fields(head[start:], self.version))
        return head

    def _mount_filters(self, first: int, fields: packets.Fields) -> bytes:
        body, filters = fields.take(2) + fields.properties(), []
        subscribes = first >> 4 == SUBSCRIBE
        while len(fields.rest) > 1:
            filters.append(fields.text())
            body += packets.text(self._mount + filters[-1]) + fields.take(int(subscribes))
        if subscribes:
            self.subscribing[packets.word_at(body, 0)] = (self._begun_at, filters)
        return packets.packet(first, body)

    def _log_in(self, fields: packets.Fields) -> bytes:
        """The app's user name and password are left behind, on the board."""
        protocol, broker = packets.text(fields.text()), rig.settings["broker"]
        self.version, flags = fields.take(2)
        fields.version = self.version
        rest = fields.take(2) + fields.properties()
        self.facts.update(login=bool(flags & _HAS_LOGIN), keepalive_s=packets.word_at(rest, 0))
        self.client = (fields.text(), self.facts["broker"])
        rest += packets.text(self.client[0] and self._id_at_the_rig())  # Or the broker makes one.
        if flags & _HAS_WILL:
            properties, self.facts["will"] = fields.properties(), fields.text()
            topic = self._mount + self.facts["will"]
            rest += properties + packets.text(topic) + packets.text(fields.text())
        flags &= ~_HAS_LOGIN
        if user := broker["username"]:
            flags |= _HAS_LOGIN
            rest += packets.text(user.encode()) + packets.text((broker["password"] or "").encode())
        return packets.packet(0x10, protocol + bytes((self.version, flags)) + rest)

    def _id_at_the_rig(self) -> bytes:
        """On somebody's broker its own would evict a live device; used on two brokers, itself."""
        if self.client not in _clients:
            _clients.append(self.client)
        number, own = _clients.index(self.client), self.client[0]
        beside = "own" in rig.settings["tap"]  # An mqnode has the plain id.
        if not (beside or self._mount or any(each[0] == own for each in _clients[:number])):
            return own
        number += beside
        return ("%s-%d" % (rig.settings["id"], number) if number else rig.settings["id"]).encode()
