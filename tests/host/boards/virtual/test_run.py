"""`mqrig run`, with the real firmware and a real broker."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from mqrig.bench.virtual_run import VirtualRun, run_virtually
from mqrig.boards.log import BoardLog
from mqrig.boards.virtual.kept_flash import open_flash
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.errors import RigError, UsageError
from mqrig.mqtt.client import Client
from support.virtual import until

SENSOR = """
import os
from mqnode import Node
node = Node()
count = 0

@node.every(50)
def sample():
    global count
    node.telemetry({"n": count})
    count += 1
    if count == 60:
        print("sampled")

node.run()
"""
COUNTER = """
with open("runs", "a") as file:
    file.write("x")
print("run", len(open("runs").read()))
"""


@pytest.fixture(autouse=True)
def own_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.fixture
def mosquitto():
    with Mosquitto() as broker:
        yield broker


@pytest.fixture
def run():
    """Starts the command in a process group of its own, with its stdout in `.log`."""
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "mqrig", "run", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
        process.log = BoardLog()
        reader = threading.Thread(target=lambda: list(map(process.log.feed, process.stdout)))
        reader.start()
        started.append((process, reader))
        return process

    yield start
    for process, reader in started:
        process.kill()
        process.wait()
        reader.join()
        process.stdout.close()


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def settings(folder, url, more=""):
    return write(folder / "node.toml", f'id = "greenhouse"\n[broker]\nurl = "{url}"\n{more}')


def output(app, config=None, **options):
    with run_virtually(app, config, **options) as rehearsal:
        lines = [*rehearsal.follow(until=lambda: False), *rehearsal.stop()]
    return [line.text for line in lines if not line.text.startswith(("rst:", "mqrig: "))]


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [child for each in lists for child in each.read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes() != b""
    except OSError:
        return False


def test_an_app_imports_a_folder_of_modules_and_is_told_of_a_file_that_stayed(tmp_path, caplog):
    main = """
import os
for name in os.listdir("tasks"):
    __import__("tasks." + name[:-3])
try:
    open("".join(reversed("txt.seton")))
except OSError:
    print("no notes")
