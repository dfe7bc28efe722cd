"""The one small message that the ranks exchange before each step."""

from typing import NamedTuple

from launcher.base.errors import Failure
from launcher.base.nested import map_tensors
from launcher.data.sources import MicroBatch
from launcher.distributed.world import World


class Agreement(NamedTuple):
    """What all ranks know of a step before they run it. The counts are over the data axis."""

    weight: float  # of the whole global batch
    passes: int  # how many forward passes each rank runs
    busiest: int  # the first rank that has as many micro-batches
    someone_idle: bool
    stop: bool
    save: bool


def agree(
    world: World, mine: list[MicroBatch], size: int, *, stop: bool, save: bool = False
) -> Agreement:
    """A wish to stop or to save on any one rank becomes that of all."""
    weight = sum(micro.weight for micro in mine)
    if world.size == 1:
        return Agreement(weight, len(mine), 0, not mine, stop, save)
    table = world.gather_numbers([weight, len(mine), size, stop, save])
    *_, stops, saves = zip(*table, strict=True)
    weights, counts, sizes, *_ = zip(*(table[rank] for rank in world.data.members), strict=True)
    if len(set(sizes)) > 1:
        raise Failure(
            "the data set ended on some ranks and not on others.\nIt must give every rank the "
            "same, whole stream: the launcher does the splitting."
        )
    passes = max(counts)
    return Agreement(
        sum(weights), int(passes), counts.index(passes), 0 in counts, any(stops), any(saves)
    )


def fillers(
    world: World, mine: list[MicroBatch], agreed: Agreement, extra: int = 0
) -> list[MicroBatch]:
    """Micro-batches of weight 0 for the passes that this rank has no data for, and `extra` more.

    Sharded engines hang unless all ranks run equally many passes. A filler is a copy of a real
    micro-batch of this step, so it is valid, and it uses no parameter that the step does not.
    """
    count = agreed.passes - len(mine) + extra
    original = mine[0] if mine else None
    if agreed.someone_idle:
        original = world.data.broadcast(original, agreed.busiest)
    if not count:
        return []
    assert original is not None
    return [
        original._replace(
            batch=map_tensors(lambda t: t.clone(), original.batch), weight=0.0, samples=0
        )
        for _ in range(count)
    ]
