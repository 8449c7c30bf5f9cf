"""The host package keeps the layers that docs/architecture.md shows."""

import ast
import graphlib
from pathlib import Path

import pytest

import mqrig

PACKAGE = Path(mqrig.__file__).parent
# From the top. A part may import those after it.
ORDER = [
    *("__main__", "cli", "plugin", "report"),
    "measure",
    "bench",
    "fleet",
    "backend",
    "boards",
    "node",
    "project",
    *("brokers", "settings", "mqtt", "util", "errors", "__init__"),
]
FACES = ("cli", "plugin", "report")
RENDERERS = {"rich", "typer", "click", "jinja2", "matplotlib"}
MAX_LOOSE_MODULES = 7


def read(package):
    """Each module's syntax tree, by a name such as `node.topics` or `node.__init__`."""
    return {
        ".".join(path.relative_to(package).with_suffix("").parts): ast.parse(path.read_bytes())
        for path in sorted(package.rglob("*.py"))
    }


def imported(name, tree):
    """Full names, also of imports that wait inside a function or for a type checker."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = ["mqrig", *name.split(".")][: -node.level] if node.level else []
            for alias in node.names:
                yield ".".join(filter(None, [*start, node.module, alias.name]))


def own_imports(modules):
    def module_of(target):
        parent = target.rpartition(".")[0]
        guesses = (target, f"{target}.__init__", parent, f"{parent}.__init__")
        return next((guess for guess in guesses if guess in modules), "__init__")

    return {
        name: {
            module_of(target.removeprefix("mqrig."))
            for target in imported(name, tree)
            if target.startswith("mqrig.")
        }
        - {name}
        for name, tree in modules.items()
    }


def part(name):
    return name.partition(".")[0]


def upward_imports(modules):
    return [
        f"{name} imports {target}"
        for name, targets in own_imports(modules).items()
        for target in sorted(targets)
        if ORDER.index(part(target)) < ORDER.index(part(name))
    ]


def circle(modules):
    try:
        graphlib.TopologicalSorter(own_imports(modules)).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def printers(modules):
    def prints(name, tree):
        calls = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
        writes = any(call.startswith(("sys.stdout.", "sys.stderr.")) for call in calls)
        return writes or "print" in calls or RENDERERS & set(map(part, imported(name, tree)))

    return [
        name for name, tree in modules.items() if part(name) not in FACES and prints(name, tree)
    ]


@pytest.fixture(scope="module")
def modules():
    return read(PACKAGE)


def test_every_part_has_a_layer(modules):
    assert set(map(part, modules)) == set(ORDER)


def test_imports_point_down(modules):
    assert upward_imports(modules) == []


def test_no_modules_import_each_other_in_a_circle(modules):
    assert circle(modules) == []


def test_few_modules_lie_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= MAX_LOOSE_MODULES


def test_only_the_top_layer_prints_or_renders(modules):
    assert printers(modules) == []


def test_the_tests_mirror_the_layout():
    here = Path(__file__).parent
    folders = {path.relative_to(here).parts[0] for path in here.glob("*/**/test_*.py")}
    assert folders <= set(ORDER)


def test_each_kind_of_breach_is_seen():
    sources = {
        "node.a": "def late():\n    from ..boards import b",
        "boards.b": "from mqrig.node.a import late\nprint(late)",
        "util.c": "import rich.table",
    }
    modules = {name: ast.parse(source) for name, source in sources.items()}
    assert upward_imports(modules) == ["node.a imports boards.b"]
    assert set(circle(modules)) == {"node.a", "boards.b"}
    assert printers(modules) == ["boards.b", "util.c"]
