"""The MQTT source: one QoS 1 subscription, acknowledged only when the pipeline says so."""

import contextlib
import itertools
import logging
import queue
import select
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass

from mqrig.backend.ingest.pipeline import Pipeline, Source
from mqrig.backend.ingest.readings import MAX_PAYLOAD_BYTES, Delivery
from mqrig.backend.ingest.receipt_line import ReceiptLine
from mqrig.backend.ingest.receipts import Receipt
from mqrig.backend.ingest.store import now_ms
from mqrig.errors import RigError, on_failure
from mqrig.mqtt import wire
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import TIMEOUT_S, Client
from mqrig.mqtt.link import CodecLink, in_newest_version
from mqrig.mqtt.refusals import Refused, explain_connect_error
from mqrig.util.deadline import Deadline

log = logging.getLogger(__name__)

_TICK_S = 0.25
ANSWERS_S = 2  # They may come behind a long backlog.
_MAX_RETRY_S = 5.0
KNOCK_S = 0.25  # While nobody answers, a try costs the broker nothing.
# TCP would repeat an unanswered SYN ever more slowly. The long try is for a slow path.
_DIALS_S = (*[0.6] * 19, 3.0)
_SUBSCRIBE_ID, _UNSUBSCRIBE_ID = 1, 2
_STEADY_S = 10  # A connection that lasted this long is no part of a run of failures.
_TAKEN_OVER = b"\x8e"
_TAKEN_OVER_RETRY_S = 2.0  # Coming back at once would evict the other before it has subscribed.


class _TakenOver(ConnectionResetError):
    pass


@dataclass(frozen=True)
class Session:
    client_id: str
    topic_filter: str
    """For the readings."""
    stale: list[str]
    """Filters that it may still have."""
    persistent: bool
    window: int
    """Unacknowledged messages. Under MQTT 3.1.1 the broker decides."""
    keepalive_s: int
    expiry_s: int
    """Of a persistent session, under MQTT 5."""


class _Link(CodecLink[Delivery]):
    def __init__(
        self, address: BrokerAddress, session: Session, version: int, dial_s: float
    ) -> None:
        client = Client(address, session.client_id, version=version, persistent=session.persistent)
        client.keepalive_s = session.keepalive_s
        client.wishes["ReceiveMaximum"] = session.window
        client.wishes["SessionExpiryInterval"] = session.expiry_s if session.persistent else 0
        super().__init__(client, wire.Decoder(version, Delivery, MAX_PAYLOAD_BYTES), dial_s)
        self.steady = Deadline(_STEADY_S)
        self.deliveries: list[Delivery] = []

    def collect(self) -> None:
        self.deliveries += self.read(now_ms()) or ()
        if self.decoder.control.get(wire.DISCONNECT, b"").startswith(_TAKEN_OVER):
            raise _TakenOver("another client took our id")

    def subscribe(self, request: bytes) -> None:
        """Return at the answer, or at a delivery: a session's whole backlog may come first."""
        self.send(request)
        while not (_SUBSCRIBE_ID in self.decoder.answers or self.deliveries):
            if not self.await_bytes(TIMEOUT_S):
                raise TimeoutError
            self.collect()

    def say_goodbye(self) -> None:
        """Closing with unread data would send a reset, which can overtake the last PUBACKs."""
        self.send(wire.GOODBYE)
        deadline = Deadline(2)
        self.socket.settimeout(2)
        self.socket.shutdown(socket.SHUT_WR)
        while not deadline.passed and self.socket.recv(2**16):
            pass


