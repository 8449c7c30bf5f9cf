"""`onewire`, with the interface of the driver in the ESP32 image."""

import _onewire

from standin import Any

_bus: Any = _onewire


class OneWireError(Exception):
    pass


class OneWire:
    SEARCH_ROM, MATCH_ROM, SKIP_ROM = 0xF0, 0x55, 0xCC

    def __init__(self, pin: Any) -> None:
        self.pin = pin
        pin.init(pin.OPEN_DRAIN, pin.PULL_UP)

    def reset(self, required: bool = False) -> bool:
        present: bool = _bus.reset(self.pin)
        if required and not present:
            raise OneWireError
        return present

    def scan(self) -> "list[bytearray]":
        found = []
        starts: list[list[int]] = [[]]
        while starts and self.reset():
            self.writebyte(self.SEARCH_ROM)
            bits = self._search(starts.pop(), starts)
            number = sum(bit << place for place, bit in enumerate(bits))
            found.append(bytearray(number.to_bytes(8, "little")))
        return sorted(found)

    def select_rom(self, rom: bytes) -> None:
        self.reset()
        self.writebyte(self.MATCH_ROM)
        self.write(rom)

    def writebit(self, bit: int) -> None:
        _bus.writebit(self.pin, bit)

    def writebyte(self, byte: int) -> None:
        _bus.writebyte(self.pin, byte)

    def write(self, data: bytes) -> None:
        for byte in data:
            self.writebyte(byte)

    def readbit(self) -> int:
        return int(_bus.readbit(self.pin))

    def readbyte(self) -> int:
        return int(_bus.readbyte(self.pin))

    def readinto(self, buffer: bytearray) -> None:
        for index in range(len(buffer)):
            buffer[index] = self.readbyte()

    def crc8(self, data: "bytes | bytearray") -> int:
        return int(_bus.crc8(data))

    def _search(self, bits: "list[int]", starts: "list[list[int]]") -> "list[int]":
        """Follow `bits` to one sensor. Each new fork adds its other branch to `starts`."""
        for place in range(64):
            bit, inverse = self.readbit(), self.readbit()
            if place == len(bits):
                if not bit and not inverse:
                    starts.append(bits + [1])
                bits.append(bit)
            self.writebit(bits[place])
        return bits
