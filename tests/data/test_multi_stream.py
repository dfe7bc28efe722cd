"""`Streams`, `DataLoader`s and `train.drop_last`: what each step gets, and which rank reads it."""

import json
import os
import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, WeightedRandomSampler

from launcher import Recipe, Refusal, Streams, context
from launcher.base.errors import Failure
from launcher.data.loader import load
from launcher.data.opening import open_source
from launcher.data.order import Split
from tests.data.test_loader import ALONE

pytestmark = pytest.mark.slow


class Part:
    """Yields its own numbers, and records each one that it reads in a run's folder."""

    def __init__(self, number, size):
        self.number, self.size, self.first = number, size, 0

    def __iter__(self):
        for done in range(self.first + 1, self.size + 1):
            self.done = done
            if context.folder.is_absolute():
                with (context.folder / f"read-{os.environ['RANK']}").open("a") as file:
                    print(self.number, file=file)
            yield 100 * self.number + self.done


class Seekable(Part):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.first = self.done = state["done"]


class Shuffling:
    """Its state is a place in an order that it draws as it begins. Each sample draws too."""

    first = 0

    def __iter__(self):
        order = random.sample(range(9), 9)
        for place in range(self.first, 9):
            self.done = place + 1
            yield 100 * order[place] + random.randrange(100)

    state_dict, load_state_dict = Seekable.state_dict, Seekable.load_state_dict


class Thinned:
    def __iter__(self):
        return (number for number in range(12) if random.random() < 0.5)


class Buckets:
    """Batches of unequal sizes, of which each epoch has its own number."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (
            batch.tolist() for batch in torch.randperm(23).split([2, 9, 12] if self.epoch else 5)
        )


def numbers_of(shards):
    yield from ({"n": 100 * shard + n} for shard in shards for n in range(6))


def streamed(shards):
    import datasets

    return datasets.IterableDataset.from_generator(numbers_of, gen_kwargs={"shards": shards})


def by_node(data):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(data, int(os.environ["RANK"]), 2)


HUB = {
    "hub": lambda data: data,
    "hub_skip": lambda data: data.skip(3),
    "hub_numbered": lambda data: data.map(lambda _, index: {"n": index}, with_indices=True),
    "hub_loader": lambda data: DataLoader(data, 4),
    "hub_by_node": by_node,
    "hub_by_rank": lambda _: streamed([0, 1] if os.environ["RANK"] == "0" else [2, 3]),
}


class Recording(Recipe):
    """Records each micro-batch that it is given."""

    def __init__(self, kind):
        self.kind = kind

    def model(self):
        return torch.nn.Linear(1, 1)

    def train_data(self):
        numbers = list(range(23))
        if self.kind in ("parts", "seekable"):
            kind = Seekable if self.kind == "seekable" else Part
            return Streams(kind(number, 4 + number % 3) for number in range(64))
        if self.kind == "weighted":
            own = torch.Generator().manual_seed(0)
            sampler = WeightedRandomSampler([n % 2 for n in numbers], 20, generator=own)
            return DataLoader(numbers, 6, sampler=sampler, collate_fn=lambda s: -torch.tensor(s))
        if self.kind == "buckets":
            return DataLoader(numbers, batch_sampler=Buckets())
        if self.kind == "thinned":
            return Streams(Thinned() for _ in range(4))
        if self.kind.startswith("hub"):
            return HUB[self.kind](streamed([0, 1, 2, 3]))
        return numbers

    def collate(self, samples):
        return torch.tensor([s["n"] if isinstance(s, dict) else s for s in samples])

    def loss(self, model, batch):
        if torch.is_grad_enabled() or not context.is_filler:
            with (context.folder / f"seen-{os.environ['RANK']}").open("a") as file:
                print(json.dumps([self.step, batch.tolist()]), file=file)
        return model(batch.float()[:, None] / 1000).square().mean()


def recording(kind, *more):
    return ["recipe=line", f"recipe._target_={__name__}.Recording", f"+recipe.kind={kind}", *more]


def batches_of(run):
    """Each step's samples. A filler repeats a micro-batch, which is counted once."""
    steps = {}
    for path in sorted(run.path.glob("seen-*")):
        for step, samples in map(json.loads, path.read_text().splitlines()):
            steps.setdefault(step, {})[tuple(samples)] = None
    return [[sample for micro in steps[step] for sample in micro] for step in sorted(steps)]


