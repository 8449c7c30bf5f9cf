"""A virtual board's flash that lasts from one run to the next, and serves one run at a time."""

import hashlib
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from mqrig.errors import RigError, UsageError
from mqrig.util.paths import data_dir

_LABEL, _FORMAT = "virtual-board.json", b'{"format": 1}'
_LOCK = "virtual-board.lock"
_LOCK_TIMEOUT_S = 2


class KeptFlash(NamedTuple):
    files: Path
    unique_id: bytes
    """The same at every run, as a chip's MAC is, and no other board's."""


def default_folder(name: str, *identity: object) -> Path:
    """In the user's data folder; `name` is there for people, `identity` tells boards apart."""
    return data_dir() / "virtual" / f"{name[:40]}-{_digest(name, *identity)[:5].hex()}"


@contextmanager
def open_flash(folder: Path, blank: bool = False) -> Iterator[KeptFlash]:
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _refuse_foreign(folder)
            stack.enter_context(FileLock(folder / _LOCK, timeout=_LOCK_TIMEOUT_S))
            _check_label(folder / _LABEL)
            if blank and (folder / "files").exists():
                shutil.rmtree(folder / "files")
        except Timeout:
            raise RigError(
                f"this node is running already, on {folder}; stop that run, or give this one"
                " another id and --flash"
            ) from None
        except OSError as error:
            raise UsageError(f"{folder}: {error.strerror}; name another with --flash") from None
        unique_id = b"\x02" + _digest(socket.gethostname(), folder.resolve())[:5]
        yield KeptFlash(folder / "files", unique_id)


def _refuse_foreign(folder: Path) -> None:
    names = {entry.name for entry in folder.iterdir()}
    if names - {_LOCK} and _LABEL not in names:
        raise UsageError(f"{folder} holds other files; give --flash a new or empty folder")


def _check_label(label: Path) -> None:
    if not label.exists() or not label.stat().st_size:
        label.write_bytes(_FORMAT)
    if label.read_bytes() != _FORMAT:
        raise UsageError(
            f"{label} is damaged or from a newer mqrig; upgrade, or use another folder"
        )


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii([str(part) for part in parts]).encode()).digest()
