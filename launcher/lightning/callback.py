"""Follow the run through its steps and epochs, calling the project's hooks and schedulers."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.base.errors import some
from launcher.base.notices import notice
from launcher.callback import Callback
from launcher.distributed.transfers import read_scalars
from launcher.framework import Runtime
from launcher.lightning.logs import with_plain_names
from launcher.lightning.optimization import Optimization
from launcher.lightning.project import LightningProject
from launcher.lightning.steps import ModuleSteps
from launcher.lightning.training_hooks import Around, TrainingHooks
from launcher.lightning.whole_batch import BATCH, OUTPUTS, Unavailable, whole_arguments
from launcher.records.metrics import finite_or_none
from launcher.running import context, is_reserved

_NO_BATCH = Unavailable("on_train_batch_start() uses its batch, which may yet be split")
_STEPS_TO_SETTLE = 2  # in which a callback may still take hold of a part of the model


class LightningCallback(Callback):
    """Calls a project's training hooks and steps its schedulers, as a Trainer would.

    A scheduler's state may hold any object, so it is not saved. The callback's state has the step
    at which each epoch ended, with the metrics that schedulers saw, and a resume replays those.
    """

    def __init__(
        self,
        project: LightningProject,
        optimization: Optimization,
        steps: ModuleSteps,
        new_data_after: str | None,
    ) -> None:
        """`new_data_after` is the run's `checkpoint.load`, if it has `checkpoint.new_data`."""
        self._new_data_after = new_data_after
        self._project, self._module, self._trainer = project, project.module, project.trainer
        self._optimization, self._steps = optimization, steps
        self._state: dict[str, Any] = {"epochs": []}
        self._runtime: Runtime | None = None
        self._first_step = 0  # the steps that were done before this process began
        self._has_epoch_ended = False
        self._of_hooks: dict[str, Tensor] = {}  # what this step's hooks have logged

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._steps.place(runtime.data)
        self._hooks = TrainingHooks(self._project, self._optimization, self._steps, runtime)
        used = (hook.used_arguments for hook in self._hooks.of("on_train_batch_end"))
        self._steps.kept_arguments = frozenset().union(*used) & {OUTPUTS, BATCH}

    def state_dict(self) -> dict[str, Any]:
        trainer, callbacks = self._trainer, self._project.callbacks
        logged = {n: v for n, v in trainer.callback_metrics.items() if isinstance(v, Tensor)}
        values = dict(zip(logged, read_scalars(list(logged.values())), strict=True))
        own = {"callbacks": callbacks.states(), "should_stop": bool(trainer.should_stop)}
        return {**self._state, **own, "callback_metrics": values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state, self._trainer.should_stop = state, state.get("should_stop", False)
        self._project.callbacks.load_states(copy.deepcopy(state.get("callbacks", {})))
        logged = state.get("callback_metrics", {}).items()
        self._trainer.callback_metrics.update({name: torch.tensor(v) for name, v in logged})

    @property
    def _epoch_start(self) -> int:
        return int(self._state["epochs"][-1][0]) if self._state["epochs"] else 0

    @property
    def _has_taken_steps(self) -> bool:
        return self._trainer.global_step > self._first_step

    @property
    def batch_index(self) -> int:
        return self._trainer.global_step - self._epoch_start

    def on_train_start(self) -> None:
        done = self._first_step = context.step
        rates, in_eval_mode = self._state.get("rates"), self._state.get("resting", [])
        has_new_data = self._new_data_after not in (None, self._state.get("new_data_after"))
        if has_new_data:  # which begins with an epoch of its own
            self._state["new_data_after"] = self._new_data_after
            self._state["epochs"] += [[done, {}]] * (done > self._epoch_start)
        self._replay_schedulers(done)
        # Lightning's own checkpoint comes before the start of the epoch that is to follow it.
        is_imported = bool(done and "imported" in self._state and "resting" not in self._state)
        begins_epoch = has_new_data or (is_imported and not self.batch_index)
        for name in ("on_fit_start", "on_train_start", "on_train_epoch_start"):
            is_repeat = done and not (name == "on_train_epoch_start" and begins_epoch)
            self._call(name, around=self._hooks.replaying if is_repeat else None)
            if is_repeat:  # which must not count twice
                self._project.callbacks.load_states(copy.deepcopy(self._state.get("callbacks", {})))
        if rates:
            self._optimization.set_rates(rates)
        for name, module in self._module.named_modules() if done and not is_imported else ():
            module.training = name not in in_eval_mode
        self._note_modes()
        self.copy_settings()
        self._hooks.look_again()
        if done and self._steps.module_state.has_metrics:
            notice("the module's torchmetrics start anew, as they do when Lightning resumes.")

    def _replay_schedulers(self, done: int) -> None:
        epochs, self._state["epochs"] = self._state["epochs"], []
        imported = self._state.get("imported", {"step": None})
        for end, watched in [*epochs, (done, None)]:
            while self._trainer.global_step < end:
                if self._trainer.global_step == imported["step"]:
                    self._optimization.take_over(imported)
                self._count_step()
            if watched is not None:
                self._optimization.advance("epoch", self._trainer.current_epoch + 1)
                self._count_epoch(watched)
        if done == imported["step"]:
            self._optimization.take_over(imported)

    def on_step_start(self) -> None:
        self._trainer.batch_index, self._of_hooks = self.batch_index, {}
        self._call_for_batch("on_train_batch_start", _NO_BATCH, self.batch_index)
        self.copy_settings()
        self._steps.begin_step()

    def on_step_end(self, metrics: Mapping[str, Any]) -> None:
        index, steps, trainer = self.batch_index, self._steps, self._trainer
        self._state.pop("evaluation", None)
        steps.end_step()
        self._count_step()
        outputs = batch = None
        if steps.kept_arguments:
            assert self._runtime
            outputs, batch = whole_arguments(steps.parts, self._runtime.data)
        self._call_for_batch("on_train_batch_end", outputs, batch, index)
        self.copy_settings()
        if self._of_hooks and self._project.logs_step():
            self._log(self._of_hooks)
        if trainer.global_step - self._first_step <= _STEPS_TO_SETTLE:
            self._hooks.look_again()
        self._stop_if_asked()

    def _call_for_batch(self, name: str, *arguments: Any) -> None:
        if self._hooks.of(name):
            self._steps.training.of_hooks = self._of_hooks
            self._call(name, *arguments)
            self._steps.training.of_hooks = None
            self._trainer.callback_metrics.update(self._of_hooks)

    def on_evaluation_end(self, metrics: Mapping[str, float]) -> None:
        self._state["evaluation"] = dict(metrics)
        self._stop_if_asked()

    def on_epoch_end(self) -> None:
        self._has_epoch_ended = True
        if self._has_taken_steps:  # otherwise, it is closed only if another epoch follows
            self._close_epoch()

    def on_epoch_start(self) -> None:
        if not self._has_epoch_ended:  # `on_train_start` has begun the first one
            return
        if not self._has_taken_steps and self._close_epoch():
            return
        self._count_epoch(finite_or_none(self._monitored_metrics()))
        self._trainer.batch_index = 0
        self._call("on_train_epoch_start")
        self._hooks.look_again()
        self.copy_settings()

    def on_train_end(self) -> None:
        if self._has_taken_steps:
            for name in ("on_train_end", "on_fit_end"):
                self._call(name, around=partial(self._hooks.read_only, name, True))
            self._project.tear_down("fit")

    def _stop_if_asked(self, *, ends_epoch: bool = False) -> bool:
        """Rank 0 decides, as the one device would: only it has seen the validation."""
        trainer = self._trainer
        if not (trainer.should_stop and trainer.is_global_zero and trainer.may_stop(ends_epoch)):
            return False
        reasons = (getattr(each, "stopping_reason_message", None) for each in trainer.callbacks)
        context.stop(next(filter(None, reasons), "trainer.should_stop was set"))
        trainer.should_stop = False  # so that a resume with more steps can go on
        return True

    def _log(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            context.log(f"train_{name}" if is_reserved(name) else name, value)

    @contextmanager
    def evaluating_alone(self) -> Iterator[None]:
        assert self._runtime
        with self._steps.on_rank_zero():
            yield
        self._optimization.follow_rank_zero(self._runtime.data)

    def _monitored_metrics(self) -> dict[str, float | None]:
        """Those of the ended epoch's metrics that a scheduler follows."""
        optimization, is_whole = self._optimization, self._epoch_start >= self._first_step
        logged = {name: float(value) for name, value in self._trainer.callback_metrics.items()}
        evaluation = self._state.get("evaluation", {})
        validated = with_plain_names({n.removeprefix("eval_"): v for n, v in evaluation.items()})
        if not is_whole and (of_training := set(optimization.monitors) - validated.keys()):
            notice(
                f"warning: {some(of_training)} covers only the steps since the resume, so the "
                "scheduler may not decide as it would have. Follow a metric of the validation."
            )
        return optimization.watched(logged | validated, is_strict=is_whole)

    def _note_modes(self) -> None:
        self._state["resting"] = [n for n, m in self._module.named_modules() if not m.training]

    def copy_settings(self) -> None:
        self._optimization.copy_to(self._runtime.optimizers if self._runtime else [])
        if self._optimization.is_edited:
            self._state["rates"] = self._optimization.rates

    def _count_step(self) -> None:
        self._trainer.global_step += 1
        self._optimization.advance("step", self.batch_index)

    def _count_epoch(self, watched: Mapping[str, float | None]) -> None:
        self._state["epochs"].append([self._trainer.global_step, watched])
        self._trainer.current_epoch = len(self._state["epochs"])
        self._optimization.advance("epoch", self._trainer.current_epoch, watched)

    def _close_epoch(self) -> bool:
        """Call `on_train_epoch_end`, and log the epoch's values. Returns whether the run stops."""
        hook, steps = "on_train_epoch_end", self._steps
        self._optimization.advance("epoch", self._trainer.current_epoch + 1)
        with steps.module_state.joined_metrics():
            with steps.closing(steps.training, hook) as results:
                guard = partial(self._hooks.read_only, hook, self._has_taken_steps)
                self._call(hook, around=guard)
            steps.training.reset()
        if self._epoch_start >= self._first_step:  # otherwise this process has seen only a part
            self._log(results)
        assert self._runtime
        return self._runtime.data.broadcast(self._stop_if_asked(ends_epoch=True))

    def _call(self, name: str, *arguments: Any, around: Around | None = None) -> None:
        if self._hooks.call(name, *arguments, around=around):
            self._note_modes()
