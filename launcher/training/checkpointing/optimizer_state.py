"""An optimizer's state as collections of shards and JSON values, and back again."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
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
from launcher.distributed.transfers import read_scalars
from launcher.distributed.world import World
from launcher.optim.phase import Phase
from launcher.optim.state_view import StateView, load, view_of
from launcher.optim.steppers import Stepper
from launcher.training.runner import ModelRunner

# State that is one number for a whole tensor. The names matter only for a parameter that is itself
# one number, where the shape cannot tell.
SCALAR_STATE = ("step", "mu_product", "eta", "mu")
# What the config and the scheduler set in a group, and set again on a resume.
_SCHEDULED = ("params", "param_names", "betas", "lr", "initial_lr", "max_lr", "min_lr", "swa_lr")


class OptimizerState:
    """Captures and restores the state of a phase's optimizers, by the parameters' names.

    Tensors and numbers that belong to one parameter move between strategies. The rest, such as a
    list of matrices or a counter beside the groups, is stored as a tree. A named phase has
    collections of its own, since two phases may train one parameter.
    """

    def __init__(self, runner: ModelRunner, phase: Phase) -> None:
        self._runner = runner
        self._phase = phase
        suffix = f"@{phase.name}" if phase.name else ""
        self._key, self._rest_key = f"optimizer{suffix}", f"optimizer_rest{suffix}"
        groups = [group for o in phase.optimizers for group in view_of(o).groups]
        self._groups_at_start = [copy.deepcopy(_unscheduled(group)) for group in groups]

    def capture(self, world: World) -> TrainState:
        """All ranks must call it."""
        shapes, views = self._runner.layout.shapes, list(map(view_of, self._phase.optimizers))
        shards: dict[str, list[Shard]] = defaultdict(list)
        whole_shapes: dict[str, dict[str, Sequence[int]]] = defaultdict(dict)
        scalars: dict[str, dict[str, Any]] = defaultdict(dict)
        nested: dict[str, Any] = {}
        table = trees.TensorTable(f"{world.rank}-" if world.rank else "")
        for stepper, view in zip(self._phase.steppers, views, strict=True):
            parts: dict[str, list[Shard]] = defaultdict(list)
            single = _single_numbers(view)
            replica = stepper.replica() if world.size > 1 else (0, 1)
            for shard in stepper.shards():
                others = {}
                for kind, value in view.state.get(shard.optimizer_key, {}).items():
                    if scalar := _as_scalar(kind, value, shard, single):
                        scalars[shard.name][kind] = scalar
                    elif isinstance(value, Tensor) and isinstance(kind, str) and "/" not in kind:
                        part, shape = _as_shard(kind, value, shard, shapes[shard.name])
                        parts[kind].append(part)
                        whole_shapes[kind][shard.name] = shape
                    else:
                        others[kind] = value
                if others and replica[0] == 0:
                    nested[shard.name] = self._encode(others, stepper, table)
            for kind, own in parts.items():
                shards[kind] += Collection(own, shapes, replica).to_write()
        collections = {f"{self._key}/{k}": Collection(shards[k], whole_shapes[k]) for k in shards}
        everywhere = [each for each, _ in world.collect_distinct((dict(scalars), nested))]
        numbers, changes = self._changes_to_groups([g for view in views for g in view.groups])
        values = {
            "optimizer_scalars": {name: s for rank, _ in everywhere for name, s in rank.items()},
            "optimizer_groups": numbers,
        }
        nested = {name: tree for _, rank in everywhere for name, tree in rank.items()}
        if world.rank == 0 and (nested or any(changes) or any(view.other for view in views)):
            steppers = zip(self._phase.steppers, views, strict=True)
            other = [self._encode(view.other, stepper, table) for stepper, view in steppers]
            groups = trees.encode(changes, "the optimizer's groups", table)
            values["optimizer_rest"] = trees.from_branches(
                {"state": trees.from_branches(nested), "groups": groups, "other": {"list": other}}
            )
        return TrainState({**collections, self._rest_key: Collection.whole(table)}, values)

    def _is_piecewise(self, stepper: Stepper) -> bool:
        return "state" in self._runner.strategy.capabilities.shards and not stepper.has_whole_state

    def _encode(self, value: Any, stepper: Stepper, table: trees.TensorTable) -> Any:
        before = len(table)
        tree = trees.encode(value, "the optimizer's state_dict", table)
        if len(table) > before and self._is_piecewise(stepper):
            raise _not_elementwise("nested state")
        return tree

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

    def restore(self, reader: Reader, saved: Mapping[str, Any]) -> None:
        """`saved` has the values that `capture` gave."""
        steppers, views = self._phase.steppers, list(map(view_of, self._phase.optimizers))
        rest = trees.branches(saved["optimizer_rest"]) if "optimizer_rest" in saved else {}
        nested = trees.branches(rest["state"]) if rest else {}

        def decode(tree: Any, stepper: Stepper | None = None) -> Any:
            def read(key: str) -> Tensor:
                if stepper and self._is_piecewise(stepper):
                    raise Refusal(str(_not_elementwise("nested state")))
                return reader.read(f"{self._rest_key}/{key}")

            return trees.decode(tree, read, self._runner.world.device)

        groups = [group for view in views for group in view.groups]
        for changes in (saved["optimizer_groups"], decode(rest["groups"]) if rest else []):
            for group, changed in zip(groups, changes, strict=False):
                group.update(changed)
        for number, (stepper, view) in enumerate(zip(steppers, views, strict=True)):
            if not (shards := [*stepper.shards(), *stepper.copies()]):
                continue
            for shard in (shard for shard in shards if shard.name in nested):
                view.state[shard.optimizer_key].update(decode(nested[shard.name], stepper))
            self._restore_by_parameter(reader, saved["optimizer_scalars"], stepper, view, shards)
            other = decode(rest["other"]["list"][number], stepper) if rest else view.other
            load(stepper.optimizer, replace(view, other=other))

    def _restore_by_parameter(
        self, reader: Reader, scalars: Any, stepper: Stepper, view: StateView, shards: list[Shard]
    ) -> None:
        kinds = defaultdict(list)
        for key in reader.keys(self._key):
            _, kind, name = key.split("/", 2)
            kinds[name].append(kind)
        first_in: dict[int, str] = {}
        for shard in shards:
            name = shard.name
            # A strategy that flattens parameters into one tensor has one step count for them all.
            other = first_in.setdefault(id(shard.optimizer_key), name)
            if (scalars.get(name), kinds[name]) != (scalars.get(other), kinds[other]):
                raise Refusal(
                    f"{name} and {other} have had different numbers of updates, which this "
                    "strategy cannot represent.\nResume under strategy=ddp."
                )
            if kinds[name] or name in scalars:
                state = view.state[shard.optimizer_key]
                for kind, saved in scalars.get(name, {}).items():
                    state[kind] = _from_scalar(saved, shard, stepper.optimizer.defaults)
                for kind in kinds[name]:
                    self._restore_tensor(reader, state, kind, shard)

    def _restore_tensor(
        self, reader: Reader, state: dict[str, Any], kind: str, shard: Shard
    ) -> None:
        key, storage = f"{self._key}/{kind}/{shard.name}", shard.storage.detach()
        # State that had its weight's dtype follows the weight into another precision.
        follows = reader.dtype(key) == reader.dtype(f"weights/{shard.name}")
        dtype = storage.dtype if follows else reader.dtype(key)
        if reader.shape(key) != self._runner.layout.shapes[shard.name]:
            if list(storage.shape) != self._runner.layout.shapes[shard.name]:
                raise Refusal(str(_not_elementwise(f"state {kind}")))
            state[kind] = reader.read(key).to(storage.device, dtype)
            return
        if kind not in state:
            state[kind] = torch.zeros_like(storage, dtype=dtype)
        reader.fill(replace(shard, storage=state[kind]), key)


def _unscheduled(group: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in group.items() if k not in _SCHEDULED}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _single_numbers(view: StateView) -> dict[int, float]:
    """The value of each 0-dim tensor in the state, by its id. A fused Adam's are on the GPU."""
    states = (state for key, state in view.state.items() if isinstance(key, Tensor))
    tensors = [
        v for state in states for v in state.values() if isinstance(v, Tensor) and not v.ndim
    ]
    return dict(zip(map(id, tensors), read_scalars(tensors), strict=True))


def _as_scalar(
    kind: str, value: Any, shard: Shard, single: Mapping[int, float]
) -> dict[str, Any] | None:
    if value is None or _is_number(value) or isinstance(value, str):
        return {"value": value, "dtype": None}
    if (shard.storage.ndim or kind in SCALAR_STATE) and _is_number(single.get(id(value))):
        return {"value": single[id(value)], "dtype": str(value.dtype).removeprefix("torch.")}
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
        f"the optimizer's {what} is not elementwise, so it cannot be cut into pieces.\n"
        "Use optimizer.elementwise=false."
    )
