"""An example of a plugin: one class, and one YAML file, conf/strategy/timed_ddp.yaml.

Precision and hardware plugins are made the same way. The base classes' docstrings say what to
override, starting with launcher/strategies/base.py.
"""

import time
from typing import Any

from torch import Tensor

from launcher.strategies import DDP


class TimedDDP(DDP):
    """Writes each slow backward pass to the rank's log."""

    def __init__(self, slow_seconds: float = 1.0, **options: Any) -> None:
        super().__init__(**options)
        self.slow_seconds = slow_seconds

    def backward(self, loss: Tensor, last: bool) -> None:
        began = time.perf_counter()
        super().backward(loss, last)
        if (seconds := time.perf_counter() - began) > self.slow_seconds:
            print(f"a backward pass took {seconds:.3f} s")
