"""The one view of running nodes: what their messages say about them. No I/O.

Times are those of `time.monotonic`, so that a step of this machine's clock makes nobody late.
"""

import json
import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mqrig.mqtt.client import Message
from mqrig.mqtt.payloads import json_object, number, sent_s
from mqrig.node.lines import LEVELS
from mqrig.node.topics import Topics
from mqrig.util.text import excerpt

ECHO_TIMEOUT_S = 3
GRACE_S = 15
MAX_NODES = 20_000
MAX_VALUES = 128
MAX_EVENT_TEXT = 2000
CLOCK_DRIFT = 1.1  # A sleeping ESP32 counts on an RC oscillator.
RETURN_S = 25  # A board that another has evicted is back within `broker.retry_max_ms`.
ALIVE = ("online", "sleeping")
HEALTH = ["rssi", "heap_free", "gap_ms", "backlog", "parked"]
HEALTH += ["errors", "dropped", "stale", "reconnects"]
_REPORTS = ("info", "health", "log", "telemetry", "state")
_SIGNS_OF_LIFE = (*_REPORTS, "probe/out", "update/out")
_CLASH_S = 600  # How long a clash is shown after its last sign, beyond the node's silence.
_MAX_TEXT = 80
_MAX_REPORT_BYTES = 8192
_REMEMBERED_LINES = 32


_News = Iterator[tuple[str, str, str]]
"""The kind, level and text of each event."""


def short(value: object, width: int = _MAX_TEXT) -> str | None:
    """Any value of a report, as text that is safe to print."""
    return excerpt(str(value or ""), width) or None


def _macs(*infos: dict[str, Any]) -> list[str]:
    return sorted({mac for info in infos if (mac := short(info.get("mac")))})


def _monotonic_s(unix_s: float | None, now_s: float) -> float | None:
    """A time well ahead of ours is from a wrong clock, and would keep a dead node fresh."""
    if unix_s and (age_s := time.time() - unix_s) > -GRACE_S:
        return now_s - max(age_s, 0)
    return None


@dataclass(frozen=True)
class Event:
    """Something that is new to this view. Its text is safe to print."""

    device: str
    kind: str
    """`status`, `reset`, `crash`, `update`, `log` or `health`."""
    level: str
    text: str
    unix_s: float | None
    """By the node's clock, if it has one. A status has no date."""
    up_ms: float | None
    retained: bool
    """If so, it happened before we listened, and an earlier listener may have it."""


