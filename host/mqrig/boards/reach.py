"""The address at which a real board reaches this computer."""

import logging
import os
import socket
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface

from mqrig.boards.deploy.cable import Cable
from mqrig.errors import RigError, UsageError
from mqrig.settings import Wifi

log = logging.getLogger(__name__)

VARIABLE = "MQRIG_HOST_ADDRESS"
JOIN_S = 20
_LOW_POWER_DBM = 8.5  # Many cheap boards join no network at full power.
_NOT_FOUND = (201, 210, 211, 212)
_WIFI_CAUSES = {
    201: "no such network; check ssid, and that it is on 2.4 GHz",
    202: "wrong password; check it in node.toml",
}


@dataclass(frozen=True)
class HostAddress:
    dialled: str
    listening: str
    """Differs from `dialled` behind NAT."""


def given_host_address() -> HostAddress | None:
    """From MQRIG_HOST_ADDRESS, which is `dialled` or `dialled,listening`."""
    if not (value := os.environ.get(VARIABLE)):
        return None
    dialled, _, listening = (part.strip() for part in value.partition(","))
    address = HostAddress(dialled, listening or dialled)
    try:
        socket.create_server((str(IPv4Address(address.listening)), 0)).close()
    except (OSError, ValueError):
        raise UsageError(
            f"{VARIABLE}: {address.listening} is not an IPv4 address of this computer; behind NAT,"
            " write <address that the board dials>,<address to listen on>"
        ) from None
    if not dialled:
        raise UsageError(f"{VARIABLE}: the address that the board dials is missing")
    return address


def find_host_address(cable: Cable, wifi: Wifi) -> tuple[HostAddress, float | None]:
    """Our end of the route to a halted board, which is right with VPNs and several interfaces.

    With it comes the power at which the board joined, if that was not the usual one.
    """
    board, txpower_dbm = (wifi.static.address, None) if wifi.static else _join(cable, wifi)
    remedy = f"join {wifi.ssid} too, or set {VARIABLE}"
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((str(board.ip), 9))  # Picks a route; no packet is sent.
            own = probe.getsockname()[0]
    except OSError:
        raise RigError(f"this computer has no route to the board at {board.ip}; {remedy}") from None
    if IPv4Address(own) not in board.network:
        log.warning("The board (%s) may not reach this computer (%s); %s", board, own, remedy)
    return HostAddress(own, own), txpower_dbm


def _join(cable: Cable, wifi: Wifi) -> tuple[IPv4Interface, float | None]:
    password = wifi.password.get_secret_value() if wifi.password else ""
    for txpower_dbm in [wifi.txpower_dbm] if wifi.txpower_dbm else [None, _LOW_POWER_DBM]:
        status, address = cable.ask("join", wifi.ssid, password, JOIN_S, txpower_dbm)
        if address or status in _NOT_FOUND:
            break
    if address is None:
        cause = _WIFI_CAUSES.get(status, f"no address in {JOIN_S} s; check the password")
        raise RigError(f"the board on {cable.port} cannot join {wifi.ssid}: {cause}")
    return IPv4Interface("/".join(address)), txpower_dbm
