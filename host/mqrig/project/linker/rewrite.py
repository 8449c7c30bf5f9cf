"""Rewrites one module with its new names, constants and imports."""

import ast
import re
from typing import Any

from mqrig.project.linker.names import Meaning, Module, Names, Shared
from mqrig.project.linker.runtime import IMPORT, LOAD, PACKAGE, PRINT_EXCEPTION, SENTENCE
from mqrig.project.linker.source import (
    Comprehension,
    Function,
    Import,
    LinkError,
    Scope,
    bindings,
    bound_name,
)
from mqrig.project.linker.spare import spare_names


def rewrite(names: Names, module: str, tree: ast.Module, apart: bool = False) -> ast.Module:
    """With `apart`, a merged module's functions are fit to run from another file."""
    try:
        _Rewriter(names, module, tree, apart).visit(tree)
    except LinkError as error:
        raise LinkError(f"{names.package.files.get(module, module)}: {error}") from None
    if module in names.package.lazy and re.search(rf"\b{PACKAGE}\b", ast.unparse(tree)):
        tree.body[:0] = ast.parse(f"import {names.package.name} as {PACKAGE}").body
    for node in ast.walk(tree):
        if node is not tree and getattr(node, "body", None) == []:
            vars(node)["body"] = [ast.copy_location(ast.Pass(), node)]
    return tree


