"""The view of the fleet and ingest's own figures, for Prometheus."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

from mqrig.backend.ingest.events import Chronicle
from mqrig.backend.ingest.pipeline import Figures
from mqrig.errors import UsageError
from mqrig.node.fleet import ALIVE, GRACE_S, MAX_NODES, NodeState

MAX_VALUE_SERIES = 100_000
_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[\w:.%]+\]):(?P<port>[1-9][0-9]{0,4})")
_WORDS = {"on": 1, "off": 0, "true": 1, "false": 0}
_HELP = {
    "node_up": "0 if the node is offline or overdue. One that sleeps as planned is up.",
    "node_restarts_total": "Boots since ingest started, other than wakes.",
    "node_loop_delay_seconds": "The longest that its socket went unread, by its last health.",
    "reading": "The last of each value and state. NaN for null, text, or one that stopped.",
    "reading_age_seconds": "Since its last reading was taken, or since we wait for its first.",
    "missing_readings": "Readings that never arrived though a later one did.",
    "ingest_connected": "0 while ingest is cut off from its MQTT broker.",
    "ingest_lag_seconds": "From a reading's ts to its commit: the p99 of the last second with any.",
    "ingest_backlog": "Messages that wait to be stored, as far as the broker tells.",
    "ingest_stored_total": "Readings stored since the start.",
    "ingest_malformed_total": "Messages set aside since the start.",
    "ingest_full": "1 if nodes or values are left out, since there are too many.",
}

_Sample = tuple[str, dict[str, str], float | None]


class Exporter(Collector):
    _seen: tuple[Chronicle, Figures] | None = None
    _lag_s: float | None = None

    def update(self, chronicle: Chronicle, figures: Figures) -> None:
        self._seen = chronicle, figures
        if figures.lag_p99_ms is not None:
            self._lag_s = figures.lag_p99_ms / 1000

    def collect(self) -> Iterator[Metric]:
        families = {name: _family(name) for name in _HELP}
        for name, labels, value in self._samples(*self._seen) if self._seen else ():
            if value is not None:
                families[name].add_sample(f"mqrig_{name}", labels, value)
        return iter(families.values())

    def _samples(self, chronicle: Chronicle, figures: Figures) -> Iterator[_Sample]:
        with chronicle.lock:
            chronicle.catch_up()
            nodes = [] if chronicle.latest is None else list(chronicle.view)
            every = (sample for node in nodes for sample in _values(node))
            values = list(islice(every, MAX_VALUE_SERIES + 1))
        yield from values[:MAX_VALUE_SERIES]
        for node in nodes:
            yield from _of_node(node, chronicle.restarts[node.id])
        missing = dict.fromkeys([node.id for node in nodes], 0) | figures.missing
        for device in islice(missing, MAX_NODES):
            yield "missing_readings", {"device": device}, missing[device]
        yield "ingest_connected", {}, figures.connected
        yield "ingest_lag_seconds", {}, self._lag_s
        yield "ingest_backlog", {}, figures.backlog
        yield "ingest_stored_total", {}, figures.totals.stored
        yield "ingest_malformed_total", {}, figures.totals.malformed
        is_full = chronicle.view.is_full or len(values) > MAX_VALUE_SERIES
        yield "ingest_full", {}, is_full or any(node.has_more_values for node in nodes)


@contextmanager
def exporting(address: str) -> Iterator[Exporter]:
    if not (parts := _ADDRESS.fullmatch(address)) or int(parts["port"]) > 0xFFFF:
        raise UsageError("--metrics: give a host and a port, like 127.0.0.1:9883")
    registry = CollectorRegistry()
    registry.register(exporter := Exporter())
    try:
        server, _ = start_http_server(int(parts["port"]), parts["host"].strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--metrics: cannot listen on {address}: {error}") from None
    with server, ExitStack() as stack:
        stack.callback(server.shutdown)
        yield exporter


def _family(name: str) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    return Metric(f"mqrig_{name.removesuffix('_total')}", _HELP[name], kind)


def _of_node(node: NodeState, restarts: int) -> Iterator[_Sample]:
    labels = {"device": node.id}
    if node.status:  # Of one that sends only readings, we cannot tell.
        is_up = node.status in ALIVE and not node.overdue(time.monotonic(), GRACE_S)
        yield "node_up", labels, is_up
        yield "node_restarts_total", labels, restarts
    if node.reading_unix_s:
        yield "reading_age_seconds", labels, round(max(time.time() - node.reading_unix_s, 0), 3)
    elif node.status in ALIVE and not node.values:  # One with only states may have none to take.
        yield "reading_age_seconds", labels, round(time.monotonic() - node.watched_s, 3)
    if (gap_ms := node.figures["gap_ms"]) is not None:
        yield "node_loop_delay_seconds", labels, gap_ms / 1000


def _values(node: NodeState) -> Iterator[_Sample]:
    for name, value in node.values.items():
        try:
            number = float(_WORDS.get(value.lower(), value) if isinstance(value, str) else value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan  # A series that went away would end its alarm.
        yield "reading", {"device": node.id, "name": name}, number
