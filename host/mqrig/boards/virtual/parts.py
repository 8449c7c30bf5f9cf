"""Whatever is wired to the virtual board. Parts live on the host, so they outlast a reset."""

import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

from mqrig.boards.virtual.bme280 import BME280
from mqrig.boards.virtual.chip import Chip
from mqrig.boards.virtual.i2c import Guessed, Guesses
from mqrig.boards.virtual.memory import layout
from mqrig.boards.virtual.sensors import DHT, HCSR04, SHT3x, TimedPart
from mqrig.boards.virtual.ssd1306 import SSD1306
from mqrig.boards.virtual.wiring import DS18B20, Pin, Pwm
from mqrig.errors import UsageError
from mqrig.project.answers import FILE
from mqrig.project.folder import how_to_ship

_ALL_LOW_WAKE = 3
_OTHER_ADDRESSES = {0x3D: 0x3C, 0x45: 0x44, 0x77: 0x76}
_INVENTED = {
    "dht_read": "a DHT sensor",
    "echo_us": "an HC-SR04",
    "one_wire_used": "a DS18B20",
    "i2c_scan": "the result of an I2C scan",
}
_NAMED_PARTS = 8  # Some apps try every address.


class I2CPart(Protocol):
    def write(self, data: bytes) -> None: ...

    def read(self, count: int) -> bytes | None:
        """None is no acknowledgement. Sleeping here stretches the clock."""


class Serial:
    """The far end of a UART. `reply`, if set, answers each write of the board's."""

    def __init__(self, number: int, chip: Chip, lock: threading.Lock) -> None:
        self.received = bytearray()
        self.reply: Callable[[bytes], bytes | None] | None = None
        self._unread = bytearray()
        self._bit, self._chip, self._lock = 1 << number, chip, lock

    def send(self, data: bytes) -> None:
        with self._lock:
            self._unread += data
            self._chip.memory.chip.uarts_with_input |= self._bit
        self._chip.ring()

    def hear(self, data: bytes) -> None:
        self.received += data
        del self.received[: -(1 << 20)]
        if self.reply and (answer := self.reply(data)):
            self.send(answer)

    def take(self) -> bytes:
        with self._lock:
            data, self._unread = bytes(self._unread), bytearray()
            self._chip.memory.chip.uarts_with_input &= ~self._bit
        return data


class Network(NamedTuple):
    """A result of a Wi-Fi scan. `security` is 0 for an open network and 3 for WPA2."""

    ssid: str
    rssi_dbm: int = -55
    security: int = 3


