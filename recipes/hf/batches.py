"""Collate tokenised examples into a micro-batch, by padding or by packing."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..corpus import IGNORED
from .examples import Sample

Batch = dict[str, Tensor]


def padded(samples: Sequence[Sample]) -> Batch:
    """One row per example. Padding goes on the right, where a causal model cannot see it."""
    return _rows([[sample] for sample in samples])


def packed(samples: Sequence[Sample], context: int) -> Batch:
    """Several examples per row. Position ids restart with each, so the model keeps them apart."""
    lengths = [len(ids) - 1 for ids, _ in samples]
    rows = pack(lengths, context)
    batch = _rows([[samples[number] for number in row] for row in rows])
    width = batch["inputs"].shape[1]
    runs = ([*(lengths[n] for n in row), width - sum(lengths[n] for n in row)] for row in rows)
    positions = [torch.cat([torch.arange(length) for length in row]) for row in runs]
    return {**batch, "positions": torch.stack(positions)}


def with_sources(
    arrange: Callable[[Sequence[Sample]], Batch], samples: Sequence[tuple[Sample, int]]
) -> Batch:
    """The batch that `arrange` makes, with the number of the source of each learnt token."""
    batch = arrange([sample for sample, _ in samples])
    numbers = arrange([(torch.full_like(ids, source), on) for (ids, on), source in samples])
    return {**batch, "sources": numbers["targets"]}


def pack(lengths: Sequence[int], context: int) -> list[list[int]]:
    """The examples of each row, such that there is little padding.

    Attention costs the square of a row's length, so no row is over twice the longest example.
    """
    longest, total = max(*lengths, 1), sum(lengths)
    limit = max(longest, min(context, 2 * longest))
    order = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    best, least = [[number] for number in range(len(lengths))], len(lengths) * longest
    for count in range(max(1, math.ceil(total / limit)), len(lengths)):
        if count * longest >= least:
            break
        rows: list[list[int]] = [[] for _ in range(count)]
        loads = [0] * count
        for number in order:
            rows[emptiest := loads.index(min(loads))].append(number)
            loads[emptiest] += lengths[number]
        if max(loads) <= limit and count * max(loads) < least:
            best, least = list(filter(None, rows)), count * max(loads)
    return best


def whole(samples: Sequence[Sample]) -> Batch:
    """The arguments of a model that is to compute its own loss, as transformers' Trainer has it."""
    labels = [ids.masked_fill(~learnt, IGNORED) for ids, learnt in samples]
    return {
        "input_ids": pad_sequence([ids for ids, _ in samples], batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(ids) for ids in labels], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }


def _rows(rows: Sequence[Sequence[Sample]]) -> Batch:
    inputs = [torch.cat([ids[:-1] for ids, _ in row]) for row in rows]
    wanted = [torch.cat([ids.masked_fill(~on, IGNORED)[1:] for ids, on in row]) for row in rows]
    targets = pad_sequence(wanted, batch_first=True, padding_value=IGNORED)
    return {
        "inputs": pad_sequence(inputs, batch_first=True),
        "targets": targets,
        "learnt": (targets.flatten() != IGNORED).nonzero()[
            :, 0
        ],  # on a GPU, this would synchronise
    }
