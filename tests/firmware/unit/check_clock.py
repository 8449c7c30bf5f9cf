import random
import struct
import sys

import fakes
from fakes import advance, machine, time

from mqnode.base import chip, store
from mqnode.journal.records import Records
from mqnode.net.tls import Tls
from mqnode.timing import Clock, eras, sntp
from mqnode.timing.sync import Sync

NOW_MS = 1_798_761_600_123
DAY_MS = 86_400_000
SERVER = {"server": "127.0.0.1"}
WITH_SERVER = fakes.settings(time=SERVER)
NONCE = b"12345678"


def new_clock(kind=Clock, **changes):
    return kind(fakes.settings(**changes), "%016x" % random.getrandbits(30))


def resolve(stamp):
    """The time of a reading that was saved with that stamp."""
    ts = Records(b"t", fakes.context()).decode(stamp.encode() + b" 0 boot 0 0")[-1][0]
    return None if ts == "null" else ts


def new_sync():
    clock = Clock(WITH_SERVER, "%016x" % random.getrandbits(30))
    return clock, Sync(clock, WITH_SERVER["time"])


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


def write_clock_file(text):
    folder = fakes.settings()["data_dir"]
    store.make_folder(folder)
    with open(folder + "/clock.json", "w") as file:
        file.write(text)
    return folder + "/clock.json"


