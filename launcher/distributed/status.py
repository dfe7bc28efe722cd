"""What a rank and the process that supervises it know of each other, in shared memory.

The supervisor can read it when the rank has been killed or is frozen, and a write costs the rank
no system call.
"""

import ctypes
import json
import math
import mmap
import os
import socket
import time
from enum import IntEnum
from typing import NamedTuple

_FAULT_BYTES = 1 << 14
_LONGEST_POLL_SECONDS = 2.0
_SECONDS_TO_STOP = 10.0


class Activity(IntEnum):
    """What a rank's main thread is doing. The names appear in run.json, in lower case."""

    STARTING = 0
    TRAINING = 1  # loading a batch, or taking a step
    BETWEEN_STEPS = 2
    EVALUATING = 3
    SAVING = 4
    EXPORTING = 5


class Fault(NamedTuple):
    """Why a rank has ended.

    Its kind is that of an incident, "error" for what no restart can cure, or "micro-batch" for a
    restart with a smaller one.
    """

    kind: str
    message: str
    traceback: str | None = None


class RankStatus(ctypes.Structure):
    """One rank's status. `RankStatus()` is private to its process, and `shared` is not."""

    # Written by the rank:
    step: int  # the run's last completed step
    steps_taken: int  # by this process
    step_seconds: float  # the time that those have taken
    stepped_at: float  # when it completed the last one or began to train, by `time.time`
    activity: int
    heartbeats: int  # counted up by the main thread as it makes progress
    ticks: int  # counted up by the watchdog's thread, which stops only if the process is frozen
    timeout: float  # `train.timeout`, or 0 while none applies
    step_timeout: float  # a shorter one while it is `TRAINING`, or 0
    longest_step: float  # in seconds, apart from the first
    is_waiting: bool  # in a collective, when it was last without a heartbeat for a while
    can_save_alone: bool
    # Written by the supervisor:
    has_lost_peer: bool
    # Written by both:
    is_stopping: bool

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("step", "steps_taken", "activity")),
        *((name, ctypes.c_int64) for name in ("heartbeats", "ticks")),
        *((name, ctypes.c_double) for name in ("step_seconds", "stepped_at")),
        *((name, ctypes.c_double) for name in ("timeout", "step_timeout", "longest_step")),
        *((name, ctypes.c_bool) for name in ("is_waiting", "can_save_alone")),
        *((name, ctypes.c_bool) for name in ("has_lost_peer", "is_stopping")),
        ("_fault", ctypes.c_char * _FAULT_BYTES),
    )

    @classmethod
    def shared(cls, descriptor: int) -> "RankStatus":
        """The status that lives in an open file, which is extended if it is new."""
        os.ftruncate(descriptor, ctypes.sizeof(cls))
        return cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))

    @property
    def allowed_silence(self) -> float:
        """For how many seconds the rank may now go without a heartbeat."""
        if not (self.timeout and self.step_timeout and self.activity == Activity.TRAINING):
            return self.timeout or math.inf
        # A job that has lost a node must save before SLURM kills it, soon after asking it to stop.
        hurried = max(_SECONDS_TO_STOP, 3 * self.longest_step) if self.is_stopping else math.inf
        return min(self.timeout, self.step_timeout, hurried)

    @property
    def fault(self) -> Fault | None:
        return Fault(*json.loads(self._fault)) if self._fault else None

    def report(self, fault: Fault) -> None:
        """Leave a fault for the supervisor. The first one counts, and a long one is shortened."""
        kind, message, traceback = fault
        while len(text := json.dumps([kind, message, traceback]).encode()) >= _FAULT_BYTES:
            message = message[: len(message) // 2]
            traceback = traceback and traceback[len(traceback) // 2 + 1 :]
        self._fault: bytes = self._fault or text


class Silence:
    """Measures for how long a counter has stood still, from polls of it.

    A long gap between two polls counts as a short one. It means that the poller did not run either,
    as when SLURM suspends a job or a laptop sleeps.
    """

    def __init__(self) -> None:
        self._count: object = None
        self._polled_at, self._seconds = time.monotonic(), 0.0

    def poll(self, count: object) -> float:
        now = time.monotonic()
        waited = self._seconds + min(now - self._polled_at, _LONGEST_POLL_SECONDS)
        self._seconds = waited if count == self._count else 0.0
        self._count, self._polled_at = count, now
        return self._seconds


def node_name() -> str:
    """This machine's name, as SLURM knows it if this is a job."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()
