"""List every run under some folders, filtered by its settings, state or age, and sorted."""

import gc
import json
import math
import statistics
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from launcher.base.errors import Exit, Refusal, suggest
from launcher.clusters import liveness
from launcher.commands.arguments import parser_for
from launcher.records.direction import direction_of
from launcher.records.record import Observed, State
from launcher.records.study import Study
from launcher.reports import table
from launcher.reports.filters import MISSING, Condition, moment_of

_OF_RECORD = ("state", "step", "created")


def main(argv: list[str]) -> int:
    parser = parser_for("runs", __doc__)
    parser.add_argument(
        "terms",
        nargs="*",
        metavar="DIR or CONDITION",
        help="folders, by default outputs; conditions such as state=failed or 'optimizer.lr<0.01'",
    )
    parser.add_argument("--since", help="an age such as 7d, or a date: only runs created since")
    parser.add_argument("--before", help="the same, for runs created before")
    parser.add_argument("--sort", help="a metric, with the best first, or a setting")
    parser.add_argument("--json", action="store_true", help="print a list of the runs' records")
    args = parser.parse_intermixed_args(argv)
    gc.disable()  # it would take a quarter of the time, and nothing here becomes garbage
    terms = {term: None if Path(term).is_dir() else Condition.parse(term) for term in args.terms}
    conditions = [_normalised(each) for each in terms.values() if each]
    folders = [term for term, condition in terms.items() if not condition]
    study = Study.under(folders) if folders else Study.in_outputs()
    listing = _Listing(study, liveness.observe(study.runs))
    chosen = listing.sorted(listing.matching(conditions, args), args.sort)
    if args.json:
        print(json.dumps([listing.as_json(number) for number in chosen]))
    elif chosen:
        keys = [each.key for each in conditions] + [args.sort] * bool(args.sort)
        print(table.as_text(listing.rows(chosen, keys)))
    else:
        print(f"none of the {len(study.runs)} runs matches" if study.runs else "there is no run")
    return Exit.OK


def _normalised(condition: Condition) -> Condition:
    states = get_args(State)
    for value in condition.values if condition.key == "state" else ():
        if value not in states:
            raise Refusal(f"{value} is not a state.\n{suggest(value, states, 'state=')}")
    if condition.key != "precision":
        return condition
    from launcher.records.settings import PRECISION_ALIASES

    return replace(condition, values=tuple(PRECISION_ALIASES.get(v, v) for v in condition.values))


class _Listing:
    """The runs of a study, each known by its number. Configs are read only if a key needs them."""

    def __init__(self, study: Study, records: list[Observed]) -> None:
        self.study, self.records = study, records
        self._columns: dict[str, list[Any]] = {}

    @cached_property
    def _settings(self) -> Sequence[Any]:
        from launcher.records.index import settings_in

        return settings_in(self.study)

    def column(self, key: str) -> list[Any]:
        """Each run's value of a field of its record, of a setting, or of a metric."""
        if key not in self._columns:
            self._columns[key] = self._read_column(key)
        return self._columns[key]

    def _read_column(self, key: str) -> list[Any]:
        if key in _OF_RECORD:
            return [getattr(record, key) for record in self.records]
        is_result = key == "loss" or key.startswith("eval_")
        if not is_result and any(key in each for each in self._settings):
            return [each.get(key, MISSING) for each in self._settings]
        metrics = [record.metrics | record.results for record in self.records]
        if metrics and not any(key in each for each in metrics):
            known = {name for each in (*self._settings, *metrics) for name in each}
            raise Refusal(
                f"no run has a setting or a metric called {key}.\n"
                + suggest(key, sorted({*known, *_OF_RECORD}))
            )
        return [each.get(key, MISSING) for each in metrics]

    def matching(self, conditions: list[Condition], args: Namespace) -> list[int]:
        chosen = list(range(len(self.records)))
        for condition in conditions:
            column = self.column(condition.key)
            chosen = [number for number in chosen if condition.holds_for(column[number])]
        for flag, text in (("--since", args.since), ("--before", args.before)):
            if text:
                moment, wants_later = moment_of(flag, text), flag == "--since"
                chosen = [n for n in chosen if (self._created(n) >= moment) == wants_later]
        return chosen

    def sorted(self, chosen: list[int], key: str | None) -> list[int]:
        """By `key`, and otherwise from the oldest to the newest. Runs without a value come last."""
        chosen = sorted(chosen, key=lambda number: self.records[number].created)
        if key is None:
            return chosen
        column, sign = self.column(key), -1 if self._direction(key) == "max" else 1

        def order(number: int) -> tuple[bool, float, str]:
            if isinstance(value := column[number], int | float):
                return False, sign * value, ""
            return value in (None, MISSING), math.inf, table.as_typed(value)

        return sorted(chosen, key=order)

    def _direction(self, metric: str) -> str:
        """Whether a metric's lower or higher values are better. A setting is sorted upwards."""
        if modes := [r.monitor_mode for r in self.records if r.started and r.monitor == metric]:
            return statistics.mode(modes)
        with suppress(Refusal):
            return direction_of(metric) if any(metric in r.metrics for r in self.records) else "min"
        return "min"

    def _created(self, number: int) -> datetime:
        return datetime.fromisoformat(self.records[number].created)

    def rows(self, chosen: list[int], keys: list[str]) -> list[table.Row]:
        """Each run's results, and its values of the `keys` that were asked about."""
        here, rows = f"{Path.cwd()}/", []
        asked = {key: self.column(key) for key in keys if key not in _OF_RECORD}
        for number in chosen:
            record = self.records[number]
            row = {
                "folder": str(self.study.runs[number].path).removeprefix(here),
                "created": self._created(number).astimezone().isoformat(" ", "minutes")[:16],
                "state": record.state,
                "step": record.step,
                "loss": record.metrics.get("loss"),
                record.monitor: record.results.get(record.monitor),
            }
            for key, column in asked.items():
                if (value := column[number]) is not MISSING:
                    row[key] = value if key in record.metrics else table.as_typed(value)
            rows.append(row | {"overrides": " ".join(record.overrides)})
        return rows

    def as_json(self, number: int) -> dict[str, Any]:
        return {"folder": str(self.study.runs[number].path), **self.records[number].as_json()}
