"""Sorts what waited in the broker's session from what is live.

MQTT 3.1.1 gives a message no age. But the broker queues in order, so the node's own `online` comes
back behind all that waited. Until then this stands between the session and the router.
RabbitMQ has a second queue for subscriptions at QoS 0, whose end takes a second `online`.
"""

from mqnode.base import Any, Steps, const, log, release, store, uptime_ms
from mqnode.mqtt.framer import LinkError

_DRAIN_MS = const(5000)
_PATIENCE_MS = const(10_000)
_QOS = const(6)
_DUPLICATE = const(8)
_BUILT_IN = ("status", "set/#", "probe/in/+", "update/in", "awake")


class Resume:
    def __init__(self, link: Any, learnt: Any, reporter: Any, ids: Any) -> None:
        """Only the wake after an orderly sleep has `ids`; see `_check_for_replay`."""
        self._link, self._router, self._reporter = link, link.router, reporter
        self._on_time, self.refused = bool(ids), link.router.refused
        self._learnt, self._ids, self._greeting = learnt, ids, ""
        self._busy = self._skipped = self._is_live = False

    def drain(self, session: Any, asked: dict[str, Any]) -> Steps:
        """Before `online` is said, or one left deep in the queue could pass for the next."""
        self._session, self._asked, end_ms = session, asked, uptime_ms() + _DRAIN_MS
        if self._on_time:
            _note(session.resumed)
        self._give_up_old_filters(session)
        if not session.resumed:
            session.hand_to(self._router)
            return
        self._looks = self._link.context.schedule.add(self._look, _PATIENCE_MS, _PATIENCE_MS)
        while self._busy and uptime_ms() < end_ms:
            self._busy = False
            session.ping()
            while session.pinged and uptime_ms() < end_ms:
                yield

    def say_when_live(self, text: str) -> None:
        """Whoever reads that the node is online may send it a command at once."""
        if self._session.resumed and not self._on_time:
            self._greeting = text
        else:
            log.info(text)

    def deliver(self, topic: bytes, payload: bytes, flags: int) -> None:
        router, name = self._router, self._router.topics.name_of(topic)
        if self._ids and flags & _QOS:
            self._check_for_replay(self._link.session)
        is_live = not self._link.session.resumed or (self._is_live and flags & _QOS)
        if is_live or flags & 1:  # What is retained has no age.
            router.deliver(topic, payload, flags)
        elif name == "status":
            if self._link.phase == "online" and not flags & _DUPLICATE:
                router.deliver(topic, payload, flags)
                if self._reporter.heard:
                    self._pass_marker()
        elif name.startswith("set/"):
            router.take_waiting(name, payload, flags, not (self._on_time or self._is_live))
        elif not name.startswith("probe/"):
            self._skipped = True
        self._busy = True

    def _check_for_replay(self, session: Any) -> None:
        """A broker that crashed may restore an older save, with commands that have run since.

        Mosquitto's packet ids count on from one wake to the next, so then they go back.
        Other brokers start theirs afresh. A message that was skipped for its size took one too.
        """
        (last_id, counted_on), self._ids = self._ids, None
        first_id = session.received_id
        carries_on = first_id > 1 + session.oversize
        went_back = carries_on and counted_on and (last_id - first_id) % 65535 < 32768
        self._learnt["counts_on"] = went_back or (carries_on and first_id == last_id + 1)
        self._on_time = not went_back

    def _pass_marker(self) -> None:
        if self._greeting and not self._is_live:
            log.info(self._greeting)
        status = self._reporter.status_topic.decode()
        if self._is_live or not (self._busy and self._skipped and status in self._asked):
            self._end()
        else:  # More may lie in the other queue.
            self._is_live = True
            self._session.subscribe({status: 0})
            self._reporter.request("status")

    def _end(self) -> None:
        self._looks.cancel()
        self._session.hand_to(self._router)
        if self._skipped:  # It may have been retained just now, and that is how to get it again.
            self._session.subscribe(self._asked)
        if self._router.stale:
            self._reporter.request("health")
        if self._router.stale or self._skipped:
            release()

    def _look(self) -> None:
        if self._session.closed:
            self._looks.cancel()
        elif self._is_live:  # At QoS 0 it may have been lost.
            self._reporter.request("status")
        elif self._reporter.gave_up_hearing:
            self._learnt["session"] = "deaf"  # The next one is clean.
            self._link.fail(LinkError("without its status, it cannot tell new commands from old"))

    def _give_up_old_filters(self, session: Any) -> None:
        """An earlier app's. Where one overlaps, the broker may send each command twice."""
        path = self._link.context.settings["data_dir"] + "/subscribed.json"
        name_of, before = self._router.topics.name_of, store.load(path, list) or []
        own = sorted([each for each in self._asked if name_of(each.encode()) not in _BUILT_IN])
        if own != before:
            session.subscribe({each: None for each in before if each not in self._asked})
            store.save(path, own)


def _note(resumed: bool) -> None:
    if not (resumed or store.recall("no_session")):  # Once, on a broker that never keeps one.
        log.warn("the broker kept no session, so commands sent during the sleep are lost")
    store.remember("no_session", not resumed)
