"""The Wi-Fi station."""

import network
from micropython import const

from mqnode import log
from mqnode.uptime import uptime_ms

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

    from mqnode.settings import Settings

_JOINS_PER_RESTART = const(4)
_VERDICT_MS = const(6000)
_LEAVING_MS = const(500)


class Wifi:
    def __init__(self, settings: "Settings", hostname: str) -> None:
        self.station: Any = None  # Made at the first join, so that a wake can leave the radio off.
        self.power_save = bool(settings.get("power_save"))
        self._settings = settings
        self._hostname = hostname
        self._failed_joins = self._stale_until_ms = 0

    def join(self) -> "Generator[None]":
        if self.station is None:
            network.hostname(self._hostname[:32].replace("_", "-"))
            self.station = network.WLAN(network.STA_IF)
        station, ssid = self.station, self._settings["ssid"]
        # Wi-Fi survives a soft reset, perhaps on the network of older settings.
        if not (self._joined() and station.config("ssid") == ssid):
            log.info("wifi joining " + ssid)
            self._start(ssid)
            started_ms = uptime_ms()
            while not self._joined():
                # One failed try is common, and the status may be left from an earlier join.
                if uptime_ms() - started_ms > _VERDICT_MS and 201 <= station.status() <= 212:
                    from mqnode.explain import wifi_failure

                    raise OSError(wifi_failure(station.status()))
                yield
            log.info("wifi joined, address " + station.ifconfig()[0])
        self._failed_joins = 0
        self.set_power_save(self.power_save)

    def leave(self) -> None:
        if self.station and self.station.active():
            if self.station.isconnected():
                self._stale_until_ms = uptime_ms() + _LEAVING_MS
            self.station.disconnect()

    def set_power_save(self, on: bool) -> None:
        self.power_save = on
        self.station.config(pm=self.station.PM_PERFORMANCE if on else self.station.PM_NONE)

    def rssi(self) -> int | None:
        try:
            return int(self.station.status("rssi")) if self.station else None
        except OSError:
            return None

    def _joined(self) -> bool:
        """`isconnected` stays true for a moment after `disconnect`."""
        if not self.station.isconnected():
            self._stale_until_ms = 0
            return False
        return uptime_ms() >= self._stale_until_ms

    def _start(self, ssid: str) -> None:
        self.leave()  # Connecting while the driver is still trying raises.
        self._failed_joins += 1
        if self._failed_joins % _JOINS_PER_RESTART == 0:
            self.station.active(False)
        self.station.active(True)
        if self._settings.get("static"):
            self.station.ifconfig(tuple(self._settings["static"]))
        self.station.connect(ssid, self._settings.get("password") or "")
