"""Rank a study's runs or groups, and say whether the first has won by more than chance."""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from launcher.records.roles import decides_training
from launcher.reports.groups import Group

# The least leads that count, as shares of the value. The first is the last digit that tables show.
# Between runs that differ only in their execution, rounding errors grow to the second.
_LEAST_LEAD, _LEAST_LEAD_BY_EXECUTION = 1e-4, 1e-2


@dataclass(frozen=True)
class Ranking:
    """Groups by their numbers, from best to worst. Those that have not completed come last."""

    metric: str | None  # None if no run has one to go by
    order: list[int]
    doubt: str | None  # why the first is not called the best

    @property
    def winner(self) -> int | None:
        return self.order[0] if self.metric and self.order[1:] and not self.doubt else None


def rank(groups: list[Group], decides: Callable[[str], bool] = decides_training) -> Ranking:
    """Go by `train.monitor` of the exported weights, or else by the training loss."""
    started = (r for group in groups for r in group.members.values() if r.started)
    objectives = Counter((record.monitor, record.monitor_mode) for record in started)
    monitor, mode = max(objectives, key=objectives.__getitem__, default=("", "min"))
    for metric, sign in ((monitor, 1 if mode == "min" else -1), ("loss", 1)):
        costs = [math.inf if (v := latest_mean(g, metric)) is None else sign * v for g in groups]
        if min(costs) < math.inf:
            keys = [
                (c == math.inf, not g.is_complete, c) for c, g in zip(costs, groups, strict=True)
            ]
            order = sorted(range(len(groups)), key=keys.__getitem__)
            if len(objectives) > 1:
                return Ranking(metric, order, "the runs differ in train.monitor or its direction")
            return Ranking(
                metric, order, _doubt([(groups[n], costs[n]) for n in order], metric, decides)
            )
    return Ranking(None, list(range(len(groups))), None)


def latest_mean(group: Group, metric: str) -> float | None:
    """The group's mean. Until one of its runs has completed, that of their latest values."""
    if group.completed:
        return group.statistic(metric).mean
    values = [record.outcome.get(metric) for record in group.members.values()]
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _doubt(
    ranked: list[tuple[Group, float]], metric: str, decides: Callable[[str], bool]
) -> str | None:
    (leader, best), *others = ranked
    if not leader.is_complete:
        return "it has not completed"
    if any(record.is_active for group, _ in others for record in group.members.values()):
        return "others have yet to end"
    # A group of one run is taken to vary as much as the typical other one.
    stds = [group.statistic(metric).std for group, _ in ranked]
    typical = statistics.median([std for std in stds if std is not None] or [0.0])
    own, *spreads = (typical if std is None else std for std in stds)
    for (rival, cost), spread in zip(others, spreads, strict=True):
        if not rival.completed or cost == math.inf:
            continue
        lead = cost - best
        if lead < 0:
            return "another setting is better in the seeds that have completed"
        if lead <= own + spread and own + spread:
            return "its lead is within the spread"
        keys = (key for key, value in leader.settings.items() if rival.settings[key] != value)
        least = _LEAST_LEAD if any(map(decides, keys)) else _LEAST_LEAD_BY_EXECUTION
        if lead <= least * max(abs(best), abs(cost)):
            return "its lead is no more than rounding"
    return None
