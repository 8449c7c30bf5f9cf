"""Checks that need no broker: tools, ports, settings and the app."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

from serial.tools.list_ports import comports

from mqrig.bench.doctor.checks import Check
from mqrig.boards.ports import device_name, explain_open_error, find_ports, is_locked
from mqrig.errors import MqrigError
from mqrig.project.app import read_app
from mqrig.project.hosted import check_fits_broker
from mqrig.settings import Settings
from mqrig.util import programs, system
from mqrig.util.text import counted


def check_tools() -> Iterator[Check]:
    """What is missing is fetched into the cache, as the first rehearsal would do."""
    packages = (f"{name} {version(name)}" for name in ("esptool", "mpy-cross"))
    yield Check("flash tools", "ok", ", ".join(packages))
    yield _program("micropython", programs.micropython)
    yield _program("mosquitto", programs.mosquitto)


def check_ports(port: str | None) -> Iterator[Check]:
    """No port is opened, since that resets some boards."""
    try:
        ports = [port] if port else find_ports()
    except MqrigError as error:
        yield Check("port", "warn", str(error))
    else:
        yield from map(_port, ports)


def check_settings(settings: Settings, file: Path) -> Iterator[Check]:
    if not file.exists():
        yield Check("settings", "warn", f"there is no {file}; `mqrig init` writes one")
        return
    worries = list(_worries(settings))
    yield from (Check("settings", "warn", f"{file}: {worry}") for worry in worries)
    if not worries:
        yield Check("settings", "ok", f"{file}, node id {settings.id or 'from the MAC address'}")


def check_app(path: Path, settings: Settings) -> Check:
    try:
        app = read_app(path)
        if app.uses_mqnode:
            check_fits_broker(app, settings)
    except MqrigError as error:
        return Check("app", "fail", str(error))
    if missing := app.missing_imports:
        places = ", ".join(f"{module} ({place})" for module, place in missing.items())
        remedy = "put each in lib/, or name its package in mip.txt"
        return Check("app", "fail", f"a board has no module {places}; {remedy}")
    return Check("app", "ok", f"{path} compiles ({counted(len(app.files), 'file')})")


def _program(name: str, find: Callable[[], tuple[str, ...]]) -> Check:
    try:
        found = programs.version(name, find())
    except (MqrigError, OSError) as error:
        return Check(name, "warn", f"{error} (rehearsals and tests need it; flashing does not)")
    if found:
        return Check(name, "ok", found)
    return Check(name, "warn", "it does not start; delete mqrig's cache folder, or reinstall it")


def _port(port: str) -> Check:
    if "://" in port:
        return Check("port", "skip", f"{port} is a URL, which only opening it would test")
    # On Windows, even `stat` opens a port.
    listed = device_name(port) in (each.device for each in comports())
    try:
        if not listed and not stat.S_ISCHR(os.stat(port).st_mode):
            return Check(
                "port", "fail", f"{port} is not a serial port; leave out --port to find one"
            )
        if not system.may_open_serial(port):
            raise PermissionError(errno.EACCES, port)
    except OSError as error:
        return Check("port", "fail", str(explain_open_error(port, error)))
    if is_locked(port):
        return Check("port", "warn", f"{port} is in use by another mqrig run; wait for it to end")
    return Check("port", "ok", port)


def _worries(settings: Settings) -> Iterator[str]:
    if settings.wifi is None and settings.ethernet is None:
        yield "no [wifi], so the app must bring the network up itself"
    address = settings.broker.address
    if address is None:
        yield "no url under [broker]; a board needs one"
        return
    if address.is_loopback:
        yield f"to a board, {address.host} is the board itself; use this machine's network address"
    if address.password and not address.username:
        yield "the broker's password is not sent without a username; add one"
    elif address.password and not address.tls:
        yield "the broker's password travels unencrypted; use mqtts:// outside a trusted network"
