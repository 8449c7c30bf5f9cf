"""Messages in order until the broker has them, in a journal.

Between that journal's `start`, which is acknowledged but may still be kept, and its `end` lie:

    _oldest       the first that is not acknowledged
    next_index    the first that is not sent
"""

from mqnode.base import Message, const, log, store, uptime_ms
from mqnode.base.message import MAX_AGE_MS, RETAIN, TOPIC, UP_MS
from mqnode.journal.journal import Journal
from mqnode.timing import Context, RateLimit

_OFFLINE_BATCH_BYTES = const(4096)  # A block of the file system, which is what wears.
_ONLINE_BATCH_BYTES = const(8192)  # Above a full window, so a healthy link never wears the flash.
_FLUSH_EARLY_MS = const(300)  # A tick, and the write itself.
_MAX_RAM_BYTES = const(16384)  # Of readings. Publishes get twice that, as one may be so large.
_SLACK_BYTES = const(1024)
_PASSED_AT_ONCE = const(16)


class Drops:
    """Counts what is given up, and logs it now and then."""

    def __init__(self, what: str, count: int = 0) -> None:
        self.count, self._what = count, what
        self.untold: dict[str, int] = {}  # By reason.

    def add(self, count: int, reason: str) -> None:
        if count:
            self.count += count
            self.untold[reason] = self.untold.get(reason, 0) + count

    def tell(self, at_once: bool) -> None:
        if self.untold and (at_once or log.due(self._what)):
            for reason, count in self.untold.items():
                log.warn("dropped %d %s, %d in all: %s" % (count, self._what, self.count, reason))
            self.untold.clear()


