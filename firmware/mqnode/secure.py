"""TLS. The broker's certificate and name are always checked."""

import gc
from time import ticks_us

import tls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

    from mqnode.clock import Clock
    from mqnode.gaps import Gaps
    from mqnode.session import Session
    from mqnode.settings import Settings


class Secure:
    def __init__(self, settings: "Settings", clock: "Clock", gaps: "Gaps") -> None:
        self._settings = settings
        self._clock = clock
        self._gaps = gaps
        self._context: Any = None

    def await_clock(self) -> "Generator[None]":
        while not (self._clock.known or self._clock.settled):
            yield

    def handshake(self, session: "Session") -> "Generator[None]":
        """Writing the CONNECT that waits in the session drives it."""
        broker, started = self._settings["broker"], ticks_us()
        gc.collect()  # TLS takes its buffers from the memory that the heap grows into.
        self._context = self._context or _make_context(broker, self._settings["folder"])
        session.transport.start_tls(self._context, broker["host"])
        while True:
            try:
                if session.flush():
                    return
            finally:
                self._gaps.held("(tls)", started)
            yield
            started = ticks_us()


def _make_context(broker: "Settings", folder: str) -> "Any":
    def read(name: str) -> bytes:
        try:
            with open(folder + name, "rb") as file:
                return bytes(file.read())
        except OSError:
            raise ValueError("cannot read " + folder + name)

    if not broker["ca"]:
        raise ValueError("no root certificate on the board; set `ca` and deploy again")
    context: Any = tls.SSLContext(tls.PROTOCOL_TLS_CLIENT)
    context.verify_mode = tls.CERT_REQUIRED
    for name in broker["ca"]:
        context.load_verify_locations(read(name))
    if broker.get("cert"):
        context.load_cert_chain(read(broker["cert"]), read(broker["key"]))
    return context
