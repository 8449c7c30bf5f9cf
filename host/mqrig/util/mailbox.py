"""The latest items of a stream, which any thread may add to, search or wait for."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from mqrig.util.deadline import Deadline

Item = TypeVar("Item")


class Mailbox(Generic[Item]):
    """Items are numbered from 0, and `since` is such a number. A full one drops its oldest."""

    def __init__(self, size: int) -> None:
        self.dropped = 0
        self._items: deque[Item] = deque(maxlen=size)
        self._count = 0
        self._changed = threading.Condition()

    def put(self, item: Item) -> None:
        with self._changed:
            self.dropped += len(self._items) == self._items.maxlen
            self._items.append(item)
            self._count += 1
            self._changed.notify_all()

    def mark(self) -> int:
        """The present, for `since`."""
        return self._count

    def read(self, since: int = 0, timeout_s: float = 0) -> tuple[list[Item], int]:
        """The items from `since` on, waiting for one if need be, and the mark after them."""
        with self._changed:
            self._await(lambda: self._count > since, timeout_s)
            newest = itertools.islice(reversed(self._items), max(self._count - since, 0))
            return list(newest)[::-1], max(since, self._count)

    def stream(self, since: int = 0, timeout_s: float = 0) -> Iterator[tuple[int, Item]]:
        """Each item with its number, until the time is up, however many more keep coming."""
        deadline = Deadline(timeout_s)
        while True:
            left_s = deadline.left_s
            items, since = self.read(since, left_s)
            yield from enumerate(items, since - len(items))
            if not left_s:
                return

    def find(
        self, matches: Callable[[Item], object], since: int = 0, timeout_s: float = 0
    ) -> Item | None:
        """The first item that matches; None if there is none in time."""
        return next((item for _, item in self.stream(since, timeout_s) if matches(item)), None)

    def poll(self, timeout_s: float = 0) -> Item | None:
        """Take the oldest item out."""
        with self._changed:
            return self._items.popleft() if self._await(lambda: self._items, timeout_s) else None

    def _await(self, ready: Callable[[], object], timeout_s: float) -> bool:
        """A second at a time, since on Windows Ctrl-C does not end a wait."""
        return bool(Deadline(timeout_s).poll(ready, 1, self._changed.wait))
