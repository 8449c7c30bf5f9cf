"""What a node published during one test, and how far the test has read."""

from collections import defaultdict
from collections.abc import Callable

from mqrig.mqtt.client import Client, Message
from mqrig.mqtt.filters import matcher
from mqrig.node.topics import Topics
from mqrig.util.mailbox import Mailbox
from mqrig.util.text import printable

MAX_MESSAGES = 100_000
_SHOWN_MESSAGES, _SHOWN_BYTES = 3, 200

Test = Callable[[Message], object]


class Journal:
    """Names are topics or filters that `topic` completes. Only live messages count."""

    def __init__(self, client: Client, topics: Topics) -> None:
        self.client = client
        self.topic: Callable[[str], str] = topics
        self._topics = topics
        self._filters = topics.filters
        self._all: Mailbox[Message] = Mailbox(MAX_MESSAGES)
        self._first = self._first_unread = 0
        self._unread: dict[str, int] = defaultdict(int)  # By topic, the number to go on from.
        client.listen(self._filters, self._receive)

    def follow(self, mount: str | None) -> None:
        """The topics of an app without mqnode, which lie under `mount`; with None, the node's."""
        before = self._filters
        self.topic = self._topics if mount is None else mount.__add__
        self._filters = self._topics.filters if mount is None else [f"{mount}#"]
        if self._filters != before:
            self.client.unsubscribe(*before)
            self.client.listen(self._filters, self._receive)

    def messages(self, name: str) -> list[Message]:
        wanted = matcher([self.topic(name)])
        return [m for m in self._all.read(self._first)[0] if name == "#" or wanted(m.topic)]

    def forget(self, before_s: float) -> None:
        self._first += sum(each.received_s < before_s for each in self._all.read(self._first)[0])

    def skip_unread(self) -> None:
        self._first_unread = self._all.mark()

    def wait(
        self, name: str, test: Test, wanted: str, timeout_s: float, plain: bool = False
    ) -> Message:
        """With `plain`, the payload has its default form, whatever the layout."""
        __tracebackhide__ = True
        topic = self.topic(name)
        is_there = matcher([topic])
        since = max(self._first, self._first_unread, self._unread[topic])
        for number, message in self._all.stream(since, timeout_s):
            if number >= self._unread[message.topic] and is_there(message.topic):
                self._unread[topic] = self._unread[message.topic] = number + 1
                parts = self._topics.plain(message) if plain else [("", name, message)]
                for _, called, each in parts:
                    if called == name and test(each):
                        return each
        raise TimeoutError(f"no {wanted} on {name} in {timeout_s:g} s; {self._recent(name)}")

    def _recent(self, name: str) -> str:
        if latest := self.messages(name)[-_SHOWN_MESSAGES:]:
            shown = (printable(each.payload[:_SHOWN_BYTES]) for each in latest)
            return f"the latest there: {', '.join(shown)}"
        base = self.topic("#")[:-1]
        others = sorted({each.topic.removeprefix(base) for each in self.messages("#")})
        return f"this test has seen only {printable(', '.join(others[:20])) or 'silence'}"

    def _receive(self, message: Message) -> None:
        if not (message.retained or self._topics.name(message.topic).startswith("probe/")):
            self._all.put(message)
