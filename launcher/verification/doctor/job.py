"""The entry point that each rank of the doctor's job runs in place of training."""

import os
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from launcher.base.errors import Unsupported
from launcher.clusters.slurm import queue
from launcher.distributed.world import World
from launcher.records.plan import Plan
from launcher.records.record import State
from launcher.records.stored import load_plan
from launcher.reports import table
from launcher.strategies import Strategy
from launcher.strategies.assembly import assemble
from launcher.verification.doctor import machine
from launcher.verification.doctor.checkup import Checkup, train_baseline
from launcher.verification.doctor.findings import WARNING, CheckResult, write_findings
from launcher.verification.trial import read_result
from launcher.worker.session import Session
from launcher.worker.watchdog import Watchdog

WARNING_AFTER = 50  # seconds into the job. SLURM may send it half a minute early, or late.
_WARNING_PATIENCE = WARNING_AFTER + 35


def examine(
    plan: Plan, strategy: Strategy, world: World, watchdog: Watchdog, signalled: Callable[[], bool]
) -> State:
    """Check the machine, then train each case that the command has planned under cases/."""
    folder, deadline = plan.run.path, time.monotonic() + _WARNING_PATIENCE
    checks: dict[str, Callable[[], CheckResult]] = {
        "devices": partial(machine.devices, world),
        "software": partial(machine.software, world),
        "shared folder": partial(machine.shared_folder, world, plan.run.private),
        "locks": partial(machine.locks, world, plan.run.private, plan.nodes),
        "all-reduce": partial(machine.all_reduce, world),
    }
    cases = list(map(load_plan, sorted(Path(folder, "cases").iterdir())))
    for case, values in zip(cases, table.varied([case.overrides for case in cases]), strict=True):
        name = table.label({key: case.choices[key] for key in ("strategy", "precision")} | values)
        checks[name] = partial(_train, case, strategy, world, watchdog)
    if plan.settings.cluster.signal_seconds:
        late = world.broadcast(world.rank == 0 and _may_have_missed_warning())
        checks[WARNING] = partial(machine.warning_signal, world, signalled, deadline, late)

    findings = dict.fromkeys(checks, CheckResult("not tested", "the job ended before it"))
    for name, check in checks.items():
        if world.rank == 0:
            write_findings(folder, findings | {name: CheckResult("begun")})
        watchdog.heartbeat()
        findings[name] = check()
    if world.rank == 0:
        write_findings(folder, findings)
    return "completed"


def _may_have_missed_warning() -> bool:
    """Whether the job had run for so long before its tasks began that SLURM may have sent it."""
    elapsed = queue.details(os.environ["SLURM_JOB_ID"]).get("RunTime", "0").split(":")
    seconds = sum(int(part) * 60**place for place, part in enumerate(reversed(elapsed)))
    return seconds > WARNING_AFTER - 30


def _train(case: Plan, job_strategy: Strategy, world: World, watchdog: Watchdog) -> CheckResult:
    """Train one case in this job's processes, on the hardware that `job_strategy` has set up."""
    fix = f"Do not use {case.choice('strategy')} with {case.choice('precision')} here."
    failure = None
    try:
        case, strategy = assemble(case)
        strategy.hardware = job_strategy.hardware
        precision = strategy.precision
        job_strategy.hardware.check_machine(precision.compute_dtype)
        with watchdog.paused():
            strategy.import_engine()
        Session(case, strategy, world, watchdog, lambda: False).run()
    except Unsupported as error:
        failure = CheckResult("not tested", str(error).partition("\n")[0])
    except Exception as error:
        traceback.print_exc()
        log = case.run.path.parents[1] / "logs" / f"rank-{world.rank}.log"
        failure = CheckResult("FAILED", f"{type(error).__name__}: {error}", f"{fix} See {log}")
    if failure := next(filter(None, world.gather(failure)), None):
        return failure
    if world.rank:
        return CheckResult("ok")
    baseline = train_baseline(Checkup(case.train.batch_size), world.device)
    verdict = baseline.judge(read_result(case), (precision.compute_dtype, precision.weight_dtype))
    if verdict.faults:
        advice = f"{fix} If the all-reduce is right, it is a fault of the launcher's: report it."
        return CheckResult("FAILED", f"against plain PyTorch, {verdict.faults[0]}", advice)
    return CheckResult(
        "ok", f"{verdict.error.update:.0e} from plain PyTorch; the limit is {verdict.limit:.0e}"
    )
