"""The linker's output, run by MicroPython beside the source that it came from."""

import subprocess
import textwrap
from pathlib import Path

import pytest

from mqrig.project import library
from mqrig.project.linker import Linker
from mqrig.project.linker.source import Interface, LinkError
from mqrig.util import paths, programs

PACKAGE = {
    "__init__": """
        import sys
        from kit.face import Face
        __all__ = ("Face",)

        def report(function):
            try:
                function()
            except Exception as error:
                sys.print_exception(error)
    """,
    "tally": """
        import struct
        from micropython import const
        STEP = const(2)
        _DOWN = const(-2 * 2)
        total = 0

        def _write():
            pass

        def add(times):
            global total
            total += STEP * times + _DOWN ** 2
            return struct.pack("B", total)
    """,
    "base": """
        import sys
        total = "another module's"

        class Base:
            def __init__(self):
                self._secret, self._machine, self._named = 1, 2, 3

            @property
            def _double(self):
                return 2 * self._secret

            @_double.setter
            def _double(self, value):
                self._secret = value // 2

            def total(self, *, scale=1):
                self._double = 8
                found = getattr(self, "_named"), bool(sys.implementation._machine)
                return total, self._double * scale, found

        class Part:
            def __init__(self, made=False):
                if made:
                    self.reading = 1

            def look(self):
                return self.reading

        def fail(reason):
            for _ in range(3):
                pass


            _write(reason)

        def _write(reason):
            raise ValueError(reason)
    """,
    "face": """
        from kit import base, tally
        from kit.base import Base
        from kit.tally import STEP, add

        class Face(Base):
            def scopes(self, first, add=add):
                def inner(base, more=first):
                    nonlocal first
                    first += STEP
                    return base + more + first
                try:
                    base.fail("no")
                except ValueError as tally:
                    caught = str(tally)
                return [first for first in range(first)], inner(1), add(1), caught

            def later(self):
                from kit import extra
                from kit.tally import STEP as step
                tally.total = 100
                return extra.run(step), tally.total, self.total(scale=2)

            def fail(self):
                from kit.extra import fail
                fail()

            def miss(self):
                base.Part().look()
    """,
    "extra": """
        from binascii import hexlify
        from kit import tally
        from kit.base import fail as _fail
        from kit.tally import STEP

        def run(times):
            from kit import base
            tally.total += STEP
            return hexlify(tally.add(times)), base.total

        def fail():
            _fail("deep")
    """,
}


@pytest.fixture
def run(tmp_path):
    def run(script, modules=PACKAGE, linked=True, pages=None, inner=()):
        folder = tmp_path / "source"
        sources = {f"kit/{name}.py": textwrap.dedent(text) for name, text in modules.items()}
        lay_out({name: text.encode() for name, text in sources.items()}, folder)
        if linked:
            interface = Interface(public=("face", "tally", "late"), pages=pages or {}, inner=inner)
            files = Linker(folder / "kit", interface).files()
            folder = lay_out(files, tmp_path / "linked")
        return micropython(script, folder)

    return run


