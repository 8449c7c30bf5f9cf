"""The real esptool against a stand-in ROM loader, with the virtual board as what it then boots."""

import csv
import socket
import stat
import threading
from contextlib import closing, suppress
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from mqrig.boards import ports
from mqrig.boards.deploy import batch, job
from mqrig.boards.flash import firmware
from mqrig.boards.flash.firmware import Firmware
from mqrig.boards.flash.images import check_image
from mqrig.boards.flash.loader import Loader
from mqrig.cli import build_app
from mqrig.errors import RigError, UsageError
from support.ports import free_port
from support.provision import halted, tree, write
from support.rom import CHIP_IDS, ERASED, FLASH_BYTES, make_image


def image_for(chip, folder, payload=b"firmware" * 700):
    path = folder / f"{chip}.bin"
    path.write_bytes(make_image(CHIP_IDS[chip], payload))
    return check_image(path)


def mqrig_flash(desk, folder, *arguments):
    config = folder / "node.toml"
    config.write_text(
        f'id = "shared"\nwifi.ssid = "home"\nbroker.url = "{desk.broker.address}"\ntime.server = ""'
    )
    return CliRunner().invoke(build_app(("flash",)), ["flash", f"--app={desk.app}", *arguments])


@pytest.mark.parametrize(
    ("chip", "offset"),
    [
        *[(chip, 0x1000) for chip in ("ESP32", "ESP32-S2")],
        *[(chip, 0) for chip in ("ESP32-S3", "ESP32-C2", "ESP32-C3", "ESP32-C6")],
        *[(chip, 0x2000) for chip in ("ESP32-C5", "ESP32-P4")],
    ],
)
def test_each_chip_gets_its_image_at_its_offset(desk, tmp_path, chip, offset):
    rom = desk.rom(chip)
    rom.flash[-3:] = b"old"
    image = image_for(chip, tmp_path)
    with closing(Loader(lambda: rom.port)) as loader:
        assert (loader.chip, loader.mac) == (chip, "24d7eb000001")
        assert (loader.is_blank, loader.flash_mb) == (True, 4)
        loader.write(image)
    assert rom.connections == 1, "an S2 on its own USB grants no second session"
    assert rom.flash == (ERASED * offset + image.path.read_bytes()).ljust(FLASH_BYTES, ERASED)


def test_a_blank_board_gets_its_chips_pinned_image_and_comes_online(desk, tmp_path, monkeypatch):
    monkeypatch.setattr(firmware, "pinned_image", lambda chip: image_for(chip, tmp_path))
    rom = desk.rom("ESP32-S2", desk.board())
    record = desk.deploy(rom.port, Firmware())
    assert rom.flash.find((tmp_path / "ESP32-S2.bin").read_bytes()) == 0x1000
    assert "confirmed by its message" in record.outcome


def test_files_are_saved_before_an_erase_and_a_running_image_is_skipped(desk, tmp_path):
    board = desk.board()
    own = {
        "main.py": b"print('mine')",
        "lib/secrets.py": b"KEY = 1",
        "log.bin": bytes(range(256)) * 19,
        "mqnode-data/limit.json": b"35",
    }
    for name, content in own.items():
        (board.flash / name).parent.mkdir(exist_ok=True)
        (board.flash / name).write_bytes(content)
    with halted(board) as cable:
        running = cable.survey()
    rom = desk.rom(board=board)
    rom.running, rom.flash[0] = board.port, 0xE9

    other = Firmware(image_for("ESP32-C3", tmp_path))
    backup = desk.deploy(rom.port, other, timeout_s=0).backup
    assert (tree(backup), rom.erases) == (own, 1)
    assert (board.flash / "mqnode-data/limit.json").read_text() == "35"
    assert backup.is_relative_to(tmp_path / "data")
    assert {stat.S_IMODE((backup / name).stat().st_mode) for name in own} == {0o600}

    marks = f"{running.version}\0{running.machine}".encode() + bytes.fromhex(running.image_header)
    same = image_for("ESP32-C3", tmp_path, marks)
    assert not desk.deploy(rom.port, Firmware(same), timeout_s=0).image_written
    assert rom.erases == 1


def test_a_board_of_a_newer_mqrig_is_erased_only_by_force_and_saved_first(desk, tmp_path):
    board, image = desk.board(), image_for("ESP32-C3", tmp_path)
    before = tree(write(board.flash, {"mqrig/placed-1": '{"format": 2}'}))
    rom = desk.rom(board=board)
    rom.running, rom.flash[0] = board.port, 0xE9
    assert "from a newer mqrig" in str(desk.attempt(rom.port, Firmware(image), 0).error)
    write(desk.app, {"main.py": ""})
    assert tree(desk.deploy(rom.port, Firmware(image, force=True), 0).backup) == before
    assert rom.erases == 1


