"""Follows every node under a prefix."""

import logging
import threading
import time
from contextlib import suppress
from typing import Any, Self

from mqrig.address import BrokerAddress
from mqrig.brokers.features import Feature, examine
from mqrig.client import Client, Message
from mqrig.errors import RigError
from mqrig.pacing import Pacer
from mqrig.watch.node import ECHO_TIMEOUT_S, Node

log = logging.getLogger(__name__)

MAX_NODES = 20_000
_QUIET_S = 0.05
_PROBES = ("probe/in/echo", "probe/out/echo")
_TOPICS = ("status", "info", "state/#", "telemetry", "health")


class Watcher:
    """It only listens, but for one echo request to each `online` node that is in doubt."""

    def __init__(self, address: BrokerAddress, prefix: str, grace_s: float) -> None:
        self._client = Client(address)
        self._prefix = prefix
        self._grace_s = grace_s
        self._pacer = Pacer.for_broker(address, 1)
        self._nodes: dict[str, Node] = {}
        self._sent_s: dict[str, float] = {}
        self._lock = threading.Lock()
        self._full = False
        self._disconnects = 0
        self._may_ask = True

    def __enter__(self) -> Self:
        features = examine(self._client.address, self._prefix)
        features.check_topic(self._prefix)
        if lacking := features.lacks(Feature.RETAINED_WILDCARDS):
            gist = lacking.partition(";")[0]
            log.warning("%s, so a node shows up only when it next publishes", gist)
        self._client.__enter__()
        try:
            self._subscribe()
        except BaseException:
            self._client.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    @property
    def connected(self) -> bool:
        return self._client.connected

    def snapshot(self) -> list[dict[str, Any]]:
        """Those that need attention first."""
        now_s = time.time()
        with self._lock:
            self._excuse_outage(now_s)
            rows = [node.as_json(now_s, self._grace_s) for node in self._nodes.values()]
        return sorted(rows, key=lambda r: (not r["overdue"], r["status"] != "offline", r["id"]))

    def resolve_doubts(self) -> bool:
        """Ask a few more of the nodes in doubt. True once none is left to ask or to wait for."""
        now_s = time.time()
        with self._lock:
            self._excuse_outage(now_s)
            doubted = [n.id for n in self._nodes.values() if n.in_doubt(now_s, self._grace_s)]
        if not (self._may_ask and self.connected):
            return True
        unasked = [node_id for node_id in doubted if node_id not in self._sent_s]
        for node_id in unasked[: 1000 if self._client.address.is_loopback else 1]:
            self._pacer.admit(3)
            self._sent_s[node_id] = time.time()
            self._client.send(f"{self._prefix}/{node_id}/probe/in/echo", "watch")
        waits_s = (now_s - self._sent_s.get(node_id, now_s) for node_id in doubted)
        return all(wait_s > ECHO_TIMEOUT_S + 1 for wait_s in waits_s)

    def _excuse_outage(self, now_s: float) -> None:
        if self.connected and self._disconnects == self._client.disconnects:
            return
        self._disconnects = self._client.disconnects
        if now_s - max(self._sent_s.values(), default=0) < ECHO_TIMEOUT_S:
            self._may_ask = False  # Some brokers hang up on a login that may not publish.
        self._sent_s.clear()
        for node in self._nodes.values():
            node.excuse(now_s)

    def _subscribe(self) -> None:
        for name in _PROBES:
            with suppress(RigError):  # Without them, a doubt lasts until the next report is due.
                self._client.listen(f"{self._prefix}/+/{name}", self._receive, qos=0)
        for name in _TOPICS:
            self._client.listen(f"{self._prefix}/+/{name}", self._receive, qos=0)
            self._client.await_retained(_QUIET_S)

    def _receive(self, message: Message) -> None:
        node_id, _, name = message.topic.removeprefix(f"{self._prefix}/").partition("/")
        now_s = time.time()
        with self._lock:
            if name == "status" and not message.payload:  # Somebody has cleared the node away.
                self._nodes.pop(node_id, None)
                return
            if node_id not in self._nodes and message.payload and name not in _PROBES:
                self._add(node_id, now_s)
            if node := self._nodes.get(node_id):
                node.take(name, message.payload, message.retained, now_s)

    def _add(self, node_id: str, now_s: float) -> None:
        if len(self._nodes) < MAX_NODES:
            self._nodes[node_id] = Node(node_id, now_s)
        elif not self._full:
            self._full = True
            log.warning("Showing only the first %d nodes; choose a longer --prefix", MAX_NODES)
