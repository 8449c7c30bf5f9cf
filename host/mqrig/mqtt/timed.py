"""A client that times each phase of its connect."""

import socket
import ssl
import time
from dataclasses import dataclass
from typing import Any, Self

from paho.mqtt.reasoncodes import ReasonCode

from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import CONNECT_S, Client, set_tcp_option

_KEEPALIVE_S = 600  # Nothing serves the connection between probes.


class TimedClient(Client):
    """It has no thread, so no hand-over is timed: messages come only during `run_until`.

    `acks` has, by packet id, the reason code and `perf_counter` of each message that is through.
    """

    def __init__(self, address: BrokerAddress, version: int) -> None:
        super().__init__(address, version=version)
        self.tls_version: str | None = None
        self.acks: dict[int, tuple[ReasonCode, float]] = {}
        self._paho.on_publish = self._on_ack
        self._paho.ws_set_options(address.path or "/mqtt", self._before_upgrade)
        self.connect_ms: dict[str, float] = {}
        """`dns`, `tcp`, `tls` and `websocket` where there are such, and `mqtt`."""
        self._phase_start_s = 0.0

    def __enter__(self) -> Self:
        self.open()
        self.end_phase("mqtt")
        return self

    def end_phase(self, name: str) -> None:
        """Only the first time counts."""
        if name not in self.connect_ms:
            now_s = time.perf_counter()
            self.connect_ms[name] = (now_s - self._phase_start_s) * 1000
            self._phase_start_s = now_s

    def _tls_context(self) -> "_TimedTls":
        return _TimedTls(self, super()._tls_context())

    def _on_ack(self, _: Any, __: Any, mid: int, code: ReasonCode, ___: Any) -> None:
        self.acks[mid] = code, time.perf_counter()

    def _dial(self) -> None:
        """By address, since paho would look the name up again."""
        self._phase_start_s = time.perf_counter()
        found = socket.getaddrinfo(self.address.host, self.address.port, type=socket.SOCK_STREAM)
        self.end_phase("dns")
        for entry in found:
            try:
                self._paho.connect(str(entry[4][0]), self.address.port, _KEEPALIVE_S)
                break
            except OSError:
                if entry is found[-1] or "tcp" in self.connect_ms:
                    raise
        self.end_phase("websocket" if self.address.websocket else "tcp")

    def _before_upgrade(self, headers: dict[str, str]) -> dict[str, str]:
        self.end_phase("tcp")
        host = self.address.host
        return headers | {k: headers[k].replace(self._paho.host, host) for k in ("Host", "Origin")}


@dataclass
class _TimedTls:
    """Stands in for the SSLContext, which paho calls between TCP and the handshake."""

    client: TimedClient
    context: ssl.SSLContext
    check_hostname = True

    def wrap_socket(self, plain: socket.socket, **_: Any) -> ssl.SSLSocket:
        self.client.end_phase("tcp")
        set_tcp_option(plain, socket.TCP_NODELAY)
        plain.settimeout(CONNECT_S)
        secure = self.context.wrap_socket(plain, server_hostname=self.client.address.host)
        self.client.end_phase("tls")
        self.client.tls_version = secure.version()
        return secure
