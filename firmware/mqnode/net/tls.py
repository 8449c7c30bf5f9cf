"""TLS. The broker's certificate, its name and its dates are always checked.

Dates need a time that is not far off, so the clock starts from the deploy's or a saved one. A jump
of the clock is on trial until a handshake succeeds: till then it is not saved, and it is undone if
the certificate's dates speak against it. Time that has simply passed is never undone.
"""

import gc
from time import ticks_us

from mqnode.base import Any, Callable, Settings, Steps, const, log, release, uptime_ms
from mqnode.base.chip import tls
from mqnode.net.transport import Transport
from mqnode.timing import EARLIEST_S, LATEST_S, Context, eras

_STALL_MS = const(5000)
_DAY_MS = const(86_400_000)


class Tls:
    def __init__(self, context: Context, broker: Settings, learnt: dict[str, Any]) -> None:
        """`learnt` keeps what outlasts an attempt, so that this code can be let go."""
        self._context, self._clock, self._settings = context, context.clock, context.settings
        self._broker, self._learnt = broker, learnt
        if self._clock.state["proven"] is None:
            self._start_time()

    def handshake(self, transport: Transport, flush: Callable[[], bool]) -> Steps:
        """`flush` drives it, by writing the CONNECT that waits."""
        begun, stall_ms = False, self._learnt.get("stall_ms", _STALL_MS)
        while True:
            # Not even a timer's callback runs during the cryptography.
            while self._is_punctual_task_within(stall_ms):
                yield
            started = ticks_us()
            try:
                if not begun:
                    begun = True
                    self._begin(transport)
                if flush():
                    break
            except ValueError as error:
                if "expired" in str(error) or "future" in str(error):
                    self._doubt_time()
                raise
            finally:
                stall_ms = max(stall_ms, self._context.gaps.held("(tls)", started) // 500)
                self._learnt["stall_ms"] = stall_ms
            yield
        self._clock.keep(proven=self._clock.state["moved"], doubted=False)
        self._clock.save_proven()
        release()  # The clock's code, since what follows is when the heap is fullest.

    def _is_punctual_task_within(self, wait_ms: int) -> bool:
        """Not one that is long overdue: in a stop or sleep it will never run."""
        pending = self._context.schedule.pending
        return any(abs(ms) < wait_ms for ms, task in pending() if task.kind == "punctual")

    def _begin(self, transport: Transport) -> None:
        broker = self._broker
        gc.collect()  # TLS takes its buffers from the memory that the heap grows into.
        if "tls" not in self._learnt:
            if not broker["ca"]:
                raise ValueError("no root certificate on the board; set `ca` and deploy again")
            context: Any = tls.SSLContext(tls.PROTOCOL_TLS_CLIENT)
            context.verify_mode = tls.CERT_REQUIRED
            for name in broker["ca"]:
                context.load_verify_locations(self._read(name))
            if broker.get("cert"):
                context.load_cert_chain(self._read(broker["cert"]), self._read(broker["key"]))
            self._learnt["tls"] = context
        transport.start_tls(self._learnt["tls"], broker["host"])

    def _read(self, name: str) -> bytes:
        path = self._settings["folder"] + name
        try:
            with open(path, "rb") as file:
                return bytes(file.read())
        except OSError:
            raise ValueError("cannot read " + path)

    def _start_time(self) -> None:
        clock, settings, sure_s = self._clock, self._settings, self._settings["deployed_s"]
        saved_s = eras.number(settings, "saved_s") % LATEST_S
        floor_ms = 1000 * max(sure_s, saved_s) + uptime_ms()
        if eras.number(settings, "deployed_s") == sure_s:  # One of an older deploy is on trial.
            sure_s = max(sure_s, saved_s)
        if not clock.known and clock.steady_ms() + clock.state["moved"] < floor_ms:
            clock.move(floor_ms, False)
        clock.keep(proven=1000 * sure_s + uptime_ms() - clock.steady_ms())

    def _doubt_time(self) -> None:
        clock = self._clock
        proven_ms = clock.steady_ms() + clock.state["proven"]
        jump_ms = clock.state["moved"] - clock.state["proven"]
        if abs(jump_ms) > _DAY_MS and proven_ms >= 1000 * EARLIEST_S:
            log.warn("undid the clock's jump of %d days: TLS disagrees" % (jump_ms // _DAY_MS))
            clock.keep(doubted=True)
            clock.move(proven_ms, False)
            clock.ask_now()
