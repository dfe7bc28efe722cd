"""Make torch's classification losses means over the whole batch, however that is split.

A micro-batch's loss counts by its share `s` of the batch. A mean over `d` of the batch's `D` items
should count by `d / D`, so it is multiplied by `d / (D * s)`. Finding `D` has a cost, which only
the losses pay that need it:

- While each `d` is in proportion to its share, the factor is 1. That is assumed, and checked on the
  device. A step in which it fails is vetoed, and run again.
- From then on, ranks that have one pass each add up their `d` in the middle of it.
- Where a rank has several, each first runs without gradients, to count. So it does where the loss
  returns a `Mean`, which has a count of its own and so takes its value from that unscaled pass.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.base.errors import Failure
from launcher.base.nested import map_tensors
from launcher.data.sources import MicroBatch
from launcher.distributed.transfers import read_scalars
from launcher.distributed.world import World
from launcher.means import Mean
from launcher.model.class_losses import Call, Site, intercepting

Loss = Callable[[nn.Module, Any], Any]

_ROUNDING = 1e-5  # of a sum of class weights in fp32


class Counted(NamedTuple):
    """The denominators of one micro-batch's classification losses."""

    weight: float
    counts: dict[Call, float]
    has_own_counts: bool  # whether the loss has returned a `Mean`


@dataclass
class ClassLosses:
    """What is known of the classification losses that one loss calls. All ranks know the same."""

    is_on: bool
    per_weight: dict[Call, float] = field(default_factory=dict)  # in the order of the calls
    per_sample: dict[Site, bool] = field(default_factory=dict)  # whether it is in a loop over those
    are_uneven: bool = False  # whether a denominator has been out of proportion
    are_regular: bool = True  # whether every pass makes the same calls
    has_own_counts: bool = False  # whether it has returned a `Mean`
    has_failed: bool = False  # whether a step has had to be run again

    def covers(self, call: Call) -> bool:
        return not self.per_sample.get(call.site)

    def find_loops(self, parts: Sequence[Counted]) -> None:
        """A site that no trial has shown is left alone if a pass calls it more than once."""
        calls = {call for part in parts for call in part.counts}
        for site in {call.site for call in calls} - self.per_sample.keys():
            self.per_sample[site] = Call(site, 1) in calls

    def learn(self, parts: Sequence[Counted]) -> None:
        """Take note of the micro-batches of one batch."""
        self.find_loops(parts)
        self.has_own_counts |= any(part.has_own_counts for part in parts)
        for call in filter(self.covers, dict.fromkeys(c for part in parts for c in part.counts)):
            ratio = parts[0].counts.get(call, 0.0) / parts[0].weight
            self.are_uneven |= not math.isclose(self.per_weight.setdefault(call, ratio), ratio)
        self.are_uneven |= not self.are_in_proportion(parts)
        known = list(self.per_weight)
        self.are_regular &= all(list(filter(self.covers, p.counts)) == known for p in parts)
        self.are_uneven |= not self.are_regular

    def are_in_proportion(self, parts: Sequence[Counted]) -> bool:
        return all(
            math.isclose(
                part.counts.get(call, 0.0) / part.weight,
                parts[0].counts.get(call, 0.0) / parts[0].weight,
                rel_tol=_ROUNDING,
            )
            for call in filter(self.covers, {call for part in parts for call in part.counts})
            for part in parts
        )


