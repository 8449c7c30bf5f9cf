"""Serial ports: finding one, saying why it will not open, and keeping a second run off it."""

import errno
import hashlib
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import serial
from filelock import FileLock, Timeout
from serial.tools import list_ports
from serial.tools.list_ports_common import ListPortInfo
from serial.urlhandler import protocol_socket

from mqrig.errors import MqrigError, RigError, UsageError
from mqrig.util import system
from mqrig.util.deadline import Deadline
from mqrig.util.paths import cache_dir

BAUD = 115_200
BUSY_S = 2.0
"""For a monitor to notice the lock and let go."""
ESPRESSIF_VENDOR = 0x303A
SERIAL_JTAG = (ESPRESSIF_VENDOR, 0x1001)
_BRIDGE_VENDORS = {0x10C4, 0x1A86, 0x0403, 0x067B}  # CP210x, CH34x, FTDI and PL2303.
_VENDORS = {ESPRESSIF_VENDOR, *_BRIDGE_VENDORS}
_READ_S, _WRITE_TIMEOUT_S = 0.02, 5
_BUSY = (errno.EAGAIN, errno.EBUSY)
_NO_PORT = (
    "no board found on USB; plug it in with a data cable (many only charge), or name its port"
    " with --port (PORT= for make)"
)


class PortGone(RigError):
    """The port is not there, or went away while it was in use."""


def usb_ports() -> list[ListPortInfo]:
    for _ in range(3):
        with suppress(TypeError):  # pyserial trips over a device that leaves while it reads sysfs.
            return sorted(port for port in list_ports.comports() if port.vid is not None)
        time.sleep(0.05)
    return []


def find_ports() -> list[str]:
    """Every port that looks like an ESP32 board's; at least one."""
    present = usb_ports()
    # macOS lists a bridge twice if its maker's driver is installed beside Apple's.
    doubled = {port.location for port in present if re.search("SLAB_|wchusb", port.device)}
    present = [p for p in present if not (p.location in doubled and "/cu.usb" in p.device)]
    if likely := [port.device for port in present if port.vid in _VENDORS]:
        return likely
    raise RigError(_NO_PORT + (f"; these look like other devices:{_listing()}" if present else ""))


def find_port(port: str | None) -> str:
    """`port` if given, else the only board that is plugged in."""
    if port == "":  # An unset shell variable must not pick some other board.
        raise UsageError("--port is empty; name a port, or leave the option out")
    if port:
        return port
    first, *others = find_ports()
    if others:
        raise UsageError(f"several ports; choose one with --port (PORT= for make):{_listing()}")
    return first


def is_emulated(port: str) -> bool:
    """A pseudo-terminal or a socket on this computer, so perhaps no hardware at all."""
    local = r"/dev/(pts/|ttys)\d+|(socket|rfc2217)://(127\.[\d.]+|localhost):.*"
    return bool(re.fullmatch(local, device_name(port)))


def usb_id(port: str) -> tuple[int | None, int | None]:
    """The vendor and the product."""
    return (usb := _usb_port(port)).vid, usb.pid


def is_native_usb(port: str) -> bool:
    """Whether the chip itself is the USB device, so that a reset can take the port away."""
    return _usb_port(port).vid not in (None, *_BRIDGE_VENDORS)


def has_reset_line(port: str) -> bool:
    """Whether RTS resets the chip, as it does on development boards."""
    ids = usb_id(port)
    return ids[0] in _BRIDGE_VENDORS or ids == SERIAL_JTAG or port.startswith("rfc2217://")


def follow(port: str, patience_s: float = 10) -> Callable[[], str]:
    """A function that gives the board's port of the moment, waiting for it if it is away.

    A chip with its own USB returns from a reset as a new device, perhaps under a new name.
    """
    usb = _usb_port(port)
    if usb.vid in _BRIDGE_VENDORS or not usb.location:
        return lambda: port
    place = usb.location.partition(":")[0]

    def present() -> str | None:
        for each in sorted(usb_ports(), key=lambda each: each.device != usb.device):
            is_ours = (each.location or "").partition(":")[0] == place
            if is_ours and system.may_open_serial(each.device):  # udev grants it a bit later.
                return each.device
        return None

    return lambda: Deadline(patience_s).poll(present, every_s=0.1) or port


def open_port(port: str, baud: int = BAUD, patient: bool = True) -> serial.Serial:
    """The one place where a port is opened. Neither this nor its `close` resets a usual board."""
    by_url = _Socket if port.lower().startswith("socket://") else serial.serial_for_url
    kind: Any = by_url if "://" in port else _Device
    deadline = Deadline(BUSY_S if patient else 0)
    # pyserial's RFC 2217 client refuses a write timeout.
    write_s = None if port.startswith("rfc2217:") else _WRITE_TIMEOUT_S
    while True:
        try:
            with system.serial_errors():
                line = kind(port, baud, timeout=_READ_S, write_timeout=write_s, exclusive=True)
            return cast(serial.Serial, line)
        except (OSError, ValueError, KeyError) as error:  # The last as it words a URL's fault.
            if deadline.passed or getattr(error, "errno", None) not in _BUSY:
                raise explain_open_error(port, error) from None
        time.sleep(0.05)