def reads_of(run, rank):
    return (run.path / f"read-{rank}").read_text().split()


def test_rank_reads_only_its_streams_and_batches_match_a_single_rank(train):
    arguments = recording("parts", "train.batch_size=16", "train.steps=30")
    alone, four = train(*arguments), train(*arguments, "train.workers=1", ranks=4)
    assert batches_of(four) == batches_of(alone)
    assert four.column("loss") == pytest.approx(alone.column("loss"), rel=1e-5)
    share = len(reads_of(alone, 0)) / 4
    assert all(len(reads_of(four, rank)) <= 1.5 * share for rank in range(4))


@pytest.mark.parametrize(("kind", "most_reread"), [("parts", 8 * 6), ("seekable", 0)])
def test_resume_does_not_reread_finished_streams(train, kind, most_reread):
    arguments = recording(kind, "train.batch_size=8", "train.steps=50")
    whole, stopped = train(*arguments), train(*arguments, ranks=2, stop_after=20)
    resumed = train(*arguments, f"checkpoint.load='{stopped.path}'")
    assert batches_of(resumed) == batches_of(whole)[20:]
    assert 0 <= len(reads_of(resumed, 0)) - sum(map(len, batches_of(resumed))) <= most_reread
    with pytest.raises(Refusal, match="read 8 parts at once"):
        train(*arguments, "train.batch_size=4", f"checkpoint.load='{stopped.path}'")


def batches_from(source, cursor, epochs):
    return list(load(source, cursor, epochs=epochs, first_step=1, workers=0, pin=False))


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=9).filter(any),
    st.integers(1, 8),
    st.integers(1, 3),
    st.data(),
)
def test_epoch_has_each_sample_once_from_any_cursor_on_any_ranks(sizes, batch_size, ranks, data):
    parts = [range(100 * number, 100 * number + size) for number, size in enumerate(sizes)]

    def source(rank, ranks):
        split = Split(batch_size, 2, rank, ranks)
        return open_source(Recording(""), "train_data", Streams(parts), split, 0, True, ALONE)

    def samples(cursor, epochs, ranks):
        each = zip(
            *(batches_from(source(r, ranks), cursor, epochs) for r in range(ranks)), strict=True
        )
        micros = ([micro for own in step for micro in own.micro_batches] for step in each)
        return [
            [(m.offset + n, int(s)) for m in step for n, s in enumerate(m.batch)] for step in micros
        ]

    alone = source(0, 1)
    whole = samples(alone.start, 2, 1)
    assert Counter(s for step in whole for _, s in step) == Counter(
        2 * [s for p in parts for s in p]
    )
    assert all([offset for offset, _ in step] == list(range(len(step))) for step in whole)
    done = data.draw(st.integers(1, len(whole)))
    cursor = json.loads(json.dumps(batches_from(alone, alone.start, 2)[done - 1].cursor))
    assert samples(cursor, 2 - cursor["epoch"], ranks) == whole[done:]
    assert alone.steps_left(cursor, 2) == len(whole) - done


@pytest.mark.parametrize(
    ("kind", "first", "last"),
    [
        ("hub", [0, 100, 200, 300], 305),
        ("hub_skip", [3, 4, 5, 100], 305),
        ("hub_numbered", [0, 1, 2, 3], 23),
        ("hub_loader", [0, 1, 2, 3], 305),
    ],
)
def test_hugging_face_shards_are_read_separately_unless_an_operation_spans_them(kind, first, last):
    recipe = Recording(kind)
    source = open_source(
        recipe, "train_data", recipe.train_data(), Split(4, None, 0, 1), 0, False, ALONE
    )
    assert batches_from(source, source.start, 1)[0].micro_batches[0].batch.tolist() == first
    as_released = source.resumed_at(cursor := {"epoch": 0, "offset": 20})
    assert batches_from(as_released, cursor, 1)[0].micro_batches[0].batch[-1] == last


