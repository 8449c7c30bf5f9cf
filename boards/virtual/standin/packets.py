"""Follows the MQTT packets that the board writes, so that `skipping` knows what the broker owes.

It does so from each connection's first byte, since an app subscribes long before time is skipped.
"""

from micropython import const

from standin import Any

_CONNECT = const(0x10)
_SUBSCRIBE = const(0x82)
_UNSUBSCRIBE = const(0xA2)
_KEPT_BYTES = const(1024)
_IN_BODY = const(-1)

filters: "dict[bytes, int]" = {}  # The board's subscriptions, each with its socket.


def subscriber(topic: bytes) -> "int | None":
    """The socket on which a message that the board publishes there comes back."""
    levels = topic.split(b"/")
    for name, fd in filters.items():
        parts = name.split(b"/")[2 * name.startswith(b"$share/") :]
        if parts[-1] == b"#":
            parts[-1:] = levels[len(parts) - 1 :]
        if len(parts) == len(levels) and all(p in (b"+", each) for p, each in zip(parts, levels)):
            return fd
    return None


def text_at(body: bytes, at: int) -> bytes:
    return body[at + 2 : at + 2 + int.from_bytes(body[at : at + 2], "big")]


class Packets:
    """Of one stream. Outside skipping, only a CONNECT or a subscription takes any heap."""

    def __init__(self) -> None:
        self.written: list[tuple[int, bytes]] | None = None  # If set, gets first bytes and bodies.
        self._first = self._left = self._shift = self.version = 0
        self._body = b""

    def follow(self, fd: int, data: Any, at: int, end: int) -> None:
        while at < end and self._first >= 0:
            if self._shift == _IN_BODY:
                size = min(self._left, end - at)
                if self.written is not None or self._first in (_CONNECT, _SUBSCRIBE, _UNSUBSCRIBE):
                    self._body += memoryview(data)[at:][: min(size, _KEPT_BYTES - len(self._body))]
                self._left, at = self._left - size, at + size
            else:
                self._take_header((data.encode() if type(data) is str else data)[at])
                at += 1
            if self._shift == _IN_BODY and not self._left:
                self._finish(fd)

    def _take_header(self, byte: int) -> None:
        if self._first:
            self._left |= (byte & 127) << self._shift
            self._shift = self._shift + 7 if byte > 127 else _IN_BODY
        else:  # A stream that is not MQTT's is followed no further.
            self._first = byte if self.version or byte == _CONNECT else -1

    def _finish(self, fd: int) -> None:
        first, body = self._first, self._body
        self._first, self._shift, self._body = 0, 0, b""
        if self.written is not None:
            self.written.append((first, body))
        if first == _CONNECT:
            self.version = 5 if body.startswith(b"\0\4MQTT\5") else 4
        elif first in (_SUBSCRIBE, _UNSUBSCRIBE):
            at = 2 if self.version == 4 else 3 + sum(body[2:3])  # After the properties.
            while name := text_at(body, at):
                filters[name] = fd
                if first == _UNSUBSCRIBE:
                    del filters[name]
                at += 2 + len(name) + (first == _SUBSCRIBE)
