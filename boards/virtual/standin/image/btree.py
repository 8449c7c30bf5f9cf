"""`btree`, held in memory. Its file has a format of its own, so a real board's does not open."""

import struct

from standin import Any, loader

INCL, DESC = 1, 2
_MARK = b"virtual btree 1\n"


class _Tree:
    def __init__(self, stream: Any, **tuning: int) -> None:
        self._stream = stream
        self._pairs: dict[bytes, bytes] = {}
        stream.seek(0)
        if mark := stream.read(len(_MARK)):
            if mark != _MARK:
                loader.refuse("the file format of btree")
            for _ in range(struct.unpack("<I", stream.read(4))[0]):
                key, value = map(stream.read, struct.unpack("<II", stream.read(8)))
                self._pairs[key] = value

    def __getitem__(self, key: Any) -> bytes:
        return self._pairs[_octets(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._pairs[_octets(key)] = _octets(value)

    put = __setitem__

    def __delitem__(self, key: Any) -> None:
        del self._pairs[_octets(key)]

    def __contains__(self, key: Any) -> bool:
        return _octets(key) in self._pairs

    def get(self, key: Any, default: object = None) -> object:
        return self._pairs.get(_octets(key), default)

    def keys(self, start: Any = None, end: Any = None, flags: int = 0) -> Any:
        found = sorted(self._pairs)
        if start is not None:
            before = len([key for key in found if key < _octets(start)])
            found = found[: before + 1] if flags & DESC else found[before:]
        for key in reversed(found) if flags & DESC else found:
            if end is not None:
                beyond = key < _octets(end) if flags & DESC else key > _octets(end)
                if beyond or (key == _octets(end) and not flags & INCL):
                    return
            yield key

    __iter__ = keys

    def values(self, *bounds: Any) -> Any:
        return (self[key] for key in self.keys(*bounds))

    def items(self, *bounds: Any) -> Any:
        return ((key, self[key]) for key in self.keys(*bounds))

    def flush(self) -> None:
        self._stream.seek(0)
        self._stream.write(_MARK + struct.pack("<I", len(self._pairs)))
        for key, value in self._pairs.items():
            self._stream.write(struct.pack("<II", len(key), len(value)) + key + value)
        self._stream.flush()

    close = flush


def _octets(text: Any) -> bytes:
    return bytes(memoryview(text))


open = _Tree
