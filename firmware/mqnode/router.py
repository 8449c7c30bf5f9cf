"""Hands incoming messages to commands and subscriptions."""

from mqnode import log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Handler = Callable[[str, bytes, bool], object]


class Router:
    def __init__(
        self,
        base: str,
        call: "Callable[[Any, Any], object]",
        builtin: "Callable[[str, bytes, int], None]",
    ) -> None:
        """`call` runs the app's code. `builtin` gets the node's own live status and probes."""
        self.base = base
        self.filters = {base + "set/#": 1, base + "probe/in/+": 1, base + "status": 1}
        self.commands: dict[str, Callable[[bytes], object]] = {}
        self._call = call
        self._builtin = builtin
        self._exact: dict[str, list[Handler]] = {}
        self._wild: list[tuple[list[str], Handler]] = []
        self._had_payload: set[str] = set()

    def add(self, topic_filter: str, handler: "Handler", qos: int) -> int:
        """Returns the QoS to subscribe at: the highest that any handler wants."""
        self.filters[topic_filter] = qos = max(qos, self.filters.get(topic_filter, 0))
        if topic_filter.startswith("$share/"):
            topic_filter = topic_filter.split("/", 2)[-1]
        if "+" in topic_filter or "#" in topic_filter:
            self._wild.append((topic_filter.split("/"), handler))
        else:
            self._exact.setdefault(topic_filter, []).append(handler)
        return qos

    def deliver(self, topic: str, payload: bytes, retained: bool, qos: int) -> None:
        handlers = self._exact.get(topic, [])
        if self._wild:
            levels = topic.split("/")
            handlers = handlers + [each for wanted, each in self._wild if matches(wanted, levels)]
        if topic.startswith(self.base):
            name = topic[len(self.base) :]
            if name.startswith("set/"):
                self._command(name[4:], payload, retained, bool(handlers))
            elif not retained:
                self._builtin(name, payload, qos)
        for handler in handlers:
            self._call(handler, (topic, payload, retained))

    def _command(self, name: str, payload: bytes, retained: bool, subscribed: bool) -> None:
        handler = self.commands.get(name)
        if not handler:
            if not subscribed and log.due("unknown command"):
                log.warn("ignored the unknown%s command %s" % (" retained" * retained, name))
            return
        if payload:
            self._had_payload.add(name)
        if retained:
            log.warn("ignored the retained command %s; send commands without retain" % name)
        elif not payload and name in self._had_payload:
            log.info(
                "ignored the empty command %s, which may be the clearing of a retained one" % name
            )
        else:
            self._call(handler, (payload,))


def matches(wanted: list[str], levels: list[str]) -> bool:
    if levels[0].startswith("$") and wanted[0] in ("+", "#"):  # MQTT 4.7.2
        return False
    for index, level in enumerate(wanted):
        if level == "#":
            return True
        if index == len(levels) or level not in ("+", levels[index]):
            return False
    return len(wanted) == len(levels)
