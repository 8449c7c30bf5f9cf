"""The serial board's code, with the virtual board's pseudo-terminal as its port."""

import dataclasses
import json
from dataclasses import replace

import pytest

from mqrig.bench.bench import Bench
from mqrig.boards import ports
from mqrig.boards.base import Unsupported
from mqrig.boards.serial import SerialBoard, restore_if_on_loan
from mqrig.errors import CheckFailed, RigError, UsageError
from mqrig.mqtt.client import Client
from mqrig.project.app import read_app
from mqrig.project.bundle import Deployment, build_bundle
from mqrig.util import paths
from support.provision import tree, write, write_app


@pytest.fixture
def users(desk):
    """A board that runs its user's app."""
    board = desk.board()
    build_bundle(
        Deployment(read_app(desk.app), desk.settings(id="own"), desk.broker.address)
    ).write_to(board.flash)
    board.reset()
    board.log.wait_for("online as own")
    return board


@pytest.fixture
def trial(desk, tmp_path):
    app = write_app(tmp_path / "trial", 2)
    return Deployment(read_app(app), desk.settings(id="trial"), desk.broker.address, rig=True)


@pytest.fixture
def plain(trial):
    """Without mqnode, whose files are most of a loan."""
    main = "import helper, machine\nmachine.RTC().memory(b'trial')\nprint('trial', helper.VERSION)"
    return with_files(trial, {"main.py": main})


def with_files(trial, files):
    return replace(trial, app=read_app(write(trial.app.origin, files)))


def own_files(board):
    return {name: data for name, data in tree(board.flash).items() if "mqnode-data" not in name}


def test_a_run_borrows_the_board_and_gives_it_back_after_ctrl_c(users, trial):
    before = own_files(users)
    with pytest.raises(KeyboardInterrupt), SerialBoard(users.port, trial.settings) as board:  # noqa: PT012
        assert (board.host_address(), board.describe()["kind"]) == ("127.0.0.1", "serial")
        with pytest.raises(RigError, match="in use by"):
            SerialBoard(users.port, trial.settings)
        with pytest.raises(Unsupported, match="no reset line"):
            board.cut_power()
        for act in (lambda: board.start(trial), lambda: board.start(trial), board.reset):
            since = board.log.mark()
            act()
            board.log.wait_for("app 2, helper 2", since=since)
            board.log.wait_for("online as trial", since=since)
        board.interrupt()
        board.log.wait_for("stopped", since=since)
        mark = users.log.mark()
        raise KeyboardInterrupt
    users.log.wait_for("online as own", since=mark)
    assert own_files(users) == before
    assert not ports.is_locked(users.port)


def test_a_rig_admits_nobody_else_and_leaves_an_empty_board_empty(desk):
    empty = desk.board()
    with Bench(desk.settings(), port=empty.port, app=desk.app) as rig:
        address = rig.broker.address
        empty.allow(address.host, address.port)
        rig.start()
        assert rig.reset_to_online_ms is not None
        anonymous = dataclasses.replace(address, username=None, password=None)
        with pytest.raises(RigError, match="refused us"), Client(anonymous):
            pass
    assert not list(empty.flash.iterdir())


def test_an_app_that_misses_a_file_is_told_how_to_ship_it(desk):
    app = write(desk.app, {"main.py": "open('TABLE'.lower())", "table": ""})
    rig = Bench(desk.settings(), port=desk.board().port, app=app)
    with rig, pytest.raises(CheckFailed, match=r"Not shipped: helper\.py, table\. To ship"):
        rig.start()


def put_nothing_back(patch):
    def leave_it_running(cable, _):
        cable.restart()
        raise RigError("killed")

    patch.setattr("mqrig.boards.serial.roll_back", leave_it_running)


def abandon(users, plain, monkeypatch):
    """As a killed run leaves it: port and lock are free, and nothing is put back."""
    with monkeypatch.context() as patch:
        put_nothing_back(patch)
        with SerialBoard(users.port, plain.settings) as board:
            board.start(plain)
            board.log.wait_for("trial 2")


def test_the_next_command_undoes_a_killed_run(desk, users, plain, monkeypatch):
    before = own_files(users)
    next_commands = (
        lambda: restore_if_on_loan(users.port),
        lambda: SerialBoard(users.port, plain.settings).close(),
    )
    for command in next_commands:
        abandon(users, plain, monkeypatch)
        mark = users.log.mark()
        command()
        users.log.wait_for("online as own", since=mark)
        assert own_files(users) == before


@pytest.mark.parametrize("killed", [False, True])
def test_a_boards_own_project_is_unused_and_comes_back(desk, plain, monkeypatch, killed):
    own = {
        "boot.py": "import time\nprint('own boot')\nwhile True:\n    time.sleep_ms(20)",
        "main.py": "print('own main')",
        "helper.py": "VERSION = 0",
        "config.json": "own",
    }
    users = desk.board()
    write(users.flash, own)
    users.reset()
    boot = "open('/config.json', 'a').write('!')"
    plain = with_files(plain, {"config.json": "test", "boot.py": boot})
    with monkeypatch.context() as patch:
        if killed:
            put_nothing_back(patch)
        with SerialBoard(users.port, plain.settings) as board:
            board.start(plain)
            board.log.wait_for("trial 2")
            assert "own " not in board.log.text()
            mark = users.log.mark()
    restore_if_on_loan(users.port)
    users.log.wait_for("own boot", since=mark)
    assert tree(users.flash) == {name: text.encode() for name, text in own.items()}


