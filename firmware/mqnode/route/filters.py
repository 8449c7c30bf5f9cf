"""The filters that the node wants, and those that it asks the broker for.

A broker may deliver a message once for each filter that matches (MQTT 3.3.5), and the copies cannot
be told from a message that was sent twice. So the broker gets no two filters that overlap: in their
place it gets the narrowest one that covers both.
"""

from binascii import crc32

from mqnode.base import Any, const
from mqnode.base.checks import topic_bytes

_KEPT_RETAINED = const(32)


class Filters:
    def __init__(self, wanted: dict[str, int]) -> None:
        self._wanted: dict[str, int] = {}  # Each with the highest QoS that a handler wants.
        self._wild: list[tuple[str, list[str]]] = []  # Of those, what needs matching.
        self._asked: dict[str, int] = {}
        self._asked_wild: set[str] = set()
        self._refused: set[str] = set()
        self._retained: dict[str, tuple[int, list[Any]]] = {}  # By topic: its CRC, and who has it.
        for text, qos in wanted.items():
            self.add(text, qos)

    def checked(self, topic: str | bytes) -> str:
        text = topic_bytes(topic).decode()
        if "#" in text[:-1] or any(_is_wild(each) and len(each) > 1 for each in text.split("/")):
            raise ValueError("+ and # must fill a level, and # must come last, in topic %r" % topic)
        return text

    def add(self, text: str, qos: int) -> dict[str, int | None]:
        """Returns what to ask the broker for, and with None what to take back."""
        is_shared = text.startswith("$share/")
        if text not in self._wanted and (is_shared or _is_wild(text)):
            self._wild.append((text, text.split("/")[2 * is_shared :] or [text]))
        self._wanted[text] = max(qos, self._wanted.get(text, 0))
        return self._ask(text, self._wanted[text])

    def lower(self, text: str) -> None:
        """To QoS 0, from the next connect on."""
        if self._wanted[text]:
            self._wanted[text] = 0
            self._plan(self._refused)

    def connected(self) -> dict[str, int]:
        """A wanted filter is asked for again anyway, so it gets a new chance to cover others."""
        self._retained.clear()
        if any(each in self._wanted for each in self._refused):
            self._plan(self._refused - set(self._wanted))
        return self._asked

    def refused(self, text: str) -> dict[str, int]:
        """What it covered is asked for apart. Returns the filters that are new."""
        before = self._asked
        self._plan(self._refused | {text})
        return {each: qos for each, qos in self._asked.items() if each not in before}

    def handlers(self, topic: str, by_filter: dict[str, list[Any]]) -> list[Any]:
        """Those of all filters that match, with each function once."""
        levels = topic.split("/")
        found: list[Any] = []
        for text in [topic] + [text for text, wanted in self._wild if cover(wanted, levels)]:
            known = [each.function for each in found]
            found += [each for each in by_filter.get(text, ()) if each.function not in known]
        return found

    def yet_to_get(self, topic: str, payload: bytes, handlers: list[Any]) -> list[Any]:
        """Each subscription makes the broker send what is retained again, under all it covers."""
        crc, had = self._retained.get(topic, (None, []))
        if had or (handlers and len(self._retained) < _KEPT_RETAINED):
            self._retained[topic] = crc32(payload), handlers
        return [each for each in handlers if each not in had or crc != crc32(payload)]

    def _plan(self, refused: set[str]) -> None:
        self._asked, self._asked_wild, self._refused = {}, set(), refused
        for text, qos in self._wanted.items():
            self._ask(text, qos)

    def _ask(self, text: str, qos: int) -> dict[str, int | None]:
        changes: dict[str, int | None] = {}
        while found := self._overlap(text):
            other, text = found
            qos, changes[other] = max(qos, self._asked.pop(other)), None
            self._asked_wild.discard(other)
        changes[text] = self._asked[text] = max(qos, self._asked.get(text, 0))
        if _is_wild(text):
            self._asked_wild.add(text)
        return changes

    def _overlap(self, text: str) -> tuple[str, str] | None:
        """A filter at the broker that overlaps this one, and their cover."""
        levels = text.split("/")
        # Most differ in a level before the first wildcard, which is quicker to see.
        head = text.replace("#", "+").split("+")[0].rstrip("/")
        for other in self._asked if _is_wild(text) else self._asked_wild:
            if other in self._asked_wild or other.startswith(head):
                both = "/".join(cover(levels, other.split("/")))
                if both and both not in self._refused:
                    return other, both
        return None


def cover(one: list[str], other: list[str]) -> list[str]:
    """The narrowest filter that matches all that either does; empty if no topic matches both."""
    if one[0].startswith("$") != other[0].startswith("$"):  # MQTT 4.7.2
        return []
    levels: list[str] = []
    for pair in zip(one + [None], other + [None]):
        if "#" in pair:
            return levels + ["#"]
        if pair[0] != pair[1] and (None in pair or "+" not in pair):
            return []
        if pair[0] is not None:
            levels.append(pair[0] if pair[0] == pair[1] else "+")
    return levels


def _is_wild(text: str) -> bool:
    return "+" in text or "#" in text
