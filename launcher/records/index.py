"""Read the settings of runs as flat mappings, and keep those of large studies in a cache.

Parsing a run's YAML takes milliseconds, which is too long for thousands. The folders stay the only
truth: an entry of the cache counts only while the files that it was read from are unchanged.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.base.errors import Refusal
from launcher.base.files import read_bytes, replacing
from launcher.base.shipped import VERSION
from launcher.cache import cache_root
from launcher.records.folder import RunFolder
from launcher.records.plan import leaves
from launcher.records.private import value_at, with_values_at
from launcher.records.stored import load_config
from launcher.records.study import Study
from launcher.targets import unescaped

FlatSettings = Mapping[str, Any]
"""Values by dotted key, and each group's option under the group's name. No secret is in it."""

_FEWEST_CACHED = 50
_SECRETS = ""  # the key of their digests, which only the owner's cache ever holds
_OWN_FOLDER = "${hydra:runtime.output_dir}"


def settings_of(runs: Sequence[RunFolder]) -> list[FlatSettings]:
    """Each run's settings. A config that cannot be read is refused."""
    return _with_numbered_secrets(list(map(_read, runs)))


def _read(run: RunFolder) -> dict[str, Any]:
    stored, own = load_config(run), f"{run.path}/"
    values = dict(leaves(unescaped(with_values_at(stored.config, stored.private))))
    for key, value in values.items():  # or two runs would differ merely by where they are
        if isinstance(value, str) and f"{value}/".startswith(own):
            values[key] = _OWN_FOLDER + value[len(own) - 1 :]
    digests = {
        key: hashlib.sha256(repr(value_at(stored.config, [*key.split(".")])).encode()).hexdigest()
        for key in values
        if any(f"{'.'.join(map(str, path))}.".startswith(f"{key}.") for path, _ in stored.private)
    }
    return {**stored.choices, **values, _SECRETS: digests}


def _with_numbered_secrets(runs: list[dict[str, Any]]) -> list[FlatSettings]:
    """Where one `${oc.env:...}` has given the runs different values, put a number after it."""
    digests = [run.pop(_SECRETS, {}) for run in runs]
    for key in {key for each in digests for key in each}:
        known = list(dict.fromkeys(each[key] for each in digests if key in each))
        for run, own in zip(runs, digests, strict=True) if known[1:] else ():
            if key in own:
                run[key] = f"{run[key]} ({known.index(own[key]) + 1})"
    return list(runs)


def settings_in(study: Study) -> list[FlatSettings]:
    """Each run's settings. Those of a run whose config cannot be read are empty."""
    if len(study.runs) < _FEWEST_CACHED:
        return _with_numbered_secrets(list(map(_readable, study.runs)))
    index = _Index(study.folder)
    found = list(map(index.settings_of, study.names, study.runs))
    index.save()
    return _with_numbered_secrets(found)


def differing_keys(runs: Sequence[FlatSettings]) -> list[str]:
    """The keys that do not have one value in all runs, in the config's order."""
    first, keys = dict(runs[0]), dict.fromkeys(runs[0])
    differing: set[str] = set()
    for settings in map(dict, runs[1:]):
        keys |= dict.fromkeys(settings)
        differing.update(k for k in keys if first.get(k) != settings.get(k))
    return [key for key in keys if key in differing]


def _readable(run: RunFolder) -> dict[str, Any]:
    with suppress(Refusal):
        return _read(run)
    return {}


class _Index:
    """The cache of one folder's runs. It holds each as its differences from the first."""

    def __init__(self, folder: Path) -> None:
        name = hashlib.sha256(os.fsencode(f"{VERSION} {folder}")).hexdigest()[:20]
        self._file = cache_root() / "settings" / f"{name}.json"
        self._base: dict[str, Any] = {}
        self._before: dict[str, list[Any]] = {}  # by run: its stamp and its differences
        self._now: dict[str, list[Any]] = {}
        with suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads(read_bytes(self._file))
            self._base, self._before = stored["base"], stored["runs"]

    def settings_of(self, name: str, run: RunFolder) -> dict[str, Any]:
        stamp, entry = _stamp(run), self._before.get(name)
        if not entry or entry[0] != stamp:
            if not (own := _readable(run)):
                return {}
            base = self._base = self._base or own
            changed = {k: v for k, v in own.items() if k not in base or _differ(base[k], v)}
            entry = [stamp, changed, [key for key in base if key not in own]]
        _, changed, absent = self._now[name] = entry
        settings: dict[str, Any] = self._base | changed
        for key in absent:
            del settings[key]
        return settings

    def save(self) -> None:
        if self._now != self._before:
            with suppress(OSError):  # a cache that cannot be written costs only time
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with replacing(self._file, mode=0o600) as file:
                    file.write(json.dumps({"base": self._base, "runs": self._now}).encode())


def _differ(one: object, other: object) -> bool:
    return type(one) is not type(other) or one != other  # Python has True == 1


def _stamp(run: RunFolder) -> list[int]:
    """It changes with every write of the config, whose last file is choices.yaml."""
    stamp = []
    for name in ("config", "choices"):
        with suppress(OSError):
            status = os.stat(f"{run.path}/.hydra/{name}.yaml")  # noqa: PTH116 (thousands of times)
            stamp += [status.st_ino, status.st_size, status.st_mtime_ns]
    return stamp
