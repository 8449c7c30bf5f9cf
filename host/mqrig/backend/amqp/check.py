"""Publishes as a device would, and sees which queues get each message.

It uses a temporary copy of the routes, one topic level down, so real queues never take part.
"""

import dataclasses
import os
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from pika.adapters.thread_safe_connection import Channel
from pydantic_core import to_json

from mqrig.backend.amqp.address import AmqpAddress
from mqrig.backend.amqp.file import CheckSection, Routes
from mqrig.backend.amqp.link import open_channel
from mqrig.backend.amqp.plan import plan
from mqrig.backend.amqp.relay import feed_queue, forward
from mqrig.backend.amqp.topology import MQTT_EXCHANGE, Binding
from mqrig.backend.ingest.store import now_ms
from mqrig.errors import RigError, naming
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import Client
from mqrig.mqtt.pacing import Pacer


class CheckOutcome(CheckSection):
    copies: dict[str, int]
    """How many each queue got, for those that got any."""

    @property
    def faults(self) -> list[str]:
        expect = list(self.copies) if self.expect is None else self.expect
        missed = [f"missed {queue}" for queue in expect if queue not in self.copies]
        return missed + [f"not meant for {queue}" for queue in self.copies if queue not in expect]


def run_checks(
    amqp: AmqpAddress, mqtt: BrokerAddress, routes: Routes, checks: Sequence[CheckSection]
) -> Iterator[CheckOutcome]:
    name = f"mqrig-check-{secrets.token_hex(6)}"
    copy = plan(routes, scope=f"{name}.")
    copy.queues[name] = None  # Gets everything, which tells "no route" from "never arrived".
    copy.bindings.append(Binding(MQTT_EXCHANGE, name, f"{name}.#"))
    pacer = Pacer.for_broker(mqtt, local_probes_per_s=1000)
    with open_channel(amqp) as channel, Client(mqtt, name) as device:
        copy.declare_temporary(channel)
        for seq, check in enumerate(checks):
            pacer.admit()
            # RabbitMQ acknowledges once every queue has the message, so there is no need to wait.
            device.publish(f"{name}/{check.topic}", _reading(seq, check))
            if not list(_drain(channel, name)):
                raise RigError(
                    f"what is published at {mqtt} does not reach {MQTT_EXCHANGE} at {amqp};"
                    " give --mqtt the MQTT port of the same RabbitMQ and virtual host"
                )
            copies = _collect(channel, routes, f"{name}.")
            yield CheckOutcome(**check.model_dump(exclude_unset=True), copies=copies)


def mqtt_address(amqp: AmqpAddress, url: str | None) -> BrokerAddress:
    """At `url`, else on the usual port. The login goes along only to the same host, as safely."""
    node = amqp.nodes[0]
    scheme, port = ("mqtts", 8883) if node.scheme == "amqps" else ("mqtt", 1883)
    username = node.username
    if username and amqp.vhost != "/":
        username = f"{amqp.vhost}:{username}"  # How the MQTT plugin is told the virtual host.
    usual = dataclasses.replace(node, scheme=scheme, port=port, username=username)
    if url is None:
        return usual
    with naming("--mqtt"):
        given = BrokerAddress.parse(url)
    if given.username or given.host != usual.host or (usual.tls and not given.tls):
        password = given.password or os.environ.get("MQRIG_BROKER_PASSWORD")
        return dataclasses.replace(given, password=password, ca=usual.ca)
    return dataclasses.replace(usual, scheme=given.scheme, port=given.port, path=given.path)


def _reading(seq: int, check: CheckSection) -> bytes:
    return to_json({"ts": now_ms(), "up": 0, "boot": "0" * 16, "seq": seq, "data": check.data})


def _collect(channel: Channel, routes: Routes, scope: str) -> dict[str, int]:
    for exchange, names in routes.matched_fields().items():
        for message in _drain(channel, feed_queue(scope + exchange)):
            forward(channel, scope + exchange, names, *message)
    copies = {queue: len(list(_drain(channel, scope + queue))) for queue in routes.queues}
    return {queue: count for queue, count in copies.items() if count}


def _drain(channel: Channel, queue: str) -> Iterator[Any]:
    while (message := channel.basic_get(queue, auto_ack=True))[0] is not None:
        yield message
