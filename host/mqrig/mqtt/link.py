"""A connection for many messages: paho logs in, and our own codec takes the socket over.

paho makes four system calls to read each message, and takes several times the CPU.
"""

import select
import ssl
from collections.abc import Callable
from typing import Generic, TypeVar

from mqrig.mqtt import wire
from mqrig.mqtt.client import TIMEOUT_S, Client
from mqrig.mqtt.refusals import Refused
from mqrig.util.deadline import Deadline

_READ_BYTES = 128 * 1024  # Over a TLS record, so that none lies half read where select is blind.
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_VERSION_REFUSALS = (0x84, None)  # RabbitMQ before 3.13 answers MQTT 5 by hanging up.

T = TypeVar("T")


def in_newest_version(connect: Callable[[int], T]) -> T:
    try:
        return connect(wire.MQTT_5)
    except Refused as refusal:
        if refusal.code not in _VERSION_REFUSALS:
            raise
        return connect(wire.MQTT_311)


class CodecLink(Generic[wire.Shape]):
    """It has no thread. Its methods raise OSError once the connection has ended."""

    def __init__(
        self, client: Client, decoder: wire.Decoder[wire.Shape], dial_s: float = TIMEOUT_S
    ) -> None:
        self.client, self.decoder = client, decoder
        self.socket = client.hand_over(dial_s)
        self._keepalive_s = getattr(client.limits, "ServerKeepAlive", 0) or client.keepalive_s
        self._next_ping = Deadline(self._keepalive_s / 3)
        self.end_silence()

    def send(self, packets: bytes) -> None:
        rest = memoryview(packets)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except _NOT_NOW:
                if not select.select([], [self.socket], [], TIMEOUT_S)[1]:
                    raise TimeoutError("it stopped reading") from None

    def read(self, received: int = 0) -> list[wire.Shape] | None:
        """Never waits. None if nothing has come, not even a part of a packet."""
        try:
            chunk = self.socket.recv(_READ_BYTES)
        except _NOT_NOW:
            return None
        if not chunk:
            raise ConnectionResetError("it hung up")
        self.end_silence()
        return self.decoder.feed(chunk, received)

    def await_bytes(self, timeout_s: float) -> bool:
        return bool(select.select([self.socket], [], [], timeout_s)[0])

    def end_silence(self) -> None:
        """Also for a time in which we did not listen."""
        self._silence = Deadline(self._keepalive_s * 1.5)

    def keep_alive(self) -> None:
        if self._silence.passed:
            raise TimeoutError("it stopped answering")
        if self._next_ping.passed:
            self._next_ping = Deadline(self._keepalive_s / 3)
            self.send(wire.PING)
