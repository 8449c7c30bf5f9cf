"""Nothing lost from the real firmware to the database, and what the receipts cost."""

import dataclasses
import json
import random
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from mqrig.backend.ingest.assemble import IngestPlan
from mqrig.backend.load.consumer import Consumer, await_subscribed
from mqrig.backend.load.fleet import FleetPlan, SimulatedFleet, allow_descriptors
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.mqtt.client import Client
from support.fanin import BENCH_SCALE, query
from support.field import Field
from support.targets import at_most

READINGS, FAULTS = int(100_000 * BENCH_SCALE), int(300 * BENCH_SCALE)
DEVICES = int(5000 * BENCH_SCALE)
PER_FAULT = -(-READINGS // FAULTS)
# A node keeps all from its oldest missing reading on, stored or not. With the absence below, this
# many make 4,200, and the default outbox holds about 4,700.
MOST_AT_LARGE = 1500
LONG_ABSENCE_FAULTS = 7
DRAIN_RATE = 2000  # Ten times the default, so that the run is short and the queue overflows more.

# A pin, which no fault touches, says when to take the next readings.
APP = f"""
    pin, level, allowed, taken = machine.Pin(4, machine.Pin.IN), 0, 0, 0

    @node.every(2)
    def sample():
        global level, allowed, taken
        if pin.value() != level:
            level, allowed = 1 - level, min(allowed + {PER_FAULT}, {READINGS})
        for _ in range(min(2, allowed - taken)):
            node.telemetry({{"i": taken}})
            taken += 1

    node.run()
"""


class Chaos:
    def __init__(self, field, ingest):
        self.field, self.ingest, self.dice = field, ingest, random.Random(14)
        self.absent_for = 0
        self.done = Counter()

    def strike(self):
        kinds = [self.reset_link, self.refuse_link, self.silence_link, self.restart_broker]
        weights = [3, 3, 3, 6]
        if not self.absent_for:
            kinds += [self.kill_ingest, self.move_database, self.long_absence]
            weights += [3, 1, 1]
        fault = self.dice.choices(kinds, weights)[0]
        self.done[fault.__name__] += 1
        time.sleep(self.dice.uniform(0.02, 0.15))
        fault()
        self.field.proxy.heal()
        time.sleep(0.15)
        if self.absent_for == 1:
            self.ingest.start()
        self.absent_for = max(self.absent_for - 1, 0)

    def hold(self):
        time.sleep(self.dice.uniform(0, 0.3))

    def reset_link(self):
        self.field.proxy.reset()

    def refuse_link(self):
        self.field.proxy.refuse()
        self.field.proxy.reset()
        self.hold()

    def silence_link(self):
        self.field.proxy.silence(to_broker=self.dice.random() < 0.5)
        self.hold()
        self.field.proxy.reset()

    def restart_broker(self):
        if not self.absent_for:  # An ingest that finds no broker at its start says so and ends.
            await_subscribed([self.ingest], time.sleep)
        self.field.broker.stop()
        self.hold()
        self.field.broker.start()

    def kill_ingest(self):
        self.ingest.kill()
        self.absent_for = 1

    def move_database(self):
        self.kill_ingest()
        db = Path(self.ingest.plan.db)
        folder = db.parent.rename(db.parent.with_name(f"place-{self.done.total()}"))
        self.ingest.plan = dataclasses.replace(self.ingest.plan, db=str(folder / db.name))

    def long_absence(self):
        self.ingest.kill()
        self.absent_for = LONG_ABSENCE_FAULTS


def stored(db):
    return query(db, "SELECT coalesce(max(rowid), 0) FROM telemetry")[0][0]


def has_the_first(count, db):
    found = query(db, f"SELECT count(*) FROM telemetry WHERE seq < {count}")[0][0] >= count
    time.sleep(0 if found else 0.1)  # Asking without a pause would slow the catching up.
    return found


def test_nothing_is_missing_after_random_faults_of_link_broker_and_ingest(tmp_path):
    """The node is installed while ingest is down, and a second ingest runs all the time."""
    start_s = time.monotonic()
    (tmp_path / "place").mkdir()
    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(options={"max_queued_messages": 100}))
        field = stack.enter_context(Field(broker, tmp_path))
        ingest = Consumer(IngestPlan(broker.address), tmp_path / "place/t.db")
        ingest.plan = dataclasses.replace(ingest.plan, client_id=None)  # The database's own.
        for each in (ingest, Consumer(IngestPlan(broker.address), tmp_path / "second.db")):
            await_subscribed([stack.enter_context(each)], time.sleep)
        chaos = Chaos(field, ingest)
        chaos.long_absence()
        field.start(APP, broker={"keepalive_s": 2}, outbox={"drain_rate": DRAIN_RATE}).wait_status(
            "online"
        )
        for turn in range(FAULTS):
            if not chaos.absent_for:
                wanted = turn * PER_FAULT - MOST_AT_LARGE
                field.until(partial(has_the_first, wanted, ingest.plan.db), 120)
            field.board.pin(4).drive(1 - turn % 2)
            chaos.strike()
        db = ingest.plan.db
        if chaos.absent_for:
            ingest.start()
        deadline_s = time.monotonic() + 120
        while stored(db) < READINGS and time.monotonic() < deadline_s:
            time.sleep(0.2)
        time.sleep(0.3)  # For ingest's last figures.
        live = [each["n"] for each in field.json("telemetry")]
        resent = sum("n" in each for each in field.json("resend"))
    values = {json.loads(data)["i"] for (data,) in query(db, "SELECT data FROM telemetry")}
    print(
        f"\n{READINGS:,} readings in {time.monotonic() - start_s:.0f} s, through {dict(chaos.done)}"
    )
    print(f"  A bystander saw {len(live):,} on telemetry and {resent:,} sent again on resend")
    at_most("Missing from the database", len(set(range(READINGS)) - values), goal=0, floor=0)
    at_most("Repeats at ingest, %", 100 * ingest.duplicates / READINGS, goal=5, floor=10)
    at_most("Repeats on telemetry, %", 100 * (1 - len(set(live)) / len(live)), goal=2, floor=4)


def test_receipts_add_little_to_the_brokers_messages(tmp_path):
    """Each message that the broker takes goes out once, so it is enough to count those."""
    db, readings = tmp_path / "t.db", 65 * DEVICES
    allow_descriptors(DEVICES)
    with (
        Mosquitto(options={"max_queued_messages": 0, "sys_interval": 1}) as broker,
        Client(broker.address) as client,
        Consumer(IngestPlan(broker.address), db) as ingest,
        SimulatedFleet(FleetPlan(broker.address, DEVICES, receipts=True)) as fleet,
    ):
        counts = client.subscribe("$SYS/broker/publish/messages/received")

        def received():
            fleet.idle(2.5)
            return int(counts.drain()[-1].text)

        await_subscribed([ingest], fleet.idle)
        before = received()
        while left := readings - fleet.taken:
            fleet.send(5000, left / 5000)
        fleet.collect_receipts()
        messages = received() - before
        assert (stored(db), fleet.unconfirmed) == (readings, 0)
        assert ingest.samples[-1].totals.asks >= 2 * DEVICES
    print(f"\n{DEVICES} devices, 65 readings each")
    at_most("Messages added, %", 100 * (messages / readings - 1), goal=10, floor=11)
