import dataclasses
import os
import pty
import socket
from types import SimpleNamespace

import pytest

from mqrig.bench.doctor import broker, machine
from mqrig.brokers.certificates import Authority
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.fleet.retained.listing import list_retained
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import Client
from mqrig.settings import Settings, change_settings
from mqrig.util import system
from support.hosted import Gate, Rules
from support.ports import free_port

NAMES_BY_LOGIN = {"use_username_as_clientid": "true"}
GREENHOUSE = Settings(id="greenhouse")


def walk(address, settings=None):
    return {check.name: check for check in broker.check_broker(address, settings or Settings())}


def first_failure(address, settings=None):
    checks = list(walk(address, settings).values())
    place = [check.state for check in checks].index("fail")
    assert {check.state for check in checks[place + 1 :]} == {"skip"}
    return f"{checks[place].name}: {checks[place].detail}"


def test_a_live_node_is_neither_evicted_nor_spoken_for(mqrig, tmp_path):
    acl = "user mqrig\ntopic readwrite devices/greenhouse/#\n"
    with Mosquitto(schemes=["mqtts"], login=True, acl=acl) as server:
        address = server.address_for("mqtts")
        (tmp_path / "node.toml").write_text(
            f'id = "greenhouse"\n[broker]\nurl = "{address}"\nca = "{address.ca[0]}"\n'
            f'username = "mqrig"\npassword = "{address.password}"\n'
        )
        with Client(address, "greenhouse") as node:
            node.publish("devices/greenhouse/status", "online", retain=True)
            seen = node.subscribe("devices/greenhouse/#")
            run = mqrig("doctor", "--json")
            assert node.disconnects == 0
        assert list_retained(address, "#").stored == {"devices/greenhouse/status": b"online"}
    assert {each.topic.split("/")[2] for each in seen.drain() if not each.retained} == {"probe"}
    checks = {each["name"]: each for each in run.json()["checks"]}
    passed = {name for name, check in checks.items() if check["state"] == "ok"}
    assert run.code == 0
    assert passed >= {
        "micropython",
        "mosquitto",
        "certificate",
        "login",
        "topics",
        "retained",
        "session",
        "will",
    }
    assert "server < mqrig-ca" in checks["certificate"]["detail"]
    assert "evict each other" in checks["node"]["detail"]
    assert address.password not in run.out + run.err


def test_a_broker_at_which_no_command_waits_is_pointed_out(mosquitto, monkeypatch):
    never = change_settings(Settings(), {"broker": {"session": "never"}})
    assert "keeps no session" in walk(mosquitto.address, never)["session"].detail
    with Gate(mosquitto.address, Rules(username=".*", keeps_sessions=False)) as gate:
        checks = broker.check_broker(BrokerAddress.parse(gate.url), Settings())
        assert next(each for each in checks if each.name == "retained").state == "ok"
        monkeypatch.setattr(broker, "DELIVERY_TIMEOUT_S", 0.3)  # The next step waits in vain.
        assert next(checks)[:2] == ("session", "warn")


def test_no_command_evicts_a_node_whose_login_is_its_client_id(mqrig, tmp_path):
    with (
        Mosquitto(login=True, listener_options=NAMES_BY_LOGIN) as server,
        Client(server.address) as node,
    ):
        login = f'username = "mqrig"\npassword = "{server.address.password}"'
        (tmp_path / "node.toml").write_text(f'[broker]\nurl = "{server.address}"\n{login}')
        assert "warn  login        not tried" in (report := mqrig("doctor").out)
        assert "skip  node         needs login" in report
        for command in ("watch --once", "retained list", "awake a", "monitor --device a"):
            run = mqrig(*command.split())
            assert (run.code, "a login of its own" in run.err) == (2, True)
        node.publish("still/here")
        assert node.disconnects == 0


@pytest.mark.parametrize(("command", "code"), [("doctor", 1), ("watch --once", 2), ("awake a", 2)])
def test_where_only_a_login_shows_it_a_command_says_so_and_stops(mqrig, tmp_path, command, code):
    options = NAMES_BY_LOGIN | {"use_identity_as_username": "true"}
    with Mosquitto(schemes=["mqtts"], client_certificates=True, listener_options=options) as server:
        address = server.address_for("mqtts")
        files = f'ca = "{address.ca[0]}"\ncert = "{address.cert}"\nkey = "{address.key}"'
        (tmp_path / "node.toml").write_text(f'[broker]\nurl = "{address}"\n{files}')
        run = mqrig(*command.split())
        assert (run.code, "has just had to reconnect" in run.out + run.err) == (code, True)
        assert server.log().count("New client connected") == 2