class _Rewriter(ast.NodeTransformer):
    def __init__(self, names: Names, module: str, tree: ast.Module, apart: bool) -> None:
        self._is_merged = module in names.package.merged and not apart
        self._names = names
        self._package = names.package
        self._module = module
        self._top_level = list(tree.body)
        self._foreign = {each.names[0].name for each in tree.body if isinstance(each, ast.Import)}
        # A file that needs nothing of the package can be loaded without it.
        sources = {(getattr(each, "module", "") or "").partition(".")[0] for each in tree.body}
        self._is_part = module in names.package.files and (
            module in names.package.merged or names.package.name in sources
        )
        self._offered = names.package.offered(module) if module in names.package.public else {}
        self._scopes: list[tuple[ast.AST, dict[str, Meaning]]] = []
        self._scopes.append((tree, names.globals(module, tree)))
        self._outside: set[ast.AST] = set()  # See `_visit_scope`.

    def visit(self, node: Any) -> Any:
        if node in self._outside:
            self._outside.remove(node)
            scope, node = self._scopes.pop(), self.visit(node)
            self._scopes.append(scope)
            return node
        if isinstance(node, Scope):
            return self._visit_scope(node)
        if isinstance(node, Import):
            text = "\n".join(self._import(node, alias) for alias in node.names)
            return [ast.copy_location(each, node) for each in ast.parse(text).body]
        if isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [self._variable(name) for name in node.names]
        if isinstance(node, ast.ExceptHandler) and node.name:
            node.name = self._variable(node.name)
        if isinstance(node, ast.arg):
            node.arg = self._variable(node.arg)
        return super().visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        name = getattr(node.targets[0], "id", "")
        if node in self._top_level and isinstance(self._meaning(name), ast.Constant):
            return node if self._names.is_public(self._module, name) else None
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if (offset := vars(node).get("offset")) is not None:
            return ast.Call(self._reference(Shared(SENTENCE)), [ast.Constant(offset)], [])
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._reference(self._meaning(node.id))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr == "print_exception":
            return self._reference(Shared(PRINT_EXCEPTION))
        owner = self._meaning(node.value.id) if isinstance(node.value, ast.Name) else None
        if isinstance(owner, Module):
            is_read = isinstance(node.ctx, ast.Load)
            return self._reference(self._names.member(owner.name, node.attr), is_read)
        if owner not in self._foreign:
            node.attr = self._names.attributes.get(node.attr, node.attr)
        return self.generic_visit(node)

    def _meaning(self, name: str) -> Meaning:
        for scope, meanings in reversed(self._scopes):
            hidden = isinstance(scope, ast.ClassDef) and scope is not self._scopes[-1][0]
            if name in meanings and not hidden:
                return meanings[name]
        return name

    def _variable(self, name: str) -> str:
        meaning = self._meaning(name)
        if isinstance(meaning, ast.Constant | Module):
            raise LinkError(f"{name} is a constant or a merged module, and cannot be assigned")
        return meaning if isinstance(meaning, str) else meaning.name

    def _reference(self, meaning: Meaning, may_be_bare: bool = True) -> ast.expr:
        if isinstance(meaning, Module):
            raise LinkError(f"it uses the merged module {meaning.name} as a value")
        if isinstance(meaning, ast.Constant):  # A negative number needs its brackets.
            value = meaning.value
            return ast.Name(f"({value})") if type(value) is int else ast.Constant(value)
        if isinstance(meaning, str):
            return ast.Name(meaning)
        functions = [
            each for scope, each in self._scopes[1:] if not isinstance(scope, ast.ClassDef)
        ]
        is_hidden = any(meaning.name in each.values() for each in functions)
        if may_be_bare and not is_hidden and self._is_merged:
            return ast.Name(meaning.name, shared=True)  # type: ignore[call-arg]
        return ast.Attribute(ast.Name(PACKAGE), meaning.name)

    def _visit_scope(self, node: Any) -> ast.AST:
        """Decorators, bases, defaults and a first iterable belong to the scope outside."""
        self._outside.update(getattr(node, "decorator_list", ()), getattr(node, "bases", ()))
        if isinstance(node, Comprehension):
            self._outside.add(node.generators[0].iter)
        elif not isinstance(node, ast.ClassDef):
            self._outside.update(node.args.defaults, node.args.kw_defaults)
        meanings = self._locals(node)
        if hasattr(node, "name"):
            node.name = self._variable(node.name)
        self._scopes.append((node, meanings))
        self.generic_visit(node)
        self._scopes.pop()
        return node  # type: ignore[no-any-return]

    def _locals(self, scope: ast.AST) -> dict[str, Meaning]:
        """Only the names of parameters reach the bytecode, and of inner functions, which stay."""
        meanings: dict[str, Meaning] = {name: name for name in bindings(scope)}
        if isinstance(scope, ast.ClassDef):
            meanings = {name: self._names.attributes.get(name, name) for name in meanings}
        if isinstance(scope, Function | ast.Lambda) and self._module in self._package.files:
            outer = {meaning for _, each in self._scopes for meaning in each.values()}
            spare = spare_names(self._names.in_use | outer)
            parameters = [each.arg for each in ast.walk(scope.args) if isinstance(each, ast.arg)]
            function = getattr(scope, "name", "")
            hidden = [name for name in parameters if not self._names.is_keyword(function, name)]
            meanings |= zip(hidden, spare, strict=False)
        return meanings | self._names.imported(scope)

    def _import(self, node: Import, alias: ast.alias) -> str:
        name, source = bound_name(alias), getattr(node, "module", None)
        if target := self._package.target(node, alias):
            if not isinstance(meaning := self._meaning(name), str):
                if self._module not in self._package.files:  # It may have to prepare first.
                    return f"import {self._package.name} as {PACKAGE}"
                is_offered = name in self._offered and node in self._top_level
                return f"{name} = {ast.unparse(self._reference(meaning))}" if is_offered else ""
            is_on_demand = self._module in self._package.files and node not in self._top_level
            if is_on_demand and self._package.has_pages:
                words = f"{self._package.name}.{target[0]} {target[1] or ''}"
                loader = ast.unparse(self._reference(Shared(LOAD)))
                return f"{self._variable(name)} = {loader}({words!r})"
            # The whole name of one of ours would take heap even if it is never imported.
            source = "." if self._module in self._package.files else f"{self._package.name}."
            source = source + target[0] if target[1] else source[:-1] or "."
        elif node in self._top_level and self._is_part:
            importer = ast.unparse(self._reference(Shared(IMPORT)))
            module = f"{self._variable(name)} = {importer}({source or alias.name!r})"
            return f"{module}.{alias.name}" if source else module
        return f"{f'from {source} ' if source else ''}import {alias.name} as {self._variable(name)}"
