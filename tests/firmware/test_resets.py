"""The watchdog, crashes and deep sleep."""

import itertools
import json
import re
import time

import pytest

from mqrig.brokers.mosquitto import Mosquitto
from support.field import Field
from support.virtual import mpremote

SLEEPER = "node.telemetry(1)\nnode.sleep(100)"


def test_a_frozen_loop_is_reset_and_info_says_why(field):
    app = """
        @node.command("freeze")
        def freeze(payload):
            time.sleep(3600)

        node.run()
    """
    field.start(app, loop={"watchdog_s": 2}).wait_status("online")
    field.client.publish(field.topic("set/freeze"), "1")
    field.until(lambda: "watchdog" in [info["reset"] for info in field.json("info")])


def test_the_watchdog_leaves_a_healthy_loop_and_the_repl_alone(field):
    field.proxy.refuse()
    field.start(loop={"watchdog_s": 2})
    field.log.wait_for(r"^ +[3-9]\.\d+ WARN")
    assert "awake" in mpremote(field.board, "exec", "import time; time.sleep(3); print('awake')")
    assert field.log.text().count("rst:") == 1


def test_an_app_that_crashes_at_start_is_reported_and_restarted_ever_more_slowly(field):
    field.start("def setup():\n    raise OSError('no sensor')\nsetup()")
    field.until(lambda: field.log.text().count("app crashed") == 2)
    assert re.findall(r"restart in (\d+) ms", field.log.text()) == ["1000", "2000"]
    assert field.wait("info")[0]["crash"].startswith("OSError: no sensor (app.py:5 in setup <")
    assert "no sensor" in field.wait("log")[0]["text"]
    assert set(field.statuses()) == {"offline"}


def test_the_boot_after_a_crash_tells_the_reason_too(field):
    field.start("assert machine.reset_cause() != machine.PWRON_RESET, 'cold'\nnode.run()")
    field.wait_status("online")
    field.until(lambda: field.json("info")[-1]["next_due_s"] == 60)
    assert field.json("info")[-1]["crash"].startswith("AssertionError: cold")


@pytest.mark.parametrize("early", [False, True], ids=["after its stop", "before its node"])
def test_a_crash_report_sends_no_reading_in_another_form_than_the_apps(field, early):
    app = f"""
        import os
        from mqnode import Node

        boots = len([name for name in os.listdir() if name.startswith("boot-")])
        open("boot-%d" % boots, "w").close()
        assert boots != 1
        node = Node(formatter=lambda reading: "t=%d" % reading["data"])
        if not boots:
            node.telemetry(21)
            node.stop(connect=False)
            node.sleep(1) if {early} else 1 / 0
        node.run()
    """
    field.start(app, prelude="").until(lambda: field.messages("telemetry"))
    assert field.messages("telemetry")[0].text == "t=21"


def test_a_crash_that_cannot_be_handled_still_ends_in_a_reset(field):
    app = """
        if machine.reset_cause() == machine.PWRON_RESET:
            import sys
            sys.modules["mqnode.crash"] = sys  # Its import fails, as it does on a full heap.
            raise MemoryError
        node.run()
    """
    assert field.start(app).wait("info")[0]["reset"] == "reset"


def test_sleep_delivers_says_sleeping_and_fires_no_will(field):
    readings = field.start(SLEEPER).wait("telemetry", 4)
    assert field.statuses()[:6] == ["online", "sleeping"] * 3
    assert len({reading["boot"] for reading in readings}) == len(readings)
    info = [info for info in field.json("info") if "awake_ms" in info][-1]
    assert (info["reset"], info["sleep_ms"], info["next_due_s"]) == ("deep-sleep", 100, 1)
    assert info["awake_ms"].pop("total") == pytest.approx(sum(info["awake_ms"].values()), abs=20)


def test_without_a_network_wakes_keep_their_readings_and_mostly_leave_the_radio_off(field):
    field.board.set_wifi(False)
    field.start(SLEEPER, loop={"awake_budget_s": 1})
    field.until(lambda: field.log.text().count("sleeping for") >= 10)
    back_ms = time.time() * 1000
    field.board.set_wifi(True)
    wakes = field.log.text().split("sleeping for")[:10]
    assert [number for number, log in enumerate(wakes) if "wifi joining" in log] == [0, 1, 3, 6]
    assert "wifi failed" not in "".join(wakes)  # The budget ended each try, not the join's timeout.
    times = [reading["ts"] for reading in field.wait("telemetry", 10)[:10]]
    assert all(later - earlier >= 100 for earlier, later in itertools.pairwise(times))
    assert back_ms - 30_000 < times[0] < times[-1] < back_ms


