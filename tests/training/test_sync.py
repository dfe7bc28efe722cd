from hypothesis import given
from hypothesis import strategies as st

from launcher.data.order import Split
from launcher.training.sync import local_batch_info


@given(st.integers(1, 40), st.integers(1, 6), st.none() | st.integers(1, 9), st.data())
def test_local_batch_info_matches_the_split_over_all_ranks(size, ranks, micro, data):
    samples = data.draw(st.integers(1, size))
    passes = [len(Split(size, micro, r, ranks).micro_batches(samples)) for r in range(ranks)]
    known = local_batch_info(Split(size, micro, ranks - 1, ranks), samples)
    assert (known.passes, known.has_idle_rank) == (max(passes), 0 in passes)
    assert known.source_rank == passes.index(max(passes))
