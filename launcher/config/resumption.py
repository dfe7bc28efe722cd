"""The config of a run that is resumed: the one that it ran with, and the overrides on top."""

import copy
from pathlib import Path

from launcher import pickled
from launcher.base.errors import Refusal
from launcher.config.compose import Composer
from launcher.config.explaining import explained
from launcher.config.hydra_internals import apply_overrides
from launcher.config.overrides import GROUPS, key_of, normalise, parse
from launcher.config.resolving import Composed, is_interpolated, resolve
from launcher.runs.entering import with_hydra_node
from launcher.runs.folder import RunFolder
from launcher.runs.interpolation import import_resolvers, written
from launcher.runs.plan import with_values
from launcher.runs.settings import SECTIONS, Settings, declared
from launcher.runs.stored import load_config, load_plan
from launcher.targets import escaped, is_set

# A new option of these groups keeps the shared keys, such as hardware.devices and optimizer.lr.
_KEEP_SHARED = ("hardware", "optimizer", "scheduler", "precision")
_FIXED = ("experiment", "checkpoint.load", "checkpoint.init_from")


def on_top(earlier: list[str], later: list[str]) -> list[str]:
    """The overrides of two resumes as those of one. A new option drops its group's own keys."""
    keys = set(map(key_of, later))
    replaced = {key_of(o) for o in later if o not in earlier} & (set(GROUPS) - set(_KEEP_SHARED))
    if "train.steps" in keys:
        keys.add("train.epochs")
    kept = [o for o in earlier if key_of(o) not in keys and key_of(o).split(".")[0] not in replaced]
    return [*kept, *later]


class Resumption:
    """The overrides of one `resume` command, which apply to each run that it continues."""

    def __init__(self, composer: Composer, overrides: list[str], command: str = "resume") -> None:
        self.overrides = overrides
        for key in map(key_of, overrides):
            if key in _FIXED or (key.startswith("hydra") and key != "hydra.verbose"):
                raise Refusal(
                    f"{command} cannot change {key}: it takes the run as it is.\n"
                    "Start a new run instead, with checkpoint.load=DIR."
                )
        groups = [override for override in overrides if key_of(override) in GROUPS]
        self._values = [parse(normalise(o)) for o in overrides if o not in groups]
        for value in self._values:
            if value.is_sweep_override():
                raise Refusal(f"{command} takes one value for each key; got {value.input_line}.")
        fresh = written(composer.compose(groups))
        chosen = fresh["hydra"]["runtime"]["choices"]
        self._options = {g: (chosen[g], fresh.get(g, {})) for g in map(key_of, groups)}

    def of(self, run: RunFolder) -> Composed:
        stored, hydra = load_config(run), load_plan(run.path).hydra
        config, choices = {**stored.config, "debug": False}, stored.choices
        moved = pickled.own_copy(config, run.path)  # the run may be elsewhere by now
        config = with_values(config, escaped(moved))
        for group, (choice, node) in copy.deepcopy(self._options).items():
            if (choice, node.get("_target_")) == (choices[group], config[group].get("_target_")):
                continue
            if group in _KEEP_SHARED:
                node |= {k: v for k in declared(SECTIONS[group]) if is_set(v := config[group][k])}
            config[group], choices[group] = node, choice
        keys = [value.key_or_group for value in self._values]
        for key in {k.partition(".")[0] for k in keys} & (
            config.keys() - declared(Settings).keys()
        ):
            if not is_interpolated(key, config):
                raise Refusal(
                    f"resume cannot change {key}: the values that used it were resolved when the "
                    "run began.\nOverride those values instead."
                )
        if "train.steps" in keys and "train.epochs" not in keys:
            config["train"]["epochs"] = None  # which would otherwise still decide the length
        hydra["runtime"]["choices"] |= choices
        hydra["runtime"]["cwd"] = escaped(str(Path.cwd()))  # the project may have been copied
        own = [override for override in self.overrides if key_of(override) != "hydra.verbose"]
        hydra["overrides"]["task"] = [*stored.overrides, *own]
        with explained():
            merged = with_hydra_node(config, hydra)
            apply_overrides(self._values, merged)
        import_resolvers(written(merged))
        return resolve(merged, run.path, config, len(stored.overrides))
