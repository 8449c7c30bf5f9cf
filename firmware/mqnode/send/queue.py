"""Publishes at QoS 0 that have to wait, in RAM alone."""

from mqnode.base import Message, const, uptime_ms
from mqnode.base.message import MAX_AGE_MS, RETAIN, TOPIC, UP_MS, size_of
from mqnode.send.outbox import Outbox

_MAX_BYTES = const(32768)


class Queue:
    name, token = "light", None
    acked = rewind = tick = bool  # Nothing to do: what is sent is gone.

    def __init__(self, durable: Outbox) -> None:
        """`durable` has those at QoS 1. Each message here keeps its place among them."""
        self._waiting: list[tuple[Message, int]] = []  # With the index that it precedes.
        self._durable = durable
        self._bytes = 0

    def add(self, message: Message) -> None:
        self._bytes += size_of(message)
        while self._bytes > _MAX_BYTES and self._waiting:
            self._take("the publish queue is full")
        self._waiting.append((message, self._durable.journal.end))

    def next(self, _room: int) -> Message | None:
        durable = self._durable
        while self._waiting and durable.next_index >= min(self._waiting[0][1], durable.journal.end):
            message = self._waiting[0][0]
            if not 0 < message[MAX_AGE_MS] < uptime_ms() - message[UP_MS]:
                spacing = message[RETAIN] and durable.spacing
                return None if spacing and spacing.must_wait(message[TOPIC]) else self._take()
            self._take("too old")
        return None

    def save(self) -> None:
        while self._waiting:
            self._take("QoS 0 does not outlast a stop or sleep")

    def count(self) -> int:
        return len(self._waiting)

    def _take(self, reason_to_drop: str = "") -> Message:
        message = self._waiting.pop(0)[0]
        self._bytes -= size_of(message)
        if reason_to_drop:
            self._durable.drops.add(1, reason_to_drop)
        return message
