"""What the marks cannot see for themselves: sleeps in libraries, pins' handlers and deep sleep."""

import time

import machine

import mqmarks
from mqtap import rig
from mqtap.base import Any, Callable
from mqtap.gaps import SLEEP, gaps

_started_ms = time.ticks_ms()


@rig.at_start
def _install() -> None:
    sleeps = {"sleep": 1000, "sleep_ms": 1, "sleep_us": 0.001}
    rig.replace("time", time, **{name: _sleep(name, sleeps[name]) for name in sleeps})
    lightsleep = gaps.timed(SLEEP, machine.lightsleep)
    rig.replace("machine", machine, deepsleep=_deepsleep, lightsleep=lightsleep)
    mqmarks.guard = _guarded


def _guarded(handler: Any) -> Any:
    """`Pin` cannot be replaced as `Timer` is, since the image's drivers take no other type."""

    def handle(*arguments: Any) -> Any:
        if len(arguments) == 1 and isinstance(arguments[0], machine.Pin):
            return gaps.call_back("pin callback", handler, arguments[0])
        return handler(*arguments)

    return handle


def _sleep(name: str, unit_ms: float) -> Callable[[float], None]:
    timed = gaps.timed(SLEEP, getattr(time, name))

    def sleep(duration: float) -> None:
        rig.announce_pause(duration * unit_ms)
        timed(duration)

    return sleep


def _deepsleep(*duration_ms: int) -> None:
    awake_ms = time.ticks_diff(time.ticks_ms(), _started_ms)
    mqmarks.last_call(0)
    rig.say("asleep", awake_ms=awake_ms, ms=sum(duration_ms))
    machine.deepsleep(*duration_ms)
