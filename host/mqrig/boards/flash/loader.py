"""The chip's ROM loader, through esptool's Python API."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import esptool
from esptool.logger import log as esptool_log
from esptool.util import FatalError

from mqrig.boards import ports
from mqrig.boards.flash.images import Image
from mqrig.errors import RigError
from mqrig.util import system
from mqrig.util.deadline import Deadline

log = logging.getLogger(__name__)

CONNECT_S = 60
_ERASE_S = 180
_LEAST_BYTES_PER_S = 5000
_FAST_BAUD = 460_800
_ERASED_BOOT_AREA = b"\xff" * 0x10000
_NOT_IN_LOADER = (
    "hold BOOT down, tap RESET, and run this again, letting go of BOOT once the writing starts"
)
_POOR_CABLE = "try a shorter cable and a USB socket without a hub"


class Loader:
    """The chip waits in its loader, unchanged, from construction until `write` or `close`.

    All of that is one session, since an S2 on its own USB grants no second.
    """

    def __init__(self, port: Callable[[], str]) -> None:
        esptool_log.set_verbosity("silent")
        self._port = port
        try:
            self._connect()
        except RigError:
            if not ports.is_native_usb(port()):
                raise
            self._connect()  # The first try may only have brought up the loader, as a new device.
        with self._step("does not show its flash", _POOR_CABLE):
            self._start_flasher()
            self.chip: str = self._esp.CHIP_NAME
            self.mac = bytes(self._esp.read_mac("BASE_MAC") or ()).hex()
            size = esptool.cmds.detect_flash_size(self._esp) or ""
            self.flash_mb = int(size[:-2]) if size.endswith("MB") else None
            boot_area = self._esp.flash_md5sum(0, len(_ERASED_BOOT_AREA))
            self.is_blank: bool = boot_area == hashlib.md5(_ERASED_BOOT_AREA).hexdigest()

    def write(self, image: Image) -> None:
        """Erase all of the flash, write the image and verify it."""
        log.info("%s: erasing the %s, writing %s", self._port(), self.chip, image.path.name)
        try:
            self._write(image, _FAST_BAUD)
        except RigError as error:
            log.warning("%s; trying again more slowly", str(error).rpartition("; ")[0])
            self._connect()
            self._write(image, ports.BAUD)

    def close(self) -> None:
        """Start whatever is in the flash."""
        self._reset("hard-reset")
        # A reset over USB-Serial/JTAG does not read BOOT again, but one by the watchdog does.
        # A chip that has left its loader does not answer, and is not disturbed.
        if ports.usb_id(self._port()) == ports.SERIAL_JTAG:
            with suppress(RigError):
                self._connect(connect_mode="no-reset", connect_attempts=1)
                self._reset("watchdog-reset")

    def _connect(self, **options: Any) -> None:
        self._line = line = ports.open_port(self._port())
        read = line.read

        def read_until_deadline(size: int = 1) -> bytes:
            """esptool's own timeouts start anew at each byte, and so never end on a chatterer."""
            if self._deadline.passed:
                raise TimeoutError("no answer")
            return read(size)

        line.read = read_until_deadline  # type: ignore[method-assign]
        with self._step("is not in boot mode", _NOT_IN_LOADER):
            self._esp: Any = esptool.detect_chip(line, **options)  # type: ignore[arg-type]

    def _start_flasher(self) -> None:
        if not self._esp.IS_STUB:
            self._esp = esptool.run_stub(self._esp)
        esptool.attach_flash(self._esp)

    def _write(self, image: Image, baud: int) -> None:
        content = image.path.read_bytes()
        timeout_s = _ERASE_S + len(content) / _LEAST_BYTES_PER_S
        try:
            with self._step("did not take the image", _POOR_CABLE, timeout_s):
                self._start_flasher()
                self._esp.change_baud(baud)
                offset = self._esp.BOOTLOADER_FLASH_OFFSET
                esptool.write_flash(self._esp, [(offset, content)], erase_all=True)
        except KeyboardInterrupt:
            log.warning("%s: the image is not whole; run `mqrig flash` again", self._line.port)
            raise

    def _reset(self, mode: str) -> None:
        # A chip with its own USB vanishes at a reset, which esptool calls an error.
        with suppress(RigError), closing(self._line), self._step("", ""):
            esptool.reset_chip(self._esp, mode)

    @contextmanager
    def _step(self, failure: str, remedy: str, timeout_s: float = 0) -> Iterator[None]:
        self._deadline = Deadline(timeout_s or CONNECT_S)
        try:
            with system.serial_errors():
                yield
        except (FatalError, OSError, StopIteration) as error:
            self._line.close()
            reason = str(error).partition("\n")[0].strip(". ") or "it stopped answering"
            raise RigError(f"the board on {self._port()} {failure} ({reason}); {remedy}") from None
