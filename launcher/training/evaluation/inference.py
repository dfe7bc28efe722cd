"""Go through held-out data, counting every sample exactly once, however the ranks divide them."""

import itertools
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from launcher.base.errors import Failure
from launcher.base.notices import collecting, notice
from launcher.data.loader import load
from launcher.data.sources import LocalBatch, MicroBatch, Source
from launcher.distributed.collective_order import CollectiveMismatch
from launcher.gathering import answering
from launcher.model.objective import NamedMeans
from launcher.running import context
from launcher.training.evaluation.predictions import Ambiguous, join, on_host
from launcher.training.exact_means import Denominators, Loss
from launcher.training.gather import COLLECTED, GatherCache, GatherCacheMiss
from launcher.training.metrics.accumulator import MetricAccumulator
from launcher.training.rollouts import Rollouts
from launcher.training.runner import ModelRunner, Position
from launcher.training.split_check import SplitCheck
from launcher.training.sync import (
    ControlFlags,
    GlobalBatchInfo,
    filler_micro_batches,
    next_batch,
    sync_batch,
)


class Prediction(NamedTuple):
    """What `predict` gave for one micro-batch."""

    offset: int  # of its first sample, in the data set
    samples: int
    value: Any


class Inference:
    """Calls the recipe's `loss`, its `predict` or both, on each of this rank's samples."""

    def __init__(
        self, runner: ModelRunner, has_loss: bool, predicts: bool, most_batches: int | None
    ) -> None:
        self._runner, self._predicts, self._most_batches = runner, predicts, most_batches
        self._has_loss = has_loss
        self._rollouts = runner.rollout and Rollouts(runner, runner.rollout)
        self._gathers = False  # whether the loss has been seen to need the whole batch's rows
        self._tried: set[tuple[object, ...]] = set()  # the code that has had a watched pass
        self._checks: dict[Source, SplitCheck] = {}
        self._uneven: set[str] = set()  # those in which the ranks call the model differently

    @property
    def is_new(self) -> bool:
        return not self._tried

    def __call__(
        self,
        source: Source,
        should_stop: Callable[[], bool],
        take: Callable[[list[Prediction]], None] | None = None,
    ) -> tuple[MetricAccumulator, list[Prediction]]:
        """All ranks call `take` after each batch, with their predictions, which are then let go."""
        runner, means, failure = self._runner, MetricAccumulator(), None
        predictions: list[Prediction] = []
        if self._has_loss and source not in self._checks:
            self._checks[source] = SplitCheck(runner, source)
        check = self._checks.get(source)
        batches = load(
            source,
            source.start,
            epochs=1,
            first_step=None,
            workers=runner.settings.train.workers,
            pin=runner.hardware.pins_memory,
        )
        with closing(batches):
            wanted = itertools.islice(batches, self._most_batches)
            while True:
                batch, error = next_batch(wanted)
                flags = ControlFlags(stop=should_stop(), error=failure or error)
                batch_info = sync_batch(runner.world, batch, flags)
                if take:
                    take(predictions)
                    predictions = []
                if not batch.size:
                    return means, predictions
                if self._rollouts:
                    batch, batch_info = self._rollouts.for_evaluation(batch)
                try:
                    try:
                        self._batch(batch, batch_info, check, means, predictions)
                    except GatherCacheMiss:
                        self._gathers = True
                        self._batch(batch, batch_info, check, means, predictions)
                except CollectiveMismatch:
                    pass  # another rank has failed, and says so in the next message
                except Exception as caught:
                    failure = caught

    def _batch(
        self,
        batch: LocalBatch,
        batch_info: GlobalBatchInfo,
        check: SplitCheck | None,
        means: MetricAccumulator,
        predictions: list[Prediction],
    ) -> None:
        world = self._runner.world
        micros = [
            *batch.micro_batches,
            *filler_micro_batches(world, batch.micro_batches, batch_info),
        ]
        if self._runner.needs_proof:
            recipe = self._runner.recipe
            self._runner.prove(recipe.loss if self._has_loss else recipe.predict, micros[0])
        if check:
            check.offer(batch.samples)
            for micro, own in zip(
                micros, self._losses(batch, micros, batch_info, check), strict=True
            ):
                means.add(own, micro)
        for micro in micros if self._predicts else ():
            value = self._run("predict", self._predict, batch.offset, micro)
            if micro.samples:
                predictions.append(Prediction(batch.offset + micro.offset, micro.samples, value))
        if batch.offset == 0 and predictions:  # so that a fault shows before all is predicted
            with collecting([]), suppress(Ambiguous):
                join([predictions[0].value], [predictions[0].samples])

    def _losses(
        self,
        batch: LocalBatch,
        micros: list[MicroBatch],
        batch_info: GlobalBatchInfo,
        check: SplitCheck,
    ) -> list[NamedMeans]:
        """Each micro-batch's means. Where torch's own are over uneven counts, it runs twice."""
        data, own = self._runner.world.data, self._runner.recipe.loss
        rows = GatherCache(data, batch.size, is_one_pass=len(micros) == data.size == 1)

        def run(micro: MicroBatch, wrap: Callable[[Loss, MicroBatch], Loss] | None = None) -> Any:
            def call(micro: MicroBatch, model: nn.Module, batch: Any) -> Any:
                return rows.call(partial(wrap(own, micro) if wrap else own, model, batch), micro, 1)

            return self._run("loss", call, batch.offset, micro)

        if self._gathers:
            rows.collect(micros, run)
        known = check.before_evaluation(own) if batch_info.is_split(data) else None
        if self._gathers or not (known and known.is_on):
            return list(map(run, micros))
        denominators = Denominators(known, data, batch_info.weight)
        try:
            results = [run(micro, denominators.counting) for micro in micros]
        finally:  # the other ranks wait for the counts, whatever has happened here
            parts = denominators.exchange()
        known.find_loops(parts)
        if known.are_in_proportion(parts):
            return results
        return [run(micro, denominators.rescaling) for micro in micros]

    def _predict(self, micro: MicroBatch, model: nn.Module, batch: Any) -> Any:
        with answering(_refuse_gather):
            value = self._runner.recipe.predict(model, batch)
        return on_host(value) if micro.samples else None

    def _run(self, name: str, method: Callable[..., Any], start: int, micro: MicroBatch) -> Any:
        """This rank's result of `loss` or `predict`. All ranks must call it together."""
        result = self._run_on_all_ranks(name, method, start, micro)
        if name == "predict":
            return result
        is_counted = micro.weight and result is not COLLECTED
        return self._runner.means_of(result, micro, name) if is_counted else NamedMeans()

    def _run_on_all_ranks(
        self, name: str, method: Callable[..., Any], start: int, local: MicroBatch
    ) -> Any:
        runner, data = self._runner, self._runner.world.data
        is_first = (code := (name, context.eval_set, context.is_ema)) not in self._tried
        self._tried.add(code)

        def infer(micro: MicroBatch, is_local: bool = True) -> Any:
            context.is_filler = not (is_local and micro.samples)
            return runner.infer(partial(method, micro), micro, Position(start=start), is_first)

        try:
            if name not in self._uneven:
                return infer(local)
        except CollectiveMismatch as found:
            if found.has_failure:
                raise
            if name == "loss" and self._gathers:
                raise runner.inspector.explain.collective_mismatch(found) from None
            self._uneven.add(name)
            notice(
                f"in evaluation, {name}() calls the model differently from rank to rank, as "
                "generation does. The weights are sharded, so every rank runs every batch of it, "
                f"which takes {data.size} times as long."
            )
        try:
            return [infer(m, rank == data.rank) for rank, m in enumerate(data.gather(local))][
                data.rank
            ]
        except CollectiveMismatch as found:
            raise (
                found if found.has_failure else runner.inspector.explain.collective_mismatch(found)
            ) from None


def _refuse_gather(rows: tuple[Any, ...]) -> tuple[Any, ...]:
    raise Failure("predict() calls gather().\nGive the rows as they are: score() gets them all.")
