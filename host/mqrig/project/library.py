"""The firmware's packages as a board runs them: linked, compiled and cached."""

import functools
import hashlib
import io
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from mqrig.project.bytecode import compile_module, compiler_version
from mqrig.project.linker import Linker, compile_alone
from mqrig.project.linker.source import Interface
from mqrig.util import files, paths

# What the launcher loads at every boot, and the modules whose names others may use.
_LOADED = ("launch",)
_ADD_ONS = ("relay", "thermometer", "setpoint", "input", "homeassistant", "entities")
_PUBLIC = ("launch", "log", *_ADD_ONS)
# The other classes that an app holds, and the ways in for benchmarks and tests.
_KEPT = (
    *("Task", "Clock"),
    *("held", "record", "recording", "wait", "phase", "session", "poller", "retry_in", "inflight"),
    *("subscribing", "codec", "wifi", "set_power_save"),
)
# Functions that a node which is online seldom needs. base/loader.py unloads each page with its job.
# None may leave a lambda behind, or be needed to get over a shortage of memory.
# Loop.hook and unhook stay: their pages would load beside the updater, when the heap is fullest.
_PAGES = {
    "_once": """settings.* build.* _adopt
        _leave_room_for_tls set_level network_for Node.__init__ Loop.__init__
        Sender.__init__ Sender.add_store Reporter.__init__ Readings.__init__ Outbox.__init__
        Drops.__init__ Journal.__init__ Link.__init__ Link.attach Sync.__init__ Context.__init__
        Clock.__init__ Clock.when_known Gaps.__init__ Schedule.__init__ Router.__init__
        Router.forget_app Router.listen Router.serve Router.look_at Topics.__init__ Wifi.__init__
        Watchdog.__init__ Services.__init__""",
    "_connect": """connect.* join.*
        Link._dial Link._advance Session.__init__ Codec.__init__ Framer.__init__ Transport.__init__
        Transport.set_nodelay Transport.start_tls Wifi.open Wifi.is_joined Wifi.set_power_save
        Reporter.connected Router.connected Sync.hurry Session.subscribe
        Codec.subscribe Router.filters Wifi.leave Outbox.doubt Schedule.pending""",
    # Apart, since its object outlasts the connect and keeps its page.
    "_resume": "resume.* Session.hand_to",
    "_setup": """Link.subscribe Node.subscribe Router.subscribe Node.every Node.command
        Router.command Gaps.record Loop.use_asyncio Node.on_connect Node.on_stop
        keep_from is_verbose remember_for_app Node.load Node.save Node.recall Node.remember
        Router.spare_queue Node._path Node.run_async Node.hold_readings""",
    "_state": """lookup.* reset_cause store.load save _read recall _rtc remove make_folder listing
        remember _is_rtc_the_apps look_before_the_app Clock.keep Reporter.inform
        Readings._reserve""",
    "_time": """sntp.* eras.* Clock.set Clock.move Clock.settle Clock.ask_now Clock.save_proven
        Reporter._redate""",
    "_served": """Services._probe Services._receipt Services._update Services._end_update
        Services._verbose Gaps.open Readings.keep_for Reporter.replay_log""",
    "_trouble": """Link._back_off Link._is_evicted Router.refused Sender._paced
        Sender._guarded Reporter._miss_status Session.forget_inflight Router.bar Router._drop
        Router._is_leftover Router._take_unknown Router.take_waiting""",
    "_flash": """disk.* records.*
        Journal.read Journal.discard Journal.open Journal.flush Journal.flash_bytes
        Outbox.flush Outbox._open Outbox._read Outbox._lose
        Outbox._pass_over Readings.flush Clock.stamp as_old""",
    "_rate": "rate.*",
    "_end": """Node.stop Node.sleep Loop.halt Sender.save Outbox.save Outbox.pause
        Readings.save Journal.note_start Reporter.announce Reporter.has_news Codec.disconnect
        Watchdog.force Watchdog.relax hand_over""",
}
# Attributes of objects that the source types as `Any`. No foreign object may have one.
_INNER = """acked disk doubt drops flash_bytes handshake is_lost is_running
    name_of of_app reshapes_readings rewind segments send_now suspect tick trust"""
MQNODE = Interface(_LOADED, _PUBLIC, _KEPT, _PAGES, _INNER.split())


@functools.cache
def library_files() -> dict[str, bytes]:
    """mqnode and mqgaps, by their paths within a folder on `sys.path`."""
    gaps = compile_module(paths.FIRMWARE / "mqgaps.py", "mqgaps.py")
    return {"mqgaps.mpy": gaps, **_linked("mqnode", MQNODE)}


def package_files(
    package: str, loaded: Iterable[str] = (), public: Iterable[str] = ()
) -> dict[str, bytes]:
    """Another folder of the firmware. `Interface` explains the options."""
    return _linked(package, Interface(tuple(loaded), tuple(public)))


def lone_module(source: Path) -> bytes:
    """Bytecode with as few names as a module outside any package allows."""
    return _cached(source.read_bytes(), lambda: {"mpy": compile_alone(source)})["mpy"]


def _linked(package: str, interface: Interface) -> dict[str, bytes]:
    folder = paths.FIRMWARE / package
    inputs = package, interface, _contents(folder)
    return _cached(inputs, lambda: Linker(folder, interface).files())


def _cached(inputs: object, build: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
    key = repr((inputs, _contents(Path(__file__).with_name("linker")), compiler_version()))
    cached = paths.cache_dir() / "linked" / f"{hashlib.sha256(key.encode()).hexdigest()}.zip"
    try:
        with zipfile.ZipFile(cached) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except (FileNotFoundError, zipfile.BadZipFile):
        built = build()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in built.items():
            archive.writestr(name, content)
    files.write_bytes(cached, packed.getvalue())
    return built


def _contents(folder: Path) -> list[tuple[str, bytes]]:
    sources = sorted(folder.rglob("*.py"))
    return [(path.relative_to(folder).as_posix(), path.read_bytes()) for path in sources]
