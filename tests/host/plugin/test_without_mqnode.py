"""`mqrig init` and the `rig` fixture in a project that does not use mqnode."""

from xml.etree import ElementTree

from mqrig.project.starter import write_project
from support.plain_apps import polling, umqtt_app

TESTS = """
import pytest

def test_topics_are_the_apps_own(rig):
    rig.publish("shed/ping", "hello")
    assert rig.wait_for_message("shed/pong").text == "hello"
    assert [each.topic for each in rig.messages()] == ["shed/ping", "shed/pong"]
    rig.publish("shed/left", "behind", retain=True)

def test_nothing_retained_is_left_over(rig):
    assert rig.retained("shed/left") is None

def test_a_stall_breaks_a_budget(rig):
    rig.stall(80, every_ms=200)
    with pytest.raises(pytest.fail.Exception, match="stall holds the loop"):
        rig.measure("loop_delay_ms.max<70", samples=20, connects=1, skip_s=2)

@pytest.mark.parametrize("fault", ["drop_link", "drop_wifi"])
def test_a_crash_is_named(rig, fault):
    getattr(rig, fault)()
    rig.wait_for_status("offline")
    with pytest.raises(TimeoutError, match="crashed with OSError"):
        rig.wait_for_status("online")

def test_mqnodes_calls_say_what_to_use(rig):
    with pytest.raises(Exception, match="use rig.publish"):
        rig.command("pump", "on")
"""


def test_init_adds_tests_that_pass_and_the_rig_drives_the_app(pytester, monkeypatch):
    folder = umqtt_app(pytester.path, "while True:\n    client.wait_msg()")  # Quick to skip.
    polls = umqtt_app(pytester.mkdir("other"), polling(5))
    written = write_project(folder)
    assert (written["main.py"], written["test_app.py"]) == (False, True)
    (folder / "test_more.py").write_text(f"{TESTS}\npytestmark = pytest.mark.mqrig({str(polls)!r})")
    monkeypatch.chdir(folder)
    result = pytester.runpytest_inprocess("--junitxml=junit.xml")
    result.assert_outcomes(passed=8)
    result.stdout.fnmatch_lines(["*= mqrig figures =*", "*virtual board*min*p50*"])
    suite = ElementTree.parse(folder / "junit.xml").find("*/properties")
    assert suite.find("property[@name='mqrig.board.kind']").get("value") == "virtual"


def test_init_gives_a_project_with_only_a_boot_file_no_main(tmp_path):
    (tmp_path / "boot.py").write_text("import time\n")
    write_project(tmp_path)
    assert not (tmp_path / "main.py").exists()
    assert "led to a private broker" in (tmp_path / "test_app.py").read_text()
