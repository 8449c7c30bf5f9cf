"""Decides what each name of a package becomes."""

import ast
import builtins
import functools
from collections.abc import Iterator
from typing import NamedTuple

from mqrig.project.linker.attributes import mentioned, rename_attributes
from mqrig.project.linker.source import (
    Function,
    Import,
    LinkError,
    Package,
    Target,
    bindings,
    bound_name,
    is_private,
)
from mqrig.project.linker.spare import spare_names


class Shared(NamedTuple):
    """A variable of the merged module."""

    name: str


class Module(NamedTuple):
    """A merged module, which is no longer an object of its own."""

    name: str


Meaning = str | ast.Constant | Shared | Module
"""A text is a variable of the same file, and a `Constant` is a constant's value."""


class Names:
    def __init__(self, package: Package) -> None:
        self.package = package
        nodes = [node for tree in package.trees.values() for node in ast.walk(tree)]
        self.in_use = {each for node in nodes for each in vars(node).values() if type(each) is str}
        self._public = {
            (module, name)
            for module in package.public
            for name in bindings(package.trees[module])
            if not is_private(name) and name not in _imported(package.trees[module])
        } | {target for each in package.public for target in package.offered(each).values()}
        shown = package.kept | {name for _, name in self._public if name}
        self.attributes = rename_attributes(package, shown, self.in_use)
        self._keywords = _keywords(nodes, shown)
        self._taken = {*self.in_use, *self.attributes.values()}
        self._shared = self._share()
        self._globals: dict[str, dict[str, Meaning]] = {}

    def globals(self, module: str, tree: ast.Module) -> dict[str, Meaning]:
        if module not in self._globals:
            meanings: dict[str, Meaning] = {name: name for name in bindings(tree)}
            if module in self.package.lazy:
                private = sorted(filter(is_private, _hidden(tree)))
                meanings |= zip(private, spare_names(self._taken), strict=False)
            meanings |= self._shared.get(module, {})
            meanings |= self.imported(tree)
            meanings |= _constants(tree) if module in self.package.files else {}
            self._globals[module] = meanings
        return self._globals[module]

    def imported(self, scope: ast.AST) -> dict[str, Meaning]:
        """The names from the package that need no import once it is linked."""
        found = {name: self.member(*target) for name, target in self.package.imports(scope).items()}
        return {name: meaning for name, meaning in found.items() if not isinstance(meaning, str)}

    def member(self, module: str, name: str | None) -> Meaning:
        if not name:
            return Module(module) if module in self.package.merged else module
        meanings = self.globals(module, self.package.trees[module])
        if name not in meanings:
            raise LinkError(f"{module} has no {name}")
        return meanings[name]

    def renamed(self, module: str) -> dict[str, str]:
        """The new names of the functions and attributes in one file, which all differ."""
        tree = self.package.trees[module]
        seen, meanings = mentioned(tree), self.globals(module, tree)
        functions = [node.name for node in tree.body if isinstance(node, Function)]
        names = {old: str(getattr(meanings[old], "name", meanings[old])) for old in functions}
        return names | {old: new for old, new in self.attributes.items() if old in seen}

    def is_keyword(self, function: str, parameter: str) -> bool:
        """Whether the package or an app may pass it by name."""
        return bool({("", parameter), (function, parameter)} & self._keywords)

    def is_public(self, module: str, name: str) -> bool:
        return (module, name) in self._public

    def _share(self) -> dict[str, dict[str, Shared]]:
        package, spare = self.package, spare_names(self._taken)
        owners: dict[str, object] = dict.fromkeys([*package.lazy, *dir(builtins)])
        owners |= {"sys": ("", "sys")} | {name: (name, name) for name in package.public}
        shared: dict[str, dict[str, Shared]] = {module: {} for module in package.merged}
        variables = [each for module in package.merged for each in self._variables(module)]
        for module, name, origin in sorted(variables, key=lambda each: each[2] not in self._public):
            stays = origin in self._public or name not in _hidden(package.trees[module])
            if stays and owners.setdefault(name, origin) == origin:
                shared[module][name] = Shared(name)
            elif origin in self._public:
                raise LinkError(f"{module}.{name} is public, and its name is taken")
            else:
                shared[module][name] = Shared(next(spare))
        return shared

    def _variables(self, module: str) -> Iterator[tuple[str, str, Target]]:
        """Each with its origin, which is the same where two modules import the same thing."""
        tree = self.package.trees[module]
        origins: dict[str, Target] = {name: (module, name) for name in bindings(tree)}
        origins |= _imported(tree)
        ours = self.package.imports(tree)
        return ((module, name, origin) for name, origin in origins.items() if name not in ours)


@functools.cache
def _hidden(tree: ast.Module) -> set[str]:
    """The globals whose names no message has. One that an app prints may have any `raise`."""
    shown = {
        node.name
        for node in tree.body
        if isinstance(node, ast.ClassDef)
        or (isinstance(node, Function) and any(type(each) is ast.Raise for each in ast.walk(node)))
    }
    own = {*bindings(tree)} - shown - _imported(tree).keys() - _constants(tree).keys()
    return {name for name in own if not name.endswith("__")}


def _imported(tree: ast.Module) -> dict[str, Target]:
    return {
        bound_name(alias): (getattr(node, "module", ""), alias.name)
        for node in tree.body
        if isinstance(node, Import)
        for alias in node.names
    }


def _keywords(nodes: list[ast.AST], shown: set[str]) -> set[tuple[str, str]]:
    """Each after its function's name, or "" where that could be any."""
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.keywords]
    calls = [call for call in calls if ast.unparse(call.func) != "dict"]
    open_to_all = shown | {
        ast.unparse(call.func).rpartition(".")[2] for call in calls if not call.keywords[-1].arg
    }
    found = {("", "self"), *(("", each.arg or "") for call in calls for each in call.keywords)}
    for node in nodes:
        if isinstance(node, Function | ast.ClassDef) and node.name in open_to_all:
            for each in [node, *node.body]:
                if isinstance(each, Function) and not is_private(each.name):
                    found |= {(each.name, it.arg) for it in each.args.args + each.args.kwonlyargs}
    return found


def _constants(tree: ast.Module) -> dict[str, ast.Constant]:
    """Each `NAME = ...` of literals. Folded in, it needs no name, and is paged with its use."""
    plain = ast.Constant | ast.Tuple | ast.Load
    return {
        name: ast.Constant(ast.literal_eval(node.value))
        for node in tree.body
        if isinstance(node, ast.Assign) and (name := ast.unparse(node.targets[0])).isupper()
        if all(isinstance(each, plain) for each in ast.walk(node.value))
    }
