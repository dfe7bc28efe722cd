"""An optimizer's state as collections of shards and JSON values, and back again."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from launcher.base.errors import Failure, Refusal
from launcher.base.nested import flat_tensors
from launcher.checkpoints import trees
from launcher.checkpoints.reader import Reader
from launcher.distributed.shard import Shard
from launcher.distributed.state import Collection, TrainState
from launcher.distributed.world import World
from launcher.training.learner import Learner
from launcher.training.optimizer_view import View, load, view_of
from launcher.training.phase import Phase

# State that is one number for a whole tensor. The names matter only for a parameter that is itself
# one number, where the shape cannot tell.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")
# What the config and the scheduler set in a group, and set again on a resume.
_SCHEDULED = ("params", "param_names", "betas", "lr", "initial_lr", "max_lr", "min_lr", "swa_lr")


class OptimizerState:
    """Captures and restores the state of a phase's optimizers, by the parameters' names.

    Tensors and numbers that belong to one parameter move between strategies. The rest, such as a
    list of matrices or a counter beside the groups, is stored as one tree per optimizer.
    """

    def __init__(self, learner: Learner, phase: Phase) -> None:
        self._learner = learner
        self._phase = phase
        groups = [group for o in phase.optimizers for group in view_of(o).groups]
        self._groups_at_start = [copy.deepcopy(_unscheduled(group)) for group in groups]

    def capture(self, world: World) -> TrainState:
        """All ranks must call it."""
        strategy, shapes = self._learner.strategy, self._learner.layout.shapes
        views = list(map(view_of, self._phase.optimizers))
        state = {key: value for view in views for key, value in view.state.items()}
        shards: dict[str, list[Shard]] = defaultdict(list)
        whole_shapes: dict[str, dict[str, Sequence[int]]] = defaultdict(dict)
        scalars: dict[str, dict[str, Any]] = defaultdict(dict)
        nested: dict[str, dict[str, Any]] = defaultdict(dict)
        for shard in strategy.shards():
            for kind, value in state.get(shard.optimizer_key, {}).items():
                if scalar := _as_scalar(kind, value, shard):
                    scalars[shard.name][kind] = scalar
                elif isinstance(value, Tensor) and isinstance(kind, str) and "/" not in kind:
                    part, shape = _as_shard(kind, value, shard, shapes[shard.name])
                    shards[kind].append(part)
                    whole_shapes[kind][shard.name] = shape
                else:
                    nested[shard.name][kind] = value
        collections = {
            f"optimizer/{kind}": Collection(shards[kind], whole_shapes[kind], strategy.replica())
            for kind in shards
        }
        everywhere = world.gather(dict(scalars))
        numbers, others = self._changes_to_groups([g for view in views for g in view.groups])
        values = {
            "optimizer_scalars": {name: each for rank in everywhere for name, each in rank.items()},
            "optimizer_groups": numbers,
        }
        rest = {"state": dict(nested), "groups": others, "other": [view.other for view in views]}
        if nested or any(others) or any(rest["other"]):
            tensors: dict[str, Tensor] = {}
            values["optimizer_rest"] = trees.encode(rest, "the optimizer's state_dict", tensors)
            if tensors and "state" in strategy.capabilities.shards:
                raise _not_elementwise("nested state")
            collections["optimizer_rest"] = Collection.whole(tensors, strategy.replica())
        return TrainState(collections, values)

    def _changes_to_groups(self, groups: list[dict[str, Any]]) -> tuple[list[Any], list[Any]]:
        """The numbers, and the other values, that training has changed. The config has the rest."""
        numbers, others = [], []
        for start, group in zip(self._groups_at_start, groups, strict=True):
            changed = {
                key: value
                for key, value in _unscheduled(group).items()
                if key not in start or flat_tensors([value, start[key]]) or value != start[key]
            }
            numbers.append({key: value for key, value in changed.items() if _is_number(value)})
            others.append({key: value for key, value in changed.items() if not _is_number(value)})
        return numbers, others

    def restore(self, reader: Reader) -> None:
        strategy, saved = self._learner.strategy, reader.manifest
        views = list(map(view_of, self._phase.optimizers))
        rest = {"state": {}, "groups": [], "other": [view.other for view in views]}
        if "optimizer_rest" in saved:
            if reader.keys("optimizer_rest") and "state" in strategy.capabilities.shards:
                raise Refusal(str(_not_elementwise("nested state")))
            rest = trees.decode(
                saved["optimizer_rest"],
                lambda number: reader.read(f"optimizer_rest/{number}"),
                self._learner.world.device,
            )
        self._restore_by_parameter(reader, views, rest["state"])
        groups = [group for view in views for group in view.groups]
        for changes in (saved["optimizer_groups"], rest["groups"]):
            for group, changed in zip(groups, changes, strict=False):
                group.update(changed)
        for optimizer, view, other in zip(
            self._phase.optimizers, views, rest["other"], strict=True
        ):
            load(optimizer, replace(view, other=other))

    def _restore_by_parameter(self, reader: Reader, views: list[View], nested: Any) -> None:
        strategy, scalars = self._learner.strategy, reader.manifest["optimizer_scalars"]
        kinds = defaultdict(list)
        for key in reader.keys("optimizer"):
            _, kind, name = key.split("/", 2)
            kinds[name].append(kind)
        pairs = list(zip(self._phase.optimizers, views, strict=True))
        owners = {p: pair for pair in pairs for g in pair[0].param_groups for p in g["params"]}

        stepped = [shard for shard in strategy.working_shards() if shard.stepped_as is not None]
        first_in: dict[int, str] = {}
        for shard in (*strategy.shards(), *stepped):
            name = shard.name
            # An engine that flattens parameters into one tensor has one step count for them all.
            other = first_in.setdefault(id(shard.optimizer_key), name)
            if (scalars.get(name), kinds[name]) != (scalars.get(other), kinds[other]):
                raise Refusal(
                    f"{name} and {other} have had different numbers of updates, which this "
                    "strategy cannot represent.\nResume under strategy=ddp."
                )
            if not (kinds[name] or name in scalars or name in nested):
                continue
            # Between its steps, ZeRO stage 3 leaves the groups empty.
            optimizer, view = owners.get(shard.optimizer_key, pairs[0])
            state = view.state[shard.optimizer_key]
            state.update(nested.get(name, {}))
            for kind, saved in scalars.get(name, {}).items():
                state[kind] = _from_scalar(saved, shard, optimizer.defaults)
            for kind in kinds[name]:
                self._restore_tensor(reader, state, kind, shard)

    def _restore_tensor(
        self, reader: Reader, state: dict[str, Any], kind: str, shard: Shard
    ) -> None:
        key, storage = f"optimizer/{kind}/{shard.name}", shard.storage.detach()
        # State that had its weight's dtype follows the weight into another precision.
        follows = reader.dtype(key) == reader.dtype(f"weights/{shard.name}")
        dtype = storage.dtype if follows else reader.dtype(key)
        if reader.shape(key) != self._learner.layout.shapes[shard.name]:
            state[kind] = reader.read(key).to(storage.device, dtype)
            return
        if kind not in state:
            state[kind] = torch.zeros_like(storage, dtype=dtype)
        reader.fill(replace(shard, storage=state[kind]), key)


def _unscheduled(group: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in group.items() if k not in _SCHEDULED}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _as_scalar(kind: str, value: Any, shard: Shard) -> dict[str, Any] | None:
    if value is None or _is_number(value) or isinstance(value, str):
        return {"value": value, "dtype": None}
    is_single = isinstance(value, Tensor) and value.ndim == 0
    if is_single and (shard.storage.ndim or kind in _SCALAR_STATE) and _is_number(value.item()):
        return {"value": value.item(), "dtype": str(value.dtype).removeprefix("torch.")}
    return None


def _from_scalar(saved: dict[str, Any], shard: Shard, defaults: dict[str, Any]) -> Tensor | Any:
    if saved["dtype"] is None:
        return saved["value"]
    on_device = defaults.get("fused") or defaults.get("capturable")
    device = shard.storage.device if on_device else "cpu"
    return torch.tensor(saved["value"], dtype=getattr(torch, saved["dtype"]), device=device)


def _as_shard(kind: str, value: Tensor, shard: Shard, shape: list[int]) -> tuple[Shard, list[int]]:
    """The shard of one tensor of a parameter's state, and that tensor's whole shape."""
    if value.shape == shard.storage.shape:
        return replace(shard, storage=value), shape
    if list(shard.storage.shape) == shape:  # such as Adafactor's, of a whole parameter
        return Shard.whole(shard.name, value), list(value.shape)
    raise _not_elementwise(f"state {kind}")


def _not_elementwise(what: str) -> Failure:
    return Failure(
        f"the optimizer's {what} is not elementwise, so it cannot be sharded.\nUse strategy=ddp."
    )
