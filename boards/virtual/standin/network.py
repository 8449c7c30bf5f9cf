"""`network`. The access point takes any name and password, and a cable leads to the same place."""

from standin import Any, buses, host, layout, loader, parts, radio, ram, time, waiting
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
AUTH_OPEN, AUTH_WEP, AUTH_WPA_PSK, AUTH_WPA2_PSK, AUTH_WPA_WPA2_PSK = range(5)
AUTH_WPA2_ENTERPRISE, AUTH_WPA3_PSK, AUTH_WPA2_WPA3_PSK, AUTH_WAPI_PSK, AUTH_OWE = range(5, 10)
MODE_11B, MODE_11G, MODE_11N, MODE_LR = 1, 2, 4, 8
ETH_INITIALIZED, ETH_STARTED, ETH_STOPPED, ETH_CONNECTED, ETH_DISCONNECTED, ETH_GOT_IP = range(6)
PHY_LAN8710, PHY_LAN8720, PHY_IP101, PHY_RTL8201, PHY_DP83848, PHY_KSZ8041, PHY_KSZ8081 = range(7)
PHY_KSZ8851SNL, PHY_DM9051, PHY_W5500 = range(100, 103)

PPP = loader.not_modelled("network.PPP")

_RSSI_DBM = -55
_SCAN_MS = 1560  # 120 ms on each of 13 channels.
_NO_LEASE = ("0.0.0.0",) * 4
_SYNONYMS = {
    "essid": "ssid",
    "dhcp_hostname": "hostname",
    "authmode": "security",
    "password": "key",
}

_ssid = host.octets(layout.SSID_AT, 32)  # Shared, because Wi-Fi outlasts a soft reset.
_mac = bytes(host.options["mac"])
_common: "dict[str, Any]" = {"hostname": "mpy-esp32", "country": "XX", "dns": "127.0.0.1"}
_static: "dict[int, tuple[str, ...]]" = {}
_ap_active = False
_settings: "list[dict[str, Any]]" = [
    {"mac": _mac[:5] + bytes([_mac[5] + step & 0xFF]), "channel": 1, "protocol": 7}
    for step in (0, 1, 3)
]
_settings[AP_IF].update(ssid="ESP_VIRTUAL", key="", security=AUTH_OPEN, hidden=False, max_clients=4)


def _setting(name: str, value: object) -> object:
    if value is None:
        return _common[name]
    _common[name] = value
    return None


def hostname(name: "str | None" = None) -> object:
    if name and len(name) > 32:
        raise ValueError
    return _setting("hostname", name)


def country(code: "str | None" = None) -> object:
    return _setting("country", code)


def ipconfig(name: "str | None" = None, **changes: object) -> object:
    _common.update(changes)
    return _common[name] if name else None


def phy_mode(mode: "int | None" = None) -> None:
    pass


class _Interface:
    _id = STA_IF

    def ifconfig(self, static: "tuple[str, ...] | None" = None) -> "tuple[str, ...] | None":
        if static is None:
            return _static.get(self._id) or self._lease()
        _static[self._id] = () if isinstance(static, str) else tuple(static)
        return None

    def ipconfig(self, name: "str | None" = None, **changes: Any) -> object:
        address, mask, gateway, dns = self.ifconfig() or _NO_LEASE
        if name:
            fixed = bool(_static.get(self._id))
            known = {"addr4": (address, mask), "gw4": gateway, "dhcp4": not fixed}
            return dict(known, has_dhcp4=not fixed and radio.joined())[name]
        wanted = changes.get("addr4", (address, mask))
        address, mask = (wanted.split("/")[0], mask) if isinstance(wanted, str) else wanted
        fixed = not changes.get("dhcp4")
        return self.ifconfig((address, mask, changes.get("gw4", gateway), dns) if fixed else ())

    def config(self, name: "str | None" = None, **changes: object) -> object:
        if name:
            return self._get(_SYNONYMS.get(name, name))
        for key, value in changes.items():
            self._set(_SYNONYMS.get(key, key), value)
        return None

    def _lease(self) -> "tuple[str, ...]":
        return ("127.0.0.1", "255.0.0.0", "127.0.0.1", "127.0.0.1") if radio.joined() else _NO_LEASE

    def _get(self, name: str) -> object:
        if name == "hostname":
            return hostname()
        if name not in _settings[self._id]:
            raise ValueError("unknown config param")
        return _settings[self._id][name]

    def _set(self, name: str, value: Any) -> None:
        self._get(name)
        (_common if name == "hostname" else _settings[self._id])[name] = value