@contextmanager
def hold_in_reset(line: serial.Serial) -> Iterator[None]:
    """RTS without DTR pulls EN low."""
    line.dtr = False
    try:
        _set_rts(line, True)
        yield
    finally:
        with suppress(OSError):  # The reset may have taken the port away.
            _set_rts(line, False)


def _set_rts(line: serial.Serial, asserted: bool) -> None:
    line.rts = asserted
    line.dtr = line.dtr  # Windows' USB serial driver sends RTS only along with DTR.


class _Device(serial.Serial):
    """A port of this computer, which never asserts RTS alone.

    A bridge chip gets neither line, since a board that wires them straight to EN and BOOT stays
    in reset under both. A chip's own USB gets both, since MicroPython prints only under DTR.
    """

    def open(self) -> None:
        is_bridge = usb_id(self.port or "")[0] in _BRIDGE_VENDORS
        if is_bridge and system.WINDOWS:  # Other systems assert both as they open, regardless.
            self.rts = self.dtr = False
        super().open()
        if is_bridge:
            with suppress(OSError):
                system.release_rts_and_dtr(self)
            self._release()

    def close(self) -> None:
        if self.is_open:
            self._release()  # Windows would drop DTR first.
        super().close()

    def _release(self) -> None:
        with suppress(OSError):  # It has no such lines, or is gone.
            self.rts = False
            self.dtr = False


class _Socket(protocol_socket.Serial):
    """pyserial's says that at most one byte waits, so that every reader takes them one by one."""

    _socket: socket.socket

    def open(self) -> None:
        super().open()
        # Or each window of a paste waits for the server's delayed ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def in_waiting(self) -> int:
        with suppress(OSError):  # The read that follows reports it.
            return super().in_waiting and len(self._socket.recv(2**16, socket.MSG_PEEK))
        return 0


def explain_open_error(port: str, error: Exception) -> MqrigError:
    if not isinstance(error, OSError) or isinstance(error.__context__, KeyError | TypeError):
        return UsageError(f"{port} is not a port; give a device, or a URL like socket://host:port")
    if error.errno == errno.ENOENT:
        remedy = f"these exist:{_listing()}" if usb_ports() else "is it plugged in, and awake?"
        return PortGone(f"there is no port {port}; {remedy}")
    if error.errno in (errno.EACCES, errno.EPERM):
        return RigError(
            f"no permission to open {port}; run `sudo usermod -aG {system.serial_group(port)}"
            " $USER`, then log in again"
        )
    if error.errno in _BUSY:
        return RigError(f"{port} is busy; close the serial monitor or editor that has it open")
    if "://" in port:
        return RigError(f"cannot reach {port} ({error.__context__ or error}); is its server up?")
    if error.errno == errno.EISDIR or f"configure port: ({errno.ENOTTY}," in str(error):
        return UsageError(
            f"{port} is not a serial port; boards are named like {system.EXAMPLE_PORT}"
        )
    return PortGone(f"cannot open {port} ({error}); unplug the board and plug it in again")


@contextmanager
def lock_port(port: str) -> Iterator[None]:
    """Hold a board for one run. The system frees the lock if the run is killed."""
    lock = _lock(port)
    owner = state_file(port, "owner")
    try:
        lock.acquire(timeout=1)  # Outlasts the glance that `is_locked` takes.
    except Timeout:
        who = owner.read_text(encoding="utf-8") if owner.exists() else "another run"
        raise RigError(f"{port} is in use by {who}; wait for it to end, or stop it") from None
    try:
        owner.write_text(f"{Path(sys.argv[0]).name} (process {os.getpid()})", encoding="utf-8")
        yield
    finally:
        lock.release()


def is_locked(port: str) -> bool:
    """Whether a run holds the board, so that a monitor should let go of the port."""
    try:
        with _lock(port).acquire(timeout=0):
            return False
    except Timeout:
        return True


def state_file(port: str, ending: str) -> Path:
    """A file about the port, which is the same under each of the port's names."""
    folder = cache_dir() / "ports"
    folder.mkdir(exist_ok=True)
    return folder / f"{hashlib.sha256(os.fsencode(device_name(port))).hexdigest()[:16]}.{ending}"


def _lock(port: str) -> FileLock:
    return FileLock(state_file(port, "lock"), thread_local=False)


def device_name(port: str) -> str:
    """The same under each of the port's names."""
    return port if "://" in port else system.serial_device(port)


def _usb_port(port: str) -> ListPortInfo:
    """An empty one, if the port is not on USB."""
    device = device_name(port)
    return next((each for each in usb_ports() if each.device == device), ListPortInfo(""))


def _listing() -> str:
    return "".join(f"\n  {port.device}  {port.description}" for port in usb_ports())
