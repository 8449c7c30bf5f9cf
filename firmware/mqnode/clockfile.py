"""What the clock keeps on flash: a recent time for TLS, and the errors of past eras."""

from micropython import const

from mqnode import files, log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SAVE_S = const(3600)
_KEPT_ERAS = const(8)


class ClockFile:
    def __init__(self, folder: str) -> None:
        self._path = folder + "/clock.json"
        self._saved: dict[str, Any] = {"format": 1}
        stored = files.read(self._path)
        self._foreign = isinstance(stored, dict) and stored.get("format", 1) != 1
        if self._foreign:
            log.warn("left %s alone: it is from a newer mqnode" % self._path)
        elif isinstance(stored, dict):
            self._saved.update(stored)

    def saved_s(self) -> int:
        return int(self._saved.get("saved_s", 0))

    def note_time(self, now_s: int) -> None:
        if abs(now_s - self.saved_s()) >= _SAVE_S:
            self._save("saved_s", now_s)

    def note_error(self, era: str, error_ms: int) -> None:
        errors = self._saved.get("errors", []) + [[era, error_ms]]
        self._save("errors", errors[-_KEPT_ERAS:])

    def resolve(self, stamp: str) -> int | None:
        """The Unix time of a `Clock.stamp`, unless its era never learnt its error."""
        era, _, value = stamp.rpartition(":")
        if not era:
            return int(value)
        errors = [error for name, error in self._saved.get("errors", ()) if name == era]
        return int(value) + errors[0] if errors else None

    def _save(self, key: str, value: object) -> None:
        self._saved[key] = value
        if self._foreign:
            return
        try:
            files.write(self._path, self._saved)
        except OSError as error:
            log.warn("cannot save the time: %s" % error)
