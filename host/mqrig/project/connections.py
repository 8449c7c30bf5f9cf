"""The networks and brokers of node.json."""

import dataclasses
import zlib
from typing import Any

from mqrig.mqtt.address import BrokerAddress
from mqrig.project.azure import signed
from mqrig.settings import Settings
from mqrig.settings.broker import Endpoint
from mqrig.settings.network import StaticAddress, WifiNetwork

Files = dict[str, bytes]
_RARE = {"client_id", "retain", "retain_gap_ms"}


def connections(
    settings: Settings, address: BrokerAddress, rehearsal: bool
) -> tuple[dict[str, Any], Files]:
    """Their keys, and the certificates that those name. A rehearsal has no other broker."""
    first, certificates = _broker(signed(address, settings.id), "")
    brokers = [first]
    for number, other in enumerate([] if rehearsal else settings.broker.fallback, 1):
        assert other.address is not None
        username = other.address.username or settings.broker.rules.username
        username = username.replace("{host}", other.address.host)
        spare = dataclasses.replace(
            other.address, username=username or None, devices_only=address.devices_only
        )
        broker, files = _broker(signed(spare, settings.id), f"{number}-")
        brokers.append(broker)
        certificates |= files
    wifi, ethernet = settings.wifi, settings.ethernet
    networks = [_wifi(each) for each in ([wifi, *wifi.fallback] if wifi else [])]
    tuning = settings.broker.model_dump(
        exclude={*Endpoint.model_fields, "preset", "fallback", *_RARE}
    )
    rare = settings.broker.model_dump(include=_RARE, exclude_defaults=True)
    config = {"wifi": networks[0] if networks else None, "broker": first | tuning | rare}
    if ethernet:
        wiring = ethernet.model_dump(exclude={"static"}, exclude_none=True)
        networks.insert(0, wiring | {"static": _static(ethernet.static)})
        config["ethernet"] = networks[0]
    if len(networks) > 1 or len(brokers) > 1:
        # The board keeps its last good choice by number, which means nothing in other lists.
        places = [each.get("ssid") for each in networks], [(b["host"], b["port"]) for b in brokers]
        lists = f"{zlib.crc32(repr(places).encode()):08x}"
        # The first is the one under `broker`, where a deploy may put the board's own login.
        config["fallback"] = {"networks": networks, "brokers": [{}, *brokers[1:]], "lists": lists}
    return config, certificates


def _broker(address: BrokerAddress, mark: str) -> tuple[dict[str, Any], Files]:
    files = {}
    if address.tls:
        from mqrig.project.certificates import board_certificates  # Slow to load.

        files = board_certificates(address)
    return {
        "host": address.host,
        "port": address.port,
        "tls": address.tls,
        "username": address.username,
        "password": address.password,
        "ca": [mark + name for name in files if name.startswith("ca-")],
        "cert": next((mark + name for name in files if name.startswith("cert.")), None),
        "key": mark + "key.der" if "key.der" in files else None,
    }, {mark + name: content for name, content in files.items()}


def _wifi(wifi: WifiNetwork) -> dict[str, Any]:
    return {
        "ssid": wifi.ssid,
        "password": wifi.password.get_secret_value() if wifi.password else None,
        "power_save": wifi.power_save,
        "static": _static(wifi.static),
        **({"txpower_dbm": wifi.txpower_dbm} if wifi.txpower_dbm else {}),
    }


def _static(fixed: StaticAddress | None) -> list[str] | None:
    if fixed is None:
        return None
    parts = (fixed.address.ip, fixed.address.netmask, fixed.gateway, fixed.dns or fixed.gateway)
    return [str(part) for part in parts]
