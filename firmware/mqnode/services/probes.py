"""Answers the rig's probes. Loaded when the first one arrives."""

import json
from time import ticks_diff, ticks_ms, ticks_us

from mqgaps import Recording
from mqnode.base import Any, const
from mqnode.core.node import Node
from mqnode.timing import Task

_RECORDING_MS = const(26 * 3_600_000)
_TIMED_SLOTS = const(48)


class Probes:
    def __init__(self, node: Node) -> None:
        self._node, self._loop = node, node.loop
        self._expiry: Task | None = None
        self._control: Any = None

    def handle(self, name: str, payload: bytes, qos: int) -> None:
        loop = self._loop
        if name == "echo":
            gaps, now_ms = loop.gaps, loop.clock.now_ms() or "-"
            handler_us = ticks_diff(ticks_us(), gaps.read_at)
            header = "%d %d %s %s\n" % (gaps.last_us, handler_us, now_ms, gaps.last_task)
            self._reply(name, header.encode() + payload, qos)
        elif name == "puback":
            if loop.link.session and len(loop.link.session.inflight) < _TIMED_SLOTS:
                self._reply("void", payload, 1, (self, (ticks_us(), payload, qos), ticks_ms()))
        elif name == "gaps":
            self._reply(name, json.dumps(self._gaps(payload)).encode(), qos)
        elif name == "work":
            self._reply(name, json.dumps(self._work()).encode(), qos)
        elif name == "log":
            loop.sender.reporter.replay_log(0)
        elif name == "control" and self._node.settings["rig"]:
            from mqnode.services.control import Control

            self._control = self._control or Control(loop)
            self._reply(name, self._control.handle(payload), qos)

    def acked(self, request: tuple[int, bytes, int]) -> None:
        sent_at, payload, qos = request
        header = b"%d\n" % ticks_diff(self._loop.gaps.read_at, sent_at)
        self._reply("puback", header + payload, qos)

    def _reply(self, name: str, payload: bytes, qos: int, receipt: Any = None) -> None:
        """At once, so that it times the link and not the stores. It is never sent again."""
        topic = self._node.topic("probe/out/" + name).encode()
        self._loop.sender.send_now((topic, payload, qos, False, 0, 0, None), receipt)

    def _work(self) -> dict[str, object]:
        node, router = self._node, self._node.router
        tasks = [
            dict(_runs(task), period_ms=task.period_ms or None, due_ms=max(0, due_ms))
            for due_ms, task in self._loop.schedule.pending()
            if task.kind in ("app", "punctual")
        ]
        found = [(node.topic("set/" + name), each) for name, each in router.commands.items()]
        found += [(text, each) for text, some in router.subscriptions.items() for each in some]
        handlers = [dict(_runs(each), filter=text) for text, each in found if each.of_app]
        gap_us, holder = node.gaps.longest_since_boot()
        return {"tasks": tasks, "handlers": handlers, "longest": {"us": gap_us, "task": holder}}

    def _gaps(self, payload: bytes) -> object:
        loop = self._loop
        words = "".join(chr(byte) for byte in payload[:80] if 32 <= byte < 127)
        action, _, token = words.partition(" ")
        if action == "start":
            loop.gaps.record(Recording(token, loop.schedule.skipped, loop.gaps.open()[0]))
        recording = loop.gaps.recording
        if not recording or recording.token != token:
            return {"token": token, "error": "no such recording"}
        if self._expiry:
            self._expiry.cancel()
        if action == "stop":
            recording.add_gap(*loop.gaps.open())  # Or it would count as time spent listening.
            self._forget()
        else:
            self._expiry = loop.schedule.add(self._forget, _RECORDING_MS)
        report = recording.report(loop.schedule.skipped)
        if action == "next":
            loop.gaps.record(Recording(token, loop.schedule.skipped, 0))
        return report

    def _forget(self) -> None:
        self._loop.gaps.record(None)


def _runs(work: Any) -> dict[str, object]:
    return {"name": getattr(work.function, "__name__", "task"), "runs": work.runs}