def test_a_crash_under_test_is_not_reported_by_the_boards_own_app(desk, users, trial):
    boot = "import machine\nprint('holds', machine.RTC().memory())"
    trial = with_files(trial, {"helper.py": "1 / 0", "boot.py": boot})
    (users.flash / "boot.py").write_text(boot)
    with SerialBoard(users.port, trial.settings) as board:
        board.start(trial)
        board.log.wait_for(r"holds b'.*ZeroDivisionError")
        mark = users.log.mark()
    users.log.wait_for("online as own", since=mark)
    held = [line.text for line in users.log.lines(mark) if "holds" in line.text][-1]
    assert "ZeroDivisionError" not in held


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"\0\xffown", b"\0\xffown"),
        (b'mqnode1{"clock": {}, "count": 7, "relay pump": 1}', b'mqnode1{"count": 7}'),
    ],
)
def test_rtc_memory_comes_back_but_for_mqnodes_times(desk, plain, before, after):
    users = desk.board()
    main = f"import machine\nrtc = machine.RTC()\nheld = rtc.memory()\nrtc.memory({before})\n"
    write(users.flash, {"main.py": main + "print('held', held, 'end')"})
    handed_over = users.flash / "mqnode-data/rtc.json"  # Beside an app that has RTC memory.
    write(users.flash, {"mqnode-data/rtc.json": json.dumps(before.decode("latin-1"))})
    users.reset()
    users.log.wait_for("held .* end")
    with SerialBoard(users.port, plain.settings) as board:
        board.start(plain)
        board.erase_test_files()
        board.start(plain)
        board.log.wait_for("trial 2")
        mark = users.log.mark()
    assert users.log.wait_for("held .* end", since=mark).text == f"held {after} end"
    assert json.loads(handed_over.read_text()) == after.decode("latin-1")


def test_a_main_py_written_after_a_killed_run_is_kept(users, plain, monkeypatch):
    abandon(users, plain, monkeypatch)
    (users.flash / "main.py").write_text("print('newer')")
    with SerialBoard(users.port, plain.settings) as board:
        board.start(plain)
    assert (users.flash / "main.py").read_text() == "print('newer')"


def test_a_board_that_cannot_join_says_why_and_runs_its_own_app_again(users, trial, monkeypatch):
    monkeypatch.setattr("mqrig.boards.reach.JOIN_S", 1)
    users.set_wifi(False)
    mark = users.log.mark()
    with pytest.raises(RigError, match="cannot join home: no such network"):
        SerialBoard(users.port, trial.settings)
    users.log.wait_for("boot own", since=mark)


def test_a_board_that_joins_only_at_low_power_is_tested_at_that(desk, trial, monkeypatch):
    monkeypatch.setattr("mqrig.boards.reach.JOIN_S", 1)
    weak = desk.board(max_txpower_dbm=8.5)
    with SerialBoard(weak.port, trial.settings) as board:
        board.start(trial)
        board.log.wait_for("online as trial")
        (settings,) = weak.flash.rglob("node.json")
        assert json.loads(settings.read_text())["wifi"]["txpower_dbm"] == 8.5


def test_a_run_without_wifi_is_refused_before_the_port_is_opened(desk):
    with pytest.raises(UsageError, match=r"needs a network"):
        SerialBoard(str(paths.FIRMWARE / "no port"), desk.settings(wifi=None))


def test_a_board_that_cannot_reach_the_rigs_broker_points_at_the_firewall(desk):
    with Bench(desk.settings(), port=desk.board().port, app=desk.app) as rig:
        rig.start(wait=False)
        rig.board.log.wait_for("tcp failed")
        with pytest.raises(RigError, match="let it through the firewall"):
            rig.wait_online(0, 0, timeout_s=0.1)


def test_a_test_finds_the_apps_data_files_and_nothing_that_the_last_one_stored(desk, users):
    main = "import os\nprint('found', open('table').read(), 'own' in os.listdir())\n"
    main += (
        "for name in 'table', 'own':\n    with open(name, 'w') as file:\n        file.write('x')"
    )
    app = read_app(write(desk.app, {"main.py": main + "\nprint('wrote')", "table": "new"}))
    trial, found = Deployment(app, desk.settings(id="trial"), desk.broker.address, rig=True), []
    with SerialBoard(users.port, trial.settings) as board:
        for is_new_test in (True, False, True):
            if is_new_test:
                board.erase_test_files()
            since = board.log.mark()
            board.start(trial)
            found.append(board.log.wait_for("^found", since=since).text)
            board.log.wait_for("^wrote", since=since)
    assert found == ["found new False", "found x True", "found new False"]
