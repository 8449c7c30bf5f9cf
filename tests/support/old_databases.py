"""Databases as the releases of each format wrote them, by running their code."""

import atexit
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from mqrig.util import processes
from support.released import released

COMMITS = {1: "8568245", 2: "2343840"}
_FOLDER = tempfile.TemporaryDirectory(prefix="mqrig-releases-")
atexit.register(_FOLDER.cleanup)
_WRITE = """
import importlib, json, sys
package, version = sys.argv[1], int(sys.argv[2])
open_store = importlib.import_module(package + (".ingest", ".assemble")[version - 1]).open_store
readings = importlib.import_module(package + ".readings")
fields = len(readings.Reading._fields)
for db, rows in map(json.loads, sys.stdin):
    with open_store(db) as store:
        bad = readings.Malformed(1, "devices/shed/telemetry", "not JSON", b"\\xff")
        store.write([readings.Reading(*row[:fields]) for row in rows], [bad])
        if version > 1:
            store.missing()
    print("written", flush=True)
"""


@functools.cache
def release_of(version):
    """Unpacked and compiled once, into a folder that lasts as long as this process."""
    return released(Path(_FOLDER.name, str(version)), COMMITS[version])


@functools.cache
def _writer(version):
    """One process for all tests, since starting it takes ten times as long as a write."""
    command = [sys.executable, "-c", _WRITE, ("mqrig.fanin", "mqrig.ingest")[version - 1]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = release_of(version).env
    writer = processes.spawn([*command, str(version)], env=env, cwd=_FOLDER.name, **pipes)
    atexit.register(writer.communicate)
    return writer


def write_old(db, version, rows):
    """Rows are `Reading`s; version 1 keeps no `run` or `n`. Adds one malformed message."""
    writer, place = _writer(version), db if "://" in db else os.path.abspath(db)
    print(json.dumps([place, rows]), file=writer.stdin, flush=True)
    assert writer.stdout.readline() == "written\n"
