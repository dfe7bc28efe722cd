"""Find overrides that make a run fit in memory. Every suggestion is itself estimated first."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from launcher.base.errors import Refusal
from launcher.estimation.estimate import Estimate, Estimator
from launcher.records.micro_batch_search import MicroBatchSearch
from launcher.records.plan import Plan

_MAX_DOUBLINGS = 8


class Suggestion(NamedTuple):
    """A suggestion that `estimate` prints: overrides to add, and the estimate with them."""

    overrides: list[str]
    estimate: Estimate


def suggestions(
    estimator: Estimator, plan_with: Callable[[list[str]], Plan], memory: int
) -> Iterator[Suggestion]:
    """Yield suggestions, least intrusive first. None of them changes the training's result."""
    for overrides in _candidate_overrides(plan_with([])):
        try:
            if way := largest_that_fits(estimator, plan_with, overrides, memory):
                yield way
        except Refusal:
            continue


def largest_that_fits(
    estimator: Estimator, plan_with: Callable[[list[str]], Plan], overrides: list[str], memory: int
) -> Suggestion | None:
    """Add to `overrides` the micro-batch size that `train.micro_batch_size=auto` would find."""

    def attempt(size: int) -> Suggestion | None:
        sized = [*overrides, f"train.micro_batch_size={size}"]
        estimate = estimator(plan_with(sized))
        return Suggestion(sized, estimate) if estimate.fits(memory) is not False else None

    plan = plan_with(overrides)
    if estimator.memory_lower_bound(plan) > memory or not (best := attempt(1)):
        return None
    search = MicroBatchSearch(-(-estimator.batch_size // plan.data_ranks), fits=1)
    while not search.has_converged:
        way = attempt(search.size)
        best, search = way or best, search.after_fit() if way else search.after_failure()
    return best


def _candidate_overrides(plan: Plan) -> Iterator[list[str]]:
    setting = plan.train.activation_checkpointing
    recompute = [] if setting == 1 else ["train.activation_checkpointing=true"]
    shard = [] if plan.choices["strategy"] == "fsdp" else ["strategy=fsdp"]
    yield []
    if shard and plan.world_size > 1:
        yield shard
    if not setting:
        yield ["train.activation_checkpointing=selective"]
    if recompute:
        yield recompute
    if shard and recompute and plan.world_size > 1:
        yield shard + recompute
    key, count = ("nodes", plan.nodes) if plan.nodes > 1 else ("devices", plan.devices)
    for _ in range(_MAX_DOUBLINGS):
        count *= 2
        layout = [f"hardware.{key}={count}"]
        if key == "devices" and count > 8:  # more than a node usually has
            layout = ["hardware.devices=8", f"hardware.nodes={-(-count // 8)}"]
        yield shard + recompute + layout
