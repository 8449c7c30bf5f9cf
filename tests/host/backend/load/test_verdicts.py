"""Each verdict against its planted cause, so strong that a busy machine cannot hide it."""

import dataclasses
import json
import shlex
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from mqrig.backend.ingest.assemble import IngestPlan
from mqrig.backend.ingest.pipeline import Work
from mqrig.backend.load import steps, users_consumer
from mqrig.backend.load.counters import BrokerCounters
from mqrig.backend.load.device import FleetPlan
from mqrig.backend.load.fanin import FaninReport
from mqrig.backend.load.fleet import SimulatedFleet
from mqrig.backend.load.verdicts import Step, StepVerdict
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.brokers.proxy import FaultProxy
from mqrig.errors import RigError
from mqrig.mqtt import wire
from mqrig.mqtt.client import Client
from mqrig.mqtt.link import CodecLink
from support.fanin import wait_until


@pytest.fixture(scope="module")
def mosquitto():
    """A step that falls behind waits for the broker's next counters."""
    with Mosquitto(options={"sys_interval": 1}) as broker:
        yield broker


@pytest.fixture
def fleet(mosquitto, prefix):
    with SimulatedFleet(FleetPlan(mosquitto.address, 20, prefix)) as fleet:
        yield fleet


@pytest.fixture
def proxy(mosquitto):
    with FaultProxy(mosquitto.address) as proxy:
        yield proxy


def run_step(fleet, per_s, duration_s=1.5, drain_timeout_s=0.2, **changes):
    plan = IngestPlan(fleet.plan.address, topic_filter=f"{fleet.plan.prefix}/+/telemetry")
    plan = dataclasses.replace(plan, **changes)
    with Client(fleet.plan.address) as client:
        counters = BrokerCounters(client)
        return steps.try_ingest(fleet, plan, counters, per_s, duration_s, drain_timeout_s)


@contextmanager
def while_sending(fleet, act):
    """Calls `act(seconds since the first reading)` every 20 ms."""
    ended = threading.Event()

    def repeat():
        start_s = None
        while not ended.wait(0.02):
            if fleet.taken:
                start_s = start_s or time.monotonic()
                act(time.monotonic() - start_s)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def test_an_easy_rate_keeps_up_and_is_reported(mqrig):
    options = "--devices 10 --rate 20 --step-s 3 --json r.json --html r.html"
    run = mqrig("fanin", *options.split())
    report = json.loads(Path("r.json").read_text())
    assert run.code == 0
    assert [(each["verdict"], each["lost"]) for each in report["steps"]] == [("keeping up", 0)]
    (step,) = report["steps"]
    assert (step["target_per_s"], step["sent"]) == (20, 60)
    assert report["sustained_per_s"] == step["sent_per_s"]
    for text in (run.out, Path("r.html").read_text()):
        assert f"Highest rate sustained: {report['sustained_per_s']:.0f} msg/s" in text
    assert Path("r.html").read_text().count("data:image/svg+xml") == 2


def test_a_slow_sink_is_a_processing_limit(fleet):
    step = run_step(fleet, 400, 2.5, work=Work(ms=20, workers=2))
    assert step.verdict is StepVerdict.PROCESSING
    assert step.done_per_s <= 110
    assert step.drain_s is None


def test_a_narrow_window_on_a_long_path_is_a_session_limit(fleet, proxy):
    proxy.delay(150)
    step = run_step(fleet, 100, broker=proxy.address, window=1)
    assert step.verdict is StepVerdict.SESSION


def test_a_window_that_starves_the_workers_is_a_session_limit_too(fleet):
    step = run_step(fleet, 400, window=2, work=Work(ms=50, workers=100))
    assert step.verdict is StepVerdict.SESSION


