"""The pages for newcomers are true: the tutorial runs, and the index and messages are current."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from mqrig.bench.virtual_run import run_virtually
from mqrig.boards.virtual import VirtualBoard
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.mqtt.client import Client
from mqrig.util import paths
from support.commands import mqrig  # noqa: F401

ROOT = Path(__file__).parents[2]
# The same commands, without their waits.
QUICKER = {
    "measure": "--samples 5 --connects 1 --skip 60",
    "watch": "--listen-s 0",
    "update": "--trial 0",
}


def page(name):
    return (ROOT / "docs" / name).read_text()


def blocks(name):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page(name), re.MULTILINE | re.DOTALL)


def run_until_online():
    command = [sys.executable, "-m", "mqrig", "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("online as" in line for line in process.stdout)
        finally:
            process.terminate()
        assert "ERROR" not in process.stdout.read()
    assert process.returncode == 0


def save(language, code, url):
    app = Path("main.py")
    if language == "toml":
        Path("node.toml").write_text(code.replace("mqtt://192.168.1.10", url))
    elif code.startswith("def test_"):
        Path("test_app.py").write_text(code)
    elif "node.run()" in code:
        app.write_text(code.replace("5_000", "100"))
    else:
        app.write_text(app.read_text().replace("node.run()", code + "node.run()"))


def test_the_tutorial_leads_to_a_chart_a_test_and_an_update(mqrig, monkeypatch):  # noqa: F811
    def type_in(line):
        line = line.replace("--duration-s 60", "--duration-s 1")
        match shlex.split(line.replace("/dev/ttyUSB0", board.port)):
            case ["cd", folder]:
                monkeypatch.chdir(folder)
            case ["pytest", *options]:
                # The board reaches no broker but the one that it was told of.
                own = [f"--mqrig-broker={broker.address}"] if options else []
                command = [sys.executable, "-m", "pytest", *options, *own]
                assert " 1 passed" in subprocess.run(command, capture_output=True, text=True).stdout
            case ["mqrig", "run"]:
                run_until_online()
            case ["mqrig", name, *options]:
                port = ["--port", board.port] if name in ("doctor", "flash") else []
                run = mqrig(name, *options, *port, *QUICKER.get(name, "").split())
                assert run.code == 0, run
                at_home.update(re.findall(r"[\w.]+", "".join(re.findall("them: (.*)", run.err))))
                said[name] = run.out
            case _:
                pytest.fail(f"cannot type {line}")

    said, at_home = {}, set()
    with Mosquitto() as broker, VirtualBoard() as board:
        board.allow(broker.address.host, broker.address.port)
        board.restore_power()
        for language, code in blocks("start/tutorial.md"):
            if language == "sh":
                for line in code.splitlines():
                    type_in(line)
            elif language != "console":  # That one installs the system's broker.
                save(language, code, str(broker.address))
        with Client(broker.address) as client:
            answers = client.subscribe("devices/shed/state/hello")
            client.publish("devices/shed/set/hello", b"?")
            assert answers.wait().json()["value"] == "from the new version"
    assert re.search(r"shed\s+online", said["watch"])
    assert "signal_dbm" in Path("chart.html").read_text()
    assert Path("report.html").exists()
    assert {"chart.html", "report.html", "shed.db", "test_app.py"} <= at_home


@pytest.mark.parametrize("version", [0, 2], ids=["umqtt", "mqnode"])
def test_the_moved_device_keeps_its_topics(tmp_path, version):
    shown = blocks("start/moving-from-umqtt.md")
    app, config = tmp_path / "main.py", tmp_path / "node.toml"
    app.write_text([code for language, code in shown if language == "python"][version])
    with Mosquitto() as broker, Client(broker.address) as client:
        config.write_text(f'broker.url = "{broker.address}"\n' + dict(shown)["toml"])
        readings = client.subscribe("shed/climate")
        with run_virtually(app, config, flash=tmp_path / ".flash") as run:
            assert readings.wait().json().keys() - {"ts"} == {"temp_c"}
            client.publish("shed/set/fan", b"on")
            run.board.pin(4).wait_for(1)


def test_the_index_says_what_help_says(mqrig):  # noqa: F811
    listed = re.findall(
        r"^\| \[`(\w+)`\]\(.*?\) \| (.*) \|$", page("reference/commands.md"), re.MULTILINE
    )
    text = re.sub(r"\n {4,}", " ", mqrig("--help").out)
    assert listed == re.findall(r"^  (\w+)  +(.*)", text, re.MULTILINE)
    assert len(listed) > 10


def test_every_line_in_troubleshooting_is_in_the_source():
    texts = [path.read_text("utf-8") for path in (ROOT / "host").rglob("*.toml")]
    for path in [*(ROOT / "host").rglob("*.py"), *paths.FIRMWARE.rglob("*.py")]:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {each.value for each in nodes if isinstance(each, ast.Expr)}
        constants = (each for each in nodes if isinstance(each, ast.Constant))
        texts += [str(each.value) for each in constants if each not in docstrings]
    rows = re.findall(r"^\| (?!You see)(.*?) \|", page("how-to/troubleshoot.md"), re.MULTILINE)
    assert len(rows) > 20
    assert [row for row in rows if not any(row.strip("`") in text for text in texts)] == []
