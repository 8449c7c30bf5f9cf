"""Whichever network the app names, it joins the rig's."""

from time import ticks_diff, ticks_ms

import network

from mqtap import rig
from mqtap.base import Any, const

_PATIENCE_MS = const(1000)  # An app that waits so long for a network will not join one itself.
_SEEN_WITHIN_MS = const(25)

_network: Any = network
times: "dict[str, float]" = {}  # Joining and name lookup, until a connection takes them over.
_asked = False  # Whether the app has seen to a network itself.
_joining_since: Any = None
_unjoined_at: Any = None  # While it joins, the last look that found none; before, the first.


def install_wifi() -> None:
    wired = {"LAN": _lan} if hasattr(network, "LAN") else {}
    rig.replace("network", network, WLAN=WLAN, **wired)


def station() -> Any:
    return _network.WLAN(_network.STA_IF)


def saves_power() -> bool:
    radio = station()
    return bool(radio.isconnected() and radio.config("pm") != radio.PM_NONE)


def join() -> None:
    ours, radio = rig.settings["wifi"], station()
    if ours["static"]:
        radio.ifconfig(tuple(ours["static"]))
    if ours.get("txpower_dbm"):
        radio.config(txpower=ours["txpower_dbm"])
    radio.connect(ours["ssid"], ours["password"])


def is_joined(patience_ms: int = 0) -> bool:
    """Joins for an app that has waited so long without. A lookup or connection cannot wait.

    Asks the radio once. The join ended between two looks, and may be far shorter than this.
    """
    global _joining_since, _unjoined_at
    joined, now = bool(station().isconnected()), ticks_ms()
    if _joining_since is not None:
        if joined:
            took_ms, _joining_since = ticks_diff(now, _joining_since), None
            is_seen = ticks_diff(now, _unjoined_at) <= max(_SEEN_WITHIN_MS, took_ms // 10)
            times["wifi" if is_seen else "wifi_at_most"] = took_ms
        _unjoined_at = now
    elif not (joined or _asked) and rig.settings["wifi"]:
        _unjoined_at = _unjoined_at or now
        if ticks_diff(now, _unjoined_at) >= patience_ms:
            from mqtap import unasked

            unasked.join()
            return is_joined()
    return joined


def _lan(*arguments: object, **options: object) -> object:
    global _asked
    _asked = True
    return _network.LAN(*arguments, **options)


class WLAN(_network.WLAN):  # type: ignore[misc]
    def __init__(self, interface: int = network.STA_IF) -> None:
        super().__init__(interface)
        self._led = interface == network.STA_IF and bool(rig.settings["wifi"])

    def status(self, *name: str) -> object:
        self.isconnected()
        return super().status(*name)

    def connect(self, ssid: object = "", *arguments: object, **options: object) -> None:
        global _asked, _joining_since, _unjoined_at
        rig.say("facts", ssid=ssid)
        _asked = True
        _joining_since = _unjoined_at = ticks_ms()
        if self._led:
            join()
        else:
            super().connect(ssid, *arguments, **options)

    def isconnected(self) -> bool:
        return is_joined(_PATIENCE_MS) if self._led else bool(super().isconnected())

    def ifconfig(self, *fixed: object) -> object:
        """An address from the app's own network is of no use on the rig's."""
        return None if fixed and self._led else super().ifconfig(*fixed)

    def ipconfig(self, *names: object, **fixed: object) -> object:
        return None if fixed and self._led else super().ipconfig(*names, **fixed)

    def config(self, *names: object, **changes: object) -> object:
        answer = super().config(*names, **changes)
        if "pm" in changes:
            rig.say("facts", power_save=saves_power())
        return answer

    def scan(self) -> list[Any]:
        from mqtap import unasked

        return unasked.networks() + list(super().scan())