def test_the_next_deploy_puts_back_the_data_of_a_flash_that_broke_off(desk, tmp_path):
    def pull_the_cable(_data):
        raise ConnectionError

    def boot_unplugged():
        boot()
        rom.on_input = pull_the_cable

    board, data = desk.board(), {"mqnode-data/outbox/0.v1": "unsent"}
    write(board.flash, data)
    rom = desk.rom(board=board)
    rom.running, rom.flash[0] = board.port, 0xE9
    boot, rom.on_written = rom.on_written, boot_unplugged
    assert desk.attempt(rom.port, Firmware(image_for("ESP32-C3", tmp_path)), 0).error
    assert not tree(board.flash)
    write(desk.app, {"main.py": ""})
    desk.deploy(board.port, timeout_s=0)
    assert tree(board.flash / "mqnode-data") == {"outbox/0.v1": b"unsent"}
    assert not [*(tmp_path / "data").rglob("*.erased")]


def running(build, release, machine="Generic ESP32 module with ESP32"):
    return Mock(
        build=build,
        release=[*map(int, release.split("."))],
        micropython=release,
        machine=machine,
        mpy_version=6,
    )


@pytest.mark.parametrize(
    ("chip", "board", "is_kept", "is_asked"),
    [
        ("ESP32", running("ESP32_GENERIC", "1.27.0"), True, False),
        ("ESP32", running("ESP32_GENERIC", "1.25.0"), True, False),
        ("ESP32", running("ESP32_GENERIC", "1.30.0"), True, True),
        ("ESP32", running("ESP32_GENERIC-SPIRAM", "1.27.0"), True, True),
        ("ESP32", running("ESP32_GENERIC-UNICORE", "1.26.1"), True, True),
        ("ESP32", running("", "1.22.2"), False, True),  # UNICORE looked like this too.
        ("ESP32-C3", running("", "1.22.2", "ESP32C3 module with ESP32C3"), False, False),
        ("ESP32-C3", running("", "1.22.2", "LOLIN_C3_MINI with ESP32-C3FH4"), False, True),
    ],
)
def test_what_works_is_kept_and_a_variant_or_newer_release_is_not_replaced_unasked(
    tmp_path, monkeypatch, chip, board, is_kept, is_asked
):
    assert Firmware().keeps("port", board) == is_kept
    assert not Firmware(force=True).keeps("port", board)

    found = Mock(chip=chip, is_blank=False, flash_mb=4)
    monkeypatch.setattr(firmware, "pinned_image", lambda chip: image_for(chip, tmp_path))
    if is_asked:
        with pytest.raises(UsageError, match=f"runs MicroPython {board.micropython}.*add --yes"):
            Firmware(force=True).image_for(found, "port", board, saved=True)
    if not is_kept:
        with pytest.raises(UsageError, match=r"values in NVS.*add --yes"):
            Firmware().image_for(found, "port", board, saved=True)
    agreeing = Firmware(force=True, agrees=lambda _question: is_asked)
    assert agreeing.image_for(found, "port", board, saved=True).chip == chip


def test_a_write_that_breaks_off_is_tried_again_more_slowly(desk, tmp_path, caplog):
    rom, image = desk.rom(), image_for("ESP32-C3", tmp_path)
    rom.fastest_baud = ports.BAUD
    with closing(Loader(lambda: rom.port)) as loader:
        loader.write(image)
    assert rom.flash.startswith(image.path.read_bytes())
    assert "trying again more slowly" in caplog.text


@pytest.mark.parametrize(("usb_id", "resets"), [(ports.SERIAL_JTAG, 1), ((0x10C4, 0xEA60), 0)])
def test_a_chip_that_stays_in_its_loader_on_serial_jtag_is_reset_by_its_watchdog(
    desk, monkeypatch, usb_id, resets
):
    rom = desk.rom("ESP32-S3")
    monkeypatch.setattr(ports, "usb_id", lambda _port: usb_id)
    Loader(lambda: rom.port).close()
    assert rom.watchdog_resets == resets


def test_what_cannot_be_saved_is_erased_only_with_consent(desk, tmp_path, impatient):
    rom = desk.rom()
    rom.flash[:7] = b"arduino"
    image = image_for("ESP32-C3", tmp_path)
    refusal = mqrig_flash(desk, tmp_path, f"--port={rom.port}", f"--image={image.path}").exception
    assert isinstance(refusal, UsageError)
    assert "Nothing was erased" in str(refusal)
    assert rom.flash.startswith(b"arduino")

    result = mqrig_flash(desk, tmp_path, f"--port={rom.port}", f"--image={image.path}", "--yes")
    assert rom.flash.startswith(image.path.read_bytes())
    assert "did not start MicroPython after flashing" in str(result.exception)


SECOND_FILE_SYSTEM = """
import os, vfs
class Card:
    def mount(self, *_): pass
    def stat(self, path): return (0x4000,) + (0,) * 9
    def statvfs(self, path): return (512,) * 10
vfs.mount(Card(), "/data")
os.chdir("/lib")
"""


