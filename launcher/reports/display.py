"""The live console output of running jobs, which is driven by polling each one's run.json."""

import os
import shlex
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.base.errors import labelled
from launcher.records.folder import RunFolder
from launcher.records.record import Headline, Record
from launcher.records.record import now as timestamp
from launcher.reports.table import cell, health, printable

_LINES_PER_RUN = 10
_LONGEST_SILENCE = 60.0


def shown_path(path: Path) -> str:
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def command_for(command: str, folder: Path) -> str:
    return f"python -m launcher {command} {shlex.quote(shown_path(folder))}"


def headline(job: Headline) -> str:
    choices = f"recipe={job.recipe} strategy={job.strategy} precision={job.precision}"
    return f"{choices} hardware={job.hardware}, {job.world_size} rank{'s' * (job.world_size > 1)}"


def describe_failure(run: RunFolder, record: Record) -> str:
    rank = record.failed_rank
    parts = [record.traceback or labelled("error", record.error)]
    parts += [record.stacks] if record.stacks else []
    if rank is not None and not record.refused:
        parts.append(f"rank {rank}'s log: {shown_path(run.log(rank))}")
    elif rank is None and (log := run.slurm_log(record)):
        parts.append(f"SLURM's log: {shown_path(log)}")
    return "\n".join(part.rstrip() for part in parts)


@dataclass
class _RunDisplayState:
    """What `Display` has already printed for one run, so that nothing is repeated."""

    introduced: bool = False
    reason: str | None = None
    incidents: int | None = None
    slow_ranks: set[int] = field(default_factory=set)
    step: int = 0
    evaluation: dict[str, Any] = field(default_factory=dict)
    printed_at: float = field(default_factory=time.monotonic)
    origin: tuple[float, int] | None = None  # a time and a step to measure the speed from
    bar: Any = None


