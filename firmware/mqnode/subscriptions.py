"""The app's own subscriptions. Loaded at its first."""

from mqnode.checks import topic_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Handler = Callable[[str, bytes, bool], object]


class Subscriptions:
    def __init__(self) -> None:
        self._wild_filters: set[str] = set()
        self._exact: dict[str, tuple[Handler, ...]] = {}
        self._wild: list[tuple[list[str], Handler]] = []

    def add(self, topic_filter: str | bytes, handler: "Handler") -> str:
        """Returns the filter as text. Adding a pair again, as from `on_connect`, does nothing."""
        text = wanted = _checked(topic_filter)
        if text.startswith("$share/"):
            wanted = text.split("/", 2)[-1]
        if "+" in wanted or "#" in wanted:
            entry = (wanted.split("/"), handler)
            if wanted not in self._wild_filters or entry not in self._wild:
                self._wild_filters.add(wanted)
                self._wild.append(entry)
        elif handler not in self._exact.get(wanted, ()):
            self._exact[wanted] = self._exact.get(wanted, ()) + (handler,)
        return text

    def handlers(self, topic: str) -> "tuple[Handler, ...]":
        exact = self._exact.get(topic, ())
        return exact + self._wild_handlers(topic.split("/")) if self._wild else exact

    def _wild_handlers(self, levels: list[str]) -> "tuple[Handler, ...]":
        return tuple(handler for wanted, handler in self._wild if matches(wanted, levels))


def _checked(topic: str | bytes) -> str:
    text = topic_bytes(topic).decode()
    misplaced = any(("+" in level or "#" in level) and len(level) > 1 for level in text.split("/"))
    if misplaced or "#" in text[:-1]:
        raise ValueError("+ and # must fill a level, and # must come last, in topic %r" % topic)
    return text


def matches(wanted: list[str], levels: list[str]) -> bool:
    if levels[0].startswith("$") and wanted[0] in ("+", "#"):  # MQTT 4.7.2
        return False
    for index, level in enumerate(wanted):
        if level == "#":
            return True
        if index == len(levels) or level not in ("+", levels[index]):
            return False
    return len(wanted) == len(levels)
