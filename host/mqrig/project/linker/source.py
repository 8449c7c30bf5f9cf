"""A package's modules without what only people and type checkers read, and which are merged."""

import ast
import functools
import graphlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = "__init__"

Function = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Scope = Function | ast.Lambda | ast.ClassDef | Comprehension
Import = ast.Import | ast.ImportFrom
Target = tuple[str, str | None]
"""A module of the package, and the name in it if one is meant."""


class LinkError(Exception):
    """The source does something that cannot be merged."""


class Interface(NamedTuple):
    loaded: Sequence[str] = ()
    """Modules that load at every start, beside `__init__`."""
    public: Sequence[str] = ()
    """Modules whose names an app may use, with those of their classes and parameters."""
    kept: Sequence[str] = ()
    """Other classes that an app gets to hold, and attributes that something outside uses."""
    pages: Mapping[str, str] = {}
    """By page, the merged functions that stay on flash: `function module.function Class.method`.

    A `module.*` is merged too, and all its functions and classes stay on flash. Such a class can
    only be called. With any page, the sentences of errors and warnings stay there too, and each
    import on demand copes with a full heap.
    """
    inner: Sequence[str] = ()
    """Attributes that only the package's objects have, though no annotation shows it."""


class Package:
    """The linked package has no folders, so a module goes by its file's name where it can."""

    def __init__(self, folder: Path, interface: Interface) -> None:
        self.name, self.kept = folder.name, set(interface.kept)
        self.inner, self.has_pages = set(interface.inner), bool(interface.pages)
        self.files: dict[str, str] = {}
        self._fronts: dict[str, ast.Module] = {}  # A subpackage's `__init__` only hands names on.
        self._root = folder.parent
        for path in sorted(folder.rglob("*.py"), key=lambda each: (len(each.parts), each)):
            file = path.relative_to(self._root).as_posix()
            if path.stem == ROOT and path.parent != folder:
                self._fronts[file.rpartition("/")[0].replace("/", ".")] = parse(path)
            else:
                is_taken = path.stem in self.files
                self.files[f"{path.parent.name}_{path.stem}" if is_taken else path.stem] = file
        self._modules = {file[:-3].replace("/", "."): module for module, file in self.files.items()}
        self.trees = {module: self.parse(file) for module, file in self.files.items()}
        self.annotated = {
            module: ast.parse((self._root / file).read_bytes())
            for module, file in self.files.items()
        }
        self.public = {ROOT, *interface.public} & self.trees.keys()
        needs: dict[str, list[str]] = {}
        self.paged = re.findall(r"(\w+)\.\*", " ".join(interface.pages.values()))
        waiting = [ROOT, *(each for each in (*interface.loaded, *self.paged) if each in self.trees)]
        for module in waiting:
            needs[module] = [source for source, _ in self.imports(self.trees[module]).values()]
            waiting += [each for each in needs[module] if each not in waiting]
        self.merged = list(graphlib.TopologicalSorter(needs).static_order())
        self.lazy = [module for module in self.trees if module not in needs]

    def parse(self, file: str | Path) -> ast.Module:
        """What a subpackage hands on from elsewhere is `const` or for annotations, and goes."""
        tree = parse(self._root / file)
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module in self._fronts:
                front = self._fronts[node.module]
                idle = {"const", *bindings(front)} - self.imports(front).keys()
                node.names = [alias for alias in node.names if alias.name not in idle]
        return tree

    def imports(self, scope: ast.AST) -> dict[str, Target]:
        """The names that a module or function takes from this package."""
        return {
            bound_name(alias): target
            for node in own_nodes(scope)
            if isinstance(node, Import)
            for alias in node.names
            if (target := self.target(node, alias))
        }

    def offered(self, module: str) -> dict[str, Target]:
        """Those of a module's imports that its `__all__` lists."""
        tree = self.trees[module]
        texts = (ast.unparse(node) for node in tree.body if isinstance(node, ast.Assign))
        listed = "".join(text for text in texts if text.startswith("__all__"))
        return {name: each for name, each in self.imports(tree).items() if repr(name) in listed}

    def target(self, node: Import, alias: ast.alias) -> Target | None:
        """None for a foreign module."""
        path = alias.name if isinstance(node, ast.Import) else node.module or ""
        is_ours = path.partition(".")[0] == self.name
        if alias.name == "*" or getattr(node, "level", is_ours or "." in path):
            raise LinkError(f"`{ast.unparse(node)}` must be `from full.name import name`")
        if not is_ours:
            return None
        if module := self._modules.get(f"{path}.{alias.name}"):
            return module, None
        if module := self._modules.get(path) or self._modules.get(f"{path}.{ROOT}"):
            return module, alias.name
        if path in self._fronts and (found := self.imports(self._fronts[path]).get(alias.name)):
            return found
        raise LinkError(f"`{ast.unparse(node)}` names nothing")


def parse(source: Path) -> ast.Module:
    tree: ast.Module = _Strip().visit(ast.parse(source.read_bytes(), str(source)))
    return tree


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


@functools.cache
def bindings(scope: ast.AST) -> list[str]:
    """The names that a module, class, function or comprehension binds for itself, in order."""
    names: list[str] = []
    outer: list[str] = []
    for node in own_nodes(scope):
        match node:
            case ast.alias():
                names.append(bound_name(node))
            case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
                names.append(name)
            case _ if getattr(node, "name", None):  # A function, a class or an `except ... as`.
                names.append(vars(node)["name"])
            case ast.Global(declared) | ast.Nonlocal(declared):
                outer += declared
    if isinstance(scope, ast.Module):
        globals_ = (node for node in ast.walk(scope) if isinstance(node, ast.Global))
        names += [name for node in globals_ for name in node.names]
    return [name for name in dict.fromkeys(names) if name not in outer]


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, Scope):
            yield from own_nodes(node)


class _Strip(ast.NodeTransformer):
    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        if isinstance(node, Function):
            node.returns = None
        if isinstance(node, ast.arg):
            node.annotation = None
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        return node.orelse if ast.unparse(node.test) == "TYPE_CHECKING" else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        return None if ast.unparse(node.targets[0]) == "TYPE_CHECKING" else self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and ast.Assign([node.target], node.value, lineno=node.lineno)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id == "const":
            return ast.Constant(eval(ast.unparse(node.args[0]), {}))
        return self.generic_visit(node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
        if node.module == "micropython":
            node.names = [alias for alias in node.names if alias.name != "const"]
        return node if node.names else None
