"""The hooks by which an engine gathers weights, for code that calls the model without it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from launcher.distributed.torch_internals import hook_tables


class EngineHooks(list[tuple[dict[int, Any], int]]):
    """Each one's dictionary on its module, and its key there."""

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Each keeps its place in the order, since an engine relies on that."""
        kept = [(table, key, table[key]) for table, key in self if key in table]
        for table, key, _ in kept:
            table[key] = lambda *_, **__: None
        try:
            yield
        finally:
            for table, key, hook in kept:
                table[key] = hook


@contextmanager
def noting_hooks(model: nn.Module) -> Iterator[EngineHooks]:
    """Gives a list that afterwards has the hooks which were added meanwhile."""
    before = [(table, set(table)) for module in model.modules() for table in hook_tables(module)]
    added = EngineHooks()
    yield added
    added += [(table, key) for table, old in before for key in table if key not in old]
