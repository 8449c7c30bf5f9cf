"""The plugin as a user's own project meets it."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from mqrig.brokers.mosquitto import Mosquitto
from mqrig.mqtt.client import Client
from mqrig.plugin import options

APP = """
from machine import Pin
from mqnode import Node

node = Node()
pump = Pin(4, Pin.OUT)
node.state("button", Pin(5, Pin.IN).value())

@node.command("pump")
def switch(payload):
    pump.value(payload == b"on")
    print("pump is", payload.decode())
    node.state("pump", payload.decode())

node.run()
"""


@pytest.fixture
def project(pytester):
    pytester.makepyfile(main=APP)
    return pytester


def run(project, tests, *arguments):
    """In this process, which spares a second of imports."""
    project.makepyfile(test_app=tests)
    return project.runpytest_inprocess("-rs", "--junitxml=junit.xml", *arguments)


def junit(project):
    return ElementTree.parse(project.path / "junit.xml")


def test_waits_read_in_order_and_never_pass_on_old_news(project):
    tests = """
        import pytest, time

        def test_each_message_and_line_counts_once(rig):
            for word in ("on", "off"):
                rig.command("pump", word)
            assert [rig.wait_for_state("pump"), rig.wait_for_state("pump")] == ["on", "off"]
            assert rig.wait_for_log("pump is").text == "pump is on"
            assert rig.wait_for_log("pump is").text == "pump is off"
            with pytest.raises(TimeoutError, match="no 'on' on state/pump.*latest there.*off"):
                rig.wait_for_state("pump", "on", timeout_s=0.05)
            with pytest.raises(TimeoutError, match="pump is"):
                rig.wait_for_log("pump is", timeout_s=0.05)
            assert len(rig.messages("state/pump")) == 2

        def test_a_fault_skips_what_came_before(rig):
            rig.command("pump", {"speed": 3})
            rig.wait_for_message("state/+", lambda each: "speed" in each.text)
            rig.board.log.wait_for("online as")
            while not any(each.json()["ts"] for each in rig.messages("info")):  # The last to come.
                time.sleep(0.01)
            rig.cut_power()
            with pytest.raises(TimeoutError):
                rig.wait_for_message("info", timeout_s=0.05)
            with pytest.raises(TimeoutError):
                rig.wait_for_log("online as", timeout_s=0.05)
            rig.wait_for_status("offline")

        def test_so_does_a_fault_of_the_proxy_but_not_its_end(rig):
            def switch_unread(word):
                rig.command("pump", word)
                rig.wait_for_state("pump", word)

            switch_unread("old")
            rig.proxy.delay(1)
            switch_unread("new")
            rig.proxy.heal()
            assert rig.wait_for_log("pump is new|online as").text == "pump is new"
    """
    run(project, tests).assert_outcomes(passed=3)


def test_each_test_starts_clean_whatever_the_last_one_left(project):
    project.makepyfile(other="NAME = 'unchanged'" + APP.replace('"button"', "NAME"))
    tests = """
        import pytest

        def test_make_a_mess(rig):
            rig.command("pump", "on")
            rig.wait_for_state("pump", "on")
            assert rig.board.pin(4).level == 1
            rig.proxy.silence()
            rig.board.set_wifi(False)
            rig.broker.private.stop()

        def test_leave_something_retained(rig):
            assert rig.board.pin(4).level == 0
            rig.command("pump", "on")
            rig.wait_for_state("pump", "on")

        @pytest.mark.mqrig(tls=True, broker={"keepalive_s": 7})
        @pytest.mark.mqrig("other.py", constants={"NAME": "other"})
        def test_the_marker(rig):
            assert rig.retained("state/pump") is None
            assert rig.wait_for_state("other") == 0
            info = rig.wait_for_message("info").json()
            assert info["keepalive_s"] == 7 and "tls" in info["connect_ms"]
            assert "pump is" not in rig.log

        def test_board_and_broker_alone(board, broker):
            board.log.wait_for("online as")
            assert broker.address.is_loopback

        class TestWiredBeforeBoot:
            @pytest.fixture
            def board(self, board):
                board.pin(5).drive(1)
                return board

            def test_button(self, rig):
                assert rig.wait_for_state("button") == 1
    """
    project.makeconftest("from mqrig.plugin.rig import Rig  # As for a type hint.")
    project.makepyfile(test_app=tests)
    result = project.runpytest_subprocess()
    result.assert_outcomes(passed=5, warnings=0)
    result.stdout.fnmatch_lines([f"mqrig: {project.path} on the virtual board"])


def test_budgets_figures_and_the_serial_log_reach_the_terminal_and_junit_from_a_worker(project):
    tests = """
        def test_within(rig):
            rig.measure("rtt_ms.p95<30000", samples=20, connects=1, skip_s=0).save("result.json")

        def test_over(rig):
            rig.command("pump", "<on>")
            rig.proxy.delay(5)
            rig.measure("rtt_ms.p50<10", "rtt_ms.p99<30000", samples=10, connects=1, skip_s=0)

        def test_misspelt(rig):
            rig.measure("rt_ms.p50<10")
    """
    result = run(project, tests, "-n1")
    result.assert_outcomes(passed=1, failed=2, warnings=0)
    result.stdout.no_fnmatch_line("*budgets.py*")
    result.stdout.fnmatch_lines(
        [
            "*rtt_ms.p50<10 failed: * ms",
            "*rtt_ms.p99<30000 failed: too few samples*",
            "*- Serial log -*",
            "pump is <on>",
            "*did you mean rtt_ms?",
            "*= mqrig figures =*",
            "*virtual board*min*p50*",
            "*rtt_ms * 20 * 0",
        ]
    )
    report = junit(project)
    within = report.find(".//testcase[@name='test_within']")
    figures = {each.get("name"): each.get("value") for each in within.iter("property")}
    assert float(figures["mqrig.rtt_ms.p95"]) >= float(figures["mqrig.rtt_ms.p50"]) > 0
    assert (figures["mqrig.board.kind"], figures["mqrig.broker.kind"]) == ("virtual", "mosquitto")
    assert "pump is <on>" in report.find(".//failure").text


def test_an_app_that_crashes_is_an_error_with_its_log(project):
    project.makepyfile(main="import mqnode\nraise ValueError('no sensor')")
    result = run(project, "def test_it(rig): pass")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["mqrig: the app crashed: ValueError: no sensor*", "*Serial log*"])


def test_an_app_that_crashes_while_measured_fails_whatever_the_budgets(project):
    loop = """
