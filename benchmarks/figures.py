"""Print medians and ratios with their spread."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launcher.reports.table import Row, as_text

_UNITS = {"s": 1.0, "ms": 1e-3, "MB": 1e6, "tokens/s": 1.0, "steps/s": 1.0, "steps": 1.0}


class Ratio(NamedTuple):
    of: str
    to: str
    target: float | None = None  # the most that it may be
    least: float | None = None


def show(
    title: str, unit: str, samples: Mapping[str, Sequence[float]], ratios: Sequence[Ratio]
) -> None:
    """Ratios are taken round by round, between figures that were measured moments apart."""
    print(f"\n{title}\n{'=' * len(title)}")
    figures = [
        {"who": name, unit: _spread([value / _UNITS[unit] for value in values])}
        for name, values in samples.items()
    ]
    verdicts: list[Row] = []
    for of, to, target, least in ratios:
        values = [a / b for a, b in zip(samples[of], samples[to], strict=True)]
        row = {"of": of, "to": to, "ratio": _spread(values)}
        if bounds := " to ".join(f"{bound:g}" for bound in (least, target) if bound):
            met = (least or 0) <= statistics.median(values) <= (target or math.inf)
            row |= {"target": bounds, "verdict": "met" if met else "MISSED"}
        verdicts.append(row)
    print(f"{as_text(figures)}\n\n{as_text(verdicts)}", flush=True)


def _spread(values: Sequence[float]) -> str:
    if len(values) == 1:
        return _number(values[0])
    if not all(map(math.isfinite, values)):  # which have no quartiles
        return f"{_number(statistics.median(values))} of {', '.join(map(_number, values))}"
    low, median, high = map(_number, statistics.quantiles(values, n=4, method="inclusive"))
    return f"{median} [{low}, {high}]"


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
