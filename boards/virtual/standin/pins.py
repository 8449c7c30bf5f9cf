"""GPIO and ADC. The host sees every change of an output, and drives the inputs."""

from standin import host, layout, waiting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_FULL_SCALE_UV = 3_300_000

_inputs = host.octets(layout.INPUTS_AT, layout.PINS)
_outputs = host.octets(layout.OUTPUTS_AT, layout.PINS)
_pulls = host.octets(layout.PULLS_AT, layout.PINS)
# What a pin puts out once it is an output. A soft reset leaves the pins as they are.
_latches = bytearray(level == layout.HIGH for level in _outputs)
_modes = bytearray(3 if level else 0 for level in _outputs)


class Pin:
    IN, OUT, OPEN_DRAIN = 1, 3, 7
    PULL_DOWN, PULL_UP = layout.LOW, layout.HIGH
    IRQ_RISING, IRQ_FALLING = 1, 2

    def __init__(self, number: int, *args: "int | None", **options: "int | None") -> None:
        if not isinstance(number, int) or not 0 <= number < layout.PINS:
            raise ValueError("invalid pin")
        self.number = number
        self.init(*args, **options)

    def init(
        self,
        mode: "int | None" = None,
        pull: "int | None" = -1,
        *,
        value: "int | None" = None,
        drive: "int | None" = None,
        hold: "int | None" = None,
    ) -> None:
        if value is not None:
            _latches[self.number] = bool(value)
        if mode is not None:
            _modes[self.number] = mode
        if pull != -1:
            _pulls[self.number] = pull or layout.FLOATING
        self._update()

    def value(self, level: object = None) -> "int | None":
        number = self.number
        if level is None:
            return int((_outputs[number] or _inputs[number] or _pulls[number]) == layout.HIGH)
        _latches[number] = bool(level)
        self._update()
        return None

    __call__ = value

    def on(self) -> None:
        self.value(1)

    def off(self) -> None:
        self.value(0)

    def toggle(self) -> None:
        self.value(not _latches[self.number])

    def irq(self, handler: "Callable[[Pin], object] | None" = None, trigger: int = 3) -> None:
        def on_edge(rising: bool) -> None:
            if handler and trigger & (self.IRQ_RISING if rising else self.IRQ_FALLING):
                waiting.call_handler(handler, self)

        waiting.edge_handlers[self.number] = on_edge

    def __repr__(self) -> str:
        return "Pin(%d)" % self.number

    def _update(self) -> None:
        mode, high = _modes[self.number], _latches[self.number]
        level = layout.FLOATING
        if mode == self.OUT or (mode == self.OPEN_DRAIN and not high):
            level = layout.HIGH if high else layout.LOW
        if level != _outputs[self.number]:
            _outputs[self.number] = level
            host.tell(layout.OUTPUT_CHANGED, self.number, level)


class Signal:
    def __init__(self, pin: "Pin | int", *args: int, invert: bool = False, **options: int) -> None:
        self._pin = pin if isinstance(pin, Pin) else Pin(pin, *args, **options)
        self._invert = bool(invert)

    def value(self, level: object = None) -> "int | None":
        if level is None:
            return int(self._pin.value() != self._invert)
        return self._pin.value(bool(level) != self._invert)

    __call__ = value

    def on(self) -> None:
        self.value(1)

    def off(self) -> None:
        self.value(0)


class ADC:
    """Linear from 0 to 3.3 V, whatever the attenuation."""

    ATTN_0DB, ATTN_2_5DB, ATTN_6DB, ATTN_11DB = range(4)

    def __init__(self, pin: "Pin | int", *, atten: int = ATTN_11DB) -> None:
        number = (pin if isinstance(pin, Pin) else Pin(pin)).number
        self._input = host.words(layout.MICROVOLTS_AT + 4 * number, ("microvolts",))

    def atten(self, attenuation: int) -> None:
        pass

    def read_uv(self) -> int:
        return max(0, min(int(self._input.microvolts), _FULL_SCALE_UV))

    def read_u16(self) -> int:
        return self.read_uv() * 0xFFFF // _FULL_SCALE_UV

    def read(self) -> int:
        return self.read_u16() >> 4
