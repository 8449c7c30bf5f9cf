"""Which files make up an app, and in what form they go to a board."""

import logging
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path, PurePosixPath

from mqrig.errors import UsageError
from mqrig.project.bytecode import compile_text, has_machine_code
from mqrig.project.folder import Mentions, is_private, is_shippable, list_files
from mqrig.project.marks import Marks
from mqrig.project.packages import fetch_packages
from mqrig.project.source import Name, quoted, read_source, shares_variables
from mqrig.util import paths
from mqrig.util.text import without_mark

MAX_FILES = 500
MAX_BYTES = 8 * 1024 * 1024
BOOT, MAIN = "boot.py", "main.py"
_ASIDE = "root."
_IMAGE = set(paths.own_table("project/image.toml")["modules"])
# MicroPython would take a byte-order mark in these for part of the text.
_PARSED = (".py", ".json", ".ini", ".cfg", ".conf", ".env", ".toml", ".txt")
_note_once = cache(logging.getLogger(__name__).info)
_marks = lru_cache(4)(Marks)  # Each test reads the app anew, and 5,000 lines take 0.4 s to mark.
_MODULES = (".py", ".mpy")
# Data files that may name others.
_TEXTS = (".json", ".html", ".htm", ".css", ".js", ".ini", ".cfg", ".conf", ".env", ".toml")


@dataclass(frozen=True)
class App:
    origin: Path = field(compare=False)
    """The folder or the single file that it was read from."""
    entries: tuple[str, ...]
    """The files to run, in order."""
    files: dict[str, bytes] = field(repr=False)
    """As they are in the project."""
    shipped: dict[str, bytes] = field(repr=False)
    """Its folder on the board: modules as .mpy, and data if it may look beside `__file__`."""
    modules: dict[str, str]
    """The name in `shipped` of each module whose text the app does not look at."""
    data: tuple[str, ...]
    """The files that the app finds at the board's root."""
    path: tuple[str, ...]
    """Its further folders of modules."""
    uses_mqnode: bool
    left_out: tuple[str, ...]
    outside_imports: dict[str, str]
    """Each module that it needs and does not bring, with the place of its first import.

    Imports in a `try` or `if` do not count, nor those of modules that the app never imports.
    """
    imports: frozenset[str] | None
    """The first name of every import, the optional ones too. None if it may import anything."""

    @property
    def entry(self) -> str:
        """The main file."""
        return self.entries[-1]

    @cached_property
    def source(self) -> str:
        """All its files as one, for a search."""
        return b"\n".join(self.files.values()).decode(errors="replace")

    @property
    def marks(self) -> Marks:
        return _marks(tuple(self.files.items()), self.entries, self.imports, self.uses_mqnode)

    @property
    def missing_imports(self) -> dict[str, str]:
        """Those that would fail on a board with the official image."""
        outside = self.outside_imports.items()
        return {name: at for name, at in outside if not {name, name.split(".")[0] + ".*"} & _IMAGE}

    def shipping(self, texts: Mapping[str, bytes]) -> "App":
        """With other texts for some modules on the board. Its `files` stay."""
        forms = {
            at: compile_text(texts[name], name, Path(name)) if at.endswith(".mpy") else texts[name]
            for name, at in self.modules.items()
            if name in texts
        }
        return replace(self, shipped=self.shipped | forms)


def default_app() -> Path:
    """The current folder if it is a project, else the app that comes with mqrig."""
    return Path.cwd() if _entries(Path.cwd()) else paths.DEFAULT_APP


def read_app(path: Path) -> App:
    """What a folder's boot.py and main.py can reach, or a single file."""
    if path.is_dir() and not _entries(path):
        raise UsageError(f"{path} has no main.py or boot.py; name the file to run instead")
    if not path.exists():
        raise UsageError(f"there is no file {path}; an app is a .py file or a folder with main.py")
    if not path.is_dir() and path.suffix != ".py":
        raise UsageError(f"{path} is not a .py file, so it cannot be the app")
    try:
        return _AppReader(path).read()
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from None


def _entries(folder: Path) -> tuple[str, ...]:
    return tuple(name for name in (BOOT, MAIN) if (folder / name).is_file())


