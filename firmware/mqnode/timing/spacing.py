"""For a broker that limits how often one topic is retained. Loaded only there."""

from mqnode.base import uptime_ms


class Spacing:
    def __init__(self, gap_ms: int) -> None:
        self._gap_ms = gap_ms
        self._rested_ms: dict[bytes, int] = {}

    def must_wait(self, topic: bytes) -> bool:
        """False takes the topic's turn."""
        now_ms = uptime_ms()
        self._rested_ms = {each: ms for each, ms in self._rested_ms.items() if ms > now_ms}
        if topic in self._rested_ms:
            return True
        self._rested_ms[topic] = now_ms + self._gap_ms
        return False
