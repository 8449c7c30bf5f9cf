"""Brings a board to its raw REPL, whatever it is doing."""

import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

import serial

from mqrig.boards import ports
from mqrig.boards.deploy.raw_repl import RawRepl
from mqrig.errors import RigError, on_failure
from mqrig.util import system
from mqrig.util.deadline import Deadline

ORDERLY_STOP_S = 4.0
PATIENCE_S = 6.0
FIRST_BOOT_S = 30.0

_KNOCK = b"\r\x03\r\x01"
RESET_KEYS = _KNOCK + b"import machine;machine.reset()\x04"
_RAW_PROMPT = rb"raw REPL; CTRL-B to exit\r\n>"
_ROM_WITHOUT_APP = rb"invalid header|waiting for download|flash read err"
# An app's watchdog survives Ctrl-C and cannot be stopped, only lengthened.
_LENGTHEN_WATCHDOG = b"import machine;machine.WDT(timeout=60000).feed()\x04"
_CHIP_RESET = rb"rst:0x"
_RETURNS = 4


class NoMicroPython(RigError):
    """The port opens, but no REPL answers on it."""


def halt(
    current_port: Callable[[], str],
    just_flashed: bool = False,
    connection: serial.Serial | None = None,
    boot_py_s: float | None = None,
) -> RawRepl:
    """Stop the app, and leave a fresh interpreter at the raw prompt.

    `connection` is the port, if it is open already; a failure closes it. The board's own boot.py
    is interrupted after `boot_py_s`, so it may not have mounted all that it would.

    A chip's own USB goes away under us when MicroPython takes it over from the ROM, and again and
    again when there is nothing to boot.
    """
    for _ in range(_RETURNS):
        port = current_port()
        may_return = ports.is_native_usb(port)
        try:
            repl = _Halting(port, connection or ports.open_port(port))
            with on_failure(repl.line.close):
                repl.halt(just_flashed, boot_py_s or ORDERLY_STOP_S)
                return repl
        except ports.PortGone:
            if not may_return:
                raise
        connection = None
        time.sleep(0.3)
    raise NoMicroPython(
        f"the board on {port} keeps restarting; check its power, or run `mqrig flash` if it is new"
    )


class _Halting(RawRepl):
    def halt(self, just_flashed: bool, boot_py_s: float) -> None:
        try:
            self._await_first_boot() if just_flashed else self._interrupt()
            self._freshen(boot_py_s)
        except KeyboardInterrupt:  # The app has stopped, and has turned its watchdog off.
            with suppress(OSError):
                self.line.write(RESET_KEYS)
            raise
        except NoMicroPython:
            # Linux holds up a close for 30 s over bytes that USB firmware does not take.
            with suppress(OSError), system.serial_errors():
                self.line.reset_output_buffer()
            raise
        except OSError:
            raise ports.PortGone(f"{self.port} went away; check the cable and the power") from None

    def _interrupt(self) -> None:
        # One Ctrl-C at first, since a second would cut short the node's orderly stop. The
        # watchdog is typed ahead, so that it starts the app again even if we are killed now.
        ends = b"|".join([_RAW_PROMPT, _ROM_WITHOUT_APP, _CHIP_RESET])
        self.ask(_KNOCK + _LENGTHEN_WATCHDOG, ends, ORDERLY_STOP_S)
        if re.search(_RAW_PROMPT, self.heard):
            return
        # Opening the port resets some boards, which are then deaf until MicroPython has started.
        if re.search(_CHIP_RESET, self.heard) and self._knock(PATIENCE_S):
            return
        if ports.has_reset_line(self.port):  # It is asleep, stuck or in the ROM loader.
            with ports.hold_in_reset(self.line):
                time.sleep(0.1)
        elif re.search(_ROM_WITHOUT_APP, self.heard):
            raise self._no_answer()
        if not self._knock(PATIENCE_S):
            raise self._no_answer()

    def _await_first_boot(self) -> None:
        """Ctrl-C does no harm: MicroPython makes its file system with interrupts off."""
        if not self._knock(FIRST_BOOT_S):
            raise NoMicroPython(
                f"{self.port} did not start MicroPython after flashing; let go of BOOT, press"
                " RESET and run `mqrig deploy`"
            )

    def _freshen(self, boot_py_s: float) -> None:
        """A soft reset frees the app's memory and ends its timers and threads."""
        self._lengthen_watchdog()
        rebooted = self.ask(b"\x04", rb"soft reboot.*" + _RAW_PROMPT, boot_py_s)
        if not (rebooted or self._knock(PATIENCE_S)):
            raise NoMicroPython(
                f"the boot.py of the board on {self.port} neither ends nor heeds Ctrl-C; remove"
                " it, or start afresh with `mqrig flash`"
            )
        self._lengthen_watchdog()  # boot.py has run, and may have set a short one.

    def _lengthen_watchdog(self) -> None:
        """Its answer is new each time, so all that earlier keys set off has been read after it."""
        mark = secrets.token_hex(4).encode()
        keys = b"print('%s');%s" % (mark, _LENGTHEN_WATCHDOG)
        self.ask(keys, mark + rb".*\x04>", ORDERLY_STOP_S)
        self.heard = b""

    def _knock(self, patience_s: float) -> bool:
        deadline = Deadline(patience_s)
        while not self.ask(_KNOCK, _RAW_PROMPT, 0.15):
            if deadline.passed or len(re.findall(_ROM_WITHOUT_APP, self.heard)) > 2:
                return False
        return True

    def _no_answer(self) -> NoMicroPython:
        if re.search(_ROM_WITHOUT_APP, self.heard):
            advice = "has no firmware, or waits in its loader; run `mqrig flash`, or press RESET"
        elif self.heard:
            advice = "talks, but not as MicroPython; run `mqrig flash` to put it on"
        else:
            advice = "is silent; press RESET and try again, or run `mqrig flash` if it is new"
        return NoMicroPython(f"the board on {self.port} {advice}")
