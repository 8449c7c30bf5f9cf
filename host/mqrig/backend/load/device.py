"""One simulated device: the firmware's topics, will and payload."""

import asyncio
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from paho.mqtt.client import convert_connack_rc_to_reason_code

from mqrig.backend.ingest.readings import RECEIPT_LEVELS, RESEND_LEVEL
from mqrig.backend.ingest.store import now_ms
from mqrig.backend.load.receipts import HeldReadings
from mqrig.errors import RigError
from mqrig.mqtt import wire
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import TIMEOUT_S
from mqrig.mqtt.refusals import explain_connect_error, explain_no_session
from mqrig.node.topics import Topics

_WINDOW = 16  # The firmware's default.
_SEND_BUFFER_BYTES = 4096
_RETRY_S = 1.0


@dataclass(frozen=True)
class FleetPlan:
    address: BrokerAddress
    devices: int
    prefix: str = "devices"
    qos: int = 1
    payload_bytes: int = 200
    ramp_s: float = 0
    receipts: bool = False
    mqtt_version: int = wire.MQTT_311


def telemetry_payload(ts: int, up: int, boot: str, seq: int, size_bytes: int = 0) -> bytes:
    """Padded to `size_bytes`, if that leaves room."""
    head = (
        f'{{"ts": {ts}, "up": {up}, "boot": "{boot}", "seq": {seq}, '
        f'"run": "{boot[:8]}-0", "n": {seq}, '
        f'"data": {{"temp_c": {20 + seq % 50 / 10}, "pad": "'
    )
    return (head.ljust(size_bytes - 3, "x") + '"}}').encode()


class SimulatedDevice(asyncio.Protocol):
    """Outlives its connections, and sends on each what the one before left unacknowledged."""

    def __init__(self, plan: FleetPlan, topics: Topics) -> None:
        self.name, self.boot = topics.id, secrets.token_hex(8)
        self.topic = topics("telemetry")
        self.online = self.announced = self._heard = False
        self.failure: RigError | None = None
        """Why a try to connect failed."""
        self._changed = asyncio.Event()
        """Set by the broker's answer to a connect, and by the end of the connection."""
        self.puback_code: int | None = None
        """Of the latest reading that got one."""
        self.sent = self.resent = self.disconnects = self._packet_id = 0
        self.outbox: deque[int] = deque()
        self._unacked: dict[int, tuple[int | None, bytes]] = {}
        """By packet id, the seq of a reading or None, and the packet."""
        self.held = HeldReadings(self.boot)
        self._again: list[tuple[int, int]] = []
        self._plan, self._topics, self._status = plan, topics, b"online"
        self._booted_ms = now_ms()
        self._transport: Any = None

    @property
    def owed(self) -> int:
        """How many things it has yet to get through."""
        unwritten = not self.online or self._transport.get_write_buffer_size() > 0
        unconfirmed = len(self.held.seqs) if self.held.finishing else 0
        return unwritten + len(self.outbox) + len(self._unacked) + unconfirmed

    @property
    def unacked_seqs(self) -> set[int]:
        return {seq for seq, _ in self._unacked.values() if seq is not None}

    async def stay_online(
        self, dial: Callable[[], Awaitable[object]], handshakes: asyncio.Semaphore, after_s: float
    ) -> None:
        await asyncio.sleep(after_s)
        while True:
            try:
                async with handshakes:
                    await dial()
                    await self._next_change(TIMEOUT_S)
            except OSError as error:
                self.failure = explain_connect_error(self._plan.address, error)
            while self.online and self._heard:
                self._heard = False
                self.write(wire.PING)
                await self._next_change(wire.KEEPALIVE_S)
            self.disconnects += self.online  # The broker has gone silent.
            self.hang_up()
            await asyncio.sleep(_RETRY_S)

    def retire(self) -> None:
        """Send no more readings, and clear the retained status."""
        self.outbox.clear()
        self.held, self._again, self._status = HeldReadings(self.boot), [], b""
        if self.online:
            self._publish(self._topics("status"), self._status, retain=True)

    def pump(self) -> None:
        while self.outbox and self._has_room():
            ts = self.outbox.popleft()
            self._publish(self.topic, self._payload(self.sent, ts), self._plan.qos, seq=self.sent)
            self.held.keep(self.sent, ts)
            self.sent += 1
        while self._again and self._has_room():
            self._publish(self._topics(RESEND_LEVEL), self._payload(*self._again.pop(0)))
            self.resent += 1
        if self.held.seqs and self._has_room() and (ask := self.held.ask()):
            self._publish(self._topics(RESEND_LEVEL), ask)

    def write(self, packets: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(packets)

    def hang_up(self) -> None:
        """Without a goodbye, so that the will is published."""
        self.online = False
        if transport := self._transport:
            self._transport = None
            transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.set_write_buffer_limits(_SEND_BUFFER_BYTES)
        self._decoder = wire.Decoder(self._plan.mqtt_version, wire.Publish)
        self._changed.clear()
        will = self._topics("status"), "offline"
        self.write(wire.connect(self._plan.mqtt_version, self.name, self._plan.address, will))

    def connection_lost(self, _error: Exception | None) -> None:
        self.disconnects += self.online
        self.online, self._transport = False, None
        self._changed.set()

    def data_received(self, data: bytes) -> None:
        self._heard = True
        receipts = self._decoder.feed(data, 0)
        if connack := self._decoder.control.pop(wire.CONNACK, None):
            self._begin_session(refusal=connack[1])
        while self._decoder.answers:
            packet_id, code = self._decoder.answers.popitem()
            if self._unacked.pop(packet_id, [None])[0] is not None:
                self.puback_code = code
        for receipt in receipts:
            if packet_id_bytes := receipt.token[1]:
                self.write(wire.pubacks([packet_id_bytes]))
            self._again += self.held.hear(receipt.payload)
        self.pump()

    def resume_writing(self) -> None:
        self.pump()

    async def _next_change(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()
        self._changed.clear()

    def _begin_session(self, refusal: Any) -> None:
        self._changed.set()
        if refusal:
            code = convert_connack_rc_to_reason_code(refusal)
            self.failure = explain_no_session(self._plan.address, code)
            return
        self.online = self.announced = True
        if self._plan.receipts:
            receipts = [self._topics.notice, self._topics(RECEIPT_LEVELS)]
            self.write(wire.subscribe(self._plan.mqtt_version, receipts, self._next_id()))
        self.write(b"".join(packet for _, packet in self._unacked.values()))
        self._publish(self._topics("status"), self._status, retain=True)

    def _publish(
        self, topic: str, payload: bytes, qos: int = 1, retain: bool = False, seq: int | None = None
    ) -> None:
        packet_id = self._next_id() if qos else 0
        packet = wire.publish(self._plan.mqtt_version, topic, payload, packet_id, retain)
        if qos:
            self._unacked[packet_id] = seq, packet
        self.write(packet)

    def _next_id(self) -> int:
        self._packet_id = self._packet_id % 0xFFFF + 1
        return self._packet_id

    def _payload(self, seq: int, ts: int) -> bytes:
        up = max(ts - self._booted_ms, 0)
        return telemetry_payload(ts, up, self.boot, seq, self._plan.payload_bytes)

    def _has_room(self) -> bool:
        is_open = self.online and len(self._unacked) < _WINDOW
        return is_open and self._transport.get_write_buffer_size() <= _SEND_BUFFER_BYTES
