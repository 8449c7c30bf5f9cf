"""Lets the board live hours in seconds, from when the host asks until the next reset.

Its clock then counts its processor time and the waits that it skips, so a busy host makes no
stall. The broker seems to answer at once: a write returns only when all that it owes has come.
Threads take turns: a wait is skipped once all of them wait, by the one that is due first. Where
too little is waited for, the host has the milliseconds *leap* whenever a socket is found empty;
the microseconds, which time gaps, do not.
"""

import _thread
import select
import struct
import sys
import time

from micropython import const

from standin import Any, clock, host, layout, packets, preempt, socket, tls, waiting
from standin.host import chip, libc

_PROCESSOR_CLOCK = 12 if sys.platform == "darwin" else 2
_PEEK = const(2)
_ANSWER_MS = const(1000)
_LONGEST_SKIP_MS = const(60_000)
_STUCK_MS = const(1000)  # A thread that has not waited for so long may be held by a lock.
_NEVER_US = 1 << 61
# The answer's first byte, for CONNECT, QoS 1 and 2, PUBREL, SUBSCRIBE, UNSUBSCRIBE and PINGREQ.
_ANSWERS = {0x10: 0x20, 0x32: 0x40, 0x34: 0x50, 0x62: 0x70, 0x82: 0x90, 0xA2: 0xB0, 0xC0: 0xD0}
_PUBLISH = const(3)
_TLS_HANDSHAKE, _LEAST_TLS_OVERHEAD = b"\x16\x03", 21

_unix: Any = time
_gettime, _recv = libc.func("i", "clock_gettime", "ip"), libc.func("l", "recv", "ipLi")
_set_option = libc.func("i", "setsockopt", "iiipi")
_plain: Any = socket.socket
_plain_read, _plain_sendto = _plain._read_some, _plain.sendto
_timespec, _unread = bytearray(16), bytearray(4096)
_lead_us = _leapt_us = 0
_NOTHING = select.poll()
# By thread: the tick at which its wait ends, or else 0 and the real time since which it has run.
_threads: "dict[int, tuple[int, int]]" = {}
_silent: "set[str | bytes]" = set()  # Topics, and datagrams' peers, that were awaited in vain.


def _processor_us() -> int:
    _gettime(_PROCESSOR_CLOCK, _timespec)
    seconds, nanoseconds = struct.unpack("ll", _timespec)
    return seconds * 1_000_000 + nanoseconds // 1000  # type: ignore[no-any-return]


def _ticks_us() -> int:
    return _processor_us() + _lead_us


def _ticks_ms() -> int:
    return (_processor_us() + _lead_us + _leapt_us) // 1000


def start() -> None:
    global _lead_us
    if waiting.skip:
        return
    _lead_us = _unix.ticks_us() - _processor_us()
    wall_ns = _unix.time_ns() - _unix.ticks_ms() * 1_000_000
    clock.ticks_us, clock.ticks_ms, clock.sleep_us = _ticks_us, _ticks_ms, _sleep_us
    clock.time_ns = lambda: wall_ns + _ticks_ms() * 1_000_000
    waiting.skip, preempt.thread_ended = _skip_wait, lambda: _note_thread(_NEVER_US)
    _plain._read_some, _plain.sendto = _read, _send_datagram
    for kind in (_plain, tls.Socket):
        kind._write_some = _answered(kind._write_some)  # type: ignore[method-assign]
    _note_thread(0)
    _unix.sleep_ms(3 * waiting.THREAD_WAIT_MS)  # Until the other threads have come to wait here.


