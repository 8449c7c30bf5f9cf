"""Asks a time server (RFC 4330) without waiting for it."""

import os
import socket
import struct

from micropython import const

from mqnode.lookup import Lookup
from mqnode.uptime import uptime_ms

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator

_TRIES = const(3)
_TIMEOUT_MS = const(1200)
_GOOD_ROUND_TRIP_MS = const(200)


def server(setting: str) -> Lookup:
    host, _, port = setting.partition(":")
    return Lookup(host, int(port or 123))


def ask(server: Lookup, set_time: "Callable[[int], None]") -> "Generator[None]":
    """Calls `set_time` with the Unix time in ms, and again if a quicker answer follows."""
    yield from server.resolve()
    best_ms = None
    udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    try:
        udp.setblocking(False)
        udp.connect(server.address)
        for _ in range(_TRIES):
            nonce, sent_ms, server_ms = os.urandom(8), uptime_ms(), None
            udp.write(b"\x23" + bytes(39) + nonce)
            while server_ms is None and uptime_ms() - sent_ms < _TIMEOUT_MS:
                yield
                server_ms = parse(udp.read(48) or b"", nonce)
            round_trip_ms = uptime_ms() - sent_ms
            if server_ms is not None and (best_ms is None or round_trip_ms < best_ms):
                best_ms = round_trip_ms
                set_time(server_ms + round_trip_ms // 2)
                if best_ms < _GOOD_ROUND_TRIP_MS:
                    break
    finally:
        udp.close()
    if best_ms is None:
        raise OSError("no answer")


def parse(reply: bytes, nonce: bytes) -> int | None:
    """Unix ms, if this answers our request and the server has the time itself."""
    if len(reply) != 48 or reply[24:32] != nonce:
        return None
    if reply[0] & 7 != 4 or reply[0] >> 6 == 3 or not 0 < reply[1] < 16:
        return None
    seconds, fraction = struct.unpack_from("!II", reply, 40)
    if not seconds:
        return None
    if seconds < 1 << 31:  # The field wraps in 2036.
        seconds += 1 << 32
    return int((seconds - 2_208_988_800) * 1000 + (fraction * 1000 >> 32))
