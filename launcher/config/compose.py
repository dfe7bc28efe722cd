"""Compose configs with Hydra."""

import sys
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
from launcher.config.overrides import normalise
from launcher.config.source import PACKAGED, SCHEME, YamlSource
from launcher.records import code
from launcher.records.interpolation import import_resolvers, written


class _Loader(ConfigLoaderImpl):
    """Hydra's loader, with normalised overrides and readable errors."""

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        *args: Any,
        **kwargs: Any,
    ) -> DictConfig:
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
        search_path = create_config_search_path(f"{SCHEME}://{shipped}")
        for provider, folder in (("command-line", config_dir), ("working-directory", own)):
            if folder and Path(folder).is_dir() and Path(folder).resolve() != SHIPPED / "conf":
                path = f"{SCHEME}://{Path(folder).absolute()}"
                search_path.prepend(provider, path, SearchPathQuery(provider=PACKAGED))
        # If Hydra's own Optuna plugin is installed, its schemas would be applied to our options.
        for name in ("optuna.yaml", "sampler"):
            ConfigStore.instance().repo["hydra"]["sweeper"].pop(name, None)
        self.loader = _Loader(search_path)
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

    def options(self, group: str) -> list[str]:
        return self.loader.get_group_options(group)