def _skip(duration_us: int) -> None:
    global _lead_us
    _lead_us += duration_us
    chip.watchdog_fed_ms = (chip.watchdog_fed_ms - duration_us // 1000) & layout.TICKS_MASK
    chip.skipped_ms += duration_us // 1000
    if 0 < chip.watchdog_ms < (host.real_ms() - chip.watchdog_fed_ms) & layout.TICKS_MASK:
        host.tell(layout.WATCHDOG_SET)
        _unix.sleep_ms(_ANSWER_MS)  # Until the host has reset the board.


def _skip_wait(waiter: Any, timeout_ms: int) -> Any:
    """As `waiter.ipoll`. Past the host's limit, a wait is real."""
    global _lead_us
    ready = waiter.poll(0)
    if ready or not timeout_ms:
        return ready
    left_us = _await_turn(waiting.sooner(timeout_ms, _LONGEST_SKIP_MS) * 1000, waiter)
    if chip.skipped_ms < chip.skip_until_ms:
        _skip(left_us)
        return ready
    started_us = _unix.ticks_us()
    ready = waiter.poll(min(left_us // 1000 + 1, waiting.THREAD_WAIT_MS))
    _lead_us += min(_unix.ticks_us() - started_us, left_us)
    return ready


def _sleep_us(duration_us: int) -> None:
    _skip(_await_turn(duration_us, _NOTHING))


def _await_turn(duration_us: int, waiter: Any) -> int:
    """Returns how much of the wait this thread may then skip."""
    own = _thread.get_ident()
    if len(_threads) == 1 and own in _threads:
        return duration_us
    due_us, nap_us = _ticks_us() + duration_us, 20
    _note_thread(due_us)
    try:
        while due_us > _ticks_us() and not waiter.poll(0):
            stuck_ms = _unix.ticks_ms() - _STUCK_MS
            others = [(due, each) for each, (due, ran) in _threads.items() if due or ran > stuck_ms]
            if min(others) == (due_us, own):
                return max(due_us - _ticks_us(), 0)
            _unix.sleep_us(nap_us := min(2 * nap_us, 2000))
        return 0
    finally:
        _note_thread(0)


def _note_thread(due_us: int) -> None:
    global _threads
    own, state = _thread.get_ident(), (due_us, _unix.ticks_ms())
    while own not in _threads:  # Without a GIL, a dictionary must not grow while it is read.
        _threads = _threads | {own: state}
    _threads[own] = state


def _read(stream: Any, buffer: Any, size: int) -> "int | None":
    global _leapt_us
    if stream.shakes_hands:  # It reads only when it is the server's turn.
        stream.shakes_hands = _await_more(stream.fd, 0, 1)
    count: int | None = _plain_read(stream, buffer, size)
    if count is None and stream._is_stream:
        chip.looks += 1
        leap_ms = chip.leap_ms if chip.skipped_ms < chip.skip_until_ms else 0
        _leapt_us += leap_ms * 1000
        chip.skipped_ms += leap_ms
    return count


def _answered(write: Any) -> Any:
    """A write that returns once the other end has answered, if it is to."""

    def write_and_wait(stream: Any, data: Any, start: int, size: int) -> "int | None":
        fd = stream.transport.fd if stream.transport else -1
        _set_option(fd, 6, 1, b"\1\1\1\1", 4)  # TCP_NODELAY, or pieces would take 40 ms.
        unread = {each: max(_peek(each), 0) for each in [fd] + list(socket._open)}
        stream.packets.written = []
        count: int | None = write(stream, data, start, size)
        if stream.transport and not stream.transport._is_stream:
            _await_datagram(fd, "connected")
        elif not count:  # A full buffer must not look like a stall.
            _await_more(fd, unread[fd], 1, limit_ms=1)
        elif stream.packets.written:
            _await_broker(stream, fd, unread)
        elif not stream.packets.version:
            stream.shakes_hands = bytes(memoryview(data)[:2]) == _TLS_HANDSHAKE
        return count

    return write_and_wait


def _await_broker(stream: Any, fd: int, unread: "dict[int, int]") -> None:
    """Also for a message to itself, by which many an app checks its link."""
    owed, is_plain = {fd: 0}, stream is stream.transport
    for first, body in stream.packets.written:
        if answer := _ANSWERS.get(first & 0xF6):  # Whether repeated or retained.
            owed[fd] += 2
            sign = _holds(bytes([answer]) * is_plain) if is_plain or first != 0x10 else _no_ticket
            _await_more(fd, unread[fd], owed[fd], sign)
        topic = packets.text_at(body, 0) if first >> 4 == _PUBLISH else b""
        if topic and topic not in _silent and (back := packets.subscriber(topic)) in unread:
            owed[back] = owed.get(back, 0) + 4 + len(topic) + _LEAST_TLS_OVERHEAD * (not is_plain)
            if not _await_more(back, unread[back], owed[back], _holds(topic * is_plain)):
                _silent.add(topic)  # The broker's rules deny it.


def _holds(text: bytes) -> Any:
    return lambda came: text in came


def _no_ticket(came: bytes) -> bool:
    """TLS 1.3 sends session tickets before the CONNACK. Their records have over 127 bytes."""
    return any(b"" < record < b"\x80" for record in came.split(b"\x17\3\3\0")[1:])


def _send_datagram(stream: Any, data: Any, address: object) -> int:
    count: int = _plain_sendto(stream, data, address)
    _await_datagram(stream.fd, repr(address))
    return count


def _await_datagram(fd: int, peer: str) -> None:
    if peer not in _silent and not _await_more(fd, 0, 1, limit_ms=_ANSWER_MS):
        _silent.add(peer)


def _peek(fd: int) -> int:
    return _recv(fd, _unread, len(_unread), _PEEK)  # type: ignore[no-any-return]


def _await_more(fd: int, unread: int, more: int, sign: Any = bool, limit_ms: int = 5000) -> bool:
    """It takes none of the board's time. Returns False if it has waited in vain."""
    global _lead_us
    before_us, end_ms, came = _processor_us(), _unix.ticks_ms() + limit_ms, False
    now_ms, fed_ago_ms = 0, host.real_ms() - chip.watchdog_fed_ms
    while not came and now_ms <= end_ms:
        now_ms = _unix.ticks_ms()  # Before the look, since this process too may be held up.
        chip.watchdog_fed_ms = (now_ms - fed_ago_ms) & layout.TICKS_MASK
        is_there = (count := _peek(fd)) >= unread + more and sign(bytes(_unread[unread:count]))
        if not (came := is_there or count in (0, len(_unread))):  # Closed, or too far behind.
            _note_thread(0)
            _unix.sleep_us(20)
    _lead_us -= _processor_us() - before_us
    return came
