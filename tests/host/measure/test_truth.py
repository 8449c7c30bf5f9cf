"""Planted causes on the virtual board: the figures must match, and the findings name them.

What only real time can show is in tests/bench/bench_accuracy.py and bench_findings.py.
"""

import re

import pytest

from mqrig.bench.bench import Bench
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.errors import RigError
from mqrig.measure.plan import Plan
from mqrig.measure.run import measure
from support.measuring import blocking_app, codes, measure_steadily, own_codes, write_app
from support.virtual import until

QUICK = Plan(skip_s=0, samples=40, rate_per_s=100, connects=1)


@pytest.fixture(scope="module")
def shared_rig():
    with Bench(proxy=True) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    shared_rig.proxy.tap = None
    shared_rig.proxy.heal()
    return shared_rig


def start_with_clock(rig):
    rig.start()
    assert rig.node.wait("info", lambda info: info.json()["ts"], rig.started_at, timeout_s=30)


@pytest.mark.parametrize("qos", [0, 1])
def test_a_run_has_every_figure(rig, qos):
    start_with_clock(rig)
    result = measure(rig, Plan(skip_s=0, samples=40, qos=qos, rate_per_s=100, connects=3))
    counts = {name: (each.n, each.lost) for name, each in result.metrics.items()}
    assert (counts["connect_ms"], counts["rtt_ms"], counts["puback_ms"]) == (
        (3, 0),
        (40, 0),
        (10, 0),
    )
    assert {"wifi", "tcp", "mqtt", "subscribe"} <= set(result.phases["connect_ms"])
    assert result.metrics["tcp_rtt_ms"].min > 0
    assert result.metrics["uplink_ms"].n > 0
    assert result.board["kind"] == "virtual"


def test_an_idle_loop_has_no_delay_and_no_finding(rig):
    rig.start()
    result = measure_steadily(rig, samples=20)
    assert result.metrics["loop_delay_ms"].p50 < 2
    assert own_codes(result) == []


def test_a_blocking_task_is_measured_and_named(rig, tmp_path):
    rig.start(blocking_app(tmp_path, 100))
    result = measure_steadily(rig, samples=40, rate_per_s=100)
    delay = result.metrics["loop_delay_ms"]
    assert (delay.p50, delay.max) == pytest.approx((50, 100), rel=0.2)
    assert result.metrics["schedule_jitter_ms"].lost > 0
    assert result.blame[0].task == "hog"
    assert own_codes(result) == ["blocking-task"]
    assert "Task hog" in result.findings[0].text


_HANDLER = """
def hog(*_):
    time.sleep_ms(40)
node.subscribe("hog", hog)
node.every(100)(lambda: node.publish("hog", ""))
"""
_OWN_LOOP = "while True:\n    node.step()\n    time.sleep_ms(40)"
_ASYNCIO = """
import asyncio
async def hog():
    while True:
        time.sleep_ms(40)
        await asyncio.sleep_ms(10)
asyncio.create_task(hog())
asyncio.run(node.run_async())
"""


@pytest.mark.parametrize(
    ("body", "task", "code"),
    [
        (_HANDLER, "hog", "blocking-task"),
        (_OWN_LOOP, "(app loop)", "polling-interval"),
        (_ASYNCIO, "(app loop)", "blocking-task"),
    ],
    ids=["handler", "own loop", "asyncio"],
)
def test_code_that_blocks_outside_a_task_is_blamed_too(rig, tmp_path, body, task, code):
    rig.start(write_app(tmp_path, body))
    result = measure_steadily(rig, skip_s=5)
    assert result.metrics["loop_delay_ms"].max >= 39
    assert task in [each.task for each in result.blame if each.max_ms >= 39]
    assert code in codes(result)


_STEPPING = """
import asyncio
async def hog():
    while {block_ms}:
        time.sleep_ms({block_ms})
        await asyncio.sleep_ms(400)
async def step():
    while True:
        node.step()
        await asyncio.sleep_ms(10)
asyncio.create_task(hog())
asyncio.run({main})
"""


@pytest.mark.parametrize("main", ["step()", "node.run_async()"])
@pytest.mark.parametrize("block_ms", [0, 80])
def test_waiting_under_asyncio_is_not_taken_for_blocking(rig, tmp_path, main, block_ms):
    rig.start(write_app(tmp_path, _STEPPING.format(main=main, block_ms=block_ms)))
    result = measure_steadily(rig, skip_s=10)
    texts = {each.code: each.text for each in result.findings}
    assert ("polling-interval" in texts) == (main == "step()")
    assert re.search(r"interval of 1\d ms", texts.get("polling-interval", "interval of 10 ms"))
    share = float(re.findall(r"([\d.]+)% of", texts.get("blocking-task", "0% of"))[0])
    assert share == pytest.approx(17 if block_ms else 0, abs=3)


