"""A whole node against brokers that throttle, refuse and deny, in simulated time."""

import json
import os
import sys

import fakes
from fakes import Wire, advance, machine, raises

from mqnode import Node
from mqnode.base import chip, log, uptime_ms


class Broker(Wire):
    """`rule(topic, payload)` says "take", "ignore" (no PUBACK), "discard" or "hang up"."""

    def __init__(self, rule=lambda *_: "take", **settings):
        super().__init__()
        self.rule, self.settings = rule, settings
        self.taken, self.connections, self.up, self.hung_up = [], 0, True, False
        chip.socket = self
        self.boot(machine.PWRON_RESET)

    def boot(self, cause):
        fakes.reboot(cause)
        self.node = Node(fakes.settings(id="n", loop={"log_level": "error"}, **self.settings))
        self.node.link.poller = self
        return self.node

    AF_INET = 0

    def getaddrinfo(self, *_):
        return [("address",)]

    def socket(self):
        return self

    def connect(self, _address):
        if not self.up:
            raise OSError(104)
        self.incoming, self.hung_up = b"", False
        self.connections += 1

    def ignore(self, *_):
        pass

    register = unregister = setblocking = setsockopt = close = ignore

    def ipoll(self, ms):
        advance(ms)

    def poll(self, ms):
        advance(ms)
        return True

    def readinto(self, buffer):
        count = super().readinto(buffer)
        if not count and self.hung_up:
            raise OSError(104)
        return count

    def write(self, data):
        at, data = 0, bytes(data)
        while at < len(data) and not self.hung_up:
            kind, length, shift = data[at], 0, 0
            while not shift or data[at] & 128:
                at += 1
                length, shift = length | (data[at] & 127) << shift, shift + 7
            self.packet(kind, data[at + 1 : at + 1 + length])
            at += 1 + length
        return len(data)

    def packet(self, kind, body):
        if kind >> 4 != 3:
            answers = {0x10: b"\x20\x02\0\0", 0x82: b"\x90\x03" + body[:2] + b"\1", 0xC0: b"\xd0\0"}
            self.incoming += answers.get(kind, b"")
            self.hung_up = kind == 0xE0
            return
        end = 2 + (body[0] << 8 | body[1])
        topic, payload = body[2:end].decode(), body[end + (kind & 2) :]
        verdict = self.rule(topic, payload)
        self.hung_up = verdict == "hang up"
        if verdict == "take":
            self.taken.append((topic, payload, kind & 1))
            if topic.endswith("/status"):
                self.incoming += fakes.publish_packet(topic.encode(), payload)
        if kind & 2 and verdict in ("take", "discard"):
            self.incoming += b"\x40\x02" + body[end : end + 2]

    def feed(self, data):
        self.incoming += data

    def run(self, seconds, until=lambda: False, step_ms=10):
        """Returns the seconds that it took."""
        started_ms = uptime_ms()
        while uptime_ms() - started_ms < 1000 * seconds and not until():
            self.node.step()
            advance(step_ms)
        assert not self.node.loop.errors
        return (uptime_ms() - started_ms) / 1000

    def on(self, name):
        return [payload for topic, payload, _ in self.taken if topic.endswith(name)]

    def readings(self):
        return [json.loads(payload)["data"] for payload in self.on("/telemetry")]

    def drain(self, count):
        for number in range(count):
            self.node.telemetry(number)
        seconds = self.run(600, lambda: not self.node.backlog)
        assert set(self.readings()) == set(range(count))
        return seconds


def throttle(rate, verdict):
    times = []

    def rule(*_):
        while times and times[0] <= uptime_ms() - 1000:
            times.pop(0)
        if len(times) >= rate:
            return verdict
        times.append(uptime_ms())
        return "take"

    return rule


def test_a_backlog_gets_past_a_silent_throttle_within_twice_the_time_that_it_allows():
    for rate, count in ((100, 300), (100, 3000), (30, 600), (10, 300), (2, 60)):
        broker = Broker(throttle(rate, "ignore"))
        broker.node.every(5000)(lambda node=broker.node: node.state("backlog", node.backlog))
        seconds = broker.drain(count)
        assert seconds < 2 * count / rate, (rate, count, seconds)
        assert broker.connections == 1
        assert len(broker.readings()) < 1.2 * count
        assert "did not acknowledge" in fakes.warnings()
        assert "parked" not in fakes.warnings()


def test_max_rate_keeps_within_a_throttle_that_acknowledges_what_it_discards():
    for rate in (1, 10, 100):
        broker = Broker(throttle(rate, "discard"), broker={"max_rate": rate})
        assert broker.drain(30 * rate) < 40