class Outbox:
    topic = b""  # Of all its messages, if they are readings.

    def __init__(self, name: str, drops: Drops, context: Context) -> None:
        self.name, self.drops, self.context = name, drops, context
        self.settings, self.clock, self.spacing = context.settings, context.clock, context.spacing
        self.journal = Journal(name, context, self.topic)
        self.flying: list[int] = []
        self.token = self.next_index = self._oldest = 0
        self.window: int = self.settings["broker"]["max_inflight"]
        self.batch_bytes = _OFFLINE_BATCH_BYTES
        self._flush_ms = 1000 * self.settings["outbox"]["flush_s"] - _FLUSH_EARLY_MS
        self._in_doubt = self._resend = False
        self._drain: RateLimit | None = None  # Only while a backlog goes out from flash.
        if self.journal.unopened:
            self.flush(False)

    def count(self) -> int:
        return self.journal.end - self._oldest

    def add(self, message: Message) -> None:
        self.journal.add(message)
        if self._drain is not None:  # Or a fast app's backlog would never end.
            self._drain.spend(-1)

    def next(self, room: int) -> Message | None:
        journal = self.journal
        for _ in range(_PASSED_AT_ONCE):
            index = self.next_index
            # Never far ahead of a message that was lost, since all after it goes again.
            if room <= 0 or index >= journal.end or index - self._oldest >= self.window:
                break
            if index < journal.fresh_index:
                message = self._read()
            else:
                message = journal.fresh[index - journal.fresh_index]
            if not message:
                if index == self.next_index:
                    break
            elif message[MAX_AGE_MS] and uptime_ms() - message[UP_MS] > message[MAX_AGE_MS]:
                self._pass_over(1, "too old")
            elif message[RETAIN] and self.spacing and self.spacing.must_wait(message[TOPIC]):
                break
            else:
                self.token = self.next_index
                self.flying.append(self.token)
                self.next_index += 1
                return message
        return None

    def acked(self, index: int) -> bool:
        flying = self.flying
        if index in flying:  # Not if it was dropped meanwhile.
            flying.remove(index)
            self._oldest = flying[0] if flying else self.next_index
            if not self._in_doubt:
                self.journal.release(self._oldest)
        return self.next_index < self.journal.end

    def rewind(self) -> None:
        self.flying.clear()
        self.next_index = self._oldest

    def pause(self) -> None:
        """Send no more in this boot."""
        self.window = 0

    def doubt(self) -> None:
        """From now on, keep what is acknowledged: the broker may be discarding it."""
        self._in_doubt, self._resend = True, self.journal.start < self._oldest

    def trust(self) -> None:
        """The broker has passed on what was sent since `doubt`. What is older goes again."""
        if self._resend:
            self._oldest = self.journal.start
            self.rewind()
        self._in_doubt = self._resend = False
        self.journal.release(self._oldest)

    def tick(self, online: bool) -> None:
        journal = self.journal
        self.batch_bytes = _ONLINE_BATCH_BYTES if online else _OFFLINE_BATCH_BYTES
        if not online or self.next_index >= journal.end:
            self._drain = None
        is_overdue = journal.fresh and uptime_ms() - journal.fresh[0][UP_MS] >= self._flush_ms
        if journal.unopened or is_overdue:
            self.flush(False)
        elif journal.fresh_bytes > self.batch_bytes:
            self.relieve()
        journal.tidy()
        self.drops.tell(False)

    def relieve(self) -> None:
        """RAM holds more than a batch. One message that is large, but sent, may stay."""
        if len(self.journal.fresh) > 1 or not self.flying:
            self.flush(False)

    def flush(self, urgent: bool) -> None:
        """Move RAM to flash. If that fails, and only past RAM's bound, give up the oldest."""
        journal, bound = self.journal, _MAX_RAM_BYTES if self.topic else 2 * _MAX_RAM_BYTES
        try:
            if journal.unopened:
                self._open()
            start = journal.start
            journal.flush(urgent or journal.fresh_bytes > bound)
            self._lose(start, journal.start)
        except (OSError, MemoryError):  # Opening is tried again at the next tick.
            pass
        if journal.fresh_bytes > bound:
            if journal.fresh_index < self._oldest:
                self._lose(journal.start, self._oldest)
            unsent = max(self.next_index, journal.fresh_index)
            while journal.fresh_bytes > bound - _SLACK_BYTES and unsent < journal.end - 1:
                journal.discard(unsent)
                self.drops.add(1, "they could not be saved")

    def save(self) -> None:
        """Notes where sending stopped. After a power cut, what was in doubt goes again."""
        journal = self.journal
        if journal.fresh:
            self.flush(True)
        self.drops.add(len(journal.fresh), "they could not be saved")
        journal.note_start()
        if journal.disk and journal.start < self._oldest:
            store.remember("sent " + self.name, self._oldest)
        self.drops.tell(True)

    def _open(self) -> None:
        journal, sent = self.journal, store.recall("sent " + self.name)
        if journal.open().segments:
            self._oldest = min(max(journal.start, sent or 0), journal.fresh_index)
            self.rewind()
        if sent:
            store.remember("sent " + self.name, None)

    def _read(self) -> Message | None:
        """From flash. What is damaged is passed over."""
        if not self._drain:
            rate = self.settings["outbox"]["drain_rate"]
            self._drain = RateLimit(rate, max(1, rate / 8))  # A little over a tick's worth.
        # Until the clock is settled, times and ages may be about to become known.
        if self._drain.wait_ms() or not self.clock.settled:
            return None
        found, message = self.journal.read(self.next_index)
        if found > self.next_index:
            self._pass_over(found - self.next_index, "damaged on flash")
        self._drain.spend()
        return message  # type: ignore[no-any-return]

    def _pass_over(self, count: int, reason: str) -> None:
        """Give up the next entries that would have been sent."""
        self.drops.add(count, reason)
        self.flying.append(self.next_index)
        self.next_index += count
        self.acked(self.flying[-1])

    def _lose(self, since: int, start: int) -> None:
        """The entries from `since` up to `start` have to make room."""
        if start > since:
            self.drops.add(start - since, "the outbox is full")
            self.flying = [each for each in self.flying if each >= start]
            self.next_index = max(self.next_index, start)
            self._oldest = self.flying[0] if self.flying else self.next_index
            self.journal.release(start if self._in_doubt else self._oldest)
