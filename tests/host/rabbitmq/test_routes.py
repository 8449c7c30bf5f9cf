import json
import re

import pytest
from typer.testing import CliRunner

from mqrig.brokers.mosquitto import Mosquitto
from mqrig.cli import build_app
from mqrig.client import Client
from mqrig.errors import CheckFailed, RigError
from mqrig.fanin.amqp.routes import EXAMPLE
from mqrig.fanin.ingest import IngestPlan, ingesting
from support.amqp import channel_to, reading, running, take, unique, until, waiting


class Site:
    """The shipped example, with a prefix and names of its own on the shared node."""

    def __init__(self, broker, folder):
        self.broker, self.name, self.file = broker, unique(), folder / "routes.toml"
        names = r'(?<=[".])(devices|storage|debug|pager|readings|by-\w+)\b'
        self.file.write_text(re.sub(names, rf"{self.name}-\1", EXAMPLE.read_text()))

    def __call__(self, name):
        return f"{self.name}-{name}"

    def edit(self, old, new):
        self.file.write_text(self.file.read_text().replace(old, new))

    def run(self, action, *options):
        arguments = ["routes", action, self.file, "--broker", self.broker.amqp_url(), *options]
        return CliRunner().invoke(build_app(("routes",)), list(map(str, arguments)))

    def check(self, *options):
        return self.run("check", "--mqtt", self.broker.address, *options)

    def publish(self, topic, payload):
        with Client(self.broker.address) as device:
            device.publish(self(topic), payload)


@pytest.fixture
def site(rabbitmq, tmp_path):
    return Site(rabbitmq, tmp_path)


def test_the_example_routes_as_it_says(site):
    result = site.check("--json")
    assert result.exit_code == 0
    assert [each["copies"] for each in json.loads(result.stdout)] == [
        {site("storage"): 1},
        {site("storage"): 1, site("debug"): 1},
        {site("pager"): 1},
        {site("storage"): 1, site("pager"): 1},
        {},
    ]


def test_a_wrong_route_fails_the_check(site):
    site.edit("match = { alarm = true }", 'match = { device = "greenhouse" }')
    result = site.check()
    assert isinstance(result.exception, CheckFailed)
    assert "2 of 5" in str(result.exception)
    assert "missed" in result.stdout
    assert "meant" in result.stdout


def test_shows_where_one_message_goes(site):
    result = site.check(
        "--topic", site("devices/a/telemetry"), "--data", '{"alarm":true}', "--json"
    )
    assert json.loads(result.stdout)[0]["copies"] == {site("storage"): 1, site("pager"): 1}


def test_the_check_neither_takes_from_real_queues_nor_adds_to_them(rabbitmq, site):
    assert site.run("declare").exit_code == 0
    site.publish("devices/greenhouse/telemetry", "before")
    assert site.check().exit_code == 0
    site.publish("devices/greenhouse/telemetry", "after")
    site.publish("devices/greenhouse/alarm", "after")
    with channel_to(rabbitmq) as channel:
        for queue in ("storage", "debug", "by-content.feed"):
            assert [take(channel, site(queue))[1] for _ in range(2)] == [b"before", b"after"]
        assert take(channel, site("pager"))[1] == b"after"
    listing = rabbitmq.nodes[0].control("list_exchanges")
    assert site("readings") in listing
    assert "mqrig-check" not in listing


def test_the_mqtt_port_of_another_broker_is_not_an_empty_result(site):
    with Mosquitto() as other:
        result = site.run("check", "--mqtt", other.address)
    assert isinstance(result.exception, RigError)
    assert "does not reach amq.topic" in str(result.exception)


def test_declared_routes_feed_ingest_and_through_the_relay_the_pager(rabbitmq, site, tmp_path):
    assert isinstance(site.run("status").exception, CheckFailed)
    assert site.run("declare").exit_code == site.run("declare").exit_code == 0
    assert "until `mqrig routes relay` runs" in " ".join(site.run("status").stderr.split())
    site.publish("devices/shed/telemetry", reading(0, alarm=False))
    site.publish("devices/shed/telemetry", reading(1, alarm=True))
    relay = ("routes", "relay", site.file, "--broker", rabbitmq.amqp_url())
    plan = IngestPlan(rabbitmq.amqp_url(), str(tmp_path / "t.db"), queue=site("storage"))
    with channel_to(rabbitmq) as channel:
        with running(tmp_path, *relay, ready="Relaying") as process, ingesting(plan) as storage:
            key, body = take(channel, site("pager"))
            until(lambda: storage.totals.stored == 2)
        assert process.returncode == 0
        assert (key, json.loads(body)["seq"]) == (site("devices.shed.telemetry"), 1)
        assert waiting(channel, site("pager")) == 0


def test_a_changed_file_replaces_the_routes_of_the_old_one(rabbitmq, site, tmp_path):
    site.run("declare")
    old = tmp_path / "old.toml"
    old.write_text(site.file.read_text())
    site.edit("greenhouse", "cellar")
    assert "removed: 4" in site.run("declare", "--replacing", old).stdout
    site.publish("devices/greenhouse/log", "no longer wanted")
    site.publish("devices/cellar/log", "wanted")
    with channel_to(rabbitmq) as channel:
        assert take(channel, site("debug"))[1] == b"wanted"


def test_a_bounded_queue_keeps_the_newest(rabbitmq, site):
    site.edit("= 1000", "= 2")
    site.run("declare")
    for number in range(5):
        site.publish("devices/greenhouse/log", str(number))
    with channel_to(rabbitmq) as channel:
        assert [take(channel, site("debug"))[1] for _ in range(2)] == [b"3", b"4"]
