"""Evaluation counts every sample exactly once, however the ranks divide them."""

import itertools
import math
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.errors import Failure, Refusal
from launcher.base.nested import map_tensors, tensors_in
from launcher.base.notices import notice
from launcher.data.loader import load
from launcher.data.sources import MicroBatch, Source
from launcher.distributed.lockstep import OutOfStep
from launcher.distributed.solo import Solo
from launcher.model.objective import named_means
from launcher.recipe import defines
from launcher.training.averaging import evaluation_weights
from launcher.training.control import Halt, agree, fillers, next_batch
from launcher.training.learner import Learner
from launcher.training.means import Means
from launcher.training.phase import Phase
from launcher.training.recipes import check_attributes


class Evaluation:
    """Runs the recipe's `loss`, `predict` and `score` over its held-out data."""

    def __init__(
        self, learner: Learner, phase: Phase, source: Source, solo: Solo, most_batches: int | None
    ) -> None:
        self.most_batches = most_batches
        self.learner = learner
        self.phase = phase
        self.source = source
        self.solo = solo
        self.scores = defines(learner.recipe, "score")
        check_attributes(learner.recipe, ["score", "predict"] if self.scores else [])
        if self.scores and not defines(learner.recipe, "predict"):
            raise Refusal("the recipe has score() but no predict() to feed it.")
        self._tried: set[str] = set()  # the methods that have had their first, watched pass
        self._uneven: set[str] = set()  # those in which the ranks call the model differently

    def __call__(self, should_stop: Callable[[], bool], *, is_saved: bool) -> dict[str, float]:
        """The metrics, the same on all ranks. A stop or an error on any rank raises `Halt`."""
        learner, world = self.learner, self.learner.world
        is_doubtful = self.scores and world.size > 1 and not self._tried
        with (
            learner.inspector.evaluating(is_saved=is_saved),
            evaluation_weights(self.phase, learner.inspector.keep),
            learner.inspector.remarks.on_predictions() if is_doubtful else nullcontext(),
        ):
            means, predictions = self._passes(should_stop)
        metrics = {"loss": math.nan, **means.across(world.data)}
        if self.scores:
            metrics |= self._score(predictions)
        return {f"eval_{name}": value for name, value in metrics.items()}

    def _passes(self, should_stop: Callable[[], bool]) -> tuple[Means, list[tuple[int, Any]]]:
        learner, world = self.learner, self.learner.world
        means, failure = Means(), None
        predictions: list[tuple[int, Any]] = []
        batches = load(
            self.source,
            self.source.start,
            epochs=1,
            first_step=None,
            workers=learner.settings.train.workers,
            pin=learner.hardware.pins_memory,
        )
        with closing(batches):
            wanted = itertools.islice(batches, self.most_batches)
            while True:
                batch, error = next_batch(wanted)
                agreed = agree(world, batch, stop=should_stop(), error=failure or error)
                if not batch.size:
                    return means, predictions
                try:
                    for micro in [
                        *batch.micro_batches,
                        *fillers(world, batch.micro_batches, agreed),
                    ]:
                        offset = batch.offset + micro.offset
                        means.add(self._run("loss", micro, offset), micro.weight)
                        rows = self._run("predict", micro, offset) if self.scores else None
                        predictions += [(offset, rows)] * bool(self.scores and micro.samples)
                except OutOfStep:
                    pass  # another rank has failed, and says so in the next message
                except Exception as caught:
                    failure = caught

    def _run(self, name: str, micro: MicroBatch, offset: int) -> Any:
        """This rank's result of `loss` or `predict`. All ranks must call it together."""
        learner, data = self.learner, self.learner.world.data
        is_first = name not in self._tried
        self._tried.add(name)
        infer = partial(self._infer, name, is_first)
        try:
            if name not in self._uneven:
                return infer(micro, offset)
        except OutOfStep as found:
            if found.has_failure:
                raise
            self._uneven.add(name)
            notice(
                f"in evaluation, {name}() calls the model differently from rank to rank, as "
                "generation does. The weights are sharded, so every rank runs every batch of it, "
                f"which takes {data.size} times as long."
            )
        try:
            return [infer(*each) for each in data.gather((micro, offset))][data.rank]
        except OutOfStep as found:
            raise (
                found if found.has_failure else learner.inspector.explain.out_of_step(found)
            ) from None

    def _infer(self, name: str, is_first: bool, micro: MicroBatch, offset: int) -> Any:
        def method(model: nn.Module, batch: Any) -> Any:
            result = getattr(self.learner.recipe, name)(model, batch)
            if name == "predict":
                return _on_host(result, micro) if micro.samples else None
            return named_means(result) if micro.weight else {}

        result = self.learner.infer(method, micro, offset, is_first)
        return self.learner.inspector.whole_means(result) if name == "loss" and result else result

    def _score(self, mine: list[tuple[int, Any]]) -> dict[str, float]:
        world = self.learner.world
        everyone = [part for parts in world.data.gather(mine) for part in parts]
        scores, failure = None, None
        if world.rank == 0:
            try:
                parts = [part for _, part in sorted(everyone, key=lambda part: part[0])]
                columns = zip(*map(tensors_in, parts), strict=True)
                joined = map_tensors(lambda _: _concatenate(next(columns)), parts[0])
                with self.solo():
                    scores = {k: float(v) for k, v in self.learner.recipe.score(joined).items()}
            except Exception as error:
                failure = error
        if (scores := world.broadcast(scores)) is None:
            raise Halt(failure, is_failure=True)
        return scores


def _on_host(prediction: Any, micro: MicroBatch) -> Any:
    def take(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (micro.samples,):
            raise Failure(
                f"the recipe's predict() gave shape {list(tensor.shape)} for {micro.samples} "
                "samples.\nEach tensor must have one row per sample."
            )
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.to("cpu", torch.float32 if is_half else None, copy=True)

    def refuse(item: Any) -> None:
        raise Failure(
            f"the recipe's predict() gave a {type(item).__name__}: it may give only tensors."
        )

    return map_tensors(take, prediction, refuse)


def _concatenate(tensors: tuple[Tensor, ...]) -> Tensor:
    if len({tensor.shape[1:] for tensor in tensors}) > 1:
        raise Failure("the recipe's predict() gave rows of different shapes.\nPad them to one.")
    return torch.cat(tensors)
