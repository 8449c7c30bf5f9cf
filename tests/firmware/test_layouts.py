"""The node under other topics, payloads, brokers and networks."""

import json
import socket

import pytest

from mqrig.project.bundle import build_bundle
from mqrig.settings.presets import PRESETS
from support.hosted import RULES, Rules, prove, site
from support.virtual import until

BASE = 'id = "shed"\n[broker]\nurl = "URL"\nretry_min_ms = 20\nretry_max_ms = 40\n'


def app(*lines, arguments=""):
    return "\n".join(["from mqnode import Node", f"node = Node({arguments})", *lines, "node.run()"])


@pytest.mark.parametrize("preset", RULES)
def test_each_preset_keeps_its_brokers_rules(mosquitto, tmp_path, preset):
    """With rates raised to 1,000 a second; `make bench` sends 1,000 readings at the real ones."""
    prove(mosquitto, tmp_path, preset, 100, 1000 / PRESETS[preset].broker.get("max_rate", 500))


def test_a_refused_filter_is_named_and_can_be_turned_off(mosquitto, tmp_path):
    rules = Rules(subscribe=r"cloud/\+", username="")
    source = app('node.subscribe("cloud/+", print)', 'node.publish("cloud/up", "1", 1)')
    with site(mosquitto, tmp_path, BASE, source, rules) as there:
        there.board.log.wait_for(r"closed the connection at the subscription to devices/shed/", 30)
    with site(mosquitto, tmp_path, BASE + "[topics]\nothers = false", source, rules) as there:
        there.wait("cloud/up")
        assert (there.gate.published, there.gate.connects[0]["will"]) == (
            [("cloud/up", b"1")],
            None,
        )


def test_will_client_id_and_status_follow_and_a_flat_reading_outlasts_sleep(mosquitto, tmp_path):
    toml = f"""{BASE}client_id = "urn:plant:{{id}}"
        [topics]
        status = "tele/{{id}}/LWT"
        telemetry = "tele/{{id}}/SENSOR"
        others = false
        [payload]
        telemetry = "flat"
        online = "Online"
        offline = "Offline"
        sleeping = "Asleep"
    """
    source = app('for data in {"a": 1}, 2, {"ts": 5}: node.telemetry(data)', "node.sleep(60_000)")
    with site(mosquitto, tmp_path, toml, source) as there:
        assert there.wait("tele/shed/LWT", 2) == ["Online", "Asleep"]
        first, second, third = map(json.loads, there.wait("tele/shed/SENSOR", 3))
        assert first.pop("ts") > 1e12
        assert second.pop("ts") > 1e12
        assert (first, second, third) == ({"a": 1}, {"value": 2}, {"ts": 5})
        (connect,) = there.gate.connects
        assert connect["client_id"] == "urn:plant:shed"
        assert connect["will"] == ("tele/shed/LWT", "Offline")
        assert there.gate.filters == {"tele/shed/LWT"}
        assert not [line.text for line in there.board.log.lines() if line.trouble]


def test_each_value_has_a_topic_of_its_own_and_cannot_take_another(mosquitto, tmp_path):
    toml = BASE + '[topics]\ntelemetry = "p/{name}"\nstatus = "p/status"\nothers = false'
    data = {"t": 21.5, "door": "shut", "none": None, "a/+": [1], "status": 0}
    with site(
        mosquitto, tmp_path, toml, app("node.telemetry({})", f"node.telemetry({data})")
    ) as there:
        until(lambda: len(there.gate.published) == 5)
        assert dict(there.gate.published[1:]) == {
            "p/t": b"21.5",
            "p/door": b"shut",
            "p/a__": b"[1]",
            "p/_status": b"0",
        }


def test_a_reading_is_kept_until_all_its_values_are_acknowledged(field):
    field.start(
        """
        node.command("go")(lambda _: node.telemetry({key: 1 for key in "abcdefgh"}))
        node.run()
        """,
        payload={"telemetry": "values"},
        broker={"max_rate": 40},
    ).wait_status("online")
    field.client.publish(field.topic("set/go"), "1")

    def keys():
        return {each.topic[-1] for each in list(field.received) if "/telemetry/" in each.topic}

    field.until(lambda: len(keys()) >= 2)
    field.proxy.reset()
    field.until(lambda: keys() == set("abcdefgh"))


