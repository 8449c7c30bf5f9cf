"""From the real firmware to the database, through each way in which a reading used to vanish."""

import dataclasses
import json
import os
import shutil
import signal
import time
from contextlib import ExitStack

import pytest

from mqrig.backend.ingest.assemble import IngestPlan, ingesting
from mqrig.boards.virtual.board import FLASH_BYTES
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.brokers.proxy import FaultProxy
from mqrig.node.topics import Topics
from mqrig.settings import Settings
from support.amqp import channel_to
from support.fanin import hanging_up_at, query
from support.field import Field

APP = """
    left = 0

    @node.command("take")
    def take(payload):
        global left
        left += int(payload)

    @node.command("burst")
    def burst(payload):
        for _ in range(int(payload)):
            node.telemetry({"temp_c": 21.5})

    @node.every(2)
    def sample():
        global left
        for _ in range(min(left, 2)):
            left -= 1
            node.telemetry({"temp_c": 21.5})

    node.run()
"""
SLEEPER = "node.telemetry(1)\nnode.sleep(10)"
ALL_ALLOWED = "topic readwrite #\n"


class Site(Field):
    """A node and a broker with a short queue, where an ingest comes and goes."""

    def __init__(self, broker, folder):
        super().__init__(broker, folder, qos=0)  # At QoS 1 that queue would drop the test's own.
        self.db = str(folder / "t.db")
        self.plan = IngestPlan(broker.address, self.db, self.topic("telemetry"), persistent=False)
        self.data = self.board.flash / "mqnode-data"
        self.taken = 0

    def ingest(self, **changes):
        return ingesting(dataclasses.replace(self.plan, **changes))

    def begin(self, **settings):
        """With an ingest running. Returns once the node has been greeted."""
        self.start(APP, **settings).wait_status("online")
        self.take(1)
        self.until(lambda: self.messages("set/_receipt"))

    def take(self, count, heard=True):
        self.client.publish(self.topic("set/take"), str(count))
        self.taken += count
        if heard:
            self.wait("telemetry", self.taken)

    def numbers(self):
        return [n for (n,) in query(self.db, "SELECT n FROM telemetry ORDER BY n")]

    def wait_stored(self):
        self.until(lambda: self.numbers() == list(range(self.taken)))

    def asks(self):
        return [each for each in self.json("resend") if "ask" in each]

    def resent(self):
        self.catch_up()
        return [each["n"] for each in self.json("resend") if "n" in each]

    def flash_bytes(self, folder):
        return sum(each.stat().st_size for each in (self.data / folder).glob("*.v1"))

    def free_bytes(self):
        """A file takes whole blocks, and a folder two."""
        entries = [self.board.flash, *self.board.flash.rglob("*")]
        blocks = [2 if each.is_dir() else -(-each.stat().st_size // 4096) for each in entries]
        return FLASH_BYTES - 4096 * sum(blocks)

    def set_rules(self, rules):
        (self.broker.folder / "acl").write_text(rules)
        reloads = self.broker.log().count("Reloading")
        os.kill(self.broker.pid, signal.SIGHUP)
        self.until(lambda: self.broker.log().count("Reloading") > reloads)


@pytest.fixture
def site(tmp_path):
    with (
        Mosquitto(acl=ALL_ALLOWED, options={"max_queued_messages": 100}) as broker,
        Site(broker, tmp_path) as site,
    ):
        yield site


def test_a_healthy_path_repeats_nothing_and_writes_no_reading_to_flash(site):
    with site.ingest() as ingest:
        site.begin()
        site.take(100)
        site.wait_stored()
        site.until(lambda: len(site.messages("set/_receipt")) >= 3)
    assert (site.resent(), ingest.totals.duplicates, site.flash_bytes("kept")) == ([], 0, 0)
    assert len(site.asks()) <= 4


def test_a_trial_on_a_broker_that_lost_the_notice_costs_the_real_database_nothing(site, caplog):
    with site.ingest():
        site.begin()
        site.wait_stored()
    site.client.publish(Topics("devices").notice, retain=True)
    site.take(10)
    held_ms = site.json("telemetry")[-1]["ts"]
    site.until(lambda: 1000 * time.time() > held_ms + 1)
    with site.ingest(db=f"{site.db}-trial"):
        site.until(lambda: "whose notice the broker has lost" in caplog.text)
    with site.ingest():
        site.wait_stored()


def test_without_an_ingest_nothing_is_kept_or_asked(site):
    site.start(APP).wait_status("online")
    site.take(40)
    site.board.interrupt()
    site.wait_status("offline")
    assert (site.messages("resend"), (site.data / "kept").exists()) == ([], False)


def test_a_node_that_is_back_before_ingest_after_a_broker_restart_loses_nothing(site):
    with FaultProxy(site.broker.address) as way, site.ingest(broker=way.address, persistent=True):
        site.begin()
        site.proxy.silence(to_board=False)
        site.take(138, heard=False)
        site.until(lambda: site.flash_bytes("outbox"))
        way.refuse()
        site.broker.restart()
        site.proxy.heal()
        site.until(lambda: site.flash_bytes("kept") and not site.flash_bytes("outbox"))
        way.heal()
        site.wait_stored()


def test_an_overflowing_queue_loses_nothing_and_others_see_each_reading_once_in_order(site):
    with site.ingest(persistent=True):
        site.begin()
    site.take(300)
    with site.ingest(persistent=True) as ingest:
        site.wait_stored()
    assert ingest.figures().missing == {}
    assert 150 < len(site.resent()) == len(set(site.resent())) < 250
    assert [each["n"] for each in site.json("telemetry")] == list(range(301))
    site.until(lambda: not site.flash_bytes("kept") or site.take(1))


@pytest.mark.parametrize("topics", [{}, {"set": "do/{name}/{id}"}])
def test_a_node_that_is_installed_while_ingest_is_down_keeps_all_from_its_first(site, topics):
    layout = Topics.of(Settings(topics=topics))
    with site.ingest(persistent=True, topics=layout):
        pass
    site.start(APP.replace("left = 0", "left = 300"), topics=topics)
    site.taken = len(site.wait("telemetry", 300))
    with site.ingest(persistent=True, topics=layout):
        site.wait_stored()
    assert [each["n"] for each in site.json("telemetry")] == list(range(300))


def test_a_broker_that_hangs_up_at_the_notice_costs_one_connect_until_power_on(site):
    with hanging_up_at(b"/_ingest/", site.broker.address) as strict, site.ingest():
        site.start(SLEEPER, address={"port": strict.port}).wait("telemetry", 3)
    assert site.log.text().count("subscription to devices/_ingest/set/_receipt") == 1


def test_a_second_ingest_frees_nothing_that_the_first_lacks(site):
    with site.ingest(persistent=True):
        site.begin()
    with site.ingest(db=str(site.folder / "trial.db")) as second:
        site.take(300)
        site.until(lambda: second.totals.stored == 300 and second.totals.asks)
    with site.ingest(persistent=True):
        site.wait_stored()


def test_a_rule_that_denies_the_topic_for_a_while_loses_nothing(site):
    with site.ingest():
        site.begin()
        site.set_rules(f"topic deny {site.topic('telemetry')}\n{ALL_ALLOWED}")
        site.take(40, heard=False)
        site.until(site.resent)
        site.set_rules(ALL_ALLOWED)
        site.wait_stored()


def test_a_node_that_sleeps_loses_no_wake_and_writes_flash_only_while_ingest_is_away(site):
    with site.ingest():
        site.start(SLEEPER).wait("telemetry", 4)
        assert not site.flash_bytes("kept")
    site.taken = len(site.wait("telemetry", len(site.messages("telemetry")) + 3))
    assert site.flash_bytes("kept")
    with site.ingest() as ingest:
        site.until(lambda: site.numbers()[: site.taken] == list(range(site.taken)))
    assert (ingest.figures().missing, len(site.resent()) >= 2) == ({}, True)
    assert len({each["run"] for each in site.json("telemetry")}) == 1


def test_wakes_from_before_the_database_are_not_missing(site):
    site.start(SLEEPER).wait("telemetry", 3)
    with site.ingest() as ingest:
        site.until(site.numbers)
    assert (site.numbers()[0] >= 3, ingest.figures().missing) == (True, {})


def test_numbers_run_on_through_resets_and_what_is_kept_outlasts_a_power_cut(site):
    def restart(how):
        boots = len({each["boot"] for each in site.json("info")})
        how()
        site.until(lambda: len({each["boot"] for each in site.json("info")}) > boots)
        site.take(1)

    def cut_power(erase=False):
        site.board.cut_power()
        if erase:
            shutil.rmtree(site.data)
        site.board.restore_power()

    with site.ingest():
        site.begin()
        site.until(lambda: {"missing"} < site.json("set/_receipt")[-1].keys())
    site.take(32)
    kept = site.data / "kept"
    site.until(lambda: sum(each.read_text().count("}\n") for each in kept.glob("*.v1")) == 32)
    restart(cut_power)
    with site.ingest():
        site.take(1)
        site.until(lambda: site.numbers() == [*range(33), 10_000, 10_001])
    restart(site.board.reset)
    restart(lambda: cut_power(erase=True))
    last = [(each["run"], each["n"]) for each in site.json("telemetry")]
    assert [n for _, n in last[-2:]] == [20_000, 0]
    assert len(set(last)) == len(last)


def test_a_group_whose_member_takes_readings_with_it_loses_nothing(site):
    with site.ingest(shared="group"), ExitStack() as stack:
        site.begin()
        way = stack.enter_context(FaultProxy(site.broker.address))
        with site.ingest(shared="group", broker=way.address, client_id="doomed"):
            way.silence()
            site.take(30)
            way.refuse()
            way.reset()
        with site.ingest(shared="group"):
            site.take(10)
            site.wait_stored()
    assert len(site.resent()) >= 15


def test_rabbitmq_workers_get_back_what_was_purged_from_their_queue(rabbitmq, tmp_path):
    with Site(rabbitmq, tmp_path) as site, channel_to(rabbitmq) as channel:
        worker = {"broker": rabbitmq.amqp_url(), "persistent": True}
        with site.ingest(**worker):
            site.begin()
        site.take(20)
        channel.queue_purge(f"mqrig.devices.{site.id}.telemetry")
        with site.ingest(**worker), site.ingest(**worker):
            site.take(1)
            site.wait_stored()
        assert site.resent()


def test_an_ingest_that_is_retired_costs_one_outbox_of_flash_and_no_reading(site):
    with site.ingest():
        site.begin(outbox={"max_bytes": 16_384})
    site.take(400)
    site.log.wait_for("is ingest gone")
    written = {each: each.stat().st_mtime_ns for each in (site.data / "kept").iterdir()}
    site.take(100)
    assert {each: each.stat().st_mtime_ns for each in (site.data / "kept").iterdir()} == written
    assert site.flash_bytes("kept") < 16_384 * 9 / 8 + 200
    assert (site.resent(), len(site.messages("telemetry"))) == ([], 501)
    assert len(site.asks()) <= 4
    assert "dropped" not in site.log.text()


def test_on_a_full_file_system_what_is_kept_makes_room_for_what_is_unsent(site):
    with site.ingest():
        site.begin(outbox={"drain_rate": 0})
    site.take(700)
    site.until(lambda: site.flash_bytes("kept") > 40_000)
    (site.board.flash / "hog").write_bytes(bytes(site.free_bytes()))
    kept_bytes = site.flash_bytes("kept")
    site.proxy.silence(to_board=False)
    site.client.publish(site.topic("set/burst"), "300")
    site.until(lambda: site.flash_bytes("outbox") > 16_000)
    assert site.flash_bytes("kept") < kept_bytes
    site.proxy.heal()
    site.proxy.reset()
    site.until(lambda: {each["n"] for each in site.json("telemetry")} == set(range(1001)))


def test_forged_and_stale_receipts_cause_no_storm(site):
    def forge(*payloads):
        for payload in payloads:
            site.client.publish(site.topic("set/_receipt"), payload)

    with site.ingest():
        site.begin()
    site.take(32)
    token, started_s = site.until(site.asks)[-1]["ask"], time.monotonic()
    everything = list(range(64))
    broken = ["", "[]", "7", "[" * 400, '{"ask": 1}', json.dumps({"ask": token, "missing": 5})]
    forge(*broken, json.dumps({"ask": "guess", "missing": []}))
    for _ in range(40):  # Even one who reads the asks.
        forge("{}", json.dumps({"ask": site.asks()[-1]["ask"], "missing": everything}))
        time.sleep(0.01)
    site.take(1)
    rounds = 2 + (time.monotonic() - started_s) // 2
    assert 0 < len(site.resent()) <= 33 * rounds
    assert len(site.asks()) <= 2 + rounds
    with site.ingest():
        site.take(1)
        site.wait_stored()
    assert "Traceback" not in site.log.text()


def test_a_broker_that_hangs_up_at_an_ask_costs_reconnects_but_no_reading(site):
    # With the packet id's first byte, or a log line that names the topic would do too.
    with hanging_up_at(b"/resend\0", site.broker.address) as strict, site.ingest():
        site.start(APP.replace("left = 0", "left = 80"), address={"port": strict.port})
        site.taken = 80  # A command could come while it is offline.
        site.wait_stored()
        site.until(lambda: any(each["connects"] > 1 for each in site.json("info")))
    assert site.json("info")[-1]["connects"] < 10
    assert not site.flash_bytes("parked")
