"""The API, on a node whose broker cannot be reached."""

import builtins
import json
import sys

import fakes
from check_delivery import Broker
from fakes import advance, raises

from mqnode import Node, RateLimit
from mqnode.base import chip, log, uptime_ms
from mqnode.base.checks import to_json
from mqnode.mqtt.framer import LinkError


def new_node():
    node = Node(fakes.settings(id="n"))
    node.link.retry_in(10**8)
    return node


def test_the_default_id_comes_from_the_mac():
    assert Node(fakes.settings()).topic("status") == "devices/esp32-240ac4010203/status"


def test_bad_calls_raise_at_once_and_name_the_cause():
    node = new_node()
    for topic, words in (("", "1 to"), ("a/+", "wildcard"), ("#", "wildcard"), ("a\0", "control")):
        assert raises(ValueError, words, node.publish, topic, "x")
    for topic_filter in ("a/#/b", "a#", "a/b+", "#/"):
        assert raises(ValueError, "fill a level", node.subscribe, topic_filter, print)
    assert raises(UnicodeError, "", node.publish, b"\xff", "x")
    assert raises(ValueError, "QoS", node.publish, "a", "x", 2)
    assert raises(ValueError, "QoS", node.subscribe, "a", print, 2)
    assert raises(TypeError, "str or bytes, not int", node.publish, "a", 5)
    assert raises(ValueError, "at most", node.publish, "a", bytes(40_000))
    assert raises(ValueError, "at most", node.telemetry, "x" * 20_000)
    assert raises(TypeError, "no form for set", node.telemetry, {"a": {1}})
    assert raises(ValueError, "wildcard", node.state, "a/#", 1)
    assert raises(ValueError, "milliseconds", node.every, 0.5)
    assert raises(TypeError, "without ()", node.after, 5, None)
    assert node.backlog == 0


def test_a_topic_that_changes_in_place_is_checked_again():
    broker, topic = Broker(), bytearray(b"a/b")
    node = broker.node
    node.publish(topic, "x")
    topic[2] = ord("#")
    assert raises(ValueError, "wildcard", node.publish, topic, "x")
    broker.run(1)
    assert ("a/b", b"x", 0) in broker.taken


def test_json_is_always_valid():
    nan, inf = float("nan"), float("inf")
    assert to_json([nan, {"a": (inf, -inf)}, 1.5]) == b'[null, {"a": [null, null]}, 1.5]'
    assert (to_json({"a": nan}), to_json({"a": -inf})) == (b'{"a": null}',) * 2
    text = 'nan "\\ \n\x01 é 温 😀'
    assert json.loads(to_json({text: text.encode(), 5: True})) == {text: text, "5": True}
    circular = []
    circular.append(circular)
    assert raises(ValueError, "nested", to_json, circular)


def test_a_failing_task_is_logged_once_counted_always_and_blamed():
    node, runs = new_node(), []

    @node.every(10)
    def broken():
        advance(4)
        raise ValueError("bad\nsensor")

    node.every(10)(lambda: runs.append(1))
    for _ in range(10):
        node.loop.step(0)
        waiting_since = fakes.time.ticks_us()
        advance(6)
        node.gaps.listened(waiting_since)
    assert (node.loop.errors, len(runs), len(log.recent)) == (10, 10, 1)
    assert fakes.warnings().startswith("broken failed: ValueError: bad\\x0asensor (check_node.py:")
    assert (node.gaps.longest_task, node.gaps.longest_us) == ("broken", 4000)


def test_time_between_the_apps_own_steps_is_a_gap():
    node = new_node()
    node.step()
    advance(250)
    node.step()
    assert (node.gaps.longest_task, node.gaps.longest_us) == ("(app loop)", 250_000)


def test_a_gap_names_no_task_of_the_librarys_own():
    node = new_node()
    node.loop.schedule.add(lambda: advance(250), 0)
    node.step()
    node.step()
    assert (node.gaps.longest_task, node.gaps.longest_us) == ("mqnode", 250_000)


def test_an_async_task_is_not_dropped_silently():
    node = new_node()

    @node.every(10)
    async def forgotten():
        pass

    node.step()
    assert "async function" in fakes.warnings()


def test_a_clock_step_does_not_move_the_schedule():
    node, runs = new_node(), []
    node.every(100)(lambda: runs.append(uptime_ms()))
    for step in range(50):
        node.clock.set(1_800_000_000_000 + (-1) ** step * 10**9)
        node.step()
        advance(10)
    assert runs == [0, 100, 200, 300, 400]


