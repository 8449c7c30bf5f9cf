"""The memory that the host shares with the board's process. It outlasts the board's resets."""

import ctypes
import mmap
import runpy
import tempfile
import time
from types import SimpleNamespace
from typing import Any

from mqrig.boards.virtual.standins import SOURCE
from mqrig.util.system import micropython_clock_ns

layout = SimpleNamespace(**runpy.run_path(str(SOURCE / "standin" / "layout.py")))

TICKS_WRAP_AFTER_MS = 3000


def _words(names: tuple[str, ...]) -> Any:
    return type("Words", (ctypes.Structure,), {"_fields_": [(n, ctypes.c_int32) for n in names]})


_CHIP, _SENSOR = _words(layout.CLEARED_BY_RESET + layout.KEPT), _words(layout.SENSOR)
_MICROVOLTS = ctypes.c_int32 * layout.PINS


def elapsed_s(board_ms: int) -> float:
    """The age of a time that the board noted."""
    return float((micropython_clock_ns() // 10**6 - board_ms) & layout.TICKS_MASK) / 1000


class Memory:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.file.truncate(layout.SIZE)
        self._map = mmap.mmap(self.file.fileno(), layout.SIZE)
        self.chip = _CHIP.from_buffer(self._map, layout.WORDS_AT)
        self.sensors = (_SENSOR * layout.SENSORS).from_buffer(self._map, layout.SENSORS_AT)
        self.microvolts = _MICROVOLTS.from_buffer(self._map, layout.MICROVOLTS_AT)
        self.inputs, self.outputs, self.pulls = (
            memoryview(self._map)[start : start + layout.PINS]
            for start in (layout.INPUTS_AT, layout.OUTPUTS_AT, layout.PULLS_AT)
        )
        self.chip.link = 1
        self.wraps_soon = True

    def power_up(self) -> None:
        ctypes.c_int64.from_buffer(self._map).value = -time.time_ns()
        self.chip.rtc_memory_used = 0
        for sensor in self.sensors:
            sensor.converted = sensor.converting = 0

    def reset(self) -> None:
        for name in layout.CLEARED_BY_RESET:
            setattr(self.chip, name, 0)
        self.outputs[:] = self.pulls[:] = bytes(layout.PINS)

    def restart_ticks(self) -> None:
        wrap_us = micropython_clock_ns() // 1000 + TICKS_WRAP_AFTER_MS * 1000 * self.wraps_soon
        self.chip.ticks_zero_us = wrap_us & layout.TICKS_MASK
        self.chip.ticks_zero_ms = wrap_us // 1000 & layout.TICKS_MASK
