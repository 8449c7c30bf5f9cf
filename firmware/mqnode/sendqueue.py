"""The app's own publishes, in RAM until the broker has them."""

from micropython import const

from mqnode import log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mqnode.session import Session

    Message = tuple[bytes, bytes, int, bool]

MAX_BYTES = const(32768)
_OVERHEAD_BYTES = const(64)


class SendQueue:
    def __init__(self) -> None:
        self.dropped = 0
        self.waiting: list[Message] = []
        self._flying: list[Message] = []
        self._bytes = 0
        self._on_puback = self._acknowledged  # Bound once, as binding allocates.

    def __len__(self) -> int:
        return len(self.waiting) + len(self._flying)

    def add(self, message: "Message") -> None:
        self._bytes += _size(message)
        while self._bytes > MAX_BYTES and self.waiting:
            self.drop_oldest("the publish queue is full")
        self.waiting.append(message)

    def send_next(self, session: "Session") -> bool:
        if not (self.waiting and session.has_room(self.waiting[0][2])):
            return False
        message = self.waiting.pop(0)
        self._bytes -= _size(message)
        self.send(message, session)
        return True

    def send(self, message: "Message", session: "Session") -> None:
        if message[2]:
            self._bytes += _size(message)
            self._flying.append(message)
            session.publish(message[0], message[1], 1, message[3], (self._on_puback, message))
        else:
            session.publish(message[0], message[1], 0, message[3])

    def rewind(self) -> None:
        """The connection ended: what was in flight goes first on the next."""
        self.waiting, self._flying = self._flying + self.waiting, []

    def drop_oldest(self, reason: str) -> None:
        message = self.waiting.pop(0)
        self._bytes -= _size(message)
        self.dropped += 1
        if log.due(reason):
            log.warn("dropped a message to %s: %s" % (message[0].decode(), reason))

    def _acknowledged(self, message: "Message") -> None:
        self._flying.remove(message)
        self._bytes -= _size(message)


def _size(message: "Message") -> int:
    return len(message[0]) + len(message[1]) + _OVERHEAD_BYTES
