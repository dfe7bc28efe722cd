"""`train.ema`: an exponential moving average of the weights, sharded like the master weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from launcher.base.notices import notice
from launcher.checkpoints.reader import Reader
from launcher.distributed.shard import Shard
from launcher.distributed.state import Collection
from launcher.distributed.torch_internals import foreach_lerp_
from launcher.inspection.writes import WeightBackup
from launcher.running import context
from launcher.strategies import Strategy
from launcher.strategies.full_tensors import by_name, copies_by_name, gather_full_tensor

KEY = "ema"


class MovingAverage:
    """An fp32 average of the trainable parameters. Frozen ones and buffers are not averaged.

    `TrainStep` updates it after each step that was not skipped, and the evaluator swaps it into the
    model.
    """

    def __init__(self, strategy: Strategy, shapes: dict[str, list[int]], decay: float) -> None:
        """`shapes` has the unsharded shape of each trainable parameter."""
        self._strategy, self._shapes, self._decay = strategy, shapes, decay
        self._shards: list[Shard] = []

    def _masters(self) -> list[Shard]:
        return [shard for shard in self._strategy.shards() if shard.name in self._shapes]

    def start(self, reader: Reader | None) -> None:
        """Initialise the average from the current weights, or from a checkpoint's average."""
        self._shards = [
            shard.with_values(shard.values.to(torch.float32, copy=True))
            for shard in self._masters()
        ]
        if reader and not reader.keys(KEY):
            notice("the checkpoint has no average, so train.ema starts from its weights.")
        elif reader:
            for shard in self._shards:
                reader.fill(shard, f"{KEY}/{shard.name}")

    def update(self) -> None:
        averages = [shard.storage for shard in self._shards]
        masters = [shard.values for shard in self._masters()]
        if all(master.dtype == torch.float32 for master in masters):
            foreach_lerp_(averages, masters, 1 - self._decay)
            return
        for average, master in zip(averages, masters, strict=True):  # one fp32 copy at a time
            average.lerp_(master.float(), 1 - self._decay)

    def collection(self) -> Collection:
        return Collection(self._shards, self._shapes, self._strategy.replica())

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Temporarily replace the model's weights with the average. All ranks must call it."""
        strategy = self._strategy
        backup, averages = WeightBackup(strategy), by_name(self._shards)
        strategy.settle()
        backup.keep(self._shapes)
        copies = copies_by_name(strategy)
        context.is_ema = True
        try:
            for name, shape in self._shapes.items():
                whole = gather_full_tensor(averages[name], shape, strategy)
                for shard in copies[name]:
                    shard.copy_from(whole)
            yield
        finally:
            context.is_ema = False
            strategy.settle()
            backup.restore()
