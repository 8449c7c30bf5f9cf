"""Finds MicroPython, umqtt and Mosquitto: on PATH if new enough, else in the per-user cache."""

import functools
import io
import logging
import os
import platform
import re
import shutil
import subprocess
import tarfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from mqrig.errors import RigError
from mqrig.util import debian, files, system
from mqrig.util.download import download
from mqrig.util.paths import cache_dir, own_table

log = logging.getLogger(__name__)

PROGRAMS = own_table("util/programs.toml")
SYSTEM_MOSQUITTO = "/usr/sbin/mosquitto"
APPARMOR_PROFILES = ("/etc/apparmor.d/mosquitto", "/etc/apparmor.d/usr.sbin.mosquitto")


@functools.cache
def micropython() -> tuple[str, ...]:
    """The command that starts MicroPython's unix port."""
    if system.WINDOWS:
        raise RigError(
            "the virtual board does not run on Windows itself; run mqrig in WSL"
            " (wsl --install Debian), or name a real board with --port"
        )
    if found := _installed("micropython"):
        return found
    return debian.command(_from_debian("micropython"), "usr/bin/micropython")


@functools.cache
def micropython_32bit() -> tuple[str, ...]:
    """The same with the ESP32's object sizes: the armhf build, under qemu."""
    root = _from_debian("micropython", "armhf", "libgcc-s1")
    qemu = shutil.which("qemu-arm") or _from_debian("qemu-user") / "usr/bin/qemu-arm"
    return (str(qemu), *debian.command(root, "usr/bin/micropython"))


@functools.cache
def mosquitto() -> tuple[str, ...]:
    found = _installed("mosquitto")
    confined = any(map(os.path.exists, APPARMOR_PROFILES))
    if found and confined and os.path.realpath(found[0]) == SYSTEM_MOSQUITTO:
        return (_private_copy(Path(found[0])),)
    return found or debian_mosquitto()


def debian_mosquitto() -> tuple[str, ...]:
    """Debian 13's Mosquitto, whatever is installed."""
    return debian.command(_from_debian("mosquitto"), "usr/sbin/mosquitto")


def umqtt(module: str = "simple") -> Path:
    """A folder for MicroPython's path that holds that part of `umqtt`. Boards have it frozen in."""
    release, _ = PROGRAMS["umqtt"][module]
    return cached(f"umqtt-{release}", functools.partial(_download_umqtt, module))


def cached(name: str, fill: Callable[[Path], None], announce: bool = True) -> Path:
    """A cache entry, which `fill` must create in one rename."""
    target = cache_dir() / name
    if not target.exists():
        with FileLock(f"{target}.lock"):
            if not target.exists():
                if announce:
                    log.info("Fetching %s into %s (once)", name, target.parent)
                fill(target)
    return target


@functools.cache
def version(name: str, command: tuple[str, ...]) -> str:
    """Of MicroPython or Mosquitto. It is empty if the program does not run, or lacks a module."""
    try:
        question = [*command, *PROGRAMS[name]["ask"]]
        answer = subprocess.run(question, capture_output=True, timeout=60, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
    found = re.search(rb"version (\d+\.\d+\.\d+)", answer)
    return found[1].decode() if found else ""


def install_advice(package: str) -> str:
    """What to run on this system to get a new enough package, by its Debian name."""
    if system.WINDOWS:
        in_wsl = f"wsl --install Debian, and there sudo apt install {package}"
        return str(PROGRAMS.get(package, {}).get("windows", in_wsl))
    if shutil.which("apt-cache") and _new_enough(package, debian.candidate(package)):
        return f"sudo apt install {package}"
    for tool, how in (("dnf", "sudo dnf install"), ("pacman", "sudo pacman -S")):
        if shutil.which(tool):
            return f"{how} {package}"
    brew = f"brew install {package.removesuffix('-server')}"
    if shutil.which("brew"):
        return brew
    brew += " (after installing Homebrew)"
    on_conda_forge = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    return f"conda install -c conda-forge {package}, or {brew}" if on_conda_forge else brew


def _new_enough(name: str, found: str) -> bool:
    oldest: list[int] = PROGRAMS.get(name, {}).get("oldest", [0])
    return [int(part) for part in re.findall(r"\d+", found)] >= oldest


def _installed(name: str) -> tuple[str, ...]:
    """The first that will do, since an old one from the system may come before a newer one."""
    folders = [Path(folder) for folder in os.get_exec_path()]
    # Debian, Homebrew and conda put servers in sbin, and Windows' installer leaves PATH alone.
    folders += [folder.parent / "sbin" for folder in folders]
    if "PROGRAMFILES" in os.environ:
        folders.append(Path(os.environ["PROGRAMFILES"], name))
    for folder in folders:
        program = shutil.which(name, path=folder)
        if program and _new_enough(name, version(name, (program,))):
            return (program,)
    return ()


def _private_copy(program: Path) -> str:
    """AppArmor confines the system's service by its path, to files that only root can write."""

    def copy(target: Path) -> None:
        Path(shutil.copy(program, f"{target}.new")).replace(target)

    return str(cached(f"{program.name}-{program.stat().st_mtime_ns}", copy))


def _from_debian(name: str, architecture: str = "", *more: str) -> Path:
    if shutil.which("dpkg"):
        wanted = architecture or debian.native_architecture()
        entry = f"{name}-{debian.SUITE}-{wanted}"
        packages = [*PROGRAMS[name]["debian"], *more]
        if (cache_dir() / entry).exists() or debian.available():  # apt takes half a second.
            return cached(entry, functools.partial(debian.unpack, packages, wanted))
    if architecture or "oldest" not in PROGRAMS[name]:
        raise RigError("the 32-bit virtual board needs Debian 12 or 13, for its armhf packages")
    oldest = ".".join(map(str, PROGRAMS[name]["oldest"]))
    raise RigError(f"{name} {oldest} or newer is needed; run: {install_advice(name)}")


def _download_umqtt(module: str, target: Path) -> None:
    # Imported here, because most runs find the cache filled.
    import pypi_simple

    project, (release, sha256) = f"micropython-umqtt.{module}", PROGRAMS["umqtt"][module]
    index = os.environ.get("PIP_INDEX_URL", pypi_simple.PYPI_SIMPLE_ENDPOINT)
    try:
        with pypi_simple.PyPISimple(index) as pypi:
            packages = pypi.get_project_page(project, timeout=60).packages
        url = next(each.url for each in packages if each.version == release)
    except (OSError, ValueError, StopIteration, pypi_simple.NoSuchProjectError) as error:
        raise RigError(f"cannot download {project} ({error})") from None
    with (
        tarfile.open(fileobj=io.BytesIO(download(url, 2**20, sha256))) as archive,
        files.drafting(target) as draft,
    ):
        source = archive.extractfile(f"{project}-{release}/umqtt/{module}.py")
        assert source is not None
        files.write_bytes(draft / f"umqtt/{module}.py", source.read())