def lay_out(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def micropython(script, *folders):
    command = [*programs.micropython(), "-c", script]
    path = ":".join(map(str, folders))
    done = subprocess.run(command, env={"MICROPYPATH": path}, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_linked_package_computes_what_its_source_does(run):
    script = """
import sys
from kit import Face, tally
from kit.tally import add
print("kit.extra" in sys.modules, Face().scopes(first=3), Face().later(), add(times=0), tally.total)
"""
    assert run(script) == run(script, linked=False)
    assert run(script).startswith("False ([0, 1, 2], 9, ")


NESTED = {
    "__init__": """
        from kit.high.high import run
        __all__ = ("run",)
    """,
    "tally": "from kit.low.tally import add\n__all__ = ('add',)",
    "low/__init__": "from micropython import const\nfrom kit.low.tally import add\nAny = None",
    "low/tally": "def add(a, b):\n    return a + b",
    "high/__init__": "",
    "high/high": """
        import sys

        def run():
            from kit.high import rare
            from kit.high.rare import twice
            name = rare.__name__
            results = rare.twice(1), twice(2), sys.modules.pop(name) is rare
            parent, _, child = name.rpartition(".")
            delattr(sys.modules[parent], child)
            return results
    """,
    "high/rare": """
        from kit.low import Any, add, const, tally
        _NONE = const(0)

        def twice(a: Any):
            return tally.add(a, add(a, _NONE))
    """,
}


def test_subpackages_work_as_in_the_source(run):
    script = "import kit; from kit.tally import add; print(kit.run(), kit.run(), add(1, 2))"
    expected = "(2, 4, True) (2, 4, True) 3\n"
    assert run(script, NESTED) == run(script, NESTED, linked=False) == expected


def test_inner_attributes_are_renamed_unless_others_may_use_them(run):
    inner = """
        import io

        class Counter:
            def __init__(self):
                self.count_so_far, self.seek, self.limit = 1, 2, 3

        class Double(Counter):
            def both(self):
                self.extra = 4
                return self.count_so_far, self.extra, self.seek, self.limit

        class _Sink:
            def write(self, text):
                print("wrote", text)

        def work(stream: io.BytesIO):
            counter = Double()
            _Sink().write("this")
            return counter, counter.both(), stream.seek(0)
    """
    script = """
import io, kit
counter, *results = kit.work(io.BytesIO())
print(results, [hasattr(counter, name) for name in ("count_so_far", "both", "seek")])
"""
    output = run(
        script, {"__init__": "from kit.inner import work\n__all__ = ['work']", "inner": inner}
    )
    assert output == "wrote this\n[(1, 4, 2, 3), 0] [False, False, True]\n"


def test_an_assignment_of_several_values_allocates_nothing(run):
    modules = {"__init__": "def swap(a, b):\n    a, b = b, a if a else -1\n    return a - b"}
    script = "import kit, micropython as m; m.heap_lock(); print(kit.swap(1, 3)); m.heap_unlock()"
    assert run(script, modules) == "2\n"


@pytest.mark.parametrize(
    ("method", "ending"),
    [("fail", "in _write\nValueError: deep\n"), ("miss", "has no attribute 'reading'\n")],
)
def test_a_traceback_is_that_of_the_source(run, tmp_path, method, ending):
    script = f"import kit; kit.report(kit.Face().{method}); kit.report(kit.Face().{method})"
    expected = run(script, linked=False).replace(f"{tmp_path}/source/", "")
    assert run(script) == expected
    assert expected.endswith(ending)
    assert b"reading" not in (tmp_path / "linked/kit/__init__.mpy").read_bytes()


PAGES = {
    "_cold": "Base.__init__ Part.__init__ Face.scopes add",
    "_failing": "Part.look Face.miss base.fail",
}


def test_paged_functions_stay_on_flash_and_work_as_in_the_source(run, tmp_path):
    script = """
import kit
for _ in range(2):
    print(kit.Face().scopes(first=3), kit.Face().later())
    kit.report(kit.Face().miss)
    for page in ("_cold", "_failing"):  # As mqnode's loader lets go of them.
        kit.__dict__.pop(page, None), kit.sys.modules.pop("kit." + page, None)
"""
    expected = run(script, linked=False).replace(f"{tmp_path}/source/", "")
    assert run(script, pages=PAGES) == expected
    assert expected.count("has no attribute 'reading'") == 2
    assert b"no\0" in (tmp_path / "linked/kit/_cold.mpy").read_bytes()
    assert b"no\0" not in (tmp_path / "linked/kit/__init__.mpy").read_bytes()


def test_an_inner_class_and_its_heir_find_paged_methods_and_sentences(run, tmp_path):
    modules = {
        "__init__": """
            import sys
            from kit.inner import Heir, Inner
            def report(by):
                print(Heir(3).grow(by=1), Heir(3).twice(), hasattr(Inner(3), "lacking"))
                try:
                    Inner(3).grow(by).lacking
                except Exception as error:
                    sys.print_exception(error)
        """,
        "inner": """
            class Inner:
                def __init__(self, size):
                    self.size = size
                def grow(self, by):
                    if by < 0:
                        raise ValueError("it cannot grow by %d" % by)
                    return self.size + by if by else self
                def twice(self):
                    return 2 * self.size
            class Heir(Inner):
                def twice(self):
                    return -Inner.twice(self)
        """,
    }
    script = "import kit; kit.report(-1); kit.report(0)"
    expected = run(script, modules, linked=False).replace(f"{tmp_path}/source/", "")
    pages = {"_cold": "Inner.__init__ Inner.grow Inner.twice Heir.twice"}
    assert run(script, modules, pages=pages) == expected
    assert expected.startswith("4 -6 False\n")
    assert "in grow\nValueError: it cannot grow by -1\n" in expected
    assert expected.endswith("'Inner' object has no attribute 'lacking'\n")
    assert b"cannot grow" not in (tmp_path / "linked/kit/_cold.mpy").read_bytes()


def test_a_whole_module_stays_on_flash_and_leaves_no_short_text_behind(run, tmp_path):
    modules = {
        "__init__": """
            import sys
            def greet(name):
                from kit.rare import Greeter
                try:
                    print(Greeter().greet(name))
                except Exception as error:
                    sys.print_exception(error)
        """,
        "rare": """
            _WORD = "Grüezi"
            class Greeter:
                def greet(self, name):
                    return _joined({"one": _WORD, "": "z"}["one"], name)
            def _joined(word, name):
                return word + ", " + name
        """,
    }
    script = "import kit; kit.greet('you'); kit.greet(None)"
    expected = run(script, modules, linked=False).replace(f"{tmp_path}/source/", "")
    assert run(script, modules, pages={"_cold": "rare.*"}) == expected
    assert expected.startswith("Grüezi, you\n")
    assert "line 7, in _joined\n" in expected
    assert not (tmp_path / "linked/kit/rare.mpy").exists()
    names = micropython(f"{script}; __import__('micropython').qstr_info(1)", tmp_path / "linked")
    assert "Q(Greeter)" in names
    assert "Q(Grüezi)" not in names


def test_an_attribute_that_a_module_has_cannot_be_declared_inner(run):
    with pytest.raises(LinkError, match="fail is no inner attribute"):
        run("", inner=["fail"])


def test_a_page_must_name_functions_that_exist(run):
    with pytest.raises(LinkError, match=r"no Face\.gone to page"):
        run("", pages={"_cold": "Face.gone"})


def test_a_traceback_is_printed_even_without_the_table(run, tmp_path):
    run("")
    (tmp_path / "linked/kit/_lines.txt").unlink()
    output = micropython("import kit; kit.report(kit.Face().fail)", tmp_path / "linked")
    assert output.endswith("ValueError: deep\n")


def test_a_class_that_an_app_holds_has_the_names_of_its_source(run):
    script = """
from kit import Face
class Own(Face):
    def _double(self):
        return self._secret
print(sorted(dir(Face())), Own()._double())
"""
    assert run(script) == run(script, linked=False)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("from kit import base\nprint(base)", "merged module base as a value"),
        ("from kit.base import *", "from full.name import name"),
        ("from kit import base\nbase.missing()", "base has no missing"),
    ],
)
def test_what_cannot_be_merged_is_refused(run, source, reason):
    with pytest.raises(LinkError, match=reason):
        run("", {"__init__": source, "base": ""})


