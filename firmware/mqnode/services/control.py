"""Disturbs the node on the rig's request. Never loaded unless the rig deployed it for a test."""

import json
import time

from mqnode.base import Any, log, uptime_ms
from mqnode.core import shutdown
from mqnode.core.loop import Loop
from mqnode.timing import Task


class Control:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._stalls: Task | None = None

    def handle(self, payload: bytes) -> bytes:
        """Returns the answer, which goes out before the act."""
        answer: dict[str, object] = {"id": None}
        try:
            request = json.loads(payload)
            answer["id"] = request.get("id")
            act = getattr(self, "do_" + request["do"])
        except (ValueError, AttributeError, KeyError, TypeError):
            answer["error"] = "unknown request"
        else:
            answer["ok"] = True

            def control() -> None:
                act(request)

            self._loop.schedule.add(control, 0)
        return json.dumps(answer).encode()

    def do_reconnect(self, _request: Any) -> None:
        link = self._loop.link
        shutdown.disconnect(self._loop, uptime_ms() + 2000)
        link.close("waiting")
        link.retry_in(0)

    def do_drop_wifi(self, request: Any) -> None:
        link, duration_ms = self._loop.link, request["ms"]
        assert link.wifi, "the settings have no Wi-Fi"
        link.wifi.leave()
        link.close("waiting")
        link.retry_in(duration_ms)
        log.warn("offline: Wi-Fi was dropped by the rig; retry in %d ms" % duration_ms)

    def do_stall(self, request: Any) -> None:
        def stall() -> None:
            time.sleep_ms(request["ms"])

        if self._stalls:
            self._stalls.cancel()
        if request["ms"]:
            self._stalls = self._loop.schedule.add(stall, 0, request.get("every_ms") or 0, "rig")

    def do_freeze(self, request: Any) -> None:
        """Stands still with nothing saved, so that the rig knows what a power cut then costs."""

        def freeze() -> None:
            log.set_level("debug")
            log.warn("frozen after reading %d" % (self._loop.sender.readings.seq - 1))
            time.sleep_ms(30_000)

        self._loop.schedule.add(freeze, request["ms"])

    def do_power_save(self, request: Any) -> None:
        assert self._loop.link.wifi, "the settings have no Wi-Fi"
        self._loop.link.wifi.set_power_save(bool(request["on"]))

    def do_nodelay(self, request: Any) -> None:
        if self._loop.link.session:
            self._loop.link.session.transport.set_nodelay(request["on"])
