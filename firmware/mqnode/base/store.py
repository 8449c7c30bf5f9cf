"""Small state, as JSON: in files that a power cut leaves either old or new, and in RTC memory.

RTC memory is one block. Where the app writes to that itself, what would be kept there stays in RAM,
and an orderly end hands it to the next boot in a file. Any other end is then like a power cut.
"""

import json
import os
import sys

import machine

from mqnode.base import Any, const, log
from mqnode.base.checks import to_json

# The library's own state. RTC memory also has "sent <name>" for each outbox.
FILES = "clock fallback nonces numbers parked rtc subscribed unsent-log wifi"
RTC_KEYS = """call clock crash crashes dropped fallback missed_wakes no_notice numbers quiet_wakes
    receipts refused resets
    awake_used leftovers log_level log_saved no_session slept_well"""
_APP_BYTES = const(1000)  # RTC memory has 2 kB, and the library needs half.
_MARK = b"mqnode1"
_HANDED_OVER = "mqnode-data/rtc.json"
_remembered: dict[str, Any] | None = None
_is_ending = False


def load(path: str, kind: type = dict) -> Any:
    """None if the file is missing, damaged, of another kind or from a newer version."""
    try:
        value = _read(path)
    except ValueError as newer:
        if log.due(path):
            log.warn(str(newer))
        return None
    return value if isinstance(value, kind) else None


def save(path: str, value: object) -> Exception | None:
    """Returns why it could not, since most callers can go on without."""
    text = to_json(dict(value, format=1) if isinstance(value, dict) else value)
    try:
        _read(path)
        make_folder(path.rpartition("/")[0])
        with open(path + ".new", "wb") as file:
            file.write(text)
        os.rename(path + ".new", path)
    except (OSError, ValueError) as error:
        return error
    return None


def remove(path: str) -> None:
    """Unless it is from a newer version."""
    try:
        if path.endswith(".json"):
            _read(path)
        os.remove(path)
    except (OSError, ValueError):
        pass


def make_folder(path: str) -> None:
    if path and listing(path) is None:
        make_folder(path.rpartition("/")[0])
        os.mkdir(path)


def listing(folder: str) -> list[str] | None:
    try:
        return os.listdir(folder)
    except OSError:
        return None


def look_before_the_app() -> None:
    """It may read RTC memory before it makes a node, or sleep again and so hide a power cut."""
    if machine.reset_cause() == machine.PWRON_RESET or machine.RTC().memory().startswith(_MARK):
        _rtc()


def recall(key: str) -> Any:
    """What `remember` was given, before a reset or deep sleep too. Power loss clears it."""
    return _rtc().get(key)


def remember(key: str, value: object) -> None:
    global _remembered
    values = _rtc() | {key: value}  # A copy, or one that does not fit would keep all others out.
    text = _MARK + json.dumps(values).encode()
    if not _is_rtc_the_apps():
        machine.RTC().memory(text)
    elif _is_ending:
        save(_HANDED_OVER, text)
    _remembered = values


def hand_over(key: str, value: object) -> None:
    """The last `remember` before RAM is lost. Any later one is safe too."""
    global _is_ending
    _is_ending = True
    remember(key, value)


def remember_for_app(key: str, value: object) -> None:
    """Nothing that an app gives may crowd out or spoil what the library keeps."""
    if key in RTC_KEYS.split() or key.startswith("sent "):
        raise ValueError("mqnode itself uses the key " + key)
    values = {name: each for name, each in _rtc().items() if name not in RTC_KEYS.split()}
    if len(to_json(values | {key: value})) > _APP_BYTES:
        raise ValueError("what an app remembers has at most %d bytes in all" % _APP_BYTES)
    remember(key, json.loads(to_json(value)))


def _read(path: str) -> Any:
    try:
        with open(path) as file:
            value = json.load(file)
    except (OSError, ValueError):
        return None
    if isinstance(value, dict) and value.pop("format", 1) != 1:
        raise ValueError("%s is from a newer mqnode; deploy that, or delete it" % path)
    return value


def _is_rtc_the_apps() -> bool:
    """A deploy has looked at its source, since the app may read before it first writes."""
    is_claimed = getattr(sys.modules.get("mqstart"), "app_has_rtc", False)
    return is_claimed or not (machine.RTC().memory() or _MARK).startswith(_MARK)


def _rtc() -> dict[str, Any]:
    global _remembered
    if _remembered is None:
        _remembered = {}
        stored = machine.RTC().memory()
        if not stored.startswith(_MARK):
            stored = (load(_HANDED_OVER, str) or "").encode()
            remove(_HANDED_OVER)
        elif _is_rtc_the_apps():  # Since an update.
            machine.RTC().memory(b"")
        # The reset button counts as power-on: it restarts the clock but can spare the memory.
        if stored.startswith(_MARK) and machine.reset_cause() != machine.PWRON_RESET:
            try:
                _remembered.update(json.loads(stored[len(_MARK) :]))
            except (ValueError, TypeError):
                pass
    return _remembered
