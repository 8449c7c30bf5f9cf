"""The tap's framing, wherever the stream is cut, against packets that are spelled out here."""

import random
import socket
import sys


class Network:
    STA_IF = 0
    WLAN = object


class Sockets:
    """Its resolver answers with what it was asked."""

    def __getattr__(self, name):
        return getattr(socket, name)

    def getaddrinfo(self, host, port):
        return host


sys.modules.setdefault("network", Network)
sys.modules["socket"] = Sockets()

from mqtap import rig, session, sockets, wifi  # noqa: E402
from mqtap.wire import Wire as RealWire  # noqa: E402

rig.say = lambda event, **facts: None
wifi.saves_power = lambda: False
PROBE = b"p/n/probe/"


def packet(first, body):
    size, length = len(body), b""
    while size > 127:
        length, size = length + bytes([size % 128 + 128]), size // 128
    return bytes([first]) + length + bytes([size]) + body


def text(value):
    return bytes([len(value) // 256, len(value) % 256]) + value


def publish(topic, payload, qos=0, number=b"\0\7"):
    return packet(0x30 + 2 * qos, text(topic) + (number if qos else b"") + payload)


def connect(client_id, mount=b""):
    return packet(0x10, b"\0\4MQTT\4\6\0\x1e" + text(client_id) + text(mount + b"w") + text(b"x"))


def cut(data, longest):
    pieces, at = [], 0
    while at < len(data):
        pieces.append(data[at : at + random.randint(1, longest)])
        at += len(pieces[-1])
    return pieces


class Wire:
    """None among `arriving` is a read that finds nothing."""

    wrapped = nodelay = False
    times = None

    def __init__(self):
        self.pending, self.arriving, self.sent = [], [], b""

    def lap(self, phase):
        pass

    def flush(self):
        self.sent += b"".join(self.pending)
        self.pending.clear()

    def receive(self):
        return self.arriving.pop(0) if self.arriving else None


def connected(mount, probes=True):
    rig.settings.update(
        id="n",
        prefix="p",
        tap={"mount": mount.decode(), "probes": probes},
        broker={"username": None, "password": None},
    )
    wire, sock = Wire(), sockets.Socket()
    sock.setblocking(False)
    sock.close()
    sock.session = session.Session(wire, "broker:1883")
    for piece in cut(connect(b"app"), 5):
        sock.write(piece)
    assert wire.sent == connect(b"n" if mount else b"app", mount)
    wire.arriving.append(b"\x20\2\0\0")
    assert (sock.read(4), sock.read(1)) == (b"\x20\2\0\0", None)
    wire.sent = b""
    return wire, sock


def traffic(mount, sizes):
    """Lengths lie about the points at which the length field grows, with and without a mount."""
    stream = [b"\xd0\0", b"\x50\2\0\7", b"\x62\2\0\7", b"\x70\2\0\7", b"\x40\2\0\1"]
    for size in sizes:
        stream.append(
            publish(mount + b"t", bytes(range(256)) * (size // 256) + b"x" * (size % 256))
        )
        stream.append(publish(mount + b"t/2", b"\x30" * size, 2))
    return stream


def rounds():
    for mount in (b"", b"p/n/app/"):
        for longest in (1, 3, 30, 256):
            yield mount, longest, (0, 1, random.randint(110, 128), 124, 125)
        yield mount, 256, (16_376,)


def test_the_app_reads_its_own_bytes_and_each_probe_is_answered_once():
    for mount, longest, sizes in rounds():
        wire, sock = connected(mount)
        stream, tokens = b"\x90\3\xff\xff\1", []
        for each in traffic(mount, sizes):
            tokens.append(b"<%d>" % len(tokens))
            stream += publish(PROBE + b"in/echo", tokens[-1], random.getrandbits(1)) + each
        for piece in cut(stream, longest):
            wire.arriving += [piece] + [None] * random.getrandbits(1)
        got = b""
        while (data := sock.read(random.choice((1, 2, 50, 20_000)))) or wire.arriving:
            got += data or b""
        assert got == b"".join(traffic(b"", sizes)), (mount, longest)
        assert [wire.sent.count(token) for token in tokens] == [1] * len(tokens)


def test_the_broker_gets_whole_packets_with_the_answers_between_them():
    for mount, longest, sizes in rounds():
        wire, sock = connected(mount)
        pieces = cut(b"".join(traffic(b"", sizes)) + packet(0x82, b"\0\1\0\1t\2"), longest)
        for piece in pieces:
            assert sock.write(bytearray(b"--" + piece), 2, len(piece)) == len(piece)
            wire.arriving.append(publish(PROBE + b"in/echo", b"?"))
            assert sock.read(1) is None
        own, answers, at = [], 0, 0
        while at < len(wire.sent):
            start, end = session.packets.span(wire.sent, at + 1)
            if wire.sent.startswith(PROBE + b"out/echo", start + 2):
                answers += 1
            else:
                own.append(wire.sent[at:end])
            at = end
        subscribe = packet(0x82, b"\0\1" + text(mount + b"t") + b"\2")
        assert own == traffic(mount, sizes) + [subscribe], (mount, longest)
        assert answers == len(pieces)


def test_readline_and_recvfrom_see_no_probe():
    wire, sock = connected(b"")
    message = publish(b"t", b"first\ntwo")
    wire.arriving.append(publish(PROBE + b"in/echo", b"\n") + message)
    assert sock.readline() == message[:-3]
    assert sock.recvfrom(9)[0] == b"two"
    assert sock.readline() is None


def test_the_last_packet_id_is_the_apps_unless_the_tap_awaits_it():
    receipt = b"\x40\2\xff\xff"
    wire, sock = connected(b"")
    wire.arriving.append(b"\x90\3\xff\xff\1" + publish(PROBE + b"in/echo", b"", 1) + receipt * 2)
    assert sock.read(99) == receipt


def test_a_callback_that_reads_just_as_a_wait_ends_gets_the_bytes_in_order():
    class Raw:
        arriving = list(b"\x40\2\0\1")

        def settimeout(self, timeout_s):
            self.blocks = timeout_s != 0

        def readinto(self, buffer):
            buffer[0] = self.arriving.pop(0)
            if self.blocks:
                heard.extend(wire.receive() for _ in range(4))
            return 1

    rig.settings.update(tap={"tls_port": None}, broker={"port": 1883})
    wire, heard = RealWire(Raw(), 1883, False), []
    assert wire.await_byte(None, bool) is None
    assert b"".join(heard) == b"\x40\2\0\1"


def test_only_a_well_formed_address_reaches_the_resolver():
    wifi.is_joined, rig.settings["broker"] = bool, {"host": "rig"}
    for host in ("a.example", b"a", "192.168.1.300", "1.2.3", "1.2.3.4.", "1.2.3.09", "7"):
        assert sockets.getaddrinfo(host, 1883) == "rig", host
    for host in ("", "0.0.0.0", "192.168.1.255"):
        assert sockets.getaddrinfo(host, 80) == host
