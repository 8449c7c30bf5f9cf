"""An update's way onto a node, and its trial."""

import json
from dataclasses import replace

import pytest

from mqrig.boards.deploy.files import BoardFiles
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.fleet.update.channel import Channel
from mqrig.fleet.update.fleet import Fleet
from mqrig.fleet.update.job import RolledBack
from mqrig.project import bundle
from support.commands import mqrig  # noqa: F401
from support.provision import tree, write
from support.updating import FILLS, KEEPS, QUICK, Site, runs, said, stored, until

SLEEPER = "node.after(0, lambda: node.sleep(300))"
HANG = "import time\nwhile True: time.sleep(60)"
SECOND_NODE = "node.stop(connect=False); node = Node()"


def test_only_what_changed_is_sent_and_no_password_can_be_read(site):
    board, everything = site.node(), site.client.subscribe("#")
    old = site.info()["version"]
    site.write(2)
    outcome = site.update()["a"]
    assert "helper.mpy" in outcome.text
    assert "unchanged.mpy" not in outcome.text
    assert runs(board) == ["1 1 1 1", "2 2 2 2"]
    until(lambda: "update" not in site.info())
    assert old != site.info()["version"] in outcome.text
    assert len({name.split("/")[1] for name in stored(board) if "/app-" in name}) == 1
    assert not [each for each in everything.drain() if b"secret" in each.payload]

    before = stored(board)
    assert site.update()["a"].text.endswith("already")
    assert stored(board) == before


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            {"code": "1 / 0"},
            "it crashed: ZeroDivisionError: divide by zero (main.py:5 in <module>)",
        ),
        ({"code": "node.after(0, lambda: {}[7])"}, "it raised an exception: <lambda> failed: KeyE"),
        ({"code": "import machine; machine.reset()"}, "the board was reset"),
        ({"code": "import sys; sys.exit()"}, "it crashed: SystemExit"),
        ({"code": "node.run = lambda: None"}, "the app ended"),
        ({"code": HANG, "more": "loop.watchdog_s = 0"}, "it hung"),
        ({"code": f"node.stop(connect=False)\n{HANG}"}, "it hung"),
        ({"url": "mqtt://127.0.0.1:1", "code": SECOND_NODE}, "it did not come online: tcp failed"),
        ({"url": "mqtt://127.0.0.1:1"}, "it did not come online: tcp failed"),
        ({"url": "mqtt://127.0.0.1:1", "code": SLEEPER}, "it did not come online"),
    ],
    ids=[
        "crash",
        "failing task",
        "reset",
        "exit",
        "end",
        "hang",
        "hang after a stop",
        "second node",
        "no broker",
        "sleeps without a broker",
    ],
)
def test_a_bad_version_rolls_back_and_says_why(site, change, reason):
    board = site.node()
    old = site.info()["version"]
    site.write(2, **change)
    waits = "hung" in reason or "tcp" in reason
    outcome = site.update(terms=replace(QUICK, grace_s=1 if waits else 30, trial_s=5))["a"]
    assert isinstance(outcome.error, RolledBack)
    assert reason in outcome.text
    assert runs(board) == ["1 1 1 1", "2 2 2 2", "1 1 1 1"]
    info = site.info()
    assert (info["version"], info["update"]["state"]) == (old, "rolled back")
    assert reason in info["update"]["reason"]


def test_no_unsigned_message_fails_a_trial(site):
    code = """
import machine
from mqnode.relay import Relay
pump = Relay(node, "pump", 4, max_on_ms=600_000, rest_ms=1)
node.on_connect(lambda: node.publish(node.topic("set/pump"), "of"))
node.command("reboot")(lambda _: machine.reset())
node.subscribe("config", lambda *message: int(message[1]))
node.on_connect(lambda: node.publish(node.topic("set/reboot"), "1"))
"""
    board = site.node()
    site.client.publish("config", "no number", retain=True)
    site.write(2, code)
    assert not site.update()["a"].error
    until(lambda: said(board, "passed its trial"))
    assert said(board, "failed: ValueError")
    assert said(board, "did not switch pump")  # So the relay got its command.
    assert said(board, "dropped the command reboot: an update is on trial")