def test_a_backlog_drains_at_its_rate_beside_what_an_app_adds():
    assert 8 < Broker().drain(2000) < 11
    assert Broker(outbox={"drain_rate": 0}).drain(2000) < 2
    broker = Broker()
    for _ in range(1000):
        broker.node.telemetry(0)
    broker.node.every(10)(lambda: [broker.node.telemetry(1) for _ in range(5)])
    assert broker.run(10, lambda: broker.node.backlog < 20) < 7


def test_a_link_that_is_only_slow_is_not_taken_for_a_throttle():
    broker = Broker()
    broker.run(1)
    broker.node.telemetry(1)
    late, broker.incoming, broker.readinto = broker.incoming, b"", lambda _: None
    broker.run(8)
    del broker.readinto
    broker.incoming = late + broker.incoming
    broker.run(3)
    assert (broker.readings(), fakes.warnings()) == ([1], "")


def test_qos_1_publishes_outlast_a_stop_and_a_power_cut():
    broker = Broker()
    broker.up = False
    broker.node.publish("a b", bytes(range(256)), 1, True)
    broker.node.publish("light", "x")
    broker.node.stop(connect=False)
    broker.boot(machine.DEEPSLEEP_RESET).publish("é", "", 1)
    broker.run(2)
    broker.boot(machine.PWRON_RESET).publish("last", "x")
    broker.up = True
    broker.run(1)
    own = [each for each in broker.taken if not each[0].startswith("devices")]
    assert own == [("a b", bytes(range(256)), 1), ("é", b"", 0), ("last", b"x", 0)]
    assert os.listdir("mqnode-data/queue") == []


def test_a_publish_past_its_age_is_given_up_and_counted():
    for cause, expected in (
        (None, [b"60000", b"0"]),
        (machine.DEEPSLEEP_RESET, [b"60000", b"0"]),
        (machine.PWRON_RESET, [b"0"]),  # Nothing says how long the power was off.
    ):
        broker = Broker()
        broker.up = False
        for age_ms in (500, 60_000, 0):
            broker.node.publish("door", str(age_ms), 1, max_age_ms=age_ms)
        broker.run(3 if cause else 1)
        if cause:
            broker.boot(cause)
        broker.up = True
        broker.run(5)
        assert broker.on("door") == expected
        assert broker.node.loop.sender.dropped() == 3 - len(expected)
    assert raises(ValueError, "max_age_ms", broker.node.publish, "a", "", 1, False, 0.5)


def test_what_rules_deny_in_silence_is_kept_through_sleep_and_sent_when_they_allow_it():
    broker = Broker(lambda *_: "discard")
    for number in range(300):
        broker.node.telemetry(number)
    broker.node.publish("alarm", "1", 1)
    broker.run(10)
    assert "own status did not come back" in fakes.warnings()
    broker.node.stop()
    broker.boot(machine.DEEPSLEEP_RESET).telemetry(300)
    assert broker.node.backlog == 1  # A wake does not spend its battery on them again.
    broker.run(10)
    broker.rule = lambda *_: "take"
    broker.run(30)
    assert (broker.readings(), broker.on("alarm")) == (list(range(301)), [b"1"])
    assert os.listdir("mqnode-data/outbox") == []


def test_a_node_that_may_only_write_still_delivers():
    def rule(topic, _):
        return "discard" if topic.endswith("status") else "take"

    broker = Broker(rule, broker={"write_only": True})
    broker.drain(5)
    broker.run(10)
    assert (os.listdir("mqnode-data"), fakes.warnings()) == (["numbers.json"], "")
    broker = Broker(rule)
    broker.drain(5)
    broker.run(60)
    assert broker.readings() == list(range(5))


def test_a_refused_message_is_parked_while_the_rest_flow_and_arrives_once_it_is_taken():
    for verdict in ("hang up", "ignore"):
        for send in (
            Node.telemetry,
            lambda n, x: n.state("s", x),
            lambda n, x: n.publish("p", x, 1),
        ):
            broker = Broker(lambda _, payload, v=verdict: v if b"poison" in payload else "take")
            node = broker.node
            node.telemetry(0)
            send(node, "poison")
            node.telemetry(1)
            broker.run(25, lambda: "parked" in fakes.warnings())
            assert "parked" in fakes.warnings()
            broker.run(600, step_ms=100)
            assert set(broker.readings()) == {0, 1}
            assert node.online
            assert broker.connections < 20
            assert json.loads(broker.on("health")[-1])["parked"] == 1
            broker.rule = lambda *_: "take"
            broker.run(700, step_ms=100)
            assert sum(b"poison" in payload for _, payload, _ in broker.taken) == 1
            assert not node.loop.sender.parking
            assert not node.loop.sender.dropped()


