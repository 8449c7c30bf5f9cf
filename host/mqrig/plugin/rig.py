"""The `rig` fixture: what a test can do to a node, and wait for."""

import itertools
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from mqrig.bench.bench import Bench
from mqrig.boards.base import Board, Unsupported
from mqrig.boards.log import LogTimeout
from mqrig.brokers.choice import Broker
from mqrig.brokers.proxy import FaultProxy
from mqrig.errors import MqrigError, UsageError
from mqrig.mqtt.client import Client, Message
from mqrig.mqtt.filters import matcher
from mqrig.mqtt.payloads import json_object
from mqrig.mqtt.retained import read_retained
from mqrig.node import forms
from mqrig.node.lines import LogLine
from mqrig.plugin.changes import node_changes
from mqrig.plugin.journal import Journal
from mqrig.plugin.reporting import record
from mqrig.project.app import read_app
from mqrig.project.variant import with_constants
from mqrig.settings import Settings

if TYPE_CHECKING:
    from mqrig.measure.result import Result

TIMEOUT_S = 60
_ANY = object()
_SUBSCRIBING_S = 10


class Rig:
    """Topics are named as in the manual's table; for an app without mqnode, as its source has them.

    Each topic, and the log, is read in order: a wait takes up where the last one ended, so it
    misses nothing that came before the call. A fault first skips all that is unread, so that
    what follows cannot pass on old news. A wait that runs out raises TimeoutError.
    """

    def __init__(self, bench: Bench, journal: Journal, test: pytest.Item, shared: Settings) -> None:
        self.id = bench.id
        self.board: Board = bench.board
        self.broker: Broker = bench.broker
        self.mount = bench.mount
        """What goes before a topic that the app names itself; empty on a private broker."""
        self.hide_secrets = bench.hide_secrets
        self._bench = bench
        self._journal = journal
        self._test = test
        self._shared = shared
        self._calls = itertools.count(1)
        self._log_start = self._log_read = self._status_read = bench.board.log.mark()
        if bench.proxy:
            bench.proxy.before_fault = self.skip_unread

    @property
    def client(self) -> Client:
        """For topics outside the node's own."""
        return self._journal.client

    @property
    def proxy(self) -> FaultProxy:
        """The network between board and broker."""
        if self._bench.proxy is None:
            raise Unsupported("the board reaches this broker directly; leave out --mqrig-broker")
        return self._bench.proxy

    @property
    def log(self) -> str:
        """All that the board has printed in this test."""
        return self.board.log.text(self._log_start)

    def topic(self, name: str) -> str:
        return self._journal.topic(name)

    def start(
        self,
        path: Path | str | None = None,
        *,
        device: str | None = None,
        constants: Mapping[str, object] | None = None,
        tls: bool | None = None,
        wait: bool = True,
        **changes: Any,
    ) -> None:
        """Boot an app, given relative to the test's file, with changes to the settings.

        `app` is that path, or as a dict changes `[app]`. `device` picks a `[devices.<id>]`.
        """
        if not isinstance(changes.get("app", {}), dict):
            path = changes.pop("app")
        changes = node_changes(self._shared, device, changes)
        bench, virtual = self._bench, self.board.kind == "virtual"
        if tls and not (self.broker.private or self.broker.address.tls):
            raise Unsupported(f"{self.broker.address} has no TLS; leave out --mqrig-broker")
        chosen = read_app(self._test.path.parent / path if path else bench.app)
        chosen = with_constants(chosen, constants) if constants else chosen
        if virtual:
            self.board.cut_power()
        before = time.monotonic(), bench.node.mark()
        self._log_read = self._status_read = self.board.log.mark()
        self._journal.follow(None if chosen.uses_mqnode else bench.mount)
        bench.start(chosen, tls=tls, wait=False, **changes)
        reset_s = time.monotonic()
        # A real board's last app talks until the reset, and a virtual one may be up by now.
        since_s, since = before if virtual else (reset_s, bench.node.mark())
        self._journal.forget(since_s)
        if wait:
            online = bench.wait_online(since, self._log_read)
            bench.reset_to_online_ms = max(online.received_s - reset_s, 0) * 1000
            self.wait_for_status(online.text)

    def command(self, name: str, payload: object = b"") -> None:
        self._need_mqnode("command", "publish")
        data = payload if isinstance(payload, str | bytes) else json.dumps(payload)
        data = data.encode() if isinstance(data, str) else data
        self.publish(*forms.command(self._bench.topic.layout, name, data, next(self._calls)))

    def publish(self, name: str, payload: object = b"", qos: int = 1, retain: bool = False) -> None:
        """Text and bytes go as they are, anything else as JSON."""
        data = payload if isinstance(payload, str | bytes) else json.dumps(payload)
        if tap := self._bench.tap:  # It is online before it has subscribed.
            tap.wait(
                lambda: tap.connected and matcher([*tap.filters])(name),
                self._bench.log_mark,
                0 if retain else _SUBSCRIBING_S,
            )
        self._bench.node.pacer.admit(2)
        self.client.publish(self.topic(name), data, qos, retain)
        if retain:
            self._bench.node.retained_topics.add(self.topic(name))

    def messages(self, name: str = "#") -> list[Message]:
        """All since the start, whether read or not."""
        return self._journal.messages(name)

    def retained(self, name: str) -> Message | None:
        """What a client that subscribes now is given."""
        with Client(self.broker.address) as client:
            return next(iter(read_retained(client, self.topic(name), qos=1).values()), None)

    def wait_for_message(
        self, name: str, matches: Callable[[Message], object] = bool, timeout_s: float = TIMEOUT_S
    ) -> Message:
        __tracebackhide__ = True
        return self._journal.wait(name, matches, "such message", timeout_s)

    def wait_for_status(self, status: str, timeout_s: float = TIMEOUT_S) -> Message:
        __tracebackhide__ = True
        if tap := self._bench.tap:
            event = tap.wait_for_status(status, self._status_read, timeout_s)
            self._status_read = event.mark + 1
            return Message("status", status.encode(), 0, False, event.at_s)
        return self._journal.wait(
            "status", lambda m: m.text == status, status, timeout_s, plain=True
        )

    def wait_for_state(self, name: str, value: object = _ANY, timeout_s: float = TIMEOUT_S) -> Any:
        """Returns the value."""
        __tracebackhide__ = True
        self._need_mqnode("wait_for_state", "wait_for_message")

        def matches(message: Message) -> bool:
            state = json_object(message.payload)
            return "value" in state and (value is _ANY or state["value"] == value)

        wanted = "value" if value is _ANY else repr(value)
        message = self._journal.wait(f"state/{name}", matches, wanted, timeout_s, plain=True)
        return message.json()["value"]

    def wait_for_telemetry(
        self, matches: Callable[[Any], object] = bool, timeout_s: float = TIMEOUT_S
    ) -> Any:
        """Returns the reading, with its `ts`, `seq` and `data`; `matches` is given the same."""
        __tracebackhide__ = True
        self._need_mqnode("wait_for_telemetry", "wait_for_message")
        return self._journal.wait(
            "telemetry", lambda m: matches(json_object(m.payload)), "such reading", timeout_s, True
        ).json()

    def wait_for_log(self, pattern: str, timeout_s: float = TIMEOUT_S) -> LogLine:
        """The next line in which the regular expression is found."""
        __tracebackhide__ = True
        try:
            line = self.board.log.wait_for(pattern, timeout_s, self._log_read)
        except LogTimeout:
            raise TimeoutError(f"no log line with '{pattern}' in {timeout_s:g} s") from None
        self._log_read += self.board.log.lines(self._log_read).index(line) + 1
        return line

    def skip_unread(self) -> None:
        """Make waits look only at what comes from now on."""
        self._journal.skip_unread()
        self._log_read = self._status_read = self.board.log.mark()

    def drop_link(self, for_ms: float = 0) -> None:
        """Reset the node's connection, and refuse new ones until this returns."""
        self.proxy.refuse(for_ms > 0)
        self.proxy.reset()
        time.sleep(for_ms / 1000)
        self.proxy.refuse(False)

    def restart_broker(self) -> None:
        if self.broker.private is None:
            raise Unsupported(f"{self.broker.address} is not ours to restart")
        self.proxy.refuse()  # Until we listen again, or the node's first words would be missed.
        self.broker.private.restart()
        for client in (self.client, self._bench.client, self._bench.node.client):
            client.wait_connected()
            client.publish(self._bench.topic("probe/end"))  # Acknowledged after its subscriptions.
        self.proxy.refuse(False)

    def drop_wifi(self, for_ms: int = 1000) -> None:
        """The node must be online, since it is asked to leave the network. Returns at once."""
        self.skip_unread()
        self._bench.control("drop_wifi", ms=for_ms)

    def cut_power(self, silently: bool = False) -> None:
        """The broker learns of it at once; `silently`, as in the field, by its keep-alive."""
        self.skip_unread()
        if silently or self._bench.proxy:  # No will may come before the last fault, which skips.
            self.proxy.strand()
        self.board.cut_power()
        if self._bench.proxy and not silently:
            self.proxy.reset()

    def restore_power(self) -> None:
        self.board.restore_power()

    def reset(self) -> None:
        self.skip_unread()
        self.board.reset()

    def stop(self) -> None:
        """Ctrl-C: an orderly stop."""
        self.skip_unread()
        self.board.interrupt()

    def stall(self, ms: int, every_ms: int | None = None) -> None:
        """Block the node's loop, once or again and again; 0 ends it."""
        self._bench.control("stall", ms=ms, **({"every_ms": every_ms} if every_ms else {}))

    def measure(self, *budgets: str, **plan: Any) -> "Result":
        """As `mqrig measure`, whose `duration_s`, `skip_s`, `send`, `qos` and so on it takes."""
        from mqrig.measure.budgets import check, parse_budget, with_needs  # Few tests need these.
        from mqrig.measure.plan import Plan
        from mqrig.measure.run import measure

        __tracebackhide__ = True
        try:
            limits = [parse_budget(text) for text in budgets]
            result = measure(self._bench, with_needs(Plan(**plan), limits))
        except MqrigError as error:  # Its message says it all; our frames would bury the test's.
            raise error.with_traceback(None) from None
        self.skip_unread()
        record(self._test, result)
        broken = [str(each) for each in check(result, limits) if not each.passed]
        if broken or result.failure:
            findings = (f"{each.text} {each.remedy}" for each in result.findings)
            pytest.fail("\n".join(filter(None, [*broken, result.failure, *findings])))
        return result

    def _need_mqnode(self, call: str, instead: str) -> None:
        __tracebackhide__ = True
        if self._bench.tap:
            raise UsageError(f"rig.{call} is for mqnode's topics; use rig.{instead} with the app's")
