"""`neopixel`, with the interface of the driver in the ESP32 image."""

from machine import bitstream

from standin import Any

_TIMINGS_NS = ((800, 1700, 1600, 900), (400, 850, 800, 450))


class NeoPixel:
    ORDER = (1, 0, 2, 3)

    def __init__(self, pin: Any, n: int, bpp: int = 3, timing: Any = 1) -> None:
        self.pin, self.n, self.bpp = pin, n, bpp
        self.buf = bytearray(n * bpp)
        self.timing = _TIMINGS_NS[bool(timing)] if isinstance(timing, int) else timing
        pin.init(pin.OUT)

    def __len__(self) -> int:
        return self.n

    def __setitem__(self, index: int, colour: Any) -> None:
        for channel in range(self.bpp):
            self.buf[index * self.bpp + self.ORDER[channel]] = colour[channel]

    def __getitem__(self, index: int) -> "tuple[int, ...]":
        return tuple(self.buf[index * self.bpp + place] for place in self.ORDER[: self.bpp])

    def fill(self, colour: Any) -> None:
        for index in range(self.n):
            self[index] = colour

    def write(self) -> None:
        bitstream(self.pin, 0, self.timing, self.buf)
