"""The search behind `train.micro_batch_size=auto`, without a model."""

from hypothesis import given
from hypothesis import strategies as st

from launcher.records.micro_batch_search import MicroBatchSearch


@given(st.integers(1, 300), st.integers(0, 320))
def test_search_finds_the_fewest_passes_in_logarithmic_time(share, most):
    search, tries = MicroBatchSearch(share), 0
    while search.size and not search.has_converged:
        search, tries = (
            search.after_fit() if search.size <= most else search.after_failure(),
            tries + 1,
        )
    assert tries <= share.bit_length() + 2
    assert search.size <= most
    if most:
        assert search.size == -(-share // -(-share // most))


@given(st.integers(2, 300), st.data())
def test_search_only_shrinks_after_a_late_failure(share, data):
    search = MicroBatchSearch(share).after_fit()
    needed, failures = data.draw(st.integers(1, share - 1)), 0
    while search.size > needed:
        search, failures = search.after_failure(), failures + 1
        assert search.has_converged
    assert search.size and failures <= share.bit_length()