def test_retained_commands_and_their_removal_do_nothing():
    node, got = new_node(), []
    node.command("pump")(got.append)
    for payload, retained in ((b"", 0), (b"old", 1), (b"", 0), (b"new", 0), (b"", 0)):
        node.router.deliver(b"devices/n/set/pump", payload, 0x32 | retained)
    assert got == [b"", b"new", b""]
    assert "ignored the retained command pump" in fakes.warnings()


def test_filters_match_as_the_specification_says():
    for topic_filter, topic, expected in (
        ("a/#", "a", True),
        ("a/#", "a/b/c", True),
        ("a/+", "a/", True),
        ("a/+", "a", False),
        ("a/+", "a/b/c", False),
        ("+/+", "/a", True),
        ("+", "/a", False),
        ("#", "$SYS/x", False),
        ("+/x", "$SYS/x", False),
        ("$SYS/#", "$SYS/x", True),
    ):
        node, got = new_node(), []
        node.subscribe(topic_filter, lambda *_, got=got: got.append(1))
        node.router.deliver(topic.encode(), b"", 0x30)
        assert len(got) == expected, (topic_filter, topic)


def test_the_publish_queue_is_bounded_and_drops_the_oldest():
    broker = Broker()
    broker.up, node = False, broker.node
    for number in range(1000):
        node.publish("t", "%0100d" % number)
    assert node.backlog + node.loop.sender.dropped() == 1000
    assert 150 < node.backlog < 330
    broker.up, newest = True, list(range(1000 - node.backlog, 1000))
    broker.run(60, lambda: not node.backlog)
    assert [int(payload) for topic, payload, _ in broker.taken if topic == "t"] == newest


def attempts_in_ten_minutes(node, lifetime_ms):
    link, times, end_ms = node.link, [], uptime_ms() + 600_000
    link.retry_in = advance
    while uptime_ms() < end_ms:
        times.append(uptime_ms())
        link.phase, link.online_ms = "online", uptime_ms()
        advance(lifetime_ms)
        link.fail(EOFError())
    return times


def test_back_off_has_jitter_and_a_cap_and_stays_under_20_a_minute():
    for lifetime_ms in (0, 1000, 4999, 5001):
        times = attempts_in_ten_minutes(new_node(), lifetime_ms)
        waits = [later - earlier - lifetime_ms for earlier, later in zip(times, times[1:])]
        assert all(later - earlier > 60_000 for earlier, later in zip(times, times[19:]))
        assert waits[0] <= 500
        assert max(waits) <= 20_000
        assert len(set(waits[-10:])) > 3
        assert (min(waits[-10:]) >= 10_000) == (lifetime_ms < 5000)


def test_only_memory_that_stays_gone_for_ten_minutes_restarts_the_board():
    link = new_node().link
    for error in [MemoryError()] * 39 + [EOFError()] + [OSError(-0x7F00)] * 39:
        link.fail(error)
    assert "not enough memory" in log.recent[-1][2]
    assert raises(RuntimeError, "network", link.fail, OSError(12))


def test_tasks_run_while_the_library_is_short_of_memory_at_every_pass():
    def short(_):
        raise MemoryError

    node, runs = new_node(), []
    node.loop.sync.poll, node.clock.settled = short, False
    node.every(10)(lambda: runs.append(1))
    for _ in range(5):
        node.step()
        advance(10)
    assert len(runs) == 5


def test_a_shortage_that_hides_the_librarys_files_does_not_end_the_app():
    def hidden(*_):
        builtins.bytearray = short
        raise ImportError

    def short(_):
        builtins.bytearray = real_bytearray
        raise MemoryError

    node, real, real_bytearray = new_node(), builtins.__import__, bytearray
    node.telemetry(0)
    node.after(0, lambda: 1 / 0)
    node.link.retry_in(0)
    builtins.__import__ = hidden
    try:
        for _ in range(30):
            node.telemetry(1)
            node.step()
            advance(100)
    finally:
        builtins.__import__ = real
    assert (node.link.phase, node.link.shortages, node.backlog) == ("waiting", 1, 31)


def test_the_esp32_rests_only_if_asked_to_or_offline_and_never_past_a_task():
    class Parts:
        power_save = unread = False

        def ipoll(self, ms):
            waits.append(ms)

    tick_ms, chip.POLL_TICK_MS = chip.POLL_TICK_MS, 10
    try:
        for wait, power_save, online, task_ms, rests in (
            ("auto", False, True, 50, False),
            ("auto", True, True, 50, True),
            ("auto", False, False, 50, True),
            ("fast", True, True, 50, False),
            ("low_power", False, True, 50, True),
            ("low_power", False, True, 10, False),
        ):
            node, parts, waits = Node(fakes.settings(loop={"wait": wait})), Parts(), []
            node.link.retry_in(10**8)
            node.step()
            advance(95)  # Keeping house is nearly due.
            parts.power_save = power_save
            node.link.poller = node.link.wifi = parts
            node.link.session = parts if online else None
            node.loop.wait(task_ms)
            assert waits == [1] * rests, (wait, power_save, online, task_ms)
    finally:
        chip.POLL_TICK_MS = tick_ms


