"""A wired network, in the place of the Wi-Fi station."""

import machine

from mqnode.base import Any, Settings, Steps, const, log, uptime_ms

_JOIN_MS = const(15_000)


class Ethernet:
    power_save = False

    def __init__(self, settings: Settings) -> None:
        self.station: Any = None
        self.settings = settings

    def open(self, network: Any) -> None:
        settings, phy = self.settings, getattr(network, "PHY_" + self.settings["phy"], None)
        if phy is None or not hasattr(network, "LAN"):
            raise OSError("this MicroPython has no driver for the " + settings["phy"])
        address = settings.get("phy_addr", 0)
        self.station = network.LAN(0, phy_type=phy, phy_addr=address, **_wiring(settings))

    def join(self) -> Steps:
        lan, started_ms = self.station, uptime_ms()
        if lan.active() and lan.isconnected():
            return
        if not lan.active():
            lan.active(True)
        if self.settings.get("static"):
            lan.ifconfig(tuple(self.settings["static"]))
        while not lan.isconnected():
            if uptime_ms() - started_ms > _JOIN_MS:
                raise OSError("Ethernet has no link or no address; check the cable and the pins")
            yield
        log.info("ethernet is up, address " + lan.ifconfig()[0])

    def leave(self) -> None:
        if self.station and self.station.active():
            self.station.active(False)

    def set_power_save(self, _on: bool) -> None:
        pass

    def rssi(self) -> None:
        return None


def _wiring(settings: Settings) -> dict[str, Any]:
    numbers = [name for name in settings if isinstance(settings[name], int) and name != "phy_addr"]
    pins: dict[str, Any] = {name: machine.Pin(settings[name]) for name in numbers}
    if "sck" in pins:
        bus = {name: pins.pop(name) for name in ("sck", "mosi", "miso")}
        pins.update(spi=machine.SPI(1, 20_000_000, **bus), int=pins.pop("interrupt"))
    for name, mode in (("clock_in", machine.Pin.IN), ("clock_out", machine.Pin.OUT)):
        if name in pins:
            pins.update(ref_clk=pins.pop(name), ref_clk_mode=mode)
    return pins
