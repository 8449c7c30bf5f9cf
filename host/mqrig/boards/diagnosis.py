"""Gives every line of a serial log a level, and names crashes, resets and boot loops."""

import math
import re
from collections import deque
from dataclasses import dataclass
from typing import Any

from mqrig.node.lines import LogLine, TracebackReader
from mqrig.util.paths import own_table

_LOOP_BOOTS = 3
_LOOP_WINDOW_S = 15
_IDF_LINE = re.compile(r"(?:\\x1b\[[\d;]*m)?([EWIDV]) \(\d+\) ")
_IDF_LEVELS = {"E": "ERROR", "W": "WARN", "I": "INFO", "D": "DEBUG", "V": "DEBUG"}
_ROM_RESET = re.compile(r"rst:0x[0-9a-f]+ \((\w+)\)")
_ROM_READ_ERROR = re.compile(r"invalid header: 0x|flash read err")
_ROM_DONE = re.compile(r"(?:load:|entry )0x")

_KNOWN = own_table("boards/diagnosis.toml")
_FAULTS: dict[str, Any] = _KNOWN["faults"]
_MARKERS = {name: re.compile("|".join(fault["lines"])) for name, fault in _FAULTS.items()}
_CALLBACK_FAILED = re.compile(r"Un(caught|handled) exception in |Task exception wasn't retrieved")
_DUMP_END = "Rebooting..."


def fault_of(text: str) -> str | None:
    """The failure of the chip or of MicroPython itself that a line tells of."""
    return next((fault for fault, marker in _MARKERS.items() if marker.search(text)), None)


def advice_for(cause: str) -> str | None:
    """For an exception that comes of code for older firmware, or for another kind of board."""
    known = _KNOWN["exceptions"]
    return next((each["advice"] for each in known if re.search(each["sign"], cause)), None)


@dataclass(frozen=True)
class Entry:
    time_s: float
    level: str
    text: str
    """Safe to print."""
    is_note: bool = False
    """Our words, not the board's."""


class Diagnoser:
    def __init__(self) -> None:
        self._fault: str | None = None
        # The time of each recent boot, and the fault that led to it.
        self._boots: deque[tuple[float, str | None]] = deque(maxlen=_LOOP_BOOTS)
        self._looping = self._dump_ended = False
        self._heard_rom = False
        self._rom_starts = 0  # Both since the ROM last got as far as loading something.
        self._read_errors = 0
        self._uptime_s = math.inf
        self._tracebacks = TracebackReader()

    def read(self, line: LogLine) -> list[Entry]:
        """The line, followed by any notes on it."""
        level, notes = self._judge(line)
        ours = [Entry(line.time_s, "ERROR", f"*** {note}", is_note=True) for note in notes]
        return [Entry(line.time_s, level, line.text), *ours]

    def _judge(self, line: LogLine) -> tuple[str, list[str]]:
        in_traceback, found = bool(self._tracebacks.lines), self._tracebacks.read(line.text)
        if line.level or _ROM_DONE.match(line.text):
            self._rom_starts = self._read_errors = 0
        if line.level:
            return line.level, self._node_line(line)
        if reset := _ROM_RESET.search(line.text):
            return "INFO", self._rom_reset(reset[1], line.monotonic_s)
        if _ROM_READ_ERROR.search(line.text):
            # A flash that powers up slowly fails once. An empty one fails every time.
            self._read_errors += 1
            return ("ERROR", self._name("no firmware")) if self._read_errors > 1 else ("INFO", [])
        if found:
            place = f" at {found.place}" if found.place else ""
            return "ERROR", [f"traceback: {found.exception}{place}"]
        if fault := fault_of(line.text):
            # With no reset heard since the last dump, its lines were lost.
            notes = self._boot("", line.monotonic_s) if self._dump_ended else []
            return "ERROR", notes + self._name(fault)
        if in_traceback or self._tracebacks.lines or _CALLBACK_FAILED.match(line.text):
            return "ERROR", []
        if idf := _IDF_LINE.match(line.text):
            return _IDF_LEVELS[idf[1]], []
        in_dump = self._fault in ("panic", "watchdog reset") and not self._dump_ended
        self._dump_ended |= in_dump and line.text == _DUMP_END
        return ("ERROR" if in_dump else "INFO"), []

    def _rom_reset(self, reset_name: str, time_s: float) -> list[str]:
        self._heard_rom = True
        if "RTCWDT" in reset_name and (self._rom_starts or self._read_errors):
            self._rom_starts += 1  # The ROM tries again by itself; no app has stood still.
            return self._boot("", time_s) if self._rom_starts > 2 and not self._fault else []
        self._rom_starts, self._read_errors = 1, 0
        return self._boot(reset_name, time_s)

    def _node_line(self, line: LogLine) -> list[str]:
        # Native USB loses the ROM's lines. A reset then shows as uptime that has gone back.
        went_back = (line.uptime_s or 0) < self._uptime_s and not self._heard_rom
        self._uptime_s, self._heard_rom = line.uptime_s or 0, False
        notes = []
        if went_back and (line.reset or line.crash) and line.reset != "soft":
            notes = self._boot(line.reset or "", line.monotonic_s)
        if line.crash:
            self._fault = "app crash"
        elif self._fault in _FAULTS:
            self._fault, self._dump_ended = None, False  # The node runs, whatever was printed.
        return notes

    def _name(self, fault: str) -> list[str]:
        if self._fault in _FAULTS:
            return []
        self._fault = fault
        return [f"{fault}: {_FAULTS[fault]['advice']}"]

    def _boot(self, reset_name: str, time_s: float) -> list[str]:
        notes = []
        for fault, signs in _FAULTS.items():
            if "reset" in signs and re.search(signs["reset"], reset_name):
                notes += self._name(fault)
        cause, self._fault, self._dump_ended = self._fault, None, False
        if cause is None and "SLEEP" in reset_name.upper():
            self._boots.clear()
        else:
            self._boots.append((time_s, cause))
        return notes + self._boot_loop()

    def _boot_loop(self) -> list[str]:
        causes = [cause for _, cause in self._boots if cause]
        span_s = self._boots[-1][0] - self._boots[0][0] if self._boots else 0
        is_rapid = len(self._boots) == _LOOP_BOOTS and span_s <= _LOOP_WINDOW_S
        was_looping, self._looping = self._looping, is_rapid or len(causes) == _LOOP_BOOTS
        if was_looping or not self._looping:
            return []
        why = f" ({', '.join(dict.fromkeys(causes))})" if causes else ""
        return [f"boot loop: {_LOOP_BOOTS} resets in {span_s:.0f} s{why}"]
