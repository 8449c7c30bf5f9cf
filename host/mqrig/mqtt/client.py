"""The host's MQTT client: paho, with TCP_NODELAY, deadlines and errors in plain words."""

import functools
import logging
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from json import loads
from typing import Any, Self

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from mqrig.errors import RigError
from mqrig.mqtt import refusals
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.filters import check_filter, matcher
from mqrig.mqtt.wire import CONNECT, KEEPALIVE_S, MQTT_5, MQTT_311
from mqrig.util.deadline import Deadline
from mqrig.util.mailbox import Mailbox

log = logging.getLogger(__name__)

CONNECT_S = TIMEOUT_S = 10.0
MAX_INBOX_MESSAGES = 1_000_000
RESUBSCRIBE_S = 2.0
NO_TOPIC = "mqrig/none"
"""To unsubscribe from, for an answer that follows all that the broker sent before."""
TRIES = 3
"""RabbitMQ 4.3 may never acknowledge a message that it routes to a subscriber that just left."""


@dataclass(frozen=True)
class Message:
    topic: str
    payload: bytes
    qos: int
    retained: bool
    received_s: float
    """On the clock of `time.monotonic`."""

    @property
    def text(self) -> str:
        return self.payload.decode(errors="replace")

    def json(self) -> Any:
        return loads(self.payload)


class Inbox(Mailbox[Message]):
    """The messages of one subscription, in order of arrival."""

    def __init__(self, topic_filter: str) -> None:
        super().__init__(MAX_INBOX_MESSAGES)
        self.topic_filter = topic_filter

    def wait(
        self, matches: Callable[[Message], object] = bool, timeout_s: float = TIMEOUT_S
    ) -> Message:
        """The next message that matches; earlier ones are discarded."""
        deadline, began_s = Deadline(timeout_s), time.monotonic()
        while message := self.poll(deadline.left_s):
            if matches(message):
                return message
            if message.received_s > began_s + timeout_s:  # A steady stream must not keep us here.
                break
        raise TimeoutError(f"no such message on {self.topic_filter} in {timeout_s:g} s")

    def drain(self) -> list[Message]:
        return list(iter(self.poll, None))


@dataclass(eq=False)
class _Listener:
    filters: Sequence[str]
    qos: int
    wants: Callable[[str], object]
    handler: Callable[[Message], None]


