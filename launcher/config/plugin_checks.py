"""Build each plugin once in the command's process, to check its settings and the combination."""

import inspect
import json
import warnings
from dataclasses import replace
from functools import lru_cache

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from launcher.base import descriptors
from launcher.base.errors import Refusal, Unsupported
from launcher.base.notices import notice
from launcher.callback import Callback
from launcher.clusters import awaiting
from launcher.clusters.base import Cluster
from launcher.config.elastic import smaller_sizes
from launcher.framework import FrameworkRecipe, ModuleOptimizer, ModuleSchedule, is_launchers
from launcher.hardware import Auto
from launcher.optim.factory import first_argument, rejecting
from launcher.optim.lr_scheduler import LRScheduler, check_schedule, follows_length
from launcher.pickled import Pickled
from launcher.recipe import Recipe, check_attributes, defines
from launcher.records.plan import Plan, leaves
from launcher.records.settings import OptimizerSettings, SchedulerSettings
from launcher.strategies.assembly import assemble
from launcher.targets import Target, parameters
from launcher.training.evaluation.monitor import plateau_of

_SMALLEST_HALF_EPS = 1e-4


def check_plugins(plan: Plan, cluster: Cluster) -> Plan:
    """Check the recipe, callbacks, optimizers and strategy. Returns the plan as they adjust it."""
    plan = _with_real_hardware(plan, cluster)
    settings = plan.settings
    recipe = check_recipe(plan)
    for target in settings.callback_targets().values():
        if issubclass(recipe, FrameworkRecipe) and not is_launchers(target):
            settings.recipe.build(FrameworkRecipe).check_callback(target)  # type: ignore[type-abstract]
        else:
            target.subclass_of(Callback)
        target.check()
    # A scheduler's arguments may have to fit the real groups, or the real length.
    is_final = not defines(recipe, "parameter_groups") and not plan.deferred
    builds_schedule = is_final or follows_length(settings.scheduler)
    eps = {
        target.key: _check_optimizer(
            target.key, json.dumps([target.node, settings.scheduler.node]), builds_schedule
        )
        for target in (settings.optimizer, *map(settings.optimizer_for, settings.optimizers))
    }
    if plateau_of(settings) and not (settings.train.eval_every or plan.trial):
        raise Refusal(f"{plan.choice('scheduler')} counts evaluations.\nSet train.eval_every too.")
    draft, (plan, strategy) = plan, assemble(plan)
    if cluster.is_elastic:
        plan = replace(plan, smaller=smaller_sizes(draft, plan))
    elif settings.hardware.min_nodes not in (None, plan.nodes):
        notice("hardware.min_nodes applies only to jobs that the launcher submits to SLURM.")
    hardware = strategy.hardware
    strategy.capabilities.check_recipe(plan, recipe)
    if issubclass(recipe, FrameworkRecipe) and plan.data_ranks < plan.world_size:
        raise Unsupported(
            f"{plan.choice('recipe')} cannot run strategy.tensor_parallel: Lightning's metrics "
            "would count a sample once for each rank that has it.\nWrite a Recipe for the model."
        )
    if settings.train.ema is not None and strategy.capabilities.lets_ranks_drift:
        raise Unsupported(
            "train.ema averages one set of weights, and under strategy.model_averaging_period "
            "each rank has its own.\nLeave one of the two out."
        )
    for key, value in eps.items() if strategy.master_dtype == torch.float16 else ():
        if value is not None and value < _SMALLEST_HALF_EPS:
            raise Unsupported(
                f"{plan.choice('precision')} cannot run {key}.eps={value}: the optimizer's state "
                "is in fp16, where small squares round to 0 and the update blows up.\n"
                f"Use precision=16, or {key}.eps={_SMALLEST_HALF_EPS}."
            )
    # Forked ranks would share the sockets that the user's code has opened, and lack its threads.
    forkable = hardware.forkable and not descriptors.has_new_since_baseline()
    plan = replace(plan, forkable=forkable, resource=hardware.resource)
    if cluster.runs_here:
        hardware.check_machine(strategy.precision.compute_dtype)
        plan = replace(plan, devices_here=hardware.count())
    cluster.check_resources(plan, plan.devices_here)
    return plan


