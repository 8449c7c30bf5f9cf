"""Finds a message that the broker answers by hanging up, which would otherwise go on for ever.

Brokers do that for a packet over their size limit, and some for a forbidden topic.
"""

from binascii import crc32

from micropython import const

from mqnode import carry, log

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
        self._message: object = None

    def hung_up(self, session: "Session") -> None:
        """The next connection starts with one message at a time, so that the culprit shows."""
        self._node.link.cautious = _CAUTIOUS_MESSAGES
        if len(session.inflight) != 1 or not session.cautious:
            carry.put("suspect", None)
            return
        (receipt,) = session.inflight.values()
        message = receipt and receipt[1]
        # A reading keeps its index over a sleep. The rest is made anew at each wake, so there
        # the topic must tell, and its strikes stand even after a drop.
        index = message if isinstance(message, int) else None
        name = [crc32(session.last_topic), index]
        last_name, strikes = carry.get("suspect") or (None, 0)
        strikes = strikes + 1 if name == last_name and self._message in (None, message) else 1
        self._message = message
        if strikes >= _STRIKES and self._give_up(session, receipt) and index is not None:
            strikes = 0
        carry.put("suspect", [name, strikes])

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
