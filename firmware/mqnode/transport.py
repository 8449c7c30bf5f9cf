"""One non-blocking TCP connection, perhaps with TLS over it."""

import errno
import select
import socket

from micropython import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

# The unix port has no names for these.
_IPPROTO_TCP = const(6)
_TCP_NODELAY = const(1)


class Transport:
    def __init__(self, poller: "Any") -> None:
        self.unsent: bytes | None = None
        self._poller = poller
        self._raw: Any = None
        self._stream: Any = None
        self._writing = False

    def connect(self, address: "Any") -> "Generator[None]":
        self._raw = self._stream = raw = socket.socket()
        self._poller.register(raw, select.POLLOUT)
        raw.setblocking(False)
        self.set_nodelay(True)
        try:
            raw.connect(address)
        except OSError as error:
            if error.errno != errno.EINPROGRESS:
                raise
        while not self._poller.poll(0):
            yield
        # On the ESP32 a refusal polls just like success; only I/O tells them apart.
        self.read_into(bytearray(1))
        self._poller.modify(raw, select.POLLIN)

    def set_nodelay(self, on: bool) -> None:
        self._raw.setsockopt(_IPPROTO_TCP, _TCP_NODELAY, int(on))

    def start_tls(self, context: "Any", host: str) -> None:
        """The next write carries out the handshake, a step at each call."""
        stream = context.wrap_socket(self._raw, do_handshake_on_connect=False, server_hostname=host)
        self._poller.unregister(self._raw)
        self._stream = stream
        self._poller.register(stream, select.POLLIN)

    def read_into(self, buffer: bytearray | memoryview) -> int:
        count: int | None = self._stream.readinto(buffer)
        if count == 0:
            raise EOFError
        return count or 0

    def write(self, data: bytes) -> None:
        """What does not fit stays in `unsent`, to be written next: TLS needs the same bytes."""
        if self._writing:  # Ctrl-C came in mid-write, so what went out is unknown.
            raise OSError(errno.EIO)
        self._writing = True
        count = self._stream.write(data) or 0
        was_blocked = self.unsent
        self.unsent = data[count:] if count < len(data) else None
        self._writing = False
        if was_blocked or self.unsent:
            self._poller.modify(
                self._stream, select.POLLIN | (select.POLLOUT if self.unsent else 0)
            )

    def close(self) -> None:
        stream, raw = self._stream, self._raw
        self._stream = self._raw = self.unsent = None
        if raw is not None:
            self._poller.unregister(stream)
            # A failed handshake leaves the raw socket open, and closing twice may raise.
            for each in (stream, raw):
                try:
                    each.close()
                except OSError:
                    pass
