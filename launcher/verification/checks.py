"""The checks that `verify` runs for each config, such as one strategy at one precision."""

import itertools
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from launcher.base.errors import Refusal, Unsupported, some
from launcher.config.resolving import ResolvedJob
from launcher.records.plan import Plan, Resumed, Trial
from launcher.verification.batches import BatchSplit
from launcher.verification.judgement import TOO_COARSE, DtypePair, TrainingResult, Verdict
from launcher.verification.reference import Reference
from launcher.verification.trial import plan_trial, read_result, with_sgd

OK, MISS, FAILED, UNCLEAR, NOT_APPLICABLE = "ok", "MISS", "FAILED", "UNCLEAR", "n/a"


@dataclass(frozen=True)
class Finding:
    """The outcome of one check: a status such as `OK` or `MISS`, and a note for the user."""

    word: str
    note: str = ""
    verdict: Verdict | None = None


_UNREPEATABLE = (
    "The same job gives another result each time, so nothing can be told. Draw random numbers only "
    "from the global generators of torch, random or numpy."
)


class _TrialFailed(Exception):
    """A trial job failed or was refused. The message is the job's error."""


def layout_of(plan: Plan, ranks: int | None = None) -> BatchSplit:
    """Return the plan's batch split. A trial on `ranks` ranks runs without tensor parallelism."""
    return BatchSplit(ranks or plan.data_ranks, plan.train.fixed_micro_batch)


def other_ranks(plan: Plan) -> int:
    return 2 if plan.world_size == 1 else 1


