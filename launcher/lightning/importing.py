"""Present a `.ckpt` of Lightning's as one of the launcher's checkpoints, for `checkpoint.load`."""

import itertools
import math
from pathlib import Path
from typing import Any

from torch import Tensor

from launcher.base.errors import Refusal
from launcher.base.notices import notice
from launcher.checkpoints import trees
from launcher.checkpoints.reader import Reader
from launcher.checkpoints.torch_file import TensorReader, has_unread, load_torch_file, weights_in
from launcher.data.sources import Cursor, Source
from launcher.framework import FRAMEWORK_CALLBACK, ModuleOptimizer
from launcher.lightning.optimization import OFTEN_SCHEDULED, Optimization
from launcher.lightning.project import LightningProject
from launcher.records.plan import Plan
from launcher.training.checkpointing.callback_state import KEY as CALLBACKS
from launcher.training.checkpointing.optimizer_state import SCALAR_STATE
from launcher.training.state import EarlyStoppingState

_PLATEAU_STATE = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class ImportedCheckpoint:
    """The weights, the optimizer's state, the step and the callbacks' states in such a file.

    The run goes on as Lightning's would with that `ckpt_path`. `names` has the names of the
    parameters in each group of the module's optimizer, which the file knows only by their order.
    """

    def __init__(
        self,
        path: Path,
        plan: Plan,
        project: LightningProject,
        optimization: Optimization,
        names: list[list[str]],
    ) -> None:
        self._path, self._plan, self._project = path, plan, project
        self._optimization, self._names = optimization, names
        self._saved = saved = load_torch_file(path)
        if not (saved.get("optimizer_states") and "global_step" in saved):
            raise self._misfit("it has no optimizer's state, as after save_weights_only")
        if plan.settings.optimizer.locate() is not ModuleOptimizer:
            raise self._misfit("its state is for the module's own optimizer, optimizer=module")
        self._step: int = saved["global_step"]

    def _misfit(self, cause: str) -> Refusal:
        return Refusal(
            f"{self._path} cannot be continued: {cause}.\n"
            f"To take only its weights, use checkpoint.init_from={self._path}"
        )

    def reader(self, source: Source) -> Reader:
        tensors, scalars = self._optimizer_state()
        weights = weights_in(self._path, self._saved)
        if trained := self._saved.get("current_model_state"):  # `WeightAveraging` has the others
            buffers = dict(self._project.module.named_buffers())
            tensors |= {f"ema{'_buffers' * (n in buffers)}/{n}": t for n, t in weights.items()}
            weights = trained
        tensors |= {f"weights/{name}": tensor for name, tensor in weights.items()}
        cursor, ends = self._position(source)
        table = trees.TensorTable()
        own = trees.encode(self._callback_state(ends), f"the callbacks in {self._path}", table)
        values = {
            "is_imported": True,
            "step": self._step,
            "updates": self._step,
            "position": cursor,
            "schedule": {"steps": 0},
            "evaluation": {},
            "metrics": {},
            "trend": self._early_stopping().as_json(),
            "loss_scale": None,
            "optimizer_scalars": scalars,
            "optimizer_groups": [],
            CALLBACKS: {"states": {FRAMEWORK_CALLBACK: own}, "has_seen_evaluation": True},
        }
        tensors |= {f"{CALLBACKS}/{key}": tensor for key, tensor in table.items()}
        return TensorReader(self._path, tensors, values)

    def _optimizer_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Its tensors by their keys in a checkpoint, and its single numbers by parameter."""
        saved, own = self._saved["optimizer_states"][0], self._optimization.optimizer
        groups = saved["param_groups"]
        sizes = [[len(group["params"]) for group in groups], list(map(len, self._names))]
        if sizes[0] != sizes[1]:
            raise self._misfit(f"its optimizer's groups had {sizes[0]} parameters, not {sizes[1]}")
        for key in OFTEN_SCHEDULED:
            if (key in groups[0]) != (key in own.defaults) and key != "momentum":
                raise self._misfit(f"its optimizer was no {type(own).__name__}")
        numbers = (number for group in groups for number in group["params"])
        tensors: dict[str, Tensor] = {}
        scalars: dict[str, Any] = {}
        for number, name in zip(numbers, itertools.chain(*self._names), strict=True):
            for kind, value in saved["state"].get(number, {}).items():
                if isinstance(value, Tensor) and (value.ndim or kind not in SCALAR_STATE):
                    tensors[f"optimizer/{kind}/{name}"] = value
                elif isinstance(value, Tensor):
                    dtype = str(value.dtype).removeprefix("torch.")
                    scalars.setdefault(name, {})[kind] = {"value": value.item(), "dtype": dtype}
                elif value is None or isinstance(value, int | float):
                    scalars.setdefault(name, {})[kind] = {"value": value, "dtype": None}
                else:
                    raise self._misfit(f"its optimizer's {kind} is neither a tensor nor a number")
        return tensors, scalars

    def _position(self, source: Source) -> tuple[Cursor, list[int]]:
        """Where the data goes on, and the step at which each earlier epoch has ended."""
        step, length = self._step, self._project.trainer.num_training_batches
        epoch, loop = self._saved["epoch"], self._saved["loops"]["fit_loop"]
        if self._plan.checkpoint.new_data or length == float("inf"):
            if not self._plan.checkpoint.new_data:
                notice("the training data has no length, so it goes on with a new epoch.")
            begun = loop["epoch_progress"]["current"]["started"]
            return source.start_of_epoch(begun), [0] * (begun - 1) + [step]
        whole, done = divmod(step, int(length))
        has_ended = loop["epoch_loop.batch_progress"]["is_last_batch"]
        if (whole != epoch and (whole, done) != (epoch + 1, 0)) or (has_ended and done):
            raise self._misfit(
                f"it is at step {step} in epoch {epoch}, and an epoch here has {length} steps. A "
                "loader's batch is the global batch, so multiply its size by the devices that the "
                "run had"
            )
        if done:
            notice(f"{self._path.name} is from mid-epoch, so shuffled samples may come again.")
        cursor = source.start_of_epoch(whole) | {"offset": done * source.split.batch_size}
        return cursor, [int(length) * number for number in range(1, whole + 1)]

    def _callback_state(self, ends: list[int]) -> dict[str, Any]:
        """What `LightningCallback.load_state_dict` takes."""
        saved, callbacks = self._saved.get("callbacks", {}), self._project.callbacks.by_name
        states = {n: saved[c.state_key] for n, c in callbacks.items() if c.state_key in saved}
        for name in filter(lambda name: has_unread(states[name]), states):
            raise self._misfit(f"the state of the callback {name} holds a pickled object")
        groups = self._saved["optimizer_states"][0]["param_groups"]
        rates = [{k: _plain(g[k]) for k in OFTEN_SCHEDULED if k in g} for g in groups]
        plateaus = [
            {key: _plain(state[key]) for key in _PLATEAU_STATE if key in state}
            for state in self._saved.get("lr_schedulers", [])
        ]
        # A value that was not read, such as a list from a config, stays as the module sets it.
        rates, plateaus = ([_without_unread(each) for each in own] for own in (rates, plateaus))
        imported = {"step": self._step, "rates": rates, "plateaus": plateaus}
        return {"epochs": [[end, {}] for end in ends], "callbacks": states, "imported": imported}

    def _early_stopping(self) -> EarlyStoppingState:
        """The state of the `EarlyStopping` that has become `train.patience`."""
        train = self._plan.train
        key = {"monitor": train.monitor.removeprefix("eval_"), "mode": train.direction}
        watched = f"{train.direction} {train.monitor}"
        if not (state := self._saved.get("callbacks", {}).get(f"EarlyStopping{key!r}")):
            return EarlyStoppingState(watched, self._step)
        best = train.cost({train.monitor: float(state["best_score"])})
        return EarlyStoppingState(
            watched, self._step, best if best < math.inf else None, state["wait_count"]
        )


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _without_unread(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not has_unread(value)}
