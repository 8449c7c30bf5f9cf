"""`esp32`."""

from standin import Any
from standin import loader as _loader
from standin import parts as _parts
from standin import ram as _ram

HEAP_EXEC, HEAP_DATA = 1, 4
WAKEUP_ALL_LOW, WAKEUP_ANY_HIGH = False, True

RMT = _loader.not_modelled("esp32.RMT")
ULP = _loader.not_modelled("esp32.ULP")
PCNT = _loader.not_modelled("esp32.PCNT")
wake_on_touch = _loader.not_modelled("esp32.wake_on_touch")
wake_on_ulp = _loader.not_modelled("esp32.wake_on_ulp")

_CHIP_C = 40
_NOT_FOUND = (-4354, "ESP_ERR_NVS_NOT_FOUND")


def idf_heap_info(capabilities: int) -> "list[tuple[int, int, int, int]]":
    return _ram.regions()


def mcu_temperature() -> int:
    return _CHIP_C


def raw_temperature() -> int:
    return _CHIP_C * 9 // 5 + 32


def gpio_deep_sleep_hold(enable: bool) -> None:
    pass


def wake_on_ext0(pin: Any, level: bool = WAKEUP_ALL_LOW) -> None:
    _parts.ask("wake_on", 2, [pin.number] if pin else [], bool(level))


def wake_on_ext1(pins: Any, level: bool = WAKEUP_ALL_LOW) -> None:
    _parts.ask("wake_on", 3, [pin.number for pin in pins or ()], bool(level))


def wake_on_gpio(pins: Any, level: bool = WAKEUP_ALL_LOW) -> None:
    _parts.ask("wake_on", 7, [pin.number for pin in pins or ()], bool(level))


class NVS:
    """It outlasts a power cut, but not the `VirtualBoard`."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def set_i32(self, key: str, value: int) -> None:
        _parts.ask("nvs_set", self._namespace, key, value)

    def set_blob(self, key: str, value: Any) -> None:
        _parts.ask("nvs_set", self._namespace, key, data=value)

    def get_i32(self, key: str) -> int:
        return self._get(key, int)  # type: ignore[no-any-return]

    def get_blob(self, key: str, buffer: bytearray) -> int:
        value = self._get(key, bytes)
        if len(value) > len(buffer):
            raise OSError(-4364, "ESP_ERR_NVS_INVALID_LENGTH")
        memoryview(buffer)[: len(value)] = value
        return len(value)

    def erase_key(self, key: str) -> None:
        self._get(key, (int, bytes))
        _parts.ask("nvs_set", self._namespace, key, None)

    def commit(self) -> None:
        pass

    def _get(self, key: str, kind: Any) -> Any:
        value = _parts.ask("nvs_get", self._namespace, key)
        if not isinstance(value, kind):
            raise OSError(*_NOT_FOUND)
        return value


class Partition:
    """The official image's table. The blocks read as erased."""

    BOOT, RUNNING = 0, 1
    TYPE_APP, TYPE_DATA = 0, 1
    _TABLE = (
        (TYPE_APP, 0, 0x10000, 0x1F0000, "factory", False),
        (TYPE_DATA, 129, 0x200000, 0x200000, "vfs", False),
    )

    def __init__(self, id: "int | str", block_size: int = 4096) -> None:
        self._entry = self._TABLE[id == "vfs"]

    @classmethod
    def find(cls, type: int = TYPE_APP, *_: object, **options: object) -> "list[Partition]":
        return [cls(cls._TABLE[type][4])]

    @classmethod
    def mark_app_valid_cancel_rollback(cls) -> None:
        pass

    def info(self) -> "tuple[object, ...]":
        return self._entry

    def readblocks(self, block: int, buffer: bytearray, offset: int = 0) -> None:
        buffer[:] = b"\xff" * len(buffer)

    def writeblocks(self, *_: object) -> None:
        _loader.refuse("writing to a partition")

    ioctl = set_boot = get_next_update = writeblocks
