"""Group the runs that differ only in their seed, and give each group's mean and spread."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from launcher.base.errors import Refusal, suggest
from launcher.records.record import Record
from launcher.records.roles import decides_training
from launcher.reports.table import Row, setting_cells, with_spread

Settings = dict[str, str]
_FINGERPRINTS: dict[str, Callable[[Record], Mapping[str, str]]] = {
    "code": lambda record: record.modules,
    "data": lambda record: record.data_files or {},
    # The config has only the last values, and the steps before a resume may have had others.
    "resumes": lambda record: {"": str(record.late_changes())} if record.started else {},
}


class Statistic(NamedTuple):
    """A metric over a group's completed runs. Both are None if any lacks a finite value."""

    mean: float | None = None
    std: float | None = None  # the sample standard deviation, which takes two runs


@dataclass
class Group:
    """The runs of one setting, one for each seed. Where nothing is averaged, it is one run."""

    settings: Settings
    members: dict[int, Record]  # by their place in the study
    repeats: int = 0  # how many more runs it has had of the same seeds, which do not count

    @cached_property
    def completed(self) -> dict[int, Record]:
        return {n: record for n, record in self.members.items() if record.state == "completed"}

    @property
    def is_complete(self) -> bool:
        return len(self.completed) == len(self.members)

    @property
    def shown(self) -> dict[int, Record]:
        """Those that charts draw: the completed runs, or all until there is one."""
        return self.completed or self.members

    @property
    def note(self) -> str:
        states = Counter(r.state for r in self.members.values() if r.state != "completed")
        parts = [f"{count} {state}" for state, count in states.items()]
        return ", ".join([*parts, *[f"{self.repeats} repeated"] * bool(self.repeats)])

    def statistic(self, metric: str) -> Statistic:
        values = [record.outcome.get(metric) for record in self.completed.values()]
        finite = [value for value in values if value is not None]
        if not values or len(finite) < len(values):  # leaving a diverged seed out would flatter it
            return Statistic()
        return Statistic(statistics.fmean(finite), statistics.stdev(finite) if finite[1:] else None)


def ungrouped(settings: list[Settings], records: Sequence[Record]) -> list[Group]:
    return [Group(settings[n], {n: record}) for n, record in enumerate(records)]


def grouped(
    settings: list[Settings],
    records: Sequence[Record],
    over: Sequence[str],
    decides: Callable[[str], bool] = decides_training,
) -> list[Group]:
    """Group the runs that agree in all but the keys of `over`.

    A setting that decides only the execution divides a group only if a seed would otherwise be in
    it twice. So a sweep of strategies has a row for each, and a job that was resumed on other
    hardware stays with its fellows.
    """
    known = [*dict.fromkeys([*settings[0], "seed", *_FINGERPRINTS])]
    for key in (key for key in over if key not in known):
        raise Refusal(f"these runs do not differ in {key}.\n{suggest(key, known, '--over ')}")
    others = [key for key in settings[0] if key not in over]
    keys = [key for key in others if key == "precision" or decides(key)]
    for name, fingerprint in _FINGERPRINTS.items():
        if name not in (*over, *others):
            versions = _versions(list(map(fingerprint, records)))
            settings = [{**each, name: v} for each, v in zip(settings, versions, strict=True)]
            keys += [name] * _divides(name, keys, settings)
    seeds = [key for key in over if key in settings[0]]
    for key in others:
        keys += [key] * (key not in keys and _divides(key, [*keys, *seeds], settings))
    keys = [key for key in settings[0] if key in keys]

    groups = []
    for values, places in _partition(keys, settings).items():
        by_seed = _partition(seeds, [settings[n] for n in places]).values()
        kept = [
            max((places[i] for i in same), key=lambda n: _merit(records[n])) for same in by_seed
        ]
        members = {n: records[n] for n in kept}
        groups.append(Group(dict(zip(keys, values, strict=True)), members, len(places) - len(kept)))
    return groups


def _partition(keys: Sequence[str], settings: list[Settings]) -> dict[tuple[str, ...], list[int]]:
    parts = defaultdict(list)
    for number, values in enumerate(settings):
        parts[tuple(values[key] for key in keys)].append(number)
    return parts


def _divides(key: str, keys: list[str], settings: list[Settings]) -> bool:
    return len(_partition([*keys, key], settings)) > len(_partition(keys, settings))


def _merit(record: Record) -> tuple[bool, str]:
    """Of a seed's repeated runs, the latest that has completed counts."""
    return record.state == "completed", record.created


def _versions(fingerprints: list[Mapping[str, str]]) -> list[str]:
    """Number the versions of the code, say. Two differ only by an entry that both have."""
    versions: list[dict[str, str]] = []
    numbers = []
    for own in fingerprints:
        fits = (all(each.get(k, v) == v for k, v in own.items()) for each in versions)
        number = next((n for n, is_fit in enumerate(fits) if is_fit), len(versions))
        versions += [{}] * (number == len(versions))
        versions[number].update(own)
        numbers.append(str(number + 1))
    return numbers


def metrics_of(groups: list[Group]) -> list[str]:
    records = (record for group in groups for record in group.members.values())
    return list(dict.fromkeys(name for record in records for name in record.outcome))


def csv_rows(groups: list[Group]) -> list[Row]:
    metrics = metrics_of(groups)

    def cells(group: Group) -> Row:
        pairs = ((name, group.statistic(name)._asdict()) for name in metrics)
        return {f"{name}_{kind}": value for name, each in pairs for kind, value in each.items()}

    return [_row(group, cells(group)) for group in groups]


def text_rows(groups: list[Group]) -> list[Row]:
    metrics = metrics_of(groups)
    return [_row(g, {name: with_spread(*g.statistic(name)) for name in metrics}) for g in groups]


def _row(group: Group, cells: Row) -> Row:
    return {**setting_cells(group.settings), "n": len(group.completed), **cells, "note": group.note}
