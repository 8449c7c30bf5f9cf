"""`flash --all` with one file for a fleet."""

import csv
import json
from pathlib import Path

import pytest

from mqrig.boards.deploy.job import plan_job, run_job
from mqrig.boards.flash.firmware import Firmware
from mqrig.boards.flash.images import check_image
from mqrig.project.keys import node_key, read_key
from mqrig.settings import load_settings
from support.commands import mqrig
from support.provision import Desk
from support.rom import CHIP_IDS, make_image

__all__ = ["mqrig"]

WIFI = 'wifi.ssid = "home"'


@pytest.fixture
def desk(site):
    (site.folder / "desk").mkdir()
    return site.enter_context(Desk(site.broker, site.folder / "desk"))


@pytest.fixture
def image(tmp_path):
    path = tmp_path / "image.bin"
    path.write_bytes(make_image(CHIP_IDS["ESP32-C3"], b"firmware" * 700))
    return path


def write_settings(desk, text):
    Path("node.toml").write_text(f'time.server = ""\nbroker.url = "{desk.broker.address}"\n{text}')


def config_of(board):
    [file] = board.flash.glob("mqrig/settings-*/node.json")
    return json.loads(file.read_text())


def test_blank_boards_get_their_own_settings_and_keys(desk, image, mqrig, monkeypatch):
    boards = [desk.board(unique_id=bytes([2, 0, 0, 0, 0, last])) for last in (1, 2, 3)]
    ports = [desk.rom(board=board).port for board in boards]
    monkeypatch.setattr("mqrig.cli.provision.find_ports", lambda: ports)
    monkeypatch.setattr("mqrig.boards.deploy.job.check_broker", lambda address, _: address)
    devices = """devices.shed = { mac = "02:00:00:00:00:01", app.pin = 1 }
devices.esp32-020000000002.app.pin = 2"""
    write_settings(desk, f"{WIFI}\napp.pin = 0\n{devices}")
    run = mqrig("flash", "--all", f"--app={desk.app}", f"--image={image}")
    assert run.code == 0, run.err
    ids = ["shed", "esp32-020000000002", "esp32-020000000003"]
    with open("flashed.csv") as file:
        assert {row["id"] for row in csv.DictReader(file)} == set(ids)
    key = read_key(Path("update.key"))
    for board, node_id, pin in zip(boards, ids, (1, 2, 0), strict=True):
        config, own_key = config_of(board), node_key(key, node_id, board.unique_id.hex())
        assert (config["app"], config["update_key"]) == ({"pin": pin}, own_key.hex())


def test_a_board_that_is_known_by_its_id_is_still_known_once_erased(desk, image):
    board = desk.board()
    desk.deploy(board.port, id="shed", timeout_s=0)
    rom = desk.rom(board=board)
    rom.running, rom.flash[0] = board.port, 0xE9
    write_settings(desk, f"[devices.shed]\n{WIFI}\n[devices.barn]\n{WIFI}")
    firmware = Firmware(check_image(image), force=True, agrees=lambda _question: True)
    job = plan_job(load_settings(), desk.app, [rom.port], firmware, timeout_s=0)
    record = run_job(job, rom.port)
    assert (record.error, record.image_written, config_of(board)["id"]) == (None, True, "shed")
