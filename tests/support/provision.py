"""A virtual board and a broker, set up as a user's real ones are."""

import random
import shutil
from contextlib import ExitStack, closing, contextmanager

from mqrig.boards.deploy.cable import Cable
from mqrig.boards.deploy.identity import Login
from mqrig.boards.deploy.job import plan_job, run_job
from mqrig.boards.virtual import VirtualBoard
from mqrig.settings import Settings
from support.rom import RomBoard

APP = """\
import helper
from mqnode import Node
print("app {version}, helper", helper.VERSION)
Node().run()
"""


@contextmanager
def halted(board, **options):
    with closing(Cable(board.port)) as cable:
        cable.halt(**options)
        yield cable


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def write_app(folder, version, padding=0):
    folder.mkdir(exist_ok=True)
    filler = f"FILLER = {random.Random(version).randbytes(padding)!r}"
    (folder / "main.py").write_text(APP.format(version=version) + filler)
    (folder / "helper.py").write_text(f"VERSION = {version}\n" + filler)
    return folder


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


class Desk(ExitStack):
    def __init__(self, broker, folder):
        super().__init__()
        self.broker = broker
        self.app = write_app(folder / "app", 1)

    def settings(self, **changes):
        sections = {
            "wifi": {"ssid": "home", "password": "wifi-secret"},
            "broker": {"url": str(self.broker.address)},
            "time": {"server": ""},
        }
        return Settings.model_validate(sections | changes)

    def board(self, **options):
        """MicroPython with an empty file system."""
        board = self.enter_context(VirtualBoard(**options))
        board.allow(self.broker.address.host, self.broker.address.port)
        board.restore_power()
        return board

    def rom(self, chip="ESP32-C3", board=None, **options):
        """Blank, or running `board`. After it is flashed it runs an emptied `board`."""
        rom = self.enter_context(closing(RomBoard(chip, **options)))

        def boot():
            board.cut_power()
            for entry in board.flash.iterdir():  # The folder itself carries a lock.
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            board.restore_power()
            rom.running = board.port

        if board:
            rom.on_written = boot
        return rom

    def attempt(self, port, firmware=None, timeout_s=60, login=Login.IF_GIVEN, **changes):
        job = plan_job(self.settings(**changes), self.app, [port], firmware, timeout_s, login)
        return run_job(job, port)

    def deploy(self, port, firmware=None, timeout_s=60, **changes):
        record = self.attempt(port, firmware, timeout_s, **changes)
        if record.error:
            raise record.error
        return record
