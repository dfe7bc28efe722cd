"""Warn of a parameter that gets a gradient and a learning rate above 0, and yet never moves."""

from collections import Counter

import torch
from torch import Tensor

from launcher.base.errors import some
from launcher.base.notices import notice
from launcher.distributed.shard import Shard
from launcher.distributed.torch_internals.tensors import local_part
from launcher.distributed.transfers import read_scalars
from launcher.inspection.writes import bit_checksum
from launcher.optim.phase import Phase
from launcher.training.runner import ModelRunner

WATCHED_UPDATES = 8  # after which a parameter should have moved, even in a warm-up
_NOISE = 1e-5  # of the gradient's norm. A bias before a normalisation gets as much from rounding.


class StagnationCheck:
    """Watches one phase's first updates: the master weights, and those that the model sees."""

    def __init__(self, runner: ModelRunner, phase: Phase) -> None:
        self._runner, self._phase = runner, phase
        self._initial: dict[tuple[str, bool], Tensor] | None = None
        self._latest: dict[tuple[str, bool], Tensor] = {}
        self._with_gradient: Counter[str] = Counter()  # in how many of the watched updates
        self._is_done = False

    def before_optimizer(self, scaled_norm: float) -> None:
        """Call this in an update that has the full checks, while the shards have gradients."""
        if self._is_done:
            return
        self._latest = self._checksums()
        self._initial = self._initial or self._latest
        with_gradient = []
        for stepper in self._phase.steppers:
            groups = stepper.optimizer.param_groups
            at_rate_zero = {id(p) for group in groups if not group["lr"] for p in group["params"]}
            if any(group["lr"] for group in groups):
                with_gradient += [
                    s for s in stepper.masters() if id(s.optimizer_key) not in at_rate_zero
                ]
        norms = {s.name: norm for s in with_gradient if (norm := _gradient_norm(s)) is not None}
        values = zip(norms, read_scalars(list(norms.values())), strict=True)
        self._with_gradient.update(name for name, norm in values if norm > _NOISE * scaled_norm)

    def conclude(self) -> None:
        """All ranks must call it. After the first call, it does nothing."""
        if self._is_done or self._initial is None:
            return
        self._is_done, initial, now = True, self._initial, self._latest
        equal = read_scalars([now[key] == initial[key] for key in initial])
        moved = {key for key, is_equal in zip(initial, equal, strict=True) if not is_equal}
        with_gradient = {name for name, count in self._with_gradient.items() if count > 1}
        everyone = self._runner.world.collect((set(initial), moved, with_gradient))
        held, moved, with_gradient = (set().union(*sets) for sets in zip(*everyone, strict=True))
        # A small update rightly leaves a rounded working copy as it is, but hardly all of them.
        is_stale = not any(is_copy for _, is_copy in moved) and any(c for _, c in held)
        if still := sorted(name for name in with_gradient if (name, False) not in moved):
            notice(
                f"warning: {some(still)} has had a gradient and a learning rate above zero, and "
                "has not moved. The update may be lost in rounding: raise optimizer.lr, or use a "
                "precision with fp32 weights. Otherwise, something puts the old values back."
            )
        elif with_gradient and is_stale:
            notice(
                "warning: the optimizer has moved the master weights, and none of those that the "
                "model computes with has changed. Raise optimizer.lr, or use precision=32."
            )

    def _checksums(self) -> dict[tuple[str, bool], Tensor]:
        """By name, and by whether it is a working copy."""
        strategy, names = self._runner.strategy, set(self._phase.parameters)
        return {
            (shard.name, is_copy): bit_checksum(shard.values)
            for is_copy, shards in ((False, strategy.shards()), (True, strategy.working_shards()))
            for shard in shards
            if shard.name in names and shard.size
        }


def _gradient_norm(shard: Shard) -> Tensor | None:
    gradient = shard.optimizer_key.grad
    if gradient is None or not shard.size:
        return None
    norm: Tensor = torch.linalg.vector_norm(shard.within(local_part(gradient)))
    return norm