def test_a_login_that_no_node_has_is_used_there(mqrig, tmp_path):
    with Mosquitto(listener_options=NAMES_BY_LOGIN) as server:
        own = '[devices.a.broker]\nusername = "a"'
        (tmp_path / "node.toml").write_text(
            f'[broker]\nurl = "{server.address}"\nusername = "me"\n{own}'
        )
        assert "ok    login        as me" in (report := mqrig("doctor").out)
        assert "skip  session      the broker gives a login one session" in report
        assert mqrig("retained", "list", "--listen-s", 0).code == 0


def test_a_will_that_ends_the_connect_fails(mosquitto):
    rules = Rules(username=".*", retain=".*/probe/.*")
    with Gate(mosquitto.address, rules) as gate:
        failure = first_failure(BrokerAddress.parse(gate.url), GREENHOUSE)
    assert failure.startswith("will: the broker refuses a node's will")


def test_a_will_that_would_be_dropped_in_silence_fails(monkeypatch):
    monkeypatch.setattr(broker, "DELIVERY_TIMEOUT_S", 1)
    with Mosquitto(acl="topic read #\ntopic readwrite devices/+/probe/#\n") as server:
        assert first_failure(server.address, GREENHOUSE).startswith("will: ")


def test_a_failure_is_shown_and_exits_1(mqrig):
    run = mqrig("doctor", "--broker", f"mqtt://127.0.0.1:{free_port()}")
    assert run.code == 1
    assert "fail  tcp          cannot connect" in run.out
    assert "skip  login        needs tcp" in run.out


