"""What happened to the nodes, told from the changes in the one view of the fleet."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from operator import attrgetter

from mqrig.backend.ingest.readings import REPORTS, Batch, Delivery, EventRow, Latest, Sleep, is_name
from mqrig.backend.ingest.schema import CLEARED
from mqrig.backend.ingest.sorting import Sorter
from mqrig.backend.ingest.store import Store, now_ms
from mqrig.backend.ingest.values import flattened, spelt
from mqrig.mqtt.client import Message
from mqrig.mqtt.payloads import number
from mqrig.mqtt.wire import RETAINED
from mqrig.node import forms
from mqrig.node.fleet import MAX_NODES, MAX_VALUES, Event, FleetView, NodeState
from mqrig.util.text import excerpt

log = logging.getLogger(__name__)

_HEALTH_EVERY_MS = 3_600_000
_EXPECTED_FOR_MS = 7 * 86_400_000  # A node with no status, which nobody may be able to clear.
_LEAST_ABSENCE_S = 1800
_MAX_UNSEEN_BYTES = 64 * 1024 * 1024
_ONLINE, _ASLEEP = {"next_due_s": 120}, {"next_due_s": 1800}
"""The `info` of a node that only the database knows."""
_TROUBLES = ("errors", "dropped", "parked")


class Chronicle:
    """Repeats are for the store to leave out: it knows of other workers, and of the last start."""

    def __init__(self, sorter: Sorter) -> None:
        self.sorter, self.view, self.lock = sorter, FleetView(sorter.topics), threading.Lock()
        self.restarts: Counter[str] = Counter()
        self.latest: Latest | None = None
        """Readings that the view has yet to see. None unless values are followed."""
        self._largest_bytes = 0
        self._health: dict[str, tuple[int, list[float | None]]] = {}
        self._sent: dict[str, dict[str, tuple[float, float, float]]] = {}
        """By node and value: when it was last taken, its last interval, and when it is overdue."""

    def follow_values(self, store: Store) -> None:
        """Stored nodes are expected back, even if the broker has lost what it retained of them."""
        statuses, readings = store.last_words()
        self.latest = {
            (each.device,): each
            for each in readings
            if statuses.get(each.device) != CLEARED
            and (each.device in statuses or each.received > now_ms() - _EXPECTED_FOR_MS)
        }
        self.catch_up()
        for device, status in statuses.items():
            if status != CLEARED and (node := self.view.node(device)):
                node.excuse(time.monotonic())
                node.take("status", _message(status.encode(), retained=True))
                node.info = _ONLINE if status == "online" else _ASLEEP

    def sort(self, deliveries: list[Delivery]) -> Batch:
        """With the events and planned sleeps of its reports."""
        with self.lock:
            batch, was_full = self.sorter.sort(deliveries, self.latest), self.view.is_full
            for device, name, report in batch.reports:
                if is_name(device) and (name in REPORTS or name.startswith("state")):
                    self._take(device, name, report, batch)
            if self.latest:
                self._largest_bytes = max(self._largest_bytes, 1000, *map(len, batch.payloads))
                if len(self.latest) * self._largest_bytes > _MAX_UNSEEN_BYTES:
                    self.catch_up()
        if self.view.is_full and not was_full:
            log.warning("Past %d nodes, only the readings of new ones are stored", MAX_NODES)
        return batch

    def catch_up(self) -> None:
        """Readings reach the view only when it is looked at. Hold the lock."""
        unseen, boot_unix_s = self.latest or {}, time.time() - time.monotonic()
        for reading in sorted(unseen.values(), key=attrgetter("received", "seq")):
            if node := self.view.node(reading.device):
                (values,) = flattened(f"[{reading.data}]")
                named = {spelt(name): value for name, value in values.items()}
                taken_s = min(reading.ts or reading.received, reading.received) / 1000
                node.take_reading(named | self._given_up(node, named, taken_s), taken_s)
                node.heard_s = max(node.heard_s or 0, reading.received / 1000 - boot_unix_s)
        unseen.clear()
        self._largest_bytes = 0

    def _given_up(self, node: NodeState, names: Iterable[str], taken_s: float) -> dict[str, None]:
        """Values that its readings have now left out for too long, going by their own pace."""
        sent, before_s = self._sent.setdefault(node.id, {}), node.reading_unix_s or 0
        for name in names if taken_s >= before_s else ():
            if name in sent or len(sent) < MAX_VALUES:
                last_s, interval_s, _ = sent.get(name, (taken_s, 0, 0))
                pace_s = max(taken_s - last_s, interval_s)  # A boot or a repeat cuts one short.
                due_s = taken_s + max(2.5 * pace_s, _LEAST_ABSENCE_S)
                sent[name] = taken_s, taken_s - last_s, due_s
        return {name: None for name, (_, _, due_s) in sent.items() if before_s <= due_s < taken_s}

    def _take(self, device: str, name: str, report: Delivery, batch: Batch) -> None:
        if not (node := self.view.node(device) if report.payload else self.view.nodes.get(device)):
            return
        is_first, retained = "boot" not in node.info, bool(report.repeat & RETAINED)
        for each, payload in forms.to_default(self.view.topics.layout, name, report.payload):
            for event in node.take(each, _message(payload, retained)):
                self.restarts[device] += event.kind == "reset" and not retained
                if event.kind != "status" and self._is_wanted(event, node, report.received):
                    batch.events.append(_row(event, node, report.received))
        if name == "status":  # New to us or not: another worker may have had the one before.
            batch.events.append(EventRow(device, name, report.received, node.status or CLEARED))
            node.info = {} if node.info is _ONLINE else node.info  # From now on, its will tells.
            if not node.status:
                self.catch_up()  # Or its last reading would bring it back.
                for each_node in (self.view.nodes, self.restarts, self._health, self._sent):
                    each_node.pop(device, None)
        elif name == "info":
            batch.sleeps += _planned_sleeps(node, None if retained else report.received)
            if is_first and node.version and not node.update:  # It may have changed without us.
                text = f"runs {node.version}"
                batch.events.append(EventRow(device, "update", report.received, text))

    def _is_wanted(self, event: Event, node: NodeState, received: int) -> bool:
        """Of `health`, one an hour, and each that counts new trouble."""
        if event.kind == "health":
            troubles = [node.figures[key] for key in _TROUBLES]
            due_ms, known = self._health.get(node.id, (0, []))
            if received < due_ms and troubles == known:
                return False
            self._health[node.id] = received + _HEALTH_EVERY_MS, troubles
        return True


def _message(payload: bytes, retained: bool) -> Message:
    return Message("", payload, 1, retained, time.monotonic())


def _row(event: Event, node: NodeState, received: int) -> EventRow:
    time_ms = round(1000 * event.unix_s) if event.unix_s else received
    boot, up_ms = excerpt(str(node.info.get("boot")), 40), int(event.up_ms or 0)
    if event.kind == "reset" and 0 < up_ms < time_ms:
        time_ms -= up_ms
    moment = f"{boot} {up_ms}" if up_ms and not event.unix_s else str(time_ms)
    stamp = {"update": "", "reset": boot, "crash": boot}.get(event.kind, moment)
    text = f"{event.level} {event.text}" if event.kind == "log" else event.text
    return EventRow(node.id, event.kind, time_ms, text, stamp)


def _planned_sleeps(node: NodeState, heard_ms: int | None) -> Iterator[Sleep]:
    """One, if the node is going to sleep. A retained `info` with no time may be of any age."""
    start_ms = number(node.info.get("ts")) or heard_ms
    sleep_ms, boot = number(node.info.get("sleep_ms")), str(node.info.get("boot"))
    if start_ms and sleep_ms and is_name(boot):
        yield Sleep(node.id, int(start_ms), int(sleep_ms), boot)