@dataclass(eq=False)
class NodeState:
    topics: Topics
    watched_s: float = field(default_factory=time.monotonic)
    """Since when we would have heard it."""
    status: str | None = None
    """`online`, `offline` or `sleeping`, whatever the settings call them."""
    status_s: float | None = None
    """When that changed, if we were there."""
    info: dict[str, Any] = field(default_factory=dict)
    """As the node sent it: not yet safe for a terminal."""
    info_s: float | None = None
    """When it sent that, which it does as it connects and before it sleeps."""
    health: dict[str, Any] = field(default_factory=dict)
    health_s: float | None = None
    booted_s: float | None = None
    values: dict[str, Any] = field(default_factory=dict)
    """The latest of each telemetry key and state."""
    has_more_values: bool = False
    """Some were left out, past `MAX_VALUES`."""
    reading_unix_s: float | None = None
    heard_s: float | None = None
    """When we last had proof of life, which a retained message is not."""
    asked_s: float | None = None
    """When the broker passed an echo request on to it."""
    _earlier: dict[str, Any] = field(default_factory=dict)
    """The `info` of the boot that spoke before this one."""
    _clash_until_s: float = 0
    _lines: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_LINES))

    @property
    def id(self) -> str:
        return self.topics.id

    @property
    def next_due_s(self) -> float | None:
        """The longest that it said it would be silent."""
        return number(self.info.get("next_due_s"))

    @property
    def spoke_s(self) -> float | None:
        """Its last word that we can date."""
        return max(filter(None, (self.heard_s, self.info_s, self.health_s)), default=None)

    @property
    def since_s(self) -> float | None:
        """When its status began. A stored will has no date, so that is its last word before."""
        if self.status == "online" and self.booted_s and not (self.status_s or self.info_s):
            return self.booted_s + (number(self.info.get("up")) or 0) / 1000
        return self.status_s or (self.spoke_s if self.status == "offline" else self.info_s)

    @property
    def due_s(self) -> float | None:
        """When it wakes, or else when its next `health` is due, by its own word."""
        is_current = self.health.get("boot") == self.info.get("boot", "")
        said_s = self.info_s if self.status == "sleeping" else self.health_s if is_current else None
        return said_s + self.next_due_s if said_s and self.next_due_s is not None else None

    @property
    def sleeps(self) -> bool:
        return self.status == "sleeping" or self.info.get("reset") == "deep-sleep"

    @property
    def version(self) -> str | None:
        """Older nodes add a dot and a digest of their own settings."""
        return short(str(self.info.get("version") or "").partition(".")[0])

    @property
    def update(self) -> dict[str, Any]:
        """The one that is on trial, or was rolled back."""
        return update if isinstance(update := self.info.get("update"), dict) else {}

    @property
    def figures(self) -> dict[str, float | None]:
        """Those of `HEALTH`."""
        return {key: number(self.health.get(key)) for key in HEALTH}

    @property
    def clash(self) -> str | None:
        """Says so, if two boards have lately taken turns under this id."""
        if time.monotonic() > self._clash_until_s:
            return None
        macs = _macs(self._earlier, self.info)
        return "two boards use this id" + f" ({' and '.join(macs)})" * (len(macs) == 2)

    @property
    def may_clash(self) -> bool:
        """The broker keeps dropping it, and another board would not have come back yet."""
        since_s = min(self.info_s or self.watched_s, self.watched_s)
        is_evicted = (number(self.info.get("evictions")) or 0) > 1
        return is_evicted and not self.clash and time.monotonic() < since_s + RETURN_S

    def receive(self, message: Message) -> list[Event]:
        plain = self.topics.plain(message)
        return [event for _, name, each in plain for event in self.take(name, each)]

    def take(self, name: str, message: Message) -> list[Event]:
        """`name` and the payload are the default ones, as `Topics.plain` gives them."""
        if name == "probe/in/echo":
            self.asked_s = self.asked_s or message.received_s
            return []
        document = json_object(message.payload)
        if name in ("info", "health") and len(message.payload) > _MAX_REPORT_BYTES:
            document = {}
        news: list[tuple[str, str, str]] = []
        if name == "status":
            news += self._take_status(message)
        elif name == "info" and not (message.retained and document == self.info):
            news += self._take_info(document, message)
        elif name == "health" and not (message.retained and document == self.health):
            news += self._take_health(document, message)
        elif name == "log" and message.payload:
            news += self._take_log(document, message)
        elif name == "telemetry":
            self._take_telemetry(document, message)
        elif name.startswith("state/"):
            self._take_state(name.removeprefix("state/"), message.payload, document)
        if name.startswith(_SIGNS_OF_LIFE) and message.payload and not message.retained:
            self.heard_s = message.received_s
        dates = sent_s(document), number(document.get("up")), message.retained
        return [
            Event(self.id, kind, level, excerpt(text, MAX_EVENT_TEXT), *dates)
            for kind, level, text in news
        ]

    def take_reading(self, data: object, unix_s: float | None) -> None:
        """One from a backlog does not replace a newer one."""
        if unix_s and unix_s < (self.reading_unix_s or 0) <= time.time():
            return
        self.reading_unix_s = unix_s or self.reading_unix_s
        for key, value in (data if isinstance(data, dict) else {"data": data}).items():
            self._take_value(key, value)

    def date_status(self, unix_s: float) -> None:
        """By a witness, whom a later word of the node's own overrules."""
        since_s = _monotonic_s(unix_s, time.monotonic())
        if self.status == "sleeping":
            self.info_s = self.info_s or since_s
        elif (self.spoke_s or -math.inf) <= (since_s or 0):
            self.status_s = since_s

    def excuse(self, now_s: float) -> None:
        """We were cut off ourselves, so its silence up to now says nothing."""
        self.watched_s, self.heard_s, self.asked_s = now_s, None, None

    def overdue(self, now_s: float, grace_s: float) -> bool:
        if self.status == "sleeping":
            return self._late(self.heard_s or self.info_s or self.watched_s, now_s, grace_s)
        if self.status == "offline":
            return False
        unanswered = self.asked_s is not None and now_s - self.asked_s > ECHO_TIMEOUT_S
        if unanswered and self.in_doubt(now_s, grace_s):
            return True
        return self._late(self.heard_s or self.watched_s, now_s, grace_s)

    def in_doubt(self, now_s: float, grace_s: float) -> bool:
        """All that we have is stored, and fits a healthy node and a dead one alike."""
        if self.heard_s or self.status == "offline":
            return False
        if self.status == "sleeping":
            return self.due_s is None
        return self._late(self.spoke_s or -math.inf, now_s, grace_s)

    def _late(self, since_s: float, now_s: float, grace_s: float) -> bool:
        due_s = self.next_due_s
        return due_s is not None and now_s > since_s + due_s * CLOCK_DRIFT + grace_s

    def _take_status(self, message: Message) -> _News:
        status = excerpt(message.payload, _MAX_TEXT) or None
        if not message.retained and status in ALIVE:  # The broker sends a will.
            self.heard_s = message.received_s
        if status != self.status:
            self.status, self.status_s = status, None if message.retained else message.received_s
            yield "status", "WARN" if status == "offline" else "INFO", status or "cleared"

    def _take_telemetry(self, reading: dict[str, Any], message: Message) -> None:
        taken_s = sent_s(reading) or (None if message.retained else time.time())
        self.take_reading(reading.get("data", {}), taken_s)
        if not (message.retained or reading.get("old")):  # Those may be from an earlier boot.
            self._take_uptime(reading, message.received_s)

    def _date(self, report: dict[str, Any], message: Message) -> float | None:
        """The two clocks are compared once, when a stored report first comes."""
        now_s = message.received_s
        at_s = _monotonic_s(sent_s(report), now_s) if message.retained else now_s
        self._take_uptime(report, at_s or now_s, is_exact=bool(at_s))
        return at_s

    def _take_uptime(self, report: dict[str, Any], at_s: float, is_exact: bool = False) -> None:
        """Of reports that may be older than `at_s`, the latest shows the longest uptime."""
        if (up_ms := number(report.get("up"))) is not None:
            booted_s = at_s - up_ms / 1000
            self.booted_s = booted_s if is_exact else min(booted_s, self.booted_s or booted_s)

    def _take_info(self, info: dict[str, Any], message: Message) -> _News:
        before, version, update = self.info, self.version, self.update
        if is_new_boot := info.get("boot") != before.get("boot"):
            if not message.retained and self._is_rival(info):
                self._clash_until_s = message.received_s + _CLASH_S + (self.next_due_s or 0)
            self._earlier = before
            self.booted_s = None if before else self.booted_s
        self.info, self.info_s = info, self._date(info, message)
        # A crash is told before the reset and again after it, with the same count of resets.
        if info.get("crash") and any(info.get(k) != before.get(k) for k in ("crash", "resets")):
            yield "crash", "ERROR", str(info["crash"])
        if is_new_boot and (cause := info.get("reset")) not in (None, "deep-sleep"):
            yield "reset", "WARN" if cause == "watchdog" else "INFO", str(cause)
        if self.update != update and self.update:
            words = (self.update.get(key) for key in ("state", "version", "reason"))
            level = "INFO" if self.update.get("state") == "trial" else "WARN"
            yield "update", level, ", ".join(str(each) for each in words if each)
        elif before and self.version and (self.version, self.update) != (version, update):
            yield "update", "INFO", f"runs {self.version}"

    def _take_health(self, health: dict[str, Any], message: Message) -> _News:
        self.health, self.health_s = health, self._date(health, message)
        # A listener has had the reading itself, which may have no date but that of its arrival.
        is_wanted = message.retained or not self.reading_unix_s
        if is_wanted and isinstance(reading := health.get("reading"), dict):
            self.take_reading(reading.get("data", {}), sent_s(reading))
        if health:
            figures = self.figures | {"gap_task": short(health.get("gap_task"))}
            yield "health", "DEBUG", json.dumps({k: v for k, v in figures.items() if v is not None})

    def _take_log(self, line: dict[str, Any], message: Message) -> _News:
        level, text = line.get("level"), str(line.get("text", message.text))
        # The node sends its last lines again for every new listener, with `ts` once it knows it.
        up_ms = number(line.get("up"))
        identity = hash((str(self.info.get("boot")), up_ms, text))
        if up_ms is None or identity not in self._lines:
            self._lines.append(identity)
            yield "log", level if level in LEVELS else "WARN", text

    def _is_rival(self, info: dict[str, Any]) -> bool:
        """A boot that had been replaced is back, or another board that is not new here."""
        is_new = info.get("connects") == 1 and info.get("reset") != "deep-sleep"
        is_back = "boot" in info and info["boot"] == self._earlier.get("boot")
        return is_back or (len(_macs(info, self.info)) == 2 and not is_new)

    def _take_state(self, name: str, payload: bytes, document: dict[str, Any]) -> None:
        if payload:  # Other firmware sends the bare value.
            self._take_value(name, document.get("value", excerpt(payload, _MAX_TEXT)))
        else:
            self.values.pop(excerpt(name, _MAX_TEXT), None)

    def _take_value(self, key: str, value: object) -> None:
        if isinstance(value, dict | list):
            value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        key = excerpt(key, _MAX_TEXT)
        if key in self.values or len(self.values) < MAX_VALUES:
            self.values[key] = excerpt(value, _MAX_TEXT) if isinstance(value, str) else value
        else:
            self.has_more_values = True


class FleetView:
    """Every node that speaks under these topics, up to `MAX_NODES`."""

    def __init__(self, topics: Topics) -> None:
        self.topics = topics
        self.nodes: dict[str, NodeState] = {}
        self.is_full = False

    def __iter__(self) -> Iterator[NodeState]:
        return iter(self.nodes.values())

    def node(self, node_id: str) -> NodeState | None:
        """It is added if it is new, unless there is no room."""
        if node_id not in self.nodes and len(self.nodes) < MAX_NODES:
            self.nodes[node_id] = NodeState(self.topics.node(node_id))
        self.is_full |= node_id not in self.nodes
        return self.nodes.get(node_id)

    def receive(self, message: Message) -> list[Event]:
        events = []
        for node_id, name, plain in self.topics.plain(message):
            is_its_own = plain.payload and name.partition("/")[0] in ("status", *_REPORTS)
            if node := self.node(node_id) if is_its_own else self.nodes.get(node_id):
                events += node.take(name, plain)
            if name == "status" and not plain.payload:  # Somebody has cleared the node away.
                self.nodes.pop(node_id, None)
        return events
