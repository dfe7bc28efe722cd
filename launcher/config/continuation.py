"""`checkpoint.load`: a new run starts from that run's config, with its own overrides on top."""

from pathlib import Path

from omegaconf import DictConfig

from launcher.config.compose import Composer
from launcher.config.overrides import GROUPS, key_of
from launcher.config.resolving import ResolvedJob, resolve
from launcher.config.resumption import Resumption
from launcher.records.folder import RunFolder
from launcher.records.interpolation import written
from launcher.records.plan import leaves
from launcher.records.private import with_values_at
from launcher.records.reading import DamagedFile
from launcher.records.settings import LOADING_KEYS, Config, with_defaults
from launcher.records.stored import load_config
from launcher.targets import escaped

_ORIGINS = ("checkpoint.load", "checkpoint.init_from")
_NOT_COMPARED = (*(f"checkpoint.{k}" for k in LOADING_KEYS), "cluster.after", "debug", "dry_run")


def resolve_job(composer: Composer, config: DictConfig, folder: Path) -> ResolvedJob:
    """Resolve a new run's config. With `checkpoint.load`, start from the loaded run's config."""
    fresh = resolve(config, folder)
    load = (fresh.config.get("checkpoint") or {}).get("load")
    # A Lightning project's own files decide its settings, as they do with a `ckpt_path`.
    if not isinstance(load, str) or composer.uses_lightning_tree(fresh.overrides):
        return fresh
    if (path := Path(load).expanduser().absolute()).is_file():  # which has no config
        return fresh
    # With `cluster.after`, the run exists before its checkpoint does.
    if not (path.exists() or run_containing(path).record.exists()):
        return fresh
    try:
        stored = load_config(run := run_containing(path))
    except DamagedFile:
        fresh.notices.append(
            f"warning: {load} has no config with it, so the settings are this command's alone. "
            "Give those that the run had."
        )
        return fresh

    typed = [each for each in fresh.overrides if key_of(each) not in ("experiment", *_ORIGINS)]
    own = fresh.config["checkpoint"]
    base_values = escaped({f"checkpoint.{key}": own.get(key) for key in LOADING_KEYS})
    base_values["dry_run"] = False
    # The run's own experiment is in its config already, under the overrides that it had.
    experiment, is_typed = (
        fresh.choices.get("experiment"),
        "checkpoint.load" in map(key_of, fresh.overrides),
    )
    if experiment and not (is_typed and experiment == stored.choices.get("experiment")):
        groups, values = _of_experiment(composer, experiment)
        typed = [*(each for each in groups if key_of(each) not in map(key_of, typed)), *typed]
        base_values = values | base_values
    job = Resumption(composer, typed, "checkpoint.load").continuing(
        run, folder, fresh.hydra, base_values
    )
    job.notices.append(_differences(load, with_values_at(stored.config, stored.private), job))
    return job


def run_containing(path: Path) -> RunFolder:
    """The run that `checkpoint.load` points to: itself, its checkpoints/, or one checkpoint."""
    folders = [path, *path.parents[: 1 + (path.parent.name == "checkpoints")]]
    is_inside = "checkpoints" in (path.name, path.parent.name)
    return RunFolder(folders[-1] if is_inside else path)


def _of_experiment(composer: Composer, name: str) -> tuple[list[str], Config]:
    """The options that an experiment chooses, and the values that it sets on top of them."""
    default, chosen = (written(composer.compose(each)) for each in ([], [f"experiment={name}"]))
    before, after = (each["hydra"]["runtime"]["choices"] for each in (default, chosen))
    groups = [f"{g}={after[g]}" for g in GROUPS if g != "experiment" and after[g] != before[g]]
    base, values = dict(leaves(written(composer.compose(groups)))), dict(leaves(chosen))
    own = (key for key in values if not key.startswith("hydra."))
    return groups, {key: values[key] for key in own if key not in base or base[key] != values[key]}


def _differences(load: str, stored: Config, job: ResolvedJob) -> str:
    """The notice that lists the settings in which the new run differs from the loaded one."""
    config = with_values_at(with_defaults(escaped(job.config)), job.private)
    before, after = dict(leaves(stored)), dict(leaves(config))
    changed = [
        f"{key}={after[key]}" + f" (was {before.get(key)})" * (key in before)
        for key in after
        if before.get(key) != after[key] and key not in (*_NOT_COMPARED, *job.deferred)
    ]
    return f"this goes on with the settings of {load}" + (
        f", apart from {', '.join(changed)}." if changed else "."
    )
