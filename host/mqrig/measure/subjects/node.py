"""A node with mqnode: a deployed one, seen over MQTT alone, or one that the rig has started."""

from functools import partial

from mqrig.bench.bench import Bench
from mqrig.errors import RigError
from mqrig.measure import phases, replies
from mqrig.measure.findings import explain_downtime
from mqrig.measure.plan import Plan
from mqrig.measure.profile import Profile
from mqrig.measure.recording import Recorder
from mqrig.measure.remedies import finding
from mqrig.measure.result import WORDS, Result
from mqrig.measure.subjects.base import (
    FellAsleep,
    StartedApp,
    Subject,
    choose_topic,
    describe_bench,
    probe_routes,
)
from mqrig.mqtt.prober import Prober, Trip
from mqrig.node.online import is_up
from mqrig.node.view import NodeView
from mqrig.util.deadline import Deadline
from mqrig.util.stats import Summary

WAKE_TIMEOUT_S = 30
_RETAINED_TIMEOUT_S = 3
_GREETINGS, _SLOW_PASS_MS = 3, 100


class DeployedNode(Subject):
    """Unless it is told to send a command, it sends only probes, which change nothing."""

    # A node times a few dozen PUBACKs at once, and a broker has 10 or 20 messages in flight.
    most_probes_per_pass = (100, 6)
    times_pubacks = True

    def __init__(self, node: NodeView, result: Result | None = None, since: int = 0) -> None:
        self.node, self.since = node, since
        self.broker, self.pacer, self.topics = node.broker, node.pacer, node.topics
        self.routes = probe_routes(node.topics)
        self.result = result or _describe(node)
        self.result.conditions.client = "mqnode"

    def check_awake(self) -> None:
        if self.node.slept_at >= self.since:
            raise FellAsleep

    def greet(self, prober: Prober, plan: Plan) -> Trip:
        self.check_awake()
        if not (first := prober.greet()):
            raise RigError(f"no probe was answered: {self.likely_cause()}")
        echoes = [first]  # Any one of them may slip in between two passes of a slow loop.
        while len(echoes) < _GREETINGS and replies.gap_ms(echoes[-1]) < _SLOW_PASS_MS:
            echoes += prober.run_singly(["echo"], self.bearable_rate_per_s(plan), 0)
        self.pass_s = max(map(replies.gap_ms, echoes)) / 1000
        return first

    def note_work(self, recorder: Recorder, profile: Profile) -> None:
        profile.work += filter(None, [recorder.work(self.pass_s)])

    def command_topic(self, given: str, profile: Profile) -> str:
        """A command's name will do, and so will its topic on a node with another id."""
        if not profile.work:
            return given
        own, name = self.node.topics, given.rpartition("set/")[2]
        choices = [self.bench.mount + given if self.bench else given]
        choices += [own(f"set/{name}")] if own.has("set") else []
        return choose_topic(given, choices, [each.filter for each in profile.work[0].handlers])

    def time_starts(self, plan: Plan, profile: Profile, answers: bool) -> None:
        if self.node.slept_at >= 0:
            self.result.notes.append(WORDS["last-wake"])
        phases.NodeTimes(self.node, 0).add_to(self.result)
        if profile.work:
            self.result.longest_since_boot = profile.work[-1].longest
        elif answers:
            self.result.notes.append("Its mqnode is too old to say which tasks did not run.")

    def conclude(self, profile: Profile, fell_silent: bool) -> None:
        conditions, keepalive_s = self.result.conditions, self.node.info.get("keepalive_s")
        conditions.keepalive_s = keepalive_s if isinstance(keepalive_s, int) else None
        conditions.power_save = self.saves_power()
        if fell_silent and self.node.status == "online":
            self.result.findings.append(finding("hang"))

    def saves_power(self) -> bool:
        return bool(self.node.info.get("power_save"))

    def likely_cause(self) -> str:
        node = self.node
        if node.status != "online":
            return f"the node is {node.status} now; did its app end, or did it lose its link?"
        if not node.info:
            return "it is not mqnode; give its own echo topics with --echo-to and --echo-from"
        return (
            "the node counts as online, so its loop is stuck, its link has only just died, or the"
            f" broker's access rules deny {node.topics('probe/#')}"
        )


