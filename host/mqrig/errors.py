"""Failures that the user can act on. Each is one plain message and an exit code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class MqrigError(Exception):
    exit_code: int


class CheckFailed(MqrigError):
    """The rig ran, and a budget or check did not hold."""

    exit_code = 1


class UsageError(MqrigError):
    """A wrong option, setting or input file."""

    exit_code = 2


class RigError(MqrigError):
    """The rig could not run: no tool, no broker, no board, no answer."""

    exit_code = 3


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Makes a complaint about a value a UsageError, after the option or file that gave it."""
    try:
        yield
    except (ValueError, UsageError) as error:
        raise UsageError(f"{subject}: {error}") from None


@contextmanager
def on_failure(undo: Callable[[], object]) -> Iterator[None]:
    """Calls `undo` if the block raises anything, Ctrl-C included, and lets that go on."""
    try:
        yield
    except BaseException:
        undo()
        raise
