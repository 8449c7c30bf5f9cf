"""A switch or button, debounced in an interrupt, so that a task which runs hides no press."""

from time import ticks_diff, ticks_ms

from machine import Pin
from micropython import const

from mqnode import Node

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_LOOK_MS = const(50)


class Input:
    """Reports `is_on` as "on" or "off" on `state/<name>`."""

    def __init__(
        self,
        node: Node,
        name: str,
        pin: int,
        *,
        active_low: bool = True,
        pull: "Any" = Pin.PULL_UP,
        debounce_ms: int = 20,
    ) -> None:
        """As it is, for a contact to ground, and on while that is closed."""
        if not (isinstance(debounce_ms, int) and 0 <= debounce_ms <= 86_400_000):
            raise ValueError("debounce_ms is whole milliseconds, up to a day")
        self.name, self._node, self._debounce_ms = name, node, debounce_ms
        self._pin, self._active_low = Pin(pin, Pin.IN, pull), bool(active_low)
        self._handlers: list[Callable[[bool], object]] = []
        self.is_on = self._seen = self._settled = self._pin.value() != self._active_low
        self._seen_at, self._sampling, self._edges = ticks_ms(), False, 0
        self._changes = self._told = 0  # They alternate, so a count is all the queue there is.
        self._pin.irq(self._sample)
        node.every(_LOOK_MS)(self.read_input)
        node.on_stop(self.read_input)
        node.state(name, "on" if self.is_on else "off")

    def on_change(self, handler: "Callable[[bool], object]") -> "Callable[[bool], object]":
        """Decorator: call a function with `is_on` after each change, in order, from the loop."""
        self._handlers.append(handler)
        return handler

    def read_input(self) -> None:
        self._sample()
        for _ in range(self._changes - self._told):
            self._told += 1
            self.is_on = not self.is_on
            self._node.state(self.name, "on" if self.is_on else "off")
            for handler in self._handlers:
                self._node.call(handler, self.is_on)

    def _sample(self, _pin: object = None) -> None:
        """Each edge calls this, in the middle of any other code. A level counts once it lasts."""
        self._edges += 1
        while self._edges and not self._sampling:  # If the loop is in here, it goes round again.
            self._sampling, self._edges, now = True, 0, ticks_ms()
            if self._seen != self._settled and ticks_diff(now, self._seen_at) >= self._debounce_ms:
                self._settled = self._seen
                self._changes += 1
            if (self._pin.value() != self._active_low) != self._seen:
                self._seen, self._seen_at = not self._seen, now
            self._sampling = False
