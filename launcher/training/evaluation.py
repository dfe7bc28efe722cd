"""Evaluation counts every sample exactly once, however the ranks divide them."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.errors import Failure, Refusal
from launcher.base.nested import map_tensors, tensors_in
from launcher.data.loader import load
from launcher.data.sources import LocalBatch, MicroBatch, Source
from launcher.model.objective import named_means
from launcher.recipe import defines
from launcher.training.control import agree, fillers
from launcher.training.learner import Learner
from launcher.training.means import Means


class Evaluation:
    """Runs the recipe's `loss`, `predict` and `score` over its held-out data."""

    def __init__(self, learner: Learner, source: Source, workers: int) -> None:
        self.learner = learner
        self.source = source
        self.workers = workers
        self.scores = defines(learner.recipe, "score")
        if self.scores and not defines(learner.recipe, "predict"):
            raise Refusal("the recipe has score() but no predict() to feed it.")

    def __call__(self, should_stop: Callable[[], bool]) -> dict[str, float] | None:
        """The metrics, the same on all ranks; or None, if a rank was asked to stop meanwhile."""
        learner, recipe, world = self.learner, self.learner.recipe, self.learner.world
        means, predictions = Means(), []
        batches = load(
            self.source,
            self.source.start,
            epochs=1,
            first_step=None,
            workers=self.workers,
            pin=learner.hardware.pins_memory,
        )
        with closing(batches), self._evaluating():
            while True:
                mine, size, start, _ = next(batches, LocalBatch([], 0, 0, {}))
                agreed = agree(world, mine, size, stop=should_stop())
                if agreed.stop:
                    return None
                if not size:
                    break
                for micro in [*mine, *fillers(world, mine, agreed)]:
                    offset = start + micro.offset
                    result = learner.infer(recipe.loss, micro, offset)
                    if micro.weight:
                        means.add(named_means(result), micro.weight)
                    if self.scores:
                        result = learner.infer(recipe.predict, micro, offset)
                        if micro.samples:
                            predictions.append((offset, _on_host(result, micro)))
        metrics = {"loss": math.nan, **means.across(world.data)}
        if self.scores:
            metrics |= self._score(predictions)
        return {f"eval_{name}": value for name, value in metrics.items()}

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        learner = self.learner
        modes: list[tuple[nn.Module, bool]] = [(m, m.training) for m in learner.model.modules()]
        buffers = learner.buffers.snapshot()
        learner.strategy.settle()
        learner.model.eval()
        yield
        for module, training in modes:
            module.training = training
        learner.strategy.settle()
        learner.buffers.restore(buffers)

    def _score(self, mine: list[tuple[int, Any]]) -> dict[str, float]:
        world = self.learner.world
        everyone = [part for parts in world.data.gather(mine) for part in parts]
        scores: dict[str, float] = {}
        if world.rank == 0:
            parts = [part for _, part in sorted(everyone, key=lambda part: part[0])]
            columns = zip(*map(tensors_in, parts), strict=True)
            joined = map_tensors(lambda _: _concatenate(next(columns)), parts[0])
            scores = {k: float(v) for k, v in self.learner.recipe.score(joined).items()}
        return world.broadcast(scores)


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
