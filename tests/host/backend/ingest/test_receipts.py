"""Ingest's half of the receipt protocol, with a scripted node."""

import dataclasses
import json
import socket
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from mqrig.backend.ingest import subscriber
from mqrig.backend.ingest.assemble import IngestPlan, ingesting
from mqrig.backend.ingest.pipeline import Work
from mqrig.backend.ingest.readings import MAX_ASKED, Delivery, parse
from mqrig.backend.ingest.sorting import Sorter
from mqrig.backend.ingest.sqlite import SqliteStore
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.brokers.proxy import FaultProxy
from mqrig.errors import RigError
from mqrig.mqtt.client import Client
from mqrig.node.topics import Topics
from support.fanin import ScriptedNode, ask, hanging_up_at, numbered, query, reading, wait_until


@pytest.fixture
def plan(mosquitto, prefix, tmp_path):
    return IngestPlan(mosquitto.address, str(tmp_path / "t.db"), f"{prefix}/+/telemetry")


@pytest.fixture
def node(mosquitto, prefix):
    with ScriptedNode(mosquitto.address, prefix) as node:
        yield node


@pytest.mark.parametrize("last_levels", ["+/telemetry", "#"])
def test_a_node_is_greeted_told_what_is_missing_and_mends_it(plan, node, prefix, last_levels):
    plan = dataclasses.replace(plan, topic_filter=f"{prefix}/{last_levels}")
    with ingesting(plan) as pipeline:
        node.take(numbered(0), numbered(3), numbered(5, boot="next", seq=1))
        assert node.receipts.wait().text == "{}"
        assert node.missing(["9f3c", 0, 3], ["next", 0, 1]) == [1, 2, 4]
        wait_until(lambda: pipeline.figures().missing == {"shed": 3})
        node.take(numbered(1), numbered(2), numbered(4, boot="next", seq=0), level="resend")
        assert node.missing(["9f3c", 0, 3], ["next", 0, 1], token="again") == []
    figures = pipeline.figures()
    assert (figures.missing, figures.totals.stored, figures.totals.asks) == ({}, 6, 2)
    assert figures.totals.malformed == 0


def test_a_node_is_greeted_once_and_an_old_one_never(plan, node):
    with ingesting(plan):
        node.take(reading(0, boot="old"), reading(1, boot="old"))
        node.take(ask(token="first"), level="resend")
        assert node.receipts.wait().json()["ask"] == "first"
        node.take(numbered(7, boot="wake", seq=0), numbered(8, boot="wake", seq=1))
        node.take(ask(token="second"), level="resend")
        assert node.receipts.wait().json()["ask"] == "second"
        node.take(numbered(0, boot="erased"))
        assert node.receipts.wait().text == "{}"


@pytest.mark.parametrize("changes", [{}, {"take_over": True}, {"receipts": False}])
def test_it_has_started_only_once_the_broker_has_answered_all(plan, node, changes, monkeypatch):
    monkeypatch.setattr(subscriber, "ANSWERS_S", 60)
    with FaultProxy(plan.broker) as far:
        far.delay(50)  # The node is near, and would overtake a subscription that is on its way.
        with ingesting(dataclasses.replace(plan, broker=far.address, **changes)):
            node.take('{"level": "WARN", "text": "first"}', level="log")
            if "receipts" not in changes:
                assert node.missing() == []
            wait_until(lambda: query(plan.db, "SELECT 1 FROM node_events"))


def test_no_receipt_comes_before_the_commit(plan, node, monkeypatch):
    released, write = threading.Event(), SqliteStore.write
    monkeypatch.setattr(SqliteStore, "write", lambda *args: released.wait() and write(*args))
    with ingesting(plan) as pipeline:
        node.take(numbered(0))
        assert node.receipts.wait().text == "{}"
        node.take(ask(["9f3c", 0, 0]), level="resend")
        wait_until(lambda: pipeline.totals.received == 2)
        assert node.receipts.poll(timeout_s=0.2) is None
        released.set()
        assert node.receipts.wait().json() == {"ask": "t", "missing": []}


def test_a_member_of_a_group_waits_for_what_another_still_holds(plan, node, monkeypatch):
    monkeypatch.setattr("mqrig.backend.ingest.receipts.OTHER_WORKERS_S", 5)
    member = dataclasses.replace(plan, shared="group")
    with ingesting(member), ingesting(dataclasses.replace(member, work=Work(ms=150))):
        for turn in range(2):  # So that each member is asked once.
            node.take(numbered(2 * turn), numbered(2 * turn + 1))
            assert node.missing(["9f3c", 0, 2 * turn + 1], token=str(turn)) == []


def test_workers_on_rabbitmq_answer_from_their_shared_database(rabbitmq, postgres, prefix):
    plan = IngestPlan(rabbitmq.amqp_url(), postgres.new_database(), f"{prefix}/+/telemetry")
    with ingesting(plan) as first, ingesting(plan), ScriptedNode(rabbitmq.address, prefix) as node:
        node.take(numbered(0), numbered(1), numbered(3))
        assert node.receipts.wait().text == "{}"
        wait_until(lambda: first.figures().missing == {"shed": 1})
        assert node.missing(["9f3c", 0, 4], ["other", 0, 0]) == [2, 4, 5]
        node.take(numbered(2), level="resend")
        wait_until(lambda: not first.figures().missing)
        assert node.missing(["9f3c", 0, 3], token="again") == []


