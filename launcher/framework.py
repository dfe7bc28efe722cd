"""The interface of a recipe that adapts another framework's module, as `recipe=lightning` does.

Besides a model and a loss, such a recipe brings a callback, an optimizer and an evaluator. The
launcher still runs the backward pass, the clipping and the optimizer step. This is not public.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from torch.optim import Optimizer

from launcher.callback import Callback
from launcher.checkpoints.reader import Reader
from launcher.data.sources import Source
from launcher.distributed.world import World
from launcher.recipe import Recipe
from launcher.records.plan import Plan
from launcher.records.settings import OptimizerSettings
from launcher.schedules import Schedule
from launcher.targets import Target

Metrics = dict[str, float]

FRAMEWORK_CALLBACK = "@recipe"
"""The name under which checkpoints hold the state of such a recipe's callback."""


class ModuleOptimizer(Optimizer):
    """The target of `optimizer=module`: a placeholder for the optimizer that the module makes."""

    def __init__(self, params: Iterable[Any]) -> None:
        raise NotImplementedError("it only stands in a config")


class ModuleSchedule(Schedule):
    """The target of `scheduler=module`: the module's own schedulers set the learning rates."""

    def __init__(self) -> None:
        super().__init__()


class Runtime(NamedTuple):
    """What the recipe's callback needs beyond `context`, since a module's hooks may write."""

    data: World  # the ranks that split a batch
    optimizers: Sequence[Optimizer]
    shards_weights: bool
    with_weights: Callable[[str, Callable[[], None]], None]
    """Calls a function on all ranks, seeded by its name, with whole weights that it may change."""


def is_launchers(callback: Target) -> bool:
    """Whether an entry of `callbacks` is a `Callback`. Any other is left to a `FrameworkRecipe`."""
    return isinstance(kind := callback.locate(), type) and issubclass(kind, Callback)


class FrameworkRecipe(Recipe):
    """A recipe that stands for another framework's module. All ranks call each method together."""

    plan: Plan  # set as soon as it is built
    evaluates_alone = True  # whether rank 0 evaluates all batches, and the other ranks none
    max_steps: int | None = None  # a limit on top of `train.epochs`

    @abstractmethod
    def check_callback(self, target: Target) -> None:
        """Refuse an entry of `callbacks` that is no `Callback`, unless the recipe is to run it."""

    @abstractmethod
    def late_settings(self) -> dict[str, Any]:
        """The values, by their dotted keys, that follow from the data once it has been opened."""

    @abstractmethod
    def open_checkpoint(self, path: Path, source: Source) -> Reader:
        """Present one of the framework's own files as a checkpoint that the run can go on from."""

    @abstractmethod
    def test_data(self) -> Any:
        """What the exported weights are to be scored on, if anything. Evaluations then test."""

    @abstractmethod
    def prepare_other_node(self) -> None:
        """Called after rank 0's `prepare`, on the first rank of each other node."""

    @abstractmethod
    def own_optimizer(self) -> OptimizerSettings:
        """What `optimizer=module` stands for, once `model` has been called."""

    @abstractmethod
    def attach(self, runtime: Runtime) -> Callback:
        """Called once the model is placed. Returns the callback that runs the module's hooks."""

    @abstractmethod
    def evaluator_class(self) -> Any:
        """The subclass of `Evaluator` that runs the module's own evaluation."""

    @abstractmethod
    def forget_passes(self) -> None:
        """Discard what the module has logged in this step's passes, which are to be run again."""

    @abstractmethod
    def to_save(self, value: Any) -> Any:
        """An attribute of the module as a checkpoint holds it: without one rank's own items."""

    @abstractmethod
    def before_evaluation(self) -> None:
        """Called in evaluation mode, before `predict` is called on each held-out batch."""

    @abstractmethod
    def after_evaluation(self) -> Metrics:
        """Called after the last `predict`. Returns what the module has logged."""

    @abstractmethod
    def evaluating_alone(self) -> AbstractContextManager[None]:
        """Entered on all ranks while rank 0 alone calls the evaluation's methods."""
