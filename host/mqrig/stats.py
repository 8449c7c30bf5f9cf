"""The summary that every measured figure is reported in."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel


class Summary(BaseModel):
    """`n` values were measured and `lost` more never came back. With none, figures are null."""

    n: int
    lost: int = 0
    min: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None
    samples: list[float] | None = None

    @classmethod
    def of(cls, samples: Sequence[float], lost: int = 0) -> Self:
        if not samples:
            return cls(n=0, lost=lost, samples=[])
        rounded = [round(sample, 3) for sample in samples]
        # Nearest rank, so that each percentile is a value that was really seen.
        figures = np.percentile(rounded, [0, 50, 95, 99, 100], method="inverted_cdf").tolist()
        named = dict(zip(("min", "p50", "p95", "p99", "max"), figures, strict=True))
        return cls(n=len(samples), lost=lost, samples=rounded, **named)
