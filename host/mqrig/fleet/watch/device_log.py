"""Deployed nodes' warnings, errors and changes of status, over MQTT."""

import logging
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack

from mqrig.boards.diagnosis import Entry
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import Client, Message
from mqrig.node.fleet import Event, FleetView
from mqrig.node.topics import Topics
from mqrig.util.deadline import Deadline
from mqrig.util.mailbox import Mailbox
from mqrig.util.text import excerpt

log = logging.getLogger(__name__)

MAX_WAITING = 10_000
_ABSENT_AFTER_S = 3
_TICK_S = 0.25
_LABELS = {"log": "", "reset": "last reset: ", "crash": "last crash: "}


def follow_device_log(places: Sequence[tuple[BrokerAddress, Topics]]) -> Generator[Entry]:
    """Each node's last few lines, then new ones, without end. The id `+` is all, from now on."""
    events, mark = Mailbox[Event](MAX_WAITING), 0
    has_several = len(places) > 1 or places[0][1].id == "+"
    with ExitStack() as stack:
        clients = {each: stack.enter_context(Client(each)) for each in dict(places)}
        followers = [_Follower(clients[address], topics, events) for address, topics in places]
        while True:
            for follower in followers:
                follower.look_after()
            news, end = events.read(mark, _TICK_S)
            if skipped := end - mark - len(news):
                yield Entry(time.time(), "WARN", f"{skipped:,} lines were skipped", is_note=True)
            yield from (_entry(event, has_several) for event in news)
            mark = end


def _entry(event: Event, with_id: bool) -> Entry:
    device = f"{excerpt(event.device, 64)} " * with_id
    is_line = event.kind == "log"
    uptime = f"{event.up_ms / 1000:.3f} " if is_line and event.up_ms is not None else ""
    text = f"{device}{uptime}{event.level} {_LABELS.get(event.kind, f'{event.kind}: ')}{event.text}"
    return Entry((is_line and event.unix_s) or time.time(), event.level, text)


class _Follower:
    def __init__(self, client: Client, topics: Topics, events: Mailbox[Event]) -> None:
        self._client, self._topics, self._events = client, topics, events
        self._view = FleetView(topics)
        self._doubt: Deadline | None = Deadline(_ABSENT_AFTER_S)
        self._connected: bool | None = None
        for name in ("status", "info", "log"):
            topics.listen(client, name, self._receive)

    def look_after(self) -> None:
        client, topics = self._client, self._topics
        was_connected, self._connected = self._connected, client.connected
        if was_connected is not None and was_connected != self._connected:
            log.warning("%s %s", "Back on" if self._connected else "Cut off from", client.address)
        if self._connected and not was_connected and topics.has("probe") and topics.id != "+":
            client.send(topics("probe/in/log"))  # For the lines that we missed.
        if self._doubt and self._doubt.passed:
            self._doubt, stem = None, topics("").removesuffix("/")
            if not self._view.nodes:
                log.warning("%s has nothing under %s/ yet; is the id right?", client.address, stem)

    def _receive(self, message: Message) -> None:
        for event in self._view.receive(message):
            self._events.put(event)
