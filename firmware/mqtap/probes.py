"""Answers the rig's probes as mqnode does, and keeps what only they report."""

import json
from time import sleep_ms, ticks_diff, ticks_us

from mqgaps import Recording
from mqtap.base import Any, const
from mqtap.gaps import SLEEP, WAIT, gaps

_MAX_PUBACKS = const(100)

_pubacks_us: "list[int]" = []
# How the app takes messages: `single` if it asks for a byte or two, as a client does that reads
# one packet a call; `drains` once it was seen to look again straight after a message.
# `mute` if only the answers to probes have kept its connection alive.
habits: "dict[str, bool]" = {}
plain_sleep_ms = sleep_ms  # For `control`, which loads when `time` has been replaced.
at_look: "list[Any]" = []  # What to call at each look.


def answer(name: str, request: bytes) -> "bytes | None":
    if name in ("echo", "twice"):
        last, handler_us = gaps.last, ticks_diff(ticks_us(), gaps.looked_at)
        return ("%d %d - %s\n" % (sum(last.values()), handler_us, gaps.cause())).encode() + request
    if name == "gaps":
        return json.dumps(_record(*request.decode().split(" ", 1))).encode()
    if name == "control":
        from mqtap import control

        at_look[:] = [control.act]
        return json.dumps(control.obey(json.loads(request))).encode()
    return None


def note_puback(took_us: int) -> None:
    if gaps.recording and len(_pubacks_us) < _MAX_PUBACKS:
        _pubacks_us.append(took_us)


def note_return() -> None:
    """The app has looked again after taking a message."""
    if SLEEP not in gaps.last and WAIT not in gaps.last:
        habits["drains"] = True


def _record(action: str, token: str) -> "dict[str, object]":
    if action == "start":
        gaps.recording, gaps.own_us = Recording(token, 0, 0), 0
        gaps.record()
        _pubacks_us.clear()
    recording = gaps.recording
    if not recording or recording.token != token:
        return {"token": token, "error": "no such recording"}
    if action == "stop":
        gaps.recording = None
    own = {"pubacks_us": _pubacks_us, "habits": habits, "own_us": gaps.own_us}
    report = dict(recording.report(0), timer_line=gaps.timer_line, **own)
    if action == "next":
        _record("start", token)
    return report
