"""`_onewire`: the bus bit by bit, at its real pace, with the host's DS18B20 sensors on it."""

import struct

from standin import Any, host, layout, parts, pins, time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator

    # Yields the level that it leaves on the line, and is sent the level that the line then has.
    Talk = Generator[int, int, Any]

_READ_ROM, _MATCH_ROM, _SEARCH_ROM = 0x33, 0x55, 0xF0
_CONVERT, _READ_SCRATCHPAD = 0x44, 0xBE
_CONVERSION_MS = 750
_POWER_ON_SIXTEENTHS = 85 * 16
_FAMILY = 0x28
_RESET_US, _BIT_US = 960, 65


def crc8(data: "bytes | bytearray") -> int:
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x8C if crc & 1 else 0)
    return crc


def _sealed(data: bytes) -> bytes:
    return data + bytes([crc8(data)])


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

    def talk(self) -> "Talk":
        """From a reset pulse on, until it has no more to say."""
        command = yield from _hear(8)
        if command == _MATCH_ROM:
            for byte in self.rom:
                if (yield from _hear(8)) != byte:
                    return
        elif command == _SEARCH_ROM:
            for bit in _bits(self.rom):
                yield bit
                yield 1 - bit
                if (yield 1) != bit:
                    return
        elif command == _READ_ROM:
            yield from _say(self.rom)
        yield from self._obey((yield from _hear(8)))

    def _obey(self, command: int) -> "Talk":
        if command == _READ_SCRATCHPAD:
            yield from _say(self.scratchpad())
        elif command == _CONVERT:
            self.convert()
            while self.state.converting:
                yield 0
                self.settle()


def _bits(data: bytes) -> "list[int]":
    return [byte >> place & 1 for byte in data for place in range(8)]


def _say(data: bytes) -> "Talk":
    for byte in data:
        for place in range(8):
            yield byte >> place & 1


def _hear(count: int) -> "Talk":
    value = 0
    for place in range(count):
        value |= (yield 1) << place
    return value


_sensors = [_Sensor(slot) for slot in range(layout.SENSORS)]
# By pin, each sensor that still takes part: its talk, and its level in the next time slot.
_talking: "dict[int, list[list[Any]]]" = {}


def reset(pin: pins.Pin) -> bool:
    pin.on()  # Until the first reset pulse ends, the driver holds the line low.
    if not any(each.state.pin == pin.number and each.state.fault for each in _sensors):
        parts.ask("one_wire_used", pin.number)
    wired = [each for each in _sensors if each.state.pin == pin.number and each.state.fault]
    talks = [sensor.talk() for sensor in wired]
    _talking[pin.number] = [[talk, next(talk)] for talk in talks]
    time.sleep_us(_RESET_US)
    return bool(wired)


def writebit(pin: pins.Pin, bit: int) -> None:
    _slots(pin, bit, 1)


def readbit(pin: pins.Pin) -> int:
    return _slots(pin, 1, 1)


def writebyte(pin: pins.Pin, byte: int) -> None:
    _slots(pin, byte, 8)


def readbyte(pin: pins.Pin) -> int:
    return _slots(pin, 0xFF, 8)


def _slots(pin: pins.Pin, offered: int, count: int) -> int:
    """Whoever pulls the line low wins."""
    started_us = time.ticks_us()
    talking, seen = _talking.get(pin.number, []), 0
    for place in range(count):
        level = offered >> place & 1
        for sensor in talking:
            level &= sensor[1]
        for sensor in talking:
            try:
                sensor[1] = sensor[0].send(level)
            except StopIteration:
                sensor[1] = 1
        seen |= level << place
    time.sleep_us(count * _BIT_US - time.ticks_diff(time.ticks_us(), started_us))
    return seen