class Parts:
    """Each `_on_` method answers the board's question of that name."""

    def __init__(self, chip: Chip) -> None:
        self.pins = [Pin(number, chip) for number in range(layout.PINS)]
        self.dht, self.hcsr04 = DHT(), HCSR04()
        self.bme280, self.sht3x, self.ssd1306 = BME280(), SHT3x(), SSD1306()
        # None stands for an address at which nothing answers.
        self.i2c: dict[int, I2CPart | None] = {
            0x3C: self.ssd1306,
            0x44: self.sht3x,
            0x76: self.bme280,
        }
        # By the pin that selects it, or None for one that always listens.
        self.spi: dict[int | None, Callable[[bytes], bytes | None]] = {}
        lock = threading.Lock()
        self.uart = [Serial(number, chip, lock) for number in range(3)]
        self.ds18b20s: list[DS18B20] = []
        # Whether an app that looks for a DS18B20 finds one, as long as the test has wired none.
        self.supplies_ds18b20 = True
        self.networks = [Network("virtual", security=0)]
        # For each port that the app has bound, the one on the host's loopback.
        self.ports: dict[int, int] = {}
        self._chip = chip
        self._supplied: dict[int, DS18B20] = {}  # By pin.
        self.guesses = Guesses({}, set())
        self._invented: dict[object, str] = {}
        self._missed: dict[str, None] = {}
        self._nvs: dict[tuple[str, str], int | bytes | None] = {}
        self._wake_pins: dict[int, tuple[list[int], bool]] = {}

    def add_ds18b20(self, pin: int, temp_c: float = 20) -> DS18B20:
        for supplied in self._supplied.values():
            supplied.fault = "missing"
            self.ds18b20s.remove(supplied)
        self._supplied.clear()
        return self._wire_ds18b20(pin, temp_c)

    def _wire_ds18b20(self, pin: int, temp_c: float = 20) -> DS18B20:
        if len(self.ds18b20s) == layout.SENSORS:
            raise UsageError(f"the virtual board takes at most {layout.SENSORS} sensors")
        state = self._chip.memory.sensors[len(self.ds18b20s)]
        self.ds18b20s.append(DS18B20(state, pin, temp_c))
        return self.ds18b20s[-1]

    def answer(self, question: str, *arguments: object) -> object:
        if question in _INVENTED:
            self._invented[question] = _INVENTED[question]
        return getattr(self, f"_on_{question}")(*arguments)

    def made_up(self) -> list[str]:
        things = ", ".join([*self._invented.values()][:_NAMED_PARTS])
        way_on = f" {FILE} can give an I2C part's registers." * ("I2C" in things)
        missed = [f"The app asked for a file. {how_to_ship([name])}" for name in [*self._missed]]
        return [f"The virtual board made up {things}.{way_on}"] * bool(things) + missed

    def output_changed(self, pin: int, level: int, monotonic_s: float) -> None:
        self.pins[pin].record(level, monotonic_s)

    def booting(self) -> None:
        self._wake_pins.clear()
        for pin in self.pins:
            pin.pwm = None

    def wake_reason(self) -> int:
        """Why the pins would end a deep sleep now, or 0."""
        for reason, (numbers, high) in self._wake_pins.items():
            wanted = layout.HIGH if high else layout.LOW
            matches = [self._chip.memory.inputs[number] == wanted for number in numbers]
            if any(matches) and (high or reason != _ALL_LOW_WAKE or all(matches)):
                return reason
        return 0

    def _on_missed(self, name: str) -> None:
        self._missed[name] = None

    def _on_i2c_scan(self) -> list[int]:
        return sorted(at for at in {*self.i2c, *self.guesses.expected} if self.i2c.get(at, True))

    def _on_i2c_write(self, address: int, data: bytes) -> bool | None:
        part = self._addressed(address)
        if part and data:
            part.write(data)
        return True if part else None

    def _on_i2c_read(self, address: int, count: int, first: bytes = b"") -> bytes | None:
        self._on_i2c_write(address, first)
        part = self._addressed(address)
        data = part.read(count) if part else None
        return None if data is None else _padded(data, count)

    def _addressed(self, address: int) -> I2CPart | None:
        """The user's board has whatever the app looks for, so something answers here too."""
        usual = self.i2c.get(_OTHER_ADDRESSES.get(address, address))
        part = self.i2c.get(address, usual)
        if isinstance(part, TimedPart):
            part.lead_s = self._chip.memory.chip.skipped_ms / 1000
        is_open = address not in self.i2c or part in (self.bme280, self.sht3x)
        if is_open and (address in self.guesses.parts or not part):
            part = self.guesses.parts.setdefault(address, Guessed("reads as zeros", {}))
        elif is_open:
            self.i2c[address] = part
        if part:
            name = part.name if isinstance(part, Guessed) else type(part).__name__
            self._invented[address] = f"the I2C part at 0x{address:02x} ({name})"
        return part

    def _on_spi(self, reading: bool, data: bytes) -> bytes:
        answer = b""
        for pin, part in list(self.spi.items()):
            if pin is None or self._chip.memory.outputs[pin] == layout.LOW:
                answer = part(data) or answer
        return _padded(answer, len(data)) if reading else b""

    def _on_uart_read(self, number: int) -> bytes:
        return self.uart[number].take()

    def _on_uart_write(self, number: int, data: bytes) -> None:
        self.uart[number].hear(data)

    def _on_pwm(self, pin: int, freq_hz: int, duty: float) -> None:
        self.pins[pin].pwm = Pwm(freq_hz, duty) if freq_hz else None

    def _on_bitstream(self, pin: int, data: bytes) -> None:
        self.pins[pin].bitstream = data

    def _on_read_open(self, pin: int) -> None:
        self._invented["pin", pin] = f"a low level on pin {pin}, which nothing drives or pulls"

    def _on_dht_read(self, pin: int, is_dht11: bool) -> bytes | None:
        return self.dht.read(is_dht11)

    def _on_echo_us(self, pin: int) -> int | None:
        return self.hcsr04.echo_us()

    def _on_one_wire_used(self, pin: int) -> None:
        if self.supplies_ds18b20 and len(self.ds18b20s) == len(self._supplied) < layout.SENSORS:
            self._supplied[pin] = self._supplied.get(pin) or self._wire_ds18b20(pin)

    def _on_scan(self) -> list[Network]:
        is_off = self._chip.memory.chip.access_point == layout.STAT_NO_AP_FOUND
        return [] if is_off else self.networks

    def _on_bound(self, port: int, host_port: int) -> None:
        self.ports[port] = host_port

    def _on_nvs_get(self, namespace: str, key: str) -> int | bytes | None:
        return self._nvs.get((namespace, key))

    def _on_nvs_set(self, namespace: str, key: str, value: int | bytes | None) -> None:
        self._nvs[namespace, key] = value

    def _on_wake_on(self, reason: int, pins: list[int], high: bool) -> None:
        self._wake_pins[reason] = (pins, high)


def _padded(data: bytes, count: int) -> bytes:
    """A line that nobody pulls reads as ones."""
    return bytes(data[:count]).ljust(count, b"\xff")
