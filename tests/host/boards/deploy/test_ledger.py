import csv

import pytest

from mqrig.boards.deploy.job import Record
from mqrig.boards.deploy.ledger import COLUMNS, HEADER, Ledger
from mqrig.errors import UsageError

RECORD = Record("COM3", "shed", "24d7eb000001", outcome="online as shed, confirmed; truly")
ROW = "then,COM2,pump,24:d7:eb:00:00:02,ESP32,1.27.0,no,ok,online,,1.5"
TEXT = f"{HEADER}\r\n{ROW}\r\n"
FORMS = {
    "as written": (TEXT.encode(), ","),
    "a byte-order mark": (TEXT.encode("utf-8-sig"), ","),
    "semicolons": (TEXT.replace(",", ";").encode(), ";"),
    "tabs": (TEXT.replace(",", "\t").encode(), "\t"),
    "quoted cells": (f'"{HEADER}"\n"{ROW}"\n'.replace(",", '","').encode(), ","),
    "no last line end": (TEXT.rstrip().encode(), ","),
    "old Mac line ends": (TEXT.replace("\n", "").encode(), ","),
    "notes in front, in cp1252": (f"notes,{HEADER}\nKüche,{ROW}\n".encode("cp1252"), ","),
    "capitals and spaces": (f"{HEADER.upper().replace(',', ', ')}\n{ROW}\n".encode(), ","),
    "a title": (f"Boards,,\n\n{TEXT}".encode(), ","),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_file_keeps_its_bytes_and_gets_a_row_under_its_own_columns(tmp_path, form):
    path, (content, delimiter) = tmp_path / "flashed.csv", FORMS[form]
    ledger = Ledger(path)
    path.write_bytes(content)  # Even in the middle of a batch.
    ledger.add(RECORD)
    assert path.read_bytes().startswith(content)
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    header, old, new = csv.reader(lines[-3:], delimiter=delimiter)
    names = [name.strip().lower() for name in header]
    assert dict(zip(names, old, strict=True))["took_s"] == "1.5"
    added = dict(zip(names, new, strict=True))
    assert (added["mac"], added["detail"]) == ("24:d7:eb:00:00:01", RECORD.outcome)


@pytest.mark.parametrize("content", [b"id,time\n1,2", TEXT.encode("utf-16"), b"\0\xff" * 99_000])
def test_another_file_is_refused_untouched(tmp_path, content):
    (path := tmp_path / "other.csv").write_bytes(content)
    with pytest.raises(UsageError, match="not a record of boards in UTF-8"):
        Ledger(path)
    assert path.read_bytes() == content


def test_a_row_that_cannot_be_written_is_shown_and_stops_nothing(tmp_path, caplog):
    ledger = Ledger(path := tmp_path / "flashed.csv")
    assert next(csv.reader(path.read_text().splitlines())) == COLUMNS
    path.unlink()
    path.mkdir()
    ledger.add(RECORD)
    assert "COM3,shed,24:d7:eb:00:00:01" in caplog.text


def test_a_record_of_a_newer_mqrig_is_refused_untouched(tmp_path):
    (path := tmp_path / "flashed.csv").write_bytes(content := f"{HEADER},mqrig_format\n".encode())
    with pytest.raises(UsageError, match="is from a newer mqrig"):
        Ledger(path)
    assert path.read_bytes() == content
