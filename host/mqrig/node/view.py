"""A node as its broker shows it: status, info, and the requests that it answers."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from json import dumps
from typing import Self

from mqrig.brokers.choice import Broker
from mqrig.errors import RigError, on_failure
from mqrig.mqtt.client import TIMEOUT_S, Client, Message
from mqrig.mqtt.pacing import REMOTE_PROBES_PER_S, Pacer
from mqrig.mqtt.payloads import json_object
from mqrig.node.fleet import NodeState
from mqrig.node.topics import RETAINED, Topics
from mqrig.util.mailbox import Mailbox

# Under the promised 10 a second, to leave room for what the node sends by itself.
POLITE_MESSAGES_PER_S = 8
_KEPT_MESSAGES = 1000
_NAMES = ("status", "info", "state/#", "probe/out/control")


def pacer_for(broker: Broker) -> Pacer:
    return Pacer(REMOTE_PROBES_PER_S, POLITE_MESSAGES_PER_S if broker.remote else None)


class NodeView(NodeState):
    """It has a connection of its own, so that no other subscription can disturb it."""

    def __init__(self, broker: Broker, topics: Topics, names: Sequence[str] = _NAMES) -> None:
        super().__init__(topics)
        self._names = names
        self.broker = broker
        self.pacer = pacer_for(broker)
        self.client = Client(broker.address)
        self.slept_at = -1
        """The mark of the last `sleeping`."""
        self.retained_topics = set(map(topics, filter(topics.has, RETAINED)))
        self._messages: Mailbox[Message] = Mailbox(_KEPT_MESSAGES)

    def __enter__(self) -> Self:
        self.client.__enter__()
        with on_failure(self.client.close):
            for name in self._names:
                self.topics.listen(self.client, name, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()

    def mark(self) -> int:
        """Give this as `since` to look only at what arrives from now on."""
        return self._messages.mark()

    def mark_of(self, message: Message) -> int:
        """The mark from which a recent message, and all that follows, is seen."""
        return next((at for at, each in self._messages.stream() if each is message), 0)

    def seen(self, name: str, since: int = 0) -> list[Message]:
        topic = self.topics(name)
        return [each for each in self._messages.read(since)[0] if each.topic == topic]

    def wait(
        self,
        name: str,
        matches: Callable[[Message], object] = bool,
        since: int = 0,
        timeout_s: float = TIMEOUT_S,
    ) -> Message | None:
        """The first message that matches; None if there is none in time."""
        topic = self.topics(name)
        return self._messages.find(lambda m: m.topic == topic and matches(m), since, timeout_s)

    def request(self, name: str, payload: str) -> int:
        """Send to `probe/in/<name>`, and return the mark from which to expect the answer."""
        self.pacer.admit(2)
        mark = self.mark()
        self.client.send(self.topics(f"probe/in/{name}"), payload, qos=1)
        return mark

    def control(self, do: str, tries: int = 1, **arguments: object) -> None:
        """Disturb a node that the rig deployed. It answers first and then acts."""
        token, mark, answer = secrets.token_hex(4), self.mark(), None

        def settles(message: Message) -> bool:
            return self.slept_at >= mark or json_object(message.payload).get("id") == token

        for _ in range(tries):
            self.request("control", dumps({"id": token, "do": do, **arguments}))
            if answer := self._messages.find(settles, mark, TIMEOUT_S / tries):
                break
        if self.slept_at >= mark:
            raise RigError(f"{self.id} went to sleep when it was asked to `{do}`")
        if answer is None:
            raise RigError(f"{self.id} did not answer `{do}` in {TIMEOUT_S:g} s; is it online?")
        if error := json_object(answer.payload).get("error"):
            raise RigError(f"{self.id} refused `{do}`: {error}")

    def _receive(self, message: Message) -> None:
        name = self.topics.name(message.topic)
        self.receive(message)
        if name == "status":  # As `online`, `offline` or `sleeping`, whatever the settings say.
            message = replace(message, payload=(self.status or "").encode())
            if self.status == "sleeping":
                self.slept_at = self.mark()
        if not name.startswith("probe/"):
            self.retained_topics.add(message.topic)
        if not name.startswith("state"):
            self._messages.put(message)
