"""`socket`, `tls` and `ssl` for the app. No name or address of its own is looked up or dialled."""

import errno
import io
import socket
import sys
from time import ticks_diff, ticks_ms, ticks_us

from mqtap import addresses, probes, rig, wifi
from mqtap.base import Any, const
from mqtap.gaps import OTHER_SOCKET, gaps
from mqtap.session import Session
from mqtap.wire import Wire

_NODELAY = (6, 1)
_CONNECT = const(0x10)
_BROKER_PORTS = (443, 1883, 8883)
_GREETING_MS = const(2000)  # On a port below 1024, such as mail's, FTP's and SSH's.
_DOUBTFUL_GREETING_MS = const(30_000)  # Above that it may be a broker's, and the client slow.
_ALL = const(0x3FFFFFFF)  # To a stream, a negative length is a huge one.

_socket: Any = socket


@rig.at_start
def _install() -> None:
    if "own" in rig.settings["tap"]:
        _stand_beside_node()
    else:
        wifi.install_wifi()
    for name in ("ssl", "tls"):  # The first imports the second.
        install_tls(name, __import__(name))
    rig.replace("socket", socket, socket=Socket, getaddrinfo=getaddrinfo)


def _stand_beside_node() -> None:
    """The node has the real modules by now, so an app that wants umqtt gets a copy of its own."""
    if plain_port := rig.settings["tap"]["plain_port"]:  # A second TLS session might not fit.
        rig.settings["broker"].update(port=plain_port, tls=False, ca=(), cert=None)
    rig.settings["wifi"] = None  # The node sees to that.
    del sys.modules["umqtt"], sys.modules["umqtt.simple"]


def getaddrinfo(host: Any, port: Any, *hints: int) -> Any:
    if not addresses.is_own(host):
        wifi.is_joined()
    started = ticks_us()
    found = addresses.look_up(host, port, *hints)
    wifi.times["dns"] = ticks_diff(ticks_us(), started) / 1000
    return found


