"""All but readings on ingest's MQTT connection. A broker that objects never stops the storing."""

import logging
import threading

from mqrig.backend.ingest.receipts import Receipt
from mqrig.mqtt import wire
from mqrig.util.deadline import Deadline

log = logging.getLogger(__name__)

_SAMPLE_ID, _FIRST_SUBSCRIBE_ID = 3, 4
_MAX_HANG_UPS = 3
_PAUSE_S = 600
_MAX_TOPIC_CHARS = 2000  # Over a node's own limit, and well within a packet's.
_CONSEQUENCE = "so readings that the broker loses are counted, but not sent again"


class ReceiptLine:
    """Gives the packets to send.

    One receipt at a time goes at QoS 1, as a sample that shows whether the broker takes them.
    """

    def __init__(self, filters: list[str], reports: dict[str, int]) -> None:
        """`reports` are those of the filters that receipts can do without, with their QoS."""
        self._reports = reports
        self._filters = dict(enumerate(filters, _FIRST_SUBSCRIBE_ID))
        self._hang_ups = 0
        self._pause = Deadline(0)
        self._denial_told = self._open = False
        self._unanswered: set[int] = set()
        self.answered = threading.Event()
        """Set once the broker has answered the subscriptions, and the notice that follows them."""

    def open(self, version: int) -> bytes:
        """Call it on a new connection and now and then after it: a pause ends by itself."""
        if self._open or not self._pause.passed:
            return b""
        self._open = True
        left_out = self._reports if self._hang_ups == _MAX_HANG_UPS - 1 else {}
        if left_out:
            log.warning("The broker hangs up; going on without %s", ", ".join(left_out))
        wanted = {id_: each for id_, each in self._filters.items() if each not in left_out}
        self._unanswered.update(wanted)
        qos = self._reports.get
        return b"".join(wire.subscribe(version, f, id_, qos(f, 1)) for id_, f in wanted.items())

    def packets(self, version: int, receipts: list[Receipt]) -> bytes:
        packets = []
        for topic, payload, retain in receipts:
            if self._open and len(topic) <= _MAX_TOPIC_CHARS:
                sample_id = 0 if _SAMPLE_ID in self._unanswered else _SAMPLE_ID
                self._unanswered.add(_SAMPLE_ID)
                packets.append(wire.publish(version, topic, payload, sample_id, retain))
        return b"".join(packets)

    def hear(self, answers: dict[int, int]) -> None:
        """Takes its own out of the broker's reason codes, by packet id."""
        for packet_id in self._unanswered & answers.keys():
            self._unanswered.remove(packet_id)
            if answers.pop(packet_id) < 0x80:
                continue
            if refused := self._filters.get(packet_id):
                log.warning("The broker refused %s; let ingest read that too", refused)
            elif not self._denial_told:
                self._denial_told = True
                log.warning("The broker's access rules deny a receipt, %s", _CONSEQUENCE)
        if self._open and not self._unanswered:
            self.answered.set()

    def lost(self, soon: bool) -> None:
        self._hang_ups = self._hang_ups + 1 if soon and self._unanswered else 0
        self._open = False
        self._unanswered.clear()
        if self._hang_ups >= _MAX_HANG_UPS:
            self._pause = Deadline(_PAUSE_S)
            log.warning(
                "The broker hangs up at receipts or at %s, %s; trying again in %d minutes",
                *(", ".join(self._filters.values()), _CONSEQUENCE, _PAUSE_S // 60),
            )
