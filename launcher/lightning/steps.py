"""Call a module's `training_step` and `validation_step`, and collect what they log."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from launcher.base.errors import Failure, some
from launcher.base.nested import map_tensors
from launcher.base.notices import notice
from launcher.distributed.world import World
from launcher.lightning.hooks import overrides
from launcher.lightning.internals import set_device
from launcher.lightning.logs import Logs, with_plain_names
from launcher.lightning.module_state import ModuleState
from launcher.lightning.project import HeldOut, LightningProject
from launcher.lightning.whole_batch import BATCH, OUTPUTS, Part, detached
from launcher.running import context

_WHOLE_LOSS = re.compile(
    r"((val|valid|validation|dev|eval|test)[_/. -])?loss(_epoch)?(/dataloader_idx_0)?"
)


class ModuleSteps:
    """Runs the module's steps for the recipe's `loss` and `predict`, with `self.log` redirected.

    `stage` is "validation", "test" or "predict": whose step and hooks an evaluation calls.
    """

    def __init__(
        self, project: LightningProject, stage: str, weigh: Callable[[Any], Any] | None
    ) -> None:
        self._project, self._module, self._trainer = project, project.module, project.trainer
        self.stage, self._weigh = stage, weigh
        self.kept_arguments: frozenset[int] = frozenset()  # that `on_train_batch_end` uses
        self.parts: list[Part] = []  # of the current step, if it uses any
        self.shows_averages = False  # whether `callback_metrics` has the metrics of `train.ema`
        self.module_state = ModuleState(project.module, project.callbacks.modules)
        self.training = Logs(project.package, True, project.batch_size)
        self._held_out = Logs(project.package, False, None)
        self._logs = self.training
        for logger in (self._module, *self._trainer.callbacks):
            vars(logger)["log"] = self._log
        for callback in self._trainer.callbacks:
            callback.log_dict = self._module.log_dict
        hooks = map(project.data_hook, ("on_before_batch_transfer", "on_after_batch_transfer"))
        self._transforms = list(filter(None, hooks))
        self._world = World(0, 1, torch.device("cpu"))
        self.forget_step: Callable[[], None] = lambda: None  # takes back the step's passes so far
        self._last: tuple[object, Callable[[], None]] | None = None

    def __deepcopy__(self, memo: Any) -> "ModuleSteps":
        return self  # a copy of the module logs to the same run

    def _log(self, *args: Any, **kwargs: Any) -> None:
        self._logs.log(*args, **kwargs)

    def place(self, world: World) -> None:
        self._world = world
        set_device(self._module, world.device)
        self.module_state.place(world)
        self.training.world = self._held_out.world = world
        self._trainer.global_rank = world.rank
        self._trainer.local_rank = int(os.environ.get("LOCAL_RANK", 0))

    def train(self, batch: Any, index: int) -> dict[str, Tensor]:
        """The loss of a part of the epoch's batch number `index`, and what is logged with it."""
        batch, logs, trainer = self._transformed(batch, 0), self.training, self._trainer
        with self._accounted(logs, trainer.global_step), logs.in_pass(batch):
            trainer.is_in_training_step, trainer.batch_index = True, index
            output = _call(self._module.training_step, batch, index)
            trainer.is_in_training_step = False
            if self.kept_arguments and not context.is_filler:
                self._keep_part(output, batch)
        if (loss := output.get("loss") if isinstance(output, Mapping) else output) is None:
            raise Failure(
                "training_step() gave no loss, and ranks cannot skip a batch by themselves.\n"
                "Return a loss, which may be multiplied by 0."
            )
        if logs.non_mean_names and trainer.is_split:
            notice(
                f"a step's row has the mean of {some(sorted(logs.non_mean_names))} over the "
                "batch's parts. With on_epoch, the value is exact."
            )
        logged = {f"train_{n}" if n == "loss" else n: value for n, value in logs.of_pass.items()}
        return {"loss": loss, **logged}

    def _keep_part(self, output: Any, batch: Any) -> None:
        samples, kept = int(self.training.current_batch_size()), self.kept_arguments
        weight = self._weigh(map_tensors(Tensor.cpu, batch)) if self._weigh else samples
        outputs = detached(output) if OUTPUTS in kept else None
        self.parts.append(Part(outputs, batch if BATCH in kept else None, samples, float(weight)))

    def begin_step(self) -> None:
        self.parts = []
        if self._trainer.is_split:
            self.forget_step = self._snapshot(self.training)

    @contextmanager
    def on_rank_zero(self) -> Iterator[None]:
        """Meanwhile, rank 0 is the only one, and has what all have gathered in training."""
        world = self._world
        self.module_state.join_lists()
        with self.module_state.joined_metrics(on_rank_zero=True):
            self._world = self._held_out.world = World(0, 1, world.device)
            try:
                yield
            finally:
                self._world = self._held_out.world = world
        on_host = map_tensors(Tensor.cpu, self._trainer.callback_metrics)
        self._trainer.callback_metrics.update(world.broadcast(on_host))

    def end_step(self) -> None:
        self._trainer.callback_metrics.update(self.training.end_step())

    def begin_evaluation(self) -> None:
        self._logs, self._last = self._held_out, None
        self._trainer.enter(self.stage)
        with self._joined_metrics():
            self._hook("on_{}_start")
            self._hook("on_{}_epoch_start")
        self._counters = self.module_state.counters() if self._world.size > 1 else {}

    def evaluate(self, held_out: HeldOut) -> tuple[Any, int]:
        """Returns what the step has returned, and the number of its samples."""
        loader, index, batch = held_out
        batch, logs = self._transformed(batch, loader or 0), self._held_out
        if self._world.size > 1 and not context.is_filler:
            # Where sharded ranks call the model unequally often, the loop repeats the pass.
            if self._last and self._last[0] == (loader, index):
                self._last[1]()
            self._last = (loader, index), self._snapshot(logs)
        several = () if loader is None else (loader,)
        with self._accounted(logs, (loader or 0) << 32 | index), logs.in_pass(batch, loader):
            self._hook("on_{}_batch_start", batch, index, *several)
            output = _call(getattr(self._module, f"{self.stage}_step"), batch, index, *several)
            self._hook("on_{}_batch_end", output, batch, index, *several)
            return output, int(logs.current_batch_size()) if self.stage == "predict" else 0

    def end_evaluation(self) -> dict[str, float]:
        now = self.module_state.counters() if self._counters else {}
        if own := [name for name in now if now[name] != self._counters.get(name, now[name])]:
            notice(
                f"warning: {self.stage}_step() changes self.{own[0]}, of which each rank has its "
                "own, so what is computed from it is wrong. Use recipe.split_validation=false."
            )
        with self._joined_metrics():
            with self.closing(self._held_out, f"on_{self.stage}_epoch_end") as results:
                self._hook("on_{}_epoch_end")
            self._hook("on_{}_end")
            self._held_out.reset()
        self._logs = self.training
        self._trainer.enter("training")
        losses = [name for name in results if _WHOLE_LOSS.fullmatch(name.lower())]
        others = [name for name in results if "loss" in name.lower()]
        chosen = losses or others * (len(others) == 1)
        return {"loss": results[chosen[0]], **results} if chosen else results

    @contextmanager
    def closing(self, logs: Logs, hook: str) -> Iterator[dict[str, float]]:
        """Entered around an epoch's last hook, with the metrics joined. It gives the results."""
        results: dict[str, float] = {}
        if self._world.size > 1:
            self.module_state.join_lists()
        if overrides(type(self._module), hook) or self._project.callbacks.hooks(hook):
            self.publish(logs.results())  # which the hook may read
        yield results
        results.update(logs.results())
        self.publish(results)

    def publish_hook_values(self) -> None:
        """Between the hooks of an epoch's end. Only rank 0 has these, and it decides on a stop."""
        self.publish({name: each.result().item() for name, each in self.training.of_epoch.items()})

    def _joined_metrics(self) -> AbstractContextManager[None]:
        return self.module_state.joined_metrics() if self._world.size > 1 else nullcontext()

    def publish(self, results: Mapping[str, float]) -> None:
        """Put values into `trainer.callback_metrics`."""
        is_shown = self.shows_averages or not context.is_ema
        for name, value in with_plain_names(results).items() if is_shown else ():
            self._trainer.callback_metrics[name] = torch.tensor(value)

    @contextmanager
    def _accounted(self, logs: Logs, order: int) -> Iterator[None]:
        undo = self._snapshot(logs) if context.is_filler else None
        try:
            with self.module_state.noting(order) if self._world.size > 1 else nullcontext():
                yield
        finally:
            if undo:
                undo()

    def _snapshot(self, logs: Logs) -> Callable[[], None]:
        undo_state, kept = self.module_state.snapshot(), (dict(logs.of_step), dict(logs.of_epoch))
        parts = len(self.parts)

        def undo() -> None:
            undo_state()
            logs.of_step, logs.of_epoch = map(dict, kept)
            del self.parts[parts:]

        return undo

    def _transformed(self, batch: Any, loader: int) -> Any:
        for transform in self._transforms:
            batch = transform(batch, loader)
        return batch

    def _hook(self, pattern: str, *arguments: Any) -> None:
        self._project.callbacks.call(name := pattern.format(self.stage), *arguments)
        getattr(self._module, name)(*arguments)


def _call(step: Callable[..., Any], *arguments: Any) -> Any:
    """A step need not take the numbers of its batch and its loader."""
    taken = inspect.signature(step).parameters.values()
    takes_all = any(each.kind is each.VAR_POSITIONAL for each in taken)
    return step(*arguments[: None if takes_all else len(taken)])
