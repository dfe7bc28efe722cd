"""What each rank of the `evaluate` command's job does in place of training."""

import shutil
from collections.abc import Callable

from launcher.base.errors import Refusal, some
from launcher.base.notices import notice
from launcher.distributed.world import World
from launcher.running import context, set_position
from launcher.runs.plan import Plan
from launcher.runs.record import State
from launcher.strategies import Strategy
from launcher.training.checkpointing import recipe_state
from launcher.training.metrics.reporter import Reporter
from launcher.training.sync import StopTraining
from launcher.worker.recording import record_start
from launcher.worker.session import Session
from launcher.worker.watchdog import Watchdog


def evaluate(
    plan: Plan, strategy: Strategy, world: World, watchdog: Watchdog, stop_asked: Callable[[], bool]
) -> State:
    """Evaluate the weights of `checkpoint.init_from`, as of the step at which they were saved."""
    plan = plan.with_values({"train.drop_last": False})
    session = Session(plan, strategy, world, watchdog, stop_asked)
    evaluator, origin, state = session.evaluator, session.restorer.origin, session.state
    if evaluator is None:
        raise Refusal("the recipe has no eval_data(), so there is nothing to evaluate on.")
    saved = origin.manifest if origin else {}
    state.step = state.updates = state.last_step = saved.get("step", 0)
    set_position(state.step, saved.get("position", {}).get("epoch", 0))
    if "schedule" in saved:
        context.total_steps = saved["schedule"]["steps"]
    if changed := session.data_check.changed_files(saved):
        notice(f"{some(changed)} has other contents than when these weights were trained.")
    if origin:
        recipe_state.restore(session.runner, origin, with_data=False)
    evaluator.phases = []  # the weights are already those to evaluate
    if session.ema and origin and origin.keys("ema"):
        session.ema.start(origin)
    else:
        evaluator.ema = None

    if world.rank == 0:
        record_start(plan, session.runner, state)
    with Reporter(plan, session.runner, state, session.media) as reporter:
        try:
            reporter.log_results(evaluator(is_saved=True))
        except StopTraining as stop:
            stop.raise_own_error()
            return "stopped"
    strategy.teardown()
    session.rank_zero_group.close()
    world.barrier()
    if world.rank == 0:
        shutil.rmtree(plan.run.pinned_checkpoints, ignore_errors=True)
    return "completed"
