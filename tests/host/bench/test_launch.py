"""An mqnode app under the rig reaches no host, and speaks on no topic, that only it names."""

import re
import socket
import textwrap

import pytest

from mqrig.bench.bench import Bench
from mqrig.bench.launch import Launcher
from mqrig.bench.tap import refusals
from mqrig.bench.virtual_run import run_virtually
from mqrig.boards.timeserver import TimeServer
from mqrig.brokers.choice import Broker
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.measure.plan import Plan
from mqrig.measure.run import measure
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import Client
from mqrig.project.app import read_app
from mqrig.settings import Settings
from support.measuring import retained

LITERAL_TOPICS = """
@node.on_connect
def hello():
    node.subscribe("shed/+/ping", pong)
    node.subscribe(filter=b"$share/all/shed/work", handler=pong)
    node.subscribe(node.topic("app/config"), pong)
    node.retain(topic="shed/name", payload="x")
    node.publish(topic=b"shed/state", payload="on", qos=1, retain=True, max_age_ms=60_000)
    node.publish(node.topic("own"), "here")
def pong(topic, payload, retained):
    node.publish("shed/pong", topic)
    1 / 0
hello()
"""


def app_with(folder, body):
    text = f"from mqnode import Node\nnode = Node()\n{textwrap.dedent(body)}\nnode.run()\n"
    (folder / "main.py").write_text(text)
    return folder / "main.py"


@pytest.mark.parametrize(
    ("body", "parts"),
    [
        ("import asyncio, machine, json, network", None),
        ("import ntptime", ["offline"]),
        ("try:\n    import urequests\nexcept ImportError:\n    pass", ["offline"]),
        ("def later():\n    import usocket", ["sockets"]),
        ("from umqtt.robust import MQTTClient", ["sockets"]),
        ("from asyncio import open_connection", ["sockets", "polling"]),
        ("__import__(node.config['module'])", ["sockets", "polling"]),
        ("import frozen_into_my_image", ["sockets", "polling"]),
    ],
)
def test_an_app_gets_only_as_much_of_the_tap_as_it_needs(tmp_path, body, parts):
    launcher = Launcher(Broker(BrokerAddress.parse("mqtt://127.0.0.1")), len, "", "id", True)
    options = launcher.deployment(read_app(app_with(tmp_path, body)), Settings()).tap
    assert (options and options["parts"]) == parts


@pytest.mark.parametrize("more", ["", "import socket"], ids=["offline", "sockets"])
def test_its_requests_stay_on_the_board_and_its_clock_is_the_settings(tmp_path, more):
    with socket.create_server(("127.0.0.1", 0)) as web, TimeServer() as clock:
        port = web.getsockname()[1]
        body = f"""
        import ntptime, requests
        {more}
        @node.on_connect
        def ask():
            ntptime.host = "127.0.0.9"
            print("time", ntptime.time() > 0)
            for scheme in ("http", "https"):
                answer = requests.get(scheme + "://127.0.0.1:{port}/", timeout=2)
                print(scheme, answer.status_code, answer.json()["level"])
        """
        with Bench(app=app_with(tmp_path, body)) as bench:
            bench.board.add_route("127.0.0.1", port)
            bench.board.add_route("127.0.0.9", 123)
            bench.board.divert("127.0.0.9", 123, clock.port)
            bench.start()
            assert bench.board.log.wait_for("^time ").text == "time True"
            bench.board.log.wait_for("^http 200 1$")
            bench.board.log.wait_for("^https 200 1$")
            assert "An HTTP request to 127.0.0.1" in bench.made_up()[0]
        assert clock.requests == 0
        web.setblocking(False)
        with pytest.raises(BlockingIOError):
            web.accept()


