"""Builds a version beside the one that a board runs, the same way by cable and over MQTT."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

from mqrig.boards.deploy.files import PART, BoardFiles, BoardRefused, folders_of
from mqrig.project import bundle as layout
from mqrig.project.bundle import HOME, RESERVE, SPARE, Bundle, Listing, digest, room_for

OLDEST_MICROPYTHON = [1, 23]
MPY_VERSION = 6
RECORD, TRIAL = f"{HOME}/update.json", f"{HOME}/trial.py"  # See firmware/mqtrial.py.
OWN = f"{HOME}/own-"  # See firmware/installer.py.
_OLDEST_TO_BORROW = [1, 25]  # mqloan needs it to list its mounts.
_NAMED = 5


class FilePlan:
    """What a board lacks of a bundle. Nothing is written before `build`.

    A folder is named after its content, and a file gets its name only once it is whole, so name
    and size say that a file is there.
    """

    def __init__(self, board: BoardFiles, bundle: Bundle, stamp_life_s: float) -> None:
        """The time of a deploy is no change in itself, until the board's is `stamp_life_s` old."""
        release, mpy_version, block_bytes, free_blocks = board.ask("facts")
        _check_micropython(release, mpy_version, bundle)
        check_formats(board)
        earlier = dataclasses.replace(bundle, deployed_s=board.config.get("deployed_s", 0))
        is_recent = abs(bundle.deployed_s - earlier.deployed_s) < stamp_life_s
        if is_recent and board.folder("settings") in earlier.folders:
            bundle = earlier
        self.board, self.bundle = board, bundle
        record = next(iter(_records(board, bundle.root)), "")
        self.placed = placed_files(board, bundle.root)
        files = bundle.files(record, self.placed)
        self.launcher = files.pop(layout.LAUNCHER)
        self.drops_boot = bundle.replaces_boot and board.own_boot
        self.switches = self.drops_boot or self.launcher != board.launcher
        self.missing = {path: each for path, each in files.items() if board.size(path) != len(each)}
        self._sources = {path: self._source(path) for path in self.missing}
        self.sent = {_shown(p): len(files[p]) for p in self.missing if not self._sources[p]}
        """The sizes of the files that have to travel."""
        self.sent.pop(bundle.placed, None)
        parts = [PART + digest(each) for each in self.missing.values()]
        self.needless = leftovers(board, [*bundle.folders, *files, *parts])
        data = {bundle.root + name: b"" for name in bundle.data}
        added = layout.as_listing(data | self.missing).items()
        self._added = {path: size for path, size in added if size or not board.is_folder(path)}
        if board.size(f"{board.folder('library')}/mqinstall.mpy"):
            self._check_way_back_to_2343840()
        if self.missing or self.switches:
            self._find_room(block_bytes * free_blocks + room_for(board.tree(*parts)))

    def build(self, advance: Callable[[int], object] = int) -> None:
        """What is left of the reserve is taken back at once, or the new app could use it up."""
        self.board.remove(self.needless)
        for path, content in self.missing.items():
            self.board.put(path, content, self._sources[path], advance)
        folders: Listing = {p: n for p, n in self._added.items() if not (n or HOME in p)}
        fill_reserve(self.board, self.bundle, room_for(folders) + layout.TRIAL_BYTES)

    def _check_way_back_to_2343840(self) -> None:
        for name, size in self._added.items():
            if size is None and (name in self.placed or self.board.size(name) is not None):
                raise BoardRefused(
                    f"the file {name} becomes a folder, which the board's mqnode cannot undo;"
                    " send a version without that change first"
                )

    def _source(self, path: str) -> str:
        """Its namesake in the version in use, if that is the same."""
        kind, name = re.findall(r"(\w+)[^/]*/(.*)", path.removeprefix(f"{HOME}/"))[0]
        old, content = f"{self.board.folder(kind)}/{name}", self.missing[path]
        is_same = self.board.size(old) == len(content) and self.board.digest(old) == digest(content)
        return old if is_same else ""

    def _find_room(self, free_bytes: int) -> None:
        """What mqrig and mqnode hold only in case gives way, as far as it must."""
        board, bundle = self.board, self.bundle
        needed_bytes = room_for(self._added) + layout.TRIAL_BYTES
        # Up to 2343840, an app's folder had a copy of each data file, for a change back to it.
        same = bundle.data.items() & self.placed.items()
        copies = [
            f"{board.folder('app')}/{name}" for name, _ in same if name not in bundle.app.shipped
        ]
        delivered = board.entries(f"{layout.DATA_DIR}/kept")
        for spare in [[]] if bundle.loan else [[], copies, [RESERVE], [*delivered]]:
            self.needless |= board.tree(*spare)
            if spare == [RESERVE]:  # Unless this is a small fix, it must fit in again afterwards.
                gone = {*board.in_use} - {*bundle.folders} | dict(self.placed.items() - same).keys()
                growth_bytes = room_for(self._added) - room_for(board.tree(*gone))
                if growth_bytes > layout.FIX_BYTES:
                    needed_bytes = max(needed_bytes, growth_bytes + bundle.reserve_bytes)
            if (room_bytes := free_bytes + room_for(self.needless)) >= needed_bytes:
                return
        raise BoardRefused(
            f"the board's flash has {room_bytes // 1000} kB free, and the new files need"
            f" {needed_bytes // 1000} kB beside the old; {_remedy(board)}"
        )


