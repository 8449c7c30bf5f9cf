"""Finds a message that the broker answers by hanging up, which would otherwise go on for ever.

Brokers do that for a packet over their size limit, and some for a forbidden topic.
"""

from micropython import const

from mqnode import log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mqnode.node import Node
    from mqnode.session import Receipt, Session

_CAUTIOUS_MESSAGES = const(100)
_STRIKES = const(4)
# No broker refuses a smaller packet for its size, and the node's own topics are not forbidden.
_SMALL_BYTES = const(512)


class Suspects:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._suspect: object = None
        self._strikes = 0

    def hung_up(self, session: "Session") -> None:
        """The next connection starts with one message at a time, so that the culprit shows."""
        self._node.link.cautious = _CAUTIOUS_MESSAGES
        if len(session.inflight) != 1 or not session.cautious:
            self._strikes = 0
            return
        (receipt,) = session.inflight.values()
        suspect = (session.last_topic, receipt and receipt[1])
        self._strikes = self._strikes + 1 if suspect == self._suspect else 1
        self._suspect = suspect
        if self._strikes >= _STRIKES and self._give_up(session, receipt):
            self._suspect = None
            self._strikes = 0

    def _give_up(self, session: "Session", receipt: "Receipt | None") -> bool:
        node, topic = self._node, session.last_topic.decode()
        is_publish = receipt and isinstance(receipt[1], tuple)
        if not is_publish and session.last_bytes < _SMALL_BYTES:
            return False
        if receipt:
            receipt[0](receipt[1])
        elif not node.reporter.states.pop(topic[len(node.router.base) :], None):
            return False  # `info` or `log`, of which nothing is kept to send again.
        node.outbox.dropped += 1
        log.warn(
            "dropped %d bytes to %s, which end every connection: too large, or a forbidden topic?"
            % (session.last_bytes, topic)
        )
        return True
