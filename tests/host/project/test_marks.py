"""Marks change neither what an app does nor the line on which it does it."""

import contextlib
import io
import traceback

import pytest

from mqrig.mqtt.address import BrokerAddress
from mqrig.project.app import read_app
from mqrig.project.bundle import Deployment, build_bundle
from mqrig.settings import Settings

MARKS = {
    "_mq_enter": lambda _: 0,
    "_mq_leave": lambda _, result=None: result,
    "_mq_handler": lambda _, function: function,
}
PROGRAMS = [
    "if 1:\r\n\tx = 'é\t'; print(x, sorted(\r\n\t\tmap(repr, [1]))); print(f'{repr(x)}')\r\n",
    "n = 0\nwhile n < 3: n += 1\nfor a in 1, 2: print(a)\nfor a in range(*[2]): print(a, n)",
    "class A(dict):\n    def __init__(self):\n        super().__init__(a=1)\nprint(A())  # end",
    "def f():\n    while (yield print(1)): pass\nprint(list(f()), sum(a for a in range(3)))",
    "class P:\n    def irq(self, f=0, handler=0): (f or handler)(1)\n"
    "P().irq(print); P().irq(handler=print)",
    "def f(x):\n    return divmod(\n        1,\n        x,\n    )\nprint(f(1))\nf(0)",
    "for f in (dir, divmod, {}.popitem):\n    try: f()\n    except (KeyError,) as e: print(e)\n"
    "    except: print(2)",
]


def marks_of(tmp_path, text, **others):
    for name, content in {"main": text, **others}.items():
        (tmp_path / f"{name}.py").write_bytes(content.encode())
    return read_app(tmp_path).marks


def outcome(code):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(code, dict(MARKS))
        except ZeroDivisionError as error:
            print([each.lineno for each in traceback.extract_tb(error.__traceback__)])
    return printed.getvalue()


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_marked_program_does_the_same_on_the_same_lines(tmp_path, program):
    marked = marks_of(tmp_path, program).texts["main.py"]
    assert marked.count(b"_mq_") > 1
    assert outcome(marked) == outcome(program) != ""


@pytest.mark.parametrize("handler", ["except:", "except ZeroDivisionError as error:"])
def test_a_line_that_has_raised_holds_the_loop_no_longer(tmp_path, handler):
    marked, lines = marks_of(tmp_path, f"try: divmod(1, 0)\n{handler} heard = lines[:]"), []
    marks = {"_mq_enter": lines.append, "_mq_leave": lambda to, kind=None: lines.append(to) or kind}
    exec(marked.texts["main.py"], names := {"lines": lines, **marks})
    assert names["heard"] == [1, 0]


def test_libraries_and_the_inside_of_quick_loops_are_left_bare(tmp_path):
    main = "import oled, own\nfor x in range(128):\n    oled.pixel(x)\n    time.sleep(1)\n"
    marks = marks_of(tmp_path, main, oled="# MIT licence\nshow()", own="show()")
    assert [each.place for each in marks.sites] == ["main.py:2", "main.py:4", "own.py:1"]


def test_a_module_that_uses_the_client_is_the_apps_and_one_never_imported_is_not(tmp_path):
    marks = marks_of(tmp_path, "import app", app="# MIT licence\nc.check_msg()", old="sleep(1)")
    assert [each.place for each in marks.sites] == ["app.py:2"]


@pytest.mark.parametrize(
    "line",
    [
        'print(wlan.connect("Attic", "open sesame"))',
        'client.publish("channels/1/publish/SESAME34K7QW2ZXA", "1")',
        'print("The password is sesame")',
        '# wlan.connect("Attic", "sesame")',
        "x = 1  # sesame22",
        "DOOR_CODE = 4711",
        "KEY = bytes([47, 11, 47, 11])",
    ],
)
def test_a_listing_shows_no_secret_wherever_it_stands(tmp_path, line):
    (listed,) = marks_of(tmp_path, line).sources["main.py"]
    assert "sesame" not in listed.lower()
    assert "47" not in listed


def test_a_listing_shows_no_secret_whatever_it_is_called(tmp_path):
    main = 'wlan.connect("Attic", "hunter22")  # pw: hunter1\nK = {"a_key": """hunter\n3"""}\n'
    main += 'url = f"http://a:hunter4@{host}"\nclient.publish(b"shed/temp", "on")\n'
    assert marks_of(tmp_path, main).sources["main.py"] == [
        'wlan.connect("***", "***")  # ***',
        'K = {"a_key": "***"}',
        "",
        'url = "***"',
        'client.publish(b"shed/temp", "on")',
    ]


@pytest.mark.parametrize("rig", [False, True])
def test_only_a_test_run_carries_marks(tmp_path, rig):
    (tmp_path / "main.py").write_text("from mqnode import Node\nprint(Node())")
    broker = BrokerAddress.parse("mqtt://127.0.0.1")
    settings = Settings.model_validate({"wifi": {"ssid": "shed"}})
    files = build_bundle(Deployment(read_app(tmp_path), settings, broker, rig)).files()
    assert any(b"_mq_enter" in each for each in files.values()) == rig
    assert any(name.endswith("mqmarks.mpy") for name in files) == rig


def test_an_app_is_marked_again_only_after_an_edit(tmp_path):
    first = marks_of(tmp_path, "read()")
    assert marks_of(tmp_path, "read()") is first
    assert [site.does for site in marks_of(tmp_path, "write()").sites] == ["write"]
