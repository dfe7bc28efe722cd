"""`Source`, the interface through which training and evaluation read every kind of data set."""

import itertools
import math
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import ChainDataset, ConcatDataset, Subset

from launcher.base.errors import Failure, Refusal
from launcher.base.nested import map_tensors
from launcher.data.as_worker import WorkerEmulation
from launcher.data.checksums import Digest
from launcher.data.data_fingerprint import DataFingerprint, changed_data, lost_place
from launcher.data.generators import OwnGenerators
from launcher.data.order import Split
from launcher.data.seeding import derive, seed_host
from launcher.marks import rollout_of
from launcher.recipe import Recipe, defines
from launcher.running import context

Cursor = dict[str, Any]
"""The position of a source's next batch, as JSON. Checkpoints store it for a resume."""

Load = Callable[[Cursor, int | None, int], Generator["LocalBatch", None, None]]
"""Runs `Source.batches`, in workers if there are any. The arguments are the cursor, the number of
epochs, and the number of batches that have been loaded before."""

KEPT_SAMPLES = 16


class MicroBatch(NamedTuple):
    """The input of one call of the recipe's `loss`, with its weight in the global batch's mean."""

    batch: Any
    weight: float
    offset: int  # of its first sample, in the global batch
    samples: int
    counts: Mapping[str, float] | None = None  # a weight for each loss term; `weight` is their sum
    copied: int = 0  # in a filler, which has no samples of its own: those of its original

    def rows(self, start: int = 0) -> range:
        """Its samples' places, if the global batch's first sample is at `start`."""
        return range(start + self.offset, start + self.offset + (self.samples or self.copied))

    def weighed(self, recipe: Recipe) -> "MicroBatch":
        """With the recipe's `weight` of its batch."""
        if not isinstance(given := recipe.weight(self.batch), Mapping):
            return self._replace(weight=_as_count(given))
        counts = {name: _as_count(count) for name, count in given.items()}
        return self._replace(weight=sum(counts.values()), counts=counts)


class LocalBatch(NamedTuple):
    """One rank's part of a global batch."""

    micro_batches: list[MicroBatch]
    size: int  # of the global batch
    offset: int  # of the global batch's first sample, in its epoch
    cursor: Cursor  # where the batch after this one begins
    checksum: int = 0  # of samples that every rank has read; 0 if there is none
    data_fingerprint: DataFingerprint | None = None  # on the first batch of a stream's epoch
    samples: Sequence[bytes] = ()  # pickled and not collated, if `Source.keeps_samples` is set

    @property
    def epoch(self) -> int:
        return int(self.cursor["epoch"])