def _describe(node: NodeView) -> Result:
    if not node.wait("status", timeout_s=_RETAINED_TIMEOUT_S):
        raise RigError(
            f"{node.broker.address} has nothing at {node.topics('status')};"
            " check the id and --prefix, or list the nodes with `mqrig watch`"
        )
    if node.status not in ("online", "sleeping"):
        raise RigError(f"{node.id} is {node.status}; check its power and its Wi-Fi")
    node.wait("info", timeout_s=_RETAINED_TIMEOUT_S)
    versions = {key: str(node.info[key]) for key in ("micropython",) if key in node.info}
    board = {"kind": "device", "id": node.id, "chip": str(node.info.get("machine", ""))}
    return Result(board=board | versions, broker=node.broker.describe())


class NodeApp(DeployedNode, StartedApp):
    def __init__(self, bench: Bench) -> None:
        assert bench.deployment
        super().__init__(bench.node, describe_bench(bench), bench.started_at)
        self.bench = bench
        self.keepalive_s = bench.deployment.settings.broker.keepalive_s
        self.will_topic = bench.topic("status")
        self._log_mark = bench.board.log.mark()
        self._times = phases.NodeTimes(bench.node, bench.started_at)
        self._stuck = False

    def time_starts(self, plan: Plan, profile: Profile, answers: bool) -> None:
        result, node, lost = self.result, self.node, 0
        if node.status not in ("online", "sleeping"):
            result.notes.append(f"The node was {node.status} at the end of the run.")
        elif answers and node.slept_at < self.since:
            takes_s = (phases.connect_time(self._times.read("connect_ms")).min or 0) / 1000
            lost = phases.repeat_connects(result, self.bench, plan, self._reconnect, 1, takes_s)
        if sleeps := node.slept_at >= self.since:  # Perhaps only after some probes were answered.
            result.forget_probes()
            profile.watched.clear()
            result.notes = ["The app sleeps, so its wakes were timed in place of round trips."]
            lost = phases.repeat_wakes(result, plan, self._wake, lambda: self._count("awake_ms"))
        self._stuck = bool(lost) and not sleeps
        self._times.add_to(result)
        timed = result.metrics.setdefault("awake_ms" if sleeps else "connect_ms", Summary.of([]))
        timed.lost = lost

    def conclude(self, profile: Profile, fell_silent: bool) -> None:
        sleeps = "awake_ms" in self.result.metrics
        downtime = explain_downtime(self.bench.board.log.lines(self._log_mark), sleeps)
        explained = downtime or sleeps or self.noticed_s(self._log_mark)
        super().conclude(profile, (fell_silent or self._stuck) and not explained)
        self.result.findings += downtime
        if trouble := self.bench.last_trouble():
            self.result.notes.append(f"The node's last complaint: {trouble}")

    def likely_cause(self) -> str:
        trouble = self.bench.last_trouble()
        return f"the node's last complaint was `{trouble}`" if trouble else super().likely_cause()

    def noticed_s(self, since: int) -> float | None:
        lines = self.bench.board.log.lines(since)
        return next((each.monotonic_s for each in lines if "offline: " in each.message), None)

    def await_return(self, since: int, node_since: int, timeout_s: float) -> float | str:
        online = partial(self.node.wait, "status", is_up, node_since, 0)
        if back := Deadline(timeout_s).poll(lambda: self.crash(since) or online()):
            return f"crashed: {back}" if isinstance(back, str) else back.received_s
        trouble = self.bench.last_trouble()
        return f"hung: not back in {timeout_s:g} s" + (f" ({trouble})" if trouble else "")

    def _count(self, metric: str) -> int:
        return len(self._times.read(metric))

    def _reconnect(self) -> None:
        bench = self.bench
        marks = bench.node.mark(), bench.board.log.mark()
        bench.control("reconnect")
        online = bench.wait_online(*marks)
        if online.text == "sleeping":
            raise RigError("the node went to sleep")
        # Not from the mark: the report of the connection before may have come after that.
        bench.node.wait("info", since=bench.node.mark_of(online))
        self._count("connect_ms")

    def _wake(self) -> None:
        node, mark = self.node, self.node.mark()
        phases.hasten_wake(self.bench, node.info.get("sleep_ms", 0), self.result)
        if not node.wait("status", lambda each: each.text == "sleeping", mark, WAKE_TIMEOUT_S):
            raise RigError(f"the node did not go back to sleep in {WAKE_TIMEOUT_S:g} s")
