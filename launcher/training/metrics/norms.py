"""`train.log_norms`: the norms of each block's gradient and weights, whatever shards them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import Tensor

from launcher.distributed.transfers import read_scalars
from launcher.optim.phase import Phase
from launcher.running import context
from launcher.strategies.gradients import sum_of_squares
from launcher.training.results import StepResult
from launcher.training.runner import ModelRunner


class BlockNorms:
    """Measures the steps that are logged, for `TrainStep`.

    A parameter counts towards the innermost of the recipe's blocks that holds it, and otherwise
    towards its own module. So the squares of a step's norms add up to that of its `grad_norm`.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, layout = runner, runner.layout
        self._block_of = {name: _block_of(name, layout.blocks) for name in layout.shapes}
        self._squares: list[tuple[str, Tensor]] = []  # this rank's parts, by metric
        self._update = 0  # of the step, which those are from

    @property
    def _is_due(self) -> bool:
        return self._runner.settings.train.logs_at(self._runner.step, context.total_steps or 0)

    def add_gradients(self, phase: Phase) -> None:
        """Call it before they are unscaled. An engine may bring them a few parameters at a time."""
        if not self._is_due:
            return
        if self._update != self._runner.update:  # only a step's last update is reported
            self._update, self._squares = self._runner.update, []
        trained = set(phase.parameters)
        shards = [shard for shard in self._runner.strategy.shards() if shard.name in trained]
        gradients = (
            (shard.name, shard.within(gradient))
            for shard in shards
            if (gradient := shard.optimizer_key.grad) is not None
        )
        self._add(_gradient_metric(phase), gradients, phase.loss_scale)

    def finish(self, phases: Sequence[Phase], result: StepResult) -> dict[str, float]:
        """The metrics of a step that is complete. All ranks must call it."""
        if not self._is_due:
            return {}
        strategy, world = self._runner.strategy, self._runner.world
        self._add("weight_norm", ((shard.name, shard.values) for shard in strategy.shards()))
        updated = [phase for phase in phases if phase.name in result.updated]
        groups = [(_gradient_metric(phase), phase.parameters) for phase in updated]
        totals = {
            f"{metric}/{self._block_of[name]}": 0.0
            for metric, names in (*groups, ("weight_norm", list(self._block_of)))
            for name in names
        }
        parts, self._squares = self._squares, []
        for (name, _), square in zip(parts, read_scalars([s for _, s in parts]), strict=True):
            totals[name] += square
        squares, replicas = list(totals.values()), strategy.replica()[1]
        # Replicas need no collective, so one of them can still log the step if another is lost.
        if replicas < world.size or strategy.capabilities.lets_ranks_drift:
            squares = [total / replicas for total in world.sum_numbers(squares)]
        return dict(zip(totals, map(math.sqrt, squares), strict=True))

    def _add(self, metric: str, tensors: Iterable[tuple[str, Tensor]], scale: float = 1.0) -> None:
        by_block = defaultdict(list)
        for name, tensor in tensors:
            if tensor.numel() and tensor.is_floating_point():
                by_block[self._block_of[name]].append(tensor)
        for block, own in by_block.items():
            square = sum_of_squares(own, self._runner.world.device)
            self._squares.append((f"{metric}/{block}", square / scale**2))


def _block_of(parameter: str, blocks: Sequence[str]) -> str:
    holders = (block for block in blocks if parameter.startswith(f"{block}."))
    return next(holders, parameter.rpartition(".")[0] or parameter)


def _gradient_metric(phase: Phase) -> str:
    return f"{phase.name}_grad_norm" if phase.name else "grad_norm"
