"""The one place where the board waits, and where Ctrl-C, pin interrupts and timers arrive.

No thread watches for them: without a GIL it would race the firmware, and every garbage
collection would have to stop it. The host rings a bell, a pipe that is part of each wait.
"""

import _thread
import io
import select
import sys
import time

from standin import host, layout
from standin.host import chip

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

FOREVER = -1
_GET_FILENO = 10

# Called with whether the edge rose, by pin number.
edge_handlers: "dict[int, Callable[[bool], None]]" = {}
# Each has `due_in_ms()` and `fire()`.
timers: "list[Any]" = []

_main_thread = _thread.get_ident()
_bell = open(host.options["bell_fd"], "rb")  # noqa: SIM115
_ring = bytearray(1)


class Descriptor(io.IOBase):
    """A file descriptor to wait on. A wait leaves what happened to it in `events`."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.events = 0

    def ioctl(self, request: int, _: int) -> int:
        return self.fd if request == _GET_FILENO else 0


_BELL = Descriptor(host.options["bell_fd"])


def new_waiter() -> "Any":
    waiter: Any = select.poll()
    waiter.register(_BELL, select.POLLIN)
    return waiter


def sooner(first_ms: int, second_ms: int) -> int:
    return second_ms if first_ms < 0 or second_ms < first_ms else first_ms


def wait(waiter: "Any", timeout_ms: int) -> None:
    """Wait once. It may return early."""
    for timer in timers:
        timeout_ms = sooner(timeout_ms, timer.due_in_ms())
    rang = False
    for descriptor, events in waiter.ipoll(timeout_ms):
        descriptor.events = events
        rang = rang or descriptor is _BELL
    if rang or timers:
        if _thread.get_ident() == _main_thread:
            _serve(rang)
        else:
            time.sleep_ms(1)


def raise_if_interrupted() -> None:
    if chip.interrupt_pending:
        chip.interrupt_pending = 0
        raise KeyboardInterrupt


def call_handler(handler: "Callable[[Any], object]", source: object) -> None:
    try:
        handler(source)
    except Exception as error:
        sys.print_exception(error)


def _serve(rang: bool) -> None:
    if rang:
        if not _bell.readinto(_ring):
            host.restart(layout.PWRON_RESET)  # The host is gone.
        raise_if_interrupted()
        if handler := edge_handlers.get(_ring[0] & ~layout.RISING):
            handler(bool(_ring[0] & layout.RISING))
    for timer in timers:
        if not timer.due_in_ms():
            timer.fire()
