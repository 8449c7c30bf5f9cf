"""`mqrig doctor`"""

from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from mqrig.bench.doctor import machine
from mqrig.bench.doctor.broker import check_broker
from mqrig.bench.doctor.checks import Check
from mqrig.cli.options import JsonOutput
from mqrig.cli.output import out
from mqrig.cli.target import FleetOptions
from mqrig.errors import CheckFailed, UsageError
from mqrig.project.app import default_app
from mqrig.settings import DEFAULT_FILE
from mqrig.util import paths
from mqrig.util.text import counted, printable

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}


def command(where: FleetOptions, output: JsonOutput, port: str | None = None) -> None:
    """Check tools, ports, settings and the way to the broker, before you flash.

    It uses a client id of its own, and leaves a live node's status alone.

    Example: mqrig doctor --config node.toml
    """
    checks = []
    for check in _checks(where, port):
        checks.append(check)
        if output.wants_text:
            _show(check)
    output.write({"checks": [each._asdict() for each in checks]})
    if failed := [check.name for check in checks if check.state == "fail"]:
        raise CheckFailed(f"{counted(len(failed), 'check')} failed: {', '.join(failed)}")


def _checks(where: FleetOptions, port: str | None) -> Iterator[Check]:
    settings = where.settings
    address = settings.broker_address(where.override)
    if address and address.websocket:
        raise UsageError("--broker: a board has no WebSocket; use mqtt:// or mqtts://")
    yield from machine.check_tools()
    yield from machine.check_ports(port)
    yield from machine.check_settings(settings, where.config or DEFAULT_FILE)
    if (app := where.app or default_app()) != paths.DEFAULT_APP:
        yield machine.check_app(app, settings)
    if address:
        yield from check_broker(address, settings)
    else:
        yield Check("broker", "skip", "none is set; give --broker URL")


def _show(check: Check) -> None:
    state = Text(f"{check.state:<6}", _STYLES[check.state])
    label = Text.assemble(state, f"{check.name:<13}")
    detail = "\n".join(map(printable, check.detail.split("\n")))
    if not out.is_terminal:
        print(label.plain + detail)
        return
    row = Table.grid()
    row.add_column(no_wrap=True)
    row.add_column(overflow="fold")
    row.add_row(label, Text(detail))
    out.print(row)