class Broker:
    """A TLS node, and a session whose certificate is good for 90 days from yesterday."""

    def __init__(self, cause=None, deployed_s=NOW_MS // 1000, **changes):
        if cause:
            fakes.reboot(cause)
        boot = "%016x" % random.getrandbits(30)
        self.context = context = fakes.context(boot, deployed_s=deployed_s, **changes)
        self.clock, self.sync = context.clock, Sync(context.clock, context.settings["time"])
        self.flushes = 0
        self.tls = Tls(context, context.settings["broker"], {"tls": None})

    def start_tls(self, _context, _host):
        pass

    def greet(self):
        self.flushes += 1
        if rtc_ms() < NOW_MS - DAY_MS:
            raise ValueError("The certificate validity starts in the future")
        if rtc_ms() > NOW_MS + 89 * DAY_MS:
            raise ValueError("The certificate validity has expired")
        return True

    def accepted(self):
        return not fakes.raises(ValueError, "validity", list, self.tls.handshake(self, self.greet))


class TimeServer:
    """Takes the place of the socket module and of its socket."""

    AF_INET = SOCK_DGRAM = 0

    def __init__(self, unix_ms=NOW_MS, kiss=None):
        self.requests, self._unix_ms, self.kiss = 0, unix_ms, kiss
        self.setblocking = self.connect = self.close = lambda *_: None
        self.socket = lambda *_: self
        self.getaddrinfo = lambda *_: [("address",)]
        chip.socket = self

    def serve(self, sync, duration_ms):
        for _ in range(duration_ms // 100):
            sync.poll(True)
            advance(100)

    def write(self, request):
        self.requests += 1
        self._nonce = request[40:]

    def read(self, size):
        if self.kiss:
            return b"\xe4" + bytes(11) + self.kiss + reply(0, nonce=self._nonce)[16:]
        return self._unix_ms and reply(self._unix_ms // 1000 + 2_208_988_800, nonce=self._nonce)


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
        del sys.modules["mqnode.timing.clock"]
        kind = __import__("mqnode.timing.clock", None, None, ("Clock",)).Clock
        new_clock(kind).set(NOW_MS)
        advance(600_000)
        fakes.reboot(machine.DEEPSLEEP_RESET)
        assert new_clock(kind).now_ms() == NOW_MS + 600_000
        fakes.reboot(machine.PWRON_RESET)
        assert new_clock(kind).now_ms() is None


def test_a_bad_time_is_refused_and_changes_nothing():
    clock = new_clock()
    stamp = clock.stamp(0)
    before = rtc_ms(), machine.kept, stamp
    for bad in (
        1798761600.5 * 1000,
        float("nan"),
        None,
        "1",
        True,
        (),
        -1,
        NOW_MS // 1000,
        1 << 60,
    ):
        assert fakes.raises(ValueError, "int of Unix ms", clock.set, bad)
        assert (rtc_ms(), machine.kept, clock.stamp(0)) == before
    assert clock.now_ms() is None


def test_the_steady_time_counts_through_sleep_and_ignores_setting():
    clock = new_clock()
    started_ms = clock.steady_ms()
    clock.set(NOW_MS)
    advance(600_000)
    fakes.reboot(machine.DEEPSLEEP_RESET)
    clock = new_clock()
    clock.set(NOW_MS - DAY_MS)
    assert clock.steady_ms() - started_ms == 600_000


def test_tls_starts_from_the_later_of_deploy_time_and_saved_time_without_claiming_to_know():
    broker = Broker()
    assert (rtc_ms(), broker.clock.now_ms()) == (NOW_MS - 123, None)
    advance(DAY_MS)
    broker.sync.poll(False)
    broker = Broker(machine.PWRON_RESET)
    assert (rtc_ms(), broker.clock.now_ms()) == (NOW_MS - 123 + DAY_MS, None)


def test_the_floor_applies_when_a_running_board_is_redeployed_with_tls():
    stamp = new_clock().stamp(0)
    clock = Broker(machine.HARD_RESET).clock
    assert (rtc_ms(), clock.now_ms()) == (NOW_MS - 123, None)
    clock.set(NOW_MS)
    assert resolve(stamp) == NOW_MS


def test_a_wrong_time_costs_one_handshake_whatever_follows_it():
    for wrong_ms in (NOW_MS + 3650 * DAY_MS, NOW_MS - 365 * DAY_MS):
        for cause in (machine.DEEPSLEEP_RESET, machine.HARD_RESET, machine.PWRON_RESET):
            for deployed_s in (NOW_MS // 1000, NOW_MS // 1000 + 60):
                broker = Broker(machine.PWRON_RESET)
                assert broker.accepted()
                broker.clock.set(wrong_ms)
                advance(3_600_000)
                broker.sync.poll(False)
                broker = Broker(cause, deployed_s)
                assert broker.accepted() or broker.accepted()
                assert broker.clock.now_ms() is None


def test_a_time_that_is_undone_in_mid_exchange_is_waited_for_again():
    clock, sync = new_sync()
    server = TimeServer(None)
    server.serve(sync, 200)
    clock.ask_now()
    server.serve(sync, 200)
    assert (server.requests, clock.settled) == (2, False)


def test_a_certificate_that_has_really_expired_stays_refused():
    broker = Broker()
    for _ in range(91):
        advance(DAY_MS)
        broker.sync.poll(False)
    assert not any(broker.accepted() for _ in range(3))
    assert not Broker(machine.PWRON_RESET).accepted()


def test_a_time_server_that_insists_outranks_the_certificate():
    server, broker = TimeServer(NOW_MS + 100 * DAY_MS), Broker(time=SERVER)
    for _ in range(5):
        server.serve(broker.sync, 1000)
        assert not broker.accepted()
    assert server.requests == 2


def test_a_handshake_waits_for_a_deadline_that_it_could_overrun():
    broker = Broker()
    task = broker.context.schedule.add(print, 60_000, 0, "punctual")
    assert broker.accepted()
    advance(57_000)
    handshake = broker.tls.handshake(broker, broker.greet)
    for _ in range(3):
        next(handshake)
    assert broker.flushes == 1
    task.cancel()
    assert (list(handshake), broker.flushes) == ([], 2)


def test_a_clock_file_of_the_first_release_opens_whole():
    write_clock_file(
        '{"errors": [["0a1b2c3d", 852076800123], ["ffee", 5]], "saved_s": 1798848000, "format": 1}'
    )
    Broker()
    assert rtc_ms() == 1_798_848_000_000
    eras.note_error(fakes.settings(), "new", 1)
    stamps = "0a1b2c3d:946684805000", "ffee:1", "new:1", "unknown:1", "1798761600123"
    assert [resolve(each) for each in stamps] == [NOW_MS + 5000, 6, 2, None, NOW_MS]


def test_a_wrong_or_damaged_clock_file_keeps_no_node_out():
    for saved in ("2100000000", "1.8e9", '"x"', "9" * 30, "-5"):
        for errors in ("5", "[5]", '[["era", 1.7e12]]'):
            write_clock_file('{"format": 1, "saved_s": %s, "errors": %s}' % (saved, errors))
            broker = Broker(machine.PWRON_RESET)
            assert broker.accepted() or broker.accepted()
            for stamp in ("era:5", "1.798762e+12", ""):
                assert resolve(stamp) is None


def test_a_clock_file_from_a_newer_mqnode_is_neither_used_overwritten_nor_deleted():
    path = write_clock_file('{"format": 2, "saved_s": 1798848000}')
    assert Broker().accepted()
    store.remove(path)
    with open(path) as file:
        assert (rtc_ms(), file.read()) == (NOW_MS - 123, '{"format": 2, "saved_s": 1798848000}')
    assert "newer mqnode" in fakes.warnings()


def requests_in_a_day_of_wakes(server):
    for _ in range(1440):
        fakes.reboot(machine.DEEPSLEEP_RESET)
        (clock, sync), slept_at = new_sync(), time.now_us
        while not clock.settled:
            server.serve(sync, 500)
        if server.kiss:
            sync.hurry()
            server.serve(sync, 200)
        advance(60_000 - (time.now_us - slept_at) // 1000)
    return server.requests


def test_a_node_that_wakes_every_minute_asks_once_an_hour():
    assert requests_in_a_day_of_wakes(TimeServer()) == 24


def test_a_silent_time_server_is_asked_less_and_less():
    assert 3 * 24 < requests_in_a_day_of_wakes(TimeServer(None)) < 3 * 35


def test_a_kiss_of_death_is_obeyed_through_sleep():
    for code, requests in ((b"RATE", 4), (b"DENY", 1), (b"RSTR", 1)):
        machine.kept = b""
        assert requests_in_a_day_of_wakes(TimeServer(kiss=code)) == requests


def test_a_link_that_flaps_does_not_hammer_the_time_server():
    server, (_, sync) = TimeServer(None), new_sync()
    for _ in range(120):
        server.serve(sync, 5000)
        sync.hurry()
    assert server.requests < 3 * 12


def test_foreign_rtc_memory_is_ignored():
    for content in (b"the app's own", b"mqnode1{broken", b"mqnode1[1]"):
        machine.kept = content
        fakes.reboot(machine.DEEPSLEEP_RESET)
        assert new_clock().now_ms() is None


def test_rtc_memory_of_a_newer_mqnode_is_neither_read_nor_overwritten():
    machine.kept = b'mqnode2{"resets": 7}'
    fakes.reboot(machine.DEEPSLEEP_RESET)
    assert store.recall("resets") is None
    store.remember("resets", 1)
    assert machine.kept == b'mqnode2{"resets": 7}'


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
        reply(3_000_000_000),
        b"\xe4" + bytes(11) + b"DENY" + bytes(32),
        reply(5)[:47],
    ):
        assert sntp.parse(bad, NONCE) is None
    for size in range(300):
        assert sntp.parse(bytes(random.getrandbits(8) for _ in range(size % 50)), NONCE) is None
