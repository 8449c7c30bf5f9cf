"""Small JSON files that a power cut leaves either old or new."""

import json
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def read(path: str) -> "Any":
    """None if the file is missing or damaged."""
    try:
        with open(path) as file:
            return json.load(file)
    except (OSError, ValueError):
        return None


def write(path: str, value: object) -> None:
    make_folder(path.rpartition("/")[0])
    with open(path + ".new", "w") as file:
        file.write(json.dumps(value))
    os.rename(path + ".new", path)


def make_folder(path: str) -> None:
    try:
        os.stat(path or ".")
    except OSError:
        make_folder(path.rpartition("/")[0])
        os.mkdir(path)


def remove(path: str) -> None:
    try:
        os.remove(path)
    except OSError:
        pass
