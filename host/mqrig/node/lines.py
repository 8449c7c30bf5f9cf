"""What a line of a board's log says: mqnode's own lines, and MicroPython's tracebacks."""

import itertools
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from mqrig.util.text import printable

LEVELS = ("DEBUG", "INFO", "WARN", "ERROR")

_NODE_LINE = re.compile(rf" *(\d+\.\d{{3}}) ({'|'.join(LEVELS)}) +(.*)")
_BOOT = re.compile(r"boot .*, reset: (\S+).*")
_CRASH = re.compile(r"app crashed: (.*?)(?:; restart in .*)?")
_STEP_FAILED = re.compile(r"(wifi|dns|tcp|tls|mqtt|subscribe) failed: (.*?)(?:; retry in \d+ ms)?")
_FRAME = re.compile(r' +File "(.*)", line (\d+)')
_LAUNCHER = re.compile(r"(?:^|/)(?:mqstart|mqnode/(?:\w+/)?launch)\.py$")
_DEPLOYED_FOLDER = re.compile(r".*mqrig/\w+-[0-9a-f]+/")
_MAX_TRACEBACK_LINES = 100


@dataclass(frozen=True)
class LogLine:
    """`text` is safe to print. Only the node's own lines have a level and an uptime."""

    text: str
    time_s: float
    monotonic_s: float
    message: str
    level: str | None = None
    uptime_s: float | None = None
    reset: str | None = None
    """On the node's first line, why it booted: `power-on`, `watchdog` and so on."""
    crash: str | None = None
    """The exception that ended the app, with its place."""
    failed_step: tuple[str, str] | None = None
    """The step of a connect that failed, and why."""

    @classmethod
    def arriving(cls, content: str | bytes) -> Self:
        text, times = printable(content), (time.time(), time.monotonic())
        if not (found := _NODE_LINE.fullmatch(text)):
            return cls(text, *times, text)
        uptime, level, message = found.groups()
        boot, crash, step = (each.fullmatch(message) for each in (_BOOT, _CRASH, _STEP_FAILED))
        reset, error, failed = boot and boot[1], crash and crash[1], step and (step[1], step[2])
        return cls(text, *times, message, level, float(uptime), reset, error, failed)

    @property
    def online(self) -> bool:
        return bool(self.level) and self.message.startswith("online as ")

    @property
    def trouble(self) -> bool:
        return self.level in ("WARN", "ERROR")

    @property
    def at_repl(self) -> bool:
        return self.text.startswith('Type "help()"')


@dataclass(frozen=True)
class Traceback:
    lines: tuple[str, ...]
    """As printed, ending with the exception and its message."""

    @property
    def exception(self) -> str:
        return self.lines[-1].partition(":")[0]

    @property
    def frames(self) -> list[tuple[str, int]]:
        """File and line from the innermost outward, without the launcher's and the marks'."""
        found = filter(None, map(_FRAME.match, self.lines))
        frames = [(_DEPLOYED_FOLDER.sub("", each[1]), int(each[2])) for each in found]
        inner = itertools.takewhile(lambda frame: not _LAUNCHER.search(frame[0]), frames[::-1])
        return [frame for frame in inner if frame[0] != "mqmarks.py"]

    @property
    def place(self) -> str:
        """Such as `umqtt/simple.py:178, called from main.py:17`. Empty if it names none."""
        frames = self.frames
        callers = [frame for frame in frames if frame[0] != frames[0][0]]
        callers.sort(key=lambda frame: frame[1] == 1)  # A frozen module has no line numbers.
        return ", called from ".join(f"{file}:{line}" for file, line in frames[:1] + callers[:1])

    def quote(self, files: Mapping[str, bytes]) -> str:
        """Its innermost line in these files, such as main.py:23 `form.accept()`; else `place`."""
        own = [(file, n) for file, n in self.frames if file in files]
        for file, number in sorted(own, key=lambda frame: frame[0].startswith("lib/")):
            for text in files[file].splitlines()[number - 1 : number]:
                return f"{file}:{number} `{printable(text.strip())}`"
        return self.place

    def __str__(self) -> str:
        return " at ".join(filter(None, (self.lines[-1].rstrip(": "), self.place)))


class TracebackReader:
    """Finds what MicroPython prints for an exception. Ctrl-C counts only with `interrupts`."""

    def __init__(self, interrupts: bool = False) -> None:
        self._interrupts = interrupts
        self.lines: list[str] = []
        """Of the traceback that is being printed."""

    def read(self, text: str) -> Traceback | None:
        """Give it every line. It answers at a traceback's last."""
        if (start := text.find("Traceback (most recent call last)")) >= 0:
            self.lines = [text[start:]]
        elif self.lines and text.lstrip().startswith('File "'):
            self.lines.append(text)
            del self.lines[1:-_MAX_TRACEBACK_LINES]
        elif self.lines:
            found, self.lines = Traceback((*self.lines, text)), []
            wanted = self._interrupts or found.exception != "KeyboardInterrupt"
            return found if wanted and found.exception.isidentifier() else None
        return None


def tracebacks(lines: Iterable[LogLine], interrupts: bool = False) -> list[Traceback]:
    """An app may print one and carry on: it has ended only if the REPL or a reset follows."""
    reader = TracebackReader(interrupts)
    return [found for line in lines if (found := reader.read(line.text))]
