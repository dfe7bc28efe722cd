"""`Mixture`: its shares and its order, on any ranks and across a resume, and who reads what."""

import itertools
import json
import os
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from launcher import Mixture, Recipe, Refusal, Streams, context
from launcher.base.errors import Failure
from launcher.data.apportioning import SAMPLE, apportion
from launcher.data.loader import load
from launcher.data.opening import open_source
from launcher.data.order import Split
from tests.data.test_loader import ALONE
from tests.data.test_multi_stream import Part, Seekable
from tests.support.results import assert_identical

WEIGHT = st.one_of(st.integers(0, 9), st.floats(1e-3, 1e3))


def errors(size, weights, steps, credits=None):
    """After each step, by how many samples each source is ahead of its share. And the credits."""
    shares, credits = np.array(weights) / sum(weights), credits or [0] * len(weights)
    rows = [np.zeros(len(weights))]
    for _ in range(steps):
        counts, credits = apportion(size, weights, credits)
        assert sum(counts) == size and min(counts) >= 0
        assert not any(count for count, weight in zip(counts, weights, strict=True) if not weight)
        rows.append(rows[-1] + counts - size * shares)
    return np.array(rows), credits


@given(st.integers(1, 40), st.lists(WEIGHT, min_size=1, max_size=7).filter(any))
def test_shares_hold_to_within_a_sample_from_the_start_and_two_over_any_stretch(size, weights):
    ahead, _ = errors(size, weights, 150)
    bound = 1 - 1 / max(2, 2 * np.count_nonzero(weights) - 2)
    assert abs(ahead).max() <= bound + 1e-9
    assert np.ptp(ahead, axis=0).max() <= 2 * bound + 1e-9  # which is 1 for two sources


@given(st.integers(1, 9), st.lists(st.tuples(*[WEIGHT] * 5).filter(any), min_size=2, max_size=6))
def test_shares_hold_after_the_weights_have_changed(size, stretches):
    credits = None
    for weights in stretches:
        ahead, credits = errors(size, weights, 30, credits)
        assert np.ptp(ahead, axis=0).max() < 2
        assert sum(credits) == 0 and max(map(abs, credits)) < 1.5 * SAMPLE


def test_rare_source_gets_its_share_under_weights_that_change_with_every_step():
    credits, taken = [0, 0], 0
    for step in range(1000):
        counts, credits = apportion(2, [1 - step / 1e5, step / 1e5], credits)
        taken += counts[1]
    assert taken == round(2 * sum(range(1000)) / 1e5)


class Lists(Recipe):
    model = train_data = loss = None

    def collate(self, samples):
        return samples


def batches(mixture, split, steps, cursor=None, first_step=1, workers=0, shuffle=True):
    source = open_source(Lists(), "train_data", mixture, split, 3, shuffle, ALONE)
    source.train(drops_last=False)
    start = cursor or source.start
    source = source.resumed_at(start)
    loaded = load(source, start, epochs=None, first_step=first_step, workers=workers, pin=False)
    with closing(loaded):
        return list(itertools.islice(loaded, steps))


def samples_of(*ranks):
    """Each step's global batch."""
    return [
        [sample for own in step for micro in own.micro_batches for sample in micro.batch]
        for step in zip(*ranks, strict=True)
    ]


@st.composite
def mixtures(draw):
    """A function that makes one anew, and the samples that each of its sources has."""
    sizes = st.lists(st.integers(0, 6), min_size=1, max_size=4).filter(any)
    kinds = st.sampled_from([None, Part, Seekable])
    drawn = draw(st.lists(st.tuples(kinds, sizes), min_size=1, max_size=3))
    early, late = (draw(st.tuples(*[st.integers(0, 5)] * len(drawn)).filter(any)) for _ in "12")
    names = "abc"[: len(drawn)]

    def make():
        parts = [[(kind or Part)(n, size) for n, size in enumerate(own)] for kind, own in drawn]
        sources = [
            Streams(own) if kind else list(Streams(own))
            for (kind, _), own in zip(drawn, parts, strict=True)
        ]
        return Mixture(
            dict(zip(names, sources, strict=True)),
            lambda step: dict(zip(names, early if step < 5 else late, strict=True)),
            with_source=True,
        )

    return make, [sorted(each) for each in make().sources.values()]


