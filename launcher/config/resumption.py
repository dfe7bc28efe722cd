"""Build the config of a resumed run: its stored config, with the new overrides applied."""

import copy
from pathlib import Path

from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf

from launcher import pickled
from launcher.base.errors import Refusal
from launcher.checkpoints import manifest
from launcher.config.compose import Composer
from launcher.config.errors import readable_errors
from launcher.config.hydra_internals import apply_overrides
from launcher.config.overrides import GROUPS, key_of, normalise, parse
from launcher.config.resolving import ResolvedJob, is_interpolated, resolve
from launcher.records.entering import with_hydra_node
from launcher.records.folder import RunFolder
from launcher.records.interpolation import import_resolvers, written
from launcher.records.plan import with_values
from launcher.records.private import hide_values, value_at
from launcher.records.settings import SECTIONS, Config, Settings, declared
from launcher.records.stored import load_config, load_plan
from launcher.targets import escaped, is_set

# A new option of these groups keeps the shared keys, such as hardware.devices and optimizer.lr.
_KEEP_SHARED = ("hardware", "optimizer", "scheduler", "precision")
_FIXED = ("experiment", "checkpoint.load", "checkpoint.init_from")


def merge_overrides(earlier: list[str], later: list[str]) -> list[str]:
    """Merge two lists of overrides. Choosing another option of a group drops that group's keys."""
    keys = set(map(key_of, later))
    replaced = {key_of(o) for o in later if o not in earlier} & (set(GROUPS) - set(_KEEP_SHARED))
    if "train.steps" in keys:
        keys.add("train.epochs")
    kept = [o for o in earlier if key_of(o) not in keys and key_of(o).split(".")[0] not in replaced]
    # A key that an earlier override had added would be unknown without its `+`.
    added = {key_of(o) for o in earlier if o.startswith("+")} - set(GROUPS)
    return [*kept, *(f"++{o}" if o.partition("=")[0] in added else o for o in later)]


class Resumption:
    """Applies one command's overrides to the stored config of each run that it continues.

    `resume`, `evaluate` and `checkpoint.load` all use it.
    """

    def __init__(self, composer: Composer, overrides: list[str], command: str = "resume") -> None:
        self.overrides, self._is_resume = overrides, command == "resume"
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

    def of(self, run: RunFolder) -> ResolvedJob:
        """The job that continues the run in its own folder."""
        return self.continuing(run, run.path, load_plan(run.path).hydra)

    def continuing(
        self, run: RunFolder, folder: Path, hydra: Config, base_values: Config | None = None
    ) -> ResolvedJob:
        """The run's job for `folder`. `base_values`, by dotted key, go under the overrides."""
        stored = load_config(run)
        config, choices = {**stored.config, "debug": False}, stored.choices
        moved = pickled.own_copy(config, run.path)  # the run may be elsewhere by now
        config = with_values(config, escaped(moved))
        if not self._is_resume or manifest.newest_first(run.checkpoints):  # its wait is over
            config["cluster"]["after"] = None
        for group, (choice, node) in copy.deepcopy(self._options).items():
            if (choice, node.get("_target_")) == (choices[group], config[group].get("_target_")):
                continue
            if group in _KEEP_SHARED:
                node |= {k: v for k in declared(SECTIONS[group]) if is_set(v := config[group][k])}
            elif group == "cluster":
                node["after"] = config[group]["after"]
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
        with readable_errors():
            merged = with_hydra_node(config, hydra)
            for key, value in (base_values or {}).items():
                OmegaConf.update(merged, key, value, merge=False, force_add=True)
            apply_overrides([_replacing(each) for each in self._values], merged)
        import_resolvers(written(merged))
        job, now = resolve(merged, folder, config, len(stored.overrides)), written(merged)
        before = {**stored.config, "hydra": hydra}
        job.private += [
            p for p in stored.private if value_at(now, p.path) == value_at(before, p.path)
        ]
        hide_values(job.config, job.private)
        return job


def _replacing(override: Override) -> Override:
    """`+key=value` may be repeated from the command that began the run, which has added the key."""
    return parse(f"+{override.input_line}") if override.is_add() else override
