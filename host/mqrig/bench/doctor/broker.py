"""Walks the board's way to the broker, from this machine.

It uses a client id of its own and publishes only on a probe topic, or on a status topic that holds
nothing, so a live node with the same settings is neither evicted nor spoken for.
"""

import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime

from mqrig.bench.doctor.checks import Check, State
from mqrig.brokers.features import Feature, examine
from mqrig.errors import MqrigError, RigError
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import TIMEOUT_S, Client, ends_earlier_session
from mqrig.mqtt.pacing import Pacer
from mqrig.mqtt.refusals import Refused, WouldEvict, explain_connect_error
from mqrig.mqtt.retained import read_retained
from mqrig.mqtt.tls import common_name
from mqrig.node.fleet import ALIVE, NodeState
from mqrig.node.topics import Topics
from mqrig.project.certificates import handshake_as_board
from mqrig.settings import Settings
from mqrig.util.text import counted

DELIVERY_TIMEOUT_S = 4.0
_RENEW_DAYS = 14

Verdict = tuple[State, str]


class _Skipped(Exception):
    """With the reason."""


def check_broker(address: BrokerAddress, settings: Settings) -> Iterator[Check]:
    """Each step needs those before it, so after a failure the rest are skipped."""
    walk = _Walk(address, settings)
    steps = {
        "name lookup": walk.look_up,
        "tcp": walk.reach,
        "certificate": walk.shake_hands,
        "login": walk.log_in,
        "topics": walk.receive,
        "retained": walk.retain,
        "session": walk.keep_session,
        "will": walk.leave_will,
        "node": walk.look_at_node,
    }
    failed = None
    for name, step in steps.items():
        if failed:
            yield Check(name, "skip", f"needs {failed}")
            continue
        try:
            yield Check(name, *step())
        except _Skipped as reason:
            yield Check(name, "skip", str(reason))
        except (MqrigError, OSError) as error:
            cause = explain_connect_error(address, error) if isinstance(error, OSError) else error
            failed, untried = name, isinstance(error, WouldEvict) and not error.did
            yield Check(name, "warn" if untried else "fail", f"{'not tried: ' * untried}{cause}")


