"""The rules of `hydra.sweeper.pruner`, and the files through which a search's trials compare.

Each trial decides for itself, at its evaluations. So it takes no step too many, however short it
is, and needs neither Optuna nor the command that runs the search. The rules are those of Optuna's
`SuccessiveHalvingPruner` and `MedianPruner`, with the evaluation as the unit.
"""

import json
import math
import statistics
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from launcher.base.files import read_bytes, write_json
from launcher.records.folder import RunFolder
from launcher.records.plan import Pruning
from launcher.records.settings import TrainSettings

Costs = list[float]
"""A trial's `TrainSettings.cost` at each evaluation so far: lower is better, and may be inf."""

FEWEST_FOR_MEDIAN = 3  # other trials
FOLLOWS_LEADER = "its trial's first seed was pruned"


def first_verdict(pruning: Pruning, steps_between: int, last_step: int) -> int:
    """The first evaluation at which a trial is judged. By default it leaves room for two rungs.

    Earlier ones would mostly tell which trial has the highest rate and the shortest warm-up.
    """
    two_rungs = pruning.reduction_factor**2
    return pruning.min_evaluations or max(1, round(last_step / two_rungs / steps_between))


def why_pruned(pruning: Pruning, rung: int, own: Costs, others: Iterable[Costs]) -> str | None:
    """Why a trial is to end at its latest evaluation, or None. `others` is read only if needed.

    `rung` is its `first_verdict`.
    """
    count, factor = len(own), pruning.reduction_factor
    while pruning.rule == "asha" and rung < count:
        rung *= factor
    if count < rung:
        return None
    cost = own[-1] if pruning.rule == "asha" else min(own)
    if cost == math.inf:
        return "is not finite"
    rivals = [
        each[count - 1] for each in others if each[count - 1 :] and each[count - 1] < math.inf
    ]
    if pruning.rule == "median":
        is_poor = len(rivals) >= FEWEST_FOR_MEDIAN and cost > statistics.median(rivals)
        return f"is worse than the median of {len(rivals)} other trials" if is_poor else None
    place, field = 1 + sum(rival < cost for rival in rivals), len(rivals) + 1
    return f"is in place {place} of {field}" if place > max(1, field // factor) else None


def publish_costs(run: RunFolder, settings: TrainSettings, costs: Costs) -> None:
    finite = [cost if cost < math.inf else None for cost in costs]
    write_json(_costs_file(run), {_objective(settings): finite})


def published_costs(run: RunFolder, settings: TrainSettings) -> Costs:
    """Empty for a trial that has had no evaluation yet, or that went by another metric."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        costs = json.loads(read_bytes(_costs_file(run)))[_objective(settings)]
        return [math.inf if cost is None else float(cost) for cost in costs]
    return []


def _objective(settings: TrainSettings) -> str:
    return f"{settings.direction} {settings.monitor}"


def _costs_file(run: RunFolder) -> Path:
    return run.private / "costs.json"
