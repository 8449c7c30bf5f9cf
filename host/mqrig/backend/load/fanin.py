"""One run of `mqrig fanin`: a broker, a fleet on it, and the steps or a scenario."""

import logging
import re
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial

from pydantic import BaseModel, computed_field

from mqrig.backend.ingest.assemble import IngestPlan
from mqrig.backend.ingest.pipeline import Work
from mqrig.backend.load import reconnect, scenarios, steps, users_consumer
from mqrig.backend.load.consumer import marker_topic
from mqrig.backend.load.counters import BrokerCounters
from mqrig.backend.load.device import FleetPlan
from mqrig.backend.load.fleet import SimulatedFleet, allow_descriptors
from mqrig.backend.load.scenarios import Account
from mqrig.backend.load.verdicts import Step
from mqrig.brokers.choice import Broker, open_broker
from mqrig.brokers.features import check_against_broker
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.errors import UsageError
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import Client
from mqrig.mqtt.filters import matcher, subscription

log = logging.getLogger(__name__)

STOCK_QUEUE = 1000
_ROOMY_QUEUE, _ROOMY_QUEUE_BYTES = 200_000, 256 * 1024 * 1024
_SCENARIO_PER_S = 1000


class Scenario(StrEnum):
    STEPS = "steps"
    SHARED = "shared"
    OUTAGE = "outage"
    RECONNECT = "reconnect"


@dataclass(frozen=True)
class FaninPlan:
    ingest: IngestPlan = field(default_factory=lambda: IngestPlan("mosquitto"))
    """Its `broker` is an outside one, or the kind of private one."""
    scenario: Scenario = Scenario.STEPS
    devices: int = 1000
    rates: Sequence[float] = ()
    step_s: float = 5
    payload_bytes: int = FleetPlan.payload_bytes
    fleet_prefix: str = FleetPlan.prefix
    members: int = 3
    broker_queue: int | None = None
    consumer: str | None = None
    """The user's own: a command, or `RUNNING`."""
    buffers: Sequence[str] = ()
    """For a reconnect: "rabbitmq", "kafka" or a kafka:// URL. By default, those installed."""

    def check(self) -> None:
        broker = self.ingest.broker
        if self.broker_queue and broker != "mosquitto":
            raise UsageError("--broker-queue sets up the private Mosquitto; leave out --broker")
        if self.scenario is not Scenario.STEPS and len(self.rates) > 1:
            raise UsageError("a scenario runs at one rate; give --rate once")
        if self.buffers and self.scenario is not Scenario.RECONNECT:
            raise UsageError("--buffer is for --scenario reconnect")
        if self.consumer is None:
            return
        if self.scenario is not Scenario.STEPS:
            raise UsageError("the scenarios count what ingest stored; leave out --consumer")
        if self.ingest.work != Work() or self.ingest.window != IngestPlan.window:
            raise UsageError("--work-ms, --workers and --window are for ingest, not --consumer")
        if broker == "rabbitmq":
            raise UsageError("RabbitMQ has no $SYS counters to judge --consumer by; use Mosquitto")
        if self.consumer == users_consumer.RUNNING and isinstance(broker, str):
            raise UsageError("--consumer running needs --broker, the one that it is connected to")


class FaninReport(BaseModel):
    format: int = 1
    broker: dict[str, str]
    conditions: dict[str, str | int | float]
    interrupted: bool = False
    steps: list[Step] = []
    accounts: list[Account] = []

    @property
    def by_rate(self) -> list[Step]:
        return sorted(self.steps, key=lambda each: each.target_per_s)

    @property
    def best(self) -> Step | None:
        return next((each for each in reversed(self.by_rate) if each.kept_up), None)

    @property
    def limit(self) -> Step | None:
        """The first step past the best."""
        best_per_s = self.best.target_per_s if self.best else 0
        return next((each for each in self.by_rate if each.target_per_s > best_per_s), None)

    @property
    def needed_a_roomy_queue(self) -> bool:
        """Whether the best step kept up only since our Mosquitto queues more than a stock one."""
        # From 2.0.13 it queues a second window's worth, beyond the one that is in flight.
        version = [int(each) for each in re.findall(r"\d+", self.broker.get("version", ""))]
        windows = 2 if version >= [2, 0, 13] else 1
        most = STOCK_QUEUE + windows * int(self.conditions.get("window", 0))
        best = self.best if "broker_queue" in self.conditions else None
        return bool(best and best.peak_backlog > most)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sustained_per_s(self) -> float | None:
        return self.best.sent_per_s if self.best else None


