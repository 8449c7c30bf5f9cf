"""Variants of one set-up, measured in turns so that a drifting network favours none of them."""

import math
import random
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from mqrig.bench.bench import Bench
from mqrig.brokers.bridge import NAGLE_REMEDY, bridged
from mqrig.errors import UsageError
from mqrig.measure import phases
from mqrig.measure.plan import RADIO_RATE_PER_S, SLOW_RATE_PER_S, Plan
from mqrig.measure.profile import Profile
from mqrig.measure.recording import Recorder
from mqrig.measure.remedies import finding
from mqrig.measure.result import WORDS, Cell, Result
from mqrig.measure.subjects.base import StartedApp
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.nagle import nagle_step_ms
from mqrig.mqtt.prober import Trip, round_trips
from mqrig.project.app import read_app
from mqrig.project.bundle import Deployment
from mqrig.settings import change_settings
from mqrig.util import paths
from mqrig.util.scratch import ScratchFolder
from mqrig.util.stats import Summary

AXES = ("tls", "qos", "size", "rate", "power", "loop", "hops")

_ROUNDS = 3
_ROUND_S = 1.5
_FEWEST_PER_ROUND = 4
_SIZES_BYTES = (256, 2048)
_STOCK_LOOP = paths.FIRMWARE / "loops" / "stock.py"
_SLEEPY_PAUSE_MS = 1000
_STOCK_BRIDGE_PER_S = 8.0  # At a faster pace, the next probe would free the reply that is held.
_STEADY_MS = 25
_DELAYED_ACK_S = 0.25  # Linux takes 40 ms, and Windows 200.


@dataclass
class _Variant:
    axis: str
    name: str
    deployment: Deployment | None = None
    """If it needs another than the baseline's."""
    stock_pause_ms: int = 0
    qos: int | None = None
    payload_bytes: int | None = None
    rate_per_s: float | None = None
    flip_power_save: bool = False
    bridges: int = 0
    nodelay: bool = True
    trips: list[Trip] = field(default_factory=list)
    profile: Profile = field(default_factory=Profile)
    connects: list[phases.Times] = field(default_factory=list)


