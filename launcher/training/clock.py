"""Time the steps, and publish what this rank is doing for its watchdog and its supervisor."""

import time
from collections.abc import Container, Iterator
from contextlib import contextmanager

from launcher.distributed.status import Activity, RankStatus
from launcher.training.state import TrainerState

_STEPS_TO_LEARN_FROM = 3
_LONGEST_STEPS, _FIRST_STEPS = 10, 2  # the multiples of each after which a step counts as hung
SHORTEST_TIMEOUT = 60.0  # a shared disk can stall for some time


class StepClock:
    """The trainer enters it around loading a batch, and around the step.

    That time adds up to `status.step_seconds`. Once a few steps are known, it is also the only time
    in which a hang is suspected before `train.timeout`. The first step bounds what a later compile,
    or the start of an epoch, may take. Steps in `patient_steps` always get the full timeout.
    """

    def __init__(
        self, state: TrainerState, status: RankStatus, patient_steps: Container[int]
    ) -> None:
        self.status = status
        self._state, self._patient_steps = state, patient_steps
        self._began = self._spent = self._first = 0.0
        self._publish()
        status.activity = Activity.BETWEEN_STEPS

    def __enter__(self) -> None:
        self.status.heartbeats += 1
        self.status.activity = Activity.TRAINING
        self._began = time.perf_counter()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._spent += time.perf_counter() - self._began
        if error_type:  # the status keeps where the error came, and handling it takes its time
            self.status.step_timeout = 0
        else:
            self.status.activity = Activity.BETWEEN_STEPS

    @contextmanager
    def during(self, activity: Activity) -> Iterator[None]:
        self.status.activity = activity
        yield
        self.status.activity = Activity.BETWEEN_STEPS

    def finish_step(self) -> None:
        seconds, self._spent = self._spent, 0.0
        status = self.status
        status.step_seconds += seconds
        status.steps_taken += 1
        if status.steps_taken == 1:
            self._first = seconds
        elif seconds > status.longest_step:
            status.longest_step = seconds
        self._publish()

    def _publish(self) -> None:
        status, state = self.status, self._state
        status.step, status.stepped_at = state.step, time.time()
        if status.steps_taken < _STEPS_TO_LEARN_FROM or state.step + 1 in self._patient_steps:
            status.step_timeout = 0
        else:
            status.step_timeout = max(
                SHORTEST_TIMEOUT, _LONGEST_STEPS * status.longest_step, _FIRST_STEPS * self._first
            )
