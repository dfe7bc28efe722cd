"""What each rank of an `evaluate` or `predict` command's job does in place of training."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from launcher.base.errors import Refusal, some
from launcher.base.notices import notice
from launcher.checkpoints import manifest
from launcher.distributed.status import Activity, node_name
from launcher.distributed.world import World
from launcher.records.folder import RunFolder
from launcher.records.plan import Plan
from launcher.records.record import State
from launcher.running import context, set_position
from launcher.strategies import Strategy
from launcher.training.checkpointing import recipe_state
from launcher.training.evaluation.evaluator import Evaluator
from launcher.training.evaluation.prediction_file import writing_predictions
from launcher.training.metrics.reducer import MetricReducer
from launcher.training.metrics.reporter import Reporter
from launcher.training.sync import StopTraining, on_all_ranks
from launcher.worker.recording import record_start
from launcher.worker.session import Session
from launcher.worker.watchdog import Watchdog


def evaluate(
    plan: Plan, strategy: Strategy, world: World, watchdog: Watchdog, stop_asked: Callable[[], bool]
) -> State:
    """Evaluate the weights of `checkpoint.init_from`, as of the step at which they were saved."""
    plan = plan.with_values({"train.drop_last": False})
    source = Path(plan.checkpoint.init_from or plan.folder)
    if (
        plan.settings.cluster.after
        and source != plan.run.path
        and RunFolder(source).record.exists()
    ):
        chosen = manifest.choose(source, plan.checkpoint.export == "best", plan.train)
        plan = plan.with_values({"checkpoint.init_from": str(chosen)})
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
        recipe_state.restore(session.runner.inspector.state, session.world, origin, False)
    evaluator.phases = []  # the weights are already those to evaluate
    if session.ema and origin and origin.keys("ema"):
        session.ema.start(origin)
    else:
        evaluator.ema = None

    nodes = world.gather(node_name())[:: plan.devices]
    if world.rank == 0:
        record_start(plan, session.runner, state, nodes)
    watchdog.status.activity = Activity.EVALUATING
    reducer = MetricReducer(session.runner, stragglers=None, is_early=False)
    with session.loggers as loggers:
        try:
            with Reporter(plan, session.runner, state, session.media, loggers, reducer) as reporter:
                if plan.predictions:
                    _predict(evaluator, Path(plan.predictions))
                else:
                    reporter.log_results(evaluator(is_saved=True))
        except StopTraining as stop:
            stop.raise_own_error()
            loggers.finish("failed" if stop.is_failure else "stopped")
            world.barrier()  # which a failed rank never reaches, so its error is what is recorded
            return "stopped"
        loggers.finish("completed")
    strategy.teardown()
    session.rank_zero_group.close()
    world.barrier()
    if world.rank == 0:
        shutil.rmtree(plan.run.pinned_checkpoints, ignore_errors=True)
    return "completed"


def _predict(evaluator: Evaluator, path: Path) -> None:
    world = evaluator.runner.world
    with ExitStack() as stack:
        file = stack.enter_context(writing_predictions(path)) if world.rank == 0 else None
        evaluator.predict(file.add if file else lambda *_: None)
        on_all_ranks(world, file.flush if file else lambda: None)
