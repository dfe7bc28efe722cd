"""Synchronise the ranks before a batch: its totals, and whether any rank must stop or save."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from torch import Tensor

from launcher.base.errors import Failure
from launcher.base.nested import map_tensors
from launcher.data.order import Split
from launcher.data.sources import LocalBatch, MicroBatch
from launcher.distributed.world import World

T = TypeVar("T")


class ControlFlags(NamedTuple):
    """What one rank may need all ranks to do before the next batch."""

    stop: bool = False  # it has had a signal
    error: Exception | None = None
    save_is_overdue: bool = False  # by its clock and `checkpoint.every_minutes`
    compare: bool = False  # it has written to its weights or registered a buffer
    has_requests: bool = False  # its recipe has called `context.stop` or `context.save`


class GlobalBatchInfo(NamedTuple):
    """What every rank knows of a global batch before it runs it. Totals are over the data axis."""

    weight: float  # the sum of the micro-batches' weights; by default, of their samples
    samples: int
    counts: Mapping[str, float]  # the totals, if the recipe's `weight` has one for each mean
    passes: int  # how many forward passes each rank runs: the most micro-batches that any has
    source_rank: int = 0  # the first rank with that many, whose buffers the others take
    has_idle_rank: bool = False  # whether a rank has no micro-batch at all
    save_is_overdue: bool = False  # these three are true if so in any rank's `ControlFlags`
    compare: bool = False
    has_requests: bool = False

    def is_split(self, data: World) -> bool:
        """Whether the batch is more than one pass of one rank."""
        return self.passes * data.size > 1


class StopTraining(Exception):
    """Raised on all ranks together, between two steps, so that they can still save a checkpoint."""

    def __init__(self, error: Exception | None, is_failure: bool) -> None:
        self.is_failure = is_failure  # whether any rank has an error
        self.error = error  # this rank's own

    def raise_own_error(self) -> None:
        if self.error:
            raise self.error from self.error.__cause__


def next_batch(batches: Iterator[LocalBatch]) -> tuple[LocalBatch, Exception | None]:
    """The next batch, which is empty past the end, and any error in loading it."""
    empty = LocalBatch([], 0, 0, {})
    try:
        return next(batches, empty), None
    except Exception as error:
        return empty, error
    except SystemExit as error:
        return empty, Failure(f"the data set has called sys.exit({error.code!r}).")


def sync_batch(world: World, batch: LocalBatch, flags: ControlFlags) -> GlobalBatchInfo:
    """All-gather the ranks' totals and flags, over gloo, so that no host waits for its device.

    Raises `StopTraining` on all ranks if any has had a signal or an error.
    """
    micros = batch.micro_batches
    weight, count = sum([micro.weight for micro in micros]), len(micros)
    counts = _total([micro.counts for micro in micros])
    shared = (flags.save_is_overdue, flags.compare, flags.has_requests)
    if world.size == 1 and not (flags.stop or flags.error):
        return GlobalBatchInfo(weight, batch.size, counts, count, 0, not count, *shared)
    raised = (flags.stop, flags.error is not None, bool(counts), *shared)
    table = world.gather_table([weight, count, batch.size, batch.checksum, *raised])
    stop, has_error, has_counts, save, compare, has_requests = map(bool, table[:, 4:].max(axis=0))
    if stop or has_error:
        raise StopTraining(flags.error, is_failure=has_error)
    sizes, checksums = table.T[2:4]
    if (sizes != sizes[0]).any():
        raise _different_streams("ended on some ranks and not on others")
    if (checksums[checksums > 0] != checksums.max()).any():
        raise _different_streams("gives each rank a different stream")
    weights, passes = (table if world.data is world else table[world.data.members]).T[:2]
    return GlobalBatchInfo(
        weight=float(weights.sum(dtype=float)),
        samples=batch.size,
        counts=_total(world.data.gather(counts)) if has_counts else {},
        passes=int(passes.max()),
        source_rank=int(passes.argmax()),
        has_idle_rank=not passes.all(),
        save_is_overdue=save,
        compare=compare,
        has_requests=has_requests,
    )


def local_batch_info(split: Split, samples: int) -> GlobalBatchInfo:
    """What `sync_batch` would give if every sample has equal weight and no rank raises a flag."""
    first, last = (replace(split, rank=r).micro_batches(samples) for r in (0, split.ranks - 1))
    return GlobalBatchInfo(samples, samples, {}, len(first), has_idle_rank=not last)


def on_all_ranks(world: World, function: Callable[[], T]) -> T:
    """Call a function on every rank. An error on any one raises `StopTraining` on all."""
    results, error = [], None
    try:
        results.append(function())
    except Exception as caught:
        error = caught
    if any(world.gather(error is not None)):
        raise StopTraining(error, is_failure=True)
    return results[0]


def filler_micro_batches(
    world: World, micro_batches: list[MicroBatch], batch: GlobalBatchInfo, extra: int = 0
) -> list[MicroBatch]:
    """Micro-batches of weight 0 for the passes that this rank has no data for, and `extra` more.

    Sharded engines hang unless all ranks run equally many passes. A filler is a copy of a real
    micro-batch of this step, so it is valid, and it uses no parameter that the step does not.
    """
    count = batch.passes - len(micro_batches) + extra
    original = micro_batches[0] if micro_batches else None
    if batch.has_idle_rank:
        original = world.data.broadcast(original, batch.source_rank)
    if not count:
        return []
    assert original is not None
    filler = original._replace(weight=0.0, samples=0, copied=original.samples)
    return [filler._replace(batch=map_tensors(Tensor.clone, filler.batch)) for _ in range(count)]


def _total(counts: Iterable[Mapping[str, float] | None]) -> dict[str, float]:
    total: dict[str, float] = {}
    for each in filter(None, counts):
        for name, count in each.items():
            total[name] = total.get(name, 0.0) + count
    return total


def _different_streams(found: str) -> StopTraining:
    failure = Failure(
        f"the data set {found}, so samples would be lost or repeated.\nIt must give every "
        "rank the same, whole stream: the launcher does the splitting. Do not split it by "
        "rank, and shuffle only with the global generators, which are seeded."
    )
    return StopTraining(failure, is_failure=True)
