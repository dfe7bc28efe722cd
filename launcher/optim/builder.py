"""Build the optimizer that a strategy wraps, and then the optimizers of each phase."""

import copy
from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from launcher.base.errors import Unsupported
from launcher.optim.assignment import Assignment
from launcher.optim.factory import OptimizerFactory
from launcher.optim.phase import Phase
from launcher.optim.schedule_free import is_averaging
from launcher.optim.steppers import FullTensorStepper, Stepper
from launcher.records.plan import Plan
from launcher.strategies import Strategy
from launcher.strategies.proxy_optimizer import ProxyOptimizer


class OptimizerBuilder:
    """Turns `Assignment`s into `Phase`s, in two stages around the strategy's wrapping of the model.

    A strategy holds and steps exactly one optimizer. Most runs have only one, and the strategy gets
    it. With several, or with one that needs unsharded tensors, the strategy gets a
    `ProxyOptimizer`. The real ones are then built afterwards, over the tensors that the strategy
    has put into the proxy.
    """

    def __init__(self, plan: Plan, assignments: list[Assignment], strategy: Strategy) -> None:
        self._assignments, self._strategy = assignments, strategy
        self._choice = plan.choice("strategy")
        fuse = strategy.hardware.has_fused_adam
        self._factories = [
            [OptimizerFactory(target, groups, fuse) for target, groups in each.optimizers]
            for each in assignments
        ]
        self._first, *more = (factory for each in self._factories for factory in each)
        self._trained = {name for each in assignments for name in each.parameters}
        self.uses_proxy = bool(more) or self._needs_full_tensors(self._first)
        self._proxy: ProxyOptimizer | None = None

    def _needs_full_tensors(self, factory: OptimizerFactory) -> bool:
        return "state" in self._strategy.capabilities.shards and not factory.is_elementwise

    def __call__(self, tensors: Mapping[str, Tensor]) -> Optimizer:
        """Build the optimizer for the strategy, which calls this as it wraps the model."""
        if not self.uses_proxy:
            return self._first(tensors)
        self._proxy = ProxyOptimizer(
            tensor for name, tensor in tensors.items() if name in self._trained
        )
        return self._proxy

    def phases(self, shapes: Mapping[str, list[int]]) -> list[Phase]:
        """Build the phases, once the strategy holds the model and its initial weights."""
        scaler = self._strategy.precision.scaler
        phases: list[Phase] = []
        for each, factories in zip(self._assignments, self._factories, strict=True):
            names = each.parameters
            phases.append(
                Phase(
                    name=each.name,
                    every=each.every,
                    parameters=names,
                    others=frozenset(self._trained.difference(names)),
                    loss=each.loss,
                    steppers=[self._stepper(factory, shapes) for factory in factories],
                    scaler=copy.deepcopy(scaler) if phases else scaler,
                    proxy=self._proxy,
                )
            )
        return phases

    def _stepper(self, factory: OptimizerFactory, shapes: Mapping[str, list[int]]) -> Stepper:
        strategy = self._strategy
        if not self.uses_proxy:
            factory.check_adopted(self._choice)
            stepper = Stepper(factory, strategy, strategy.optimizer)
        elif self._needs_full_tensors(factory):
            stepper = FullTensorStepper(factory, strategy, shapes)
        else:
            tensors = {shard.name: shard.optimizer_key for shard in strategy.shards()}
            stepper = Stepper(factory, strategy, factory(tensors))
        has_copies = stepper.has_whole_state or any(
            shard.stepped_as is None and shard.name in self._trained
            for shard in strategy.working_shards()
        )
        if has_copies and is_averaging(stepper.optimizer):
            raise Unsupported(
                f"{self._choice} cannot run {type(stepper.optimizer).__name__}: it changes the "
                "weights outside its step, which would not reach those that the model computes "
                f"with.\nUse strategy=ddp, or strategy=fsdp with {factory.target.key}.elementwise"
                "=true if it is elementwise."
            )
        return stepper
