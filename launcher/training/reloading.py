"""A run's trained model, for the process of a script or a notebook."""

import filecmp
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np
import torch
from torch import nn

from launcher import pickled
from launcher.base.errors import Refusal
from launcher.checkpoints import manifest
from launcher.checkpoints.reader import Reader
from launcher.distributed.world import World
from launcher.runs.plan import Plan
from launcher.training.export import plain_model
from launcher.training.recipes import build_recipe, open_sources


def reloaded_model(plan: Plan, step: int | None, *, ema: bool) -> nn.Module:
    """The plain model with the weights of a step's checkpoint; by default, of the latest."""
    found = manifest.newest_first(plan.run.checkpoints)
    folder = next((path for path in found if step in (None, manifest.step_of(path))), None)
    if folder is None:
        raise Refusal(f"{plan.run.path} has no checkpoint to take the weights from.")
    try:
        reader = Reader(folder, manifest.read(folder))
        for name, expected in reader.manifest["files"].items():
            manifest.verify(folder / name, expected, lambda: None)
    except manifest.Damaged as error:
        raise Refusal(f"{error}.\nRestore it.") from None
    if ema and not reader.keys("ema"):
        raise Refusal(f"{plan.run.path} has no average of its weights.\nTrain with train.ema.")
    plan = plan.with_values(pickled.own_copy(plan.config, plan.run.path))
    _check_not_shadowed(plan.settings.recipe.path, plan.cwd)
    with _visiting(Path(plan.cwd)):
        recipe = build_recipe(plan)
        recipe.prepare()
        open_sources(plan, recipe, World(0, 1, torch.device("cpu")))  # the model may depend on it
        return plain_model(recipe, plan.settings.seed, reader, ema)


def _check_not_shadowed(target: str, project: str) -> None:
    """Python keeps one module of a name, which may be that of a project opened before."""
    folders, parts = [project], target.split(".")
    for name in (".".join(parts[:count]) for count in range(1, len(parts))):
        if (own := PathFinder.find_spec(name, folders)) is None:
            return
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if loaded and own.origin and not filecmp.cmp(loaded, own.origin):
            raise Refusal(
                f"the run's recipe is in {own.origin}, and this process has imported {loaded} "
                "under that name.\nOpen the run in a new process."
            )
        folders = list(own.submodule_search_locations or [])


@contextmanager
def _visiting(project: Path) -> Iterator[None]:
    """Work in the run's project, and leave the caller's directory and generators as they were."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if project.is_dir():
            undo.callback(os.chdir, Path.cwd())
            os.chdir(project)
            sys.path.insert(0, str(project))
            undo.callback(sys.path.remove, str(project))
        yield
