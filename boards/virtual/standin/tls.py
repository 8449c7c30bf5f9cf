"""`tls`: the unix port's mbedTLS, with the roots' dates also checked against the board's RTC.

mbedTLS itself reads the host's clock here, which would hide that an ESP32 starts in 2000.
"""

import binascii
import io

import tls as _native

from standin import Any, errors, packets, ram, streams, time

_unix: Any = _native
PROTOCOL_TLS_CLIENT = _unix.PROTOCOL_TLS_CLIENT
PROTOCOL_TLS_SERVER = _unix.PROTOCOL_TLS_SERVER
CERT_NONE = _unix.CERT_NONE
CERT_OPTIONAL = _unix.CERT_OPTIONAL
CERT_REQUIRED = _unix.CERT_REQUIRED
MBEDTLS_VERSION = _unix.MBEDTLS_VERSION

_EIO = 5
_SESSION_METHODS = ("read", "readinto", "readline", "close", "cipher", "getpeercert")
_UTC_TIME = b"\x17\x0d"
_NOT_YET_VALID = "\nThe certificate validity starts in the future\n"


class SSLContext:
    def __init__(self, protocol: int) -> None:
        self._unix = _unix.SSLContext(protocol)
        self._roots_valid_from: list[str] = []
        self.verify_mode: int = self._unix.verify_mode
        self.get_ciphers = self._unix.get_ciphers
        self.set_ciphers = self._unix.set_ciphers

    def load_verify_locations(self, certificates: bytes) -> None:
        for certificate in _as_der(certificates, b"CERTIFICATE"):
            self._unix.load_verify_locations(certificate)
            self._roots_valid_from.append(_valid_from(certificate))

    def load_cert_chain(self, certificates: bytes, key: bytes) -> None:
        key = _as_der(key, b"PRIVATE KEY")[0]
        for certificate in _as_der(certificates, b"CERTIFICATE"):
            try:
                self._unix.load_cert_chain(certificate, key)
            except ValueError:  # A PKCS#8 key does not load over itself, but trying clears it.
                self._unix.load_cert_chain(certificate, key)

    def wrap_socket(
        self, transport: Any, do_handshake_on_connect: bool = True, **options: object
    ) -> "Socket":
        self._unix.verify_mode = self.verify_mode
        now = "%04d%02d%02d%02d%02d%02d" % time.gmtime()[:6]
        too_early = self.verify_mode == CERT_REQUIRED and now < min(self._roots_valid_from or [""])
        if too_early and do_handshake_on_connect:
            raise ValueError(_NOT_YET_VALID)
        wire = _Wire(transport, too_early)
        fits = ram.take(wire.owner, ram.TLS) and ram.take("handshake", ram.HANDSHAKE)
        ram.release("handshake")
        if not fits:
            raise OSError(errors.ENOMEM)
        options["do_handshake_on_connect"] = do_handshake_on_connect
        return Socket(self._unix.wrap_socket(wire, **options), wire)


class Socket(streams.Stream):
    def __init__(self, session: Any, wire: "_Wire") -> None:
        self._wire, self.packets = wire, packets.Packets()
        self._asker = streams.Asker(session)
        self._close, self._write = session.close, session.write
        if isinstance(wire.transport, streams.Stream):
            self.transport = wire.transport.transport
        for name in _SESSION_METHODS:
            if hasattr(session, name):
                setattr(self, name, getattr(session, name))

    def write(self, data: Any, first: int = 0x3FFFFFFF, second: int = -1) -> "int | None":
        return self._write_some(data, 0 if second < 0 else first, first if second < 0 else second)

    def _write_some(self, data: Any, start: int, size: int) -> "int | None":
        count: int | None = self._write(data, start, size)
        self.packets.follow(self._wire.owner, data, start, start + (count or 0))
        return count

    def setblocking(self, blocking: bool) -> None:
        self._wire.transport.setblocking(blocking)

    def ioctl(self, request: int, mask: int) -> int:
        if request == streams.POLL:
            return self.ready(mask, self.transport.events_now() if self.transport else 0)
        if request != streams.CLOSE:
            return -errors.EINVAL
        self._close()
        return 0

    def ready(self, mask: int, events: int) -> int:
        """Only mbedTLS knows what it has buffered, and in which direction it must go on."""
        self._wire.events = events
        return self._asker.ready(mask)


class _Wire(io.IOBase):
    """The socket as mbedTLS calls it: errors are negative results."""

    def __init__(self, transport: Any, too_early: bool) -> None:
        self.transport = transport
        self._source = streams.pollable(transport)
        # Closing the socket below ends the session's claim on memory too.
        self.owner: int = transport.fileno() if hasattr(transport, "fileno") else id(self)
        self.events = 0
        self._too_early = too_early

    def readinto(self, buffer: bytearray) -> Any:
        try:
            count = self.transport.readinto(buffer)
        except OSError as error:
            return -(error.errno or _EIO)
        if count and self._too_early:
            raise ValueError(_NOT_YET_VALID)
        return count

    def write(self, data: bytearray) -> Any:
        try:
            return self.transport.write(data)
        except OSError as error:
            return -(error.errno or _EIO)

    def ioctl(self, request: int, argument: int) -> Any:
        if request == streams.POLL:
            return self._source.ready(argument, self.events)
        if request == streams.CLOSE and self.owner == id(self):
            ram.release(self.owner)
        return self.transport.ioctl(request, argument)


def _as_der(content: Any, label: bytes) -> "list[bytes]":
    """An ESP32 reads PEM, which the stock unix build does not."""
    whole = bytes(memoryview(content))
    pieces = whole.split(b"-----")
    return [
        binascii.a2b_base64(body)
        for title, body in zip(pieces, pieces[1:])
        if title.startswith(b"BEGIN ") and title.endswith(label)
    ] or [whole]


def _valid_from(certificate: bytes) -> str:
    """A certificate's first date, as YYYYMMDDhhmmss; empty if it is from 2050 on, or not found."""
    for piece in certificate.split(_UTC_TIME)[1:]:
        if piece[:12].isdigit():
            return ("19" if piece >= b"50" else "20") + piece[:12].decode()
    return ""
