"""`machine.Timer` for an app that has one. No callback cuts into the tap's work."""

import machine

from mqtap import rig
from mqtap.base import Any
from mqtap.gaps import TIMER, gaps


@rig.at_start
def _install() -> None:
    rig.copy_constants(machine.Timer, Timer)
    rig.replace("machine", machine, Timer=Timer)


class Timer:
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._timer: Any = machine.Timer(*arguments, **self._led(options))

    def __getattr__(self, name: str) -> object:
        return getattr(self._timer, name)

    def init(self, *arguments: object, **options: object) -> None:
        self._timer.init(*arguments, **self._led(options))

    def _led(self, options: dict[str, Any]) -> dict[str, Any]:
        if callback := options.get("callback"):
            options["callback"] = lambda _: gaps.call_back(TIMER, callback, self)
        return options
