from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from launcher.distributed.world import World


class RankZeroGroup:
    """Lets rank 0 run a recipe's code as if it were the only rank. All ranks make and close it.

    Metric libraries and `save_pretrained` use the default process group whenever there is one, and
    would wait for ever for the ranks that do not run that code.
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
