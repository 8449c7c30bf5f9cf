"""Marks an app's calls, so that firmware/mqmarks.py can tell which line holds the loop.

Marks are put into the text of a line, so every line keeps its number.
"""

import ast
import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any

from mqrig.project.constants import UNKNOWN, Evaluate, value_of
from mqrig.project.listing import listing
from mqrig.project.source import Edit, calls_in, parse, span, splice

SLEEP, WAIT, COMPUTING = "time.sleep", "(wait)", "computing"
TIMER, PIN = "timer callback", "pin callback"

_CREDITS = re.compile(
    rb"""(?i)(\s*#.*\n){0,40}?\s*(#|"{3}|'{3}).*\b(copyright|licen[cs]e|driver|library)\b"""
)
_CLIENT = re.compile(rb"(?m)^class MQTT(Client|_base)\b")
_USES_CLIENT = re.compile(rb"MQTTClient\(|\.(check_msg|wait_msg|subscribe|publish)\(|mqnode")
# Calls that take no time, and those that the compiler or the loop's own record must see bare.
_BARE = re.compile(
    r"const|super|range|len|int|float|str|bytes?|bytearray|bool|abs|min|max|round|ord|chr|hex|type"
    r"|isinstance|enumerate|zip|append|pop|items|keys|values?|on|off|toggle|encode|decode|format"
    r"|(starts|ends)with|strip|split|lower|upper|ticks_\w+|time|feed|create_task|run_async"
)
# In a `for` loop a mark may cost as much as the call, so only these get one there.
_MAY_WAIT = re.compile(
    r"(?i).*(sleep|delay|wait|msg|measure|read|write|publish|show|connect|recv|send|accept|poll).*"
    r"|post|step|collect"
)
_NODE_RUNS = re.compile(r"(?i)node.*\.run$")  # mqnode accounts for its own time.
_SLEEPS_S = {"sleep": 1, "sleep_ms": 1e-3, "sleep_us": 1e-6, "lightsleep": 1e-3}
_FOR = (ast.For, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Site:
    file: str
    line: int
    text: str
    does: str
    """One of the names above, or else what it calls."""
    function: str
    runs_later: bool
    """It is in a function or in the last loop, and so need not belong to the start."""
    period_s: float | None = None
    """Of a sleep or a timer, if the source shows it."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


class Marks:
    def __init__(
        self,
        files: Iterable[tuple[str, bytes]],
        entries: Sequence[str],
        imports: Set[str] | None,
        mqnode: bool,
    ) -> None:
        self.sites: list[Site] = []
        """The board calls the first of them 1."""
        self.sources: dict[str, list[str]] = {}
        self.texts: dict[str, bytes] = {}
        """Each module with its marks."""
        for name, content in files:
            if name.endswith(".py") and (tree := parse(content)):
                may_run = imports is None or not imports.isdisjoint(
                    name.removesuffix(".py").split("/")
                )
                own = name in entries or (may_run and not _is_library(name, content))
                lines = self.sources[name] = listing(content, tree)
                marked = splice(
                    content, _Marker(name, lines, tree, self.sites, mqnode).inserts(own)
                )
                # Or a board that idles after its main.py would seem to be in the last loop.
                self.texts[name] = marked + b"\n_mq_leave(0)\n" * (name in entries)


def _is_library(name: str, content: bytes) -> bool:
    """What uses an MQTT client is the app, whatever its folder or its licence."""
    if _USES_CLIENT.search(content):
        return bool(_CLIENT.search(content))
    return name.startswith("lib/") or bool(_CREDITS.match(content) or _CLIENT.search(content))


class _Marker:
    def __init__(
        self, file: str, lines: list[str], tree: ast.Module, sites: list[Site], mqnode: bool
    ) -> None:
        self._lines = lines
        self._file, self._tree, self._sites, self._mqnode = file, tree, sites, mqnode
        self._inserts: list[Edit] = []
        self._function = ""
        loops = [node for node in ast.walk(tree) if isinstance(node, _FOR)]
        self._called_in_loops = {_name(call) for loop in loops for call in calls_in(loop)}
        self._constants = {
            ast.unparse(node.targets[0]): node.value
            for node in tree.body
            if isinstance(node, ast.Assign)
        }

    def inserts(self, own: bool) -> list[Edit]:
        """A library's time goes to the line that called it, so only its handlers are marked."""
        if own:
            self._visit(self._tree, hot=False, marked_line=0)
            for node in ast.walk(self._tree):
                if isinstance(node, ast.ExceptHandler):
                    self._mark_except(node)
        for call in calls_in(self._tree):
            self._mark_handler(call, own)
        return self._inserts

    def _visit(self, node: ast.AST, hot: bool, marked_line: int) -> None:
        """`marked_line` is that of the marked call which this node lies in."""
        function, children = self._function, list(ast.iter_child_nodes(node))
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                if any("micropython." in ast.unparse(each) for each in node.decorator_list):
                    return  # Machine code.
                self._function, children = node.name, list(node.body)
                hot = node.name in self._called_in_loops
            case ast.JoinedStr():
                return
            case ast.Lambda():
                marked_line = 0
            case ast.Await(value) if not _BARE.fullmatch(_name(value)):
                closing = ",1)" if _name(value) in _SLEEPS_S else ")"
                self._wrap(value, f"_mq_awaited({self._site_of(value, awaited=True)},", closing)
                marked_line = value.lineno
            case ast.Call() if node.lineno != marked_line and _is_marked(node, hot):
                sleeps = self._mqnode and _name(node) == "sleep" and not _sleeps(node)
                enter = "_mq_last_call" if sleeps else "_mq_enter"
                self._wrap(node, f"_mq_leave({enter}({self._site_of(node)}),")
                marked_line = node.lineno
            case ast.For():
                self._mark_for(node)
        for before, child in zip([None, *children], children, strict=False):
            if isinstance(child, ast.While) and not any(map(_is_marked, calls_in(child))):
                self._mark_while(child, before)
            self._visit(child, hot or isinstance(node, _FOR), marked_line)
        self._function = function

    def _mark_for(self, loop: ast.For) -> None:
        """Its line keeps the loop until the next mark. `range` must stay in the compiler's view."""
        given = loop.iter
        if isinstance(given, ast.Call) and _name(given) == "range" and given.args:
            given = given.args[0]
        if not isinstance(given, ast.Starred):
            self._wrap(given, f"_mq_leave({self._site(loop, COMPUTING)},(", "))")

    def _mark_while(self, loop: ast.While, before: ast.AST | None) -> None:
        """Once before it where there is room, and else at each test of its condition."""
        site = self._site(loop, COMPUTING)
        if isinstance(before, ast.Assign | ast.Expr) and before.col_offset == loop.col_offset:
            self._wrap(before, "", f";_mq_leave({site})")
        else:
            self._wrap(loop.test, f"_mq_leave({site},(", "))")

    def _mark_except(self, clause: ast.ExceptHandler) -> None:
        """Or the line that has raised would keep the loop."""
        if clause.type:
            self._wrap(clause.type, "_mq_leave(0,(", "))")
        else:
            end = clause.lineno, clause.col_offset + len("except")
            self._inserts.append((end, end, " _mq_leave(0,BaseException)"))

    def _mark_handler(self, call: ast.Call, own: bool) -> None:
        named = {each.arg: each.value for each in call.keywords}
        if _name(call) == "irq" and isinstance(call.func, ast.Attribute):
            does, period_ms, given = PIN, None, named.get("handler", next(iter(call.args), None))
        elif _name(call) in ("init", "Timer"):
            periodic = "ONE_SHOT" not in ast.unparse(call)
            does, given = TIMER, named.get("callback")
            period_ms = self._number(named.get("period")) if periodic else None
        else:
            return
        if given and not isinstance(given, ast.Starred):
            site = own and self._site(call, does, period_ms and period_ms / 1000)
            self._wrap(given, f"_mq_handler({site:d},")

    def _site_of(self, call: ast.expr, awaited: bool = False) -> int:
        if isinstance(call, ast.Call) and _name(call) in _SLEEPS_S and (awaited or _sleeps(call)):
            length = self._number(next(iter(call.args), None))
            period_s = length and length * _SLEEPS_S[_name(call)]
            return self._site(call, WAIT if awaited else SLEEP, period_s)
        return self._site(call, _name(call) or COMPUTING)

    def _site(self, node: ast.expr | ast.stmt, does: str, period_s: float | None = None) -> int:
        line, function = node.lineno, self._function
        text = self._lines[line - 1].removesuffix("# ***").strip()
        later = line >= self._tree.body[-1].lineno
        site = Site(self._file, line, text, does, function, later or bool(function), period_s)
        self._sites.append(site)
        return len(self._sites)

    def _number(self, node: ast.expr | None) -> float | None:
        value = node and value_of(node, self._constant)
        return value if isinstance(value, int | float) else None

    def _constant(self, node: ast.expr, value: Evaluate) -> Any:
        given = self._constants.get(ast.unparse(node))
        return value(given) if given else UNKNOWN

    def _wrap(self, node: ast.expr | ast.stmt, opening: str, closing: str = ")") -> None:
        """What is wrapped later lies further in, wherever two marks meet."""
        start, end = span(node)
        self._inserts.insert(0, (end, end, closing))
        self._inserts.append((start, start, opening))


def _name(call: ast.expr) -> str:
    match call:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return name
    return ""


def _is_marked(call: ast.Call, hot: bool = False) -> bool:
    if _NODE_RUNS.search(ast.unparse(call.func)):
        return False
    return bool(_MAY_WAIT.fullmatch(_name(call)) if hot else not _BARE.fullmatch(_name(call)))


def _sleeps(call: ast.Call) -> bool:
    """`node.sleep()` and a display's `sleep()` are something else."""
    return bool(re.fullmatch(r"(u?time\.|machine\.)?\w+", ast.unparse(call.func)))