def test_an_apps_formatter_shapes_readings_and_its_failure_loses_none(mosquitto, tmp_path):
    formatter = 'formatter=lambda reading: "n=%d" % (6 // reading["data"])'
    source = app("for n in 3, 0, 2: node.telemetry(n)", arguments=formatter)
    with site(mosquitto, tmp_path, BASE, source) as there:
        first, envelope, last = there.wait("devices/shed/telemetry", 3)
        assert (first, json.loads(envelope)["data"], last) == ("n=2", 0, "n=3")
        there.board.log.wait_for("cannot format a reading.*ZeroDivision", 5)


def test_a_call_is_answered_with_its_result_or_its_failure(mosquitto, tmp_path):
    source = app('node.command("half")(lambda payload: 1 / int(payload))', 'node.state("up", 1)')
    with site(mosquitto, tmp_path, BASE + 'preset = "azure"', source) as there:
        there.wait("$iothub/twin/PATCH/properties/reported/?$rid=1")
        for method, payload, status in (
            ("half", "0", 500),
            ("other", "", 404),
            ("half", "two", 400),
            ("half", "2", 200),
        ):
            there.client.publish(f"$iothub/methods/POST/{method}/?$rid=a", payload)
            (answer,) = there.wait(f"$iothub/methods/res/{status}/?$rid=a")
        assert answer == "0.5"


def test_an_async_call_is_answered_when_it_has_ended(mosquitto, tmp_path):
    source = app(
        "import asyncio",
        '@node.command("half")',
        "async def half(payload):",
        "    await asyncio.sleep_ms(20)",
        "    return 1 / int(payload)",
        'node.state("up", 1)',
        "asyncio.run(node.run_async())",
    )
    with site(mosquitto, tmp_path, BASE + 'preset = "azure"', source) as there:
        there.wait("$iothub/twin/PATCH/properties/reported/?$rid=1")
        for payload, status in (("0", 500), ("2", 200)):
            there.client.publish("$iothub/methods/POST/half/?$rid=a", payload)
            (answer,) = there.wait(f"$iothub/methods/res/{status}/?$rid=a")
        assert answer == "0.5"
        there.board.log.wait_for("half failed: ZeroDivisionError", 5)


def test_home_assistant_is_told_the_topics_and_forms(mosquitto, tmp_path):
    toml = f"""{BASE}[topics]
        telemetry = "p/{{name}}"
        state = "s/{{id}}"
        set = "c/{{name}}/set"
        health = ""
        [payload]
        online = "Up"
    """
    source = app(
        "from mqnode.homeassistant import HomeAssistant",
        'device = HomeAssistant(node, "Shed")',
        'device.sensor("t", "T")',
        'device.switch("pump", "Pump")',
        'node.command("pump")(lambda payload: node.state("pump", payload))',
    )
    with site(mosquitto, tmp_path, toml, source) as there:
        config = json.loads(there.wait("homeassistant/device/shed/config")[-1])
        assert "('Up', 'sleeping')" in config["availability_template"]
        sensor, switch = config["components"].values()
        assert (sensor["state_topic"], switch["value_template"]) == (
            "p/t",
            '{{ value_json.get("pump") }}',
        )
        there.client.publish(switch["command_topic"], "on")
        assert there.wait(switch["state_topic"]) == ['{"pump": "on"}']


def test_brokers_are_tried_in_turn_and_the_last_good_one_first(field):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        port, good = dead.getsockname()[1], field.proxy.address
        field.board.allow(good.host, good.port)
        brokers = {"url": f"mqtt://127.0.0.1:{port}", "fallback": [{"url": str(good)}]}
        field.start(address={"port": port}, broker=brokers).log.wait_for("online as")
        assert "tcp failed" in field.log.text()
        field.board.cut_power()
        mark = field.log.mark()
        field.board.restore_power()
        field.log.wait_for(f"online as .*:{good.port} ", 30, mark)
        assert "failed" not in field.log.text(mark)


def test_a_new_first_broker_is_tried_first(field):
    good = field.proxy.address
    field.board.allow(good.host, good.port)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        brokers = {"url": "mqtt://a", "fallback": [{"url": str(good)}]}
        field.start(address={"port": dead.getsockname()[1]}, broker=brokers)
        field.log.wait_for("online as")
    mark = field.log.mark()
    field.start(broker=brokers).log.wait_for("online as", 30, mark)
    assert "at broker.test:" in field.log.text(mark)