def run_fanin(plan: FaninPlan, on_result: Callable[[FaninReport], object]) -> FaninReport:
    """`on_result` gets the report as it grows. Ctrl-C keeps what has been measured."""
    plan.check()
    allow_descriptors(plan.devices)
    with ExitStack() as stack:
        broker = _open_broker(plan, stack)
        fleet = stack.enter_context(_fleet(plan, broker.address))
        report = FaninReport(broker=broker.describe(), conditions=_conditions(plan))
        try:
            for result in stack.enter_context(closing(_results(plan, fleet, stack))):
                if isinstance(result, Step):
                    report.steps.append(result)
                else:
                    report.accounts.append(result)
                on_result(report)
        except KeyboardInterrupt:
            if not (report.steps or report.accounts):
                raise
            report.interrupted = True
    return report


def _queue_limit(plan: FaninPlan) -> int:
    """Steps need room, or every overload would show as drops and hide its cause."""
    roomy = min(_ROOMY_QUEUE, _ROOMY_QUEUE_BYTES // max(plan.payload_bytes, 1))
    return plan.broker_queue or (roomy if plan.scenario is Scenario.STEPS else STOCK_QUEUE)


def _open_broker(plan: FaninPlan, stack: ExitStack) -> Broker:
    if plan.ingest.broker != "mosquitto":
        return stack.enter_context(open_broker(plan.ingest.broker))
    options = {"max_queued_messages": _queue_limit(plan), "sys_interval": 1}
    private = stack.enter_context(Mosquitto(options=options))
    return Broker(private.address, private)


def _fleet(plan: FaninPlan, address: BrokerAddress) -> SimulatedFleet:
    topic_filter = plan.ingest.topic_filter
    subscribed = subscription(topic_filter, "mqrig" if plan.scenario is Scenario.SHARED else None)
    fleet = SimulatedFleet(
        FleetPlan(address, plan.devices, plan.fleet_prefix, 1, plan.payload_bytes)
    )
    for topic in (fleet.devices[0].topic, marker_topic(fleet)):
        if not matcher([topic_filter])(topic):
            raise UsageError(
                f"the filter {topic_filter} does not match the fleet's topics, such as {topic};"
                " change --topic or --prefix"
            )
    check_against_broker(address, subscribed)
    log.info("Connecting %d devices to %s, under %s/", plan.devices, address, plan.fleet_prefix)
    return fleet


def _conditions(plan: FaninPlan) -> dict[str, str | int | float]:
    ingest, work = plan.ingest, plan.ingest.work
    conditions: dict[str, str | int | float] = {
        "devices": plan.devices,
        "payload_bytes": plan.payload_bytes,
        "step_s": plan.step_s,
        "topic": ingest.topic_filter,
        "consumer": "yours" if plan.consumer else "ingest",
    }
    if not plan.consumer:
        conditions |= {"window": ingest.window, "work_ms": work.ms, "workers": work.workers}
    if ingest.broker == "mosquitto":
        conditions["broker_queue"] = _queue_limit(plan)
    return conditions


def _results(plan: FaninPlan, fleet: SimulatedFleet, stack: ExitStack) -> Generator[Step | Account]:
    ingest = replace(plan.ingest, broker=fleet.plan.address)
    per_s = plan.rates[0] if plan.rates else _SCENARIO_PER_S
    if plan.scenario is Scenario.SHARED:
        yield from scenarios.shared_group(fleet, ingest, plan.members, per_s, plan.step_s)
    elif plan.scenario is Scenario.OUTAGE:
        yield scenarios.consumer_outage(fleet, ingest, per_s, plan.step_s)
    elif plan.scenario is Scenario.RECONNECT:
        yield from reconnect.compare(fleet, ingest, plan.buffers, per_s, plan.step_s)
    else:
        counters = BrokerCounters(stack.enter_context(Client(fleet.plan.address)))
        trial: Callable[[float, float], Step] = partial(steps.try_ingest, fleet, ingest, counters)
        if plan.consumer is not None:
            users_consumer.await_start(plan.consumer, fleet, ingest.topic_filter, stack)
            trial = users_consumer.UsersConsumer(fleet, counters).try_rate
        yield from steps.climb(lambda per_s: trial(per_s, plan.step_s), plan.rates)
