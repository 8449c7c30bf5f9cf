"""The node: the one object that an app talks to."""

import gc
import os
import sys
from binascii import hexlify
from time import ticks_us

import machine
from micropython import const

from mqnode import carry, checks, log
from mqnode.clock import Clock
from mqnode.gaps import Gaps
from mqnode.link import Link
from mqnode.loop import Loop
from mqnode.outbox import Outbox
from mqnode.reporter import Reporter
from mqnode.router import Router
from mqnode.schedule import Schedule
from mqnode.sendqueue import MAX_BYTES, SendQueue
from mqnode.settings import load
from mqnode.uptime import uptime_ms
from mqnode.watchdog import Watchdog

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from mqnode.schedule import Task
    from mqnode.session import Session
    from mqnode.settings import Settings
    from mqnode.subscriptions import Handler
    from mqnode.suspects import Suspects

    Function = TypeVar("Function", bound=Callable[..., object])

VERSION = "0.1.0"
_SOON_MS = const(10_000)
_RESET_CAUSES = ("other", "power-on", "reset", "watchdog", "deep-sleep", "soft")


class Node:
    created: "Callable[[Node], None] | None" = None  # The launcher's way to find the app's node.

    def __init__(self, settings: "Settings | None" = None) -> None:
        self.settings = settings = load(settings)
        self.id: str = settings["id"]
        self.boot = hexlify(os.urandom(8)).decode()
        self.running = True
        self.leaving = False  # Within `stop` or `sleep`, where handlers still run.
        options = settings["loop"]
        log.threshold = log.LEVELS.index(options["log_level"].upper())
        log.info("boot %s, mqnode %s, reset: %s" % (self.id, VERSION, _reset_cause()))
        base = checks.topic_name("%s/%s/" % (settings["prefix"], self.id)).decode()
        self.gaps = Gaps()
        self.schedule = Schedule()
        self.queue = SendQueue()
        self.watchdog = Watchdog(options["watchdog_s"])
        self.loop = Loop(self, options["wait"])
        self.clock = Clock(settings, self.boot, lambda: self.reporter.clock_set())
        self.router = Router(base, self.loop.call, self._builtin)
        self.link = Link(settings, self.router, self.clock, self.gaps, self._link_changed)
        telemetry_topic = (base + "telemetry").encode()
        self.outbox = Outbox(settings, telemetry_topic, self.boot, self.clock, self.gaps)
        self.reporter: Reporter = Reporter(
            base, self.clock, options["health_s"], self._info, self._health
        )
        self.stop_hooks: list[Callable[[], object]] = []
        self._connect_hooks: list[Callable[[], object]] = []
        self._probes: Any = None
        self._crash = carry.get("crash")
        self.link.cautious = carry.get("cautious") or 0
        if carry.get("quiet_wakes") and machine.reset_cause() == machine.DEEPSLEEP_RESET:
            self.link.retry_in(1000 * options["awake_budget_s"])
        if Node.created:
            Node.created(self)
        self._stepped_at = ticks_us()

    @property
    def online(self) -> bool:
        return self.link.phase == "online"

    @property
    def backlog(self) -> int:
        """Readings and publishes that the broker has not acknowledged yet."""
        return len(self.outbox) + len(self.queue)

    def topic(self, name: str) -> str:
        """`<prefix>/<id>/<name>`."""
        return self.router.base + name

    def every(self, period_ms: int, first_ms: int = 0) -> "Callable[[Function], Function]":
        """Decorator: run a function after `first_ms`, and then every `period_ms`."""
        if not isinstance(period_ms, int) or period_ms < 1:
            raise ValueError("the period is a whole number of milliseconds, at least 1")

        def add(function: "Function") -> "Function":
            self.schedule.add(function, int(first_ms), period_ms)
            return function

        return add

    def after(self, delay_ms: int, function: "Callable[[], object]") -> "Task":
        """Run a function once. The result has a `cancel()`."""
        if not callable(function):
            raise TypeError("pass the function itself, without ()")
        return self.schedule.add(function, max(0, int(delay_ms)))

    def command(self, name: str) -> "Callable[[Function], Function]":
        """Decorator: call a function with the payload of each live message to `set/<name>`."""
        name = checks.topic_name(name).decode()

        def add(function: "Function") -> "Function":
            self.router.commands[name] = function
            return function

        return add

    def on_connect(self, function: "Function") -> "Function":
        """Decorator: run a function after every connect."""
        self._connect_hooks.append(function)
        return function

    def on_stop(self, function: "Function") -> "Function":
        """Decorator: run a function before a stop, deep sleep or restart after a crash."""
        self.stop_hooks.append(function)
        return function

    def telemetry(self, data: object, qos: int = 1) -> None:
        """Send a reading, now or as soon as the broker is back."""
        checks.check_qos(qos)
        self.outbox.add(checks.to_json(data), qos)
        self.loop.send()

    def state(self, name: str, value: object) -> None:
        """Retain a value on `state/<name>`, and send it again on every connect."""
        name = "state/" + checks.topic_name(name).decode()
        self.reporter.set_state(name, checks.to_json(value))
        self.loop.send()

    def publish(
        self, topic: str | bytes, payload: str | bytes, qos: int = 0, retain: bool = False
    ) -> None:
        checks.check_qos(qos)
        topic, payload = checks.topic_name(topic), checks.as_bytes(payload)
        if len(payload) > MAX_BYTES:
            raise ValueError("a payload has at most %d bytes" % MAX_BYTES)
        self.loop.publish((topic, payload, qos, bool(retain)))

    def subscribe(self, filter: str | bytes, handler: "Handler", qos: int = 0) -> None:
        """Call `handler(topic, payload, retained)` for each message. Outlasts reconnects."""
        checks.check_qos(qos)
        text = self.router.add(filter, handler, qos)
        if self.link.session and self.link.phase in ("subscribe", "online"):
            self.link.session.subscribe(text, self.router.filters[text])
            self.loop.send()

    def step(self) -> None:
        """One pass, for a loop of your own. Never waits."""
        if self.running:
            self.loop.step(self.gaps.held("(app loop)", self._stepped_at))
            self._stepped_at = ticks_us()

    def run(self) -> None:
        """Run until `stop`. Ctrl-C stops in good order too."""
        loop, schedule = self.loop, self.schedule
        self.watchdog.arm()
        try:
            while self.running:
                loop.step()
                loop.wait(schedule.wait_ms())
        except KeyboardInterrupt:
            self.stop(connect=False)
            raise

    async def run_async(self) -> None:
        """Run as an asyncio task, until `stop`."""
        from mqnode.aio import run

        await run(self)

    def stop(self, timeout_ms: int = 3000, connect: bool = True) -> None:
        """Send what is waiting, say `offline` and disconnect. Unsent readings are saved."""
        from mqnode.farewell import stop

        stop(self, timeout_ms, connect)

    def sleep(self, duration_ms: int) -> None:
        """Send what is waiting, say `sleeping`, and deep-sleep. The app then starts afresh."""
        from mqnode.sleep import sleep

        sleep(self, duration_ms)

    def _link_changed(self, hung_up: "Session | None") -> None:
        if self.online:
            self.reporter.connected()
            session, case = self.link.session, carry.get("suspects")
            if session and session.cautious and case:
                session.readings_first = case.get("readings_first")
                if "trial" in case:
                    self._suspects().try_size(session)
            for hook in self._connect_hooks:
                self.loop.call(hook, ())
            return
        if hung_up and uptime_ms() - self.link.online_ms < _SOON_MS:
            self._suspects().hung_up(hung_up)
        self.outbox.rewind()
        self.queue.rewind()

    def _suspects(self) -> "Suspects":
        from mqnode.suspects import Suspects

        return Suspects(self)

    def _builtin(self, name: str, payload: bytes, qos: int) -> None:
        if name == "status":
            # The will of an earlier connection can come after this one's `online`.
            if payload == b"offline" != self.reporter.status:
                self.reporter.request("status")
        elif name.startswith("probe/in/"):
            if not self._probes:
                from mqnode.probes import Probes

                self._probes = Probes(self)
            self._probes.handle(name[9:], payload, qos)

    def _info(self) -> dict[str, object]:
        return {
            "boot": self.boot,
            "mqnode": VERSION,
            "micropython": "%d.%d.%d" % sys.implementation.version[:3],
            "machine": sys.implementation._machine,
            "reset": _reset_cause(),
            "crash": self._crash,
            "connects": self.link.connects,
            "connect_ms": self.link.connect_ms,
            "keepalive_s": self.settings["broker"]["keepalive_s"],
            "power_save": bool(self.link.wifi and self.link.wifi.power_save),
            "rig": self.settings["rig"],
            "next_due_s": self.settings["loop"]["health_s"],
        }

    def _health(self) -> dict[str, object]:
        gc.collect()
        gap_us, self.gaps.longest_us = self.gaps.longest_us, 0
        return {
            "heap_free": gc.mem_free(),
            "rssi": self.link.wifi and self.link.wifi.rssi(),
            "reconnects": self.link.connects - 1,
            "dropped": self.outbox.dropped + self.queue.dropped,
            "backlog": self.backlog,
            "oversize": self.link.oversize,
            "errors": self.loop.errors,
            "skipped": self.schedule.skipped,
            "gap_ms": gap_us / 1000,
            "gap_task": self.gaps.longest_task,
        }


def _reset_cause() -> str:
    cause = machine.reset_cause()
    return _RESET_CAUSES[cause if cause < len(_RESET_CAUSES) else 0]
