"""What `ingest --metrics` serves."""

import dataclasses
import json
import math
import socket
from contextlib import ExitStack, contextmanager
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mqrig.backend.ingest import metrics
from mqrig.backend.ingest.assemble import IngestPlan, ingesting, open_store
from mqrig.backend.ingest.readings import Batch, EventRow
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.mqtt.client import Client
from mqrig.node.fleet import GRACE_S, MAX_VALUES
from mqrig.util.processes import hold_port
from support.fanin import now_ms, numbered, reading, wait_until
from support.records import store


@pytest.fixture
def plan(mosquitto, prefix, tmp_path):
    db = str(tmp_path / "t.db")
    return IngestPlan(mosquitto.address, db, f"{prefix}/+/telemetry", follows_values=True)


@pytest.fixture
def say(mosquitto, prefix):
    with Client(mosquitto.address) as client:
        yield lambda topic, payload, retain=False: client.publish(
            f"{prefix}/{topic}", payload, retain=retain
        )


@contextmanager
def scraping(plan, say):
    """Gives a function that scrapes once all that was said is in: values by name and labels."""

    def scrape():
        exporter.update(pipeline.chronicle, pipeline.figures())
        with urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
            families = text_string_to_metric_families(answer.read().decode())
        samples = (each for family in families for each in family.samples)
        return {(e.name.removeprefix("mqrig_"), *e.labels.values()): e.value for e in samples}

    def settled():
        mark = now_ms()  # States are subscribed to last.
        key, state = ("reading", "mark", "n"), json.dumps({"value": mark})
        wait_until(lambda: say("mark/state/n", state) or scrape().get(key) == mark)
        return {key: value for key, value in scrape().items() if "mark" not in key}

    with (
        hold_port() as port,
        metrics.exporting(f"127.0.0.1:{port}") as exporter,
        ingesting(plan) as pipeline,
    ):
        settled()
        yield settled


def of(name, found):
    return {"/".join(key[1:]): value for key, value in found.items() if key[0] == name}


def test_every_value_has_its_last_however_the_readings_are_cut(plan, say):
    all_data = [
        {"t": 1, "wind": {"max": 7}},
        {"t": 2, "text": "4.5", "failed": 1},
        {"probe2": None},
        {"t": 3},
    ]
    all_data += [{'a"\\b': True, "huge": 10**400, "failed": "ERR"}, 5]
    with scraping(plan, say) as scrape:
        for seq, data in enumerate(all_data):
            say("shed/telemetry", reading(seq, ts=now_ms() - 60_000, data=data))
        say("shed/state/door", '{"ts": null, "value": "on"}')
        found = scrape()
    values = of("reading", found)
    assert all(math.isnan(values.pop(f"shed/{name}")) for name in ("probe2", "huge", "failed"))
    expected = {"t": 3, "wind.max": 7, 'a"\\b': 1, "value": 5, "door": 1, "text": 4.5}
    assert values == {f"shed/{name}": value for name, value in expected.items()}
    assert 60 <= found["reading_age_seconds", "shed"] < 3600
    assert not of("node_up", found)


def test_a_value_that_stops_has_no_figure_but_a_slow_one_keeps_it(plan, say):
    start_ms, figures = now_ms() - 400 * 60_000, {}
    sent = {0: "air fast slow", 25: "fast slow", 31: "fast", 85: "fast", 90: "fast", 95: "air"}
    with scraping(plan, say) as scrape:
        for minute, names in sent.items():
            data = dict.fromkeys(names.split(), 4)
            say("shed/telemetry", reading(minute, ts=start_ms + 60_000 * minute, data=data))
            figures[minute] = {name[5:] for name, v in of("reading", scrape()).items() if v == 4}
        assert math.isnan(scrape()["reading", "shed", "slow"])
    assert figures[25] == {"air", "fast", "slow"}
    assert figures[31] == figures[85] == {"fast", "slow"}
    assert (figures[90], figures[95]) == ({"fast"}, {"air", "fast"})


@pytest.mark.parametrize("again", [120, 125], ids=["repeated", "sent at a boot"])
def test_an_hourly_value_that_comes_once_too_soon_keeps_its_figure(plan, say, again):
    start_ms = now_ms() - 400 * 60_000
    with scraping(plan, say) as scrape:
        for minute, name in [(60, "slow"), (120, "slow"), (again, "slow"), (170, "fast")]:
            say("shed/telemetry", reading(minute, ts=start_ms + 60_000 * minute, data={name: 4}))
            assert scrape()["reading", "shed", "slow"] == 4


def test_a_node_that_never_sends_a_reading_has_an_age_unless_it_has_states(plan, say):
    with scraping(plan, say) as scrape:
        for node, status in {"mute": "online", "relay": "online", "dead": "offline"}.items():
            say(f"{node}/status", status)
        say("relay/state/pump", '{"value": "on"}')
        first, later = (of("reading_age_seconds", scrape()) for _ in range(2))
    assert list(first) == ["mute"]
    assert first["mute"] < later["mute"]


