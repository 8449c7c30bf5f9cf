"""The modules that an ESP32 has built in, made of the stand-ins and the unix port's own."""

import _asyncio
import _thread
import gc
import io
import os
import sys
from collections import namedtuple

import micropython

from standin import Any, errors, host, loader, preempt, ram, time
from standin.host import chip

_Uname = namedtuple("_Uname", ("sysname", "nodename", "release", "version", "machine"))
_RELEASE = "%d.%d.%d" % sys.implementation.version[:3]
_ABOUT = _Uname("esp32", "esp32", _RELEASE, "v" + _RELEASE, "virtual board")
_NOT_PUBLIC = ("Any", "Callable", "chip", "rtc", "const")
_UNIX_ONLY = ("system", "getenv", "putenv", "unsetenv", "errno", "VfsPosix")
_WITH_U_ALIAS = ("errno", "machine", "os", "select", "socket", "sys", "time")


class _Sys:
    """No module, so that it can pass on an assignment to `path`."""

    __name__ = "sys"
    platform = "esp32"

    def __getattr__(self, name: str) -> Any:
        return getattr(sys, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(sys, name, value)

    def print_exception(self, error: BaseException, file: Any = sys.stdout) -> None:
        file.write(traceback(error))


def _sys_module() -> Any:
    """For an app with `from sys import *`, which crashes MicroPython unless given a module."""
    names = {name: getattr(sys, name) for name in dir(sys) if name[0] != "_"}
    names.update(path=sys.path, platform="esp32", print_exception=_Sys().print_exception)
    return _module("sys", None, (), **names)


def install() -> None:
    modules = {
        "sys": _sys_module() if host.options.get("sys_is_module") else _Sys(),
        "errno": _module("errno", None, (), errorcode=errors.NAMES, **errors.NUMBERS),
        "os": _module(
            "os",
            os,
            _UNIX_ONLY,
            uname=lambda: _ABOUT,
            sync=lambda: None,
            dupterm=loader.not_modelled("os.dupterm"),
        ),
        "gc": _module("gc", gc, mem_alloc=ram.mem_alloc, mem_free=ram.mem_free),
        "micropython": _module(
            "micropython",
            micropython,
            kbd_intr=_kbd_intr,
            alloc_emergency_exception_buf=lambda size: None,
            const=micropython.const,
        ),
        "_asyncio": _module("_asyncio", __getattr__=_from_asyncio),
        "_thread": _module("_thread", _thread, start_new_thread=preempt.start_new_thread),
        "__main__": __import__("__main__"),
    }
    for name in ("machine", "network", "select", "socket", "time", "tls"):
        modules[name] = _module(name, __import__("standin." + name, None, None, [""]))
    for name in _WITH_U_ALIAS:
        modules["u" + name] = modules[name]
    sys.modules.update(modules)


def traceback(error: BaseException) -> str:
    """Without the stand-ins' frames, which are C on a board."""
    text = io.StringIO()
    sys.print_exception(error, text)
    lines = text.getvalue().split("\n")
    if isinstance(error, errors.OSError):
        lines[-2] = "OSError: " + str(error)
    return "\n".join(
        line for line in lines if '"standin/' not in line and loader.FOLDER not in line
    )


def _module(
    name: str, source: object = None, without: "tuple[str, ...]" = (), **changes: object
) -> Any:
    """One with only the public names, so that `from machine import *` brings no others."""
    __import__("standin.blank")
    module = sys.modules.pop("standin.blank")
    names = module.__dict__
    names.clear()
    for key, value in source.__dict__.items() if source else ():
        if not (key[0] == "_" or key in without or key in _NOT_PUBLIC or type(value) is type(os)):
            names[key] = value
    names.update(changes, __name__=name)
    return module


def _from_asyncio(name: str) -> object:
    """The task queue is C and reads the unix port's ticks, so whoever imports it must too."""
    if core := sys.modules.get("asyncio.core"):
        unix = time._unix  # Never behind that port's, or a task that is ready would seem not due.
        core.__dict__.update(
            ticks=lambda: unix.ticks_add(unix.ticks_ms(), chip.skipped_ms),
            ticks_diff=unix.ticks_diff,
            ticks_add=unix.ticks_add,
        )
    return getattr(_asyncio, name)


def _kbd_intr(char: int) -> None:
    chip.interrupt_char = char
    # Code that turns Ctrl-C off is about to exchange binary data, as `mpremote mount` does.
    chip.binary_output = int(char < 0)
