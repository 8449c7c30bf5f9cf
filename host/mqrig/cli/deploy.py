"""`mqrig deploy`"""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from mqrig.boards.deploy.cable import Cable
from mqrig.boards.diagnosis import Diagnoser
from mqrig.cli.output import show_error
from mqrig.cli.provision import BoardOptions, provision
from mqrig.cli.screen import Screen
from mqrig.errors import MqrigError, UsageError
from mqrig.project.app import default_app

log = logging.getLogger(__name__)


def command(
    boards: BoardOptions,
    reload: bool = False,
    monitor: bool = False,
    replace_login: bool = False,
) -> None:
    """Copy what changed of library, app and settings to a board that runs MicroPython.

    The board keeps its old app until the new one is complete, and gets it back if the new one
    crashes at start.

    Example: mqrig deploy --reload --monitor
    """
    if (reload or monitor) and boards.is_batch:
        raise UsageError("--reload and --monitor are for one board; name it with --port")
    with ExitStack() as stack:
        cable, screen = None, Screen()
        if monitor:
            stack.enter_context(screen)
            boards.port = [boards.only_port]
            cable, diagnoser = stack.enter_context(closing(Cable(boards.only_port))), Diagnoser()
            cable.log.follow(lambda line: screen.show(*diagnoser.read(line)))
        deploy = partial(provision, boards, None, replace_login, cable)
        if reload:
            _follow_saves(deploy, boards.app or default_app(), boards.config)
            return
        deploy()
        with suppress(KeyboardInterrupt):
            while monitor and screen.is_working:
                time.sleep(1)


def _follow_saves(deploy: Callable[[], None], app: Path, config: Path | None) -> None:
    from mqrig.project.watch import watch_saves

    if not app.exists():
        raise UsageError(f"there is no {app} to watch")
    with suppress(KeyboardInterrupt), closing(watch_saves(app, config)) as saves:
        for _ in filter(None, saves):
            try:
                deploy()
            except MqrigError as error:
                show_error(error)
            log.info("Waiting for a save; Ctrl-C ends")
