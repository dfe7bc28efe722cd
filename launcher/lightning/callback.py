"""Follow the run through its steps and epochs, calling the module's hooks and schedulers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from launcher.base.errors import Failure, some
from launcher.base.notices import notice
from launcher.callback import Callback
from launcher.framework import Runtime
from launcher.inspection.writes import checksum
from launcher.lightning.hooks import overrides
from launcher.lightning.logs import with_plain_names
from launcher.lightning.optimization import Optimization
from launcher.lightning.project import LightningProject
from launcher.lightning.steps import ModuleSteps
from launcher.model.weights import named_tensors
from launcher.records.metrics import finite_or_none
from launcher.running import context, is_reserved


class LightningCallback(Callback):
    """Calls a LightningModule's training hooks and steps its schedulers, as a Trainer would.

    A scheduler's state may hold any object, so it is not saved. The callback's state has the step
    at which each epoch ended, with the metrics that schedulers saw, and a resume replays those.
    """

    def __init__(
        self, project: LightningProject, optimization: Optimization, steps: ModuleSteps
    ) -> None:
        self._project, self._module, self._trainer = project, project.module, project.trainer
        self._optimization, self._steps = optimization, steps
        self._state: dict[str, Any] = {"epochs": []}
        self._runtime: Runtime | None = None
        self._first_step = 0  # the steps that were done before this process began
        self._has_epoch_ended = False

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._steps.place(runtime.data)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state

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
        self._replay_schedulers(done)
        for name in ("on_fit_start", "on_train_start", "on_train_epoch_start"):
            self._call(name, self._replaying if done else _directly)
        if rates:
            self._optimization.set_rates(rates)
        for name, module in self._module.named_modules() if done else ():
            module.training = name not in in_eval_mode
        self._note_modes()
        self.copy_settings()
        if done and self._steps.module_state.has_metrics:
            notice("the module's torchmetrics start anew, as they do when Lightning resumes.")

    def _replay_schedulers(self, done: int) -> None:
        epochs, self._state["epochs"] = self._state["epochs"], []
        for end, watched in [*epochs, (done, None)]:
            while self._trainer.global_step < end:
                self._count_step()
            if watched is not None:
                self._optimization.advance("epoch", self._trainer.current_epoch + 1)
                self._count_epoch(watched)

    def on_step_start(self) -> None:
        self._call(
            "on_train_batch_start", _not_skipping, _UnavailableArgument("batch"), self.batch_index
        )
        self.copy_settings()
        self._steps.begin_step()

    def on_step_end(self, metrics: Mapping[str, Any]) -> None:
        index = self.batch_index
        self._state.pop("evaluation", None)
        self._steps.end_step()
        self._count_step()
        self._call(
            "on_train_batch_end",
            _directly,
            _UnavailableArgument("outputs"),
            _UnavailableArgument("batch"),
            index,
        )
        self.copy_settings()

    def on_evaluation_end(self, metrics: Mapping[str, float]) -> None:
        self._state["evaluation"] = dict(metrics)

    def on_epoch_end(self) -> None:
        self._has_epoch_ended = True
        if self._has_taken_steps:  # otherwise, it is closed only if another epoch follows
            self._close_epoch()

    def on_epoch_start(self) -> None:
        if not self._has_epoch_ended:  # `on_train_start` has begun the first one
            return
        if not self._has_taken_steps:
            self._close_epoch()
        self._count_epoch(finite_or_none(self._monitored_metrics()))
        self._call("on_train_epoch_start")
        self.copy_settings()

    def on_train_end(self) -> None:
        if self._has_taken_steps:
            for name in ("on_train_end", "on_fit_end"):
                self._call(name, partial(self._read_only, name, is_over=True))
            self._project.call_both("teardown", "fit")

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

    def _close_epoch(self) -> None:
        """Call `on_train_epoch_end`, and log what the module has reduced over the epoch."""
        hook, steps = "on_train_epoch_end", self._steps
        self._optimization.advance("epoch", self._trainer.current_epoch + 1)
        with steps.module_state.joined_metrics():
            with steps.closing(steps.training, hook) as results:
                self._call(hook, partial(self._read_only, hook))
            steps.training.reset()
        if self._epoch_start >= self._first_step:  # otherwise this process has seen only a part
            for name, value in results.items():
                context.log(f"train_{name}" if is_reserved(name) else name, value)

    def _call(
        self, name: str, how: Callable[[Callable[[], Any]], None] | None = None, *arguments: Any
    ) -> None:
        if not overrides(type(self._module), name):
            return
        runtime, hook = self._runtime, partial(getattr(self._module, name), *arguments)
        assert runtime

        def call() -> None:
            refusing = partial(_refuse_call, name, set(self._module.modules()))
            with (
                register_module_forward_pre_hook(refusing)
                if runtime.shards_weights
                else nullcontext()
            ):
                (how or _directly)(hook)
            self._optimization.check_same_parameters()

        with self._steps.module_state.joined_metrics():
            runtime.with_weights(name, call)
        self._note_modes()

    def _replaying(self, hook: Callable[[], Any]) -> None:
        """On a resume, a hook sets its attributes again. The checkpoint has the rest."""
        tensors = named_tensors(self._module).values()
        kept = [(tensor, tensor.to("cpu", copy=True), tensor.requires_grad) for tensor in tensors]
        hook()
        for tensor, values, learns in kept:
            tensor.copy_(values).requires_grad_(learns)

    def _read_only(self, name: str, hook: Callable[[], Any], is_over: bool = False) -> None:
        """For a hook that runs after the last checkpoint has been written."""
        before = {key: checksum(tensor) for key, tensor in named_tensors(self._module).items()}
        try:
            hook()
        except Exception as error:
            if self._trainer.global_step != self._first_step:
                raise
            notice(
                f"warning: the resume has left {name}() no step of its epoch to look at, and it "
                f"has failed with {error!r}. What it does after that line has not been done."
            )
        now = named_tensors(self._module)
        if written := [key for key in before if checksum(now[key]) != before[key]]:
            found = f"{name}() writes to {some(written)}, after the checkpoint that is exported"
            if not is_over:
                raise Failure(
                    f"{found}.\nDo that in on_train_epoch_start() or on_train_batch_end()."
                )
            notice(f"warning: {found}, so the results lack that.")


def _refuse_call(hook: str, own: set[nn.Module], module: nn.Module, arguments: Any) -> None:
    if module in own and next(module.parameters(), None) is not None:
        raise Failure(
            f"{hook}() calls the model, whose weights this strategy gathers only in a step.\n"
            "Call it in on_validation_epoch_end(), or use a strategy that keeps the weights whole."
        )


def _directly(hook: Callable[[], Any]) -> None:
    hook()


def _not_skipping(hook: Callable[[], Any]) -> None:
    if hook() == -1:
        raise Failure(
            "on_train_batch_start() gives -1 to end the epoch.\nShorten the data instead."
        )


class _UnavailableArgument:
    """Stands for an argument of which each rank has only parts."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Failure(
            f"on_train_batch_start() or on_train_batch_end() uses its {self._name}, and runs once "
            "for a batch that may be split.\nDo that in training_step()."
        )

    __getattr__ = __getitem__ = __iter__ = __len__ = __float__ = _refuse
