"""A private Mosquitto that is bridged to another broker."""

from collections.abc import Iterator
from contextlib import contextmanager

from mqrig.brokers.mosquitto import Mosquitto
from mqrig.errors import RigError
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import TIMEOUT_S, Client
from mqrig.util.deadline import Deadline

NAGLE_REMEDY = (
    "Put `set_tcp_nodelay true` in each mosquitto.conf. In Mosquitto 2.0 that covers only the end"
    " that accepts a bridge, so in place of `out` or `both`, have each broker fetch from the other"
    " with `topic ... in`. No topic may go both ways, or it loops."
)


@contextmanager
def bridged(other: BrokerAddress, topic_filter: str, nodelay: bool = True) -> Iterator[Mosquitto]:
    """Carries the filter both ways on entry. `other` is a Mosquitto, which sends nothing back."""
    pattern = "/".join("+" if " " in level else level for level in topic_filter.split("/"))
    options = {
        "set_tcp_nodelay": str(nodelay).lower(),
        "connection": f"mqrig-{other.port}",
        "address": f"{other.host}:{other.port}",
        "cleansession": "true",
        "notifications": "false",
        "topic": f"{pattern} both 1",
    }
    if other.username:
        options |= {"remote_username": other.username, "remote_password": other.password or ""}
    with Mosquitto(options=options, login=bool(other.username)) as broker:
        _await_bridge(other, broker, topic_filter.replace("#", "bridge"))
        yield broker


def _await_bridge(other: BrokerAddress, broker: Mosquitto, topic: str) -> None:
    """The way in is the later one, since it needs the bridge's subscription."""
    with Client(other) as sender, Client(broker.address) as receiver:
        inbox = receiver.subscribe(topic, qos=0)
        if not Deadline(TIMEOUT_S).poll(lambda: inbox.poll(0.02), 0, lambda _: sender.send(topic)):
            raise RigError(f"the bridge to {other} did not come up in {TIMEOUT_S:g} s")
