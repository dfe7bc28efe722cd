"""Decide which parameters each phase trains, and which optimizer steps each parameter.

Parameters are identified by name, since a strategy may replace the tensors when it wraps the model.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from launcher.base.errors import Refusal, some, suggest
from launcher.base.notices import notice
from launcher.framework import FrameworkRecipe, ModuleOptimizer
from launcher.marks import AFTER_STEP, PHASE, Mark, marked
from launcher.model.blocks import inner_first
from launcher.optimizers import Muon
from launcher.recipe import Recipe
from launcher.records.settings import OptimizerSettings, Settings

Group = dict[str, Any]
"""A parameter group as a torch optimizer takes it, with the parameters' names as its "params"."""


@dataclass(frozen=True)
class Assignment:
    """The description of a phase, from which `OptimizerBuilder` builds a `Phase`.

    A recipe without `@phase` methods has a single one, whose name is empty.
    """

    name: str
    every: int
    loss: Callable[[nn.Module, Any], Any]
    optimizers: list[tuple[OptimizerSettings, list[Group]]]

    @property
    def parameters(self) -> list[str]:
        return [name for _, groups in self.optimizers for g in groups for name in g["params"]]


def assign(recipe: Recipe, model: nn.Module, settings: Settings) -> list[Assignment]:
    """Return the recipe's phases in order, and freeze the parameters that none of them trains."""
    groups, marks = _groups_by_name(recipe, model), marked(type(recipe), PHASE)
    if isinstance(recipe, FrameworkRecipe) and settings.optimizer.locate() is ModuleOptimizer:
        settings = replace(settings, optimizer=recipe.own_optimizer())
    _check_names(settings, marks, groups)
    _freeze_others(model, _parameter_names(groups), "are in no parameter group")
    phases = []
    for name, mark in (marks or {"": Mark(())}).items():
        own = _restrict_to(groups, selected(model, mark.names, f"@phase of {name}()"))
        if not own:
            what = f"the phase {name}()" if name else "the recipe's model"
            raise Refusal(f"{what} has no parameter to train.")
        optimizers = _assign_optimizers(name, own, settings, partial(_matrices, recipe, model))
        phases.append(Assignment(name, mark.every, getattr(recipe, name or "loss"), optimizers))
    _freeze_others(model, {n for phase in phases for n in phase.parameters}, "are in no phase")
    return phases


def marked_hooks(recipe: Recipe, model: nn.Module) -> dict[str, set[str]]:
    """Map each of the recipe's `@after_step` methods to the parameters that it asks for."""
    marks = marked(type(recipe), AFTER_STEP)
    return {n: selected(model, mark.names, f"@after_step of {n}()") for n, mark in marks.items()}


def selected(model: nn.Module, names: Iterable[str], who: str) -> set[str]:
    """Expand submodule and parameter names into parameter names. No names means all of them."""
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    known = {name: list(m.parameters()) for name, m in model.named_modules(remove_duplicate=False)}
    known |= {name: [p] for name, p in model.named_parameters(remove_duplicate=False)}
    for name in names:
        if name not in known and name not in dict(model.named_buffers()):
            raise Refusal(
                f"the {who} names {name}, which is no submodule or parameter of the model.\n"
                + suggest(name, [each for each in known if each])
            )
    return {first[id(p)] for name in names or [""] for p in known.get(name, ())}


def _groups_by_name(recipe: Recipe, model: nn.Module) -> list[Group]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    given = list(recipe.parameter_groups(model))
    groups = []
    for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
        members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        tensors = [member[1] if isinstance(member, tuple) else member for member in members]
        if any(id(tensor) not in names for tensor in tensors):
            raise Refusal("the recipe's parameter_groups() gave a tensor that its model lacks.")
        groups.append({**group, "params": [names[id(p)] for p in tensors if p.requires_grad]})
    return groups


def _check_names(settings: Settings, phases: Iterable[str], groups: list[Group]) -> None:
    labels = [label for group in groups if isinstance(label := group.get("optimizer"), str)]
    for name in settings.optimizers:
        if name not in (known := [*phases, *labels]):
            raise Refusal(
                f"optimizers.{name} is the optimizer of no phase, and of no parameter group.\n"
                + (suggest(name, known, "optimizers.") if known else "Use optimizer.* instead.")
            )
    if unset := sorted(set(labels) - settings.optimizers.keys()):
        notice(f"optimizers.{unset[0]} is not set, so its groups get no optimizer of their own.")


def _parameter_names(groups: list[Group]) -> set[str]:
    return {name for group in groups for name in group["params"]}


def _restrict_to(groups: list[Group], names: set[str]) -> list[Group]:
    kept = ({**group, "params": [n for n in group["params"] if n in names]} for group in groups)
    return [group for group in kept if group["params"]]


def _freeze_others(model: nn.Module, trained: set[str], why: str) -> None:
    left = {n: p for n, p in model.named_parameters() if p.requires_grad and n not in trained}
    for parameter in left.values():
        parameter.requires_grad_(False)
    if left:
        notice(f"{some(left)} {why}, and so are frozen.")


def _assign_optimizers(
    phase: str, groups: list[Group], settings: Settings, matrices_of: Callable[[bool], set[str]]
) -> list[tuple[OptimizerSettings, list[Group]]]:
    """Sort a phase's groups by optimizer: the group's own, else the phase's, else the run's."""
    by_label: dict[str | None, list[Group]] = {}
    for group in groups:
        label = group.get("optimizer")
        is_named = isinstance(label, str) and label in settings.optimizers
        by_label.setdefault(label if is_named else None, []).append(group)
    optimizers = []
    for label, own in by_label.items():
        target, names = settings.optimizer_for(label or phase), _parameter_names(own)
        if not (isinstance(kind := target.locate(), type) and issubclass(kind, Muon)):
            optimizers.append((target, own))
            continue
        # Groups that ask for Muon by name get it for all their matrices.
        matrices = names & matrices_of(label is not None)
        if not matrices:
            raise Refusal(
                f"{target.key} is Muon, and has no matrix to step: it takes those of the recipe's "
                "blocks().\nKeep the layers in an nn.ModuleList, or name them in blocks()."
            )
        optimizers.append((target, _restrict_to(own, matrices)))
        if rest := _restrict_to(own, names - matrices):
            optimizers.append((_adamw_for_other_parameters(target), rest))
    return optimizers


def _matrices(recipe: Recipe, model: nn.Module, everywhere: bool) -> set[str]:
    """Return Muon's parameters: the blocks' matrices, except embeddings and weights tied to one.

    With `everywhere`, return every matrix of the model.
    """
    matrices = {id(p): name for name, p in model.named_parameters() if p.ndim > 1}
    if everywhere:
        return set(matrices.values())
    inside = {
        id(p) for block in inner_first(model, recipe.blocks(model)) for p in block.parameters()
    }
    tables = {
        id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
    }
    return {matrices[key] for key in (inside - tables) & matrices.keys()}


def _adamw_for_other_parameters(muon: OptimizerSettings) -> OptimizerSettings:
    shared = {k: v for k, v in muon.node.items() if k in ("lr", "weight_decay", "betas", "eps")}
    return OptimizerSettings(key=muon.key, node={"_target_": "torch.optim.AdamW", **shared})
