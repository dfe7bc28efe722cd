"""Record the module hooks that an engine adds, so that they can be suspended.

`training/full_weights.py` suspends them while user code calls the model on gathered weights.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from launcher.distributed.torch_internals.modules import hook_tables


class EngineHooks(list[tuple[dict[int, Any], int]]):
    """The hooks that an engine added, each as the module's hook dictionary and the key in it."""

    def suspended(self) -> AbstractContextManager[None]:
        """Replace each hook with a no-op. Removing it would lose the order that engines rely on."""
        return self.wrapped(lambda _: lambda *_, **__: None)

    @contextmanager
    def wrapped(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """Temporarily replace each hook with what `wrap` makes of it."""
        kept = [(table, key, table[key]) for table, key in self if key in table]
        for table, key, hook in kept:
            table[key] = wrap(hook)
        try:
            yield
        finally:
            for table, key, hook in kept:
                table[key] = hook


@contextmanager
def recording_hooks(model: nn.Module) -> Iterator[EngineHooks]:
    """Yield a list that, on exit, holds the hooks which were registered inside the block."""
    before = [(table, set(table)) for module in model.modules() for table in hook_tables(module)]
    added = EngineHooks()
    yield added
    added += [(table, key) for table, old in before for key in table if key not in old]