def check_recipe(plan: Plan) -> type[Recipe]:
    node = plan.settings.recipe.node
    lacks_files = any(awaiting.is_result(plan, value) for _, value in leaves(dict(node)))
    recipe = _check_recipe(json.dumps(node), calls_check=not lacks_files)
    _check_module_options(plan, recipe)
    return recipe


def _check_module_options(plan: Plan, recipe: type[Recipe]) -> None:
    """`optimizer=module` and `scheduler=module` need a LightningModule, and take no keys."""
    optimizer, scheduler = plan.settings.optimizer, plan.settings.scheduler
    owned = {"optimizer": optimizer.locate() is ModuleOptimizer}
    owned["scheduler"] = scheduler.locate() is ModuleSchedule
    for target in (t for t in (optimizer, scheduler) if owned[t.key]):
        if not issubclass(recipe, FrameworkRecipe):
            raise Refusal(
                f"{target.key}=module takes the {target.key} of a LightningModule.\n"
                f"Use recipe=lightning, or another {target.key}."
            )
        for key in target.unused_keys():
            raise Refusal(
                f"{target.key}.{key} is set, and configure_optimizers() decides the {target.key}.\n"
                f"Set the module's argument under recipe.module, or choose another {target.key}."
            )


def _with_real_hardware(plan: Plan, cluster: Cluster) -> Plan:
    """Replace `hardware=auto` by what the cluster or this machine has."""
    if plan.settings.hardware.locate() is not Auto:
        return plan
    try:
        option = cluster.hardware() or Auto.detect()
    except Refusal:
        if not plan.settings.dry_run:  # which submits nothing, and may be far from the cluster
            raise
        notice("the cluster does not answer, so no GPU is shown. For GPUs, say hardware=cuda.")
        option = "cpu"
    plan = plan.with_values({"hardware._target_": f"launcher.hardware.{option.upper()}"})
    return replace(plan, choices={**plan.choices, "hardware": option})


# The jobs of a sweep mostly share these nodes, so the checks are cached. JSON makes them hashable.


@lru_cache(maxsize=64)
def _check_recipe(text: str, calls_check: bool) -> type[Recipe]:
    target = Target(key="recipe", node=json.loads(text))
    kind = target.subclass_of(Recipe)  # type: ignore[type-abstract]
    if kind is Pickled:
        kind = type(target.build(Pickled))  # type: ignore[type-abstract]
    if inspect.isabstract(kind):
        missing = ", ".join(f"{name}()" for name in sorted(kind.__abstractmethods__))
        raise Refusal(f"{target.path} lacks {missing}, which every recipe defines.")
    target.check()
    if calls_check and defines(kind, "check"):  # only then, since a constructor may be slow
        recipe = target.build(Recipe)  # type: ignore[type-abstract]
        check_attributes(recipe, ["check"])
        recipe.check()
    return kind


@lru_cache(maxsize=64)
def _check_optimizer(key: str, text: str, builds_schedule: bool) -> float | None:
    """Check what can be without the real parameters. Returns the optimizer's eps, if it has one.

    Only torch's own are built, on a dummy parameter: another's constructor may inspect its tensors.
    """
    nodes = json.loads(text)
    target = OptimizerSettings(key=key, node=nodes[0])
    scheduler = SchedulerSettings(key="scheduler", node=nodes[1])
    kind = target.subclass_of(Optimizer)
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise Unsupported(
            f"{target.path} needs a closure to run the model again, and a step here has one "
            "gradient.\nUse an optimizer that does not, such as optimizer=adamw."
        )
    if scheduler.locate() is ReduceLROnPlateau:
        raise Unsupported(
            "ReduceLROnPlateau follows a metric, which torch's schedulers are not given here.\n"
            "Use scheduler=plateau, which has the same rule."
        )
    argument, known = first_argument(target), parameters(target.locate())[0]
    target.check([argument])
    eps = target.node.get("eps", known["eps"].default if "eps" in known else None)
    if kind.__module__.startswith("torch."):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with rejecting(target):
                optimizer = target.bind([argument])([torch.nn.Parameter(torch.zeros(2, 2))])
            if builds_schedule:
                LRScheduler(scheduler, optimizer, updates=0, total=1)
    check_schedule(scheduler)
    return eps if isinstance(eps, float) else None
