"""Real brokers that hang up at a message, or deny it in silence."""

import dataclasses

import pytest

from mqrig.brokers.mosquitto import Mosquitto
from support.field import Field
from support.hosted import Gate, Rules


@pytest.mark.parametrize("call", ["telemetry(", "state('big', ", "publish('big', "])
def test_only_the_message_that_the_broker_hangs_up_at_is_parked(call, tmp_path):
    app = f"""
        node.telemetry("before")
        node.{call}"x" * 3000{", 1" * ("publish" in call)})
        node.telemetry("after")
        node.run()
    """
    with (
        Mosquitto(options={"max_packet_size": 2000}) as broker,
        Field(broker, tmp_path) as field,
    ):
        field.start(app, time={"server": ""}).log.wait_for("parked 3... bytes")
        field.until(lambda: {r["data"] for r in field.json("telemetry")} == {"before", "after"})
        field.until(lambda: [each["parked"] for each in field.json("health")[-1:]] == [1])
        assert not field.json("health")[-1]["dropped"]


def hang_up_when(field, condition):
    """Puts a gate behind the proxy, where such a packet ends the connection."""
    gate = field.enter_context(Gate(field.broker.address, Rules()))
    gate.judge = lambda _first, body, _version: ["it dies"] if condition(body) else []
    field.proxy.upstream = dataclasses.replace(field.broker.address, port=gate.server_address[1])


@pytest.mark.parametrize(
    "forbidden",
    [
        "node.state('secret', 1)",
        "node.state('secret', 'x' * 600)",
        "for number in range(9): node.publish('secret%d' % number, 'x', 1)",
    ],
    ids=["small state", "large state", "many topics"],
)
def test_a_forbidden_topic_does_not_stop_a_sleeping_nodes_readings(field, forbidden):
    hang_up_when(field, lambda data: b"secret" in data)
    field.start(f"{forbidden}\nnode.telemetry(1)\nnode.sleep(50)", time={"server": ""})
    field.until(lambda: len({reading["boot"] for reading in field.json("telemetry")}) >= 3)


def test_discovery_that_is_too_large_for_the_broker_does_not_stop_the_readings(tmp_path):
    app = """
        from mqnode.homeassistant import HomeAssistant
        HomeAssistant(node, "Shed")
        node.telemetry(1)
        node.run()
    """
    with (
        Mosquitto(options={"max_packet_size": 1000}) as broker,
        Field(broker, tmp_path) as field,
    ):
        field.start(app, time={"server": ""}).log.wait_for("parked .* to homeassistant")
        assert field.wait("telemetry")[0]["data"] == 1


@pytest.mark.parametrize(
    "app",
    [
        "node.telemetry(1)\nnode.run()",
        "node.telemetry('x' * 3000)\nnode.run()",
        "node.telemetry('x' * 3000)\nnode.sleep(50)",
    ],
    ids=["small", "large", "large, and sleeping"],
)
def test_connections_that_die_at_once_cost_no_reading(field, app):
    hang_up_when(field, lambda data: b"/telemetry" in data)
    field.start(app, broker={"retry_max_ms": 50})
    field.until(lambda: len(field.proxy.connections) > 3 and "parked" in field.log.text())
    field.proxy.upstream = field.broker.address
    first_boot = field.json("info")[0]["boot"]
    field.board.cut_power()  # So that what is parked is tried again at once.
    field.board.restore_power()
    field.until(lambda: (first_boot, 0) in [(r["boot"], r["seq"]) for r in field.json("telemetry")])
    assert "dropped" not in field.log.text()


def test_a_node_that_real_rules_deny_says_so_and_loses_nothing(tmp_path):
    rules = tmp_path / "acl"
    rules.write_text("topic readwrite elsewhere/#\ntopic read devices/#\n")
    with Mosquitto(options={"acl_file": rules}) as broker, Field(broker, tmp_path) as field:
        field.start("for number in range(200):\n    node.telemetry(number)\nnode.run()")
        field.log.wait_for("own status did not come back")
        field.proxy.refuse()
        rules.write_text("topic readwrite #\n")
        broker.restart()
        field.client.wait_connected()
        field.catch_up()
        field.proxy.heal()
        assert [each["data"] for each in field.wait("telemetry", 200)] == list(range(200))
