"""`select` for the app. A poll is a look at the socket, and no probe ends one."""

import select as _select
from time import ticks_diff, ticks_ms, ticks_us

from mqtap import rig
from mqtap.base import Any, const
from mqtap.gaps import LISTENING, WAIT, gaps
from mqtap.sockets import Socket

_POLLIN = const(1)
_POLLOUT = const(4)
_FAILED = const(24)
_ONE_SHOT = const(1)

_wakes_on_arrival = True


@rig.at_start
def _install() -> None:
    global _wakes_on_arrival
    # An ESP32's poll looks once in 10 ms, however short its timeout. That time is a gap.
    _wakes_on_arrival = min(_poll_us() for _ in range(4)) < 5000
    rig.replace("select", _select, poll=Poll, select=select)


def _poll_us() -> int:
    poller = _select.poll()
    poller.poll(1)
    started = ticks_us()
    poller.poll(1)
    return ticks_diff(ticks_us(), started)


class _Watch:
    def __init__(self, sock: Socket) -> None:
        self.sock = sock
        self.raw = sock.raw()
        self.mask = self.events = 0


class Poll:
    def __init__(self) -> None:
        self._real: Any = _select.poll()
        self._watches: dict[int, _Watch] = {}

    def register(self, stream: object, mask: int = _POLLIN | _POLLOUT) -> None:
        if isinstance(stream, Socket):
            watch = self._watches.setdefault(id(stream), _Watch(stream))
            stream, watch.mask = watch.raw, mask
        self._real.register(stream, mask)

    modify = register

    def unregister(self, stream: object) -> None:
        watch = self._watches.pop(id(stream), None)
        self._real.unregister(watch.raw if watch else stream)

    def poll(self, timeout_ms: "int | None" = -1, flags: int = 0) -> list[Any]:
        left_ms = limit_ms = -1 if timeout_ms is None else timeout_ms
        started = ticks_ms()
        while True:
            found, arrived = self._wait(left_ms)
            if limit_ms > 0:
                left_ms = max(limit_ms - ticks_diff(ticks_ms(), started), 0)
            if found or not (left_ms or arrived):
                break
        for stream, _ in found if flags & _ONE_SHOT else ():
            self.modify(stream, 0)
        return found

    ipoll = poll

    def _wait(self, wait_ms: int) -> tuple[list[Any], bool]:
        """Returns what is ready, and whether a connection has bytes that may be the app's."""
        cause, wait_ms = self._look(wait_ms)
        if cause == WAIT:
            rig.announce_pause(wait_ms)
        found, arrived = [], False
        for stream, events in gaps.timed(cause, self._real.poll)(wait_ms):
            for watch in self._watches.values():
                if watch.raw is stream:
                    if watch.sock.session and watch.mask & _POLLIN:
                        arrived = arrived or bool(events & ~_POLLOUT)
                        events &= _POLLOUT | (_FAILED if watch.events else 0)
                    watch.events |= events
                    break
            else:
                found.append((stream, events))
        found += [(each.sock, each.events) for each in self._watches.values() if each.events]
        return found, arrived

    def _look(self, wait_ms: int) -> "tuple[str, int]":
        """Returns what the wait that follows counts as, and how long it may last."""
        cause = WAIT
        for watch in self._watches.values():
            session, watch.events = watch.sock.session, 0
            if session and watch.mask & _POLLIN:
                if session.ready() or watch.sock.awaits_greeting():
                    watch.events, wait_ms = _POLLIN, 0
                elif _wakes_on_arrival and not (session.wire.pending or watch.sock.unwritten):
                    cause = LISTENING if session.leads else cause
                elif wait_ms:
                    wait_ms = 1
            if watch.raw is not watch.sock.raw():  # It has dialled again, for TLS.
                self._real.unregister(watch.raw)
                watch.raw = watch.sock.raw()
                self._real.register(watch.raw, watch.mask)
        return cause, wait_ms


def select(
    readers: list[Any], writers: list[Any], failing: list[Any], timeout_s: Any = None
) -> tuple[list[Any], ...]:
    poller, wanted = Poll(), ((readers, _POLLIN), (writers, _POLLOUT), (failing, _FAILED))
    for stream in readers + writers + failing:
        poller.register(stream, sum(mask for streams, mask in wanted if stream in streams))
    ready = poller.poll(-1 if timeout_s is None else int(timeout_s * 1000))
    return tuple(
        [stream for stream, events in ready if events & mask and stream in streams]
        for streams, mask in wanted
    )