class Denominators:
    """Rescales the classification losses in the passes over one global batch of some `weight`."""

    def __init__(self, known: ClassLosses, data: World, weight: float) -> None:
        self._known, self._data, self._weight = known, data, weight
        self._counted: dict[int, tuple[float, dict[Call, Tensor]]] = {}  # by micro-batch offset
        self._unscaled: dict[int, dict[str, Mean]] = {}  # likewise, from the passes that count
        self._totals: dict[Call, float] | None = None
        self._mismatches: list[Tensor | bool] = []  # whether each denominator is not as assumed
        self._has_unexpected_call = False  # or lacks one that was expected

    def counting(self, loss: Loss, micro: MicroBatch) -> Loss:
        """The loss as it is, with its denominators noted for `exchange`."""

        def counted(model: nn.Module, batch: Any) -> Any:
            counts: dict[Call, Tensor] = {}
            if micro.weight:
                self._counted[micro.offset] = micro.weight, counts
            with intercepting(lambda call, count, _: counts.__setitem__(call, count)):
                result = loss(model, batch)
            if micro.weight:
                self._unscaled[micro.offset] = _own_means(result)
            return result

        return counted

    def exchange(self) -> list[Counted]:
        """Add up what has been counted, and return its parts. All ranks must call it."""
        own = {
            offset: Counted(
                weight,
                dict(zip(d, read_scalars(list(d.values())), strict=True)),
                bool(self._unscaled.get(offset)),
            )
            for offset, (weight, d) in self._counted.items()
        }
        everyone = {
            offset: part for rank in self._data.gather(own) for offset, part in rank.items()
        }
        parts = [everyone[offset] for offset in sorted(everyone)]
        calls = {call for part in parts for call in part.counts}
        self._totals = {call: sum(part.counts.get(call, 0.0) for part in parts) for call in calls}
        return parts

    def learn(self, *, after_failure: bool) -> None:
        """Exchange the counts of a round. `after_failure`, make sure that it does not recur."""
        known = self._known
        if after_failure and known.has_failed:
            known.are_regular, known.are_uneven = known.are_regular and not known.are_uneven, True
        known.has_failed |= after_failure
        known.learn(self.exchange())
        self._mismatches, self._has_unexpected_call = [], False

    def needs_counting(self, passes: int) -> bool:
        """Whether a round must count before the first pass can be rescaled."""
        known = self._known
        can_count_meanwhile = passes == 1 and known.are_regular and not known.has_own_counts
        return known.are_uneven and self._totals is None and not can_count_meanwhile

    def rescaling(self, loss: Loss, micro: MicroBatch) -> Loss:
        """The loss with its means rescaled. Before an `exchange`, all ranks must call it."""

        def rescaled(model: nn.Module, batch: Any) -> Any:
            expected = [] if self._totals is not None else list(self._known.per_weight)
            with intercepting(partial(self._factor, micro, expected)):
                result = loss(model, batch)
            for _ in expected if self._known.are_uneven else ():  # the other ranks wait for these
                self._data.sum(torch.zeros((), device=self._data.device))
            self._has_unexpected_call |= bool(expected)
            if self._totals is None:
                is_rescaled = self._known.are_uneven and self._known.per_weight
                self._has_unexpected_call |= bool(is_rescaled and _own_means(result))
            elif unscaled := self._unscaled.get(micro.offset):
                result = {**result, **unscaled}
            # No message may be due in this step, so a gradient that is not finite tells all ranks.
            return (
                map_tensors(lambda mean: mean * math.nan, result)
                if self._has_unexpected_call
                else result
            )

        return rescaled

    def _factor(
        self, micro: MicroBatch, expected: list[Call], call: Call, count: Tensor, targets: int
    ) -> Tensor | None:
        """`expected` has the calls that this pass has yet to make."""
        total: Tensor | float
        if not self._known.covers(call):
            return None
        if self._totals is not None:
            if call not in self._totals:  # only a pass with gradients makes it
                if micro.weight and count != targets:
                    raise _uncounted()
                return None
            total = self._totals[call]
        elif expected[:1] != [call]:
            self._has_unexpected_call = True
            return None
        elif self._known.are_uneven:
            del expected[0]
            total = self._data.sum(count * bool(micro.weight))
        else:
            assumed = self._known.per_weight[expected.pop(0)] * micro.weight
            if micro.weight:
                found: Any = count.item() if count.is_cpu else count  # without waiting for a GPU
                self._mismatches.append(abs(found - assumed) > _ROUNDING * assumed)
            return None
        if not micro.weight:
            return torch.zeros_like(count)
        # Exactly 1 where it is 1 but for rounding, so that a resume repeats the same bits.
        factor = (count / (total * (micro.weight / self._weight))).nan_to_num(1.0, 1.0)
        return factor.where((factor - 1).abs() > _ROUNDING, 1.0)

    def mismatch(self) -> Tensor | bool | None:
        """Whether an assumption has failed on this rank. None on all ranks alike."""
        if self._totals is not None or not self._known.per_weight:
            return None
        return self._has_unexpected_call or reduce(operator.or_, self._mismatches or [False])

    def has_failed(self) -> bool:
        """After a skipped update: whether that was for a wrong assumption. All ranks call it."""
        return not self._data.all(not (self._has_unexpected_call or any(self._mismatches)))


def _own_means(result: Any) -> dict[str, Mean]:
    items = result.items() if isinstance(result, Mapping) else ()
    return {name: value for name, value in items if isinstance(value, Mean)}


def _uncounted() -> Failure:
    return Failure(
        "a classification loss has ignored targets or class weights, and is computed only while "
        "gradients are on, so the pass that counts its targets has missed it.\nCompute it under "
        "torch.no_grad() too, or have the recipe's weight() count the targets."
    )
