"""A relay that switches itself off, whatever the network, the commands and the app do."""

import json

import machine
from micropython import const

from mqnode import Node, log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MARKED_MS = const(60_000)


class Relay:
    """Obeys `set/<name>`, and reports "on" or "off" on `state/<name>`.

    Runs add up to at most `max_on_ms`. Only being off for `rest_ms` on end clears the count.
    RTC memory carries the count, and when it went off, through resets and sleep. For a loss of
    power, a file marks a run from before its start until no limit bears on it, a minute at least.
    """

    def __init__(
        self,
        node: Node,
        name: str,
        pin: int,
        *,
        max_on_ms: int,
        rest_ms: int,
        min_on_ms: int = 0,
        min_off_ms: int = 0,
        active_low: bool = False,
        timer: int | None = None,
    ) -> None:
        """With the number of a hardware `timer`, the limit holds even while the loop is blocked."""
        self._off_level = 1 if active_low else 0
        # In one call, the level is set before the pin becomes an output.
        self._pin = machine.Pin(pin, machine.Pin.OUT, value=self._off_level)
        times_ms = max_on_ms - 1, rest_ms - 1, min_on_ms, min_off_ms
        if not all(isinstance(ms, int) and 0 <= ms < 1 << 30 for ms in times_ms):
            raise ValueError("times are whole ms, up to 12 days; max_on_ms and rest_ms at least 1")
        self.name = name
        self._node, self._clock = node, node.clock
        self._max_on_ms, self._rest_ms = max_on_ms, rest_ms
        self._min_on_ms, self._min_off_ms = min_on_ms, min_off_ms
        self._timer = None if timer is None else machine.Timer(timer)
        self._left_ms = max_on_ms
        # By `steady_ms`: when it last switched, and until when a command keeps the rule out.
        self._since_ms = self._held_off_until_ms = self._clock.steady_ms() - min_off_ms
        self._run: Any = None
        self._next: Any = None  # While on, a stop that waits; while off, the end of the rest.
        self._on_by_command = False
        self._marked = node.load("relay-" + name) is not None
        kept = node.recall("relay " + name)
        if kept or self._marked:
            left_ms, off_ms = kept if isinstance(kept, list) else (0, node.clock.steady_ms())
            # An app that crashes or hangs gets no more of its run.
            self._left_ms = left_ms if machine.reset_cause() == machine.DEEPSLEEP_RESET else 0
            self._begin_rest(off_ms)
        node.command(name, in_trial=True)(self.relay_command)
        node.on_stop(self.cut_off)
        self._report()

    @property
    def is_on(self) -> bool:
        """As read back from the pin."""
        return bool(self._pin.value() != self._off_level)

    def on(self) -> bool:
        """False if it has to stay off. A run that is under way keeps its end."""
        if self._run:
            self._plan()
            return self.is_on
        if self._obstacle():
            return False
        if not self._marked:
            try:
                self._node.save("relay-" + self.name, {})
            except OSError as error:
                self._refuse("cannot note the run on flash: %s" % error)
                return False
            self._marked = True
        self._node.remember("relay " + self.name, 1)
        self._run = self._node.after(self._left_ms, self.relay_time_up, punctual=True)
        self._plan()
        if self._timer:
            self._timer.init(
                mode=machine.Timer.ONE_SHOT, period=self._left_ms, callback=self._release
            )
        self._since_ms = self._clock.steady_ms()
        self._pin.value(1 - self._off_level)  # Last, so that no failure above leaves it on.
        self._report()
        return True

    def off(self) -> None:
        """As soon as it has been on for `min_on_ms`, unless `on` comes first."""
        if self._run and self._lasted_ms() < self._min_on_ms:
            self._plan(self._min_on_ms, self.cut_off)
        else:
            self.cut_off()

    def cut_off(self) -> None:
        """At once, whatever `min_on_ms` says."""
        self._release()
        if self._run:
            self._left_ms -= self._lasted_ms()
            self._run.cancel()
            self._run = None
            if self._timer:
                self._timer.deinit()
            self._begin_rest(self._clock.steady_ms())
            self._report()

    def follow(self, wanted: object) -> None:
        """For a local rule. A command overrules it until the relay has since had a whole rest."""
        if self._on_by_command or self._clock.steady_ms() < self._held_off_until_ms:
            return
        if wanted:
            self.on()
        else:
            self.off()

    def relay_command(self, payload: bytes) -> None:
        run = self._run
        try:
            self._obey(*_parse(payload))
        except ValueError as reason:
            self._refuse(str(reason))
        if run is self._run:  # Nothing changed, but every command gets an answer.
            self._report()

    def _obey(self, wanted: bool, deadline_ms: int | None) -> None:
        if not wanted:
            self.off()
            # Apart from the rest, which may be nearly over, and which commands must not prolong.
            off_ms = self._since_ms + self._min_on_ms if self._run else self._clock.steady_ms()
            self._held_off_until_ms = off_ms + self._rest_ms
            return
        if deadline_ms is not None:
            now_ms = self._clock.now_ms()
            if now_ms is None:
                raise ValueError("it has a deadline, and the node does not know the time")
            if now_ms > deadline_ms:
                raise ValueError("its deadline has passed")
        if not self._run and (obstacle := self._obstacle()):
            raise ValueError(obstacle)
        self._on_by_command |= self.on()

    def _obstacle(self) -> str:
        if not self._node.running:  # It still takes commands, but runs no task that could end one.
            return "the node is stopping"
        # What is left of `max_on_ms` would otherwise cut the run short.
        least_ms = max(1, min(self._min_on_ms, self._max_on_ms))
        rests = self._left_ms < least_ms or self._lasted_ms() < self._min_off_ms
        return "it has to rest" if rests else ""

    def _lasted_ms(self) -> int:
        return self._clock.steady_ms() - self._since_ms

    def _plan(self, lasted_ms: int = 0, function: object = None) -> None:
        """For when the present state has lasted so long, in place of any earlier plan."""
        if self._next:
            self._next.cancel()
        self._next = function and self._node.after(lasted_ms - self._lasted_ms(), function)

    def _refuse(self, reason: str) -> None:
        if log.due(self.name + reason):
            log.warn("did not switch %s: %s" % (self.name, reason))

    def _release(self, _timer: object = None) -> None:
        """The timer calls this in the middle of any other code, so it touches only the pin."""
        self._pin.value(self._off_level)

    def relay_time_up(self) -> None:
        self._left_ms = 0
        self.cut_off()
        log.warn("%s reached its maximum run time; it rests for %d ms" % (self.name, self._rest_ms))

    def _begin_rest(self, off_ms: int) -> None:
        self._since_ms = min(off_ms, self._clock.steady_ms())
        self._left_ms = min(self._left_ms, self._max_on_ms)
        self._node.remember("relay " + self.name, [self._left_ms, self._since_ms])
        self.relay_rest()

    def relay_rest(self) -> None:
        rested_ms, wait_ms = self._lasted_ms(), self._rest_ms
        if rested_ms >= wait_ms:
            self._left_ms, self._on_by_command = self._max_on_ms, False
            wait_ms = max(self._min_off_ms, _MARKED_MS)
        if rested_ms < wait_ms:
            self._plan(wait_ms, self.relay_rest)
        elif self._marked:
            self._marked = False
            self._node.save("relay-" + self.name, None)

    def _report(self) -> None:
        self._node.state(self.name, "on" if self.is_on else "off")


def _parse(payload: bytes) -> tuple[bool, int | None]:
    """Whether to switch on, and by when. Any `off` counts; an `on` must be flawless."""
    try:
        text = payload.decode().strip()
        is_json = text.startswith("{")
        command: Any = json.loads(text) if is_json else {"value": text}
        value = command.pop("value").lower()
        if value == "off":
            return False, None
        # MicroPython's parser takes a cut-off object, and drops a key that has no value.
        whole = not is_json or (text.endswith("}") and text.count('"') == 4 + 2 * len(command))
        if value == "on" and whole:
            if not command:
                return True, None
            if len(command) == 1 and isinstance(command["deadline"], int):
                return True, command["deadline"]
    except (ValueError, KeyError, AttributeError):
        pass
    raise ValueError('send on, off or {"value": "on", "deadline": <Unix ms>}')
