"""Evaluate a LightningModule through its own validation or test hooks."""

import itertools
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

from launcher.data.loader import load
from launcher.data.sources import MicroBatch, Source
from launcher.framework import FrameworkRecipe, Metrics
from launcher.optim.phase import Phase
from launcher.running import context
from launcher.training.checkpointing.recipe_state import share_changes
from launcher.training.evaluation.evaluator import Evaluator, Write
from launcher.training.evaluation.inference import Inference, Prediction
from launcher.training.evaluation.predictions import on_host
from launcher.training.full_weights import FullWeights
from launcher.training.runner import Position
from launcher.training.sync import StopTraining, on_all_ranks

T = TypeVar("T")


class LightningEvaluator(Evaluator):
    """The module keeps its own metrics, and its hooks may call the model at either end."""

    changes_state = True

    def __post_init__(self) -> None:
        assert isinstance(self.runner.recipe, FrameworkRecipe)
        self._recipe = self.runner.recipe
        self._inference = Inference(self.runner, False, True, self.most_batches)
        self._weights = FullWeights(self.runner)
        self._write: Write | None = None

    def predict(self, write: Write) -> None:
        self._write = write
        self._of_set(self.sets[""], is_saved=True, phases=[])

    def _write_batches(self, predictions: list[Prediction]) -> None:
        """Each has an item for each of its batches: see `Lightning.predict`."""
        for batch in (batch for each in predictions for batch in each.value):
            if self._write and batch["value"] is not None:
                name = "" if batch["loader"] is None else str(batch["loader"])
                self._write(name, [Prediction(0, batch["samples"], batch["value"])])

    def _of_set(self, source: Source, is_saved: bool, phases: Sequence[Phase]) -> Metrics:
        with self.runner.evaluation_mode(phases, is_saved=is_saved):
            if self._recipe.evaluates_alone and self.runner.world.size > 1:
                return self._on_rank_zero(source)
            self._as_pass(self._recipe.before_evaluation)
            take = partial(self._collect, self._write_batches) if self._write else None
            self._inference(source, self.should_stop, take)
            return self._as_pass(self._recipe.after_evaluation)

    def _on_rank_zero(self, source: Source) -> Metrics:
        """One process sees every batch, so any attribute, file or collective is as on one device.

        The other ranks hear from it after each batch, and then get the attributes that it has set.
        """
        world, metrics = self.runner.world, Metrics()
        with self._recipe.evaluating_alone():
            before = self.runner.inspector.state.fingerprints(exact=True)
            with self._weights.on_rank_zero(), closing(self._batches(source, metrics)) as batches:
                while self._advance_rank_zero(batches):
                    pass
            share_changes(self.runner, before)
        return world.broadcast(metrics)

    def _advance_rank_zero(self, batches: Generator[bool, None, None]) -> bool:
        """Have rank 0 run one more batch. Returns, on all ranks, whether there was one."""
        world, has_run, error = self.runner.world, False, None
        try:
            with self.rank_zero_group():
                has_run = world.rank == 0 and next(batches, False)
        except Exception as caught:
            error = caught
        flags = world.gather_table([has_run, error is not None, self.should_stop()])
        has_run, has_failed, must_stop = flags.sum(axis=0)
        if has_failed or must_stop:
            raise StopTraining(error, is_failure=bool(has_failed))
        return bool(has_run)

    def _batches(self, source: Source, metrics: Metrics) -> Generator[bool, None, None]:
        """Yields after each batch, and at its end fills `metrics`."""
        runner, workers = self.runner, self.runner.settings.train.workers
        with runner.local_inference("evaluation", -1):
            self._recipe.before_evaluation()
        pin, context.is_filler = runner.hardware.pins_memory, False
        batches = load(source, source.start, epochs=1, first_step=None, workers=workers, pin=pin)
        with closing(batches):
            for batch in itertools.islice(batches, self.most_batches):
                for micro in batch.micro_batches:
                    given = runner.copy_to_device(micro.batch)
                    with runner.local_inference("evaluation", batch.offset):
                        value = self._recipe.predict(runner.model, given)
                    self._write_batches([Prediction(batch.offset, micro.samples, on_host(value))])
                yield True
        with runner.local_inference("evaluation", -1):
            metrics.update(self._recipe.after_evaluation())

    def _as_pass(self, function: Callable[[], T]) -> T:
        """Call a hook inside the engine's forward pass, where it can call a sharded model."""
        runner, nothing = self.runner, MicroBatch(None, 1.0, 0, 1)
        call = partial(runner.infer, lambda *_: function(), nothing, Position(start=-1), False)
        result: T = on_all_ranks(runner.world, call)
        return result
