"""Build each plugin once, to see that it takes its settings and fits the others."""

import inspect
import json
import warnings
from functools import lru_cache

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from launcher.base.errors import Refusal, Unsupported
from launcher.clusters import Cluster
from launcher.hardware import Auto
from launcher.plugins import bind, locate, plugin_class
from launcher.recipe import Recipe, defines
from launcher.runs.plan import Plan
from launcher.strategies.assembly import build_strategy
from launcher.training.optimizer import start_schedule

_SMALLEST_HALF_EPS = 1e-4


def check_plugins(plan: Plan, cluster: Cluster) -> None:
    _settle_hardware(plan, cluster)
    _check_recipe(json.dumps(plan.config["recipe"]))
    eps = _check_optimizer(json.dumps([plan.config["optimizer"], plan.config["scheduler"]]))
    strategy = build_strategy(plan)
    hardware = strategy.hardware
    if strategy.master_dtype == torch.float16 and eps is not None and eps < _SMALLEST_HALF_EPS:
        raise Unsupported(
            f"{plan.choice('precision')} cannot run optimizer.eps={eps}: the optimizer's state is "
            "in fp16, where small squares round to 0 and the update blows up.\n"
            f"Use precision=16, or optimizer.eps={_SMALLEST_HALF_EPS}."
        )
    plan.forkable, plan.resource = hardware.forkable, hardware.resource
    if cluster.runs_here:
        hardware.check_machine(strategy.precision.compute_dtype)
    cluster.check_resources(plan, hardware.count() if cluster.runs_here else None)


def _settle_hardware(plan: Plan, cluster: Cluster) -> None:
    node = plan.config["hardware"]
    if locate("hardware", node.get("_target_")) is Auto:
        option = cluster.hardware() or Auto.detect()
        node["_target_"] = f"launcher.hardware.{option.upper()}"
        plan.choices["hardware"] = option


# The jobs of a sweep mostly share these nodes, which come as JSON so that they can be keys.


@lru_cache(maxsize=64)
def _check_recipe(text: str) -> None:
    node = json.loads(text)
    kind = plugin_class("recipe", node, Recipe)  # type: ignore[type-abstract]
    if inspect.isabstract(kind):
        missing = ", ".join(f"{name}()" for name in sorted(kind.__abstractmethods__))
        raise Refusal(f"{node['_target_']} lacks {missing}, which every recipe defines.")
    build = bind("recipe", node)
    if defines(kind, "check"):
        build().check()


@lru_cache(maxsize=64)
def _check_optimizer(text: str) -> float | None:
    """Build the optimizer and its schedule on a stand-in parameter. Returns its eps, if any."""
    node, scheduler = json.loads(text)
    kind = plugin_class("optimizer", node, Optimizer)
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise Unsupported(
            f"{node['_target_']} needs a closure to run the model again, and a step here has one "
            "gradient.\nUse an optimizer that does not, such as optimizer=adamw."
        )
    if locate("scheduler", scheduler.get("_target_")) is ReduceLROnPlateau:
        raise Unsupported(
            "ReduceLROnPlateau follows a metric, and a schedule here follows the step count.\n"
            "Use scheduler=cosine, or another that needs no metric."
        )
    group = "optimizer"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stand_in = [torch.nn.Parameter(torch.zeros(2, 2))]
            optimizer = bind("optimizer", node, ("params",))(params=stand_in)
            group = "scheduler"
            start_schedule(scheduler, optimizer, updates=0, total=1)
    except (ValueError, TypeError, IndexError) as error:
        target = (node if group == "optimizer" else scheduler)["_target_"]
        if not target.startswith("torch."):
            raise  # the user's own code, whose traceback they need
        raise Refusal(f"{target} rejects the {group}.* settings: {error}") from None
    eps = optimizer.defaults.get("eps")
    return eps if isinstance(eps, float) else None