def test_a_node_stays_at_another_broker_only_if_the_command_finds_it_there(site, monkeypatch):
    with Mosquitto() as other:
        board = site.node()
        board.allow(other.address.host, other.address.port)
        site.write(2, url=other.address)
        with monkeypatch.context() as patch:
            look_at = Channel.look_at
            patch.setattr(Channel, "look_at", lambda own, *at: own.places or look_at(own, *at))
            lost = site.update(terms=replace(QUICK, grace_s=2))["a"]
        assert "had no word from `mqrig update`" in lost.text
        assert not site.update()["a"].error
        assert str(other.address.port) in said(board, "online as")[-1]


def test_readings_and_set_points_survive_both_ways(site):
    site.write(1, KEEPS)
    board, readings = site.node(), site.client.subscribe("devices/a/telemetry")
    site.client.publish("devices/a/set/limit", "42")
    site.client.subscribe("devices/a/state/limit").wait(lambda m: m.json()["value"] == 42)
    site.write(2, KEEPS + "1 / 0")  # Its last reading is made offline.
    assert site.update()["a"].error
    readings.wait(lambda message: message.json()["data"] == {"last_of": 2})
    site.write(3, KEEPS)
    assert not site.update()["a"].error
    assert [float(line.split()[1]) for line in said(board, "limit ")] == [30, 42, 42, 42]


@pytest.mark.parametrize("code", [SLEEPER, "1 / 0"], ids=["sleeps", "crashes at each start"])
def test_a_node_that_is_mostly_away_takes_it_when_it_is_next_there(site, code):
    site.write(1, code)
    board = site.node()
    until(lambda: said(board, "sleeping for") or said(board, "stopped"))
    site.write(2, SLEEPER)
    assert not site.update(terms=replace(QUICK, trial_s=3600))["a"].error
    until(lambda: runs(board).count("2 2 2 2") > 1)
    assert site.client.subscribe("devices/a/update/in").poll(0.1) is None


def test_a_node_that_has_the_version_and_crashes_does_not_run_it(site):
    site.write(1, "1 / 0")
    board = site.node()
    until(lambda: said(board, "stopped"))
    outcome = site.update()["a"]
    assert outcome.error
    assert "already, but has just crashed with ZeroDivisionError" in outcome.text


def test_a_transfer_resumes_after_a_power_cut_while_readings_flow(site, monkeypatch):
    site.write(1, "node.every(5)(lambda: node.telemetry(0, qos=0))")
    board, readings = site.node(), site.client.subscribe("devices/a/telemetry")
    site.write(2, padding=40_000)
    ask, offsets = Channel.ask, []

    def cut_halfway(channel, *words, data=b""):
        if b"2" * 100 in data:
            offsets.append(words[2])
            readings.drain()
            readings.wait()
            if len(offsets) == 20:
                board.cut_power()
                board.restore_power()
        return ask(channel, *words, data=data)

    monkeypatch.setattr(Channel, "ask", cut_halfway)
    assert not site.update()["a"].error
    assert offsets[20] >= offsets[19] - 4096
    assert runs(board) == ["1 1 1 1", "1 1 1 1", "2 2 2 2"]


def test_a_new_library_is_taken_and_a_broken_one_cannot_stop_the_roll_back(site, monkeypatch):
    board, library = site.node(), bundle.library_files()
    monkeypatch.setattr(bundle, "library_files", lambda: library | {"mqnode/__init__.mpy": b"M"})
    assert "it did not start: ValueError" in site.update()["a"].text
    monkeypatch.setattr(bundle, "library_files", lambda: library | {"new.txt": b"new"})
    assert "sent new.txt" in site.update()["a"].text
    assert len(runs(board)) == 3


def test_a_file_that_an_unchanged_library_lacks_is_restored(site):
    board = site.node()
    [file] = board.flash.glob("mqrig/library-*/mqplace.mpy")
    content = file.read_bytes()
    file.unlink()
    site.write(2)
    assert not site.update()["a"].error
    assert file.read_bytes() == content


