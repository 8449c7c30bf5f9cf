"""A fleet of simulated devices that publishes at a set rate and knows exactly what it sent."""

import asyncio
import logging
import os
import secrets
import socket
import time
from asyncio.sslproto import SSLProtocol
from collections.abc import Callable
from functools import partial
from typing import Self

from pydantic import BaseModel, Field

from mqrig.backend.ingest.store import now_ms
from mqrig.backend.load.device import FleetPlan, SimulatedDevice
from mqrig.errors import RigError, UsageError, on_failure
from mqrig.mqtt import wire
from mqrig.mqtt.client import TIMEOUT_S
from mqrig.mqtt.tls import client_context
from mqrig.node.topics import Topics
from mqrig.util import system
from mqrig.util.deadline import Deadline, Pause

log = logging.getLogger(__name__)

Key = tuple[str, str, int]
"""What identifies a reading: device, boot, seq."""
Timeline = list[tuple[float, int]]
"""A time in seconds, and a count by then."""

MAX_QUEUED = 1_000_000
_GRACE_S = 0.25
READINGS_PER_TURN = 200
_ENOUGH = 0.98
_RECEIPT_WAIT_S = 15  # Long enough for an ask that was lost to be sent again.
_LOW_DESCRIPTORS = 64
_MAX_HANDSHAKES = 64  # Under Mosquitto's listen queue of 100, past which a SYN waits a second.

SSLProtocol.max_size = 4096  # Its read buffer of 256 kB would be most of a device's memory.


def unique_name() -> str:
    return f"mqrig-{secrets.token_hex(4)}"


def allow_descriptors(devices: int) -> None:
    """Raise this process's limit. A private broker started afterwards inherits it."""
    needed = devices + 2 * _LOW_DESCRIPTORS
    if (allowed := system.allow_open_files(needed)) < needed:
        raise RigError(
            f"{devices} devices need {needed} open files and the limit is {allowed}; use fewer"
            f" devices, or on Linux run `sudo prlimit --pid $$ --nofile={needed}` in this shell"
        )


def wait_until(
    done: Callable[[], object], timeout_s: float, pause: Pause, headway: Callable[[], int] = int
) -> bool:
    """The time starts anew whenever `headway` rises."""
    deadline, most = Deadline(timeout_s), headway()
    while not done():
        if (count := headway()) > most:
            deadline, most = Deadline(timeout_s), count
        elif deadline.passed:
            return False
        pause(0.02)
    return True


class Sending(BaseModel):
    """A while at one rate. Readings that the fleet had no time or room for are not taken."""

    target_per_s: float
    sent_per_s: float
    sent: int
    generator_short: bool = False
    timeline: Timeline = Field(default=[], exclude=True)
    """Unix time, and the readings taken by then."""


