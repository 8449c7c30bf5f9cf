"""Runs one MicroPython process for each boot, and plays the hardware around it."""

import contextlib
import json
import logging
import math
import os
import selectors
import signal
import struct
import subprocess
import threading
import time
from collections.abc import Sequence
from typing import Any, Protocol

from mqrig.boards.log import BoardLog
from mqrig.boards.virtual import line, standins
from mqrig.boards.virtual.memory import Memory, elapsed_s, layout
from mqrig.boards.virtual.uart import Uart
from mqrig.util import processes
from mqrig.util.deadline import Deadline
from mqrig.util.system import set_blocking

logger = logging.getLogger(__name__)

CTRL_C = 3
_STANDIN_HEAP_BYTES = 256 * 1024
# SIGINT makes the unix port jump out of whatever it is doing, a garbage collection included.
# So Ctrl-C goes to the board's next wait, and only code that never waits gets the signal.
_SIGNAL_AFTER_S = 0.5
_PANIC_PAUSE_S = 0.5
_EVENT = struct.Struct(layout.EVENT_FORMAT)
_RESET_NAMES = {
    layout.PWRON_RESET: "0x1 (POWERON_RESET)",
    layout.HARD_RESET: "0xc (SW_CPU_RESET)",
    layout.WDT_RESET: "0xc (SW_CPU_RESET)",
    layout.DEEPSLEEP_RESET: "0x5 (DEEPSLEEP_RESET)",
}
_WATCHDOG_REPORT = """E (0) task_wdt: Task watchdog got triggered.
E (0) task_wdt:  - mpy_machine_wdt (CPU 0)
E (0) task_wdt: Aborting.
Rebooting...
"""


class _Pipe:
    def __init__(self, lossy: bool = True) -> None:
        self.reader, self.writer = os.pipe()
        set_blocking(self.writer, not lossy)

    def offer(self, data: bytes) -> None:
        """What does not fit is lost, as in a full receive buffer."""
        with contextlib.suppress(BlockingIOError):
            os.write(self.writer, data)

    def drain(self) -> bytes:
        with selectors.DefaultSelector() as selector:
            selector.register(self.reader, selectors.EVENT_READ)
            return os.read(self.reader, 1 << 16) if selector.select(0) else b""

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)
        self.reader = self.writer = -1  # The numbers may soon be somebody else's.


class Surroundings(Protocol):
    def booting(self) -> None: ...

    def output_changed(self, pin: int, level: int, monotonic_s: float) -> None: ...

    def answer(self, question: str, *arguments: object) -> object: ...

    def wake_reason(self) -> int: ...


