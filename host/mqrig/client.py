"""The host's MQTT client: paho, with TCP_NODELAY, deadlines and errors in plain words."""

import queue
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from json import loads
from typing import Any, Self

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from mqrig.address import BrokerAddress
from mqrig.errors import RigError
from mqrig.tls import client_context

TIMEOUT_S = 10.0
_UNKNOWN_ROOT_REMEDY = "give its root certificate as `ca`, or have it send its whole chain"
_CERTIFICATE_REMEDIES = {  # By OpenSSL's X509_V_ERR number.
    9: "check this machine's clock",
    10: "renew it, or check this machine's clock",
    62: "use a host name that the certificate lists",
    64: "use a host name that the certificate lists",
}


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


class Inbox:
    """The messages of one subscription, in order of arrival."""

    def __init__(self, topic_filter: str) -> None:
        self.topic_filter = topic_filter
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def put(self, message: Message) -> None:
        self._messages.put(message)

    def poll(self, timeout_s: float = 0) -> Message | None:
        try:
            return self._messages.get(timeout=max(timeout_s, 0))
        except queue.Empty:
            return None

    def wait(
        self, matches: Callable[[Message], object] = bool, timeout_s: float = TIMEOUT_S
    ) -> Message:
        """The next message that matches; earlier ones are discarded."""
        deadline = time.monotonic() + timeout_s
        while message := self.poll(deadline - time.monotonic()):
            if matches(message):
                return message
        raise TimeoutError(f"no such message on {self.topic_filter} in {timeout_s:g} s")

    def drain(self) -> list[Message]:
        return list(iter(self.poll, None))


def paho_client(
    address: BrokerAddress,
    client_id: str,
    protocol: MQTTProtocolVersion = paho.MQTTv311,
    **options: Any,
) -> paho.Client:
    """A paho client set up for the address, not yet connected."""
    client = paho.Client(
        CallbackAPIVersion.VERSION2,
        client_id,
        protocol=protocol,
        transport="websockets" if address.websocket else "tcp",
        **options,
    )
    if address.username:
        client.username_pw_set(address.username, address.password)
    if address.tls:
        client.tls_set_context(client_context(address))
    if address.websocket:
        client.ws_set_options(address.path or "/mqtt")
    client.connect_timeout = TIMEOUT_S
    client.on_socket_open = lambda _client, _data, sock: set_nodelay(sock)
    return client


