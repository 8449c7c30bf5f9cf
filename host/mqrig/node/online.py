"""Waits for a node that was just started to come online."""

import math
import time
from collections.abc import Callable, Sequence

from mqrig.mqtt.client import Message
from mqrig.node.fleet import ALIVE
from mqrig.node.lines import LogLine
from mqrig.util.deadline import Deadline

MESSAGE_S = 10.0
"""How long after the board says that it is online its message may still come."""
REBOOT_S = 2  # Until then, the REPL's banner may be from before the reset.
_LOOK_S = 0.05


def is_up(status: Message) -> bool:
    """A retained status may be an earlier run's."""
    return not status.retained and status.text in ALIVE


def await_online(
    find_status: Callable[[float], Message | None] | None,
    read_log: Callable[[], Sequence[LogLine]],
    timeout_s: float,
    retrying_s: float = math.inf,
) -> Message | None:
    """The node's word that it is up, or None as soon as its log shows that none will come.

    `find_status` waits so many seconds for a status that `is_up`. Without it, the wait ends when
    the log says `online`. A step of the connect that keeps failing for `retrying_s` ends it too.
    """
    deadline, reboot = Deadline(timeout_s), Deadline(REBOOT_S)
    while True:
        if not find_status:
            time.sleep(_LOOK_S)
        elif status := find_status(_LOOK_S):
            return status
        lines = read_log()
        ended = lines and lines[-1].at_repl and reboot.passed
        if ended or any(line.crash for line in lines):
            return None
        if online := next((line for line in lines if line.online), None):
            if not find_status or Deadline(MESSAGE_S, online.monotonic_s).passed:
                return None
        elif deadline.passed or _failing_s(lines) >= retrying_s:
            return None


def _failing_s(lines: Sequence[LogLine]) -> float:
    """For how long the step that failed last has been failing."""
    failures = [(step[0], line.monotonic_s) for line in lines if (step := line.failed_step)]
    times_s = [at_s for step, at_s in failures if step == failures[-1][0]]
    return times_s[-1] - times_s[0] if times_s else -math.inf
