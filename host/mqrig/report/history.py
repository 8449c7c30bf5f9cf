"""What a database holds of each device, as a table and as a page."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from mqrig.backend.history.pages import Happening, History
from mqrig.backend.history.summary import DeviceHistory
from mqrig.backend.history.trace import Trace
from mqrig.backend.ingest.values import spelt
from mqrig.util.text import counted, printable

MAX_PLOTTED_DEVICES = 12
HEADINGS = ("device", "first (UTC)", "last (UTC)", "readings", "missing", "breaks", "silences")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def text(devices: Sequence[DeviceHistory]) -> str:
    """Plain, since Rich would take seconds over thousands of rows."""
    rows = [HEADINGS, *map(_cells, devices)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    form = "  ".join(f"{{:{'<' if at < 3 else '>'}{width}}}" for at, width in enumerate(widths))
    found = [printable(f"{each.device}: {line}") for each in devices for line in _findings(each)]
    return "\n".join([*(form.format(*row) for row in rows), *found, _headline(devices)])


def event_lines(events: Sequence[Happening]) -> str:
    width = max((len(each.device) for each in events), default=0)
    lines = (f"{_time(e.time_ms)}  {e.device:{width}}  {e.kind:6}  {e.text}" for e in events)
    return "\n".join([*map(printable, lines), f"{counted(len(events), 'event')}; times are UTC"])


def write_html(history: History, devices: Sequence[DeviceHistory], path: Path) -> None:
    from mqrig.report.chart import Chart  # Matplotlib takes a second to load.
    from mqrig.report.page import write_page

    period = history.selection
    chosen = sorted(devices, key=lambda each: (each.is_whole, not (each.missing or each.silences)))
    traces = [Trace(history, each) for each in chosen[:MAX_PLOTTED_DEVICES]]
    write_page(
        "history.html",
        path,
        headline=_headline(devices),
        since=_time(period.since_ms) if period.since_ms > 0 else "the first reading",
        until=_time(min(period.until_ms, period.now_ms)),
        headings=HEADINGS,
        utc=_time,
        rows=[(_cells(each), list(_findings(each))) for each in devices],
        plotted=[
            (each, [(spelt(n), Chart(each.points(n), *each.span_ms)) for n in each.names()])
            for each in traces
        ],
    )


def _cells(each: DeviceHistory) -> tuple[str, ...]:
    times = ("-" if ms is None else _time(ms) for ms in (each.first_ms, each.last_ms))
    counts = each.readings, each.missing, each.breaks, each.silences and len(each.silences)
    figures = ("unknown" if count is None else f"{count or 0:,}" for count in counts)
    return (printable(each.device), *times, *figures)


def _findings(each: DeviceHistory) -> Iterator[str]:
    if each.two_boards:
        yield "two boards use this id; give each its own"
    if each.unnumbered:
        yield "it has readings with no running number, whose loss is unknown"
    if each.silences is None:
        yield "too few readings to know its rhythm"
    for silence in each.silences or ():
        length = timedelta(seconds=silence.length_ms // 1000)
        yield f"silent from {_time(silence.start_ms)} for {length}{' so far' * silence.ongoing}"
    if each.empty_values:
        yield f"null or absent throughout: {', '.join(each.empty_values)}"


def _headline(devices: Sequence[DeviceHistory]) -> str:
    readings, missing = sum(e.readings for e in devices), sum(e.missing or 0 for e in devices)
    silences, breaks = sum(len(e.silences or ()) for e in devices), sum(e.breaks for e in devices)
    return (
        f"{counted(readings, 'reading')} of {counted(len(devices), 'device')}, "
        + _known(f"{missing:,} missing", "loss", [each.unnumbered for each in devices])
        + f", not counting any lost at {counted(breaks, 'break')}" * bool(breaks)
        + "; "
        + _known(counted(silences, "silence"), "silences", [e.silences is None for e in devices])
    )


def _known(count: str, subject: str, doubts: list[bool]) -> str:
    """A count of 0 stands only if it covers every device."""
    if not any(doubts):
        return count
    unknown = f"{subject} unknown for {counted(sum(doubts), 'device')}"
    return unknown if count.startswith("0") else f"{count}, {unknown}"


def _time(ms: int) -> str:
    return f"{_EPOCH + timedelta(milliseconds=ms):%Y-%m-%d %H:%M:%S}"
