"""Hands incoming messages to commands and subscriptions."""

from mqnode import log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from mqnode.subscriptions import Handler, Subscriptions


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
        self._subscriptions: Subscriptions | None = None
        self._had_payload: set[str] = set()

    def add(self, topic_filter: str | bytes, handler: "Handler", qos: int) -> str:
        """Returns its key in `filters`, which holds the highest QoS that any handler wants."""
        from mqnode import subscriptions

        self._subscriptions = self._subscriptions or subscriptions.Subscriptions()
        text = self._subscriptions.add(topic_filter, handler)
        self.filters[text] = max(qos, self.filters.get(text, 0))
        return text

    def deliver(self, topic: str, payload: bytes, retained: bool, qos: int) -> None:
        handlers = self._subscriptions.handlers(topic) if self._subscriptions else ()
        if topic.startswith(self.base):
            self._own(topic[len(self.base) :], payload, retained, qos, bool(handlers))
        for handler in handlers:
            self._call(handler, (topic, payload, retained))

    def _own(self, name: str, payload: bytes, retained: bool, qos: int, subscribed: bool) -> None:
        if name.startswith("set/"):
            self._command(name[4:], payload, retained, subscribed)
        elif not retained:
            self._builtin(name, payload, qos)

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
