"""The board's file system: a host folder that it cannot leave, and that can fill up."""

import gc
import io

import vfs

from standin import Any, loader
from standin.host import chip, options

_BLOCK_BYTES = 4096
_DIRECTORY = 0x4000
_ENOTDIR, _ENOSPC = 20, 28
_IOCTL_CLOSE = 4
_IMAGE = loader.FOLDER + "/"

_unix: Any = vfs.VfsPosix()  # type: ignore[attr-defined]


def _blocks(size: int) -> int:
    return (size + _BLOCK_BYTES - 1) // _BLOCK_BYTES


def _used_blocks(folder: str) -> int:
    total = 2  # littlefs keeps each directory in a pair of blocks.
    for entry in _unix.ilistdir(folder):
        path = folder + "/" + entry[0]
        total += _used_blocks(path) if entry[1] == _DIRECTORY else _blocks(_unix.stat(path)[6])
    return total


class Flash:
    def __init__(self, root: str) -> None:
        self._root = root
        self._cwd = "/"

    def mount(self, *_: bool) -> None:
        pass

    umount = mount

    def getcwd(self) -> str:
        return self._cwd

    def chdir(self, path: str) -> None:
        if self.stat(path)[0] != _DIRECTORY:
            raise OSError(_ENOTDIR)
        self._cwd = self._absolute(path)

    def stat(self, path: str) -> "tuple[int, ...]":
        if path.startswith(_IMAGE):
            return (loader.kind(path),) + (0,) * 9
        self._note_miss(path)
        found = _unix.stat(self._on_host(path))
        kind = found[0] & 0xF000
        return (kind, 0, 0, 0, 0, 0, 0 if kind == _DIRECTORY else found[6], 0, 0, 0)

    def statvfs(self, path: str) -> "tuple[int, ...]":
        used = _used_blocks(self._root)
        total = max(used, chip.flash_bytes // _BLOCK_BYTES)
        return (_BLOCK_BYTES, _BLOCK_BYTES, total, total - used, total - used, 0, 0, 0, 0, 255)

    def ilistdir(self, path: str) -> Any:
        folder = self._absolute(path)
        names = sorted(entry[0] for entry in _unix.ilistdir(self._root + folder))
        return (self._entry(folder, name) for name in names)

    def mkdir(self, path: str) -> None:
        _unix.mkdir(self._on_host(path))
        if _used_blocks(self._root) * _BLOCK_BYTES > chip.flash_bytes:
            self.rmdir(path)
            raise OSError(_ENOSPC)

    def rmdir(self, path: str) -> None:
        _unix.rmdir(self._on_host(path) + ("." if self._absolute(path) == "/" else ""))

    def remove(self, path: str) -> None:
        if self.stat(path)[0] == _DIRECTORY:
            self.rmdir(path)
        else:
            _unix.remove(self._on_host(path))

    def rename(self, old: str, new: str) -> None:
        _unix.rename(self._on_host(old), self._on_host(new))

    def open(self, path: str, mode: str) -> Any:
        if path.startswith(_IMAGE):
            return io.BytesIO(loader.SOURCE)
        if "r" in mode:
            self._note_miss(path)
        file = _unix.open(self._on_host(path), mode)
        if path.endswith((".py", ".mpy")):
            # An import's search makes much garbage here, and none in a board's C. Left lying, it
            # scatters the modules all over the heap, until no large block is free.
            gc.collect()
        if not mode.strip("rbt"):
            return file
        size = self.stat(path)[6]
        if "a" in mode:
            file.seek(size)
        return GrowingFile(file, size, _used_blocks(self._root) - _blocks(size))

    def _note_miss(self, path: str) -> None:
        """Tell the host if the app looks in vain for a file that the project has."""
        name = self._absolute(path)
        if "|" + name + "|" in options.get("left_out", ""):
            try:
                _unix.stat(self._root + name)
            except OSError:
                from standin.parts import ask

                ask("missed", name[1:])

    def _entry(self, folder: str, name: str) -> "tuple[str, int, int, int]":
        found = self.stat(folder + "/" + name)
        return name, found[0], 0, found[6]

    def _on_host(self, path: str) -> str:
        return self._root + self._absolute(path)

    def _absolute(self, path: str) -> str:
        names: list[str] = []
        for name in (path if path.startswith("/") else self._cwd + "/" + path).split("/"):
            if name == "..":
                names = names[:-1]
            elif name not in ("", "."):
                names.append(name)
        return "/" + "/".join(names)


class GrowingFile(io.IOBase):
    def __init__(self, file: Any, size: int, other_blocks: int) -> None:
        self._file = file
        self._size = size
        self._other_blocks = other_blocks

    def write(self, data: Any) -> int:
        end = self._file.tell() + len(memoryview(data))
        if end > self._size:
            if (self._other_blocks + _blocks(end)) * _BLOCK_BYTES > chip.flash_bytes:
                raise OSError(_ENOSPC)
            self._size = end
        return int(self._file.write(data))

    def ioctl(self, request: int, _: int) -> int:
        if request == _IOCTL_CLOSE:
            self._file.close()
        return 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __iter__(self) -> Any:
        return iter(self._file)

    def __enter__(self) -> "GrowingFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
