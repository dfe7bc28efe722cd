"""A line chart as an SVG file, for the manual."""

import math
from html import escape
from typing import NamedTuple

Point = tuple[float, float]

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")
_WIDTH, _HEIGHT = 520, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 18, 10, 38
_STYLE = """
svg { fill: none; stroke-width: 1.6; stroke-linejoin: round; }
text { fill: black; font-size: 11px; opacity: .75; }
.grid { stroke: #8883; stroke-width: 1; }
"""


class Series(NamedTuple):
    label: str
    points: list[Point]


class _Axis:
    """Maps values to pixels between `start` and `end`."""

    def __init__(self, values: list[float], start: float, end: float) -> None:
        self.start, self.end, self.low, self.high = start, end, min(values), max(values)

    def __call__(self, value: float) -> float:
        fraction = (value - self.low) / (self.high - self.low)
        return round(self.start + fraction * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        rough = (self.high - self.low) / 6
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough)
        return [n * step for n in range(math.ceil(self.low / step), int(self.high / step) + 1)]


def picture(curves: list[Series]) -> str:
    points = [point for curve in curves for point in curve.points]
    x = _Axis([0, *(x for x, _ in points)], _LEFT, _WIDTH - _RIGHT)
    y = _Axis([y for _, y in points], _HEIGHT - _BOTTOM - 6, _TOP + 6)
    parts = [f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}" text-anchor="middle">step</text>']
    for tick in y.ticks():
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:g}</text>')
    for tick in x.ticks():
        place = f'x="{x(tick)}" y="{_HEIGHT - _BOTTOM + 15}"'
        parts.append(f'<text {place} text-anchor="middle">{tick:g}</text>')
    for number, (label, own) in enumerate(curves):
        stroke, line = f'stroke="{_COLOURS[number]}"', " ".join(f"{x(a)},{y(b)}" for a, b in own)
        parts.append(f'<polyline {stroke} points="{line}"/>')
        parts.append(f'<path {stroke} d="M330 {30 + 16 * number}h28"/>')
        parts.append(f'<text x="364" y="{34 + 16 * number}">{escape(label)}</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="720" '
        f'font-family="sans-serif"><style>{_STYLE}</style>'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>\n'
    )
