"""A DS18B20, read without holding the loop while it converts."""

import struct

from ds18x20 import DS18X20
from machine import Pin
from micropython import const
from onewire import OneWire, OneWireError

from mqnode import Node, log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    Handler = Callable[[float | None], object]
    Function = TypeVar("Function", bound=Handler)

_CONVERSION_MS = const(760)  # The data sheet's 750, and a margin for the clock's steps.
_ATTEMPTS = const(3)  # An interrupt at the wrong moment spoils a read, but not the conversion.
_LOST_MS = const(5000)  # A reading that an exception cut short must not block the next for ever.
_FAMILY = const(0x28)
_CONVERT = const(0x44)


class Thermometer:
    """`fault` is None, or a word for why the last reading failed."""

    def __init__(self, node: Node, pin: int, rom: str | None = None) -> None:
        """`rom`, in hex, picks one of several sensors on the pin."""
        self.fault: str | None = None
        self._node = node
        self._number = pin
        self._pin = Pin(pin, Pin.OPEN_DRAIN, Pin.PULL_UP, value=1)
        self._bus: Any = DS18X20(OneWire(self._pin))
        self._wanted = rom and rom.lower()
        self._rom: bytes | None = None
        self._handlers: list[Handler] = []
        self._attempts = self._asked_ms = 0

    def read(self, handler: "Function") -> "Function":
        """Decorator: call a function once, in about 0.8 s, with °C or, after a fault, None."""
        now_ms = self._node.clock.uptime_ms()
        if not self._handlers or now_ms - self._asked_ms > _LOST_MS:
            self._asked_ms = now_ms
            self._node.after(0, self.start_ds18b20)
        if handler not in self._handlers:
            self._handlers.append(handler)
        return handler

    def every(self, period_ms: int) -> "Callable[[Function], Function]":
        """Decorator: as `read`, at once and then every `period_ms`."""

        def add(handler: "Function") -> "Function":
            def ask_ds18b20() -> None:
                self.read(handler)

            self._node.every(period_ms)(ask_ds18b20)
            return handler

        return add

    def start_ds18b20(self) -> None:
        # On a low line the driver's search would find sensors for seconds on end.
        if not self._pin.value():
            return self._fail("shorted")
        try:
            roms = [self._rom] if self._rom else self._search()
            if len(roms) > 1:
                return self._fail("several", " or ".join(rom.hex() for rom in roms))
            if not roms:
                return self._fail("missing")
            # The driver asks all sensors, and one that starts again in mid-reading keeps its value.
            self._bus.ow.reset(True)
            self._bus.ow.select_rom(roms[0])
            self._bus.ow.writebyte(_CONVERT)
        except OneWireError:
            return self._fail("missing")
        self._rom, self._attempts = roms[0], 0
        self._node.after(_CONVERSION_MS, self.read_ds18b20)
        return None

    def _search(self) -> list[bytes]:
        roms = [rom for rom in self._bus.scan() if rom[0] == _FAMILY]
        return [rom for rom in roms if self._wanted in (None, rom.hex())]

    def read_ds18b20(self) -> None:
        try:
            scratchpad = self._bus.read_scratch(self._rom)
        except OneWireError:
            return self._fail("missing")
        except Exception:  # The driver has no class for a CRC error.
            self._attempts += 1
            if self._attempts == _ATTEMPTS:
                return self._fail("crc")
            self._node.after(1, self.read_ds18b20)
            return None
        temp_c = struct.unpack_from("<h", scratchpad)[0] / 16
        if not any(scratchpad):  # Nine zeros pass the CRC, and would read as 0 °C.
            return self._fail("shorted")
        if temp_c == 85 or not -55 <= temp_c <= 125:
            return self._fail("power")
        if self.fault:
            log.info("the DS18B20 on pin %d works again" % self._number)
        self.fault = None
        return self._deliver(temp_c)

    def _fail(self, fault: str, detail: str = "") -> None:
        if fault != self.fault:
            remedy = {
                "missing": "no sensor answers; check the wiring and the 4.7k pull-up",
                "shorted": "the line is held low; check the wiring and the 4.7k pull-up",
                "crc": "its answers are garbled; check the cable and the 4.7k pull-up",
                "power": "it lost power in mid-reading; check its supply",
                "several": "there are several; choose one with rom=",
            }[fault]
            log.warn("DS18B20 on pin %d: %s%s" % (self._number, remedy, detail))
        self.fault, self._rom = fault, None  # The next one may be a replacement.
        self._deliver(None)

    def _deliver(self, temp_c: float | None) -> None:
        handlers, self._handlers = self._handlers, []
        for handler in handlers:
            self._node.call(handler, temp_c)
