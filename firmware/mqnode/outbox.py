"""Readings, in order, until the broker acknowledges them: the newest in RAM, the rest on flash.

Every reading has an index, which counts on across boots for as long as any are on flash.
"""

import os
from time import ticks_add, ticks_diff, ticks_ms

from micropython import const

from mqnode import carry
from mqnode.uptime import uptime_ms

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mqnode.clock import Clock
    from mqnode.gaps import Gaps
    from mqnode.session import Session
    from mqnode.settings import Settings
    from mqnode.spill import Spill

OFFLINE_BATCH_BYTES = const(1024)
_ONLINE_BATCH_BYTES = const(8192)  # Above a full window, so a healthy link never wears the flash.
MAX_RAM_BYTES = const(16384)
_MAX_READING_BYTES = const(6144)  # Saving or sending one takes several copies.
_OVERHEAD_BYTES = const(64)


class Outbox:
    def __init__(
        self, settings: "Settings", topic: bytes, boot: str, clock: "Clock", gaps: "Gaps"
    ) -> None:
        self.dropped: int = carry.get("dropped") or 0
        self.paused = False
        self.limits = settings["outbox"]
        self.folder = settings["data_dir"] + "/outbox"
        self.boot = boot
        self.fresh: list[tuple[int, int, str, int]] = []  # up, seq, data and QoS
        self.flying: list[int] = []
        self.fresh_bytes = self._seq = 0
        self.fresh_index = self.next_index = self.oldest_index = 0
        self._topic = topic
        self._clock = clock
        self._gaps = gaps
        self._flush_at = ticks_ms()
        self._spill: Spill | None = None
        try:
            if os.listdir(self.folder):
                self._flash().resume()
        except OSError:
            pass

    def __len__(self) -> int:
        return self.fresh_index + len(self.fresh) - self.oldest_index

    def add(self, data: str, qos: int) -> None:
        size = _size(data)
        if size > _MAX_READING_BYTES + _OVERHEAD_BYTES:
            raise ValueError("a reading has at most %d bytes" % _MAX_READING_BYTES)
        if not self.fresh:
            self._postpone_flush()
        self.fresh.append((uptime_ms(), self._seq, data, qos))
        self._seq += 1
        self.fresh_bytes += size

    def send_next(self, session: "Session") -> bool:
        index = self.next_index
        if index == self.fresh_index + len(self.fresh):
            return False
        # A reading waits a moment for the time server, rather than go out with no time.
        if self.paused or not (self._clock.settled and session.has_room(1)):
            return False
        if index < self.fresh_index:
            payload, qos = self._flash().read(index), 1
            if not payload:
                return True
        else:
            up_ms, number, data, qos = self.fresh[index - self.fresh_index]
            payload = envelope(self._clock.at(up_ms), up_ms, self.boot, number, data)
        self.flying.append(index)
        self.next_index += 1
        session.publish(self._topic, payload, qos, False, (self._acknowledged, index))
        return True

    def rewind(self) -> None:
        self.flying = []
        self.next_index = self.oldest_index

    def maintain(self, online: bool) -> None:
        """Move a batch to flash when it is large or old enough."""
        if self.fresh:
            batch_bytes = _ONLINE_BATCH_BYTES if online else OFFLINE_BATCH_BYTES
            if self._spill and self._spill.failed:
                batch_bytes = MAX_RAM_BYTES
            if self.fresh_bytes > batch_bytes or ticks_diff(ticks_ms(), self._flush_at) >= 0:
                self._postpone_flush()
                self._flash().make_room()

    def save(self) -> None:
        """Before a stop or sleep: RAM is about to be lost."""
        if self.fresh or self._spill:
            self._flash().save()

    def release(self) -> None:
        """Let go of all that is older than the oldest reading in flight."""
        self.oldest_index = oldest = self.flying[0] if self.flying else self.next_index
        if self._spill:
            self._spill.release(oldest)
        if oldest > self.fresh_index:
            self.forget_fresh(oldest - self.fresh_index)
            if self.fresh:
                self._postpone_flush(uptime_ms() - self.fresh[0][0])

    def forget_fresh(self, count: int) -> None:
        for _ in range(count):
            self.fresh_bytes -= _size(self.fresh.pop(0)[2])
        self.fresh_index += count

    def _acknowledged(self, index: int) -> None:
        if index in self.flying:  # Not if it was dropped meanwhile.
            self.flying.remove(index)
            self.release()

    def _flash(self) -> "Spill":
        if not self._spill:
            from mqnode import spill

            self._spill = spill.Spill(self, self._clock, self._gaps)
        return self._spill

    def _postpone_flush(self, age_ms: int = 0) -> None:
        self._flush_at = ticks_add(ticks_ms(), max(0, 1000 * self.limits["flush_s"] - age_ms))


def _size(data: str) -> int:
    return len(data.encode()) + _OVERHEAD_BYTES


def envelope(ts: int | None, up: object, boot: str, seq: object, data: str) -> bytes:
    form = '{"ts": %s, "up": %s, "boot": "%s", "seq": %s, "data": %s}'
    return (form % ("null" if ts is None else ts, up, boot, seq, data)).encode()
