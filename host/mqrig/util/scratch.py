"""Temporary folders that do not pile up when the rig is killed."""

import functools
import os
import shutil
import tempfile
import weakref
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from secrets import token_hex

from filelock import BaseFileLock, FileLock

_PREFIX = "mqrig-work-"


class ScratchFolder(AbstractContextManager[str]):
    """Locked before it is made, so that the next run can remove any whose lock is free."""

    def __init__(self, purpose: str) -> None:
        _clear_away_once()
        self.name = os.path.join(tempfile.gettempdir(), f"{_PREFIX}{purpose}-{token_hex(4)}")
        self._remove = weakref.finalize(self, _remove, self.name, _locked(self.name, -1))
        os.mkdir(self.name, 0o700)

    def cleanup(self) -> None:
        self._remove()

    def __enter__(self) -> str:
        return self.name

    def __exit__(self, *_: object) -> None:
        self.cleanup()


def _locked(folder: str, timeout_s: float) -> BaseFileLock:
    lock = FileLock(f"{folder}.lock", mode=0o600, thread_local=False)
    lock.acquire(timeout_s)
    return lock


def _remove(folder: str, lock: BaseFileLock) -> None:
    """Windows cannot remove a file that a virus scanner has open; a later run will."""
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    if not os.path.lexists(folder):
        with suppress(OSError):
            os.unlink(lock.lock_file)


@functools.cache
def _clear_away_once() -> None:
    for lock_file in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*.lock"):
        with suppress(OSError):  # Among them the lock's Timeout.
            _remove(folder := str(lock_file.with_suffix("")), _locked(folder, 0))
