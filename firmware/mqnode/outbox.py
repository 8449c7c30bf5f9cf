"""Readings, in order, until the broker acknowledges them: the newest in RAM, the rest on flash.

Every reading has an index, which counts on across boots for as long as any are on flash.
"""

import os
from time import ticks_add, ticks_diff, ticks_ms, ticks_us

from micropython import const

from mqnode import carry, log
from mqnode.uptime import uptime_ms

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mqnode.clock import Clock
    from mqnode.gaps import Gaps
    from mqnode.session import Session
    from mqnode.settings import Settings
    from mqnode.spool import Spool

_OFFLINE_BATCH_BYTES = const(1024)
_ONLINE_BATCH_BYTES = const(8192)  # Above a full window, so a healthy link never wears the flash.
MAX_RAM_BYTES = const(16384)
_OVERHEAD_BYTES = const(64)


class Outbox:
    def __init__(
        self, settings: "Settings", topic: bytes, boot: str, clock: "Clock", gaps: "Gaps"
    ) -> None:
        self.dropped: int = carry.get("dropped") or 0
        self.paused = False
        self._limits = settings["outbox"]
        self._folder = settings["data_dir"] + "/outbox"
        self._topic = topic
        self._boot = boot
        self._clock = clock
        self._gaps = gaps
        self._fresh: list[tuple[int, int, str, int]] = []  # up, seq, data and QoS
        self._flying: list[int] = []
        self._fresh_bytes = self._seq = 0
        self._fresh_index = self._next_index = self._oldest_index = 0
        self._flush_at = ticks_ms()
        self._flash_failed = False
        self._spool: Spool | None = None
        try:
            if os.listdir(self._folder):
                spool = self._open_spool()
                self._oldest_index = self._next_index = spool.start
                self._fresh_index = spool.end
        except OSError:
            pass

    def __len__(self) -> int:
        return self._fresh_index + len(self._fresh) - self._oldest_index

    def add(self, data: str, qos: int) -> None:
        size = _size(data)
        if size > MAX_RAM_BYTES:
            raise ValueError("a reading has at most %d bytes" % (MAX_RAM_BYTES - _OVERHEAD_BYTES))
        if not self._fresh:
            self._postpone_flush()
        self._fresh.append((uptime_ms(), self._seq, data, qos))
        self._seq += 1
        self._fresh_bytes += size

    def send_next(self, session: "Session") -> bool:
        index = self._next_index
        if index == self._fresh_index + len(self._fresh):
            return False
        # A reading waits a moment for the time server, rather than go out with no time.
        if self.paused or not (self._clock.settled and session.has_room(1)):
            return False
        if self._spool and index < self._fresh_index:
            started = ticks_us()
            found, record = self._spool.read(index)
            self._gaps.held("(flash)", started)
            if found != index:
                self._next_index = found
                self._count_dropped(found - index, "damaged on flash")
                self._release()
                return True
            stamp, up, boot, seq, data = record.split(" ", 4)
            payload, qos = _payload(self._clock.resolve(stamp), up, boot, seq, data), 1
        else:
            up_ms, number, data, qos = self._fresh[index - self._fresh_index]
            payload = _payload(self._clock.at(up_ms), up_ms, self._boot, number, data)
        self._flying.append(index)
        self._next_index += 1
        session.publish(self._topic, payload, qos, False, (self._acknowledged, index))
        return True

    def rewind(self) -> None:
        self._flying = []
        self._next_index = self._oldest_index

    def maintain(self, online: bool) -> None:
        """Move a batch to flash when it is large or old enough."""
        batch_bytes = _ONLINE_BATCH_BYTES if online else _OFFLINE_BATCH_BYTES
        if self._fresh and (
            self._fresh_bytes > (MAX_RAM_BYTES if self._flash_failed else batch_bytes)
            or ticks_diff(ticks_ms(), self._flush_at) >= 0
        ):
            self._spill()

    def save(self) -> None:
        """Before a stop or sleep: RAM is about to be lost."""
        if self._fresh and not self._write() and self._spool and self._spool.segments:
            self._drop_segment(self._spool)
            self._write()
        if self._fresh:
            self._count_dropped(len(self._fresh), "they could not be saved")
        carry.put("dropped", self.dropped)  # A wake without a network cannot report it.
        if self._spool:
            self._spool.remember(self._oldest_index)

    def _spill(self) -> None:
        started = ticks_us()
        self._postpone_flush()
        while not self._write() and self._fresh_bytes > MAX_RAM_BYTES:
            if not (self._spool and self._spool.segments):
                while self._fresh_bytes > MAX_RAM_BYTES - _OFFLINE_BATCH_BYTES:
                    self._drop_before(self._fresh_index + 1)
                break
            self._drop_segment(self._spool)
        self._gaps.held("(flash)", started)

    def _write(self) -> bool:
        if not self._limits["max_bytes"]:
            self._flash_failed = True
            return False
        stamp, boot = self._clock.stamp, self._boot
        try:
            spool = self._spool or self._open_spool()
            while self._fresh:
                batch = self._fresh[:16]
                records = ["%s %d %s %d %s" % (stamp(u), u, boot, n, d) for u, n, d, _ in batch]
                self._forget_fresh(spool.append(self._fresh_index, records))
                while spool.is_over_limit():
                    self._drop_segment(spool)
        except OSError as error:
            if not self._flash_failed:
                log.warn("cannot write the outbox to flash (%s); is it full?" % error)
            self._flash_failed = True
        else:
            self._flash_failed = False
        return not self._flash_failed

    def _open_spool(self) -> "Spool":
        from mqnode.spool import Spool

        self._spool = Spool(self._folder, self._limits["max_bytes"])
        return self._spool

    def _acknowledged(self, index: int) -> None:
        if index in self._flying:  # Not if it was dropped meanwhile.
            self._flying.remove(index)
            self._release()

    def _drop_segment(self, spool: "Spool") -> None:
        self._drop_before(spool.first_segment_end())

    def _drop_before(self, index: int) -> None:
        self._count_dropped(index - self._oldest_index, "the outbox is full")
        self._flying = [each for each in self._flying if each >= index]
        self._next_index = max(self._next_index, index)
        self._release()

    def _count_dropped(self, count: int, reason: str) -> None:
        self.dropped += count
        if log.due(reason):
            log.warn(
                "dropped %d of the oldest readings, %d in all: %s" % (count, self.dropped, reason)
            )

    def _release(self) -> None:
        self._oldest_index = oldest = self._flying[0] if self._flying else self._next_index
        if self._spool and self._spool.segments:
            started = ticks_us()
            self._spool.release(oldest)
            self._gaps.held("(flash)", started)
        if oldest > self._fresh_index:
            self._forget_fresh(oldest - self._fresh_index)
            if self._fresh:
                self._postpone_flush(uptime_ms() - self._fresh[0][0])

    def _forget_fresh(self, count: int) -> None:
        for _ in range(count):
            self._fresh_bytes -= _size(self._fresh.pop(0)[2])
        self._fresh_index += count

    def _postpone_flush(self, age_ms: int = 0) -> None:
        self._flush_at = ticks_add(ticks_ms(), max(0, 1000 * self._limits["flush_s"] - age_ms))


def _size(data: str) -> int:
    return len(data.encode()) + _OVERHEAD_BYTES


def _payload(ts: int | None, up: object, boot: str, seq: object, data: str) -> bytes:
    form = '{"ts": %s, "up": %s, "boot": "%s", "seq": %s, "data": %s}'
    return (form % ("null" if ts is None else ts, up, boot, seq, data)).encode()
