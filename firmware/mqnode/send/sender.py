"""The one way out. It takes messages from the stores, by priority, as the window allows.

A store keeps each message until the broker has it:

    next(room)    a message or None; at QoS 1 only if there is `room`. Its `token` then names it.
    acked(token)  the broker has it. True if more may now be ready.
    rewind()      what was in flight must go again.
    tick(online)  keeps house, ten times a second.
    save()        RAM is about to be lost.
    count()       how many messages the broker has yet to acknowledge.

When a broker is slow or refuses, `pace` and `parking` are loaded, and are let go afterwards.
"""

from time import ticks_diff, ticks_ms

from mqnode.base import Any, Message, const, hold, release, store, uptime_ms
from mqnode.base.message import QOS
from mqnode.mqtt.link import Link
from mqnode.mqtt.session import NO_ROOM, Session
from mqnode.send.outbox import Outbox
from mqnode.send.readings import Readings
from mqnode.send.reporter import Reporter

_LATE_MS = const(1000)
_SENDS_PER_PASS = const(32)
_SOON_MS = const(10_000)
_KEPT_TICKS = const(30)
_NOW_BYTES = const(8192)  # With so much unwritten, nothing more skips the stores.


class Sender:
    def __init__(self, link: Link, reporter: Reporter, publishes: Outbox, readings: Readings):
        self.reporter, self.publishes, self.readings = reporter, publishes, readings
        self.stores: list[Any] = [reporter, publishes]
        self.session: Session | None = None  # Only while online.
        self.waiting = False  # A store may have something that could go now.
        self.busy = False  # The library is at work, so an interrupt handler must not send.
        self.pace: Any = None
        self.parking: Any = None
        self._queue: Any = None
        self._link, self._max_rate = link, readings.settings["broker"]["max_rate"]
        # At the last `_fill`, nothing stood between a new message and the socket.
        self._clear = self._window_full = False
        self._mislaid = False  # An exception may have come between a store and the session.
        self._shortages, self._acks_by_tick = 0, [0] * _KEPT_TICKS
        if self._max_rate:
            self._paced()
        if store.recall("refused") or store.listing(readings.settings["data_dir"] + "/parked"):
            self._guarded()

    def backlog(self) -> int:
        total = 0
        for each in self.stores:  # Apps ask in a loop, and a comprehension would allocate.
            total += each.count()
        return total

    def dropped(self) -> int:
        return self.publishes.drops.count + self.readings.drops.count

    def add_store(self, new: object) -> None:
        """Behind the publishes, and ahead of those that were added before."""
        self.stores.insert(self.stores.index(self.publishes) + 1, new)

    def wake(self) -> None:
        """A store has something for the next pass."""
        self.waiting = True

    def exchange(self, away_us: int) -> bool:
        """Handle what has arrived, and send what waits. True if the node has just come online."""
        session, self.busy = self.session, True
        try:
            if session is not None:  # The truth of an object takes as long as a call.
                session.receive(away_us)
            elif self._link.come_online(away_us):
                self.reporter.connected()
                if self.parking:
                    self.parking.connected()
                self.session, self.waiting, self.busy = self._link.session, True, False
                return True
        except Exception as error:
            self._link.fail(error)
        if self.waiting:
            self._fill_or_fail()
        self.busy = False
        return False

    def aside(self, function: Any, arguments: Any) -> Any:
        """Run the app's code, which may publish even in the midst of `exchange`."""
        busy, self.busy = self.busy, False
        try:
            return function(*arguments)
        finally:
            self.busy = busy

    def publish(self, message: Message) -> None:
        """At QoS 0. With nothing ahead of it, it skips the stores: an echo takes 28% less."""
        if self._clear and not (self.waiting or self.busy):
            self.busy = True
            sent = self.send_now(message)
            self.busy = False
            if sent:
                return
        if not self._queue:
            from mqnode.send.queue import Queue

            self._queue = Queue(self.publishes)
            self.stores.insert(1, self._queue)
        self._queue.add(message)
        self.send()

    def send_now(self, message: Message, receipt: object = None) -> bool:
        """Past the stores, so it is never sent again. False if the link cannot take it."""
        session = self._link.session
        if session is None or session.codec.pending >= _NOW_BYTES:
            return False
        if self.pace is not None and not self.pace.limit.wait_ms():
            self.pace.limit.spend()
        try:
            session.publish(message, receipt)
            if not session.flush():
                self.waiting = True
        except Exception:  # The next pass writes what is still pending, or finds out why it cannot.
            self.waiting = True
            if not session.codec.pending:
                self.publishes.drops.add(1, "not written")
        return True

    def send(self, outbox: Outbox | None = None) -> None:
        """Safe from anywhere. Asking only an `outbox` that has just been added to saves 17%."""
        if self.busy:
            self.waiting = True
            return
        self.busy = True
        is_store = outbox is self.stores[-1] or outbox is self.publishes  # Quicker than `in`.
        try:
            if self.waiting or not (self._clear and is_store and self._take(outbox)):
                self._fill()
            elif self.session is not None and not self.session.flush():
                self.waiting = True
            if outbox is not None and outbox.journal.fresh_bytes > outbox.batch_bytes:
                outbox.relieve()
        except Exception:  # The next pass or tick meets it too.
            self.waiting = self._mislaid = True
        self.busy = False

    def tick(self) -> None:
        self.busy = True
        try:
            self._link.keep_alive()
        except Exception as error:
            self._link.fail(error)
        try:
            self._keep_house(self.session)
        finally:
            self._fill_or_fail()
            self.busy = False

    def acked(self, receipt: Any) -> None:
        self._acks_by_tick[-1] += 1
        if (receipt and receipt[0].acked(receipt[1])) or self._window_full:
            self.waiting = True

    def lost(self, suspect_message: bool) -> bool:
        """The session has ended. True if a message was found at fault, and parked."""
        session, self.session, self._clear = self.session, None, False
        soon = self.parking or uptime_ms() - self._link.online_ms < _SOON_MS
        try:
            if suspect_message and soon and session and session.inflight:
                return bool(self._guarded().suspect(len(session.inflight)))
        finally:
            self._rewind()
        return False

    def save(self) -> None:
        for each in self.stores + ([self.parking] if self.parking else []):
            each.save()
        store.hand_over("dropped", self.dropped())  # A wake without a network cannot report it.

    def _fill(self) -> None:
        session, self._clear = self.session, False
        self.waiting = session is not None
        if session is None:
            return
        if self._mislaid:  # Once all else is acknowledged, it alone goes again, and in its turn.
            if session.inflight:
                self.waiting = not session.flush()
                return
            self._rewind()
        for _ in range(_SENDS_PER_PASS):
            if session.room() == NO_ROOM and not session.flush():
                return
            if self.pace and self.pace.limit.wait_ms():
                break
            self.waiting = False  # First, so that an interrupt handler's message is not missed.
            for each in (self.parking,) if self.parking else self.stores:
                if self._take(each):
                    self.waiting = True
                    break
            if not self.waiting:
                break
        publishes = self.publishes
        ahead = publishes.next_index < publishes.journal.end or publishes.spacing
        self._clear = session.flush() and not (ahead or self.pace or self.parking)
        self._shortages = 0

    def _fill_or_fail(self) -> None:
        """A shortage is often over at the next tick, when more has gone to flash."""
        try:
            self._fill()
        except Exception as error:
            self.waiting, self._mislaid = False, True
            self._shortages += 1
            if not isinstance(error, MemoryError) or self._shortages > _KEPT_TICKS:
                self._shortages = 0
                self._link.fail(error)

    def _take(self, source: Any) -> bool:
        session: Any = self.session
        room = session.room()
        self._window_full = room <= 0
        message = source.next(room)
        if not message:
            return False
        session.publish(message, (source, source.token, ticks_ms()) if message[QOS] else None)
        if not message[QOS]:
            source.acked(source.token)
        if self.pace is not None:
            self.pace.limit.spend()
        return True

    def _keep_house(self, session: Session | None) -> None:
        for each in self.stores:
            each.tick(session is not None)
        self._acks_by_tick.pop(0)
        self._acks_by_tick.append(0)
        if session and session.inflight:
            self._watch(session)
        elif session:
            session.codec.shrink()
        if self.pace and self.pace.relax(session is not None):
            self.pace = None
            release("pace", self)
        if self.parking and self.parking.tick(session is not None):
            self.parking = None
            release("parking", self)

    def _watch(self, session: Session) -> None:
        """Each message has its own deadline, whatever else the broker acknowledges."""
        now = ticks_ms()
        for receipt in session.inflight.values():
            if ticks_diff(now, receipt[2]) > _LATE_MS:
                if self._paced().is_lost(session, receipt):
                    if self.pace.slow_down(session.inflight, self._acks_by_tick):
                        self._guarded().suspect(len(session.inflight))
                    session.forget_inflight()
                    self._rewind()
                return

    def _rewind(self) -> None:
        self._mislaid = True  # Should a shortage cut this short, `_fill` finishes it.
        for each in self.stores + ([self.parking] if self.parking else []):
            each.rewind()
        self._mislaid = False

    def _paced(self) -> Any:
        if not self.pace:
            hold("pace", self)
            from mqnode.send.pace import Pace

            self.pace = Pace(self._max_rate)
        return self.pace

    def _guarded(self) -> Any:
        if not self.parking:
            hold("parking", self)
            from mqnode.send.parking import Parking

            self.parking = Parking(self.stores, self.reporter, self.publishes)
        return self.parking
