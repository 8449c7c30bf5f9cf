"""Sees a restarted board's app run, or says where it stopped."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from mqrig.boards.failure import (
    STARTING,
    Crashed,
    failed_step,
    find_fault,
    last_words,
    why_not_online,
)
from mqrig.boards.reach import given_host_address
from mqrig.brokers.choice import Broker
from mqrig.errors import CheckFailed, MqrigError, RigError
from mqrig.mqtt.address import BrokerAddress
from mqrig.node.fleet import ALIVE
from mqrig.node.lines import LogLine, tracebacks
from mqrig.node.online import await_online, is_up
from mqrig.node.topics import Topics
from mqrig.node.view import NodeView
from mqrig.util.deadline import Deadline

log = logging.getLogger(__name__)

RETRYING_S = 10.0
"""How long a step may keep failing before that is taken as the answer."""
_FALLBACK_S = 30  # What a network that does not let the node in costs it.
WATCH_S = 10.0
"""How long an app without mqnode is watched: enough to join Wi-Fi and meet its broker."""

ReadLog = Callable[[], Sequence[LogLine]]

OFFLINE = "but it is not online"
_DONE = "the files were copied, but"


def listen(stack: ExitStack, port: str, broker: BrokerAddress, topics: Topics) -> NodeView | None:
    host = given_host_address()
    if host and broker.host == host.dialled:
        broker = dataclasses.replace(broker, host=host.listening)
    broker = dataclasses.replace(broker, of_a_node=bool(broker.login))
    try:
        return stack.enter_context(NodeView(Broker(broker), topics, ["status"]))
    except MqrigError as error:
        log.warning("%s: this computer cannot confirm through the broker: %s", port, error)
        return None


def confirm_node(
    read_log: ReadLog, node: NodeView | None, topic: str, timeout_s: float, fallbacks: int = 0
) -> str:
    """Returns how it is known that the node is online.

    With `fallbacks`, further networks and brokers, a failure says nothing about the next try.
    """
    timeout_s += fallbacks * _FALLBACK_S
    retrying_s = math.inf if fallbacks else RETRYING_S
    find_status = None if node is None else partial(node.wait, "status", is_up, 0)
    if await_online(find_status, read_log, timeout_s, retrying_s):
        return f"confirmed by its message on {topic}"
    lines = read_log()
    if fault := find_fault(lines):
        raise fault
    if node is None and any(line.online for line in lines):
        return "by its own log"
    if not any(line.text for line in lines):
        raise RigError(f"{_DONE} it is silent since its reset; press RESET and run `mqrig monitor`")
    raise CheckFailed(f"{_DONE} {why_not_online(lines, timeout_s, topic)}")


def warn_if_id_was_in_use(node: NodeView, port: str, node_id: str) -> None:
    """For a board that is new to this id. One that it replaces may still be shown as up."""
    if before := node.wait("status", lambda each: each.retained and each.text in ALIVE, 0, 0):
        log.warning(
            "%s: %s was %s already, so two boards use this id. Unless this one replaces the other,"
            " deploy to it again with another id",
            *(port, node_id, before.text),
        )


def confirm_quiet_node(read_log: ReadLog, timeout_s: float) -> str:
    """For one that is heard neither through the broker nor in its log, unless it crashes."""
    await_online(None, read_log, min(timeout_s, WATCH_S))
    if fault := find_fault(read_log()):
        raise fault
    return "restarted; its log_level hides whether it is online"


def confirm_plain_app(read_log: ReadLog, own_boot: bool, timeout_s: float) -> str:
    """Returns what was seen. `own_boot` says whether a boot.py of the board's runs first."""
    watch_s = min(timeout_s, WATCH_S)
    Deadline(timeout_s if own_boot else watch_s).poll(
        lambda: _starts(read_log()) or _end(read_log())
    )
    end = Deadline(watch_s if _starts(read_log()) else 0).poll(lambda: _end(read_log()), 0.05)
    return end or _sum_up(read_log(), own_boot, watch_s)


def watch_old_app(read_log: ReadLog, timeout_s: float) -> str:
    """After a roll-back: what its log shows."""
    await_online(None, read_log, timeout_s, RETRYING_S)
    lines = read_log()
    if any(line.online for line in lines):
        return "and online"
    fails = find_fault(lines) or failed_step(lines) or any(line.at_repl for line in lines)
    return OFFLINE if fails else "though its log does not show whether it is online"


def _starts(lines: Sequence[LogLine]) -> int:
    return sum(STARTING in line.text for line in lines)


def _end(lines: Sequence[LogLine]) -> str | None:
    if fault := find_fault(lines):
        raise fault
    if any(line.at_repl for line in lines):
        return "the app ran to its end without an error"
    if any(line.text.startswith("rst:") and "SLEEP" in line.text for line in lines):
        return "the app ran, slept and woke; it has no mqnode to confirm more with"
    return None


def _sum_up(lines: Sequence[LogLine], own_boot: bool, watched_s: float) -> str:
    if (starts := _starts(lines)) > 2:
        raise Crashed(f"the app restarted the board {starts - 1} times.{last_words(lines)}")
    if not starts:
        if own_boot:
            raise CheckFailed(f"{_DONE} the app did not start; does the board's own boot.py end?")
        return "restarted, but its log does not show whether the app runs"
    watched = f"no crash in {watched_s:g} s"
    if starts > 1:
        watched += ", but one restart"
    if printed := tracebacks(lines):
        watched += f", though it printed {printed[-1]}"
    return f"the app runs ({watched}); it has no mqnode to confirm that it is online"
