"""Choose the checkpoint that a run starts from, check that it fits, and load each rank's part."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.base.errors import Refusal, some
from launcher.checkpoints import manifest
from launcher.checkpoints.reader import Reader, read_plain_file
from launcher.checkpoints.saver import Saver
from launcher.data.order import Position
from launcher.distributed.world import World
from launcher.runs.plan import Plan
from launcher.strategies import Shard
from launcher.training.learner import Learner
from launcher.training.progress import Progress

_IDENTITY = {
    "seed": "seed",
    "shuffle": "train.shuffle",
    "data_size": "the training set's size",
    "optimizer": "the optimizer",
    "frozen": "the list of frozen parameters",
}


def restore(plan: Plan, learner: Learner, saver: Saver, beat: Callable[[], None]) -> Progress:
    """The run's own checkpoints come first, so that a requeued job does not start over."""
    world, settings = learner.world, plan.checkpoint
    own = world.broadcast(manifest.newest_first(saver.folder))
    progress = Progress()
    if own or settings.load:
        choices = own or manifest.candidates("checkpoint.load", str(settings.load))
        reader = _newest_whole(choices, world, plan, beat)
        _check_identity(reader, saver.identity)
        _load_weights(reader, learner, beat)
        _load_optimizer(reader, learner, beat)
        progress = _load_progress(reader.manifest, learner)
        if own and world.rank == 0:
            for damaged in own[: own.index(reader.folder)]:
                _set_aside(damaged)
    elif settings.init_from and Path(settings.init_from).is_file():
        _load_weights(read_plain_file(Path(settings.init_from)), learner, beat)
    elif settings.init_from:
        choices = manifest.candidates("checkpoint.init_from", settings.init_from)
        _load_weights(_newest_whole(choices, world, plan, beat), learner, beat)
    saver.find_existing()
    return progress


def _newest_whole(
    choices: list[Path], world: World, plan: Plan, beat: Callable[[], None]
) -> Reader:
    faults: list[str] = []
    for folder in world.broadcast(choices):
        fault = None
        try:
            contents = manifest.read(folder)
            for name in list(contents["files"])[world.rank :: world.size]:
                manifest.verify(folder / name, contents["files"][name], beat)
        except manifest.Damaged as error:
            fault = str(error)
        if fault := next(filter(None, world.gather(fault)), None):
            faults.append(fault)
            continue
        for fault in faults:
            plan.notice(f"warning: {fault}, so the earlier {folder.name} is used.")
        return Reader(folder, contents)
    raise Refusal(
        "\n".join(["no checkpoint is whole:", *faults, "Restore one, or start a new run."])
    )


def _set_aside(folder: Path) -> None:
    """Its step will be saved again, and the user may still want what is left of it."""
    earlier = len(list(folder.parent.glob(f"{folder.name}.damaged*")))
    folder.rename(folder.with_name(f"{folder.name}.damaged{earlier or ''}"))


def _check_identity(reader: Reader, identity: dict[str, Any]) -> None:
    for key, name in _IDENTITY.items():
        if (saved := reader.manifest[key]) != identity[key]:
            raise Refusal(
                f"{reader.folder} cannot be continued: {name} was {saved}, and is now "
                f"{identity[key]}.\nChange it back, or take only the weights with "
                f"checkpoint.init_from={reader.folder}"
            )


def _load_weights(reader: Reader, learner: Learner, beat: Callable[[], None]) -> None:
    buffers = learner.buffers.persistent()
    shapes = {**learner.shapes, **{name: list(buffer.shape) for name, buffer in buffers.items()}}
    keys = reader.state_keys()
    for alias, name in learner.aliases.items():  # a file may have a tied weight under any name
        if alias in keys:
            keys.setdefault(name, keys[alias])
    faults = [f"it lacks {name}" for name in shapes if name not in keys]
    faults += [f"the model lacks {n}" for n in keys if n not in shapes and n not in learner.aliases]
    faults += [
        f"{name} has shape {reader.shape(keys[name])} there and {shape} here"
        for name, shape in shapes.items()
        if name in keys and reader.shape(keys[name]) != shape
    ]
    if faults:
        raise Refusal(
            f"{reader.folder} does not fit the recipe's model: {some(faults, 3)}.\n"
            "Use the recipe settings that it was trained with."
        )
    for shard in (*learner.strategy.shards(), *learner.strategy.working_shards()):
        reader.read_into(shard.values, keys[shard.name], shard.start)
        beat()
    for name, buffer in buffers.items():
        buffer.copy_(reader.read(keys[name]))


def _load_optimizer(reader: Reader, learner: Learner, beat: Callable[[], None]) -> None:
    strategy = learner.strategy
    optimizer = strategy.optimizer
    scalars = reader.manifest["optimizer_scalars"]
    kinds = defaultdict(list)
    for key in reader.tensors:
        if key.startswith("optimizer/"):
            _, kind, name = key.split("/", 2)
            kinds[name].append(kind)

    stepped = [shard for shard in strategy.working_shards() if shard.stepped_as is not None]
    first_in: dict[int, str] = {}
    for shard in (*strategy.shards(), *stepped):
        name = shard.name
        # An engine that flattens parameters into one tensor has one step count for them all.
        other = first_in.setdefault(id(shard.optimizer_key), name)
        if (scalars.get(name), kinds[name]) != (scalars.get(other), kinds[other]):
            raise Refusal(
                f"{name} and {other} have had different numbers of updates, which this strategy "
                "cannot represent.\nResume under strategy=ddp."
            )
        if not (kinds[name] or name in scalars):
            continue
        state = optimizer.state[shard.optimizer_key]
        for kind, saved in scalars.get(name, {}).items():
            state[kind] = _scalar(saved, shard, optimizer.defaults)
        for kind in kinds[name]:
            key = f"optimizer/{kind}/{name}"
            if reader.shape(key) != learner.shapes[name]:
                state[kind] = reader.read(key).to(shard.storage)
                continue
            if kind not in state:
                state[kind] = torch.zeros_like(shard.storage.detach())
            reader.read_into(shard.within(state[kind]), key, shard.start)
            beat()
    for group, saved in zip(
        optimizer.param_groups, reader.manifest["optimizer_groups"], strict=False
    ):
        group.update(saved)


def _scalar(saved: dict[str, Any], shard: Shard, defaults: dict[str, Any]) -> Tensor | Any:
    if saved["dtype"] is None:
        return saved["value"]
    on_device = defaults.get("fused") or defaults.get("capturable")
    device = shard.storage.device if on_device else "cpu"
    return torch.tensor(saved["value"], dtype=getattr(torch, saved["dtype"]), device=device)


def _load_progress(saved: manifest.Manifest, learner: Learner) -> Progress:
    scaler = learner.strategy.precision.scaler
    if scaler and saved["loss_scale"]:
        scaler.load_state_dict(saved["loss_scale"])
    return Progress(
        step=saved["step"],
        updates=saved["updates"],
        position=Position(**saved["position"]),
        eval_loss=saved["eval_loss"],
        metrics=saved["metrics"],
        planned_steps=saved["schedule"]["steps"],
    )
