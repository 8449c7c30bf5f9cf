"""A project on the virtual board, as a deploy lays it out."""

import dataclasses
import json
import subprocess

import pytest

from mqrig.boards.virtual import VirtualBoard
from mqrig.mqtt.address import BrokerAddress
from mqrig.project.app import read_app
from mqrig.project.bundle import Bundle, Deployment, build_bundle
from mqrig.settings import Settings
from mqrig.util import programs
from support.provision import tree, write


@pytest.fixture
def board():
    with VirtualBoard() as board:
        yield board


def boot(board):
    mark = board.log.mark()
    board.cut_power()
    board.restore_power()
    board.log.wait_for('Type "help', since=mark)
    assert board.wait_until_idle(10)
    return "\n".join(line.text for line in board.log.lines(mark))


@pytest.fixture
def run(board, tmp_path):
    def run(files, **changes):
        board.cut_power()
        app = read_app(write(tmp_path / "app", files))
        dataclasses.replace(Bundle(app), **changes).write_to(board.flash)
        return boot(board)

    return run


def test_boot_and_main_run_as_bytecode_in_one_namespace(run, board):
    said = run(
        {
            "boot.py": "try:\r\n  import nothing\r\nexcept ImportError:\r\n  A = __name__\r\n",
            "main.py": "import sys, __main__, lamp, kit.part, extra_place\nB = 2\n"
            "print(A, __name__, __main__.B, [name for name in sys.modules if 'mqnode' in name])",
            "lib/lamp.py": "import sys\nsys.path.append('/src')",
            "kit/part.py": "",
            "src/extra_place.py": "",
        }
    )
    assert "__main__ __main__ 2 []" in said
    assert [name for name in tree(board.flash) if name.endswith(".py")] == ["main.py"]
    assert not any("mqnode" in name or "node.json" in name for name in tree(board.flash))
    assert board.app_failed is False


@pytest.mark.parametrize("entry", ["boot.py", "main.py"])
def test_either_entry_runs_alone_and_crashes_as_on_a_plain_board(run, board, entry):
    said = run({entry: "import part\n\npart.fail()", "part.py": "def fail():\n    1 / 0"})
    assert (
        f'last):\n  File "{entry}", line 3, in <module>\n  File "part.py", line 2, in fail\nZero'
        in said
    )
    assert board.app_failed


@pytest.mark.parametrize("larger", ["boot.py", "main.py"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("def show():\n    print('is', n)", "n = 2\nshow()"),
        ("n = 1\ndef bump():\n    global n\n    n += 1", "bump()\nprint('is', n)"),
        ("n = 1\nshow = lambda: print('is', n)", "def f():\n    global n\n    n = 2\nf()\nshow()"),
    ],
)
def test_functions_of_boot_share_variables_with_main(run, board, first, second, larger):
    files = {"boot.py": first, "main.py": second}
    files[larger] += "\n" + "#" * 200
    assert "is 2" in run(files)
    assert next(board.flash.glob(f"mqrig/app-*/{larger[:4]}.*")).suffix == ".mpy"


@pytest.mark.parametrize("name", ["v1.2.py", "gc.py", "time.py"])
def test_a_file_of_any_name_runs(board, tmp_path, name):
    Bundle(read_app(write(tmp_path, {name: "print('as', __name__)"}) / name)).write_to(board.flash)
    assert "as __main__" in boot(board)


@pytest.mark.parametrize("own", [{}, {"machine.py": "Counter = 'own'"}], ids=["image", "own"])
@pytest.mark.parametrize("before", ["", "import machine"], ids=["boot", "trial"])
def test_a_deployed_app_sees_the_modules_that_a_plain_one_does(tmp_path, own, before):
    """An image's frozen modules may extend built-in ones, as its machine.py adds `Counter`."""
    image = write(tmp_path / "image", {"machine.py": "Counter = 'frozen'", "json.py": "more = 1"})
    main = "import json, machine, struct\nprint(machine.Counter, json.more, struct.calcsize('B'))"
    app, flash = write(tmp_path / "app", {"main.py": main, **own}), tmp_path / "flash"
    Bundle(read_app(app)).write_to(flash)

    def last_line(root, script):
        command = [*programs.micropython(), "-c", f"{script}\nexec(open('main.py').read())"]
        env = {"MICROPYPATH": str(image)}
        return subprocess.check_output(command, cwd=root, env=env, text=True).splitlines()[-1]

    assert last_line(flash, before) == last_line(app, "") == ("own 1 1" if own else "frozen 1 1")


