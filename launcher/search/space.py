"""Read a search's space from its overrides, and turn points in it into overrides and back."""

from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from launcher.base.errors import Refusal
from launcher.config.hydra_internals import sweep_of
from launcher.config.overrides import grid_of, key_of, normalise, parse

Point = dict[str, Any]
"""A value for each searched key. A choice is the text that an override has for it."""


@dataclass(frozen=True)
class Space:
    """The keys that a search varies, the overrides that all its trials share, and their seeds."""

    dimensions: dict[str, BaseDistribution]  # by key, with any `+` before it
    fixed: list[str]
    seeds: list[str]  # an override for each job of a trial, if it has several

    @classmethod
    def of(
        cls, overrides: list[str], loader: ConfigLoader, *, is_grid: bool, averages: bool
    ) -> "Space":
        """If it `averages`, a list of seeds is for every trial, unless nothing else is searched."""
        latest = {key_of(line): line for line in overrides}
        parsed = {line: parse(normalise(line, sweeping=True), loader) for line in latest.values()}
        swept = [line for line, each in parsed.items() if each.is_sweep_override()]
        seeds = latest.get("seed", "")
        averages = (
            averages and seeds in swept and len(swept) > 1 and parsed[seeds].is_discrete_sweep()
        )
        return cls(
            dimensions={
                parsed[line].get_key_element(): _distribution(line, parsed[line], loader, is_grid)
                for line in swept
                if not (averages and line == seeds)
            },
            fixed=[each for (each,) in grid_of([o for o in parsed if o not in swept], loader)],
            seeds=list(dict.fromkeys(grid_of([seeds], loader)[0])) if averages else [],
        )

    @property
    def keys(self) -> set[str]:
        return set(map(key_of, [*self.dimensions, *self.seeds]))

    def overrides_at(self, point: Point) -> list[str]:
        return [*(f"{key}={point[key]}" for key in self.dimensions), *self.fixed]

    def searched_in(self, overrides: list[str]) -> list[str]:
        return [each for each in overrides if each.partition("=")[0] in self.dimensions]

    def point_of(self, overrides: list[str]) -> Point | None:
        """None for a trial outside the space, as one that a plugin's own code had proposed."""
        texts = dict(each.partition("=")[::2] for each in self.searched_in(overrides))
        try:
            return {key: _value_in(each, texts[key]) for key, each in self.dimensions.items()}
        except (KeyError, ValueError):
            return None


def _distribution(
    line: str, override: Override, loader: ConfigLoader, is_grid: bool
) -> BaseDistribution:
    sweep = sweep_of(override)
    try:
        if isinstance(sweep, IntervalSweep) and not is_grid:
            return _numbers(sweep.start, sweep.end, log="log" in sweep.tags)
        if isinstance(sweep, RangeSweep) and not (is_grid or sweep.shuffle):
            return _numbers(sweep.start, sweep.stop, step=sweep.step)
    except (ValueError, OverflowError) as error:
        raise Refusal(
            f"{line} cannot be searched: {error}\nPut the lower end first, and for a logarithmic "
            "interval keep it above 0."
        ) from None
    if isinstance(sweep, IntervalSweep):
        raise Refusal(
            f"{line} has no list of values for a grid.\nList them, or use another sampler."
        )
    (choices,) = grid_of([line], loader)
    return CategoricalDistribution(list(dict.fromkeys(each.partition("=")[2] for each in choices)))


def _numbers(low: Any, high: Any, **options: Any) -> BaseDistribution:
    are_whole = all(isinstance(each, int) for each in (low, high, *options.values()))
    return (IntDistribution if are_whole else FloatDistribution)(low, high, **options)


def _value_in(distribution: BaseDistribution, text: str) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        choices = list(map(str, distribution.choices))
        return (
            text if text in choices else choices[list(map(value_of, choices)).index(value_of(text))]
        )
    return int(text) if isinstance(distribution, IntDistribution) else float(text)


def value_of(text: object) -> Any:
    """What an override's text stands for, such as the number 0.1 for `1e-1`."""
    return parse(normalise(f"key={text}")).value()
