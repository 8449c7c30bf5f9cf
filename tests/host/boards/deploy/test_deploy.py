"""Deploys to the virtual board, through its serial port."""

import re
import stat
import time
from unittest.mock import Mock

import pytest

from mqrig.boards.deploy.backup import save_backup
from mqrig.boards.deploy.files import BoardRefused
from mqrig.boards.deploy.job import plan_job
from mqrig.boards.deploy.raw_repl import ALIVE, IDLE_S, RawRepl
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.errors import CheckFailed, RigError, UsageError
from mqrig.project.app import read_app
from mqrig.util import paths
from support.provision import Desk, halted, tree, write, write_app
from support.virtual import mpremote


def versions_at_boot(board):
    mark = board.log.mark()
    board.cut_power()
    board.restore_power()
    return board.log.wait_for(r"app \d, helper|Error", since=mark).text


def test_a_deploy_copies_only_what_changed(desk):
    board = desk.board()
    (board.flash / "calibration.txt").write_text("mine")
    first = desk.deploy(board.port)
    assert first.id == f"esp32-{board.unique_id.hex()}"
    assert f"confirmed by its message on devices/{first.id}/status" in first.outcome
    assert {"main.mpy", "helper.mpy", "node.json", "mqnode/__init__.mpy"} <= set(first.files_sent)

    before = tree(board.flash / "mqrig")
    assert desk.deploy(board.port).files_sent == []
    assert tree(board.flash / "mqrig") == before

    (desk.app / "helper.py").write_text("VERSION = 2")
    assert desk.deploy(board.port).files_sent == ["helper.mpy"]
    assert "app 1, helper 2" in board.log.text()
    assert "reset: soft" in board.log.text(), "Wi-Fi stays joined"

    mark = board.log.mark()
    write_app(desk.app, 1, padding=1000)
    desk.deploy(board.port)
    assert "reset: soft" not in board.log.text(mark), "a larger app must show that it starts cold"
    assert len([*board.flash.glob("mqrig/app-*")]) == 2, "this one, and the way back"

    next(board.flash.glob("mqrig/library-*/mqnode/__init__.mpy")).write_bytes(b"rot")
    assert desk.deploy(board.port, id="pump").files_sent == ["mqnode/__init__.mpy", "node.json"]
    assert (board.flash / "calibration.txt").read_text() == "mine"


def test_a_cut_leaves_the_old_or_the_new_app_whole(desk, stocked):
    cable = desk.rom(board=stocked)
    desk.deploy(stocked.port, timeout_s=0)
    cable.running = stocked.port
    write_app(desk.app, 2, padding=6000)

    def assert_whole(_data):
        folder = re.search(r"mqrig/app-\w+", (stocked.flash / "main.py").read_text())[0]
        seen.add(tuple(sorted(tree(stocked.flash / folder).items())))

    def cut_at(mark, times):
        heard = bytearray()

        def on_input(data):
            assert_whole(data)
            heard.extend(data)
            if heard.count(mark) >= times:
                stocked.cut_power()
                raise ConnectionError

        return on_input

    seen = set()
    old = tuple(sorted(tree(next(stocked.flash.glob("mqrig/app-*"))).items()))
    # Within the first file; when one file is in place and the other is not; before the switch.
    for mark, times in ((b"('write'", 2), (b"('write'", 4), (b"('begin'", 1)):
        cable.on_input = cut_at(mark, times)
        assert isinstance(desk.attempt(cable.port).error, RigError)
        assert versions_at_boot(stocked) == "app 1, helper 1"

    cable.on_input = assert_whole
    assert "helper.mpy" not in desk.deploy(cable.port).files_sent
    assert versions_at_boot(stocked) == "app 2, helper 2"
    assert seen == {old, tuple(sorted(read_app(desk.app).shipped.items()))}


def test_a_foreign_app_with_a_short_watchdog_is_saved_and_replaced(desk, stocked, tmp_path):
    own = (
        "import machine, time\ndog = machine.WDT(timeout=1500)\nprint('fed')\n"
        "while True:\n    dog.feed()\n    time.sleep_ms(20)\n"
    )
    (stocked.flash / "main.py").write_text(own)
    stocked.reset()
    stocked.log.wait_for("fed")
    with halted(stocked):
        time.sleep(1.6)
    desk.deploy(stocked.port)
    assert "task_wdt" not in stocked.log.text()
    [saved] = (tmp_path / "data").rglob("main.py")
    assert (saved.read_text(), stat.S_IMODE(saved.stat().st_mode)) == (own, 0o600)


def test_what_gave_way_to_a_shipped_file_is_saved_before_it_is_deleted(desk, stocked, tmp_path):
    write(stocked.flash, {"table/calibration": "mine"})
    write(desk.app, {"helper.py": "VERSION = 'table'", "table": "shipped"})
    desk.deploy(stocked.port)
    desk.deploy(stocked.port, id="pump", timeout_s=0)
    assert [each.read_text() for each in (tmp_path / "data").rglob("calibration")] == ["mine"]


def test_a_board_of_a_newer_mqrig_is_refused_untouched(desk):
    board = desk.board()
    for name in ("settings-1/node.json", "placed-1", "update.json"):
        files = {"main.py": "'mqrig/settings-1'", f"mqrig/{name}": '{"format": 2}'}
        before = tree(write(board.flash, files))
        with pytest.raises(CheckFailed, match=f"mqrig/{name} on .* is from a newer mqrig"):
            desk.deploy(board.port)
        assert tree(board.flash) == before
        (board.flash / "mqrig" / name).unlink()