def test_a_trial_whose_record_has_a_newer_format_never_starts(site, monkeypatch):
    board, put = site.node(), BoardFiles.put

    def put_newer(files, path, content, *rest, **more):
        if path == "mqrig/update.json":
            content = json.dumps(json.loads(content) | {"format": 2}).encode()
        put(files, path, content, *rest, **more)

    monkeypatch.setattr(BoardFiles, "put", put_newer)
    site.write(2)
    assert "its record is from a newer mqrig" in site.update()["a"].text
    assert runs(board) == ["1 1 1 1", "1 1 1 1"]
    assert "update.json on a is from a newer mqrig" in site.update()["a"].text
    assert json.loads((board.flash / "mqrig/update.json").read_text())["state"] == "trial"


def test_a_version_that_fills_the_flash_rolls_back_and_the_node_can_still_be_updated(site):
    table = site.folder / "app/table.csv"
    table.write_bytes(bytes(64_000))
    site.write(1, "assert len(open('table.csv').read()) == 64_000")
    board = site.node(flash_bytes=800_000)
    table.unlink()
    site.write(2, FILLS + "1 / 0")
    assert "rolled back to" in site.update()["a"].text
    site.write(3)
    assert not site.update()["a"].error
    assert runs(board) == ["1 1 1 1", "2 2 2 2", "1 1 1 1", "3 3 3 3"]


def test_a_large_file_that_stays_is_neither_sent_nor_held_twice(site):
    (site.folder / "app/table.bin").write_bytes(bytes(900_000))
    site.write(1, "open('table.bin')")
    board = site.node(flash_bytes=1_500_000)
    site.write(2, "open('table.bin')")
    outcome = site.update()["a"]
    assert (outcome.error, "table.bin" in outcome.text) == (None, False)
    assert sum(len(each) == 900_000 for each in tree(board.flash).values()) == 1


def test_files_that_fill_the_flash_are_named_fetched_and_deleted(site, mqrig, tmp_path):  # noqa: F811
    board = site.node(flash_bytes=900_000)
    write(board.flash, {"logs/a.log": "a" * 300_000, "logs/b.log": "b" * 3000})
    (site.folder / "app/table.bin").write_bytes(bytes(300_000))
    site.write(2, "open('table.bin')")
    assert "logs/a.log (300 kB), logs/b.log (3 kB)" in site.update()["a"].text
    files = ("files", "a", "--config", site.folder / "node.toml")
    assert "300000  logs/a.log" in mqrig(*files).out
    for path in ("main.py", "mqrig", "logs/../main.py", "/", "absent", "data.txt"):
        assert mqrig(*files, "--delete", "logs", "--delete", path).code == 2
    write(board.flash, {"data.txt": "grown"})
    assert "data.txt" not in mqrig(*files, "--delete", "data.txt").out
    assert "logs" not in mqrig(*files, "--get", "/logs/b.log", "--delete", "logs/").out
    assert [each.read_text() for each in (tmp_path / "data").rglob("*.log")] == ["b" * 3000]
    assert not site.update()["a"].error


def test_copies_of_delivered_readings_give_way_and_unsent_ones_do_not(site):
    board = site.node()
    names = ["mqnode-data/kept/0.v1", "mqnode-data/unsent/0.v1"]
    write(board.flash, dict.fromkeys(names, "\n" * 750_000))
    (site.folder / "app/table.bin").write_bytes(bytes(400_000))
    site.write(2, "open('table.bin')")
    assert not site.update()["a"].error
    assert [(board.flash / name).exists() for name in names] == [False, True]


def test_it_is_no_roll_back_until_the_old_version_is_online(site, monkeypatch):
    monkeypatch.setattr("mqrig.fleet.update.channel.ANSWER_S", 1)
    site.write(1, "import os\nassert 'spoilt' not in os.listdir()")
    site.node()
    site.write(2, "open('spoilt', 'w').close()\n1 / 0")
    text = site.update()["a"].text
    assert "rolled back" not in text
    assert "crashes with AssertionError" in text


@pytest.mark.parametrize("state", ["trial", "rolled back"])
def test_what_a_trial_left_at_a_broker_is_not_the_old_version(site, monkeypatch, state):
    monkeypatch.setattr("mqrig.fleet.update.channel.ANSWER_S", 0.5)
    info = json.dumps({"update": {"state": state, "run": "1234"}})
    for name, payload in (("info", info), ("status", "online")):
        site.client.publish(f"devices/a/{name}", payload, qos=1, retain=True)
    with Fleet(site.settings, site.key) as fleet:
        assert bool(fleet.channel("a").await_online("1234")) == (state == "rolled back")


