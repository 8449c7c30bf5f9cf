"""Finds a message that the broker answers by hanging up, which would otherwise go on for ever.

Brokers do that for a packet over their size limit, and some for a forbidden topic. A reading is
dropped only for its size, which is tried out with a `health` report padded to match.
What is known outlasts deep sleep, and is forgotten after a connection that went well.
"""

from binascii import crc32

from micropython import const

from mqnode import carry, log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mqnode.node import Node
    from mqnode.session import Receipt, Session

_CAUTIOUS_MESSAGES = const(100)
_STRIKES = const(4)
_TRIALS = const(2)
_TRIALS_OF_A_SIZE_THAT_PASSED = const(10)  # A bad link is likelier than a lowered limit.
_SLACK_BYTES = const(32)  # Like readings differ by some digits.
_MAX_TOPICS = const(8)
# No broker refuses a smaller packet for its size.
_SMALL_BYTES = const(512)


class Suspects:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._case: dict[str, Any] = carry.get("suspects") or {}

    def try_size(self, session: "Session") -> None:
        trial = self._case.pop("trial")  # First, or one too large to build would never end.
        carry.put("suspects", self._case)
        topic = self._node.topic("health").encode()
        report = self._node.reporter.encode("health").encode()
        padding = b" " * (trial["bytes"] - len(topic) - len(report))
        session.publish(topic, report + padding, 1, False, (lambda _: None, trial))

    def hung_up(self, session: "Session") -> None:
        """The next connection starts with one message at a time, so that the culprit shows."""
        self._node.link.cautious = _CAUTIOUS_MESSAGES
        if not session.cautious:
            self._case = {}
        elif len(session.inflight) == 1:
            self._acquit(session.passed)
            (receipt,) = session.inflight.values()
            if self._is_guilty(session, receipt and receipt[1]):
                self._drop(session, receipt)
        carry.put("suspects", self._case)

    def _acquit(self, passed: dict[bytes, int]) -> None:
        case = self._case
        for topic, payload_bytes in passed.items():
            case.get("strikes", {}).pop(str(crc32(topic)), None)
            fitting_bytes = len(topic) + payload_bytes + _SLACK_BYTES
            case["fits"] = max(case.get("fits", 0), fitting_bytes)
            if case.get("too_large", 0) <= fitting_bytes:
                case.pop("too_large", None)

    def _is_guilty(self, session: "Session", message: object) -> bool:
        """`message` is a trial's dict, a reading's index, a publish's tuple, or None."""
        case, size = self._case, len(session.last_topic) + session.last_bytes
        if isinstance(message, dict):
            if message["left"] > 1:
                case["trial"] = {"bytes": message["bytes"], "left": message["left"] - 1}
            else:
                case["too_large"] = message["bytes"]
            return False
        is_reading = isinstance(message, int)
        case["readings_first"] = not is_reading
        if session.last_bytes < _SMALL_BYTES and not isinstance(message, tuple):
            return False
        if session.starved or not is_reading:
            return self._strike(str(crc32(session.last_topic)), hash(message)) >= _STRIKES
        if size >= case.get("too_large", size + 1):
            return True
        trials = _TRIALS if size > case.get("fits", 0) else _TRIALS_OF_A_SIZE_THAT_PASSED
        case["trial"] = {"bytes": size, "left": trials}
        return False

    def _strike(self, name: str, message_hash: int) -> int:
        """By topic, since an app that sleeps makes its messages anew at each wake."""
        strikes: dict[str, tuple[int, str, int]] = self._case.setdefault("strikes", {})
        if name not in strikes and len(strikes) >= _MAX_TOPICS:
            strikes.clear()
        count, boot, last_hash = strikes.get(name, (0, "", 0))
        count = 1 if boot == self._node.boot and last_hash != message_hash else count + 1
        strikes[name] = (count, self._node.boot, message_hash)
        return count

    def _drop(self, session: "Session", receipt: "Receipt | None") -> None:
        node, topic = self._node, session.last_topic.decode()
        if receipt:
            receipt[0](receipt[1])
        elif not node.reporter.states.pop(topic[len(node.router.base) :], None):
            return  # `info` or `log`, of which nothing is kept to send again.
        node.outbox.dropped += 1
        node.link.failures -= 1  # Progress, so a stop or sleep tries once more.
        log.warn(
            "dropped %d bytes to %s, which end every connection: too large, or a forbidden topic?"
            % (session.last_bytes, topic)
        )