def test_a_board_is_given_up_once_it_shows_no_sign_of_life(clock):
    def repl_that_prints(word):
        said = iter([b"R\x01\xff\xff\x04", *[word] * 8, b"\x04\x04>"])
        line = Mock(read=lambda _: clock.sleep(IDLE_S / 4) or next(said))
        return RawRepl("port", line)

    assert repl_that_prints(ALIVE).run("work()") == (8 * ALIVE.decode(), "")
    with pytest.raises(RigError, match="stopped answering"):
        repl_that_prints(b"chatter").run("work()")


def test_a_board_without_a_file_system_gets_advice(desk):
    board = desk.board()
    (board.flash / "boot.py").write_text("import vfs\nvfs.umount('/')")
    with pytest.raises(BoardRefused, match="no working file system"):
        desk.deploy(board.port)


def test_without_room_the_old_app_runs_on(desk):
    board = desk.board(flash_bytes=400_000)
    desk.deploy(board.port, timeout_s=0)
    board.log.wait_for("online as")
    write_app(desk.app, 2, padding=200_000)
    mark = board.log.mark()
    with pytest.raises(RigError, match=r"has \d+ kB free, and the new files need 4\d\d kB"):
        desk.deploy(board.port)
    board.log.wait_for("app 1, helper 1", since=mark)


def test_it_says_where_the_board_stopped(desk, stocked, monkeypatch):
    monkeypatch.setattr("mqrig.boards.deploy.confirm.RETRYING_S", 0)
    with Mosquitto(login=True) as strict:
        stocked.allow(strict.address.host, strict.address.port)
        with pytest.raises(CheckFailed, match=r"stopped at logging in to the broker: .*password"):
            desk.deploy(stocked.port, broker={"url": str(strict.address)})
    desk.broker.stop()
    with pytest.raises(CheckFailed, match=r"stopped at reaching the broker: .*refused"):
        desk.deploy(stocked.port)
    (desk.app / "main.py").write_text("import mqnode\nprint('all done')")
    with pytest.raises(CheckFailed, match=r"(?s)the app ended; .*node.run.*all done"):
        desk.deploy(stocked.port)
    quiet = desk.deploy(stocked.port, timeout_s=1, loop={"log_level": "warn"})
    assert "log_level hides" in quiet.outcome
    (stocked.flash / "boot.py").write_text("import gone")
    with pytest.raises(CheckFailed, match=r"(?s)own boot.py fails.*gone"):
        desk.deploy(stocked.port)


def test_an_offline_version_stays_only_if_the_old_one_is_offline_too(desk, stocked, monkeypatch):
    monkeypatch.setattr("mqrig.boards.deploy.confirm.RETRYING_S", 0)
    elsewhere = {"broker": {"url": "mqtt://127.0.0.1:1"}}
    desk.deploy(stocked.port)
    write_app(desk.app, 2)
    with pytest.raises(CheckFailed, match=r"previous app is back, and online.*--timeout 0"):
        desk.deploy(stocked.port, **elsewhere)
    assert versions_at_boot(stocked) == "app 1, helper 1"
    desk.broker.stop()
    with pytest.raises(CheckFailed, match="It stays on the board, since the previous app is not"):
        desk.deploy(stocked.port, **elsewhere)
    assert versions_at_boot(stocked) == "app 2, helper 2"


def test_a_publish_that_the_broker_drops_is_no_confirmation(tmp_path, monkeypatch):
    monkeypatch.setattr("mqrig.node.online.MESSAGE_S", 0.3)
    with (
        Mosquitto(acl="topic read #") as broker,
        Desk(broker, tmp_path) as desk,
        pytest.raises(CheckFailed, match=r"nothing arrived on .*access rules"),
    ):
        desk.deploy(desk.board().port)


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({}, "is the board itself"),
        ({"broker": {}}, "needs a broker"),
        ({"broker": {"url": "mqtt://broker.test"}, "wifi": None}, "needs a network"),
    ],
)
def test_settings_that_cannot_work_are_refused_without_a_board(desk, changes, advice):
    with pytest.raises(UsageError, match=advice):
        plan_job(desk.settings(**changes), desk.app, ["/dev/ttyUSB0"])


def test_an_app_may_bring_up_its_own_network(desk):
    (desk.app / "helper.py").write_text("import machine, network")
    settings = desk.settings(wifi=None, broker={"url": "mqtt://broker.test"})
    assert plan_job(settings, desk.app, ["/dev/ttyUSB0"]).bundle.config["wifi"] is None


def test_a_boards_file_names_stay_inside_its_backup():
    folder = save_backup("port", "mac", {"../up": b"1", "/root": b"2"})
    assert sorted(tree(folder).values()) == [b"1", b"2"]


def test_mip_installs_the_library_alone(desk):
    board = desk.board()
    package = paths.FIRMWARE / "package.json"
    use = "from mqnode import Node; print('got', Node.__name__)"
    assert "got Node" in mpremote(board, "mip", "install", package, "+", "exec", use)
    assert all(name.startswith(("lib/mqnode/", "lib/mqgaps.")) for name in tree(board.flash))
