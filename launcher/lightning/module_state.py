"""What a module accumulates over an epoch: its torchmetrics' states, and its lists of outputs.

Each rank accumulates from its own samples. A hook at an epoch's end finds those of all ranks, as it
would on one device.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from launcher.base.nested import map_tensors
from launcher.distributed.world import World
from launcher.inspection.state import HANDLED_ELSEWHERE
from launcher.lightning import internals

_Path = tuple[Any, ...]  # an attribute's name, and a key if it is a dictionary of lists
_MOST_COUNTS = 1 << 14  # in a tensor that may be a table of counts


def is_metric(value: Any) -> bool:
    return any(kind.__module__ == "torchmetrics.metric" for kind in type(value).__mro__)


def _never() -> bool:
    return False


class ModuleState:
    """Joins those across the ranks, and undoes the passes that do not count."""

    def __init__(self, module: nn.Module, of_callbacks: Callable[[], Iterable[nn.Module]]) -> None:
        self._module, self._of_callbacks = module, of_callbacks
        own = set(module.modules())  # a callback's metrics stay on the device that it gives them
        self._defaults = [(m, internals.defaults_of(m)) for m in self._metrics() if m in own]
        self._added: dict[_Path, list[tuple[int, Any]]] = defaultdict(list)  # each with its order
        self._is_joined = False

    @property
    def has_metrics(self) -> bool:
        return bool(self._metrics())

    def place(self, world: World) -> None:
        self._world = world
        for metric, defaults in self._defaults:
            internals.start_from(metric, defaults, world.device)

    def _metrics(self) -> list[Any]:
        metrics = []
        holders = (self._module, *self._of_callbacks())
        for module in dict.fromkeys(each for holder in holders for each in holder.modules()):
            if is_metric(module) or type(module).__module__.startswith("torchmetrics."):
                vars(module)[HANDLED_ELSEWHERE] = True
            if is_metric(module):
                vars(module)["distributed_available_fn"] = _never  # it would count the fillers
                metrics.append(module)
        return metrics

    def _lists(self) -> dict[_Path, list[Any]]:
        found: dict[_Path, Any] = {}
        for name, value in vars(self._module).items():
            if type(value) in (dict, defaultdict) and not name.startswith("_"):
                found |= {(name, key): member for key, member in value.items()}
            found[name,] = value
        return {path: value for path, value in found.items() if type(value) is list}

    def counters(self) -> dict[str, str]:
        """On several ranks, the module's plain numbers, which nothing joins."""
        own = vars(self._module).items() if self._world.size > 1 else ()
        return {
            name: repr(value.tolist() if isinstance(value, Tensor) else value)
            for name, value in own
            if type(value) in (int, float) or (isinstance(value, Tensor) and value.ndim < 3)
            if not isinstance(value, Tensor) or value.numel() <= _MOST_COUNTS
        }

    def snapshot(self) -> Callable[[], None]:
        """The result takes back what has been gathered since."""
        states = [(metric, internals.state_of(metric)) for metric in self._metrics()]
        lengths = {path: (len(own), len(self._added[path])) for path, own in self._lists().items()}

        def undo() -> None:
            for metric, state in states:
                internals.set_state(metric, state)
            for path, own in self._lists().items():
                length, added = lengths.get(path, (0, 0))
                del own[length:], self._added[path][added:]

        return undo

    @contextmanager
    def noting(self, order: int) -> Iterator[None]:
        """Entered around a pass. `order` is its batch's place among all that the ranks get."""
        lengths = {path: len(own) for path, own in self._lists().items()}
        yield
        for path, own in self._lists().items():
            self._added[path] += [(order, item) for item in own[lengths.get(path, 0) :]]

    def without_local_items(self, value: Any) -> Any:
        """A list, or a dictionary of lists, without the outputs that are not yet joined.

        After a resume they would pass for those of all ranks.
        """
        if type(value) in (dict, defaultdict):
            return {key: self.without_local_items(member) for key, member in value.items()}
        paths = [path for path, own in self._lists().items() if own is value]
        local = {id(item) for path in paths for _, item in self._added.get(path, ())}
        count = sum(len(self._added.get(path, ())) for path in paths[:1])
        is_tail = count and all(id(item) in local for item in value[-count:])
        return value[:-count] if is_tail else value

    def join_lists(self) -> None:
        """Put all ranks' new items in each list, in the order of their samples."""
        lists, local = self._lists(), {}
        for path, added in self._added.items():
            own, items = lists.get(path, []), [item for _, item in added]
            tail = own[len(own) - len(items) :]
            if items and len(tail) == len(items) and all(map(operator.is_, tail, items)):
                del own[-len(items) :]
                local[path] = _on("cpu", added)
        self._added.clear()
        everyone = self._world.gather(local)
        for path in dict.fromkeys(path for rank in everyone for path in rank):
            added = sorted((x for rank in everyone for x in rank.get(path, [])), key=lambda x: x[0])
            holder = getattr(self._module, path[0])
            own = holder.setdefault(path[1], []) if path[1:] else holder
            own += _on(self._world.device, [item for _, item in added])

    @contextmanager
    def joined_metrics(self, *, on_rank_zero: bool = False) -> Iterator[None]:
        """Meanwhile, each metric has what all ranks have gathered. All use it alike, or one."""
        world = self._world
        if world.size == 1 or self._is_joined:
            yield
            return
        metrics = self._metrics()
        with self._joined(metrics, on_rank_zero) if metrics else nullcontext():
            yield
        for made in set(self._metrics()).difference(metrics) if world.rank else ():
            made.reset()

    @contextmanager
    def _joined(self, metrics: list[Any], on_rank_zero: bool) -> Iterator[None]:
        world = self._world
        local = list(map(internals.state_of, metrics))
        for metric, *states in zip(metrics, *world.gather(_on("cpu", local)), strict=True):
            if used := [_on(metric.device, state) for state in states if state.updates]:
                internals.set_state(metric, internals.merged_state(metric, used))
        updates = list(map(internals.updates_of, metrics))
        self._is_joined = True
        yield
        self._is_joined = False
        are_same = [internals.updates_of(m) == n for m, n in zip(metrics, updates, strict=True)]
        are_same = world.broadcast(are_same) if on_rank_zero else are_same
        for metric, own, is_same in zip(metrics, local, are_same, strict=True):
            if is_same:
                internals.set_state(metric, own)
            elif world.rank:  # rank 0's has what all have gathered, which must count once
                metric.reset()


def _on(device: Any, value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to(device), value)
