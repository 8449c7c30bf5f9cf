"""Kafka's URLs, settings and errors, through the command."""

import json
import ssl
import sys
from functools import partial
from pathlib import Path

import pytest

from mqrig.backend.ingest.kafka.address import KafkaAddress
from mqrig.brokers.certificates import Authority
from mqrig.util.processes import hold_port
from support.kafka import fronted


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("mqrig.backend.ingest.kafka.cluster.TIMEOUT_S", 0.4)


@pytest.fixture(params=["into", "out of"])
def ingest(request, mqrig, mosquitto):
    def run(url):
        ends = (mosquitto.address, url) if request.param == "into" else (url, "t.db")
        return mqrig("ingest", "--broker", ends[0], "--db", ends[1], "--duration-s", 0, "--json")

    return run


def test_a_url_names_servers_and_a_topic():
    address = KafkaAddress.parse(" KAFKA://One, [::1]:19092/site.a_1/ ")
    assert str(address) == "kafka://one:9092,[::1]:19092/site.a_1"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("kafka://me:hunter2@localhost/t", "under [kafka]"),
        ("kafka://localhost/t?sasl.password=hunter2", "under [kafka]"),
        ("kafkas://localhost/t", "under [kafka]"),
        ("kafka://localhost:9092", "ends in a topic"),
        ("kafka://localhost/a/b", "ends in a topic"),
        ("kafka://localhost/^all", "ends in a topic"),
        ("kafka://localhost:70000/t", "host or port"),
        ("kafka:///t", "host or port"),
    ],
)
def test_a_wrong_url_is_refused_and_not_quoted(ingest, url, message):
    run = ingest(url)
    assert (run.code, message in run.err, "hunter2" in run.err) == (2, True, False), run.err


@pytest.mark.parametrize(
    "options", ["--db kafka://localhost/u", "--queue q", "--topic a/b/c", "--receipts"]
)
def test_options_that_a_kafka_worker_would_ignore_are_refused(mqrig, options):
    assert mqrig("ingest", "--broker", "kafka://localhost/t", *options.split()).code == 2


def test_the_missing_extra_is_named(ingest, monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    for name in ("source", "store"):
        monkeypatch.delitem(sys.modules, f"mqrig.backend.ingest.kafka.{name}", raising=False)
    with hold_port() as port:
        assert "pip install 'confluent-kafka'" in ingest(f"kafka://127.0.0.1:{port}/t").err


def test_a_cluster_that_is_not_there(ingest, impatient):
    with hold_port() as closed:
        run = ingest(f"kafka://127.0.0.1:{closed}/t")
    assert (run.code, "cannot connect" in run.err, "refused" in run.err) == (3, True, True), run.err


def test_a_missing_topic_is_not_made(ingest, kafka):
    for _ in range(2):
        run = ingest(f"{kafka.url}-misspelt")
        assert (run.code, "no such topic" in run.err) == (3, True), run.err


@pytest.fixture
def behind_tls(kafka, tmp_path):
    """The mock has no TLS, so each of its brokers gets a front that asks for a certificate."""
    authority = Authority(tmp_path)
    server, client = authority.issue("server", ["127.0.0.1"]), authority.issue("client")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.cert)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(server.cert, server.key)
    with fronted(kafka, partial(context.wrap_socket, server_side=True)) as url:
        yield url, f"[kafka]\ncert = '{client.cert}'\nkey = '{client.key}'\n", authority.cert


def test_tls_comes_from_the_settings_and_is_verified(mqrig, behind_tls, request):
    url, section, ca = behind_tls
    Path("node.toml").write_text(f"{section}ca = '{ca}'")
    run = mqrig("ingest", "--broker", url, "--duration-s", 0, "--json")
    assert json.loads(run.out)["backlog_includes_broker"], run.err
    request.getfixturevalue("impatient")
    Path("node.toml").write_text(section)
    assert "certificate verify failed" in mqrig("ingest", "--broker", url).err


def test_a_login_is_tried_only_under_tls_and_never_shown(mqrig, kafka, impatient, monkeypatch):
    """The mock knows neither TLS nor SASL, so its refusals show which was tried."""
    kafka.call("cluster_bootstraps")  # Skips a real cluster.
    Path("node.toml").write_text("[kafka]\nusername = 'me'\n")
    assert "MQRIG_KAFKA_PASSWORD" in mqrig("ingest", "--broker", kafka.url).err
    monkeypatch.setenv("MQRIG_KAFKA_PASSWORD", "hunter2")
    secure = mqrig("ingest", "--broker", kafka.url).err
    Path("node.toml").write_text("[kafka]\nusername = 'me'\ntls = false\n")
    plain = mqrig("ingest", "--broker", kafka.url).err
    assert "sasl_ssl://" in secure
    assert "SASL Handshake not supported" in plain
    assert "hunter2" not in secure + plain
