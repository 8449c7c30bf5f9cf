"""What must hold on the system that runs it. It needs no fixture of ours, and no other program."""

import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from mqrig.boards import ports
from mqrig.boards.flash.images import check_image
from mqrig.boards.flash.loader import Loader
from mqrig.errors import RigError
from mqrig.util import system
from mqrig.util.scratch import ScratchFolder
from support.rom import RomBoard, make_image

PARENT = """
import shutil, sys, time
from mqrig.util import processes
if sys.argv[2] == "without setpriv":
    shutil.which = lambda name: None
dial = f"import socket; socket.create_connection(('127.0.0.1', {sys.argv[1]})).recv(1)"
processes.spawn([sys.executable, "-c", dial])
print(flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("way", ["as it is", "without setpriv"])
def test_a_child_dies_with_a_rig_that_is_killed(way):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        command = [sys.executable, "-c", PARENT, str(server.getsockname()[1]), way]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
            parent.stdout.readline()
            child, _ = server.accept()
            parent.kill()
    with child, suppress(ConnectionResetError):
        child.settimeout(30)
        assert child.recv(1) == b""


def test_esptool_writes_an_image(tmp_path):
    (tmp_path / "bïld 1.bin").write_bytes(image := make_image(5))
    with closing(RomBoard("ESP32-C3")) as rom, closing(Loader(lambda: rom.port)) as loader:
        assert loader.is_blank
        loader.write(check_image(tmp_path / "bïld 1.bin"))
    assert rom.flash.startswith(image)


def test_a_port_that_is_not_there_is_named():
    port = "COM250" if system.WINDOWS else "/dev/no-such-port"
    with pytest.raises(ports.PortGone, match=f"there is no port {port}"):
        ports.open_port(port)


def test_a_scratch_folder_leaves_nothing():
    with ScratchFolder("test") as folder:
        Path(folder, "file").touch()
    assert not list(Path(folder).parent.glob(f"{Path(folder).name}*"))


@pytest.mark.parametrize(
    ("name", "on_windows"),
    [("..", "._"), ("..\\up", ".._up"), ("c:x", "c_x"), ("NUL.txt", "_NUL.txt"), ("é.py", "é.py")],
)
def test_a_boards_file_name_stays_in_its_folder_on_windows(monkeypatch, name, on_windows):
    monkeypatch.setattr(system, "WINDOWS", True)
    assert system.file_name(name) == on_windows


def test_a_port_has_one_name_on_windows(monkeypatch):
    monkeypatch.setattr(system, "WINDOWS", True)
    assert {ports.device_name(name) for name in ("com10", "COM10", r"\\.\COM10")} == {"COM10"}


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        ("PermissionError(13, 'Zugriff verweigert', None, 5)", "is busy"),
        ("FileNotFoundError(2, '', None, 2)", "there is no port"),
    ],
)
def test_pyserials_errors_on_windows_get_advice(monkeypatch, cause, advice):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="win32"))
    with pytest.raises(OSError, match="COM3") as failure, system.serial_errors():
        raise OSError(f"could not open port 'COM3': {cause}")
    assert advice in str(ports.explain_open_error("COM3", failure.value))


def test_a_coarse_clock_measures_nothing(monkeypatch):
    monkeypatch.setattr(time, "get_clock_info", lambda _: SimpleNamespace(resolution=0.015625))
    with pytest.raises(RigError, match=r"16 ms.*Python 3\.13"):
        system.require_fine_clock()
