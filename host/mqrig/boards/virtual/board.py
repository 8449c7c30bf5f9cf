"""The virtual board as the rig and its tests see it."""

import dataclasses
import re
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from mqrig.boards.base import Board
from mqrig.boards.log import BoardLog
from mqrig.boards.timeserver import TimeServer
from mqrig.boards.virtual.chip import Chip
from mqrig.boards.virtual.i2c import guess_parts
from mqrig.boards.virtual.memory import layout
from mqrig.boards.virtual.parts import Network, Parts
from mqrig.boards.virtual.skipper import Skipper
from mqrig.boards.virtual.wiring import DS18B20, Pin
from mqrig.errors import RigError, UsageError
from mqrig.mqtt.address import is_loopback
from mqrig.project.answers import read_answers
from mqrig.settings import Settings, Wifi
from mqrig.util import programs
from mqrig.util.scratch import ScratchFolder

if TYPE_CHECKING:
    from mqrig.project.bundle import Deployment

LOOPBACK = "127.0.0.1"
FLASH_BYTES = 2 * 1024 * 1024
# An ESP32-C3 has about 160 kB free with Wi-Fi up. Objects are twice as large with 64 bits.
HEAP_BYTES = {32: 160 * 1024, 64: 320 * 1024}
_C3_HEAP_BYTES = 260_000  # All of the system's RAM, and room for holes.
_ALL_OF_SYS = re.compile(r"from\s+u?sys\s+import\s*\*")
_MIN_HEAP_BYTES = 16 * 1024
_WATCHED_FILES = 60  # Their names take the board's heap.