def check_formats(board: BoardFiles) -> None:
    """Before anything is changed. Reading a file of a later version raises NewerFormat."""
    for path in [f"{board.folder('settings')}/node.json", *_records(board), *board.tree(RECORD)]:
        board.read_json(path)


def own_files(board: BoardFiles) -> Listing:
    """All that is on the board, but for the versions themselves."""
    return board.tree(*sorted(board.entries("").keys() - {HOME, layout.LAUNCHER}), *replaced(board))


def placed_files(board: BoardFiles, root: str = "") -> dict[str, str]:
    """The digest that each data file in place was shipped with."""
    return next(map(board.read_json, _records(board, root)), {})


def replaced(board: BoardFiles) -> list[str]:
    """The app's files that gave way to shipped ones. See firmware/mqplace.py."""
    return [path for path in board.entries(HOME) if path.startswith(f"{HOME}/replaced")]


def leftovers(board: BoardFiles, wanted: Iterable[str] = ()) -> Listing:
    """What is neither `wanted` nor needed by the version in use, in the order for removal."""
    keep = {*wanted, *board.in_use, *_records(board), *replaced(board), RECORD, SPARE}
    if board.launcher.startswith(layout.ON_LOAN):
        keep |= {OWN + name for name in ("main.py", "boot.py", "rtc")}
        keep |= set(folders_of(board.read(OWN + "main.py")))
    if board.in_use:
        keep.add(RESERVE)
    paths = {*board.entries(HOME), *(board.entries(SPARE) if is_settled(board) else ())} - keep
    return board.tree(*sorted(paths, key=lambda path: (path != TRIAL, path)))


def is_settled(board: BoardFiles) -> bool:
    """Whether the version in use has its data files in place."""
    wanted = re.findall(r"placed-\w+", board.launcher.decode(errors="replace"))
    return [f"{HOME}/{name}" for name in wanted] == _records(board)


def fill_reserve(board: BoardFiles, bundle: Bundle, leaving_bytes: int = 0) -> None:
    """As far as there is room. A node that runs 2343840 does not know the step."""
    *_, block_bytes, free_blocks = board.ask("facts")
    room_bytes = block_bytes * free_blocks - leaving_bytes
    lacking_bytes = bundle.reserve_bytes - (board.size(RESERVE) or 0)
    with suppress(BoardRefused):
        for _ in range(min(lacking_bytes, room_bytes) // layout.BLOCK_BYTES):
            board.ask("pad", RESERVE)


def _remedy(board: BoardFiles) -> str:
    sizes = Counter({path: size // 1000 for path, size in own_files(board).items() if size})
    largest = ", ".join(f"{path} ({kb} kB)" for path, kb in sizes.most_common(_NAMED) if kb)
    remedy = f", or use `mqrig files` to fetch or delete some of {largest}" if largest else ""
    return f"make the app smaller{remedy}"


def _records(board: BoardFiles, root: str = "") -> list[str]:
    return [path for path in board.entries(root + HOME) if "/placed-" in path]


def _shown(path: str) -> str:
    return re.sub(rf".*?{HOME}/[^/]+/(\w{{16}}-)?", "", path, count=1).replace("%", "/")


def _check_micropython(release: list[int], mpy_version: int, bundle: Bundle) -> None:
    runs = f"the board runs MicroPython {'.'.join(map(str, release))}"
    if release < OLDEST_MICROPYTHON or mpy_version != MPY_VERSION:
        raise BoardRefused(f"{runs}, which cannot load the library; run `mqrig flash`")
    if bundle.loan and release < _OLDEST_TO_BORROW:
        raise BoardRefused(
            f"{runs}, on which a test run could change the board's own files; put 1.25 or newer"
            " on it with `mqrig flash --force`"
        )
