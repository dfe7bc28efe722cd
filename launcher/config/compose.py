"""Compose configs with Hydra, and put its errors in a user's terms."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra import version as hydra_version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from launcher import SHIPPED
from launcher.base.errors import Refusal, nearest, suggest
from launcher.config.overrides import GROUPS, normalise
from launcher.config.source import PACKAGED, SCHEME, YamlSource
from launcher.runs.settings import TOP_LEVEL


@dataclass
class Composed:
    """One job's config, resolved."""

    config: dict[str, Any]
    choices: dict[str, str]
    overrides: list[str]
    environment: dict[str, str]


class _Loader(ConfigLoaderImpl):
    """Sweepers compose through this too, so their overrides get the same care as typed ones."""

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        *args: Any,
        **kwargs: Any,
    ) -> DictConfig:
        overrides = [normalise(override, run_mode == RunMode.MULTIRUN) for override in overrides]
        with explained():
            return super().load_configuration(config_name, overrides, run_mode, *args, **kwargs)


class Composer:
    def __init__(self, config_dir: str | None = None, config_name: str | None = None) -> None:
        self.config_name = config_name or "config"
        if str(Path.cwd()) not in sys.path:
            sys.path.insert(0, str(Path.cwd()))
        if config_dir and not Path(config_dir).is_dir():
            raise Refusal(f"--config-dir {config_dir} is not a folder.")

        hydra_version.setbase("1.3")
        SourcesRegistry.instance().register(YamlSource)
        search_path = create_config_search_path(f"{SCHEME}://{SHIPPED / 'conf'}")
        for provider, folder in (("command-line", config_dir), ("working-directory", "conf")):
            if folder and Path(folder).is_dir() and Path(folder).resolve() != SHIPPED / "conf":
                path = f"{SCHEME}://{Path(folder).absolute()}"
                search_path.prepend(provider, path, SearchPathQuery(provider=PACKAGED))
        self.loader = _Loader(search_path)
        self.hydra = Hydra("launcher", self.loader)
        GlobalHydra.instance().clear()
        GlobalHydra.instance().initialize(self.hydra)

    def compose(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        config = self.loader.load_configuration(self.config_name, overrides, mode)
        for key, is_set in (
            ("hydra.job.chdir", config.hydra.job.chdir),
            ("hydra.callbacks", config.hydra.callbacks),
        ):
            if is_set:
                raise Refusal(f"{key} is not supported: jobs run in processes of their own.")
        if not config.hydra.launcher._target_.endswith(".ClusterLauncher"):
            raise Refusal("hydra/launcher cannot be changed.\nUse cluster=local or cluster=slurm.")
        return config

    def options(self, group: str) -> list[str]:
        return self.loader.get_group_options(group)


def resolve(config: DictConfig, folder: Path) -> Composed:
    """The job's config as plain data, for a run in `folder`."""
    hydra = config.hydra
    job = {key: node for key, node in config.items_ex(resolve=False) if key != "hydra"}
    written = str(job)
    with explained():
        if "${hydra:" in written:
            with read_write(hydra):
                hydra.runtime.output_dir = str(folder)
            HydraConfig.instance().set_config(config)
        keep_shell_variables(config)
        values = {str(key): plain(config[key]) for key in job}
        # A key of the user's own at the top level is there to be interpolated, and now has been.
        for key in list(values):
            if re.search(rf"\$\{{{re.escape(key)}[.}}\[]", written) and key not in TOP_LEVEL:
                del values[key]
        choices = hydra.runtime.choices
        return Composed(
            values,
            {group: str(choices[group]) for group in GROUPS if choices.get(group)},
            list(OmegaConf.to_container(hydra.overrides.task)),  # type: ignore[arg-type]
            {name: str(value) for name, value in hydra.job.env_set.items()},
        )


def plain(node: Any) -> Any:
    if OmegaConf.is_config(node):
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    return node


def keep_shell_variables(config: DictConfig) -> None:
    """In a set-up line, `${HOME}` is for the shell."""
    cluster = config.get("cluster")
    if not isinstance(cluster, DictConfig) or "setup" not in cluster.keys():  # noqa: SIM118
        return
    lines = OmegaConf.to_container(cluster)["setup"]  # type: ignore[call-overload,index]
    if lines:
        lines = lines if isinstance(lines, list) else [lines]
        cluster.setup = [re.sub(r"(?<!\\)\$\{(?=[A-Z_])", r"\\${", str(line)) for line in lines]


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if not (group and error.options):
            raise Refusal(str(error).partition("\n\nConfig search path")[0]) from None
        fix = suggest(option, error.options, f"{group}=")
        if (group, option) == ("hydra/sweeper", "optuna"):
            fix = "Run: pip install 'hydra-optuna-sweeper>=1.3,<1.4'"
        elif group == "recipe" and not nearest(option, error.options):
            fix += f" For your own, write conf/recipe/{option}.yaml here."
        raise Refusal(f"{group}={option} is not an option.\n{fix}") from None
    except MissingMandatoryValue as error:
        raise Refusal(f"{error.full_key} has no default.\nAdd {error.full_key}=VALUE.") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise Refusal(_message(error)) from None


def _message(error: Exception) -> str:
    cause = error.__cause__
    unknown = re.match(r"Could not override '(.+?)'\.\nTo append", str(error))
    if unknown and isinstance(cause, OmegaConfBaseException):
        key = unknown[1]
        keys = [*GROUPS, *_dotted(OmegaConf.to_container(cause.parent_node._get_root()))]
        same_name = [known for known in keys if known.endswith(f".{key.rpartition('.')[2]}")]
        if match := same_name[0] if same_name else nearest(key, keys):
            return f"{key} is not a key of the config.\nDid you mean {match}?"
        return f"{key} is not a key of the config.\n--help lists them; +{key}=VALUE adds one."
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {str(error).splitlines()[0]}"
    text = str(error).replace("add --multirun to your command line", "add -m to your command line")
    return f"{text}: {str(cause).splitlines()[0]}" if cause else text


def _dotted(node: Any, prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"
