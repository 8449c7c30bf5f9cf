"""Ingest as one of several competing workers on a quorum queue."""

import logging
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from pika.adapters.thread_safe_connection import Channel
from pika.exceptions import AMQPError, ChannelClosedByBroker

from mqrig.backend.amqp.address import AmqpAddress
from mqrig.backend.amqp.keys import routing_key, topic_of
from mqrig.backend.amqp.link import TIMEOUT_S, Link, open_channel
from mqrig.backend.amqp.topology import MQTT_EXCHANGE, Binding, Topology, dead_letters
from mqrig.backend.ingest.identity import Identity
from mqrig.backend.ingest.pipeline import Pipeline, Source
from mqrig.backend.ingest.readings import (
    MAX_PAYLOAD_BYTES,
    RECEIPT_LEVELS,
    REPORTS,
    RESEND_LEVEL,
    Delivery,
)
from mqrig.backend.ingest.receipts import GREETING, Receipt
from mqrig.backend.ingest.store import now_ms
from mqrig.errors import MqrigError, UsageError, naming
from mqrig.mqtt.wire import REDELIVERED

log = logging.getLogger(__name__)

_MAX_RECEIPT_BATCHES = 1000
_FIRST_RETRY_S, _MAX_RETRY_S = 0.25, 30.0
_MAX_PREFETCH = 2000  # Quorum queues allow no more.
_MAX_NAME_BYTES = 255
_MAX_TOPICS = 400_000


def _mark_as_ours(channel: Channel, queue: str, me: Identity) -> None:
    """Workers with different databases would each get a part of the readings.

    RabbitMQ refuses to declare an exchange again with another value for this argument.
    """
    name, arguments = f"{queue}.db", {"alternate-exchange": f"{queue}.db.{me.id}"}
    if me.takes_over:
        channel.exchange_delete(name, timeout=TIMEOUT_S)
    try:
        channel.exchange_declare(name, durable=True, arguments=arguments, timeout=TIMEOUT_S)
    except ChannelClosedByBroker as error:
        if "inequivalent arg" not in error.reply_text:
            raise
        raise UsageError(
            f"{queue} feeds another database, which would lose what this one took; use the"
            " broker's MQTT port, or --take-over if this one replaces it"
        ) from None


