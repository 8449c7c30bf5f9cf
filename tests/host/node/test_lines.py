import subprocess

import pytest

from mqrig.node.lines import LogLine, tracebacks
from mqrig.util import programs


def printed(*frames, error="OSError: 5"):
    places = (f'  File "{file}", line {line}, in f' for file, line in frames)
    return list(map(LogLine.arriving, ["Traceback (most recent call last):", *places, error]))


@pytest.mark.parametrize(
    ("message", "field", "value"),
    [
        ("boot shed, mqnode 0.1.0, reset: deep-sleep", "reset", "deep-sleep"),
        ("app crashed: KeyError: a; b; restart in 1000 ms", "crash", "KeyError: a; b"),
        ("tls failed: no answer; retry in 5 ms", "failed_step", ("tls", "no answer")),
        ("online as shed at hub:1883", "online", True),
    ],
)
def test_only_the_nodes_own_lines_speak_for_it(message, field, value):
    assert getattr(LogLine.arriving(f"  12.345 INFO  {message}"), field) == value
    assert not getattr(LogLine.arriving(message), field)


def test_what_micropython_really_prints(tmp_path):
    (tmp_path / "pump.py").write_text("def start():\n    1 / 0\n")
    (tmp_path / "main.py").write_text("print(end='no line end')\nimport pump\npump.start()\n")
    command = [*programs.micropython(), "main.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    (found,) = tracebacks(map(LogLine.arriving, (run.stdout + run.stderr).splitlines()))
    assert str(found).startswith("ZeroDivisionError: divide by zero at ")
    assert found.place.endswith("pump.py:2, called from main.py:3")


def test_the_launcher_and_the_tap_are_not_the_apps_place():
    outer = [("main.py", 9), ("mqstart.py", 30), ("/mqrig/app-0a1b2c3d/main.py", 17)]
    (found,) = tracebacks(printed(*outer, ("umqtt/simple.py", 178), ("mqmarks.py", 4)))
    assert found.frames == [("umqtt/simple.py", 178), ("main.py", 17)]


def test_ctrl_c_counts_only_when_asked_for_and_a_cut_traceback_never():
    lines = printed(("main.py", 3), error="KeyboardInterrupt: ")
    assert tracebacks(lines) == tracebacks(printed(error="ets Jun  8 2016 00:22:57")) == []
    assert str(*tracebacks(lines, interrupts=True)) == "KeyboardInterrupt at main.py:3"