class Display:
    """Shows the progress of runs: as bars on a terminal, and as plain lines elsewhere.

    The process that launched the runs calls `show` with each run's latest record.
    """

    def __init__(self, labels: dict[Path, str]) -> None:
        self.labels = labels  # empty for a run on its own
        self._seen: dict[Path, _RunDisplayState] = {}
        self._notices: set[str] = set()
        self._on_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._bars: Any = None
        self._began = timestamp()

    def say(self, text: str, *, error: bool = False) -> None:
        if self._bars:
            self._bars.console.out(printable(text), highlight=False)
        else:
            print(printable(text), file=sys.stderr if error else sys.stdout, flush=True)

    def introduce(self, jobs: list[Headline]) -> None:
        for line in dict.fromkeys(map(headline, jobs)):
            self.say(line)

    def notices(self, notices: list[str]) -> None:
        for notice in notices:
            if notice not in self._notices:
                self._notices.add(notice)
                self.say(notice if notice.startswith("warning") else labelled("notice", notice))

    def show(self, run: RunFolder, record: Record, *, over: bool) -> None:
        """Print what is new. It never raises, since the caller must keep supervising the ranks."""
        try:
            self._show(run, record, over)
        except Exception as error:
            self._bars, self._on_terminal = None, False
            self.notices([f"warning: the display has failed ({error!r}). The run goes on."])

    def _show(self, run: RunFolder, record: Record, over: bool) -> None:
        seen = self._seen.setdefault(run.path, _RunDisplayState())
        name = self.labels.get(run.path)
        prefix = f"[{name}] " if name else ""
        self.notices(record.notices)
        self._incidents(record, seen, prefix)
        if record.state == "queued" and record.reason not in (None, seen.reason):
            seen.reason, seen.origin = record.reason, None
            self.say(f"{prefix}queued: {seen.reason}")
        if record.compute_dtype and not seen.introduced:
            seen.introduced, seen.step = True, record.first_step or 0
            start = f", from step {seen.step}" if seen.step else ""
            self.say(
                f"{prefix}{record.parameters:,} parameters; computing in "
                f"{record.compute_dtype} on {record.master_dtype} master weights{start}"
            )
        if over:
            self._end(run, record, seen, prefix)
        elif seen.introduced and record.state == "running":
            self._progress(record, seen, prefix)

    def _incidents(self, record: Record, seen: _RunDisplayState, prefix: str) -> None:
        if seen.incidents is None:  # those from before this command are in `status`
            seen.incidents = sum(each["time"] < self._began for each in record.incidents)
        for each in record.incidents[seen.incidents :]:
            if each["action"] == "restart":
                seen.origin = None
                self.say(
                    f"{prefix}at step {each['step']}, {each['cause']}; restarting from step "
                    f"{each['saved_step']}"
                )
        seen.incidents = len(record.incidents)
        for slow, line in zip(record.slow_ranks, health(record), strict=False):
            if slow["rank"] not in seen.slow_ranks and record.state == "running":
                seen.slow_ranks.add(slow["rank"])
                self.say(prefix + line)

    def _progress(self, record: Record, seen: _RunDisplayState, prefix: str) -> None:
        now, step, last = time.monotonic(), record.step, record.last_step or 1
        seen.origin = seen.origin or (now, step)
        began, first = seen.origin
        left = (
            f", {_format_duration((now - began) / (step - first) * (last - step))} left"
            if step > first
            else ""
        )
        loss, logged = cell(record.metrics.get("loss")) or "-", record.logged_step or step
        # A plain line stays in the log, so it must say if the loss is from an earlier step.
        when = "" if self._on_terminal or logged == step else f" at step {logged}"
        evaluation = record.evaluation
        watched = _format_metrics({record.monitor: evaluation.get(record.monitor)})
        text = f"step {step}/{last}, loss {loss}{when}{watched and f', {watched}'}{left}"
        if evaluation != seen.evaluation and step < last:
            seen.evaluation = evaluation
            self.say(prefix + _format_metrics(evaluation))
        if self._on_terminal:
            self._draw(seen, prefix, text, step, last)
        elif step > seen.step:
            crossed = step * _LINES_PER_RUN // last > seen.step * _LINES_PER_RUN // last
            if crossed or now - seen.printed_at > _LONGEST_SILENCE:
                seen.step, seen.printed_at = step, now
                self.say(prefix + text)

    def _draw(self, seen: _RunDisplayState, prefix: str, text: str, step: int, last: int) -> None:
        if self._bars is None:
            from rich.progress import BarColumn, Progress, TextColumn

            # Ranks are forked from this process, so start no refresh thread and redirect no stream.
            self._bars = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(bar_width=30),
                TextColumn("{task.fields[text]}", markup=False),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bars.start()
        if seen.bar is None:
            seen.bar = self._bars.add_task(printable(prefix.strip()), text=text)
        self._bars.update(seen.bar, completed=step, total=last, text=text, refresh=True)

    def _end(self, run: RunFolder, record: Record, seen: _RunDisplayState, prefix: str) -> None:
        if self._bars and seen.bar is not None:
            self._bars.remove_task(seen.bar)
            if not self._bars.tasks:
                self.close()
        if record.state == "failed" or record.refused:
            heading = f"{prefix}failed\n" if prefix else ""
            self.say(heading + describe_failure(run, record), error=True)
            return
        results = _format_metrics({"loss": record.metrics.get("loss"), **record.evaluation})
        details = [results, record.reason]
        if record.exports_earlier_step:
            details.append(
                f"keeping step {record.exported_step} ({_format_metrics(record.exported_metrics)})"
            )
        if skipped := record.skipped:
            details.append(f"{skipped} skipped")
        text = f"{prefix}{record.state} at step {record.step}"
        self.say(", ".join([text, *filter(None, details)]))

    def close(self) -> None:
        if self._bars:
            self._bars.stop()
            self._bars = None


def _format_metrics(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {cell(value)}" for name, value in values.items() if value is not None)


def _format_duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02d}:{second:02d}" if hours else f"{minute}:{second:02d}"
