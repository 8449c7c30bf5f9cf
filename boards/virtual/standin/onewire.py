"""`onewire`, byte by byte, with the host's DS18B20 sensors on the bus."""

import struct

from standin import host, layout, pins

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CONVERT, _READ_SCRATCHPAD = 0x44, 0xBE
_CONVERSION_MS = 750
_POWER_ON_SIXTEENTHS = 85 * 16
_FAMILY = 0x28


class OneWireError(Exception):
    pass


def _crc8(data: "bytes | bytearray") -> int:
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x8C if crc & 1 else 0)
    return crc


def _sealed(data: bytes) -> bytes:
    return data + bytes([_crc8(data)])


class _Sensor:
    def __init__(self, slot: int) -> None:
        self.state: Any = host.words(
            layout.SENSORS_AT + 4 * len(layout.SENSOR) * slot, layout.SENSOR
        )
        self.rom = _sealed(bytes([_FAMILY, slot + 1, 0, 0, 0, 0, 0]))

    def convert(self) -> None:
        self.settle()
        self.state.converting, self.state.since_ms = 1, host.now_ms()

    def settle(self) -> None:
        state = self.state
        if state.converting and host.elapsed_ms(state.since_ms) >= _CONVERSION_MS:
            state.converting, state.converted, state.latched = 0, 1, state.sixteenths
        if state.fault == layout.BROWNING_OUT:
            state.converted = 0

    def scratchpad(self) -> bytes:
        self.settle()
        state = self.state
        value = state.latched if state.converted else _POWER_ON_SIXTEENTHS
        # Byte 6 tells the power-on 85 from a measured one.
        remainder = 0x10 - (value & 0x0F) if state.converted else 0x0C
        content = _sealed(struct.pack("<h6B", value, 0x4B, 0x46, 0x7F, 0xFF, remainder, 0x10))
        if state.fault == layout.BAD_CRC:
            return content[:1] + bytes([content[1] ^ 0x02]) + content[2:]
        return content


_sensors = [_Sensor(slot) for slot in range(layout.SENSORS)]


class OneWire:
    SEARCH_ROM, MATCH_ROM, SKIP_ROM = 0xF0, 0x55, 0xCC

    def __init__(self, pin: pins.Pin) -> None:
        self.pin = pin
        pin.init(pin.OPEN_DRAIN, pin.PULL_UP)
        self._heard = bytearray()
        self._answer = b""

    def reset(self, required: bool = False) -> bool:
        self._heard, self._answer = bytearray(), b""
        self.pin.on()  # Until the first reset pulse ends, the driver holds the line low.
        present = bool(self._present())
        if required and not present:
            raise OneWireError
        return present

    def scan(self) -> "list[bytearray]":
        return [bytearray(sensor.rom) for sensor in self._present()]

    def select_rom(self, rom: bytes) -> None:
        self.reset()
        self.writebyte(self.MATCH_ROM)
        self.write(rom)

    def write(self, data: bytes) -> None:
        for byte in data:
            self.writebyte(byte)

    def writebyte(self, byte: int) -> None:
        heard = self._heard
        heard.append(byte)
        if len(heard) == (10 if heard[0] == self.MATCH_ROM else 2):
            for sensor in self._present():
                if heard[0] == self.SKIP_ROM or heard[1:9] == sensor.rom:
                    self._obey(sensor, byte)

    def readbit(self) -> int:
        """0 while a conversion is under way."""
        for sensor in self._present():
            sensor.settle()
            if sensor.state.converting:
                return 0
        return 1

    def readbyte(self) -> int:
        byte = self._answer[0] if self._answer else 0xFF
        self._answer = self._answer[1:]
        return byte

    def readinto(self, buffer: bytearray) -> None:
        for index in range(len(buffer)):
            buffer[index] = self.readbyte()

    def crc8(self, data: "bytes | bytearray") -> int:
        return _crc8(data)

    def _present(self) -> "list[_Sensor]":
        wired = [sensor for sensor in _sensors if sensor.state.pin == self.pin.number]
        return [sensor for sensor in wired if sensor.state.fault != layout.MISSING]

    def _obey(self, sensor: _Sensor, command: int) -> None:
        if command == _CONVERT:
            sensor.convert()
        elif command == _READ_SCRATCHPAD:
            # Sensors that answer together pull the line low together.
            others = self._answer or b"\xff" * 9
            self._answer = bytes(a & b for a, b in zip(others, sensor.scratchpad()))
