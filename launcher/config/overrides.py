"""Parse command-line overrides, quoting what Hydra's grammar rejects, and expand sweeps."""

import itertools
import math
import re
from functools import lru_cache

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from launcher.base import limits
from launcher.base.errors import Refusal
from launcher.config.hydra_internals import split_sweep, sweep_of, with_choices
from launcher.records.settings import PLUGIN_GROUPS, annotation_of

GROUPS = (*PLUGIN_GROUPS, "experiment")
Grid = list[list[str]]
"""For each key of a sweep, an override for each of its values. An empty one leaves the default."""

_STRUCTURED = re.compile(r"""[\[{'"]|(choice|range|interval|glob|tag|sort|shuffle|int|float)\(""")


@lru_cache(maxsize=4096)
def normalise(override: str, sweeping: bool = False) -> str:
    """Quote the values that Hydra would reject or misread."""
    key, has_value, value = override.partition("=")
    name = key.lstrip("+~")
    if key.startswith("~"):
        if annotation_of(name) and name.partition(".")[0] not in PLUGIN_GROUPS:
            raise Refusal(f"{name} can be changed, but not removed.")
        return override
    if not has_value:
        raise Refusal(f"{override} is not an override.\nWrite key=value, such as precision=16.")
    if name in GROUPS:
        key = name  # the groups are all there already, so a + would only be an error
        if (name, value) == ("logger", "null"):
            return "logger=none"
        if name == "logger" and (names := listed_loggers(value)) is not None:
            option = logger_option(names)
            return f"logger={_quoted(option) if listed_loggers(option) else option}"
    if re.search(rf"[\[{{(]{{{limits.CONFIG_DEPTH}}}", re.sub(r"[^\[\]{}()]", "", value)):
        raise limits.too_deep(f"the value of {name}")
    # SLURM's own lists have commas and brackets, and its names may look like numbers.
    is_for_slurm = name.startswith("cluster.") and annotation_of(name) == str | None
    try:
        parsed = parse(f"{key}={value}")
    except Refusal:
        if not is_for_slurm and _STRUCTURED.match(value):
            raise
        parse(f"{key}=x")  # the fault may be in the key
        return f"{key}={_quoted(value)}"
    if parsed.is_sweep_override():
        is_text = is_for_slurm and not sweeping
    else:
        is_text = (name in GROUPS or is_for_slurm) and type(parsed.value()) in (int, float)
        is_text |= is_for_slurm and isinstance(parsed.value(), list)
    return f"{key}={_quoted(value) if is_text else value}"


def listed_loggers(option: str) -> list[str] | None:
    """The names in an option of `logger` such as `[tensorboard,mlflow]`. None for any other."""
    match = re.fullmatch(r"\[([\w\s,-]*)\]", option)
    return re.findall(r"[\w-]+", match[1]) if match else None


def logger_option(names: list[str]) -> str:
    """The one option that stands for a list. Hydra would merge a list's files into one node."""
    names = [name for name in dict.fromkeys(names) if name != "none"]
    return f"[{','.join(names)}]" if names[1:] else names[0] if names else "none"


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
    """An override's key, without a leading `+` or `~`."""
    return override.partition("=")[0].lstrip("+~")


def expand(overrides: list[str], loader: ConfigLoader) -> list[list[str]]:
    """The overrides of each job of a grid."""
    return cells_of(grid_of(overrides, loader))


def grid_of(overrides: list[str], loader: ConfigLoader) -> Grid:
    """The size is checked before any values are generated."""
    parsed = [parse(normalise(override, sweeping=True), loader) for override in overrides]
    check_job_count(math.prod(map(_count_values, parsed)))
    return [[job[0] for job in split_sweep([_with_typed_numbers(each)])] for each in parsed]


def cells_of(grid: Grid) -> list[list[str]]:
    return [list(filter(None, cell)) for cell in itertools.product(*grid)]


def _with_typed_numbers(override: Override) -> Override:
    """Hydra would write 1.10 as 1.1, which is wrong for a key that turns out to be text."""
    key, typed = override.key_or_group, str(override.input_line).partition("=")[2]
    may_be_text = annotation_of(key) is None and not key.startswith(("optimizer.", "scheduler."))
    if may_be_text and re.fullmatch(r"[\w.,+-]+", typed):
        return with_choices(override, typed.split(","))
    return override


def check_job_count(count: int) -> None:
    if not 0 < count <= limits.SWEEP_JOBS:
        raise Refusal(
            f"this sweep has {count:,} jobs, and a sweep takes 1 to {limits.SWEEP_JOBS:,}.\n"
            "Change its ranges, or search with hydra/sweeper=optuna."
        )


def _count_values(override: Override) -> int:
    if not override.is_sweep_override():
        return 1
    if not override.is_discrete_sweep():
        raise Refusal(
            f"{override.input_line} has no list of values to go through.\n"
            "List them, or search with hydra/sweeper=optuna."
        )
    sweep = sweep_of(override)
    if isinstance(sweep, RangeSweep):
        assert sweep.start is not None and sweep.stop is not None
        count = (sweep.stop - sweep.start) / sweep.step if sweep.step else math.inf
        if not math.isfinite(count):
            raise Refusal(
                f"{override.input_line} never ends.\nGive it an end, and a step other than 0."
            )
        return max(0, math.ceil(count))
    return sum(1 for _ in override.sweep_string_iterator())
