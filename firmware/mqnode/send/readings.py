"""The outbox of readings, which numbers each and sends it in an envelope.

Numbers run on through sleeps, resets and power cuts. An orderly end leaves the next in RTC memory.
After any other, a new run starts past all that were set aside on flash, many at a time.
"""

import machine

from mqnode.base import Any, Message, const, release, store, uptime_ms
from mqnode.base.message import LABEL, PAYLOAD, QOS, UP_MS
from mqnode.send.outbox import Drops, Outbox
from mqnode.timing import Clock, Context

_ENVELOPE = b'{"ts": %s, "up": %d, "boot": "%s", "seq": %d, "run": "%s", "n": %d, "data": %s}'
_OLD_MS = const(1000)  # A reading is old once it has waited so long, and a newer one is taken.
_MAX_BYTES = const(6144)  # Saving or sending one takes several copies.
_MAX_LAST_BYTES = const(512)
_NUMBERS_AT_A_TIME = const(10_000)


def enveloped(reading: Message, topic: bytes, clock: Clock, old: bool = False) -> Message:
    ts, boot, seq, run, n = label = reading[LABEL]
    up_ms, form = reading[UP_MS], as_old(_ENVELOPE) if old else _ENVELOPE
    payload = form % (ts or clock.at(up_ms) or "null", up_ms, boot, seq, run, n, reading[PAYLOAD])
    if not run:  # It is from 0.1.0.
        payload = payload.replace(b'"run": "", "n": 0, ', b"", 1)
    return topic, payload, reading[QOS], False, up_ms, 0, label


def as_old(envelope: bytes) -> bytes:
    """Marks it for those who date a reading by its arrival, as Home Assistant does."""
    head, data = envelope.split(b', "data"', 1)
    return envelope if head.endswith(b"true") else head + b', "old": true, "data"' + data


class Readings(Outbox):
    def __init__(self, topic: bytes, context: Context) -> None:
        self.topic, self.boot, self.run = topic, context.clock.boot.encode(), b""
        self.seq = self.first_n = self._held_ms = 0  # A reading's number is `first_n + seq`.
        self._reserved = 0  # The first seq that has no number yet.
        self.last: Message | None = None  # For `health`.
        self.receipts: Any = None  # Once an ingest has greeted the node, this keeps what is sent.
        Outbox.__init__(self, "outbox", Drops("readings", store.recall("dropped") or 0), context)

    def take(self, data: bytes, qos: int) -> None:
        if not self.topic:
            raise ValueError("topics.telemetry is off")
        if len(data) > _MAX_BYTES:
            raise ValueError("a reading has at most %d bytes" % _MAX_BYTES)
        if self.seq >= self._reserved:
            self._reserve()
            release()
        label = None, self.boot, self.seq, self.run, self.first_n + self.seq
        self.last = self.topic, data, qos, False, uptime_ms(), 0, label
        self.add(self.last)
        if len(data) > _MAX_LAST_BYTES:
            self.last = None
        self.seq += 1

    def miss(self) -> None:
        """There was no memory for one. Its number is left out, so that the gap shows."""
        self.seq, self.last = self.seq + 1, None
        self.drops.add(1, "not enough memory")

    def keep_for(self, receipts: Any) -> None:
        self.receipts = receipts

    def hold_until(self, up_ms: int) -> None:
        self._held_ms = up_ms

    def next(self, room: int) -> Message | None:
        if self._held_ms and uptime_ms() < self._held_ms:
            return None
        # Wait a moment for the time server, rather than go out with no time.
        reading = Outbox.next(self, room) if self.clock.settled else None
        if not reading:
            return None
        old = self.next_index < self.journal.end  # A newer one has been taken.
        if reading[LABEL][1] == self.boot:
            old = old and uptime_ms() - reading[UP_MS] > _OLD_MS
        elif machine.reset_cause() != machine.DEEPSLEEP_RESET:  # It may have been off for days.
            old = True
        if self.receipts is not None:
            self.receipts.keep(self.token, reading)
        return enveloped(reading, self.topic, self.clock, old)

    def save(self) -> None:
        Outbox.save(self)
        if self._reserved:  # The next boot carries on with the numbers that are left.
            left = self.first_n + self.seq, self._reserved - self.seq, hash(self.topic)
            store.remember("numbers", (self.run.decode(),) + left)
            self._reserved = 0

    def flush(self, urgent: bool) -> None:
        if self.receipts and (urgent or (self.journal.disk and self.journal.disk.failed)):
            self.receipts.kept.give_way(True)  # What was sent once goes before what was not.
        Outbox.flush(self, urgent)

    def _reserve(self) -> None:
        path, left = self.settings["data_dir"] + "/numbers.json", store.recall("numbers")
        if left:
            store.remember("numbers", None)
        if left and not self.run and left[3] == hash(self.topic):  # Not another id's, as in a test.
            self.run, self.first_n, self._reserved = left[0].encode(), left[1], left[2]
        elif not self.run:
            self.first_n = max(0, store.load(path, int) or 0)
            self.run = b"%s-%d" % (self.boot[:8], self.first_n)
        if self.seq >= self._reserved:
            if self.journal.max_bytes:  # Should flash fail, numbers come again, but in a new run.
                store.save(path, self.first_n + self.seq + _NUMBERS_AT_A_TIME)
            self._reserved = self.seq + _NUMBERS_AT_A_TIME
