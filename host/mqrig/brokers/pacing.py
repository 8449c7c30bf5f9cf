"""Keeps traffic polite on brokers that other people use."""

import time
from collections import deque

POLITE_PROBES_PER_S = 2.0
# The promise is 10 in any second. The rest is left for a node's own messages and for jitter.
POLITE_MESSAGES_PER_S = 8


class Pacer:
    """Holds a sender to `limit` messages in any second; without a limit it never waits."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self._sent_s: deque[float] = deque(maxlen=limit or 0)

    def take(self, messages: int = 1) -> None:
        """Wait until that many more fit. Count the answers that a message provokes, too."""
        if self.limit is None:
            return
        must_expire = len(self._sent_s) + min(messages, self.limit) - self.limit
        if must_expire > 0:
            time.sleep(max(self._sent_s[must_expire - 1] + 1 - time.monotonic(), 0))
        self._sent_s.extend([time.monotonic()] * messages)
