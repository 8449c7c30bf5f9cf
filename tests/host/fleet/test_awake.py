"""`mqrig awake`, with a sleeper on the virtual board."""

import json
import time

import pytest

from mqrig.brokers.mosquitto import Mosquitto
from mqrig.mqtt.client import Client
from support.commands import mqrig  # noqa: F401
from support.provision import Desk, write

SLEEPER = """\
from mqnode import Node
node = Node()
node.on_connect(lambda: node.after(0, lambda: node.sleep(%d)))
node.run()
"""


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.setattr("mqrig.boards.ports.cache_dir", lambda: tmp_path)
    with Mosquitto() as broker, Desk(broker, tmp_path) as desk:
        yield desk


@pytest.fixture
def awake(mqrig, desk):  # noqa: F811
    return lambda *arguments: mqrig("awake", "--broker", desk.broker.address, *arguments)


def use_sleeper(desk, folder, sleep_ms):
    desk.app = write(folder, {"main.py": SLEEPER % sleep_ms})


def start_sleeper(desk, folder, sleep_ms, knows_time=True):
    board = desk.board()
    use_sleeper(desk, folder, sleep_ms)
    settings = {"id": "shed", "time": {"server": board.time_server.address if knows_time else ""}}
    desk.deploy(board.port, **settings)
    board.log.wait_for("sleeping for")
    return board, settings


def test_a_sleeper_stays_awake_for_a_deploy_and_sleeps_again(awake, desk, tmp_path):
    board, settings = start_sleeper(desk, tmp_path / "old", 3_600_000)
    assert "it is due in 59 min" in awake("shed", "--no-wait").out
    board.reset()  # In place of an hour's wait.
    assert "shed is awake" in awake("shed").out

    use_sleeper(desk, tmp_path / "new", 7_200_000)
    mark = board.log.mark()
    assert desk.deploy(board.port, **settings).files_sent == ["main.mpy"]
    board.log.wait_for("staying awake", since=mark)
    assert "sleeping for" not in board.log.text(mark)
    assert awake("shed", "--clear").code == 0
    board.log.wait_for(r"sleeping for 7\d{6} ms", since=mark)


def test_a_node_that_cannot_obey_is_explained(awake, desk, tmp_path, monkeypatch):
    monkeypatch.setattr("mqrig.fleet.awake.SETTLE_S", 60)
    start_sleeper(desk, tmp_path / "app", 200, knows_time=False)
    run = awake("shed")
    assert run.code == 1
    assert "went back to sleep; it needs the time" in run.err


def test_the_minutes_count_from_the_next_wake(awake, desk):
    with Client(desk.broker.address) as client:
        info = {"ts": int(time.time() * 1000), "next_due_s": 3600}
        client.publish("devices/shed/status", "sleeping", retain=True)
        client.publish("devices/shed/info", json.dumps(info), retain=True)
        awake("shed", "--minutes", 5, "--no-wait")
        until_ms = client.subscribe("devices/shed/awake").wait().json()["until"]
    assert 65 <= (until_ms - info["ts"]) / 60_000 < 75


def test_a_wrong_id_is_pointed_out(awake):
    assert "no status of shde" in awake("shde", "--no-wait").err
    assert [awake(*arguments).code for arguments in ([], ["a/#"])] == [2, 2]