class VirtualBoard(Board):
    """Off until `start`, or until `restore_power` boots whatever its flash holds.

    `flash` is a folder to use and keep; without one it has a blank, temporary flash.
    `names` resolve to loopback on the board. Above `max_txpower_dbm`, it cannot join.
    With `memory="c3"`, the heap, Wi-Fi and TLS compete for as little as an ESP32-C3 has.
    """

    kind = "virtual"

    def __init__(
        self,
        *,
        flash: Path | None = None,
        flash_bytes: int = FLASH_BYTES,
        heap_bytes: int | None = None,
        bits: Literal[32, 64] = 64,
        memory: Literal["ample", "c3"] = "ample",
        names: Sequence[str] = (),
        unique_id: bytes | None = None,
        max_txpower_dbm: float = 0,
    ) -> None:
        if heap_bytes is not None and heap_bytes < _MIN_HEAP_BYTES:
            raise UsageError(f"the heap must have at least {_MIN_HEAP_BYTES} bytes")
        if memory == "c3" and (bits != 32 or heap_bytes):
            raise UsageError("the C3's memory needs bits=32, and decides the heap's size itself")
        self._command = programs.micropython_32bit() if bits == 32 else programs.micropython()
        self._bits = bits
        self._flash_bytes = flash_bytes
        self._cleanup = ExitStack()
        if flash is None:
            flash = Path(self._cleanup.enter_context(ScratchFolder("flash")))
        self.flash = flash.absolute()
        self.flash.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.unique_id = unique_id or b"\x02" + secrets.token_bytes(5)  # A locally assigned MAC.
        self.mac = self.unique_id
        if self.unique_id[3:5] == b"\xff\xfe":  # As on a C6, where it lacks the MAC's last bytes.
            self.mac = self.unique_id[:3] + self.unique_id[5:] + secrets.token_bytes(2)
        self.log = BoardLog()
        self._names = {name.lower(): LOOPBACK for name in names}
        self.is_opened = False
        """Whether `allow` has given the app an address of its own."""
        self._allowed: list[tuple[str, int]] = []
        self._deployed: list[tuple[str, int]] = []
        self._diverted: dict[tuple[str, int], tuple[str, int]] = {}
        self._options: dict[str, object] = {
            "flash": str(self.flash),
            "heap_bytes": heap_bytes or (_C3_HEAP_BYTES if memory == "c3" else HEAP_BYTES[bits]),
            "c3_memory": memory == "c3",
            "unique_id": list(self.unique_id),
            "mac": list(self.mac),
            "official": {
                f"umqtt/{name}.py": str(programs.umqtt(name) / "umqtt" / f"{name}.py")
                for name in ("simple", "robust")
            },
        }
        self._chip = Chip(self._command, self._options, self.log)
        self._chip.parts = self.parts = Parts(self._chip)
        self._state = self._chip.memory.chip
        self._state.access_point, self._state.flash_bytes = layout.STAT_GOT_IP, flash_bytes
        self._state.max_txpower_quarters = round(max_txpower_dbm * 4)
        self.time_server = self._cleanup.enter_context(TimeServer())
        self.time_server.lead_s = lambda: self._state.skipped_ms / 1000
        self._cleanup.callback(self._chip.close)
        self._route()

    @property
    def port(self) -> str:
        """The pseudo-terminal, for mpremote or any serial program."""
        return self._chip.uart.port

    @property
    def pid(self) -> int | None:
        """Of the MicroPython process, which each reset replaces."""
        process = self._chip.process
        return process.pid if process else None

    @property
    def open_sockets(self) -> int:
        return int(self._state.sockets)

    @property
    def app_failed(self) -> bool | None:
        """None until main.py ends by itself; then whether it ended with an exception."""
        return self._chip.main_failed

    def describe(self) -> dict[str, str]:
        chip = "unix port" if self._bits == 64 else "unix port, 32-bit, emulated"
        version = programs.version("micropython", self._command)
        return {"kind": self.kind, "chip": chip, "micropython": version}

    def host_address(self) -> str:
        return LOOPBACK

    def start(self, deployment: "Deployment") -> None:
        from mqrig.project.bundle import build_bundle

        settings = self._adapted(deployment.settings)
        bundle = build_bundle(dataclasses.replace(deployment, settings=settings))
        self._deployed = [(deployment.broker.host, deployment.broker.port)]
        if settings.time.server:
            host, _, port = settings.time.server.partition(":")
            self._deployed.append((host, int(port or 123)))
        if settings.wifi and Network(settings.wifi.ssid) not in self.parts.networks:
            self.parts.networks.append(Network(settings.wifi.ssid))
        source = bundle.app.source
        self._options["sys_is_module"] = bool(_ALL_OF_SYS.search(source))
        left_out = sorted(bundle.app.left_out, key=len)[:_WATCHED_FILES]
        self._options["left_out"] = "".join(f"|/{name}" for name in left_out) + "|"
        if "I2C" in source:
            self.parts.guesses = guess_parts(source, read_answers(bundle.app.origin).i2c)
        self._route()
        self.cut_power()
        bundle.write_to(self.flash)
        self.restore_power()

    def allow(self, host: str, port: int) -> None:
        """Let the app reach one more address, from its next start on."""
        self.is_opened = True
        self.add_route(host, port)

    def add_route(self, host: str, port: int) -> None:
        """For the rig's own addresses. The tap still keeps the app from them."""
        self._allowed.append((host, port))
        self._route()

    def divert(self, host: str, port: int, loopback_port: int) -> None:
        """From the next `start` on, what the board sends to that address goes to a local port."""
        self._diverted[host, port] = (LOOPBACK, loopback_port)

    def reset(self) -> None:
        self._chip.run(layout.HARD_RESET if self._chip.powered else layout.PWRON_RESET)

    def type(self, keys: bytes) -> None:
        self._chip.type(keys)

    def wait_until_idle(self, timeout_s: float) -> bool:
        """Whether the board got to its REPL, fell asleep or lost power in time."""
        return self._chip.idle.wait(timeout_s)

    def cut_power(self) -> None:
        self._chip.halt()

    def restore_power(self) -> None:
        if not self._chip.powered:
            self._chip.run(layout.PWRON_RESET)

    def close(self) -> None:
        self._cleanup.close()

    def set_wifi(self, up: bool, wrong_password: bool = False) -> None:
        """Switch the access point off or on, or have it reject the board's password."""
        if up and not wrong_password:
            self._state.access_point = layout.STAT_GOT_IP
            return
        self._state.access_point = layout.STAT_WRONG_PASSWORD if up else layout.STAT_NO_AP_FOUND
        self._state.link += 1
        self._chip.ring()

    @property
    def can_skip(self) -> bool:
        """The 32-bit build's own ticks are too short."""
        return self._bits == 64

    def count_ticks_from_zero(self) -> None:
        """As an ESP32 does, from the next reset on. They then wrap only after 12 days."""
        self._chip.memory.wraps_soon = False

    def skip_waits(self) -> Skipper:
        return Skipper(self._chip)

    def set_dns(self, silent: bool) -> None:
        self._state.dns_silent = silent

    def set_flash_full(self, full: bool) -> None:
        self._state.flash_bytes = 0 if full else self._flash_bytes

    def pin(self, number: int) -> Pin:
        if not 0 <= number < layout.PINS:
            raise UsageError(f"the virtual board has pins 0 to {layout.PINS - 1}, not {number}")
        return self.parts.pins[number]

    def add_ds18b20(self, pin: int, temp_c: float = 20) -> DS18B20:
        return self.parts.add_ds18b20(self.pin(pin).number, temp_c)

    def _adapted(self, settings: Settings) -> Settings:
        """The real network's password and time server are of no use here."""
        wifi = settings.wifi or Wifi(ssid="virtual")
        time = settings.time
        host = time.server.partition(":")[0]
        if host and not is_loopback(host) and host.lower() not in self._names:
            time = time.model_copy(update={"server": self.time_server.address})
        wifi = wifi.model_copy(update={"password": None, "fallback": []})
        return settings.model_copy(update={"wifi": wifi, "time": time})

    def _route(self) -> None:
        names = dict(self._names)
        own_clock = (LOOPBACK, self.time_server.port)
        routes = {self.time_server.address: own_clock}
        for host, port in (*self._deployed, *self._allowed):
            ip = names[host.lower()] = self._names.get(host.lower()) or _look_up(host)
            routes[f"{ip}:{port}"] = self._diverted.get((host, port), (ip, port))
        self._options.update(names=names, routes=routes, time_server=own_clock)


def _look_up(host: str) -> str:
    try:
        return LOOPBACK if host == "localhost" else socket.gethostbyname(host)
    except OSError as error:
        reason = f"{host} has no IPv4 address ({error.strerror})"
        raise RigError(f"{reason}; check the broker's name") from None
