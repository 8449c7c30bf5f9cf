"""`socket` as lwIP has it: ten at most, short writes, and connections that end with the Wi-Fi."""

import errno
import gc
import socket as _native

from micropython import const

from standin import Any, errors, packets, parts, radio, ram, routes, select, streams, waiting
from standin.host import chip

AF_INET, SOCK_STREAM, SOCK_DGRAM = 2, 1, 2
IPPROTO_IP, IPPROTO_TCP, IPPROTO_UDP = 0, 6, 17
AF_INET6, SOCK_RAW, IP_ADD_MEMBERSHIP = 10, 3, 3
SOL_SOCKET, SO_REUSEADDR, SO_BROADCAST, TCP_NODELAY = 0xFFF, 4, 32, 1

_MAX_SOCKETS = const(10)
_MAX_WRITE = const(5760)
# Linux counts its own overhead too, so lwIP's 5760 bytes would stall after a few small packets.
_SEND_BUFFER = const(32768)
_ENFILE = const(23)
_POLLIN = const(1)
_POLLOUT = const(4)
_FAILED = const(24)
_POLLNVAL = const(32)
_CLOSED = const(-1)
_ALL = const(0x3FFFFFFF)  # To a stream, a negative length is a huge one.

_unix: Any = _native
_ON_BSD = _unix.SOL_SOCKET == 0xFFFF
_SO_SNDBUF = 0x1001 if _ON_BSD else 7
_open: "dict[int, waiting.Descriptor]" = {}
# Connections that ended with the Wi-Fi. Their peers hear nothing until the board is back.
_abandoned: "list[Any]" = []


def getaddrinfo(
    host: str, port: int, af: int = 0, type: int = 0, proto: int = 0, flags: int = 0
) -> "list[tuple[int, int, int, str, tuple[str, int]]]":
    ip = routes.resolve(host, int(port))
    return [(AF_INET, type or SOCK_STREAM, proto, ip, (ip, int(port)))]


