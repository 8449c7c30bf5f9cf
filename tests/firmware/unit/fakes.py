"""An ESP32's clock and RTC that move only when a test says so. Import it before mqnode."""

import gc
import sys
import time as real_time

PERIOD = 1 << 30
EPOCH_S = 946_684_800


class Time:
    now_us = (PERIOD - 5000) * 1000  # Both tick counters wrap five seconds in.
    rtc_lead_us = 0
    epoch_s = EPOCH_S

    def __init__(self):
        # `from time import` takes a method only if it is a plain attribute.
        for name in ("ticks_ms", "ticks_us", "ticks_diff", "ticks_add", "sleep_ms"):
            setattr(self, name, getattr(self, name))

    def ticks_ms(self):
        return self.now_us // 1000 % PERIOD

    def ticks_us(self):
        return self.now_us % PERIOD

    def ticks_diff(self, end, start):
        return (end - start + PERIOD // 2) % PERIOD - PERIOD // 2

    def ticks_add(self, ticks, delta):
        if not -PERIOD // 2 < delta < PERIOD // 2:
            raise OverflowError("ticks interval overflow")
        return (ticks + delta) % PERIOD

    def sleep_ms(self, ms):
        self.now_us += ms * 1000

    def time_ns(self):
        return (self.now_us + self.rtc_lead_us) * 1000

    def gmtime(self, seconds):
        return real_time.gmtime(seconds + self.epoch_s)[:8]


class Machine:
    PWRON_RESET, HARD_RESET, WDT_RESET, DEEPSLEEP_RESET = 1, 2, 3, 4
    cause = PWRON_RESET
    kept = b""

    def reset_cause(self):
        return self.cause

    def idle(self):
        pass

    def unique_id(self):
        return b"\x24\x0a\xc4\x01\x02\x03"

    def RTC(self):  # noqa: N802
        return self

    def memory(self, content=None):
        self.kept = self.kept if content is None else content
        return self.kept

    def datetime(self, fields):
        year, month, day, _, hour, minute, second, us = fields
        # Days from the civil date; the unix port's mktime would use the local time zone.
        year, month = divmod(year * 12 + month - 3, 12)
        days = year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day
        seconds = (((days - 719_469) * 24 + hour) * 60 + minute) * 60 + second - time.epoch_s
        time.rtc_lead_us = seconds * 1_000_000 + us - time.now_us


time = sys.modules["time"] = Time()
machine = sys.modules["machine"] = Machine()
advance = time.sleep_ms


def reboot(cause):
    from mqnode.base import loader, log, store, uptime

    machine.cause = cause
    if cause == machine.PWRON_RESET:
        time.rtc_lead_us = -time.now_us
    # A real reset clears the modules' RAM.
    store._remembered, store._is_ending = None, False  # noqa: SLF001
    loader._holds.clear()  # noqa: SLF001
    uptime._tick, uptime._total_ms = time.ticks_ms(), 0  # noqa: SLF001
    log.recent.clear()
    log._last_ms.clear()  # noqa: SLF001


def settings(**changes):
    from mqnode.base.settings import complete

    given = {"broker": {}, "time": {"server": ""}}
    given.update(changes)
    given["broker"]["host"] = "127.0.0.1"
    return complete(given)


def context(boot="0" * 16, **changes):
    from mqnode.timing import Context

    return Context(settings(**changes), boot)


def message(topic, payload, qos=0, retain=False):
    return topic, payload, qos, retain, 0, 0, None


def heap_bytes():
    gc.collect()
    return gc.mem_alloc()


def warnings():
    from mqnode.base import log

    return " | ".join(text for _, _, text in log.recent)


def raises(kind, words, function, *arguments):
    try:
        function(*arguments)
    except kind as error:
        return words in str(error)
    return False


def publish_packet(topic, payload, packet_id=0, retain=False):
    """An encoder that shares nothing with umqtt."""
    body = len(topic).to_bytes(2, "big") + topic
    body += (packet_id.to_bytes(2, "big") if packet_id else b"") + payload
    header, length = [0x30 | (2 if packet_id else 0) | retain], len(body)
    while length > 127:
        header.append(length % 128 + 128)
        length //= 128
    return bytes(header + [length]) + body


class Wire:
    """A socket, and the poller that watches it."""

    def __init__(self):
        self.incoming, self.writes, self.room = b"", [], 1 << 20

    def readinto(self, buffer):
        piece, self.incoming = self.incoming[: len(buffer)], self.incoming[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece) or None

    def recv(self, size):
        buffer = bytearray(size)
        count = self.readinto(buffer)
        if not count:
            raise OSError(11)
        return bytes(buffer[:count])

    def write(self, data):
        piece = bytes(data[: self.room])
        self.room -= len(piece)
        self.writes.append(piece)
        return len(piece) or None

    def modify(self, stream, mask):
        self.mask = mask
