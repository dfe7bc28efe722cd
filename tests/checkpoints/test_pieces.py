"""The index of a checkpoint of many ranks is small, and still finds every element."""

import json
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from launcher.base.errors import Failure
from launcher.checkpoints.pieces import (
    Piece,
    file_name,
    format_of,
    merge,
    pieces_from,
    relative_table,
)
from launcher.checkpoints.reader import Reader
from launcher.distributed.shard import padded_slice


def piece(start, size, numel):
    return Piece("rank", start, size, (numel,), "float32", None)


def chunked(sizes, writers):
    """Each tensor is cut evenly among the writers, in their order, as FSDP cuts it."""
    held = defaultdict(dict)
    for number, numel in enumerate(sizes):
        for position, rank in enumerate(writers):
            start, size = padded_slice(numel, -(-numel // len(writers)), position)
            if size:
                held[rank][f"w{number}"] = piece(start, size, numel)
    return held


def flattened(sizes, writers):
    """The tensors are joined, and that is cut evenly, as ZeRO stages 1 and 2 cut it."""
    held, length, offset = defaultdict(dict), -(-sum(sizes) // len(writers)), 0
    for number, numel in enumerate(sizes):
        for position, rank in enumerate(writers):
            low, high = max(offset, position * length), min(offset + numel, (position + 1) * length)
            if low < high:
                held[rank][f"w{number}"] = piece(low - offset, high - low, numel)
        offset += numel
    return held


def index_of(held):
    """Also returns how many pieces rank 0 is sent."""
    described = [relative_table(held[rank]) for rank in range(max(held) + 1)]
    holders = defaultdict(list)
    for rank, (_, table) in enumerate(described):
        holders[tuple(table.items())].append(rank)
    tables = [(dict(table), ranks) for table, ranks in holders.items()]
    return merge(tables, [position for position, _ in described]), sum(map(len, holders))


@given(st.data())
def test_index_lists_each_ranks_piece_whatever_the_layout(data):
    count, stride = data.draw(st.integers(1, 70)), data.draw(st.integers(1, 4))
    spaced = list(range(0, count * stride, stride))
    writers = data.draw(st.sampled_from([spaced, spaced[::-1]]) | st.permutations(spaced))
    sizes = data.draw(st.lists(st.integers(1, 500), min_size=1, max_size=5))
    held = data.draw(st.sampled_from([chunked, flattened]))(sizes, writers)
    for key, tensor in index_of(held)[0].items():
        expected = sorted(
            (own[key].start, own[key].size, file_name("rank", rank))
            for rank, own in held.items()
            if key in own
        )
        start = data.draw(st.integers(0, tensor["shape"][0] - 1))
        found = [(p["start"], p["size"], p["file"]) for p in pieces_from(tensor, start)]
        assert found == [each for each in expected if each[0] + each[1] > start]


@pytest.mark.parametrize("layout", [chunked, flattened])
def test_index_and_messages_grow_with_tensors_plus_ranks(layout):
    sizes, ranks = [4096, 32000, 11008, 100] * 25, 512
    tensors, sent = index_of(layout(sizes, range(ranks)))
    assert sent < 6 * (len(sizes) + ranks)
    assert len(json.dumps(tensors)) < 200 * (len(sizes) + ranks)


def test_only_long_series_need_the_new_format():
    assert [format_of(index_of(chunked([272], range(n)))[0]) for n in (16, 17)] == [1, 5]


def test_reader_finds_any_slice_in_a_series(tmp_path):
    whole, held = torch.arange(119.0), chunked([119], range(0, 80, 2))
    for rank, own in held.items():
        values = whole[own["w0"].start :][: own["w0"].size].clone()
        save_file({"w0": values}, tmp_path / file_name("rank", rank))
    reader = Reader(tmp_path, {"tensors": index_of(held)[0]})
    assert len(reader.tensors["w0"]["pieces"]) == 2
    assert torch.equal(reader.read("w0"), whole)
    assert torch.equal(torch.cat(list(reader.parts("w0", 50, 68))), whole[50:118])


@pytest.mark.parametrize("wrong", [{}, {"w0": piece(0, 2, 80)}], ids=["gap", "overlap"])
def test_gap_or_overlap_within_a_series_is_refused(wrong):
    with pytest.raises(Failure, match="each element of w0 exactly once"):
        index_of(chunked([80], range(40)) | {20: wrong})
