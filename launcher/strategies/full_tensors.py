"""Find a parameter's shards by name, and gather them into the full tensor, under any strategy."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from launcher.distributed.shard import Shard
from launcher.strategies import Strategy


def by_name(shards: Iterable[Shard]) -> dict[str, list[Shard]]:
    found = defaultdict(list)
    for shard in shards:
        found[shard.name].append(shard)
    return found


def copies_by_name(strategy: Strategy) -> dict[str, list[Shard]]:
    """All that this rank holds of each parameter: its masters, and any working copies."""
    return by_name((*strategy.shards(), *strategy.working_shards()))


def gather_full_tensor(shards: Sequence[Shard], shape: list[int], strategy: Strategy) -> Tensor:
    """All-gather one tensor from this rank's `shards` of it. All ranks must call it.

    It must be sharded as the master weights are.
    """
    world, (replica, replicas) = strategy.world, strategy.replica()
    dtype = shards[0].storage.dtype if shards else torch.float32
    whole, is_replicated = (
        torch.zeros(shape, dtype=dtype, device=world.device),
        replicas == world.size,
    )
    for shard in shards if replica == 0 or is_replicated else ():
        whole.view(-1)[shard.start : shard.start + shard.size] = shard.values
    whole = whole if is_replicated else world.union(whole)
    return shards[0].order.undo(whole) if shards and shards[0].order else whole
