"""Where a node's messages go. No other host module builds or parses a node's topics."""

import dataclasses
import re
from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from typing import Self

from mqrig.errors import UsageError
from mqrig.mqtt.client import Client, Message
from mqrig.mqtt.filters import matcher
from mqrig.node import forms
from mqrig.settings import Settings
from mqrig.settings.layout import BASES, HOME, Layout, pattern

RETAINED = ("info", "health", "status")
"""What every node retains, besides the states of its app."""
_NAMELESS = "node"


@dataclasses.dataclass(frozen=True)
class Topics:
    """The topics of one node, or with the id `+` the filters for all nodes.

    A name is what the manual's table calls a topic: `status`, `state/lamp`, `probe/in/echo`.
    Any other lies under `<prefix>/<id>/`. Pass this object on, not its prefix, and do not assume
    that two topics start alike.
    """

    prefix: str
    id: str = "+"
    layout: Layout = dataclasses.field(default_factory=Layout)
    usual_id: str = dataclasses.field(default=_NAMELESS, compare=False)
    """Whose a topic is if it does not say."""

    @classmethod
    def of(cls, settings: Settings, node_id: str = "+") -> Self:
        return cls(settings.prefix, node_id, settings.layout, settings.id or _NAMELESS)

    def node(self, node_id: str) -> Self:
        return dataclasses.replace(self, id=node_id)

    def has(self, name: str) -> bool:
        return self.layout.table.get(name.partition("/")[0]) != ""

    def __call__(self, name: str) -> str:
        """The topic, or for a name with wildcards the filter. Raises UsageError if it is off."""
        key, _, rest = name.partition("/")
        template = self.layout.table.get(key)
        if template == "":
            raise UsageError(f"this needs the topic `{key}`, which is off; set topics.{key}")
        if template is None or (rest and key != "state" and "{name}" not in template):
            return f"{self.prefix}/{self.id}/{name}"
        if key in BASES and not rest:
            template = template.removesuffix("/{name}")
        if rest == "#" and not template.endswith("/{name}"):
            rest = "+"
        topic = template.replace("{prefix}", self.prefix).replace("{id}", self.id)
        levels = topic.replace("{name}", rest or "+").split("/")
        return "/".join("+" if "+" in level else level for level in levels)

    @property
    def filters(self) -> list[str]:
        """For all that the node sends and is sent. None lies within another."""
        table = self.layout.table
        names = (key + "/#" * ("{name}" in table[key]) for key in table if table[key])
        found = list(dict.fromkeys([self("#"), *map(self, names)]))
        return [each for each in found if not _lies_within(each, {*found} - {each})]

    @property
    def everything(self) -> str:
        """One filter for all under the prefix, and for what `[topics]` moves out of it."""
        stems = [each.split("+")[0].split("/")[:-1] for each in self.filters]
        shared = takewhile(lambda levels: len(set(levels)) == 1, zip(*stems, strict=False))
        return "/".join([*(levels[0] for levels in shared), "#"])

    @property
    def notice(self) -> str:
        """Where ingest says, retained, which database gives receipts. Empty if they are off."""
        return self.node("_ingest")("set/_receipt") if self.has("resend") else ""

    @property
    def discovery(self) -> str:
        """The filter for what the node tells Home Assistant."""
        return f"homeassistant/+/{self.id}/#"

    def parse(self, topic: str) -> tuple[str, str] | None:
        """The node's id and the name, or None for a topic that is not one of these."""
        for key, expression in self._patterns:
            if found := expression.fullmatch(topic):
                parts = found.groupdict()
                node_id = parts.get("id") or (self.usual_id if self.id == "+" else self.id)
                if key or parts["name"].partition("/")[0] not in self._moved:
                    return node_id, "/".join(filter(None, (key, parts.get("name"))))
        return None

    def name(self, topic: str) -> str:
        """Empty for a topic that is not one of these."""
        return parsed[1] if (parsed := self.parse(topic)) else ""

    def usual(self, topic: str) -> str:
        """Where it would lie without `[topics]`."""
        parsed = self._moved and self.parse(topic)
        return "/".join((self.prefix, *parsed)) if parsed else topic

    def plain(self, message: Message) -> list[tuple[str, str, Message]]:
        """Id, name and message, each as it would be with the default payloads.

        A message that holds several states gives several, and a foreign one none.
        """
        if not (parsed := self.parse(message.topic)):
            return []
        return [
            (parsed[0], name, dataclasses.replace(message, payload=payload))
            for name, payload in forms.to_default(self.layout, parsed[1], message.payload)
        ]

    def listen(
        self, client: Client, name: str, handler: Callable[[Message], None], qos: int = 1
    ) -> None:
        """Unless that topic is off. Its filter may match others too, which are left out."""
        key = name.partition("/")[0]

        def receive(message: Message) -> None:
            if self.name(message.topic).partition("/")[0] == key:
                handler(message)

        if self.has(name):
            client.listen(self(name), receive, qos=qos)

    @cached_property
    def _moved(self) -> set[str]:
        return {key for key, each in self.layout.table.items() if not each.startswith(HOME + key)}

    @cached_property
    def _patterns(self) -> list[tuple[str, re.Pattern[str]]]:
        """Those that leave the least open come first."""
        ids = f"{re.escape(self.usual_id)}|[^/]+" if self.id == "+" else re.escape(self.id)
        table = {key: each for key, each in self.layout.table.items() if each}
        table = {key: each.replace("{prefix}", self.prefix) for key, each in table.items()}
        order = sorted(table, key=lambda key: ("{name}" in table[key], -len(table[key])))
        rest = pattern(self.prefix + "/{id}/{name}", ids)
        return [*((key, pattern(table[key], ids)) for key in order), ("", rest)]


def _lies_within(topic_filter: str, others: set[str]) -> object:
    return matcher([*others])(topic_filter.replace("#", "+/+"))
