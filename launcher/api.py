"""The Python API: `launcher.run` starts a run, `Run` reads one, and `launcher.runs` finds many."""

import json
import os
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from launcher.base.errors import Exit, Failure, Refusal
from launcher.base.libraries import require
from launcher.clusters import liveness
from launcher.commands.export import chosen_checkpoints
from launcher.commands.outcome import OUTCOME_FILE
from launcher.recipe import Recipe
from launcher.records.folder import RunFolder
from launcher.records.index import settings_in
from launcher.records.metrics import Row, read_rows
from launcher.records.outputs import find, is_sweep
from launcher.records.record import Observed, State
from launcher.records.stored import load_config, load_plan
from launcher.records.study import Study
from launcher.targets import escaped, unescaped

if TYPE_CHECKING:
    import pandas
    from omegaconf import DictConfig
    from torch import nn

_FIRST_COLUMNS = ("folder", "state", "step")


class Run:
    """A run's state, metrics and model, read from its folder anew on each access."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder, runs = find(os.fspath(folder))
        if is_sweep(self.folder):
            raise Refusal(
                f"{self.folder} is a sweep.\nGive one of its jobs, such as {runs[0].path}"
            )
        (self._run,) = runs

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def _record(self) -> Observed:
        return liveness.observe([self._run])[0]

    @property
    def state(self) -> State:
        """`queued`, `running`, `stopped`, `completed`, `pruned`, `failed` or `cancelled`."""
        return self._record().state

    @property
    def error(self) -> str | None:
        """The error message, if the run has failed."""
        return self._record().error

    @property
    def config(self) -> "DictConfig":
        """The run's settings, read-only. A value from the environment shows as its expression."""
        from omegaconf import OmegaConf

        stored = load_config(self._run, with_private=False).config
        config: DictConfig = OmegaConf.create(escaped(unescaped(stored)))
        OmegaConf.set_readonly(config, True)
        return config

    @property
    def metrics(self) -> Row:
        """The last value of each metric."""
        return self._run.load().metrics

    @property
    def exported_metrics(self) -> Row:
        """The evaluation metrics of the exported weights, which may be an earlier, best step's."""
        return self._run.load().exported_metrics

    def history(self) -> list[Row]:
        """The rows of metrics.jsonl, as `pandas.DataFrame` takes them."""
        return list(read_rows(self._run.metrics))

    def model(
        self,
        weights: Literal["model", "ema"] = "model",
        checkpoint: int | str | os.PathLike[str] | Sequence[int | str] | None = None,
    ) -> "nn.Module":
        """Return the unwrapped model, on the CPU and in evaluation mode.

        `checkpoint` is a step, "best", "last" or a path, or a list of those to average. By default
        the weights are the exported ones or, until the run has completed, the latest.
        """
        from launcher.reloading import reloaded_model

        if weights not in ("model", "ema"):
            raise Refusal(
                f'Run.model takes "model" or "ema", and was given {weights!r}.\n'
                f"For other weights than the exported ones, use model(checkpoint={weights!r})."
            )
        names = [checkpoint] if isinstance(checkpoint, int | str | os.PathLike) else checkpoint
        plan = load_plan(self.folder)
        return reloaded_model(plan, chosen_checkpoints(plan, names), ema=weights == "ema")