def test_it_reaches_a_server_that_the_test_allows(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as web:
        web.settimeout(10)
        address = web.getsockname()
        body = f"""
        import socket
        own = socket.socket()
        node.on_connect(lambda: (own.connect({address}), own.write(b"GET")))
        """
        with Bench(app=app_with(tmp_path, body)) as bench:
            bench.board.allow(*address)
            bench.start()
            with web.accept()[0] as caller:
                assert caller.recv(3) == b"GET"


def test_a_client_that_awaits_a_greeting_is_refused_and_does_not_hang(tmp_path):
    body = """
    import asyncio, select, socket, ssl
    def dial(port):
        sock = socket.socket()
        sock.connect(socket.getaddrinfo("mail.invalid", port)[0][-1])
        return sock
    async def blocks():
        dial(25).readline()
    async def blocks_with_tls():
        ssl.wrap_socket(dial(465)).readline()
    async def reads():
        sock = dial(110)
        sock.setblocking(False)
        while sock.read(1) is None:
            await asyncio.sleep_ms(100)
    async def polls():
        sock, poller = dial(143), select.poll()
        sock.setblocking(False)
        poller.register(sock, select.POLLIN)
        while not poller.poll(0):
            await asyncio.sleep_ms(100)
        sock.read(1)
    async def awaits():
        await (await asyncio.open_connection("mail.invalid", 587))[0].readline()
    async def main():
        slow = dial(1884)  # MQTT's, which listens for longer than those before it says a word.
        slow.setblocking(False)
        slow.read(1)
        clients = blocks(), blocks_with_tls(), reads(), polls(), awaits()
        ends = await asyncio.gather(*clients, return_exceptions=True)
        for end in ends:
            __import__("sys").print_exception(end)
        slow.read(1)
        slow.setblocking(True)
        slow.write(b"\\x10\\x0d\\0\\4MQTT\\4\\2\\0\\0\\0\\1s")
        print("slow:", slow.read(4).hex())
        print("no mail:", [end.errno == __import__("errno").EHOSTUNREACH for end in ends])
    node.on_connect(lambda: asyncio.run(main()))
    """
    with Bench(app=app_with(tmp_path, body)) as bench:
        bench.start()
        assert bench.board.log.wait_for("^slow:|ERROR").text == "slow: 20020000"
        assert bench.board.log.wait_for("no mail").text == f"no mail: {[True] * 5}"
        assert re.findall(r"in blocks\n(\w+)", bench.board.log.text()) == ["OSError"]
        assert re.search(r"mail.invalid:\d+ was neither", refusals(bench.board.log, 0)[0])


@pytest.mark.parametrize("tls", [False, True])
def test_a_second_client_is_led_to_the_rigs_broker_and_leaves_the_node_alone(tmp_path, tls):
    with Mosquitto() as real, Client(real.address) as live:
        body = f"""
        from umqtt import simple
        other = simple.MQTTClient(node.id, "127.0.0.1", {real.address.port})
        other.set_callback(lambda *_: None)
        @node.every(20)
        def report():
            if node.online:
                if not other.sock:
                    other.connect()
                    other.subscribe(b"#")
                other.check_msg()
                other.publish(b"cloud/reading", b"1")
        """
        overheard = live.subscribe("#")
        with Bench(app=app_with(tmp_path, body)) as bench:
            bench.board.add_route("127.0.0.1", real.address.port)
            reports = bench.client.subscribe("cloud/#")
            bench.start(tls=tls)
            reports.wait()
            result = measure(bench, Plan(samples=20, rate_per_s=100, connects=1, skip_s=0))
            assert (result.metrics["rtt_ms"].n, result.metrics["rtt_ms"].lost) == (20, 0)
            assert bench.node.info["connects"] == 1
            bench.control("reconnect")
            bench.node.wait("info", lambda each: each.json()["connects"] == 2)
            assert bench.board.log.text().count("mqtap online") == 1, "the node was tapped too"
        assert overheard.drain() == []


def test_on_somebodys_broker_its_own_topics_move(tmp_path):
    with Mosquitto() as broker, Client(broker.address) as live:
        overheard = live.subscribe("shed/#")
        with Bench(app=app_with(tmp_path, LITERAL_TOPICS), broker=str(broker.address)) as bench:
            names = [bench.topic("own"), *(f"{bench.mount}shed/{n}" for n in ("name", "state"))]
            inboxes = [bench.client.subscribe(name) for name in names]
            pongs = bench.client.subscribe(bench.mount + "shed/pong")
            bench.start()
            assert [each.wait().text for each in inboxes] == ["here", "x", "on"]
            for topic in ("shed/a/ping", "shed/work"):
                bench.client.publish(bench.mount + topic)
                assert pongs.wait().text == topic
            bench.client.publish(bench.topic("app/config"))
            assert pongs.wait().text == bench.topic("app/config")
            assert "mqtap" not in bench.board.log.wait_for("pong failed").text
        assert overheard.drain() == []
        assert retained(broker.address) == {}


def test_so_they_do_when_it_is_run_there(tmp_path):
    with Mosquitto() as broker, Client(broker.address) as live:
        states, app = live.subscribe("#"), app_with(tmp_path, LITERAL_TOPICS)
        with run_virtually(app, broker=str(broker.address), flash=tmp_path / "flash"):
            while not (topic := states.wait().topic).endswith("shed/state"):
                assert not topic.startswith("shed/")
        assert topic.endswith("/app/shed/state")
