"""Starts the board as the ESP32 port does: boot.py, main.py, then the REPL."""

import struct
import sys

import vfs

from standin import host, layout
from standin.host import chip

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STANDINS = ("time", "socket", "tls", "ssl", "network", "machine", "onewire", "ds18x20")
_WITH_U_ALIAS = ("time", "socket", "ssl", "machine", "select", "os")


def main() -> None:
    # Taken first, so that the firmware's heap is one block that loading has not fragmented.
    reserved = [None] * (host.options["heap_bytes"] // struct.calcsize("P"))
    from standin import flash, repl, system

    _install(system.modules())
    vfs.umount("/")
    vfs.mount(flash.Flash(host.options["flash"]), "/")
    sys.path[:] = ["", ".frozen", "/lib"]
    sys.argv.clear()
    system.hand_over_heap(reserved)

    failure = _run_file(repl, "boot.py")
    if not chip.raw_repl and not failure:
        failure = _run_file(repl, "main.py")
        host.tell(layout.MAIN_ENDED, bool(failure))
    repl.serve()


def _install(modules: "dict[str, Any]") -> None:
    for name in _STANDINS + ("select",):
        __import__("standin." + name)
        modules[name] = sys.modules["standin." + name]
    # asyncio's task queue is C and reads the native ticks, so asyncio must keep the native time.
    sys.modules["select"] = modules["select"]
    __import__("asyncio")
    sys.modules.update(modules)
    for name in _WITH_U_ALIAS:
        sys.modules["u" + name] = modules[name]
    sys.modules["__main__"] = __import__("__main__")
    __import__("umqtt.simple")  # Frozen into every ESP32 image.


def _run_file(repl: "Any", name: str) -> str:
    try:
        with open(name) as file:
            source = file.read()
    except OSError:
        return ""
    failure: str = repl.run(source, name)
    sys.stdout.write(failure)
    return failure
