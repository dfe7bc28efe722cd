"""The entry point of a rank: `python -m launcher.worker.main FOLDER PLACE`.

It imports torch only once stop signals are safe and the plan's environment is set.
"""

import atexit
import faulthandler
import gc
import json
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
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
from launcher.distributed.place import Place
from launcher.runs.micro_batch_search import memory_advice
from launcher.runs.plan import Plan
from launcher.runs.record import State
from launcher.runs.restart import Restart, ask, is_asked
from launcher.runs.stored import load_plan
from launcher.worker.watchdog import Watchdog


def work(plan: Plan, place: Place, *, is_child: bool = True) -> Exit:
    """Run one rank in this process, and record how the run ended."""
    if is_child:
        signals.die_with_parent()
    ignore_write_errors()
    faulthandler.enable(sys.stderr)
    faulthandler.register(signals.DUMP_STACK, sys.stderr)
    os.environ.update(plan.environment)
    hide_secret_variables()
    # An error is recorded before anything is let go, which would make other ranks fail too.
    held = ExitStack()
    may_restart = plan.train.finds_micro_batch
    received = signals.install_handlers(
        lambda: ask(plan.run, place.attempt, "stop") if may_restart else None
    )
    try:
        state = _run(plan, place, held, lambda: bool(received))
    except BaseException as error:
        if isinstance(error, Restart):
            ask(plan.run, place.attempt, "restart")
        if is_asked(plan.run, place.attempt, "restart"):  # any other error follows from that
            return Exit.FAILED
        if place.rank and received and plan.run.load().state in ("stopped", "cancelled"):
            return Exit.STOPPED  # rank 0 has been stopped in work of its own
        return _record_error(plan, place, error, prints=is_child)
    held.close()
    return Exit.OK if state == "completed" else Exit.STOPPED


def _run(plan: Plan, place: Place, held: ExitStack, stop_asked: Callable[[], bool]) -> State:
    held.enter_context(collecting(plan.notices))
    if place.rank == 0:
        if not held.enter_context(plan.run.training()):
            notice("this file system has no locks, so nothing keeps a second run out of it.")
        with plan.run.editing() as record:
            if record.is_active:
                record.state = "running"
    watchdog = Watchdog(plan.run, place, plan.train.timeout)
    held.enter_context(watchdog.watching())

    with watchdog.paused():
        import_torch()
        from launcher.distributed.rendezvous import process_group
        from launcher.distributed.world import World
        from launcher.runs.entering import enter, start_logging
        from launcher.strategies.assembly import assemble
        from launcher.worker.session import Session

    enter(plan)
    start_logging(plan)
    plan, strategy = assemble(plan)
    hardware = strategy.hardware
    hardware.check_machine(strategy.precision.compute_dtype)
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


def _record_error(plan: Plan, place: Place, error: BaseException, prints: bool) -> Exit:
    message = str(error) if isinstance(error, Refusal | Failure) else None
    trace = None if message else "".join(traceback.format_exception(error))
    refused = isinstance(error, Refusal)
    if trouble := describe_disk_error(error, plan.run.path):
        print(trace, file=sys.stderr)
        message, trace = trouble, None
    message = message or f"{type(error).__name__}: {error}"
    if is_out_of_memory(error):
        message, trace = f"{message}\n{memory_advice(plan)}", f"{trace}{memory_advice(plan)}\n"
    message, trace = redact(message), trace and redact(trace)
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
            gc.collect()  # closes the files that a recipe has left open
            atexit._run_exitfuncs()  # noqa: SLF001
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    leave(work(load_plan(Path(sys.argv[1])), Place(**json.loads(sys.argv[2]))))
