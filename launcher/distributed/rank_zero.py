"""A process group of rank 0 alone, in which a recipe's `prepare`, `score` and `export` run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from launcher.distributed.world import World


class RankZeroGroup:
    """Calling it gives a context in which rank 0's default process group has only that rank.

    Metric libraries and `save_pretrained` use the default process group whenever there is one, and
    would wait for ever for the ranks that do not run that code. All ranks must create and close it.
    """

    def __init__(self, world: World, is_needed: bool) -> None:
        group = dist.new_group([0], backend="gloo") if is_needed and world.size > 1 else None
        self._group = group if world.rank == 0 else None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        default_group = dist.group.WORLD
        if self._group:
            dist.group.WORLD = self._group
        try:
            yield
        finally:
            if self._group:
                dist.group.WORLD = default_group

    def close(self) -> None:
        if self._group:
            dist.destroy_process_group(self._group)
