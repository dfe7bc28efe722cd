"""An evaluation: each set of held-out data, on the weights and on their average."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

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
from launcher.training.sync import StopTraining

Metrics = dict[str, float]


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
        named = self._of_weights(is_saved, self.phases)
        if self.ema:
            with self.ema.swapped_in():
                averaged = self._of_weights(is_saved, phases=[])
            named += [(f"ema_{name}", value) for name, value in averaged]
        names = [name for name, _ in named]
        if twice := [name for name in names if names.count(name) > 1]:
            failure = Failure(f"two metrics are called eval_{twice[0]}.\nRename one, or its set.")
            raise StopTraining(failure, is_failure=True)
        return {f"eval_{name}": value for name, value in named}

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
