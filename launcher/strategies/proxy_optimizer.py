from collections.abc import Callable, Iterable

from torch import Tensor
from torch.optim import Optimizer


class ProxyOptimizer(Optimizer):
    """An optimizer for an engine to hold, while the real ones are stepped from `on_step`."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__(list(tensors), {"lr": 0.0})
        self.on_step: Callable[[], None] = lambda: None

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.on_step()
