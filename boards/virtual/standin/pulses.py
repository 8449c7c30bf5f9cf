"""What is timed on a single pin: PWM, LED strips, the DHT and the HC-SR04's echo."""

from standin import Any, clock, errors, parts, pins, time, waiting

_FULL_DUTY = 65535
# The image's driver keeps the line high for 250 ms and low for 18 ms, before every reading.
_DHT_START_MS = 268
_DHT_ANSWER_US, _DHT_ZERO_US, _DHT_ONE_US = 190, 77, 120
_STRIP_RESET_US = 50

# Only its class tells the two kinds of sensor apart, so `dht` notes the pins here.
dht11_pins: "set[int]" = set()


class PWM:
    def __init__(self, pin: "pins.Pin | int", *args: int, **options: int) -> None:
        self._pin = pins.number_of(pin)
        self._freq, self._duty = 5000, 32768
        self.init(*args, **options)

    def init(
        self,
        freq: "int | None" = None,
        duty: "int | None" = None,
        duty_u16: "int | None" = None,
        duty_ns: "int | None" = None,
        **options: object,
    ) -> None:
        if freq is not None:
            if not 1 <= errors.whole(freq) <= 40_000_000:
                raise ValueError("frequency must be from 1Hz to 40MHz")
            self._freq = freq
        if duty is not None:
            self._set_duty(duty, 1023)
        if duty_u16 is not None:
            self._set_duty(duty_u16, _FULL_DUTY)
        if duty_ns is not None:
            self._set_duty(duty_ns, 1_000_000_000 // self._freq)
        parts.ask("pwm", self._pin, self._freq, self._duty / _FULL_DUTY)

    def deinit(self) -> None:
        parts.ask("pwm", self._pin, 0, 0)

    def freq(self, hertz: "int | None" = None) -> "int | None":
        return self._freq if hertz is None else self.init(freq=hertz)  # type: ignore[func-returns-value]

    def duty(self, value: "int | None" = None) -> "int | None":
        return self._duty >> 6 if value is None else self.init(duty=value)  # type: ignore[func-returns-value]

    def duty_u16(self, value: "int | None" = None) -> "int | None":
        return self._duty if value is None else self.init(duty_u16=value)  # type: ignore[func-returns-value]

    def duty_ns(self, value: "int | None" = None) -> "int | None":
        now_ns = round(self._duty * 1e9 / self._freq / _FULL_DUTY)
        return now_ns if value is None else self.init(duty_ns=value)  # type: ignore[func-returns-value]

    def _set_duty(self, value: int, full: int) -> None:
        if not 0 <= errors.whole(value) <= full + 1:
            raise ValueError("duty must be from 0 to %d" % full)
        self._duty = min(_FULL_DUTY, (value * _FULL_DUTY + full // 2) // full)


def bitstream(pin: pins.Pin, encoding: int, timing: "tuple[int, ...]", data: Any) -> None:
    started_us = clock.ticks_us()
    parts.ask("bitstream", pins.number_of(pin), data=data)
    waiting.hold(started_us, 8 * len(data) * (timing[0] + timing[1]) // 1000 + _STRIP_RESET_US)


def dht_readinto(pin: "pins.Pin | int", buffer: bytearray) -> None:
    number = pins.number_of(pin)
    time.sleep_ms(_DHT_START_MS)
    started_us = clock.ticks_us()
    answer = parts.ask("dht_read", number, number in dht11_pins)
    if answer is None:
        raise errors.error(errors.ETIMEDOUT)
    memoryview(buffer)[:5] = answer
    ones = sum(bin(byte).count("1") for byte in answer)
    waiting.hold(started_us, _DHT_ANSWER_US + ones * _DHT_ONE_US + (40 - ones) * _DHT_ZERO_US)


def time_pulse_us(pin: pins.Pin, level: int, timeout_us: int = 1_000_000) -> int:
    """-2 if no pulse starts in time, and -1 if it does not end."""
    started_us = clock.ticks_us()
    width_us = pins.sonar.ping(pin.number) if level else None
    if width_us is not None:
        waiting.hold(started_us, pins.ECHO_DELAY_US + min(width_us, timeout_us))
        return width_us if width_us <= timeout_us else -1
    for wanted, failure in ((bool(level), -2), (not level, -1)):
        started_us = clock.ticks_us()
        while pin.value() != wanted:
            if clock.ticks_diff(clock.ticks_us(), started_us) >= timeout_us:
                return failure
            waiting.hold(clock.ticks_us(), 200)
    return clock.ticks_diff(clock.ticks_us(), started_us)  # type: ignore[no-any-return]