def test_networks_are_tried_in_turn_and_the_last_good_one_first(field):
    wifi = {"ssid": "Home", "fallback": [{"ssid": "Shed"}]}
    deployment = field.deployment(wifi=wifi, time={"server": ""})
    field.board.set_wifi(False)
    field.board.start(deployment)
    field.board.cut_power()
    build_bundle(deployment).write_to(field.board.flash)  # `start` leaves the fallbacks out.
    field.board.restore_power()
    field.log.wait_for("wifi joining Shed", 60)
    field.board.set_wifi(True)
    field.log.wait_for("online as")
    assert "no such network" in field.log.text()
    field.board.cut_power()
    mark = field.log.mark()
    field.board.restore_power()
    field.log.wait_for("online as", 30, mark)
    assert "wifi joining Shed" in field.log.text(mark)
    assert "Home" not in field.log.text(mark)


def test_ethernet_comes_first_and_wifi_stands_in_for_it(field):
    wired = {"phy": "W5500", "sck": 4, "mosi": 5, "miso": 6, "cs": 7, "interrupt": 8}
    field.start(ethernet=wired).log.wait_for("online as")
    assert "ethernet is up" in field.log.text()
    assert "wifi" not in field.log.text()
    mark = field.log.mark()
    no_driver = "import network\ndel network.PHY_W5500\nfrom mqnode import Node\nnode = Node()\n"
    field.start(prelude=no_driver, ethernet=wired)
    field.log.wait_for("online as", 30, mark)
    assert "no driver for the W5500" in field.log.text(mark)
    assert "wifi joined" in field.log.text(mark)


def test_a_greeting_starts_no_receipts_while_their_topic_is_off(mosquitto, tmp_path):
    source = app('node.command("go")(lambda _: (node.telemetry(1), node.sleep(60_000)))')
    with site(mosquitto, tmp_path, BASE + '[topics]\nresend = ""', source) as there:
        there.wait("devices/shed/status")
        there.client.publish("devices/shed/set/_receipt", "{}")
        there.client.publish("devices/shed/set/go", "1")
        assert there.wait("devices/shed/status", 2)[-1] == "sleeping"
        assert there.gate.broken == []


def test_without_its_preset_a_backlog_breaks_the_rate(mosquitto, tmp_path):
    source, toml = app("for n in range(50): node.telemetry(n)"), BASE + 'username = "ada"'
    with site(mosquitto, tmp_path, toml, source, RULES["emqx-serverless"]) as there:
        until(lambda: "publish rate" in there.gate.broken)


def test_readings_that_a_formatter_leaves_out_do_not_slow_the_rest(mosquitto, tmp_path):
    formatter = 'formatter=lambda reading: "last" if reading["data"] == 399 else []'
    source = app("for n in range(400): node.telemetry(n)", arguments=formatter)
    with site(mosquitto, tmp_path, BASE, source) as there:
        assert there.wait("devices/shed/telemetry", timeout_s=20) == ["last"]


def test_a_state_cannot_take_the_topic_of_the_status(mosquitto, tmp_path):
    toml = BASE + '[topics]\nstate = "p/{name}"\nstatus = "p/status"'
    source = app('node.after(0, lambda: node.state("status", 1))', 'node.state("pump", 1)')
    with site(mosquitto, tmp_path, toml, source) as there:
        there.wait("p/pump")
        assert there.wait("p/status") == ["online"]
        there.board.log.wait_for("the state status would take another", 5)


def test_on_aws_a_restless_state_and_a_sleep_keep_to_the_retained_rate(mosquitto, tmp_path):
    source = app(
        "count = iter(range(1, 31))",
        "@node.on_connect",
        "def start():",
        "    @node.every(20)",
        "    def change():",
        "        node.state('n', n := next(count))",
        "        if n == 30: node.sleep(60_000)",
    )
    toml = 'id = "shed"\n[broker]\nurl = "URL"\npreset = "aws"'
    with site(mosquitto, tmp_path, toml, source, RULES["aws"]) as there:
        assert there.wait("devices/shed/status", 2) == ["online", "sleeping"]
        assert json.loads(there.payloads("devices/shed/state/n")[-1])["value"] == 30
        assert there.gate.broken == []
