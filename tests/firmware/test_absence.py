"""What is sent to a node that sleeps or is offline, and what such a node has to say."""

import json
import time

import pytest

from mqrig.brokers.mosquitto import Mosquitto
from mqrig.mqtt.client import Client
from support.field import PRELUDE, Field

COMMANDS = """
from mqnode import log
from mqnode.setpoint import Setpoint

limit = Setpoint(node, "limit", 30, low=0, high=99)

@node.command("pump")
def pump(payload):
    print("ran", payload)
    if payload == b"reset":
        machine.reset()

@node.command("mark", late=True)
def mark(payload):
    print("marked", payload.decode(), "at", limit.value)
"""
# A wake begins when the test says so.
GATE = "import sys\nprint('at the gate')\nkey = sys.stdin.read(1)\n"
NAP = COMMANDS + GATE + "node.sleep(1)"


def send(field, name, payload, **options):
    field.client.publish(field.topic("set/" + name), payload, **options)


def wake(field, key=b"."):
    """Returns what the wake has logged."""
    mark = field.log.mark()
    field.board.type(key)
    field.log.wait_for("at the gate", 30, mark)
    return field.log.text(mark)


def asleep(field, app=NAP, **changes):
    field.start(app, **{"broker": {"keepalive_s": 60}} | changes).log.wait_for("at the gate", 30)
    wake(field)
    return field


def ran(field):
    return [line.text[6:-1] for line in field.log.lines() if line.text.startswith("ran b")]


def logged(field, words):
    return [line for line in field.json("log") if words in line["text"]]


def test_commands_wait_for_a_sleeper_and_run_once_in_order(field):
    asleep(field)
    payloads = [str(number) for number in range(50)]  # More than the broker's window.
    for payload in payloads:
        send(field, "pump", payload)
    field.client.publish(field.topic("probe/in/echo"), "old")
    field.client.publish(field.topic("status"), "offline")
    wake(field)
    assert ran(field) == payloads
    wake(field)
    assert ran(field) == payloads
    field.until(lambda: field.statuses().count("sleeping") == 3)
    assert not field.messages("probe/out/echo")
    assert field.statuses().count("online") == 3


def test_a_command_that_meets_the_goodbye_runs_once(field):
    payloads = []

    def answer(status):
        if status.text == "sleeping" and len(payloads) < 30:
            for _ in range(10):
                payloads.append(str(len(payloads)))
                field.client.send(field.topic("set/pump"), payloads[-1], 1)

    field.client.listen(field.topic("status"), answer)
    field.start(COMMANDS + "node.sleep(1)", broker={"keepalive_s": 60})
    field.until(lambda: "29" in ran(field))
    assert ran(field) == payloads


def failed_wake(field):
    field.proxy.refuse()
    wake(field)
    field.proxy.heal()


def power_cut(field):
    field.board.cut_power()
    mark = field.log.mark()
    field.board.restore_power()
    field.log.wait_for("at the gate", 30, mark)


def skipped_wake(field):
    wake(field, b"s")


# As an app whose battery is low does. The clock stands in for a long sleep.
SKIP = """
if key == 's':
    machine.RTC().datetime((2099, 1, 1, 0, 0, 0, 0, 0))
    machine.deepsleep(1)
"""


@pytest.mark.parametrize("mishap", [failed_wake, power_cut, skipped_wake])
def test_after_a_mishap_a_sleeper_takes_only_set_points(field, mishap):
    asleep(field, COMMANDS + GATE + SKIP + "node.sleep(1)")
    for name, payload in (("limit", "10"), ("pump", "on"), ("limit", "25"), ("mark", "a")):
        send(field, name, payload)
    mishap(field)
    assert "marked a at 25" in wake(field)
    field.until(lambda: logged(field, "dropped the command pump"))
    field.until(lambda: field.json("health")[-1]["stale"] == 1)
    send(field, "pump", "next")
    wake(field)
    assert ran(field) == ["next"]


def test_set_points_outlast_a_crash_that_comes_before_they_are_made(field):
    crash = "if key == 'c':\n    raise OSError('no sensor')\n"
    asleep(field, GATE + crash + COMMANDS + "print('limit', limit.value)\nnode.sleep(1)")
    for name, payload in (("limit", "10"), ("pump", "1"), ("limit", "25"), ("limit", "warm")):
        send(field, name, payload)
    wake(field, b"c")
    send(field, "limit", "26")
    assert "limit 25" in wake(field)
    assert "limit 26" in wake(field)
    assert not ran(field)


def test_a_wake_that_connects_late_drops_commands(field):
    late = "if key == 'l':\n    node.settings['loop']['awake_budget_s'] = 0\n    node.run()\n"
    asleep(field, COMMANDS + GATE + late + "node.sleep(1)")
    send(field, "pump", "on")
    field.board.type(b"l")
    field.until(lambda: logged(field, "dropped the command pump"))
    assert not ran(field)


def test_a_command_that_resets_the_node_before_its_puback_runs_once(field):
    asleep(field)
    send(field, "pump", "reset")
    wake(field)
    assert "dropped the command pump" in wake(field)
    assert ran(field) == ["reset"]


