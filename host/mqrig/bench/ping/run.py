"""Connects a few times, then sends probes of each kind in turn, one at a time."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from paho.mqtt.client import MQTTMessageInfo
from pydantic import BaseModel

from mqrig.brokers.features import Feature, examine
from mqrig.errors import RigError
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import properties_of
from mqrig.mqtt.nagle import nagle_step_ms
from mqrig.mqtt.pacing import Pacer
from mqrig.mqtt.prober import Prober, ProbeRoute, Trip, round_trips
from mqrig.mqtt.timed import TimedClient
from mqrig.mqtt.wire import PUBLISH
from mqrig.node.topics import Topics
from mqrig.util.stats import Summary

_VERSIONS = {"3.1.1": 4, "5": 5}
_LOCAL_PROBES_PER_S = 300
_GIVE_UP_AFTER = 3


@dataclass(frozen=True)
class PingPlan:
    topics: Topics = field(default=Topics("devices"))
    versions: Sequence[str] = ("3.1.1", "5")
    qos_levels: Sequence[int] = (0, 1, 2)
    samples: int | None = None
    """Of each kind; by default 100 on this machine and 10 off it."""
    connects: int = 3
    payload_bytes: int = 32
    rate_per_s: float | None = None
    timeout_s: float = 3


class Series(BaseModel):
    qos: int
    topic_alias: bool
    rtt_ms: Summary
    puback_ms: Summary | None
    """Until PUBCOMP at QoS 2; None at QoS 0."""


class Version(BaseModel):
    mqtt: str
    connect_ms: dict[str, Summary]
    series: list[Series]


class Report(BaseModel):
    format: int = 1
    broker: str
    tls: str | None = None
    payload_bytes: int
    versions: list[Version] = []
    notes: list[str] = []


Progress = Callable[[str, int, int], None]
"""Called with the stage, the probes done and the probes in all."""


class _AliasingClient(TimedClient):
    """An empty topic stands for the one given here, by its alias."""

    def __init__(self, address: BrokerAddress, mqtt: str, topic: str) -> None:
        super().__init__(address, _VERSIONS[mqtt])
        self._unaliased = topic

    def send(self, topic: str, *arguments: Any, **options: Any) -> MQTTMessageInfo:
        if not topic:
            options["properties"] = properties_of(PUBLISH, {"TopicAlias": 1})
            topic, self._unaliased = self._unaliased, ""
        self.acks.clear()
        return super().send(topic, *arguments, **options)


class _Pinger:
    def __init__(self, address: BrokerAddress, plan: PingPlan, progress: Progress) -> None:
        self.report = Report(broker=str(address), payload_bytes=plan.payload_bytes)
        self._address, self._plan, self._progress = address, plan, progress
        self._topic = topic = plan.topics.node(f"mqrig-{secrets.token_hex(6)}")("probe/ping")
        self._pacer = Pacer.for_broker(address, _LOCAL_PROBES_PER_S, plan.rate_per_s)
        self._routes = {
            f"{qos} {alias}": ProbeRoute("" if alias else topic, topic, qos=qos)
            for qos in range(3)
            for alias in (False, True)
        }

    def time_version(self, mqtt: str) -> None:
        connects = []
        for left in reversed(range(self._plan.connects)):
            self._pacer.next_probe(messages=3)
            with _AliasingClient(self._address, mqtt, self._topic) as client:
                prober = self._subscribe(client)
                connects.append(client.connect_ms | {"total": sum(client.connect_ms.values())})
                series = [] if left else self._probe(mqtt, client, prober)
        phases = {name: Summary.of([each[name] for each in connects]) for name in connects[0]}
        self.report.tls = client.tls_version
        self.report.versions.append(Version(mqtt=mqtt, connect_ms=phases, series=series))

    def note(self, text: str | None) -> None:
        if text and text not in self.report.notes:
            self.report.notes.append(text)

    def _subscribe(self, client: TimedClient) -> Prober:
        qos = min(max(self._plan.qos_levels), getattr(client.limits, "MaximumQoS", 2))
        try:
            prober = Prober(client, self._routes, self._pacer, qos, self._plan.payload_bytes)
        except RigError:
            raise RigError(
                f"{self._address} did not grant {self._topic} at QoS {qos};"
                " try another --prefix, or a lower --qos"
            ) from None
        client.end_phase("subscribe")
        return prober

    def _kinds(self, mqtt: str, client: TimedClient, most_qos: int) -> list[tuple[int, bool]]:
        levels = sorted({min(qos, most_qos) for qos in self._plan.qos_levels})
        if (lacks := most_qos < max(self._plan.qos_levels)) or "." in self._topic:
            self._pacer.admit(6)
            features = examine(self._address, self._plan.topics.prefix)
            features.check_topic(self._topic)
            self.note(features.lacks(Feature.QOS_2) if lacks else None)
        has_aliases = getattr(client.limits, "TopicAliasMaximum", 0) > 0
        if mqtt == "5" and not has_aliases:
            self.note("The broker allows no topic aliases.")
        return [(qos, False) for qos in levels] + [(levels[0], True)] * has_aliases

    def _probe(self, mqtt: str, client: _AliasingClient, prober: Prober) -> list[Series]:
        kinds = self._kinds(mqtt, client, prober.granted_qos)
        turns = kinds * (self._plan.samples or (100 if self._address.is_loopback else 10))
        trips = []
        for done, (qos, alias) in enumerate(turns, 1):
            self._pacer.next_probe(messages=2)
            trips.append(self._await(client, prober.send(f"{qos} {alias}"), qos))
            if done == min(_GIVE_UP_AFTER, len(turns)) and not prober.arrivals:
                raise RigError(
                    f"{self._address} let us in but delivers nothing on {self._topic};"
                    " its access rules may deny that topic, so try another --prefix"
                )
            self._progress(f"MQTT {mqtt}", done, len(turns))
        return [_series(*kind, trips[at :: len(kinds)]) for at, kind in enumerate(kinds)]

    def _await(self, client: _AliasingClient, trip: Trip, qos: int) -> Trip:
        def is_settled() -> object:
            """A message that the broker has refused will not come back."""
            ack = client.acks.get(trip.packet_id)
            return ack and (ack[0].is_failure or trip.answered)

        client.run_until(is_settled, self._plan.timeout_s)
        if ack := client.acks.get(trip.packet_id):
            trip.ack_ms = (ack[1] - trip.sent_s) * 1000
        if ack and ack[0].is_failure:
            raise RigError(
                f"{self._address} refused {self._topic} ({ack[0]}); try another --prefix"
            )
        if not client.connected:
            raise RigError(
                f"{self._address} hung up on a QoS {qos} message of {self._plan.payload_bytes:,}"
                " bytes; check its access rules and size limit"
            )
        return trip


def ping(address: BrokerAddress, plan: PingPlan, progress: Progress = lambda *_: None) -> Report:
    pinger = _Pinger(address, plan, progress)
    for mqtt in plan.versions:
        try:
            pinger.time_version(mqtt)
        except RigError as error:
            if not pinger.report.versions:
                raise
            # Without the remedy, which does not fit a broker that has just served another version.
            pinger.note(f"MQTT {mqtt} does not work here. {str(error).partition(';')[0]}.")
    pinger.note(_nagle_note(pinger.report.versions[0]))
    return pinger.report


def _series(qos: int, alias: bool, trips: list[Trip]) -> Series:
    acks = Summary.of([each.ack_ms for each in trips]) if qos else None
    return Series(qos=qos, topic_alias=alias, rtt_ms=round_trips(trips), puback_ms=acks)


def _nagle_note(version: Version) -> str | None:
    """At QoS 2 the broker writes PUBCOMP and our message in a row, and Nagle holds the second.

    PUBCOMP takes two trips and the message three. At QoS 1 our own PUBACK would free it at once.
    """
    holds_ms = [
        rtt_ms - 1.5 * (series.puback_ms.p50 or 0)
        for series in version.series
        if series.qos == 2 and series.puback_ms
        for rtt_ms in series.rtt_ms.samples or ()
    ]
    if not (step_ms := nagle_step_ms(holds_ms)):
        return None
    return (
        f"At QoS 2 the broker holds a message back for {step_ms:.0f} ms. That is typical of"
        " Nagle's algorithm, which delays devices at QoS 1 too; for Mosquitto, set"
        " `set_tcp_nodelay true`."
    )
