"""Plants three faults, times how each is noticed and overcome, and gives a verdict."""

import re
import time
from collections.abc import Callable
from contextlib import ExitStack

from mqrig.boards.base import Unsupported
from mqrig.errors import RigError
from mqrig.measure.plan import Plan
from mqrig.measure.profile import Profile
from mqrig.measure.readings import Readings
from mqrig.measure.recording import Recorder
from mqrig.measure.remedies import finding
from mqrig.measure.result import Outage, Result
from mqrig.measure.subjects.base import StartedApp
from mqrig.mqtt.client import TIMEOUT_S
from mqrig.util.deadline import Deadline
from mqrig.util.stats import Summary

_BROKER_AWAY_S = 3
_DEAD_BEFORE_CUT_MS = 3000
NOTICE_MARGIN_S = 20  # Brokers look for dead clients only every few seconds.
_LONGEST_NOTICE_S = 200
_BACK_TIMEOUT_S = 60
_FROZEN = re.compile(r"frozen after reading (-?\d+)")


def add_recovery(result: Result, app: StartedApp, plan: Plan) -> None:
    """The bench needs a proxy. It takes about three keep-alives."""
    faults = Faults(app)
    steps = (
        ("the broker goes away", faults.remove_broker, "recover_ms"),
        ("the link goes silent", faults.silence_link, "detect_ms"),
        ("the power is cut", faults.cut_power, "will_ms"),
    )
    try:
        for done, (what, plant, metric) in enumerate(steps):
            plan.progress(f"Recovery: {what}", done, len(steps))
            result.recovery.append(outage := plant())
            ms = outage.back_ms if metric == "recover_ms" else outage.noticed_ms
            result.metrics[metric] = Summary.of([ms])
    except Unsupported as reason:
        result.notes.append(f"No power cut was timed: {reason}.")
    finally:
        faults.close()
        if failed := [each.fault for each in result.recovery if each.back_ms is None]:
            result.findings.insert(0, finding("recovery", faults=", ".join(failed)))


class Faults:
    """After a fault that the app does not get over, the next begins with a reset."""

    def __init__(self, app: StartedApp) -> None:
        bench, topics = app.bench, app.bench.topic
        assert bench.proxy is not None
        self._app, self._bench, self._proxy = app, bench, bench.proxy
        self._notice_timeout_s = min(1.5 * app.keepalive_s + NOTICE_MARGIN_S, _LONGEST_NOTICE_S)
        self._is_node = app.result.conditions.client == "mqnode"
        numbered = topics.has("telemetry") and topics.layout.telemetry == "envelope"
        countable = self._is_node and numbered
        self._readings = Readings(bench.client, topics("telemetry")) if countable else None
        self._sound = True
        self._stack = ExitStack()
        self._prober = self._stack.enter_context(app.prober(Plan()))
        self._recorder = Recorder(self._prober, topics)
        app.greet(self._prober, Plan())

    def close(self) -> None:
        self._proxy.heal()
        self._stack.close()
        if self._readings:
            self._readings.close()

    def remove_broker(self) -> Outage:
        return self._ride_out("broker away", self._remove_broker)

    def silence_link(self) -> Outage:
        return self._ride_out("silent link", self._silence_link)

    def cut_power(self) -> Outage:
        """For mqnode at the worst moment: the link has died, and it has not noticed yet."""
        bench, app = self._bench, self._app
        self._begin()
        watched = app.will_topic if app.keepalive_s else None
        wills = bench.client.subscribe(watched) if watched else None
        mark = bench.board.log.mark()
        if self._readings:
            bench.control("freeze", ms=_DEAD_BEFORE_CUT_MS)
        # A board without power closes no socket, but the system closes a virtual board's.
        self._proxy.strand()
        cut_s = time.monotonic()
        frozen = self._readings and bench.board.log.wait_for(_FROZEN, TIMEOUT_S, mark)
        try:
            bench.board.cut_power()
        except Unsupported:
            bench.board.reset()
            raise
        will_s, deadline = None, Deadline(self._notice_timeout_s)
        while wills and not will_s and not deadline.passed:
            message = wills.poll(0.1)
            will_s = message.received_s if message and not message.retained else None
        self._mark()
        outage = self._judge("power cut", bench.board.restore_power, _BACK_TIMEOUT_S)
        outage.noticed_ms = will_s and _ms(will_s - cut_s)
        if self._readings and frozen and self._sound:
            last_taken = int(_FROZEN.findall(frozen.text)[0])
            outage.readings, outage.readings_lost = self._readings.count_to(last_taken)
        return outage

    def _begin(self) -> None:
        if not self._sound:
            self._app.restart()
        if self._readings:
            self._readings.begin()
        self._mark()

    def _mark(self) -> None:
        self._since, self._node_since = self._bench.board.log.mark(), self._bench.node.mark()

    def _ride_out(self, fault: str, plant: Callable[[], float]) -> Outage:
        """For a fault that the board lives through. `plant` returns how long to await the app."""
        self._begin()
        with ExitStack() as stack:
            recording = self._readings and stack.enter_context(self._recorder)
            planted_s = time.monotonic()
            outage = self._judge(fault, self._proxy.heal, plant())
            if self._readings and recording and self._sound:
                outage.readings, outage.readings_lost = self._readings.count()
                self._prober.client.wait_connected()
                if record := recording.stop():
                    outage.longest_gap_ms = Profile(watched=[record]).loop_delay().max
        noticed_s = self._app.noticed_s(self._since)
        outage.noticed_ms = noticed_s and _ms(noticed_s - planted_s)
        return outage

    def _judge(self, fault: str, mend: Callable[[], None], timeout_s: float) -> Outage:
        mended_s = time.monotonic()
        mend()
        back = self._app.await_return(self._since, self._node_since, timeout_s)
        self._sound = not isinstance(back, str)
        if isinstance(back, str):
            return Outage(fault=fault, verdict=back)
        back_ms = _ms(back - mended_s)
        return Outage(fault=fault, back_ms=back_ms, verdict=f"came back in {back_ms / 1000:.1f} s")

    def _remove_broker(self) -> float:
        # The proxy stays shut until the host is subscribed again, or readings would pass unseen.
        self._proxy.refuse()
        away = Deadline(_BROKER_AWAY_S)
        self._proxy.reset()
        if self._bench.broker.private:
            self._bench.broker.private.restart()
        time.sleep(away.left_s)
        for client in (self._bench.client, self._bench.node.client):
            client.wait_connected()
        return _BACK_TIMEOUT_S

    def _silence_link(self) -> float:
        app, since = self._app, self._since
        self._proxy.silence()
        deadline = Deadline(self._notice_timeout_s)
        noticed = deadline.poll(lambda: app.noticed_s(since) or app.crash(since))
        self._proxy.strand()  # What the node sent into the silence must not arrive after all.
        if not noticed and self._is_node and self._bench.settings.loop.log_level == "error":
            raise RigError("to time a silent link, the node needs log_level warn or lower")
        return _BACK_TIMEOUT_S if noticed else 0


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 1)
