"""Which nodes are so much alike that a trial on one speaks for the others."""

from typing import Any, NamedTuple

from mqrig.node.fleet import NodeState
from mqrig.settings import Settings
from mqrig.util.text import excerpt


class Kind(NamedTuple):
    sleeps: bool
    machine: str
    shape: tuple[str, ...]

    def __str__(self) -> str:
        role = "a sleeper" if self.sleeps else "a mains node" if self.machine else "an unseen node"
        return role + f" with {excerpt(', '.join(self.shape), 80)}" * bool(self.shape)


def kind_of(own: Settings, state: NodeState | None) -> Kind:
    machine = str(state.info.get("machine", "")) if state else ""
    shape = sorted(_shape(name, value) for name, value in flat(own.app, "app.").items())
    return Kind(bool(state and state.sleeps), machine, tuple(shape))


def flat(settings: dict[str, Any], prefix: str = "") -> dict[str, object]:
    """By names such as `broker.port`."""
    found: dict[str, object] = {}
    for key, each in settings.items():
        found |= flat(each, f"{prefix}{key}.") if isinstance(each, dict) else {prefix + key: each}
    return found


def _shape(name: str, value: object) -> str:
    """A number or a text tunes the app; a further key, a switch or an empty value steers it."""
    if isinstance(value, bool) or value in ("", []):
        return f"{name}={value!r}".lower()
    return name + "[]" * isinstance(value, list)
