"""The CSV record of boards, which may come back from a spreadsheet or an editor at any time."""

import csv
import io
import logging
from datetime import UTC, datetime
from pathlib import Path

from mqrig.boards.deploy.job import Record
from mqrig.errors import UsageError
from mqrig.util.text import spreadsheet_cell

log = logging.getLogger(__name__)

DEFAULT_CSV = Path("flashed.csv")
HEADER = "time,port,id,mac,machine,micropython,image_written,result,detail,backup,took_s"
COLUMNS = HEADER.split(",")
_HEAD_CHARS = 16_384


class Ledger:
    """Rows are added to the file, in its own delimiter and order of columns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._append([])

    def add(self, record: Record) -> None:
        cells = [
            datetime.now(UTC).isoformat(timespec="seconds"),
            record.port,
            record.id,
            bytes.fromhex(record.mac).hex(":"),
            record.machine,
            record.micropython,
            "yes" if record.image_written else "no",
            "failed" if record.error else "ok",
            str(record.error or record.outcome),
            str(record.backup or ""),
            f"{record.took_s:.1f}",
        ]
        try:
            self._append([dict(zip(COLUMNS, map(spreadsheet_cell, cells), strict=True))])
        except UsageError as error:  # Excel locks a file that it shows. Other boards must go on.
            log.warning("%s. This row is not in it: %s", error, ",".join(cells))

    def _append(self, rows: list[dict[str, str]]) -> None:
        try:
            with self.path.open("a+", newline="", encoding="utf-8", errors="replace") as file:
                file.seek(0)
                if not (text := file.read().removeprefix("\ufeff")).strip():
                    file.write(text := HEADER + "\r\n")
                columns, delimiter = self._layout(text[:_HEAD_CHARS])
                if rows and not text.endswith(("\n", "\r")):
                    file.write("\r\n")
                writer = csv.DictWriter(file, columns, extrasaction="ignore", delimiter=delimiter)
                writer.writerows(rows)
        except OSError as error:
            raise UsageError(
                f"{self.path}: {error.strerror}; close it, or name another file with --csv"
            ) from None

    def _layout(self, head: str) -> tuple[list[str], str]:
        """The header is the first row that has most of our columns; a title may stand above it."""
        for delimiter in ",;\t|":
            rows = csv.reader(io.StringIO(head, None), delimiter=delimiter, skipinitialspace=True)
            for row in rows:
                names = [cell.strip().lower().replace(" ", "_") for cell in row]
                if "mqrig_format" in names:
                    raise UsageError(
                        f"{self.path} is from a newer mqrig; name another file with --csv"
                    )
                if len({*names} & {*COLUMNS}) > len(COLUMNS) / 2:
                    return names, delimiter
        raise UsageError(
            f"{self.path} is not a record of boards in UTF-8, with the header {HEADER}; save it"
            ' as "CSV UTF-8", or name another file with --csv'
        )
