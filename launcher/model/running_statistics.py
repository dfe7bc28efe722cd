"""BatchNorm's running statistics, as if one rank had run all of a step's micro-batches in turn.

With momentum m, n updates take a statistic from r to (1 - m)^n r + b, where b depends on the
micro-batches alone. Every rank starts from the same r and has a contiguous part of the batch, so
the ranks' maps are composed in rank order. That takes two small all-reduces in a step.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from launcher.distributed.world import World
from launcher.model.buffers import BufferSnapshot

_STATISTICS = ("running_mean", "running_var")


@torch.no_grad()
def chain_running_statistics(
    layers: Mapping[str, nn.Module], before: BufferSnapshot, data: World
) -> None:
    """Give all ranks those values, given the buffers from before the update. All must call it."""

    def old(name: str, key: str) -> Tensor:
        tensor = before[f"{name}.{key}".lstrip(".")]
        assert tensor is not None
        return tensor

    counters = {name: layer.get_buffer("num_batches_tracked") for name, layer in layers.items()}
    updates = torch.zeros(len(layers), data.size, device=data.device)  # by layer and rank
    updates[:, data.rank] = torch.stack(
        [counters[n] - old(n, "num_batches_tracked") for n in layers]
    )
    data.sum(updates)

    statistics, parts = [], []
    for (name, layer), counts in zip(layers.items(), updates, strict=True):
        seen, own, total = old(name, "num_batches_tracked"), counts[data.rank], counts.sum()
        for key in _STATISTICS:
            start, now = old(name, key).float(), layer.get_buffer(key)
            if (momentum := layer.momentum) is None:  # a plain mean over all updates so far
                part = (now - start) * (seen + own) / (seen + total).clamp(min=1)
            else:  # the change that this rank's micro-batches make, decayed by the later ranks'
                keep = 1 - momentum  # type: ignore[operator]
                later = counts[data.rank + 1 :].sum()
                part = (now - start) * keep**later
            statistics.append((now, start))
            parts.append(part)
        counters[name].copy_(seen + total.long())
    changes = data.sum(torch.cat(parts)).split([len(part) for part in parts])
    for (now, start), change in zip(statistics, changes, strict=True):
        now.copy_(start + change)
