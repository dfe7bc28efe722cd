"""Line charts as inline SVG, so that a report needs no script and no network."""

import math
from dataclasses import dataclass, field
from html import escape

Point = tuple[float, float]

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_DASHES = ("none", "6 3", "2 3")
WIDTH, HEIGHT = 520, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 18, 10, 38
CHART_STYLE = """
svg { fill: none; stroke-width: 1.6; stroke-linejoin: round; }
svg text { fill: currentColor; font-size: 11px; opacity: .75; }
.grid { stroke: #8883; stroke-width: 1; }
.skip, circle { stroke-dasharray: none; }
"""


@dataclass
class Series:
    """One run's line in a chart. Its number decides its colour."""

    number: int
    label: str
    points: list[Point] = field(default_factory=list)
    marks: list[Point] = field(default_factory=list)


def stroke(number: int) -> str:
    lap, colour = divmod(number, len(_COLOURS))
    return f'stroke="{_COLOURS[colour]}" stroke-dasharray="{_DASHES[lap % len(_DASHES)]}"'


def thin(points: list[Point], most: int) -> list[Point]:
    """At most about `most` of the points, keeping the highest and lowest of each stretch."""
    if len(points) <= most:
        return points
    length = math.ceil(2 * len(points) / most)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), length):
        stretch = points[start : start + length]
        kept |= {min(stretch, key=lambda p: p[1]), max(stretch, key=lambda p: p[1])}
    return sorted(kept)


class _Axis:
    """Maps values to pixels between `start` and `end`."""

    def __init__(self, values: list[float], start: float, end: float, log: bool = False) -> None:
        self.start, self.end, self.log = start, end, log
        low, high = self._scaled(min(values)), self._scaled(max(values))
        if high - low <= 1e-9 * abs(high):
            margin = 1.0 if log else abs(high) / 10 or 1.0
            low, high = low - margin, high + margin
        self.low, self.high = low, high

    def _scaled(self, value: float) -> float:
        return math.log2(value) if self.log else value

    def __call__(self, value: float) -> float:
        fraction = (self._scaled(value) - self.low) / (self.high - self.low)
        return round(self.start + fraction * (self.end - self.start), 1)

    def ticks(self, whole: bool = False) -> list[float]:
        rough = (self.high - self.low) / 6
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough)
        step = max(step, 1) if whole or self.log else step
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [2.0 ** (count * step) if self.log else count * step for count in counts]


def line_chart(title: str, series: list[Series], log: bool = False) -> str:
    """`log` asks for a logarithmic axis, which is used if the values span enough to need one."""
    values = [y for _, y in _points(series)]
    if not values:
        return ""
    log = log and min(values) > 0 and max(values) >= 8 * min(values)
    caption = escape(title + " (log scale)" * log)
    return (
        f'<figure><figcaption>{caption}</figcaption><svg viewBox="0 0 {WIDTH} {HEIGHT}" '
        f'role="img" aria-label="{caption}">{draw(series, log)}</svg></figure>'
    )


def _points(series: list[Series]) -> list[Point]:
    return [point for line in series for point in (*line.points, *line.marks)]


def draw(series: list[Series], log: bool = False) -> str:
    """The axes and the lines, as the contents of an SVG element."""
    points = _points(series)
    x = _Axis([0, *(x for x, _ in points)], _LEFT, WIDTH - _RIGHT)
    y = _Axis([y for _, y in points], HEIGHT - _BOTTOM - 6, _TOP + 6, log)
    parts = [f'<text x="{WIDTH / 2}" y="{HEIGHT - 4}" text-anchor="middle">step</text>']
    for tick in y.ticks():
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{WIDTH - _RIGHT}"/>')
        parts.append(
            f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{_tick(tick)}</text>'
        )
    for tick in x.ticks(whole=True):
        place = f'x="{x(tick)}" y="{HEIGHT - _BOTTOM + 15}"'
        parts.append(f'<text {place} text-anchor="middle">{_tick(tick)}</text>')
    for line in series:
        parts.append(f"<g {stroke(line.number)}><title>{escape(line.label)}</title>")
        parts.append(f'<polyline points="{" ".join(f"{x(a)},{y(b)}" for a, b in line.points)}"/>')
        if len(line.points) <= 12:
            parts += [f'<circle cx="{x(a)}" cy="{y(b)}" r="2"/>' for a, b in line.points]
        parts += [
            f'<path class="skip" d="M{x(a)} {y(b)}m-4-4l8 8m0-8l-8 8"/>' for a, b in line.marks
        ]
        parts.append("</g>")
    return "".join(parts)


def _tick(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"
