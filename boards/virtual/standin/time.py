"""`time` with the year-2000 epoch, and 30-bit ticks that wrap soon after boot."""

import time as _native

from micropython import const

from standin import Any, clock, errors, host, waiting
from standin.host import chip, rtc

_MASK = const(0x3FFFFFFF)
_HALF = const(0x20000000)
_EPOCH_S = 946_684_800

_unix: Any = _native
_zero_ms: int = chip.ticks_zero_ms
_zero_us: int = chip.ticks_zero_us
_sleeper = waiting.new_waiter()


def ticks_ms() -> int:
    return (clock.ticks_ms() - _zero_ms) & _MASK  # type: ignore[no-any-return]


def ticks_us() -> int:
    return (clock.ticks_us() - _zero_us) & _MASK  # type: ignore[no-any-return]


def ticks_diff(end: int, start: int) -> int:
    return (((end - start) & _MASK) ^ _HALF) - _HALF


def ticks_add(ticks: int, delta: int) -> int:
    if not -_HALF < delta < _HALF:
        raise OverflowError("ticks interval overflow")
    # Centred first, so that the sum stays a small integer on the 32-bit build.
    return ((ticks - _HALF + delta) & _MASK) ^ _HALF


ticks_cpu = ticks_us


def sleep_ms(duration_ms: int) -> None:
    started_ms = host.now_ms()
    waiting.wait(_sleeper, max(errors.whole(duration_ms), 0))
    while (left_ms := duration_ms - host.elapsed_ms(started_ms)) > 0:
        waiting.wait(_sleeper, left_ms)


def sleep(duration_s: float) -> None:
    sleep_ms(int(duration_s * 1000))


def sleep_us(duration_us: int) -> None:
    waiting.hold(clock.ticks_us(), duration_us)


def time_ns() -> int:
    return clock.time_ns() + rtc.lead_ns  # type: ignore[no-any-return]


def time() -> int:
    return time_ns() // 1_000_000_000


def gmtime(seconds: "int | None" = None) -> "tuple[int, ...]":
    return tuple(_unix.gmtime((time() if seconds is None else seconds) + _EPOCH_S)[:8])


localtime = gmtime


def mktime(fields: "tuple[int, ...]") -> int:
    year, month, day, hour, minute, second = fields[:6]
    year, month = divmod(year * 12 + month - 3, 12)  # Years from March, so that leap days are last.
    days = year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day
    return ((days - 730_426) * 24 + hour) * 3600 + minute * 60 + second