class Chip:
    """`options` go to the stand-ins at each boot. Set `parts` before the first."""

    parts: Surroundings

    def __init__(self, command: Sequence[str], options: dict[str, Any], log: BoardLog) -> None:
        self._command = command
        self._options = options
        self._log = log
        self._standins = standins.compiled()
        self.memory = Memory()
        self.uart = Uart()
        self._stdin, self._bell, self._wake = (_Pipe() for _ in range(3))
        self._events = _Pipe(lossy=False)
        self.process: subprocess.Popen[bytes] | None = None
        # Set while no program runs: at the REPL, asleep or off.
        self.idle = threading.Event()
        self.idle.set()
        # Whether main.py failed, once it has ended without a Ctrl-C.
        self.main_failed: bool | None = None
        self._interrupted_s: float | None = None
        self._refused_ports: set[int] = set()
        self._events_lock = threading.Lock()
        self._halting = False
        self._thread: threading.Thread | None = None

    @property
    def powered(self) -> bool:
        return self._thread is not None

    def run(self, cause: int) -> None:
        self.halt()
        self._prepare(cause)
        self._thread = threading.Thread(target=self._live, name="mqrig-virtual", daemon=True)
        self._thread.start()

    def halt(self) -> None:
        if self._thread:
            self._halting = True
            self.nudge()
            self._thread.join()
            self._thread, self._halting = None, False
            self.idle.set()

    def close(self) -> None:
        self.halt()
        for part in (self._stdin, self._bell, self._events, self._wake, self.uart):
            part.close()
        self.memory.file.close()

    def ring(self, byte: int = layout.LOOK) -> None:
        """End the board's wait, so that it sees a change."""
        self._bell.offer(bytes([byte]))

    def nudge(self) -> None:
        """Have the chip's own thread look again, as at the pins that can end a sleep."""
        self._wake.offer(b".")

    def type(self, data: bytes) -> None:
        """Take serial input. Ctrl-C interrupts running code, and drops what was typed before."""
        chip = self.memory.chip
        interrupt = chip.interrupt_char
        if interrupt >= 0 and interrupt in data:
            data = data[data.rindex(interrupt) + 1 :]
            self._interrupted_s = time.monotonic()
            chip.interrupt_pending = 1
            self.ring()
            self.nudge()
        self._stdin.offer(data)

    def take_events(self) -> None:
        """Catch up with all that the board has done so far. Any thread may call it."""
        with self._events_lock:
            if self.powered:
                self._handle_events(self._events.drain())

    def _live(self) -> None:
        while True:
            cause, pause_s = self._run_process()
            if cause != layout.SOFT_RESET or self._halting:
                self._release_hardware()
                self._pause(pause_s, cause == layout.DEEPSLEEP_RESET)
            if self._halting:
                return
            self._prepare(cause)

    def _prepare(self, cause: int) -> None:
        chip = self.memory.chip
        if cause == layout.PWRON_RESET:
            self.memory.power_up()
            while self.uart.receive():
                pass
        if cause != layout.SOFT_RESET:
            self.memory.restart_ticks()
            self._stdin.drain()
            self._print(f"rst:{_RESET_NAMES[cause]},boot:0x13 (VIRTUAL_BOARD)\n".encode())
        chip.reset_cause, chip.sockets = cause, 0
        chip.interrupt_char = -1 if chip.raw_repl else CTRL_C
        self._bell.drain()
        self.parts.booting()
        self._interrupted_s = self.main_failed = None
        self.idle.clear()

    def _run_process(self) -> tuple[int, float]:
        """Returns the cause of the next boot, and the time until then."""
        with line.serving(self.parts.answer) as parts_fd, self._spawn(parts_fd) as process:
            self.process = process
            assert process.stdout
            try:
                starved = self._attend(process, process.stdout.fileno())
            finally:
                process.kill()
                self.process = None
            self._take_output(process.stdout.read())
        self.take_events()
        if starved:
            self._print(_WATCHDOG_REPORT.encode())
            return layout.WDT_RESET, 0
        cause = process.returncode - layout.EXIT_BASE
        if cause == layout.DEEPSLEEP_RESET:
            return cause, self.memory.chip.sleep_ms / 1000 or math.inf
        if cause in (layout.HARD_RESET, layout.SOFT_RESET) or self._halting:
            return cause, 0
        ending = f"MicroPython ended with status {process.returncode}"
        self._print(f"\nA fatal error occurred: {ending}\nRebooting...\n".encode())
        return layout.HARD_RESET, _PANIC_PAUSE_S

    def _spawn(self, parts_fd: int) -> subprocess.Popen[bytes]:
        descriptors = {
            "memory_fd": self.memory.file.fileno(),
            "events_fd": self._events.writer,
            "bell_fd": self._bell.reader,
            "parts_fd": parts_fd,
        }
        options = json.dumps(self._options | descriptors, ensure_ascii=False)
        heap = f"heapsize={self._options['heap_bytes'] * 33 // 32 + _STANDIN_HEAP_BYTES}"
        start = "__import__('standin.boot').boot.main()"
        return processes.spawn(
            [*self._command, "-X", heap, "-c", start],
            cwd=self._standins,
            env={"MICROPYPATH": ":.frozen", "BOARD_OPTIONS": options},
            stdin=self._stdin.reader,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=list(descriptors.values()),
        )

    def _attend(self, process: subprocess.Popen[bytes], output: int) -> bool:
        """Serve the process until it ends or must end. Returns whether the watchdog fired."""
        while not self._halting:
            watchdog_s = self._watchdog_left_s()
            if watchdog_s <= 0:
                return True
            ready = self._select(min(watchdog_s, self._press_interrupt(process)), output)
            if output in ready:
                if not (data := os.read(output, 1 << 16)):
                    process.wait()
                    break
                self._take_output(data)
            if self._events.reader in ready:
                self.take_events()
            if self.uart.fd in ready:
                self.type(self.uart.receive())
        return False

    def _pause(self, duration_s: float, asleep: bool) -> None:
        end = Deadline(duration_s)
        chip = self.memory.chip
        chip.wake_reason = 0
        while not self._halting and (left_s := end.left_s):
            self.idle.set()
            if asleep and (reason := self.parts.wake_reason()):
                chip.wake_reason = reason
                return
            self._select(left_s)
            self.uart.receive()

    def _select(self, timeout_s: float, *others: int) -> set[int]:
        with selectors.DefaultSelector() as selector:
            for fd in (self._wake.reader, self._events.reader, *others):
                selector.register(fd, selectors.EVENT_READ)
            writing = selectors.EVENT_WRITE if self.uart.backlog else 0
            selector.register(self.uart.fd, selectors.EVENT_READ | writing)
            ready = {key.fd for key, _ in selector.select(min(timeout_s, 3600))}
        if self._wake.reader in ready:
            self._wake.drain()
        self.uart.send()
        return ready

    def _watchdog_left_s(self) -> float:
        chip = self.memory.chip
        timeout_s: float = chip.watchdog_ms / 1000
        return timeout_s - elapsed_s(chip.watchdog_fed_ms) if timeout_s else math.inf

    def _press_interrupt(self, process: subprocess.Popen[bytes]) -> float:
        """Signal code that has ignored Ctrl-C for too long. Returns when to look again."""
        chip = self.memory.chip
        if not chip.interrupt_pending or self._interrupted_s is None:
            return math.inf
        if chip.in_user_code and time.monotonic() - self._interrupted_s >= _SIGNAL_AFTER_S:
            chip.interrupt_pending = 0
            process.send_signal(signal.SIGINT)
        return _SIGNAL_AFTER_S

    def _take_output(self, data: bytes) -> None:
        self._log.feed(data)
        self.uart.send(data if self.memory.chip.binary_output else data.replace(b"\n", b"\r\n"))

    def _print(self, data: bytes) -> None:
        self._log.end_line()
        self._take_output(data)

    def _handle_events(self, events: bytes) -> None:
        for kind, first, second, board_ms in _EVENT.iter_unpack(events):
            if kind == layout.OUTPUT_CHANGED:
                self.parts.output_changed(first, second, time.monotonic() - elapsed_s(board_ms))
            elif kind == layout.AT_REPL:
                self.idle.set()
            elif kind == layout.MAIN_ENDED and self._interrupted_s is None:
                self.main_failed = bool(first)
            elif kind == layout.ADDRESS_REFUSED and second not in self._refused_ports:
                self._refused_ports.add(second)
                logger.warning(
                    "The app tried port %d at an address that its settings do not name;"
                    " the virtual board reaches only its broker and time server",
                    second,
                )

    def _release_hardware(self) -> None:
        self._log.end_line()
        for number, level in enumerate(self.memory.outputs):
            if level != layout.FLOATING:
                self.parts.output_changed(number, layout.FLOATING, time.monotonic())
        self.memory.reset()