def parse_axes(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    if not set(names) <= {"all", *AXES}:
        raise UsageError(f"--matrix: give all, or some of {','.join(AXES)}")
    return [axis for axis in AXES if axis in names or "all" in names]


def write_stock_app(folder: Path, pause_ms: int) -> Path:
    app = folder / "main.py"
    app.write_bytes(_STOCK_LOOP.read_bytes() + b"\nrun(%d)\n" % pause_ms)
    return app


def add_matrix(result: Result, app: StartedApp, plan: Plan, axes: Collection[str]) -> None:
    """`result` is the rig's plain measurement, whose conditions are the baseline."""
    variants = list(_variants(result, app.bench, plan, axes))
    turns = [turn for _ in range(_ROUNDS) for turn in _shuffled(variants)]
    try:
        _take_turns(app, turns, plan, _rate_per_s(result))
    finally:
        result.matrix = [_cell(variant) for variant in variants] if variants[0].trips else []
    judge_bridges(result)


def _rate_per_s(result: Result) -> float:
    return result.conditions.rate_per_s or RADIO_RATE_PER_S


def _take_turns(app: StartedApp, turns: Sequence[_Variant], plan: Plan, rate_per_s: float) -> None:
    bench, baseline = app.bench, app.bench.deployment
    assert baseline is not None
    for done, variant in enumerate(turns):
        if (wanted := variant.deployment or baseline) is not bench.deployment:
            bench.deploy(wanted)
        plan.progress(f"Comparing: {variant.name}", done, len(turns))
        with ExitStack() as stack:
            _take_turn(app, variant, plan, rate_per_s, _far_end(bench, variant, stack))
    if bench.deployment is not baseline:
        bench.deploy(baseline)


def _variants(
    result: Result, bench: Bench, plan: Plan, axes: Collection[str]
) -> Iterator[_Variant]:
    baseline, has_mqnode = bench.deployment, result.conditions.client == "mqnode"
    assert baseline is not None
    yield _Variant("baseline", f"{'mqnode' if has_mqnode else 'the app'}, as above")
    if not has_mqnode and (left_out := [axis for axis in ("tls", "loop") if axis in axes]):
        result.notes.append(f"Left out, as the app's source decides it: {', '.join(left_out)}.")
        axes = set(axes) - set(left_out)
    if "tls" in axes and bench.broker.private:
        name, scheme = ("without TLS", "mqtt") if baseline.broker.tls else ("TLS", "mqtts")
        yield _Variant("tls", name, replace(baseline, broker=bench.broker.address_for(scheme)))
    elif "tls" in axes:
        result.notes.append("Plain against TLS needs a private broker, so it was left out.")
    if "qos" in axes:
        yield _Variant("qos", f"QoS {1 - plan.qos}", qos=1 - plan.qos)
    for size in _SIZES_BYTES if "size" in axes else ():
        if size != plan.payload_bytes and size <= bench.settings.broker.max_message_bytes:
            yield _Variant("size", f"{size} bytes", payload_bytes=size)
    yield from _radio(result, bench, axes)
    if "loop" in axes:
        yield from _loops(result, bench, baseline)
    if "hops" in axes:
        yield from _hops(result, bench)


def _radio(result: Result, bench: Bench, axes: Collection[str]) -> Iterator[_Variant]:
    """Power save shows only at a pace that lets the radio doze, so both paces are tried."""
    already_slow = _rate_per_s(result) <= SLOW_RATE_PER_S
    speed_up = already_slow and not bench.remote
    pace, rate_per_s = ("fast", RADIO_RATE_PER_S) if speed_up else ("slow", SLOW_RATE_PER_S)
    if "rate" in axes or "power" in axes:
        yield _Variant("rate", f"{pace} probes", rate_per_s=rate_per_s)
    if "power" in axes:
        name = f"power save {'off' if result.conditions.power_save else 'on'}"
        yield _Variant("power", name, flip_power_save=True)
        yield _Variant("power", f"{name}, {pace}", rate_per_s=rate_per_s, flip_power_save=True)
        if bench.board.kind == "virtual":
            result.notes.append("Power save on the virtual board is a model, not a radio.")


def _loops(result: Result, bench: Bench, baseline: Deployment) -> Iterator[_Variant]:
    wait = "fast" if bench.settings.loop.wait == "low_power" else "low_power"
    settings = change_settings(baseline.settings, {"loop": {"wait": wait}})
    yield _Variant("loop", f"mqnode, {wait} wait", replace(baseline, settings=settings))
    if bench.broker.address.tls:
        result.notes.append("The stock umqtt loops speak plain MQTT only, so they were left out.")
        return
    if result.conditions.tls:
        result.notes.append("The stock umqtt loops ran without TLS.")
    sleepy = "sleep(1)", _SLEEPY_PAUSE_MS, 1000 / _SLEEPY_PAUSE_MS
    for name, pause_ms, per_s in (("polled fast", 1, None), sleepy):
        with ScratchFolder("loops") as folder:
            app = read_app(write_stock_app(Path(folder), pause_ms))
        stock = replace(baseline, app=app, broker=bench.broker.address, tap=None)
        yield _Variant("loop", f"stock umqtt, {name}", stock, pause_ms, qos=0, rate_per_s=per_s)


def _hops(result: Result, bench: Bench) -> Iterator[_Variant]:
    if not (bench.broker.private and bench.broker.private.kind == "mosquitto"):
        result.notes.append(WORDS["no-hops"])
        return
    yield _Variant("hops", "1 bridge", bridges=1)
    yield _Variant("hops", "2 bridges", bridges=2)
    rate_per_s = min(_STOCK_BRIDGE_PER_S, _rate_per_s(result))
    name = "1 stock bridge, QoS 1"
    yield _Variant("hops", name, qos=1, rate_per_s=rate_per_s, bridges=1, nodelay=False)
    result.notes.append("The first row has no bridge. Bridges run on this machine, without TLS.")


def _far_end(bench: Bench, variant: _Variant, stack: ExitStack) -> BrokerAddress:
    """Bridges last for one turn, so that they carry no other variant's probes."""
    address = bench.broker.address
    for _ in range(variant.bridges):
        bridge = bridged(address, bench.node.topics("probe/#"), variant.nodelay)
        address = stack.enter_context(bridge).address
    return address


def judge_bridges(result: Result) -> None:
    """The tuned bridge is the control: a busy machine or a node's own waits slow it as well."""
    cells = [each for each in result.matrix if each.axis == "hops"]
    if not cells:
        return
    direct, tuned, stock = (x.metrics["rtt_ms"] for x in (result.matrix[0], cells[0], cells[-1]))
    if result.conditions.power_save or not (stock.n and _is_steady(direct, tuned)):
        result.notes.append(WORDS["unsteady-bridge"])
    elif step_ms := nagle_step_ms([ms - direct.quantile(0.5) for ms in stock.samples or ()]):
        found = finding("nagle-bridge", step_ms=step_ms, row=cells[-1].name, advice=NAGLE_REMEDY)
        result.findings.append(found)


def _is_steady(direct: Summary, tuned: Summary) -> bool:
    if not (direct.n and tuned.n):
        return False
    return max(direct.quantile(0.75), tuned.quantile(0.5)) < direct.quantile(0.25) + _STEADY_MS


def _shuffled(variants: Sequence[_Variant]) -> list[_Variant]:
    """In random order, but with those that share a deployment together."""
    plain = [each for each in variants if not each.deployment]
    groups = [random.sample(plain, len(plain)), *([each] for each in variants if each.deployment)]
    return [each for group in random.sample(groups, len(groups)) for each in group]


def _take_turn(
    app: StartedApp, variant: _Variant, plan: Plan, usual_per_s: float, via: BrokerAddress
) -> None:
    rate_per_s = variant.rate_per_s or usual_per_s
    seconds = plan.samples / _ROUNDS / usual_per_s if plan.samples else _ROUND_S
    kinds = ["echo"] * max(math.ceil(seconds * rate_per_s), _FEWEST_PER_ROUND)
    bench, qos = app.bench, plan.qos if variant.qos is None else variant.qos
    own_plan = Plan(qos=qos, payload_bytes=variant.payload_bytes or plan.payload_bytes)
    with app.prober(own_plan, via) as prober:
        if variant.stock_pause_ms:
            variant.trips += prober.run_singly(kinds, rate_per_s, variant.stock_pause_ms)
            return
        power_save = app.saves_power()
        if variant.flip_power_save:
            bench.control("power_save", on=not power_save)
        prober.greet()
        with Recorder(prober, bench.topic) as recorder:
            # A bridge's dialling end always has Nagle on, and the recorder's PUBACK went that way.
            time.sleep(_DELAYED_ACK_S if variant.bridges else 0)
            trips = prober.run(kinds, rate_per_s)
            variant.profile.watched += filter(None, [recorder.stop()])
        prober.drain(trips)
        variant.trips += trips
        if variant.flip_power_save:
            bench.control("power_save", on=power_save)
    connects = phases.NodeTimes(bench.node, bench.started_at).read("connect_ms")
    variant.connects += [each for each in connects[:1] if each not in variant.connects]


def _cell(variant: _Variant) -> Cell:
    metrics = {"rtt_ms": round_trips(variant.trips)}
    if variant.profile.watched:
        metrics["loop_delay_ms"] = variant.profile.loop_delay()
    if variant.axis in ("baseline", "tls") and variant.connects:
        metrics["connect_ms"] = phases.connect_time(variant.connects)
    return Cell(axis=variant.axis, name=variant.name, metrics=metrics)
