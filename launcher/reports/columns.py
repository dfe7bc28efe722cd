"""Find the settings in which the runs of a study differ, which become its tables' columns."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from launcher.records.record import Record
from launcher.records.roles import decides_training
from launcher.records.study import Study
from launcher.reports.table import as_typed, varied

if TYPE_CHECKING:
    from launcher.records.index import FlatSettings

Column = list[str]  # a value for each run


def varied_settings(study: Study, records: Sequence[Record]) -> list[dict[str, str]]:
    """For each run, its values of the settings that tell the runs apart.

    A sweep's jobs come from one set of files, so their overrides say it all. Other runs are
    compared by their stored configs, since a default or a file may have changed between them.
    """
    typed = varied([record.overrides for record in records])
    if study.is_one_launch and all(all(values.values()) for values in typed):
        return typed
    from launcher.records.index import differing_keys, settings_in  # slow for a quick `status`

    configs = settings_in(study)
    differing = differing_keys([each for each in configs if each] or [{}])
    columns: dict[str, Column] = {}
    for key in typed[0]:
        if key in differing:
            columns[key] = _column(key, configs)
        elif not any(key in each for each in configs):  # a whole section, or one of Hydra's keys
            columns[key] = [values[key] for values in typed]
    for key in differing:
        is_option = "." not in key
        if key not in columns and (is_option or decides_training(key, *configs)):
            column = _column(key, configs)
            if not _is_implied(key, column, columns, study):
                columns[key] = column
    return [{key: column[n] for key, column in columns.items()} for n in range(len(records))]


def _column(key: str, configs: Sequence["FlatSettings"]) -> Column:
    return [as_typed(each[key]) if key in each else "" for each in configs]


def _is_implied(key: str, column: Column, chosen: dict[str, Column], study: Study) -> bool:
    """Whether it merely follows the chosen columns, through an option's file or a `${...}`."""
    owners = [name for name in chosen if key.startswith(f"{name}.") or name == "experiment"]
    if owners and _follows(column, list(zip(*(chosen[name] for name in owners), strict=True))):
        return True
    varies_in_a_sweep = not _follows(column, study.launches)
    cells = list(zip(*chosen.values(), strict=True))
    return study.is_one_launch or (varies_in_a_sweep and bool(cells) and _follows(column, cells))


def _follows(column: Column, others: Sequence[Hashable]) -> bool:
    """Whether runs that agree in `others` always agree in `column`."""
    return len(set(zip(others, column, strict=True))) == len(set(others))
