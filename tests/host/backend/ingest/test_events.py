"""What happens to nodes: stored by ingest, and read back by history."""

import dataclasses
import json
import re
from pathlib import Path

import pytest

from mqrig.backend.ingest.assemble import IngestPlan, ingesting, open_store
from mqrig.backend.ingest.readings import REPORTS, Batch, EventRow
from mqrig.backend.ingest.schema import KEPT_EVENTS
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.fleet.known import last_statuses
from mqrig.mqtt.client import Client
from mqrig.node.topics import Topics
from mqrig.settings import Settings
from support.fanin import hanging_up_at, now_ms, numbered, reading, sql, wait_until
from support.records import at, store, wake


@pytest.fixture
def plan(mosquitto, prefix, db):
    return IngestPlan(mosquitto.address, db, f"{prefix}/+/telemetry")


@pytest.fixture
def say(mosquitto, prefix):
    def publish(name, payload=None, device="shed", **said):
        payload = json.dumps(said) if payload is None else payload
        client.publish(f"{prefix}/{device}/{name}", payload, retain=name in ("status", "info"))

    with Client(mosquitto.address) as client:
        yield publish


def stored(db):
    return sql(db, "SELECT kind, text FROM node_events WHERE device = 'shed' ORDER BY id")


def settle(plan, say):
    """Until a later message is stored. `health` is subscribed to last."""
    mark = f"mark{now_ms()}"
    query = f"SELECT 1 FROM node_events WHERE device = '{mark}'"
    wait_until(lambda: say("health", device=mark, rssi=0) or sql(plan.db, query))


def test_a_nodes_life_is_stored_once_and_listed_in_order(plan, say, mqrig):
    first = {"boot": "a", "reset": "power-on", "version": "v1", "resets": 0}
    with ingesting(plan) as pipeline:
        settle(plan, say)
        say("info", **first, ts=at(1), up=60_000)
        say("status", "online")
        say("health", errors=0, ts=at(2), up=1)
        say("health", errors=0, ts=at(3), up=2)
        say("health", errors=1, ts=at(4), up=3)
        say("log", level="ERROR", text="boom \x1b[2J\0", ts=at(5), up=4)
        say("info", **first, crash="OSError in main.py:7", ts=at(6))
        say("status", "offline")
        say("info", boot="b", reset="watchdog", version="v2", resets=1, ts=at(8), up=60_000)
        settle(plan, say)
    assert (pipeline.totals.received, pipeline.totals.malformed) == (0, 0)
    life = stored(plan.db)
    with ingesting(plan):  # The retained ones come again, and the node repeats its last lines.
        settle(plan, say)
        say("log", level="ERROR", text="boom \x1b[2J\0", ts=at(5), up=4)
        settle(plan, say)
    assert stored(plan.db) == life
    assert [text for kind, text in life if kind in ("status", "update")] == [
        *("runs v1", "online", "offline", "runs v2")
    ]
    command = "history", "--db", plan.db, "--events", "--device", "shed", "--until", "2026-01-01"
    assert mqrig(*command).out.splitlines() == [
        "2025-01-01 00:00:00  shed  reset   power-on",
        '2025-01-01 00:02:00  shed  health  {"errors": 0}',
        '2025-01-01 00:04:00  shed  health  {"errors": 1}',
        r"2025-01-01 00:05:00  shed  log     ERROR boom \x1b[2J\x00",
        "2025-01-01 00:06:00  shed  crash   OSError in main.py:7",
        "2025-01-01 00:07:00  shed  reset   watchdog",
        "2025-01-01 00:08:00  shed  update  runs v2",
        "7 events; times are UTC",
    ]
    assert mqrig(*command, "--since", "2025-01-01T00:08", "--json").json()["events"] == [
        {"device": "shed", "kind": "update", "time_ms": at(8), "text": "runs v2"}
    ]


def test_a_status_keeps_its_date_until_it_changes(plan, say):
    before_ms = now_ms()
    say("status", "offline")
    with ingesting(plan):
        settle(plan, say)
    status, since_ms = last_statuses(plan.db)["shed"]
    assert status == "offline"
    assert before_ms <= since_ms <= now_ms()
    with ingesting(plan):
        settle(plan, say)
        assert last_statuses(plan.db)["shed"] == (status, since_ms)
    for word in ("online", "offline", ""):  # The session keeps these.
        say("status", word)
    with ingesting(plan):
        settle(plan, say)
    assert [text for _, text in stored(plan.db)] == ["offline", "online", "offline", "cleared"]


