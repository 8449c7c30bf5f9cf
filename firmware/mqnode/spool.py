"""The outbox's part on flash: numbered text records in append-only segment files.

A segment is named `<index of its first record>.v1`; the ending is the format version. Each line
is `<CRC-32 in hex> <index> <record>`. A torn or damaged line fails its check and is passed over.
"""

import os
from binascii import crc32

from micropython import const

from mqnode import files, log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_ENDING = ".v1"
_SEGMENT_BYTES = const(16000)  # Just under four littlefs blocks.
_BATCH_BYTES = const(1536)
_READ_BYTES = const(512)


class Spool:
    def __init__(self, folder: str, max_bytes: int) -> None:
        files.make_folder(folder)
        self._folder = folder
        self._max_bytes = max_bytes
        self._segment_bytes = min(_SEGMENT_BYTES, max_bytes // 8)
        if any(".v" in name and not name.endswith(_ENDING) for name in os.listdir(folder)):
            log.warn("left readings in %s alone: they are from a newer mqnode" % folder)
        names = [name[: -len(_ENDING)] for name in os.listdir(folder) if name.endswith(_ENDING)]
        firsts = sorted(int(name) for name in names if name.isdigit())
        self.segments = [[first, os.stat(self._path(first))[6]] for first in firsts]
        self.start = self.end = self._wanted = 0
        self._seek(0)
        if firsts:
            self._seek(firsts[-1])
            self.end = firsts[-1]
            while line := self._next_line():
                self.end = max(self.end, _parse(line)[0] + 1)
            sent = files.read(folder + "/sent.json")
            self.start = min(max(firsts[0], sent if isinstance(sent, int) else 0), self.end)
            self._wanted = -1
        self._remembered = self.start
        self.release(self.start)
        if not self.segments:
            files.remove(folder + "/sent.json")

    def append(self, index: int, records: "Iterable[str]") -> int:
        """Write the first few of `records`, numbered from `index`. Returns how many."""
        if not self.segments or self.segments[-1][1] >= self._segment_bytes:
            segment = [index, 0]
        else:
            segment = self.segments[-1]
        batch, count = bytearray(b"\n"), 0  # Ends whatever line a power cut left open.
        for record in records:
            body = ("%d %s" % (index + count, record)).encode()
            for piece in (_checksum(body), b" ", body, b"\n"):
                batch.extend(piece)
            count += 1
            if len(batch) >= min(_BATCH_BYTES, self._segment_bytes - segment[1]):
                break
        self._write(segment, batch)
        if not self.segments or segment is not self.segments[-1]:
            self.segments.append(segment)
        self.end = index + count
        return count

    def read(self, index: int) -> tuple[int, str]:
        """The first sound record from `index` on, with its index; or (`end`, "")."""
        if index != self._wanted:
            self._seek(max(first for first, _ in self.segments if first <= index))
        while True:
            line = self._next_line()
            if line:
                found, record = _parse(line)
                if index <= found < self.end:
                    self._wanted = found + 1
                    return found, record
                continue
            later = [first for first, _ in self.segments if first > self._reading]
            if not later:
                self._wanted = -1
                return self.end, ""
            self._seek(later[0])

    def is_over_limit(self) -> bool:
        return sum(size for _, size in self.segments) > self._max_bytes

    def first_segment_end(self) -> int:
        return self.segments[1][0] if len(self.segments) > 1 else self.end

    def release(self, index: int) -> None:
        """Delete the segments that hold nothing from `index` on."""
        while self.segments and self.first_segment_end() <= index:
            if len(self.segments) == 1:  # Numbering may start again, so the mark must go first.
                files.remove(self._folder + "/sent.json")
            files.remove(self._path(self.segments.pop(0)[0]))
            self._wanted = -1

    def remember(self, index: int) -> None:
        """Note where sending stopped, so that the next boot does not repeat a whole segment."""
        if self.segments and index > max(self._remembered, self.segments[0][0]):
            try:
                files.write(self._folder + "/sent.json", index)
            except OSError:
                pass

    def _write(self, segment: list[int], batch: bytearray) -> None:
        path = self._path(segment[0])
        try:
            with open(path, "ab") as file:
                if file.write(batch) != len(batch):
                    raise OSError("short write")
        except OSError:
            if not segment[1]:
                files.remove(path)
            raise
        segment[1] += len(batch)

    def _seek(self, first: int) -> None:
        self._reading, self._offset = first, 0
        self._lines: list[bytes] = []

    def _next_line(self) -> bytes:
        """The next line of the segment being read, or b"" at its end."""
        while not self._lines:
            chunk = self._read_whole_lines()
            if not chunk:
                return b""
            self._offset += len(chunk)
            self._lines = [line for line in chunk.split(b"\n") if line]
        return self._lines.pop(0)

    def _read_whole_lines(self) -> bytes:
        try:
            with open(self._path(self._reading), "rb") as file:
                file.seek(self._offset)
                chunk = b""
                while more := file.read(_READ_BYTES):
                    end = more.rfind(b"\n") + 1
                    if end:
                        return chunk + bytes(more[:end])
                    chunk += more
                return chunk
        except OSError:
            return b""

    def _path(self, first: int) -> str:
        return "%s/%d%s" % (self._folder, first, _ENDING)


def _checksum(body: bytes) -> bytes:
    return ("%08x" % crc32(body)).encode()


def _parse(line: bytes) -> tuple[int, str]:
    body = line[9:]
    if not body or line[:8] != _checksum(body):
        return -1, ""
    index, _, record = body.decode().partition(" ")
    return int(index), record
