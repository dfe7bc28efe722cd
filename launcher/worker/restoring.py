"""Give a newly built job its starting point: a checkpoint, `checkpoint.init_from`, or step 0."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from launcher.base.errors import Refusal
from launcher.base.notices import notice
from launcher.checkpoints import manifest, torch_file
from launcher.checkpoints.copying import inherit_best
from launcher.checkpoints.frozen import rebuild_frozen
from launcher.checkpoints.reader import Reader, read_plain_file
from launcher.checkpoints.store import Store
from launcher.data.files import digest_of
from launcher.data.sources import Source
from launcher.framework import FrameworkRecipe
from launcher.optim.ema import MovingAverage
from launcher.optim.lr_scheduler import follows_length
from launcher.records.plan import Plan
from launcher.strategies.full_tensors import by_name, gather_full_tensor
from launcher.training.checkpointing import recipe_state
from launcher.training.checkpointing.data_check import DataCheck
from launcher.training.checkpointing.live_state import LiveState
from launcher.training.checkpointing.loading import load_weights
from launcher.training.runner import ModelRunner
from launcher.training.state import TrainerState
from launcher.worker.watchdog import Watchdog


@dataclass
class Restorer:
    """Loads a checkpoint into the parts that `Session` has built. All ranks use it together."""

    plan: Plan
    runner: ModelRunner
    live: LiveState
    ema: MovingAverage | None
    store: Store
    data_check: DataCheck
    watchdog: Watchdog
    origin: Reader | None = None  # what `checkpoint.init_from` has given the weights
    origin_digest: dict[str, str] = field(default_factory=dict)  # by its key, in a run's first job

    def restore(self, source: Source) -> tuple[TrainerState, Source]:
        """Returns where the run stands, and the source that can go on from there.

        The run's own checkpoints come first, so that a requeued job does not start over.
        """
        plan, runner, store, settings = self.plan, self.runner, self.store, self.plan.checkpoint
        store.rebuild = self._rebuild_frozen
        state, reader = TrainerState(source.start), store.open_own()
        record = plan.run.load() if runner.world.rank == 0 else None
        if record and reader is None:
            plan.run.check_not_lost(record)
        if is_loaded := reader is None and bool(settings.load):
            reader = self._open_loaded(source)
        is_new_data = is_loaded and settings.new_data
        is_imported = bool(reader and reader.manifest.get("is_imported"))
        if reader:
            state = self.live.restore(reader, new_data=is_new_data)
            if is_loaded:  # those rows are the other run's
                state.unlogged = []
            if is_new_data:
                state = state.for_new_data(source.start)
            else:
                self.data_check.agree_on_generators(reader.manifest)
                source = source.resumed_at(state.cursor)
        elif settings.init_from:
            self.origin = self._load_origin(settings.init_from)
        continues_data = reader is not None and not (is_new_data or is_imported)
        # A run that `context.stop` has completed goes on only if the user asks for more.
        has_overrides = bool(record and record.pending_overrides)
        if state.stop_reason and (is_loaded or runner.world.broadcast(has_overrides)):
            state.stop_reason = None
        with self.watchdog.paused():  # large files take long to compare
            if reader and continues_data and settings.check_data:
                self.data_check.compare(source, reader.manifest)
            if (is_loaded or reader is None) and not plan.entry:
                self.origin_digest = self._digest_of_origin(reader or self.origin)
                if settings.check_data and plan.expected_data:
                    self.data_check.compare_with_earlier_run(plan.expected_data, self.origin_digest)
            if not plan.entry:
                self.data_check.remember(source, state)
            inherits = is_loaded and continues_data and settings.keep_best
            if reader and inherits and runner.world.rank == 0:
                inherit_best(reader.folder, store.folder, store.cost)
        runner.inspector.state.start(source.data)
        if reader:
            recipe_state.restore(runner.inspector.state, runner.world, reader, not is_new_data)
        if self.ema:
            self.ema.start(reader)
        store.continue_from(state.step)
        return state, source

    def set_length(self, state: TrainerState, source: Source) -> None:
        """Work out `state.last_step`, which a resume may have changed."""
        plan, planned, last_step = self.plan, state.last_step, self.plan.train.steps or 0
        if plan.train.epochs is not None:
            with self.watchdog.paused():  # a stream may have to be counted
                last_step = state.step + source.steps_left(state.cursor, plan.train.epochs)
        if isinstance(recipe := self.runner.recipe, FrameworkRecipe) and recipe.max_steps:
            last_step = min(last_step, recipe.max_steps)
        state.last_step = last_step = self.runner.world.broadcast(last_step)
        if last_step < state.step:
            key = "train.steps" if plan.train.epochs is None else "train.epochs"
            raise Refusal(
                f"the checkpoint is at step {state.step}, past the run's end at step "
                f"{last_step}.\nRaise {key}, or start again from its weights with "
                "checkpoint.init_from."
            )
        if planned in (0, last_step):
            return
        state.stop_reason = None
        if plan.deferred or follows_length(plan.settings.scheduler):
            notice(f"the schedule now spans {last_step} steps, where it spanned {planned}.")
        else:
            notice(
                f"the run now has {last_step} steps, where it had {planned}, and the scheduler's "
                "arguments are the same. Write ${total_steps:} for one that means the run's length."
            )

    def _rebuild_frozen(self, folder: Path, saved: manifest.Manifest, files: list[str]) -> bool:
        """Write damaged files of frozen weights anew, from the weights that the run began with."""
        runner, origin = self.runner, self.plan.checkpoint.init_from
        if origin and folder.parent == self.store.folder and Path(origin).exists():
            self._load_origin(origin)
        masters, shapes = by_name(runner.strategy.shards()), runner.layout.shapes

        def full_tensor(name: str) -> Tensor | None:
            if name not in shapes:
                return None
            return gather_full_tensor(masters[name], shapes[name], runner.strategy)

        is_done = rebuild_frozen(folder, saved, files, full_tensor, writes=runner.world.rank == 0)
        return runner.world.broadcast(is_done)

    def _digest_of_origin(self, reader: Reader | None) -> dict[str, str]:
        """The key names a folder, which may hold other weights when a run is repeated."""
        settings, world = self.plan.checkpoint, self.runner.world
        if reader is None:
            return {}
        key, digest = "checkpoint.load" if settings.load else "checkpoint.init_from", ""
        if world.rank == 0:
            is_file = (path := Path(settings.load or settings.init_from or "")).is_file()
            digest = digest_of([path if is_file else reader.folder / manifest.NAME])
        return {key: world.broadcast(digest)}

    def _open_loaded(self, source: Source) -> Reader:
        name, recipe = str(self.plan.checkpoint.load), self.runner.recipe
        if not Path(name).is_file():
            return self.store.open_newest(manifest.candidates("checkpoint.load", name))
        if not (isinstance(recipe, FrameworkRecipe) and torch_file.is_named(name)):
            raise Refusal(
                f"checkpoint.load={name} is a file, and a run goes on only from a folder, or from "
                "a .ckpt under recipe=lightning.\nTake its weights with checkpoint.init_from."
            )
        return recipe.open_checkpoint(Path(name), source)

    def _load_origin(self, name: str) -> Reader:
        """Give the model the weights of `checkpoint.init_from`."""
        path, settings = Path(name), self.plan.checkpoint
        if path.is_file():
            read = torch_file.read_weights if torch_file.is_named(name) else read_plain_file
            reader = read(path, self.watchdog.heartbeat)
        else:
            reader = self.store.open_newest(manifest.candidates("checkpoint.init_from", name))
        prefixes = settings.strip_prefix, settings.add_prefix
        load_weights(self.runner, reader, strict=settings.strict, prefixes=prefixes)
        return reader
