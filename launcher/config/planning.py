"""Turn a resolved config into a `Plan`, refusing up front whatever would fail later.

The checks come in order of cost: `unchecked_plan`, `draft_plan`, then `checked_plan`, which imports
torch.
"""

import copy
import os
from dataclasses import replace
from pathlib import Path

from launcher.base.errors import Refusal
from launcher.base.libraries import import_torch
from launcher.base.notices import collecting, notice
from launcher.checkpoints import manifest
from launcher.clusters import awaiting
from launcher.clusters.selection import choose_cluster
from launcher.config.resolving import ResolvedJob
from launcher.config.spellings import for_text_keys
from launcher.loggers import Logger
from launcher.records.entering import set_hydra_config
from launcher.records.plan import Plan, with_values
from launcher.records.private import Private, value_at
from launcher.records.settings import PRECISION_ALIASES, Config, validated


def unchecked_plan(job: ResolvedJob, folder: Path) -> Plan:
    """A plan whose declared keys have been type-checked. No plugin has been built."""
    config = validated(job.config)
    if texts := for_text_keys(config, job.spellings):
        config = with_values(config, texts)
    precision = job.choices["precision"]
    return Plan(
        folder=str(folder),
        cwd=str(Path.cwd()),
        asked=config,
        config=copy.deepcopy(config),
        choices={**job.choices, "precision": PRECISION_ALIASES.get(precision, precision)},
        overrides=job.overrides,
        hydra=job.hydra,
        deferred=job.deferred,
        environment=dict(job.environment),
        private=[each for each in job.private if _is_text(config, each)],
    )


def _is_text(config: Config, private: Private) -> bool:
    """A variable that has become a number, such as a count of devices, is no secret."""
    return not isinstance(value_at(config, private.path), int | float)


def draft_plan(job: ResolvedJob, folder: Path) -> Plan:
    """A plan after the checks that need no torch, which report a typing mistake at once."""
    plan = unchecked_plan(job, folder)
    plan = _with_awaited_folder(plan)
    set_hydra_config(plan)
    with collecting(list(job.notices)) as notices:
        (cluster := choose_cluster(plan)).check(plan)
        plan.settings.logger.build(Logger).check()
    if implied := cluster.implied():
        plan = replace(plan.with_values(implied), asked=with_values(plan.asked, implied))
    plan = plan.with_values(_starting_point(plan) | cluster.imposed())
    return replace(plan, notices=notices, awaited_jobs=cluster.awaited_jobs(plan))


def checked_plan(draft: Plan) -> Plan:
    """The plan after its plugins have been built and checked, alone and in combination."""
    import_torch()
    from launcher.config.plugin_checks import check_plugins

    set_hydra_config(draft)
    draft = replace(draft, notices=list(draft.notices))
    with collecting(draft.notices):
        plan = check_plugins(draft, choose_cluster(draft))
        for target in plan.settings.targets():
            for key in target.unused_keys():
                notice(f"{target.key}.{key} does not apply to {plan.choice(target.key)}.")
    return plan


def _with_awaited_folder(plan: Plan) -> Plan:
    """The plan with `cluster.after` as an absolute path, if that has completed or may yet."""
    if (name := plan.settings.cluster.after) is None:
        return plan
    values = {"cluster.after": (after := os.path.normpath(Path(name).expanduser().absolute()))}
    if obstacle := awaiting.obstacle(after, awaiting.unfinished_at_planning):
        raise Refusal(
            f"{obstacle}\nGive the folder of a run or a sweep that is queued, running or "
            "completed. If it has ended early, resume it first."
        )
    return replace(plan.with_values(values), asked=with_values(plan.asked, values))


def _starting_point(plan: Plan) -> dict[str, str]:
    """`checkpoint.load` or `checkpoint.init_from` as an absolute path, once it is found."""
    load, init_from = plan.checkpoint.load, plan.checkpoint.init_from
    name = load or init_from
    # A resumed run has checkpoints of its own, and those that it began from may be gone.
    if name is None or manifest.newest_first(plan.run.checkpoints):
        return {}
    key = "checkpoint.load" if load else "checkpoint.init_from"
    path = Path(name).expanduser().absolute()
    if not path.is_file() and not awaiting.is_result(plan, name):
        manifest.candidates(key, name)
    return {key: str(path)}
