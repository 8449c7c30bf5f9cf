"""An SNTP server (RFC 4330) that serves this machine's clock."""

import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

_PACKET = struct.Struct("!BBBb8x4sQ8sQQ")
_NTP_EPOCH_S = 2_208_988_800
_VERSION_BITS = 0x38
_MODE_BITS, _CLIENT, _SERVER = 0x07, 3, 4
_STRATUM, _PRECISION = 2, -20


class TimeServer(AbstractContextManager["TimeServer"]):
    """Serves from creation until `close`. Set `silent` or `offset_s` at any time."""

    def __init__(self) -> None:
        self.silent = False
        self.offset_s = 0.0
        self.lead_s: Callable[[], float] = lambda: 0.0
        """Of a board that has skipped time."""
        self.requests = 0
        self._closed = False
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self.host, self.port = self._socket.getsockname()
        self._thread = threading.Thread(target=self._serve, name="mqrig-sntp", daemon=True)
        self._thread.start()

    @property
    def address(self) -> str:
        """As the `time.server` setting takes it."""
        return f"{self.host}:{self.port}"

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._socket.sendto(b"", (self.host, self.port))  # Ends the thread's wait.
            self._thread.join(timeout=5)
            self._socket.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self) -> None:
        while not self._closed:
            request, client = self._socket.recvfrom(512)
            if len(request) >= _PACKET.size and request[0] & _MODE_BITS == _CLIENT:
                self.requests += 1
                if not self.silent:
                    self._socket.sendto(self._answer(request), client)

    def _answer(self, request: bytes) -> bytes:
        now_ns = time.time_ns() + round((_NTP_EPOCH_S + self.offset_s + self.lead_s()) * 1e9)
        now = (now_ns << 32) // 10**9 % 2**64
        header = request[0] & _VERSION_BITS | _SERVER
        origin = request[40:48]
        return _PACKET.pack(
            header, _STRATUM, request[2], _PRECISION, b"LOCL", now, origin, now, now
        )
