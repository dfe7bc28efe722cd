"""An evaluation: each set of held-out data, on the weights and on their average."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from launcher.base.errors import Failure, Refusal
from launcher.data.sources import Source
from launcher.distributed.rank_zero import RankZeroGroup
from launcher.optim.ema import MovingAverage
from launcher.optim.phase import Phase
from launcher.recipe import check_attributes, defines
from launcher.running import context
from launcher.training.evaluation.inference import Inference, Prediction
from launcher.training.evaluation.predictions import join
from launcher.training.runner import ModelRunner
from launcher.training.sync import StopTraining, on_all_ranks

Metrics = dict[str, float]
Write = Callable[[str, list[Prediction]], None]
"""Is given, on rank 0, the name of a held-out set and the next of its predictions."""


@dataclass
class Evaluator:
    """Runs the recipe's `loss`, `predict` and `score` for the `Trainer`, and restores the model.

    `sets` has the held-out data by name. A recipe's only set has the name "".
    """

    runner: ModelRunner
    phases: Sequence[Phase]
    ema: MovingAverage | None
    sets: Mapping[str, Source]
    rank_zero_group: RankZeroGroup
    should_stop: Callable[[], bool]  # whether this rank has had a signal
    most_batches: int | None  # of each set
    changes_state: ClassVar[bool] = False  # whether the training may depend on what it sets

    def __post_init__(self) -> None:
        recipe = self.runner.recipe
        self._scores = defines(recipe, "score")
        check_attributes(recipe, ["score", "predict"] if self._scores else [])
        if self._scores and not defines(recipe, "predict"):
            raise Refusal("the recipe has score() but no predict() to feed it.")
        if not (self._scores or defines(recipe, "loss")):
            raise Refusal(
                "the recipe has eval_data(), and nothing to evaluate with.\n"
                "Give it a loss(), or predict() and score()."
            )
        has_loss = defines(recipe, "loss")
        self._inference = Inference(self.runner, has_loss, self._scores, self.most_batches)

    def __call__(self, *, is_saved: bool) -> Metrics:
        """The metrics, equal on all ranks. Any rank's signal or error raises `StopTraining`."""
        is_replaced = self.ema is not None and self.ema.replaces_weights
        named = [] if is_replaced else self._of_weights(is_saved, self.phases)
        if self.ema:
            with self.ema.swapped_in():
                averaged = self._of_weights(is_saved, phases=[])
            named += [(name if is_replaced else f"ema_{name}", value) for name, value in averaged]
        names = [name for name, _ in named]
        if twice := [name for name in names if names.count(name) > 1]:
            failure = Failure(f"two metrics are called eval_{twice[0]}.\nRename one, or its set.")
            raise StopTraining(failure, is_failure=True)
        return {f"eval_{name}": value for name, value in named}

    def predict(self, write: Write) -> None:
        """Run the recipe's `predict` on all held-out samples, for the command of that name."""
        if not defines(recipe := self.runner.recipe, "predict"):
            raise Refusal(
                f"{type(recipe).__name__} has no predict(model, batch).\nGive it one that returns "
                "tensors or lists with an item for each sample, such as a dictionary of those."
            )
        inference = Inference(self.runner, False, True, None)
        for name, source in self.sets.items():
            context.eval_set = name or None
            with self.runner.evaluation_mode(self.phases, is_saved=True):
                inference(source, self.should_stop, partial(self._collect, partial(write, name)))

    def _collect(self, write: Callable[[list[Prediction]], None], local: list[Prediction]) -> None:
        """Bring one batch's predictions to rank 0, and write them there in their order."""
        world = self.runner.world
        parts = sorted(
            (p for own in world.data.collect(local) for p in own), key=lambda p: p.offset
        )
        on_all_ranks(world, lambda: write(parts) if world.rank == 0 else None)

    def _of_weights(self, is_saved: bool, phases: Sequence[Phase]) -> list[tuple[str, float]]:
        named: list[tuple[str, float]] = []
        for name, source in self.sets.items():
            context.eval_set = name or None
            try:
                metrics = self._of_set(source, is_saved, phases)
            finally:
                context.eval_set, context.is_filler = None, False
            if name and not named and "loss" in metrics:
                named.append(("loss", metrics["loss"]))
            named += [(f"{name}_{key}" if name else key, value) for key, value in metrics.items()]
        return named

    def _of_set(
        self,
        source: Source,
        is_saved: bool,
        phases: Sequence[Phase],
    ) -> Metrics:
        runner = self.runner
        checks_attributes = self._scores and runner.world.size > 1 and self._inference.is_new
        with (
            runner.evaluation_mode(phases, is_saved=is_saved),
            runner.inspector.warnings.on_predictions() if checks_attributes else nullcontext(),
        ):
            means, predictions = self._inference(source, self.should_stop)
        metrics = {"loss": math.nan} if defines(runner.recipe, "loss") else {}
        metrics |= means.across(runner.world.data)
        return metrics | self._score(predictions) if self._scores else metrics

    def _score(self, local: list[Prediction]) -> Metrics:
        world = self.runner.world
        parts = [part for each in world.data.collect(local) for part in each]
        scores, failure = None, None
        if world.rank == 0:
            try:
                _, samples, values = zip(*sorted(parts, key=lambda part: part.offset), strict=True)
                joined = join(values, samples)
                with self.rank_zero_group():
                    scores = {k: float(v) for k, v in self.runner.recipe.score(joined).items()}
            except Exception as error:
                failure = error
        if (scores := world.broadcast(scores)) is None:
            raise StopTraining(failure, is_failure=True)
        return scores
