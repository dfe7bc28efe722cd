"""The class that users subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from launcher.base.errors import Refusal
from launcher.base.notices import notice
from launcher.marks import PHASE, marked

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Mapping, Sequence
    from pathlib import Path

    from torch import Tensor, nn
    from torch.utils.data import Dataset

_ALWAYS_CALLED = (
    *("model", "train_data", "loss", "eval_data", "weight", "collate"),
    *("prepare", "parameter_groups", "blocks", "export"),
)


class Recipe(ABC):
    """What to learn. A recipe never mentions devices, ranks, precision or engines.

    A subclass need not call `super().__init__()`.
    """

    step: int = 0
    """The current step, counted from 1."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.loss is Recipe.loss and marked(cls, PHASE):
            cls.loss = _no_loss  # type: ignore[method-assign]

    @abstractmethod
    def model(self) -> nn.Module:
        """Build the model, on the CPU or on the meta device."""

    @abstractmethod
    def train_data(self) -> Dataset[Any]:
        """An indexed or an iterable data set, whole: the launcher splits it between ranks."""

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Tensor | Mapping[str, Tensor]:
        """The mean loss over `batch`, or named means of which one is called "loss".

        A recipe that has phases needs it only for evaluation.
        """

    def eval_data(self) -> Dataset[Any] | Mapping[str, Dataset[Any]] | None:
        """Held-out data, or several sets of it by name."""
        return None

    def weight(self, batch: Any) -> float | Mapping[str, float]:
        """How many items the means of `loss` are over. Unless overridden, the batch's samples.

        It gets the batch on the CPU. A batch of weight 0 is left out of training. A mapping has a
        count for each of several named means, and the loss is then the sum of those means.
        """
        raise NotImplementedError

    def collate(self, samples: list[Any]) -> Any:
        from torch.utils.data import default_collate

        return default_collate(samples)

    def predict(self, model: Any, batch: Any) -> Any:
        """Tensors or lists with one item per sample, in any nesting, to be joined for `score`."""
        raise NotImplementedError

    def score(self, predictions: Any) -> Mapping[str, float]:
        """Metrics that are not means, from what `predict` gave for every evaluation sample."""
        raise NotImplementedError

    def check(self) -> None:  # noqa: B027
        """Raise `Refusal` for bad arguments. It runs before any job starts, so keep it quick."""

    def prepare(self) -> None:  # noqa: B027
        """Download or tokenise. It runs first, on rank 0 alone, outside `train.timeout`."""

    def parameter_groups(self, model: Any) -> Iterable[Any]:
        """Parameters or groups of them, as a torch optimizer takes them."""
        return list(model.parameters())

    def blocks(self, model: Any) -> Iterable[nn.Module]:
        """The units of sharding and of activation checkpointing."""
        return list(dict.fromkeys(_listed_modules(model)))

    def init_weights(self, module: nn.Module) -> None:
        """Initialise one module of a model built on the meta device, children first."""
        for name in ("reset_parameters", "_reset_parameters"):
            if reset := getattr(module, name, None):
                reset()
                return

    def export(self, model: Any, folder: Path) -> None:  # noqa: B027
        """Write what else the run should leave. It gets the plain trained model, on rank 0."""


def defines(recipe: Recipe | type[Recipe], method: str) -> bool:
    """Whether a recipe has its own version of an optional method."""
    own = getattr(recipe, method)
    return getattr(own, "__func__", own) not in (getattr(Recipe, method), _no_loss)


def check_attributes(recipe: Recipe, called: Sequence[str] = _ALWAYS_CALLED) -> None:
    """Refuse an attribute that hides a method which the launcher is going to call."""
    from torch import nn

    for name in called:
        value = getattr(recipe, name)
        # A module can be called, but a network or one of torch's criteria is not such a method.
        is_network = isinstance(value, nn.Module) and name in ("model", "blocks")
        is_criterion = name == "loss" and type(value).__module__.startswith("torch.nn.")
        if not callable(value) or is_network or is_criterion:
            raise Refusal(
                f"{type(recipe).__name__} sets self.{name} to a {type(value).__name__}, which "
                f"hides the method Recipe.{name}().\nGive the attribute another name."
            )
    if type(recipe.step) is not int or recipe.step:
        notice(
            f"{type(recipe).__name__} sets self.step, which the launcher overwrites with the "
            "current step. Give the attribute another name."
        )


def _no_loss(self: Recipe, model: Any, batch: Any) -> Any:
    raise NotImplementedError


def _listed_modules(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules that can be called and have parameters."""
    from torch import nn

    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    for child in module.children():
        if not (is_list and type(child).forward is not nn.Module.forward):
            yield from _listed_modules(child)
        elif next(child.parameters(), None) is not None:
            yield child
