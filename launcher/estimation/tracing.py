"""Two of the launcher's own steps on the first rank, with tensors that have no values."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

from torch import Tensor
from torch.nn import functional

from launcher.base.nested import flat_tensors
from launcher.distributed.world import World
from launcher.estimation.subject import Subject
from launcher.estimation.tracker import MemoryTracker
from launcher.lightning.evaluator import host_for
from launcher.model.dropout import attention_without_dropout
from launcher.model.flops import FlopCounterMode
from launcher.optim.ema import MovingAverage
from launcher.optim.phase import Phase
from launcher.runs.plan import Plan
from launcher.strategies import Strategy
from launcher.training.checkpointing.emergency import EmergencyCheckpoint
from launcher.training.framework import FrameworkRecipe
from launcher.training.runner import ModelRunner
from launcher.training.sync import GlobalBatchInfo
from launcher.training.update import Update
from launcher.worker.preparation import prepare_runner


class MemoryTrace(NamedTuple):
    """What one rank did in a step. Memory is in bytes, by part."""

    most: dict[str, int]
    at_peak: dict[str, int]
    flops: float  # of one pass, on average over the steps
    guesses: list[str]


def trace(
    plan: Plan, subject: Subject, strategy: Strategy, world: World, on_gpu: bool
) -> MemoryTrace:
    """The first step makes the optimizer's state, and the second is measured."""
    tracker, recipe = MemoryTracker(), subject.recipe
    plan = plan.with_values({"train.compile": False})
    subject.build_without_values()
    with ExitStack() as stack:
        if on_gpu:  # whose attention needs no more for dropout, where the CPU's keeps every score
            name = "scaled_dot_product_attention"
            stack.enter_context(patch.object(functional, name, attention_without_dropout))
        stack.enter_context(tracker.tracing())
        runner, phases = prepare_runner(plan, recipe, strategy, world)
        runner.inspector.runs_full_checks = runner.needs_proof = False
        stack.enter_context(_labelling_gradients(strategy, tracker))
        if isinstance(recipe, FrameworkRecipe):
            recipe.attach(host_for(runner, phases))
            recipe.begin(0, {})
        average = MovingAverage(runner, plan.train.ema or 0.0)
        if plan.train.ema is not None:
            average.start(None)

        _step(plan, subject, runner, phases, passes=1)
        gc.collect()
        tracker.restart()
        tracker.guesses.clear()
        flops = _step(plan, subject, runner, phases, passes=min(2, subject.workload.passes))

        states = [list(each.state.values()) for phase in phases for each in phase.optimizers]
        averages = [shard.storage for shard in average.collection().shards]
        tracker.label([*flat_tensors(states), *averages], "optimizer")
        tracker.label([*strategy.parameters.values(), *runner.model.buffers()], "weights")
        return MemoryTrace(*tracker.peaks(), flops, list(dict.fromkeys(tracker.guesses)))


def _step(
    plan: Plan, subject: Subject, runner: ModelRunner, phases: list[Phase], passes: int
) -> float:
    """Returns the FLOPs of a pass. A third pass would need no more memory than the second."""
    micro, recipe = subject.workload.largest, subject.recipe
    total = passes * runner.world.data.size
    counts = {name: count * total for name, count in (micro.counts or {}).items()}
    batch_info = GlobalBatchInfo(
        micro.weight * total, passes, 0, False, False, False, micro.samples * total, counts
    )
    micros = [micro._replace(offset=number * micro.samples) for number in range(passes)]
    emergency, flops = EmergencyCheckpoint(runner, lambda *_: None, lambda: False), 0.0
    recipe.step += 1
    if isinstance(recipe, FrameworkRecipe):
        recipe.before_step()
    for phase in phases:
        counter = FlopCounterMode()
        with counter:
            Update(runner, phase, plan.train, emergency)(
                micros, batch_info, runner.buffers.snapshot()
            )
        flops += counter.total / passes / phase.every
    return flops


@contextmanager
def _labelling_gradients(strategy: Strategy, tracker: MemoryTracker) -> Iterator[None]:
    backward = strategy.backward

    def labelled(loss: Tensor, last: bool) -> None:
        backward(loss, last)
        gradients = (parameter.grad for parameter in strategy.parameters.values())
        tracker.label((each for each in gradients if each is not None), "gradients")

    with patch.object(strategy, "backward", labelled):
        yield