def test_a_nodes_state_restarts_loop_delay_and_losses(plan, say):
    long_ago = {"ts": now_ms() - 3_600_000, "next_due_s": 600}
    for node, status in {"a": "online", "b": "offline", "c": "sleeping", "d": "sleeping"}.items():
        say(f"{node}/status", status, retain=True)
    say("e/status", "Gone", retain=True)
    say("c/info", json.dumps(long_ago | {"next_due_s": 86_400}), retain=True)
    say("d/info", json.dumps(long_ago), retain=True)
    with scraping(plan, say) as scrape:
        for boot, cause in enumerate(["watchdog", "deep-sleep", "reset"]):
            say("a/info", json.dumps({"boot": str(boot), "reset": cause}))
        say("a/health", '{"gap_ms": 250}')
        say("a/telemetry", numbered(0, ts=now_ms() - 5000))
        say("a/telemetry", numbered(3, ts=now_ms() - 5000))
        wait_until(lambda: scrape()["missing_readings", "a"] == 2)
        found = scrape()
    assert of("node_up", found) == {"a": 1, "b": 0, "c": 1, "d": 0, "e": 0}
    assert of("missing_readings", found) == {"a": 2} | dict.fromkeys("bcde", 0)
    assert of("node_restarts_total", found) == {"a": 2} | dict.fromkeys("bcde", 0)
    assert of("node_loop_delay_seconds", found) == {"a": 0.25}
    assert found["ingest_stored_total",] == 2
    assert found["ingest_lag_seconds",] >= 5


def test_a_node_that_the_broker_forgot_stays_known_until_it_is_cleared(plan, say):
    with scraping(plan, say) as scrape:
        say("shed/status", "offline")
        say("attic/status", "online")
        scrape()
    with scraping(plan, say) as scrape:
        assert of("node_up", scrape()) == {"shed": 0, "attic": 1}
        say("shed/telemetry", reading())
        say("shed/status", "")
        assert not [key for key in scrape() if "shed" in key]
    with scraping(plan, say) as scrape:
        assert of("node_up", scrape()) == {"attic": 1}


def test_only_a_node_that_the_broker_forgot_is_soon_overdue(plan, say):
    statuses = {"forgotten": "online", "sleeper": "sleeping", "slow": "online"}
    with open_store(plan.db) as db:
        db.write(Batch(events=[EventRow(n, "status", 0, each) for n, each in statuses.items()]))
    say("slow/status", "online", retain=True)
    with ingesting(plan) as pipeline:
        nodes = pipeline.chronicle.view.nodes
        wait_until(lambda: say("mark/status", "online") or "mark" in nodes)
        late = [n for n in statuses if nodes[n].overdue(nodes[n].watched_s + 300, GRACE_S)]
    assert late == ["forgotten"]


def test_a_restart_forgets_no_last_reading_nor_its_age(plan, say, db):
    hour_ago_ms = now_ms() - 3_600_000
    wrong_clock = reading(2, ts=now_ms() + 10**10, data={"t": 0})
    undated = reading(1, ts=None, data={"t": 9})
    store(db, [undated, wrong_clock], "shed", hour_ago_ms)
    store(db, [undated], "long-gone", hour_ago_ms - 10**10)
    with scraping(dataclasses.replace(plan, db=db), say) as scrape:
        found = scrape()
    assert of("reading", found) == {"shed/t": 9}
    assert found["reading_age_seconds", "shed"] >= 3600


def test_it_says_when_it_is_cut_off_from_the_broker(plan):
    def shown():
        exporter.update(pipeline.chronicle, pipeline.figures())
        (family,) = (each for each in exporter.collect() if each.name == "mqrig_ingest_connected")
        return family.samples[0].value

    exporter = metrics.Exporter()
    with ExitStack() as stack:
        with Mosquitto() as broker:
            plan = dataclasses.replace(plan, broker=broker.address)
            pipeline = stack.enter_context(ingesting(plan))
            assert shown() == 1
        wait_until(lambda: shown() == 0)


def test_devices_can_make_only_so_many_series(plan, say, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_VALUE_SERIES", MAX_VALUES + 3)
    many = reading(data={f"v{n}": n for n in range(MAX_VALUES)})
    with scraping(plan, say) as scrape:
        say("first/telemetry", many)
        found = scrape()
        assert (len(of("reading", found)), found["ingest_full",]) == (MAX_VALUES, 0)
        say("second/telemetry", many)
        found = scrape()
    assert (len(of("reading", found)), found["ingest_full",]) == (MAX_VALUES + 2, 1)


def test_a_value_that_is_left_out_raises_the_alarm(plan, say):
    with scraping(plan, say) as scrape:
        say("shed/telemetry", reading(data={f"v{n}": n for n in range(MAX_VALUES + 1)}))
        found = scrape()
    assert (len(of("reading", found)), found["ingest_full",]) == (MAX_VALUES, 1)


def test_an_address_that_cannot_be_served_is_named(mqrig, plan):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        in_use = f"127.0.0.1:{taken.getsockname()[1]}"
        for address in (in_use, "9883", ":9883", "localhost", "127.0.0.1:99999", ""):
            run = mqrig("ingest", "--broker", plan.broker, "--metrics", address, "--duration-s", 0)
            assert run.code == 2
            assert ("cannot listen" if address == in_use else "like 127.0.0.1:9883") in run.err
