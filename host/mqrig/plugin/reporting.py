"""What the plugin adds to pytest's output: the serial log, skips and figures."""

from collections import defaultdict
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from mqrig.measure.result import Result

_LOG_LINES = 200
_PREFIX = "mqrig."
_FIGURES = ("min", "p50", "p95", "p99", "max", "n", "lost")
_SHOWN = ("connect_ms", "rtt_ms", "puback_ms", "loop_delay_ms", "awake_ms", "reset_to_online_ms")


def explain(item: pytest.Item, report: pytest.TestReport, error: BaseException, log: str) -> None:
    """Turn a failure into a skip if the bench cannot do what was asked; else add the log."""
    from mqrig.boards.base import Unsupported

    if isinstance(error, Unsupported):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {error}")
        return
    lines = log.splitlines() or ["(the board printed nothing)"]
    title = f"Serial log, last {_LOG_LINES} lines" if len(lines) > _LOG_LINES else "Serial log"
    text = "\n".join(lines[-_LOG_LINES:])
    # Unlike a section of the report, one of the failure itself also reaches JUnit XML.
    if add_section := getattr(report.longrepr, "addsection", None):
        add_section(title, text)
    else:
        report.sections.append((title, text))


def properties(result: "Result") -> list[tuple[str, object]]:
    """The board's kind goes with the figures, so that none passes for a real board's."""
    return [(f"{_PREFIX}board", result.board["kind"])] + [
        (f"{_PREFIX}{metric}.{figure}", getattr(summary, figure))
        for metric, summary in result.metrics.items()
        for figure in _FIGURES
        if getattr(summary, figure) is not None
    ]


def show_figures(terminal: pytest.TerminalReporter) -> None:
    reports = [each for outcome in ("passed", "failed") for each in terminal.getreports(outcome)]
    tables = {each.nodeid: _tables(getattr(each, "user_properties", [])) for each in reports}
    if any(tables.values()):
        terminal.section("mqrig figures")
    for test, lines in tables.items():
        for line in lines and [test, *lines]:
            terminal.line(line)


def _tables(recorded: list[tuple[str, object]]) -> list[str]:
    measurements: list[tuple[object, dict[str, dict[str, object]]]] = []
    for name, value in recorded:
        metric, _, figure = name.removeprefix(_PREFIX).partition(".")
        if name == f"{_PREFIX}board":
            measurements.append((value, defaultdict(dict)))
        elif name.startswith(_PREFIX) and metric in _SHOWN and measurements:
            measurements[-1][1][metric][figure] = value
    lines = []
    for kind, metrics in measurements:
        lines.append(_row(f"{kind} board", *_FIGURES))
        for metric, figures in metrics.items():
            lines.append(_row(metric, *(figures.get(figure, "-") for figure in _FIGURES)))
    return lines


def _row(name: str, *cells: object) -> str:
    shown = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    return f"  {name:<19}" + "".join(f" {cell:>7}" for cell in shown)