class SimulatedFleet:
    """A context manager: all devices are online inside, and leave nothing retained behind.

    Their event loop runs only within its methods, so wait with `idle`.
    """

    def __init__(self, plan: FleetPlan) -> None:
        if plan.address.websocket:
            raise UsageError("a board has no WebSocket; use the broker's mqtt:// or mqtts:// port")
        allow_descriptors(plan.devices)
        self.plan = plan
        # New names at each run, so that no real device is ever evicted or spoken for.
        self.name = f"sim-{secrets.token_hex(3)}"
        self.topics = Topics(plan.prefix)
        names = (f"{self.name}-{n}" for n in range(plan.devices))
        self.devices = [SimulatedDevice(plan, self.topics.node(name)) for name in names]
        self.due = self.taken = self._turn = 0
        # One TLS context serves the whole fleet: each costs milliseconds and megabytes.
        self._tls = client_context(plan.address) if plan.address.tls else None
        self._handshakes = asyncio.Semaphore(_MAX_HANDSHAKES)
        self._tasks: dict[SimulatedDevice, asyncio.Task[None]] = {}
        self._dialling: set[SimulatedDevice] = set()
        self._low_descriptors: list[int] = []
        self.mark()

    def __enter__(self) -> Self:
        self._loop, start_s = asyncio.new_event_loop(), time.monotonic()
        with on_failure(self.__exit__):
            self._ramp_up(self.devices[:1], 0)  # So that a wrong address or login fails at once.
            self._ramp_up(self.devices[1:], self.plan.ramp_s)
        self.connect_s = time.monotonic() - start_s
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._clear_statuses()
        finally:
            for device in self.devices:
                device.write(wire.GOODBYE)
                self._drop(device)
            self._loop.run_until_complete(asyncio.wait(self._tasks.values()))
            self.idle(0)  # Frees the low descriptors.
            self._loop.close()

    @property
    def disconnects(self) -> int:
        return sum(each.disconnects for each in self.devices)

    @property
    def acknowledged(self) -> int:
        """At QoS 0, what was written."""
        return sum(each.sent - len(each.unacked_seqs) for each in self.devices)

    @property
    def unconfirmed(self) -> int:
        return sum(len(each.held.seqs) for each in self.devices)

    def mark(self) -> None:
        self._first_seqs = {each: each.sent + len(each.outbox) for each in self.devices}

    def ledger(self) -> set[Key]:
        """The readings taken since the last `mark` that the broker has acknowledged."""
        return {
            (device.name, device.boot, seq)
            for device, first in self._first_seqs.items()
            for seq in set(range(first, device.sent)) - device.unacked_seqs
        }

    def idle(self, duration_s: float) -> None:
        stop = self._loop.call_later(duration_s, self._loop.stop)
        try:
            self._loop.run_forever()
        finally:
            stop.cancel()
            while self._low_descriptors and not self._dialling:
                os.close(self._low_descriptors.pop())

    def send(self, per_s: float, duration_s: float) -> Sending:
        """The devices take readings in turn, evenly spaced, whatever the broker does."""
        total, passed, sent = max(round(per_s * duration_s), 1), 0, 0
        start_s, timeline = time.monotonic(), [(time.time(), 0)]
        self.due += total
        while (elapsed_s := time.monotonic() - start_s) < duration_s + _GRACE_S:
            if passed == total and elapsed_s >= duration_s:
                break
            due = min(int(elapsed_s * per_s) + 1, total, passed + READINGS_PER_TURN)
            sent += sum(self._take_reading() for _ in range(passed, due))
            passed = due
            if time.time() - timeline[-1][0] > 0.01:
                timeline.append((time.time(), sent))
            next_s = passed / per_s if passed < total else duration_s
            self.idle(start_s + next_s - time.monotonic())
        return Sending(
            target_per_s=per_s,
            sent_per_s=sent / elapsed_s,
            sent=sent,
            generator_short=sent < _ENOUGH * total,
            timeline=[*timeline, (time.time(), sent)],
        )

    def cut_off(self, duration_s: float) -> None:
        """All devices lose the network, keep their readings, and then come back together."""
        for device in self.devices:
            self._connect(device, duration_s)
        self.idle(0.001)  # The loop closes the sockets.

    def settle(self, timeout_s: float = TIMEOUT_S, pause: Pause | None = None) -> bool:
        """Wait while the broker makes headway. True once it has acknowledged everything."""
        return not _unsettled(self.devices, timeout_s, pause or self.idle)

    def collect_receipts(self) -> None:
        """Ask about all that is held, and wait while an ingest makes headway."""
        for device in self.devices:
            device.held.finishing = True
            device.pump()
        self.settle(_RECEIPT_WAIT_S)

    def _take_reading(self) -> bool:
        device = self.devices[self._turn]
        self._turn = (self._turn + 1) % len(self.devices)
        if len(device.outbox) * len(self.devices) >= MAX_QUEUED:
            return False
        device.outbox.append(now_ms())
        self.taken += 1
        device.pump()
        return True

    def _connect(self, device: SimulatedDevice, after_s: float = 0) -> None:
        """A connection that it has is dropped first, as by a failing network."""
        self._drop(device)
        life = device.stay_online(partial(self._dial, device), self._handshakes, after_s)
        self._tasks[device] = self._loop.create_task(life)

    def _drop(self, device: SimulatedDevice) -> None:
        device.hang_up()
        if task := self._tasks.get(device):
            task.cancel()

    async def _dial(self, device: SimulatedDevice) -> None:
        host, port = self.plan.address.host, self.plan.address.port
        # Keep low descriptors from the devices: paho's clients use select(), which ends at 1023.
        while len(self._low_descriptors) < _LOW_DESCRIPTORS:
            self._low_descriptors.append(os.open(os.devnull, os.O_RDONLY))
        self._dialling.add(device)
        try:  # asyncio's own dial hides the cause of a failure if the name has several addresses.
            line = await asyncio.to_thread(socket.create_connection, (host, port), TIMEOUT_S)
        finally:
            self._dialling.discard(device)
        await self._loop.create_connection(
            lambda: device, sock=line, ssl=self._tls, server_hostname=host if self._tls else None
        )

    def _ramp_up(self, devices: list[SimulatedDevice], duration_s: float) -> None:
        def idle_unless_refused(duration_s: float) -> None:
            self.idle(duration_s)
            if failure := next((each.failure for each in devices if each.failure), None):
                raise failure

        for index, device in enumerate(devices):
            self._connect(device, duration_s * index / len(devices))
        idle_unless_refused(duration_s)
        if _unsettled(devices, TIMEOUT_S, idle_unless_refused):
            raise RigError(
                f"{self.plan.address} took {sum(not each.owed for each in self.devices)} of"
                f" {len(self.devices)} devices; check that it is an MQTT port, and the broker's"
                " limits on connections and open files"
            )

    def _clear_statuses(self) -> None:
        for device in self.devices:
            device.retire()
            if not device.announced:
                self._drop(device)
            elif not device.online:
                self._connect(device)
        known = [each for each in self.devices if each.announced]
        if left := _unsettled(known, TIMEOUT_S, self.idle):
            log.warning(
                f"{left} retained statuses may be left under {self.plan.prefix}/{self.name}-*;"
                " `mqrig retained` clears them"
            )


def _unsettled(devices: list[SimulatedDevice], timeout_s: float, pause: Pause) -> int:
    """How many still owe something, once nothing has moved for a while."""

    def headway() -> int:
        return -sum(each.owed for each in devices)

    wait_until(lambda: not any(each.owed for each in devices), timeout_s, pause, headway)
    return sum(each.owed > 0 for each in devices)
