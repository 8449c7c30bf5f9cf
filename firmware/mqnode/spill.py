"""Moves the outbox's readings to flash and back, and drops the oldest when there is no room.

Loaded only when readings have to wait.
"""

from time import ticks_us

from mqnode import log
from mqnode.outbox import MAX_RAM_BYTES, OFFLINE_BATCH_BYTES, envelope
from mqnode.spool import Spool

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mqnode.clock import Clock
    from mqnode.gaps import Gaps
    from mqnode.outbox import Outbox


class Spill:
    def __init__(self, outbox: "Outbox", clock: "Clock", gaps: "Gaps") -> None:
        self.failed = False
        self._outbox = outbox
        self._clock = clock
        self._gaps = gaps
        self._spool: Spool | None = None

    def resume(self) -> None:
        """Carry on with what earlier boots left."""
        outbox, spool = self._outbox, self._open_spool()
        outbox.oldest_index = outbox.next_index = spool.start
        outbox.fresh_index = spool.end

    def read(self, index: int) -> bytes | None:
        """The payload of a reading. None if it is damaged, and has been passed over."""
        started = ticks_us()
        found, record = self._open_spool().read(index)
        self._gaps.held("(flash)", started)
        if found != index:
            self._outbox.next_index = found
            self._count_dropped(found - index, "damaged on flash")
            self._outbox.release()
            return None
        stamp, up, boot, seq, data = record.split(" ", 4)
        return envelope(self._clock.file().resolve(stamp), up, boot, seq, data)

    def release(self, index: int) -> None:
        if self._spool and self._spool.segments:
            started = ticks_us()
            self._spool.release(index)
            self._gaps.held("(flash)", started)

    def make_room(self) -> None:
        outbox, started = self._outbox, ticks_us()
        while not self._write() and outbox.fresh_bytes > MAX_RAM_BYTES:
            if not self._drop_segment():
                while outbox.fresh_bytes > MAX_RAM_BYTES - OFFLINE_BATCH_BYTES:
                    self._drop_before(outbox.fresh_index + 1)
                break
        self._gaps.held("(flash)", started)

    def save(self) -> None:
        outbox = self._outbox
        if outbox.fresh and not self._write() and self._drop_segment():
            self._write()
        if outbox.fresh:
            self._count_dropped(len(outbox.fresh), "they could not be saved")
        if self._spool:
            self._spool.remember(outbox.oldest_index)

    def _write(self) -> bool:
        if not self._outbox.limits["max_bytes"]:
            self.failed = True
            return False
        try:
            self._append_fresh(self._open_spool())
        except OSError as error:
            if not self.failed:
                log.warn("cannot write the outbox to flash (%s); is it full?" % error)
            self.failed = True
        else:
            self.failed = False
        return not self.failed

    def _append_fresh(self, spool: Spool) -> None:
        outbox, stamp = self._outbox, self._clock.stamp
        while outbox.fresh:
            records = (
                "%s %d %s %d %s" % (stamp(up_ms), up_ms, outbox.boot, seq, data)
                for up_ms, seq, data, _ in outbox.fresh
            )
            outbox.forget_fresh(spool.append(outbox.fresh_index, records))
            while spool.is_over_limit():
                self._drop_segment()

    def _open_spool(self) -> Spool:
        if not self._spool:
            self._spool = Spool(self._outbox.folder, self._outbox.limits["max_bytes"])
        return self._spool

    def _drop_segment(self) -> bool:
        """False if there is none."""
        if not (self._spool and self._spool.segments):
            return False
        self._drop_before(self._spool.first_segment_end())
        return True

    def _drop_before(self, index: int) -> None:
        outbox = self._outbox
        self._count_dropped(index - outbox.oldest_index, "the outbox is full")
        outbox.flying = [each for each in outbox.flying if each >= index]
        outbox.next_index = max(outbox.next_index, index)
        outbox.release()

    def _count_dropped(self, count: int, reason: str) -> None:
        self._outbox.dropped += count
        if log.due(reason):
            log.warn(
                "dropped %d of the oldest readings, %d in all: %s"
                % (count, self._outbox.dropped, reason)
            )
