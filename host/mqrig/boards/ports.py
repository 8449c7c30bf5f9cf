"""Serial ports: finding one, saying why it will not open, and keeping a second run off it."""

import errno
import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from serial.tools import list_ports
from serial.tools.list_ports_common import ListPortInfo

from mqrig.errors import MqrigError, RigError, UsageError
from mqrig.paths import cache_dir

ESPRESSIF_VENDOR = 0x303A
_SERIAL_JTAG_PRODUCT = 0x1001
# Espressif's own USB, and the bridges on development boards: CP210x, CH34x, FTDI and PL2303.
_VENDORS = {ESPRESSIF_VENDOR, 0x10C4, 0x1A86, 0x0403, 0x067B}
_NO_PORT = (
    "no board found on USB; plug it in with a data cable (many only charge), or name its port"
    " with --port (PORT= for make)"
)


def usb_ports() -> list[ListPortInfo]:
    return sorted(port for port in list_ports.comports() if port.vid is not None)


def find_ports() -> list[str]:
    """Every port that looks like an ESP32 board's; at least one."""
    present = usb_ports()
    if likely := [port.device for port in present if port.vid in _VENDORS]:
        return likely
    raise RigError(_NO_PORT + (f"; these look like other devices:{_listing()}" if present else ""))


def find_port(port: str | None) -> str:
    """`port` if given, else the only board that is plugged in."""
    if port:
        return port
    first, *others = find_ports()
    if others:
        raise UsageError(f"several ports; choose one with --port (PORT= for make):{_listing()}")
    return first


def is_emulated(port: str) -> bool:
    """A pseudo-terminal or a socket on this computer, so perhaps no hardware at all."""
    local = r"/dev/pts/\d+|(socket|rfc2217)://(127\.[\d.]+|localhost):.*"
    return bool(re.fullmatch(local, _device(port)))


def is_native_usb(port: str) -> bool:
    """Whether the chip itself is the USB device, so that a reset can take the port away."""
    usb = _usb_port(port)
    return usb is not None and usb.vid == ESPRESSIF_VENDOR


def has_reset_line(port: str) -> bool:
    """Whether RTS resets the chip, as it does on development boards."""
    usb = _usb_port(port)
    if usb is None:
        return port.startswith("rfc2217://")
    return usb.vid != ESPRESSIF_VENDOR or usb.pid == _SERIAL_JTAG_PRODUCT


def follow(port: str, patience_s: float = 10) -> Callable[[], str]:
    """A function that gives the board's port of the moment, waiting for it if it is away.

    A chip with its own USB returns from a reset as a new device, perhaps under a new name.
    """
    usb = _usb_port(port)
    if usb is None or usb.vid != ESPRESSIF_VENDOR or not usb.location:
        return lambda: port
    socket = usb.location.partition(":")[0]

    def current() -> str:
        deadline = time.monotonic() + patience_s
        while time.monotonic() < deadline:
            for each in usb_ports():
                is_ours = (each.location or "").partition(":")[0] == socket
                if is_ours and os.access(each.device, os.W_OK):  # udev grants access a bit later.
                    return each.device
            time.sleep(0.1)
        return port

    return current


def explain_open_error(port: str, error: OSError | ValueError) -> MqrigError:
    """For what pyserial raises when it opens a port."""
    if isinstance(error, ValueError):
        return UsageError(f"{port} is not a port ({error}); give a device or a pyserial URL")
    if error.errno == errno.ENOENT:
        remedy = f"these exist:{_listing()}" if usb_ports() else "is the board plugged in?"
        return RigError(f"there is no port {port}; {remedy}")
    if error.errno in (errno.EACCES, errno.EPERM):
        return RigError(
            f"no permission to open {port}; run `sudo usermod -aG {_group(port)} $USER`,"
            " then log in again"
        )
    if error.errno in (errno.EBUSY, errno.EAGAIN):
        return RigError(f"{port} is busy; close the serial monitor or editor that has it open")
    if "://" in port:
        return RigError(f"cannot reach {port} ({error.__context__ or error}); is its server up?")
    if not Path(port).is_char_device() or "configure port" in str(error):
        return UsageError(f"{port} is not a serial port; boards have names like /dev/ttyUSB0")
    return RigError(f"cannot open {port} ({error}); unplug the board and plug it in again")


@contextmanager
def lock_port(port: str) -> Iterator[None]:
    """Hold a board for one run. The system frees the lock if the run is killed."""
    lock = _lock(port)
    owner = state_file(port, "owner")
    try:
        lock.acquire(timeout=1)  # Outlasts the glance that `is_locked` takes.
    except Timeout:
        who = owner.read_text() if owner.exists() else "another run"
        raise RigError(f"{port} is in use by {who}; wait for it to end, or stop it") from None
    try:
        owner.write_text(f"{Path(sys.argv[0]).name} (process {os.getpid()})")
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
    return folder / f"{hashlib.sha256(os.fsencode(_device(port))).hexdigest()[:16]}.{ending}"


def _lock(port: str) -> FileLock:
    return FileLock(state_file(port, "lock"), thread_local=False)


def _device(port: str) -> str:
    return port if "://" in port else os.path.realpath(port)


def _usb_port(port: str) -> ListPortInfo | None:
    device = _device(port)
    return next((each for each in usb_ports() if each.device == device), None)


def _listing() -> str:
    return "".join(f"\n  {port.device}  {port.description}" for port in usb_ports())


def _group(port: str) -> str:
    try:
        group = Path(port).group()
    except (OSError, KeyError):
        return "dialout"
    return "dialout" if group == "root" else group
