"""`cluster=local`: run jobs as child processes on this machine."""

import signal
import time
import uuid
from collections import deque
from collections.abc import Callable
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
    """Runs on this machine: `parallel` jobs of a sweep at once, each on devices of its own."""

    def __init__(self, parallel: Count = 1, wait: bool = True) -> None:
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
        if devices_here is not None and self.parallel * plan.devices > devices_here:
            raise Refusal(
                f"cluster.parallel={self.parallel} jobs of hardware.devices={plan.devices} need "
                f"more than this machine's {devices_here} devices.\n"
                f"Use cluster.parallel={devices_here // plan.devices}."
            )

    def launch(self, plans: list[Plan], folder: Path, display: Display, events: JobEvents) -> None:
        slots, width = min(self.parallel, len(plans)), max(plan.devices for plan in plans)

        def start(plan: Plan, slot: int) -> Supervisor:
            attempt, size = uuid.uuid4().hex, plan.devices
            places = [Place(attempt, r, size, r, size, slot * width, slots) for r in range(size)]
            return Supervisor(plan, places)

        supervise(plans, start, slots, display, events)


def supervise(
    plans: list[Plan],
    start: Callable[[Plan, int], Supervisor],
    slots: int,
    display: Display,
    events: JobEvents,
) -> None:
    """Run the plans, `slots` at a time. `start` is given a plan and the number of a free slot.

    A stop signal is forwarded to the ranks, which save first. A second Ctrl-C kills them.
    """
    waiting = deque(plans)
    running: dict[int, Supervisor] = {}
    shown, announced = 0.0, False

    def forward_stop() -> None:
        for job in running.values():
            job.ask_to_stop()

    # The handler forwards a stop itself, since the loop may be stuck printing to a full pipe.
    with signals.handling(forward_stop) as received:
        try:
            while (running or (waiting and not received)) and received.count(signal.SIGINT) < 2:
                while waiting and not received and len(running) < slots:
                    plan, slot = waiting.popleft(), min(set(range(slots)) - set(running))
                    if plan.run.load().state == "queued":  # not cancelled meanwhile
                        events.starting(plan)
                        running[slot] = start(plan, slot)
                if received and not announced:
                    announced = True
                    forward_stop()  # to ranks that were just being started
                    display.say("saving, then stopping; a second Ctrl-C ends at once")
                time.sleep(_POLL_SECONDS)
                is_time = time.monotonic() > shown + _SHOW_SECONDS
                for slot, job in list(running.items()):
                    if job.poll() is not None:
                        del running[slot]
                    elif not is_time:
                        continue
                    shown, record = time.monotonic(), job.plan.run.load()
                    if record.cancel_requested:
                        job.ask_to_stop()
                    display.show(job.plan.run, record, over=slot not in running)
                    if slot not in running:
                        events.ended(job.plan, record)
        finally:
            events.was_asked_to_stop |= bool(received)
            for job in running.values():
                job.kill()
                job.plan.run.end("stopped", reason="ended at once, without a last checkpoint")
                display.show(job.plan.run, job.plan.run.load(), over=True)
            for plan in waiting:
                plan.run.end(
                    plan.resumed.state if plan.resumed else "stopped", reason="not started"
                )
