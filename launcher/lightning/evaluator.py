"""The loop's side of training a `FrameworkRecipe`."""

import itertools
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

from launcher.data.loader import load
from launcher.data.sources import MicroBatch, Source
from launcher.distributed.world import World
from launcher.optim.phase import Phase
from launcher.running import context
from launcher.training.checkpointing.recipe_state import share_changes
from launcher.training.evaluation.evaluator import Evaluator, Metrics
from launcher.training.evaluation.inference import Inference
from launcher.training.framework import FrameworkRecipe, Host
from launcher.training.full_weights import FullWeights
from launcher.training.runner import ModelRunner
from launcher.training.sync import StopTraining

T = TypeVar("T")


def host_for(runner: ModelRunner, phases: Sequence[Phase]) -> Host:
    weights = FullWeights(runner)

    def with_weights(name: str, function: Callable[[], None]) -> None:
        weights.run(name, lambda: _together(runner.world, function), set(runner.layout.shapes))

    optimizers = [optimizer for phase in phases for optimizer in phase.optimizers]
    shards_weights = "weights" in runner.strategy.capabilities.shards
    return Host(runner.world.data, optimizers, shards_weights, with_weights)


def _together(world: World, function: Callable[[], T]) -> T:
    """An error on any rank halts them all, so that the finished steps can be saved."""
    results, error = [], None
    try:
        results.append(function())
    except Exception as caught:
        error = caught
    if any(world.gather(error is not None)):
        raise StopTraining(error, is_failure=True)
    return results[0]


class LightningEvaluator(Evaluator):
    """The guest keeps its own accounts, and may call the model as it opens and closes them."""

    def __post_init__(self) -> None:
        self._inference = Inference(self.runner, False, True, self.most_batches)
        self._weights = FullWeights(self.runner)

    def _of_set(
        self,
        source: Source,
        should_stop: Callable[[], bool],
        is_saved: bool,
        phases: Sequence[Phase],
    ) -> Metrics:
        guest = self.runner.recipe
        assert isinstance(guest, FrameworkRecipe)
        with self._leaving_no_trace(is_saved, phases):
            if guest.evaluates_alone and self.runner.world.size > 1:
                return self._on_rank_zero(guest, source, should_stop)
            self._as_pass(guest.before_evaluation)
            self._inference(source, should_stop)
            return self._as_pass(guest.after_evaluation)

    def _on_rank_zero(
        self, guest: FrameworkRecipe, source: Source, should_stop: Callable[[], bool]
    ) -> Metrics:
        """One process sees every batch, so any attribute, file or collective is as on one device.

        The other ranks hear from it after each batch, and then get the attributes that it has set.
        """
        world, state, metrics = self.runner.world, self.runner.inspector.state, Metrics()
        with guest.evaluating_alone():
            before = state.fingerprints()
            with (
                self._weights.on_rank_zero(),
                closing(self._passes(guest, source, metrics)) as passes,
            ):
                while True:
                    goes_on, error = False, None
                    try:
                        with self.rank_zero_group():
                            goes_on = world.rank == 0 and next(passes, False)
                    except Exception as caught:
                        error = caught
                    flags = world.gather_table([goes_on, error is not None, should_stop()])
                    goes_on, has_failed, stops = flags.sum(axis=0)
                    if has_failed or stops:
                        raise StopTraining(error, is_failure=bool(has_failed))
                    if not goes_on:
                        break
            share_changes(self.runner, before)
        return world.broadcast(metrics)

    def _passes(
        self, guest: FrameworkRecipe, source: Source, metrics: Metrics
    ) -> Generator[bool, None, None]:
        """Yields after each batch, and at its end fills `metrics`."""
        runner, workers = self.runner, self.runner.settings.train.workers
        runner.infer_alone(guest.before_evaluation, -1)
        pin, context.is_filler = runner.hardware.pins_memory, False
        batches = load(source, source.start, epochs=1, first_step=None, workers=workers, pin=pin)
        with closing(batches):
            for batch in itertools.islice(batches, self.most_batches):
                for micro in batch.micro_batches:
                    given = runner.own_copy(micro.batch)
                    runner.infer_alone(partial(guest.predict, runner.model, given), batch.offset)
                yield True
        metrics.update(runner.infer_alone(guest.after_evaluation, -1))

    def _as_pass(self, function: Callable[[], T]) -> T:
        runner, nothing = self.runner, MicroBatch(None, 1.0, 0, 1)
        result: T = _together(
            runner.world, lambda: runner.infer(lambda *_: function(), nothing, -1, is_first=False)
        )
        return result