@given(mixtures(), st.integers(1, 9), st.integers(1, 4), st.none() | st.integers(1, 3), st.data())
def test_batches_are_the_same_on_any_ranks_and_after_a_resume(drawn, size, ranks, micro, data):
    make, everything = drawn
    whole = batches(make(), Split(size, None, 0, 1), 10)
    expected = samples_of(whole)
    assert {len(batch) for batch in expected} == {size}
    done = data.draw(st.integers(1, 9))
    cursor = json.loads(json.dumps(whole[done - 1].cursor))
    splits = [Split(size, micro, rank, ranks) for rank in range(ranks)]
    resumed = [batches(make(), split, 10 - done, cursor, done + 1) for split in splits]
    assert samples_of(*resumed) == expected[done:]
    for number, own in enumerate(everything):  # no sample comes again before all have come
        read = [sample for batch in expected for sample, source in batch if source == number]
        for start in range(0, len(read), len(own)):
            epoch = read[start : start + len(own)]
            assert len(set(epoch)) == len(epoch) and set(epoch) <= set(own)


def test_each_epoch_of_a_source_has_another_order_that_ignores_the_other_sources():
    def order(**others):
        mixture = Mixture({"a": range(20), **others}, dict.fromkeys(["a", *others], 1))
        read = itertools.chain(*samples_of(batches(mixture, Split(8, None, 0, 1), 10)))
        return [sample for sample in read if sample < 20][:40]

    assert order() == order(b=range(100, 107))
    assert order()[:20] != order()[20:] and sorted(order()[20:]) == list(range(20))


def test_workers_give_the_same_batches_and_weights_follow_the_step():
    def make():
        sources = {"a": range(9), "b": range(100, 105)}
        return Mixture(sources, lambda step: {"a": step <= 3, "b": step > 3})

    alone, shared = (batches(make(), Split(4, None, 0, 1), 7, workers=n) for n in (0, 2))
    assert samples_of(alone) == samples_of(shared)
    assert [min(batch) >= 100 for batch in samples_of(alone)] == [False] * 3 + [True] * 4


@pytest.mark.parametrize(
    ("sources", "weights", "phrase"),
    [
        ([[1]], {}, "by name"),
        ({"web": [1]}, {"wbe": 1}, "Did you mean web"),
        ({"a": [1], "b": [2]}, {"a": 1}, "lack b"),
        ({"a": [1]}, {"a": -1}, "0 or more"),
        ({"a": [1]}, {"a": float("nan")}, "0 or more"),
        ({"a": [1]}, {"a": 0}, "all 0"),
        ({"a": []}, {"a": 1}, "source a is empty"),
        ({"a": "file.txt"}, {"a": 1}, "source a is a str"),
        ({"a": Streams([[]])}, {"a": 1}, "gave no sample"),
        ({"a": [1]}, lambda step: {"a": 2 - step}, "for step 2 are all 0"),
    ],
)
def test_bad_sources_and_weights_are_named(sources, weights, phrase):
    with pytest.raises((Refusal, Failure), match=phrase):
        batches(Mixture(sources, weights), Split(2, None, 0, 1), 2)


class Noted:
    """An indexed source that records which samples a rank reads once the training has begun."""

    def __init__(self, first, size):
        self.numbers = range(first, first + size)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        if context.total_steps and (context.folder / "begun").exists():
            with (context.folder / f"loaded-{os.environ['RANK']}").open("a") as file:
                print(self.numbers[index], file=file)
        return self.numbers[index]


class Failing(Seekable):
    def __iter__(self):
        yield from itertools.islice(super().__iter__(), 4)
        raise ValueError("a bad line")


