"""What a test wires to the virtual board: probes and switches on its pins, and sensors."""

from typing import Any, Literal, NamedTuple

from mqrig.boards.virtual.chip import Chip
from mqrig.boards.virtual.memory import layout
from mqrig.errors import RigError, UsageError
from mqrig.util.mailbox import Mailbox

MAX_CHANGES = 10_000

Fault = Literal["missing", "crc", "power-on"] | None
# In the order of their codes in the stand-in's layout.py.
_LEVELS = (None, 0, 1)
_FAULTS: tuple[Fault, ...] = ("missing", None, "crc", "power-on")


class LevelChange(NamedTuple):
    monotonic_s: float
    level: int | None


class Pwm(NamedTuple):
    freq_hz: int
    duty: float
    """From 0 to 1."""


class Pin:
    """A level is 0, 1, or None when nothing drives the pin, as after a reset."""

    def __init__(self, number: int, chip: Chip) -> None:
        self.number = number
        self.pwm: Pwm | None = None
        # What the board last sent to an LED strip.
        self.bitstream = b""
        self._chip = chip
        self._changes: Mailbox[LevelChange] = Mailbox(MAX_CHANGES)
        self._latest = LevelChange(0, None)
        self._changes.put(self._latest)

    @property
    def level(self) -> int | None:
        """What the board puts out."""
        self._chip.take_events()
        return self._latest.level

    @property
    def history(self) -> list[LevelChange]:
        self._chip.take_events()
        return self._changes.read(since=1)[0]

    def wait_for(self, level: int | None, timeout_s: float = 30) -> LevelChange:
        """Return once the board puts out `level`, however briefly, with the time it began."""
        self._chip.take_events()
        present = self._changes.mark() - 1
        if change := self._changes.find(lambda each: each.level == level, present, timeout_s):
            return change
        raise RigError(f"pin {self.number} is {self.level}, not {level}, after {timeout_s:g} s")

    def drive(self, level: int | None) -> None:
        """Set what the board reads. None leaves the pin to its pull resistor."""
        if level not in _LEVELS:
            raise UsageError(f"a pin's level is 0, 1 or None, not {level!r}")
        was_high = self._reads_high()
        self._chip.memory.inputs[self.number] = _LEVELS.index(level)
        if self._reads_high() != was_high:
            self._chip.ring(self.number | (0 if was_high else layout.RISING))
        self._chip.nudge()

    def set_voltage(self, volts: float) -> None:
        """Set what `machine.ADC` reads."""
        self._chip.memory.microvolts[self.number] = round(min(max(volts, 0), 3.3) * 1e6) + 1

    def record(self, code: int, monotonic_s: float) -> None:
        self._latest = LevelChange(max(monotonic_s, self._latest.monotonic_s + 1e-6), _LEVELS[code])
        self._changes.put(self._latest)

    def _reads_high(self) -> bool:
        memory = self._chip.memory
        return bool((memory.inputs[self.number] or memory.pulls[self.number]) == layout.HIGH)


class DS18B20:
    """Set `temp_c` and `fault` at any time. A conversion takes 750 ms; before one, it reads 85."""

    def __init__(self, state: Any, pin: int, temp_c: float) -> None:
        self._state = state
        state.pin = pin
        self.temp_c = temp_c
        self.fault = None

    @property
    def temp_c(self) -> float:
        return float(self._state.sixteenths / 16)

    @temp_c.setter
    def temp_c(self, value: float) -> None:
        if not -55 <= value <= 125:
            raise UsageError(f"a DS18B20 measures -55 to 125 °C, not {value}")
        self._state.sixteenths = round(value * 16)

    @property
    def fault(self) -> Fault:
        return _FAULTS[int(self._state.fault)]

    @fault.setter
    def fault(self, name: Fault) -> None:
        if name not in _FAULTS:
            raise UsageError(f"a sensor's fault is one of {list(_FAULTS)}, not {name!r}")
        if self._state.fault in (layout.MISSING, layout.BROWNING_OUT):
            self._state.converted = self._state.converting = 0  # It has just got its power back.
        self._state.fault = _FAULTS.index(name)