class WLAN(_Interface):
    IF_STA, IF_AP = STA_IF, AP_IF
    PM_NONE, PM_PERFORMANCE, PM_POWERSAVE = range(3)
    SEC_OPEN, SEC_WEP, SEC_WPA, SEC_WPA2, SEC_WPA_WPA2, SEC_WPA2_ENT, SEC_WPA3 = range(7)
    SEC_WPA2_WPA3, PROTOCOL_DEFAULT, PROTOCOL_LR = 7, 7, 8

    def __init__(self, interface: int = STA_IF) -> None:
        if interface not in (STA_IF, AP_IF):
            raise ValueError("invalid WLAN interface identifier")
        if not (ram.holds("wifi") or ram.take("wifi", ram.WIFI)):
            raise OSError("WiFi Out of Memory")
        self._id = interface

    def active(self, on: "bool | None" = None) -> bool:
        global _ap_active
        if self._id == AP_IF:
            _ap_active = _ap_active if on is None else bool(on)
            return _ap_active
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
        if ssid:
            name = memoryview(ssid.encode() if isinstance(ssid, str) else ssid)[: len(_ssid)]
            memoryview(_ssid)[: len(name)] = name
            chip.wifi_ssid_bytes = len(name)
        radio.leave()
        radio.join()

    def disconnect(self) -> None:
        _require_active()
        radio.leave()

    def isconnected(self) -> bool:
        waiting.raise_if_interrupted()
        return self._id == STA_IF and (radio.joined() or radio.leaving())

    def status(self, name: "str | None" = None) -> Any:
        if self._id == AP_IF:
            return [] if name == "stations" else None
        if name is None:
            return radio.status()
        if name != "rssi":
            raise ValueError("unknown status param")
        if not radio.joined():
            raise OSError("Wifi Not Connected")
        return _RSSI_DBM

    def scan(self) -> "list[tuple[bytes, bytes, int, int, int, bool]]":
        if not chip.wifi_active:
            raise OSError("STA must be active")
        time.sleep_ms(_SCAN_MS)
        return [
            (ssid.encode(), b"\x02\0\0\0\0" + bytes([index]), 1, rssi, security, False)
            for index, (ssid, rssi, security) in enumerate(parts.ask("scan"))
        ]

    def _lease(self) -> "tuple[str, ...]":
        if self._id == AP_IF:
            return ("192.168.4.1", "255.255.255.0", "192.168.4.1", "0.0.0.0")
        return super()._lease()

    def _get(self, name: str) -> object:
        if name == "pm":
            return self.PM_NONE if chip.wifi_always_on else self.PM_PERFORMANCE
        if name == "reconnects":
            return 0 if chip.wifi_single_try else -1
        if name == "txpower":
            return radio.txpower_dbm()
        if name == "ssid" and self._id == STA_IF:
            return _ssid[: chip.wifi_ssid_bytes].decode()
        return super()._get(name)

    def _set(self, name: str, value: Any) -> None:
        if name == "pm":
            chip.wifi_always_on = int(value == self.PM_NONE)
        elif name == "reconnects":
            chip.wifi_single_try = int(value == 0)
        elif name == "txpower":
            chip.txpower_quarters = int(value * 4)
        else:
            super()._set(name, value)


class LAN(_Interface):
    _id = 2

    def __init__(self, id: int = 0, spi: object = None, **wiring: object) -> None:
        if spi is not None and type(spi) is not buses.SPI:
            raise ValueError("expecting a SPI object")

    def active(self, on: "bool | None" = None) -> bool:
        if on is not None and bool(on) != bool(chip.lan_active):
            chip.lan_active = chip.wifi_always_on = int(bool(on))
            radio.join() if on else radio.leave()
        return bool(chip.lan_active)

    def isconnected(self) -> bool:
        waiting.raise_if_interrupted()
        return self.active() and radio.joined()

    def status(self) -> int:
        if not self.active():
            return ETH_INITIALIZED
        return ETH_GOT_IP if radio.joined() else ETH_STARTED


def _require_active() -> None:
    if not chip.wifi_active:
        raise OSError("Wifi Not Started")
