"""The session and the right to give receipts belong to a database, wherever it lies."""

import dataclasses
import shutil
import time
from pathlib import Path

import pytest

from mqrig.backend.ingest.assemble import IngestPlan, ingesting, open_store
from mqrig.backend.ingest.claims import DEFER_S
from mqrig.backend.ingest.readings import Reading
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.errors import UsageError
from mqrig.mqtt.client import Client
from support.fanin import ScriptedNode, ask, now_ms, numbered, sql, wait_until
from support.old_databases import COMMITS, release_of, write_old


@pytest.fixture
def plan(mosquitto, prefix, tmp_path):
    (tmp_path / "old").mkdir()
    return IngestPlan(mosquitto.address, str(tmp_path / "old/t.db"), f"{prefix}/+/telemetry")


@pytest.fixture
def node(mosquitto, prefix):
    with ScriptedNode(mosquitto.address, prefix) as node:
        yield node


def at(plan, db, **changes):
    return dataclasses.replace(plan, db=str(db), **changes)


def set_up(plan):
    with ingesting(plan):
        pass


def gets(plan, node, mark):
    """The numbers that it receives, up to one that is sent once it runs."""
    with ingesting(plan):
        node.take(numbered(mark))
        wait_until(lambda: sql(plan.db, f"SELECT 1 FROM telemetry WHERE n = {mark}"))
    return [n for (n,) in sql(plan.db, "SELECT n FROM telemetry ORDER BY n")]


def answers(plan, node):
    """Whether it gives a receipt. A later reading that is stored shows that it had its turn."""
    token = str(time.monotonic())
    with ingesting(plan) as pipeline:
        node.take(ask(["9f3c", 0, 0], token=token), level="resend")
        wait_until(lambda: pipeline.figures().totals.asks)
        node.take(numbered(0, boot=token))
        wait_until(lambda: sql(plan.db, f"SELECT 1 FROM telemetry WHERE boot = '{token}'"))
    node.take("end", level="set/_receipt")
    return token in "".join(iter(lambda: node.receipts.wait().text, "end"))


def test_a_second_database_stores_but_gives_no_receipts(plan, node, db, caplog):
    real = at(plan, db)
    set_up(real)
    assert not answers(plan, node)
    assert "Nodes get their receipts from" in caplog.text
    assert not answers(dataclasses.replace(plan, topic_filter=f"{node.base}/telemetry"), node)
    assert answers(real, node)


def test_databases_for_different_nodes_each_give_receipts(plan, node, prefix, tmp_path, caplog):
    set_up(at(plan, tmp_path / "attic.db", topic_filter=f"{prefix}/attic/telemetry"))
    assert answers(dataclasses.replace(plan, topic_filter=f"{node.base}/telemetry"), node)
    assert "get their receipts" not in caplog.text


def test_a_notice_that_the_broker_lost_does_not_make_the_second_the_first(
    plan, node, prefix, tmp_path
):
    trial = at(plan, tmp_path / "trial.db")
    set_up(plan)
    set_up(trial)
    node.publish(f"{prefix}/_ingest/set/_receipt", retain=True)
    assert not answers(trial, node)
    assert not answers(at(plan, tmp_path / "third.db"), node)
    assert answers(plan, node)


def test_the_right_passes_on_by_taking_over_or_lying_where_the_other_lay(plan, node, tmp_path):
    set_up(plan)
    shutil.rmtree(tmp_path / "old")
    (tmp_path / "old").mkdir()
    assert answers(plan, node)
    set_up(at(plan, tmp_path / "new.db", take_over=True))
    assert answers(at(plan, tmp_path / "new.db"), node)
    assert not answers(plan, node)


def serve(plan, seconds):
    """As if it had run for so long."""
    with open_store(plan.db) as store:
        store.note("served_before_s", seconds)
    set_up(plan)


def test_a_trial_that_came_first_gives_way_for_good_to_one_that_serves_longer(plan, node, tmp_path):
    trial = at(plan, tmp_path / "trial.db")
    serve(trial, 300)
    serve(plan, 1000)
    assert not answers(plan, node)
    serve(plan, 1300)
    assert answers(plan, node)
    set_up(trial)
    assert not answers(trial, node)


def test_a_forgotten_trial_that_returns_in_an_outage_gives_no_receipts(
    plan, node, prefix, tmp_path
):
    trial = at(plan, tmp_path / "trial.db", persistent=False)
    set_up(trial)
    node.publish(f"{prefix}/_ingest/set/_receipt", retain=True)
    serve(plan, 3600)
    assert not answers(trial, node)
    assert answers(plan, node)


