"""Deploys of projects as users have them, and to boards that have a past."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mqrig.boards import ports
from mqrig.boards.deploy.identity import Login
from mqrig.brokers.mosquitto import Mosquitto
from mqrig.cli.provision import BoardOptions, provision
from mqrig.errors import CheckFailed, UsageError
from support.provision import halted, tree, write, write_app
from support.updating import CUTTER

LOOP = "import time\nwhile True:\n    time.sleep_ms(20)\n"
NO_SETTINGS = {"wifi": None, "broker": {}}


def config_of(board):
    [folder] = re.findall(r"mqrig/settings-[\w-]+", (board.flash / "main.py").read_text())
    return json.loads((board.flash / folder / "node.json").read_text())


def test_a_plain_project_replaces_the_boards_own_which_is_saved(desk, tmp_path):
    board = desk.board()
    own = {"boot.py": LOOP, "main.py": "print('old')", "config.json": "old"}
    write(board.flash, own | {"count": "7", "time.py": "from utime import sleep_ms"})
    write(desk.app, {"boot.py": "A = open('config.json').read()", "config.json": "new"})
    write(desk.app, {"main.py": "print('read', A)"})
    board.reset()
    desk.deploy(board.port, **NO_SETTINGS)
    board.log.wait_for("read new")
    [backup] = (tmp_path / "data").rglob("backups/*")
    assert tree(backup) == {name: text.encode() for name, text in own.items()}
    assert (board.flash / "count").read_text() == "7"


@pytest.mark.parametrize(
    ("main", "outcome"),
    [
        ("print('done')", "ran to its end"),
        ("import machine\nmachine.deepsleep(10)", "slept and woke"),
        (
            f"import sys\ntry:\n 1 / 0\nexcept Exception as e:\n sys.print_exception(e)\n{LOOP}",
            "^the app runs .*printed Zero.*no mqnode to confirm",
        ),
    ],
)
def test_it_says_what_it_saw_of_a_plain_app(desk, main, outcome):
    write(desk.app, {"main.py": main})
    assert re.search(outcome, desk.deploy(desk.board().port, **NO_SETTINGS).outcome)


def test_a_node_that_crashes_at_start_gives_way_to_the_old_one(desk, stocked):
    write(desk.app, {"config.json": "1"})
    desk.deploy(stocked.port, id="old")
    write(stocked.flash, {"config.json": "edited"})
    write(write_app(desk.app, 2), {"helper.py": "\n1 / 0", "config.json": "2", "new.txt": ""})
    mark = stocked.log.mark()
    with pytest.raises(CheckFailed) as failure:
        desk.deploy(stocked.port, id="new")
    assert str(failure.value).split("\n")[1:] == [
        "  Traceback (most recent call last):",
        '    File "main.py", line 1, in <module>',
        '    File "helper.py", line 2, in <module>',
        "  ZeroDivisionError: divide by zero",
        "The previous app is back, and online.",
    ]
    stocked.log.wait_for("online as old", since=mark)
    assert (stocked.flash / "config.json").read_text() == "edited"
    assert not (stocked.flash / "new.txt").exists()
    assert config_of(stocked)["id"] == "old"


@pytest.mark.parametrize(
    "boot",
    [
        "1 / 0",
        "import sys, machine\ntry:\n 1 / 0\nexcept Exception as e:\n sys.print_exception(e)\n"
        " machine.reset()",
    ],
)
def test_a_plain_crash_brings_back_a_project_that_mqrig_did_not_deploy(desk, boot):
    board = desk.board()
    own = {"boot.py": "A = 'mine'", "main.py": "print('runs', A)", "config.json": "mine"}
    write(board.flash, own)
    write(desk.app, {"boot.py": boot, "main.py": "", "config.json": "new"})
    with pytest.raises(CheckFailed, match=r"(?s)ZeroDivisionError.* at boot.py:\d.*is back"):
        desk.deploy(board.port, **NO_SETTINGS)
    board.log.wait_for("runs mine")
    assert tree(board.flash) == {name: text.encode() for name, text in own.items()}


@pytest.mark.parametrize(("step", "cut"), [(13, "rename mqrig/trial.py"), (14, "remove boot.py")])
def test_a_cut_between_boot_py_and_main_py_is_finished_at_the_next_boot(desk, tmp_path, step, cut):
    board, counter = desk.board(), write(tmp_path, {"cut": "-1"}) / "cut"
    new = "import sys\nprint('flash' in dir(), 2)"
    own = {"boot.py": CUTTER.format(file=str(counter)), "main.py": "print(1)"}
    write(board.flash, own | {"mqrig/trial.py": new})
    with halted(board) as cable, ThreadPoolExecutor() as pool:
        counter.write_text(f"{step:8}")
        pool.submit(cable.ask, "begin", ["main.py", "boot.py"])
        assert board.log.wait_for("power cut at").text == f"power cut at {cut}"
        board.cut_power()
        board.restore_power()
        board.log.wait_for("False 2")


def test_the_port_is_opened_once_so_a_board_may_be_deaf_then(desk, stocked, monkeypatch):
    opened_s = []
    open_port = ports.open_port

    def open_deaf_port(*arguments, **options):
        line = open_port(*arguments, **options)
        opened_s.append(time.monotonic())
        write = line.write
        line.write = lambda data: time.monotonic() - opened_s[-1] > 1.5 and write(data)
        return line

    monkeypatch.setattr("mqrig.boards.ports.open_port", open_deaf_port)
    monkeypatch.setattr("mqrig.boards.console.open_port", open_deaf_port)
    assert "confirmed" in desk.deploy(stocked.port).outcome
    assert len(opened_s) == 1


def test_a_board_keeps_its_id_and_login_unless_told_otherwise(desk, stocked):

    def deploy(rule=Login.IF_GIVEN, node_id=None, url=str(desk.broker.address), **login):
        record = desk.deploy(
            stocked.port, None, 0, login=rule, id=node_id, broker={"url": url, **login}
        )
        broker = config_of(stocked)["broker"]
        return record.id, broker["username"], broker["password"]

    assert deploy(node_id="shed", username="shed", password="1") == ("shed", "shed", "1")
    assert deploy(Login.NEVER, username="attic", password="2") == ("shed", "shed", "1")
    assert deploy() == deploy(username="shed") == ("shed", "shed", "1")
    with pytest.raises(UsageError, match="must not go to another broker"):
        deploy(url="mqtt://other.test")
    assert deploy(node_id="attic", username="attic", password="2") == ("attic", "attic", "2")
    assert deploy(Login.ALWAYS) == ("attic", None, None)


def test_a_board_keeps_its_client_certificate(desk, stocked):
    with Mosquitto(schemes=["mqtts"], client_certificates=True) as broker:
        address = broker.address_for("mqtts")
        stocked.allow(address.host, address.port)
        shared = {"url": str(address), "ca": list(address.ca)}
        desk.deploy(
            stocked.port, None, 0, broker=shared | {"cert": address.cert, "key": address.key}
        )
        assert "by its own log" in desk.deploy(stocked.port, broker=shared, prefix="new").outcome


def test_a_board_from_the_first_release_takes_a_deploy_and_keeps_its_data(desk, stocked):
    folders = ["mqrig/app-0a1b2c3d", "mqrig/library-0a1b2c3d", "mqrig/settings-1700000000-0a1b2c3d"]
    config = {"format": 1, "id": "shed", "broker": {"host": "127.0.0.1", "username": None}}
    write(
        stocked.flash,
        {
            "main.py": f"# Written by mqrig at a deploy, and replaced at the next.\n{folders}",
            f"{folders[0]}/main.py": "",
            f"{folders[1]}/mqnode/launch.mpy": "",
            f"{folders[2]}/node.json": json.dumps(config),
            "mqnode-data/setpoints.json": "{}",
        },
    )
    assert desk.deploy(stocked.port).id == "shed"
    assert (stocked.flash / "mqnode-data/setpoints.json").read_text() == "{}"
    desk.deploy(stocked.port)
    assert not any((stocked.flash / folder).exists() for folder in folders)


def test_an_app_imports_the_module_that_it_has_rewritten(desk):
    main = "import config\nprint('limit', config.N)\nwith open('config.py', 'w') as f:\n"
    write(desk.app, {"main.py": main + " f.write('N = 2')", "config.py": "N = 1"})
    board = desk.board()
    desk.deploy(board.port)
    mark = board.log.mark()
    desk.deploy(board.port)
    assert [line.text for line in board.log.lines(mark) if "limit " in line.text] == ["limit 2"]


@pytest.mark.parametrize(("client_id", "is_refused"), [("plant", True), ("plant-{id}", False)])
def test_several_boards_never_get_one_client_id(tmp_path, client_id, is_refused):
    write(tmp_path, {"node.toml": f"[broker]\nclient_id = '{client_id}'"})
    with pytest.raises(UsageError) as raised:  # If not for that, then for the missing broker.
        provision(BoardOptions(config=tmp_path / "node.toml", port=["/none/a", "/none/b"]))
    assert ("cannot share the client id" in str(raised.value)) == is_refused
