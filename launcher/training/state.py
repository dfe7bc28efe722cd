"""Between a live training and its `TrainState`: capture it for a save, restore it from one."""

import math
from contextlib import suppress
from typing import Any

from torch import Tensor

from launcher.base.errors import Refusal, some
from launcher.checkpoints.reader import Reader
from launcher.distributed.shard import Shard
from launcher.distributed.state import Collection, TrainState
from launcher.distributed.world import World
from launcher.inspection.writes import Backup
from launcher.model.buffers import Snapshot, register
from launcher.runs.plan import Plan
from launcher.training.averaging import evaluation_weights, is_averaging
from launcher.training.learner import Learner
from launcher.training.optimizer_state import OptimizerState
from launcher.training.phase import Phase
from launcher.training.progress import Progress

# What must be the same for a run to go on from a checkpoint, and what a message calls it.
_IDENTITY = {
    "seed": "seed",
    "shuffle": "train.shuffle",
    "data_size": "the training set's size",
    "optimizer": "the optimizer",
    "frozen": "the list of frozen parameters",
}


class LiveState:
    """The state of one rank's training. docs/checkpoints.md lists its collections and values."""

    def __init__(self, plan: Plan, learner: Learner, phase: Phase, data_size: int | None) -> None:
        self._learner = learner
        self._phase = phase
        self._optimizers = OptimizerState(learner, phase)
        self._written_by = plan.headline()
        self._identity = {
            "seed": plan.settings.seed,
            "shuffle": plan.train.shuffle,
            "data_size": data_size,
            "optimizer": ", ".join(type(o).__qualname__ for o in phase.optimizers),
            "frozen": sorted(learner.layout.frozen),
        }

    def capture(self, progress: Progress, *, is_rehearsal: bool = False) -> TrainState:
        """All ranks must call it. The result refers to live tensors."""
        learner = self._learner
        if not is_rehearsal:  # settling would average the ranks' weights under local SGD
            learner.strategy.settle()
        buffers = learner.buffers.to_save(learner.world.data)
        return self._capture(progress, learner.world, buffers, is_rehearsal)

    def capture_aside(self, progress: Progress, world: World, buffers: Snapshot) -> TrainState:
        """The same in the middle of a step, with the buffers from before it, and no collective."""
        return self._capture(progress, world, self._learner.buffers.persistent_in(buffers), False)

    def _capture(
        self, progress: Progress, world: World, buffers: dict[str, Tensor], is_rehearsal: bool
    ) -> TrainState:
        learner, strategy, scaler = self._learner, self._learner.strategy, self._phase.scaler
        optimizers = self._optimizers.capture(world)
        collections = {
            "weights": Collection(strategy.shards(), learner.layout.shapes, strategy.replica()),
            "buffers": Collection.whole(buffers if world.rank == 0 else {}),
            **optimizers.collections,
            **({} if is_rehearsal else self._averaged()),
        }
        values = {
            "step": progress.step,
            "updates": progress.updates,
            "position": progress.cursor,
            "data_witness": progress.witness,
            "schedule": {"updates": progress.updates, "steps": progress.last_step},
            "loss_scale": scaler.state_dict() if scaler else None,
            **results(progress),
            **self._identity,
            "written_by": self._written_by,
            "aliases": learner.layout.aliases,
            **optimizers.values,
        }
        if late := world.broadcast(learner.buffers.late(buffers)):
            values["late_buffers"] = late
        if "averaged" in collections or "optimizer_rest" in values:
            values["format"] = 2
        return TrainState(collections, values)

    def _averaged(self) -> dict[str, Collection]:
        """A copy of the weights to evaluate, if the optimizer trains on others."""
        if not any(map(is_averaging, self._phase.optimizers)):
            return {}
        strategy, backup = self._learner.strategy, Backup(self._learner.strategy)
        with evaluation_weights(self._phase, backup.keep):
            shards = [
                Shard(shard.name, shard.start, shard.size, shard.values.to("cpu", copy=True))
                for shard in strategy.shards()
                if shard.name in self._phase.parameters
            ]
        backup.restore()
        return {"averaged": Collection(shards, self._learner.layout.shapes, strategy.replica())}

    def restore(self, reader: Reader) -> Progress:
        """Go on from a checkpoint, or refuse if it is that of another training."""
        saved, scaler = reader.manifest, self._phase.scaler
        for key, name in _IDENTITY.items():
            if saved[key] != self._identity[key]:
                raise Refusal(
                    f"{reader.folder} cannot be continued: {name} was {saved[key]}, and is now "
                    f"{self._identity[key]}.\nChange it back, or take only the weights with "
                    f"checkpoint.init_from={reader.folder}"
                )
        self.restore_weights(reader, to_train_on=True)
        self._optimizers.restore(reader)
        if scaler and saved["loss_scale"]:
            scaler.load_state_dict(saved["loss_scale"])
        return Progress(
            cursor=saved["position"],
            step=saved["step"],
            updates=saved["updates"],
            last_step=saved["schedule"]["steps"],
            eval_loss=saved["eval_loss"],
            witness=saved.get("data_witness"),
            metrics=saved["metrics"],
        )

    def restore_weights(self, reader: Reader, *, to_train_on: bool = False) -> None:
        """Take only the weights and the buffers from a checkpoint."""
        layout, strategy = self._learner.layout, self._learner.strategy
        for name in reader.manifest.get("late_buffers", []):
            with suppress(AttributeError):  # a module that the model lacks is named below
                register(
                    self._learner.model, name, strategy.place_buffer(reader.read(f"buffers/{name}"))
                )
        self._learner.buffers.adopt(self._learner.world, source=0)
        buffers = self._learner.buffers.persistent()
        shapes = {**layout.shapes, **{name: list(buffer.shape) for name, buffer in buffers.items()}}
        keys = reader.state_keys(to_train_on=to_train_on)
        for alias, name in layout.aliases.items():  # a file may have a tied weight under any name
            if alias in keys:
                keys.setdefault(name, keys[alias])
        faults = [f"it lacks {name}" for name in shapes if name not in keys]
        faults += [
            f"the model lacks {n}" for n in keys if n not in shapes and n not in layout.aliases
        ]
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
        for shard in (*strategy.shards(), *strategy.working_shards()):
            reader.fill(shard, keys[shard.name])
        for name, buffer in buffers.items():
            buffer.copy_(reader.read(keys[name]))


def results(progress: Progress) -> dict[str, Any]:
    """The values of a checkpoint that an evaluation changes."""
    loss = progress.eval_loss
    is_finite = loss is not None and math.isfinite(loss)
    return {"eval_loss": loss if is_finite else None, "metrics": progress.metrics}
