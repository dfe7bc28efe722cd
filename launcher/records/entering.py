"""Set a process up as a Hydra job expects: working directory, `HydraConfig` and logging."""

import logging
import os
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log
from omegaconf import DictConfig, OmegaConf

from launcher.records.code import import_from
from launcher.records.interpolation import import_resolvers
from launcher.records.plan import Plan
from launcher.records.settings import Config
from launcher.targets import escaped

_LOG_FORMAT = "[%(asctime)s][%(name)s][%(levelname)s] - %(message)s"


def enter(plan: Plan) -> None:
    """Make relative paths and the user's imports resolve as they did on the command line."""
    os.chdir(plan.cwd)
    if not plan.from_snapshot and plan.cwd not in sys.path:
        sys.path.insert(0, plan.cwd)
    if plan.snapshot and not plan.from_snapshot:
        import_from(Path(plan.snapshot), Path(plan.cwd))
    set_hydra_config(plan)


def set_hydra_config(plan: Plan) -> None:
    """Make `HydraConfig.get()` return this job's `hydra` node."""
    instance: Any = HydraConfig.instance()
    instance.cfg = _LazyHydraConfig(plan)


class _LazyHydraConfig:
    """Stands in for the config that `HydraConfig` holds, which is slow to build and rarely read."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @cached_property
    def hydra(self) -> DictConfig:
        node: DictConfig = job_config(self.plan).hydra
        OmegaConf.set_readonly(node, True)
        return node


def job_config(plan: Plan) -> DictConfig:
    """The job's config with its `hydra` node, as a Hydra application has it."""
    config = with_hydra_node(escaped(plan.asked), plan.hydra)
    config.hydra.runtime.output_dir = escaped(plan.folder)
    return config


def with_hydra_node(values: Config, hydra: Config) -> DictConfig:
    import_resolvers({**values, "hydra": hydra})
    config = OmegaConf.create(values)
    schema = OmegaConf.structured(HydraConf)
    OmegaConf.set_struct(schema, False)  # composing adds keys to it, such as `env`
    config.hydra = OmegaConf.merge(schema, hydra)
    OmegaConf.set_struct(config, True)
    return config


def start_logging(plan: Plan) -> None:
    """Apply `hydra.job_logging` and `hydra.verbose`."""
    node: Any = {
        "job_logging": plan.hydra["job_logging"],
        "verbose": plan.hydra.get("verbose", False),
    }
    node = HydraConfig.get() if "${" in str(node) else OmegaConf.create(node)
    configure_log(node.job_logging, node.verbose)
    if node.job_logging.root is None:
        # Use `lastResort`: a handler on the root logger would disable a recipe's `basicConfig`.
        logging.lastResort = logging.StreamHandler(sys.stdout)
        logging.lastResort.setFormatter(logging.Formatter(_LOG_FORMAT))
        logging.root.setLevel(min(logging.root.level, logging.INFO))
