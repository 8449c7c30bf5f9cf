"""An exception on one line, for the log and for `info.crash`."""

import sys
from io import StringIO

# Frames that every task and app has.
_CALLERS = ("core/loop.py", "in aside", "/launch.py", "/trial.py", "mqtrial", "mqstart", "mqtap")


def summary(error: BaseException) -> str:
    """The exception and its innermost frames."""
    trace = StringIO()
    sys.print_exception(error, trace)
    lines = trace.getvalue().split("\n")
    frames = [line for line in lines if line.startswith('  File "')]
    text = "\n".join(lines[len(frames) + bool(frames) : -1])  # With the names of the source.
    places = [
        line[8:].replace('", line ', ":").replace(", in ", " in ").split("/")[-1]
        for line in reversed(frames)
        if not any(name in line for name in _CALLERS)
    ]
    return "%s (%s)" % (text[:180], " < ".join(places[:4]))
