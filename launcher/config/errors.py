"""Reword Hydra's and OmegaConf's errors as a cause and a fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from launcher.base.errors import Refusal, nearest, suggest
from launcher.base.limits import too_deep
from launcher.config.hydra_internals import configs_in_loop, root_of
from launcher.config.interpolation_limits import limiting_interpolations
from launcher.config.overrides import GROUPS


@contextmanager
def readable_errors() -> Iterator[None]:
    """Raise the block's config errors as `Refusal`, and limit its interpolations."""
    try:
        with limiting_interpolations():
            yield
    except RecursionError as error:
        if not (names := configs_in_loop(error)):
            raise too_deep("the config") from None
        raise Refusal(
            f"{' includes '.join([*names, names[0]])}, without end.\n"
            f"Take {names[0].rpartition('/')[2]} out of the defaults list of {names[-1]}.yaml."
        ) from None
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if not (group and error.options):
            raise Refusal(str(error).partition("\n\nConfig search path")[0]) from None
        fix = suggest(option, error.options, f"{group}=")
        if group == "recipe" and not nearest(option, error.options):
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
        keys = [*GROUPS, *_dotted(OmegaConf.to_container(root_of(cause)))]
        same_name = [known for known in keys if known.endswith(f".{key.rpartition('.')[2]}")]
        if match := same_name[0] if same_name else nearest(key, keys):
            return f"{key} is not a key of the config.\nDid you mean {match}?"
        return f"{key} is not a key of the config.\n--help lists them; +{key}=VALUE adds one."
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {_interpolation_problem(str(error).splitlines()[0])}"
    text = str(error).replace("add --multirun to your command line", "add -m to your command line")
    while cause and cause.__cause__:
        cause = cause.__cause__
    return f"{text.partition(', set env var')[0]}: {str(cause).splitlines()[0]}" if cause else text


def _interpolation_problem(text: str) -> str:
    if "RecursionError" in text:
        return "its interpolations refer to one another without end, or through too many others."
    if unknown := re.search(r"Unsupported interpolation type (\S+)", text):
        return (
            f"there is no resolver called {unknown[1]}.\nRegister it with "
            "OmegaConf.register_new_resolver, in hydra_plugins/resolvers.py or the recipe's module."
        )
    return text.removeprefix("Refusal raised while resolving interpolation: ")


def _dotted(node: Any, prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"
