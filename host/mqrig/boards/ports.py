"""Serial ports: finding one, saying why it will not open, and keeping a second run off it."""

import errno
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from serial.tools import list_ports
from serial.tools.list_ports_common import ListPortInfo

from mqrig.errors import MqrigError, RigError, UsageError
from mqrig.paths import cache_dir

ESPRESSIF_VENDOR = 0x303A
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
    owner = Path(lock.lock_file).with_suffix(".owner")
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


def _lock(port: str) -> FileLock:
    device = port if "://" in port else os.path.realpath(port)
    name = hashlib.sha256(os.fsencode(device)).hexdigest()[:16]
    return FileLock(cache_dir() / "ports" / f"{name}.lock", thread_local=False)


def _listing() -> str:
    return "".join(f"\n  {port.device}  {port.description}" for port in usb_ports())


def _group(port: str) -> str:
    try:
        group = Path(port).group()
    except (OSError, KeyError):
        return "dialout"
    return "dialout" if group == "root" else group