def test_a_parked_retained_publish_never_replaces_a_newer_one():
    for newer, qos, power_cut in (
        (b"fine", 1, False),
        (b"fine", 0, True),
        (b"poison 2", 1, False),
        (b"poison 2", 1, True),
        (None, 1, True),
    ):
        broker = Broker(lambda _, payload: "hang up" if b"poison" in payload else "take")
        broker.node.publish("mode", "poison 1", 1, True)
        broker.run(25, lambda: "parked" in fakes.warnings())
        if newer:
            broker.node.publish("mode", newer, qos, True)
        broker.run(15, step_ms=50)
        if power_cut:
            broker.boot(machine.PWRON_RESET)
        broker.rule = lambda *_: "take"
        broker.run(200, step_ms=100)
        assert set(broker.on("mode")) == {newer or b"poison 1"}, broker.on("mode")
        assert "parked.json" not in os.listdir("mqnode-data")


def test_a_forbidden_topic_that_an_app_keeps_using_does_not_keep_it_offline():
    broker = Broker(lambda topic, _: "hang up" if topic == "secret" else "take")
    node, count = broker.node, 0
    for count in range(1, 301):
        node.publish("secret", str(count), 1)
        node.telemetry(count)
        broker.run(1, step_ms=50)
    assert broker.connections < 16
    assert set(broker.readings()) >= set(range(1, count - 5))
    node.stop()
    broker.rule = lambda *_: "take"
    broker.boot(machine.PWRON_RESET)
    broker.run(30)
    assert {int(payload) for payload in broker.on("secret")} == set(range(1, count + 1))


def test_a_link_that_often_dies_at_large_packets_costs_no_reading():
    # Enough failures running to blame the size, were it not that this size also gets through.
    dies = [True, False, True, True, True, True]

    def rule(_, payload):
        return "hang up" if len(payload) > 1000 and dies and dies.pop(0) else "take"

    broker = Broker(rule, broker={"retry_max_ms": 50, "max_inflight": 1})
    for number in range(6):
        broker.node.telemetry([number, "x" * 1100])
    broker.run(30, step_ms=50)
    assert {each[0] for each in broker.readings()} == set(range(6))
    assert (dies, broker.node.loop.sender.dropped()) == ([], 0)


def test_a_broker_that_withholds_its_connack_is_dialed_again():
    broker = Broker()
    broker.packet = lambda *_: None
    broker.node.telemetry(0)
    assert 10 <= broker.run(20, lambda: "mqtt failed: no answer" in fakes.warnings(), 100) < 11
    del broker.packet
    broker.run(2)
    assert (broker.readings(), broker.connections) == ([0], 2)


def test_a_broker_that_hangs_up_at_everything_gets_nothing_parked():
    broker = Broker(lambda *_: "hang up")
    broker.node.telemetry(0)
    broker.run(200, step_ms=50)
    broker.rule = lambda *_: "take"
    broker.run(25)
    assert broker.readings() == [0]
    assert "parked" not in os.listdir("mqnode-data")


def test_an_outage_leaves_none_of_its_code_behind():
    broker = Broker()
    broker.run(1)
    broker.rule = lambda *_: "ignore"
    broker.node.telemetry(0)
    broker.run(1.3)
    assert broker.node.loop.sender.pace
    broker.up, broker.hung_up, broker.rule = False, True, lambda *_: "take"
    broker.run(5)
    broker.up = True
    broker.run(15)
    assert broker.readings() == [0]
    passing = ("build", "settings", "connect", "lookup", "explain", "pace", "disk", "records")
    passing += ("_once", "_connect", "_trouble", "_flash")
    assert not [name for name in sys.modules if name.split(".")[-1] in passing]


def test_no_shortage_inside_the_library_ends_the_app_or_loses_an_accepted_reading():
    def short(*_):
        raise MemoryError

    broker = Broker()
    node, sender = broker.node, broker.node.loop.sender
    broker.run(1)
    codec, readings = node.link.session.codec, sender.readings
    parts = [(readings, "next"), (readings, "tick"), (node.clock, "at"), (node.clock, "stamp")]
    parts += [(codec, "publish"), (codec, "take"), (node.loop.sync, "poll")]
    for number, (part, name) in enumerate(parts):
        setattr(part, name, short)
        node.telemetry(number)
        node.state("s", number)
        for _ in range(250):
            node.step()
            advance(10)
        delattr(part, name)
        node.loop.errors = 0
        broker.run(30, step_ms=50)
    assert set(broker.readings()) == set(range(len(parts)))
    readings.add = short
    node.telemetry("x" * 5000)
    assert readings.last is None  # It would stay in the heap, and go out in `health`.
    node.stop(1000, False)
    assert "dropped 1 readings, 1 in all: not enough memory" in fakes.warnings()


