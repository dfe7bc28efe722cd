"""Turn metrics into the charts of report.html, with a curve for each run or group of seeds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from launcher.records.metrics import Row

Curve = dict[int, float]  # by step
Chart = dict[str, Any]  # as report.js reads it

EVALUATION, TRAINING, DISTANCE, SPEED = SECTIONS = (
    "Evaluation",
    "Training",
    "Distance from the first run",
    "Speed and memory",
)
_SPEED_METRICS = ("samples_per_s", "items_per_s", "tflops", "mfu", "data_wait", "peak_memory")
_NOTES = {
    "grad_norm": "before clipping",
    "loss_scale": "a cross is a skipped step",
    "data_wait": "as a share of the time",
    "peak_memory": "bytes on rank 0",
}
_POINTS_PER_CHART, _MIN_POINTS, _MAX_POINTS = 12_000, 100, 1000
LOG_AXIS_RATIO = 30  # of the largest value to the smallest, from which an axis is logarithmic


def charts_of(groups: Iterable[Iterable[Iterable[Row]]], count: int) -> list[Chart]:
    """Build the charts of `count` groups, each of which gives the rows of its runs.

    A group is downsampled as soon as it is read, to bound the memory.
    """
    most = min(_MAX_POINTS, max(_MIN_POINTS, _POINTS_PER_CHART // count))
    lines: dict[tuple[str, str], list[Any]] = defaultdict(list)
    crosses: dict[str, list[Any]] = defaultdict(list)
    first: dict[str, Curve] = {}
    for run, members in enumerate(groups):
        read = [each for each in map(_curves, members) if each[0]]
        curves, spreads = _averaged([curves for curves, _ in read])
        skipped = read[0][1] if len(read) == 1 else {}
        for name, curve in curves.items():
            lines[_section(name), name].append(_line(run, curve, most, spreads.get(name)))
            # Runs are not expected to agree in speed, loss scale or learning rate.
            is_comparable = _section(name) != SPEED and not name.endswith(("loss_scale", "lr"))
            if is_comparable and (other := first.get(name)):
                distance = {step: curve[step] - other[step] for step in curve if step in other}
                lines[DISTANCE, name] += [_line(run, distance, most)] * bool(distance)
        for name, curve in skipped.items():
            crosses[name].append(_line(run, curve, most))
        first = first or curves
    charts = [
        {
            "section": section,
            "name": name,
            "note": _NOTES.get(name, "") if section != DISTANCE else "minus the first run's",
            "log": section == TRAINING and _needs_log_axis(name, series),
            "lines": series,
            "crosses": crosses[name] if section == TRAINING else [],
        }
        for (section, name), series in lines.items()
        if series
    ]
    return sorted(
        charts, key=lambda c: [SECTIONS.index(s) for s in (c["section"], _section(c["name"]))]
    )


def _section(name: str) -> str:
    return EVALUATION if name.startswith("eval_") else SPEED if name in _SPEED_METRICS else TRAINING


def _curves(rows: Iterable[Row]) -> tuple[dict[str, Curve], dict[str, Curve]]:
    """A run's metrics, and its loss scales at the steps that were skipped."""
    curves: dict[str, Curve] = defaultdict(dict)
    skipped: dict[str, Curve] = defaultdict(dict)
    for row in rows:
        for name, value in row.items():
            if type(value) in (int, float) and name != "step" and math.isfinite(value):
                curves[name][row["step"]] = value
            elif value is True and (scale := name.replace("skipped", "loss_scale")) in row:
                skipped[scale][row["step"]] = row[scale]
    return curves, skipped


def _averaged(runs: list[dict[str, Curve]]) -> tuple[dict[str, Curve], dict[str, Curve]]:
    """Each metric's mean and standard deviation, at the steps that all the runs have logged."""
    if len(runs) < 2:
        return runs[0] if runs else {}, {}
    means: dict[str, Curve] = defaultdict(dict)
    spreads: dict[str, Curve] = defaultdict(dict)
    for name, curve in runs[0].items():
        for step in set(curve).intersection(*(run.get(name, ()) for run in runs)):
            values = [run[name][step] for run in runs]
            means[name][step] = mean = sum(values) / len(values)
            deviation = math.hypot(*(value - mean for value in values))
            spreads[name][step] = deviation / math.sqrt(len(values) - 1)
    return means, spreads


def _line(run: int, curve: Curve, most: int, spread: Curve | None = None) -> dict[str, Any]:
    steps = thin(curve, most)
    line = {"run": run, "x": steps, "y": [float(f"{curve[step]:.7g}") for step in steps]}
    return line | ({"spread": [float(f"{spread[step]:.4g}") for step in steps]} if spread else {})


def thin(curve: Curve, most: int) -> list[int]:
    """Downsample to about `most` steps, keeping the minimum and maximum of each bucket."""
    steps = sorted(curve)
    if len(steps) <= most:
        return steps
    length, kept = math.ceil(2 * len(steps) / most), {steps[0], steps[-1]}
    for start in range(0, len(steps), length):
        bucket = steps[start : start + length]
        kept |= {min(bucket, key=curve.__getitem__), max(bucket, key=curve.__getitem__)}
    return sorted(kept)


def _needs_log_axis(name: str, lines: Sequence[dict[str, Any]]) -> bool:
    values = [value for line in lines for value in line["y"]]
    spans_much = min(values) > 0 and max(values) >= LOG_AXIS_RATIO * min(values)
    return spans_much and name.endswith(("loss", "grad_norm", "loss_scale"))
