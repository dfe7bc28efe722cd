"""The loop's side of training a `Guest`."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from launcher.data.sources import MicroBatch, Source
from launcher.distributed.world import World
from launcher.training.control import Halt
from launcher.training.evaluation import Evaluation, Metrics
from launcher.training.guest import Guest, Host
from launcher.training.hooks import WholeWeights
from launcher.training.inference import Inference
from launcher.training.learner import Learner
from launcher.training.phase import Phase

T = TypeVar("T")


def host_for(learner: Learner, phases: Sequence[Phase]) -> Host:
    weights = WholeWeights(learner)

    def with_weights(name: str, function: Callable[[], None]) -> None:
        weights.run(name, lambda: _together(learner.world, function), set(learner.layout.shapes))

    optimizers = [optimizer for phase in phases for optimizer in phase.optimizers]
    shards_weights = "weights" in learner.strategy.capabilities.shards
    return Host(learner.world.data, optimizers, shards_weights, with_weights)


def _together(world: World, function: Callable[[], T]) -> T:
    """An error on any rank halts them all, so that the finished steps can be saved."""
    results, error = [], None
    try:
        results.append(function())
    except Exception as caught:
        error = caught
    if any(world.gather(error is not None)):
        raise Halt(error, is_failure=True)
    return results[0]


class GuestEvaluation(Evaluation):
    """The guest keeps its own accounts, and may call the model as it opens and closes them."""

    def __post_init__(self) -> None:
        self._inference = Inference(self.learner, False, True, self.most_batches)

    def _of_set(
        self,
        source: Source,
        should_stop: Callable[[], bool],
        is_saved: bool,
        phases: Sequence[Phase],
    ) -> Metrics:
        guest = self.learner.recipe
        assert isinstance(guest, Guest)
        with self._leaving_no_trace(is_saved, phases):
            self._as_pass(guest.before_evaluation)
            self._inference(source, should_stop)
            return self._as_pass(guest.after_evaluation)

    def _as_pass(self, function: Callable[[], T]) -> T:
        learner, nothing = self.learner, MicroBatch(None, 1.0, 0, 1)
        result: T = _together(
            learner.world, lambda: learner.infer(lambda *_: function(), nothing, -1, is_first=False)
        )
        return result
