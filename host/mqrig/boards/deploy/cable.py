"""A board at the end of a cable: it runs, or it is halted and takes the installer's steps."""

import base64
import json
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mqrig.boards import ports
from mqrig.boards.console import Console
from mqrig.boards.deploy.files import BoardRefused, Interrupted, checked
from mqrig.boards.deploy.halt import RESET_KEYS, halt
from mqrig.boards.deploy.raw_repl import RawRepl
from mqrig.project.bundle import BLOCK_BYTES
from mqrig.util import paths

# None of the user's modules must stand in for a built-in one.
_IMAGE_ONLY = "import sys\nsys.path[:] = [p for p in sys.path if p not in ('', '/lib')]\n"
_INSTALLER = paths.FIRMWARE / "mqnode/services/files.py", paths.FIRMWARE / "installer.py"


@dataclass(frozen=True)
class Survey:
    """What a board is."""

    release: list[int]
    mpy_version: int
    mac: str
    unique_id: str
    """The same, but on a C5 or C6."""
    version: str
    machine: str
    build: str
    image_header: str
    mounts: list[str]
    """File systems beside the one at the root."""

    @property
    def micropython(self) -> str:
        return ".".join(map(str, self.release))


class Cable(Console):
    """The port is opened once, and passes between the log and firmware/installer.py."""

    piece_bytes = BLOCK_BYTES  # littlefs copies a partial block to append to it.

    def __init__(self, port: str) -> None:
        super().__init__(port)
        self.find_port = ports.follow(port)
        self.halted: RawRepl | None = None
        self._preamble = ""

    def halt(self, just_flashed: bool = False, boot_py_s: float | None = 0.5) -> None:
        """`boot_py_s` is how long the board's own boot.py may run."""
        self.resume()  # It may have waited so long that its watchdog has restarted it.
        self.halted = halt(self.find_port, just_flashed, self.detach(), boot_py_s)
        self.port = self.halted.port
        self._preamble = _IMAGE_ONLY + "".join(path.read_text("utf-8") for path in _INSTALLER)

    def survey(self) -> Survey:
        release, mpy_version, *_ = self.ask("facts")
        return Survey(release, mpy_version, **self.ask("survey"))

    def ask(self, *words: object, data: bytes | None = None) -> Any:
        assert self.halted
        packed = () if data is None else (base64.b64encode(zlib.compress(data, 9, 12)),)
        script, self._preamble = f"{self._preamble}ask(*{(*words, *packed)!r})", ""
        output, failure = self.halted.run(script)
        if failure:
            reason = failure.strip().rpartition("\n")[2]
            raise BoardRefused(
                f"the board on {self.port} failed ({reason}); try `mqrig flash --force`"
            )
        try:
            answer = checked(json.loads(re.findall(r"(?m)^@mqrig (.*)", output)[-1]))
            return base64.b64decode(answer) if words[0] == "read" else answer
        except (ValueError, IndexError):
            raise Interrupted(f"an answer on {self.port} was garbled; check the cable") from None

    def resume(self) -> None:
        """Read the log again. The board stays as it is."""
        if self.halted:
            self.open(connection=self.halted.line)
            self.halted = None

    def restart(self, soft: bool = False) -> None:
        if self.halted and soft:
            self.halted.leave()
        self.resume()
        self.write(b"\x04" if soft else b"import machine;machine.reset()\x04")

    def release(self) -> None:
        """A halted board runs its app again. If the reset is lost, its watchdog sees to that."""
        if self.halted:
            with suppress(OSError):
                self.halted.line.write(RESET_KEYS)
        self.resume()

    def close(self) -> None:
        self.release()
        super().close()
