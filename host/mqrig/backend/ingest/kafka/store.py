"""Kafka as the store: readings go on as they came, keyed by device."""

import hashlib
import logging
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer
from confluent_kafka.admin import AdminClient, ConfigResource  # type: ignore[attr-defined]

from mqrig.backend.ingest.kafka.cluster import FAULT_HEADER, Cluster
from mqrig.backend.ingest.readings import Batch, Reading, Stretch
from mqrig.backend.ingest.store import Home, Store, StoreBusy
from mqrig.errors import RigError, on_failure
from mqrig.mqtt.client import TIMEOUT_S
from mqrig.settings.kafka import Kafka
from mqrig.util.deadline import Deadline

log = logging.getLogger(__name__)

MAX_PAGES = 200_000
_PAGE_SEQS = 512
CONFIRM_S = 3.0
# From 0.2 s on, confluent-kafka's flush goes on after a fatal error, and its callbacks lose that.
_FLUSH_S = 0.1
_PRODUCER = {
    "acks": "all",
    "enable.idempotence": True,  # Retries neither repeat nor overtake.
    "message.timeout.ms": 0,
    "partitioner": "murmur2_random",  # Java's, so that other producers agree on a key's place.
    "compression.type": "lz4",
    "linger.ms": 100,  # `flush` ends the wait, so a batch leaves as one request a partition.
    "delivery.report.only.error": True,
}


class Confirmed:
    """The seqs that were heard last, a bit for each. What it forgets is merely sent again."""

    def __init__(self) -> None:
        self._pages: OrderedDict[tuple[str, str, int], int] = OrderedDict()

    def add(self, readings: Iterable[Reading]) -> None:
        for reading in readings:
            page, bit = divmod(reading.seq, _PAGE_SEQS)
            key = reading.device, reading.boot, page
            self._pages[key] = self._pages.pop(key, 0) | 1 << bit
        while len(self._pages) > MAX_PAGES:
            self._pages.popitem(last=False)

    def among(self, stretch: Stretch) -> set[int]:
        device, boot, first, last = stretch
        return {
            seq
            for seq in range(first, last + 1)
            if self._pages.get((device, boot, seq // _PAGE_SEQS), 0) >> seq % _PAGE_SEQS & 1
        }


class KafkaStore(Store):
    def __init__(self, url: str, settings: Kafka) -> None:
        self._cluster = cluster = Cluster(url, settings)
        self.home = Home(str(self))
        name = hashlib.sha256(str(self).encode()).hexdigest()[:16]
        self._notes: dict[str, Any] = {"id": name, "first_version": 0}
        self._confirmed = Confirmed()
        self._unconfirmed: Batch | None = None
        self._refusal: KafkaError | None = None
        self._producer = cluster.client(Producer, _PRODUCER | {"on_delivery": self._note_refusal})
        with on_failure(self.close):
            self._check_topic()

    def __str__(self) -> str:
        return str(self._cluster.address)

    def notes(self) -> dict[str, Any]:
        """They last as long as this process."""
        return self._notes

    def note(self, name: str, value: object) -> None:
        self._notes[name] = value

    def write(self, batch: Batch) -> int:
        """After `StoreBusy` the batch stays with the producer, so a second try only waits."""
        with self._cluster.explaining():
            if batch is not self._unconfirmed:
                self._unconfirmed = batch
                self._produce(batch)
            deadline = Deadline(CONFIRM_S)
            while (waiting := self._producer.flush(_FLUSH_S)) and not deadline.passed:
                pass
        if self._refusal:
            raise self._cluster.explain(self._refusal)
        if waiting:
            cause = self._cluster.trouble or "too few replicas may be in sync"
            raise StoreBusy(f"{self} has not confirmed {waiting:,} of the messages: {cause}")
        self._unconfirmed, self._cluster.trouble = None, ""
        self._confirmed.add(batch.readings)
        return len(batch.readings)

    def stored_seqs(self, stretches: list[Stretch]) -> list[set[int]]:
        return [self._confirmed.among(each) for each in stretches]

    def tally(self) -> dict[str, int]:
        """Counted by the ingest that reads the topic, whose database remembers."""
        with self._cluster.explaining():
            self._producer.poll(0)  # Its complaints would pile up while no readings come.
        return {}

    def close(self) -> None:
        self._producer.purge()
        self._producer.close()

    def _produce(self, batch: Batch) -> None:
        produce, topic = self._producer.produce, self._cluster.address.topic
        for reading, payload in zip(batch.readings, batch.payloads, strict=True):
            produce(topic, payload, reading.device, timestamp=reading.received)
        for each in batch.malformed:
            fault: dict[str, Any] = {FAULT_HEADER: each.reason}
            produce(topic, each.payload, each.topic, timestamp=each.received, headers=fault)

    def _note_refusal(self, error: KafkaError | None, _: Message) -> None:
        self._refusal = self._refusal or error

    def _check_topic(self) -> None:
        """Refuse one that may lose what Kafka has confirmed."""
        found, name = self._cluster.find_topic(self._producer), self._cluster.address.topic
        replicas = {len(each.replicas) for each in found.topics[name].partitions.values()}
        if 1 in replicas:
            log.warning("%s has only one replica, so one lost disk loses readings", self)
        admin, topic = self._cluster.client(AdminClient, {}), ConfigResource("topic", name)
        wait_s = TIMEOUT_S if found.controller_id in found.brokers else 0.001  # Only that answers.
        try:
            config = admin.describe_configs([topic], request_timeout=wait_s)[topic].result()
        except KafkaException as error:
            cause = error.args[0].str()
            log.warning("%s: cleanup.policy and min.insync.replicas are unchecked: %s", self, cause)
            return
        if "compact" in config["cleanup.policy"].value:
            raise RigError(f"{self} keeps only a device's last reading; set cleanup.policy=delete")
        if replicas - {1} and config["min.insync.replicas"].value == "1":
            raise RigError(f"{self} confirms what only one replica has; set min.insync.replicas=2")
