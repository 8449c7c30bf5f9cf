"""`network` with one station interface. The access point takes any name and password."""

from standin import host, layout, radio
from standin.host import chip

STA_IF, AP_IF = 0, 1
STAT_IDLE = radio.STAT_IDLE
STAT_CONNECTING = radio.STAT_CONNECTING
STAT_GOT_IP = layout.STAT_GOT_IP
STAT_BEACON_TIMEOUT = radio.STAT_BEACON_TIMEOUT
STAT_NO_AP_FOUND = layout.STAT_NO_AP_FOUND
STAT_WRONG_PASSWORD = layout.STAT_WRONG_PASSWORD
STAT_ASSOC_FAIL = STAT_CONNECT_FAIL = 203
STAT_HANDSHAKE_TIMEOUT = 204
STAT_NO_AP_FOUND_W_COMPATIBLE_SECURITY = 210
STAT_NO_AP_FOUND_IN_AUTHMODE_THRESHOLD = 211
STAT_NO_AP_FOUND_IN_RSSI_THRESHOLD = 212

_RSSI_DBM = -55
_LEASE = ("127.0.0.1", "255.0.0.0", "127.0.0.1", "127.0.0.1")
_ssid = host.octets(layout.SSID_AT, 32)  # Shared, because Wi-Fi outlasts a soft reset.
_config: "dict[str, object]" = {
    "hostname": "mpy-esp32",
    "mac": bytes(host.options["unique_id"]),
    "channel": 1,
    "txpower": 20,
}


def hostname(name: "str | None" = None) -> object:
    if name is None:
        return _config["hostname"]
    if len(name) > 32:
        raise ValueError
    _config["hostname"] = name
    return None


class WLAN:
    IF_STA, IF_AP = STA_IF, AP_IF
    PM_NONE, PM_PERFORMANCE, PM_POWERSAVE = range(3)
    _static: "tuple[str, ...] | None" = None

    def __init__(self, interface: int = STA_IF) -> None:
        if interface != STA_IF:
            raise OSError("the virtual board has no access point mode")

    def active(self, on: "bool | None" = None) -> bool:
        if on is not None:
            chip.wifi_active = int(bool(on))
            if not on:
                radio.leave()
        return bool(chip.wifi_active)

    def connect(self, ssid: str = "", key: "str | None" = None, *, bssid: object = None) -> None:
        _require_active()
        status = radio.status()
        retrying = status < STAT_IDLE and not chip.wifi_single_try
        if status == STAT_CONNECTING or retrying:
            raise OSError("Wifi Internal Error")
        name = memoryview(ssid.encode() if isinstance(ssid, str) else ssid)[: len(_ssid)]
        memoryview(_ssid)[: len(name)] = name
        chip.wifi_ssid_bytes = len(name)
        radio.leave()
        radio.join()

    def disconnect(self) -> None:
        _require_active()
        radio.leave()

    def isconnected(self) -> bool:
        return radio.joined() or radio.leaving()

    def status(self, name: "str | None" = None) -> int:
        if name is None:
            return radio.status()
        if name != "rssi":
            raise ValueError("unknown status param")
        if not radio.joined():
            raise OSError("Wifi Not Connected")
        return _RSSI_DBM

    def ifconfig(self, static: "tuple[str, ...] | None" = None) -> "tuple[str, ...] | None":
        if static is None:
            return WLAN._static or (_LEASE if radio.joined() else ("0.0.0.0",) * 4)
        WLAN._static = None if isinstance(static, str) else tuple(static)
        return None

    def config(self, name: "str | None" = None, **changes: int) -> object:
        _config["ssid"] = _ssid[: chip.wifi_ssid_bytes].decode()
        _config["pm"] = self.PM_NONE if chip.wifi_always_on else self.PM_PERFORMANCE
        _config["reconnects"] = 0 if chip.wifi_single_try else -1
        for key in [name] if name else changes:
            if key not in _config:
                raise ValueError("unknown config param")
        _config.update(changes)
        chip.wifi_always_on = int(_config["pm"] == self.PM_NONE)
        chip.wifi_single_try = int(_config["reconnects"] == 0)
        return _config[name] if name else None


def _require_active() -> None:
    if not chip.wifi_active:
        raise OSError("Wifi Not Started")