def test_machine_code_runs(run):
    viper = "@micropython.viper\ndef twice(n: int) -> int:\n"
    viper += "    return int(uint(n)) * ptr8(b'\\2')[0]"
    native = (
        "import fast\n@micropython.native\ndef f():\n    return fast.twice(N)\nprint('is', f())"
    )
    assert "is 42" in run({"boot.py": "N = 21", "main.py": native, "fast.py": viper})


SHOW = """\
import os
print("has", open("/config.json").read(), open("www/a.txt").read(), "old.txt" in os.listdir())
"""


def test_data_files_are_at_the_root_and_the_apps_changes_last(run, board, tmp_path):
    files = {"main.py": SHOW, "config.json": "1", "www/a.txt": "a", "old.txt": ""}
    assert "has 1 a True" in run(files)
    write(board.flash, {"config.json": "edited", "count": "7"})
    (tmp_path / "app/old.txt").unlink()
    assert "has edited b False" in run({"www/a.txt": "b"})
    assert "has 2 b False" in run({"config.json": "2"})
    assert (board.flash / "count").read_text() == "7"


def test_a_newer_list_of_data_files_stops_the_app_and_moves_nothing(run, board):
    files = {"main.py": "print('has', open('format').read())", "format": "1"}
    assert "has 1" in run(files)
    [own] = board.flash.glob("mqrig/placed-*")
    own.rename(board.flash / "mqrig/spare" / own.name)  # As after a roll-back.
    write(board.flash, {"mqrig/placed-later": '{"format": 2, "files": ["format"]}'})
    before = tree(board.flash)
    assert "OSError: mqrig/placed-later is from a newer mqrig" in boot(board)
    assert tree(board.flash) == before


def test_a_borrowed_board_shows_the_app_none_of_its_files(run, board):
    own = {"config.json": "own", "stale.py": "", "lib/staler.py": ""}
    write(board.flash, own)
    app = """\
import os
open("/new", "w").close()
os.rename("/new", "config.json")
os.chdir("/www")
print("in", os.getcwd(), sorted(os.listdir("/")))
for name in ("stale", "staler"):
    try:
        __import__(name)
    except ImportError:
        print("no", name)
"""
    said = run({"main.py": app, "config.json": "test", "www/a.txt": ""}, loan=True)
    assert "in /www ['config.json', 'mqrig', 'www']\nno stale\nno staler" in said
    assert {name: (board.flash / name).read_text() for name in own} == own


def test_a_borrowed_board_that_runs_the_same_project_gets_its_data_files(run):
    files = {"main.py": "print('has', open('config.json').read())", "config.json": "1"}
    assert "has 1" in run(files)
    assert "has 1" in run(files, loan=True)


def test_the_tap_comes_before_the_app(board, tmp_path):
    tap = write(tmp_path, {"tap.py": "def install(f):\n    print(open(f + 'node.json').read())"})
    app = write(tmp_path / "app", {"boot.py": "print('app')"})
    deployment = Deployment(
        read_app(app), Settings(), BrokerAddress("b", 1), tap={"a": 1}, overrides=True
    )
    build_bundle(deployment).write_to(board.flash)
    (shipped,) = board.flash.rglob("mqtap/__init__.mpy")
    shipped.unlink()
    (tap / "tap.py").rename(shipped.with_suffix(".py"))
    lines = boot(board).split("\n")
    config = json.loads(lines[lines.index("app") - 2])
    assert (config["tap"], config["overrides"]) == ({"a": 1}, True)