class socket(streams.Stream):  # noqa: N801
    """The unix socket below never blocks, so that Ctrl-C and a lost link can end any wait."""

    def __init__(
        self, af: int = AF_INET, type: int = SOCK_STREAM, proto: int = 0, accepted: Any = None
    ) -> None:
        if len(_open) >= _MAX_SOCKETS:
            _forget_collected()
            if len(_open) >= _MAX_SOCKETS:
                raise OSError(_ENFILE)
        self._unix: Any = accepted or _unix.socket(_unix.AF_INET, type)
        self._unix.setblocking(False)
        self._unix.setsockopt(_unix.SOL_SOCKET, _SO_SNDBUF, _SEND_BUFFER)
        self._is_stream = type == SOCK_STREAM
        self._timeout_ms = -1
        # The Wi-Fi link on which it was connected, or 0.
        self._link: int = chip.link if accepted else 0
        self.transport = self
        self.fd: int = self._unix.fileno()
        self.wanted = 0
        self.packets = packets.Packets()
        # Unlike a unix socket, a file is closed by the garbage collector, as an ESP32's socket is.
        self._file = open(self.fd, "rb")  # noqa: SIM115
        self._asker: Any = None
        _forget(self.fd)
        if not ram.take(self.fd, ram.SOCKET):
            self._file.close()
            raise errors.error(errors.NUMBERS["ENOBUFS"])
        _open[self.fd] = waiting.Descriptor(self.fd)
        chip.sockets = len(_open)
        radio.inbox.register(_open[self.fd], _POLLIN)
        if accepted or not self._is_stream:
            radio.arrivals.register(_open[self.fd], _POLLIN)

    def close(self) -> None:
        if self._link == _CLOSED:
            return
        _forget(self.fd)
        if self._link and self._link != chip.link:
            _abandoned.append(self._file)
        else:
            self._file.close()
        self._link = _CLOSED

    def fileno(self) -> int:
        return -1 if self._link == _CLOSED else self.fd

    def makefile(self, *_: object) -> "socket":
        return self

    def setblocking(self, blocking: bool) -> None:
        self._timeout_ms = -1 if blocking else 0

    def settimeout(self, timeout_s: "float | None") -> None:
        self._timeout_ms = -1 if timeout_s is None else int(timeout_s * 1000)

    def setsockopt(self, level: int, option: int, value: int) -> None:
        self._check()
        if (level, option) == (IPPROTO_TCP, TCP_NODELAY):
            self._unix.setsockopt(level, option, value)
        elif option == SO_REUSEADDR:
            self._unix.setsockopt(_unix.SOL_SOCKET, _unix.SO_REUSEADDR, value)
        elif option != SO_BROADCAST:
            print("Warning: lwip.setsockopt() option not implemented")

    def connect(self, address: "tuple[str, int]") -> None:
        self._check()
        destination = routes.destination(address)
        while _abandoned:
            _abandoned.pop().close()
        if self._is_stream:
            self._link = chip.link
            radio.arrivals.register(_open[self.fd], _POLLIN)
        try:
            self._unix.connect(destination)
        except OSError as error:
            if error.errno != errno.EINPROGRESS or not self._timeout_ms:
                raise errors.from_host(error)
            self._block(_POLLOUT)
            try:
                self._unix.send(b"")  # Raises the reason, if it failed.
            except OSError as reason:
                raise errors.from_host(reason)

    def bind(self, address: "tuple[str, int]") -> None:
        """The port on the host's loopback is the same if it can be had, and else any."""
        self._check()
        try:
            self._unix.bind(routes.pack("127.0.0.1", address[1]))
        except OSError:
            self._unix.bind(routes.pack("127.0.0.1", 0))
        routes.bound[address[1]] = routes.port_of(self.fd)
        parts.ask("bound", address[1], routes.bound[address[1]])

    def listen(self, backlog: int = 2) -> None:
        self._check()
        self._unix.listen(backlog)

    def accept(self) -> "tuple[socket, tuple[str, int]]":
        self._block(_POLLIN)
        accepted, address = self._unix.accept()
        return socket(accepted=accepted), routes.unpack(address)

    def readinto(self, buffer: Any, size: int = -1) -> "int | None":
        size &= _ALL
        if not self._timeout_ms:
            return self._read_some(buffer, size)
        view, done = memoryview(buffer)[:size], 0
        while done < len(view):
            count = self._read_some(view[done:], size)
            if count is None:
                self._block(_POLLIN)
                continue
            done += count
            if not count or not self._is_stream:
                break
        return done

    def read(self, size: int = -1) -> "bytes | None":
        if size < 0:
            data = more = self.read(256)
            while data and more and (more := self.read(256)):
                data += more
            return data
        buffer = bytearray(size)
        count = self.readinto(buffer)
        return None if count is None else bytes(memoryview(buffer)[:count])

    def readline(self) -> "bytes | None":
        line = more = self.read(1)
        while line and more != b"\n" and (more := self.read(1)):
            line += more
        return line

    def recv(self, size: int) -> bytes:
        buffer = bytearray(size)
        while (count := self._read_some(buffer, size)) is None:
            self._block(_POLLIN)
        return bytes(memoryview(buffer)[:count])

    def recvfrom(self, size: int) -> "tuple[bytes, tuple[str, int]]":
        self._block(_POLLIN)
        data, address = self._unix.recvfrom(size)
        return data, routes.unpack(address)

    def write(self, data: Any, first: int = -1, second: "int | None" = None) -> "int | None":
        """Takes a length, or an offset and a length, as every MicroPython stream does."""
        start = 0 if second is None else first
        size = (first if second is None else second) & _ALL
        if not self._timeout_ms:
            return self._write_some(data, start, size)
        view, done = memoryview(data)[start:][:size], 0
        while done < len(view):
            done += self.send(view[done:])
        return done

    def send(self, data: Any) -> int:
        while (count := self._write_some(data, 0, _MAX_WRITE)) is None:
            self._block(_POLLOUT)
        return count

    def sendall(self, data: Any) -> None:
        view = memoryview(data)
        while view:
            view = view[self.send(view) :]

    def sendto(self, data: Any, address: "tuple[str, int]") -> int:
        self._check()
        radio.stay_awake()
        return self._unix.sendto(data, routes.destination(address))  # type: ignore[no-any-return]

    def ioctl(self, request: int, mask: int) -> int:
        if request == streams.POLL:
            return self.ready(mask, self.events_now(mask))
        if request != streams.CLOSE:
            return -errors.EINVAL
        self.close()
        return 0

    def events_now(self, mask: int = _POLLIN | _POLLOUT) -> int:
        """What a wait would see."""
        if self._link == _CLOSED:
            return 0
        self._asker = self._asker or streams.Asker(self._unix)
        asleep = not chip.wifi_always_on and radio.dozing()
        return self._asker.ready(mask & ~_POLLIN if asleep else mask)  # type: ignore[no-any-return]

    def ready(self, mask: int, events: int) -> int:
        """For `select`. lwIP shows a failure as readiness; the next read or write names it."""
        self.wanted = mask
        streams.last_asked = self
        if self._link != chip.link and self._link:
            return _POLLNVAL if self._link == _CLOSED else mask
        if not chip.wifi_always_on and not events and radio.dozing():
            self.wanted &= ~_POLLIN
        return (mask or events) if events & _FAILED else events & mask

    def _check(self) -> None:
        if self._link and self._link != chip.link:
            raise errors.error(errors.EBADF if self._link == _CLOSED else errors.ECONNABORTED)

    def _read_some(self, buffer: Any, size: int) -> "int | None":
        if self._link != chip.link:
            self._check()
        if chip.interrupt_pending:
            waiting.raise_if_interrupted()
        if not chip.wifi_always_on and radio.dozing():
            return None
        try:
            return self._unix.readinto(buffer, size)  # type: ignore[no-any-return]
        except OSError as error:
            if not self._is_stream or self._connecting(error):
                return None  # lwIP reports no ICMP errors on UDP.
            raise errors.from_host(error)

    def _write_some(self, data: Any, start: int, size: int) -> "int | None":
        if self._link != chip.link:
            self._check()
            if not radio.joined():
                raise errors.error(errors.EHOSTUNREACH)
        if not chip.wifi_always_on:
            radio.stay_awake()
        try:
            count: int | None = self._unix.write(data, start, min(size, _MAX_WRITE))
        except OSError as error:
            if self._connecting(error):
                return None
            raise errors.from_host(error)
        self.packets.follow(self.fd, data, start, start + (count or 0))
        return count

    def _connecting(self, error: OSError) -> bool:
        """Where Linux would have the caller try again, macOS says that it is not connected."""
        unconnected = _ON_BSD and error.errno == errno.ENOTCONN
        return bool(unconnected and self._link and not self.events_now())

    def _block(self, mask: int) -> None:
        poller = select.poll()
        poller.register(self, mask)
        if not poller.ipoll(self._timeout_ms):
            raise errors.error(errors.ETIMEDOUT if self._timeout_ms else errors.EAGAIN)
        self._check()


def _forget(fd: int) -> None:
    if fd in _open:
        ram.release(fd)
        radio.arrivals.unregister(_open[fd])
        radio.inbox.unregister(_open.pop(fd))
        chip.sockets = len(_open)


def _forget_collected() -> None:
    streams.last_asked = None
    gc.collect()
    for fd in list(_open):
        if routes.port_of(fd) is None:
            _forget(fd)
