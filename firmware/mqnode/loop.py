"""One pass of the loop, and the wait between passes."""

import sys
from time import sleep_ms, ticks_add, ticks_diff, ticks_ms, ticks_us

from micropython import const

from mqnode import log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mqnode.node import Node
    from mqnode.sendqueue import Message
    from mqnode.session import Session

_TICK_MS = const(100)
_CONNECTING_WAIT_MS = const(2)
_SCHEDULER_TICK_MS = const(10)
# After the app has held the loop, messages get as long to catch up, within these bounds.
_MIN_BUDGET_US = const(1500)
_MAX_BUDGET_US = const(50_000)
_SENDS_PER_PASS = const(32)


class Loop:
    def __init__(self, node: "Node", wait: str) -> None:
        self.errors = 0
        self._node = node
        self._wait = wait if wait != "auto" or sys.platform != "esp32" else "fast"
        self._locked = self._unsent = False
        self._tick_at = ticks_ms()

    def step(self, away_us: int = 0) -> None:
        self.service(away_us)
        schedule = self._node.schedule
        if schedule.wait_ms() <= 0:
            schedule.run_due(self._run_task)

    def service(self, away_us: int = 0) -> None:
        """Read, keep house and send; everything but the app's tasks."""
        self._locked = True
        try:
            self._read_and_keep_house(away_us)
        finally:
            self._locked = False
        self.send()

    def send(self) -> None:
        """Safe from anywhere: while the library is at work, it is left to the end of the pass."""
        if self._locked:
            return
        self._locked = True
        try:
            self._send()
        finally:
            self._locked = False

    def publish(self, message: "Message") -> None:
        """With nothing ahead of it, a message skips the queues; that is most answers."""
        node = self._node
        session = node.link.session
        busy = self._locked or node.queue.waiting or node.reporter.due
        if busy or not (session and node.link.phase == "online" and session.has_room(message[2])):
            node.queue.add(message)
            self.send()
            return
        self._locked = True
        try:
            node.queue.send(message, session)
            session.flush()
        except Exception as error:
            node.link.fail(error)
        finally:
            self._locked = False

    def call(self, function: "Any", arguments: "Any") -> int:
        """Run the app's code, which may fail and may publish. Returns its time in µs."""
        locked, self._locked = self._locked, False
        started = ticks_us()
        try:
            result = function(*arguments)
            if result is not None and hasattr(result, "send"):
                raise TypeError("an async function never runs here; use asyncio.create_task")
        except Exception as error:
            self._blame(function, error)
        finally:
            self._locked = locked
        return self._node.gaps.held(getattr(function, "__name__", "task"), started)

    def idle_ms(self) -> int:
        """How long the library can be left alone, unless a packet comes."""
        node = self._node
        session = node.link.session
        if self._unsent or (session and session.unread):
            return 0
        if node.clock.exchange or node.link.phase not in ("online", "waiting"):
            return _CONNECTING_WAIT_MS
        return ticks_diff(self._tick_at, ticks_ms())

    def wait(self, longest_ms: int = _TICK_MS) -> None:
        wait_ms = min(longest_ms, self.idle_ms())
        if wait_ms <= 0:
            return
        node, started = self._node, ticks_us()
        if self._wait == "auto":
            node.link.poller.ipoll(wait_ms)
            node.gaps.listened(started)
            return
        # On the ESP32 no packet ends a wait: `poll` sleeps to the next tick, and `sleep_ms` spins.
        if wait_ms > _SCHEDULER_TICK_MS and (self._wait != "fast" or not node.link.session):
            node.link.poller.ipoll(1)
        else:
            sleep_ms(1)
        node.gaps.held("(wait)", started)

    def _read_and_keep_house(self, away_us: int) -> None:
        node = self._node
        node.link.poll(min(away_us, _MAX_BUDGET_US) if away_us > _MIN_BUDGET_US else _MIN_BUDGET_US)
        if ticks_diff(ticks_ms(), self._tick_at) >= 0:
            self._tick()
        elif node.clock.exchange or not node.clock.settled:
            node.clock.poll(node.link.has_network())

    def _send(self) -> None:
        link, self._unsent = self._node.link, False
        if link.phase == "online":
            with link:
                self._unsent = self._fill()
        self._node.outbox.maintain(link.phase == "online")

    def _blame(self, function: "Any", error: Exception) -> None:
        self.errors += 1
        name = getattr(function, "__name__", "task")
        if log.due(name + type(error).__name__):
            from mqnode.explain import exception

            log.error("%s failed: %s" % (name, exception(error)))

    def _run_task(self, function: "Any") -> None:
        node = self._node
        if node.running:
            if node.gaps.recording:
                node.gaps.recording.add_lateness(node.schedule.late_ms)
            self.service(self.call(function, ()))

    def _tick(self) -> None:
        node = self._node
        self._tick_at = ticks_add(ticks_ms(), _TICK_MS)
        node.watchdog.feed()
        node.link.keep_alive()
        node.clock.poll(node.link.has_network())
        if node.link.phase == "online":
            node.reporter.tick()

    def _fill(self) -> bool:
        """Send by priority. True if there is more that could go at once."""
        node = self._node
        session = node.link.session
        assert session
        for _ in range(_SENDS_PER_PASS):
            if not (
                (session.readings_first and self._send_reading_early(session))
                or (node.reporter.due and node.reporter.send_next(session))
                or (node.queue.waiting and node.queue.send_next(session))
                or node.outbox.send_next(session)
            ):
                was_full = not session.has_room(0)
                if not (session.flush() and was_full):
                    return False
        return session.flush()

    def _send_reading_early(self, session: "Session") -> bool:
        """Ahead of the state or publish at which the broker last hung up."""
        if not session.cautious or "status" in self._node.reporter.due:
            return False
        return self._node.outbox.send_next(session)
