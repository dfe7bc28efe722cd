"""How the predictions of micro-batches are joined, including those that are not rectangular."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from launcher.base.errors import Failure
from launcher.base.notices import collecting
from launcher.training.evaluation.predictions import join


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3), min_size=1, max_size=4))
def test_list_is_joined_by_sample_with_a_notice_if_it_could_be_columns(lengths):
    parts = [[torch.ones(length) for length in part] for part in lengths]
    with collecting([]) as notices:
        joined = join(parts, list(map(len, parts)))
    is_square = len({*map(len, lengths), *(n for part in lengths for n in part)}) == 1
    assert bool(notices) == is_square
    assert is_square or list(map(len, joined)) == [n for part in lengths for n in part]


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 3))
def test_lists_of_texts_are_joined_by_sample_or_raise_if_ambiguous(sizes, width):
    texts = [f"text {number}" for number in range(width)]
    as_dicts = join([[{"texts": texts}] * size for size in sizes], sizes)
    assert as_dicts == [{"texts": texts}] * sum(sizes)
    if set(sizes) == {width} != {1}:
        with pytest.raises(Failure, match="a column or a sample"):
            join([[texts] * size for size in sizes], sizes)
    else:
        assert join([[texts] * size for size in sizes], sizes) == [texts] * sum(sizes)


def test_columns_stay_columns_and_collated_strings_are_chained():
    parts = [([torch.ones(n), torch.zeros(n, 2)], ("a",) * n) for n in (2, 1)]
    (ones, zeros), names = join(parts, [2, 1])
    assert (ones.shape, zeros.shape, names) == ((3,), (3, 2), ["a"] * 3)


@pytest.mark.parametrize("wrong", ["text", ["one"], {"mean": torch.zeros(())}, None])
def test_prediction_without_one_row_per_sample_raises(wrong):
    with pytest.raises(Failure, match="one row per sample"):
        join([wrong], [2])
