"""OmegaConf resolvers: importing the user's own, and providing `${total_steps:}`.

A run's real length may depend on its data, which only the ranks open. So a scheduler's argument
that needs the length gets a provisional value in the plan. Its expression is kept in
`Plan.deferred`, and the ranks resolve it with `with_real_length`.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from launcher.base.errors import Refusal
from launcher.base.libraries import import_torch
from launcher.records.plan import Plan, with_values
from launcher.records.settings import Config, validated
from launcher.targets import escaped, locate

_RESOLVER = re.compile(r"(?<!\\)\$\{\s*([\w.]+):")
_TARGET = re.compile(r"'_target_': '([\w.]+)'")


def import_resolvers(config: Config) -> None:
    """Import the modules where users register resolvers, if the config uses an unknown one."""
    text = str(config)

    def all_known() -> bool:
        return all(map(OmegaConf.has_resolver, _RESOLVER.findall(text)))

    _register_provisional_length()
    if not all_known():
        from hydra.core.utils import setup_globals

        setup_globals()  # Hydra's own, which a rank's new interpreter lacks
    if not all_known():
        from hydra.core.plugins import Plugins

        Plugins.instance()  # imports everything in hydra_plugins/
    for target in _TARGET.findall(f"{config.get('recipe')} {text}"):
        if not all_known():
            import_torch()
            with suppress(Refusal):  # the check of that target will say what is wrong with it
                locate("", target)


def _register_provisional_length() -> None:
    """Resolve to `train.steps`, for `--cfg job --resolve` and Hydra's callbacks."""

    def total_steps(*, _root_: DictConfig) -> Any:
        return _root_.train.steps

    OmegaConf.register_new_resolver("total_steps", total_steps, replace=True)


@contextmanager
def assuming_length(steps: int | None) -> Iterator[list[int]]:
    """Resolve `${total_steps:}` to `steps`, or refuse it for None. Yields a list of its uses."""
    uses: list[int] = []

    def total_steps() -> int:
        if steps is None:
            raise Refusal("only a scheduler's arguments can use ${total_steps:}")
        uses.append(steps)
        return steps

    OmegaConf.register_new_resolver("total_steps", total_steps, replace=True)
    try:
        yield uses
    finally:
        _register_provisional_length()


def resolve_for_length(
    config: DictConfig, keys: Iterable[str], steps: int
) -> tuple[Config, list[str]]:
    """Resolve dotted keys for a run of `steps` steps. Also return those that used the length.

    Here `${train.steps}` means the real length too, even where `train.epochs` decides it.
    """
    values, dependent = {}, []
    given = written(config.train).get("steps")
    OmegaConf.update(config, "train.steps", "${total_steps:}", force_add=True)
    try:
        for key in keys:
            with assuming_length(steps) as uses:
                values[key] = plain(OmegaConf.select(config, key, throw_on_missing=True))
            dependent += [key] * bool(uses)
    finally:
        config.train.steps = given
    return values, dependent


def with_real_length(plan: Plan, steps: int) -> Plan:
    """The plan with its deferred expressions resolved, now that the length is known."""
    if not plan.deferred:
        return plan
    config = with_values(escaped(plan.config), plan.deferred)
    import_resolvers(config)
    values, dependent = resolve_for_length(OmegaConf.create(config), plan.deferred, steps)
    if steps != plan.train.steps and (stale := plan.deferred.keys() - set(dependent)):
        raise Refusal(
            f"{stale.pop()} takes train.steps from another group's key, and the run has {steps} "
            "steps.\nWrite ${total_steps:} in the scheduler's own argument."
        )
    return replace(plan, config=validated(with_values(plan.config, values)))


def written(config: DictConfig) -> Config:
    """A config as plain data, with its interpolations as they were written."""
    values: Any = OmegaConf.to_container(config, enum_to_str=True)
    return dict(values)


def plain(node: Any) -> Any:
    """A config or a value as plain data, resolved."""
    if OmegaConf.is_config(node):
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    return node
