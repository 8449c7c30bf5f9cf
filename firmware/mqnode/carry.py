"""A few values that outlive a reset or deep sleep, in RTC memory. Power loss clears them."""

import json

import machine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MARK = b"mqnode1"
_values: "dict[str, Any] | None" = None


def get(name: str) -> "Any":
    return _load().get(name)


def put(name: str, value: object) -> None:
    values = _load()
    values[name] = value
    machine.RTC().memory(_MARK + json.dumps(values).encode())


def _load() -> "dict[str, Any]":
    global _values
    if _values is None:
        _values = {}
        stored = machine.RTC().memory()
        # The reset button counts as power-on: it restarts the clock but can spare the memory.
        if stored.startswith(_MARK) and machine.reset_cause() != machine.PWRON_RESET:
            try:
                _values.update(json.loads(stored[len(_MARK) :]))
            except (ValueError, TypeError):
                pass
    return _values
