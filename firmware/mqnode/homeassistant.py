"""Home Assistant's MQTT discovery: the node appears as one device, with its entities."""

import os
from binascii import crc32

import machine
from micropython import const

from mqnode import Node

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mqnode.setpoint import Setpoint

_SUBSCRIBING_MS = const(3000)


class HomeAssistant:
    """Further keywords of an entity go to Home Assistant as they are, such as `device_class`."""

    def __init__(
        self, node: Node, name: str, *, sleep_ms: int = 0, prefix: str = "homeassistant"
    ) -> None:
        """It learns how long the node sleeps. If that varies widely, give the longest."""
        from mqnode.entities import Discovery

        self._node = node
        woke = machine.reset_cause() == machine.DEEPSLEEP_RESET  # Or the app may be another.
        self._sleep_ms = max(sleep_ms, (woke and node.recall("homeassistant")) or 0)
        self._held_until_ms, self._known = 0, node.load("homeassistant")
        # A test run must leave no device behind in the user's Home Assistant.
        prefix = node.topic(prefix) if node.settings["rig"] else prefix
        self._topic = ("%s/device/%s/config" % (prefix, node.id)).encode()
        self._resend_pending = False
        message = Discovery(node, self._expiry())
        message.begin(name)
        self._keep(message.payload)
        node.subscribe(prefix + "/status", self.hear_home_assistant)
        node.on_connect(self.await_home_assistant)
        node.on_stop(self.note_sleep)

    def sensor(self, key: str, name: str, source: str = "telemetry", **options: object) -> None:
        """Shows a key of the readings, or with `source="state"` a state."""
        self._add("sensor", key, name, source, options)

    def binary_sensor(
        self, key: object, name: str, source: str = "state", **options: object
    ) -> None:
        """For an Input, or a key. Off for None, False, 0, "" and "off"; on for anything else."""
        self._add("binary_sensor", str(getattr(key, "name", key)), name, source, options)

    def switch(self, relay: object, name: str, **options: object) -> None:
        """For a Relay, or the name of a command and a state that use "on" and "off"."""
        self._add("switch", str(getattr(relay, "name", relay)), name, "state", options)

    def number(self, setpoint: "Setpoint", name: str, **options: object) -> None:
        limits = {"min": setpoint.low, "max": setpoint.high, "step": setpoint.step}
        self._add("number", setpoint.name, name, "state", limits | options)

    def announce(self) -> None:
        """Happens by itself: at each connect, for a new entity, and when Home Assistant starts."""
        self._resend_pending = False
        self._node.retain(self._topic, self._payload)
        if self._node.online:
            self.await_home_assistant()

    def await_home_assistant(self) -> None:
        """It subscribes only after it has found a new entity, and blanks one that has changed."""
        node, present = self._node, {"crc": crc32(self._payload)}
        if present != self._known and not node.settings["rig"]:
            self._known = present
            try:
                node.save("homeassistant", present)
            except OSError:  # Or a full flash would hold the readings of every wake.
                return
            node.hold_readings(_SUBSCRIBING_MS)
            self._held_until_ms = node.clock.uptime_ms() + _SUBSCRIBING_MS

    def note_sleep(self) -> None:
        """A longer sleep is announced now if no reading has gone out, else at the next wake."""
        node, before = self._node, self._expiry()
        if node.sleep_ms > self._sleep_ms * 5 // 4:
            self._sleep_ms = node.sleep_ms
            if not node.online or node.clock.uptime_ms() < self._held_until_ms:
                self._keep(self._payload.replace(before.encode(), self._expiry().encode()))
        if node.sleep_ms:
            node.remember("homeassistant", self._sleep_ms)
        if self._resend_pending:  # Its task will not run any more.
            self.announce()

    def _expiry(self) -> str:
        """Two missed wakes. JSON's texts hold no bare tab, so one marks each place for this."""
        expire_s = 5 * self._sleep_ms // 2000 + 2 * self._node.settings["loop"]["awake_budget_s"]
        return '\t"expire_after":%d,' % expire_s if self._sleep_ms else "\t"

    def _add(self, kind: str, key: str, name: str, source: str, options: dict[str, object]) -> None:
        from mqnode.entities import Discovery

        message = Discovery(self._node, self._expiry(), self._payload)
        message.add(kind, key, name, source, options)
        self._keep(message.payload)

    def _keep(self, payload: bytes) -> None:
        """Ready made: after an outage, a small heap has no room to put it together."""
        self._payload = payload
        if self._node.online:
            self._announce_in(0)  # Once for all that are being added.
        else:
            self.announce()

    def hear_home_assistant(self, _topic: str, payload: bytes, retained: bool) -> None:
        if payload == b"online" and not retained:
            self._announce_in(8 * os.urandom(1)[0])  # Spreads a fleet over 2 s.

    def _announce_in(self, delay_ms: int) -> None:
        if not self._resend_pending:
            self._resend_pending = True
            self._node.after(delay_ms, self.announce)