class AmqpSource(Source):
    """Reads `queue`, which must exist; without one, a queue of its own fed by `filters`.

    A named queue may get only some readings, and AMQP cannot list its bindings. But what comes
    straight from the MQTT exchange was routed by its topic alone, so the rest of that device's
    readings come too. Only such a device is greeted, and has its other topics bound to the queue.
    """

    def __init__(
        self, url: str, queue: str | None, filters: list[str], prefetch: int, me: Identity
    ) -> None:
        super().__init__()
        self._address, self._me = AmqpAddress.parse(url), me
        self._topology = Topology() if queue else _own_queue(filters)
        self.queue = queue or next(iter(self._topology.queues))
        if len(self.queue.encode(errors="replace")) > _MAX_NAME_BYTES:
            raise UsageError(f"--queue: a name has at most {_MAX_NAME_BYTES} bytes")
        self._routed_here: set[str] | None = set() if queue else None
        self._has_dead_letters = False
        self._prefetch = min(prefetch, _MAX_PREFETCH)
        self._link = Link(self._address, self._subscribe)
        self._receipts: SimpleQueue[list[Receipt]] = SimpleQueue()
        self._carrier = threading.Thread(target=self._carry_receipts, daemon=True)
        self._running = threading.Event()

    def __str__(self) -> str:
        return f"queue {self.queue} at {self._address}"

    def open(self) -> None:
        with open_channel(self._address) as channel:
            self._topology.declare(channel)
            if self._topology.queues:
                _mark_as_ours(channel, self.queue, self._me)
            with suppress(ChannelClosedByBroker):  # Not every queue has them.
                self._count_dead_letters(channel)
                self._has_dead_letters = True
        self._link.open()

    def run(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._running.set()
        self._link.keep_up(
            self._stopping, self._read_backlog, lambda: not pipeline.full, self._count_loss
        )

    def ack(self, deliveries: list[Delivery]) -> None:
        last_tags = dict(each.token for each in deliveries)
        for channel, tag in last_tags.items():
            with suppress(AMQPError):  # That connection is gone, so they will come again.
                channel.basic_ack(tag, multiple=True)

    def send(self, receipts: list[Receipt]) -> None:
        if not self._carrier.ident:
            self._carrier.start()
        if self._receipts.qsize() < _MAX_RECEIPT_BATCHES:
            self._receipts.put(receipts)

    def stop(self) -> None:
        super().stop()
        self._receipts.put([])

    def _subscribe(self, channel: Channel) -> None:
        self._topology.declare(channel)
        channel.basic_qos(prefetch_count=self._prefetch)
        channel.basic_consume(self.queue, self._on_message, timeout=TIMEOUT_S)

    def _carry_receipts(self) -> None:
        """On a connection of their own: when RabbitMQ is short of room it stops reading from
        those that publish, and the acknowledgements that would make room must get through.
        """
        batch: list[Receipt] = []
        failures = 0
        while not self._stopping.wait(min(_FIRST_RETRY_S * (2**failures - 1), _MAX_RETRY_S)):
            try:
                with open_channel(self._address) as channel:
                    while batch := batch or self._receipts.get():
                        self._publish(channel, batch)
                        batch, failures = [], 0
            except MqrigError as error:
                if (failures := min(failures + 1, 10)) == 3:
                    log.warning("Cannot send receipts to %s: %s", MQTT_EXCHANGE, error)

    def _count_loss(self) -> None:
        self.disconnects += 1

    def _read_backlog(self, channel: Channel) -> None:
        state = channel.queue_declare(self.queue, passive=True, timeout=TIMEOUT_S)
        self.broker_backlog = state.method.message_count
        if self._has_dead_letters:
            self._count_dead_letters(channel)

    def _count_dead_letters(self, channel: Channel) -> None:
        name = dead_letters(self.queue)
        count = channel.queue_declare(name, passive=True, timeout=TIMEOUT_S).method.message_count
        self.dead_letters = f"dead letters {count} (store them with --queue {name})" * bool(count)

    def _on_message(self, channel: Channel, method: Any, _: object, body: bytes) -> None:
        self._running.wait()  # Messages that waited arrive between `open` and `run`.
        topic, received = topic_of(method.routing_key), now_ms()
        if self._routed_here is not None and method.exchange == MQTT_EXCHANGE:
            if len(self._routed_here) > _MAX_TOPICS:
                self._routed_here.clear()
            self._routed_here.add(topic)
        payload, token = body[: MAX_PAYLOAD_BYTES + 1], (channel, method.delivery_tag)
        repeat = REDELIVERED * method.redelivered
        self._pipeline.put([Delivery(topic, payload, received, token, repeat)])

    def _publish(self, channel: Channel, receipts: list[Receipt]) -> None:
        for topic, payload, _retain in receipts:
            if len(topic.encode()) > _MAX_NAME_BYTES:
                continue
            if payload == GREETING and self._routed_here is not None:
                base = topic.removesuffix(RECEIPT_LEVELS)
                if f"{base}telemetry" not in self._routed_here or set("*#+") & set(base):
                    continue
                for name in (RESEND_LEVEL, *REPORTS):
                    Binding(MQTT_EXCHANGE, self.queue, _key(base + name)).add(channel)
            channel.basic_publish(MQTT_EXCHANGE, topic.replace("/", "."), payload)
        channel.exchange_declare(MQTT_EXCHANGE, passive=True, timeout=TIMEOUT_S)  # Shows a refusal.


def _key(topic_filter: str) -> str:
    with naming(f"the filter {topic_filter}"):
        return routing_key(topic_filter)


def _own_queue(filters: list[str]) -> Topology:
    """Named after the first, so that workers with the same filter share it and others do not."""
    words = [{"*": "any", "#": "all"}.get(word, word) for word in _key(filters[0]).split(".")]
    name = ".".join(["mqrig", *words])
    bindings = [Binding(MQTT_EXCHANGE, name, _key(each)) for each in filters]
    return Topology(queues={name: None}, bindings=bindings)
