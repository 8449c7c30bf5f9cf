"""What the way from one broker to another adds: a bridge, a gateway or a relay."""

import itertools
import operator
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pydantic import BaseModel

from mqrig.bench.ping.run import PingPlan, Progress, Report
from mqrig.brokers.bridge import NAGLE_REMEDY
from mqrig.errors import RigError, UsageError
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import Client
from mqrig.mqtt.filters import check_filter, matcher
from mqrig.mqtt.nagle import nagle_step_ms
from mqrig.mqtt.pacing import Pacer
from mqrig.mqtt.prober import Prober, ProbeRoute, Trip, round_trips
from mqrig.util.stats import Summary

_LOCAL_PROBES_PER_S = 200
_GREETINGS = 3
_BURSTS, _BURST_PROBES = 4, 5
_LEAST_PATIENCE_S = 0.05
_REPEAT_WAIT_S = 0.2
_RECENT = 100
_DEAF = (
    "{} delivers nothing on {}, so its own time is unknown; its access rules may deny that topic,"
    " so try another --prefix"
)
_NO_WAY = (
    "nothing published on {} at {} came to {} at {}; check that the bridge is up, and name topics"
    " that it carries with --prefix, or --topic and --to-topic"
)


@dataclass(frozen=True)
class Way:
    source: BrokerAddress
    target: BrokerAddress
    topic: str | None = None
    """By default, one that nobody else has."""
    to_topic: str | None = None
    """A filter; by default `topic`."""

    def __post_init__(self) -> None:
        for each in (self.topic, self.to_topic):
            if each is not None:
                check_filter(each)
        if set(self.topic or "") & set("+#"):
            raise UsageError("--topic: probes are published there, so it can have no + or #")


class Hop(BaseModel):
    """The counts cover the probes of `hop_ms`, and the bursts that follow them."""

    to: str
    topic: str
    to_topic: str
    qos: int
    sent: int
    lost: int
    repeats: int
    reordered: int
    """Probes that came after a later one."""
    one_way_ms: Summary
    source_rtt_ms: Summary
    target_rtt_ms: Summary


class HopReport(Report):
    hop_ms: Summary
    """`one_way_ms`, less half of each broker's own median round trip."""
    hop: Hop


def _probe(prober: Prober, timeout_s: float, count: int = 1) -> list[Trip]:
    """Alone, or a relay that takes one message at a time would have them queue."""
    times_s = [(each.rtt_ms or 0) / 1000 for each in prober.arrivals[-_RECENT:]]
    # Until the last one's acknowledgement is back, Nagle's algorithm would hold this one.
    time.sleep(1.2 * min(times_s, default=0))
    prober.pacer.next_probe(messages=2 * count)
    trips = [prober.send() for _ in range(count)]
    patience_s = min(3 * max(times_s, default=timeout_s) + _LEAST_PATIENCE_S, timeout_s)
    prober.wait_until(lambda: all(each.answered for each in trips), patience_s * count)
    return trips


def time_hop(
    way: Way, plan: PingPlan, progress: Progress, first: Callable[[], Report]
) -> HopReport:
    """`first` times the source alone, once the topics are known to make sense."""
    own = plan.topics.node(f"mqrig-{secrets.token_hex(6)}")
    topic = way.topic or own("probe/hop")
    to_topic = way.to_topic or topic
    if str(way.source) == str(way.target) and matcher([to_topic])(topic):
        raise UsageError(
            "--to is the same broker, where probes would arrive by themselves;"
            " give --topic and --to-topic, the relay's input and output"
        )
    qos = plan.qos_levels[0] if len(plan.qos_levels) == 1 else 1
    farther = way.source if way.source.remote else way.target
    pacer = Pacer.for_broker(farther, _LOCAL_PROBES_PER_S, plan.rate_per_s)
    samples = plan.samples or (10 if farther.remote else 100)

    def greeted(sender: Client, receiver: Client, topics: tuple[str, str], doubt: str) -> Prober:
        # JSON, and found again anywhere in a payload, since a relay may parse or wrap it.
        routes = {"echo": ProbeRoute(*topics, frame=b'{"mqrig": "%s"}')}
        prober = Prober(sender, routes, pacer, qos, plan.payload_bytes, receiver)
        if not any(_probe(prober, plan.timeout_s) and prober.arrivals for _ in range(_GREETINGS)):
            raise RigError(doubt)
        return prober

    def series(prober: Prober, stage: str) -> Iterator[Trip]:
        for done in range(1, samples + 1):
            yield from _probe(prober, plan.timeout_s)
            progress(stage, done, samples)

    with Client(way.source) as source, Client(way.target) as target:
        report, echo = first(), own("probe/echo")
        alone = [
            greeted(each, each, (name, name), _DEAF.format(each.address, name))
            for each, name in ((source, f"{echo}-source"), (target, f"{echo}-target"))
        ]
        doubt = _NO_WAY.format(topic, way.source, to_topic, way.target)
        across = greeted(source, target, (topic, to_topic), doubt)
        singles = list(series(across, "Across"))
        bursts = (_probe(across, plan.timeout_s, _BURST_PROBES) for _ in range(_BURSTS))
        sent = singles + [trip for burst in bursts for trip in burst]
        across.wait_until(lambda: all(each.answered for each in sent), plan.timeout_s)
        time.sleep(_REPEAT_WAIT_S)
        # Not in turns: a bridge may carry these too, and hold the timed probes behind them.
        source_rtt, target_rtt = (round_trips(list(series(each, "Each alone"))) for each in alone)
    arrivals_s = [each.sent_s for each in across.arrivals if each.sent_s >= sent[0].sent_s]
    firsts_s, one_way = list(dict.fromkeys(arrivals_s)), round_trips(singles)
    hop = Hop(
        to=str(way.target),
        topic=topic,
        to_topic=to_topic,
        qos=qos,
        sent=len(sent),
        lost=len(sent) - len(firsts_s),
        repeats=len(arrivals_s) - len(firsts_s),
        reordered=sum(map(operator.lt, firsts_s, itertools.accumulate(firsts_s, max))),
        one_way_ms=one_way,
        source_rtt_ms=source_rtt,
        target_rtt_ms=target_rtt,
    )
    # A probe goes up to one broker and down from the other: half of each round trip.
    own_ms = ((source_rtt.p50 or 0) + (target_rtt.p50 or 0)) / 2
    hop_ms = Summary.of([each - own_ms for each in one_way.samples or ()], one_way.lost)
    times_ms = [each.rtt_ms or 0 for each in across.arrivals]
    quickest_ms = min(times_ms)
    if step_ms := nagle_step_ms([each - quickest_ms for each in times_ms]):
        report.notes.append(
            f"Many probes were held {step_ms:.0f} ms on the way, which is typical of Nagle's"
            f" algorithm. {NAGLE_REMEDY}"
        )
    return HopReport(**dict(report), hop_ms=hop_ms, hop=hop)
