"""`mqrig run`."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mqrig.boards.log import LogLine
from mqrig.cli.options import BrokerUrl, Config
from mqrig.cli.output import LEVEL_STYLES, out
from mqrig.errors import CheckFailed


def command(
    app: Annotated[Path, Argument(metavar="APP", help="A file, or a folder with a main.py.")],
    config: Config = None,
    broker: BrokerUrl = None,
    node_id: Annotated[
        str | None, Option("--id", metavar="ID", help="Run under this id, on any broker.")
    ] = None,
    flash: Annotated[
        Path | None, Option(metavar="FOLDER", help="Keep the board's files here between runs.")
    ] = None,
    blank: Annotated[
        bool, Option("--blank", help="Erase the board's files first, unsent readings included.")
    ] = False,
) -> None:
    """Run an app on the virtual board and print its log. Ctrl-C stops it in good order.

    It uses the settings' broker only if that is on loopback, and otherwise a private one.

    Example: mqrig run main.py --config node.toml
    """
    from mqrig.rehearsal import rehearse

    with rehearse(app, config, broker=broker, node_id=node_id, flash=flash, blank=blank) as run:
        with suppress(KeyboardInterrupt):
            _show(run.follow())
        failed = run.board.app_failed
        _show(run.stop())
    if failed:
        raise CheckFailed("the app ended with an exception; see the log above")


def _show(lines: Iterable[LogLine]) -> None:
    for line in lines:
        out.print(line.text, style=LEVEL_STYLES.get(line.level or ""), soft_wrap=True)
