"""Brings a board to its raw REPL, whatever it is doing. mpremote alone gives up or hangs."""

import errno
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import serial

from mqrig.boards import ports
from mqrig.errors import RigError

ORDERLY_STOP_S = 4.0
PATIENCE_S = 6.0

_RAW_PROMPT = rb"raw REPL; CTRL-B to exit\r\n>"
_ROM_WITHOUT_APP = rb"invalid header|waiting for download|flash read err"
# An app's watchdog survives Ctrl-C and cannot be stopped, only lengthened.
_LENGTHEN_WATCHDOG = b"import machine;machine.WDT(timeout=60000).feed()\x04"


class NoMicroPython(RigError):
    """The port opens, but no REPL answers on it."""


def halt(port: str, just_flashed: bool = False) -> None:
    """Stop the app, and leave a fresh interpreter at the raw prompt."""
    with closing(_Line(port)) as line:
        try:
            if just_flashed:
                line.await_first_boot()
            else:
                line.interrupt()
            line.freshen()
        except OSError:
            raise RigError(f"{port} went away; check the cable and the power supply") from None


@contextmanager
def held_in_reset(port: str) -> Iterator[None]:
    with closing(_Line(port)) as line, line.held_in_reset():
        yield


class _Line:
    def __init__(self, port: str) -> None:
        self._port = port
        self._serial = _open(port)
        self._heard = b""

    def close(self) -> None:
        self._serial.close()

    @contextmanager
    def held_in_reset(self) -> Iterator[None]:
        self._serial.dtr = False  # That leaves RTS alone asserted, which pulls EN low.
        try:
            yield
        finally:
            self._serial.rts = False

    def interrupt(self) -> None:
        self._serial.reset_input_buffer()
        # One Ctrl-C at first, since a second would cut short the node's orderly stop.
        self._ask(b"\r\x03\r\x01", _RAW_PROMPT + b"|" + _ROM_WITHOUT_APP, ORDERLY_STOP_S)
        if re.search(_RAW_PROMPT, self._heard):
            return
        if ports.has_reset_line(self._port):  # It is asleep, stuck or in the ROM loader.
            with self.held_in_reset():
                time.sleep(0.1)
        elif re.search(_ROM_WITHOUT_APP, self._heard):
            raise self._no_answer()
        self._knock(PATIENCE_S)

    def await_first_boot(self) -> None:
        """Without Ctrl-C, which could interrupt the making of the file system."""
        for _ in range(int(PATIENCE_S * 10)):
            if self._ask(b"\r\x01", _RAW_PROMPT, 0.5):
                return
        raise NoMicroPython(
            f"{self._port} did not start MicroPython after flashing; let go of BOOT, press RESET"
            " and run `mqrig deploy`"
        )

    def freshen(self) -> None:
        """A soft reset frees the app's memory and ends its timers and threads."""
        self._ask(_LENGTHEN_WATCHDOG, rb"\x04>", ORDERLY_STOP_S)
        if not self._ask(b"\x04", rb"soft reboot.*" + _RAW_PROMPT, ORDERLY_STOP_S):
            self._knock(PATIENCE_S)  # boot.py does not return.

    def _knock(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        while not self._ask(b"\r\x03\r\x01", _RAW_PROMPT, 0.25):
            if time.monotonic() > deadline or len(re.findall(_ROM_WITHOUT_APP, self._heard)) > 2:
                raise self._no_answer()

    def _ask(self, keys: bytes, answer: bytes, timeout_s: float) -> bool:
        try:
            self._serial.write(keys)
        except serial.SerialTimeoutException:  # USB firmware that never reads.
            raise self._no_answer() from None
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            self._heard = self._heard[-4096:] + self._serial.read(4096)
            if re.search(answer, self._heard, re.DOTALL):
                return True
        return False

    def _no_answer(self) -> NoMicroPython:
        if re.search(_ROM_WITHOUT_APP, self._heard):
            advice = "has no firmware, or waits in its loader; run `mqrig flash`, or press RESET"
        elif self._heard:
            advice = "talks, but not as MicroPython; run `mqrig flash` to put it on"
        else:
            advice = "is silent; press RESET and try again, or run `mqrig flash` if it is new"
        return NoMicroPython(f"the board on {self._port} {advice}")


def _open(port: str) -> serial.Serial:
    deadline = time.monotonic() + 2  # For a monitor to notice the lock and let go.
    write_timeout_s = None if port.startswith("rfc2217:") else 5  # RFC 2217 has its own.
    while True:
        try:
            return serial.serial_for_url(
                port, baudrate=115200, timeout=0.02, write_timeout=write_timeout_s, exclusive=True
            )
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) != errno.EAGAIN or time.monotonic() > deadline:
                raise ports.explain_open_error(port, error) from None
        time.sleep(0.05)