def set_nodelay(sock: Any) -> None:
    # paho's WebSocket wrapper has no setsockopt, but it has the descriptor.
    with socket.fromfd(sock.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def explain_connect_error(address: BrokerAddress, error: OSError) -> RigError:
    if isinstance(error, ssl.SSLCertVerificationError):
        remedy = _CERTIFICATE_REMEDIES.get(error.verify_code, _UNKNOWN_ROOT_REMEDY)
        cause = f"its certificate is not accepted ({error.verify_message.rstrip('.')}); {remedy}"
    elif isinstance(error, ssl.SSLError):
        cause = f"the TLS handshake failed ({error.reason}); is this a TLS port?"
    elif isinstance(error, ConnectionResetError) and address.tls:
        cause = "it hung up during the TLS handshake; is this a TLS port?"
    elif isinstance(error, socket.gaierror):
        cause = "the host name does not resolve; check its spelling"
    elif isinstance(error, ConnectionRefusedError):
        cause = "nothing listens on that port; is the broker running?"
    elif isinstance(error, TimeoutError):
        cause = "no answer; check the host, the port and any firewall"
    else:
        cause = error.strerror or str(error)
    return RigError(f"cannot connect to {address}: {cause}")


class Client:
    """A clean MQTT 3.1.1 session on its own thread. It reconnects and subscribes again."""

    def __init__(self, address: BrokerAddress, client_id: str | None = None) -> None:
        self.address = address
        self._paho = paho_client(address, client_id or f"mqrig-{secrets.token_hex(6)}")
        self._paho.reconnect_delay_set(min_delay=0.1, max_delay=1)  # type: ignore[arg-type]
        self._paho.max_inflight_messages = 0  # A window here would be timed as the device's delay.
        self._paho.on_connect = self._on_connect
        self._paho.on_disconnect = self._on_disconnect
        self._paho.on_subscribe = self._on_subscribe
        self._paho.on_message = self._on_message
        self._changed = threading.Condition()
        self._connack: ReasonCode | None = None
        self._disconnects = 0
        self._subacks: dict[int | None, ReasonCode] = {}
        self._listeners: list[tuple[str, int, Callable[[Message], None]]] = []

    def __enter__(self) -> Self:
        try:
            self._paho.connect(self.address.host, self.address.port, keepalive=30)
        except OSError as error:
            raise explain_connect_error(self.address, error) from None
        self._paho.loop_start()
        try:
            self._await_connack()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._paho.disconnect()
        self._paho.loop_stop()

    @property
    def connected(self) -> bool:
        return self._connack == 0

    def wait_connected(self, timeout_s: float = TIMEOUT_S) -> None:
        """Return once the session and its subscriptions are back, as after a broker restart."""
        self._wait(lambda: self.connected, "let us back in", timeout_s)

    def publish(
        self, topic: str, payload: str | bytes = b"", qos: int = 1, retain: bool = False
    ) -> None:
        """Publish, and wait for the broker's acknowledgement."""
        sent = self.send(topic, payload, qos, retain)
        try:
            sent.wait_for_publish(TIMEOUT_S)
        except RuntimeError:
            raise RigError(f"the connection to {self.address} is down") from None
        if not sent.is_published():
            raise RigError(f"{self.address} did not acknowledge a message in {TIMEOUT_S:g} s")

    def send(
        self, topic: str, payload: str | bytes = b"", qos: int = 0, retain: bool = False
    ) -> paho.MQTTMessageInfo:
        """Publish without waiting."""
        return self._paho.publish(topic, payload, qos, retain)

    def subscribe(self, topic_filter: str, qos: int = 1) -> Inbox:
        inbox = Inbox(topic_filter)
        self.listen(topic_filter, inbox.put, qos)
        return inbox

    def listen(self, topic_filter: str, handler: Callable[[Message], None], qos: int = 1) -> int:
        """Call `handler` on the client's thread for each message. Returns the granted QoS."""
        self._listeners = [*self._listeners, (topic_filter, qos, handler)]
        _, request = self._paho.subscribe(topic_filter, qos)
        self._wait(lambda: request in self._subacks, "confirm a subscription")
        answer = self._subacks.pop(request)
        if answer.is_failure:
            raise RigError(f"{self.address} refused {topic_filter}; check its access rules")
        return int(answer.value)

    def unsubscribe(self, topic_filter: str) -> None:
        self._listeners = [each for each in self._listeners if each[0] != topic_filter]
        self._paho.unsubscribe(topic_filter)

    def _await_connack(self) -> None:
        self._wait(lambda: self._connack is not None or self._disconnects, "answer as a broker")
        if self._connack is None:
            hint = "does it want a client certificate?" if self.address.tls else "does it want TLS?"
            raise RigError(f"{self.address} closed the connection without a word; {hint}")
        if self._connack.is_failure:
            raise RigError(f"{self.address} refused us ({self._connack}); check the login")

    def _wait(self, done: Callable[[], object], what: str, timeout_s: float = TIMEOUT_S) -> None:
        with self._changed:
            if not self._changed.wait_for(done, timeout_s):
                raise RigError(f"{self.address} did not {what} in {timeout_s:g} s")

    def _on_connect(self, client: paho.Client, _: Any, __: Any, code: ReasonCode, ___: Any) -> None:
        for topic_filter, qos, _handler in self._listeners:
            client.subscribe(topic_filter, qos)
        with self._changed:
            self._connack = code
            self._changed.notify_all()

    def _on_disconnect(self, *_: Any) -> None:
        with self._changed:
            self._disconnects += 1
            if self.connected:
                self._connack = None
            self._changed.notify_all()

    def _on_subscribe(self, _: Any, __: Any, mid: int, codes: list[ReasonCode], ___: Any) -> None:
        with self._changed:
            self._subacks[mid] = codes[0]
            self._changed.notify_all()

    def _on_message(self, _: Any, __: Any, raw: paho.MQTTMessage) -> None:
        now_s = time.monotonic()
        message = Message(raw.topic, bytes(raw.payload), raw.qos, bool(raw.retain), now_s)
        for topic_filter, _qos, handler in self._listeners:
            if paho.topic_matches_sub(topic_filter, message.topic):
                handler(message)
