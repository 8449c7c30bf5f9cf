"""Says in plain words why a node is slow, and what to do about it."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from mqrig.boards.log import LogLine
from mqrig.measure.path import Pairs
from mqrig.measure.result import Blame, Finding, Probe, Result

_NOT_THE_APP = {"mqnode", "(wait)", "(tls)", "(flash)"}
_STALL_MS = 30
_HOG_SHARE, _HOG_MEAN_MS = 0.1, 4
_NAGLE_STEP_MS = (35, 60)  # Linux delays an acknowledgement by 40 ms, and a little more.
_SLOW_BROKER_MS = 80
_CLUMP_SPREAD_MS = 40
_CLUMP_COHERENCE = 0.8
_CLUMP_PROBES = (20, 300)
_FEWEST_CLUMPS = 4
_BEACONS_PER_S = (0.9, 11)
_FAR_MS = 30
_LONG_KEEPALIVE_S = 120
_CRASH = re.compile(r"app crashed: (.*?)(?:; restart in .*)?|boot .*, reset: watchdog")
_RESTART = re.compile(r"stopped|boot .*, reset: .*")

CRASH = "crash"


def explain(result: Result, broker_held_ms: float = 0, pairs: Pairs | None = None) -> list[Finding]:
    nagle = list(_nagle(result, broker_held_ms, pairs))
    return [
        *(_blocking(each) for each in result.blame if _blocks(each)),
        *nagle,
        *_power_save(result),
        *([] if nagle else _distance(result)),
        *_loss(result),
        *_keepalive(result),
    ]


def explain_downtime(lines: Sequence[LogLine], sleeps: bool) -> list[Finding]:
    """From the board's log during the run. An app that sleeps is meant to stop and boot."""
    messages = [line.message for line in lines if line.level]
    if crash := next(filter(None, map(_CRASH.fullmatch, messages)), None):
        text = f"The app crashed during the run: {crash[1] or 'the watchdog reset the board'}."
        remedy = "Fix that exception." if crash[1] else "Find the code that never returns."
        return [Finding(code=CRASH, text=text, remedy=f"{remedy} --html has the serial log.")]
    if not sleeps and (ending := next(filter(_RESTART.fullmatch, messages), None)):
        what = "The app stopped" if ending == "stopped" else "The board restarted"
        remedy = "Look for node.stop() or machine.reset() in the app, and check the power supply."
        return [Finding(code="downtime", text=f"{what} during the run.", remedy=remedy)]
    return []


def _blocks(blame: Blame) -> bool:
    hogs = blame.share >= _HOG_SHARE and blame.mean_ms >= _HOG_MEAN_MS
    return blame.task not in _NOT_THE_APP and (hogs or blame.max_ms >= _STALL_MS)


def _blocking(blame: Blame) -> Finding:
    own_loop = blame.task == "(app loop)"
    culprit = "The app's code between its node.step() calls" if own_loop else f"Task {blame.task}"
    return Finding(
        code="blocking-task",
        text=f"{culprit} holds the loop for up to {blame.max_ms:.0f} ms, {blame.share:.1%} of the"
        " time. Messages wait meanwhile.",
        remedy="Take out its sleeps and waits: start the slow work, and finish it in"
        " node.after(ms, function).",
    )


def _nagle(result: Result, broker_held_ms: float, pairs: Pairs | None) -> Iterator[Finding]:
    # The acknowledgement must travel, too. A longer wait is the broker's own slowness.
    path_ms = result.metrics["broker_rtt_ms"].p50 or 0
    if _NAGLE_STEP_MS[0] <= broker_held_ms <= _SLOW_BROKER_MS + path_ms:
        # It holds the node's replies too, so nothing can be said of the node until it is fixed.
        yield Finding(
            code="nagle-broker",
            text=f"The broker holds the second of two packets for {broker_held_ms:.0f} ms:"
            " Nagle's algorithm is on at the broker, and meets delayed acknowledgements.",
            remedy="Put `set_tcp_nodelay true` in mosquitto.conf, or its like, and measure again.",
        )
    elif pairs and (step_ms := _node_step_ms(result, pairs, path_ms)):
        yield Finding(
            code="nagle-node",
            text=f"Replies leave the node in steps of {step_ms:.0f} ms, the mark of Nagle's"
            " algorithm on the node's socket meeting delayed acknowledgements.",
            remedy="Set TCP_NODELAY on it (setNoDelay(true) in Arduino, setsockopt(6, 1, 1) in"
            " MicroPython), and write each packet in one piece.",
        )


