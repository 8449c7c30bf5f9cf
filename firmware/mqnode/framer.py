"""Cuts the broker's byte stream into whole packets. Does no I/O."""

from micropython import const

CONNACK = const(0x20)
PUBACK = const(0x40)
SUBACK = const(0x90)
PINGRESP = const(0xD0)
# Stands for a message over the limit, with its packet id (0 for none) where a PUBACK has it.
SKIPPED = const(0x00)
_MAX_TOPIC_BYTES = const(1024)
_SIZES = {CONNACK: 4, PUBACK: 4, SUBACK: 5, PINGRESP: 2}


class LinkError(Exception):
    """Ends a connection, for a reason in plain words."""


class Framer:
    def __init__(self, max_payload_bytes: int) -> None:
        self._limit = max_payload_bytes
        self._data = b""
        self._at = 0
        self._parts: list[bytes] = []
        self._missing = 0  # Of a packet that is being collected in `_parts`.
        self._skip = self._id_at = self._id = 0

    def feed(self, data: bytes) -> None:
        """Call only after `next` has returned None."""
        if self._missing:
            self._parts.append(data)
            self._missing = max(0, self._missing - len(data))
            if self._missing:
                return
            self._data = b"".join(self._parts)
            self._parts = []
        else:
            self._data = self._data[self._at :] + data
        self._at = 0

    def next(self) -> bytes | None:
        """The next whole packet, or None until more is fed."""
        if self._at == len(self._data):
            self._data, self._at = b"", 0
            return None
        size = 0 if self._skip else self._measure()
        if self._skip:
            return self._discard()
        start = self._at
        if not size:
            return None
        if start + size > len(self._data):
            self._parts = [self._data[start:]]
            self._missing = start + size - len(self._data)
            self._at = len(self._data)
            return None
        self._at += size
        return self._data[start : self._at]

    def _measure(self) -> int:
        """The size of the packet that starts here, or 0 if its header is not all there."""
        data, start = self._data, self._at
        kind = data[start]
        if kind in _SIZES:
            if start + 1 < len(data) and data[start + 1] != _SIZES[kind] - 2:
                raise _malformed()
            return _SIZES[kind] if start + 1 < len(data) else 0
        if kind & 0xF4 != 0x30:  # Not a PUBLISH at QoS 0 or 1.
            raise _malformed()
        length = 0
        for count in range(4):
            at = start + 1 + count
            if at >= len(data):
                return 0
            length |= (data[at] & 0x7F) << 7 * count
            if data[at] < 0x80:
                return self._measure_publish(count + 2, length, kind & 2)
        raise _malformed()

    def _measure_publish(self, header: int, length: int, id_bytes: int) -> int:
        at = self._at + header
        if length < 3:
            raise _malformed()
        if at + 2 > len(self._data):
            return 0
        topic_bytes = self._data[at] << 8 | self._data[at + 1]
        payload_bytes = length - 2 - topic_bytes - id_bytes
        if not topic_bytes or payload_bytes < 0:
            raise _malformed()
        if payload_bytes > self._limit or topic_bytes > _MAX_TOPIC_BYTES:
            self._skip, self._id = header + length, 0
            self._id_at = header + 2 + topic_bytes if id_bytes else -2
        return header + length

    def _discard(self) -> bytes | None:
        count = min(self._skip, len(self._data) - self._at)
        for at in (self._id_at, self._id_at + 1):
            if 0 <= at < count:
                self._id = self._id << 8 | self._data[self._at + at]
        self._id_at -= count
        self._at += count
        self._skip -= count
        return None if self._skip else bytes((SKIPPED, 2, self._id >> 8, self._id & 0xFF))


def _malformed() -> LinkError:
    return LinkError("the broker sent bytes that are not MQTT 3.1.1")
