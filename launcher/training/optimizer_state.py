"""An optimizer's state as collections of shards and JSON values, and back again."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from launcher.base.errors import Failure, Refusal
from launcher.checkpoints.reader import Reader
from launcher.distributed.shard import Shard
from launcher.distributed.state import Collection, TrainState
from launcher.training.learner import Learner
from launcher.training.phase import Phase

# State that is one number for a whole tensor. The names matter only for a parameter that is itself
# one number, where the shape cannot tell.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")


class OptimizerState:
    """Captures and restores the state of a phase's optimizers, by the parameters' names."""

    def __init__(self, learner: Learner, phase: Phase) -> None:
        self._learner = learner
        self._phase = phase
        self._groups_at_start = self._plain_groups()

    def capture(self) -> TrainState:
        """All ranks must call it."""
        strategy, shapes = self._learner.strategy, self._learner.layout.shapes
        shards: dict[str, list[Shard]] = defaultdict(list)
        whole_shapes: dict[str, dict[str, Sequence[int]]] = defaultdict(dict)
        scalars: dict[str, dict[str, Any]] = defaultdict(dict)
        state = {key: value for o in self._phase.optimizers for key, value in o.state.items()}
        for shard in strategy.shards():
            for kind, value in state.get(shard.optimizer_key, {}).items():
                if value is None:
                    continue
                if scalar := _as_scalar(kind, value, shard):
                    scalars[shard.name][kind] = scalar
                else:
                    part, shape = _as_shard(kind, value, shard, shapes[shard.name])
                    shards[kind].append(part)
                    whole_shapes[kind][shard.name] = shape
        collections = {
            f"optimizer/{kind}": Collection(shards[kind], whole_shapes[kind], strategy.replica())
            for kind in shards
        }
        # Some optimizers keep a running value in their groups. The rest comes from the config.
        changed = [
            {key: value for key, value in now.items() if key not in start or value != start[key]}
            for start, now in zip(self._groups_at_start, self._plain_groups(), strict=True)
        ]
        everywhere = self._learner.world.gather(dict(scalars))
        merged = {name: values for rank in everywhere for name, values in rank.items()}
        return TrainState(collections, {"optimizer_scalars": merged, "optimizer_groups": changed})

    def restore(self, reader: Reader) -> None:
        strategy, scalars = self._learner.strategy, reader.manifest["optimizer_scalars"]
        kinds = defaultdict(list)
        for key in reader.keys("optimizer"):
            _, kind, name = key.split("/", 2)
            kinds[name].append(kind)
        owners = {
            parameter: optimizer
            for optimizer in self._phase.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }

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
            if kinds[name] or name in scalars:
                optimizer = owners.get(shard.optimizer_key, self._phase.optimizers[0])
                self._restore_one(reader, optimizer, shard, kinds[name], scalars.get(name, {}))
        for group, saved in zip(
            self._phase.groups, reader.manifest["optimizer_groups"], strict=False
        ):
            group.update(saved)

    def _restore_one(
        self,
        reader: Reader,
        optimizer: Optimizer,
        shard: Shard,
        kinds: list[str],
        scalars: Mapping[str, Any],
    ) -> None:
        state = optimizer.state[shard.optimizer_key]
        for kind, saved in scalars.items():
            state[kind] = _from_scalar(saved, shard, optimizer.defaults)
        for kind in kinds:
            key = f"optimizer/{kind}/{shard.name}"
            if reader.shape(key) != self._learner.layout.shapes[shard.name]:
                state[kind] = reader.read(key).to(shard.storage)
                continue
            if kind not in state:
                state[kind] = torch.zeros_like(shard.storage.detach())
            reader.fill(replace(shard, storage=state[kind]), key)

    def _plain_groups(self) -> list[dict[str, Any]]:
        """The plain values in the groups, apart from the rate, which is scheduled."""
        return [
            {
                key: value
                for key, value in group.items()
                if isinstance(value, int | float) and not key.endswith("lr")
            }
            for group in self._phase.groups
        ]


def _as_scalar(kind: str, value: Any, shard: Shard) -> dict[str, Any] | None:
    if isinstance(value, int | float | str):
        return {"value": value, "dtype": None}
    is_number = isinstance(value, Tensor) and value.ndim == 0
    if is_number and (shard.storage.ndim or kind in _SCALAR_STATE):
        return {"value": value.item(), "dtype": str(value.dtype).removeprefix("torch.")}
    return None


def _from_scalar(saved: dict[str, Any], shard: Shard, defaults: dict[str, Any]) -> Tensor | Any:
    if saved["dtype"] is None:
        return saved["value"]
    on_device = defaults.get("fused") or defaults.get("capturable")
    device = shard.storage.device if on_device else "cpu"
    return torch.tensor(saved["value"], dtype=getattr(torch, saved["dtype"]), device=device)


def _as_shard(kind: str, value: Any, shard: Shard, shape: list[int]) -> tuple[Shard, list[int]]:
    """The shard of one piece of a parameter's state, and that piece's whole shape."""
    if not isinstance(value, Tensor):
        raise Failure(
            f"the optimizer's state {kind} is a {type(value).__name__}, and a checkpoint "
            "holds only tensors and numbers."
        )
    if value.shape == shard.storage.shape:
        return replace(shard, storage=value), shape
    if list(shard.storage.shape) == shape:  # such as Adafactor's, of a whole parameter
        return Shard.whole(shard.name, value), list(value.shape)
    raise Failure(
        f"the optimizer's state {kind} is not elementwise, so its shards cannot be saved.\n"
        "Use strategy=ddp."
    )
