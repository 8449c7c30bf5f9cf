"""What a module's text says about the files and names that it needs."""

import ast
import functools
import itertools
import re
import symtable
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Name = tuple[str, ...]
Place = tuple[int, int]
"""A line and a column, as `parse` counts them."""
Edit = tuple[Place, Place, str]
_UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
_LOADERS = {"__import__", "exec", "execfile"}
_PATH_CALL = re.compile(r"\b(path\.(append|insert|extend)|chdir)$")
_BROWSING_CALL = re.compile(r"\b(chdir|i?listdir)$")


class Import(NamedTuple):
    module: Name
    members: tuple[str, ...]
    """Of `from module import ...`; each may be a module too."""
    line: int
    is_optional: bool
    """In a `try` or an `if`, so the app may well do without it."""


class ModuleFacts(NamedTuple):
    imports: tuple[Import, ...]
    strings: frozenset[str]
    path: tuple[str, ...] = ()
    """The folders that it adds to `sys.path`, or changes to."""
    browsed: tuple[str, ...] = ()
    """The folders that it lists, or changes to."""
    loads_by_name: bool = False
    """It may import what no `import` statement names."""


@functools.lru_cache(maxsize=1024)
def read_source(content: bytes, package: Name = ()) -> ModuleFacts:
    """Of bytecode, and of text that CPython refuses, any word may be a name."""
    if not (tree := parse(content)):
        words = re.findall(r"[\w./%{}-]+", _text(content), re.ASCII)
        return ModuleFacts((), quoted(content).union(words), loads_by_name=True)
    nodes = list(ast.walk(tree))
    comments = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return ModuleFacts(
        tuple(_imports(tree, package, is_optional=False)),
        frozenset(text for node in nodes if node not in comments for text in _string(node)),
        tuple(_given_to(_PATH_CALL, nodes)),
        tuple(_given_to(_BROWSING_CALL, nodes)),
        any(isinstance(node, ast.Name) and node.id in _LOADERS for node in nodes),
    )


def parse(content: bytes) -> ast.Module | None:
    """None for the few things that MicroPython takes and CPython refuses."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(_text(content))
    except _UNREADABLE:
        return None


def span(node: ast.expr | ast.stmt) -> tuple[Place, Place]:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


def splice(content: bytes, edits: Iterable[Edit]) -> bytes:
    """Edits at one place keep their order."""
    lines = content.splitlines(keepends=True)
    starts = [0, *itertools.accumulate(map(len, lines))]

    def offset(number: int, column: int) -> int:
        line = lines[number - 1]
        if _text(line).encode() != line:  # The parser saw it decoded, its tabs expanded.
            column = max(n for n in range(len(line) + 1) if len(_text(line[:n]).encode()) <= column)
        return starts[number - 1] + column

    edited, done = bytearray(), 0
    for start, end, text in sorted(edits, key=lambda edit: edit[0]):
        edited += content[done : offset(*start)] + text.encode()
        done = offset(*end)
    return bytes(edited + content[done:])


def calls_in(tree: ast.AST) -> Iterator[ast.Call]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Call))


def quoted(content: bytes) -> frozenset[str]:
    """What may be a file's name in any text: between quotes, in url(...), or after `=`."""
    return frozenset(re.findall(r"""(?<=["'(=])[^"'()=<>\r\n]{1,200}""", _text(content)))


def shares_variables(first: bytes, second: bytes) -> bool:
    """Whether `second` needs the very namespace of `first`, so that a copy of it will not do."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tables = [symtable.symtable(_text(text), "", "exec") for text in (first, second)]
    except _UNREADABLE:
        return True
    inner, later = ([*_globals_in_functions(table)] for table in tables)
    imported = {symbol.get_name() for symbol in tables[0].get_symbols() if symbol.is_imported()}
    later += tables[1].get_symbols()
    used_later = {symbol.get_name() for symbol in later}
    bound_later = {symbol.get_name() for symbol in later if symbol.is_assigned()}
    bound_later |= {symbol.get_name() for symbol in later if symbol.is_imported()} - imported
    has_star = any("*" in each.members for each in read_source(second).imports)
    defined = set(tables[0].get_identifiers())
    return any(
        symbol.get_name() in (used_later if symbol.is_declared_global() else bound_later)
        or symbol.get_name() == "globals"
        or (has_star and symbol.get_name() not in defined)
        for symbol in inner
    )


def _text(content: bytes) -> str:
    return content.decode(errors="replace").expandtabs()  # As MicroPython counts an indent.


def _imports(node: ast.AST, package: Name, is_optional: bool) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield Import(tuple(alias.name.split(".")), (), node.lineno, is_optional)
    elif isinstance(node, ast.ImportFrom):
        base = package[: max(0, len(package) + 1 - node.level)] if node.level else ()
        module = base + (tuple(node.module.split(".")) if node.module else ())
        yield Import(module, tuple(alias.name for alias in node.names), node.lineno, is_optional)
    elif not isinstance(node, ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child, package, is_optional or _guards(node))


def _guards(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return "__name__" not in ast.unparse(node.test)
    return isinstance(node, ast.Try) and bool(node.handlers)


def _string(node: ast.AST) -> list[str]:
    if not isinstance(node, ast.Constant) or not isinstance(node.value, str | bytes):
        return []
    return [node.value if isinstance(node.value, str) else node.value.decode(errors="replace")]


def _given_to(function: re.Pattern[str], nodes: list[ast.AST]) -> Iterator[str]:
    """The strings in its arguments, and in what is assigned to the names among those."""
    calls = [n for n in nodes if isinstance(n, ast.Call) and function.search(_name(n.func))]
    parts = [part for call in calls for each in call.args for part in ast.walk(each)]
    names = {part.id for part in parts if isinstance(part, ast.Name)}
    parts += [n.value for n in nodes if isinstance(n, ast.Assign) and _name(n.targets[0]) in names]
    yield from (text for part in parts for text in _string(part))
    yield from ("" for call in calls if not call.args)  # The working folder.


def _name(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _globals_in_functions(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    for child in table.get_children():
        yield from (symbol for symbol in child.get_symbols() if symbol.is_global())
        yield from _globals_in_functions(child)
