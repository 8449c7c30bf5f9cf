"""Findings and figures that rest on real time, so that only a quiet machine can check them."""

import pytest

from mqrig.bench.bench import Bench
from mqrig.brokers.choice import Broker
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.measure.matrix import write_stock_app
from mqrig.measure.plan import Plan
from mqrig.measure.run import measure, measure_echo, start_and_measure
from mqrig.mqtt.client import Client
from mqrig.project.app import read_app
from mqrig.project.bundle import Deployment
from mqrig.settings import Settings
from support.measuring import codes, echo_firmware, write_app
from support.plain_apps import polling, umqtt_app

QUICK = Plan(skip_s=0, samples=40, rate_per_s=100, connects=1)
EVERY_3600_PASSES = """
passes = 0
while True:
    client.check_msg()
    passes += 1
    time.sleep(3 if passes % 3600 else 9)
"""


@pytest.fixture
def rig():
    with Bench(proxy=True) as bench:
        bench.start()
        bench.node.wait("info", lambda info: info.json()["ts"], bench.started_at)
        yield bench


def measured(app, **plan):
    return start_and_measure(Bench(app=app), Plan(connects=1, **plan))[0]


def stock_echoes(folder, pause_ms, plan):
    with Bench() as bench:
        app = write_stock_app(folder, pause_ms)
        bench.deploy(Deployment(read_app(app), bench.settings, bench.broker.address, rig=True))
        topics = bench.topic("probe/in/echo"), bench.topic("probe/out/echo")
        return measure_echo(Broker(bench.broker.address), *topics, plan)


@pytest.mark.parametrize("qos", [0, 1])
def test_a_clean_run_has_no_finding(rig, qos):
    result = measure(rig, Plan(skip_s=0, samples=40, qos=qos, rate_per_s=100, connects=1))
    assert result.metrics["tcp_rtt_ms"].min < result.metrics["rtt_ms"].min
    assert result.findings == []


def test_quick_firmware_of_another_kind_has_none(address):
    with echo_firmware(address, "in", "out"):
        assert measure_echo(Broker(address), "in", "out", QUICK).findings == []


def test_a_slow_network_is_split_into_its_two_ways(rig):
    rig.proxy.delay(50, jitter_ms=20)
    result = measure(rig, QUICK)
    assert result.metrics["uplink_ms"].min == pytest.approx(50, abs=result.one_way_error_ms)
    assert codes(result) == ["distance"]


def test_nagle_is_found_on_the_node(rig):
    rig.control("nodelay", on=False)
    assert codes(measure(rig, QUICK)) == ["nagle-node"]


def test_nagle_is_found_on_the_broker():
    with Mosquitto(options={"set_tcp_nodelay": "false"}) as broker:
        result, _ = start_and_measure(Bench(broker=str(broker.address)), QUICK)
    assert codes(result) == ["nagle-broker"]


def test_stock_umqtt_is_caught_at_nagles_algorithm(tmp_path):
    assert codes(stock_echoes(tmp_path, 1, QUICK)) == ["nagle-node"]


def test_power_save_is_found_by_its_clumps(rig):
    rig.proxy.clump(307.2)
    result = measure(rig, Plan(skip_s=0, samples=80, rate_per_s=40, connects=1))
    assert codes(result) == ["power-save"]
    assert any(f"{period} ms apart" in result.findings[0].text for period in range(290, 325))


@pytest.mark.parametrize("rate_per_s", [None, 100])
def test_probes_do_not_queue_behind_firmware_that_takes_one_message_a_pass(tmp_path, rate_per_s):
    result = stock_echoes(tmp_path, 100, Plan(skip_s=0, samples=15, rate_per_s=rate_per_s))
    rtt = result.metrics["rtt_ms"]
    assert (rtt.n, rtt.p50 < 200, rtt.max > 40) == (15, True, True)
    assert codes(result)[0] == "one-message-a-pass"


@pytest.mark.parametrize("qos", [0, 1])
def test_nor_behind_such_an_app_under_the_tap(tmp_path, qos):
    app = umqtt_app(tmp_path, polling(100))
    result = measured(app, skip_s=0, samples=40, rate_per_s=30, qos=qos)
    assert result.metrics["rtt_ms"].p50 < 130
    assert "nagle-node" in codes(result)


def test_messages_that_queue_behind_ping_answers_are_told_of(tmp_path):
    app = umqtt_app(tmp_path, polling(300) + "    client.ping()")
    assert "answers to the app's pings" in measured(app, samples=3, skip_s=0).findings[1].text


def test_a_missing_ping_is_found_without_skipping(tmp_path):
    app = umqtt_app(tmp_path, polling(20), options="keepalive=1")
    assert "no-ping" in codes(measured(app, skip_s=0, samples=70, rate_per_s=30))


def test_a_bus_transfer_is_blamed_for_the_time_that_it_takes(tmp_path):
    loop = "import machine\nbus = machine.I2C(0, freq=100_000)\n" + polling(1)
    app = umqtt_app(tmp_path, loop + "    bus.writeto(0x3C, bytes(500))")
    assert 40 < measured(app, skip_s=0, samples=40).blame[0].mean_ms < 70


def test_a_default_run_gets_through_7200_passes(tmp_path):
    stall = measured(umqtt_app(tmp_path, EVERY_3600_PASSES), samples=1).blame[0]
    assert (stall.max_ms, stall.every_s) == pytest.approx((9000, 10_806), 0.01)


def test_in_the_matrix_a_sleeping_loop_costs_most():
    result, _ = start_and_measure(Bench(), Plan(skip_s=0, samples=10, connects=1), ["loop"])
    trips = {cell.name: cell.metrics["rtt_ms"] for cell in result.matrix}
    assert trips["mqnode, as above"].p50 < 20 < trips["stock umqtt, sleep(1)"].max < 1200


def test_recovery_takes_the_time_that_the_keepalive_sets(tmp_path):
    app = write_app(tmp_path, "node.every(100)(lambda: node.telemetry({}))")
    bench = Bench(Settings.model_validate({"broker": {"keepalive_s": 2}}), app=app, proxy=True)
    away, silence, cut = start_and_measure(bench, QUICK, recovery=True)[0].recovery
    assert max(away.noticed_ms, silence.longest_gap_ms, 500) < silence.noticed_ms < 8000
    assert cut.noticed_ms > 1000
    assert (min(away.readings, silence.readings) >= 5, cut.readings >= 25) == (True, True)


def test_a_broker_off_this_machine_gets_ten_messages_in_no_second(address):
    with Client(address) as observer:
        inbox = observer.subscribe("#", qos=0)
        # This spelling reaches loopback without a name lookup, yet does not count as loopback.
        start_and_measure(Bench(broker=f"mqtt://127.1:{address.port}"), Plan(skip_s=0, samples=6))
        times_s = [message.received_s for message in inbox.drain()]
    assert min(later - first for first, later in zip(times_s, times_s[10:], strict=False)) > 1