@pytest.mark.parametrize("code", ["", SLEEPER], ids=["awake", "sleeps"])
def test_a_node_whose_clock_is_far_ahead_takes_an_update(site, code):
    site.write(1, f"node.loop.clock.now_ms = lambda: 4_000_000_000_000\n{code}")
    board = site.node()
    until(lambda: not code or said(board, "sleeping for"))
    site.write(2)
    assert not site.update(terms=replace(QUICK, timeout_s=10))["a"].error


def test_a_wrong_password_rolls_back(tmp_path):
    with Mosquitto(login=True) as broker, Site(broker, tmp_path) as site:
        login = f'broker.username = "{broker.address.username}"\nbroker.password = "%s"'
        site.write(1, more=login % broker.address.password)
        site.node()
        site.write(2, more=login % "wrong")
        address = broker.address
        url = f"mqtt://{address.username}:{address.password}@{address.host}:{address.port}"
        outcome = site.update(terms=replace(QUICK, grace_s=1), url=url)["a"]
        assert "it did not come online: mqtt failed" in outcome.text


def test_a_version_that_keeps_losing_power_is_given_up(site):
    board = site.node()
    site.write(2)

    def cut(nodes):
        if runs(board)[-1] == "2 2 2 2" and len(said(board, "running")) > len(cuts) + 1:
            cuts.append(board.cut_power())
            board.restore_power()

    cuts = []
    outcome = site.update(terms=replace(QUICK, trial_s=3600), redraw=cut)["a"]
    assert "it lost power or slept 3 times" in outcome.text
    assert runs(board) == ["1 1 1 1", *["2 2 2 2"] * 3, "1 1 1 1"]


def test_an_app_that_replaces_its_node_can_pass(site):
    board = site.node()
    site.write(2, SECOND_NODE)
    assert not site.update(terms=replace(QUICK, grace_s=5))["a"].error
    assert runs(board) == ["1 1 1 1", "2 2 2 2"]


@pytest.mark.parametrize("watchdog_s", [0, 1])
def test_the_watchdog_follows_the_settings_again_after_the_trial(site, watchdog_s):
    board = site.node()
    stall = 'import time\nnode.command("stall")(lambda _: (time.sleep(4), print("stalled")))'
    site.write(2, stall, more=f"loop.watchdog_s = {watchdog_s}")
    assert not site.update(terms=replace(QUICK, grace_s=3))["a"].error
    site.client.publish("devices/a/set/stall", "1")
    until(lambda: said(board, "stalled") or len(runs(board)) > 2)
    assert runs(board) == ["1 1 1 1", *["2 2 2 2"] * (1 + watchdog_s)]


def test_a_roll_back_turns_folders_into_files_again(site):
    site.write(1, "print('zone', open('zones').read())")
    write(site.folder, {"app/zones": "one"})
    board = site.node()
    write(board.flash, {"web": "the app's own"})
    (site.folder / "app/zones").unlink()
    site.write(2, "print('zone', open('zones/a.txt').read(), open('web/a.txt').read())\n1 / 0")
    write(site.folder, {"app/zones/a.txt": "two", "app/web/a.txt": "page"})
    assert "rolled back to" in site.update()["a"].text
    assert said(board, "zone ") == ["zone one", "zone two page", "zone one"]
    assert (board.flash / "web").read_text() == "the app's own"


def test_an_update_that_was_called_off_does_not_start_at_the_next_boot(site, monkeypatch):
    board, ask = site.node(), Channel.ask

    def interrupt(channel, *words, **data):
        if words == ("restart",):
            raise KeyboardInterrupt
        return ask(channel, *words, **data)

    monkeypatch.setattr(Channel, "ask", interrupt)
    site.write(2)
    with pytest.raises(KeyboardInterrupt):
        site.update()
    site.write(1)
    assert site.update()["a"].text.endswith("already")
    board.cut_power()
    board.restore_power()
    until(lambda: len(runs(board)) == 2)
    assert runs(board) == ["1 1 1 1", "1 1 1 1"]
