"""One pass of the loop, and the wait between passes."""

from time import ticks_add, ticks_diff, ticks_ms, ticks_us

import machine

from mqnode.base import Any, Callable, Function, chip, const, log, release
from mqnode.mqtt.link import Link
from mqnode.send.sender import Sender
from mqnode.timing import Context, Task
from mqnode.timing.sync import Sync

_TICK_MS = const(100)
_CONNECTING_WAIT_MS = const(2)


class Loop:
    def __init__(self, link: Link, sender: Sender, context: Context) -> None:
        self.link, self.sender, settings = link, sender, context.settings
        self.clock, self.gaps, self.schedule = context.clock, context.gaps, context.schedule
        self.sync = Sync(self.clock, settings["time"])
        self.watchdog = chip.Watchdog(settings["loop"]["watchdog_s"])
        self.running, self.leaving = True, False  # See `halt`.
        self.errors = 0
        # After a connect; before a stop; and what a sleep waits for, while one of them is true.
        # Those for "error" get the function that failed.
        self.hooks: dict[str, list[Callable[..., Any]]] = {"connect": [], "stop": [], "hold": []}
        self._coroutines: Any = None  # Only under asyncio; see `aio`.
        self._wait = settings["loop"]["wait"]
        self._tick_at, self._left_at = ticks_ms(), ticks_us()

    def hook(self, event: str, function: Function) -> Function:
        self.hooks.setdefault(event, []).append(function)
        return function

    def unhook(self, event: str, function: Callable[[], object]) -> None:
        self.hooks[event].remove(function)

    def use_asyncio(self, coroutines: Any) -> None:
        self._coroutines = coroutines

    def halt(self, leaving: bool) -> None:
        """No more tasks run. While `leaving`, the link is still served."""
        self.running, self.leaving = False, leaving

    def step(self, away_us: int = -1) -> None:
        """One pass. Never waits. Unless told otherwise, the app has had the loop since the last."""
        if self.running:
            self.serve(self.gaps.held("(app loop)", self._left_at) if away_us < 0 else away_us)
            if ticks_diff(self.schedule.wake_at, ticks_ms()) <= 0:
                try:
                    self.schedule.run_due(self._run_task)
                except MemoryError:
                    self.errors += 1
            self._left_at = ticks_us()

    def serve(self, away_us: int = 0) -> None:
        """Read, send and keep house; everything but the app's tasks."""
        try:
            if self.sender.exchange(away_us):
                self._connected()
            if ticks_diff(ticks_ms(), self._tick_at) >= 0:
                self._tick()
            elif self.sync.exchange or not self.clock.settled:
                self.sync.poll(self.link.has_network())
        except MemoryError:  # Whatever needed the memory is tried again at a later pass.
            self.errors += 1

    def call(self, function: Any, arguments: Any, done: Any = None, name: str = "") -> int:
        """Run the app's code, which may fail and may publish. Returns its time in µs.

        `done(succeeded, result)` is called when it has ended, which for an async one is later.
        A gap goes to `name`, or else to the function's own.
        """
        started = ticks_us()
        try:
            result = self.sender.aside(function, arguments)
            if result is not None and hasattr(result, "send"):
                if not (self._coroutines and self.running):
                    raise TypeError("an async function runs only under run_async()")
                self._coroutines.start(function, result, done)
            elif done:
                done(True, result)
        except Exception as error:
            self.blame(function, error, done)
        return self.gaps.held(name or getattr(function, "__name__", "task"), started)

    def blame(self, function: Any, error: Exception, done: Any) -> None:
        self.errors += 1
        try:
            for hook in self.hooks.get("error", ()):
                hook(function)
            name = getattr(function, "__name__", "task")
            if log.due(name + type(error).__name__):
                from mqnode.base.trace import summary

                log.error("%s failed: %s" % (name, summary(error)))
            if done:
                done(False, None)
        except MemoryError:
            pass

    def idle_ms(self) -> int:
        """How long the library can be left alone, unless a packet comes."""
        sender, wait_ms = self.sender, ticks_diff(self._tick_at, ticks_ms())
        session = self.link.session
        if session and session.unread:
            return 0
        if sender.waiting and sender.session and not sender.session.transport.unsent:
            return min(wait_ms, sender.pace.limit.wait_ms()) if sender.pace else 0
        if self.sync.exchange or self.link.phase not in ("online", "waiting"):
            return _CONNECTING_WAIT_MS
        return max(wait_ms, chip.POLL_TICK_MS + 1)  # Keeping house is not worth spinning for.

    def wait(self, longest_ms: int = _TICK_MS) -> None:
        wait_ms = min(longest_ms, self.idle_ms())
        if wait_ms <= 0:
            return
        link, started = self.link, ticks_us()
        if self._wait == "auto" and not chip.POLL_TICK_MS:
            link.poller.ipoll(wait_ms)
        elif wait_ms > chip.POLL_TICK_MS and (not link.session or self._may_rest()):
            link.poller.ipoll(1)  # Until the next tick.
            self.gaps.held("(wait)", started)
            return
        else:
            machine.idle()  # Only lets other threads run, so the next pass looks at once.
        self.gaps.listened(started)

    def _may_rest(self) -> bool:
        """A radio that saves power is later by far than the tick."""
        wifi = self.link.wifi
        return self._wait == "low_power" or bool(self._wait == "auto" and wifi and wifi.power_save)

    def _tick(self) -> None:
        self._tick_at = ticks_add(ticks_ms(), _TICK_MS)
        self.watchdog.feed()
        self.sender.tick()
        self.sync.poll(self.link.has_network())

    def _run_task(self, task: Task, late_ms: int) -> bool:
        """False if it has to skip its turn."""
        if task.period_ms and self._coroutines and self._coroutines.is_running(task.function):
            return False
        if self.running:
            if self.gaps.recording:
                self.gaps.recording.add_lateness(late_ms)
            self.serve(
                self.call(task.function, (), None, "mqnode" if task.kind == "library" else "")
            )
        return True

    def _connected(self) -> None:
        if self.link.failures:
            self.sync.hurry()
        release("connect", self.link)  # A backlog is when memory is shortest.
        for hook in self.hooks["connect"][:]:
            self.call(hook, ())
