import time

import pytest

from mqrig.brokers.certificates import Authority
from mqrig.brokers.mosquitto import Mosquitto
from support.field import Field

READING = "node.every(100)(lambda: node.telemetry(1))\nnode.run()"


@pytest.fixture
def secure(mosquitto, tmp_path):
    with Field(mosquitto, tmp_path, "mqtts") as field:
        yield field


def test_a_broker_that_does_not_verify_is_never_used(secure, tmp_path):
    secure.start(address={"ca": (Authority(tmp_path, "stranger").cert,)})
    secure.until(lambda: secure.log.text().count("not signed by a root on this board") > 12)
    assert secure.board.open_sockets <= 2
    assert not secure.received


def test_the_host_name_is_checked(tmp_path):
    with Mosquitto(schemes=["mqtts"]) as broker, Field(broker, tmp_path, "mqtts") as field:
        field.start().log.wait_for("tls failed: the broker's certificate is for another host name")
        assert not field.received


def test_any_of_several_roots_will_do_and_the_handshake_is_timed(secure, tmp_path):
    roots = (Authority(tmp_path, "stranger").cert, *secure.proxy.address.ca)
    phases = secure.start(address={"ca": roots}).wait("info")[0]["connect_ms"]
    assert set(phases) == {"wifi", "dns", "clock", "tcp", "tls", "mqtt", "subscribe", "total"}
    assert phases.pop("total") == pytest.approx(sum(phases.values()))


def test_mutual_tls(tmp_path):
    broker = Mosquitto(schemes=["mqtts"], names=["broker.test"], client_certificates=True)
    with broker, Field(broker, tmp_path, "mqtts") as field:
        field.start(address={"cert": None, "key": None}).log.wait_for("client certificate")
        field.start().wait_status("online")


def test_the_wrong_kind_of_port_is_named(secure, mosquitto):
    secure.start(address={"scheme": "mqtt"}).log.wait_for("mqtt failed: .*(want TLS|not MQTT)")
    secure.proxy.upstream = mosquitto.address
    secure.start().log.wait_for("tls failed: .*is this a TLS port")


def test_tls_works_without_a_time_server_and_ts_stays_null(secure):
    secure.board.time_server.silent = True
    readings = secure.start(READING).wait("telemetry", 3)
    assert [(reading["seq"], reading["ts"]) for reading in readings[:3]] == [
        (seq, None) for seq in range(3)
    ]
    assert secure.wait("info")[0]["ts"] is None


def test_a_reading_from_before_the_clock_was_set_gets_its_true_time(field):
    field.board.set_wifi(False)
    started_ms = time.time() * 1000
    field.start(READING).log.wait_for("wifi joining")
    time.sleep(1)
    joined_ms = time.time() * 1000
    field.board.set_wifi(True)
    first, *_, last = field.wait("telemetry", 12)
    assert started_ms - 500 < first["ts"] < joined_ms - 500
    assert last["ts"] - first["ts"] == pytest.approx(last["up"] - first["up"], abs=500)


def test_readings_wait_for_a_time_server_that_comes_back_with_the_broker(field):
    field.board.time_server.silent = True
    field.proxy.refuse()
    field.start(READING).log.wait_for("no time from")
    field.board.time_server.silent = False
    field.proxy.heal()
    assert field.wait("telemetry")[0]["ts"] == pytest.approx(time.time() * 1000, abs=60_000)


def test_the_clock_follows_the_time_server(field):
    field.start(READING, time={"resync_s": 1}).wait("telemetry")
    field.board.time_server.offset_s = -86_400
    field.until(lambda: field.json("telemetry")[-1]["ts"] < (time.time() - 86_000) * 1000)
    field.wait("telemetry", len(field.messages("telemetry")) + 3)


def test_a_name_that_does_not_resolve_holds_nothing_up(field):
    field.board.set_dns(silent=True)
    field.start("node.every(100)(lambda: print('tick'))\nnode.run()")
    field.log.wait_for("dns failed: cannot find broker.test")
    assert field.log.text().count("tick") > 30
    field.board.set_dns(silent=False)
    field.wait_status("online")
