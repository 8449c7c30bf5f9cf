"""Spaces probes at random, and goes easy on a broker that other people share."""

import math
import random
import threading
import time
from collections import deque
from typing import Self

from mqrig.errors import UsageError
from mqrig.mqtt.address import BrokerAddress

REMOTE_PROBES_PER_S = 2.0
REMOTE_MAX_MESSAGES_PER_S = 10
# Longer than a second, because the network may bring messages closer together than we sent them.
_WINDOW_S = 1.2


class Pacer:
    """Use one for all that a run sends to a broker, so that the ceiling holds for the whole."""

    def __init__(self, probes_per_s: float, max_messages_per_s: int | None = None) -> None:
        if not 0 < probes_per_s < math.inf:
            raise UsageError("--rate: give the probes a second as a number above 0")
        self.probes_per_s = probes_per_s
        self._sent_s: deque[float] = deque(maxlen=max_messages_per_s or 0)
        self._lock = threading.Lock()
        self._last_probe_s = -math.inf

    @classmethod
    def for_broker(
        cls, address: BrokerAddress, local_probes_per_s: float, asked_per_s: float | None = None
    ) -> Self:
        """Only the user's own rate (`asked_per_s`), if it is higher, lifts the remote limits."""
        if not address.remote:
            return cls(local_probes_per_s if asked_per_s is None else asked_per_s)
        rate = min(local_probes_per_s, REMOTE_PROBES_PER_S) if asked_per_s is None else asked_per_s
        return cls(rate, REMOTE_MAX_MESSAGES_PER_S if rate <= REMOTE_PROBES_PER_S else None)

    def next_probe(self, messages: int = 1) -> float:
        """Wait for the next Poisson time. `messages` counts the replies that the probe causes.

        Returns by how many seconds this machine overslept.
        """
        due_s = max(self._last_probe_s + random.expovariate(self.probes_per_s), time.monotonic())
        _sleep_until(due_s)
        late_s = max(time.monotonic() - due_s, 0)
        self.admit(messages)
        self._last_probe_s = time.monotonic()
        return late_s

    def admit(self, messages: int = 1) -> None:
        """Wait only as long as the ceiling demands: for all that is sent besides probes."""
        ceiling = self._sent_s.maxlen
        if not ceiling:
            return
        with self._lock:
            excess = len(self._sent_s) + min(messages, ceiling) - ceiling
            if excess > 0:
                _sleep_until(self._sent_s[excess - 1] + _WINDOW_S)
            self._sent_s.extend([time.monotonic()] * messages)

    def seconds_for(self, messages: int) -> float:
        """How long the ceiling makes so many messages take."""
        return messages / self._sent_s.maxlen * _WINDOW_S if self._sent_s.maxlen else 0


def _sleep_until(moment_s: float) -> None:
    time.sleep(max(moment_s - time.monotonic(), 0))
