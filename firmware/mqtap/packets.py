"""As much of MQTT 3.1, 3.1.1 and 5 as the tap must read and write. No I/O."""

from mqtap.base import const

CONNECT = const(1)
CONNACK = const(2)
PUBLISH = const(3)
PUBACK = const(4)
SUBSCRIBE = const(8)
SUBACK = const(9)
UNSUBSCRIBE = const(10)


def span(data: bytes, at: int = 1) -> "tuple[int, int]":
    """Where the thing starts and ends whose variable length stands at `at`; zeros if cut short."""
    length = shift = 0
    while at < len(data):
        length |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return at, at + length
    return 0, 0


def header(first: int, length: int) -> bytes:
    octets = [first]
    while length > 0x7F:
        octets.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes(octets + [length])


def packet(first: int, body: bytes) -> bytes:
    return header(first, len(body)) + body


def word(value: int) -> bytes:
    return value.to_bytes(2, "big")


def word_at(data: bytes, at: int) -> int:
    return data[at] << 8 | data[at + 1]


def text(value: bytes) -> bytes:
    return word(len(value)) + value


class Fields:
    """Reads a packet's body from the front."""

    def __init__(self, body: bytes, version: int) -> None:
        self.rest = body
        self.version = version

    def take(self, count: int) -> bytes:
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def text(self) -> bytes:
        return self.take(word_at(self.take(2), 0))

    def properties(self) -> bytes:
        return self.take(span(self.rest, 0)[1]) if self.version == 5 else b""
