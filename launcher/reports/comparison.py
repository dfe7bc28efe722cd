"""`Comparison`: a study's tables and ranking, from which the console and the files are written."""

from collections.abc import Sequence
from functools import cached_property

from launcher.records.index import FlatSettings, settings_in
from launcher.records.record import Record
from launcher.records.roles import SPLIT_KEYS, decides_training
from launcher.records.study import Study
from launcher.reports import table
from launcher.reports.columns import varied_settings
from launcher.reports.groups import Group, grouped, metrics_of, text_rows, ungrouped
from launcher.reports.ranking import Ranking, rank


class Comparison:
    """Compares runs, or their means over the keys of `over`.

    With None for `over`, it averages over `seed` if any setting has several.
    """

    def __init__(
        self, study: Study, records: Sequence[Record], over: Sequence[str] | None = None
    ) -> None:
        self.study, self.records = study, records
        self.settings = settings = varied_settings(study, records)
        self.over = list(over if over is not None else ["seed"] * ("seed" in settings[0]))
        self.groups: list[Group] = (
            grouped(settings, records, self.over, self._decides_training) if self.over else []
        )
        if over is None and all(len(group.members) == 1 for group in self.groups):
            self.over = []
        if not self.over:
            self.groups = ungrouped(settings, records)

    @cached_property
    def _configs(self) -> list[FlatSettings]:
        return settings_in(self.study)

    def _decides_training(self, key: str) -> bool:
        return decides_training(key, *(self._configs if key in SPLIT_KEYS else ()))

    @cached_property
    def ranking(self) -> Ranking:
        return rank(self.groups, self._decides_training)

    @cached_property
    def run_rows(self) -> list[table.Row]:
        return table.summary(self.study.names, self.settings, self.records)

    @cached_property
    def group_rows(self) -> list[table.Row]:
        """A row for each of the `groups`."""
        return text_rows(self.groups) if self.over else self.run_rows

    @cached_property
    def labels(self) -> list[str]:
        """A label for each of the `groups`."""
        unnamed = ["all runs"] * len(self.groups) if self.over else self.study.names
        pairs = zip(self.groups, unnamed, strict=True)
        return [table.label(group.settings) or name for group, name in pairs]

    def paper_rows(self) -> list[table.Row]:
        """The settings and the results alone. A run that has not completed has only its state."""
        if self.over:
            return self.group_rows
        metrics = metrics_of(self.groups)
        return [
            (table.setting_cells(group.settings) or {"run": name})
            | {metric: group.statistic(metric).mean for metric in metrics}
            | {"note": "" if group.is_complete else record.state}
            for group, name, record in zip(self.groups, self.study.names, self.records, strict=True)
        ]

    def verdict(self) -> str:
        """A sentence on the best, or nothing if there is nothing to compare."""
        ranking = self.ranking
        if not ranking.metric or len(self.groups) < 2:
            return ""
        first = self.labels[ranking.order[0]]
        if ranking.doubt:
            return f"No clear winner by {ranking.metric}: {first} is ahead, but {ranking.doubt}."
        return f"★ The best by {ranking.metric} is {first}."