class Client:
    """Under `with` it has a thread, which reconnects and subscribes again; after `open`, none.

    The session is clean unless `persistent`. `version` is 4 for MQTT 3.1.1, or 5. A `will` is a
    topic, a payload and the retain flag.
    """

    def __init__(
        self,
        address: BrokerAddress,
        client_id: str | None = None,
        *,
        version: int = MQTT_311,
        will: tuple[str, bytes, bool] | None = None,
        persistent: bool = False,
    ) -> None:
        address.check_open()
        self.address = address
        self.keepalive_s = KEEPALIVE_S
        self.session_present = False
        self.disconnects = 0
        self.wishes: dict[str, object] = {}
        self.limits: Properties | None = None
        """Under MQTT 5, the properties of our CONNECT and of the broker's CONNACK."""
        self._connack: ReasonCode | None = None
        self._clean, self._has_thread = not persistent, False
        self._changed = threading.Condition()
        self._answers: dict[int | None, list[ReasonCode]] = {}
        self._restoring: dict[int | None, _Listener] = {}
        self._listeners: list[_Listener] = []
        self._paho = paho.Client(
            CallbackAPIVersion.VERSION2,
            client_id or f"mqrig-{secrets.token_hex(6)}",
            None if version == MQTT_5 else self._clean,  # Under MQTT 5 it goes with the connect.
            protocol=MQTTProtocolVersion(version),
            transport="websockets" if address.websocket else "tcp",
        )
        if address.username:
            self._paho.username_pw_set(address.username, address.password)
        if address.tls:
            self._paho.tls_set_context(self._tls_context())
        if will:
            self._paho.will_set(will[0], will[1], 1, will[2])
        self._paho.ws_set_options(address.path or "/mqtt")
        self._paho.reconnect_delay_set(min_delay=0.1, max_delay=1)  # type: ignore[arg-type]
        self._paho.max_inflight_messages = 0  # A window here would be timed as the device's delay.
        self._paho.on_socket_open = lambda _, __, sock: set_tcp_option(sock, socket.TCP_NODELAY)
        self._paho.on_connect, self._paho.on_disconnect = self._on_connect, self._on_disconnect
        self._paho.on_subscribe = self._paho.on_unsubscribe = self._on_answer
        self._paho.on_message = self._on_message

    def __enter__(self) -> Self:
        self.open()
        self._has_thread = True
        self._paho.loop_start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self, dial_s: float = CONNECT_S) -> Any:
        """Returns the socket, or its like."""
        address = self.address
        if address.of_a_node and address.username and _takes_login_as_client_id(address):
            raise refusals.WouldEvict(address, did=False)
        if address.of_a_node and ends_earlier_session(address):
            raise refusals.WouldEvict(address, did=True)
        self._paho.connect_timeout = dial_s
        try:
            self._dial()
            self.run_until(lambda: self._connack is not None, CONNECT_S)
            if self._connack is None and not self.disconnects:
                raise RigError(f"{self.address} did not answer as a broker in {CONNECT_S:g} s")
            if self._connack != 0:
                raise refusals.explain_no_session(self.address, self._connack)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise refusals.explain_connect_error(self.address, error) from None
            raise
        return self._paho.socket()

    def run_until(self, done: Callable[[], object], timeout_s: float) -> object:
        """Without a thread, this is what serves the connection, and it also returns at its end."""
        if self._has_thread:
            with self._changed:
                return self._changed.wait_for(done, timeout_s)
        deadline = Deadline(timeout_s)
        while not (done() or deadline.passed or self._paho.loop(min(deadline.left_s, 1))):
            pass
        return done()

    def close(self) -> None:
        self._paho.disconnect()
        # A thread that ends just now clears the attribute through which paho is about to join it.
        with suppress(AttributeError):
            self._paho.loop_stop()
        # Else its two sockets for waking up stay open until a garbage collection, and once
        # descriptors reach 1,024, paho's `select` fails for every client.
        self._paho.reinitialise()

    def hand_over(self, dial_s: float) -> Any:
        """As `open`, for a caller that serves the socket. All is freed when it lets go of us."""
        sock = self.open(dial_s)
        self._paho.on_connect = self._paho.on_disconnect = self._paho.on_message = None
        self._paho.on_subscribe = self._paho.on_unsubscribe = None
        return sock

    @property
    def connected(self) -> bool:
        with self._changed:
            return self._connack == 0 and not self._unrestored()

    def wait_connected(self, timeout_s: float = TIMEOUT_S) -> None:
        """Return once the session and its subscriptions are back, as after a broker restart."""
        deadline = Deadline(timeout_s)
        while not self.run_until(lambda: self.connected, min(deadline.left_s, RESUBSCRIBE_S)):
            if deadline.passed:
                raise RigError(f"{self.address} did not take us back in {timeout_s:g} s")
            with self._changed:  # A queue that is full of retained messages drops SUBACKs.
                self._restore(self._unrestored())

    def publish(
        self, topic: str, payload: str | bytes = b"", qos: int = 1, retain: bool = False
    ) -> None:
        """Publish, and wait for the broker's acknowledgement. Without one it is sent again."""
        sent: list[paho.MQTTMessageInfo] = []
        for _ in range(TRIES):
            if not sent or (qos and self.connected):  # After an outage, paho sends it again.
                sent.append(self.send(topic, payload, qos, retain))
            if self._acknowledged(sent, TIMEOUT_S / TRIES):
                return
        self.confirm(sent[-1], 0)

    def confirm(self, sent: paho.MQTTMessageInfo, timeout_s: float = TIMEOUT_S) -> None:
        """Wait for the acknowledgement of what `send` sent."""
        if not self._acknowledged([sent], timeout_s):
            raise RigError(f"{self.address} did not acknowledge a message in {TIMEOUT_S:g} s")

    def send(
        self,
        topic: str,
        payload: str | bytes = b"",
        qos: int = 0,
        retain: bool = False,
        properties: Properties | None = None,
    ) -> paho.MQTTMessageInfo:
        """Publish without waiting."""
        return self._paho.publish(topic, payload, qos, retain, properties)

    def send_together(self, topic: str, payloads: Sequence[bytes]) -> None:
        """At QoS 0, and on Linux in one TCP segment, so that the broker reads them at once."""
        self._cork(True)
        try:
            for sent in [self.send(topic, payload) for payload in payloads]:
                self.confirm(sent)
        finally:
            self._cork(False)

    def subscribe(self, topic_filter: str, qos: int = 1) -> Inbox:
        inbox = Inbox(topic_filter)
        self.listen(topic_filter, inbox.put, qos)
        return inbox

    def listen(
        self, filters: str | Sequence[str], handler: Callable[[Message], None], qos: int = 1
    ) -> int:
        """Call `handler` on the client's thread for each message. Returns the granted QoS."""
        filters = [filters] if isinstance(filters, str) else filters
        for each in filters:
            check_filter(each)
        listener = _Listener(filters, qos, matcher(filters), handler)
        self._listeners = [*self._listeners, listener]
        try:
            answers = self._await_answer(self._request(listener), "confirm a subscription")
            for each, answer in zip(filters, answers, strict=False):
                if answer.is_failure:
                    raise RigError(f"{self.address} refused {each}; check its access rules")
        except BaseException:
            self._listeners = [each for each in self._listeners if each is not listener]
            raise
        return int(answers[0].value)

    def unsubscribe(self, *filters: str) -> None:
        """Returns after UNSUBACK, and so after all that the broker had sent before it."""
        _, request = self._paho.unsubscribe(list(filters))
        try:
            if request is not None:  # Else the session is gone, and the subscription with it.
                self._await_answer(request, "confirm the end of a subscription")
        finally:
            self._listeners = [each for each in self._listeners if {*each.filters} - {*filters}]

    def _acknowledged(self, tries: Sequence[paho.MQTTMessageInfo], timeout_s: float) -> bool:
        try:
            tries[-1].wait_for_publish(timeout_s)
            return any(each.is_published() for each in tries)
        except RuntimeError:
            raise RigError(f"the connection to {self.address} is down") from None

    def _cork(self, on: bool) -> None:
        if sys.platform == "linux" and (sock := self._paho.socket()):
            with suppress(OSError):  # The connection has just ended, which `confirm` reports.
                set_tcp_option(sock, socket.TCP_CORK, on)

    def _await_answer(self, request: int | None, what: str) -> list[ReasonCode]:
        if request is None:
            raise RigError(f"the connection to {self.address} is down")
        if not self.run_until(lambda: request in self._answers, TIMEOUT_S):
            raise RigError(f"{self.address} did not {what} in {TIMEOUT_S:g} s")
        return self._answers.pop(request)

    def _tls_context(self) -> Any:
        from mqrig.mqtt.tls import client_context  # Slow to load.

        return client_context(self.address)

    def _dial(self) -> None:
        options: dict[str, Any] = {}
        if self._paho.protocol == MQTTProtocolVersion.MQTTv5:
            options["clean_start"] = self._clean
            options["properties"] = properties_of(CONNECT, self.wishes)
        self._paho.connect(self.address.host, self.address.port, self.keepalive_s, **options)

    def _request(self, listener: _Listener) -> int | None:
        return self._paho.subscribe([(each, listener.qos) for each in listener.filters])[1]

    def _unrestored(self) -> set[_Listener]:
        return {*self._restoring.values()} & {*self._listeners}

    def _restore(self, listeners: Iterable[_Listener]) -> None:
        """An earlier request stays on the list, since its answer may only be late."""
        self._restoring |= {self._request(each): each for each in listeners}

    def _on_connect(self, _: Any, __: Any, flags: Any, code: ReasonCode, limits: Any) -> None:
        with self._changed:
            self.session_present, self._connack, self.limits = flags.session_present, code, limits
            self._restore(self._listeners if code == 0 else ())
            self._changed.notify_all()

    def _on_disconnect(self, *_: Any) -> None:
        with self._changed:
            self.disconnects += 1
            self._connack, self._restoring = None if self._connack == 0 else self._connack, {}
            self._changed.notify_all()

    def _on_answer(self, _: Any, __: Any, mid: int, codes: list[ReasonCode], ___: Any) -> None:
        with self._changed:
            if done := self._restoring.get(mid):
                self._restoring = {m: each for m, each in self._restoring.items() if each != done}
            else:
                self._answers[mid] = codes
            self._changed.notify_all()

    def _on_message(self, _: Any, __: Any, raw: paho.MQTTMessage) -> None:
        try:
            message = Message(
                raw.topic, bytes(raw.payload), raw.qos, bool(raw.retain), time.monotonic()
            )
            for listener in self._listeners:
                if listener.wants(message.topic):
                    listener.handler(message)
        except Exception as error:  # It would end paho's thread, and leave the client deaf.
            log.warning("Dropped a message from %s: %r", self.address, error)