def mends(plan, node, age_ms):
    """Whether its first run frees a held reading of that age, and a later one that it has got."""
    with ingesting(plan) as pipeline:
        held = [numbered(0, ts=now_ms() - age_ms), numbered(1, ts=now_ms())]
        node.take(held[1])
        assert node.missing(["9f3c", 0, 1]) == [0, 1]
        node.take(*held, ask(["9f3c", 0, 1], token="again"), level="resend")
        wait_until(lambda: pipeline.totals.asks == 2)
    node.take("end", level="set/_receipt")
    return "again" in "".join(iter(lambda: node.receipts.wait().text, "end"))


def test_a_trial_that_finds_no_notice_frees_nothing_that_is_held_for_another(
    plan, node, prefix, tmp_path, caplog
):
    trial = at(plan, tmp_path / "trial.db")
    set_up(plan)
    node.publish(f"{prefix}/_ingest/set/_receipt", retain=True)
    assert not mends(trial, node, age_ms=60_000)
    assert not answers(trial, node)
    assert caplog.text.count("whose notice the broker has lost") == 2
    assert answers(plan, node)


@pytest.mark.parametrize("end", ["taking over", "serving long"])
def test_a_new_database_does_not_wait_for_ever_for_one_that_is_gone(plan, node, end):
    assert not mends(plan, node, age_ms=60_000)
    if end == "taking over":
        set_up(dataclasses.replace(plan, take_over=True))
    else:
        serve(plan, DEFER_S)
    assert answers(plan, node)


def test_a_first_database_does_not_take_its_own_loss_for_anothers_reading(plan, node):
    assert mends(plan, node, age_ms=0)


def test_a_first_database_that_has_served_long_suspects_no_earlier_one(plan, node, caplog):
    with open_store(plan.db) as store:
        store.note("served_before_s", DEFER_S)
    with ingesting(plan):
        node.take(numbered(1))
        assert node.missing(["9f3c", 0, 1]) == [0]
        node.take(numbered(0, ts=now_ms() - 60_000), level="resend")
        assert node.missing(["9f3c", 0, 1]) == []
    assert "has lost" not in caplog.text


def test_having_been_first_on_another_broker_counts_for_nothing(plan, node, tmp_path):
    trial = at(plan, tmp_path / "trial.db")
    with Mosquitto() as own:
        set_up(dataclasses.replace(trial, broker=own.address))
    set_up(plan)
    assert not answers(trial, node)


def test_a_trial_gains_nothing_by_a_long_outage(plan, node, tmp_path, monkeypatch):
    serve(plan, 3600)
    a_year_on_s = time.time() + 365 * 86_400
    monkeypatch.setattr(time, "time", lambda: a_year_on_s)
    assert not answers(at(plan, tmp_path / "trial.db"), node)
    assert answers(plan, node)


def test_one_that_was_replaced_does_not_take_the_right_back(plan, node, tmp_path):
    serve(plan, 10**7)
    set_up(at(plan, tmp_path / "new.db", take_over=True))
    assert not answers(plan, node)


def test_an_upgraded_database_has_served_longer_than_a_trial(plan, node, db):
    set_up(plan)
    write_old(db, 2, [Reading("shed", "b", n, None, None, 60_000 * n, "1") for n in range(20)])
    assert answers(at(plan, db), node)


@pytest.mark.parametrize("notice", ["[1]", '{"#": [1, 2]}', "\0"])
def test_a_broken_claim_holds_nobody_up(plan, node, prefix, notice):
    node.publish(f"{prefix}/_ingest/set/_receipt", notice, retain=True)
    assert answers(plan, node)


def test_one_that_cannot_read_the_notice_gives_no_receipts_unless_told(
    plan, prefix, caplog, monkeypatch
):
    monkeypatch.setattr("mqrig.backend.ingest.receipts.NOTICE_S", 0)
    rules = f"topic deny {prefix}/_ingest/#\ntopic readwrite #\n"
    with Mosquitto(acl=rules) as broker, ScriptedNode(broker.address, prefix) as node:
        plan = dataclasses.replace(plan, broker=broker.address)
        with ingesting(plan):
            wait_until(lambda: f"write and read {prefix}/_ingest/set/_receipt" in caplog.text)
        assert not answers(plan, node)
        set_up(dataclasses.replace(plan, take_over=True))
        assert answers(plan, node)


