"""Between a live training and its `TrainState`: capture it for a save, restore it from one."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from launcher.base.errors import Refusal
from launcher.checkpoints import manifest
from launcher.checkpoints.reader import Reader
from launcher.distributed.state import Collection, TrainState
from launcher.distributed.world import World
from launcher.inspection.writes import Backup
from launcher.model.buffers import Snapshot
from launcher.optim import ema
from launcher.optim.phase import Phase
from launcher.optim.schedule_free import averaging, evaluation_weights
from launcher.runs.metrics import finite_or_none
from launcher.runs.plan import Plan
from launcher.training.checkpointing import recipe_state
from launcher.training.checkpointing.loading import load_weights
from launcher.training.checkpointing.optimizer_state import OptimizerState
from launcher.training.runner import Learner
from launcher.training.state import Progress, Trend

# What must be the same for a run to go on from a checkpoint, and what a message calls it.
_IDENTITY = {
    "seed": "seed",
    "shuffle": "train.shuffle",
    "data_size": "the training set's size",
    "phase_names": "the list of phases",
    "optimizer": "the optimizer",
    "frozen": "the list of frozen parameters",
}


class LiveState:
    """The state of one rank's training. docs/checkpoints.md lists its collections and values."""

    def __init__(
        self,
        plan: Plan,
        learner: Learner,
        phases: Sequence[Phase],
        average: ema.MovingAverage | None,
        data_size: int | None,
    ) -> None:
        self._learner = learner
        self._phases = phases
        self._average = average
        self._optimizers = [OptimizerState(learner, phase) for phase in phases]
        self._written_by = plan.headline()
        self._identity = {
            "seed": plan.settings.seed,
            "shuffle": plan.train.shuffle,
            "data_size": data_size,
            "optimizer": ", ".join(type(o).__qualname__ for p in phases for o in p.optimizers),
            "phase_names": [phase.name for phase in phases if phase.name],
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
        learner, strategy = self._learner, self._learner.strategy
        optimizers = [each.capture(world) for each in self._optimizers]
        phases = {
            phase.name: {"loss_scale": phase.scaler and phase.scaler.state_dict(), **own.values}
            for phase, own in zip(self._phases, optimizers, strict=True)
        }
        own_state = recipe_state.capture(learner, world)
        shapes, frozen = learner.layout.shapes, frozenset(learner.layout.frozen)
        collections = {
            "weights": Collection(strategy.shards(), shapes, strategy.replica(), frozen),
            "buffers": Collection.whole(buffers if world.rank == 0 else {}),
            **{key: each for own in optimizers for key, each in own.collections.items()},
            **({ema.KEY: self._average.collection()} if self._average else {}),
            **own_state.collections,
            **({} if is_rehearsal else self._averaged()),
        }
        values = {
            "step": progress.step,
            "updates": progress.updates,
            "position": progress.cursor,
            "data_witness": progress.witness,
            **progress.data,
            "schedule": {"updates": progress.updates, "steps": progress.last_step},
            **results(progress),
            **self._identity,
            "written_by": self._written_by,
            "aliases": learner.layout.aliases,
            **own_state.values,
            **phases.get("", {"phases": phases}),
        }
        if late := world.broadcast(learner.buffers.late(buffers)):
            values["late_buffers"] = late
        if paused := learner.paused():
            values["paused"] = paused
        if progress.guest:
            values["guest"] = progress.guest
        if progress.unlogged:
            values["unlogged"] = progress.unlogged
        if (
            {"averaged", ema.KEY} & collections.keys()
            or {"optimizer_rest", "phases", "paused"} & values.keys()
            or "lanes" in progress.cursor
        ):
            values["format"] = 2
        if recipe_state.KEY in values or progress.data.get("generator_salts"):
            values["format"] = 4
        return TrainState(collections, values)

    def _averaged(self) -> dict[str, Collection]:
        """A copy of the weights to evaluate, if the optimizer trains on others."""
        if not averaging(self._phases):
            return {}
        strategy, backup = self._learner.strategy, Backup(self._learner.strategy)
        with evaluation_weights(self._phases, backup.keep):
            shards = [
                shard.with_values(shard.values.to("cpu", copy=True))
                for shard in strategy.shards()
                if shard.name in backup
            ]
        backup.restore()
        return {"averaged": Collection(shards, self._learner.layout.shapes, strategy.replica())}

    def restore(self, reader: Reader) -> Progress:
        """Go on from a checkpoint, or refuse if it is that of another training."""
        saved = {"phase_names": [], **reader.manifest}
        for key, name in _IDENTITY.items():
            if saved[key] != self._identity[key]:
                raise Refusal(
                    f"{reader.folder} cannot be continued: {name} was {saved[key]}, and is now "
                    f"{self._identity[key]}.\nChange it back, or take only the weights with "
                    f"checkpoint.init_from={reader.folder}"
                )
        load_weights(self._learner, reader, to_train_on=True)
        self._learner.pause(saved.get("paused", []))
        for phase, optimizers in zip(self._phases, self._optimizers, strict=True):
            own = saved["phases"][phase.name] if phase.name else saved
            optimizers.restore(reader, own)
            if phase.scaler and own["loss_scale"]:
                phase.scaler.load_state_dict(own["loss_scale"])
        return Progress(
            cursor=saved["position"],
            step=saved["step"],
            updates=saved["updates"],
            last_step=saved["schedule"]["steps"],
            evaluation=manifest.evaluation_in(saved),
            trend=Trend.from_json(saved.get("trend")),
            witness=saved.get("data_witness"),
            metrics=saved["metrics"],
            unlogged=saved.get("unlogged", []),
            guest=saved.get("guest", {}),
        )


def results(progress: Progress) -> dict[str, Any]:
    """The values of a checkpoint that an evaluation changes."""
    evaluation = finite_or_none(progress.evaluation)
    return {
        "eval_loss": evaluation.get("eval_loss"),
        "evaluation": evaluation,
        "trend": progress.trend.as_json(),
        "metrics": progress.metrics,
    }
