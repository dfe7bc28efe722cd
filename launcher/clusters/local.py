"""`cluster=local`: run jobs as child processes on this machine."""

import math
import signal
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from launcher.base import signals
from launcher.base.errors import Refusal, Unsupported
from launcher.base.notices import notice
from launcher.clusters.base import Cluster, JobEvents
from launcher.clusters.supervisor import Supervisor
from launcher.distributed.place import Place
from launcher.records.plan import Plan
from launcher.reports.display import Display
from launcher.values import Count

_POLL_SECONDS = 0.02
_SHOW_SECONDS = 0.25


class Local(Cluster):
    """Runs on this machine: on `parallel` sets of devices, each for `cluster.pack` jobs."""

    def __init__(self, parallel: Count | None = None, wait: bool = True) -> None:
        self.parallel = parallel
        self._asked_not_to_wait = not wait

    def check(self, plan: Plan) -> None:
        if plan.nodes > 1:
            raise Unsupported(
                f"hardware.nodes={plan.nodes}, but {plan.choice('cluster')} is this one machine.\n"
                "Use cluster=slurm, or hardware.devices for more ranks here."
            )
        if self._asked_not_to_wait:
            notice(f"cluster.wait=false does not apply to {plan.choice('cluster')}.")

    def check_resources(self, plan: Plan, devices_here: int | None) -> None:
        if devices_here is not None and (self.parallel or 1) * plan.devices > devices_here:
            raise Refusal(
                f"cluster.parallel={self.parallel} jobs of hardware.devices={plan.devices} need "
                f"more than this machine's {devices_here} devices.\n"
                f"Use cluster.parallel={devices_here // plan.devices}. With cluster.pack=N, "
                "N jobs share their devices."
            )

    def launch(self, plans: list[Plan], folder: Path, display: Display, events: JobEvents) -> None:
        machine = _Machine(plans, self.parallel, events.at_once)
        supervise(plans, machine.start, machine.slots, display, events)


class _Machine:
    """Gives each job the devices that are least in use."""

    def __init__(self, plans: list[Plan], parallel: int | None, at_once: int | None) -> None:
        first, self._widest = plans[0], max(plan.devices for plan in plans)
        self._sets = parallel or math.ceil((at_once or 1) / first.pack)
        if first.devices_here:
            self._sets = max(1, min(self._sets, first.devices_here // self._widest))
        self.slots = min(self._sets * first.pack, at_once or len(plans))
        self._sharing = math.ceil(self.slots / self._sets)

    def start(self, plan: Plan, running: list[Supervisor]) -> Supervisor | None:
        """None if the job has to wait for devices, as one that is wider than the others may."""
        size, self._widest = plan.devices, max(self._widest, plan.devices)
        usable = self._sets * self._widest
        jobs_on = Counter(place.device_index for job in running for place in job.places)
        load, first = min(
            (max(jobs_on[first + rank] for rank in range(size)), first)
            for first in range(0, min(usable, plan.devices_here or usable) - size + 1, size)
        )
        if load >= self._sharing:
            return None
        shared = Place(
            uuid.uuid4().hex, 0, size, 0, size, first, self.slots, jobs_on_device=self._sharing
        )
        return Supervisor(plan, [replace(shared, rank=r, local_rank=r) for r in range(size)])


def supervise(
    plans: list[Plan],
    start: Callable[[Plan, list[Supervisor]], Supervisor | None],
    slots: int,
    display: Display,
    events: JobEvents,
) -> None:
    """Run the plans, and any that `events` adds, up to `slots` at a time.

    `start` is given a plan and the running jobs. A stop signal is forwarded to the ranks, which
    save first. A second Ctrl-C kills them.
    """
    waiting = deque(plans)
    running: list[Supervisor] = []
    announced: Plan | None = None  # to `events`, which hear of each job once
    shown, is_stopping = 0.0, False

    def forward_stop() -> None:
        for job in running:
            job.ask_to_stop()

    def fill_slots() -> None:
        nonlocal announced
        while not received and len(running) < slots:
            waiting.extend(() if waiting else events.more_jobs())
            if not waiting or received:
                return
            if (plan := waiting[0]).run.load().state != "queued":  # it was cancelled meanwhile
                events.dropped(waiting.popleft())
                continue
            if plan is not announced:
                events.starting(announced := plan)
            if not (job := start(plan, running)):
                return
            running.append(job)
            waiting.popleft()

    # The handler forwards a stop itself, since the loop may be stuck printing to a full pipe.
    with signals.handling(forward_stop) as received:
        try:
            fill_slots()
            while running and received.count(signal.SIGINT) < 2:
                if received and not is_stopping:
                    is_stopping = True
                    forward_stop()  # to ranks that were just being started
                    display.say("saving, then stopping; a second Ctrl-C ends at once")
                time.sleep(_POLL_SECONDS)
                is_time = time.monotonic() > shown + _SHOW_SECONDS
                for job in list(running):
                    if is_over := job.poll() is not None:
                        running.remove(job)
                    elif not is_time:
                        continue
                    shown, record = time.monotonic(), job.plan.run.load()
                    if record.cancel_requested:
                        job.ask_to_stop()
                    display.show(job.plan.run, record, over=is_over)
                    if is_over:
                        events.ended(job.plan, record)
                fill_slots()
        finally:
            events.was_asked_to_stop |= bool(received)
            for job in running:
                job.kill()
                job.plan.run.end("stopped", reason="ended at once, without a last checkpoint")
                display.show(job.plan.run, job.plan.run.load(), over=True)
            for plan in waiting:
                plan.run.end(
                    plan.resumed.state if plan.resumed else "stopped", reason="not started"
                )