def test_a_chatty_log_is_bounded_and_costs_no_other_event(db):
    others = [EventRow("shed", "crash", 0, "boom"), EventRow("attic", "log", 0, "quiet")]
    lines = [EventRow("shed", "log", n, str(n), "b") for n in range(KEPT_EVENTS + 5)]
    with open_store(db) as opened:
        opened.write(Batch(events=others + lines[:-2]))
        opened.write(Batch(events=lines[-2:]))
    assert sql(db, "SELECT text FROM node_events ORDER BY id") == [
        (each.text,) for each in others + lines[5:]
    ]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
class TestInOneDatabase:
    def test_a_status_of_other_firmware_is_translated(self, plan, say, prefix):
        topics = {"telemetry": prefix + "/{id}/SENSOR", "status": prefix + "/{id}/LWT"}
        topics = Topics.of(Settings(prefix=prefix, topics=topics, payload={"offline": "Gone"}))
        with ingesting(dataclasses.replace(plan, topics=topics, topic_filter=topics("telemetry"))):
            settle(plan, say)
            say("LWT", "Gone")
            assert wait_until(lambda: stored(plan.db)) == [("status", "offline")]

    def test_readings_may_still_come_on_a_topic_named_status(self, plan, say, prefix):
        with ingesting(dataclasses.replace(plan, topic_filter=f"{prefix}/+/status")) as pipeline:
            say("status", reading())
            wait_until(lambda: pipeline.totals.stored)

    @pytest.mark.parametrize(("receipts", "names"), [(None, ["health"]), (False, REPORTS)])
    def test_reports_push_no_reading_out_of_the_brokers_queue(self, plan, prefix, receipts, names):
        with Mosquitto(options={"max_queued_messages": 20}) as broker, Client(broker.address) as c:
            plan = dataclasses.replace(plan, broker=broker.address, receipts=receipts)
            with ingesting(plan):
                settle(
                    plan,
                    lambda name, device, **_: c.publish(f"{prefix}/{device}/{name}", '{"a": 1}'),
                )
            for name in [*names] * 30:
                c.publish(f"{prefix}/shed/{name}", "{}")
            c.publish(f"{prefix}/shed/telemetry", numbered(0))
            with ingesting(plan):
                wait_until(lambda: sql(plan.db, "SELECT 1 FROM telemetry"))

    def test_odd_reports_stop_nothing(self, plan, say):
        odd = dict.fromkeys(["ts", "up", "boot", "reset", "crash", "text", "update", "sleep_ms"])
        with ingesting(plan):
            settle(plan, say)
            for name in ("info", "health", "log", "status"):
                for value in (10**30, -(10**14), "\ud800\0", [], {"state": {}}, "x" * 9000):
                    say(name, **dict.fromkeys(odd, value))
                say(name, b"\xff")
            settle(plan, say)

    def test_a_broker_that_hangs_up_at_reports_costs_no_receipts(self, plan, prefix, caplog):
        with (
            hanging_up_at(b"/health", plan.broker) as strict,
            Client(plan.broker) as node,
            ingesting(dataclasses.replace(plan, broker=strict)),
        ):
            receipts = node.subscribe(f"{prefix}/shed/set/_receipt")
            wait_until(lambda: "going on without" in caplog.text)
            node.publish(f"{prefix}/shed/telemetry", numbered(0))
            assert receipts.wait().text == "{}"

    def test_the_page_marks_and_lists_what_is_out_of_the_ordinary(self, db, mqrig):
        store(db, [wake(n) for n in range(10)])
        happened = [("crash", "<b>boom"), ("status", "sleeping"), ("reset", "watchdog")]
        with open_store(db) as opened:
            opened.write(Batch(events=[EventRow("shed", k, at(5), text) for k, text in happened]))
        assert mqrig("history", "--db", db, "--html", "page.html").code == 0
        page = Path("page.html").read_text()
        chart = re.search("<svg.*?</svg>", page, re.S)[0]
        assert sorted(re.findall(">(Crash|Reset|Offline)<", chart)) == ["Crash", "Reset"]
        assert "&lt;b&gt;boom" in page
        assert "sleeping" not in page
