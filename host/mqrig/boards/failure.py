"""Why an app stopped, or never came online, as its board's log shows it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mqrig.boards.diagnosis import advice_for, fault_of
from mqrig.errors import CheckFailed
from mqrig.node.lines import LogLine, Traceback, tracebacks

WATCHDOG = "the watchdog reset the board"
STARTING = "mqrig: starting the app"
"""The launcher's line before an app without mqnode."""

_STEPS = {
    "wifi": "joining Wi-Fi",
    "dns": "looking up the broker's name",
    "tcp": "reaching the broker",
    "tls": "the TLS handshake",
    "mqtt": "logging in to the broker",
    "subscribe": "subscribing",
}
_RESET = re.compile(r"rst:0x(?!.*SLEEP)|MPY: soft reboot")
_NOT_THE_APPS = re.compile(
    r'.*mqtap \w+ \{.*\}$|MicroPython v\S+.*; |Type "help\(\)" |>>> $'
    r'|mqmarks \{|  File "(mq(start|marks)\.py"|mqnode/(\w+/)?launch\.py")'
)
_DEAD_TASK = "Task exception wasn't retrieved"
_LINES_SHOWN = 8


class Crashed(CheckFailed):
    """The app failed as it started."""


@dataclass(frozen=True)
class Crash:
    cause: str
    """One line, with the place if there is one."""
    traceback: Traceback | None = None


def is_the_apps(line: LogLine) -> bool:
    """Whether the app or its board printed this, and not the launcher, the tap or the REPL."""
    return not _NOT_THE_APPS.match(line.text)


def find_crash(lines: Sequence[LogLine], resets: bool = False) -> Crash | None:
    """What ended the app. With `resets`, so does an exception on which it resets the board."""
    started = False
    for at, line in enumerate(lines):
        if line.crash:
            return Crash(line.crash, next(reversed(tracebacks(lines[:at])), None))
        if (fault := fault_of(line.text)) == "watchdog reset":
            return Crash(WATCHDOG)
        if fault == "panic":
            return Crash(f"the chip failed: {line.text}")
        # The ROM prints up to two lines before it names a reset.
        reach = 1 if line.at_repl else 3 if resets and started and _RESET.match(line.text) else 0
        if reach and (printed := _ends_with_traceback(lines[:at], reach)):
            return Crash(str(printed), printed)
        started = started or STARTING in line.text
    return None


def find_dead_task(lines: Sequence[LogLine]) -> Crash | None:
    """What ended one of the app's asyncio tasks, while the others went on."""
    first = next((at for at, line in enumerate(lines) if _DEAD_TASK in line.text), len(lines))
    return next((Crash(str(each), each) for each in tracebacks(lines[first:])), None)


def find_fault(lines: Sequence[LogLine], given_up: bool = False) -> CheckFailed | None:
    """What rules out a good start. A dead task does only once the wait is `given_up`."""
    if any(fault_of(line.text) == "brownout" for line in lines):
        return CheckFailed("the board's power fails (brownout); use a better cable or supply")
    if not (crash := find_crash(lines, resets=True) or (given_up and find_dead_task(lines))):
        return None
    printed = crash.traceback.lines if crash.traceback else ()
    launcher = max((at for at, line in enumerate(printed) if '"mqstart.py"' in line), default=0)
    shown = "".join(f"\n  {line}" for line in printed[:1] + printed[launcher + 1 :])
    launched = launcher or any(STARTING in line.text or line.level for line in lines)
    if not launched and 'File "boot.py"' in shown:
        return CheckFailed(f"the board's own boot.py fails, so no app starts.{shown}")
    advice = advice_for(crash.cause)
    return Crashed(f"the app crashed: {crash.cause}{shown}" + (f"\n{advice}" if advice else ""))


def why_not_online(lines: Sequence[LogLine], timeout_s: float, status_topic: str = "") -> str:
    """For a start without a fault."""
    if any(line.online for line in lines):
        return (
            f"the node connected, but nothing arrived on {status_topic}; the broker's access rules"
            " must let this login write and read there"
        )
    if failed := failed_step(lines):
        return f"it stopped at {_STEPS[failed[0]]}: {failed[1]}"
    is_plain = any(STARTING in line.text for line in lines)
    if any(line.at_repl for line in lines):
        what = " without connecting." if is_plain else "; does it call node.run()?"
        return f"the app ended{what}{last_words(lines)}"
    if is_plain or any(line.trouble for line in lines):
        doubt = "."
    elif any(line.level for line in lines):
        doubt = "; does the app call node.run() or node.step()?"
    else:
        doubt = "; does the board's own boot.py end, and does the app make a Node()?"
    return f"it was not online in {timeout_s:g} s{doubt}{last_words(lines)}"


def failed_step(lines: Sequence[LogLine]) -> tuple[str, str] | None:
    """The last step of a connect that failed, and why."""
    return next(filter(None, (line.failed_step for line in reversed(lines))), None)


def last_words(lines: Sequence[LogLine]) -> str:
    begin = max((at + 1 for at, line in enumerate(lines) if STARTING in line.text), default=0)
    said = [line.text for line in lines[begin:] if line.text and is_the_apps(line)]
    return " It said:" * bool(said) + "".join(f"\n  {text}" for text in said[-_LINES_SHOWN:])


def _ends_with_traceback(lines: Sequence[LogLine], reach: int) -> Traceback | None:
    """One that the app printed earlier, and survived, does not count."""
    said = [line.text for line in lines if line.text and is_the_apps(line)]
    printed = tracebacks(lines)
    return printed[-1] if printed and printed[-1].lines[-1] in said[-reach:] else None
