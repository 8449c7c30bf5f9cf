"""What differs in `os`, `gc` and `micropython`."""

import gc
import os
import sys
from collections import namedtuple

import micropython

from standin.host import chip

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_Uname = namedtuple("_Uname", ("sysname", "nodename", "release", "version", "machine"))
_RELEASE = "%d.%d.%d" % sys.implementation.version[:3]

_ballast: object = None
_own_bytes = 0


class _Module:
    def __init__(self, native: object, without: "tuple[str, ...]" = (), **changes: object) -> None:
        for name in dir(native):
            if name not in without and not name.startswith("__"):
                setattr(self, name, getattr(native, name))
        for name, value in changes.items():
            setattr(self, name, value)


def modules() -> "dict[str, Any]":
    about = _Uname("virtual", "virtual", _RELEASE, "v" + _RELEASE, "virtual board")
    unix_only = ("system", "getenv", "putenv", "unsetenv", "errno", "VfsPosix")
    return {
        "os": _Module(os, unix_only, uname=lambda: about, sync=lambda: None),
        "gc": _Module(gc, mem_alloc=lambda: gc.mem_alloc() - _own_bytes),
        "micropython": _Module(
            micropython, kbd_intr=_kbd_intr, alloc_emergency_exception_buf=lambda size: None
        ),
    }


def hand_over_heap(reserved: "list[None]") -> None:
    """Leave the firmware the reserved block and nothing else, however much the stand-ins took."""
    global _ballast, _own_bytes
    gc.collect()
    gc.disable()
    size = gc.mem_free()
    while size >= 32:
        try:
            _ballast = (_ballast, bytearray(size))
        except MemoryError:
            size //= 2
    gc.enable()
    reserved.clear()
    gc.collect()
    _own_bytes = gc.mem_alloc()


def _kbd_intr(char: int) -> None:
    chip.interrupt_char = char
    # Code that turns Ctrl-C off is about to exchange binary data, as `mpremote mount` does.
    chip.binary_output = int(char < 0)