def test_after_an_outage_only_set_points_and_new_commands_count(field):
    app = COMMANDS + "node.subscribe(node.topic('own'), lambda *m: print('ran', m[1]), 1)\n"
    field.start(app + "node.run()", broker={"keepalive_s": 60}).wait_status("online")
    field.proxy.refuse()
    field.proxy.reset()
    field.wait_status("offline")
    for number in range(30):
        send(field, "pump", "old")
        send(field, "limit", str(number))
    field.client.publish(field.topic("status"), "online")
    send(field, "pump", "behind an old status")
    field.client.publish(field.topic("own"), "old")
    field.client.publish(field.topic("probe/in/echo"), "old")
    field.client.publish(field.topic("status"), "offline")
    field.until(lambda: field.statuses()[-2:] == ["online", "offline"])
    field.proxy.heal()
    field.wait_status("online")
    send(field, "pump", "new")
    send(field, "mark", "a")
    field.log.wait_for("marked a at 29", 30)
    field.until(lambda: field.json("health")[-1]["stale"] == 31)
    assert ran(field) == ["new"]
    assert not field.messages("probe/out/echo")


@pytest.mark.parametrize("first", [True, False])
def test_what_a_subscription_missed_does_not_crowd_out_a_set_point(tmp_path, first):
    subscribe = "node.subscribe('weather', lambda *m: print('ran', m[1]), 1)\n"
    app = subscribe + COMMANDS if first else COMMANDS + subscribe
    with Mosquitto(options={"max_queued_messages": 30}) as broker, Field(broker, tmp_path) as field:
        field.start(app + "node.run()", broker={"keepalive_s": 60}).wait_status("online")
        field.proxy.refuse()
        field.proxy.reset()
        field.wait_status("offline")
        for _ in range(60):
            field.client.publish("weather", "old")
        send(field, "limit", "7")
        field.proxy.heal()
        field.wait_status("online")
        send(field, "mark", "a")
        field.client.publish("weather", "new")
        field.until(lambda: ran(field) and "marked a" in field.log.text())
        assert (ran(field), "marked a at 7" in field.log.text()) == (["new"], True)


def test_a_broker_that_lost_the_session_is_reported(field):
    asleep(field)
    with Client(field.broker.address, field.id):
        pass
    assert "the broker kept no session" in wake(field)


def test_a_broker_that_restores_an_older_save_runs_no_command_again(tmp_path):
    options = {"persistence": "true", "persistence_location": f"{tmp_path}/"}
    with Mosquitto(options=options) as broker, Field(broker, tmp_path) as field:

        def restart(save=None):
            broker.stop()
            if save:
                (tmp_path / "mosquitto.db").write_bytes(save)
            save = (tmp_path / "mosquitto.db").read_bytes()
            broker.start()
            return save

        def command(payload):
            with Client(broker.address) as client:
                client.publish(field.topic("set/pump"), payload)

        asleep(field)
        command("once")
        save = restart()
        wake(field)
        for _ in range(3):
            restart(save)
            assert "dropped the command pump" in wake(field)
        command("next")
        wake(field)
        assert ran(field) == ["once", "next"]


@pytest.mark.parametrize("sign", ["log", "status"])
def test_a_command_runs_that_is_sent_as_soon_as_the_node_says_it_is_back(field, sign):
    # The node's status leaves, and so comes back, only when the test lets it.
    hold = f"node.on_connect(lambda: exec({GATE!r}))\n"
    field.start(COMMANDS + hold + "node.run()").log.wait_for("at the gate", 30)
    field.board.type(b".")
    field.wait_status("online")
    field.proxy.refuse()
    field.proxy.reset()
    field.wait_status("offline")
    mark = field.log.mark()
    field.proxy.heal()
    field.log.wait_for("at the gate", 30, mark)
    assert "online as" not in field.log.text(mark)
    field.board.type(b".")
    field.log.wait_for("online as", 30, mark) if sign == "log" else field.wait_status("online")
    send(field, "pump", "fresh")
    field.until(lambda: ran(field) == ["fresh"])


def test_where_live_messages_overtake_only_a_planned_wake_resumes(field):
    asleep(field, broker={"session": "asleep", "keepalive_s": 60})
    wake(field)
    send(field, "pump", "planned")
    wake(field)
    send(field, "pump", "unplanned")
    failed_wake(field)
    wake(field)
    wake(field)
    assert ran(field) == ["planned"]


def test_deleting_a_retained_command_runs_nothing_but_an_empty_one_does(field):
    send(field, "pump", "old", retain=True)
    asleep(field)
    send(field, "pump", "", retain=True)
    for payload in ("new", ""):
        send(field, "pump", payload)
    wake(field)
    assert ran(field) == ["new", ""]


def test_a_sleepers_lines_go_out_before_it_sleeps_or_at_a_later_wake(field):
    app = """
def fail():
    raise OSError("wake " + key)

node.call(fail)
for number in range(4):
    log.warn("line %d of %s" % (number, key))
node.sleep(1)
"""
    asleep(field, COMMANDS + GATE + app)
    field.wait_status("sleeping")
    assert len(logged(field, "of .")) == 4
    field.proxy.refuse()
    wake(field, b"x")
    field.proxy.heal()
    wake(field, b"y")
    field.until(lambda: logged(field, "line 3 of y"))
    (line,) = logged(field, "OSError: wake x (app.py:")
    assert line["up"] < 0
    assert line["ts"] < logged(field, "wake y")[0]["ts"]