class MqttSource(Source):
    """Speaks MQTT 5, which lets it choose its window, or 3.1.1 to a broker without it."""

    def __init__(self, address: BrokerAddress, session: Session, line: ReceiptLine) -> None:
        super().__init__()
        self._address, self._session, self._line = address, session, line
        self._unsent: queue.SimpleQueue[Callable[[], bytes]] = queue.SimpleQueue()
        self._taken_over = False

    def __str__(self) -> str:
        return f"{self._session.topic_filter} on {self._address} as {self._session.client_id}"

    def open(self) -> None:
        self._link = in_newest_version(self._connect)
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)

    def await_answers(self) -> None:
        self._line.answered.wait(ANSWERS_S)

    def run(self, pipeline: Pipeline) -> None:
        with self._bell, self._ringer:
            while not self._stopping.is_set():
                try:
                    with self._link.socket:
                        self._serve(self._link, pipeline)
                except OSError as error:
                    if not self._stopping.is_set():
                        self._reconnect(self._note_loss(error))
            self._link.socket.close()

    def ack(self, deliveries: list[Delivery]) -> None:
        self._hand_over(lambda: self._pubacks(deliveries))

    def send(self, receipts: list[Receipt]) -> None:
        self._hand_over(lambda: self._line.packets(self._version, receipts))

    def stop(self) -> None:
        super().stop()
        self._hand_over(bytes)

    def _hand_over(self, packets: Callable[[], bytes]) -> None:
        """To the thread that has the socket, which this wakes."""
        self._unsent.put(packets)
        with contextlib.suppress(OSError):  # Already rung, or already stopped.
            self._ringer.send(b"!")

    def _serve(self, link: _Link, pipeline: Pipeline) -> None:
        while not self._stopping.is_set():
            if link.deliveries:
                pipeline.put(link.deliveries)
                link.deliveries = []
            self._send_what_is_due(link)
            # QoS 0 has no window, and Mosquitto 2.0.11 overruns its own: let TCP push back.
            heeded = [self._bell] if pipeline.full else [self._bell, link.socket]
            ready = select.select(heeded, [], [], _TICK_S)[0]
            if self._bell in ready:
                self._bell.recv(4096)
            if link.socket in ready:
                link.collect()
            elif link.socket not in heeded:
                link.end_silence()
            self._check_grant(link)
            link.keep_alive()
        self._send_what_is_due(link)
        link.say_goodbye()

    def _send_what_is_due(self, link: _Link) -> None:
        link.send(self._line.open(self._version))
        while not self._unsent.empty():
            link.send(self._unsent.get()())
        self._line.hear(link.decoder.answers)

    def _pubacks(self, deliveries: list[Delivery]) -> bytes:
        tokens, decoder = [each.token for each in deliveries], self._link.decoder
        return wire.pubacks([id_ for owner, id_ in tokens if id_ and owner is decoder])

    def _note_loss(self, error: OSError) -> float:
        """Returns how long to wait. Two clients with one id would evict each other for ever."""
        self.disconnects += 1
        self.connected = False
        if steady := self._link.steady.passed:
            self._taken_over = False
        self._line.lost(soon=not steady)
        if isinstance(error, _TakenOver):
            if self._taken_over:
                raise RigError(
                    f"another client at {self._address} keeps taking the id"
                    f" {self._session.client_id}; give each its own --client-id"
                )
            self._taken_over = True
        log.warning("Lost %s: %s", self._address, error.strerror or error)
        return _TAKEN_OVER_RETRY_S if isinstance(error, _TakenOver) else KNOCK_S

    def _reconnect(self, wait_s: float) -> None:
        """Only a broker that turns us away is asked ever more slowly."""
        last_cause, dials_s = "", itertools.cycle(_DIALS_S)
        while not self._stopping.wait(wait_s):
            try:
                self._link = self._connect(self._version, next(dials_s))
            except RigError as error:
                wait_s = KNOCK_S if _is_away(error) else min(2 * wait_s, _MAX_RETRY_S)
                if str(error) != last_cause:
                    log.warning("Still trying: %s", last_cause := str(error))
                continue
            if self._link.client.session_present:
                log.info("Connected again")
            else:
                log.warning("Connected again, but the broker kept nothing for us meanwhile")
            return

    def _connect(self, version: int, dial_s: float = TIMEOUT_S) -> _Link:
        self._version = version
        request = wire.subscribe(self._version, self._session.topic_filter, _SUBSCRIBE_ID)
        if self._session.stale:
            request += wire.unsubscribe(self._version, self._session.stale, _UNSUBSCRIBE_ID)
        link = _Link(self._address, self._session, self._version, dial_s)
        with on_failure(link.socket.close):
            try:
                link.subscribe(request)
            except OSError as error:
                raise explain_connect_error(self._address, error) from None
            self._check_grant(link)
        self.connected = True
        return link

    def _check_grant(self, link: _Link) -> None:
        granted = link.decoder.answers.pop(_SUBSCRIBE_ID, 1)
        if granted >= 0x80:
            refused = self._session.topic_filter
            raise RigError(f"{self._address} refused {refused}; check its access rules")
        if granted == 0:
            log.warning("%s grants only QoS 0, so a stop or a crash loses readings", self._address)


def _is_away(error: RigError) -> bool:
    if isinstance(error, Refused):
        return error.code is None
    return isinstance(cause := error.__context__, OSError) and not isinstance(cause, ssl.SSLError)
