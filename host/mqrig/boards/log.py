"""A board's serial output as lines that can be searched, awaited and followed."""

import re
from collections.abc import Callable
from itertools import filterfalse

from mqrig.errors import RigError
from mqrig.node.lines import LogLine
from mqrig.util.mailbox import Mailbox

MAX_LINES = 20_000
MAX_LINE_BYTES = 2048
_LINES_IN_ERROR = 10
# The tap stands in for what is C on a board. Its frames have only the linker's lines and names.
_TAPS_FRAME = re.compile(rb'  File "mqtap["/]')


class LogTimeout(RigError):
    """The awaited line did not come."""


class BoardLog(Mailbox[LogLine]):
    """Keeps the latest lines. Any thread may use it."""

    def __init__(self, max_lines: int = MAX_LINES) -> None:
        super().__init__(max_lines)
        self._unfinished = b""
        self._followers: list[Callable[[LogLine], None]] = []

    def feed(self, data: bytes) -> None:
        """Take bytes as they come off the wire. Overlong lines are split."""
        with self._changed:
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            for line in filterfalse(_TAPS_FRAME.match, lines):
                self._add_in_pieces(line.strip(b"\r"))
            if len(self._unfinished) > MAX_LINE_BYTES:
                self.end_line()

    def end_line(self) -> None:
        """Pass on a line that will get no end, as when the board loses power."""
        with self._changed:
            rest, self._unfinished = self._unfinished.strip(b"\r"), b""
            if rest:
                self._add_in_pieces(rest)

    def lines(self, since: int = 0) -> list[LogLine]:
        return self.read(since)[0]

    def text(self, since: int = 0) -> str:
        return "\n".join(line.text for line in self.lines(since))

    def wait_for(
        self, pattern: str | re.Pattern[str], timeout_s: float = 30, since: int = 0
    ) -> LogLine:
        """The first line from `since` on in which the regular expression is found."""
        expression = re.compile(pattern)
        if line := self.find(lambda each: expression.search(each.text), since, timeout_s):
            return line
        tail = self.text(since=self.mark() - _LINES_IN_ERROR)
        seen = f"its last lines:\n{tail}" if tail else "it has printed nothing"
        raise LogTimeout(f"the board did not log '{expression.pattern}' in {timeout_s:g} s; {seen}")

    def follow(self, callback: Callable[[LogLine], None]) -> Callable[[], None]:
        """Call back with each new line, on the reader's thread. Returns what ends that."""
        with self._changed:
            self._followers.append(callback)

        def unfollow() -> None:
            with self._changed:
                self._followers = [each for each in self._followers if each is not callback]

        return unfollow

    def _add_in_pieces(self, content: bytes) -> None:
        for start in range(0, len(content) or 1, MAX_LINE_BYTES):
            line = LogLine.arriving(content[start : start + MAX_LINE_BYTES].expandtabs())
            self.put(line)
            for follower in self._followers:
                follower(line)
