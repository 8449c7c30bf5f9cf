"""What the plugin adds to pytest's output: the serial log, skips and figures."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from mqrig.measure.result import Result

_LOG_LINES = 200
_FIGURES = ("min", "p50", "p95", "p99", "max", "n", "lost")
_SECTION = "mqrig figures"  # xdist carries a report's sections to the main process.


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


def bench_properties(board: dict[str, str], broker: dict[str, str]) -> list[tuple[str, object]]:
    parts = {"board": board, "broker": broker}
    return [(f"mqrig.{part}.{key}", fact) for part in parts for key, fact in parts[part].items()]


def record(test: pytest.Item, result: "Result") -> None:
    """The bench goes with the figures, so that a virtual board's never pass for a real one's."""
    from mqrig.measure.result import HEADLINES

    test.user_properties += bench_properties(result.board, result.broker)
    table = [_row(f"{result.board['kind']} board", *_FIGURES)]
    for metric, summary in result.metrics.items():
        figures = summary.model_dump(include=set(_FIGURES), exclude_none=True)
        test.user_properties += [(f"mqrig.{metric}.{name}", figures[name]) for name in figures]
        if metric in (*HEADLINES, "reset_to_online_ms"):
            table.append(_row(metric, *(figures.get(name, "-") for name in _FIGURES)))
    test.add_report_section("call", _SECTION, "\n".join(table))


def show_figures(terminal: pytest.TerminalReporter) -> None:
    reports = terminal.getreports("passed") + terminal.getreports("failed")
    found = [(each, text) for each in reports for name, text in each.sections if _SECTION in name]
    if found:
        terminal.section(_SECTION)
    for report, table in found:
        terminal.line(f"{report.nodeid}\n{table}")


def _row(name: str, *cells: object) -> str:
    shown = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    return f"  {name:<19}" + "".join(f" {cell:>7}" for cell in shown)
