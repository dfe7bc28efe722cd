"""One micro-batch's loss, where the recipe's `weight` has a count for each of several means."""

from collections.abc import Mapping

import torch
from torch import Tensor

from launcher.base.errors import Failure
from launcher.model.graph import silenced

_ROUNDING = 2e-2  # of a sum that the recipe has made in half precision


def weighted_sum(
    means: Mapping[str, Tensor], counts: Mapping[str, float], totals: Mapping[str, float]
) -> Tensor:
    """A loss that, weighted by its share of all the counts, gives each mean its own share."""
    share = sum(counts.values()) / sum(totals.values())
    given = {name: means[name].float() for name in counts if name in means}
    terms = [mean * (counts[n] / totals[n] / share) for n, mean in given.items() if counts[n]]
    # A mean of nothing stays in the graph, since sharded ranks must run the same backward pass.
    terms += [silenced(mean, sparing=terms) for name, mean in given.items() if not counts[name]]
    return sum(terms[1:], terms[0])


def check_sum(means: Mapping[str, Tensor], counts: Mapping[str, float]) -> None:
    """Refuse a "loss" of the recipe's own that is not the one which will be trained on."""
    if "loss" in means and "loss" not in counts:
        terms = torch.stack([means[n].detach().float().cpu() for n in counts if n in means])
        if (means["loss"].detach().cpu() - terms.sum()).abs() > _ROUNDING * terms.abs().sum():
            raise Failure(
                f'the recipe gave a "loss" that is not the sum of {", ".join(counts)}, which its '
                'weight() counts.\nPut any factor into those means, and leave "loss" out.'
            )