def test_a_path_that_slowly_clogs_shows_as_growing_lag(fleet, proxy):
    with while_sending(fleet, lambda elapsed_s: proxy.delay(100 * min(elapsed_s, 5))):
        step = run_step(fleet, 100, 4.5, drain_timeout_s=30, broker=proxy.address)
    assert step.verdict is StepVerdict.LAG_GROWS
    assert step.lag_p99_ms > 300


def test_a_cut_link_is_a_disconnect(fleet, proxy):
    with while_sending(fleet, lambda _: len(proxy.connections) == 1 and proxy.reset()):
        step = run_step(fleet, 100, 1, drain_timeout_s=30, broker=proxy.address)
    assert (step.verdict, step.lost) == (StepVerdict.DISCONNECTED, 0)


@pytest.mark.parametrize("drain_timeout_s", [30, 0])
def test_a_short_broker_queue_drops_as_many_as_the_broker_admits(drain_timeout_s):
    with (
        Mosquitto(options={"max_queued_messages": 20, "sys_interval": 1}) as broker,
        SimulatedFleet(FleetPlan(broker.address, 10)) as fleet,
        Client(broker.address) as client,
    ):
        counters = BrokerCounters(client)
        step = run_step(fleet, 400, 1, drain_timeout_s, window=5, work=Work(ms=20))
        admitted = counters.fresh(fleet.idle).dropped
    assert step.verdict is StepVerdict.DROPPED
    assert step.lost == pytest.approx(admitted, abs=10)  # Markers drop too.


def test_an_impossible_rate_is_the_generators_limit(fleet, monkeypatch):
    idle = fleet.idle
    monkeypatch.setattr("mqrig.backend.load.fleet.READINGS_PER_TURN", 1)
    monkeypatch.setattr(fleet, "idle", lambda duration_s: idle(max(duration_s, 0.05)))
    step = run_step(fleet, 1000, drain_timeout_s=30)
    assert step.verdict is StepVerdict.GENERATOR
    assert step.sent_per_s <= 20


def made_up_step(per_s, backlog_at, **changes):
    backlog = [(n / 10, round(backlog_at(n / 10))) for n in range(50)]
    rates = dict.fromkeys(["target_per_s", "sent_per_s", "done_per_s"], per_s)
    return Step(**rates, sent=5 * per_s, backlog=backlog, busy=1, **changes)


@pytest.mark.parametrize(
    ("backlog_at", "verdict"),
    [
        (lambda s: 900 if 3.5 < s < 4.5 else 5, StepVerdict.KEEPING_UP),
        (lambda s: 1000 * min(s, 0.4), StepVerdict.KEEPING_UP),
        (lambda s: 50 * s, StepVerdict.LAG_GROWS),
        (lambda s: 1000 * max(s - 2, 0), StepVerdict.PROCESSING),
    ],
    ids=["a passing stall", "a long steady path", "5% short", "a sink that stops"],
)
def test_only_lasting_growth_counts(backlog_at, verdict):
    assert made_up_step(1000, backlog_at).verdict is verdict


@pytest.mark.parametrize(("capacity", "best"), [(5600, 5000), (300, 250), (5, None)])
def test_the_climb_closes_in_on_the_limit(capacity, best):
    tried = list(steps.climb(lambda rate: made_up_step(rate, lambda _: 0, lost=rate > capacity)))
    found = FaninReport(broker={}, conditions={}, steps=tried).best
    assert (found and found.target_per_s) == best