def test_without_receipts_nothing_is_sent_but_losses_are_counted(mqrig, plan, node):
    options = ("--broker", plan.broker, "--db", plan.db, "--topic", plan.topic_filter)
    command = ("ingest", *options, "--no-receipts", "--duration-s")
    mqrig(*command, 0)
    node.take(numbered(10_000, 10_000), numbered(10_004, 10_000), reading(2, boot="old"))
    wait_until(
        lambda: (
            "missing" in mqrig(*command, 0.1).out
            and len(query(plan.db, "SELECT * FROM telemetry")) == 3
        )
    )
    line, *summary = mqrig(*command, 0).out.splitlines()
    assert line.endswith("missing 3 (shed 3)")
    assert summary == ["stored 0, duplicates 0, malformed 0  missing 3 (shed 3)"]
    assert mqrig(*command, 0, "--json").json()["missing"] == {"shed": 3}
    assert node.receipts.poll(timeout_s=0) is None


@pytest.mark.parametrize(
    "payload",
    [
        ask(["b", 0, MAX_ASKED]),
        ask(["b", 0, 40], ["c", 0, 40]),
        ask(["b", 5, 4]),
        ask(["b", -1, 4]),
        ask(["b", 0, 1.0]),
        ask(["b", 2**63, 2**63]),
        ask([7, 0, 1]),
        ask(["b\0", 0, 1]),
        ask(["b", 0]),
        ask(None),
        ask(token="x" * 200),
        b'{"ask": "t", "held": 5}',
    ],
)
def test_a_broken_ask_is_set_aside(payload):
    found = Sorter(Topics("devices"), "devices/#").sort(
        [Delivery("devices/a/resend", payload, 0, None)]
    )
    assert (found.asks, len(found.malformed)) == ([], 1)


@pytest.mark.parametrize(
    "changes", [{"run": "fast"}, {"run": 3}, {"run": None}, {"n": "7"}, {"n": 4}, {"n": 2**63}]
)
def test_another_publishers_run_or_n_does_not_cost_its_reading(changes):
    payload = json.dumps(json.loads(numbered(7, first=5)) | changes).encode()
    assert parse("devices/a/telemetry", payload, 0)[-2:] == (None, None)


@pytest.mark.parametrize("ending", ["", "-wal"])
def test_nothing_is_acknowledged_once_the_file_is_gone(plan, node, ending, prefix):
    plan = dataclasses.replace(plan, client_id=prefix)
    with ingesting(plan) as pipeline:
        Path(plan.db + ending).unlink()
        node.take(numbered(0))
        with pytest.raises(RigError, match="was deleted"):
            wait_until(lambda: not pipeline.figures())
    assert pipeline.totals.done == 0
    for file in Path(plan.db).parent.glob("t.db*"):
        file.unlink()
    with ingesting(plan) as successor:
        wait_until(lambda: successor.totals.stored == 1)


def test_it_knocks_as_often_after_a_long_absence_as_at_first(plan, monkeypatch):
    assert subscriber.KNOCK_S < 0.5
    monkeypatch.setattr(subscriber, "KNOCK_S", 0.03)  # Doubling would still pass 0.5 s.
    with FaultProxy(plan.broker) as proxy, ExitStack() as stack:
        stack.enter_context(ingesting(dataclasses.replace(plan, broker=proxy.address)))
        dials_s, dial = [], socket.create_connection
        monkeypatch.setattr(
            socket,
            "create_connection",
            lambda *to, **how: dials_s.append(time.monotonic()) or dial(*to, **how),
        )
        proxy.refuse()
        proxy.reset()
        wait_until(lambda: len(dials_s) >= 8)
    assert min(dials_s[7] - dials_s[6], dials_s[6] - dials_s[5]) < 0.5


def test_rules_that_deny_receipts_are_named_and_storing_goes_on(plan, prefix, caplog):
    with Mosquitto(acl=f"topic readwrite {prefix}/+/telemetry\n") as broker:
        plan = dataclasses.replace(plan, broker=broker.address)
        with ingesting(plan) as pipeline, Client(broker.address) as device:
            device.publish(f"{prefix}/a/telemetry", numbered(0))
            wait_until(lambda: "deny a receipt" in caplog.text and pipeline.totals.stored)
            assert pipeline.figures().disconnects == 0


@pytest.mark.parametrize("word", [b"/resend", b"/_receipt"])
def test_a_broker_that_hangs_up_at_receipts_is_left_in_peace(plan, node, word, caplog, monkeypatch):
    monkeypatch.setattr(subscriber, "KNOCK_S", 0.03)
    with hanging_up_at(word, plan.broker) as address:
        strict = dataclasses.replace(plan, broker=address)
        with ingesting(strict) as pipeline:
            numbers = iter(range(1, 10_000))
            wait_until(lambda: node.take(numbered(next(numbers))) or "hangs up" in caplog.text)
            node.take(numbered(0))
            wait_until(lambda: query(plan.db, "SELECT 1 FROM telemetry WHERE n = 0"))
            assert pipeline.figures().disconnects == 3
