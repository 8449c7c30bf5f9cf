"""Runs functions at their times: no drift, and no burst after a stall."""

from heapq import heapify, heappop, heappush
from time import ticks_add, ticks_diff, ticks_ms

from mqnode.base import Any, Callable, const, uptime_ms

_LONGEST_WAIT_MS = const(3_600_000)  # Keeps both the ticks and `uptime_ms` within their range.


class Task:
    """Its `kind` is "library", "rig", "app", or "punctual" for an app's that TLS keeps clear of."""

    def __init__(self, schedule: "Schedule", function: Any, period_ms: int, kind: str) -> None:
        self._schedule, self.function = schedule, function
        self.period_ms, self.kind, self.runs = period_ms, kind, 0

    def cancel(self) -> None:
        self._schedule.remove(self)


class Schedule:
    def __init__(self) -> None:
        self._heap: list[tuple[int, int, Task]] = []
        self.skipped = self._added = self._cancelled = 0
        self.wake_at = ticks_ms()

    def add(self, function: Any, delay_ms: int, period_ms: int = 0, kind: str = "library") -> Task:
        task = Task(self, function, period_ms, kind)
        self._push(uptime_ms() + delay_ms, task)
        self.wake_at = ticks_ms()
        return task

    def remove(self, task: Task) -> None:
        """Sweeps only when half of the heap may be dead, so that cancelling many stays linear."""
        task.function = None
        self._cancelled += 1
        if 2 * self._cancelled > len(self._heap):
            self._heap = [entry for entry in self._heap if entry[2].function is not None]
            self._cancelled = 0
            heapify(self._heap)

    def pending(self) -> list[tuple[int, Task]]:
        """The tasks, each after the time until it is due, the soonest first."""
        return [(due - uptime_ms(), task) for due, _, task in sorted(self._heap) if task.function]

    def wait_ms(self) -> int:
        """Until something may be due. Works on ticks, which never allocate."""
        return ticks_diff(self.wake_at, ticks_ms())

    def run_due(self, run: "Callable[[Task, int], bool]") -> None:
        """Hand each task that is due to `run`, once, with its lateness. False counts as skipped."""
        started_ms, newest = uptime_ms(), self._added
        while self._heap and self._heap[0][0] <= started_ms and self._heap[0][1] <= newest:
            due_ms, _, task = heappop(self._heap)
            if task.function is None:
                continue
            late_ms = uptime_ms() - due_ms
            if task.period_ms:
                missed = late_ms // task.period_ms
                self.skipped += missed
                self._push(due_ms + (missed + 1) * task.period_ms, task)
            ran = run(task, late_ms)
            task.runs += ran
            self.skipped += not ran
        now, newest = ticks_ms(), self._added
        wait_ms = self._heap[0][0] - uptime_ms() if self._heap else _LONGEST_WAIT_MS
        self.wake_at = ticks_add(now, max(0, min(wait_ms, _LONGEST_WAIT_MS)))
        if newest != self._added:  # By an interrupt handler, just now.
            self.wake_at = now

    def _push(self, due_ms: int, task: Task) -> None:
        self._added += 1  # Breaks ties in order of arrival.
        heappush(self._heap, (due_ms, self._added, task))