class Mixed(Recipe):
    def __init__(self, size=11, extra=False, fails=False):
        self.size, self.extra, self.fails = size, extra, fails

    def model(self):
        return nn.Linear(1, 1)

    def train_data(self):
        kinds = [Seekable] * 5 + [Failing if self.fails else Seekable]
        parts = [kind(n, 5 + 3 * n) for n, kind in enumerate(kinds)]
        sources = {"web": Streams(parts), "code": Noted(1000, self.size)}
        weights = {"web": 0.7, "code": 0.3} | ({"new": 1} if self.extra else {})
        return Mixture(sources | ({"new": [7]} if self.extra else {}), weights)

    def loss(self, model, batch):
        (context.folder / "begun").touch()
        x = batch.float()[:, None] / 1000
        return {"loss": (model(x) - x.sin()).square().mean(), "mean": batch.double().mean()}


MIXED = [f"recipe._target_={__name__}.Mixed", "train.batch_size=6", "train.steps=24"]
MIXED = ["recipe=line", *MIXED, "optimizer=sgd", "train.allow_split_dependence=true"]


def lines(run, name):
    return [path.read_text().split() for path in sorted(run.path.glob(f"{name}-*"))]


@pytest.mark.slow
@pytest.mark.gpu_too
def test_ranks_train_on_the_same_batches_and_each_reads_only_its_share(train):
    alone, shared = train(*MIXED), train(*MIXED, ranks=2)
    assert shared.column("mean") == pytest.approx(alone.column("mean"))
    for name in ("read", "loaded"):
        counts = list(map(len, lines(shared, name)))
        assert len(counts) == 2 and max(counts) < 0.75 * len(*lines(alone, name))
    last = shared.rows[-1]
    assert last["items_seen"] == 144 and last["share/code"] == pytest.approx(0.3, abs=0.5 / 144)
    assert last["epochs/code"] == pytest.approx(43 / 11) and 1 <= last["epochs/web"] < 2


@pytest.mark.slow
def test_resume_on_other_ranks_is_exact_and_reads_nothing_again(train):
    whole = train(*MIXED, "checkpoint.keep_every=9")
    start = f"checkpoint.load='{whole.path}/checkpoints/step-000009'"
    resumed = train(*MIXED, start)
    assert_identical(resumed.weights, whole.weights)
    assert resumed.column("items_seen") == whole.column("items_seen")[9:]
    before = round(whole.column("share/web")[8] * 54)
    assert len(*lines(resumed, "read")) <= len(*lines(whole, "read")) - before + 6
    wider = train(*MIXED, start, "strategy=fsdp", ranks=3)
    assert wider.column("mean") == pytest.approx(whole.column("mean")[9:])


@pytest.mark.slow
@pytest.mark.cpu_only
def test_changed_sources_are_refused_unless_meant(train):
    start = f"checkpoint.load='{train(*MIXED, 'train.steps=3').path}'"
    with pytest.raises(Refusal, match="it had 11 samples, and now has 12"):
        train(*MIXED, start, "recipe.size=12")
    with pytest.raises(Refusal, match="its sources were web, code"):
        train(*MIXED, start, "recipe.extra=true")
    with pytest.raises(Refusal, match="epochs of its own"):
        train(*MIXED, "train.epochs=1")
    grown = train(*MIXED, start, "recipe.extra=true", "checkpoint.check_data=false")
    assert grown.rows[-1]["epochs/new"] == pytest.approx(21 * 3, abs=1)


@pytest.mark.slow
@pytest.mark.matrix
def test_stream_that_fails_on_one_rank_fails_the_run_after_a_save(train):
    with pytest.raises(RuntimeError, match="ValueError: a bad line"):
        train(*MIXED, "recipe.fails=true", ranks=2)
    assert train.last.checkpoints == [f"step-{train.last.column('step')[-1]:06d}"]


@pytest.mark.slow
@pytest.mark.cpu_only
def test_verify_and_estimate_take_a_mixture(cli):
    own = [*MIXED[:1], f"recipe._target_={__name__}.Mixed", "hardware.devices=2", "strategy=fsdp"]
    cli("verify", *own, "precision=32").expect(0)
    cli("estimate", *own).expect(0)
