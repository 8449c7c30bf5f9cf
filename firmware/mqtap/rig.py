"""What the rig has asked of the tap, how the tap tells it things, and how a module is replaced."""

import json
import sys

from mqtap.base import Any, Callable, const

_LONG_PAUSE_MS = const(2000)

settings: dict[str, Any] = {}
installers: "list[Callable[[], None]]" = []
at_start = installers.append  # As a decorator it keeps no name, so the heap is freed of what ran.


def say(event: str, **facts: object) -> None:
    """On the serial line, which works while the link is down and when the app never reads."""
    sys.stdout.write("mqtap %s %s\n" % (event, json.dumps(facts)))


def announce_pause(duration_ms: float) -> None:
    """So that the rig waits for a slow app, and does not take it for one that hangs."""
    if duration_ms >= _LONG_PAUSE_MS and settings["tap"]["probes"]:
        say("pause", ms=duration_ms)


def replace(name: str, original: object, **changes: object) -> None:
    """From now on `import name` gives a copy of `original` with these and earlier changes."""
    original = sys.modules.get(name, original)
    __import__("mqtap.blank")
    module = sys.modules.pop("mqtap.blank")
    for key in dir(original):
        if key not in ("__class__", "__dict__"):
            setattr(module, key, getattr(original, key))
    for key, value in changes.items():
        setattr(module, key, value)
    sys.modules[name] = sys.modules["u" + name] = module