@pytest.mark.parametrize("how", ["renamed", "to another disk", "in a new container"])
def test_a_moved_database_gets_what_the_broker_kept(plan, node, tmp_path, monkeypatch, how):
    set_up(plan)
    node.take(numbered(0))
    if how == "to another disk":
        shutil.copytree(tmp_path / "old", tmp_path / "new")
        shutil.rmtree(tmp_path / "old")
    else:
        (tmp_path / "old").rename(tmp_path / "new")
    if how == "in a new container":
        monkeypatch.setattr("socket.gethostname", lambda: "other")
    moved = at(plan, tmp_path / "new/t.db")
    assert gets(moved, node, 1) == [0, 1]
    assert answers(moved, node)


@pytest.mark.parametrize("host", ["this", "another"])
def test_a_copy_leaves_the_session_alone_until_it_takes_over(
    plan, node, tmp_path, monkeypatch, caplog, host
):
    set_up(plan)
    copy = at(plan, shutil.copy(plan.db, tmp_path / "copy.db"))
    if host == "another":
        Path(plan.db).unlink()
        monkeypatch.setattr("socket.gethostname", lambda: "laptop")
    node.take(numbered(0))
    assert gets(copy, node, 1) == [1]
    assert "is a copy of" in caplog.text
    assert not answers(copy, node)
    assert gets(dataclasses.replace(copy, take_over=True), node, 2) == [0, 0, 1, 2]
    assert answers(copy, node)


def test_a_clone_in_postgresql_is_a_copy(plan, node, postgres):
    real = at(plan, postgres.new_database())
    set_up(real)
    node.take(numbered(0))
    clone = at(plan, postgres.new_database(f"TEMPLATE {real.db.rpartition('/')[2]}"))
    assert gets(clone, node, 1) == [1]
    assert gets(real, node, 2) == [0, 1, 2]


@pytest.mark.parametrize("version", COMMITS)
def test_an_upgraded_database_keeps_the_session_that_a_release_left(plan, node, db, version):
    plan = at(plan, db)
    options = ("--broker", plan.broker, "--db", plan.db, "--topic", plan.topic_filter)
    old = release_of(version)
    old.mqrig("ingest", *options, "--duration-s", 0)
    node.take(numbered(0))
    assert gets(plan, node, 1) == [0, 1]


@pytest.mark.parametrize("named", [False, True])
def test_a_filter_that_is_no_longer_wanted_goes_and_its_backlog_is_stored(
    plan, node, prefix, named
):
    plan = dataclasses.replace(plan, client_id=prefix if named else None)
    set_up(plan)
    node.take(numbered(0))
    narrow = dataclasses.replace(plan, topic_filter=f"{node.base}/telemetry")
    node.publish(f"{prefix}/attic/telemetry", numbered(1))
    assert gets(narrow, node, 2) == [0, 1, 2]
    node.publish(f"{prefix}/attic/telemetry", numbered(3))
    assert gets(narrow, node, 4) == [0, 1, 2, 4]


def test_two_filters_into_one_database_each_keep_their_session(plan, node, prefix):
    shed = dataclasses.replace(plan, topic_filter=f"{node.base}/telemetry")
    attic = dataclasses.replace(plan, topic_filter=f"{prefix}/attic/telemetry")
    with ingesting(attic), ingesting(shed):
        node.publish(attic.topic_filter, numbered(0))
        wait_until(lambda: sql(plan.db, "SELECT 1 FROM telemetry"))
    assert gets(shed, node, 1) == [0, 1]
    node.publish(attic.topic_filter, numbered(2))
    with ingesting(attic) as pipeline:
        wait_until(lambda: pipeline.totals.stored)


def test_a_second_database_may_not_take_from_the_firsts_queue(rabbitmq, plan, prefix, tmp_path):
    real = dataclasses.replace(plan, broker=rabbitmq.amqp_url())
    set_up(real)
    with Client(rabbitmq.address) as device:
        device.publish(f"{prefix}/shed/telemetry", numbered(0))
    with pytest.raises(UsageError, match="feeds another database"):
        set_up(at(real, tmp_path / "trial.db"))
    with ingesting(at(real, tmp_path / "new.db", take_over=True)) as pipeline:
        wait_until(lambda: pipeline.totals.stored)
    with pytest.raises(UsageError, match="feeds another database"):
        set_up(real)
