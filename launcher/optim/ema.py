"""`train.ema`: an exponential moving average of the weights, sharded like the master weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from launcher.base.notices import notice
from launcher.checkpoints.reader import Reader
from launcher.distributed.shard import Shard
from launcher.distributed.state import Collection
from launcher.distributed.torch_internals.tensors import foreach_lerp_
from launcher.inspection.writes import WeightBackup
from launcher.model.buffers import Buffers
from launcher.records.settings import TrainSettings
from launcher.running import context
from launcher.strategies import Strategy
from launcher.strategies.full_tensors import by_name, copies_by_name, gather_full_tensor

KEY, BUFFERS_KEY = "ema", "ema_buffers"


class MovingAverage:
    """An fp32 average of the trainable parameters, and with `train.ema_buffers` of the buffers.

    `TrainStep` updates it after each step that was not skipped, and the evaluator swaps it into the
    model.
    """

    def __init__(
        self,
        strategy: Strategy,
        shapes: dict[str, list[int]],
        buffers: Buffers,
        settings: TrainSettings,
    ) -> None:
        """`shapes` has the unsharded shape of each trainable parameter."""
        assert settings.ema is not None
        self._strategy, self._shapes, self._model_buffers = strategy, shapes, buffers
        self._settings, self._decay = settings, settings.ema
        self.replaces_weights = settings.ema_only  # in evaluations and in the results
        self._shards: list[Shard] = []
        self._buffers: dict[str, Tensor] = {}

    def _masters(self) -> list[Shard]:
        return [shard for shard in self._strategy.shards() if shard.name in self._shapes]

    def _live_buffers(self) -> dict[str, Tensor]:
        buffers = self._model_buffers.persistent() if self._settings.ema_buffers else {}
        return {name: each for name, each in buffers.items() if each.is_floating_point()}

    def start(self, reader: Reader | None) -> None:
        """Initialise the average from the current weights, or from a checkpoint's average."""
        self._shards = [
            shard.with_values(shard.values.to(torch.float32, copy=True))
            for shard in self._masters()
        ]
        self._buffers = {n: b.to(torch.float32, copy=True) for n, b in self._live_buffers().items()}
        if reader and not reader.keys(KEY):
            notice("the checkpoint has no average, so train.ema starts from its weights.")
        elif reader:
            for shard in self._shards:
                reader.fill(shard, f"{KEY}/{shard.name}")
            for name, average in self._buffers.items():
                if (key := f"{BUFFERS_KEY}/{name}") in reader.tensors:
                    average.copy_(reader.read(key))

    def update(self, step: int) -> None:
        """Up to `train.ema_start`, the average is a copy of the weights."""
        share = 1.0 if step <= self._settings.ema_start else 1 - self._decay
        live = self._live_buffers()
        averages = [*(shard.storage for shard in self._shards), *self._buffers.values()]
        latest = [*(shard.values for shard in self._masters()), *(live[n] for n in self._buffers)]
        if all(each.dtype == torch.float32 for each in latest):
            foreach_lerp_(averages, latest, share)
            return
        for average, each in zip(averages, latest, strict=True):  # one fp32 copy at a time
            average.lerp_(each.float(), share)

    def collections(self, rank: int) -> dict[str, Collection]:
        """What a checkpoint holds of it."""
        weights = {KEY: Collection(self._shards, self._shapes, self._strategy.replica())}
        if not self._buffers:
            return weights
        return weights | {BUFFERS_KEY: Collection.whole(self._buffers if rank == 0 else {})}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Temporarily replace the model's weights with the average. All ranks must call it."""
        strategy = self._strategy
        backup, averages = WeightBackup(strategy), by_name(self._shards)
        strategy.settle()
        backup.keep(self._shapes)
        copies = copies_by_name(strategy)
        buffers = self._model_buffers.snapshot() if self._buffers else None
        context.is_ema = True
        try:
            for name, buffer in self._live_buffers().items():
                buffer.copy_(self._buffers.get(name, buffer))
            for name, shape in self._shapes.items():
                whole = gather_full_tensor(averages[name], shape, strategy)
                for shard in copies[name]:
                    shard.copy_from(whole)
            yield
        finally:
            context.is_ema = False
            strategy.settle()
            backup.restore()
            if buffers:
                self._model_buffers.restore(buffers)