def _folders(texts: Iterable[str]) -> list[str]:
    """The project's own is the empty one."""
    names = dict.fromkeys(posixpath.normpath(f"/{each}").strip("/") for each in texts)
    return list(filter(is_shippable, names))


class _AppReader:
    def __init__(self, app: Path) -> None:
        self._app = app
        self._folder = app if app.is_dir() else app.parent
        self._entries = _entries(app) if app.is_dir() else (app.name,)
        self._listed = list_files(app) if app.is_dir() else []
        self._packages = fetch_packages(self._folder)
        self._needs: dict[Name, str] = {}
        self._files: dict[str, bytes] = {}
        self._size = 0
        self._compiled: dict[str, bytes] = {}
        self._mentions = Mentions()
        self._path = ["lib"]
        self._browsed: set[str] = set()
        self._imported: set[Name] = set()
        self._loads_by_name = self._lists_folders = False
        self._uses_mqnode = False

    def read(self) -> App:
        for entry in self._entries:
            self._take(entry)
        known = -1
        while known < len(self._files):
            known = len(self._files)
            for name in sorted({file for each in self._imported for file in self._find(each)}):
                self._take(name)
            if known < len(self._files):
                continue  # Follow the imports to their end before each look at the whole folder.
            if self._loads_by_name:
                self._try([file for each in self._mentions.modules() for file in self._find(each)])
            tops = {name.partition("/")[0] for name in self._files}
            self._try([name for name in self._candidates() if self._is_reached(name, tops)])
        self._try([*self._packages], is_needed=False)
        self._check_limits()
        return self._result()

    def _try(self, names: list[str], is_needed: bool = True) -> None:
        for name in names:
            self._check_limits()
            with suppress(UsageError):  # A script for the host, perhaps.
                self._take(name, is_needed)

    def _candidates(self) -> list[str]:
        """A single file may lie among anything, so only what it names is looked at."""
        if self._app.is_dir():
            return [*self._listed, *self._packages]
        names = [name for name in self._mentions.paths if is_shippable(name)]
        for folder in self._browsed:
            if folder and os.path.isdir(self._folder / folder):
                names += [f"{folder}/{name}" for name in list_files(self._folder / folder)]
        return sorted(name for name in names if os.path.isfile(self._folder / name))

    def _is_reached(self, name: str, tops: set[str]) -> bool:
        """In any way but by an `import` statement."""
        if not name.endswith(_MODULES):
            return self._mentions.covers(name, tops)
        is_library = name.startswith(tuple(f"{each}/" for each in self._path))
        is_meant = is_library or self._mentions.spells(name) or self._mentions.has_folder_of(name)
        return self._is_at_root(name) or (self._loads_by_name and is_meant and not is_private(name))

    def _is_at_root(self, module: str) -> bool:
        """The app may look for it, in a folder that it lists or changes to."""
        if self._is_opened(module):
            return True
        folder = posixpath.dirname(module)
        is_named = folder in self._mentions.paths and folder not in ("", "lib")
        is_browsed = folder in self._browsed or (is_named and self._lists_folders)
        return is_browsed and module not in self._entries and not is_private(module)

    def _is_opened(self, module: str) -> bool:
        """A module that the app names as a file may be rewritten by it, or run with `exec`."""
        return module in self._mentions.paths and module not in (BOOT, MAIN, *self._entries)

    def _find(self, module: Name) -> Iterator[str]:
        for root in ("", *self._path):
            for depth in range(1, len(module) + 1):
                stem = posixpath.join(root, *module[:depth])
                for ending in (".py", ".mpy", "/__init__.py", "/__init__.mpy"):
                    if is_shippable(stem) and os.path.isfile(self._locate(stem + ending)):
                        yield stem + ending

    def _locate(self, name: str) -> Path:
        """The project's own file wins over a package's."""
        own = self._folder / name
        return own if name not in self._packages or own.exists() else self._packages[name]

    def _take(self, name: str, is_needed: bool = True) -> None:
        """What a module that is not needed imports and names does not count."""
        if name in self._files:
            return
        file = self._locate(name)
        size = file.stat().st_size
        content = file.read_bytes() if self._size + size <= MAX_BYTES else b""
        if name.lower().endswith(_PARSED) and content != (content := without_mark(content)):
            _note_once("%s has a byte-order mark; the board gets it as plain UTF-8", name)
        if name.endswith(".py"):
            self._compiled[name] = compile_text(content, name, self._folder / name)
        self._files[name] = content
        self._size += size
        if is_needed:
            self._note(name, content)

    def _note(self, name: str, content: bytes) -> None:
        if name.endswith(_MODULES):
            source = read_source(content, tuple(name.split("/")[:-1]))
            self._mentions.add(source.strings)
            self._loads_by_name |= source.loads_by_name
            self._path += [each for each in _folders(source.path) if each not in ("", *self._path)]
            # Many an app lists its own folder only to see whether a file is there.
            self._browsed.update(f for f in _folders(source.browsed) if f or source.loads_by_name)
            self._lists_folders |= b"listdir" in content
            for module, members, line, is_optional in source.imports:
                self._imported |= {module, *((*module, member) for member in members)}
                if module and not is_optional:
                    self._needs.setdefault(module, f"{name}:{line}")
                self._uses_mqnode |= module[:1] == ("mqnode",)
            if ("webrepl",) in self._imported:  # The image's module imports this one.
                self._imported.add(("webrepl_cfg",))
            if source.loads_by_name:
                self._uses_mqnode |= b"mqnode" in self._compiled.get(name, content)
        elif name.lower().endswith(_TEXTS):
            self._mentions.add(quoted(content))

    def _check_limits(self) -> None:
        if len(self._files) > MAX_FILES or self._size > MAX_BYTES:
            raise UsageError(
                f"{self._app} has over {MAX_FILES} files or {MAX_BYTES >> 20} MB, too much for a"
                " board; give the app a folder of its own"
            )

    def _result(self) -> App:
        files = dict(sorted(self._files.items()))
        if odd := [name for name in files if not name.isprintable()]:
            raise UsageError(f"{self._folder / odd[0]}: a board cannot store this name; rename it")
        data = [name for name in files if not name.endswith(_MODULES) or self._is_at_root(name)]
        modules = dict(self._modules())
        # A second copy at the root would be imported in place of one that the app rewrites.
        at_root = {n for n in files if n.endswith(_MODULES) and self._is_opened(n) and "/" not in n}
        copied = (n for n in files if n not in modules and n not in at_root)
        looks_beside = any(b"__file__" in content for content in files.values())
        shipped = {name: files[name] for name in copied if looks_beside or name.endswith(_MODULES)}
        for name, at in modules.items():  # So a.py wins over an old a.mpy.
            shipped[at] = self._compiled[name] if at.endswith(".mpy") else files[name]
        path = [each for each in self._path if any(name.startswith(f"{each}/") for name in files)]
        left_out = [name for name in self._listed if name not in files]
        return App(
            self._app,
            self._entries,
            files,
            dict(sorted(shipped.items())),
            modules,
            tuple(data),
            tuple(path),
            self._uses_mqnode,
            tuple(left_out),
            self._outside_imports(),
            None if self._loads_by_name else frozenset(each[0] for each in self._imported if each),
        )

    def _modules(self) -> Iterator[tuple[str, str]]:
        # Two .mpy files cannot share a namespace. If a copy will not do, the smaller is text.
        texts, as_text = [self._files[name] for name in self._entries], None
        if len(texts) == 2 and shares_variables(*texts):
            as_text = min(self._entries, key=lambda name: len(self._files[name]))
        for name, mpy in self._compiled.items():
            # Only the board knows its processor.
            is_text = name == as_text or has_machine_code(mpy)
            # After a chdir, `import main` means that folder's.
            is_hidden = any(f"{folder}/{name}" in self._files for folder in self._browsed)
            start = _ASIDE if is_hidden and name in self._entries else ""
            if not self._is_opened(name):
                yield name, start + (name if is_text else name.removesuffix(".py") + ".mpy")

    def _outside_imports(self) -> dict[str, str]:
        stems = {posixpath.splitext(name)[0] for name in self._files if name.endswith(_MODULES)}
        stems |= {up.as_posix() for stem in stems for up in PurePosixPath(stem).parents}
        return {
            ".".join(module): place
            for module, place in self._needs.items()
            if stems.isdisjoint(posixpath.join(root, *module) for root in ("", *self._path))
        }
