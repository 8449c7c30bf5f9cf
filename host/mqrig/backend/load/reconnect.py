"""A fleet returns from an outage with its backlogs: into the store, and through each buffer."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module

import numpy as np

from mqrig.backend.ingest.assemble import IngestPlan
from mqrig.backend.ingest.kafka.address import is_kafka
from mqrig.backend.ingest.pipeline import Work
from mqrig.backend.load.consumer import Consumer, catch_up, consuming
from mqrig.backend.load.fleet import SimulatedFleet, Timeline, unique_name, wait_until
from mqrig.backend.load.scenarios import Account, account
from mqrig.brokers.rabbitmq import RabbitMQ, find_server
from mqrig.errors import MqrigError, RigError, UsageError
from mqrig.mqtt.client import TIMEOUT_S
from mqrig.settings.kafka import Kafka
from mqrig.util.extras import needs

log = logging.getLogger(__name__)

_STALL_S = 60
_STOOD_STILL = f"the backlog stood still for {_STALL_S} s; see the broker's log"
_PEAK_S = 0.2
_NONE, _RABBITMQ, _MOCK_KAFKA = "none", "rabbitmq", "kafka"


def compare(
    fleet: SimulatedFleet, plan: IngestPlan, buffers: Sequence[str], per_s: float, outage_s: float
) -> Iterator[Account]:
    """`plan` is the ingest that has the store, whatever comes before it."""
    for buffer in dict.fromkeys([_NONE, *map(_require, buffers or _installed())]):
        with ExitStack() as stack:
            case, own_fleet, plans = _route(buffer, fleet, plan, stack)
            chain = stack.enter_context(consuming(own_fleet, *plans))
            yield _come_back(case, own_fleet, chain, per_s, outage_s)


def _require(buffer: str) -> str:
    if buffer == _RABBITMQ:
        find_server()
        with needs("pika<2"):
            import_module("pika")
    elif buffer == _MOCK_KAFKA or is_kafka(buffer):
        with needs("confluent-kafka"):
            import_module("confluent_kafka")
    elif buffer != _NONE:
        raise UsageError("--buffer: give none, rabbitmq, kafka or a kafka:// URL")
    return buffer


def _installed() -> Iterator[str]:
    for buffer in (_MOCK_KAFKA, _RABBITMQ):
        try:
            yield _require(buffer)
        except MqrigError as error:
            log.warning("Leaving out %s: %s", buffer, error)


def _route(
    buffer: str, fleet: SimulatedFleet, plan: IngestPlan, stack: ExitStack
) -> tuple[str, SimulatedFleet, list[IngestPlan]]:
    """Its name, the fleet that takes it, and the ingests along it."""
    if buffer == _NONE:
        return "straight into the store", fleet, [plan]
    if buffer == _RABBITMQ:
        rabbit = stack.enter_context(RabbitMQ())
        fleet = stack.enter_context(SimulatedFleet(replace(fleet.plan, address=rabbit.address)))
        worker = replace(plan, broker=rabbit.amqp_url())
        return "through a private RabbitMQ's quorum queue", fleet, [worker]
    case = f"through {buffer}"
    if buffer == _MOCK_KAFKA:
        case, buffer = "through a mock Kafka in memory", _mock_topic(stack)
        plan = replace(plan, kafka=Kafka())
    forwarder = replace(plan, db=buffer, work=Work())
    return case, fleet, [forwarder, replace(plan, broker=buffer, shared=unique_name())]


def _mock_topic(stack: ExitStack) -> str:
    """On librdkafka's own mock cluster: loopback, in memory, and only the newest 20 MB."""
    from confluent_kafka import Producer

    host = Producer({"test.mock.num.brokers": 3, "log_level": 0})
    stack.callback(host.close)
    brokers = host.list_topics("telemetry", TIMEOUT_S).brokers.values()
    return f"kafka://{','.join(f'{each.host}:{each.port}' for each in brokers)}/telemetry"


def _come_back(
    case: str, fleet: SimulatedFleet, chain: Sequence[Consumer], per_s: float, outage_s: float
) -> Account:
    last, earlier, acknowledged = chain[-1], _drain(fleet, chain), fleet.acknowledged
    fleet.cut_off(outage_s)
    back_s, before = time.time() + outage_s, last.samples[-1].totals
    fleet.send(per_s, outage_s)
    arrived = [(back_s, 0)]

    def count_arrivals(duration_s: float) -> None:
        fleet.idle(duration_s)
        arrived.append((time.time(), fleet.acknowledged - acknowledged))

    count_arrivals(0)
    if not fleet.settle(_STALL_S, count_arrivals):
        raise RigError(_STOOD_STILL)
    _drain(fleet, chain, earlier)
    result = account(case, fleet.ledger(), [last.rows()])
    stored = [(each.time_s, each.totals.stored - before.stored) for each in last.samples]
    result.duplicates += last.duplicates - before.duplicates
    result.peak_per_s, result.peak_backlog = peak_rate(arrived), peak_backlog(arrived, stored)
    result.drain_s = max(next(at for at, count in stored if count >= result.stored) - back_s, 0)
    return result


def _drain(fleet: SimulatedFleet, chain: Sequence[Consumer], earlier: int = 0) -> int:
    """A marker shows that the broker's queue is through, but only one of Kafka's partitions.

    Returns `earlier`: how many records the topic held that are not ours.
    """
    first, last = chain[0], chain[-1]

    def done() -> int:
        return last.samples[-1].totals.done if last.subscribed and first.subscribed else 0

    def quiet() -> bool:
        recent = last.samples[-3:]
        still = len({each.totals.received for each in recent}) == 1
        passed_on = done() - earlier >= first.samples[-1].totals.done
        return still and passed_on and not any(each.backlog for each in recent)

    def await_quiet(samples: int) -> None:
        if not wait_until(lambda: last.samples[samples:] and quiet(), _STALL_S, fleet.idle, done):
            raise RigError(_STOOD_STILL)

    await_quiet(0)
    if not catch_up(fleet, [last], _STALL_S):
        raise RigError(f"no reading got through to the store in {_STALL_S} s")
    await_quiet(len(last.samples) + 2)
    return done() - first.samples[-1].totals.done


def peak_rate(arrived: Timeline) -> float:
    """Over a fifth of a second."""
    return peak_backlog(arrived, [(at + _PEAK_S, count) for at, count in arrived]) / _PEAK_S


def peak_backlog(arrived: Timeline, stored: Timeline) -> int:
    times_s, counts = np.array(arrived).T
    return max(round((counts - np.interp(times_s, *np.array(stored).T)).max()), 0)