def test_mqgaps_loads_without_mqnode(tmp_path):
    script = "import sys, mqgaps; print(list(sys.modules))"
    assert micropython(script, lay_out(library.library_files(), tmp_path)) == "['mqgaps']\n"


def test_the_code_that_shapes_the_heap_loads_without_mqnode(tmp_path):
    script = "import sys; sys.modules['esp32'] = sys; import heap; print(sorted(sys.modules))"
    folder = lay_out(library.library_files(), tmp_path) / "mqnode"
    assert micropython(script, folder) == "['esp32', 'heap']\n"


def test_the_manuals_names_and_keywords_outlast_linking(tmp_path):
    script = f"""
import os, fakes
os.chdir({str(tmp_path)!r})
from mqnode import Node, log
from mqnode.log import debug, error, info, warn
from mqnode.setpoint import Setpoint
node = Node(settings={{"broker": {{"host": "127.0.0.1"}}, "loop": {{"log_level": "error"}}}})
node.every(10, first_ms=5)(print)
node.after(10, print).cancel()
node.clock.set(unix_ms=1_800_000_000_000)
node.publish(topic="a", payload="b", qos=1, retain=True, max_age_ms=9000)
node.subscribe(filter="a", handler=print, qos=1)
node.telemetry(data=1, qos=1)
limit = Setpoint(node, "limit", 3, low=1, high=5, step=1)
node.stop(timeout_ms=10, connect=False)
print(node.clock.now_ms(), node.backlog, node.online, node.running, node.config, limit.value)
"""
    fakes = Path(__file__).parents[2] / "firmware/unit"
    output = micropython(
        script, lay_out(library.library_files(), tmp_path), fakes, programs.umqtt()
    )
    assert output == "1800000000000 2 False False {} 3\n"


def test_the_cache_follows_the_source_and_outlives_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "FIRMWARE", tmp_path)
    monkeypatch.setattr(paths, "cache_dir", lambda: tmp_path)
    first = library.package_files(lay_out({"__init__.py": b"x = 1"}, tmp_path / "kit").name)
    next(tmp_path.glob("linked/*")).write_bytes(b"rot")
    assert library.package_files("kit") == first
    with monkeypatch.context() as patch:
        patch.delattr(library, "Linker")
        assert library.package_files("kit") == first
    (tmp_path / "kit/__init__.py").write_text("x = 2")
    assert library.package_files("kit") != first
