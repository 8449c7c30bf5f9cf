"""A board's file system, by cable or over MQTT, in steps so small that a node runs on meanwhile."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, Protocol

from mqrig.errors import CheckFailed, RigError
from mqrig.project.app import BOOT
from mqrig.project.bundle import BLOCK_BYTES, HOME, LAUNCHER, SPARE, Listing, digest

# Not in HOME: each write lengthens its folder's log, which littlefs reads at every import.
PART = f"{SPARE}/part-"
_FOLDER = re.compile(rf"{HOME}/(?:app|library|settings)-[\w-]+")
_MOST_ENTRIES = 5000
_ENOENT, _ENOTDIR = "2", "20"
_CAUSES = {
    "19": "the board has no working file system; run `mqrig flash`",
    "28": "the board's flash is full",
}


class Interrupted(RigError):
    """A step or its answer was lost or damaged. What the board holds says how to go on."""


class BoardRefused(RigError):
    """The board cannot do it."""


class NoSuchFile(BoardRefused):
    pass


class NewerFormat(CheckFailed):
    """A later mqrig has set the board up, and nothing may be tidied away."""


class Carrier(Protocol):
    port: str
    """What messages call the board."""
    piece_bytes: int

    def ask(self, *words: object, data: bytes | None = None) -> Any:
        """What the board's step of that name returns."""


def checked(answer: Any) -> Any:
    if not (isinstance(answer, dict) and "error" in answer):
        return answer
    code = "".join(re.findall(r"^OSError\((\d+)", answer["error"]))
    if code in (_ENOENT, _ENOTDIR):
        raise NoSuchFile("the board lacks a file")
    raise BoardRefused(_CAUSES.get(code, f"the board failed with {answer['error']}"))


def folders_of(launcher: bytes) -> list[str]:
    return _FOLDER.findall(launcher.decode(errors="replace"))


class BoardFiles:
    """Good for one change, since it remembers what it has seen."""

    def __init__(self, carrier: Carrier) -> None:
        self.name, self.ask = carrier.port, carrier.ask
        self._carrier = carrier
        self._listings: dict[str, Listing] = {}
        self.read_json = cache(self._read_json)
        self.launcher = self.read(LAUNCHER)
        self.in_use = folders_of(self.launcher)

    @property
    def config(self) -> dict[str, Any]:
        """The node.json in use, if there is one."""
        return self.read_json(f"{self.folder('settings')}/node.json")

    @cached_property
    def own_boot(self) -> bool:
        """MicroPython makes a boot.py of comments, which nobody will miss."""
        return bool(re.search(rb"(?m)^\s*[^#\s]", self.read(BOOT)))

    def folder(self, kind: str) -> str:
        """The app's, library's or settings' that is in use. If none is, one that is not there."""
        prefix = f"{HOME}/{kind}-"
        return next((each for each in self.in_use if each.startswith(prefix)), prefix)

    def read(self, path: str) -> bytes:
        """Empty if there is no such file."""
        content, count = bytearray(), self._carrier.piece_bytes
        with suppress(NoSuchFile):
            while len(piece := self.ask("read", path, len(content), count)) == count:
                content += piece
            content += piece
        return bytes(content)

    def _read_json(self, path: str) -> dict[str, Any]:
        """Empty if it is missing or damaged."""
        try:
            document = dict(json.loads(self.read(path)))
        except (ValueError, TypeError):
            return {}
        if isinstance(version := document.get("format"), int) and version > 1:
            raise NewerFormat(
                f"{path} on {self.name} is from a newer mqrig; upgrade, or erase the board with"
                " `mqrig flash --force`"
            )
        return document

    def fetch(self, path: str) -> bytes:
        """As `read`, and checked."""
        if digest(content := self.read(path)) != self.digest(path):
            raise Interrupted(f"{path} changed or was garbled while it was read; try again")
        return content

    def digest(self, path: str) -> str:
        offset = 0
        while not (found := self.ask("hash", path, offset)):
            offset += BLOCK_BYTES
        return str(found)

    def size(self, path: str) -> int | None:
        return self.entries(path.rpartition("/")[0]).get(path)

    def is_folder(self, path: str) -> bool:
        return self.entries(path.rpartition("/")[0]).get(path, 0) is None

    def entries(self, folder: str) -> Listing:
        if folder not in self._listings:
            found: Listing = {}
            more = True
            with suppress(NoSuchFile):
                while more and len(found) < _MOST_ENTRIES:
                    entries, more = self.ask("list", folder or "/", len(found))
                    found |= {f"{folder}/{name}".lstrip("/"): size for name, size in entries}
            self._listings[folder] = found
        return self._listings[folder]

    def tree(self, *paths: str) -> Listing:
        """Those of them that exist. A folder comes after what it holds."""
        found: Listing = {}
        for path in paths:
            if self.is_folder(path):
                found |= self.tree(*self.entries(path)) | {path: None}
            elif (size := self.size(path)) is not None:
                found[path] = size
        return found

    def remove(self, tree: Listing) -> None:
        for path, size in tree.items():
            with suppress(NoSuchFile):  # A running node removes files too.
                self.ask("remove", path, size is None)
            self.entries(path.rpartition("/")[0]).pop(path, None)

    def put(
        self, path: str, content: bytes, source: str = "", advance: Callable[[int], object] = int
    ) -> None:
        """Copied from `source` if there is one. It is read back before it gets its name."""
        part = PART + digest(content)
        if not self.is_folder(SPARE):  # Only a move makes a folder.
            self.ask("write", f"{HOME}/part-", 0, data=b"")
            self.ask("move", f"{HOME}/part-", part)
            self.entries(HOME)[SPARE] = None
        start = self.entries(SPARE).pop(part, 0) or 0  # Of a transfer that was broken off.
        step = BLOCK_BYTES if source else self._carrier.piece_bytes
        advance(start)
        for offset in range(start, len(content) or 1, step):
            if source and content:
                self.ask("copy", source, part, offset)
            else:
                self.ask("write", part, offset, data=content[offset : offset + step])
            advance(min(step, len(content) - offset))
        if self.digest(part) != digest(content):
            self.ask("remove", part, False)
            raise Interrupted(f"{path} did not read back as it was written")
        self.ask("move", part, path)
