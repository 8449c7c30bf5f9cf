"""`select.poll` that wakes on arrival, for plain and TLS sockets alike.

The unix port's own looks at a TLS socket once a millisecond, and sleeps even in `poll(0)`.
"""

import select as _native

from standin import host, radio, waiting
from standin.host import chip

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

POLLIN, POLLOUT, POLLERR, POLLHUP = 1, 4, 8, 16
_ONE_SHOT = 1
_TICK_MS = 10

_always_ready = open("/dev/null", "wb")  # noqa: SIM115


class Asker:
    """Asks a native stream what it is ready for, without waiting."""

    def __init__(self, stream: object) -> None:
        self._stream = stream
        self._poll: Any = _native.poll()
        self._poll.register(_always_ready, POLLOUT)
        self._poll.register(stream, 0)

    def ready(self, mask: int, _: int = 0) -> int:
        self._poll.modify(self._stream, mask)
        for stream, events in self._poll.ipoll(0):
            if stream is self._stream:
                return events  # type: ignore[no-any-return]
        return 0


class _Watch(waiting.Descriptor):
    """A registered stream.

    Ours have a `transport`, the socket below, and `ready(mask, its events)`, which also leaves
    in `transport.wanted` what to wait for. Others are looked at once a tick, as on an ESP32.
    """

    def __init__(self, stream: "Any") -> None:
        self.transport: Any = getattr(stream, "transport", None)
        super().__init__(self.transport.fd if self.transport else -1)
        self.source = stream if self.transport else Asker(stream)
        self.mask = 0
        self.result = [stream, 0]


class poll:  # noqa: N801
    def __init__(self) -> None:
        self._watches: list[_Watch] = []
        self._results: list[list[Any]] = []
        self._waiter = waiting.new_waiter()

    def register(self, stream: object, mask: int = POLLIN | POLLOUT) -> None:
        watch = self._find(stream)
        if watch is None:
            watch = _Watch(stream)
            self._watches.append(watch)
            if watch.transport:
                self._waiter.register(watch, 0)
        watch.mask = mask

    def unregister(self, stream: object) -> None:
        if watch := self._find(stream):
            self._watches.remove(watch)
            self._waiter.unregister(watch)

    def modify(self, stream: object, mask: int) -> None:
        watch = self._find(stream)
        if watch is None:
            raise OSError(2)
        watch.mask = mask

    def poll(self, timeout_ms: "int | None" = -1) -> "list[tuple[Any, ...]]":
        return [tuple(result) for result in self.ipoll(timeout_ms)]

    def ipoll(self, timeout_ms: "int | None" = -1, flags: int = 0) -> "list[list[Any]]":
        """The results are reused by the next call, so that none allocates."""
        left_ms = limit_ms = waiting.FOREVER if timeout_ms is None else timeout_ms
        started_ms = host.now_ms() if limit_ms > 0 else 0
        while True:
            waiting.wait(self._waiter, self._arm(left_ms))
            self._collect(flags)
            if self._results or not limit_ms:
                return self._results
            if limit_ms > 0 and (left_ms := limit_ms - host.elapsed_ms(started_ms)) <= 0:
                return self._results

    def _find(self, stream: object) -> "_Watch | None":
        for watch in self._watches:
            if watch.result[0] is stream:
                return watch
        return None

    def _arm(self, wait_ms: int) -> int:
        """Returns how long the wait may last."""
        for watch in self._watches:
            watch.events = 0
            if watch.source.ready(watch.mask, 0):
                wait_ms = 0
            if watch.transport:
                self._waiter.modify(watch, watch.transport.wanted)
            else:
                wait_ms = waiting.sooner(wait_ms, _TICK_MS)
        if chip.wifi_always_on or not chip.sockets:
            return wait_ms
        return waiting.sooner(wait_ms, radio.next_change_ms())

    def _collect(self, flags: int) -> None:
        self._results.clear()
        for watch in self._watches:
            if events := watch.source.ready(watch.mask, watch.events):
                watch.result[1] = events
                self._results.append(watch.result)
                if flags & _ONE_SHOT:
                    watch.mask = 0