def properties_of(packet_type: int, values: Mapping[str, object]) -> Properties:
    """Those of MQTT 5, by paho's names."""
    properties = Properties(packet_type)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties


def set_tcp_option(sock: Any, option: int, on: bool = True) -> None:
    # paho's WebSocket wrapper has no setsockopt, but it has the descriptor.
    with socket.fromfd(sock.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, option, on)


@functools.cache
def _takes_login_as_client_id(address: BrokerAddress) -> bool:
    """Finds Mosquitto's `use_username_as_clientid` without logging in, which would evict.

    It looks for a user name before it looks at the method of authentication, and we offer a
    method that nobody has. Without that setting, the method is what it objects to at once.
    """

    def refusal(username: str | None) -> int | None:
        stranger = replace(address, username=username, password=None, of_a_node=False)
        connection = Client(stranger, version=MQTT_5)
        connection.wishes["AuthenticationMethod"] = "mqrig-none"
        try:
            with closing(connection):
                connection.open()
        except refusals.Refused as error:
            return error.code
        return None

    needs_a_name = refusal(None) == refusals.NOT_AUTHORIZED
    return needs_a_name and refusal("mqrig-nobody") == refusals.BAD_METHOD


@functools.cache
def ends_earlier_session(address: BrokerAddress) -> bool:
    """Other brokers show it only to a login. A node then reconnects once, and not for ever."""
    first, second = (Client(replace(address, of_a_node=False)) for _ in range(2))
    with suppress(refusals.Refused), closing(first), closing(second):
        first.open()
        second.open()
        with suppress(RigError):
            first.unsubscribe(NO_TOPIC)
        return bool(first.disconnects)
    return False
