"""The steps on a board's files of which the host makes a deploy or an update.

By cable the host sends this text ahead of installer.py, so it imports nothing of mqnode.
"""

import hashlib
import os
import sys

from micropython import const

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_PIECE = const(256)
_BLOCK = const(4096)


class Files:
    most_names = 6

    def do_facts(self) -> object:
        version, block = sys.implementation.version[:3], os.statvfs("/")
        return [version, getattr(sys.implementation, "_mpy", 0) & 0xFF, block[0], block[3]]

    def do_list(self, folder: str, skip: int) -> object:
        """A few names, each with its size or with null for a folder, and whether there are more."""
        names: list[object] = []
        for index, entry in enumerate(os.ilistdir(folder)):
            if len(names) == self.most_names:
                return [names, True]
            if index >= skip:
                names.append((entry[0], None if entry[1] == 0x4000 else entry[3]))  # type: ignore[misc]
        return [names, False]

    def do_read(self, path: str, offset: int, count: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(count)  # type: ignore[no-any-return]

    def do_hash(self, path: str, offset: int) -> object:
        """A block more. The digest comes with the file's end."""
        if not offset:
            self._sha = hashlib.sha256()
        if _pour(path, offset, self._sha.update) == _BLOCK:
            return None
        return self._sha.digest()[:8].hex()

    def do_copy(self, source: str, path: str, offset: int) -> None:
        with open(path, "ab" if offset else "wb") as file:
            _pour(source, offset, file.write)

    def do_pad(self, path: str) -> None:
        """A block more of the reserve."""
        with open(path, "ab") as file:
            for _ in range(_BLOCK // _PIECE):
                file.write(bytes(_PIECE))

    def do_move(self, source: str, path: str) -> None:
        parts = path.split("/")
        for depth in range(1, len(parts)):
            if not mode("/".join(parts[:depth])):
                os.mkdir("/".join(parts[:depth]))
        os.rename(source, path)

    def do_remove(self, path: str, is_folder: bool) -> None:
        os.rmdir(path) if is_folder else os.remove(path)


def mode(path: str) -> int:
    try:
        return os.stat(path)[0]
    except OSError:
        return 0


def _pour(path: str, offset: int, take: "Callable[[bytes], object]") -> int:
    """A block of a file, in pieces that a scattered heap has room for. Returns its size."""
    count = 0
    with open(path, "rb") as file:
        file.seek(offset)
        while count < _BLOCK and (piece := file.read(_PIECE)):
            take(piece)
            count += len(piece)
    return count
