"""What the source of an mqnode app says about its own topics, and about how much it sends."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mqrig.project.app import App
from mqrig.project.constants import UNKNOWN, Evaluate, value_of
from mqrig.project.source import calls_in, parse
from mqrig.settings import Settings
from mqrig.settings.layout import KEYS

_DAY_MS = 86_400_000
_SENDERS = ("telemetry", "state", "publish", "retain")
_FIRST_PARAMETERS = ("topic", "filter", "period_ms", "duration_ms")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class TopicUse:
    action: str
    """`publish`, `retain` or `subscribe`."""
    topic: str
    """With `{id}` for the node's id."""
    place: str
    is_certain: bool
    """False under an `if`, where these settings may never lead."""


class Traffic:
    def __init__(self, app: App, settings: Settings) -> None:
        self._settings = settings
        modules = {name: parse(app.files[name]) for name in app.files if _runs(app, name)}
        self._modules = {name: tree for name, tree in modules.items() if tree}
        self._values: dict[str, list[ast.expr]] = {}
        self._functions: dict[str, ast.AST] = {}
        for node in (node for tree in self._modules.values() for node in ast.walk(tree)):
            if isinstance(node, ast.Assign):
                self._values.setdefault(_name(node.targets[0]), []).append(node.value)
            elif isinstance(node, ast.AnnAssign) and node.value:
                self._values.setdefault(_name(node.target), []).append(node.value)
            elif isinstance(node, ast.arg):  # A second meaning, so that the name is no constant.
                self._values.setdefault(node.arg, []).append(ast.Constant(UNKNOWN))
            elif isinstance(node, ast.For | ast.AugAssign):
                self._values.setdefault(_name(node.target), []).append(ast.Constant(UNKNOWN))
            elif isinstance(node, _FUNCTIONS):
                self._functions[node.name] = node

    def topics(self) -> Iterator[TopicUse]:
        for file, tree in self._modules.items():
            branches = (node for node in ast.walk(tree) if isinstance(node, ast.If | ast.IfExp))
            unsure = {call for node in branches if not _is_main(node) for call in calls_in(node)}
            for call in calls_in(tree):
                for action, topic in self._topics_of(call):
                    yield TopicUse(action, topic, f"{file}:{call.lineno}", call not in unsure)

    def messages_a_day(self) -> float:
        """Of its periodic tasks that send, or of its wakes, where the period is known."""
        total = 0.0
        for tree in self._modules.values():
            for task in (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)):
                total += sum(self._daily(each, "every", task) for each in task.decorator_list)
            calls = filter(self._on_node, calls_in(tree))
            total += max((self._daily(call, "sleep", tree) for call in calls), default=0)
        return total

    def _topics_of(self, call: ast.Call) -> list[tuple[str, str]]:
        action, named = _name(call.func), {each.arg: each.value for each in call.keywords}
        if action == "HomeAssistant":
            prefix = self._text(named["prefix"]) if "prefix" in named else "homeassistant"
            return [("retain", prefix + "/device/{id}/config"), ("subscribe", prefix + "/status")]
        if action not in ("publish", "retain", "subscribe") or not self._on_node(call):
            return []
        flags = [*call.args[3:4], *filter(None, [named.get("retain")])]
        if action == "publish" and any(self._value(each) in (1, UNKNOWN) for each in flags):
            action = "retain"
        return [(action, self._text(each)) for each in _first(call)]

    def _daily(self, call: ast.expr, method: str, work: ast.AST) -> float:
        if not (isinstance(call, ast.Call) and _name(call.func) == method and _first(call)):
            return 0
        period_ms = self._value(_first(call)[0])
        is_known = isinstance(period_ms, int | float) and period_ms > 0
        return self._messages(work) * _DAY_MS / period_ms if is_known else 0

    def _messages(self, work: ast.AST) -> int:
        """Of its largest send, also in the functions that it calls: the others may be rare."""
        helpers = filter(None, (self._functions.get(_name(call.func)) for call in calls_in(work)))
        counts = [0]
        for call in (call for each in (work, *helpers) for call in calls_in(each)):
            if _name(call.func) in _SENDERS and self._on_node(call):
                values = [len(each.keys) for each in call.args[:1] if isinstance(each, ast.Dict)]
                counts += values if values and self._settings.layout.telemetry == "values" else [1]
        return max(counts)

    def _on_node(self, call: ast.Call) -> bool:
        owner = _name(call.func.value) if isinstance(call.func, ast.Attribute) else ""
        made = (each.func for each in self._values.get(owner, ()) if isinstance(each, ast.Call))
        return owner.endswith("node") or "Node" in map(_name, made)

    def _text(self, node: ast.expr) -> str:
        return str(self._value(node))

    def _value(self, node: ast.expr) -> Any:
        """A number or a text, as far as constants and `[app]` decide it."""
        return value_of(node, self._looked_up)

    def _looked_up(self, node: ast.expr, value: Evaluate) -> Any:
        match node:
            case ast.Attribute(owner, "id") if _name(owner).endswith("node"):
                return "{id}"
            case ast.Name(name) | ast.Attribute(attr=name) if len(self._values.get(name, ())) == 1:
                return value(self._values[name][0])
            case ast.Subscript(ast.Attribute(attr="config"), key):
                return self._settings.app.get(str(value(key)), UNKNOWN)
            case ast.Call(ast.Attribute(ast.Attribute(attr="config"), "get"), [key, default]):
                return self._settings.app.get(str(value(key)), value(default))
            case ast.Call(ast.Attribute(attr="topic"), [given]) if value(given) not in KEYS:
                return f"{self._settings.prefix}/{{id}}/{value(given)}"
        return UNKNOWN


def _first(call: ast.Call) -> list[ast.expr]:
    return call.args[:1] or [each.value for each in call.keywords if each.arg in _FIRST_PARAMETERS]


def _runs(app: App, file: str) -> bool:
    module = file.removeprefix("lib/").removesuffix(".py").partition("/")[0]
    return file in app.entries or (file.endswith(".py") and module in (app.imports or ()))


def _is_main(branch: ast.If | ast.IfExp) -> bool:
    return "__name__" in ast.unparse(branch.test)


def _name(node: ast.expr) -> str:
    """The last part of `a.b.name`."""
    return str(getattr(node, "attr", getattr(node, "id", "")))
