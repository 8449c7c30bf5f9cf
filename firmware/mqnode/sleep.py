"""Deep sleep that loses no reading and spends no more than its budget awake."""

import json

import machine
from micropython import const

from mqnode import carry, farewell, log
from mqnode.uptime import uptime_ms

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mqnode.node import Node

_LATE_BUDGET_MS = const(5000)
_ATTEMPTS = const(2)
_MAX_QUIET_WAKES = const(7)
_MAX_QUIET_MS = const(3_600_000)


class _StayAwake:
    """The request on `<prefix>/<id>/awake`: retained `{"until": <Unix ms>}`."""

    def __init__(self, node: "Node") -> None:
        self._clock = node.clock
        self._until_ms = 0
        node.subscribe(node.topic("awake"), self.stay_awake, 1)

    def stay_awake(self, _topic: str, payload: bytes, _retained: bool) -> None:
        self._until_ms = 0
        try:
            self._until_ms = int(json.loads(payload)["until"]) if payload else 0
        except (ValueError, TypeError, KeyError, OverflowError):
            log.warn('ignored a stay-awake request that is not {"until": <Unix ms>}')

    def holds(self) -> bool:
        """Never without the time: the request could not expire."""
        now_ms = self._clock.now_ms()
        return now_ms is not None and now_ms < self._until_ms


def sleep(node: "Node", duration_ms: int) -> None:
    if not isinstance(duration_ms, int) or not 0 < duration_ms < 1 << 31:
        raise ValueError("sleep for a whole number of milliseconds, up to 24 days")
    if node.leaving:
        return
    stopped, node.running, node.leaving = not node.running, False, True
    try:
        if not stopped:
            duration_ms = _prepare(node, duration_ms)
    except KeyboardInterrupt:
        node.running = True
        node.stop(connect=False)
        raise
    except Exception as error:  # Whatever went wrong, staying awake would drain the battery.
        log.error("sleep failed to report: %r" % error)
    try:
        if not stopped:
            farewell.close(node)
        carry.put("crashes", 0)
    except Exception as error:
        log.error("sleep failed to save: %r" % error)
    log.info("sleeping for %d ms" % duration_ms)
    machine.deepsleep(duration_ms)


def _prepare(node: "Node", duration_ms: int) -> int:
    farewell.run_stop_hooks(node)
    quiet_wakes = carry.get("quiet_wakes")
    if quiet_wakes and node.link.phase == "waiting" and not node.link.connects:
        carry.put("quiet_wakes", quiet_wakes - 1)
        return duration_ms
    return _report(node, duration_ms)


def _report(node: "Node", duration_ms: int) -> int:
    """Deliver what can be delivered. Returns how long is left to sleep."""
    called_ms = uptime_ms()
    connected_before = node.online
    budget_ms = 1000 * node.settings["loop"]["awake_budget_s"]
    # The budget counts from the wake. An app that used it up itself still gets a short try.
    grace_ms = min(_LATE_BUDGET_MS, budget_ms // 4)
    deadline_ms = max(budget_ms, called_ms + grace_ms)
    request = _StayAwake(node)
    farewell.drain(node, deadline_ms, _ATTEMPTS)
    if connected_before:  # A retained request follows its SUBACK; one more round trip brings it.
        node.reporter.request("health")
        farewell.drain(node, deadline_ms, _ATTEMPTS)
    if node.online:
        farewell.serve(node, lambda: node.clock.settled, deadline_ms - grace_ms)
        timeless_wakes = 0 if node.clock.is_fresh() else (carry.get("timeless_wakes") or 0) + 1
        carry.put("timeless_wakes", timeless_wakes)
    awake_ms = _awake_ms(node, called_ms, connected_before)
    _back_off(node.link.connects > 0, duration_ms)
    if request.holds():
        log.info("staying awake on request")
        wake_ms = uptime_ms() + duration_ms
        farewell.serve(node, lambda: not request.holds(), wake_ms)
        duration_ms = max(1, wake_ms - uptime_ms())
        deadline_ms = uptime_ms() + grace_ms
    next_due_s = (duration_ms + 999) // 1000
    node.reporter.extra_info.update(sleep_ms=duration_ms, awake_ms=awake_ms, next_due_s=next_due_s)
    node.reporter.request("info")
    farewell.say_goodbye(node, b"sleeping", deadline_ms)
    return duration_ms


def _awake_ms(node: "Node", called_ms: int, connected_before: bool) -> dict[str, float]:
    """The wake so far: the connect phases, waiting for acknowledgements, and the rest."""
    phases = dict(node.link.connect_ms)
    total_ms = uptime_ms()
    phases.pop("total", 0)
    phases["flush"] = total_ms - (called_ms if connected_before else node.link.online_ms)
    phases["app"] = max(0, total_ms - sum(phases.values()))
    phases["total"] = total_ms
    return phases


def _back_off(reached_broker: bool, duration_ms: int) -> None:
    """After wakes that found no network, some go by with the radio off. Readings go on."""
    misses = 0 if reached_broker else (carry.get("missed_wakes") or 0) + 1
    carry.put("missed_wakes", misses)
    quiet_wakes = min(misses - 1, _MAX_QUIET_WAKES, _MAX_QUIET_MS // duration_ms)
    carry.put("quiet_wakes", max(0, quiet_wakes))
