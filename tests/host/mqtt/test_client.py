"""The host's client and its TLS files, against the private Mosquitto."""

import asyncio
import dataclasses
import gc
import os
import socket
import ssl
import threading
import time
from contextlib import closing
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import Encoding

from mqrig.brokers.certificates import Authority
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.brokers.proxy import FaultProxy
from mqrig.errors import RigError, UsageError
from mqrig.mqtt import client as client_module
from mqrig.mqtt import tls, wire
from mqrig.mqtt.bulk import BulkClient
from mqrig.mqtt.client import Client, Inbox, Message
from mqrig.mqtt.link import CodecLink
from mqrig.mqtt.timed import TimedClient
from mqrig.util.deadline import Deadline
from support.hosted import Gate, Rules


@pytest.fixture(scope="module")
def server():
    with Mosquitto(schemes=["mqtts", "ws", "wss"], login=True, client_certificates=True) as broker:
        yield broker


def round_trip(address):
    with Client(address) as client:
        inbox = client.subscribe("a/+")
        client.publish("a/b", b"\x00\xff")
        return inbox.wait().payload


@pytest.mark.parametrize("scheme", ["mqtt", "mqtts", "ws", "wss"])
def test_every_scheme_carries_a_message(server, scheme):
    assert round_trip(server.address_for(scheme)) == b"\x00\xff"


@pytest.mark.parametrize(
    ("scheme", "phases"),
    [("mqtt", ""), ("mqtts", "tls"), ("ws", "websocket"), ("wss", "tls websocket")],
)
def test_a_connect_is_timed_by_phase(server, scheme, phases):
    address = dataclasses.replace(server.address_for(scheme), host="localhost")
    with TimedClient(address, 5) as client:
        assert list(client.connect_ms) == ["dns", "tcp", *phases.split(), "mqtt"]
        assert (client.tls_version or "").startswith("TLS") == ("tls" in phases)
        inbox = client.subscribe("timed")
        sent = client.send("timed", "back", qos=2)
        assert client.run_until(lambda: client.acks and inbox.mark(), 10)
    assert ([*client.acks], inbox.wait().text) == ([sent.mid], "back")


def test_a_message_that_is_never_acknowledged_is_sent_again(monkeypatch):
    for module in ("client", "bulk"):
        monkeypatch.setattr(f"mqrig.mqtt.{module}.TIMEOUT_S", 1.5)
    with Mosquitto() as broker, Gate(broker.address, Rules(username=".*")) as gate:
        address = dataclasses.replace(broker.address, port=gate.server_address[1])
        with Client(address) as client, BulkClient(address, print, 4) as bulk:
            gate.pubacks_to_lose = 1
            client.publish("a", "1")
            gate.pubacks_to_lose = 1
            bulk.retain("b", b"2")
            bulk.flush()
            assert gate.published == [("a", b"1")] * 2 + [("b", b"2")] * 2
            gate.pubacks_to_lose = 3
            with pytest.raises(RigError, match="did not acknowledge"):
                client.publish("a", "1")


def test_no_descriptor_is_left_to_the_garbage_collector(server, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    stranger = dataclasses.replace(server.address, password="wrong")
    before = len(os.listdir("/dev/fd"))
    for _ in range(20):
        round_trip(server.address)
        with pytest.raises(RigError):
            round_trip(stranger)
        CodecLink(Client(server.address), wire.Decoder(wire.MQTT_311, wire.Publish))
    assert len(os.listdir("/dev/fd")) - before < 20  # Under one a round; other threads open some.


def test_nagle_is_off(server):
    with closing(Client(server.address)) as client:
        assert client.open().getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_messages_sent_together_arrive_in_one_piece_however_slow_the_sender(server, monkeypatch):
    pieces = []
    with (
        FaultProxy(server.address, tap=lambda _way, data, _time: pieces.append(data)) as proxy,
        Client(proxy.address) as client,
    ):
        send = client.send
        monkeypatch.setattr(client, "send", lambda *message: (time.sleep(0.005), send(*message))[1])
        client.send_together("pair", [b"first", b"second"])
        client.publish("pair", b"flushed")
    assert any(b"first" in piece and b"second" in piece for piece in pieces)


def test_closing_survives_a_thread_that_ends_as_it_is_joined(server, monkeypatch):
    held, joining, current = SimpleQueue(), threading.Event(), threading.current_thread

    def let_it_end():  # paho asks who is calling after it has found its thread, before the join.
        if current() is not thread:
            joining.set()
            thread.join()
        return current()

    with Client(server.address) as client:
        client.listen("hold", lambda _: held.put(current()) or joining.wait(60))
        client.send("hold")
        thread = held.get(timeout=60)
        late = SimpleNamespace(**vars(threading) | {"current_thread": let_it_end})
        monkeypatch.setattr("paho.mqtt.client.threading", late)
    assert (joining.is_set(), thread.is_alive()) == (True, False)


def test_der_files_work_like_pem(server, tmp_path):
    pem = server.address_for("mqtts")
    ca, cert, key = (tmp_path / name for name in ("ca", "cert", "key"))
    ca.write_bytes(tls.read_certificates(pem.ca[0])[0].public_bytes(Encoding.DER))
    cert.write_bytes(tls.read_certificates(pem.cert)[0].public_bytes(Encoding.DER))
    key.write_bytes(tls.read_key(pem.key, Encoding.DER))
    assert round_trip(dataclasses.replace(pem, ca=(ca,), cert=cert, key=key))


def test_wrong_certificate_files_are_named(server, tmp_path):
    right = server.address_for("mqtts")
    locked = tmp_path / "locked.key"
    locked.write_bytes(
        serialization.load_pem_private_key(right.key.read_bytes(), None).private_bytes(
            Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"phrase"),
        )
    )
    for changes, complaint in [
        ({"ca": (right.key,)}, "holds no certificate"),
        ({"ca": (tmp_path,)}, "Is a directory"),
        ({"key": right.cert}, "holds no private key"),
        ({"key": locked}, "has a passphrase"),
        ({"key": Authority(tmp_path).issue("other").key}, "is not the key of"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            tls.client_context(dataclasses.replace(right, **changes))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"password": "wrong"}, "check the login"),
        ({"username": None}, "it may need a login"),
        ({"ca": ()}, "certificate is not accepted"),
        ({"cert": None}, "client certificate"),
        ({"host": "127.1"}, "use a host name that the certificate lists"),
    ],
)
def test_the_private_broker_lets_no_stranger_in(server, changes, complaint):
    with pytest.raises(RigError, match=complaint):
        round_trip(dataclasses.replace(server.address_for("mqtts"), **changes))


