"""One way to ask any stream what it is ready for."""

import io
import select

from standin import Any

POLL, CLOSE = 3, 4

# The socket that was asked last. That shows which one lies below a stream of the app's.
last_asked: Any = None

_always_ready = open("/dev/null", "wb")  # noqa: SIM115


class Stream(io.IOBase):
    """One of ours. `transport` is the socket below, if nothing of the app's lies between."""

    transport: Any = None
    shakes_hands = False  # For `skipping`: its last write was part of a TLS handshake.

    def ready(self, mask: int, events: int) -> int:
        """Takes what a wait saw on `transport`, and leaves in its `wanted` what to wait for."""
        raise NotImplementedError


class Asker:
    """Asks a native stream or the app's own, without waiting."""

    def __init__(self, stream: object) -> None:
        self._stream = stream
        self._poll: Any = select.poll()
        self._poll.register(_always_ready, select.POLLOUT)
        self._poll.register(stream, 0)

    def ready(self, mask: int, _: int = 0) -> int:
        self._poll.modify(self._stream, mask)
        for stream, events in self._poll.ipoll(0):
            if stream is self._stream:
                return events  # type: ignore[no-any-return]
        return 0


def pollable(stream: object) -> Any:
    return stream if isinstance(stream, Stream) else Asker(stream)
