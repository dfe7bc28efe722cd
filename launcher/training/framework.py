"""A recipe that stands for another trainer's module, and so needs to be told more than others.

This is not public. A guest still leaves the backward pass, the clipping and the step to the loop.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch.optim import Optimizer

from launcher.distributed.world import World
from launcher.recipe import Recipe
from launcher.runs.plan import Plan
from launcher.runs.settings import OptimizerSettings
from launcher.schedules import Schedule

Metrics = dict[str, float]


class ModuleOptimizer(Optimizer):
    """`optimizer=module` names this in place of the optimizer that a guest will bring."""

    def __init__(self, params: Iterable[Any]) -> None:
        raise NotImplementedError("it only stands in a config")


class ModuleSchedule(Schedule):
    """`scheduler=module` names this where a guest sets the rates itself."""

    def __init__(self) -> None:
        super().__init__()


class Host(NamedTuple):
    """What a guest is lent by the loop that trains it."""

    data: World  # the ranks that split a batch
    optimizers: Sequence[Optimizer]
    shards_weights: bool
    with_weights: Callable[[str, Callable[[], None]], None]
    """Calls a function on all ranks, with a seed for its name, and whole weights in the model."""


class FrameworkRecipe(Recipe):
    """All ranks call each method together. An evaluation is `predict` on every held-out batch."""

    plan: Plan  # set as soon as it is built
    evaluates_alone = True  # whether rank 0 evaluates all batches, and the other ranks none

    @abstractmethod
    def prepare_other_node(self) -> None:
        """After rank 0's `prepare`, on the first rank of each other node."""

    @abstractmethod
    def own_optimizer(self) -> OptimizerSettings:
        """What `optimizer=module` stands for, once `model` has been called."""

    @abstractmethod
    def attach(self, host: Host) -> None:
        """The model has been placed, and has its weights."""

    @abstractmethod
    def begin(self, done: int, memory: dict[str, Any]) -> None:
        """Go on after `done` steps. Checkpoints hold `memory`, so it must be kept as JSON."""

    @abstractmethod
    def before_step(self) -> None: ...

    @abstractmethod
    def forget_passes(self) -> None:
        """The step's passes so far do not count, and are to be run again."""

    @abstractmethod
    def after_step(self) -> None: ...

    @abstractmethod
    def next_epoch(self, evaluation: Mapping[str, Any]) -> Metrics:
        """End an epoch, and begin the next. Returns the metrics of the one that has ended."""

    @abstractmethod
    def finish(self) -> Metrics:
        """The run is over and saved. Returns the metrics of its last epoch."""

    @abstractmethod
    def before_evaluation(self) -> None: ...

    @abstractmethod
    def after_evaluation(self) -> Metrics: ...

    @abstractmethod
    def evaluating_alone(self) -> AbstractContextManager[None]:
        """Entered on all ranks while rank 0 alone calls the evaluation's methods."""
