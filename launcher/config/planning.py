"""Turn a composed config into a plan, refusing whatever would fail later."""

import copy
from pathlib import Path

from launcher.base.libraries import import_torch
from launcher.checkpoints import manifest
from launcher.clusters import choose_cluster
from launcher.config.compose import Composed
from launcher.config.schema import typed
from launcher.loggers import Logger
from launcher.plugins import build_plugin, unused_keys
from launcher.runs.plan import Plan
from launcher.runs.settings import SHARED_KEYS

SPELLINGS = {"32-true": "32", "fp32": "32", "16-mixed": "16", "fp16": "16", "bf16-mixed": "bf16"}


def draft_plan(job: Composed, folder: Path) -> Plan:
    """The checks that need no torch, so that a typing mistake is reported at once."""
    config = typed(job.config)
    choices = {**job.choices, "precision": SPELLINGS.get(p := job.choices["precision"], p)}
    plan = Plan(
        folder=str(folder),
        cwd=str(Path.cwd()),
        asked=config,
        config=copy.deepcopy(config),
        choices=choices,
        overrides=job.overrides,
        environment=dict(job.environment),
    )
    choose_cluster(plan).check(plan)
    build_plugin("logger", config["logger"], Logger).check()
    _check_starting_point(plan)
    return plan


def check_plan(plan: Plan) -> None:
    """The checks of the plugins, alone and together."""
    import_torch()
    from launcher.config.plugin_checks import check_plugins

    check_plugins(plan, choose_cluster(plan))
    for group in SHARED_KEYS:
        for key in unused_keys(group, plan.config[group]):
            if (group, key) != ("optimizer", "elementwise"):  # strategies read that one
                plan.notice(f"{group}.{key} does not apply to {plan.choice(group)}.")


def _check_starting_point(plan: Plan) -> None:
    if manifest.newest_first(plan.run.checkpoints):
        return  # a resumed run has its own, and those that it began from may be gone
    for key in ("load", "init_from"):
        name = plan.config["checkpoint"][key]
        if name is None:
            continue
        path = Path(name).expanduser().absolute()
        if not (key == "init_from" and path.is_file()):
            manifest.candidates(f"checkpoint.{key}", name)
        plan.config["checkpoint"][key] = str(path)