def test_a_stock_queue_is_called_too_short_only_for_what_it_would_drop():
    window, offered = 30, 1200
    with Mosquitto() as stock, Client(stock.address) as device:
        client = Client(stock.address, version=wire.MQTT_5)
        client.wishes["ReceiveMaximum"] = window
        link = CodecLink(client, wire.Decoder(wire.MQTT_5, wire.Publish))
        with link.socket:
            link.send(wire.subscribe(wire.MQTT_5, "t"))
            wait_until(lambda: link.read() or link.decoder.answers)
            for _ in range(offered):
                device.send("t", "reading", qos=1)
            device.publish("t", "reading")
            payloads = []
            while b"end" not in payloads:
                link.await_bytes(0.1)
                taken = link.read() or []
                payloads += [each.payload for each in taken]
                link.send(wire.pubacks(each.token[1] for each in taken))
                device.publish("t", "end")
        facts = {"broker": {"version": stock.version}}
    facts["conditions"] = {"window": window, "broker_queue": 200_000}
    held = payloads.count(b"reading")
    for peak in (held, held + 1):
        report = FaninReport(**facts, steps=[made_up_step(1000, lambda _, peak=peak: peak)])
        assert report.needed_a_roomy_queue == (peak > held)


def test_ctrl_c_keeps_the_steps_so_far_and_a_busy_sink_is_named(mqrig, monkeypatch):
    def climb(*_):
        yield made_up_step(500, lambda _: 0)
        yield made_up_step(1000, lambda s: 50 * s)
        raise KeyboardInterrupt

    monkeypatch.setattr(steps, "climb", climb)
    run = mqrig("fanin", "--devices", 1, "--payload-bytes", 262_144, "--json", "r.json")
    report = json.loads(Path("r.json").read_text())
    assert (run.code, report["interrupted"], report["sustained_per_s"]) == (130, True, 500)
    assert "The sink was busy 100% of the time" in run.out
    assert report["conditions"]["broker_queue"] == 1024  # 256 MB of such messages.


def test_a_filter_that_misses_the_fleet_is_refused_first(mqrig):
    run = mqrig("fanin", "--topic", "devices/telemetry")
    assert run.code == 2
    assert "does not match the fleet's topics" in run.err
    assert "Connecting" not in run.err


def test_access_rules_that_deliver_nothing_are_named(monkeypatch):
    monkeypatch.setattr("mqrig.backend.load.consumer.FIRST_DELIVERY_S", 0.3)
    with (
        Mosquitto(acl="topic write devices/#\n") as broker,
        SimulatedFleet(FleetPlan(broker.address, 1)) as fleet,
        pytest.raises(RigError, match="access rules"),
    ):
        run_step(fleet, 10)


def test_the_users_consumer_is_judged_by_the_broker(tmp_path):
    python = shlex.quote(sys.executable)

    def judge(per_s):
        ingest = f"ingest --broker {{broker}} --db {per_s}.db --window 10 --work-ms 20"
        options = f"-m mqrig fanin --devices 10 --rate {per_s} --step-s 1 --json {per_s}.json"
        command = [sys.executable, *options.split(), "--consumer", f"{python} -m mqrig {ingest}"]
        code = subprocess.run(command, cwd=tmp_path, timeout=170).returncode
        return code, json.loads((tmp_path / f"{per_s}.json").read_text())["steps"][0]

    with ThreadPoolExecutor() as pool:  # Both mostly wait for the broker's counters.
        (easy_code, easy), (hard_code, hard) = pool.map(judge, [5, 300])
    assert (easy_code, hard_code) == (0, 1)
    assert (easy["verdict"], hard["verdict"]) == (StepVerdict.KEEPING_UP, StepVerdict.LAG_GROWS)
    assert hard["done_per_s"] < 150


def test_a_users_consumer_that_crashes_is_named(mqrig):
    run = mqrig("fanin", "--devices", 1, "--consumer", "sh -c 'exit 7'")
    assert run.code == 2
    assert "ended with code 7" in run.err


def test_a_users_consumer_with_the_wrong_filter_is_told_so(mqrig, monkeypatch):
    monkeypatch.setattr(users_consumer, "SUBSCRIBE_TIMEOUT_S", 0)
    with Mosquitto() as broker, Client(broker.address) as consumer:
        consumer.subscribe("sensors/+/telemetry")
        run = mqrig("fanin", "--devices", 1, "--consumer", "running", "--broker", broker.address)
    assert run.code == 2
    assert "no subscription matches" in run.err
