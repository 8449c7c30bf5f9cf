"""Puts a consumer together: the source that `--broker` names, and the store that `--db` does."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from mqrig.backend.ingest import sqlite
from mqrig.backend.ingest.claims import Claims
from mqrig.backend.ingest.events import Chronicle
from mqrig.backend.ingest.identity import Identity
from mqrig.backend.ingest.kafka.address import KafkaAddress, is_kafka
from mqrig.backend.ingest.pipeline import MAX_BATCH, Pipeline, Source, Work
from mqrig.backend.ingest.readings import MAX_NAME_CHARS, REPORTS, RESEND_LEVEL, is_name
from mqrig.backend.ingest.receipt_line import ReceiptLine
from mqrig.backend.ingest.receipts import ReceiptDesk
from mqrig.backend.ingest.sorting import Sorter
from mqrig.backend.ingest.store import POSTGRES_SCHEMES, Store
from mqrig.backend.ingest.subscriber import MqttSource, Session
from mqrig.brokers.features import check_against_broker
from mqrig.errors import UsageError
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.filters import subscription
from mqrig.mqtt.wire import KEEPALIVE_S
from mqrig.node.topics import Topics
from mqrig.settings.kafka import Kafka
from mqrig.util.extras import needs

log = logging.getLogger(__name__)

AMQP_SCHEMES = ("amqp://", "amqps://")
_DEFAULT_TOPICS = Topics("devices")


@dataclass(frozen=True)
class IngestPlan:
    broker: BrokerAddress | str = field(default="", repr=False)
    """An MQTT broker, or an AMQP or Kafka URL."""
    db: str = field(default="", repr=False)
    topic_filter: str = _DEFAULT_TOPICS("telemetry")
    shared: str | None = None
    queue: str | None = None
    client_id: str | None = None
    persistent: bool = True
    session_expiry_s: int = 0xFFFFFFFF  # Never.
    window: int = MAX_BATCH
    keepalive_s: int = KEEPALIVE_S
    work: Work = field(default_factory=Work)
    receipts: bool | None = None
    """None for wherever they can work."""
    take_over: bool = False
    follows_values: bool = False
    """Keep the view of the fleet whole, for metrics."""
    topics: Topics = _DEFAULT_TOPICS
    kafka: Kafka = field(default_factory=Kafka)


@contextmanager
def ingesting(plan: IngestPlan) -> Iterator[Pipeline]:
    """Subscribed on entry."""
    _check(plan)
    sorter = Sorter(plan.topics, plan.topic_filter)
    with ExitStack() as stack:
        store = stack.enter_context(open_store(plan.db, plan.kafka))
        me = Identity(store, plan.take_over, plan.client_id)
        _read_malformed_again(store, sorter)
        if is_kafka(plan.broker):  # What is in Kafka was translated on its way in.
            sorter = Sorter(_DEFAULT_TOPICS, plan.topic_filter)
        receipts = _gives_receipts(plan)
        source = _source(plan, me, *_filters(plan, sorter, receipts), stack)
        desk = _desk(plan, store, me, sorter) if receipts else None
        chronicle = Chronicle(sorter)
        if plan.follows_values:
            chronicle.follow_values(store)
        pipeline = stack.enter_context(Pipeline(source, store, chronicle, plan.work, desk))
        log.info("Storing %s in %s", source, store)
        yield pipeline


def _gives_receipts(plan: IngestPlan) -> bool:
    if plan.receipts is False or is_kafka(plan.broker):
        return False
    if not plan.topics.has(RESEND_LEVEL):
        log.info("No receipts: they need envelopes, and the topics `set` and `resend`")
        return False
    # Kafka is not read back, so each member could confirm only its own share.
    if (plan.shared or plan.queue) and is_kafka(plan.db) and not plan.receipts:
        log.warning("Members of a group keep no order in Kafka, and send nodes no receipts")
        return False
    return True


def _desk(plan: IngestPlan, store: Store, me: Identity, sorter: Sorter) -> ReceiptDesk:
    broker = "AMQP" if isinstance(plan.broker, str) else str(plan.broker)  # A URL has a password.
    claims = Claims(store, me, "#" if plan.queue else sorter.filter_for(RESEND_LEVEL), broker)
    # AMQP retains no notice, and access rules that were written for an older ingest may hide it.
    if plan.take_over or me.predates_ids or isinstance(plan.broker, str):
        claims.hear(claims.renewed())
    return ReceiptDesk(store, sorter, claims, bool(plan.shared) or isinstance(plan.broker, str))


def _filters(plan: IngestPlan, sorter: Sorter, receipts: bool) -> tuple[list[str], dict[str, int]]:
    """All, that for readings first; and the QoS of those only for reports.

    At QoS 1 they take readings' places in the broker's queue while we are away. So `health` never
    has it, and the others only if receipts bring those readings back. No group shares the notice.
    """
    names = [*REPORTS, "state/#"] if plan.follows_values else REPORTS * (not is_kafka(plan.db))
    wanted = [RESEND_LEVEL] * receipts + [name for name in names if plan.topics.has(name)]
    first = subscription(plan.topic_filter, plan.shared)
    others = [subscription(sorter.filter_for(name), plan.shared) for name in wanted]
    needed = [first, sorter.topics.notice, others[0]] if receipts else [first]
    named = zip(others, wanted, strict=True)
    reports = {
        each: int(receipts and name != "health") for each, name in named if each not in needed
    }
    return [*dict.fromkeys(needed + others)], reports


def _read_malformed_again(store: Store, sorter: Sorter) -> None:
    """Whenever the settings differ from those that set the messages aside."""
    layout = repr(sorter.topics)
    if store.notes().get("layout") != layout:
        if count := store.read_malformed_again(sorter.sort):
            log.info("Stored %d messages that were malformed under the earlier settings", count)
        store.note("layout", layout)


def open_store(db: str, kafka: Kafka | None = None) -> Store:
    if is_kafka(db):
        with needs("confluent-kafka"):
            from mqrig.backend.ingest.kafka.store import KafkaStore
        return KafkaStore(db, kafka or Kafka())
    if db.startswith(POSTGRES_SCHEMES):
        with needs("psycopg[binary]"):
            from mqrig.backend.ingest.postgres import PostgresStore
        return PostgresStore(db)
    return sqlite.SqliteStore(sqlite.file_named(db))


def _check(plan: IngestPlan) -> None:
    subscription(plan.topic_filter, plan.shared)
    if plan.queue and (is_kafka(plan.broker) or isinstance(plan.broker, BrokerAddress)):
        raise UsageError("--queue is for amqp://; elsewhere, consumers share through --shared")
    if isinstance(plan.broker, BrokerAddress):
        if plan.broker.websocket:
            raise UsageError("ingest has no WebSocket; use the broker's mqtt:// or mqtts:// port")
        if (name := plan.client_id) is not None and not is_name(name):
            raise UsageError(f"--client-id: use 1 to {MAX_NAME_CHARS} printable characters")
    elif plan.client_id or not plan.persistent:
        raise UsageError("--client-id and --clean-session are for MQTT")
    elif is_kafka(plan.broker):
        KafkaAddress.parse(plan.broker)
        if is_kafka(plan.db):
            raise UsageError("--broker and --db are both Kafka; give a database, or an MQTT broker")
    elif plan.shared:
        raise UsageError("--shared is for MQTT and Kafka; workers on amqp:// share their queue")


def _source(
    plan: IngestPlan, me: Identity, filters: list[str], reports: dict[str, int], stack: ExitStack
) -> Source:
    if is_kafka(plan.broker):
        with needs("confluent-kafka"):
            from mqrig.backend.ingest.kafka.source import KafkaSource
        group = plan.shared or f"mqrig-ingest-{me.id}"
        return KafkaSource(str(plan.broker), plan.kafka, group, plan.window)
    if isinstance(plan.broker, str):
        with needs("pika<2"):
            from mqrig.backend.ingest.worker import AmqpSource
        return AmqpSource(plan.broker, plan.queue, filters, plan.window, me)
    check_against_broker(plan.broker, filters[0])
    client_id = plan.client_id or me.lock_session(filters[0], str(plan.broker), stack)
    terms = plan.persistent, plan.window, plan.keepalive_s, plan.session_expiry_s
    session = Session(client_id, filters[0], me.change_filters(client_id, filters), *terms)
    return MqttSource(plan.broker, session, ReceiptLine(filters[1:], reports))
