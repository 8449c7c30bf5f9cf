"""What a check reports."""

from typing import Literal, NamedTuple

State = Literal["ok", "warn", "fail", "skip"]


class Check(NamedTuple):
    name: str
    state: State
    detail: str
    """What was found, and for a warning or failure what to do."""
