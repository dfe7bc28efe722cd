"""Write a completed run's results from one of its checkpoints. Rank 0 does this alone."""

import torch

from launcher.base.notices import notice
from launcher.checkpoints import manifest
from launcher.checkpoints.reader import Reader
from launcher.checkpoints.store import Store
from launcher.data.seeding import derive, seed_host
from launcher.distributed.world import World
from launcher.inspection.holders import holds_any
from launcher.recipe import Recipe
from launcher.records.metrics import Row
from launcher.records.plan import Plan
from launcher.training.checkpointing.export import plain_model, write_results
from launcher.weights import WeightFiles, is_from_files
from launcher.worker.recipes import build_recipe, open_sources


def exported_checkpoint(plan: Plan, store: Store) -> Reader:
    """The last or the best, as `checkpoint.export` says."""
    wants_best = plan.checkpoint.export == "best"
    best = manifest.best_of(store.costs) if wants_best else None
    if best is None and wants_best:
        notice(f"no evaluation gave a finite {plan.train.monitor}, so the last weights are kept.")
    return store.open_step(max(store.costs) if best is None else best)


def export_weights(plan: Plan, store: Store, tested: Row) -> Reader:
    """Write model.safetensors, and ema.safetensors. Returns the checkpoint that they are from.

    `tested` has the metrics of those weights on a test set.
    """
    write_results(reader := exported_checkpoint(plan, store), plan.run.path)
    step, metrics = reader.manifest["step"], manifest.evaluation_in(reader.manifest) | tested
    plan.run.update(exported_step=step, exported_metrics=metrics, notices=list(plan.notices))
    return reader


def call_recipe_export(
    plan: Plan, recipe: Recipe, trained: torch.nn.Module, reader: Reader
) -> None:
    """Call the recipe's `export` with a plain model, in place of the one that the engine has."""
    if is_from_files(recipe.export):
        recipe.export(WeightFiles(plan.run.path), plan.run.path)
        return
    seed, names = plan.settings.seed, {module: name for name, module in trained.named_modules()}
    held = {
        k: names[v]
        for k, v in vars(recipe).items()
        if isinstance(v, torch.nn.Module) and v in names
    }
    builder = recipe
    if holds_any(recipe, list(names)):  # its model() may give those modules again
        builder = build_recipe(plan)
        builder.prepare()
        open_sources(plan, builder, World(0, 1, torch.device("cpu")))
    model = plain_model(builder, seed, reader)
    vars(recipe).update({key: model.get_submodule(name) for key, name in held.items()})
    seed_host(derive(seed, "export"))
    recipe.export(model, plan.run.path)
