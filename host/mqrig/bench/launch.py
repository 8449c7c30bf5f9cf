"""Decides how an app starts under the rig: at which broker port, and with how much of the tap."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mqrig.bench import guesses
from mqrig.brokers.choice import Broker
from mqrig.project.app import App
from mqrig.project.bundle import Deployment
from mqrig.settings import Settings

_DIALLING = {"socket", "usocket", "umqtt"}
_POLLING = {"select", "uselect", "asyncio", "uasyncio", "aioespnow"}
_FETCHING = {"requests", "urequests", "mip", "ntptime"}


@dataclass(frozen=True)
class Launcher:
    broker: Broker
    port_for: Callable[[str], int]
    """Opens the board's way to a private broker's port for a scheme."""
    mount: str
    """Goes before each topic that the app names."""
    own: str
    """A topic with this in it can be no live device's, and stays where it is."""
    measured: bool
    """For a test run, and not for `mqrig run`."""

    def deployment(
        self, app: App, settings: Settings, tls: bool | None = None, opened: bool = False
    ) -> Deployment:
        """`tls` overrides the settings' scheme. An `opened` board limits the hosts by itself."""
        address = self.broker.address
        if tls:
            address = self.broker.address_for("mqtts")
        elif tls is None and app.uses_mqnode:  # Any other app asks the tap for TLS itself.
            address = self.broker.address_like(settings)
        tap = self._beside_mqnode(app, opened) if app.uses_mqnode else self._whole_tap(app)
        if tap is not None and (not app.uses_mqnode or {"sockets", "offline"} & set(tap["parts"])):
            tap |= guesses.for_the_tap(app, visits=self.measured)
        return Deployment(app, settings, address, self.measured, tap, app.uses_mqnode)

    def _whole_tap(self, app: App) -> dict[str, Any]:
        timing = (
            ["holders", "timers"] if "Timer" in app.source or app.missing_imports else ["holders"]
        )
        return {
            "parts": _sockets(app) + timing * self.measured,
            "mount": self.mount,
            "tls_port": self._port("mqtts"),
            "probes": self.measured,
        }

    def _beside_mqnode(self, app: App, opened: bool) -> dict[str, Any] | None:
        """As much of the tap as keeps the app from the world outside; for most, none of it."""
        parts = ["mounting"] if self.mount else []
        tap: dict[str, Any] = {"parts": parts, "mount": self.mount, "own": self.own}
        if not opened and dials(app):
            parts += _sockets(app)
            tap.update(probes=False, plain_port=self._port("mqtt"), tls_port=self._port("mqtts"))
        elif not opened and _FETCHING.intersection(app.imports or ()):
            parts.append("offline")
        return tap if parts else None

    def _port(self, scheme: str) -> int | None:
        return self.port_for(scheme) if self.broker.private else None


def _sockets(app: App) -> list[str]:
    polls = app.imports is None or app.imports & _POLLING or app.missing_imports
    return ["sockets", "polling"] if polls else ["sockets"]


def dials(app: App) -> bool:
    """Whether it may have an MQTT connection that is not mqnode's."""
    if not app.uses_mqnode or app.imports is None or app.imports & _DIALLING:
        return True
    # An image of the user's own may have any client frozen into it.
    return bool(app.missing_imports) or "open_connection" in app.source
