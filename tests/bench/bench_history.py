"""`mqrig history` on a large database."""

import csv
import io
import json
import logging
import os
import sqlite3
import sys
import time
from contextlib import closing, redirect_stdout
from datetime import datetime, timedelta
from functools import partial

import pytest

from mqrig.backend.ingest.sqlite import SqliteStore
from mqrig.cli import main
from mqrig.util import processes
from support.fanin import BENCH_SCALE, peak_mb_until_exit
from support.records import store, wake
from support.targets import at_most

ROWS = int(10_000_000 * BENCH_SCALE)
DEVICES = 100
# Each device sleeps between its readings, which is the costliest, and loses one in a thousand.
FILL = f"""
WITH RECURSIVE counter (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM counter LIMIT :rows),
numbers AS (SELECT i % {DEVICES} AS id, i / {DEVICES} + i / {DEVICES * 999} AS n FROM counter)
INSERT INTO telemetry (device, boot, seq, ts, up, received, data, run, n)
SELECT 'node-' || id, printf('%012x%04x', n, id), 0, 1735689600000 + 10000 * n + 97 * id, n,
    1735689600000 + 10000 * n, '{{"temp_c":' || (n % 300 / 10.0) || '}}', '9f3c41d2-0', n
FROM numbers
"""


def make(path, rows):
    SqliteStore(path).close()
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        db.execute(FILL, {"rows": rows})
    SqliteStore(path).close()  # As ingest leaves it: counted.
    return path


@pytest.fixture(scope="module")
def databases(tmp_path_factory):
    """By each device's number of readings."""
    folder = tmp_path_factory.mktemp("history")
    paths = {rows // DEVICES: make(folder / f"{rows}.db", rows) for rows in (ROWS // 10, ROWS)}
    yield paths
    for path in folder.iterdir():
        path.unlink()


def history(db, *options):
    """Its devices, the seconds that it took, and its peak memory."""
    start_s = time.monotonic()
    command = [sys.executable, "-m", "mqrig", "history", "--json", "--db", db, *options]
    with open(db.with_suffix(".json"), "w+") as output:
        with processes.spawn(command, stdout=output) as process:
            peak_mb = peak_mb_until_exit(process)
        took_s = time.monotonic() - start_s
        output.seek(0)
        return json.load(output)["devices"], took_s, peak_mb


def packed_csv_s(db):
    start_s = time.monotonic()
    with closing(sqlite3.connect(db)) as connection, open(db.with_suffix(".csv"), "w") as file:
        rows = connection.execute("SELECT ts, device, boot, seq, n, data FROM telemetry")
        csv.writer(file).writerows(rows)
    return time.monotonic() - start_s


def count_s(db):
    """What the plainest question about each device costs on this machine."""
    start_s = time.monotonic()
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("SELECT device, count(*) FROM telemetry GROUP BY 1").fetchall()
    return time.monotonic() - start_s


def test_an_export_takes_no_longer_than_writing_the_rows_packed(databases):
    each, db = min(databases.items())
    out = db.with_suffix(".csv")
    rounds = [(packed_csv_s(db), history(db, "--csv", out)[1]) for _ in range(3)]
    packed_s, took_s = map(min, zip(*rounds))
    assert out.read_bytes().count(b"\n") == 1 + each * DEVICES
    print(f"\nhistory --csv of {each * DEVICES:,} readings: {took_s:.1f} s")
    at_most("Time ÷ csv.writer's, JSON left packed", took_s / packed_s, goal=1, floor=1.8)


def test_one_nodes_last_hour_costs_the_same_in_ten_times_the_rows(databases, monkeypatch, request):
    """In this process, since starting Python would hide the difference."""
    # What the command changes for the whole process must not reach the benchmarks after this one.
    monkeypatch.setattr(logging.getLogger("mqrig"), "handlers", [])
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))

    def last_hour_s(each, db):
        last = each - 1 + (each - 1) // 999
        since = datetime(2025, 1, 1) + timedelta(seconds=10 * (last - 359))
        options = ["--db", db, "--device", "node-7", "--since", since, "--csv", out]
        monkeypatch.setattr(sys, "argv", ["mqrig", "history", *map(str, options)])
        start_s = time.process_time()
        with pytest.raises(SystemExit, match="0"), redirect_stdout(io.StringIO()):
            main()
        took_s = time.process_time() - start_s
        assert out.read_bytes().count(b"\n") in (360, 361)
        return took_s

    out = min(databases.values()).with_name("hour.csv")
    small_s, large_s = (min(last_hour_s(*each) for _ in range(9)) for each in databases.items())
    print(f"\none node's last hour of {ROWS:,} rows: {1000 * large_s:.0f} ms")
    at_most("CPU time ÷ that for a tenth of the rows", large_s / small_s, goal=1.5, floor=1.5)


def test_a_page_of_120_charts_costs_little_more_than_one_of_one(tmp_path):
    def page_s(devices, values):
        db, data = tmp_path / f"{devices}.db", {f"v{k}": k for k in range(values)}
        for device in range(devices):
            rows = [wake(n, data={k: v * n % 97 for k, v in data.items()}) for n in range(3000)]
            store(str(db), rows, f"node-{device}")
        return min(history(db, "--html", tmp_path / "page.html")[1] for _ in range(3))

    at_most("Time ÷ that for one chart", page_s(10, 12) / page_s(1, 1), goal=3, floor=4)


def leaving_out(count):
    """The option that leaves out each device's first so many readings."""
    moment = datetime(2025, 1, 1) + timedelta(seconds=10 * (count + count // 999))
    return ["--since", moment.isoformat()]


@pytest.mark.parametrize(
    ("name", "share", "options", "floor"),
    [
        ("all", None, [], 10),
        ("since before the first", 0, [], 10),
        ("since just after the first", 0.001, [], 10),
        ("since the middle", 0.5, [], 10),
        ("as CSV", None, ["--csv", os.devnull], 60),
    ],
)
def test_history_answers_in_seconds_and_in_flat_memory(databases, name, share, options, floor):
    peaks = []
    for each, db in databases.items():
        left_out = int(each * (share or 0))
        devices, took_s, peak = history(db, *options, *leaving_out(left_out) * (share is not None))
        expected = each - left_out, (each - 1) // 999 - left_out // 999
        assert {(d["readings"], d["missing"]) for d in devices} == {expected}
        peaks.append(peak)
    print(f"\nhistory of {ROWS:,} rows, {name}: {took_s:.1f} s, {peak:.0f} MB")
    at_most("Time ÷ counting each device's rows", took_s / count_s(db), goal=10, floor=floor)
    at_most("Memory ÷ that for a tenth of the rows", peak / peaks[0], goal=1.1, floor=1.3)
    at_most("Memory in MB", peak, goal=150, floor=150)