def _node_step_ms(result: Result, pairs: Pairs, path_ms: float) -> float | None:
    least, most = _NAGLE_STEP_MS
    if pairs.held_ms >= least and (result.board["kind"] != "echo" or pairs.held_ms <= most):
        return pairs.held_ms
    # Firmware that writes a packet in pieces is held up on the first reply already.
    beyond_ms = pairs.rtt_ms - 2 * path_ms
    return beyond_ms if result.board["kind"] == "echo" and least <= beyond_ms <= most else None


def _power_save(result: Result) -> Iterator[Finding]:
    probes = [each for each in result.probes if each.rtt_ms][: _CLUMP_PROBES[1]]
    if len(probes) < _CLUMP_PROBES[0]:
        return
    network_ms = np.array([each.network_ms or each.rtt_ms for each in probes])
    spread_ms = float(np.ptp(np.quantile(network_ms, [0.1, 0.9])))
    if spread_ms < _CLUMP_SPREAD_MS:
        return
    if period_ms := _clump_period_ms(probes, network_ms, spread_ms):
        text = f"Probes reach the node in clumps, {period_ms:.0f} ms apart: the mark of Wi-Fi power"
        text += " save." if result.board["kind"] != "echo" else " save, or of a loop that sleeps."
    elif result.conditions.get("power_save"):
        text = f"Wi-Fi power save is on, and the network's time varies by {spread_ms:.0f} ms."
    else:
        return
    remedy = "Unless it runs on a battery, set power_save = false under [wifi]"
    yield Finding(code="power-save", text=text, remedy=f"{remedy} (Arduino: WiFi.setSleep(false)).")


def _clump_period_ms(
    probes: Sequence[Probe], network_ms: np.ndarray, spread_ms: float
) -> float | None:
    """Probes leave at random times, so a rhythm in their arrivals is the path's own."""
    arrivals_s = np.array([each.sent_s for each in probes]) + network_ms / 1000
    rhythms_per_s = np.linspace(*_BEACONS_PER_S, min(int(100 * np.ptp(arrivals_s)) + 100, 20_000))
    coherence = np.abs(np.exp(2j * np.pi * np.outer(rhythms_per_s, arrivals_s)).mean(axis=1))
    periods_ms = 1000 / rhythms_per_s
    # Waiting for a beacon spreads the times over about one period. That rules out harmonics.
    coherence[(spread_ms < 0.5 * periods_ms) | (spread_ms > 1.3 * periods_ms)] = 0
    coherence[rhythms_per_s * probes[-1].sent_s < _FEWEST_CLUMPS] = 0  # One hiccup is no rhythm.
    return float(periods_ms[coherence.argmax()]) if coherence.max() >= _CLUMP_COHERENCE else None


def _distance(result: Result) -> Iterator[Finding]:
    rtt = result.metrics.get("rtt_ms")
    if not rtt or rtt.min is None or rtt.p95 is None:
        return
    # Among few probes even the quickest has waited a while for a slow loop.
    if rtt.min - (rtt.p95 - rtt.min) * 7 / rtt.n < _FAR_MS:
        return
    # A round trip that is no longer than the gap in which it arrived says nothing of the way.
    beyond_ms = [each.rtt_ms - (each.gap_ms or 0) for each in result.probes if each.rtt_ms]
    if np.quantile(beyond_ms, 0.95) < _FAR_MS:
        return
    text = f"Even the quickest round trip takes {rtt.min:.0f} ms: the way there is long."
    if (own := result.metrics.get("broker_rtt_ms")) and own.min is not None:
        text += f" The leg between this machine and the broker takes {own.min:.0f} ms of that."
    remedy = "Use a nearer broker, or bridge a local one to it. No change to the loop will help."
    yield Finding(code="distance", text=text, remedy=remedy)


def _loss(result: Result) -> Iterator[Finding]:
    counted = [result.metrics[name] for name in ("rtt_ms", "puback_ms") if name in result.metrics]
    if lost := sum(each.lost for each in counted):
        sent = lost + sum(each.n for each in counted)
        yield Finding(
            code="loss",
            text=f"{lost} of {sent} probes got no answer. TCP loses nothing while it is connected,"
            " so the node was down or stuck, the link broke or stood still, or a queue overflowed.",
            remedy="Look for reconnects in the node's log, and check its signal and power supply."
            " Send what must arrive at QoS 1.",
        )


def _keepalive(result: Result) -> Iterator[Finding]:
    keepalive_s = result.conditions.get("keepalive_s")
    if isinstance(keepalive_s, int) and keepalive_s >= _LONG_KEEPALIVE_S:
        yield Finding(
            code="long-keepalive",
            text=f"With a keep-alive of {keepalive_s} s, a dead node stays `online` for up to"
            f" {keepalive_s * 1.5:.0f} s, and a router may drop the idle connection unnoticed.",
            remedy="Set keepalive_s = 30 under [broker].",
        )
