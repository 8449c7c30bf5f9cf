import random
import struct
import sys

import fakes
from fakes import advance, machine, time

from mqnode import files, sntp
from mqnode.clock import Clock

NOW_MS = 1_798_761_600_123
NONCE = b"12345678"


def new_clock(kind=Clock, **changes):
    return kind(fakes.settings(**changes), "%016x" % random.getrandbits(30), lambda: None)


def rtc_ms():
    return time.time_ns() // 1_000_000 + time.epoch_s * 1000


def reply(seconds, fraction=0, first=0x24, stratum=2, nonce=NONCE):
    return (
        bytes((first, stratum))
        + bytes(22)
        + nonce
        + bytes(8)
        + struct.pack("!II", seconds, fraction)
    )


def test_the_time_is_unknown_until_set_and_then_exact_for_weeks():
    clock = new_clock()
    advance(5000)
    assert clock.now_ms() is None
    clock.set(NOW_MS)
    assert clock.at(1000) == NOW_MS - 4000
    for _ in range(30):
        advance(86_400_000)
        clock.now_ms()
    assert clock.now_ms() == rtc_ms() == NOW_MS + 30 * 86_400_000


def test_the_time_outlives_sleep_but_not_power_under_both_epochs():
    for epoch_s in (0, fakes.EPOCH_S):
        time.epoch_s = epoch_s
        del sys.modules["mqnode.clock"]
        kind = __import__("mqnode.clock", None, None, ("Clock",)).Clock
        new_clock(kind).set(NOW_MS)
        advance(600_000)
        fakes.reboot(machine.DEEPSLEEP_RESET)
        assert new_clock(kind).now_ms() == NOW_MS + 600_000
        fakes.reboot(machine.PWRON_RESET)
        assert new_clock(kind).now_ms() is None


def test_tls_starts_from_the_later_of_deploy_time_and_saved_time_without_claiming_to_know():
    tls = {"broker": {"tls": True}, "deployed_s": NOW_MS // 1000}
    clock = new_clock(**tls)
    assert (rtc_ms(), clock.now_ms()) == (NOW_MS - 123, None)
    advance(86_400_000)
    clock.poll(False)
    fakes.reboot(machine.PWRON_RESET)
    clock = new_clock(**tls)
    assert (rtc_ms(), clock.now_ms()) == (NOW_MS - 123 + 86_400_000, None)


def test_the_floor_applies_when_a_running_board_is_redeployed_with_tls():
    new_clock()
    fakes.reboot(machine.HARD_RESET)
    clock = new_clock(broker={"tls": True}, deployed_s=NOW_MS // 1000)
    assert (rtc_ms(), clock.now_ms()) == (NOW_MS - 123, None)


def test_a_clock_file_from_a_newer_mqnode_is_neither_used_nor_overwritten():
    path, newer = fakes.settings()["data_dir"] + "/clock.json", {"format": 2, "saved_s": [1]}
    files.write(path, newer)
    clock = new_clock(broker={"tls": True}, deployed_s=NOW_MS // 1000)
    clock.poll(False)
    assert (rtc_ms(), files.read(path)) == (NOW_MS - 123, newer)
    assert "newer mqnode" in fakes.warnings()


def test_foreign_rtc_memory_is_ignored():
    for content in (b"the app's own", b"mqnode1{broken", b"mqnode1[1]"):
        machine.kept = content
        fakes.reboot(machine.DEEPSLEEP_RESET)
        assert new_clock().now_ms() is None


def test_sntp_keeps_the_milliseconds_also_after_2036():
    assert sntp.parse(reply(NOW_MS // 1000 + 2_208_988_800, 1 << 30), NONCE) == NOW_MS + 127
    assert sntp.parse(reply(10), NONCE) == 2_085_978_506_000


def test_sntp_refuses_answers_that_are_not_a_time():
    for bad in (
        reply(5, nonce=bytes(8)),
        reply(5, stratum=0),
        reply(5, stratum=16),
        reply(5, first=0xE4),
        reply(5, first=0x23),
        reply(0),
        reply(5)[:47],
    ):
        assert sntp.parse(bad, NONCE) is None
    for size in range(300):
        assert sntp.parse(bytes(random.getrandbits(8) for _ in range(size % 50)), NONCE) is None
