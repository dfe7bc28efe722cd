"""A placeholder optimizer, for where a strategy or an engine cannot be given the real one."""

from collections.abc import Callable, Iterable

from torch import Tensor
from torch.optim import Optimizer


class ProxyOptimizer(Optimizer):
    """An optimizer whose `step` only calls `on_step`, from which the real ones are stepped.

    A strategy gets one if a run has several optimizers, or one that needs unsharded tensors.
    DeepSpeed's engine always gets one.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__(list(tensors), {"lr": 0.0})
        self.on_step: Callable[[], None] = lambda: None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.on_step()
