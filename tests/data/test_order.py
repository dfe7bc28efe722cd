from hypothesis import given
from hypothesis import strategies as st

from launcher.data.order import Permutation, Split
from launcher.records.settings import TrainSettings
from tests.support.ranks import plan_for

counts = st.integers(1, 40)


@given(st.integers(1, 9000), st.integers(0, 2**62), st.integers(1, 5000))
def test_shuffle_is_a_permutation_however_it_is_read(size, seed, step):
    whole = Permutation(size, seed)[0:size].tolist()
    order = Permutation(size, seed)
    pieces = [order[start : min(size, start + step)].tolist() for start in range(0, size, step)]
    assert [index for piece in pieces for index in piece] == whole
    assert sorted(whole) == list(range(size))


def test_every_sample_is_as_likely_to_come_first():
    firsts = [int(Permutation(10, seed)[0:1][0]) for seed in range(2000)]
    assert all(150 < firsts.count(index) < 250 for index in range(10))


def test_huge_permutation_supports_random_access():
    part = Permutation(10**12, seed=0)[10**11 : 10**11 + 1000]
    assert len(set(part)) == 1000 and part.min() < 10**11 and part.max() > 9 * 10**11


@given(counts, st.none() | counts, st.integers(1, 9), st.data())
def test_micro_batches_partition_the_batch_within_the_size_limit(batch, micro, ranks, data):
    size = data.draw(st.integers(1, batch))  # an epoch's last batch is short
    shares = [Split(batch, micro, rank, ranks).micro_batches(size) for rank in range(ranks)]
    assert [place for share in shares for part in share for place in part] == list(range(size))
    sizes = {"batch_size": batch, "micro_batch_size": micro}
    settings = TrainSettings(**{**plan_for().config["train"], **sizes})
    for share in shares:
        assert len(share) <= settings.micro_batches(ranks)
        assert all(0 < len(part) <= settings.largest_micro_batch(ranks) for part in share)


@given(st.integers(1, 6), st.integers(1, 9), st.integers(0, 30))
def test_micro_batches_are_cut_the_same_on_any_number_of_ranks(micro, ranks, more):
    batch = micro * ranks + more
    parts = [p for r in range(ranks) for p in Split(batch, micro, r, ranks).micro_batches(batch)]
    assert parts == Split(batch, micro, 0, 1).micro_batches(batch)


@given(st.integers(1, 9000), st.integers(1, 300), st.data())
def test_strided_read_of_a_permutation_matches_the_full_one(size, stride, data):
    start = data.draw(st.integers(0, min(size, stride) - 1))
    length, order = data.draw(st.integers(1, stride)), Permutation(size, 3)
    whole = Permutation(size, 3)[0:size]
    for at in range(start, size, stride * data.draw(st.integers(1, 3))):
        end = min(size, at + length)
        assert order.every(stride, at, end).tolist() == whole[at:end].tolist()