def test_an_app_that_hangs_fails_the_run(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("mqrig.mqtt.prober.TIMEOUT_S", 3)
    rig.start(write_app(tmp_path, 'node.command("hang")(lambda _: time.sleep(500))'))
    result = measure(rig, Plan(skip_s=0, samples=5, send=["hang="]))
    assert codes(result)[0] == "hang"
    assert result.failure


def test_settings_in_the_apps_source_give_way_to_the_rigs(rig, tmp_path):
    own = {"id": "shed", "wifi": {"ssid": "shed"}, "broker": {"host": "192.168.1.9"}}
    (app := tmp_path / "own.py").write_text(f"from mqnode import Node\nNode({own}).run()")
    rig.start(app)
    assert measure(rig, QUICK).metrics["rtt_ms"].n == QUICK.samples


_SLOW_AFTER_THE_FIRST_PROBE = """
import sys
@node.every(1)
def hog():
    time.sleep_ms(300 * ("mqgaps" in sys.modules))
"""


def test_qos_1_probes_do_not_queue_up_before_a_slow_loop_that_the_first_one_missed(rig, tmp_path):
    rig.start(write_app(tmp_path, _SLOW_AFTER_THE_FIRST_PROBE))
    result = measure_steadily(rig, samples=10, qos=1)
    assert result.conditions.rate_per_s <= 20.1
    assert own_codes(result) == ["blocking-task"]


def test_a_rare_stall_shows_in_the_maximum_alone(rig, tmp_path):
    rig.start(blocking_app(tmp_path, 50, every_ms=1000))
    result = measure_steadily(rig, skip_s=5)
    assert result.metrics["loop_delay_ms"].max >= 49
    assert result.metrics["loop_delay_ms"].p50 < 2
    assert "Task hog" in result.findings[0].text


def test_a_slow_network_shows_in_each_figure_that_crosses_it(rig):
    start_with_clock(rig)
    rig.proxy.delay(50, jitter_ms=20)
    result = measure(rig, QUICK)
    assert result.metrics["rtt_ms"].min >= 100
    assert result.metrics["puback_ms"].min >= 100
    assert result.metrics["uplink_ms"].min + result.one_way_error_ms >= 50


def test_a_node_that_saves_power_is_probed_slowly_and_told_of_it_and_of_a_long_keepalive(rig):
    rig.start(wifi={"ssid": "home", "power_save": True}, broker={"keepalive_s": 600})
    rig.node.wait("info", since=rig.started_at)
    result = measure_steadily(rig, samples=2)
    assert result.conditions.rate_per_s == 2
    assert "power-save" in codes(result)
    assert own_codes(result) == ["long-keepalive"]
    assert "900 s" in result.findings[-1].text


def test_lost_probes_are_counted_and_found(rig):
    def break_the_link(stage, done, _total):
        if (stage, done) == ("Probing", 10):
            rig.proxy.silence()
        if (stage, done) == ("Probing", 30):
            marks = rig.node.mark(), rig.board.log.mark()
            rig.proxy.strand()  # So that no held probe arrives after all.
            rig.proxy.reset()
            rig.proxy.heal()
            rig.wait_online(*marks)

    rig.start()
    result = measure(
        rig, Plan(skip_s=0, samples=40, rate_per_s=100, connects=1, progress=break_the_link)
    )
    rtt, puback = result.metrics["rtt_ms"], result.metrics["puback_ms"]
    assert rtt.lost + puback.lost >= 20
    assert (rtt.n + rtt.lost, puback.n + puback.lost) == (40, 10)
    assert sum(probe.rtt_ms is None for probe in result.probes) == rtt.lost
    assert "loss" in codes(result)


def test_no_answer_at_all_fails_with_the_likely_cause(monkeypatch):
    monkeypatch.setattr("mqrig.mqtt.prober.TIMEOUT_S", 0.4)
    acl = "topic readwrite #\ntopic deny +/+/+/probe/in/#\n"
    with Mosquitto(acl=acl) as broker, Bench(broker=str(broker.address)) as rig:
        rig.start()
        with pytest.raises(RigError, match=r"no probe was answered: .*access rules"):
            measure(rig, QUICK)


def test_every_connect_counts_though_the_view_keeps_only_the_latest_messages(rig):
    def crowd_out(stage, done, _total):
        if (stage, done) == ("Reconnecting", 2):
            mark = rig.node.mark()
            for _ in range(1000):
                rig.client.send(rig.topic("probe/out/control"), "{}")
            until(lambda: rig.node.mark() >= mark + 1000)
            assert not rig.node.seen("info", rig.started_at)

    rig.start()
    result = measure(rig, Plan(skip_s=0, samples=1, connects=3, progress=crowd_out))
    assert result.metrics["connect_ms"].n == 3


def test_a_reconnect_that_fails_costs_no_other_figure(rig, tmp_path):
    once = "for up in (0, 1):\n    while node.online == up: node.step(); time.sleep_ms(5)"
    rig.start(write_app(tmp_path, once + "\n1 / 0"))
    rig.proxy.refuse()
    result = measure(rig, Plan(skip_s=0, samples=10, connects=5))
    assert (result.metrics["connect_ms"].n, result.metrics["connect_ms"].lost) == (1, 1)
    assert result.metrics["rtt_ms"].n == 10
    assert "A reconnect failed" in " ".join(result.notes)


def test_a_restart_in_mid_run_gives_no_loop_delay_and_says_so(rig):
    def reset(stage, done, _total):
        if (stage, done) == ("Probing", 20):
            marks = rig.node.mark(), rig.board.log.mark()
            rig.board.reset()
            rig.wait_online(*marks)

    rig.start()
    result = measure(rig, Plan(skip_s=0, samples=40, rate_per_s=100, connects=1, progress=reset))
    assert result.metrics["loop_delay_ms"].p50 is None
    assert "no record of its loop" in result.notes[0]
    assert result.findings[0].text == "The board restarted during the run."