class _Walk:
    def __init__(self, address: BrokerAddress, settings: Settings) -> None:
        self._address = address
        self._settings = settings
        self._pacer = Pacer.for_broker(address, 1)
        token = secrets.token_hex(6)
        self._node = Topics.of(settings, settings.id or f"mqrig-{token}")
        self._topic = self._node(f"probe/doctor/{token}") if self._node.has("probe") else ""

    def look_up(self) -> Verdict:
        found = socket.getaddrinfo(self._address.host, None, type=socket.SOCK_STREAM)
        ips = ", ".join(dict.fromkeys(str(entry[4][0]) for entry in found))
        if all(family != socket.AF_INET for family, *_ in found):
            return "warn", f"{ips} is IPv6 only; a board needs an IPv4 address"
        return "ok", ips

    def reach(self) -> Verdict:
        start_s = time.perf_counter()
        with socket.create_connection((self._address.host, self._address.port), TIMEOUT_S):
            elapsed_ms = (time.perf_counter() - start_s) * 1000
        return "ok", f"port {self._address.port} answers in {elapsed_ms:.1f} ms"

    def shake_hands(self) -> Verdict:
        if not self._address.tls:
            return "skip", "the connection is not encrypted"
        chain = handshake_as_board(self._address)
        days = (min(each.not_valid_after_utc for each in chain) - datetime.now(UTC)).days
        found = f"{' < '.join(map(common_name, chain))}; expires in {counted(days, 'day')}"
        return ("warn", f"{found}, so renew it") if days < _RENEW_DAYS else ("ok", found)

    def log_in(self) -> Verdict:
        if service := self._address.devices_only:
            return "skip", f"a second client at {service} could evict a node or earn a ban"
        user = self._address.username
        with Client(self._address):
            return "ok", f"as {user}" if user else "without a user name"

    def receive(self) -> Verdict:
        """Only a message that comes back is proof: brokers acknowledge what their rules deny."""
        self._prepare("probe", 8)
        features = examine(self._address, self._node("probe"))
        features.check_topic(self._topic)
        self._expect_echo(self._topic, b"doctor")
        found = f"a message under {self._node('')} came back"
        if lacking := features.lacks(Feature.RETAINED_WILDCARDS):
            return "warn", f"{found}. {lacking}"
        return "ok", found

    def retain(self) -> Verdict:
        self._prepare("probe", 6)
        if not self._node.layout.retain:
            return "skip", "broker.retain is false"
        with Client(self._address) as client:
            try:
                client.publish(self._topic, "doctor", retain=True)
                message = client.subscribe(self._topic).poll(DELIVERY_TIMEOUT_S)
            except RigError:  # Mosquitto hangs up on a retained message when it keeps none.
                message = None
            finally:
                with suppress(RigError):
                    client.publish(self._topic, b"", retain=True)
        if message is None or not message.retained:
            raise RigError("the broker kept no retained message; a node's status needs that")
        return "ok", "the broker keeps retained messages"

    def keep_session(self) -> Verdict:
        """Only a short absence is tried; a broker may still end a session after some time."""
        lost = "a command or set-point is lost while the node sleeps or is offline"
        broker = self._settings.broker
        if broker.session == "never" or broker.write_only or not self._node.has("status"):
            return "skip", f"with these settings the node keeps no session: {lost}"
        self._prepare("probe", 8)
        if ends_earlier_session(self._address):  # The sender would end the listener's session.
            return "skip", "the broker gives a login one session, and this check needs two"
        client_id = f"mqrig-{secrets.token_hex(6)}"
        try:
            if self._message_waits(client_id):
                return "ok", "a message at QoS 1 waited for a client that was away"
            return "warn", f"the broker keeps no message for a client that is away: {lost}"
        except Refused:
            return "fail", 'the broker refuses a lasting session; set broker.session = "never"'
        finally:
            with Client(self._address, client_id):  # A clean session ends the other.
                pass

    def _message_waits(self, client_id: str) -> bool:
        with Client(self._address, client_id, persistent=True) as client:
            client.subscribe(self._topic)
        with Client(self._address) as client:
            client.publish(self._topic, "doctor")
        heard: list[object] = []
        # Without a thread, nothing is read before there is a listener.
        with closing(Client(self._address, client_id, persistent=True)) as client:
            client.open()
            client.listen(self._topic, heard.append)
            return bool(client.run_until(lambda: heard, DELIVERY_TIMEOUT_S))

    def leave_will(self) -> Verdict:
        """It says what the status says already, in case the connection breaks just then."""
        self._prepare("status", 6)
        topic, retain = self._node("status"), self._node.layout.retain
        with Client(self._address) as client:
            status = read_retained(client, topic).get(topic)
        try:
            with Client(self._address, will=(topic, status.payload if status else b"", retain)):
                pass
        except Refused:
            raise RigError(
                f"the broker refuses a node's will; let this login write{' and retain' * retain}"
                f" {topic}"
            ) from None
        if status or not retain:
            return "ok", f"the broker takes a will on {topic}; nothing was published there"
        self._expect_echo(topic, b"")  # Mosquitto takes any will, and later drops one it denies.
        return "ok", f"the broker takes a will on {topic}, and passes a message there on"

    def _expect_echo(self, topic: str, payload: bytes) -> None:
        with Client(self._address) as client:
            inbox = client.subscribe(topic)
            client.send(topic, payload, qos=1)
            if inbox.poll(DELIVERY_TIMEOUT_S) is None:
                raise RigError(
                    f"a message on {topic} did not come back; let this login read and write"
                    f" {self._node('#')} (a rule tied to its client id cannot be tested here)"
                )

    def _prepare(self, key: str, messages: int) -> None:
        """For a step that sends so many messages on that topic of the node's."""
        if service := self._address.devices_only:
            raise _Skipped(f"{service} has fixed topics")
        if not self._node.has(key):
            raise _Skipped(f"topics.{key} is off")
        self._pacer.admit(messages)

    def look_at_node(self) -> Verdict:
        if self._settings.id is None:
            return "skip", "its id will come from the board"
        self._prepare("status", 4)
        with Client(self._address) as client:
            found = read_retained(client, self._node("set/#")) if self._node.has("set") else {}
            stale = [topic for topic in found if self._node.name(topic).startswith("set/")]
            node = NodeState(self._node)
            for status in read_retained(client, self._node("status")).values():
                node.receive(status)
        if stale:
            return "warn", f"{stale[0]} is a retained command; see `mqrig retained audit`"
        if node.status in ALIVE:
            return "warn", (
                f"{self._settings.id} is {node.status} now; if you flash another board, give it"
                " another id, or the two will evict each other"
            )
        return "ok", f"no node is online as {self._settings.id}"
