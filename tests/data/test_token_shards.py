import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from launcher import Refusal, TokenShards
from launcher.data.files import digest_of, named_files, recording_reads

TOKENS = np.random.default_rng(0).integers(0, 50_000, 600)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=4), st.integers(2, 7), st.integers(0, 1))
def test_windows_are_those_of_each_file_in_turn(tmp_path_factory, sizes, length, overlap):
    folder, expected = tmp_path_factory.mktemp("shards"), []
    for number, size in enumerate([*sizes, 7]):
        np.save(folder / f"{number}.npy", own := TOKENS[100 * number :][:size].astype("u2"))
        if size >= length:
            expected += torch.tensor(own.tolist()).unfold(0, length, length - overlap).tolist()
    shards = TokenShards(folder / "*.npy", length, overlap=overlap)
    assert [window.tolist() for window in shards] == expected
    assert len(shards) == len(expected) and shards[-1].dtype == torch.int64


def with_header(path):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(TOKENS)
    path.write_bytes(header.tobytes() + TOKENS.astype("<u2").tobytes())


@pytest.mark.parametrize(
    ("name", "write", "dtype"),
    [
        ("a.npy", lambda path: np.save(path, TOKENS.astype(">i4")), None),
        ("a.npy", lambda path: np.save(path, TOKENS.reshape(-1, 50)), "uint16"),
        ("a.npy", TOKENS.astype("u4").tofile, np.uint32),  # a memory map, under that name
        ("a.bin", TOKENS.astype("u2").tofile, torch.uint16),
        ("a [1].bin", with_header, None),
    ],
)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, name, write, dtype):
    write(tmp_path / name)
    assert torch.cat(list(TokenShards(tmp_path / name, 50, dtype))).tolist() == TOKENS.tolist()


def cut_short(path):
    np.save(path, TOKENS)
    path.write_bytes(path.read_bytes()[:-8])


@pytest.mark.parametrize(
    ("write", "dtype", "phrase"),
    [
        (lambda path: None, None, "matches no file"),
        (TOKENS.astype("u2").tofile, None, "no dtype is given"),
        (TOKENS.astype("u2").tofile, "float16", "no type of integers"),
        (TOKENS.astype("u4").tofile, "uint16", "Give the dtype uint32"),
        (TOKENS[:301].astype("u2").tofile, "uint32", "whole number"),
        (lambda path: np.save(path, TOKENS / 2), None, "holds float64"),
        (lambda path: np.save(path, np.array([[1], None], object)), None, "cannot be read"),
        (cut_short, None, "cannot be read"),
        (lambda path: np.save(path, TOKENS[:9]), None, "Use shorter windows"),
    ],
)
def test_file_that_would_be_misread_is_refused(tmp_path, write, dtype, phrase):
    write(tmp_path / "a.npy")
    with pytest.raises(Refusal, match=phrase):
        TokenShards(tmp_path / "*.npy", 10, dtype)


def test_start_reads_a_fixed_amount_of_a_terabyte_and_all_of_a_small_file(tmp_path, monkeypatch):
    def digests(pattern):
        with recording_reads() as files:
            TokenShards(pattern, 8, "uint16")
        return list(map(digest_of, (files | named_files("recipe.data", pattern)).values()))

    def bytes_read():
        with open("/proc/self/io") as counters:  # noqa: PTH123
            return int(counters.readline().split()[1])

    monkeypatch.chdir(tmp_path)
    for number in range(4):
        with (tmp_path / f"large-{number}.bin").open("wb") as file:
            file.truncate(1 << 38)
    before = bytes_read()
    assert len(digests("large-*.bin")) == 2 and bytes_read() - before < 140e6

    (tokens := np.arange(10**6).astype("u2")).tofile("small.bin")
    first, tokens[654_321] = digests("small.bin"), 0
    tokens.tofile("small.bin")
    assert not set(first) & set(digests("small.bin"))
