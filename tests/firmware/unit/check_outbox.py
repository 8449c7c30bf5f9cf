import builtins
import json
import os
import random

import fakes
from fakes import advance, machine

from mqnode import spool
from mqnode.clock import Clock
from mqnode.gaps import Gaps
from mqnode.outbox import Outbox

FOLDER = "mqnode-data/outbox"
NOW_MS = 1_798_761_600_123


class Board:
    """An outbox across reboots, and the broker at its other end."""

    def __init__(self, **limits):
        self.limits, self.arrived, self.taken, self.boots = limits, [], 0, 0
        self.boot(machine.PWRON_RESET)

    def boot(self, cause):
        fakes.reboot(cause)
        self.boots += 1
        self.receipts = []
        settings, boot = fakes.settings(outbox=self.limits), "%08x%08x" % (self.boots, 0)
        self.clock = Clock(settings, boot, lambda: None)
        self.outbox = Outbox(settings, b"t", boot, self.clock, Gaps())

    def take(self, count=1, interval_ms=0, text=""):
        for _ in range(count):
            self.outbox.add(json.dumps([self.taken, text]), 1)
            self.taken += 1
            self.outbox.maintain(False)
            advance(interval_ms)

    def has_room(self, qos):
        return len(self.receipts) < 16

    def publish(self, topic, payload, qos, retain, receipt):
        self.receipts.append((receipt, json.loads(payload)))

    def send(self):
        while self.outbox.send_next(self):
            pass

    def acknowledge(self, position=0):
        (callback, argument), reading = self.receipts.pop(position)
        self.arrived.append(reading)
        callback(argument)

    def drain(self):
        self.send()
        while self.receipts:
            self.acknowledge()
            self.send()
        assert not self.outbox
        return [reading["data"][0] for reading in self.arrived]


def flash_bytes():
    return sum(os.stat(FOLDER + "/" + name)[6] for name in os.listdir(FOLDER))


def test_six_hours_arrive_in_order_with_their_own_times_after_a_reboot():
    board = Board()
    board.clock.set(NOW_MS)
    board.take(6 * 360, 10_000, "é" * 70)
    board.outbox.save()
    board.boot(machine.PWRON_RESET)
    assert len(board.outbox) == 2160
    assert board.drain() == list(range(2160))
    assert [r["ts"] for r in board.arrived] == [NOW_MS + 10_000 * n for n in range(2160)]
    assert board.arrived[7] == {
        "ts": NOW_MS + 70_000,
        "up": 70_000,
        "boot": "0000000100000000",
        "seq": 7,
        "data": [7, "é" * 70],
    }
    assert os.listdir(FOLDER) == []


def test_a_healthy_link_never_writes_to_flash():
    board = Board()
    for _ in range(200):
        board.outbox.add("[0]", 1)
        board.send()
        advance(1000)
        board.outbox.maintain(True)
        if len(board.receipts) > 1:
            board.acknowledge()
    assert os.listdir(".") == []


def test_past_the_bound_the_oldest_go_and_are_counted():
    board = Board(max_bytes=8000)
    for _ in range(50):
        board.take(20)
        assert flash_bytes() <= 8000
    dropped = board.outbox.dropped
    assert 700 < dropped < 950
    assert board.drain() == list(range(dropped, 1000))
    assert "outbox is full" in fakes.warnings()


def test_a_power_cut_loses_at_most_one_flush_interval():
    board = Board()
    board.take(100, 10_000)
    board.boot(machine.PWRON_RESET)
    arrived = board.drain()
    assert len(arrived) >= 97
    assert arrived == list(range(len(arrived)))


def test_a_write_torn_at_any_byte_costs_only_what_followed_it():
    first = FOLDER + "/0.v1"
    board = Board()
    board.take(3)
    board.outbox.save()
    with open(first, "rb") as file:
        whole = file.read()
    for cut in range(len(whole)):
        with open(first, "wb") as file:
            file.write(whole[:cut])
        board = Board()
        board.taken = 100
        board.take(2)
        board.outbox.save()
        board.boot(machine.PWRON_RESET)
        survivors = max(0, whole[: cut + 1].count(b"\n") - 1)
        assert board.drain() == list(range(survivors)) + [100, 101], cut


