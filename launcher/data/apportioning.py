"""Divide each batch of a `Mixture` between its sources, in whole samples that track the weights.

Each source has a credit: the samples that its weights have earned so far, less those that it has
given. A batch pays out whole credits, and then favours the sources that would soonest fall a sample
behind. That is Tijdeman's rule for the chairman assignment problem (1980). With k sources and fixed
weights, it keeps every credit within 1 - 1/(2k - 2) of zero, and no rule can promise less.

The arithmetic is in integers, so it is the same on every machine and exact in JSON.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

SAMPLE = 1 << 60  # the credit that one sample takes


def apportion(
    size: int, weights: Sequence[float], credits: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Each source's samples in a batch of `size`, and its credit afterwards."""
    rates = _rates(tuple(weights))
    active = [number for number, rate in enumerate(rates) if rate]
    if sum(credits[number] for number in active):  # a source with a credit has been turned off
        credits = [0] * len(rates)
    due = [credit + size * rate if rate else 0 for credit, rate in zip(credits, rates, strict=True)]
    counts = [max(0, each // SAMPLE) for each in due]
    left = [each - count * SAMPLE for each, count in zip(due, counts, strict=True)]
    margin = SAMPLE // max(2, 2 * len(active) - 2)

    def urgency(number: int) -> tuple[bool, float]:
        """Lower is more urgent: a source that may take one more, and must do so soonest."""
        return left[number] < margin, (SAMPLE - margin - left[number]) / rates[number]

    for number in sorted(active, key=urgency)[: max(0, size - sum(counts))]:
        counts[number], left[number] = counts[number] + 1, left[number] - SAMPLE
    while sum(counts) > size:  # only just after a change of the weights
        number = min((n for n in active if counts[n]), key=left.__getitem__)
        counts[number], left[number] = counts[number] - 1, left[number] + SAMPLE
    return counts, left


@lru_cache(maxsize=1)
def _rates(weights: tuple[float, ...]) -> list[int]:
    """The weights as parts of `SAMPLE` that add up to it exactly."""
    total = sum(map(Fraction, weights))
    rates = [int(Fraction(weight) / total * SAMPLE) for weight in weights]
    rates[rates.index(max(rates))] += SAMPLE - sum(rates)
    return rates


def interleave(counts: Sequence[int]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For each place in the batch, its source and which of that source's samples it holds.

    Each source is spread evenly, so that the ranks have about equally much of each to read.
    """
    sources = np.repeat(np.arange(len(counts)), counts)
    numbers = np.concatenate([np.arange(count) for count in counts])
    order = np.argsort((numbers + 0.5) / np.asarray(counts)[sources], kind="stable")
    return sources[order], numbers[order]
