"""Starts an update on trial, or goes on without it. Loaded only while there is a record of one.

/main.py names the old version until the new one has passed, so to roll back is to remove one file.
The old version's copy of this module runs and stays loaded, whatever the new one brings.

    mqrig/update.json   the record: {"state": "trial" or "rolled back", "reason", ...}
    mqrig/trial.py      the new version's launcher. It is placed last, and that begins the trial.
"""

import gc
import json
import os
import sys

import machine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RECORD = "mqrig/update.json"
_LAUNCHER = "mqrig/trial.py"
_MAX_BOOTS = 3  # One power cut is no fault of the update's, but a brownout at every start may be.

record: "dict[str, Any]" = {}


def boot(info: "dict[str, Any]", ours: "list[str]") -> bool:
    """True if the update has run in the caller's place. Otherwise it completes both arguments."""
    if not record:  # Or the caller is the update.
        if _is_due(ours):
            _run()
            return True
        del sys.modules["mqtrial"]  # The old version has all the heap that it had.
        ours[:] = os.listdir("mqrig")
    if record:
        info["update"] = {key: record.get(key) for key in ("state", "version", "run", "reason")}
    return False


def _is_due(ours: "list[str]") -> bool:
    try:
        with open(_RECORD) as file:
            record.update(json.load(file))
    except ValueError:
        pass
    if record.get("format", 1) != 1:  # On flash it stays as it is.
        record.update(state="rolled back", reason="its record is from a newer mqrig")
    if record.get("state") != "trial":
        _remove(_LAUNCHER)
    elif "trial.py" not in ours:  # It never began, or it has passed.
        _forget()
    elif reason := _fault():
        roll_back(reason)
    else:
        return True
    return False


def keep() -> None:
    os.rename(_LAUNCHER, "main.py")
    _forget()


def roll_back(reason: str) -> None:
    """The old version runs from the next boot on."""
    print("mqrig: rolling back the update:", reason)
    record.update(state="rolled back", reason=reason[:300])
    is_saved = _save()
    _remove(_LAUNCHER)
    if not is_saved:  # The flash was full, and now it has room.
        _save()


def _fault() -> str:
    """What the reset says about the boot before this one."""
    cause = machine.reset_cause()
    if record["boots"] and cause == machine.WDT_RESET:
        return "it hung, and the watchdog reset the board"
    if record["boots"] and cause not in (machine.PWRON_RESET, machine.DEEPSLEEP_RESET):
        return "the board was reset, by the app or after a fatal error"
    if record["boots"] >= _MAX_BOOTS:
        return "it lost power or slept %d times before it had passed" % _MAX_BOOTS
    record["boots"] += 1
    return "" if _save() else "the flash is full"


def _run() -> None:
    machine.WDT(timeout=1000 * record["grace_s"])  # For an app that hangs before it has a node.
    # TLS needs the library to load within the first heap, so let go of all that has had its turn.
    sys.modules.pop("mqstart").__dict__.clear()
    del sys.path[0], globals()["_is_due"], globals()["_fault"]
    try:
        with open(_LAUNCHER) as file:
            launcher = compile(file.read(), _LAUNCHER, "exec")
        gc.collect()  # Or what follows lies scattered, and the heap must grow.
        exec(launcher, {})
    except Exception as error:
        sys.print_exception(error)
        roll_back("it did not start: %r" % error)
        machine.reset()


def _save() -> bool:
    try:
        with open(_RECORD + ".new", "w") as file:
            file.write(json.dumps(record))
        os.rename(_RECORD + ".new", _RECORD)
    except OSError:
        return False
    return True


def _forget() -> None:
    record.clear()
    _remove(_RECORD)


def _remove(path: str) -> None:
    try:
        os.remove(path)
    except OSError:
        pass
