"""Run the real `TrainStep` as rank 0 on fake tensors, and measure its memory and FLOPs."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

from torch import Tensor
from torch.nn import functional

from launcher.base.nested import flat_tensors
from launcher.callback import Callback
from launcher.data.sources import MicroBatch
from launcher.distributed.world import World
from launcher.estimation.inputs import TraceInputs
from launcher.estimation.tracker import MemoryTracker
from launcher.model.buffers import BufferSnapshot
from launcher.model.dropout import attention_without_dropout
from launcher.optim.ema import MovingAverage
from launcher.optim.phase import Phase
from launcher.records.plan import Plan
from launcher.running import context, set_position
from launcher.strategies import Strategy
from launcher.training.accumulation import PassPlanner
from launcher.training.checks import StepChecks
from launcher.training.metrics.flops import FlopsCounter
from launcher.training.recovery import Recovery
from launcher.training.results import StepResult
from launcher.training.rollouts import with_result
from launcher.training.runner import Position
from launcher.training.step import TrainStep
from launcher.training.sync import GlobalBatchInfo
from launcher.worker.callbacks import framework_callbacks
from launcher.worker.preparation import prepare_runner


class MemoryTrace(NamedTuple):
    """One rank's step. Memory is in bytes by category: each one's maximum, and at the peak."""

    most: dict[str, int]
    at_peak: dict[str, int]
    flops: float  # of one pass, on average over the steps
    guesses: list[str]  # where the recipe branched on the value of a fake tensor


def trace(
    plan: Plan, inputs: TraceInputs, strategy: Strategy, world: World, on_gpu: bool
) -> MemoryTrace:
    """Run two steps: the first creates the optimizer's state, and the second is measured."""
    tracker = MemoryTracker()
    plan = plan.with_values({"train.compile": False})
    inputs.use_fake_weights(plan.settings.seed)
    context.is_estimate = True
    with ExitStack() as stack:
        if on_gpu:  # dropout costs a GPU's attention no memory, but the CPU's keeps every score
            name = "scaled_dot_product_attention"
            stack.enter_context(patch.object(functional, name, attention_without_dropout))
        stack.enter_context(tracker.tracing())
        runner, phases = prepare_runner(plan, inputs.recipe, strategy, world)
        runner.inspector.runs_full_checks = runner.needs_proof = False
        stack.enter_context(_labelling_gradients(strategy, tracker))
        callbacks = list(framework_callbacks(runner, phases).values())
        set_position(0, 0)
        for callback in callbacks:
            callback.on_train_start()
        ema = None
        if plan.train.ema is not None:
            shapes = runner.layout.trainable_shapes()
            ema = MovingAverage(strategy, shapes, runner.buffers, plan.train)
            ema.start(None)
        step = TrainStep(
            runner=runner,
            phases=[replace(phase, every=1) for phase in phases],  # the worst case runs them all
            schedulers=[],
            ema=ema,
            recipe_after_step=lambda: None,  # `formulas.with_after_step` counts its weights
            reduce_metrics=lambda *_: None,
            planner=PassPlanner(runner, split_check=None),
            recovery=Recovery(runner),
            checks=_NoChecks(runner, phases),
        )

        _run_step(step, callbacks, inputs, passes=1)
        gc.collect()
        tracker.restart()
        tracker.guesses.clear()
        runner.flops = FlopsCounter(is_due=lambda: True)
        # A third pass would need no more memory than the second.
        micro = _run_step(step, callbacks, inputs, passes=min(2, inputs.workload.passes))
        per_item = sum(runner.flops.per_item([phase.name]) / phase.every for phase in phases)

        states = [list(each.state.values()) for phase in phases for each in phase.optimizers]
        collections = ema.collections(0).values() if ema else ()
        averages = [shard.storage for each in collections for shard in each.shards]
        tracker.label([*flat_tensors(states), *averages], "optimizer")
        tracker.label([*strategy.parameters.values(), *runner.model.buffers()], "weights")
        tracker.label(runner.frozen.tensors(), "frozen")
        flops = per_item * micro.weight * runner.updates_per_step
        return MemoryTrace(*tracker.peaks(), flops, list(dict.fromkeys(tracker.guesses)))


def _run_step(
    step: TrainStep, callbacks: list[Callback], inputs: TraceInputs, passes: int
) -> MicroBatch:
    """Run a step on `passes` copies of the largest micro-batch. Returns what the loss has got."""
    runner, micro = step.runner, inputs.workload.largest
    if rollout := runner.rollout:
        with runner.evaluation_mode([], is_saved=True):
            result = runner.infer(rollout.method, micro, Position(runner.step + 1), is_first=False)
        micro = with_result(runner.recipe, rollout, micro, result)
    total = passes * runner.world.data.size
    counts = {name: count * total for name, count in (micro.counts or {}).items()}
    micros = [micro._replace(offset=number * micro.samples) for number in range(passes)]
    set_position(runner.step + 1, 0)
    for callback in callbacks:
        callback.on_step_start()
    step(micros, GlobalBatchInfo(micro.weight * total, micro.samples * total, counts, passes))
    return micro


class _NoChecks(StepChecks):
    """Turns off the step's checks, which read tensor values that fake tensors do not have."""

    def before_step(self, due: Sequence[Phase]) -> None: ...

    def after_updates(
        self, result: StepResult, batch: GlobalBatchInfo, buffers_before: BufferSnapshot
    ) -> None: ...


@contextmanager
def _labelling_gradients(strategy: Strategy, tracker: MemoryTracker) -> Iterator[None]:
    """After each backward pass, count the memory of every `.grad` as gradients."""
    backward = strategy.backward

    def labelled(loss: Tensor, last: bool) -> None:
        backward(loss, last)
        gradients = (parameter.grad for parameter in strategy.parameters.values())
        tracker.label((each for each in gradients if each is not None), "gradients")

    with patch.object(strategy, "backward", labelled):
        yield
