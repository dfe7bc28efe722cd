"""Run a recipe's `@rollout` on each micro-batch, and weigh its results.

Ranks may call the model unequally often in it. Where the weights are sharded, each call would be a
collective, so the weights are gathered once for the whole rollout. If they do not fit, or the
blocks are split, all ranks run every micro-batch together.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from launcher.base.errors import Failure
from launcher.base.memory import is_out_of_memory
from launcher.base.nested import map_tensors
from launcher.base.notices import notice
from launcher.data.sources import LocalBatch, MicroBatch
from launcher.distributed.collective_order import CollectiveMismatch
from launcher.marks import Rollout
from launcher.recipe import Recipe, defines
from launcher.running import context
from launcher.training.full_weights import FullWeights
from launcher.training.recovery import Recovery
from launcher.training.runner import ModelRunner, Position
from launcher.training.sync import ControlFlags, GlobalBatchInfo, StopTraining, sync_batch

_SHARE_OF_FREE_MEMORY = 0.5  # for gathered weights. The rest is for what the rollout needs itself.


def with_result(recipe: Recipe, rollout: Rollout, micro: MicroBatch, result: Any) -> MicroBatch:
    """The micro-batch that a rollout's result makes. It waits for its pass on the host."""
    if result is None:
        raise Failure(f"{rollout.name}() gave None.\nReturn the batch that the loss is to get.")
    micro = micro._replace(batch=_copied_to_host(result))
    return micro.weighed(recipe) if defines(recipe, "weight") else micro


def _copied_to_host(result: Any) -> Any:
    """Also on a CPU, since it may be a view of a weight, or of memory that the next call reuses."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), result)


class Rollouts:
    """All ranks call each method together. Any rank's error raises `StopTraining` on all."""

    def __init__(self, runner: ModelRunner, rollout: Rollout) -> None:
        self._runner, self._rollout = runner, rollout
        self._weights = FullWeights(runner)
        self._is_sharded = "weights" in runner.strategy.capabilities.shards
        self._is_new = True  # until its first call, which has the full checks

    def for_step(self, batch: LocalBatch, recovery: Recovery) -> tuple[LocalBatch, GlobalBatchInfo]:
        runner = self._runner
        restore_recipe = runner.inspector.state.snapshot()
        recovery.arm_between_steps(runner.step, restore_recipe=restore_recipe)
        try:
            with runner.evaluation_mode([], is_saved=False):
                micros, error = self._run(batch, Position(runner.step))
            batch = batch._replace(micro_batches=[micro for micro in micros if micro.weight])
            info = sync_batch(runner.world, batch, ControlFlags(error=error))
        except StopTraining:
            recovery.disarm()
            restore_recipe()
            raise
        recovery.disarm()
        return batch, info

    def for_evaluation(self, batch: LocalBatch) -> tuple[LocalBatch, GlobalBatchInfo]:
        """The model must be in evaluation mode."""
        micros, error = self._run(batch, Position(start=batch.offset))
        batch = batch._replace(micro_batches=micros)
        return batch, sync_batch(self._runner.world, batch, ControlFlags(error=error))

    def _run(self, batch: LocalBatch, at: Position) -> tuple[list[MicroBatch], Exception | None]:
        runner, micros = self._runner, batch.micro_batches
        is_alone = not self._is_sharded or self._gathers()
        results: list[MicroBatch] = []
        error: Exception | None = None
        with (
            runner.uncompiled(),
            self._weights.for_calling() if self._is_sharded and is_alone else nullcontext(),
        ):
            try:
                given = self._alone(micros, at) if is_alone else self._together(micros, at)
                results = [
                    with_result(runner.recipe, self._rollout, micro, result)
                    for micro, result in zip(micros, given, strict=True)
                ]
            except CollectiveMismatch as found:
                if not found.has_failure:
                    error = runner.inspector.explain.collective_mismatch(found)
            except Exception as caught:
                if is_out_of_memory(caught):  # which a smaller micro-batch may cure
                    raise
                error = caught
        self._is_new = False
        return results, error

    def _alone(self, micros: list[MicroBatch], at: Position) -> Iterator[Any]:
        runner = self._runner
        for micro in micros:
            with (
                runner.local_inference(*self._seed(micro, at), is_watched=self._is_new),
                runner.with_sample_seeds(micro, at),
                _as_filler(False),
            ):
                result = self._rollout.method(runner.model, runner.copy_to_device(micro.batch))
            yield result

    def _together(self, micros: list[MicroBatch], at: Position) -> list[Any]:
        runner, data, results = self._runner, self._runner.world.data, []
        method = self._rollout.method
        for rank, theirs in enumerate(data.gather(micros)):
            for micro in theirs:
                with _as_filler(rank != data.rank):
                    result = runner.infer(method, micro, at, self._is_new, self._seed(micro, at))
                results += [_copied_to_host(result)] if rank == data.rank else []
        return results

    def _seed(self, micro: MicroBatch, at: Position) -> tuple[object, ...]:
        return "rollout", at.when, at.start + micro.offset

    def _gathers(self) -> bool:
        runner, world = self._runner, self._runner.world
        if world.data is not world:
            return False
        if (wanted := runner.settings.train.gather_for_rollout) != "auto":
            return wanted
        needed, free = self._weights.gathered_bytes, runner.hardware.free_memory()
        if not (fits := world.all(needed <= _SHARE_OF_FREE_MEMORY * free)):
            notice(
                f"the whole weights, {needed / 1e9:.3g} GB, would take over half of a rank's free "
                f"memory. So every rank runs every batch of {self._rollout.name}(), and gathers "
                "the weights for each call. train.gather_for_rollout=true gathers them once."
            )
        return fits


@contextmanager
def _as_filler(is_filler: bool) -> Iterator[None]:
    context.is_filler = is_filler
    try:
        yield
    finally:
        context.is_filler = False