class Socket(io.IOBase):  # So that `json.load` takes one.
    """Each TCP connection goes to the rig's broker. HTTP is answered here, and all else fails.

    A server's socket is left alone. Datagrams are lost, but for those to a time server.
    """

    def __init__(self, family: int = 2, type: int = 1, proto: int = 0) -> None:
        self.session: Any = None
        self._raw = _socket.socket(family, type, proto)
        self._is_stream = type == socket.SOCK_STREAM
        self._timeout_s: float | None = None
        self._nodelay = False
        self._peer: Any = None
        self.unwritten = ""  # Where the app has connected, until it shows what it speaks.
        self._first_look_at: Any = None

    def __getattr__(self, name: str) -> Any:
        return gaps.timed(OTHER_SOCKET, getattr(self.raw(), name))

    def raw(self) -> Any:
        return self.session.wire.raw if self.session else self._raw

    def connect(self, address: "tuple[str, int]") -> None:
        self._peer = address
        if not self._is_stream:
            return
        wifi.is_joined()
        wire = Wire(self._raw, address[1], self._nodelay)
        self.unwritten = addresses.as_named(address)
        self.session = Session(wire, self.unwritten)
        try:
            wire.dial(self._timeout_s)
        except OSError as error:
            if error.errno != errno.EINPROGRESS:
                self.session.end(error)
            raise

    def bind(self, address: "tuple[str, int]") -> None:
        self._raw.bind(address)
        if self._is_stream and "portal" in rig.settings["tap"]:
            from mqtap import unasked

            unasked.visit_portal(self._raw, address[1])

    def close(self) -> None:
        (self.session or self._raw).close()

    def makefile(self, *_: object) -> "Socket":
        return self

    def setblocking(self, blocking: bool) -> None:
        self.settimeout(None if blocking else 0)

    def settimeout(self, timeout_s: "float | None") -> None:
        self._timeout_s = timeout_s
        if not self.session:
            self._raw.settimeout(timeout_s)

    def setsockopt(self, level: int, option: int, value: Any) -> None:
        self.raw().setsockopt(level, option, value)
        if (level, option) == _NODELAY:
            self._nodelay = bool(value)
            if self.session:
                self.session.wire.nodelay = self._nodelay
                rig.say("facts", nodelay=self._nodelay)

    def write(self, data: Any, first: int = -1, second: "int | None" = None) -> Any:
        """Takes a length, or an offset and a length, as every MicroPython stream does."""
        if first != -1 or not isinstance(data, bytes):
            start, size = (0, first) if second is None else (first, second)
            data = bytes(memoryview(data)[start:][: size & _ALL])
        if self.unwritten and data:
            self._begin(data)
        if self.session:
            return self.session.write(data, self._timeout_s) if data else 0
        return self.sendto(data, self._peer) if self._peer else self._raw.write(data)

    def awaits_greeting(self) -> bool:
        """For one that does not block. An MQTT client too may look, just before its first write."""
        if not self.unwritten or self._peer[1] in _BROKER_PORTS:
            return False
        self._first_look_at = self._first_look_at or ticks_ms()
        limit_ms = _GREETING_MS if self._peer[1] < 1024 else _DOUBTFUL_GREETING_MS
        return ticks_diff(ticks_ms(), self._first_look_at) > limit_ms

    def _begin(self, first_bytes: bytes) -> None:
        if first_bytes and first_bytes[0] == _CONNECT:
            wifi.times.clear()
        else:
            from mqtap import web

            self.session = web.Website(self.session.wire, self.unwritten, first_bytes)
        self.unwritten = ""

    def send(self, data: Any) -> Any:
        return _or_again(self.write(data))

    sendall = send

    def sendto(self, data: Any, address: "tuple[str, int]") -> Any:
        return addresses.send_datagram(self._raw, data, address)

    def read(self, size: int = -1) -> Any:
        if not self.session:
            return self.__getattr__("read")(size)
        return self._read(size & _ALL)

    def readline(self, size: int = -1) -> Any:
        line = more = self.read(1)
        while more and more != b"\n" and len(line) != size and (more := self.read(1)):
            line += more
        return line

    def readinto(self, buffer: Any, size: int = -1) -> "int | None":
        data = self.read(min(size & _ALL, len(buffer)))
        if data is None:
            return None
        memoryview(buffer)[: len(data)] = data
        return len(data)

    def recv(self, size: int) -> Any:
        if not self.session:
            return self.__getattr__("recv")(size)
        return _or_again(self._read(size, False))

    def recvfrom(self, size: int) -> Any:
        return (self.recv(size), self._peer) if self.session else self.__getattr__("recvfrom")(size)

    def _read(self, size: int, whole: bool = True) -> "bytes | None":
        session, timeout_s, started = self.session, self._timeout_s, ticks_ms()
        if self.unwritten and (timeout_s != 0 or self.awaits_greeting()):  # As a mail client.
            self._begin(b"")
        pieces: list[bytes] = []  # A growing `bytes` would need two large blocks at once.
        while size:
            piece = session.take(size)
            if piece:
                pieces.append(piece)
                size -= len(piece)
            elif piece is not None or (pieces and (timeout_s == 0 or not whole)):
                break
            elif timeout_s == 0:
                if session.leads:
                    probes.habits["single"] = size <= 2
                return None
            elif timeout_s is None:
                session.wait(None)
            else:  # A probe must not put the app's own deadline off.
                left_s = timeout_s - ticks_diff(ticks_ms(), started) / 1000
                if left_s < 0.001:
                    raise OSError(errno.ETIMEDOUT)
                session.wait(left_s)
        return b"".join(pieces)


def install_tls(name: str, real: Any) -> None:
    """A server of the app's gets the real thing."""

    class SSLContext:
        """The app's certificates are for its own broker, so the rig's stand in for them."""

        verify_mode = real.CERT_NONE

        def __new__(cls, protocol: int = 0) -> Any:
            serves = protocol == real.PROTOCOL_TLS_SERVER
            return real.SSLContext(protocol) if serves else object.__new__(cls)

        def __init__(self, *_: object, **__: object) -> None:
            pass

        load_verify_locations = load_cert_chain = set_ciphers = __init__

        def wrap_socket(self, sock: Any, *_: object, **__: object) -> Any:
            return _as_wrapped(sock)

    def wrap_socket(sock: Any, *more: object, **options: object) -> Any:
        serves = more[0] if more else options.get("server_side")
        return real.wrap_socket(sock, *more, **options) if serves else _as_wrapped(sock)

    rig.replace(name, real, SSLContext=SSLContext, wrap_socket=wrap_socket)


def _as_wrapped(sock: Any) -> Any:
    if not (isinstance(sock, Socket) and sock.session):
        raise OSError("under the rig, a TLS client works only on a connection to a broker")
    sock.session.wire.wrapped = True
    return sock


def _or_again(result: Any) -> Any:
    if result is None:
        raise OSError(errno.EAGAIN)
    return result