@pytest.mark.parametrize(
    ("boot", "saved"),
    [("import os\nos.listdir = None", []), (SECOND_FILE_SYSTEM, ["boot.py", "keys.py"])],
    ids=["unreadable", "second file system"],
)
def test_files_that_were_not_saved_are_not_erased_unasked(desk, tmp_path, boot, saved):
    board = desk.board()
    (board.flash / "lib").mkdir()
    (board.flash / "lib/keys.py").write_text("KEY = 1")
    (board.flash / "boot.py").write_text(boot)
    rom = desk.rom(board=board)
    rom.running, rom.flash[0] = board.port, 0xE9
    with pytest.raises(UsageError, match="Nothing was erased"):
        desk.deploy(rom.port, Firmware(image_for("ESP32-C3", tmp_path)))
    assert rom.erases == 0
    assert sorted(path.name for path in (tmp_path / "data").rglob("*.py")) == saved


@pytest.mark.parametrize(
    ("chip", "flash_mb", "refusal"),
    [
        ("ESP32-S3", 4, "is for an ESP32-C3, but .* has an ESP32-S3"),
        ("ESP32-C3", 2, "needs 4 MB of flash, but .* has 2 MB"),
    ],
)
def test_an_image_that_would_not_boot_erases_nothing(desk, tmp_path, chip, flash_mb, refusal):
    rom = desk.rom(chip, flash_mb=flash_mb)
    with pytest.raises(UsageError, match=refusal):
        desk.deploy(rom.port, Firmware(image_for("ESP32-C3", tmp_path)))
    assert rom.erases == 0


@pytest.mark.parametrize("option", ["--image=node.toml", "--app=gone.py", "--csv=node.toml"])
def test_bad_input_is_refused_before_the_board_is_touched(desk, tmp_path, option):
    rom = desk.rom()
    assert isinstance(
        mqrig_flash(desk, tmp_path, f"--port={rom.port}", option).exception, UsageError
    )
    assert rom.connections == 0


@pytest.mark.parametrize("chatter", [b"", b"text"], ids=["mute", "a packet without end"])
def test_a_board_that_is_not_in_boot_mode_gets_advice_in_time(monkeypatch, chatter):
    def talk():
        with server.accept()[0] as board, suppress(OSError):
            board.recv(1)
            board.sendall(b"\xc0")
            while not over.wait(0.001):
                board.sendall(chatter)

    monkeypatch.setattr("mqrig.boards.flash.loader.CONNECT_S", 0.3)
    over = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=talk, daemon=True).start()
        with pytest.raises(RigError, match="hold BOOT"):
            Loader(lambda: f"socket://127.0.0.1:{server.getsockname()[1]}")
    over.set()


def test_an_interrupted_batch_names_the_boards_that_it_left(monkeypatch, caplog):
    over = threading.Event()
    monkeypatch.setattr(
        batch, "run_job", lambda _, port: (port == "quick" or over.wait(60)) and job.Record(port)
    )
    records = batch.run_jobs(job.Job(None, None, None, 0), ["slow", "quick"])
    next(records)
    with pytest.raises(KeyboardInterrupt):
        records.throw(KeyboardInterrupt)
    over.set()
    assert caplog.messages == ["Not finished, so run this again for: slow"]


def test_several_boards_get_their_own_ids_and_one_failure_stops_no_other(desk, tmp_path):
    boards = [desk.board(), desk.board()]
    good = [desk.rom(board=board).port for board in boards]
    dead = f"socket://127.0.0.1:{free_port()}"
    options = [f"--port={port}" for port in (dead, *good, good[0])]
    result = mqrig_flash(
        desk, tmp_path, *options, f"--image={image_for('ESP32-C3', tmp_path).path}"
    )
    assert result.exit_code == 3
    with open("flashed.csv") as file:
        rows = [(row["port"], row["id"], row["result"]) for row in csv.DictReader(file)]
    assert rows[0] == (dead, "", "failed")
    assert sorted(rows[1:]) == sorted(
        (port, f"esp32-{board.unique_id.hex()}", "ok")
        for port, board in zip(good, boards, strict=True)
    )


@pytest.mark.parametrize(
    ("options", "typed", "agreed"),
    [([], "y\n", True), ([], "\n", False), (["--all"], "y\n", False), (["--yes"], "", True)],
)
def test_a_terminal_is_asked_but_not_in_a_batch(monkeypatch, options, typed, agreed):
    answers = []
    monkeypatch.setattr("mqrig.cli.flash.sys", Mock(**{"stdin.isatty.return_value": True}))
    monkeypatch.setattr(
        "mqrig.cli.flash.provision", lambda *args: answers.append(args[1].agrees("Erase it?"))
    )
    CliRunner().invoke(build_app(("flash",)), ["flash", *options], input=typed)
    assert answers == [agreed]


def test_all_takes_every_port_that_looks_like_a_board(tmp_path, monkeypatch):
    present = [str(tmp_path / name) for name in ("one", "two")]
    monkeypatch.setattr("mqrig.cli.provision.find_ports", lambda: present)
    (tmp_path / "node.toml").write_text('wifi.ssid = "home"\nbroker.url = "mqtt://broker.test"')
    CliRunner().invoke(build_app(("deploy",)), ["deploy", "--all"])
    with open("flashed.csv") as file:
        assert sorted(row["port"] for row in csv.DictReader(file)) == present
