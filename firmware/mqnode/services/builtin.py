"""Gives each node its services. Each is loaded at its first message."""

import sys

from mqnode.base import Any, hold, release, store
from mqnode.core.node import Node


class Services:
    def __init__(self, node: Node) -> None:
        self._node, router, settings = node, node.router, node.settings
        self._probes: Any = None
        self._updater: Any = None
        router.serve("probe/in/+", self._probe)
        router.serve("set/_receipt", self._receipt)
        router.serve("set/_log", self._verbose)
        if store.recall("log_level"):
            self._verbose("", b"", 0)
        # Only a node with an update key has a version.
        if facts := getattr(sys.modules.get("mqstart"), "info", None):
            has_passed = getattr(sys.modules.get("mqtrial"), "record", None) == {}
            node.loop.sender.reporter.inform(facts, "update" * has_passed)
            router.serve("update/in", self._update)
        has_kept = store.listing(settings["data_dir"] + "/kept") is not None
        if has_kept or store.recall("receipts") is not None:  # An ingest greeted an earlier boot.
            self._receipt("", b"", 0)

    def _probe(self, name: str, payload: bytes, qos: int) -> None:
        if not self._probes:
            from mqnode.services.probes import Probes

            self._probes = Probes(self._node)
        self._probes.handle(name.split("/")[-1], payload, qos)

    def _verbose(self, name: str, payload: bytes, _qos: int) -> None:
        from mqnode.services.verbose import request, resume

        request(self._node.loop, payload) if name else resume(self._node.loop)

    def _receipt(self, _name: str, payload: bytes, _qos: int) -> None:
        loop, topic = self._node.loop, self._node.topic("resend").encode()
        if topic and not loop.sender.readings.receipts:
            from mqnode.send.receipts import Receipts

            Receipts(loop.sender, topic, lambda: loop.leaving)
            self._node.router.look_at("")
        if topic:
            loop.sender.readings.receipts.hear(payload)

    def _update(self, _name: str, payload: bytes, _qos: int) -> None:
        loop = self._node.loop

        def mqnode() -> None:  # A report names a hook that held the loop.
            loop.unhook("connect", mqnode)
            self._update("", payload, 0)

        if not self._updater:
            if not self._node.online:  # A C3 has no room for this code beside that of a connect.
                loop.hook("connect", mqnode)
                return
            hold("update", self)
            from mqnode.services.update import Updater

            self._updater = Updater(self._node, self._end_update)
        self._updater.handle(payload)

    def _end_update(self) -> None:
        self._updater = None
        release("update", self)
