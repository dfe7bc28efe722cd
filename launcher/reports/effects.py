"""The charts of report.html that show the result against each setting that a study varies."""

import math
from typing import Any

from launcher.reports.comparison import Comparison
from launcher.reports.curves import LOG_AXIS_RATIO, Chart
from launcher.reports.ranking import latest_mean


def effect_charts(comparison: Comparison) -> list[Chart]:
    """A chart for each setting, with a point for each run or group that has a result."""
    if not (metric := comparison.ranking.metric):
        return []
    points: list[dict[str, Any]] = []
    settings = []
    for number, group in enumerate(comparison.groups):
        if (value := latest_mean(group, metric)) is not None:
            point = {"y": value, "spread": group.statistic(metric).std or 0, "note": group.note}
            is_best = number == comparison.ranking.winner
            points.append(point | {"label": comparison.labels[number], "best": is_best})
            settings.append(group.settings)
    charts = []
    for key in settings[0]:
        texts = [each[key] for each in settings]
        if len(set(texts)) > 1:
            numbers = None if key == "precision" else _as_numbers(texts)
            chart = {"name": key, "metric": metric, "x": numbers or texts, "points": points}
            logs = {"logX": _spans_much(numbers), "logY": _spans_much([p["y"] for p in points])}
            charts.append(chart | logs)
    return charts


def _as_numbers(texts: list[str]) -> list[float] | None:
    try:
        numbers = list(map(float, texts))
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) else None


def _spans_much(values: list[float] | None) -> bool:
    return bool(values and min(values) > 0 and max(values) >= LOG_AXIS_RATIO * min(values))
