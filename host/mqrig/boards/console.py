"""Reads a serial port into a log, without resetting the board, for as long as it takes."""

import contextlib
import logging
import threading

import serial

from mqrig.boards.log import BoardLog
from mqrig.boards.ports import BAUD, follow, open_port
from mqrig.errors import MqrigError, RigError
from mqrig.util.deadline import Deadline

logger = logging.getLogger(__name__)

_RETRY_S = 0.1
# A prompt, or the last words of a board that hangs, get no line end.
_UNFINISHED_LINE_S = 1


class Console:
    """Follows a port that vanishes and returns, as native USB does at each reset and sleep."""

    def __init__(self, port: str, log: BoardLog | None = None, baud: int = BAUD) -> None:
        self.port = port
        self.log = log or BoardLog()
        self._baud = baud
        self._find_again = follow(port, patience_s=_RETRY_S)
        self._serial: serial.Serial | None = None
        self._reader: threading.Thread | None = None
        self._closing = threading.Event()
        self._writing = threading.Lock()

    @property
    def connected(self) -> bool:
        return self._serial is not None

    def open(self, wait: bool = False, connection: serial.Serial | None = None) -> None:
        """Start reading. With `wait`, a port that is not there yet is no error.

        `connection` is the port, if it is open already.
        """
        if self._reader:
            return
        try:
            self._serial = connection or open_port(self.port, self._baud, patient=False)
        except RigError:
            if not wait:
                raise
        self._closing.clear()
        self._reader = threading.Thread(target=self._read, name="mqrig-console", daemon=True)
        self._reader.start()

    def close(self) -> None:
        if connection := self.detach():
            with contextlib.suppress(OSError):
                connection.close()

    def detach(self) -> serial.Serial | None:
        """Stop reading, and hand over the port unclosed, unless it is gone."""
        if self._reader:
            self._closing.set()
            self._reader.join()
            self._reader = None
        with self._writing:  # pyserial breaks if it is closed in mid-write.
            connection, self._serial = self._serial, None
        return connection

    def write(self, data: bytes) -> None:
        with self._writing:
            if self._serial is None:
                raise RigError(f"{self.port} is gone; check the cable, or wait for it to wake")
            try:
                self._serial.write(data)
            except OSError as error:
                raise RigError(f"{self.port} takes no input ({error}); plug it in again") from None

    def _read(self) -> None:
        while connection := self._serial or self._await_port():
            try:
                self._copy(connection)
                return
            except OSError:
                self.log.end_line()
                logger.info("%s is gone; waiting for it to return", self.port)
            with self._writing, contextlib.suppress(OSError):
                self._serial = None
                connection.close()

    def _copy(self, connection: serial.Serial) -> None:
        silence = Deadline(_UNFINISHED_LINE_S)
        while not self._closing.is_set():
            if data := connection.read(connection.in_waiting or 1):
                silence = Deadline(_UNFINISHED_LINE_S)
                self.log.feed(data)
            elif silence.passed:
                self.log.end_line()

    def _await_port(self) -> serial.Serial | None:
        while not self._closing.wait(_RETRY_S):
            with contextlib.suppress(MqrigError):
                self.port = self._find_again()
                self._serial = open_port(self.port, self._baud, patient=False)
                logger.info("%s is back", self.port)
                return self._serial
        return None
