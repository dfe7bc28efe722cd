"""What the ranks agree on before a batch, and the one small message by which they do."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from launcher.base.errors import Failure
from launcher.base.nested import map_tensors
from launcher.data.order import Split
from launcher.data.sources import LocalBatch, MicroBatch
from launcher.distributed.world import World

_FAIL = 2  # in the message, where 1 is a wish to stop


class GlobalBatchInfo(NamedTuple):
    """What all ranks know of a step before they run it. The counts are over the data axis."""

    weight: float  # of the whole global batch
    passes: int  # how many forward passes each rank runs
    source_rank: int  # the first rank that has as many micro-batches
    has_idle_rank: bool
    save: bool
    compare: bool  # whether a rank has written to its weights, or has news of its buffers
    samples: int  # of the whole global batch
    counts: Mapping[str, float]  # of that too, if the recipe's `weight` has one for each mean

    def is_split(self, data: World) -> bool:
        """Whether the batch is more than one pass of one rank."""
        return self.passes * data.size > 1


class StopTraining(Exception):
    """All ranks raise this together, between two steps, so that they can still save.

    `error` is what went wrong on this rank, if anything did.
    """

    def __init__(self, error: Exception | None, is_failure: bool) -> None:
        self.is_failure = is_failure  # whether any rank has an error
        self.error = error


def next_batch(batches: Iterator[LocalBatch]) -> tuple[LocalBatch, Exception | None]:
    """The next batch, which is empty past the end, and any error in loading it."""
    empty = LocalBatch([], 0, 0, {})
    try:
        return next(batches, empty), None
    except Exception as error:
        return empty, error
    except SystemExit as error:
        return empty, Failure(f"the data set has called sys.exit({error.code!r}).")


def sync_batch(
    world: World,
    batch: LocalBatch,
    *,
    stop: bool,
    error: Exception | None,
    save: bool = False,
    compare: bool = False,
) -> GlobalBatchInfo:
    """Any one rank's wish becomes that of all. A wish to stop, or an error, raises `StopTraining`."""
    weight, count = sum(micro.weight for micro in batch.micro_batches), len(batch.micro_batches)
    stop, counts = _FAIL if error else stop, _total(micro.counts for micro in batch.micro_batches)
    if world.size == 1 and not stop:
        return GlobalBatchInfo(weight, count, 0, not count, save, compare, batch.size, counts)
    table = world.gather_table(
        [weight, count, batch.size, batch.checksum, stop, save, compare, len(counts)]
    )
    _, _, sizes, checksums, stops, saves, compares, named = table.T
    if stops.any():
        raise StopTraining(error, _FAIL in stops)
    if (sizes != sizes[0]).any():
        raise _unlike_streams("ended on some ranks and not on others")
    if (checksums[checksums > 0] != checksums.max()).any():
        raise _unlike_streams("gives each rank a different stream")
    weights, passes = (table if world.data is world else table[world.data.members]).T[:2]
    return GlobalBatchInfo(
        weight=float(weights.sum(dtype=float)),
        passes=int(passes.max()),
        source_rank=int(passes.argmax()),
        has_idle_rank=not passes.all(),
        save=bool(saves.any()),
        compare=bool(compares.any()),
        samples=batch.size,
        counts=_total(world.data.gather(counts)) if named.any() else {},
    )


def local_batch_info(split: Split, samples: int) -> GlobalBatchInfo:
    """What `sync_batch` would give for a batch whose samples count alike, if no rank has a wish."""
    first, last = (replace(split, rank=r).micro_batches(samples) for r in (0, split.ranks - 1))
    return GlobalBatchInfo(samples, len(first), 0, not last, False, False, samples, {})


def _total(counts: Iterable[Mapping[str, float] | None]) -> dict[str, float]:
    total: dict[str, float] = {}
    for each in filter(None, counts):
        for name, count in each.items():
            total[name] = total.get(name, 0.0) + count
    return total


def _unlike_streams(found: str) -> StopTraining:
    failure = Failure(
        f"the data set {found}, so samples would be lost or repeated.\nIt must give every "
        "rank the same, whole stream: the launcher does the splitting. Do not split it by "
        "rank, and shuffle only with the global generators, which are seeded."
    )
    return StopTraining(failure, is_failure=True)


def filler_micro_batches(
    world: World, mine: list[MicroBatch], batch_info: GlobalBatchInfo, extra: int = 0
) -> list[MicroBatch]:
    """Micro-batches of weight 0 for the passes that this rank has no data for, and `extra` more.

    Sharded engines hang unless all ranks run equally many passes. A filler is a copy of a real
    micro-batch of this step, so it is valid, and it uses no parameter that the step does not.
    """
    count = batch_info.passes - len(mine) + extra
    original = mine[0] if mine else None
    if batch_info.has_idle_rank:
        original = world.data.broadcast(original, batch_info.source_rank)
    if not count:
        return []
    assert original is not None
    return [
        original._replace(
            batch=map_tensors(lambda t: t.clone(), original.batch), weight=0.0, samples=0
        )
        for _ in range(count)
    ]
