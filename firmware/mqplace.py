"""Brings an app's data files to the root, where the app expects them, once for each version.

It only renames, so no file is held twice, and going back needs no room.

    mqrig/placed-<id>             which version of each file is in place; ends in ~ meanwhile
    mqrig/spare/                  the files and records that are not; the host puts new ones here
    mqrig/replaced-<version>-*    what was in the way, and what the app had made of a version

Each file of the record is at the root, or in one of those places. That holds between any two
renames, so after a power cut the next boot goes on from there, towards either version.
"""

import gc
import hashlib
import json
import os

_HOME = "mqrig/"
_SPARE = "mqrig/spare/"
_OWN = "own"  # The version of a file that no deploy brought.
_FOLDER, _FILE = 0x4000, 0x8000

_for_2343840 = False  # Whether the way back leads to that release, which looks in other places.


def place(record: str) -> None:
    """Without a `record`, the app has no data files."""
    global _for_2343840
    _for_2343840 = any(_kind(_HOME + each + "/mqinstall.mpy") for each in os.listdir(_HOME[:-1]))
    for earlier in os.listdir(_HOME[:-1]):
        if earlier.startswith("placed-") and earlier.rstrip("~") != record:
            new = _read(_SPARE + record) if record else {}
            _leave(earlier.rstrip("~"), _read(_HOME + earlier), new)
    if record and not _kind(_HOME + record):
        opened = _HOME + record + "~"
        if not _kind(opened):
            os.rename(_SPARE + record, opened)
        for name, version in _read(opened).items():
            spare, changed = _spare(version, name), _aside(version, name)
            if _kind(spare) and _kind(changed):  # It is shipped anew, so an old change is void.
                _move(changed, changed + "~")
            _bring(spare if _kind(spare) else changed, name, _OWN)
        os.rename(opened, _HOME + record)
    gc.collect()  # Or the app comes to lie scattered, and the heap must grow.


def _leave(record: str, old: "dict[str, str]", new: "dict[str, str]") -> None:
    opened = _HOME + record + "~"
    if not _kind(opened):
        os.rename(_HOME + record, opened)
    for name, version in old.items():
        if new.get(name) == version or _kind(name) != _FILE or _kind(_spare(version, name)):
            continue
        if _digest(name) == version:
            _move(name, _spare(version, name))
        elif _is_in_the_way(name, new):
            _move(name, _aside(version, name))
    for name, version in old.items():
        if name not in new:
            _bring(_aside(_OWN, name), name, version)
        while name := name.rpartition("/")[0]:
            if _kind(_aside(_OWN, name)) == _FILE and not _is_in_the_way(name, new):
                _bring(_aside(_OWN, name), name, version)
    _move(opened, _SPARE + record)


def _is_in_the_way(name: str, new: "dict[str, str]") -> bool:
    return any((each + "/").startswith(name + "/") or name.startswith(each + "/") for each in new)


def _bring(source: str, name: str, version: str) -> None:
    """If there is a `source`. What is in its way is set aside under `version`."""
    if not _kind(source):
        return
    path = name
    while path:
        if _kind(path) == _FILE or (path == name and _kind(path)):
            _move(path, _aside(version, path))
        path = path.rpartition("/")[0]
    _move(source, name)


def _spare(version: str, name: str) -> str:
    return _SPARE + version + "-" + name.replace("/", "%")  # A folder would need room.


def _aside(version: str, name: str) -> str:
    if _for_2343840:
        return _HOME + "replaced/" + version + "/" + name
    return _HOME + "replaced-" + version + "-" + name.replace("/", "%")


def _read(path: str) -> "dict[str, str]":
    with open(path) as file:
        versions: dict[str, str] = json.load(file)
    if isinstance(versions.get("format"), int):  # A file of that name has a text.
        raise OSError("%s is from a newer mqrig; deploy or update with that" % path)
    return versions


def _kind(path: str) -> int:
    try:
        return os.stat(path)[0] & (_FOLDER | _FILE)
    except OSError:
        return 0


def _digest(path: str) -> str:
    sha = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(512):
            sha.update(piece)
    return str(sha.digest()[:8].hex())


def _move(source: str, path: str) -> None:
    _clear(path)
    os.rename(source, path)


def _clear(path: str) -> None:
    """Make its folders. Nothing is ever overwritten."""
    folder = path.rpartition("/")[0]
    if _kind(path):
        _move(path, path + "~")
    elif folder and _kind(folder) != _FOLDER:
        _clear(folder)
        os.mkdir(folder)
