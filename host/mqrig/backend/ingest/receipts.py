"""Ingest's half of the receipt protocol, which the manual describes. No I/O of its own.

A node that has been greeted keeps what the broker took, asks now and then whether that is stored,
and sends again what is not. Answers come from the store, so any worker can give them.
"""

import logging
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from pydantic_core import to_json

from mqrig.backend.ingest.claims import RENEW_S, Claims
from mqrig.backend.ingest.readings import RECEIPT_LEVELS, Ask, Batch, Reading
from mqrig.backend.ingest.sorting import Sorter
from mqrig.backend.ingest.store import Store, now_ms
from mqrig.util.deadline import Deadline

log = logging.getLogger(__name__)

GREETING = b"{}"

_QUIET_S = 20 * 60  # Longer than a node goes without asking.
_MAX_DEVICES = 200_000
_MAX_WAITING = 20_000
OTHER_WORKERS_S = 0.5
NOTICE_S = 2
_CORRECT_S = 0.2  # Two ingests whose clocks disagree may keep correcting each other.


class Receipt(NamedTuple):
    topic: str
    payload: bytes
    retain: bool = False


class ReceiptDesk:
    """All that ingest says to nodes. Its methods return what to send.

    If the readings are `shared`, another worker may still hold what an ask is about.
    """

    def __init__(self, store: Store, sorter: Sorter, claims: Claims, shared: bool) -> None:
        self._store, self._sorter, self._claims = store, sorter, claims
        self._patience_s = OTHER_WORKERS_S if shared else 0
        self._quiet_until_s: dict[str, float] = {}
        self._askers: set[str] = set()
        self._waiting: list[tuple[Deadline, Ask]] = []
        self._disconnects = -1
        self._renewal, self._notice_due = Deadline(0), Deadline(NOTICE_S)
        self._began_ms = now_ms()
        self._doubted: set[str] = set()
        """Nodes that may hold readings for an earlier database."""
        self.next_look = Deadline(math.inf)
        """When to call `answer` again, even with an empty batch."""

    def post_notice(self, disconnects: int) -> list[Receipt]:
        """Now and then, and after we were away: the broker may have lost it, and asks too."""
        if disconnects != self._disconnects or len(self._quiet_until_s) > _MAX_DEVICES:
            self._disconnects, self._quiet_until_s, self._askers = disconnects, {}, set()
            self._doubted.clear()
        elif not self._renewal.passed:
            return []
        self._renewal, retain = Deadline(RENEW_S), self._sorter.topics.layout.retain
        return [Receipt(self._sorter.topics.notice, self._claims.renewed(), retain)]

    def greet(self, batch: Batch) -> list[Receipt]:
        """Tells each node that it may ask. To one that knows, a greeting means "ask again now"."""
        now_s, quiet_until_s, topics = time.monotonic(), self._quiet_until_s, set()
        for ask in batch.asks:
            quiet_until_s[ask.device] = now_s + _QUIET_S
            self._askers.add(ask.device)
        for topic, reading in zip(batch.topics, batch.readings, strict=True):
            if reading.run and (
                quiet_until_s.get(reading.device, 0) < now_s
                or (reading.seq == 0 and self._may_not_know(reading))
            ):
                quiet_until_s[reading.device] = now_s + _QUIET_S
                topics.add(topic)
        return [self._receipt(topic, GREETING) for topic in topics]

    def answer(self, batch: Batch) -> list[Receipt]:
        """Call it once the batch is committed."""
        notices = [each for _, _, each in batch.reports if each.topic == self._sorter.topics.notice]
        if [each for each in notices if self._claims.hear(each.payload)]:
            self._renewal = Deadline(min(self._renewal.left_s, _CORRECT_S))
        if self._notice_due.passed and not self._claims:
            self._notice_due, notice = Deadline(math.inf), self._sorter.topics.notice
            log.warning("Only one database may give receipts; let ingest write and read %s", notice)
        if self._doubted and self._claims.seems_first and any(map(self._predates, batch.readings)):
            self._claims.defer()
        ours = [ask for ask in batch.asks if self._claims.is_ours(ask.topic)]
        due = [(Deadline(self._patience_s), ask) for ask in ours]
        if self.next_look.passed:
            due, self._waiting, self.next_look = self._waiting + due, [], Deadline(math.inf)
        return self._look_up(due) if due else []

    def _look_up(self, due: list[tuple[Deadline, Ask]]) -> list[Receipt]:
        stretches = [stretch for _, ask in due for stretch in ask.stretches]
        stored, receipts = iter(self._store.stored_seqs(stretches)), []
        for deadline, ask in due:
            found = _are_stored(ask, stored)
            missing = [position for position, is_stored in enumerate(found) if not is_stored]
            if not missing or deadline.passed or len(self._waiting) >= _MAX_WAITING:
                if 0 in missing and self._claims.seems_first and ask.device not in self._doubted:
                    self._doubted.add(ask.device)  # It frees none, and shows how old they are.
                    missing = list(range(len(found)))
                payload = to_json({"ask": ask.token, "missing": missing})
                receipts.append(self._receipt(ask.topic, payload))
            else:
                self._waiting.append((deadline, ask))
                self.next_look = Deadline(min(self.next_look.left_s, self._patience_s / 10))
        return receipts

    def _predates(self, reading: Reading) -> bool:
        return reading.device in self._doubted and 0 < (reading.ts or 0) < self._began_ms

    def _may_not_know(self, reading: Reading) -> bool:
        """It may have slept through its greeting, or have been erased since."""
        return reading.device not in self._askers or str(reading.run).endswith(f"-{reading.n}")

    def _receipt(self, topic: str, payload: bytes) -> Receipt:
        return Receipt(self._sorter.beside(topic, RECEIPT_LEVELS), payload)


def _are_stored(ask: Ask, stored: Iterator[set[int]]) -> list[bool]:
    """Through all its stretches. Takes one of `stored` for each."""
    found: list[bool] = []
    for stretch, seqs in zip(ask.stretches, stored, strict=False):
        found += [seq in seqs for seq in range(stretch.first, stretch.last + 1)]
    return found