class Runs(list[Run]):
    """The list that `launcher.runs` gives."""

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each run: its folder, state and step, every setting, and every metric.

        Settings have their dotted keys. Evaluation metrics are those of the exported weights.
        """
        require("to_pandas()", "pandas")
        import pandas

        folders = [run.folder for run in self]
        runs = list(map(RunFolder, folders))
        study = Study(Path(os.path.commonpath(folders or [Path("/")])), runs, folders)
        rows = []
        for run, settings, record in zip(
            runs, settings_in(study), liveness.observe(runs), strict=True
        ):
            own = {"folder": str(run.path), "state": record.state, "step": record.step}
            own |= record.metrics | record.results
            rows.append({f"{k} (setting)" if k in own else k: v for k, v in settings.items()} | own)
        table = pandas.DataFrame(rows, columns=None if rows else list(_FIRST_COLUMNS))
        return table[[*_FIRST_COLUMNS, *(name for name in table if name not in _FIRST_COLUMNS)]]


def runs(*folders: str | os.PathLike[str]) -> Runs:
    """Every run in or below these folders, or below outputs/, in the order of their paths."""
    study = Study.under([os.fspath(each) for each in folders]) if folders else Study.in_outputs()
    return Runs(Run(each.path) for each in study.runs)


def run(*arguments: str | Recipe) -> Run:
    """Train as `python -m launcher` would with these overrides. The first may be a recipe.

    The command runs in a process of its own. Where it would exit with 2, this raises `Refusal`.
    Any other outcome is in the result's `state`.
    """
    for kind in (each.__name__ for each in arguments if isinstance(each, type)):
        raise Refusal(f"launcher.run was given the class {kind}.\nGive an object: {kind}(...).")
    recipes = [each for each in arguments[:1] if isinstance(each, Recipe)]
    overrides = [each for each in arguments[len(recipes) :] if isinstance(each, str)]
    if len(recipes) + len(overrides) < len(arguments) or not all("=" in o for o in overrides):
        raise Refusal(
            "launcher.run starts one run, from a recipe object and overrides such as "
            '"precision=16".\nFor a sweep, call it in a loop.'
        )
    with tempfile.TemporaryDirectory() as scratch:
        outcome = Path(scratch, "outcome")
        for recipe in recipes:
            overrides = [*_as_overrides(recipe, Path(scratch, "recipe.pkl")), *overrides]
        path = os.pathsep.join(
            str(Path(entry).absolute()) for entry in sys.path if _is_added_path(entry)
        )
        environment = {**os.environ, "PYTHONPATH": path, OUTCOME_FILE: str(outcome)}
        status = _run_and_stream_output(
            [sys.executable, "-u", "-m", "launcher", *overrides], environment
        )
        reported = json.loads(outcome.read_bytes()) if outcome.exists() else {}
    if status == Exit.REFUSED:
        cause = reported.get("error") or ("folder" in reported and Run(reported["folder"]).error)
        raise Refusal(cause or "the command has refused its arguments.")
    if "folder" not in reported:
        ending = f"the command has ended with status {status}" if status else "it was a dry run"
        cause = reported.get("error") or ending
        raise Failure(f"no run was started: {cause}")
    return Run(reported["folder"])


def _as_overrides(recipe: Recipe, file: Path) -> list[str]:
    """Pickle a recipe object to `file`, and return the overrides that load it from there."""
    import cloudpickle

    try:
        file.write_bytes(cloudpickle.dumps(recipe))
    except Exception as error:
        raise Refusal(
            f"the recipe cannot be sent to the run's processes: {error}.\n"
            "Keep only settings in it, and open files and connections in its methods."
        ) from None
    return ["recipe=object", f"recipe.file={file}"]


def _is_added_path(entry: str) -> bool:
    """Whether an entry of `sys.path` must be passed on, since a new interpreter would lack it."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    roots = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    return entry in inherited or not any(map(Path(entry).absolute().is_relative_to, roots))


def _run_and_stream_output(command: list[str], environment: dict[str, str]) -> int:
    """Run a command, copy its output to `sys.stdout` for a notebook, and forward Ctrl-C to it."""
    with subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # otherwise a terminal's Ctrl-C would reach it twice
    ) as process:
        assert process.stdout
        interrupt = None
        while True:
            try:
                for line in process.stdout:
                    print(line, end="", flush=True)
                break
            except KeyboardInterrupt as caught:
                interrupt = caught
                process.send_signal(signal.SIGINT)
    if interrupt:  # the run has saved by now; re-raise so that the caller's loop ends too
        raise interrupt
    return process.returncode
