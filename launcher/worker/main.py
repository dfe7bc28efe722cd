"""The entry point of a rank: `python -m launcher.worker.main FOLDER PLACE STATUS`.

It imports torch only once stop signals are safe and the plan's environment is set.
"""

import atexit
import faulthandler
import gc
import json
import os
import pkgutil
import sys
import time
import traceback
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from launcher.base import signals
from launcher.base.errors import Exit, Failure, Refusal, labelled
from launcher.base.files import describe_disk_error
from launcher.base.libraries import import_torch
from launcher.base.memory import is_out_of_memory
from launcher.base.notices import collecting, notice
from launcher.base.secrets import hide_secret_variables, redact
from launcher.base.streams import ignore_write_errors
from launcher.distributed.faults import fault_kind
from launcher.distributed.place import Place
from launcher.distributed.status import Fault, RankStatus
from launcher.records.micro_batch_search import Restart, memory_advice
from launcher.records.plan import Plan
from launcher.records.record import State
from launcher.records.stored import load_plan
from launcher.worker.watchdog import Watchdog

_SECONDS_TO_LEARN_OF_LOSS = 0.1
_TEARDOWN_SECONDS = 20.0


class _UnfitMachine(Refusal):
    """This node lacks a device that the run needs."""


def work(plan: Plan, place: Place, status: RankStatus | None = None) -> Exit:
    """Run one rank in this process, and record how the run ended.

    A rank that has a supervisor shares a `status` with it, and leaves it any fault that a restart
    may cure.
    """
    if status:
        signals.die_with_parent()
    ignore_write_errors()
    faulthandler.enable(sys.stderr)
    faulthandler.register(signals.DUMP_STACK, sys.stderr)
    os.environ.update(plan.environment)
    hide_secret_variables()
    own_plan = _for_place(plan, place)
    watchdog = Watchdog(plan.run, place, plan.train.timeout, status)
    own_pid = os.getpid()

    def note_stop() -> None:
        if os.getpid() == own_pid:  # a forked child shares the status, and a pool terminates those
            watchdog.status.is_stopping = True

    signals.install_handlers(note_stop)
    # An error is recorded before anything is let go, which would make other ranks fail too.
    held = ExitStack()
    try:
        state = _run(own_plan, place, held, watchdog)
    except BaseException as error:
        if status and (kind := _kind_of_fault(error, plan, place, status)):
            message, trace = _describe(error, plan)
            print(trace or message, file=sys.stderr, flush=True)
            status.report(Fault(kind, message, trace))
            return Exit.FAILED
        has_stopped = watchdog.status.is_stopping and place.rank
        if has_stopped and plan.run.load().state in ("stopped", "cancelled"):
            return Exit.STOPPED  # rank 0 has been stopped in work of its own
        is_refused = isinstance(error, Refusal) and not _has_trained(plan, watchdog.status)
        return _record_error(plan, place, error, is_refused, prints=bool(status))
    # The run is recorded as ended, so a process group that hangs as it closes is not waited for.
    with watchdog.with_timeout(_TEARDOWN_SECONDS * bool(status)):
        held.close()
        gc.collect()  # also closes the files that a recipe has left open
    return Exit.STOPPED if state == "stopped" else Exit.OK


def _for_place(plan: Plan, place: Place) -> Plan:
    """The plan for the nodes that the job has got. A restart runs the code that was started."""
    if place.is_restart and plan.code and not (plan.snapshot or plan.from_snapshot):
        plan = replace(plan, snapshot=os.path.normpath(plan.run.path / plan.code["snapshot"]))
    return plan.on_nodes(place.size // plan.devices)


def _kind_of_fault(
    error: BaseException, plan: Plan, place: Place, status: RankStatus
) -> str | None:
    """None for an error of the run's own."""
    if isinstance(error, Restart):
        return "micro-batch"
    if kind := fault_kind(error):
        return kind
    if is_out_of_memory(error) and place.size < plan.world_size:
        return "memory"
    if isinstance(error, _UnfitMachine) and place.is_restart:
        return "device"  # which was there before the restart
    if place.size > 1:  # an engine may raise anything when it loses a rank
        time.sleep(_SECONDS_TO_LEARN_OF_LOSS)
    return "collective" if status.has_lost_peer else None


def _run(plan: Plan, place: Place, held: ExitStack, watchdog: Watchdog) -> State:
    def stop_asked() -> bool:
        return watchdog.status.is_stopping

    held.enter_context(collecting(plan.notices))
    held.enter_context(watchdog.watching())
    if place.rank == 0:
        with watchdog.paused():
            if not held.enter_context(plan.run.training()):
                notice("this file system has no locks, so nothing keeps a second run out of it.")
        with plan.run.editing() as record:
            if record.is_active:
                record.state = "running"

    with watchdog.paused():
        import_torch()
        from launcher.distributed.rendezvous import process_group
        from launcher.distributed.world import World
        from launcher.records.entering import enter, start_logging
        from launcher.strategies.assembly import assemble
        from launcher.worker.session import Session

    enter(plan)
    start_logging(plan)
    plan, strategy = assemble(plan)
    hardware = strategy.hardware
    try:
        hardware.check_machine(strategy.precision.compute_dtype)
    except Refusal as error:
        raise _UnfitMachine(*error.args) from error
    held.enter_context(hardware.activate(place))
    with watchdog.paused():
        strategy.import_engine()
    if place.size > 1 or strategy.needs_process_group or plan.entry:
        held.enter_context(process_group(hardware.backend, place, plan.run.private))
    world = World.of(place, hardware.device)
    state: State
    if plan.entry:
        state = pkgutil.resolve_name(plan.entry)(plan, strategy, world, watchdog, stop_asked)
    else:
        state = Session(plan, strategy, world, watchdog, stop_asked).run()
    if place.rank == 0:
        plan.run.end(state)
    world.barrier()  # srun and torchrun end every rank once one has left with status 75
    return state


def _has_trained(plan: Plan, status: RankStatus) -> bool:
    """Whether the command has trained the run: in this process, or before a restart or requeue."""
    return status.steps_taken > 0 or plan.run.load().has_trained


def _describe(error: BaseException, plan: Plan) -> tuple[str, str | None]:
    """An error's message, and its traceback if the message does not explain it."""
    message = str(error) if isinstance(error, Refusal | Failure) else None
    trace = None if message else "".join(traceback.format_exception(error))
    if trouble := describe_disk_error(error, plan.run.path):
        print(trace, file=sys.stderr)
        message, trace = trouble, None
    message = message or f"{type(error).__name__}: {error}"
    if is_out_of_memory(error):
        message, trace = f"{message}\n{memory_advice(plan)}", f"{trace}{memory_advice(plan)}\n"
    return redact(message), trace and redact(trace)


def _record_error(
    plan: Plan, place: Place, error: BaseException, refused: bool, prints: bool
) -> Exit:
    message, trace = _describe(error, plan)
    try:
        plan.fail(refused=refused, error=message, traceback=trace, failed_rank=place.rank)
    finally:
        if prints:  # otherwise the command shows it, on the same terminal
            print(trace or labelled("error", message), file=sys.stderr, flush=True)
    return Exit.REFUSED if refused else Exit.FAILED


def leave(status: int) -> NoReturn:
    """Exit without finalising Python, which can wait for ever on a rank that has died."""
    try:
        if status in (Exit.OK, Exit.STOPPED):
            atexit._run_exitfuncs()  # noqa: SLF001
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    folder, place, descriptor = sys.argv[1:]
    shared = RankStatus.shared(int(descriptor))
    leave(work(load_plan(Path(folder)), Place(**json.loads(place)), shared))
