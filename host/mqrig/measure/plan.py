"""What to measure, and how fast."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from mqrig.errors import UsageError

MAX_SAMPLES = 100_000
MAX_RATE_PER_S = 1000
PAYLOAD_BYTES = range(16, 1024 * 1024 + 1)

LOCAL_RATE_PER_S = 50.0
RADIO_RATE_PER_S = 20.0
SLOW_RATE_PER_S = 2.0  # Faster probes would keep a dozing radio awake.

# Long enough to see a stall that comes every 10 s, and to leave the whole run under 30 s.
_ECHO_TIME_S = 10
_FEWEST_ECHOES = 24
_ECHOES_PER_PUBACK = 4

Progress = Callable[[str, int, int], object]
"""Called with what is going on, the steps done, and the steps in all (0 if unknown)."""


@dataclass(frozen=True)
class Plan:
    """What is None is chosen to suit the node and the broker."""

    samples: int | None = None
    qos: int = 0
    payload_bytes: int = 32
    rate_per_s: float | None = None
    connects: int | None = None
    at_least: int = 0
    """The samples that a budget's percentile needs. It raises defaults only."""
    progress: Progress = lambda _stage, _done, _total: None

    def __post_init__(self) -> None:
        if self.samples is not None and not 1 <= self.samples <= MAX_SAMPLES:
            raise UsageError(f"--samples: give a number from 1 to {MAX_SAMPLES}")
        if self.connects is not None and not 1 <= self.connects <= 1000:
            raise UsageError("--connects: give a number from 1 to 1000")
        if self.qos not in (0, 1):
            raise UsageError("--qos: give 0 or 1; umqtt has no QoS 2")
        if self.payload_bytes not in PAYLOAD_BYTES:
            raise UsageError(f"--payload-bytes: give {PAYLOAD_BYTES[0]} to {PAYLOAD_BYTES[-1]}")
        if self.rate_per_s is not None and not 0.01 <= self.rate_per_s <= MAX_RATE_PER_S:
            raise UsageError(f"--rate: give 0.01 to {MAX_RATE_PER_S} probes a second")

    def check_fits(self, max_message_bytes: int) -> None:
        if self.payload_bytes > max_message_bytes:
            raise UsageError(
                f"--payload-bytes: the node skips messages over {max_message_bytes} bytes;"
                " raise max_message_bytes under [broker]"
            )

    def echoes(self, rate_per_s: float) -> int:
        by_time = min(round(rate_per_s * _ECHO_TIME_S), MAX_SAMPLES)
        return self.samples or max(by_time, _FEWEST_ECHOES, self.at_least)

    def mixed_probes(self, rate_per_s: float) -> list[str]:
        """The kinds of probe to send to mqnode, in order."""
        echoes = self.echoes(rate_per_s)
        pubacks = max(math.ceil(echoes / _ECHOES_PER_PUBACK), min(echoes, self.at_least))
        return random.sample(["echo", "puback"], echoes + pubacks, counts=[echoes, pubacks])
