"""A client for 100,000 messages, on our own codec."""

import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

from mqrig.errors import RigError
from mqrig.mqtt import wire
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import TIMEOUT_S, TRIES, Client
from mqrig.mqtt.link import CodecLink, in_newest_version
from mqrig.util.deadline import Deadline

_WINDOW = 20  # Unacknowledged messages; Mosquitto's default, and within other brokers'.
_LOOK_S = 0.1
IN_ONE_PACKET = 8  # AWS takes no more filters.


def in_parts(filters: Sequence[str], size: int) -> list[Sequence[str]]:
    return [filters[start : start + size] for start in range(0, len(filters), size)]


class Lost(RigError):
    def __init__(self, address: BrokerAddress) -> None:
        super().__init__(f"the connection to {address} broke; try again, or check its access rules")


class BulkClient:
    """One clean session on the caller's thread: `handler` gets messages while a method waits.

    It speaks MQTT 5, or 3.1.1 to a broker without it. Messages come at QoS 0, so that `repeat`
    means retained. `answers` has the code of each by packet id: of a subscription the QoS of its
    last filter, or 128 and more if that is refused.
    """

    def __init__(
        self,
        address: BrokerAddress,
        handler: Callable[[wire.Publish], None],
        version: int = wire.MQTT_5,
    ) -> None:
        self.address, self.version = address, version
        self._handler = handler
        self._packet_id = 0
        self._unsent: list[bytes] = []
        self._unacknowledged: dict[int, bytes] = {}

    def __enter__(self) -> Self:
        if self.version == wire.MQTT_5:
            in_newest_version(self._connect)
        else:
            self._connect(self.version)
        return self

    def __exit__(self, *_: object) -> None:
        self._link.client.close()

    def run_until(self, done: Callable[[], object], timeout_s: float) -> bool:
        """False if the time ran out. It reads at least once, unless all is done already."""
        deadline = Deadline(timeout_s)
        while not done():
            self._read(min(deadline.left_s, _LOOK_S))
            if deadline.passed:
                return bool(done())
        return True

    def run(self, duration_s: float) -> None:
        self.run_until(lambda: False, duration_s)

    def subscribe(self, filters: Sequence[str]) -> None:
        if self._answer(self.request(filters, 0), "confirm a subscription") >= 0x80:
            raise RigError(f"{self.address} refused {filters[-1]}; check its access rules")

    def request(self, filters: Sequence[str], qos: int) -> int:
        """Subscribe without waiting. Returns the packet id, for `answers`."""
        self._write(wire.subscribe(self.version, list(filters), self._next_id(), qos))
        return self._packet_id

    def unsubscribe(self, *filters: str) -> None:
        """Returns after UNSUBACK, and so after all that the broker had sent before it."""
        asked = {self._next_id(): some for some in in_parts(filters, IN_ONE_PACKET)}
        self._write(b"".join(wire.unsubscribe(self.version, asked[each], each) for each in asked))
        for packet_id in asked:
            self._answer(packet_id, "confirm the end of a subscription")

    def send(self, topic: str, payload: bytes) -> None:
        """At QoS 0."""
        self._write(wire.publish(self.version, topic, payload))

    def retain(self, topic: str, payload: bytes, properties: bytes = b"") -> None:
        """At QoS 1. Messages go in one write when the window is full, or at `flush`."""
        packet = wire.publish(self.version, topic, payload, self._next_id(), True, properties)
        self._unsent.append(packet)
        self._unacknowledged[self._packet_id] = packet
        if len(self._unacknowledged) >= self._window:
            self.flush(self._window - 1)

    def flush(self, until_left: int = 0) -> None:
        def has_room() -> bool:
            for packet_id in self._unacknowledged.keys() & self.answers.keys():
                del self._unacknowledged[packet_id]
            return len(self._unacknowledged) <= until_left

        packets, self._unsent = self._unsent, []
        for _ in range(TRIES):
            self._write(b"".join(packets))
            if self.run_until(has_room, TIMEOUT_S / TRIES):
                return
            packets = list(self._unacknowledged.values())
        raise RigError(f"{self.address} did not acknowledge a message in {TIMEOUT_S:g} s")

    def _connect(self, version: int) -> None:
        client = Client(self.address, version=version)
        self._link = CodecLink(client, wire.Decoder(version, wire.Publish))
        self.version, self.answers = version, self._link.decoder.answers
        self._window = min(_WINDOW, getattr(client.limits, "ReceiveMaximum", _WINDOW))

    def _deliver(self, messages: list[wire.Publish]) -> None:
        for message in messages:
            self._handler(message)

    def _next_id(self) -> int:
        self._packet_id = self._packet_id % 65535 + 1
        self.answers.pop(self._packet_id, None)
        return self._packet_id

    def _answer(self, packet_id: int, what: str) -> int:
        if not self.run_until(lambda: packet_id in self.answers, TIMEOUT_S):
            raise RigError(f"{self.address} did not {what} in {TIMEOUT_S:g} s")
        return self.answers[packet_id]

    def _read(self, wait_s: float) -> None:
        try:
            messages = self._link.read()
            self._link.keep_alive()
        except OSError:
            raise Lost(self.address) from None
        if messages is None:
            self._hasten()
            self._link.await_bytes(wait_s)
        else:
            self._deliver(messages)

    def _hasten(self) -> None:
        """A stock Mosquitto holds its next packet until TCP acknowledges, which takes 40 ms."""
        if sys.platform == "linux" and not self.address.websocket:
            with suppress(OSError):
                self._link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def _write(self, packets: bytes) -> None:
        try:
            self._link.send(packets)
        except OSError:
            raise Lost(self.address) from None
