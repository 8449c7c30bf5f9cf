"""The CSV file, the page and the view `measurements`."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mqrig.backend.history.database import open_snapshot
from mqrig.backend.history.pages import SEPARATOR, History, Selection
from mqrig.backend.history.summary import summarise
from mqrig.backend.history.trace import SLOTS, Trace
from mqrig.report.chart import Chart
from mqrig.report.sheet import export as export_csv
from support.fanin import numbered, sql
from support.records import MINUTE_MS, START_MS, at, read_csv, store, wake


def export(mqrig, db):
    assert mqrig("history", "--db", db, "--csv", "out.csv").code == 0
    return read_csv()


def test_a_column_of_mixed_kinds_keeps_each_cell(mqrig, db):
    values = [1, True, None, 'a "b", c', "null", 1.0, -3, "-3", 10**30, False, ""]
    store(db, [wake(n, data={"v": each}) for n, each in enumerate(values)])
    assert [row.get("v", "") for row in export(mqrig, db)] == [
        *("1", "true", "", 'a "b", c', "null", "1.0", "-3", "'-3", str(10**30), "false", "")
    ]


def test_the_view_and_the_csv_name_values_alike(mqrig, db):
    data = {"temp_c": -2.5, "on": True, "at": {"x y": [7, None]}, "note": "=1+1", "time": "é,\n"}
    payloads = [wake(0, data=data), wake(1, data=3, ts=None), wake(2, data=[{"@a": 1}], ts=2**62)]
    store(db, payloads, received=5000)
    seconds = "extract(epoch FROM time)" if "://" in db else "time"
    assert sorted(sql(db, f"SELECT {seconds}, device, name, value FROM measurements")) == [
        (5, "shed", "[0].@a", 1),
        (5, "shed", "value", 3),
        (START_MS / 1000, "shed", "at.x y[0]", 7),
        (START_MS / 1000, "shed", "on", 1),
        (START_MS / 1000, "shed", "temp_c", -2.5),
    ]
    store(db, [wake(3, data={"-x": 1}, boot='=a,"b')], "=cmd")
    rows = export(mqrig, db)
    assert [rows[0]["value"], rows[1]["[0].@a"], rows[3]["device"], rows[3]["'-x"]] == [
        *("3", "1", "'=cmd", "1")
    ]
    assert (rows[3]["boot"], rows[3]["n"]) == ("'=a,\"b", "3")
    assert rows[2] == {
        "time": "2025-01-01T00:00:00.000Z",
        "device": "shed",
        "boot": "wake0",
        "seq": "0",
        "n": "0",
        "time_source": "measured",
        "temp_c": "-2.5",
        "on": "true",
        "at.x y[0]": "7",
        "note": "'=1+1",
        "data.time": r"é,\n",
    }


def test_the_csv_says_how_each_time_is_known(mqrig, db):
    backlog = [numbered(n, ts=None, up=n * MINUTE_MS) for n in (1, 2)]
    store(db, [numbered(0, ts=at(0), up=0), *backlog], received=at(2))
    assert [(row["time"][11:19], row["time_source"]) for row in export(mqrig, db)] == [
        ("00:00:00", "measured"),
        ("00:01:00", "worked out"),
        ("00:02:00", "arrival"),
    ]


def test_values_that_flatten_to_one_name_keep_a_column_each(mqrig, db):
    data = {"a.b": 1, "a": {"b": 2}, "n": 3, "data": {"n": 4}, "=x": 5, "'=x": 6, "a.b (2)": 7}
    store(db, [wake(0, data=data), wake(1, data={"a": {"b": 8}})])
    first, second = (dict(list(row.items())[6:]) for row in export(mqrig, db))
    assert sorted(first.values()) == list("1234567")
    assert [first[name] for name in second] == ["2"]


def test_a_value_that_comes_only_in_the_middle_has_its_column(mqrig, db):
    for device in ("b", "A", "a"):
        data = [{"t": n, "rare": "x" * 9} if n == 50 else {"t": n} for n in range(100)]
        store(db, [wake(n, data=each) for n, each in enumerate(data)], device)
    rows = export(mqrig, db)
    assert [(row["t"], row["device"], "rare" in row) for row in rows] == [
        (str(n), device, n == 50) for n in range(100) for device in "Aab"
    ]
    command = [sys.executable, "-m", "mqrig", "history", "--db", db, "--csv", "/dev/stdout"]
    assert subprocess.check_output(command).startswith(Path("out.csv").read_bytes())


def test_an_export_that_is_interrupted_leaves_the_earlier_file_whole(mqrig):
    store("t.db", map(wake, range(100)))
    Path("out.csv").write_text("earlier")

    class Interrupted(History):
        def pages(self, *columns):
            yield next(super().pages(*columns))
            raise KeyboardInterrupt

    with open_snapshot("t.db") as snapshot, pytest.raises(KeyboardInterrupt):
        export_csv(Interrupted(snapshot, Selection()), Path("out.csv"))
    assert (Path("out.csv").read_text(), list(Path().glob(".*"))) == ("earlier", [])


def test_large_readings_after_small_ones_are_read_a_few_at_a_time(tmp_path):
    db = str(tmp_path / "t.db")
    store(db, [wake(n, data={"v": "x" * 200_000 * (n >= 500)}) for n in range(600)])
    with open_snapshot(db) as snapshot:
        pages = list(History(snapshot, Selection()).pages("n"))
    assert [int(n) for _, (packed,) in pages for n in packed.split(SEPARATOR)] == list(range(600))
    assert max(len(json.dumps(values)) for values, _ in pages) < 3_000_000


def test_a_trace_keeps_each_spike_and_breaks_wherever_a_value_is_not_known(db):
    def data(n):
        values = {"t": 99 if n == 2222 else None if n == 500 else n % 7, "big": 10**400}
        return {} if 3500 <= n < 3600 else values

    numbers = [n for n in range(4000) if not 1000 <= n < 1500 and n != 3000]
    store(db, [wake(n, minute=n + 100 * (n > 2000), data=data(n)) for n in numbers])
    with open_snapshot(db) as snapshot:
        history = History(snapshot, Selection(until_ms=at(4100)))
        found = Trace(history, summarise(history, "shed"))
    points = [((ms - START_MS) / MINUTE_MS, value) for ms, value in found.points("t")]
    assert {minute for minute, value in points if math.isnan(value)} == {
        *(500, 1249.5, 2050.5, 3100, 3649.5)
    }
    assert (found.names(), (2322, 99) in points, len(points) < 2 * SLOTS) == (["t"], True, True)


def test_the_page_marks_holes_and_silences_and_keeps_text_as_text(mqrig):
    data = {"<b>$\\x$": 1, "<i>\x1b[2J": None}
    store("t.db", [wake(n, data=data) for n in (0, 1, 2, 4, 5, 6, 7)], "<script>")
    store("t.db", [wake(n, minute=n) for n in range(3)], "stopped")
    store("t.db", [wake(n) for n in range(8)], "whole")
    run = mqrig("history", "--db", "t.db", "--until", "2025-01-01T00:08", "--html", "out.html")
    page = Path("out.html").read_text(encoding="utf-8")
    plots = re.findall("<svg.*?</svg>", page, re.S)
    marks = [("Readings missing" in each, "Silent" in each) for each in plots]
    assert marks == [(True, False), (False, True), (False, False)]
    assert not re.search("<script>|<i>|<b>|\x1b", page)
    assert r"throughout: <i>\x1b[2J" in run.out
    assert "silent from 2025-01-01 00:02:00" in page
    assert "From the first reading to 2025-01-01 00:08:00" in page


def test_a_chart_puts_points_and_ticks_where_they_belong():
    chart = Chart([(at(0), 10), (at(30), 15), (at(45), math.nan), (at(60), 20)], at(0), at(60))
    (ticks, day), heights = chart.time_ticks(), {text: y for y, text in chart.value_ticks()}
    places = {text: x for x, text in ticks}
    assert chart.lines() == [
        [f"{places['00:00']} {heights['10']}", f"{places['00:30']} {chart.height / 2}"],
        [f"{places['01:00']} {heights['20']}"],
    ]
    assert (places["00:30"], day) == (chart.width / 2, "2025-Jan-01")
    assert heights["20"] < heights["10"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("span_ms", [(0, 0), (START_MS, START_MS + 1), (0, 253370764799999)])
def test_a_chart_has_axes_for_any_values_and_times(span_ms):
    for values in ([0, 0], [-3, -3], [1e300, -1e300], [0, 5e-324], [1, 1 + 2e-16], [1e-20, 2e-20]):
        chart = Chart(list(zip(span_ms, values, strict=True)), *span_ms)
        assert all(0 < chart.y(each) < chart.height for each in values)
        for ticks in (chart.value_ticks(), chart.time_ticks()[0]):
            assert len({text for _, text in ticks}) == len(ticks) > 1, values
