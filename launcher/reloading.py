"""Rebuild a run's trained model in the caller's process, for `Run.model` and `export`."""

import filecmp
import os
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np
import torch
from torch import nn

from launcher import pickled, running
from launcher.base.errors import Refusal
from launcher.checkpoints import manifest
from launcher.checkpoints.averaging import MeanReader
from launcher.checkpoints.frozen import are_frozen, rebuild_frozen
from launcher.checkpoints.reader import Reader
from launcher.data.seeding import derive, seed_host
from launcher.distributed.world import World
from launcher.inspection.state import DATA, RecipeState
from launcher.model.building import build_model
from launcher.model.weights import take_initial_values
from launcher.recipe import Recipe, defines
from launcher.records.code import PACKAGES, changed_files, import_paths, snapshot_of
from launcher.records.plan import Plan
from launcher.training.checkpointing import recipe_state
from launcher.training.checkpointing.export import plain_model, write_results
from launcher.weights import WeightFiles, is_from_files
from launcher.worker.recipes import build_recipe, open_sources

_CPU = torch.device("cpu")


def reloaded_model(plan: Plan, checkpoints: Sequence[Path], *, ema: bool) -> nn.Module:
    """Return the unwrapped model with a checkpoint's weights, or with the mean of several."""
    with _opened(plan, checkpoints) as (recipe, reader):
        if ema and not reader.keys("ema"):
            raise Refusal(f"{plan.run.path} has no average of its weights.\nTrain with train.ema.")
        model = plain_model(recipe, plan.settings.seed, reader, ema)
        _restore_attributes(recipe, model, reader, only="model")  # the rest may be the caller's
        return model


def export(plan: Plan, checkpoints: Sequence[Path], folder: Path) -> None:
    """Write into `folder` what a run that ended with these weights would have left."""
    seed = plan.settings.seed
    running.begin(plan.run.path, plan.run.load().last_step)
    with _opened(plan, checkpoints) as (recipe, reader):
        write_results(reader, folder)
        if not defines(recipe, "export"):
            return
        needs_model = not is_from_files(recipe.export)
        model = plain_model(recipe, seed, reader) if needs_model else nn.Module()
        _restore_attributes(recipe, model, reader)
        running.bindings.recipe = recipe
        running.set_position(reader.manifest["step"], reader.manifest["position"]["epoch"])
        seed_host(derive(seed, "export"))
        recipe.export(model if needs_model else WeightFiles(folder), folder)


@contextmanager
def _opened(plan: Plan, checkpoints: Sequence[Path]) -> Iterator[tuple[Recipe, Reader]]:
    """The run's recipe, from the code that trained the last checkpoint, and the weights."""
    try:
        readers = [Reader(folder, manifest.read(folder)) for folder in checkpoints]
    except manifest.Damaged as error:
        raise Refusal(f"{error}.\nRestore it.") from None
    reader = MeanReader(readers) if readers[1:] else readers[0]
    plan, project = plan.with_values(pickled.own_copy(plan.config, plan.run.path)), Path(plan.cwd)
    snapshot = snapshot_of(plan.run.path, plan.run.load().code, reader.manifest["step"])
    if snapshot is None:
        _check_not_shadowed(plan.settings.recipe.path, plan.cwd)
    with _inside_project(project), _importing_from(snapshot, project):
        recipe = build_recipe(plan)
        recipe.prepare()
        open_sources(plan, recipe, World(0, 1, _CPU))  # the model may depend on it
        for each in readers:
            _check_intact(each, recipe, plan.settings.seed)
        yield recipe, reader


def _restore_attributes(recipe: Recipe, model: nn.Module, reader: Reader, only: str = "") -> None:
    """Give them the values that training had left, where their paths begin with `only`."""
    saved = recipe_state.saved_in(reader, 0, _CPU).items()
    changes = {p: each for p, each in saved if p.startswith(only) and not p.startswith(DATA)}
    RecipeState(recipe, model).apply(changes)
    model.eval()


def _check_intact(reader: Reader, recipe: Recipe, seed: int) -> None:
    """Verify the checkpoint's checksums. Damaged frozen weights are rebuilt from the recipe."""
    folder, saved = reader.folder, reader.manifest
    if not (damaged := manifest.damaged_files(folder, saved, saved["files"])):
        return
    if are_frozen(damaged):
        initial = take_initial_values(recipe, build_model(recipe, seed), seed, torch.float32)
        if rebuild_frozen(folder, saved, list(damaged), dict(initial).get):
            return
    raise Refusal(f"{next(iter(damaged.values()))}.\nRestore it.")


@contextmanager
def _importing_from(snapshot: Path | None, project: Path) -> Iterator[None]:
    """Temporarily import the project's modules from the run's code snapshot.

    If the snapshot matches the live code, the caller's modules are used, so that the model is an
    instance of the classes that the caller has imported.
    """
    if snapshot is None:
        yield
        return
    roots = [root for root in import_paths(snapshot) if root != snapshot / PACKAGES]
    copies = {name: file for root in reversed(roots) for name, file in _modules_in(root)}
    loaded = ((getattr(sys.modules.get(name), "__file__", None), copies[name]) for name in copies)
    is_shadowed = any(
        file and not (Path(file).is_file() and filecmp.cmp(file, copy)) for file, copy in loaded
    )
    if not (is_shadowed or changed_files(snapshot, project)):
        yield
        return
    own = {name.partition(".")[0] for name in copies}
    hidden = {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in own}
    before = list(sys.path)
    sys.path[:0] = map(str, roots)
    try:
        yield
    finally:
        sys.path[:] = before
        for name in [name for name in sys.modules if name.partition(".")[0] in own]:
            del sys.modules[name]
        sys.modules.update(hidden)


def _modules_in(root: Path) -> Iterator[tuple[str, Path]]:
    """Yield the name and file of each module under `root`.

    A folder without `__init__.py`, such as `datasets/`, does not shadow an imported package of the
    same name.
    """
    for folder, _, names in os.walk(root):
        for file in (Path(folder, name) for name in names if name.endswith(".py")):
            parts = file.relative_to(root).with_suffix("").parts
            is_plain_folder = len(parts) > 1 and not (root / parts[0] / "__init__.py").exists()
            is_taken = is_plain_folder and getattr(sys.modules.get(parts[0]), "__file__", None)
            if parts[0] != "launcher" and not is_taken:
                yield ".".join(parts).removesuffix(".__init__"), file


def _check_not_shadowed(target: str, project: str) -> None:
    """Refuse if the recipe's module name is already imported from a different file.

    That happens when this process has opened a run of another project before.
    """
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
def _inside_project(project: Path) -> Iterator[None]:
    """Work in the run's project folder, then restore the caller's directory and RNG states."""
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
