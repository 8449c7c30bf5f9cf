"""Hands incoming messages to commands, subscriptions and the built-in topics."""

from mqnode.base import Any, Callable, Function, const, log, store
from mqnode.base.checks import KEPT_TOPICS
from mqnode.base.topics import Topics

# What can bar a command.
_WAITED = const(1)
ON_TRIAL = const(2)


class Handler:
    def __init__(self, function: Any, of_app: bool = True, passes: int = 0) -> None:
        self.function, self.of_app, self.passes, self.runs = function, of_app, passes, 0


class Router:
    def __init__(self, topics: Topics, call: Any, decode: Any = None) -> None:
        """`call` runs the app's code. `decode` is for commands that are calls; see `rpc`."""
        self.topics, self._call, self._decode = topics, call, decode
        self._builtin: dict[str, Any] = {}
        self._at_broker: dict[str, int] = {}  # The filters, each with its QoS.
        self._filters: Any = None  # It takes those over, once they could overlap.
        self._bars, self._spares_queue = 0, False
        self.notice, self.stale = "", 0
        self.commands: dict[str, Handler] = {}
        self.forget_app()

    def forget_app(self) -> None:
        """Except for commands that may run late, which would otherwise be lost."""
        self.commands = {
            name: each for name, each in self.commands.items() if each.passes & _WAITED
        }
        self.subscriptions: dict[str, list[Handler]] = {}
        self._routes: dict[bytes, Any] = {}

    def listen(self, name: str) -> None:
        """To a built-in topic, unless it is off."""
        if text := self.topics.of(name).decode():
            if self._filters:
                self._filters.add(text, 1)
            else:
                self._at_broker[text] = 1

    def serve(self, name: str, function: Callable[[str, bytes, int], None]) -> None:
        """Takes name, payload and QoS of each live message to a built-in topic."""
        self._builtin[name] = function
        if not name.startswith("set/"):  # Those come through the commands' filter.
            self.listen(name)

    def look_at(self, notice: str) -> None:
        """At each connect. It is where an ingest says that it exists, or empty."""
        self.notice = notice

    def command(self, name: str, function: Function, late: bool, in_trial: bool) -> Function:
        passes = _WAITED | ON_TRIAL if late else ON_TRIAL if in_trial else 0
        self.commands[name] = Handler(function, True, passes)
        return function

    def spare_queue(self) -> None:
        """What a subscription misses is skipped anyway, and must not crowd out a set-point."""
        self._spares_queue = True
        for text in self.subscriptions:
            if not self.topics.name_of(text.encode()):
                self._filters.lower(text)

    def bar(self, reason: int, on: bool) -> None:
        """While it is on, commands are dropped, except those that pass it."""
        self._bars = self._bars | reason if on else self._bars & ~reason

    def subscribe(self, topic_filter: Any, function: Any, qos: int, of_app: bool) -> Any:
        """Returns the changes for `Session.subscribe`. Adding a pair again adds no handler."""
        filters = self.filters()
        text = filters.checked(topic_filter)
        handlers = self.subscriptions.setdefault(text, [])
        if function not in [each.function for each in handlers]:
            handlers.append(Handler(function, of_app))
        self._routes.clear()
        is_spared = self._spares_queue and not self.topics.name_of(text.encode())
        return filters.add(text, 0 if is_spared else qos)

    def filters(self) -> Any:
        if not self._filters:
            from mqnode.route.filters import Filters

            self._filters = Filters(self._at_broker)
        return self._filters

    def connected(self) -> dict[str, Any]:
        """Returns the filters for a new session."""
        return self._filters.connected() if self._filters else self._at_broker

    def refused(self, topic_filter: str) -> dict[str, Any]:
        """Returns the filters to ask for in its place."""
        if topic_filter == self.notice:  # Not again until power-on: it may cost a connection.
            self.notice = ""
            store.remember("no_notice", True)
            return {}
        return self._filters.refused(topic_filter) if self._filters else {}

    def deliver(self, topic: bytes, payload: bytes, flags: int) -> None:
        """`flags` is the packet's first byte."""
        text, name, handlers = self._routes.get(topic) or self._route(topic)
        if name:
            self._take_own(name, payload, flags, bool(handlers))
        if flags & 1 and self._filters:
            handlers = self._filters.yet_to_get(text, payload, handlers)
        for handler in handlers:
            handler.runs += 1
            self._call(handler.function, (text, payload, flags & 1 == 1))

    def _route(self, topic: bytes) -> tuple[str, str, list[Handler]]:
        """The topic, its name if it is the node's own, and its handlers.

        Kept, since making a str searches all of MicroPython's interned ones: 8% of an echo.
        """
        if len(self._routes) == KEPT_TOPICS:
            self._routes.clear()
        text = topic.decode()
        handlers = self._filters.handlers(text, self.subscriptions) if self._filters else []
        name = "set/_receipt" if text == self.notice else self.topics.name_of(topic)
        self._routes[topic] = route = text, name, handlers
        return route

    def take_waiting(self, name: str, payload: bytes, flags: int, is_late: bool) -> None:
        """A command from the broker's session, which no subscription gets."""
        self.bar(_WAITED, is_late)
        try:
            self._take_own(name, payload, flags, bool(self.subscriptions))
        finally:
            self.bar(_WAITED, False)

    def _take_own(self, name: str, payload: bytes, flags: int, subscribed: bool) -> None:
        if name.startswith("set/") and name not in self._builtin:
            if not self._decode:
                self._command(name[4:], payload, flags & 1, subscribed)
            elif not flags & 1:
                self._decode(name[4:], payload, self._run)
        elif not flags & 1 or name in ("update/in", "set/_receipt"):  # These two may be retained.
            serve = self._builtin.get(name) or self._builtin.get(name[: name.rfind("/")] + "/+")
            if serve:
                serve(name, payload, flags >> 1 & 1)

    def _command(self, name: str, payload: bytes, retained: int, subscribed: bool) -> None:
        if name not in self.commands:
            self._take_unknown(name, payload, retained, subscribed)
        elif (payload and not retained) or not self._is_leftover(name, retained):
            self._run(name, payload, None)

    def _take_unknown(self, name: str, payload: bytes, retained: int, subscribed: bool) -> None:
        keeper = self.commands.get("#")  # After a crash. No topic has that name.
        is_kept = keeper and not retained and keeper.function(name, payload)
        if not (subscribed or is_kept) and log.due("unknown command"):
            log.warn("ignored the unknown%s command %s" % (" retained" * retained, name))

    def _is_leftover(self, name: str, retained: int) -> bool:
        """A retained command, or the empty message that deletes it, also after a sleep."""
        known = store.recall("leftovers") or []
        if retained:
            log.warn("ignored the retained command %s; send commands without retain" % name)
        if retained or name in known:
            others = [each for each in known if each != name][-3:]  # RTC memory is small.
            store.remember("leftovers", others + [name] * retained)
        return bool(retained) or name in known

    def _run(self, name: str, payload: bytes, done: Any) -> bool:
        handler = self.commands.get(name)
        if handler and self._bars & ~handler.passes:
            self._drop(name, done)
        elif handler:
            handler.runs += 1
            self._call(handler.function, (payload,), done)
        return bool(handler)

    def _drop(self, name: str, done: Any) -> None:
        self.stale += 1
        if log.due("dropped " + name):
            why = "it waited through an outage" if self._bars & _WAITED else "an update is on trial"
            log.warn("dropped the command %s: %s" % (name, why))
        if done:
            done(False, None)
