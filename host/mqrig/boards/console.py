"""Reads a serial port into a log, without resetting the board, for as long as it takes."""

import contextlib
import errno
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Self

import serial

from mqrig.boards.log import BoardLog
from mqrig.errors import RigError, UsageError

logger = logging.getLogger(__name__)

BAUD = 115_200
_READ_TIMEOUT_S = 0.1
_WRITE_TIMEOUT_S = 5
_RETRY_S = 0.1


class Console:
    """Follows a port that vanishes and returns, as native USB does at each reset and sleep.

    `find_again` names the port to try then, since it may return under another name.
    """

    def __init__(
        self,
        port: str,
        log: BoardLog | None = None,
        *,
        baud: int = BAUD,
        find_again: Callable[[], str | None] | None = None,
    ) -> None:
        self.port = port
        self.log = log or BoardLog()
        self._baud = baud
        self._find_again = find_again or (lambda: self.port)
        self._serial: serial.Serial | None = None
        self._reader: threading.Thread | None = None
        self._closing = threading.Event()

    @property
    def connected(self) -> bool:
        return self._serial is not None

    def open(self, wait: bool = False) -> None:
        """Start reading. With `wait`, a port that is not there yet is no error."""
        if self._reader:
            return
        try:
            self._serial = self._connect(self.port)
        except ValueError as error:
            raise UsageError(f"{self.port}: {error}; give a device or a pyserial URL") from None
        except OSError as error:
            if not wait:
                raise RigError(_advice(self.port, error)) from None
        self._closing.clear()
        self._reader = threading.Thread(target=self._read, name="mqrig-console", daemon=True)
        self._reader.start()

    def close(self) -> None:
        if self._reader:
            self._closing.set()
            self._reader.join()
            self._reader = None

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Let go of the port, for mpremote or esptool."""
        self.close()
        try:
            yield
        finally:
            self.open(wait=True)

    def write(self, data: bytes) -> None:
        connection = self._serial
        if connection is None:
            raise RigError(f"{self.port} is gone; check the cable, or wait for the board to wake")
        try:
            connection.write(data)
        except OSError as error:
            raise RigError(f"{self.port} takes no input ({error}); plug it in again") from None

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self, port: str) -> serial.Serial:
        # RTS without DTR resets an ESP32. pyserial's default asserts both, so leave them alone.
        return serial.serial_for_url(
            port,
            baudrate=self._baud,
            timeout=_READ_TIMEOUT_S,
            # pyserial's RFC 2217 client refuses a write timeout.
            write_timeout=None if port.startswith("rfc2217:") else _WRITE_TIMEOUT_S,
            exclusive=True,
        )

    def _read(self) -> None:
        while connection := self._serial or self._await_port():
            try:
                while not self._closing.is_set():
                    self.log.feed(connection.read(connection.in_waiting or 1))
            except OSError:
                self.log.end_line()
                logger.info("%s is gone; waiting for it to return", self.port)
            finally:
                self._serial = None
                with contextlib.suppress(OSError):
                    connection.close()

    def _await_port(self) -> serial.Serial | None:
        while not self._closing.wait(_RETRY_S):
            with contextlib.suppress(OSError):
                if port := self._find_again():
                    self._serial, self.port = self._connect(port), port
                    logger.info("%s is back", port)
                    return self._serial
        return None


def _advice(port: str, error: OSError) -> str:
    if error.errno == errno.ENOENT:
        return f"there is no port {port}; plug the board in with a data cable, or name its port"
    if error.errno == errno.EACCES:
        return f"no permission for {port}; run `sudo usermod -aG dialout $USER` and log in again"
    if error.errno in (errno.EBUSY, errno.EAGAIN):
        return f"{port} is busy; close the monitor, editor or other run that holds it"
    return f"cannot open {port} as a serial port: {error}"
