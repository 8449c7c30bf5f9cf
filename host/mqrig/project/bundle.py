"""Everything that goes onto a board, and where.

    /main.py                    names the three folders in use, and starts the app
    /mqrig/settings-<id>/       node.json and certificates
    /mqrig/library-<id>/        mqstart, and mqnode if the app uses it, as .mpy
    /mqrig/app-<id>/            the app's modules as .mpy
    /mqrig/spare/               data files on their way to the root (firmware/mqplace.py)
    /mqrig/spare/reserve        room for a small fix, which the app cannot take

A folder's name follows from its content, so new files never land among those in use, and
replacing /main.py, in one rename, switches to all of them at once.
"""

import functools
import hashlib
import json
import platform
import re
import shutil
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from mqrig.mqtt.address import BrokerAddress
from mqrig.project.app import BOOT, App
from mqrig.project.bytecode import compile_module, without_machine_code
from mqrig.project.connections import connections
from mqrig.project.hosted import check_fits_broker
from mqrig.project.library import library_files, lone_module, package_files
from mqrig.settings import Settings
from mqrig.util import paths

HOME = "mqrig"
LAUNCHER = "main.py"
SPARE, RESERVE = f"{HOME}/spare", f"{HOME}/spare/reserve"
OURS = b"# Written by mqrig"
ON_LOAN = OURS + b" for a test run"
BLOCK_BYTES = 4096
TRIAL_BYTES = 4 * BLOCK_BYTES
"""For the launchers, old and new, and the trial's record."""
FIX_BYTES = 8 * BLOCK_BYTES
"""What a small fix may add. The reserve has that twice, so that a fix leaves room for the next."""
DATA_DIR = "mqnode-data"
RIG_DATA_DIR = "mqnode-test-data"

_TAP_PUBLIC = ("sockets", "polling", "wifi", "holders", "timers", "offline", "mounting")

# Built-in modules that `import` first seeks in every folder of `sys.path`.
_SOUGHT_ON_FLASH = {"binascii", "json", "machine", "os", "random", "re", "struct", "time"}
# Frozen ones that mqnode imports. An app's own module of that name must still reach the app.
_IMPORTED_FIRST = {"machine", "umqtt"}
_LAUNCHER_TEXT = """\
{mark}, and replaced at the next.
import sys
sys.path.insert(0, {library!r})
{marks}__import__("mqstart").prepare({arguments})()
"""

Files = dict[str, bytes]
Listing = dict[str, int | None]
"""Sizes by path; None for a folder."""


@dataclass(frozen=True)
class Deployment:
    app: App
    settings: Settings
    broker: BrokerAddress
    """As the board reaches it, with login and certificates."""
    rig: bool = False
    """A test run: it obeys `probe/in/control`, and leaves the user's outbox alone."""
    tap: dict[str, object] | None = None
    """Install mqtap before the app starts, with these options under `tap` in node.json."""
    overrides: bool = False
    """These settings win over a dict that the app gives to `Node`, as they do in a test run."""
    update_key: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True, repr=False)
