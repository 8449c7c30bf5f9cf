import subprocess
import sys
import tempfile
from pathlib import Path

from mqrig.util.scratch import ScratchFolder

KILLED_RIG = """
import os, pathlib
from mqrig.util.scratch import ScratchFolder
folder, empty = ScratchFolder("killed"), ScratchFolder("empty")
pathlib.Path(folder.name, "data").touch()
print(folder.name, flush=True)
os.kill(os.getpid(), 9)
"""


def test_only_the_folder_of_a_dead_rig_is_cleared_away(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "theirs").mkdir()
    (theirs := tmp_path / "theirs" / "data").touch()
    (tmp_path / "mqrig-work-link").symlink_to(theirs.parent)
    (tmp_path / "mqrig-work-link.lock").touch()
    with ScratchFolder("live") as live, ScratchFolder("unused") as unused:
        (in_use := Path(live, "data")).touch()
        killed = subprocess.run([sys.executable, "-c", KILLED_RIG], stdout=subprocess.PIPE)
        left = Path(killed.stdout.decode().strip(), "data")
        assert left.exists()
        next_rig = KILLED_RIG.replace("os.kill(os.getpid(), 9)", "folder.cleanup()")
        subprocess.run([sys.executable, "-c", next_rig], check=True)
        assert Path(unused).exists()
        assert (left.exists(), in_use.exists(), theirs.exists()) == (False, True, True)
    assert {path.stem for path in tmp_path.iterdir()} == {"theirs", "mqrig-work-link"}
