"""A number that is changed over MQTT and survives a reboot."""

from micropython import const

from mqnode import Node, RateLimit, log

# Anyone at the broker may send commands, and must not be able to wear the flash out with them.
_SAVES_AT_ONCE = const(20)
_SAVES_A_SECOND = 0.1


class Setpoint:
    """Obeys `set/<name>`, and reports `value` on `state/<name>`."""

    def __init__(
        self, node: Node, name: str, default: float, *, low: float, high: float, step: float = 1
    ) -> None:
        """A new value is rounded to a whole number of steps from `low`."""
        if not step > 0:
            raise ValueError("step is above 0")
        self.name, self.low, self.high, self.step = name, low, high, step
        self._node = node
        self._saves = RateLimit(_SAVES_A_SECOND, _SAVES_AT_ONCE)
        unsaved = node.recall("setpoint " + name)
        self._waits = unsaved is not None
        self.value = self._checked(default)
        try:
            self.value = self._checked(unsaved if self._waits else self._load().get(name, default))
        except ValueError as reason:
            log.warn("%s is back at its default: %s" % (name, reason))
        self.settle_setpoint()
        node.command(name, late=True)(self.setpoint_command)
        node.on_stop(self.settle_setpoint)
        node.state(name, self.value)
        self._take_waiting()

    def _take_waiting(self) -> None:
        """What the node kept for it after a crash that came before it was made."""
        texts = self._node.load("setpoints-waiting") or {}
        if self.name in texts:
            self.setpoint_command(str(texts.pop(self.name)).encode())
            try:
                self._node.save("setpoints-waiting", texts or None)
            except OSError:  # Or it would undo a later value at each boot.
                self._node.save("setpoints-waiting", None)

    def set(self, value: object) -> None:
        self.value = self._checked(self._rounded(value))
        wait_ms = self._saves.wait_ms()
        if wait_ms > 0 and not self._waits:
            self._waits = True
            self._node.after(wait_ms, self.settle_setpoint)
        if self._waits:  # A node that is going to sleep takes what waited, but runs no task.
            self._node.remember("setpoint " + self.name, self.value)
        else:
            self._save()
        self._node.state(self.name, self.value)

    def settle_setpoint(self) -> None:
        if self._waits:
            self._waits = False
            self._save()
            self._node.remember("setpoint " + self.name, None)

    def _save(self) -> None:
        try:
            values = self._load()
            if values.get(self.name) != self.value:
                values[self.name] = self.value
                self._node.save("setpoints", {"values": values})
                self._saves.spend()
        except OSError as reason:
            log.warn("cannot save %s, so it holds only until a reboot: %s" % (self.name, reason))

    def setpoint_command(self, payload: bytes) -> None:
        try:
            self.set(_number(payload))
        except ValueError as reason:
            if log.due("set " + self.name):
                log.warn("ignored a command: %s" % reason)
            self._node.state(self.name, self.value)

    def _rounded(self, value: object) -> object:
        """Home Assistant sends 72 °F as 22.222, and may so pass an end by a hair."""
        low, high, step = self.low, self.high, self.step
        if not (isinstance(value, (int, float)) and low - step / 2 < value < high + step / 2):
            return None
        decimals = max(len(("%f" % each).rstrip("0").split(".")[1]) for each in (low, step))
        nearest = low + round((value - low) / step) * step
        return min(max(round(nearest, decimals) if decimals else nearest, low), high)

    def _checked(self, value: object) -> float:
        if isinstance(value, (int, float)) and self.low <= value <= self.high:
            return int(value) if value == int(value) else value
        raise ValueError("%s takes a number from %s to %s" % (self.name, self.low, self.high))

    def _load(self) -> dict[str, object]:
        values = (self._node.load("setpoints") or {}).get("values")
        return values if isinstance(values, dict) else {}


def _number(payload: bytes) -> float | None:
    """None for anything else. MicroPython's `float` alone takes "." and "e1" for zero."""
    mantissa = payload.lower().split(b"e")[0]
    try:
        return float(payload.decode()) if any(48 <= byte <= 57 for byte in mantissa) else None
    except ValueError:
        return None