def test_fuzzed_flash_never_yields_a_wrong_reading():
    for _ in range(15):
        board = Board(max_bytes=16000)
        board.take(100)
        board.outbox.save()
        for _ in range(4):
            path = FOLDER + "/" + random.choice(os.listdir(FOLDER))
            with open(path, "r+b") as file:
                file.seek(random.randrange(os.stat(path)[6]))
                file.write(bytes((random.getrandbits(8),)))
        board.boot(machine.PWRON_RESET)
        backlog = len(board.outbox)
        arrived = board.drain()
        assert len(arrived) >= 92
        assert len(arrived) + board.outbox.dropped == backlog
        assert arrived == sorted(set(arrived)) == [reading["seq"] for reading in board.arrived]


def test_a_full_file_system_keeps_the_newest_and_recovers():
    def full(path, mode):
        if "a" in mode:
            raise OSError(28)
        return builtins.open(path, mode)

    board = Board()
    board.take(50)
    spool.open = full
    try:
        board.take(1000)
    finally:
        del spool.open
    assert "is it full?" in fakes.warnings()
    board.take(50, 1000)
    board.outbox.save()
    dropped = board.outbox.dropped
    board.boot(machine.PWRON_RESET)
    assert board.drain() == list(range(dropped, 1100))
    assert dropped < 900


def test_nothing_is_lost_through_random_outages_acknowledgements_and_sleeps():
    board = Board(max_bytes=64000)
    for _ in range(2500):
        event = random.randrange(40)
        if event < 10:
            board.take(random.choice((1, 1, 12)), random.choice((0, 20_000)))
        elif event < 20:
            board.send()
        elif event < 38:
            for _ in range(min(len(board.receipts), 5)):
                board.acknowledge(random.randrange(min(2, len(board.receipts))))
        elif event == 38:
            board.receipts = []
            board.outbox.rewind()
        else:
            board.outbox.save()
            board.boot(machine.DEEPSLEEP_RESET)
        assert not board.outbox.dropped
    arrived = board.drain()
    assert set(arrived) == set(range(board.taken))
    assert len(arrived) < board.taken * 1.1


def test_readings_from_before_the_clock_was_set_get_their_time_even_across_sleeps():
    board = Board()
    for _ in range(3):
        board.take(1, 500)
        board.outbox.save()
        advance(59_500)
        board.boot(machine.DEEPSLEEP_RESET)
    board.take(1, 2000)
    board.clock.set(NOW_MS + 182_000)
    board.outbox.save()
    board.boot(machine.PWRON_RESET)
    board.drain()
    assert [r["ts"] - NOW_MS for r in board.arrived] == [0, 60_000, 120_000, 180_000]


def test_a_reading_whose_time_was_lost_with_the_power_has_none():
    board = Board()
    board.take()
    board.outbox.save()
    board.boot(machine.PWRON_RESET)
    board.take()
    board.outbox.save()
    board.clock.set(NOW_MS)
    board.drain()
    assert [reading["ts"] for reading in board.arrived] == [None, NOW_MS]


def test_format_1_stays_readable():
    os.mkdir("mqnode-data")
    os.mkdir(FOLDER)
    with open(FOLDER + "/41.v1", "w") as file:
        file.write("\n87b02104 41 1798761600123 5021 9f3c41d27be05a68 17 [1, 2]\n")
    board = Board()
    board.drain()
    expected = {"ts": NOW_MS, "up": 5021, "boot": "9f3c41d27be05a68", "seq": 17, "data": [1, 2]}
    assert board.arrived == [expected]


def test_files_of_a_newer_format_are_named_and_kept():
    os.mkdir("mqnode-data")
    os.mkdir(FOLDER)
    open(FOLDER + "/0.v2", "w").close()
    assert Board().drain() == []
    assert "newer mqnode" in fakes.warnings()
    assert os.listdir(FOLDER) == ["0.v2"]
