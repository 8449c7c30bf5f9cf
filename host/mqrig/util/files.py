"""Reads and writes the files that users name. Whatever goes wrong is one plain message."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO, cast

from mqrig.errors import UsageError, on_failure
from mqrig.util import system


def read_bytes(path: Path, max_bytes: int, remedy: str) -> bytes:
    """`remedy` ends the message if the file is missing, unreadable or too large."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; {remedy}") from None
    if len(content) > max_bytes:
        limit = f"{max_bytes >> 20} MB" if max_bytes >> 20 else f"{max_bytes >> 10} kB"
        raise UsageError(f"{path}: over {limit}, which is too large; {remedy}")
    return content


def check_writable(path: Path) -> None:
    """Before long work, so that its result is not lost for want of a place."""
    with explained(path):
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(0, "it is read-only")
        if not _is_stream(path):
            trial = _beside(path.resolve())
            trial.touch()
            trial.unlink()


@contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """A new name beside `target`. What is made there becomes `target`, if the block ends well."""
    draft = _beside(target)
    try:
        yield draft
        draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, encoding: str = "utf-8", private: bool = False) -> Iterator[TextIO]:
    """The earlier file stays whole until the new one is, and is on the disk.

    Line ends are written as they are given. Only its owner can read a `private` file.
    """
    with explained(path):
        if _is_stream(path):
            with path.open("w", encoding=encoding, newline="") as file:
                yield file
            return
        target = path.resolve()  # A link stays a link.
        opener = partial(os.open, mode=0o600 if private else 0o666)
        with (
            drafting(target) as draft,
            open(draft, "x", encoding=encoding, newline="", opener=opener) as file,
        ):
            if target.exists() and not private:
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        system.sync_folder(target.parent)


def write_bytes(path: Path, content: bytes) -> None:
    """For a cache: whole or not at all, and with the folders that it needs."""
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafting(path) as draft:
            draft.write_bytes(content)


def write_text(path: Path, text: str, private: bool = False) -> None:
    with replacing(path, private=private) as file:
        file.write(text)


def create(path: Path, text: str, private: bool = False) -> bool:
    """Whether it was written. One that exists is kept, so a failure leaves no part of one."""
    with explained(path):
        try:
            path.touch(0o600 if private else 0o666, exist_ok=False)
        except FileExistsError:
            return False
        with on_failure(path.unlink):
            path.write_text(text, encoding="utf-8")
    return True


@contextmanager
def appending(path: Path) -> Iterator[TextIO]:
    """For a log. Errors of the work that goes on meanwhile are not taken for the file's."""
    with explained(path):
        file = path.open("a", encoding="utf-8")
    with file, guarded(file, path) as stream:
        yield stream


@contextmanager
def guarded(stream: TextIO, name: Path | str) -> Iterator[TextIO]:
    """`stream`, with a failed write explained. It is flushed at the end."""
    guard = cast(TextIO, _Guard(stream, name))
    try:
        yield guard
    finally:
        try:
            guard.flush()
        except UsageError:
            # What is still buffered goes nowhere, or Python would fail on it again at the exit.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            raise


class _Guard:
    def __init__(self, stream: TextIO, name: Path | str) -> None:
        self._stream = stream
        self.write = explained(name)(stream.write)
        self.writelines = explained(name)(stream.writelines)
        self.flush = explained(name)(stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_stream(path: Path) -> bool:
    """A pipe, a device or /dev/stdout, which must be written and not replaced."""
    return path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")))


def _beside(path: Path) -> Path:
    return path.with_name(f".mqrig-{secrets.token_hex(4)}.tmp")


@contextmanager
def explained(name: Path | str) -> Iterator[None]:
    """Around what writes to `name`."""
    try:
        yield
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        cause = "its folder does not exist" if missing else error.strerror or error
        raise UsageError(f"{name} cannot be written: {cause}") from None
