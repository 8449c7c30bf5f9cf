"""Connect time and awake time by phase, from what the node says in `info`."""

import math
import time
from collections.abc import Sequence

from mqrig.errors import RigError
from mqrig.measure.plan import Plan
from mqrig.measure.result import BESIDE_CONNECT, Result
from mqrig.payloads import json_object
from mqrig.remote import RemoteNode
from mqrig.rig import Rig
from mqrig.stats import Summary

_ORDER = ("wifi", "dns", "clock", "tcp", "tls", "mqtt", "subscribe")
_NOT_DONE_MS = 1  # What it takes to see that the node has Wi-Fi, or the time, already.
_CONNECTS, _CONNECTS_TIME_S = 20, 3
_WAKES, _WAKES_TIME_S = 10, 15
_LONGEST_SLEEP_AWAITED_MS = 5000
_WAKE_TIMEOUT_S = 30

Times = dict[str, float]


def reported(node: RemoteNode, key: str, since: int) -> list[Times]:
    """The phases under `key`, once for each connection since the mark."""
    infos = (json_object(message.payload) for message in node.seen("info", since))
    by_connection = {f"{info.get('boot')} {info.get('connects')}": info for info in infos}
    found = (_times(info.get(key)) for info in by_connection.values())
    return [times for times in found if "total" in times]


def connect_time(connects: Sequence[Times]) -> Summary:
    """Without joining Wi-Fi and setting the clock, so that every sample times the same work."""
    return Summary.of(
        [each["total"] - sum(each.get(part, 0) for part in BESIDE_CONNECT) for each in connects]
    )


def add_phases(result: Result, node: RemoteNode, since: int) -> None:
    connects, wakes = reported(node, "connect_ms", since), reported(node, "awake_ms", since)
    result.metrics["connect_ms"] = connect_time(connects)
    result.phases["connect_ms"] = _by_phase([*connects[:1], *map(_really_done, connects[1:])])
    if wakes:
        result.metrics["awake_ms"] = Summary.of([each["total"] for each in wakes])
        result.phases["awake_ms"] = _by_phase(wakes)


def add_connects(result: Result, rig: Rig, plan: Plan) -> None:
    lost = 0
    try:
        if rig.node.status == "online":
            _repeat_connect(rig, plan)
        else:
            result.notes.append(f"The node was {rig.node.status} at the end of the run.")
    except RigError as error:  # The probes' figures stand all the same.
        result.notes.append(f"A reconnect failed: {error}")
        lost = 1
    add_phases(result, rig.node, rig.started_at)
    result.metrics["connect_ms"].lost = lost


def add_wakes(result: Result, rig: Rig, plan: Plan) -> None:
    result.notes.append("The app sleeps, so its wakes were timed in place of round trips.")
    if _repeat_wake(rig, plan):
        result.notes.append("Long sleeps were ended by a reset, so those wakes are cold starts.")
    add_phases(result, rig.node, rig.started_at)


def _repeat_connect(rig: Rig, plan: Plan) -> None:
    """As often as asked; by default as often as fits in a few seconds, and politeness allows."""
    wanted = plan.connects or (1 if rig.broker.remote else _CONNECTS)
    deadline = math.inf if plan.connects else time.monotonic() + _CONNECTS_TIME_S
    earlier = reported(rig.node, "connect_ms", rig.started_at)
    takes_s = (connect_time(earlier).min or 0) / 1000
    for done in range(1, wanted):
        started_s = time.monotonic()
        if started_s + takes_s > deadline:
            return
        plan.progress("Reconnecting", done, wanted)
        marks = rig.node.mark(), rig.board.log.mark()
        rig.control("reconnect")
        rig.wait_online(*marks)
        rig.node.wait("info", since=marks[0])
        takes_s = time.monotonic() - started_s


def _repeat_wake(rig: Rig, plan: Plan) -> int:
    """Let a sleeping node wake several times. Returns how many of its sleeps were cut short."""
    wanted = plan.samples or max(_WAKES, plan.at_least)
    bounded = not (plan.samples or plan.at_least)
    deadline = time.monotonic() + _WAKES_TIME_S if bounded else math.inf
    resets = 0
    while (done := len(reported(rig.node, "awake_ms", rig.started_at))) < wanted:
        if time.monotonic() > deadline:
            break
        plan.progress("Timing wakes", done, wanted)
        mark, sleep_ms = rig.node.mark(), rig.node.info.get("sleep_ms", 0)
        if rig.broker.remote:
            time.sleep(2)  # Each wake is a burst of messages.
        if sleep_ms > _LONGEST_SLEEP_AWAITED_MS:
            rig.board.reset()
            resets += 1
        if not rig.node.wait("status", lambda each: each.text == "sleeping", mark, _WAKE_TIMEOUT_S):
            break
    return resets


def _times(value: object) -> Times:
    items = value.items() if isinstance(value, dict) else ()
    return {name: ms for name, ms in items if isinstance(ms, int | float) and 0 <= ms < 1e12}


def _really_done(times: Times) -> Times:
    return {
        name: ms for name, ms in times.items() if name not in BESIDE_CONNECT or ms > _NOT_DONE_MS
    }


def _by_phase(reports: Sequence[Times]) -> dict[str, Summary]:
    names = {name for each in reports for name in each} - {"total"}
    ordered = [name for name in _ORDER if name in names] + sorted(names - set(_ORDER))
    return {name: Summary.of([each[name] for each in reports if name in each]) for name in ordered}
