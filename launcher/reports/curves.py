"""Turn metrics into the charts of report.html: one for each metric, with a curve for each run."""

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


def charts_of(runs: Iterable[Iterable[Row]], count: int) -> list[Chart]:
    """Build the charts of `count` runs. Each is downsampled as it is read, to bound the memory."""
    most = min(_MAX_POINTS, max(_MIN_POINTS, _POINTS_PER_CHART // count))
    lines: dict[tuple[str, str], list[Any]] = defaultdict(list)
    crosses: dict[str, list[Any]] = defaultdict(list)
    first: dict[str, Curve] = {}
    for run, rows in enumerate(runs):
        curves, skipped = _curves(rows)
        for name, curve in curves.items():
            lines[_section(name), name].append(_line(run, curve, most))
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


def _line(run: int, curve: Curve, most: int) -> dict[str, Any]:
    steps = thin(curve, most)
    return {"run": run, "x": steps, "y": [float(f"{curve[step]:.7g}") for step in steps]}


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
    spans_much = min(values) > 0 and max(values) >= 30 * min(values)
    return spans_much and name.endswith(("loss", "grad_norm", "loss_scale"))