@dataclass
class Checks:
    """Runs and judges the trial jobs for one config, for the `verify` command.

    The jobs' folders are numbered after `folder`. Those of jobs that went wrong are kept.
    """

    job: ResolvedJob
    precision: DtypePair
    reference: Reference
    folder: Path
    launch: Callable[[Plan], None]
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def against_plain(self, ranks: int | None = None) -> Finding:
        """Check that a run on `ranks` ranks matches plain PyTorch on the undivided batch."""
        job = with_sgd(self.job, self.reference.tuning)
        # If the split may matter, the baseline gives each micro-batch its own BatchNorm statistics.
        dependences = self.reference.dependences.items()
        if any(each.kind == "allowed" and not by.micro_batch_size for by, each in dependences):
            job.config["train"]["sync_batch_norm"] = False
        try:
            plan = plan_trial(job, self._new_folder(), Trial(dropout=False), ranks)
        except Refusal as error:
            return self._finding_for_refusal(error, ranks)
        try:
            finding = self._judge(self._run(plan), plan)
        except _TrialFailed as error:
            return Finding(FAILED, str(error))
        if finding.word == OK:
            shutil.rmtree(plan.folder)
        return finding

    def _finding_for_refusal(self, error: Refusal, ranks: int | None) -> Finding:
        if ranks is None:  # a DeepSpeed file may fix the clipping or the loss scale
            return Finding(UNCLEAR, f"It cannot be run with verify's own settings: {error}")
        found = [d for layout, d in self.reference.dependences.items() if layout.ranks == ranks]
        if found and found[0].kind == "fault" and not isinstance(error, Unsupported):
            return Finding(MISS, found[0].explanation)  # the machine lacks a second device
        return Finding(NOT_APPLICABLE)

    def _judge(self, run: TrainingResult, plan: Plan) -> Finding:
        verdict = self.reference.baseline.judge(run, self.precision)
        dependence, note = self.reference.dependences.get(layout_of(plan)), ""
        if dependence and dependence.kind == "allowed":
            verdict, note = dependence.baseline.judge(run, self.precision), dependence.explanation
        elif dependence and dependence.kind == "unclear":
            return Finding(UNCLEAR, dependence.explanation, verdict)
        elif dependence and verdict.faults:
            return Finding(MISS, _format_note(verdict.faults, dependence.explanation), verdict)
        if verdict.faults:
            cause = _likely_cause(
                plan,
                "The strategy, the precision or one of their plugins "
                "changes the arithmetic. Try this precision under strategy=single to tell which.",
            )
            return Finding(MISS, _format_note(verdict.faults, cause), verdict)
        if verdict.plain >= TOO_COARSE:
            why = "Plain PyTorch itself loses too much at this precision to tell. Use a wider one."
            return Finding(UNCLEAR, why, verdict)
        return Finding(OK, note, verdict)

    def repeats(self) -> dict[str, Finding]:
        """Check that evaluating and resuming change nothing, with the real optimizer and dropout.

        Raises `Unsupported` if the config's strategy cannot run that optimizer.
        """
        plain = plan_trial(self.job, self._new_folder(), Trial())
        try:
            expected = self._run(plain)
            # One job covers both checks. They are run separately only if it differs.
            if not _differing_tensors(self._run_variant(evaluates=True, stops=True), expected):
                findings = dict.fromkeys(("evaluating", "resuming"), Finding(OK))
            else:
                findings = self._check_separately(plain, expected)
        except _TrialFailed as error:
            return dict.fromkeys(("evaluating", "resuming"), Finding(FAILED, str(error)))
        if all(finding.word == OK for finding in findings.values()):
            shutil.rmtree(plain.folder)
        return findings

    def _check_separately(self, plain: Plan, expected: TrainingResult) -> dict[str, Finding]:
        noise = _differing_tensors(self._run_variant(), expected)
        if noise and plain.resource is None:  # on a CPU, the same job gives the same bits
            return dict.fromkeys(("evaluating", "resuming"), Finding(UNCLEAR, _UNREPEATABLE))
        findings = {}
        for name, run, cause in (
            (
                "evaluating",
                self._run_variant(evaluates=True),
                "An evaluation changes something that training reads: an attribute of the recipe "
                "or of a module, or a generator of its own. Change it only if model.training.",
            ),
            (
                "resuming",
                self._run_variant(stops=True),
                "Training depends on state that no checkpoint holds. Keep it in a buffer of the "
                "model, or have the optimizer's state_dict() give it.",
            ),
        ):
            differing, usual = _differing_tensors(run, expected), max(noise.values(), default=0)
            # One repetition is a rough measure of the noise, so a fault must be far beyond it.
            if faults := [f"{n} differs" for n, size in differing.items() if size > 100 * usual]:
                findings[name] = Finding(MISS, _format_note(faults, _likely_cause(plain, cause)))
            elif max(differing.values(), default=0) > 4 * usual:
                findings[name] = Finding(UNCLEAR, _UNREPEATABLE)
            else:
                findings[name] = Finding(OK)
        return findings

    def _run_variant(self, *, evaluates: bool = False, stops: bool = False) -> TrainingResult:
        steps = self.job.config["train"]["steps"]
        trial = Trial(stop_at=steps // 2 if stops else None)
        plan = plan_trial(self.job, self._new_folder(), trial, eval_every=1 if evaluates else None)
        if stops:
            self._launch(plan)
            plan = replace(plan, trial=Trial(), resumed=Resumed("stopped", 0), notices=[])
        result = self._run(plan)
        shutil.rmtree(plan.folder)
        return result

    def _run(self, plan: Plan) -> TrainingResult:
        self._launch(plan)
        return read_result(plan)

    def _launch(self, plan: Plan) -> None:
        self.launch(plan)
        record = plan.run.load()
        if record.error:
            raise _TrialFailed(record.error)
        if record.state != "completed" and not (plan.trial and record.step == plan.trial.stop_at):
            raise InterruptedError

    def _new_folder(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}-{next(self._numbers)}")


def _differing_tensors(run: TrainingResult, expected: TrainingResult) -> dict[str, float]:
    """The tensors that are not the same bit for bit, with their errors, the largest first."""
    errors = {}
    for name, wanted in expected.state.items():
        got = run.state.get(name)
        if got is None or got.shape != wanted.shape:
            errors[name] = float("inf")
        elif not torch.allclose(got, wanted, rtol=0, atol=0, equal_nan=True):
            difference = got.to(torch.complex64) - wanted.to(torch.complex64)
            errors[name] = float(difference.abs().nan_to_num(1.0).max())
    return dict(sorted(errors.items(), key=lambda item: -item[1]))


def _likely_cause(plan: Plan, otherwise: str) -> str:
    """Add the notices that the ranks raised during the run, which are often the best lead."""
    warnings = [notice for notice in plan.run.load().notices if notice not in plan.notices]
    return "\n".join([otherwise, *(f"The run said: {warning}" for warning in warnings)])


def _format_note(faults: list[str], cause: str) -> str:
    return f"{some(faults, 3)}.\n{cause}"
