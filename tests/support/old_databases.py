"""Databases as the releases of each format wrote them, by running their code."""

import atexit
import functools
import json
import tempfile
from pathlib import Path

from support.released import released

COMMITS = {1: "8568245", 2: "2343840"}
_FOLDER = tempfile.TemporaryDirectory(prefix="mqrig-releases-")
atexit.register(_FOLDER.cleanup)
_WRITE = """
import importlib, json, sys
package, version, db = sys.argv[1], int(sys.argv[2]), sys.argv[3]
open_store = importlib.import_module(package + (".ingest", ".assemble")[version - 1]).open_store
readings = importlib.import_module(package + ".readings")
fields = len(readings.Reading._fields)
with open_store(db) as store:
    bad = readings.Malformed(1, "devices/shed/telemetry", "not JSON", b"\\xff")
    store.write([readings.Reading(*row[:fields]) for row in json.load(sys.stdin)], [bad])
    if version > 1:
        store.missing()
"""


@functools.cache
def release_of(version):
    """Unpacked and compiled once, into a folder that lasts as long as this process."""
    return released(Path(_FOLDER.name, str(version)), COMMITS[version])


def write_old(db, version, rows):
    """Rows are `Reading`s; version 1 keeps no `run` or `n`. Adds one malformed message."""
    package = ("mqrig.fanin", "mqrig.ingest")[version - 1]
    release_of(version).python("-c", _WRITE, package, version, db, input=json.dumps(rows))
