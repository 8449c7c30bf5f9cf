"""`mqrig repl`"""

import logging
import sys
import threading
import time
from contextlib import closing, suppress

from mqrig.boards import ports
from mqrig.errors import RigError, UsageError

log = logging.getLogger(__name__)


def command(port: str | None = None) -> None:
    """Type Python at a board's prompt. The app runs on until you stop it with Ctrl-C.

    Example: mqrig repl --port /dev/ttyUSB0
    """
    from serial.tools.miniterm import Miniterm

    from mqrig.boards.serial import restore_if_on_loan

    if not sys.stdin.isatty():
        raise UsageError("this needs a terminal; for a script, use `mpremote exec` or `run`")
    port = ports.find_port(port)
    restore_if_on_loan(port)
    failures: list[object] = []
    threading.excepthook = failures.append  # Miniterm's threads raise when the port goes away.
    with ports.lock_port(port), closing(ports.open_port(port)) as line:
        log.info("On %s. Ctrl-C stops the app, Ctrl-D starts it again, Ctrl-] leaves.", port)
        terminal = Miniterm(line, filters=["direct"])
        terminal.set_rx_encoding("utf-8")
        terminal.set_tx_encoding("utf-8")
        line.write(b"\x02")  # Shows the prompt, if the board is at one.
        terminal.start()
        try:
            with suppress(KeyboardInterrupt):
                while terminal.alive:
                    time.sleep(0.05)
        finally:
            terminal.stop()
            terminal.console.cancel()
            terminal.join()
            terminal.console.cleanup()
    if failures:
        raise RigError(f"{port} went away; a reset or deep sleep does that to a chip's own USB")