@pytest.mark.parametrize("kind", ["hub_by_node", "hub_by_rank"])
def test_hugging_face_stream_that_differs_by_rank_raises(train, kind):
    with pytest.raises((Refusal, Failure), match="gives each rank"):
        train(*recording(kind, "train.batch_size=4"), ranks=2)


def samples_from(source, cursor, epochs=1):
    return [b.micro_batches[0].batch.tolist() for b in batches_from(source, cursor, epochs)]


def opened(data, batch_size, method="train_data"):
    return open_source(Recording(""), method, data, Split(batch_size, None, 0, 1), 0, True, ALONE)


@pytest.mark.parametrize("batch_size", [2, 4, 6])
@pytest.mark.parametrize(
    "part", [lambda n: Shuffling(), lambda n: streamed([n]).shuffle(seed=n, buffer_size=4)]
)
def test_self_shuffling_stream_resumes_exactly(part, batch_size):
    source = opened(Streams(map(part, range(2))), batch_size)
    whole = samples_from(source, source.start)
    for done, batch in enumerate(batches_from(source, source.start, 1), start=1):
        assert samples_from(source, batch.cursor) == whole[done:]


def test_epochs_of_random_length_are_counted_as_they_will_be_read(train):
    source = opened(Recording("thinned").train_data(), 4)
    assert source.steps_left(source.start, 4) == len(samples_from(source, source.start, 4))
    arguments = recording("thinned", "train.batch_size=4", "train.epochs=3")
    assert train(*arguments, ranks=2).record["step"] == train(*arguments).record["step"]


def test_evaluation_streams_are_read_in_order_each_time():
    source = opened(Streams(Seekable(number, 2) for number in range(2)), 2, "eval_data")
    assert samples_from(source, source.start, 2) == [[1, 2], [101, 102]] * 2


def test_dataloader_with_its_own_iter_is_refused():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    with pytest.raises(Refusal, match="Doubling, whose own __iter__"):
        opened(Doubling([1, 2]), 2)


@pytest.mark.matrix(but=["buckets"])
@pytest.mark.parametrize(
    ("kind", "sizes"), [("weighted", [6, 6, 6, 2] * 2), ("buckets", [5, 5, 5, 5, 3, 2, 9, 12])]
)
def test_loaders_batches_are_the_global_batches(train, kind, sizes):
    arguments = recording(kind, "train.epochs=2")
    alone = train(*arguments)
    batches = batches_of(alone)
    assert list(map(len, batches)) == sizes and batches[:4] != batches[4:]
    assert kind != "weighted" or all(sample < 0 and sample % 2 for b in batches for sample in b)
    stopped = train(
        *arguments, "train.micro_batch_size=2", "train.workers=2", ranks=2, stop_after=6
    )
    resumed = train(*arguments, "strategy=fsdp", ranks=3, resume=stopped)
    assert resumed.column("loss") == pytest.approx(alone.column("loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "size"), [("list", 7), ("hub_skip", 4), ("weighted", 6), ("parts", 32)]
)
def test_drop_last_leaves_only_full_batches(train, kind, size):
    run = train(
        *recording(kind, f"train.batch_size={size}", "train.drop_last=true", "train.epochs=2")
    )
    assert set(map(len, batches_of(run))) == {size}
    last = json.loads(next(run.path.glob("checkpoints/*/manifest.json")).read_text())["position"]
    assert last["epoch"] == 1 and (kind != "list" or last["offset"] == 21)


def test_data_that_yields_no_batch_is_refused(train):
    with pytest.raises(Refusal, match="23 samples fill no batch of 32"):
        train(*recording("list", "train.drop_last=true"))
    with pytest.raises(Refusal, match="given a str as a part"):
        Streams(["a.jsonl"])
