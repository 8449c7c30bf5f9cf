"""The summary that every measured figure is reported in."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from pydantic import BaseModel

FIGURES = {"min": 0.0, "p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}


class Bin(NamedTuple):
    """Values that lie close together."""

    n: int
    total: float
    largest: float


class Summary(BaseModel):
    """`n` values were measured and `lost` more never came back. With none, figures are null.

    The raw data is `samples` or `histogram`. With `elapsed`, the histogram holds every gap in a
    time of that length, and the figures are the wait of something that arrives at a random moment.
    """

    n: int
    lost: int = 0
    min: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None
    samples: list[float] | None = None
    histogram: list[Bin] | None = None
    elapsed: float | None = None

    @classmethod
    def of(cls, samples: Sequence[float | None], lost: int = 0) -> Self:
        """A sample that is None counts as lost too."""
        kept = [round(sample, 3) for sample in samples if sample is not None]
        return cls(n=len(kept), lost=lost + len(samples) - len(kept), samples=kept)._with_figures()

    @classmethod
    def of_histogram(cls, bins: Sequence[Bin], lost: int = 0, elapsed: float | None = None) -> Self:
        used = sorted((each for each in bins if each.n), key=lambda each: each.total / each.n)
        count = sum(each.n for each in used)
        return cls(n=count, lost=lost, histogram=used, elapsed=elapsed)._with_figures()

    def quantile(self, share: float) -> float:
        """The value that `share` (0 to 1) of the measured ones do not exceed. Needs `n` > 0."""
        return self.quantiles([share])[0]

    def quantiles(self, shares: Iterable[float]) -> list[float]:
        if self.histogram is not None:
            return [_of_bins(self.histogram, share, self.elapsed) for share in shares]
        # Nearest rank, so that each percentile is a value that was really seen.
        ordered = sorted(self.samples or [])
        return [ordered[max(math.ceil(len(ordered) * share), 1) - 1] for share in shares]

    def _with_figures(self) -> Self:
        if self.n:
            for name, value in zip(FIGURES, self.quantiles(FIGURES.values()), strict=True):
                setattr(self, name, round(value, 3))
        return self


def _of_bins(bins: Sequence[Bin], share: float, elapsed: float | None) -> float:
    if share == 1:
        return max(each.largest for each in bins)
    if elapsed is None:
        ranks = list(itertools.accumulate(each.n for each in bins))
        found = bins[bisect.bisect_left(ranks, share, key=lambda rank: rank / ranks[-1])]
        return found.total / found.n
    # P(wait > x) = sum(max(gap - x, 0)) / elapsed, which is linear between the gaps' lengths.
    beyond = (1 - share) * max(elapsed, sum(each.total for each in bins))
    wait, count, total = 0.0, 0, 0.0
    for each in reversed(bins):
        count, total = count + each.n, total + each.total
        wait = max(wait, (total - beyond) / count)
    return wait
