"""I2C, SPI and UART. A transfer lasts its bits at the bus's rate."""

import io

from standin import Any, clock, errors, loader, parts, waiting
from standin.host import chip

_POLL, _POLLIN, _POLLOUT = 3, 1, 4
_UART_FIFO_BYTES = 128
_ADDRESS_BITS = 11  # With a start and a stop.


def _transfer(bits: int, rate_hz: int, method: str, *args: object, data: Any = None) -> Any:
    """Where no part answers, an I2C transfer ends after the address."""
    started_us = clock.ticks_us()
    answer = parts.ask(method, *args, data=data)
    waiting.hold(started_us, (_ADDRESS_BITS if answer is None else bits) * 1_000_000 // rate_hz)
    return answer


def _fill(buffer: Any, data: bytes) -> None:
    io.BytesIO(data).readinto(buffer)


def _size(buffer: Any) -> int:
    """In bytes, also for an array of larger items."""
    return len(bytes(memoryview(buffer)))


class I2C:
    """All buses reach the same parts, whatever their pins."""

    def __init__(self, id: int = 0, *pins: object, **options: Any) -> None:
        self._freq = 400_000
        self._written = b""
        self.init(**options)

    def init(
        self, scl: object = None, sda: object = None, *, freq: int = 0, timeout: int = 0
    ) -> None:
        self._freq = int(freq) or self._freq

    def scan(self) -> "list[int]":
        return _transfer(112 * _ADDRESS_BITS, self._freq, "i2c_scan")  # type: ignore[no-any-return]

    def writeto(self, address: int, data: Any, stop: bool = True) -> int:
        data = bytes(memoryview(data))
        self._move(len(data), "i2c_write", address, data=data)
        return len(data)

    def writevto(self, address: int, pieces: Any, stop: bool = True) -> int:
        return self.writeto(address, b"".join([bytes(memoryview(piece)) for piece in pieces]))

    def readfrom(self, address: int, count: int, stop: bool = True) -> bytes:
        return self._move(count, "i2c_read", address, count)  # type: ignore[no-any-return]

    def readfrom_into(self, address: int, buffer: Any, stop: bool = True) -> None:
        _fill(buffer, self.readfrom(address, _size(buffer)))

    def writeto_mem(self, address: int, register: int, data: Any, *, addrsize: int = 8) -> None:
        self.writevto(address, (_register(register, addrsize), data))

    def readfrom_mem(self, address: int, register: int, count: int, *, addrsize: int = 8) -> bytes:
        first = _register(register, addrsize)
        size = len(first) + 1 + count
        return self._move(size, "i2c_read", address, count, data=first)  # type: ignore[no-any-return]

    def readfrom_mem_into(
        self, address: int, register: int, buffer: Any, *, addrsize: int = 8
    ) -> None:
        _fill(buffer, self.readfrom_mem(address, register, _size(buffer), addrsize=addrsize))

    def start(self) -> None:
        """Older drivers write in single steps, which collect here until the transfer ends."""
        written, self._written = self._written, b""
        if written and not written[0] & 1:
            try:
                self.writeto(written[0] >> 1, written[1:])
            except OSError:
                pass

    stop = start

    def write(self, data: Any) -> int:
        self._written += bytes(memoryview(data))
        return len(data)

    def readinto(self, buffer: Any, nack: bool = True) -> None:
        self.readfrom_into(self._written[0] >> 1, buffer)

    def _move(self, size: int, method: str, *args: int, data: Any = None) -> Any:
        answer = _transfer(_ADDRESS_BITS + 9 * size, self._freq, method, *args, data=data)
        if answer is None:
            raise errors.error(errors.ENODEV)
        return answer


class SoftI2C(I2C):
    def __init__(self, scl: object, sda: object, **options: Any) -> None:
        super().__init__(**options)


def _register(number: int, bits: int) -> bytes:
    return (number & (1 << bits) - 1).to_bytes(bits // 8, "big")


class SPI:
    MSB, LSB = 0, 1

    def __init__(self, id: int, *args: int, **options: Any) -> None:
        self._rate_hz = 500_000
        self.init(*args, **options)

    def init(self, baudrate: int = 0, *_: int, **options: object) -> None:
        self._rate_hz = int(baudrate) or self._rate_hz

    def deinit(self) -> None:
        pass

    def write(self, data: Any) -> None:
        self._exchange(data, False)

    def read(self, count: int, write: int = 0) -> bytes:
        return self._exchange(bytes([write]) * count, True)

    def readinto(self, buffer: Any, write: int = 0) -> None:
        _fill(buffer, self.read(_size(buffer), write))

    def write_readinto(self, data: Any, buffer: Any) -> None:
        if _size(data) != _size(buffer):
            raise ValueError("buffers must be the same length")
        _fill(buffer, self._exchange(data, True))

    def _exchange(self, data: Any, reading: bool) -> bytes:
        if not isinstance(data, (bytes, bytearray)):
            data = bytes(memoryview(data))
        return _transfer(8 * len(data), self._rate_hz, "spi", reading, data=data)  # type: ignore[no-any-return]


class SoftSPI(SPI):
    def __init__(self, *args: int, **options: Any) -> None:
        super().__init__(-1, *args, **options)


class UART(io.IOBase):
    """A write waits only for what does not fit into the buffers."""

    RTS, CTS = 1, 2
    INV_RX, INV_CTS, INV_TX, INV_RTS = 4, 8, 32, 64
    IRQ_RX, IRQ_BREAK, IRQ_RXIDLE = 1, 2, 4096

    def __init__(self, id: int, *args: Any, **options: Any) -> None:
        if not 0 <= id < 3:
            raise ValueError("UART(%d) does not exist" % id)
        self._id = id
        self._settings = {"baudrate": 115200, "timeout": 0, "timeout_char": 0, "txbuf": 256}
        self._received = b""
        self._sent_us = clock.ticks_us()
        self._sending_us = 0
        self._waiter = waiting.new_waiter()
        self.init(*args, **options)

    def init(self, baudrate: int = 0, *_: object, **options: Any) -> None:
        self._settings.update(options, baudrate=baudrate or self._settings["baudrate"])

    def deinit(self) -> None:
        pass

    def any(self) -> int:
        if chip.uarts_with_input & 1 << self._id:
            self._received += parts.ask("uart_read", self._id)
        return len(self._received)

    def read(self, size: int = -1) -> "bytes | None":
        self._collect(size, False)
        return self._take(len(self._received) if size < 0 else size)

    def readline(self) -> "bytes | None":
        self._collect(-1, True)
        return self._take(self._received.find(b"\n") + 1 or len(self._received))

    def readinto(self, buffer: Any, size: int = -1) -> "int | None":
        data = self.read(_size(buffer) if size < 0 else size)
        _fill(buffer, data or b"")
        return len(data) if data else None

    def write(self, data: Any) -> int:
        data = bytes(memoryview(data))
        self._sending_us = self._left_us() + self._duration_us(len(data))
        self._sent_us = clock.ticks_us()
        parts.ask("uart_write", self._id, data=data)
        buffered_us = self._duration_us(self._settings["txbuf"] + _UART_FIFO_BYTES)
        waiting.hold(self._sent_us, self._sending_us - buffered_us)
        return len(data)

    def flush(self) -> None:
        waiting.hold(self._sent_us, self._sending_us)

    def txdone(self) -> bool:
        return not self._left_us()

    def sendbreak(self) -> None:
        self.flush()

    def irq(self, *args: object, **options: object) -> None:
        loader.refuse("UART.irq")

    def ioctl(self, request: int, mask: int) -> int:
        if request != _POLL:
            return -errors.EINVAL
        return mask & (_POLLOUT | (_POLLIN if self.any() else 0))

    def _duration_us(self, size: int) -> int:
        return size * 10_000_000 // self._settings["baudrate"]

    def _left_us(self) -> int:
        passed_us: int = clock.ticks_diff(clock.ticks_us(), self._sent_us)
        return max(0, self._sending_us - passed_us) if passed_us >= 0 else 0

    def _collect(self, size: int, line: bool) -> None:
        """Wait `timeout` for the first byte, and `timeout_char` for each further one."""
        count, since_ms = self.any(), clock.ticks_ms()
        while not (0 <= size <= count or (line and b"\n" in self._received)):
            patience_ms = self._settings["timeout_char" if count else "timeout"]
            left_ms = patience_ms - clock.ticks_diff(clock.ticks_ms(), since_ms)
            if left_ms <= 0:
                return
            waiting.wait(self._waiter, left_ms)
            if self.any() > count:
                count, since_ms = self.any(), clock.ticks_ms()

    def _take(self, size: int) -> "bytes | None":
        data, self._received = self._received[:size], self._received[size:]
        return data or None