def test_shortages_with_a_healthy_connection_between_them_do_not_add_up():
    link = new_node().link
    for _ in range(50):
        link.phase, link.online_ms = "online", uptime_ms()
        advance(3_600_000)
        link.fail(MemoryError())
    assert link.failures == 50


def test_one_root_may_be_named_without_a_list():
    assert list(fakes.settings(broker={"ca": "ca.der"})["broker"]["ca"]) == ["ca.der"]


def test_only_repeated_hang_ups_are_blamed_on_the_client_id():
    link = new_node().link
    for error, blamed in ((EOFError(), False), (EOFError(), True), (LinkError("silent"), False)):
        link.phase, link.online_ms = "online", uptime_ms()
        link.fail(error)
        assert ("client id in use" in log.recent[-1][2]) == blamed


def test_a_test_runs_identity_and_broker_win_over_the_apps_dict():
    own = {"id": "own", "broker": {"host": "lan", "tls": True, "username": "u", "keepalive_s": 7}}
    sys.path.append("")
    for overrides, expected in (
        (False, ["own", "lan", 8883, True, "u", 7]),
        (True, ["rig", "127.0.0.1", 1883, False, None, 7]),
    ):
        with open("node.json", "w") as file:
            json.dump({"id": "rig", "overrides": overrides, "broker": {"host": "127.0.0.1"}}, file)
        settings = Node(own).settings
        keys = ("host", "port", "tls", "username", "keepalive_s")
        assert [settings["id"]] + [settings["broker"][key] for key in keys] == expected


def test_a_module_that_is_really_missing_is_named_and_not_taken_for_a_shortage():
    node = Node(fakes.settings(wifi={"ssid": "home"}))  # This interpreter has no `network`.
    node.step()
    assert ("no module named 'network'" in fakes.warnings(), node.link.shortages) == (True, 0)


def test_saved_values_outlast_a_power_cut_and_remembered_ones_a_sleep():
    node = new_node()
    node.save("tank", {"litres": 7})
    node.remember("wakes", [3])
    for cause, wakes in ((fakes.machine.DEEPSLEEP_RESET, [3]), (fakes.machine.PWRON_RESET, None)):
        fakes.reboot(cause)
        node = new_node()
        assert (node.load("tank"), node.recall("wakes")) == ({"litres": 7}, wakes)
    node.save("tank", None)
    assert node.load("tank") is None
    assert raises(ValueError, "itself uses", node.save, "numbers", {})
    assert raises(ValueError, "a dict", node.save, "tank", 7)
    assert raises(ValueError, "a dict", node.save, "tank", {"format": 2})
    assert raises(ValueError, "itself uses", node.remember, "clock", 1)
    assert raises(ValueError, "at most", node.remember, "wakes", "x" * 1000)


def test_settings_from_a_newer_mqrig_are_refused():
    assert raises(ValueError, "from a newer mqrig", Node, {"format": 2, "broker": {"host": "b"}})


def test_no_value_of_an_app_costs_another_or_the_librarys_own():
    node = new_node()
    node.clock.set(1_798_761_600_000)
    node.save("tank", {"litres": 7, "temp_c": float("nan")})
    assert raises(TypeError, "no form", node.save, "tank", {"pin": object()})
    growing = [float("inf")]
    node.remember("last", growing)
    growing.append("x" * 3000)
    refused = [raises(ValueError, "in all", node.remember, str(n), "x" * 100) for n in range(30)]
    assert refused == [False] * 9 + [True] * 21
    node.remember("0", None)
    node.remember("9", "x" * 90)
    assert len(fakes.machine.kept) < 1200
    fakes.reboot(fakes.machine.DEEPSLEEP_RESET)
    node = new_node()
    assert node.clock.now_ms()
    assert (node.load("tank"), node.recall("last")) == ({"litres": 7, "temp_c": None}, [None])


def test_a_rate_limit_allows_a_burst_and_then_its_rate():
    limit, times = RateLimit(4, 3), []
    for _ in range(1000):
        while not limit.wait_ms():
            limit.spend()
            times.append(uptime_ms())
        advance(1)
    assert times == [0, 0, 0, 250, 500, 750]
