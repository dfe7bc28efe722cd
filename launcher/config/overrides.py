"""Overrides as people type them, made fit for Hydra's grammar."""

import math
import re
from functools import lru_cache

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from launcher.base import limits
from launcher.base.errors import Refusal
from launcher.runs.settings import SHARED_KEYS
from launcher.text import too_deep

GROUPS = (*SHARED_KEYS, "experiment")

# SLURM's own lists have commas, and its names may look like numbers.
_SLURM_TEXT = {
    f"cluster.{key}"
    for key in (
        *("partition", "account", "qos", "constraint", "reservation", "exclude", "nodelist"),
        *("job_name", "comment", "mail_type", "gpu_type"),
    )
}
_STRUCTURED = re.compile(r"""[\[{'"]|(choice|range|interval|glob|tag|sort|shuffle|int|float)\(""")


@lru_cache(maxsize=4096)
def normalise(override: str, sweeping: bool = False) -> str:
    """Quote the values that Hydra would reject or misread."""
    key, has_value, value = override.partition("=")
    name = key.lstrip("+")
    if key.startswith("~"):
        return override
    if not has_value:
        raise Refusal(f"{override} is not an override.\nWrite key=value, such as precision=16.")
    if name in GROUPS:
        key = name  # the groups are all there already, so a + would only be an error
    if re.search(rf"[\[{{(]{{{limits.CONFIG_DEPTH}}}", re.sub(r"[^\[\]{}()]", "", value)):
        raise too_deep(f"the value of {name}")
    try:
        parsed = parse(f"{key}={value}")
    except Refusal:
        if name not in _SLURM_TEXT and _STRUCTURED.match(value):
            raise
        parse(f"{key}=x")  # the fault may be in the key
        return f"{key}={_quoted(value)}"
    if parsed.is_sweep_override():
        is_text = name in _SLURM_TEXT and not sweeping
    else:
        is_text = name in (*GROUPS, *_SLURM_TEXT) and type(parsed.value()) in (int, float)
        is_text |= name in _SLURM_TEXT and isinstance(parsed.value(), list)
    return f"{key}={_quoted(value) if is_text else value}"


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def parse(override: str, loader: ConfigLoader | None = None) -> Override:
    try:
        return OverridesParser.create(loader).parse_overrides([override])[0]
    except HydraException as error:
        cause = str(error).splitlines()[0]
        raise Refusal(
            f"{override} cannot be read ({cause}).\n"
            "Close every bracket and quote; to pass it as text, write \"key='value'\"."
        ) from None


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def expand(overrides: list[str], loader: ConfigLoader) -> list[list[str]]:
    """Every combination of a sweep's values, counted before any is made."""
    parsed = [parse(normalise(override, sweeping=True), loader) for override in overrides]
    check_job_count(math.prod(map(_values, parsed)))
    (jobs,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
    return jobs


def check_job_count(count: int) -> None:
    if not 0 < count <= limits.SWEEP_JOBS:
        raise Refusal(
            f"this sweep has {count:,} jobs, and a sweep takes 1 to {limits.SWEEP_JOBS:,}.\n"
            "Change its ranges, or search with hydra/sweeper=optuna."
        )


def _values(override: Override) -> int:
    if not override.is_sweep_override():
        return 1
    if not override.is_discrete_sweep():
        raise Refusal(
            f"{override.input_line} has no list of values to go through.\n"
            "List them, or search with hydra/sweeper=optuna."
        )
    sweep = override._value
    if isinstance(sweep, RangeSweep):
        assert sweep.start is not None and sweep.stop is not None
        count = (sweep.stop - sweep.start) / sweep.step if sweep.step else math.inf
        if not math.isfinite(count):
            raise Refusal(
                f"{override.input_line} never ends.\nGive it an end, and a step other than 0."
            )
        return max(0, math.ceil(count))
    return sum(1 for _ in override.sweep_string_iterator())
