"""Between a live training and its `TrainState`: capture it for a save, restore it from one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from launcher.base.errors import Refusal
from launcher.checkpoints import manifest
from launcher.checkpoints.reader import Reader
from launcher.distributed.state import Collection, TrainState
from launcher.distributed.world import World
from launcher.inspection.writes import WeightBackup
from launcher.model.buffers import BufferSnapshot
from launcher.optim import ema
from launcher.optim.phase import Phase
from launcher.optim.schedule_free import averaging, evaluation_weights
from launcher.records.metrics import finite_or_none
from launcher.records.plan import Plan
from launcher.training.checkpointing import recipe_state
from launcher.training.checkpointing.callback_state import CallbackState
from launcher.training.checkpointing.loading import load_weights
from launcher.training.checkpointing.optimizer_state import OptimizerState
from launcher.training.runner import ModelRunner
from launcher.training.state import EarlyStoppingState, TrainerState

# What must be the same for a run to go on from a checkpoint, and what a message calls it.
_IDENTITY = {
    "seed": "seed",
    "shuffle": "train.shuffle",
    "data_size": "the training set's size",
    "phase_names": "the list of phases",
    "optimizer": "the optimizer",
    "frozen": "the list of frozen parameters",
}
_OF_DATA = ("seed", "shuffle", "data_size")


class LiveState:
    """Captures and restores one rank's training. docs/reference/formats.md lists what it holds."""

    def __init__(
        self,
        plan: Plan,
        runner: ModelRunner,
        phases: Sequence[Phase],
        average: ema.MovingAverage | None,
        callbacks: CallbackState,
        data_size: int | None,
    ) -> None:
        self._runner = runner
        self._phases = phases
        self._ema = average
        self._callbacks = callbacks
        self._optimizers = [OptimizerState(runner, phase) for phase in phases]
        self._written_by = plan.headline()
        self._recipe_checksums: set[recipe_state.Checksum] = set()  # as of the latest capture
        self._identity = {
            "seed": plan.settings.seed,
            "shuffle": plan.train.shuffle,
            "data_size": data_size,
            "optimizer": ", ".join(type(o).__qualname__ for p in phases for o in p.optimizers),
            "phase_names": [phase.name for phase in phases if phase.name],
            "frozen": sorted(runner.layout.frozen),
        }

    @property
    def is_replicated(self) -> bool:
        """Whether every rank holds all the weights, and all the optimizers' state."""
        strategy, size = self._runner.strategy, self._runner.world.size
        replicas = [each.replica()[1] for phase in self._phases for each in phase.steppers]
        is_whole = {strategy.replica()[1], *replicas} == {size}
        return size > 1 and is_whole and not strategy.capabilities.lets_ranks_drift

    def is_all_here(self) -> bool:
        """Whether this rank has all that a checkpoint needs, so that it can save one alone.

        The recipe's state must be what all ranks last had, since a change may differ between them.
        """
        has_callbacks = self._runner.world.rank == 0 or not self._callbacks.have_state
        if not (self.is_replicated and has_callbacks):
            return False
        return self._recipe_checksums == {recipe_state.checksum(self._runner)}

    def capture(self, state: TrainerState, *, is_dry_run: bool = False) -> TrainState:
        """All ranks must call it. The result refers to live tensors."""
        runner = self._runner
        if not is_dry_run:  # `settle` would average the ranks' weights under local SGD
            runner.strategy.settle()
        buffers = runner.buffers.to_save(runner.world.data)
        return self._capture(state, runner.world, buffers, is_dry_run)

    def capture_in_step(
        self, state: TrainerState, world: World, buffers: BufferSnapshot
    ) -> TrainState:
        """The same in the middle of a step, with the buffers from before it, and no collective.

        If `world` is this rank alone, it gets the whole state, for which see `is_all_here`.
        """
        return self._capture(state, world, self._runner.buffers.persistent_in(buffers), False)

    def _capture(
        self,
        state: TrainerState,
        world: World,
        buffers: dict[str, Tensor],
        is_dry_run: bool,
    ) -> TrainState:
        runner, strategy = self._runner, self._runner.strategy
        optimizers = [each.capture(world) for each in self._optimizers]
        phases = {
            phase.name: {"loss_scale": phase.scaler and phase.scaler.state_dict(), **own.values}
            for phase, own in zip(self._phases, optimizers, strict=True)
        }
        callbacks = self._callbacks.capture(world.rank, is_dry_run)
        own_state, self._recipe_checksums = recipe_state.capture(runner, world)
        shapes, frozen = runner.layout.shapes, frozenset(runner.layout.frozen)
        collections = {
            "weights": Collection(strategy.shards(), shapes, strategy.replica(), frozen),
            "buffers": Collection.whole(buffers if world.rank == 0 else {}),
            **{key: each for own in optimizers for key, each in own.collections.items()},
            **(self._ema.collections(world.rank) if self._ema else {}),
            **own_state.collections,
            **callbacks.collections,
            **({} if is_dry_run else self._averaged()),
        }
        if world.size == 1:
            collections = {key: replace(each, replica=(0, 1)) for key, each in collections.items()}
        values = {
            "step": state.step,
            "updates": state.updates,
            "items": state.items,
            "position": state.cursor,
            "data_witness": state.data_fingerprint,
            **state.data,
            "schedule": {"updates": state.updates, "steps": state.last_step},
            **results(state),
            **self._identity,
            "written_by": self._written_by,
            "aliases": runner.layout.aliases,
            **own_state.values,
            **callbacks.values,
            **phases.get("", {"phases": phases}),
        }
        if late := world.broadcast(runner.buffers.late(buffers)):
            values["late_buffers"] = late
        if paused := runner.layout.temporarily_frozen(runner.strategy):
            values["paused"] = paused
        if state.unlogged:
            values["unlogged"] = state.unlogged
        if (
            {"averaged", ema.KEY} & collections.keys()
            or {"optimizer_rest", "phases", "paused"} & values.keys()
            or "lanes" in state.cursor
        ):
            values["format"] = 2
        if own_state.values or callbacks.values or state.data.get("generator_salts"):
            values["format"] = 4
        if self._ema and (self._ema.replaces_weights or ema.BUFFERS_KEY in collections):
            values |= {"format": 5, "ema_only": self._ema.replaces_weights}
        return TrainState(collections, values)

    def _averaged(self) -> dict[str, Collection]:
        """A copy of the weights to evaluate, if the optimizer trains on others."""
        if not averaging(self._phases):
            return {}
        strategy, backup = self._runner.strategy, WeightBackup(self._runner.strategy)
        with evaluation_weights(self._phases, backup.keep):
            shards = [
                shard.with_values(shard.values.to("cpu", copy=True))
                for shard in strategy.shards()
                if shard.name in backup
            ]
        backup.restore()
        return {"averaged": Collection(shards, self._runner.layout.shapes, strategy.replica())}

    def restore(self, reader: Reader, *, new_data: bool = False) -> TrainerState:
        """Go on from a checkpoint, or refuse if it is that of another training.

        One that another framework has written does not say what it is of.
        """
        unknown = self._identity if reader.manifest.get("is_imported") else {"phase_names": []}
        saved = {**unknown, **reader.manifest}
        for key, name in _IDENTITY.items():
            if saved[key] != self._identity[key] and not (new_data and key in _OF_DATA):
                raise Refusal(
                    f"{reader.folder} cannot be continued: {name} was {saved[key]}, and is now "
                    f"{self._identity[key]}.\nChange it back, "
                    + "read the data anew with checkpoint.load and checkpoint.new_data=true, "
                    * (key in _OF_DATA)
                    + f"or take only the weights with checkpoint.init_from={reader.folder}"
                )
        load_weights(self._runner, reader, to_train_on=True)
        self._runner.layout.freeze_temporarily(self._runner.strategy, saved.get("paused", []))
        for phase, optimizers in zip(self._phases, self._optimizers, strict=True):
            own = saved["phases"][phase.name] if phase.name else saved
            optimizers.restore(reader, own)
            if phase.scaler and own["loss_scale"]:
                phase.scaler.load_state_dict(own["loss_scale"])
        self._callbacks.restore(reader)
        return TrainerState(
            cursor=saved["position"],
            step=saved["step"],
            updates=saved["updates"],
            last_step=saved["schedule"]["steps"],
            items=saved.get("items"),
            evaluation=manifest.evaluation_in(saved),
            early_stopping=EarlyStoppingState.from_json(saved.get("trend")),
            data_fingerprint=saved.get("data_witness"),
            metrics=saved["metrics"],
            unlogged=saved.get("unlogged", []),
            stop_reason=saved.get("stop_reason"),
        )


def results(state: TrainerState) -> dict[str, Any]:
    """The values of a checkpoint that can still change once its step is saved."""
    evaluation = finite_or_none(state.evaluation)
    return {
        "eval_loss": evaluation.get("eval_loss"),
        "evaluation": evaluation,
        "trend": state.early_stopping.as_json(),
        "metrics": state.metrics,
        **({"stop_reason": state.stop_reason} if state.stop_reason else {}),
        **({"milestone": True} if state.is_milestone else {}),
    }