class Source(ABC):
    """Produces one rank's part of each global batch, starting from any cursor.

    There is a subclass for each kind of data. `open_source` chooses it, and `loader.load` iterates
    over it. Every cursor has an epoch and a sample offset in it. A batch never spans two epochs.
    """

    def __init__(self, recipe: Recipe, data: Any, split: Split, seed: int) -> None:
        self.recipe = recipe
        self.data = data
        self.split = split
        self.seed = seed
        self.collate: Callable[[list[Any]], Any] = recipe.collate
        # A rollout's results are weighed, and not the batches that it gets.
        self.weighs = defines(recipe, "weight") and not rollout_of(recipe)
        self._kept_samples: list[bytes] | None = None  # of the batch that is being loaded
        self._worker_emulation: WorkerEmulation | None = None
        self._checks_data = False
        self._expected_fingerprint: DataFingerprint | None = None

    is_training = False
    """Whether this is the training data, whose `set_epoch` is called if it has one."""

    drops_last = False
    """Whether an epoch's short last batch is left out."""

    keeps_samples = False
    """Whether the first batches also carry their uncollated samples, for `SplitCheck`."""

    size: int | None = None
    """The samples in an epoch, where that is known without reading them."""

    @property
    def start(self) -> Cursor:
        return self.start_of_epoch(0)

    def start_of_epoch(self, epoch: int) -> Cursor:
        return {"epoch": epoch, "offset": 0}

    def train(self, drops_last: bool) -> None:
        """Mark this source as the training data."""
        self.is_training, self.drops_last = True, self.drops_last or drops_last
        if self.drops_last and self.size is not None and self.size < self.split.batch_size:
            raise Refusal(too_few_samples_message(self.size, self.split.batch_size))

    def resumed_at(self, cursor: Cursor) -> "Source":
        """Return the source that resumes from a checkpoint's cursor, or refuse if none can."""
        if "lanes" in cursor or "sources" in cursor:
            raise lost_place(f"was a {'Streams' if 'lanes' in cursor else 'Mixture'}")
        return self

    def parts(self) -> list["Source"]:
        """The data sets that it reads, each of which must be the same on all ranks."""
        return [self]

    def metrics(self, cursor: Cursor) -> dict[str, float]:
        """What is logged of the data that a run has read up to `cursor`."""
        return {}

    def load_batches(self, load: Load, start: Cursor, epochs: int | None) -> Iterator[LocalBatch]:
        """Drive `load` from the rank's own process, where a subclass may run collectives."""
        return load(start, epochs, 0)

    @abstractmethod
    def batches(
        self, cursor: Cursor, epochs: int | None, worker: int = 0, workers: int = 1
    ) -> Iterator[LocalBatch]:
        """Yield the batches from `cursor` on. Each of `workers` loader workers takes its turn."""

    @abstractmethod
    def steps_left(self, cursor: Cursor, epochs: int) -> int:
        """Count the batches from `cursor` to the end of a run of `epochs` epochs."""

    def expect(self, fingerprint: DataFingerprint | None) -> None:
        """On a resume, check the data against the checkpoint's fingerprint before it is used."""
        self._checks_data, self._expected_fingerprint = True, fingerprint
        if fingerprint:
            self._check_length(fingerprint)

    def _check_length(self, fingerprint: DataFingerprint) -> None:
        if fingerprint["length"] not in (None, length := self._length()):
            found = f"it had {fingerprint['length']} samples, and now has {length}"
            raise changed_data(found, self.is_training)

    def size_after(self, cursor: Cursor) -> int | None:
        """Return the size of the global batch at `cursor`, or None if ranks must communicate.

        Where the size alone gives every micro-batch's weight, `StepSync` saves a collective.
        """
        return None

    def workers(self, asked: int) -> int:
        """Return how many of the requested loader workers this source can use."""
        return asked

    def checksum_of_samples(self) -> int | None:
        """Return a checksum of a few samples, which is equal on ranks that have the same data.

        It is None for a stream, and for a data set that uses randomness which the launcher cannot
        seed.
        """
        return None

    def data_fingerprint(self) -> DataFingerprint | None:
        """Fingerprint the data for `expect`. A stream's comes with its first batch instead."""
        return None

    def stream_generators(self) -> list[OwnGenerators]:
        """Return the generators that decide the data's order, which the source itself reseeds."""
        return []

    def reserved_generators(self) -> list[Any]:
        """Return the generators that nothing else may reseed, since the source draws from them."""
        return [each for group in self.stream_generators() for each in group.found.values()]

    def emulate_worker(self, initialise: Callable[[int], None] | None) -> None:
        """Read the data set as a `DataLoader` worker would, and run its `worker_init_fn` now."""
        self._worker_emulation = WorkerEmulation(self.data, self.seed, initialise)
        with self._worker_emulation():
            pass

    def _worker_context(self) -> AbstractContextManager[None]:
        return self._worker_emulation() if self._worker_emulation else nullcontext()

    def with_samples(self, batches: Iterator[LocalBatch], count: int) -> Iterator[LocalBatch]:
        """Pass `batches` through, attaching the uncollated samples to the first `count`."""
        for _ in range(count * self.keeps_samples):
            self._kept_samples = []
            batch, kept, self._kept_samples = next(batches, None), self._kept_samples, None
            if batch is None:
                return
            yield batch._replace(samples=kept)
        yield from batches

    def _collate(self, samples: list[Any]) -> Any:
        if self._kept_samples is not None:
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                for sample in samples[: KEPT_SAMPLES - len(self._kept_samples)]:
                    # Clone, since pickling a view would store its whole base tensor.
                    self._kept_samples.append(pickle.dumps(map_tensors(Tensor.clone, sample)))
        return self.collate(samples)

    def _length(self) -> int | None:
        return len(self.data) if isinstance(self.data, Sized) else None

    def _make_fingerprint(
        self, epoch: int | None, places: Iterable[Any], digests: list[Digest]
    ) -> DataFingerprint:
        return {
            "epoch": epoch,
            "step": self.recipe.step,
            "length": self._length(),
            "places": list(places)[: len(digests)],
            "digests": digests,
        }

    @contextmanager
    def _at_step(self, step: int) -> Iterator[None]:
        now, self.recipe.step = self.recipe.step, step
        yield
        self.recipe.step = now

    def _set_epoch(self, epoch: int) -> None:
        if self.is_training:
            context.epoch = epoch
        self.tell_epoch(epoch)

    def tell_epoch(self, epoch: int) -> None:
        """Call the training data's `set_epoch`, if it has one."""
        for part in self._set_epoch_targets():
            seed_host(derive(self.seed, "set_epoch", epoch))
            part.set_epoch(epoch)

    def _set_epoch_targets(self) -> list[Any]:
        return _with_set_epoch(self.data) if self.is_training else []

    def micro_batch(self, batch: Any, part: range) -> MicroBatch:
        """Weigh a collated batch with the recipe's `weight`, or else by its number of samples."""
        micro = MicroBatch(batch, float(len(part)), part.start, len(part))
        return micro.weighed(self.recipe) if self.weighs else micro