"""
    write(tmp_path / "app/main.py", main)
    write(tmp_path / "app/notes.txt", "")
    write(tmp_path / "app/tasks/blink.py", "print('blinks')")
    with caplog.at_level("INFO", "mqrig"):
        assert output(tmp_path / "app")[:2] == ["blinks", "no notes"]
    assert "as in FILES = ['notes.txt']" in caplog.text


def test_readings_outlast_a_power_cut_and_sigint_stops_in_good_order(tmp_path, mosquitto, run):
    app = write(tmp_path / "app.py", SENSOR)
    config = settings(tmp_path, mosquitto.address, "[outbox]\nflush_s = 1")
    mosquitto.stop()
    first = run(app, "--config", config)
    first.log.wait_for("^sampled", 60)
    (board,) = children(first.pid)
    os.killpg(first.pid, signal.SIGKILL)
    until(lambda: not is_running(board))

    mosquitto.start()
    with Client(mosquitto.address) as client:
        received = []
        client.listen("devices/greenhouse/#", received.append)
        second = run(app, "--config", config)

        def boots_that_began():
            readings = [json.loads(each.payload) for each in received if "telem" in each.topic]
            return {reading["boot"] for reading in readings if reading["seq"] == 0}

        until(lambda: len(boots_that_began()) == 2, 60)
        second.send_signal(signal.SIGINT)
        os.killpg(second.pid, signal.SIGINT)
        assert second.wait(60) == 0
        second.log.wait_for("INFO +stopped")
        until(lambda: b"offline" in [each.payload for each in received])
    until(lambda: "Client greenhouse disconnected" in mosquitto.log())


def test_a_power_cut_leaves_no_process_and_the_next_run_removes_its_files(
    tmp_path, monkeypatch, run
):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    process = run(write(tmp_path / "app.py", SENSOR))
    process.log.wait_for("online as", 60)
    started = children(process.pid)
    assert len(started) == 2
    os.killpg(process.pid, signal.SIGKILL)
    until(lambda: not any(map(is_running, started)))
    assert list(scratch.iterdir())
    assert run(write(tmp_path / "app.py", COUNTER)).wait(60) == 0
    assert not list(scratch.iterdir())


def test_a_node_that_crashes_at_start_ends_the_run_with_exit_code_1(run, tmp_path):
    app = write(tmp_path / "app.py", "from mqnode import Node\nnode = Node()\n1 / 0")
    assert run("--app", app, "--flash", tmp_path / "flash").wait(60) == 1


def test_lines_that_come_too_fast_to_show_are_counted(caplog):
    board = SimpleNamespace(log=BoardLog(max_lines=2), app_failed=None)
    board.parts = SimpleNamespace(made_up=list)
    board.log.feed(b"1\n2\n3\n4\n5\n")
    assert next(VirtualRun(board, None).follow(until=lambda: False)).text == "4"
    assert "Skipped 3 lines" in caplog.text


def test_a_broker_off_this_machine_is_replaced_by_a_private_one(tmp_path, caplog):
    caplog.set_level("INFO")
    config = settings(tmp_path, "mqtts://broker.invalid", '[wifi]\nssid = "gewächshaus"')
    with run_virtually(write(tmp_path / "app.py", SENSOR), config) as rehearsal:
        online = rehearsal.board.log.wait_for(r"online as greenhouse at 127\.0\.0\.1:")
    port = online.message.rpartition(":")[2].split()[0]
    assert f"so the node uses port {port}" in caplog.text
    assert "Using a private broker, not the settings' mqtts://broker.invalid" in caplog.text


def test_on_a_named_broker_it_has_an_alias_and_leaves_nothing(tmp_path, mosquitto):
    app, config = write(tmp_path / "app.py", SENSOR), settings(tmp_path, "mqtt://live.invalid")
    with Client(mosquitto.address) as client:
        topics = {}
        client.listen("#", lambda message: topics.update({message.topic: message.payload}))
        with run_virtually(app, config, broker=str(mosquitto.address)):
            status = until(lambda: [each for each in list(topics) if each.endswith("/status")])[0]
        until(lambda: topics[status] == b"")
    assert status.startswith("devices/greenhouse-virtual-")
    assert not [each for each in topics if each.startswith("devices/greenhouse/")]


def test_each_node_of_each_project_keeps_its_own_flash(tmp_path, mosquitto):
    app = write(tmp_path / "app.py", COUNTER)
    ours, theirs = (settings(tmp_path / name, mosquitto.address) for name in ("ours", "theirs"))
    assert output(app, ours) == ["run 1"]
    assert output(write(tmp_path / "renamed.py", COUNTER), ours) == ["run 2"]
    assert output(app, theirs) == ["run 1"]
    assert output(app, ours, node_id="shed") == ["run 1"]
    assert output(app, ours, flash=tmp_path / "named") == ["run 1"]
    assert output(app, ours, blank=True) == ["run 1"]
    assert output(app, theirs) == ["run 2"]


def test_a_flash_serves_one_run_and_keeps_its_mac(tmp_path):
    with open_flash(tmp_path / "a") as first, open_flash(tmp_path / "b") as other:
        write(first.files / "outbox", "reading")
        with pytest.raises(RigError, match="running already"), open_flash(tmp_path / "a", True):
            pass
    with open_flash(tmp_path / "a") as again:
        assert again.unique_id == first.unique_id != other.unique_id
        assert (again.files / "outbox").read_text() == "reading"


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("files", "mine", "holds other files"),
        ("virtual-board.json", '{"format": 2}', "newer mqrig"),
        ("virtual-board.json", "[", "damaged"),
    ],
)
def test_a_folder_that_is_not_a_flash_is_left_alone(tmp_path, name, content, complaint):
    file = write(tmp_path / "folder" / name, content)
    with pytest.raises(UsageError, match=complaint), open_flash(file.parent, blank=True):
        pass
    assert file.read_text() == content


PINS = """
import ds18x20, machine, onewire, time
buses = [ds18x20.DS18X20(onewire.OneWire(machine.Pin(pin))) for pin in (4, 5)]
for bus in buses:
    bus.convert_temp()
time.sleep_ms(760)
print("read", [[bus.read_temp(rom) for rom in bus.scan()] for bus in buses], end=" ")
print(machine.Pin(6, machine.Pin.IN).value(), machine.ADC(3).read_uv() // 1000)
"""


def test_sensors_levels_and_voltages_are_wired_to_any_pins(tmp_path, run):
    wires = ["4=ds18b20:-18.5", "4=DS18B20", "5 = ds18b20:3", "6=high", "3=1.2V"]
    process = run(write(tmp_path / "app.py", PINS), *(f"--wire={each}" for each in wires))
    assert process.log.wait_for("^read", 60).text == "read [[-18.5, 20.0], [3.0]] 1 1200"


def test_with_nothing_wired_each_bus_gets_a_sensor(tmp_path):
    assert output(write(tmp_path / "app.py", PINS))[0].startswith("read [[20.0], [20.0]] ")