import time
node.subscribe("devices/+/probe/in/control", lambda *_: probed.append(True))
probed = []
while node.running and not probed:
    node.step()
    time.sleep_ms(1)
raise ValueError("no sensor")
"""
    project.makepyfile(main=APP.replace("node.run()", loop))
    result = run(project, "def test_it(rig): rig.measure(samples=5, connects=2, skip_s=0)")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E * crashed during the run: ValueError: no sensor*"])


def test_a_chosen_prefix_is_used_on_an_outside_broker_whose_rules_demand_it(project):
    tests = "def test_it(rig): assert rig.topic('status').startswith('lab/ci/mqrig-')"
    with Mosquitto(acl="topic readwrite lab/ci/#\n") as broker:
        result = run(project, tests, f"--mqrig-broker={broker.address}", "--mqrig-prefix=lab/ci")
    result.assert_outcomes(passed=1)


def test_an_outside_broker_is_not_restarted_and_is_left_clean(project, monkeypatch):
    project.makefile(".toml", node='id = "greenhouse"')
    tests = """
        def test_under_another_name(rig):
            assert "greenhouse" not in rig.topic("") and not rig.topic("").startswith("devices")
            rig.publish("set/pump", "on", retain=True)
            rig.wait_for_state("pump", "on")

        def test_restart(rig):
            rig.restart_broker()

        import pytest
        @pytest.mark.mqrig(tls=True)
        def test_with_tls(rig):
            pass
    """
    with Mosquitto(login=True) as broker:
        address = broker.address
        url = f"mqtt://{address.username}:{address.password}@{address.host}:{address.port}"
        monkeypatch.setenv("MQRIG_BROKER", url)
        result = run(project, tests)
        with Client(address) as client:
            inbox = client.subscribe("#")
            client.publish("end")
            assert inbox.wait().topic == "end"
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["SKIPPED*test_app.py:*is not ours to restart"])
    assert "not ours" in junit(project).find(".//skipped").get("message")
    assert address.password not in result.stdout.str() + (project.path / "junit.xml").read_text()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--mqrig-config=bad.toml", "*bad.toml: prefx: unknown key; did you mean prefix?*"),
        ("--mqrig-broker=localhost", "*whether to use TLS*"),
        ("--mqrig-app=gone.py", "*gone.py*"),
    ],
)
def test_bad_usage_is_one_line_and_exit_code_2(project, argument, message):
    project.makefile(".toml", bad='prefx = "a"')
    result = run(project, "def test_one(rig): pass\ndef test_two(rig): pass", argument)
    assert result.ret == 2
    result.stdout.fnmatch_lines([message])
    result.stdout.no_fnmatch_line("*Traceback*")


def test_one_board_is_not_shared_between_workers(project):
    result = run(project, "def test_it(rig): pass", "--mqrig-port=loop://", "-n2")
    assert result.ret == 2
    result.stdout.fnmatch_lines(["mqrig: one board cannot serve several workers; leave out -n"])


@pytest.mark.parametrize("in_variable", [False, True])
def test_a_port_after_a_space_is_not_taken_for_the_projects_root(project, monkeypatch, in_variable):
    project.makeini("[pytest]\nmqrig_app = main.py\nfilterwarnings = error")
    project.makeconftest("import pytest\nown = pytest.fixture(lambda: 1, name='own')")
    project.makepyfile(
        test_app=f"""
        def test_it(pytestconfig, own):
            assert pytestconfig.getini("mqrig_app") == "main.py"
            assert pytestconfig.getoption("mqrig_port") == {os.devnull!r}
        """
    )
    words = ["--mqrig-port", os.devnull]
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(words * in_variable))
    result = project.runpytest_inprocess(*words * (not in_variable))
    result.assert_outcomes(passed=1)
    assert result.stdout.str().count("test session starts") == 1


def test_command_line_beats_environment_beats_settings_beats_main_py(project, monkeypatch):
    def app(*arguments):
        return options.read(project.parseconfig(*arguments)).app.relative_to(project.path)

    assert app() == Path()
    project.makeini("[pytest]\nmqrig_app = from_settings.py")
    assert app() == Path("from_settings.py")
    monkeypatch.setenv("MQRIG_APP", "from_environment.py")
    assert app() == Path("from_environment.py")
    assert app("--mqrig-app=given.py") == Path("given.py")


def test_the_apps_own_settings_beat_this_folders(project):
    project.makefile(".toml", node="", **{"shed/node": ""})
    chosen = options.read(project.parseconfig("--mqrig-app=shed"))
    assert chosen.config == project.path / "shed/node.toml"


def test_other_projects_pay_nothing_for_the_plugin(project):
    project.makepyfile(
        test_plain="""
        import sys

        def test_plain(pytestconfig, request):
            request.node.user_properties += ["not a pair", (1, 2)]
            assert pytestconfig.pluginmanager.has_plugin("mqrig")
            assert not {"numpy", "paho", "pydantic", "mqrig.bench.bench"} & set(sys.modules)
        """
    )
    result = project.runpytest_subprocess("-p", "no:hypothesispytest", timeout=150)
    result.assert_outcomes(passed=1)
    assert result.ret == 0
    result.stdout.no_fnmatch_line("*mqrig:*")


def test_our_own_tests_ignore_a_developers_settings(tmp_path):
    (tmp_path / "node.toml").write_text("not = settings")
    test = Path(__file__).parents[2] / "hil" / "test_life_cycle.py"
    variables = {"MQRIG_PORT": str(tmp_path / "no-port"), "MQRIG_BROKER": "no-url"}
    command = [sys.executable, "-m", "pytest", f"{test}::test_online_is_retained"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def test_the_rig_uses_tls_when_the_settings_do(project):
    project.makefile(".toml", node='[broker]\nurl = "mqtts://broker.invalid"')
    tests = """
        def test_tls(rig):
            assert "tls" in rig.wait_for_message("info").json()["connect_ms"]
    """
    run(project, tests).assert_outcomes(passed=1)


def test_the_marker_sets_app_settings_and_picks_or_gives_a_devices_section(project):
    project.makepyfile(
        shown="""
        from mqnode import Node
        node = Node()
        node.state("seen", [node.config, node.settings["loop"]["health_s"]])
        node.run()
        """
    )
    settings = """
        [app]
        a = 1
        b = 1
        [devices.shed]
        app.b = 2
        loop.health_s = 7
        broker.client_id = "the-live-shed"
    """
    project.makefile(".toml", node=settings)
    tests = """
        import pytest
        from mqrig.errors import UsageError

        pytestmark = pytest.mark.mqrig(app="shown.py")

        @pytest.mark.mqrig(device="shed", app={"c": 3})
        def test_it(rig):
            assert rig.wait_for_state("seen") == [{"a": 1, "b": 2, "c": 3}, 7]
            rig.start("shown.py", devices={"barn": {"app": {"a": 4}, "loop": {"health_s": 9}}})
            rig.wait_for_state("seen", [{"a": 4, "b": 1}, 9])
            rig.start("shown.py")
            rig.wait_for_state("seen", [{"a": 1, "b": 1}, 60])
            assert "the-live-shed" not in rig.broker.private.log()
            for wrong, message in [
                ({"device": "shde"}, "device= takes .*: shed"),
                ({"devices": ["shed"]}, "give each its section"),
                ({"devices": {"shed": {"lop": {}}}}, "lop: unknown key"),
                ({"device": "shed", "loop": 5}, "loop: "),
                ({"app": {"a": float("nan")}}, "app: a board has no"),
            ]:
                with pytest.raises(UsageError, match=message):
                    rig.start("shown.py", **wrong)
    """
    run(project, tests).assert_outcomes(passed=1)
