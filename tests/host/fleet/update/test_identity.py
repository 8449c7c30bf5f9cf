"""One board, one id and one key."""

import json

from mqrig.boards.virtual import VirtualBoard
from mqrig.project.app import read_app
from mqrig.project.bundle import Deployment, build_bundle
from mqrig.project.keys import node_key
from support.commands import mqrig
from support.updating import runs, said, until

__all__ = ["mqrig"]

C6_BATCH = bytes.fromhex("404ccafffe41")


def plugged_in(site, unique_id=None, deployed=False):
    """One that is `deployed` has its id and key from its `unique_id`."""
    board = site.enter_context(VirtualBoard(unique_id=unique_id))
    board.allow(site.broker.address.host, site.broker.address.port)
    if deployed:
        bundle = build_bundle(
            Deployment(read_app(site.folder / "app"), site.settings, site.broker.address)
        )
        key = node_key(site.key, f"esp32-{unique_id.hex()}", unique_id.hex())
        bundle.with_key(key).write_to(board.flash)
    board.restore_power()
    return board


def deploy(mqrig, *boards):
    return mqrig("deploy", "--app", "app", *(f"--port={board.port}" for board in boards))


def keys(board):
    return {json.loads(f.read_text())["update_key"] for f in board.flash.rglob("node.json")}


def test_c6_boards_of_one_batch_are_known_by_their_true_mac(site, mqrig):
    listed, other = plugged_in(site, C6_BATCH), plugged_in(site, C6_BATCH)
    more = f'[devices.shed]\nmac = "{listed.mac.hex(":")}"'
    site.write(1, more=more)
    assert deploy(mqrig, listed, other).code == 0
    assert listed.log.wait_for("online as shed")
    assert other.log.wait_for(f"online as esp32-{other.mac.hex()}")
    assert keys(listed) == {node_key(site.key, "shed", listed.mac.hex()).hex()}
    site.write(2, more=more)
    assert mqrig("update", "--all", "--app", "app", "--trial", "0").code == 0
    assert len(said(other, f"online as esp32-{other.mac.hex()}")) == 2


def test_a_c6_that_is_deployed_keeps_its_id_and_key(site, mqrig):
    board, name = plugged_in(site, C6_BATCH, deployed=True), "esp32-404ccafffe41"
    until(lambda: said(board, "online as"))
    key, more = keys(board), f'[devices.{name}]\nmac = "{board.mac.hex(":")}"'
    site.write(2, more=more)
    assert not site.update(name)[name].error
    site.write(3, more=more)
    done = deploy(mqrig, board)
    assert (f"online as {name}" in done.out, "two boards" in done.err) == (True, False)
    assert keys(board) == key


def test_a_batch_names_two_boards_that_have_one_id(site, mqrig):
    boards = [plugged_in(site, C6_BATCH, deployed=True) for _ in range(2)]
    done = deploy(mqrig, *boards)
    assert (done.code, "two boards use the id esp32-404ccafffe41" in done.err) == (1, True)


def test_deploy_watch_and_update_each_name_two_boards_with_one_id(site, mqrig):
    more = 'id = "shed"\nbroker.retry_max_ms = 1000'
    site.write(1, more=more)
    boards = plugged_in(site), plugged_in(site)
    assert ["two boards use this id" in deploy(mqrig, each).err for each in boards] == [False, True]
    until(lambda: all(said(board, "in use elsewhere") for board in boards))
    watched = mqrig("watch", "--once", "--listen-s", "0")
    assert "TWO BOARDS" in watched.out
    assert all(board.mac.hex() in watched.err for board in boards)
    site.write(2, more=more)
    updated = mqrig("update", "shed", "--app", "app", "--trial", "0")
    assert (updated.code, "two boards use this id" in updated.err) == (1, True)
    assert [runs(board) for board in boards] == [["1 1 1 1"]] * 2
