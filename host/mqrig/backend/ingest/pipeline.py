"""From any source to any store: batch, commit, and only then acknowledge.

The source has one thread and the store another, so slow work never starves a keep-alive.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from mqrig.backend.ingest.events import Chronicle
from mqrig.backend.ingest.readings import Batch, Delivery
from mqrig.backend.ingest.receipts import Receipt, ReceiptDesk
from mqrig.backend.ingest.store import Store, StoreBusy, now_ms
from mqrig.util.deadline import Deadline

log = logging.getLogger(__name__)

MAX_BACKLOG = 20_000
MAX_BACKLOG_BYTES = 32 * 1024 * 1024
MAX_BATCH = 10_000  # A commit writes two pages for each device, however many readings it has.
_BATCH_WORK_MS = 50
_LAG_SAMPLES = 100_000  # More than a second's, or a stall early in it would go unseen.
COUNT_MISSING_S = 1.0
FINISH_S = 2
_STOP_TIMEOUT_S = 10


class Source:
    """A broker connection. `str()` names it without any password."""

    disconnects: int = 0
    connected: bool | None = None
    """None if it does not tell."""
    broker_backlog: int | None = None
    """Messages that still wait in the broker, where it says so."""
    dead_letters: str = ""
    """Says how many messages the broker has given up on, if any, and how to store them."""

    def __init__(self) -> None:
        self._stopping = threading.Event()

    def open(self) -> None:
        """Connect and subscribe, or raise an MqrigError and leave nothing open."""

    def await_answers(self) -> None:
        """Briefly, to what it leaves to `run`: further subscriptions, and the first receipts."""

    def run(self, pipeline: "Pipeline") -> None:
        """Call `pipeline.put` until `stop`, reconnecting as needed. Has a thread of its own.

        Bound what is handed over, by a prefetch or by pausing while `pipeline.full`.
        """

    def ack(self, deliveries: list[Delivery]) -> None:
        """These are committed. Called on the store's thread, in the order of `put`.

        Tokens from a connection that has since been lost must be ignored.
        """

    def send(self, receipts: list[Receipt]) -> None:
        """Pass these on to the nodes, or drop them: nodes ask again. On the store's thread."""

    def stop(self) -> None:
        """Make `run` send the acknowledgements it holds, disconnect and return. Any thread."""
        self._stopping.set()


@dataclass(frozen=True)
class Work:
    """Models a slower sink: `workers` in parallel, each taking `ms` for a message."""

    ms: float = 0
    workers: int = 1

    @property
    def batch_size(self) -> int:
        rounds = math.ceil(_BATCH_WORK_MS / self.ms) if self.ms else MAX_BATCH
        return min(rounds * self.workers, MAX_BATCH)

    def seconds_for(self, messages: int) -> float:
        return math.ceil(messages / self.workers) * self.ms / 1000

    def spare_s(self, messages: int) -> float:
        """The part of that time which is owed to workers that got no message."""
        return -messages % self.workers / self.workers * self.ms / 1000


@dataclass
class Totals:
    received: int = 0
    """Readings, asks and malformed messages: no notice, and no other report of a node."""
    done: int = 0
    stored: int = 0
    duplicates: int = 0
    malformed: int = 0
    asks: int = 0
    """Nodes' requests for a receipt. They are part of `received` and `done`."""
    busy_s: float = 0


@dataclass(frozen=True)
class Figures:
    """Rates, lag and `busy` cover the time since the figures were last taken."""

    time_s: float
    received_per_s: float
    done_per_s: float
    backlog: int
    backlog_includes_broker: bool
    """MQTT does not tell what the broker queues for us, so there the backlog is a lower bound."""
    lag_p99_ms: float | None
    """Of the readings that have a `ts`: only that shows how long one lay in the broker."""
    busy: float
    """The share of that time in which the sink was working, averaged over its workers."""
    disconnects: int
    totals: Totals
    missing: dict[str, int]
    """By device, over the whole store: readings that never arrived though a later one did."""
    dead_letters: str = ""
    connected: bool | None = None