def test_a_name_that_does_not_resolve(monkeypatch):
    def no_such_name(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    assert "name lookup: cannot connect" in first_failure(BrokerAddress("typo.invalid", 1883))


def test_a_certificate_from_another_authority(mosquitto, tmp_path):
    address = dataclasses.replace(mosquitto.address_for("mqtts"), ca=(Authority(tmp_path).cert,))
    assert first_failure(address).startswith("certificate: ")


def test_a_certificate_that_soon_expires():
    with Mosquitto(schemes=["mqtts"]) as server:
        Authority(server.folder).issue("server", [server.address.host], valid_days=(-1, 14))
        server.restart()
        check = walk(server.address_for("mqtts"))["certificate"]
    assert (check.state, "expires in 13 days" in check.detail) == ("warn", True)


def test_a_broker_that_speaks_only_tls_1_3(monkeypatch):
    with Mosquitto(schemes=["mqtts"], listener_options={"tls_version": "tlsv1.3"}) as server:
        assert "refuses TLS 1.2" in first_failure(server.address_for("mqtts"))


def test_a_wrong_password():
    with Mosquitto(login=True) as server:
        failure = first_failure(dataclasses.replace(server.address, password="hunter2"))
    assert failure.startswith("login: ")
    assert "hunter2" not in failure


@pytest.mark.parametrize("rule", ["read devices/#", "write devices/#", "readwrite devices/other/#"])
def test_topic_rules_are_judged_by_delivery_not_by_puback(rule, monkeypatch):
    monkeypatch.setattr(broker, "DELIVERY_TIMEOUT_S", 0.3)
    with Mosquitto(acl=f"topic {rule}\n") as server:
        assert first_failure(server.address, GREENHOUSE).startswith("topics: ")


def test_a_broker_that_retains_nothing(monkeypatch):
    checks = {}
    with Mosquitto(options={"retain_available": "false"}) as server:
        for check in broker.check_broker(server.address, Settings()):
            checks[check.name] = check.state
            if check.name == "topics":  # Only the next step waits in vain.
                monkeypatch.setattr("mqrig.mqtt.client.TIMEOUT_S", 1)
    assert (checks["topics"], checks["retained"], checks["session"]) == ("ok", "fail", "skip")


def test_a_waiting_command_is_pointed_out(mosquitto, client, site):
    client.publish(f"{site}/a/set/pump", "on", retain=True)
    check = walk(mosquitto.address, Settings(id="a", prefix=site))["node"]
    assert (check.state, "set/pump is a retained command" in check.detail) == ("warn", True)


def test_rabbitmq_works_but_not_with_a_dot(rabbitmq, site):
    checks = walk(rabbitmq.address, Settings(prefix=site))
    assert ("RabbitMQ" in checks["topics"].detail, checks["retained"].state) == (True, "ok")
    assert "reads a dot" in first_failure(rabbitmq.address, Settings(prefix=f"{site}.a"))


def test_ports(tmp_path):
    ends = pty.openpty()
    (tmp_path / "file").touch()
    ports = [os.ttyname(ends[1]), tmp_path / "absent", tmp_path / "file", "socket://localhost:1"]
    checks = [next(machine.check_ports(str(port))) for port in ports]
    for end in ends:
        os.close(end)
    assert [check.state for check in checks] == ["ok", "fail", "fail", "skip"]
    assert "there is no port" in checks[1].detail
    assert "not a serial port" in checks[2].detail


def test_a_port_on_windows_is_found_without_a_file(monkeypatch):
    monkeypatch.setattr(system, "WINDOWS", True)
    monkeypatch.setattr(machine, "comports", lambda: [SimpleNamespace(device="COM3")])
    states = [next(machine.check_ports(port)).state for port in ("com3", r"\\.\COM3", "COM4")]
    assert states == ["ok", "ok", "fail"]


@pytest.mark.parametrize(
    ("changes", "state", "detail"),
    [
        ({}, "ok", "from the MAC"),
        ({"wifi": None}, "warn", "no [wifi]"),
        ({"broker": {"url": "mqtt://localhost"}}, "warn", "the board itself"),
        ({"broker": {"password": "secret"}}, "warn", "without a username"),
        ({"broker": {"url": "mqtt://me:secret@hub"}}, "warn", "unencrypted"),
    ],
)
def test_settings_that_a_board_would_trip_over(tmp_path, changes, state, detail):
    sound = Settings.model_validate({"wifi": {"ssid": "home"}, "broker": {"url": "mqtts://hub"}})
    (check,) = machine.check_settings(change_settings(sound, changes), tmp_path)
    assert (check.state, detail in check.detail) == (state, True)


def test_a_websocket_proves_nothing_for_a_board(mqrig, mosquitto):
    run = mqrig("doctor", "--broker", mosquitto.address_for("ws"))
    assert (run.code, "no WebSocket" in run.err) == (2, True)


def test_the_projects_own_app_is_compiled_as_flash_would(mqrig, tmp_path):
    (tmp_path / "main.py").write_text("def broken(:\n")
    checks = mqrig("doctor", "--json").json()["checks"]
    assert {each["name"]: each["state"] for each in checks}["app"] == "fail"


def test_an_app_that_a_deploy_would_refuse_for_its_topics_fails(mqrig, tmp_path):
    (tmp_path / "main.py").write_text(
        "from mqnode import Node\nnode = Node()\nnode.retain('a/b', '')"
    )
    (tmp_path / "node.toml").write_text('broker.preset = "azure"')
    assert "does not allow the topic a/b" in mqrig("doctor").out


def test_an_app_fails_until_its_imports_are_there(tmp_path):
    (tmp_path / "main.py").write_text("import machine, mqnode\nimport bme280\n")
    check = machine.check_app(tmp_path, Settings())
    assert (check.state, "no module bme280 (main.py:2);" in check.detail) == ("fail", True)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/bme280.py").touch()
    assert machine.check_app(tmp_path, Settings()).state == "ok"


def test_windows_is_sent_to_wsl_for_the_virtual_board_and_fails_nothing(monkeypatch):
    monkeypatch.setattr(system, "WINDOWS", True)
    monkeypatch.setattr(machine.programs, "micropython", machine.programs.micropython.__wrapped__)
    monkeypatch.setattr(machine.programs, "mosquitto", lambda: ("absent-program",))
    checks = {check.name: check for check in machine.check_tools()}
    assert [check.state for check in checks.values()] == ["ok", "warn", "warn"]
    assert "WSL" in checks["micropython"].detail
