"""`machine.Timer` for an app that has one. No callback cuts into the tap's work."""

import machine

from mqtap import rig
from mqtap.base import Any
from mqtap.gaps import TIMER, gaps


@rig.at_start
def _install() -> None:
    rig.replace("machine", machine, Timer=Timer)


class Timer(machine.Timer):
    def __init__(self, *number: Any, **options: Any) -> None:
        super().__init__(*number or [options.pop("id")])
        if options:
            self.init(**options)

    def init(self, **options: Any) -> None:
        if callback := options.get("callback"):
            options["callback"] = lambda _: gaps.call_back(TIMER, callback, self)
        super().init(**options)