class Bundle:
    app: App
    config: dict[str, Any] = field(default_factory=dict)
    """node.json, but for `deployed_s`. Empty if nothing on the board would read it."""
    certificates: Files = field(default_factory=dict)
    loan: bool = False
    """For a borrowed board: the app gets a root of its own, and sees none of the board's files."""
    marked_lines: int | None = None
    """How many the app has, if it is marked for a test run."""
    deployed_s: int = field(compare=False, default_factory=lambda: int(time.time()))

    @cached_property
    def folders(self) -> dict[str, Files]:
        """The app's, the library's, and that of the settings if there are any."""
        parts = {"app": self.app.shipped, "library": self._library()}
        if self.config:
            config = json.dumps({**self.config, "deployed_s": self.deployed_s}, ensure_ascii=False)
            settings = {"node.json": config.encode(), **self.certificates}
            parts[f"settings-{self.deployed_s}"] = settings
        return {f"{HOME}/{kind}-{_identify(part)}": part for kind, part in parts.items()}

    @cached_property
    def data(self) -> dict[str, str]:
        """The digests of the files that belong at the root."""
        return {name: digest(self.app.files[name]) for name in self.app.data}

    def files(self, record: str = "", placed: dict[str, str] | None = None) -> Files:
        """By path from the board's root. `record` is its file that says which data is `placed`."""
        files = {f"{at}/{name}": part[name] for at, part in self.folders.items() for name in part}
        spare = self.root + SPARE
        for name, version in sorted(self.data.items() - (placed or {}).items()):
            files[f"{spare}/{version}-{name.replace('/', '%')}"] = self.app.files[name]
        if self.placed not in record:
            files[f"{spare}/{self.placed}"] = json.dumps(self.data, ensure_ascii=False).encode()
        return files | {LAUNCHER: self._launcher(*self.folders)}

    def write_to(self, folder: Path) -> None:
        """Lay it out in a host folder as a deploy does on a board. Other files stay."""
        for part in (folder / HOME).glob("*"):
            if part.is_dir():
                shutil.rmtree(part)
            elif not part.name.startswith("placed-"):  # An open trial would start in its place.
                part.unlink()
        if self.replaces_boot:
            (folder / BOOT).unlink(missing_ok=True)
        emits_code = platform.machine() == "x86_64"  # The unix port has no emitter for 64-bit ARM.
        record = next((folder / self.root / HOME).glob("placed-*[!~]"), None)
        files = self.files(record.name, json.loads(record.read_bytes())) if record else self.files()
        for name, content in (files | {RESERVE: bytes(self.reserve_bytes)}).items():
            if name.endswith(".py") and SPARE not in name and not emits_code:
                content = without_machine_code(content)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def with_key(self, key: bytes) -> "Bundle":
        """For one node, which then takes updates that are sealed with this key."""
        return replace(self, config=self.config | {"update_key": key.hex()})

    @property
    def version(self) -> str:
        """Only a node with a key has one."""
        return self.release if "update_key" in self.config else ""

    @property
    def release(self) -> str:
        """Of app and library, and so the same on every node."""
        library = _identify(Bundle(self.app)._library())
        return _identify(self.app.shipped | {"": (library + self.placed).encode()})[:6]

    @property
    def placed(self) -> str:
        """The name under which the board records this set of data files."""
        return f"placed-{digest(repr(sorted(self.data.items())).encode())[:8]}" if self.data else ""

    @property
    def root(self) -> str:
        """The folder that the app takes for the board's root."""
        return f"{RIG_DATA_DIR}/" * self.loan

    @property
    def reserve_bytes(self) -> int:
        """For a second app and settings, on a node that takes updates."""
        files = self.files(self.placed, self.data).items()
        sizes = as_listing({path: each for path, each in files if "/library-" not in path})
        return room_for(sizes) + TRIAL_BYTES + 2 * FIX_BYTES if self.version else 0

    @property
    def replaces_boot(self) -> bool:
        """Whether the board's own boot.py has to go."""
        return self.loan or BOOT in self.app.entries

    def _library(self) -> Files:
        has_tap = "tap" in self.config
        wanted = {"mqstart": True, "mqplace": True, "mqloan": self.loan, "mqgaps": has_tap}
        wanted["mqmarks"] = has_tap or self.marked_lines is not None
        wanted["mqtrial"] = self.app.uses_mqnode
        files = {f"{name}.mpy": _bytecode(name) for name in wanted if wanted[name]}
        if has_tap:
            parts = self.config["tap"].get("parts", [])
            files |= package_files("mqtap", parts, _TAP_PUBLIC)
        return files | (library_files() if self.app.uses_mqnode else {})

    def _launcher(self, app: str, library: str, settings: str = "") -> bytes:
        tops = {name.replace("/", ".").partition(".")[0] for name in self.app.files}
        broker = self.config.get("broker", {})
        options = {
            "settings": settings,
            "entries": tuple(self.app.modules[entry] for entry in self.app.entries),
            "path": self.app.path,
            "placed": self.placed,
            "node": self.app.uses_mqnode,
            "tap": "tap" in self.config,
            "loan": self.loan,
            "rtc": bool(re.search(r"\.memory\(\s*[^\s)]", self.app.source)),
            "built_in": tuple(sorted(_SOUGHT_ON_FLASH & self.app.outside_imports.keys())),
            "own": tuple(sorted(_IMPORTED_FIRST & tops)),
            "roots": tuple(broker["ca"]) if self.app.uses_mqnode and broker.get("tls") else (),
            "version": self.version,
        }
        arguments = [repr(app), *(f"{name}={value!r}" for name, value in options.items() if value)]
        marks = f'__import__("mqmarks").install({self.marked_lines})\n'
        return _LAUNCHER_TEXT.format(
            marks="" if self.marked_lines is None else marks,
            mark=(ON_LOAN if self.loan else OURS + b" at a deploy").decode(),
            library=library,
            arguments=", ".join(arguments),
        ).encode()


def build_bundle(deployment: Deployment) -> Bundle:
    """Raises UsageError for a forbidden topic, or a certificate that does not load."""
    app, lines = deployment.app, None
    if deployment.rig:
        app, lines = app.shipping(app.marks.texts), len(app.marks.sites)
    if not (app.uses_mqnode or deployment.rig) and deployment.tap is None:
        return Bundle(app)
    rehearsal = deployment.rig or deployment.overrides or deployment.tap is not None
    if not rehearsal:
        check_fits_broker(app, deployment.settings)
    connected, certificates = connections(deployment.settings, deployment.broker, rehearsal)
    return Bundle(app, _config(deployment, connected), certificates, marked_lines=lines)


@functools.cache
def _bytecode(module: str) -> bytes:
    source = paths.FIRMWARE / f"{module}.py"
    return lone_module(source) if module == "mqstart" else compile_module(source, source.name)


def as_listing(files: Files) -> Listing:
    folders = {str(folder) for path in files for folder in PurePosixPath(path).parents[:-1]}
    return dict.fromkeys(folders) | {path: len(content) for path, content in files.items()}


def room_for(listing: Listing) -> int:
    """Bytes of flash. littlefs keeps two blocks for a folder."""
    return sum(2 * BLOCK_BYTES if n is None else n + -n % BLOCK_BYTES for n in listing.values())


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _identify(files: Files) -> str:
    return _identify_sorted(tuple(sorted(files.items())))


@functools.lru_cache(8)  # Each test, and each node of an update, gets the same library.
def _identify_sorted(files: tuple[tuple[str, bytes], ...]) -> str:
    return digest(repr(list(files)).encode())[:8]


def _config(deployment: Deployment, connected: dict[str, Any]) -> dict[str, Any]:
    settings = deployment.settings
    return {
        "format": 1,
        "id": settings.id,
        "prefix": settings.prefix,
        "rig": deployment.rig,
        **({"overrides": True} if deployment.overrides or deployment.rig else {}),
        **({} if deployment.tap is None else {"tap": deployment.tap}),
        "data_dir": RIG_DATA_DIR if deployment.rig else DATA_DIR,
        **({"update_key": deployment.update_key.hex()} if deployment.update_key else {}),
        **connected,
        **settings.layout.for_board(),
        **settings.model_dump(include={"time", "outbox", "loop"}),
        **({"app": settings.app} if settings.app else {}),
    }