def test_a_shortage_between_a_store_and_the_socket_stalls_nothing():
    class Short(dict):
        def __setitem__(self, *_):
            raise MemoryError

    for qos in (0, 1):
        broker = Broker()
        broker.run(1)
        session = broker.node.link.session
        session.inflight, session.codec.publish = Short(), Short().__setitem__
        broker.node.telemetry(0, qos)
        session.inflight = {}
        del session.codec.publish
        for number in range(1, 40):
            broker.node.telemetry(number)
        broker.run(5)
        assert (broker.readings(), broker.connections) == (list(range(40)), 1)


def test_a_late_look_up_never_gives_a_fallback_the_address_of_another_broker():
    asked, dialed, real = [], [], chip.start_new_thread
    chip.start_new_thread = lambda function, _: asked.append(function)
    try:
        brokers = [{}, {"host": "slow"}, {"host": "next"}]
        broker = Broker(fallback={"networks": [], "brokers": brokers, "lists": 0})
        broker.up, broker.getaddrinfo = False, lambda host, *_: [(host,)]
        broker.run(60, lambda: len(asked) == 2, 100)
    finally:
        chip.start_new_thread = real
    broker.connect = dialed.append
    for answer in asked:
        answer()
        broker.run(0.1)
    assert dialed == ["next"]


def test_a_burst_at_qos_0_into_a_full_socket_arrives_or_is_counted_within_its_bound():
    broker, wire = Broker(), Wire()
    broker.run(1)
    wire.room, broker.write = 3000, wire.write
    for number in range(1000):
        broker.node.publish("burst", "%0500d" % number)
    broker.run(1)
    wire.room = 1 << 20
    broker.run(0.5)
    written = b"".join(wire.writes)
    assert written.count(b"\x05burst") + broker.node.loop.sender.dropped() == 1000
    assert b"%0500d" % 999 in written
    assert 32_000 < len(written) < 40_000


def test_a_log_line_that_is_in_flight_at_a_reconnect_goes_again():
    broker = Broker(lambda topic, _: "ignore" if topic.endswith("/log") else "take")
    broker.run(11, step_ms=100)
    log.warn("the pump is dry")
    broker.run(0.2)
    broker.hung_up, broker.rule = True, lambda *_: "take"
    broker.run(5)
    texts = [json.loads(each)["text"] for each in broker.on("/log")]
    assert texts.count("the pump is dry") == 1


def test_one_queue_does_not_unload_what_another_holds():
    broker, seen = Broker(), []
    broker.up = False
    broker.node.telemetry(0)
    for _ in range(100):
        broker.node.publish("light", bytes(30_000))  # The one before it is dropped.
        broker.run(0.2, step_ms=100)
        seen += [each for name, each in sys.modules.items() if name.endswith((".disk", "._flash"))]
    assert len(seen) > 80
    assert all(module is seen[0] for module in seen)


def test_every_refusal_is_in_plain_words_and_names_the_will_where_that_may_be_the_cause():
    reasons = (
        "3.1.1",
        "client id",
        "unavailable",
        "password",
        "will on devices/n/status",
        "code 6",
    )
    for code, words in enumerate(reasons, 1):
        broker = Broker()
        broker.packet = lambda *_, b=broker, c=code: b.feed(b"\x20\x02\0" + bytes((c,)))
        broker.run(0.1)
        assert words in fakes.warnings(), fakes.warnings()
        assert ("will" in fakes.warnings()) == (code == 5)


def test_time_in_which_the_app_holds_the_loop_is_no_part_of_a_connect():
    broker = Broker()
    broker.node.after(0, lambda: advance(1500))
    broker.run(3)
    assert json.loads(broker.on("/info")[0])["connect_ms"]["total"] < 50


def test_all_that_is_retained_on_one_topic_keeps_the_gap_and_its_order():
    for qos in (0, 1):
        times_ms = []

        def note(topic, _payload, times_ms=times_ms):
            times_ms += [uptime_ms()] * (topic == "sign")
            return "take"

        broker = Broker(note, broker={"retain_gap_ms": 1200})
        broker.run(1)
        for number in range(3):
            broker.node.publish("sign", str(number), qos, retain=True)
        broker.run(5)
        assert broker.on("sign") == [b"0", b"1", b"2"]
        assert all(1200 <= times_ms[at + 1] - times_ms[at] < 1400 for at in (0, 1))
        assert [kept for topic, _, kept in broker.taken if topic.endswith("health")] == [0]


def test_health_is_retained_with_the_last_reading_unless_that_is_large():
    broker = Broker()
    broker.run(1)
    for value, shown in (({"t": 1}, {"t": 1}), ("x" * 600, None)):
        broker.node.telemetry(value)
        broker.run(61 if shown is None else 1)
        _, payload, retained = [each for each in broker.taken if each[0].endswith("health")][-1]
        assert (json.loads(payload).get("reading", {}).get("data"), retained) == (shown, 1)
