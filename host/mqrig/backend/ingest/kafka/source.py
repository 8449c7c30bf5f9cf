"""Kafka as the source: a member of a consumer group, whose offsets follow the database."""

import logging
import queue
import threading
from contextlib import suppress

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from mqrig.backend.ingest.kafka.cluster import FAULT_HEADER, Cluster
from mqrig.backend.ingest.pipeline import Pipeline, Source
from mqrig.backend.ingest.readings import MAX_PAYLOAD_BYTES, Delivery
from mqrig.backend.ingest.store import now_ms
from mqrig.errors import RigError, on_failure
from mqrig.mqtt.wire import REDELIVERED
from mqrig.settings.kafka import Kafka
from mqrig.util.text import printable

log = logging.getLogger(__name__)

_POLL_S = 0.1
_AT_ONCE = 500
_MAX_REASON_BYTES = 500
_LOOK_EVERY_S = 0.5
LOOK_S = 3.0
LEAVE_S = 2.0
_UNREADABLE = (KafkaError._BAD_MSG, KafkaError._BAD_COMPRESSION, KafkaError._NOT_IMPLEMENTED)
_CONSUMER = {
    "auto.offset.reset": "earliest",
    # What is committed, on a timer and before a partition is given up, is only what `ack` stored.
    "enable.auto.offset.store": False,
    "auto.commit.interval.ms": 500,
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 50,
    "queued.max.messages.kbytes": 16 * 1024,
    "check.crcs": True,
}


class KafkaSource(Source):
    """No way leads back to the nodes. They had their receipts from the ingest before Kafka."""

    def __init__(self, url: str, settings: Kafka, group: str, window: int) -> None:
        super().__init__()
        self._cluster, self._group, self._window = Cluster(url, settings), group, window
        self._committed: queue.SimpleQueue[list[Delivery]] = queue.SimpleQueue()
        self._unacknowledged = 0
        self._positions: dict[int, int] = {}
        self._spans: dict[int, tuple[int, int]] | None = None
        """By partition, from the whole group's offset to the end. None while Kafka does not say."""

    def __str__(self) -> str:
        return f"{self._cluster.address} as a member of {self._group}"

    @property
    def broker_backlog(self) -> int | None:  # type: ignore[override]
        if (spans := self._spans) is None:
            return None
        return sum(
            max(end - max(start, self._positions.get(partition, 0)), 0)
            for partition, (start, end) in spans.items()
        )

    def open(self) -> None:
        session_ms = 1000 * self._cluster.settings.session_s
        membership = {
            "group.id": self._group,
            "session.timeout.ms": session_ms,
            "heartbeat.interval.ms": session_ms // 10,
        }
        self._consumer = self._cluster.client(Consumer, _CONSUMER | membership)
        with on_failure(self._consumer.close):
            self._cluster.find_topic(self._consumer)
            self._consumer.subscribe([self._cluster.address.topic])
            self._onlooker = self._cluster.client(Consumer, {"group.id": self._group})
            self._look()

    def run(self, pipeline: Pipeline) -> None:
        watcher = threading.Thread(target=self._follow_backlog, daemon=True)
        watcher.start()
        try:
            while not self._stopping.is_set():
                room = 0 if pipeline.full else min(self._window - self._unacknowledged, _AT_ONCE)
                # One that stalls for minutes loses its partitions, to workers that may not.
                if room:
                    with self._cluster.explaining():
                        self._read(pipeline, room)
                self._store_offsets(0 if room else _POLL_S)
            self._store_offsets(0)
        finally:
            self._stopping.set()
            self._leave()
            watcher.join()

    def ack(self, deliveries: list[Delivery]) -> None:
        self._committed.put(deliveries)

    def _follow_backlog(self) -> None:
        while not self._stopping.wait(_LOOK_EVERY_S):
            self._look()

    def _look(self) -> None:
        """On connections of their own, free of fetches."""
        name, onlooker, spans = self._cluster.address.topic, self._onlooker, {}
        try:
            numbers = onlooker.list_topics(name, LOOK_S).topics[name].partitions
            for each in onlooker.committed([TopicPartition(name, n) for n in numbers], LOOK_S):
                start, end = onlooker.get_watermark_offsets(each, LOOK_S)
                spans[each.partition] = max(each.offset, start), end
            self._spans = spans
        except KafkaException:
            self._spans = None
        onlooker.poll(0)

    def _leave(self) -> None:
        """`close` commits and leaves the group, and would wait a whole session to do so."""
        closing = threading.Thread(target=self._consumer.close, daemon=True)
        closing.start()
        closing.join(LEAVE_S)
        if closing.is_alive():
            log.warning("Kafka does not answer, so the last readings may come again as repeats")

    def _read(self, pipeline: Pipeline, room: int) -> None:
        # `consume` would wait for all that it is asked for.
        first = self._consumer.poll(_POLL_S)
        records = [] if first is None else [first, *self._consumer.consume(room - 1, 0)]
        if deliveries := [_delivery(each) for each in records if self._is_record(each)]:
            self._unacknowledged += len(deliveries)
            pipeline.put(deliveries)
        positions = self._consumer.position(self._consumer.assignment())
        self._positions = {each.partition: each.offset for each in positions}
        if self.disconnects != self._cluster.disconnects:
            self.disconnects = self._cluster.disconnects
            self._cluster.warn(f"no server answers; still trying: {self._cluster.trouble}")

    def _is_record(self, record: Message) -> bool:
        if (error := record.error()) is None:
            return True
        if self._cluster.is_lasting(error):
            raise self._cluster.explain(error)
        if error.code() in _UNREADABLE:  # librdkafka may skip it, and the offsets would follow.
            raise RigError(
                f"{self._cluster.address}, partition {record.partition()}:"
                f" {printable(error.str())}; start again, and if it stays so, move the group"
                f" {self._group} past it with `kafka-consumer-groups.sh --reset-offsets`"
            )
        self._cluster.warn(error.str())
        return False

    def _store_offsets(self, wait_s: float) -> None:
        last: dict[int, Message] = {}
        with suppress(queue.Empty):
            while True:
                deliveries, wait_s = self._committed.get(timeout=wait_s), 0
                self._unacknowledged -= len(deliveries)
                last |= {each.token.partition(): each.token for each in deliveries}
        for record in last.values():
            with suppress(KafkaException):  # The partition is another's now, who reads it again.
                self._consumer.store_offsets(record)


def _delivery(record: Message) -> Delivery:
    """The key is a device, or an MQTT topic. A record is a repeat if its place is the same."""
    key = (record.key() or b"").decode(errors="backslashreplace")
    payload, received = (record.value() or b"")[: MAX_PAYLOAD_BYTES + 1], record.timestamp()[1]
    received = min(received, now_ms()) if received > 0 else now_ms()
    topic, fault = f"{key}/{record.partition()}@{record.offset()}", None
    if not key:
        fault = "the record has no key, which names the device"
    elif "/" in key:
        topic = key
    if reason := _forwarded_fault(record):
        topic, fault = key, reason
    return Delivery(topic, payload, received, record, REDELIVERED, fault)


def _forwarded_fault(record: Message) -> str | None:
    try:
        headers = record.headers()
    except (UnicodeDecodeError, SystemError):  # How the library meets a name that is not UTF-8.
        return None
    reason = dict(headers).get(FAULT_HEADER) if headers else None
    return reason[:_MAX_REASON_BYTES].decode(errors="replace") if type(reason) is bytes else None
