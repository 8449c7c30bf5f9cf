"""The fault matrix. After each, the node is back, its schedule ran on, and nothing is lost."""

import itertools
import time

import pytest

from mqrig.brokers.mosquitto import Mosquitto
from support.field import Field

APP = """
@node.every(25)
def sample():
    node.telemetry("x" * 600 if node.settings["broker"]["max_inflight"] > 16 else 1)

node.run()
"""
# Well under the shortest time for which a blocking call would wait on these faults.
LONGEST_PAUSE_MS = 1500


def hold_until(field, pattern, begin):
    """Keep a fault going until the node has logged it, and has had readings to store."""
    mark = field.log.mark()
    begin()
    field.log.wait_for(pattern, since=mark)
    time.sleep(0.3)
    field.proxy.heal()


def refused(field):
    hold_until(
        field,
        "tcp failed: connection refused",
        lambda: (field.proxy.refuse(), field.proxy.reset()),
    )


def no_connack(field):
    hold_until(
        field,
        "mqtt failed: no answer",
        lambda: (field.proxy.withhold_connack(), field.proxy.reset()),
    )
    field.proxy.reset()  # The next attempt is stuck too; one timeout is proof enough.


def close_before_connack(field):
    hold_until(
        field,
        "mqtt failed: the broker closed",
        lambda: (field.proxy.close_before_connack(), field.proxy.reset()),
    )


def silence(field):
    hold_until(field, "offline: .*pings", field.proxy.silence)


def silence_to_board(field):
    hold_until(field, "offline: .*pings", lambda: field.proxy.silence(to_broker=False))


def silence_to_broker(field):
    hold_until(field, "offline", lambda: field.proxy.silence(to_board=False))


def split_packets(field):
    field.proxy.split(3, pause_ms=0)
    hold_until(field, "online as", field.proxy.reset)


def broker_stops_reading(field):
    hold_until(field, "offline", field.proxy.stop_reading)


def broker_restart(field):
    mark = field.log.mark()
    # What a broker acknowledges and then dies with is beyond any node's power, so drain it first.
    field.proxy.silence(to_board=False)
    field.catch_up()
    field.proxy.refuse()
    field.broker.stop()
    field.log.wait_for("tcp failed", since=mark)
    field.broker.start()
    field.client.wait_connected()
    field.catch_up()
    field.proxy.heal()


def wifi_loss(field):
    hold_until(field, "offline: (Wi-Fi|the network) was lost", lambda: field.board.set_wifi(False))
    field.board.set_wifi(True)


def silent_dns(field):
    field.board.set_dns(silent=True)
    hold_until(field, "online as", field.proxy.reset)


def silent_time_server(field):
    server = field.board.time_server
    server.silent, asked = True, server.requests
    field.until(lambda: server.requests >= asked + 3)


FAULTS = [
    refused,
    close_before_connack,
    silence,
    silence_to_board,
    silence_to_broker,
    split_packets,
    broker_stops_reading,
    broker_restart,
    wifi_loss,
    silent_dns,
    silent_time_server,
]


@pytest.fixture
def field(request, tmp_path):
    with (
        Mosquitto(schemes=["mqtts"], names=["broker.test"]) as broker,
        Field(broker, tmp_path, request.param) as field,
    ):
        yield field


def assert_recovered(field):
    healed_ms = time.time() * 1000
    field.until(lambda: any(r["ts"] > healed_ms for r in field.json("telemetry")[-1:]))
    field.until(lambda: field.retained()["status"].text == "online")
    field.until(lambda: field.board.open_sockets == 1)


def first_copies(field):
    readings = {}
    for reading in field.json("telemetry"):
        readings.setdefault(reading["boot"], {}).setdefault(reading["seq"], reading)
    return readings


# Without TLS, the wait for a CONNACK is among the checks in simulated time.
@pytest.mark.parametrize(
    ("field", "fault"),
    [*itertools.product(["mqtt", "mqtts"], FAULTS), ("mqtts", no_connack)],
    indirect=["field"],
)
def test_fault(field, fault):
    window = 1000 if fault is broker_stops_reading else 16
    broker = {"max_inflight": window, "keepalive_s": 2}
    field.start(APP, broker=broker, time={"resync_s": 1}).wait("telemetry", 3)
    fault(field)
    field.board.time_server.silent = False
    assert_recovered(field)
    (readings,) = first_copies(field).values()
    assert list(readings) == list(range(len(readings)))
    pauses = [b["up"] - a["up"] for a, b in itertools.pairwise(readings.values())]
    assert max(pauses) < LONGEST_PAUSE_MS


@pytest.mark.parametrize("field", ["mqtt", "mqtts"], indirect=True)
def test_power_cut_loses_only_the_unflushed_batch(field):
    field.start(
        APP.replace("node.run()", "node.every(25)(lambda: print(node.backlog))\nnode.run()")
    )
    field.wait("telemetry", 3)
    field.proxy.refuse()
    field.proxy.reset()
    field.log.wait_for("^120$")
    field.board.cut_power()
    field.proxy.heal()
    field.board.restore_power()
    assert_recovered(field)
    before, after = first_copies(field).values()
    assert list(before) == list(range(len(before)))
    assert len(before) >= 3 + 120 - 80  # All that had waited 2 s.
    assert list(after) == list(range(len(after)))
    assert all(reading["ts"] for reading in before.values())


def test_the_32_bit_build_recovers_too(mosquitto, tmp_path):
    with Field(mosquitto, tmp_path, "mqtts", bits=32) as field:
        field.start(APP).wait("telemetry", 3)
        refused(field)
        assert_recovered(field)
        (readings,) = first_copies(field).values()
        assert list(readings) == list(range(len(readings)))


def test_large_readings_get_through_an_outage_in_the_memory_of_a_c3_with_tls(mosquitto, tmp_path):
    app = """
        @node.command("take")
        def take(payload):
            for number in range(20):
                node.after(500 + 100 * number, lambda n=number: node.telemetry([n, "x" * 5000]))
            node.after(2600, lambda: print("taken"))
            print("taking")

        node.run()
    """
    with Field(mosquitto, tmp_path, "mqtts", bits=32, memory="c3") as field:
        field.start(app).wait_status("online")
        field.client.publish(field.topic("set/take"), "1")
        field.log.wait_for("^taking")
        hold_until(field, "^taken", lambda: (field.proxy.refuse(), field.proxy.reset()))
        field.until(lambda: {each["data"][0] for each in field.json("telemetry")} == set(range(20)))
        assert "MemoryError" not in field.log.text()