def test_a_silent_server_is_given_up_on(server, monkeypatch):
    monkeypatch.setattr("mqrig.mqtt.client.CONNECT_S", 0.2)
    with FaultProxy(server.address) as proxy:
        proxy.withhold_connack()
        with pytest.raises(RigError, match=r"did not answer as a broker in 0\.2 s"):
            round_trip(proxy.address)


def test_subscriptions_are_back_after_a_restart_on_the_same_address():
    with Mosquitto() as broker, Client(broker.address) as client:
        inbox, address = client.subscribe("$share/group/a"), broker.address
        broker.stop()
        assert Deadline(10).poll(lambda: client.disconnects)
        with pytest.raises(RigError, match="is down"):
            client.subscribe("b")
        broker.start()
        client.wait_connected()
        with Client(address) as other:
            other.publish("a", "again")
        assert inbox.wait().text == "again"


def test_a_subscription_is_asked_for_again_when_its_answer_is_lost(monkeypatch):
    monkeypatch.setattr(client_module, "RESUBSCRIBE_S", 0.05)
    with (
        Mosquitto() as broker,
        Gate(broker.address, Rules(subscribe=".+", username=".*")) as gate,
        Client(dataclasses.replace(broker.address, port=gate.server_address[1])) as client,
    ):
        inboxes = [client.subscribe("a"), client.subscribe("b")]
        gate.subacks_to_lose = 3
        broker.restart()
        assert Deadline(10).poll(lambda: client.disconnects)
        client.wait_connected()
        for inbox in inboxes:
            client.publish(inbox.topic_filter, "again")
            assert inbox.wait().text == "again"
        assert gate.subacks_to_lose == 0


def test_the_name_is_checked_under_asyncio_too(server):
    async def connect(name):
        address = server.address_for("mqtts")
        _, writer = await asyncio.open_connection(
            address.host, address.port, ssl=tls.client_context(address), server_hostname=name
        )
        writer.close()

    asyncio.run(connect("localhost"))
    with pytest.raises(ssl.SSLCertVerificationError, match=r"not for other\.example"):
        asyncio.run(connect("other.example"))


def test_a_python_that_has_no_trust_store_gets_the_common_one(server, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none"))
    context = tls.client_context(dataclasses.replace(server.address_for("mqtts"), ca=()))
    assert any(b"ISRG Root X1" in root for root in context.get_ca_certs(binary_form=True))


def test_a_failing_handler_does_not_deafen_the_client(server, caplog):
    with Client(server.address) as client:
        client.listen("bad", Message.json)
        inbox = client.subscribe("good")
        client.publish("bad", "not JSON")
        client.publish("good", "heard")
        assert inbox.wait().text == "heard"
    assert "JSONDecodeError" in caplog.text


def test_a_wait_ends_on_time_although_other_messages_keep_coming():
    inbox = Inbox("a")

    def refill(_message):
        inbox.put(Message("a", b"", 0, False, time.monotonic()))

    refill(None)
    with pytest.raises(TimeoutError):
        inbox.wait(refill, timeout_s=0.05)


def test_a_full_inbox_drops_its_oldest(monkeypatch):
    monkeypatch.setattr(client_module, "MAX_INBOX_MESSAGES", 2)
    inbox = Inbox("a")
    for payload in (b"1", b"2", b"3"):
        inbox.put(Message("a", payload, 0, False, 0))
    assert ([each.text for each in inbox.drain()], inbox.dropped) == (["2", "3"], 1)


def test_a_closed_broker_leaves_no_process_and_no_files():
    with Mosquitto() as broker:
        pid = broker.pid
        assert broker.version.startswith("2.")
    assert not broker.folder.exists()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_broker_that_cannot_start_says_why():
    with pytest.raises(RigError, match="no_such_option"), Mosquitto(options={"no_such_option": 1}):
        pass