def test_a_stay_awake_request_holds_until_it_expires(field):
    until_ms = int(time.time() * 1000) + 3000
    field.client.publish(field.topic("awake"), json.dumps({"until": until_ms}), retain=True)
    field.start("node.sleep(60_000)")
    asleep = field.log.wait_for(r"sleeping for \d+")
    assert asleep.time_s * 1000 > until_ms - 200
    field.wait_status("sleeping")


@pytest.mark.parametrize(
    "too_large",
    [
        "if first: node.telemetry('x' * 3000)",
        "node.publish('large', node.boot * 200, 1)",
        "node.state('large', node.boot * 200)",
        "node.telemetry('x' * 3000)",
        "node.state('a', 'x' * 3000); node.state('b', 'x' * 2500)",
        "node.state('a', 'x' * 3000); node.publish('b', 'x' * 3000, 1)",
        "node.publish('a', 'x' * 3000, 1); node.publish('b', 'x' * 3000, 1)",
    ],
    ids=["once", "publish", "state", "reading", "two states", "state and publish", "two publishes"],
)
def test_a_sleeping_node_gets_past_what_the_broker_hangs_up_at(too_large, tmp_path):
    app = f"""
        first = machine.reset_cause() != machine.DEEPSLEEP_RESET
        {too_large}
        node.telemetry("first" if first else "later")
        node.sleep(100)
    """
    with (
        Mosquitto(options={"max_packet_size": 2000}) as broker,
        Field(broker, tmp_path) as field,
    ):
        readings = field.start(app, time={"server": ""}).wait("telemetry", 4)
        field.log.wait_for("which the broker refuses")
    assert [reading["data"] for reading in readings[:4]] == ["first", "later", "later", "later"]


def boots(field):
    return field.log.text().count("INFO  boot ")


def test_soft_reset_restarts_the_app(field):
    app = "node.command('reboot')(lambda _: machine.soft_reset())\nnode.run()"
    field.start(app, loop={"watchdog_s": 2}).wait_status("online")
    field.client.publish(field.topic("set/reboot"), "1")
    field.until(lambda: boots(field) >= 2)


def test_sleep_after_stop_still_sleeps(field):
    field.start("node.after(300, node.stop)\nnode.run()\nnode.sleep(100)")
    field.until(lambda: boots(field) >= 2)


def test_an_error_inside_sleep_does_not_end_at_the_repl(field):
    app = """
        def no_memory(*_):
            raise MemoryError

        node.subscribe = no_memory  # As any allocation within sleep._report.
        node.after(300, lambda: node.sleep(100))
        node.run()
    """
    field.start(app, loop={"watchdog_s": 2})
    field.until(lambda: field.log.text().count("rst:") >= 2)


def test_sleep_does_not_spend_its_budget_on_a_broker_that_stays_open(field):
    app = """
        while not node.online:
            node.step()
        node.link.session.codec.disconnect = bool  # A broker need not hang up (MQTT 3.14.4).
        node.sleep(60_000)
    """
    field.start(app, loop={"awake_budget_s": 20})
    assert field.log.wait_for("sleeping for").uptime_s < 10


def test_not_every_wake_waits_for_a_time_server_that_never_answers(field):
    field.board.time_server.silent = True
    field.start(SLEEPER).wait("telemetry", 4)
    awake_s = [line.uptime_s for line in field.log.lines() if "sleeping for" in line.text]
    assert awake_s[0] > 3 > awake_s[2]


def test_through_a_sleep_qos_1_is_kept_and_qos_0_is_counted(field):
    field.proxy.refuse()
    field.start("""
        for qos in (0, 1):
            node.publish(node.topic("alarm"), repr([qos, machine.reset_cause()]), qos)
        node.sleep(100)
    """)
    field.log.wait_for("dropped 1 publishes")
    field.proxy.heal()
    assert field.wait("alarm")[0] == [1, 1]
    assert field.wait("health")[0]["dropped"] >= 1