def test_the_log_level_is_raised_through_sleep_and_falls_by_itself(field):
    app = "if key == 'w':\n    time.sleep(1)\nlog.debug('detail ' + key)\nnode.sleep(1)"
    asleep(field, COMMANDS + GATE + app)
    send(field, "_log", "loud")
    send(field, "_log", "debug")
    assert "ignored a log level" in wake(field)
    send(field, "_log", "debug 1")
    wake(field, b"a")
    wake(field, b"w")
    field.until(lambda: field.statuses().count("sleeping") == 4)
    assert [(line["level"], line["text"]) for line in logged(field, "detail")] == [
        ("DEBUG", "detail a")
    ]


@pytest.mark.parametrize(
    ("ahead_s", "words"), [(10**9, "for more than loop"), (500, "awake_limit_s is used up")]
)
def test_no_request_keeps_a_node_awake_for_good(field, ahead_s, words):
    request = json.dumps({"until": (int(time.time()) + ahead_s) * 1000})
    field.client.publish(field.topic("awake"), request, retain=True)
    field.start("node.sleep(400)", loop={"awake_limit_s": 1})
    field.until(lambda: logged(field, words))


COUNT = """
import machine
count = int(machine.RTC().memory() or 0) + 1
machine.RTC().memory(str(count))
"""
AS_THE_APP_BEFORE = """
import machine
if machine.reset_cause() == machine.PWRON_RESET:
    machine.RTC().memory(b'mqnode1{"x": 7}')
    machine.deepsleep(1)
"""
# No deploy can see this, as in a module that comes compiled.
HIDDEN_COUNT = COUNT.replace("machine.RTC().memory(", "getattr(machine.RTC(), 'memory')(")


@pytest.mark.parametrize("app", [PRELUDE + COUNT, HIDDEN_COUNT + PRELUDE], ids=["seen", "hidden"])
def test_an_apps_own_rtc_memory_is_left_alone_and_the_nodes_state_lasts_too(field, app):
    asleep(field, app + COMMANDS + GATE + "node.telemetry(count)\nnode.sleep(1)", prelude="")
    send(field, "pump", "on")
    wake(field)
    send(field, "pump", "late")
    power_cut(field)
    wake(field)
    first, second, third = field.wait("telemetry", 3)
    assert [each["data"] for each in (first, second, third)] == [1, 2, 1]
    assert (second["run"], second["n"]) == (first["run"], first["n"] + 1)
    assert third["run"] != first["run"]
    assert ran(field) == ["on"]


def test_a_power_cut_counts_though_the_wake_after_it_makes_no_node(field):
    skips = "if count == 1:\n    machine.deepsleep(1)\n"
    asleep(field, COUNT + skips + GATE + PRELUDE + COMMANDS + "node.sleep(1)", prelude="")
    send(field, "pump", "late")
    power_cut(field)
    assert "dropped the command pump" in wake(field)


def test_an_app_that_comes_to_use_rtc_memory_finds_none_of_the_nodes_bytes_there(field):
    app = AS_THE_APP_BEFORE + COUNT + PRELUDE + "print('has', count, node.recall('x'))"
    field.start(app, prelude="")
    assert field.log.wait_for("^has |^ValueError", 30).text == "has 1 7"


def test_the_filter_of_an_earlier_app_leaves_the_session(tmp_path):
    with Mosquitto() as broker, Field(broker, tmp_path) as field:
        first = (
            "if machine.reset_cause() == machine.PWRON_RESET:\n    node.subscribe('a/#', print)\n"
        )
        field.start(COMMANDS + first + "node.run()").wait_status("online")
        send(field, "pump", "reset")
        field.until(lambda: logged(field, "dropped the command pump"))
        field.client.publish("a/b", "x" * 5000)  # Its size would be logged.
        send(field, "mark", "a")
        field.log.wait_for("marked a", 30)
        assert "larger than" not in field.log.text()


def test_a_node_that_cannot_read_its_status_starts_a_clean_session(tmp_path):
    acl = "topic write devices/#\ntopic read devices/+/set/#\ntopic read devices/+/info\n"
    with Mosquitto(acl=acl) as broker, Field(broker, tmp_path) as field:
        field.start(COMMANDS + "node.run()", broker={"keepalive_s": 60}).wait("info")
        field.proxy.reset()
        field.log.wait_for("cannot tell new commands from old", 60)
        field.until(lambda: field.json("info")[-1]["connects"] == 3)
        send(field, "pump", "on")
        field.until(lambda: ran(field) == ["on"])


def test_a_share_of_a_subscription_does_not_wait_for_an_absent_node(field):
    asleep(field, "node.subscribe('$share/all/jobs', print, 1)" + NAP)
    with Client(field.broker.address, field.id, persistent=True) as successor:
        assert not successor.session_present
