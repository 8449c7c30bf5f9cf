"""Deep sleep that loses no reading and spends no more than its budget awake."""

import json

import machine

from mqnode.base import const, log, store, uptime_ms
from mqnode.core import shutdown
from mqnode.core.loop import Loop

_LATE_BUDGET_MS = const(5000)
_START_MS = const(120_000)  # An app that first dials later than this has skipped its wake.
_ATTEMPTS = const(2)
_LISTEN_MS = const(300)
_LISTEN_EVERY = const(50)  # Readings.
_MAX_QUIET_WAKES = const(7)
_MAX_QUIET_MS = const(3_600_000)
_SLACK_MS = const(600_000)  # A request also covers the wait for the wake, with clocks that differ.
_DAY_MS = const(86_400_000)


class Sleep:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._options = loop, loop.link.context.settings["loop"]
        self._until_ms = 0

    def sleep(self, duration_ms: int) -> None:
        if not isinstance(duration_ms, int) or not 0 < duration_ms < 1 << 31:
            raise ValueError("sleep for a whole number of milliseconds, up to 24 days")
        loop, was_running = self._loop, self._loop.running
        if loop.leaving:
            return
        loop.halt(True)
        try:
            if was_running:
                duration_ms = self._prepare(duration_ms)
        except KeyboardInterrupt:
            shutdown.stop(loop)
            raise
        except Exception as error:  # Whatever went wrong, staying awake would drain the battery.
            log.error("sleep failed to report: %r" % error)
        try:
            store.remember("crashes", None)
            if was_running:
                shutdown.close(loop)
                shutdown.save_log(loop)
        except Exception as error:
            log.error("sleep failed to save: %r" % error)
        log.info("sleeping for %d ms" % duration_ms)
        machine.deepsleep(duration_ms)

    def stay_awake(self, _topic: str, payload: bytes, _retained: bool) -> None:
        """Takes the request on `awake`: retained `{"until": <Unix ms>}`."""
        self._until_ms = 0
        try:
            self._until_ms = int(json.loads(payload)["until"]) if payload else 0
        except (ValueError, TypeError, KeyError, OverflowError):
            log.warn('ignored a stay-awake request that is not {"until": <Unix ms>}')

    def _asked_ms(self) -> int:
        """What is left of the request. Nothing without the time, since it could not expire."""
        return self._until_ms - (self._loop.clock.now_ms() or self._until_ms)

    def _stay(self, duration_ms: int) -> int:
        """Anyone may ask, so a day has only so much of it. Returns the time that it took."""
        loop, began_ms, now_ms = self._loop, uptime_ms(), self._loop.clock.steady_ms()
        day_ms, used_ms = store.recall("awake_used") or (now_ms, 0)
        if now_ms - day_ms >= _DAY_MS:
            day_ms, used_ms = now_ms, 0
        limit_ms = 1000 * self._options["awake_limit_s"]
        if self._asked_ms() > limit_ms + 2 * duration_ms + _SLACK_MS:
            log.warn("ignored a stay-awake request for more than loop.awake_limit_s")
        elif used_ms >= limit_ms:
            log.warn("ignored a stay-awake request: today's loop.awake_limit_s is used up")
        else:
            log.info("staying awake on request")
            end_ms = began_ms + min(limit_ms - used_ms, duration_ms)
            while self._asked_ms() > 0 and uptime_ms() < end_ms:  # A reset may end it at any time.
                shutdown.serve(loop, lambda: False, min(end_ms, uptime_ms() + 200))
                store.remember("awake_used", [day_ms, used_ms + uptime_ms() - began_ms])
        return uptime_ms() - began_ms

    def _prepare(self, duration_ms: int) -> int:
        """Deliver what can be delivered. Returns how long is left to sleep."""
        loop, quiet_wakes = self._loop, store.recall("quiet_wakes")
        shutdown.run_stop_hooks(loop)
        if quiet_wakes and loop.link.phase == "waiting" and not loop.link.connects:
            store.remember("quiet_wakes", quiet_wakes - 1)
            return duration_ms
        # The budget counts from the wake. An app that used it up itself still gets a short try.
        budget_ms = 1000 * self._options["awake_budget_s"]
        grace_ms = min(_LATE_BUDGET_MS, budget_ms // 4)
        deadline_ms = max(budget_ms, uptime_ms() + grace_ms)
        awake_ms = self._deliver(deadline_ms, grace_ms)
        if loop.hooks["hold"]:
            shutdown.linger(loop)
            deadline_ms = max(deadline_ms, uptime_ms() + grace_ms)
        _back_off(loop.link.connects > 0, duration_ms)
        if self._asked_ms() > 0:
            duration_ms = max(1, duration_ms - self._stay(duration_ms))
            deadline_ms = uptime_ms() + grace_ms
        if loop.sender.session and shutdown.unsent_lines(loop):
            shutdown.drain(loop, deadline_ms, 1)
        loop.sender.reporter.request("health")  # At the connect, the readings were still a backlog.
        facts = {"sleep_ms": duration_ms, "awake_ms": awake_ms}
        loop.sender.reporter.inform(dict(facts, next_due_s=(duration_ms + 999) // 1000))
        session, learnt = loop.sender.session, loop.link.learnt
        if session and shutdown.say_goodbye(loop, "sleeping", deadline_ms):
            due_ms = loop.clock.steady_ms() + duration_ms + _START_MS
            ids = session.received_id, learnt.get("counts_on")
            store.remember("slept_well", [learnt["session"], due_ms, ids])
        return duration_ms

    def _deliver(self, deadline_ms: int, grace_ms: int) -> dict[str, float]:
        """Returns the wake so far: the connect phases, the wait for acknowledgements, the rest."""
        loop, called_ms, was_online = self._loop, uptime_ms(), bool(self._loop.sender.session)
        if topic := loop.link.router.topics.of("awake"):
            loop.link.subscribe(loop.link.router.subscribe(topic, self.stay_awake, 1, False))
        shutdown.drain(loop, deadline_ms, _ATTEMPTS)
        _listen_for_ingest(loop, deadline_ms - grace_ms)
        if was_online:  # A retained request follows its SUBACK; one more round trip brings it.
            loop.sender.reporter.request("health")
            shutdown.drain(loop, deadline_ms, _ATTEMPTS)
        if loop.sender.session:
            shutdown.serve(loop, lambda: loop.clock.settled, deadline_ms - grace_ms)
        phases, total_ms = dict(loop.link.connect_ms, total=0), uptime_ms()
        phases["flush"] = total_ms - (called_ms if was_online else loop.link.online_ms)
        return dict(phases, app=max(0, total_ms - sum(phases.values())), total=total_ms)


def _listen_for_ingest(loop: Loop, deadline_ms: int) -> None:
    """Now and then. Its greeting follows a reading, and may be slower than our goodbye."""
    readings = loop.sender.readings
    is_new_run = readings.seq and readings.run.startswith(readings.boot[:8])
    if loop.sender.session and (is_new_run or -readings.first_n % _LISTEN_EVERY < readings.seq):
        shutdown.serve(loop, lambda: readings.receipts, min(uptime_ms() + _LISTEN_MS, deadline_ms))


def _back_off(reached_broker: bool, duration_ms: int) -> None:
    """After wakes that found no network, some go by with the radio off. Readings go on."""
    misses = 0 if reached_broker else (store.recall("missed_wakes") or 0) + 1
    store.remember("missed_wakes", misses)
    quiet_wakes = min(misses - 1, _MAX_QUIET_WAKES, _MAX_QUIET_MS // duration_ms)
    store.remember("quiet_wakes", max(0, quiet_wakes))