class SequenceSource(Source):
    """The base of sources whose epoch is one sequence of samples, in an order every rank knows."""

    def batches(
        self, cursor: Cursor, epochs: int | None, worker: int = 0, workers: int = 1
    ) -> Iterator[LocalBatch]:
        should_load = itertools.cycle(number == worker for number in range(workers))
        for epoch in itertools.islice(itertools.count(cursor["epoch"]), epochs):
            self._set_epoch(epoch)
            yield from self._epoch_batches(
                epoch, cursor["offset"] if epoch == cursor["epoch"] else 0, should_load
            )

    def steps_left(self, cursor: Cursor, epochs: int) -> int:
        size, batch = self._count_samples(), self.split.batch_size
        short = 0 if self.drops_last else batch - 1
        rest_of_epoch: int = (size - cursor["offset"] + short) // batch
        return rest_of_epoch + int(epochs - cursor["epoch"] - 1) * ((size + short) // batch)

    @abstractmethod
    def _count_samples(self) -> int:
        """Count the samples in an epoch, by reading them if necessary."""

    @abstractmethod
    def _epoch_batches(
        self, epoch: int, offset: int, should_load: Iterator[bool]
    ) -> Iterator[LocalBatch]:
        """Yield an epoch's batches from `offset` on, except where `should_load` gives False."""


def too_few_samples_message(samples: int, batch_size: int) -> str:
    return (
        f"an epoch's {samples} samples fill no batch of {batch_size}, and a short one is dropped.\n"
        "Use a smaller batch, or train.drop_last=false."
    )


def _as_count(given: Any) -> float:
    if not 0 <= (count := float(given)) < math.inf:
        raise Failure(f"the recipe's weight() gave {count}: it must be a count, 0 or more.")
    return count


def _with_set_epoch(data: Any) -> list[Any]:
    if hasattr(data, "set_epoch"):
        return [data]
    if isinstance(data, Subset):  # torch's own wrappers do not pass the call on
        return _with_set_epoch(data.dataset)
    if isinstance(data, ConcatDataset | ChainDataset):
        return [part for inner in data.datasets for part in _with_set_epoch(inner)]
    return []
