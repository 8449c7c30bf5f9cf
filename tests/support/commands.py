"""Runs `mqrig` in this process, through its real entry point."""

import json
import logging
import signal
import sys
from dataclasses import dataclass

import pytest

from mqrig.cli import main


@dataclass
class Run:
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


@pytest.fixture
def mqrig(capsys, monkeypatch, tmp_path):
    """`mqrig("ping", url)`, in an empty folder and with an empty data folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mqrig", *map(str, arguments)])
        monkeypatch.setattr(logging.getLogger("mqrig"), "handlers", [])
        with pytest.raises(SystemExit) as ended:
            main()
        return Run(ended.value.code, *capsys.readouterr())

    return run
