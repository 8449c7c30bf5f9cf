"""Did the figures change by more than noise, and by enough to matter?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

from mqrig.errors import UsageError
from mqrig.gate import intervals
from mqrig.gate.intervals import Interval
from mqrig.measure.result import METRICS, Result
from mqrig.stats import Summary

Outcome = Literal["better", "worse", "inconclusive"]

CONFIDENCE = 0.99
MIN_EFFECT_MS = 1.0
MIN_EFFECT_PERCENT = 10.0
DEFAULT_METRICS = ("connect_ms", "rtt_ms", "puback_ms", "loop_delay_ms", "awake_ms")

_ALPHA = (1 - CONFIDENCE) / 2
_MIN_LOSS_EFFECT_PERCENT = 1.0
_SAMPLE_FIGURES = {"p50": 0.5, "p95": 0.95}
_GAP_FIGURES = {**_SAMPLE_FIGURES, "p99": 0.99, "p99.9": 0.999}
_BOARD_IDENTITY = ("kind", "chip")
_NOT_IDENTITY = ("id", "port", "url")


@dataclass(frozen=True)
class Change:
    figure: str
    old: float
    new: float
    difference: Interval
    min_effect: float

    @property
    def outcome(self) -> Outcome:
        if self.difference.low > self.min_effect:
            return "worse"
        return "better" if self.difference.high < -self.min_effect else "inconclusive"

    @property
    def reason(self) -> str:
        """Why it is inconclusive."""
        if self.outcome != "inconclusive":
            return ""
        if math.isinf(self.difference.high - self.difference.low):
            return "few samples"
        return (
            "small"
            if max(-self.difference.low, self.difference.high) <= self.min_effect
            else "noisy"
        )


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    notes: list[str]

    @property
    def outcome(self) -> Outcome:
        outcomes = {change.outcome for change in self.changes}
        if "worse" in outcomes:
            return "worse"
        return "better" if "better" in outcomes else "inconclusive"


def load_runs(path: Path) -> list[Result]:
    """One result, or a folder of results of the same code."""
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"{path}: holds no .json file; `mqrig measure --json FILE` writes one")
    return [Result.load(file) for file in files]


def compare(
    old: Sequence[Result],
    new: Sequence[Result],
    *,
    metrics: Sequence[str] = (),
    min_effect_ms: float = MIN_EFFECT_MS,
    min_effect_percent: float = MIN_EFFECT_PERCENT,
    allow_unlike: bool = False,
) -> Comparison:
    notes = _differences(old, new, allow_unlike)
    changes: list[Change] = []
    for metric in metrics or DEFAULT_METRICS:
        if metric not in METRICS:
            raise UsageError(f"unknown metric {metric[:40]!r}; use one of {', '.join(METRICS)}")
        before, after = _summaries(old, metric), _summaries(new, metric)
        if before and after:
            changes += _time_changes(metric, before, after, min_effect_ms, min_effect_percent)
            changes += _loss_changes(metric, before, after)
        elif metrics:
            raise UsageError(f"{metric} is not in both results; measure it, or leave it out")
        elif before or after:
            notes.append(f"{metric} is only in the {'old' if before else 'new'} result")
    if not changes:
        raise UsageError("the results have no measurement in common; measure both the same way")
    return Comparison(changes, notes)


def _summaries(runs: Sequence[Result], metric: str) -> list[Summary]:
    found = (run.metrics.get(metric) for run in runs)
    return [each for each in found if each and (each.samples or each.histogram or each.lost)]


def _time_changes(
    metric: str, old: list[Summary], new: list[Summary], effect_ms: float, effect_percent: float
) -> Iterator[Change]:
    old, new = ([run for run in side if run.samples or run.histogram] for side in (old, new))
    if not (old and new):
        return
    for figure, share in (_SAMPLE_FIGURES if old[0].elapsed is None else _GAP_FIGURES).items():
        before, after = (
            [intervals.percentile(run, share, _ALPHA) for run in side] for side in (old, new)
        )
        effect = max(effect_ms, fmean(run.value for run in before) * effect_percent / 100)
        yield _change(metric, figure, before, after, effect)


def _loss_changes(metric: str, old: list[Summary], new: list[Summary]) -> Iterator[Change]:
    if any(run.lost for run in old + new):
        before, after = (
            [intervals.proportion(run.lost, run.n + run.lost, _ALPHA) for run in side]
            for side in (old, new)
        )
        yield _change(metric, "lost%", before, after, _MIN_LOSS_EFFECT_PERCENT)


def _change(
    metric: str, figure: str, old: list[Interval], new: list[Interval], min_effect: float
) -> Change:
    before, after = (fmean(run.value for run in side) for side in (old, new))
    difference = intervals.difference(old, new, _ALPHA)
    return Change(f"{metric}.{figure}", before, after, difference, min_effect)


def _differences(old: Sequence[Result], new: Sequence[Result], allow_unlike: bool) -> list[str]:
    """What differs between the benches, since that and not the code may be the cause."""
    notes = []
    for section in ("board", "broker", "conditions"):
        for key in dict.fromkeys(key for run in (*old, *new) for key in getattr(run, section)):
            before, after = (
                sorted({str(getattr(run, section).get(key, "unknown")) for run in side})
                for side in (old, new)
            )
            if key in _NOT_IDENTITY or len({*before, *after}) == 1:
                continue
            note = f"{section}.{key} was {' and '.join(before)}, and is {' and '.join(after)}"
            if section == "board" and key in _BOARD_IDENTITY and not allow_unlike:
                raise UsageError(f"unlike boards: {note}; use one board, or pass --allow-unlike")
            notes.append(note)
    return notes