class Pipeline:
    """A context manager. Call `figures` now and then: it raises what ended either thread."""

    def __init__(
        self,
        source: Source,
        store: Store,
        chronicle: Chronicle,
        work: Work,
        desk: ReceiptDesk | None,
    ) -> None:
        self._source, self._store, self.chronicle = source, store, chronicle
        self._work, self._desk = work, desk
        self._missing: dict[str, int] = {}
        self._next_count = Deadline(0)
        self._changed = threading.Condition()
        self._waiting: deque[Delivery] = deque()
        self._waiting_bytes = 0
        self._come = self._finished = 0  # Unlike the totals, with reports and notices.
        self._stopping = threading.Event()
        self._failure: Exception | None = None
        self._totals = Totals()
        self._lags_ms: deque[int] = deque(maxlen=_LAG_SAMPLES)
        self._busy_since_s: float | None = None

    def __enter__(self) -> Self:
        self._count_missing()
        self._source.open()
        self._answer(Batch())
        self._previous = (time.monotonic() - 1, Totals())  # So that the first rates are no spike.
        self._reader = self._start(lambda: self._source.run(self))
        self._writer = self._start(self._write_batches)
        self._source.await_answers()
        return self

    def __exit__(self, *_: object) -> None:
        """Store what has come, if that is quick: at QoS 0 it will not come again."""
        with self._changed:
            come = self._come
            self._changed.wait_for(lambda: self._failure or self._finished >= come, FINISH_S)
            self._stopping.set()
            self._changed.notify_all()
        self._writer.join(_STOP_TIMEOUT_S)
        self._source.stop()
        self._reader.join(_STOP_TIMEOUT_S)

    @property
    def full(self) -> bool:
        return len(self._waiting) >= MAX_BACKLOG or self._waiting_bytes >= MAX_BACKLOG_BYTES

    @property
    def totals(self) -> Totals:
        with self._changed:
            return replace(self._totals)

    def put(self, deliveries: list[Delivery]) -> None:
        """Never blocks."""
        size = sum([len(each.payload) + len(each.topic) for each in deliveries])
        count = [self.chronicle.sorter.aside(each.topic) for each in deliveries].count(None)
        with self._changed:
            self._waiting += deliveries
            self._waiting_bytes += size
            self._come += len(deliveries)
            self._totals.received += count
            self._changed.notify_all()

    def figures(self) -> Figures:
        if self._failure:
            raise self._failure
        with self._changed:
            now_s, totals, lags_ms = time.monotonic(), self.totals, list(self._lags_ms)
            totals.busy_s += max(now_s - (self._busy_since_s or now_s), 0)
            self._lags_ms.clear()
        (then_s, before), self._previous = self._previous, (now_s, totals)
        elapsed_s, in_broker = now_s - then_s, self._source.broker_backlog
        return Figures(
            time_s=time.time(),
            received_per_s=(totals.received - before.received) / elapsed_s,
            done_per_s=(totals.done - before.done) / elapsed_s,
            backlog=totals.received - totals.done + (in_broker or 0),
            backlog_includes_broker=in_broker is not None,
            lag_p99_ms=sorted(lags_ms)[-1 - len(lags_ms) // 100] if lags_ms else None,
            busy=(totals.busy_s - before.busy_s) / elapsed_s,
            disconnects=self._source.disconnects,
            totals=totals,
            missing=self._missing,
            dead_letters=self._source.dead_letters,
            connected=self._source.connected,
        )

    def _start(self, job: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                job()
            except Exception as error:
                self._failure = error

        thread = threading.Thread(target=guarded, name="mqrig-ingest", daemon=True)
        thread.start()
        return thread

    def _write_batches(self) -> None:
        while not self._stopping.is_set():
            deliveries = self._take_deliveries()
            batch = self.chronicle.sort(deliveries)
            if not deliveries or self._write(deliveries, batch):
                self._answer(batch)
            if self._next_count.passed:
                self._count_missing()
        self._count_missing()

    def _write(self, deliveries: list[Delivery], batch: Batch) -> bool:
        """False if we stopped before the commit."""
        if self._desk:  # A greeting confirms nothing, and a node may be about to sleep.
            self._send(self._desk.post_notice(self._source.disconnects) + self._desk.greet(batch))
        rows = len(batch.readings) + len(batch.malformed)
        wait_s = self._work.seconds_for(rows)
        while not self._stopping.wait(wait_s):
            try:
                stored = self._store.write(batch) if rows or batch.sleeps or batch.events else 0
            except StoreBusy as error:
                log.warning("%s; trying again", error)
                wait_s = 1
                continue
            self._source.ack(deliveries)
            self._count(batch, stored)
            return True
        return False

    def _answer(self, batch: Batch) -> None:
        if self._desk:
            self._send(self._desk.post_notice(self._source.disconnects))
            with suppress(StoreBusy):  # The nodes will ask again.
                self._send(self._desk.answer(batch))

    def _send(self, receipts: list[Receipt]) -> None:
        if receipts:
            self._source.send(receipts)

    def _count_missing(self) -> None:
        """With many devices it is done less often, so that it takes a fiftieth of the time."""
        start_s = time.monotonic()
        with suppress(StoreBusy):
            self._missing = self._store.tally()
        pause_s = min(max(50 * (time.monotonic() - start_s), COUNT_MISSING_S), 10)
        self._next_count = Deadline(pause_s)

    def _take_deliveries(self) -> list[Delivery]:
        """Whatever has come: waiting to fill a batch would stall a broker with a small window."""
        timeout_s = min(self._next_count.left_s, self._desk.next_look.left_s if self._desk else 1)
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._stopping.is_set(), timeout_s)
            count = min(len(self._waiting), self._work.batch_size)
            taken = [self._waiting.popleft() for _ in range(count)]
            self._waiting_bytes -= sum([len(each.payload) + len(each.topic) for each in taken])
            self._busy_since_s = time.monotonic() + self._work.spare_s(count) if taken else None
        return taken

    def _count(self, batch: Batch, stored: int) -> None:
        readings, malformed, asks = batch.readings, len(batch.malformed), len(batch.asks)
        done, at_ms = len(readings) + malformed + asks, now_ms()
        lags_ms = [at_ms - each.ts for each in readings if each.ts]
        with self._changed:
            self._lags_ms += lags_ms
            self._finished += done + len(batch.reports)
            self._totals.done += done
            self._totals.asks += asks
            self._totals.stored += stored
            self._totals.duplicates += len(readings) - stored
            self._totals.malformed += malformed
            self._totals.busy_s += time.monotonic() - (self._busy_since_s or 0)
            self._busy_since_s = None
            self._changed.notify_all()
