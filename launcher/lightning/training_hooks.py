"""Call one training hook of the callbacks and of the module, on all ranks, as on one device."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from launcher.base.errors import Failure, some
from launcher.base.notices import notice
from launcher.framework import Runtime
from launcher.inspection.writes import checksum
from launcher.lightning.callbacks import Hook
from launcher.lightning.hooks import overrides
from launcher.lightning.optimization import Optimization
from launcher.lightning.project import LightningProject
from launcher.lightning.steps import ModuleSteps
from launcher.lightning.usage import usage_of
from launcher.model.weights import named_tensors
from launcher.training.sync import on_all_ranks

Around = Callable[[Callable[[], None]], None]
"""Is given the calls of one hook, as one function, and runs it with precautions of its own."""


class TrainingHooks:
    """Gives the hooks whole weights and joined torchmetrics, unless none can reach those."""

    def __init__(
        self,
        project: LightningProject,
        optimization: Optimization,
        steps: ModuleSteps,
        runtime: Runtime,
    ) -> None:
        self._project, self._module = project, project.module
        self._optimization, self._steps, self._runtime = optimization, steps, runtime
        self._found: dict[str, list[Hook]] = {}

    def of(self, name: str) -> list[Hook]:
        """In Lightning's order: callbacks, the module, and at an epoch's end `EarlyStopping`."""
        if name not in self._found:
            callbacks, own = self._project.callbacks, self._of_module(name)
            if name == "on_train_epoch_end":
                found = [*callbacks.hooks(name, False), *own, *callbacks.hooks(name, True)]
            else:
                found = [*callbacks.hooks(name), *own]
            self._found[name] = found
        return self._found[name]

    def _of_module(self, name: str) -> list[Hook]:
        if not overrides(type(self._module), name):
            return []
        usages = usage_of(method := getattr(self._module, name), 3)
        return [Hook(method, True, frozenset(n for n in range(3) if not usages[n].is_only()))]

    def look_again(self) -> None:
        self._project.callbacks.look_again()
        self._found.clear()

    def call(self, name: str, *arguments: Any, around: Around | None = None) -> bool:
        """Returns whether the hooks may have changed the module."""
        hooks, runtime = self.of(name), self._runtime
        calls = partial(self._call_each, name, hooks, arguments)
        if not any(hook.needs_model for hook in hooks):
            if hooks:
                calls() if runtime.data.size == 1 else on_all_ranks(runtime.data, calls)
            return False

        def with_model() -> None:
            refusing = partial(_refuse_call, name, set(self._module.modules()))
            with (
                register_module_forward_pre_hook(refusing)
                if runtime.shards_weights
                else nullcontext()
            ):
                around(calls) if around else calls()
            self._optimization.check_same_parameters()

        with self._steps.module_state.joined_metrics():
            runtime.with_weights(name, with_model)
        return True

    def _call_each(self, name: str, hooks: list[Hook], arguments: tuple[Any, ...]) -> None:
        for hook in hooks:
            if name == "on_train_epoch_end" and hook is not hooks[0]:
                self._steps.publish_hook_values()  # for `EarlyStopping` to follow
            if hook.call(*arguments) == -1 and name == "on_train_batch_start":
                raise Failure(f"{name}() gives -1 to end the epoch.\nShorten the data instead.")

    def replaying(self, calls: Callable[[], None]) -> None:
        """On a resume, a hook sets its attributes again. The checkpoint has the rest."""
        tensors = named_tensors(self._module).values()
        kept = [(tensor, tensor.to("cpu", copy=True), tensor.requires_grad) for tensor in tensors]
        calls()
        for tensor, values, learns in kept:
            tensor.copy_(values).requires_grad_(learns)

    def read_only(self, name: str, has_steps: bool, calls: Callable[[], None]) -> None:
        """For a hook that runs after the last checkpoint has been written."""
        before = {key: checksum(tensor) for key, tensor in named_tensors(self._module).items()}
        try:
            calls()
        except Exception as error:
            if has_steps:
                raise
            notice(
                f"warning: the resume has left {name}() no step of its epoch to look at, and it "
                f"has failed with {error!r}. What it does after that line has not been done."
            )
        now = named_tensors(self._module)
        if written := [key for key in before if checksum(now[key]) != before[key]]:
            found = f"{name}() writes to {some(written)}, after the checkpoint that is exported"
            if name == "on_train_epoch_end":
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
