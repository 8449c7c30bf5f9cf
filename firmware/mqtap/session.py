"""One connection of the app's. It sees each packet come in, and takes out the rig's own."""

import errno
from _thread import allocate_lock, get_ident
from time import sleep_ms, ticks_diff, ticks_ms, ticks_us

from mqtap import packets, probes, rig, wifi
from mqtap.base import Any, const
from mqtap.gaps import LISTENING, OTHER_SOCKET, TAP, gaps
from mqtap.outgoing import Outgoing
from mqtap.packets import CONNACK, PUBACK, PUBLISH, SUBACK
from mqtap.wire import Wire

_OWN_ID = const(0xFFFF)  # For the tap's packets; apps count up from 1.
_WRITING = "socket write"

_leader: "Session | None" = None


class Session:
    def __init__(self, wire: "Wire", named: str) -> None:
        """`named` is the address that the app meant."""
        settings = rig.settings
        self.wire = wire
        self.leads = False  # Of several connections, one is measured.
        self._mount: bytes = settings["tap"]["mount"].encode()
        self._probe = ("%s/%s/probe/" % (settings["prefix"], settings["id"])).encode()
        self._out = Outgoing(self._mount, named)
        self._in = b""
        self._to_hand_over = 0  # Of the packet that the app is reading.
        self._ended: Any = None  # No bytes after the broker has closed, or the error.
        self._online = self._subscribed = self._app_subscribed = self._gave_message = False
        self._own_acks = 0  # That are still to come. Any other with the tap's id is the app's.
        self._own: list[bytes] = []  # The tap's writes, which wait for a gap between the app's.
        self._lock, self._writer = allocate_lock(), 0

    def write(self, data: bytes, timeout_s: "float | None") -> "int | None":
        before = gaps.switch(_WRITING)
        try:
            if not self._flush(timeout_s):
                return None
            self._send(data)
            self._flush(timeout_s)
            return len(data)
        finally:
            gaps.switch(before)

    def ready(self) -> bool:
        """Whether the app has something to read: bytes, the end of the stream or an error."""
        if self._to_hand_over:
            return bool(self._in) or self._receive() or self._ended is not None
        before = gaps.look() if self.leads else gaps.switch(TAP)
        try:
            if self._gave_message:
                self._gave_message = False
                probes.note_return()
            return self._next_packet() or self._ended is not None
        except OSError:  # From a write, and kept in `_ended`.
            return True
        finally:
            gaps.leave(before)

    def take(self, size: int) -> "bytes | None":
        if not self.ready():
            return None
        size = min(size, self._to_hand_over, len(self._in))
        data, self._in = self._in[:size], self._in[size:]
        self._to_hand_over -= size
        if not size and isinstance(self._ended, OSError):
            raise OSError(*self._ended.args)
        return data or self._ended  # None if a callback was first.

    def wait(self, timeout_s: "float | None") -> None:
        """Block, as the app has asked to, until more arrives."""
        self._flush(timeout_s)
        idle = LISTENING if self.leads else OTHER_SOCKET
        before = gaps.switch("socket read" if self._to_hand_over else TAP if self._in else idle)
        try:
            self._keep(self.wire.await_byte(timeout_s, lambda: gaps.switch(TAP)))
        except OSError as error:
            if error.errno != errno.ETIMEDOUT:
                self.end(error)
            raise
        finally:
            gaps.leave(before)

    def close(self) -> None:
        self.end(OSError(errno.EBADF))
        self._in, self._to_hand_over = b"", 0
        self.wire.close()

    def _send(self, data: bytes = b"") -> None:
        """Queue one write of the app's, and the tap's own once the app is between packets."""
        nested = self._writer == get_ident()  # A timer's callback publishes while we are here.
        if not nested:
            self._lock.acquire()
            self._writer = get_ident()
        try:
            if data:
                self.wire.pending += self._out.feed(data)
            if self._own and self._out.between_packets():
                self.wire.pending += self._own
                self._own = []
            if not nested:
                self.wire.flush()
        except OSError as error:
            self.end(error)
            raise
        finally:
            if not nested:
                self._writer = 0
                self._lock.release()

    def _flush(self, timeout_s: "float | None") -> bool:
        started = ticks_ms()
        while self.wire.pending and self._writer != get_ident():
            self._send()
            if self.wire.pending:
                if timeout_s == 0:
                    return False
                if timeout_s and ticks_diff(ticks_ms(), started) > timeout_s * 1000:
                    raise OSError(errno.ETIMEDOUT)
                sleep_ms(1)
        return True

    def _receive(self) -> bool:
        try:
            return self._ended is None and self._keep(self.wire.receive())
        except OSError as error:
            self.end(error)
            return False

    def _keep(self, data: "bytes | None") -> bool:
        if data:
            self._in += data
        elif data is not None:
            self.end(data)
        return bool(data)

    def end(self, reason: object) -> None:
        self._ended = reason
        if self._online and self.leads:
            rig.say("closed")
        self._online = False

    def _next_packet(self) -> bool:
        """Answer the probes at the front of the stream. True if a packet for the app follows."""
        answers = b""
        while not self._to_hand_over and (self._in or self._receive()):
            start, end = packets.span(self._in)
            own = self._is_own(start, end)
            if own is None or (own and len(self._in) < end):
                if not self._receive():
                    break
            elif own:
                answers += self._answer(self._in[0], self._in[start:end])
                self._in = self._in[end:]
            else:
                self._hand_over(start, end)
        idle = self.leads and self._online and not (self._to_hand_over or self._out.subscribing)
        if idle and not self._subscribed and rig.settings["tap"]["probes"]:
            answers += self._subscription()  # Only now, so that it delays no phase of the connect.
        if answers:
            self._own.append(answers)  # In one write, or the second would wait for an ACK.
        if self._own or self.wire.pending:
            self._send()
        if self.leads and probes.at_look:
            probes.at_look[0]()
        return bool(self._to_hand_over)

    def _is_own(self, start: int, end: int) -> "bool | None":
        """None while too little of the packet has come to tell."""
        data, kind, probe = self._in, self._in[0] >> 4, self._probe
        if not end or len(data) < min(end, start + 2 + len(probe)):
            return None
        if kind == PUBLISH:
            return data.startswith(probe, start + 2)
        awaited = self._own_acks > 0 and kind in (PUBACK, SUBACK)
        return awaited and packets.word_at(data, start) == _OWN_ID

    def _hand_over(self, start: int, end: int) -> None:
        data, kind, mount = self._in, self._in[0] >> 4, self._mount
        self._to_hand_over = end
        if kind == PUBLISH:
            self._gave_message = self.leads
            if mount and data.startswith(mount, start + 2):
                head = packets.header(data[0], end - start - len(mount))
                length = packets.word(packets.word_at(data, start) - len(mount))
                self._in = head + length + data[start + 2 + len(mount) :]
                self._to_hand_over = len(head) + end - start - len(mount)
        elif kind == CONNACK:
            self._connected(data[start + 1], bool(data[start] & 1))
        elif kind == SUBACK and packets.word_at(data, start) in self._out.subscribing:
            begun_at, filters = self._out.subscribing.pop(packets.word_at(data, start))
            self._app_subscribed = True
            self._lead()
            rig.say("subscribed", filters=filters, ms=ticks_diff(ticks_us(), begun_at) / 1000)
        elif kind == PUBACK and self._out.publishing:
            probes.note_puback(ticks_diff(ticks_us(), self._out.publishing.pop(0)))

    def _connected(self, refusal: int, resumed: bool) -> None:
        self.wire.lap("mqtt")
        if refusal:
            rig.say("refused", code=refusal)
            return
        self._online, self._out.facts["resumed"] = True, resumed
        other = _leader
        # A second connection, which only publishes, leaves the lead to the one that listens.
        listens = other and other._online and other._app_subscribed
        if not (other and listens) or other._out.client == self._out.client:
            self._lead()

    def _lead(self) -> None:
        global _leader
        if self.leads:
            return
        if _leader:
            _leader.leads = False
        _leader, self.leads, wire = self, True, self.wire
        facts = dict(self._out.facts, power_save=wifi.saves_power())
        rig.say("online", times=wire.times, tls=wire.wrapped, nodelay=wire.nodelay, **facts)

    def _subscription(self) -> bytes:
        self._subscribed = True
        self._own_acks += 1
        rig.say("listening")
        wanted = packets.text(self._probe + b"in/+") + b"\x01"
        return packets.packet(0x82, packets.word(_OWN_ID) + self._no_properties() + wanted)

    def _answer(self, first: int, body: bytes) -> bytes:
        if first >> 4 != PUBLISH:
            self._own_acks -= 1
            return b""
        fields, qos = packets.Fields(body, self._out.version), first >> 1 & 1
        name = fields.text()[len(self._probe) :]
        receipt = packets.packet(0x40, fields.take(2)) if qos else b""
        fields.properties()
        asked = self.leads and name[:3] == b"in/" and rig.settings["tap"]["probes"]
        if self._out.is_overdue():
            probes.habits["mute"] = True
        answer = probes.answer(name[3:].decode(), fields.rest) if asked else None
        if answer is None:  # Such as the tap's own words, if the app subscribes to everything.
            return receipt
        head = packets.text(self._probe + b"out/" + name[3:]) + packets.word(_OWN_ID) * qos
        reply = packets.packet(0x30 | qos << 1, head + self._no_properties() + answer)
        self._own_acks += qos
        if name == b"in/twice":  # In two writes, to show whether Nagle's algorithm holds one back.
            self._own_acks += qos
            self._own.append(reply)
        return receipt + reply

    def _no_properties(self) -> bytes:
        return b"\0" * (self._out.version == 5)
