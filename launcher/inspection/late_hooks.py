"""Keep a hook that the loss adds in its first pass from being added twice.

Such code sets a flag so as to run once. Undoing a pass that does not count resets that flag, if it
is an attribute, and the next pass then adds the hook again. Whether it will cannot be known, so the
first hook stays, and stands down once the same function has been added after it.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch.utils.hooks import RemovableHandle

HookTable = dict[int, Callable[..., Any]]

_NOT_USERS = ("torch.", "launcher.strategies.", "deepspeed.", "colossalai.")


class LateHooks:
    """Watches, from its construction on, the tables that `tables` gives."""

    def __init__(self, tables: Callable[[], Iterable[HookTable]]) -> None:
        self._tables = tables
        self._first = RemovableHandle.next_id  # torch numbers all hooks in one sequence

    def make_provisional(self) -> None:
        """Call this after passes have been undone."""
        added, self._first = range(self._first, RemovableHandle.next_id), RemovableHandle.next_id
        for table in self._tables() if added else ():
            for key in [key for key in table if key in added]:
                module = getattr(_function_of(table[key]), "__module__", None) or ""
                if not module.startswith(_NOT_USERS):
                    table[key] = partial(_unless_added_again, table, added.stop, table[key])


def _unless_added_again(
    table: HookTable, first_later: int, hook: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    code = _code_of(hook)
    if any(key >= first_later and _code_of(later) is code for key, later in table.items()):
        return None
    return hook(*args, **kwargs)


def _function_of(hook: Any) -> Any:
    while isinstance(hook, partial):
        hook = hook.args[2] if hook.func is _unless_added_again else hook.func
    return hook


def _code_of(hook: Any) -> Any:
    """The same for every closure, method or instance that one definition makes."""
    return getattr(function := _function_of(hook), "__code__", type(function))
