"""Runs the checks in tests/firmware/unit under MicroPython itself."""

import re
import shutil
import subprocess
from pathlib import Path

from mqrig.project.library import MQNODE, library_files
from mqrig.project.linker import Linker
from mqrig.util import paths, programs

UNIT = Path(__file__).parents[1] / "firmware" / "unit"
MODULES = sorted(path.stem for path in UNIT.glob("check_*.py"))
SHIPPED = [each for each in MODULES if each != "check_tap"]
# It imports a module a second time, which the linked build has merged.
SOURCE_ONLY = "test_the_time_outlives_sleep_but_not_power_under_both_epochs"
# Only the linker's imports cope with the file system of a test run, which is always linked.
SHIPPED_ONLY = "test_a_shortage_that_hides_the_librarys_files_does_not_end_the_app"
# They simulate hours or sweep every byte, which takes long where 32 bits are emulated.
_LONG = "clock delivery filters outbox receipts shortage tap wifi"
LONG = [f"check_{each}" for each in _LONG.split()]


def link_checks(folder):
    """Lays out the build that ships, and the checks with that build's inner names."""
    linker = Linker(paths.FIRMWARE / "mqnode", MQNODE)
    names = ["fakes", "runner", *SHIPPED]
    checks = {f"{name}.mpy": linker.insider(UNIT / f"{name}.py") for name in names}
    (folder / "mqnode").mkdir()
    for name, content in (library_files() | checks).items():
        (folder / name).write_bytes(content)
    shutil.copytree(UNIT / "released", folder / "released")
    return folder


def run_checks(micropython, module, folder, linked=None, only=None):
    """On the source, or on what `link_checks` has laid out."""
    written = re.findall(r"^def (test_\w+)", (UNIT / f"{module}.py").read_text(), re.MULTILINE)
    unfit = SOURCE_ONLY if linked else SHIPPED_ONLY
    wanted = [only] if only else [each for each in written if each != unfit]
    build = linked or f"{UNIT}:{paths.FIRMWARE}"
    heap = "320k" if module == "check_shortage" else "8M"  # That one fills it, again and again.
    done = subprocess.run(
        [*micropython, "-X", f"heapsize={heap}", "-c", "import runner", module, *wanted],
        env={"MICROPYPATH": f"{build}:{programs.umqtt()}:.frozen"},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    passed = re.findall(r"^PASS (\w+)", done.stdout, re.MULTILINE)
    assert wanted
    assert passed == wanted, done.stdout[-6000:] + done.stderr
