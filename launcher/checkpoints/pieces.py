"""What one rank writes of a checkpoint, and how the ranks' parts make up the manifest."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from launcher.base.errors import Failure
from launcher.checkpoints.tensorfile import Entry
from launcher.strategies import Shard
from launcher.training.learner import Learner

# One number for a whole tensor. Only on a parameter that is itself one number is a name needed.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")


@dataclass
class Pieces:
    file: str
    entries: dict[str, Entry] = field(default_factory=dict)
    index: dict[str, dict[str, Any]] = field(default_factory=dict)
    scalars: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, key: str, values: Tensor, shape: list[int], start: int = 0) -> None:
        size = values.numel()
        stored = shape if size == math.prod(shape) else [size]
        self.entries[key] = Entry(values.dtype, stored, lambda: [values])
        self.index[key] = {
            "shape": shape,
            "dtype": str(values.dtype).removeprefix("torch."),
            "pieces": [{"file": self.file, "start": start, "size": size}],
        }


def collect(learner: Learner) -> Pieces:
    """This rank's pieces. They are views of live tensors: nothing is gathered or copied."""
    strategy = learner.strategy
    pieces = Pieces(f"rank-{learner.world.rank:05d}.safetensors")
    for shard in _own(strategy.shards(), *strategy.replica()):
        shape = learner.shapes[shard.name]
        if shard.size or not math.prod(shape):
            pieces.add(f"weights/{shard.name}", shard.values, shape, shard.start)
            _add_state(pieces, shard, shape, strategy.optimizer.state.get(shard.optimizer_key, {}))
    if learner.world.rank == 0:
        for name, buffer in learner.buffers.persistent().items():
            pieces.add(f"buffers/{name}", buffer, list(buffer.shape))
    return pieces


def _own(shards: list[Shard], replica: int, replicas: int) -> list[Shard]:
    """Ranks that hold the same shards divide the writing evenly."""
    loads, own = [0] * replicas, []
    for shard in shards:
        writer = loads.index(min(loads))
        loads[writer] += shard.size
        if writer == replica:
            own.append(shard)
    return own


def _add_state(pieces: Pieces, shard: Shard, shape: list[int], state: dict[str, Any]) -> None:
    for kind, value in state.items():
        key = f"optimizer/{kind}/{shard.name}"
        if value is None:
            continue
        if isinstance(value, int | float | str):
            pieces.scalars.setdefault(shard.name, {})[kind] = {"value": value, "dtype": None}
        elif not isinstance(value, Tensor):
            raise Failure(
                f"the optimizer's state {kind} is a {type(value).__name__}, and a checkpoint "
                "holds only tensors and numbers."
            )
        elif value.ndim == 0 and (shard.storage.ndim or kind in _SCALAR_STATE):
            dtype = str(value.dtype).removeprefix("torch.")
            pieces.scalars.setdefault(shard.name, {})[kind] = {
                "value": value.item(),
                "dtype": dtype,
            }
        elif value.shape == shard.storage.shape:
            pieces.add(key, shard.within(value.contiguous()), shape, shard.start)
        elif list(shard.storage.shape) == shape:  # such as Adafactor's, of a whole parameter
            pieces.add(key, value, list(value.shape))
        else:
            raise Failure(
                f"the optimizer's state {kind} is not elementwise, so its shards cannot be saved.\n"
                "Use strategy=ddp."
            )


def merge(indexes: list[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """All ranks' indexes as one, having checked that it has each element exactly once."""
    tensors: dict[str, dict[str, Any]] = {}
    for index in indexes:
        for key, entry in index.items():
            tensors.setdefault(key, {**entry, "pieces": []})["pieces"] += entry["pieces"]
    for key, entry in tensors.items():
        entry["pieces"].sort(key=lambda piece: piece["start"])
        ends = [0, *(piece["start"] + piece["size"] for piece in entry["pieces"])]
        if ends != [*(piece["start"] for piece in entry["pieces"]), math.prod(entry["shape"])]:
            raise Failure(f"the strategy's shards do not hold each element of {key} exactly once.")
    return tensors
