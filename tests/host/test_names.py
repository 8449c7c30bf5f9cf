"""The host's names: each class has its own, and none is a library's private one."""

import ast
from collections import defaultdict
from pathlib import Path

import paho.mqtt.client as paho

import mqrig

PACKAGE = Path(mqrig.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")
}
LIBRARIES = ("paho", "mpremote")


def classes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def shared_class_names(sources):
    homes = defaultdict(list)
    for file, source in sorted(sources.items()):
        for each in classes(ast.parse(source)):
            homes[each.name].append(file)
    return {name: files for name, files in homes.items() if files[1:]}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def foreign_private_names(source):
    """In a module that uses such a library: all but those that it gives to things of its own."""
    tree, found, own = ast.parse(source), set(), set()
    if not any(library in source and library in ast.unparse(tree) for library in LIBRARIES):
        return []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(LIBRARIES):
            found |= {*node.module.split("."), *(alias.name for alias in node.names)}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            found.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            inner = list(ast.walk(node))
            names = {each.name for each in inner if isinstance(each, ast.FunctionDef)}
            names |= {
                each.attr
                for each in inner
                if isinstance(each, ast.Attribute) and ast.unparse(each.value) == "self"
            }
            if any("paho" in ast.unparse(base) for base in node.bases):
                found |= names & set(dir(paho.Client(paho.CallbackAPIVersion.VERSION2)))
            else:
                own |= names
    return sorted(filter(is_private, found - own))


def test_no_class_name_is_defined_twice():
    assert shared_class_names(SOURCES) == {}


def test_no_private_name_of_paho_or_mpremote_is_used():
    used = {file: foreign_private_names(source) for file, source in SOURCES.items()}
    assert {file: names for file, names in used.items() if names} == {}


def test_each_kind_of_breach_is_seen():
    assert shared_class_names({"a": "class A: ...", "b": "class A: ..."}) == {"A": ["a", "b"]}
    source = """
from mpremote.mip import _rewrite_url
class Timed(paho.Client):
    def _create_socket_connection(self):
        self._mine = self._sock or client._out_packet
"""
    expected = ["_create_socket_connection", "_out_packet", "_rewrite_url", "_sock"]
    assert foreign_private_names(source) == expected
