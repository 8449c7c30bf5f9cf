"""What a broker cannot do, so that a command says so instead of showing an empty result."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum

from mqrig.errors import UsageError
from mqrig.mqtt import wire
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.bulk import BulkClient, Lost

ECHO_TIMEOUT_S = 5.0
_LATE_ANSWER_S = 1.0


class Feature(Enum):
    """Each value says what a broker without it does, and what to do about that."""

    RETAINED_WILDCARDS = "it sends no retained messages to a filter with + or #"
    SHARED_SUBSCRIPTIONS = (
        "it grants a $share subscription and then delivers nothing;"
        " run several `mqrig ingest --broker amqp://...` instead"
    )
    DOTS = "it reads a dot in a topic as /, or refuses it; use - or _ in ids and prefixes"
    QOS_2 = "it has no QoS 2; use a lower one"


@dataclass(frozen=True)
class Features:
    broker: str
    """What shows that it lacks them, to begin a sentence."""
    missing: set[Feature]

    def lacks(self, feature: Feature) -> str | None:
        """One line with cause and remedy, or None if the feature is not known to be missing."""
        return f"{self.broker}: {feature.value}" if feature in self.missing else None

    def check_topic(self, topic: str) -> None:
        """Refuse an id, prefix, topic or filter that this broker would silently get wrong."""
        if topic.startswith("$share/") and (reason := self.lacks(Feature.SHARED_SUBSCRIPTIONS)):
            raise UsageError(reason)
        if "." in topic and (reason := self.lacks(Feature.DOTS)):
            raise UsageError(reason)


def examine(address: BrokerAddress, prefix: str = "mqrig") -> Features:
    """By its behaviour, since MQTT has no way to ask a broker for its name.

    It costs one connection and one subscription under `prefix`. Only a broker that grants just
    QoS 1 is also sent three small messages, which are not retained.
    """
    stem = f"{prefix.replace('.', '/')}/mqrig-{secrets.token_hex(6)}/probe"
    heard: list[bytes] = []
    with BulkClient(address, lambda each: heard.append(each.payload), wire.MQTT_311) as client:
        request = client.request([f"{stem}/dot"], qos=2)
        with suppress(Lost):
            client.unsubscribe(stem)
            client.run_until(lambda: request in client.answers, _LATE_ANSWER_S)
        if (granted := client.answers.get(request)) is None:
            missing = {Feature.QOS_2, Feature.RETAINED_WILDCARDS}
            return Features(f"{address} does not answer at QoS 2, and may be AWS IoT", missing)
        if granted != 1:  # Or its access rules keep us from finding out.
            return Features(str(address), set() if granted else {Feature.QOS_2})
        with suppress(Lost):
            client.send(f"{stem}/dot", b"first")
            if client.run_until(lambda: heard, ECHO_TIMEOUT_S):
                client.send(f"{stem}.dot", b"dotted")
                client.send(f"{stem}/dot", b"last")
                client.run_until(lambda: b"last" in heard, ECHO_TIMEOUT_S)
    if b"dotted" in heard or not heard:
        verb = "is" if heard else "has no QoS 2, and may be"
        return Features(f"{address} {verb} RabbitMQ", set(Feature))
    # NATS hangs up at the dot.
    return Features(str(address), {Feature.QOS_2} | (set() if b"last" in heard else {Feature.DOTS}))


def check_against_broker(address: BrokerAddress, topic: str) -> None:
    """Refuse what this broker would accept and then get wrong."""
    if topic.startswith("$share/") or "." in topic:
        examine(address).check_topic(topic)
