"""Compose configs with Hydra."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra import version as hydra_version
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.types import RunMode
from omegaconf import DictConfig

from launcher.base.errors import Refusal
from launcher.base.shipped import SHIPPED, VERSION
from launcher.config import spellings
from launcher.config.errors import readable_errors
from launcher.config.hydra_internals import (
    ConfigLoaderImpl,
    Hydra,
    SourcesRegistry,
    create_config_search_path,
)
from launcher.config.lightning.tree import LightningTree
from launcher.config.overrides import normalise
from launcher.config.source import PACKAGED, SCHEME, YamlSource
from launcher.records import code
from launcher.records.interpolation import import_resolvers, written


class _Loader(ConfigLoaderImpl):
    """Hydra's loader, with normalised overrides and readable errors."""

    # A Lightning project's tree, and a loader of the launcher's config that does not search it.
    lightning: tuple[LightningTree, "_Loader"] | None = None

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        *args: Any,
        **kwargs: Any,
    ) -> DictConfig:
        if self.lightning and self.lightning[0].is_used(overrides):
            tree, own = self.lightning
            return tree.compose(
                overrides, run_mode, lambda ours: own.load_configuration("config", ours, run_mode)
            )
        overrides = [normalise(override, run_mode == RunMode.MULTIRUN) for override in overrides]
        spellings.in_files.clear()
        with readable_errors():
            config = super().load_configuration(config_name, overrides, run_mode, *args, **kwargs)
        import_resolvers(written(config))
        return config

    def get_group_options(
        self,
        group_name: str,
        results_filter: ObjectType | None = ObjectType.CONFIG,
        config_name: str | None = None,
        overrides: list[str] | None = None,
    ) -> list[str]:
        if config_name or overrides:  # these may extend the search path
            return super().get_group_options(group_name, results_filter, config_name, overrides)
        # Hydra would copy its whole repository first, a hundred times over for one --help.
        return self.repository.get_group_options(group_name, results_filter)


def _loader(shipped: Path, folders: Mapping[str, str | Path | None]) -> _Loader:
    """`folders` are searched first, in their order. Their keys are what Hydra calls providers."""
    search_path = create_config_search_path(f"{SCHEME}://{shipped}")
    for provider, folder in folders.items():
        if folder and Path(folder).is_dir() and Path(folder).resolve() != SHIPPED / "conf":
            path = f"{SCHEME}://{Path(folder).absolute()}"
            search_path.prepend(provider, path, SearchPathQuery(provider=PACKAGED))
    return _Loader(search_path)


class Composer:
    """Composes configs, searching `--config-dir`, then `./conf`, then the shipped options.

    With a `snapshot` of the code, its copies of the last two are searched instead, and this
    process imports the user's modules from it.
    """

    def __init__(
        self,
        config_dir: str | None = None,
        config_name: str | None = None,
        snapshot: Path | None = None,
    ) -> None:
        self.config_dir = config_dir
        self.config_name = config_name or "config"
        if str(Path.cwd()) not in sys.path:
            sys.path.insert(0, str(Path.cwd()))
        if snapshot:
            code.import_from(snapshot)
        if config_dir and not Path(config_dir).is_dir():
            raise Refusal(f"--config-dir {config_dir} is not a folder.")

        hydra_version.setbase("1.3")
        SourcesRegistry.instance().register(YamlSource)
        has_launcher = snapshot and code.read_index(snapshot).launcher == VERSION
        shipped = (code.shipped_in(snapshot) if snapshot and has_launcher else SHIPPED) / "conf"
        is_checkout = Path.cwd() == SHIPPED  # whose conf/ is the shipped one
        own = (snapshot / code.PROJECT if snapshot and not is_checkout else Path()) / "conf"
        # If Hydra's own Optuna plugin is installed, its schemas would be applied to our options.
        for name in ("optuna.yaml", "sampler"):
            ConfigStore.instance().repo["hydra"]["sweeper"].pop(name, None)
        self.loader = _loader(shipped, {"command-line": config_dir, "working-directory": own})
        if tree := LightningTree.find(config_dir, self.config_name):
            is_same = Path(str(config_dir)).resolve() == own.resolve()
            others = {} if is_same else {"working-directory": own}
            self.loader.lightning = tree, _loader(shipped, others)
        self.hydra = Hydra("launcher", self.loader)
        GlobalHydra.instance().clear()
        GlobalHydra.instance().initialize(self.hydra)

    def compose(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        config = self.loader.load_configuration(self.config_name, overrides, mode)
        if config.hydra.job.chdir:
            raise Refusal(
                "hydra.job.chdir is not supported: a job works in the folder that it was started "
                "from.\nIts own folder is HydraConfig.get().runtime.output_dir."
            )
        if not config.hydra.launcher["_target_"].endswith(".BasicLauncher"):
            raise Refusal("hydra/launcher cannot be changed.\nUse cluster=local or cluster=slurm.")
        return config

    def uses_lightning_tree(self, overrides: Sequence[str]) -> bool:
        """Whether these overrides are for a project laid out as lightning-hydra-template."""
        return bool(self.loader.lightning and self.loader.lightning[0].is_used(list(overrides)))

    def options(self, group: str) -> list[str]:
        return self.loader.get_group_options(group)
